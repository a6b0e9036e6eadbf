//! Puts the calls of declared operators in a graph into declared form, or replaces them by their
//! definitions.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::Declaration;
use super::spelling::{Place, Spelled, target_of};
use crate::diagnostic::{Diagnostic, Result};
use crate::dsl::instantiate::{Builder, Operand};
use crate::dsl::{Replacement, RuleSet};
use crate::ir::{Attr, Graph, Node, NodeId, Op, Rebuild, Type};

impl RuleSet {
    /// `graph` with each call of a declared operator in declared form, typed and of the declared
    /// purity. One that communicates and has no price is replaced by its definition, so that it is
    /// priced and ordered as the collective that it is.
    pub fn recognize_operators(&self, graph: &Graph) -> Result<Graph> {
        self.rebuild(graph, |declaration| declaration.communicates && declaration.price.is_none())
    }

    /// `graph` with every declared operator that has a definition replaced by it.
    pub fn expand_operators(&self, graph: &Graph) -> Result<Graph> {
        self.rebuild(graph, |declaration| declaration.definition.is_some())
    }

    /// What is taken on trust of the declared operators that `graph` calls.
    pub fn trusted_definitions(&self, graph: &Graph) -> impl Iterator<Item = String> {
        let called = graph.nodes().filter_map(|(_, node)| self.declaration_of(node));
        let defined = called.filter(|declaration| declaration.definition.is_some());
        defined.map(|Declaration { target, name, returns, .. }| {
            let clause = if *returns == 0 { "writes" } else { "equals" };
            format!("`{target}` computes what `{clause}` says in the declaration of `{name}`")
        })
    }

    pub fn declaration_of(&self, node: &Node) -> Option<&Declaration> {
        let target = target_of(node)?;
        self.operators().find(|declaration| declaration.target == target).map(|found| &**found)
    }

    fn rebuild(&self, graph: &Graph, expands: fn(&Declaration) -> bool) -> Result<Graph> {
        if graph.nodes().all(|(_, node)| self.declaration_of(node).is_none()) {
            return Ok(graph.clone());
        }
        let uses = graph.nodes().flat_map(|(id, node)| node.operands.iter().map(move |&x| (x, id)));
        let mut pass = Pass {
            users: uses.into_group_map(),
            results: graph.results().collect(),
            rebuild: Rebuild::new(graph),
            picks: HashMap::new(),
            has_expanded: false,
        };
        for (id, node) in graph.nodes() {
            if let Some(declaration) = self.declaration_of(node) {
                pass.call(id, declaration, expands(declaration)).map_err(|why| {
                    let Declaration { name, source, span, .. } = declaration;
                    let why = format!("node `{}` does not fit operator `{name}`: {why}", node.name);
                    Diagnostic::error(why).label(source, span.clone(), "declared here")
                })?;
            }
            pass.copy(id);
        }
        let new = pass.rebuild.finish();
        // A definition may call the operators that are declared above it.
        if pass.has_expanded { self.rebuild(&new, expands) } else { Ok(new) }
    }
}

impl Declaration {
    /// The inputs of `graph` and its `call`, with every result of that as an output. Also gives the
    /// dimensions of each property, where it has any.
    pub fn alone(&self, graph: &Graph, call: &Node) -> Result<(Graph, Vec<Option<Attr>>), String> {
        let Spelled { tensors, attrs, .. } =
            self.read(call)?.ok_or("it writes one tensor twice")?;
        let mut rebuild = Rebuild::with_inputs(graph);
        let tensors = tensors.iter().map(|id| id.map(|id| rebuild.value(id))).collect_vec();
        let mut new = rebuild.new;
        let call = self.add_call(&mut new, &tensors, &attrs)?;
        let bound = self.bind(new[call].operator.args(), &new[call].operands);
        let dims = self.properties.iter().map(|x| x.dims.as_ref()?.attr_in(&new, &bound).ok());
        let dims = dims.collect();
        new.outputs = match new[call].ty.clone() {
            Type::Tuple(items) => (0..items.len())
                .map(|index| new.add("", Op::Get, &[call], &[("index", index.into())]))
                .try_collect()?,
            _ => vec![call],
        };
        Ok((new, dims))
    }
}

/// What takes the place of a call, or of a node that picks from its results.
#[derive(Clone, Copy)]
enum Pick {
    Value(NodeId),
    /// The result with this index of a new call.
    Result(NodeId, usize),
    /// The node has no counterpart, and only picks use it.
    Dropped,
}

struct Pass<'a> {
    rebuild: Rebuild<'a>,
    users: HashMap<NodeId, Vec<NodeId>>,
    results: HashSet<NodeId>,
    picks: HashMap<NodeId, Pick>,
    has_expanded: bool,
}

