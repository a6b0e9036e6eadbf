//! Puts PyTorch's own calls back where a graph still holds their translations. They round as the
//! program did, and are often one kernel where the translation is many.

mod find;
mod foreach;

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use self::find::{Finder, Found};
use crate::ir::{Attr, Graph, Int, Node, NodeId, Op, Operator, Original, Purity, Rebuild, Type};

/// `graph` with an opaque call in the place of each translation that is whole.
pub(super) fn restore(graph: &Graph) -> Graph {
    let mut finder = Finder::new(graph);
    let mut found: FxHashMap<_, _> =
        graph.nodes().filter_map(|(id, _)| Some((id, finder.find(id)?))).collect();
    if found.is_empty() {
        return graph.clone();
    }
    loop {
        let Restorer { rebuild, copies, calls, .. } = Restorer::run(graph, &found);
        let new = rebuild.finish();
        let items = calls.iter().filter(|(call, _)| call.target.starts_with("aten._foreach_"));
        let items = items.flat_map(|(_, made)| made).map(|(_, call)| *call).collect();
        // PyTorch may break ties in another way than the graph's sort, so all that is taken from
        // one sort must come from the same of the two.
        let (live, count) = (new.liveness(), found.len());
        found.retain(|_, call| call.sort.is_none_or(|sort| !live[copies[sort.0].0]));
        if found.len() == count {
            return foreach::join(new, &items).pruned();
        }
    }
}

/// A call's operands, and its node.
type Made<'a> = (&'a [Option<NodeId>], NodeId);

struct Restorer<'a> {
    rebuild: Rebuild<'a>,
    /// For each old node so far, its plain copy.
    copies: Vec<NodeId>,
    calls: FxHashMap<&'a Original, Vec<Made<'a>>>,
    /// The results that came before their call had all its operands.
    early: FxHashMap<&'a Original, Vec<(NodeId, &'a Found)>>,
    /// The reshapes that only give a call's result the shape of the node that it replaces.
    adapters: FxHashSet<NodeId>,
}

impl<'a> Restorer<'a> {
    fn run(old: &'a Graph, found: &'a FxHashMap<NodeId, Found>) -> Self {
        let (copies, calls, early, adapters) = Default::default();
        let mut restorer = Self { rebuild: Rebuild::new(old), copies, calls, early, adapters };
        for (id, node) in old.nodes() {
            let operands = restorer.rebuild.operands(id);
            let copy = match (node.op(), &*operands) {
                (Op::Reshape, [x]) if restorer.adapters.contains(x) => {
                    restorer.reshaped(restorer.rebuild.new[*x].operands[0], &node.ty, node)
                }
                _ if found.contains_key(&id) => {
                    let name = format!("{}_translated", node.name);
                    restorer.rebuild.new.add_typed(
                        &name,
                        node.operator.clone(),
                        operands,
                        node.ty.clone(),
                    )
                }
                _ => restorer.rebuild.value(id),
            };
            restorer.copies.push(copy);
            restorer.rebuild.replace(id, copy);
            if let Some(found) = found.get(&id) {
                restorer.replace(id, found);
            }
        }
        restorer
    }

    fn replace(&mut self, id: NodeId, found: &'a Found) {
        let mut calls = self.calls.get(&found.call).into_iter().flatten().rev();
        if let Some(&(_, call)) = calls.find(|(operands, _)| fits(found, operands)) {
            return self.take(id, found, call);
        }
        let Some(operands) = found.operands.iter().copied().collect::<Option<Vec<_>>>() else {
            return self.early.entry(&found.call).or_default().push((id, found));
        };
        let call = self.call(&self.rebuild.old[id], found, &operands);
        self.calls.entry(&found.call).or_default().push((&found.operands, call));
        self.take(id, found, call);
        let early = self.early.entry(&found.call).or_default();
        for (id, early) in early.extract_if(.., |(_, x)| fits(x, &found.operands)).collect_vec() {
            self.take(id, early, call);
        }
    }

    fn call(&mut self, node: &Node, found: &Found, operands: &[NodeId]) -> NodeId {
        let typed = operands.iter().zip(found.call.operands());
        let operands = typed.map(|(x, ty)| self.reshaped(self.rebuild[*x], ty, node)).collect();
        let (target, args) = (&found.call.target, found.call.args_with(Attr::Operand));
        let ty = if found.index.is_none() { found.ty.clone() } else { Type::Unknown };
        add_call(&mut self.rebuild.new, node, (target, args), operands, ty)
    }

    /// From here on, the value of the old node `id` is a result of `call`.
    fn take(&mut self, id: NodeId, found: &Found, call: NodeId) {
        let node = &self.rebuild.old[id];
        let result = found
            .index
            .map_or(call, |index| add_get(&mut self.rebuild.new, node, call, index, &found.ty));
        let value = self.reshaped(result, &node.ty, node);
        self.rebuild.replace(id, value);
        self.adapters.extend((value != result).then_some(value));
    }

    /// `x` as a tensor of type `ty`, for the sake of `node`.
    fn reshaped(&mut self, mut x: NodeId, ty: &Type, node: &Node) -> NodeId {
        if self.adapters.contains(&x) {
            x = self.rebuild.new[x].operands[0];
        }
        if self.rebuild.new[x].ty.same_as(ty) {
            return x;
        }
        let shape = [("shape", Attr::list::<Int>(ty.shape().to_vec()))];
        let (reshape, _) = Operator::new(Op::Reshape, &shape, &[ty]).expect("it changes nothing");
        let name = match node.op() {
            Op::Reshape => node.name.to_string(),
            _ => format!("{}_reshape", node.name),
        };
        self.rebuild.new.add_typed(&name, reshape, vec![x], ty.clone())
    }
}

/// Whether `found` can be a result of the same call on these operands.
fn fits(found: &Found, operands: &[Option<NodeId>]) -> bool {
    found.operands.iter().zip(operands).all(|(own, other)| own.is_none() || own == other)
}

/// Adds a call that takes the name and the source of `node`. One with several results has no type.
pub(super) fn add_call(
    graph: &mut Graph,
    node: &Node,
    (target, args): (&Arc<str>, Arc<[Attr]>),
    operands: Vec<NodeId>,
    ty: Type,
) -> NodeId {
    let suffix = if ty == Type::Unknown { "_results" } else { "" };
    let attrs = [
        ("target", Attr::Text(target.clone())),
        ("args", Attr::List(args)),
        ("result", ty.into()),
        ("purity", Purity::Pure.into()),
    ];
    let call = graph.add(&format!("{}{suffix}", node.name), Op::Call, &operands, &attrs);
    let call = call.expect("each tensor in the arguments has an operand");
    graph.set_source(call, node.source.clone());
    call
}

/// Adds a result of `call`, named as `node`.
pub(super) fn add_get(
    graph: &mut Graph,
    node: &Node,
    call: NodeId,
    index: usize,
    ty: &Type,
) -> NodeId {
    let results = Type::Tuple(vec![Type::Unknown; index + 1].into());
    let (get, _) = Operator::new(Op::Get, &[("index", index.into())], &[&results])
        .expect("the tuple has that result");
    graph.add_typed(&node.name, get, vec![call], ty.clone())
}
