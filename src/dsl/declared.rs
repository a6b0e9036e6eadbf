//! A user's own operators, as calls in a graph.
//!
//! A call is "in declared form" if it has one positional argument for each declared parameter.

use itertools::Itertools;

use super::instantiate::Builder;
use super::{Application, Bound, Declaration, Head, Parameter, Replacement, RuleSet, Term, Values};
use crate::diagnostic::{Diagnostic, Result};
use crate::ir::{Attr, Class, Graph, Node, NodeId, Op, Operator, Purity, Rebuild, Type};

/// A PyTorch operator's name in the one form that is compared.
pub(super) fn full_target(name: &str) -> String {
    let name = name.strip_prefix("torch.ops.").unwrap_or(name).replace("::", ".");
    if name.matches('.').count() == 1 { name + ".default" } else { name }
}

impl Parameter {
    fn canonical(&self, value: Attr) -> Result<Attr, String> {
        let value =
            self.kind.map_or(Ok(value.clone()), |kind| kind.canonical("it", value, 0, None));
        value.map_err(|why| format!("argument `{}`: {}", self.name, why.replacen("`it`", "it", 1)))
    }
}

impl Declaration {
    /// The arguments of `call`, one for each parameter, if it is this operator in declared form.
    pub(super) fn arguments_of<'a>(&self, call: &'a Operator) -> Option<&'a [Attr]> {
        let ours = call.op() == Op::Call && call.target() == self.target;
        ours.then(|| call.args()).filter(|args| args.len() == self.parameters.len())
    }

    /// The arguments of a call in declared form, from the attributes that a rule names.
    pub(super) fn positional(&self, attrs: &[(&str, Attr)]) -> Result<Vec<Attr>, String> {
        let mut tensors = (0..).map(Attr::Operand);
        let argument = |parameter: &Parameter| {
            let given =
                attrs.iter().find(|(name, _)| *name == parameter.name).map(|(_, value)| value);
            let value = match parameter.kind {
                None => tensors.next(),
                Some(_) => given.or(parameter.default.as_ref()).cloned(),
            };
            let missing = || format!("argument `{}` is missing", parameter.name);
            parameter.canonical(value.ok_or_else(missing)?)
        };
        self.parameters.iter().map(argument).collect()
    }

    /// The slots of this declaration's terms, for a call in declared form.
    pub(super) fn bind<Id: Copy>(
        &self,
        arguments: &[Attr],
        operands: &[Id],
    ) -> Vec<Option<Bound<Id>>> {
        let bound = |argument: &Attr| match argument {
            Attr::Operand(index) => operands.get(*index).copied().map(Bound::Tensor),
            _ => Some(Bound::Attr(argument.clone())),
        };
        arguments.iter().map(bound).collect()
    }

    pub(super) fn call_attrs(
        &self,
        arguments: Vec<Attr>,
        ty: Type,
        collectives: Vec<Attr>,
    ) -> [(&'static str, Attr); 5] {
        // A definition that names a group can depend on the rank, so its result is not replicated.
        let is_own = self.holds(&|term| matches!(term, Term::World | Term::Nodes));
        let purity = if is_own { Purity::Nondeterministic } else { self.purity };
        [
            ("target", self.target.as_str().into()),
            ("args", Attr::list(arguments)),
            ("result", ty.into()),
            ("purity", purity.into()),
            ("collectives", Attr::list(collectives)),
        ]
    }

    /// Whether its definition has a collective in it.
    pub fn communicates(&self) -> bool {
        self.holds(&|term| {
            matches!(term, Term::Apply(Application { head: Head::Op(op), .. }) if op.is(Class::Collective))
        })
    }

    /// Whether such a term is in its definition, or in that of an operator that it uses.
    fn holds(&self, is_wanted: &dyn Fn(&Term) -> bool) -> bool {
        self.definition.iter().flat_map(Term::subterms).any(|term| match term {
            Term::Apply(Application { head: Head::Declared(inner), .. }) => inner.holds(is_wanted),
            _ => is_wanted(term),
        })
    }

    /// The `collectives` of a call whose arguments `builder` has bound.
    pub(super) fn collectives<V: Values>(
        &self,
        builder: &mut Builder<V>,
    ) -> Result<Vec<Attr>, String> {
        let Some(definition) = self.definition.as_ref().filter(|_| self.communicates()) else {
            return Ok(vec![]);
        };
        let known = builder.nodes.len();
        builder.tensor(definition)?;
        let listed = builder.nodes[known..].iter().flat_map(|node| match node.operator.op() {
            Op::Call => node.operator.collectives().to_vec(),
            op => Vec::from_iter(op.collective_kind().map(|kind| {
                let sent = builder.facts(node.operands[0]).ty.clone();
                Attr::Form(kind.into(), [sent.into(), node.operator.group().clone().into()].into())
            })),
        });
        let listed = listed.collect();
        builder.nodes.truncate(known);
        Ok(listed)
    }

    /// The arguments and operands of `call` in declared form, however PyTorch passed them.
    fn normalize(
        &self,
        call: &Operator,
        operands: &[NodeId],
    ) -> Result<(Vec<Attr>, Vec<NodeId>), String> {
        let (mut attrs, mut tensors) = (vec![], vec![None; self.parameters.len()]);
        for (position, argument) in call.args().iter().enumerate() {
            let (index, value) = match argument {
                Attr::Keyword(name, value) => {
                    (self.parameters.iter().position(|p| p.name == **name), &**value)
                }
                _ => (Some(position).filter(|&position| position < tensors.len()), argument),
            };
            let index = index.ok_or_else(|| format!("no parameter takes `{argument}`"))?;
            match (&self.parameters[index], value) {
                (Parameter { kind: None, .. }, Attr::Operand(operand)) => {
                    tensors[index] = Some(operands[*operand])
                }
                (Parameter { name, .. }, _) => attrs.push((name.as_str(), value.clone())),
            }
        }
        let tensors =
            self.parameters.iter().zip(tensors).filter(|(parameter, _)| parameter.kind.is_none());
        let tensors = tensors
            .map(|(p, id)| id.ok_or_else(|| format!("argument `{}` is not a tensor", p.name)));
        Ok((self.positional(&attrs)?, tensors.try_collect()?))
    }
}