impl Pass<'_> {
    fn copy(&mut self, id: NodeId) {
        let value = match self.picks.get(&id) {
            None => self.rebuild.value(id),
            Some(Pick::Dropped) => return,
            Some(&Pick::Value(value)) => value,
            Some(&Pick::Result(call, index)) => {
                let added = self.add(id, Op::Get, &[call], &[("index", index.into())]);
                added.expect("the call has this result")
            }
        };
        self.rebuild.replace(id, value);
    }

    /// Adds a node in the place of the `old` one.
    fn add(
        &mut self,
        old: NodeId,
        op: Op,
        operands: &[NodeId],
        attrs: &[(&str, Attr)],
    ) -> Result<NodeId, String> {
        let (old, new) = (&self.rebuild.old[old], &mut self.rebuild.new);
        let id = new.add(&old.name, op, operands, attrs)?;
        new.set_source(id, old.source.clone());
        new.set_pin(id, old.pin);
        Ok(id)
    }

    /// Decides what replaces the call `id` and its picks, unless it has to stay opaque.
    fn call(&mut self, id: NodeId, declaration: &Declaration, expands: bool) -> Result<(), String> {
        let (old, mut places) = (self.rebuild.old, vec![]);
        let Some(Spelled { tensors, attrs, value }) = declaration.read(&old[id])? else {
            return Ok(());
        };
        if !self.follow(id, value, &mut places)? {
            return Ok(());
        }
        let tensors = tensors.iter().map(|id| id.map(|id| self.rebuild.value(id))).collect_vec();
        let (arguments, operands) = declaration.positional(&tensors, &attrs)?;
        let bound = declaration.bind(&arguments, &operands);
        let mut builder = Builder::new(&self.rebuild.new, &bound);
        if builder.require(declaration).is_err() {
            return Ok(());
        }
        let (picks, types) = if expands {
            let roots = builder.definition(declaration, &arguments)?;
            let values = self.expand(&old[id], &Replacement { nodes: builder.nodes, roots });
            let types = values.iter().map(|&id| self.rebuild.new[id].ty.clone()).collect_vec();
            (values.into_iter().map(Pick::Value).collect_vec(), types)
        } else {
            let mut described = builder.describe(declaration, &arguments)?;
            // Without a definition, what import found in it is all that is known.
            if declaration.definition.is_none() {
                described
                    .attrs
                    .insert(0, ("collectives", old[id].operator.attr("collectives").clone()));
            }
            let call = self.add(id, Op::Call, &operands, &described.attrs)?;
            let pick = |index| match declaration.has_tuple() {
                true => Pick::Result(call, index),
                false => Pick::Value(call),
            };
            ((0..described.types.len()).map(pick).collect(), described.types)
        };

        let written = declaration.written().filter(|&x| arguments[x] != Attr::None).collect_vec();
        for (id, place) in places {
            let index = match place {
                Place::Returned(index) => index,
                Place::Final(slot) if let Ok(index) = written.binary_search(&slot) => {
                    declaration.returns + index
                }
                // With no schema, import takes a call that returns nothing to write all operands.
                Place::Final(slot) => {
                    let unchanged = declaration.tensors().zip(&tensors).find(|x| x.0.0 == slot);
                    self.picks.extend(unchanged.and_then(|(_, &x)| Some((id, Pick::Value(x?)))));
                    continue;
                }
                Place::Nothing | Place::Tuple(_) => {
                    self.picks.insert(id, Pick::Dropped);
                    continue;
                }
            };
            let (recorded, ty) = (&old[id].ty, &types[index]);
            if *recorded != Type::Unknown && recorded != ty {
                return Err(format!("the graph says {recorded}, the declaration {ty}"));
            }
            self.picks.insert(id, picks[index]);
        }
        Ok(())
    }

    /// Lists the node `id`, which holds `place`, and those that pick from it. Says whether the graph
    /// uses only single tensors of them.
    fn follow(
        &self,
        id: NodeId,
        place: Place,
        places: &mut Vec<(NodeId, Place)>,
    ) -> Result<bool, String> {
        let (old, users) = (self.rebuild.old, self.users.get(&id).map_or(&[][..], Vec::as_slice));
        places.push((id, place.clone()));
        let items = match (place, &old[id].ty) {
            (Place::Returned(_) | Place::Final(_), _) => return Ok(true),
            (Place::Nothing, Type::Unknown) => vec![],
            (Place::Tuple(items), Type::Unknown) => items,
            (Place::Tuple(items), Type::Tuple(recorded)) if recorded.len() <= items.len() => items,
            (Place::Nothing, Type::Tuple(recorded)) if recorded.is_empty() => vec![],
            (_, recorded) => {
                return Err(format!("the graph says {recorded}, which are other results"));
            }
        };
        for &user in users {
            let index = (old[user].op() == Op::Get).then(|| old[user].operator.index().as_const());
            let item = index.flatten().and_then(|index| items.get(index as usize));
            if !item.map_or(Ok(false), |item| self.follow(user, item.clone(), places))? {
                return Ok(false);
            }
        }
        Ok(!self.results.contains(&id))
    }

    /// Adds the definition of the call `node`, and returns its results.
    fn expand(&mut self, node: &Node, definition: &Replacement<NodeId>) -> Vec<NodeId> {
        let Replacement { nodes, roots } = definition;
        let mut added = HashMap::new();
        let resolve = |operands: &[Operand<NodeId>], added: &HashMap<usize, NodeId>| {
            let id = |operand: &Operand<NodeId>| match *operand {
                Operand::Existing(id) => id,
                Operand::New(index) => added[&index],
            };
            operands.iter().map(id).collect_vec()
        };
        for index in Replacement::liveness(nodes, roots).into_iter().positions(|is_live| is_live) {
            let (operator, ty) = (nodes[index].operator.clone(), nodes[index].ty.clone());
            let operands = resolve(&nodes[index].operands, &added);
            let inner = Node { operator, ty, ..node.clone() };
            added.insert(index, self.rebuild.new.add_copy(&inner, operands));
        }
        self.has_expanded = true;
        resolve(roots, &added)
    }
}
