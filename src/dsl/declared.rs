//! A user's own operators, as calls in a graph.

use itertools::Itertools;

use super::instantiate::Builder;
use super::{Application, Bound, Declaration, Head, Parameter, Replacement, RuleSet, Term};
use crate::diagnostic::{Diagnostic, Result};
use crate::ir::{Attr, AttrSpec, Class, Graph, Node, NodeId, Op, Operator, Type};

/// A PyTorch operator's name in the one form that is compared.
pub(super) fn full_target(name: &str) -> String {
    let name = name.strip_prefix("torch.ops.").unwrap_or(name).replace("::", ".");
    if name.matches('.').count() == 1 { name + ".default" } else { name }
}

impl Parameter {
    fn canonical(&self, value: Attr) -> Result<Attr, String> {
        let spec = self.kind.map(|kind| AttrSpec { name: "it", kind, default: None });
        let value = spec.map_or(Ok(value.clone()), |spec| spec.canonical(value, 0, None));
        value.map_err(|why| format!("argument `{}`: {}", self.name, why.replacen("`it`", "it", 1)))
    }
}

impl Declaration {
    /// The arguments of `call`, one for each parameter, if it is this operator in declared form.
    pub(super) fn arguments_of<'a>(&self, call: &'a Operator) -> Option<&'a [Attr]> {
        let ours = call.op() == Op::Call && call.text("target") == self.target;
        ours.then(|| call.attr("args").as_list())?
            .filter(|args| args.len() == self.parameters.len())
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
            parameter.canonical(
                value.ok_or_else(|| format!("argument `{}` is missing", parameter.name))?,
            )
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

    pub(super) fn call_attrs(&self, arguments: Vec<Attr>, ty: Type) -> [(&'static str, Attr); 4] {
        let (target, arguments) = (self.target.as_str().into(), Attr::list(arguments));
        [
            ("target", target),
            ("args", arguments),
            ("result", ty.into()),
            ("purity", self.purity.into()),
        ]
    }

    /// Whether its definition has a collective in it.
    pub fn communicates(&self) -> bool {
        let mut found = false;
        self.definition.iter().for_each(|definition| {
            definition.walk(&mut |term| match term {
                Term::Apply(Application { head: Head::Op(op), .. }) => {
                    found |= op.is(Class::Collective)
                }
                Term::Apply(Application { head: Head::Declared(inner), .. }) => {
                    found |= inner.communicates()
                }
                _ => {}
            })
        });
        found
    }

    /// The arguments and operands of `call` in declared form, however PyTorch passed them.
    fn normalize(
        &self,
        call: &Operator,
        operands: &[NodeId],
    ) -> Result<(Vec<Attr>, Vec<NodeId>), String> {
        let (mut attrs, mut tensors) = (vec![], vec![None; self.parameters.len()]);
        for (position, argument) in
            call.attr("args").as_list().unwrap_or_default().iter().enumerate()
        {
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

    fn rebuild(&self, graph: &Graph, expands: fn(&Declaration) -> bool) -> Result<Graph> {
        let (mut new, mut moved) = (graph.emptied(), Vec::<NodeId>::new());
        for (_, node) in graph.nodes() {
            let operands = node.operands.iter().map(|operand| moved[operand.0]).collect_vec();
            moved.push(self.append(&mut new, node, operands, expands)?);
        }
        new.take_results(graph, |id| moved[id.0]);
        Ok(new)
    }

    fn append(
        &self,
        graph: &mut Graph,
        node: &Node,
        operands: Vec<NodeId>,
        expands: fn(&Declaration) -> bool,
    ) -> Result<NodeId> {
        let target = (node.op() == Op::Call).then(|| full_target(node.operator.text("target")));
        let Some(declaration) = target.and_then(|t| self.operators().find(|d| d.target == t))
        else {
            return Ok(graph.add_copy(node, operands));
        };
        let refuse = |why: String| {
            let message =
                format!("node `{}` does not fit operator `{}`: {why}", node.name, declaration.name);
            Diagnostic::error(message).label(
                &declaration.source,
                declaration.span.clone(),
                "declared here",
            )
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
            let id =
                graph.add(&node.name, Op::Call, &operands, &declaration.call_attrs(arguments, ty));
            let id = id.map_err(refuse)?;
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