impl RuleSet {
    /// `graph` with each call of a declared operator in declared form, typed and of the declared
    /// purity. One that communicates is replaced by its definition, so that it is priced and
    /// ordered as the collective that it is.
    pub fn recognize_operators(&self, graph: &Graph) -> Result<Graph> {
        self.rebuild(graph, Declaration::communicates)
    }

    /// `graph` with every declared operator that has a definition replaced by it.
    pub fn expand_operators(&self, graph: &Graph) -> Result<Graph> {
        self.rebuild(graph, |_| true)
    }

    /// What is taken on trust of the declared operators that `graph` calls.
    pub fn trusted_definitions(&self, graph: &Graph) -> impl Iterator<Item = String> {
        let called = graph.nodes().filter_map(|(_, node)| self.declaration_of(node));
        let defined = called.filter(|declaration| declaration.definition.is_some());
        defined.map(|Declaration { target, name, .. }| {
            format!("`{target}` computes what `equals` says in the declaration of `{name}`")
        })
    }

    fn declaration_of(&self, node: &Node) -> Option<&Declaration> {
        let is_whole_call = node.op() == Op::Call && node.operator.kept().is_none();
        let target = is_whole_call.then(|| full_target(node.operator.target()))?;
        self.operators().find(|declaration| declaration.target == target).map(|found| &**found)
    }

    fn rebuild(&self, graph: &Graph, expands: fn(&Declaration) -> bool) -> Result<Graph> {
        let mut rebuild = Rebuild::new(graph);
        for (id, node) in graph.nodes() {
            let operands = rebuild.operands(id);
            let value = self.append(&mut rebuild.new, node, operands, expands)?;
            rebuild.replace(id, value);
        }
        Ok(rebuild.finish())
    }

    fn append(
        &self,
        graph: &mut Graph,
        node: &Node,
        operands: Vec<NodeId>,
        expands: fn(&Declaration) -> bool,
    ) -> Result<NodeId> {
        let Some(declaration) = self.declaration_of(node) else {
            return Ok(graph.add_copy(node, operands));
        };
        let refuse = |why: String| {
            let Declaration { name, source, span, .. } = declaration;
            let message = format!("node `{}` does not fit operator `{name}`: {why}", node.name);
            Diagnostic::error(message).label(source, span.clone(), "declared here")
        };
        let (arguments, operands) =
            declaration.normalize(&node.operator, &operands).map_err(refuse)?;
        let bound = declaration.bind(&arguments, &operands);
        let mut builder = Builder::new(&*graph, &bound);
        let definition = declaration.definition.as_ref().filter(|_| expands(declaration));
        let root = definition.map(|term| builder.tensor(term)).transpose().map_err(refuse)?;
        let ty = match root {
            Some(root) => builder.facts(root).ty.clone(),
            None => builder.ty(&declaration.result).map_err(refuse)?,
        };
        if node.ty != Type::Unknown && node.ty != ty {
            return Err(refuse(format!("the graph says {}, the declaration {ty}", node.ty)).into());
        }
        let Some(root) = root else {
            // Without a definition, what import found in it is all that is known.
            let found = node.operator.collectives();
            let found = if declaration.definition.is_some() { &[] } else { found };
            let attrs = declaration.call_attrs(arguments, ty, found.to_vec());
            let id = graph.add(&node.name, Op::Call, &operands, &attrs).map_err(refuse)?;
            graph.set_source(id, node.source.clone());
            return Ok(id);
        };
        let replacement = Replacement { nodes: builder.nodes, roots: vec![root] };
        let roots = replacement.commit(|new, operands| {
            let inner = Node { operator: new.operator.clone(), ty: new.ty.clone(), ..node.clone() };
            self.append(graph, &inner, operands, expands)
        });
        Ok(roots?[0])
    }
}
