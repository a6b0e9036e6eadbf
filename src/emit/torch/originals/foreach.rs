//! Joins `_foreach_` calls on one tensor each into calls on many, which share their kernels.
//!
//! A note holds only its own tensor's part of such a call, so that a rule may change any of them.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{add_call, add_get};
use crate::ir::{Attr, Class, Graph, Node, NodeId, Op, Rebuild, Type};

/// Nodes that are written together: one node, or calls that become one and what unpacks them.
#[derive(Default)]
struct Slot {
    calls: Vec<NodeId>,
    others: Vec<NodeId>,
}

/// `items` are the calls on one tensor each.
pub(super) fn join(graph: Graph, items: &FxHashSet<NodeId>) -> Graph {
    if items.is_empty() {
        return graph;
    }
    let mut rebuild = Rebuild::new(&graph);
    for Slot { calls, others } in slots(&graph, items) {
        let indices: FxHashMap<_, _> = calls.iter().copied().zip(0..).collect();
        if let Some(first) = calls.first().map(|&id| &graph[id]) {
            let (args, operands) = joined_arguments(&graph, &calls);
            let operands = operands.iter().map(|&x| rebuild[x]).collect();
            let target = first.operator.target().into();
            let call = add_call(&mut rebuild.new, first, (&target, args), operands, Type::Unknown);
            calls.iter().for_each(|&id| rebuild.replace(id, call));
        }
        for id in others {
            let (node, operands) = (&graph[id], rebuild.operands(id));
            let value = match node.operands.first().and_then(|x| indices.get(x)) {
                Some(&index) => add_get(&mut rebuild.new, node, operands[0], index, &node.ty),
                None => rebuild.value(id),
            };
            rebuild.replace(id, value);
        }
    }
    rebuild.finish()
}

/// Moves each call up to the earliest like one that comes after its operands. None passes a launch
/// or a wait, since the plan has chosen what runs beside each collective.
fn slots(graph: &Graph, items: &FxHashSet<NodeId>) -> Vec<Slot> {
    let (mut slots, mut slot_of) = (Vec::<Slot>::new(), Vec::<usize>::new());
    let mut open = FxHashMap::<_, Vec<usize>>::default();
    for (id, node) in graph.nodes() {
        let ready = node.operands.iter().map(|x| slot_of[x.0]).max();
        let unpacks = matches!(node.op(), Op::Get | Op::Reshape);
        let slot = if items.contains(&id) {
            let alike = open.entry(shared_part(graph, node)).or_default();
            let first_later = alike.partition_point(|&slot| Some(slot) <= ready);
            if first_later == alike.len() {
                alike.push(slots.len());
            }
            alike[first_later]
        } else {
            ready.filter(|&slot| unpacks && !slots[slot].calls.is_empty()).unwrap_or(slots.len())
        };
        if node.op().is(Class::Collective) || node.op() == Op::Wait || node.operator.has_effect() {
            open.clear();
        }
        slots.resize_with(slots.len().max(slot + 1), Slot::default);
        let Slot { calls, others } = &mut slots[slot];
        if items.contains(&id) { calls } else { others }.push(id);
        slot_of.push(slot);
    }
    slots
}

/// What calls must have in common to become one: all but their lists, and the dtypes in those.
fn shared_part<'a>(graph: &Graph, call: &'a Node) -> (&'a str, Vec<Attr>) {
    let describe = |argument: &Attr| {
        let shared = match value(argument) {
            Attr::List(items) => match items.first() {
                Some(&Attr::Operand(index)) => {
                    Attr::list(graph[call.operands[index]].ty.tensor().map(|ty| ty.dtype))
                }
                _ => Attr::list::<Attr>([]),
            },
            Attr::Operand(index) => Attr::Operand(call.operands[*index].0),
            other => other.clone(),
        };
        with_value(argument, shared)
    };
    (call.operator.target(), arguments(call).iter().map(describe).collect())
}

/// The arguments and the operands of one call that does the work of all `calls`.
fn joined_arguments(graph: &Graph, calls: &[NodeId]) -> (Arc<[Attr]>, Vec<NodeId>) {
    let mut operands = vec![];
    let mut renumbered = |call: NodeId, attr: &Attr| match attr {
        Attr::Operand(index) => {
            operands.push(graph[call].operands[*index]);
            Attr::Operand(operands.len() - 1)
        }
        _ => attr.clone(),
    };
    let args = arguments(&graph[calls[0]]).iter().enumerate().map(|(position, argument)| {
        let joined = match value(argument) {
            Attr::List(_) => Attr::list(calls.iter().filter_map(|&call| {
                let item = value(&arguments(&graph[call])[position]).as_list()?.first()?;
                Some(renumbered(call, item))
            })),
            other => renumbered(calls[0], other),
        };
        with_value(argument, joined)
    });
    (args.collect(), operands)
}

fn arguments(call: &Node) -> &[Attr] {
    call.operator.args()
}

/// An argument without its keyword.
fn value(argument: &Attr) -> &Attr {
    if let Attr::Keyword(_, value) = argument { value } else { argument }
}

fn with_value(argument: &Attr, value: Attr) -> Attr {
    if let Attr::Keyword(name, _) = argument {
        Attr::Keyword(name.clone(), value.into())
    } else {
        value
    }
}
