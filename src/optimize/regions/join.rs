//! Puts the regions' plans in their places, under the names that the values had.

use std::sync::Arc;

use itertools::Itertools;

use super::levels::{Level, levels};
use super::{Region, is_computed};
use crate::ir::{Class, Graph, NodeId, Op, Operator, Order, Original, Rebuild};
use crate::saturate::Chosen;

/// `whole` with these regions replaced by their plans, and for each of its nodes the one of `whole`
/// that it stands for. Regions that are left out stay as they are.
pub(crate) fn join(whole: &Graph, plans: &[(&Region, &Chosen)]) -> (Graph, Vec<NodeId>) {
    let order = whole.order();
    let levels = levels(whole, &order);
    let barriers = whole.nodes().filter(|(_, node)| node.operator.is_barrier());
    let collectives = plans.iter().enumerate().flat_map(|(plan, (region, chosen))| {
        chosen.graph.collectives().map(move |(id, _)| (region.depth.0, plan, id))
    });
    let mut joined = Joined {
        barriers: barriers.map(|(id, _)| (levels[id.0], id)).collect(),
        collectives: collectives.sorted().rev().collect(),
        order,
        stays: whole.nodes().map(|(_, node)| is_computed(node)).collect(),
        rebuild: Rebuild::new(whole),
        plans,
        origins: vec![],
        makers: vec![None; whole.len()],
        placed: plans.iter().map(|(_, chosen)| vec![None; chosen.graph.len()]).collect(),
    };
    let mut agenda = vec![];
    for (plan, (region, chosen)) in plans.iter().enumerate() {
        region.members.iter().for_each(|id| joined.stays[id.0] = false);
        for (old, &new) in region.graph.outputs.iter().zip(&chosen.graph.outputs) {
            joined.makers[region.nodes[old.0].0] = Some((plan, new));
        }
        let mut place = region.members[0];
        for (id, _) in chosen.graph.nodes().filter(|(_, node)| node.op() != Op::Input) {
            place = place.max(region.nodes[chosen.origins[id.0].place.0]);
            agenda.push((place, Some((plan, id))));
        }
    }
    agenda.extend(whole.nodes().filter(|(id, _)| joined.stays[id.0]).map(|(id, _)| (id, None)));

    whole.inputs().for_each(|(id, _)| _ = joined.value(id));
    for (place, step) in agenda.into_iter().sorted_unstable() {
        _ = match step {
            Some((plan, id)) => joined.planned(plan, id),
            None => joined.value(place),
        };
    }
    whole.results().for_each(|id| _ = joined.value(id));
    let (graph, origins) = (joined.rebuild.finish(), joined.origins);

    // A plan may no longer need what an earlier region makes.
    let live = graph.liveness();
    let kept = graph.nodes().filter(|(id, node)| live[id.0] || node.op() == Op::Input);
    let kept = kept.map(|(id, _)| origins[id.0]).collect_vec();
    (if kept.len() < graph.len() { graph.pruned() } else { graph }, kept)
}

struct Joined<'a> {
    rebuild: Rebuild<'a>,
    plans: &'a [(&'a Region, &'a Chosen)],
    order: Order<'a>,
    /// Those of the whole, in order.
    barriers: Vec<(Level, NodeId)>,
    /// The plans' collectives that no barrier has called for yet, those of the lowest level last.
    collectives: Vec<(Level, usize, NodeId)>,
    /// For each node of the whole, whether it is computed as it was.
    stays: Vec<bool>,
    origins: Vec<NodeId>,
    /// For each node of the whole that a plan computes, which plan and which of its nodes.
    makers: Vec<Option<(usize, NodeId)>>,
    /// For each node of each plan, where it is now.
    placed: Vec<Vec<Option<NodeId>>>,
}

impl Joined<'_> {
    /// Where a node of the whole is now. It is added if it is needed ahead of its place.
    fn value(&mut self, id: NodeId) -> NodeId {
        if let Some(moved) = self.rebuild.get(id) {
            return moved;
        }
        let added = match self.makers[id.0] {
            Some((plan, made)) => self.planned(plan, made),
            None => {
                self.rebuild.old[id].operands.iter().for_each(|&operand| _ = self.value(operand));
                self.add_earlier(id);
                self.origins.push(id);
                self.rebuild.value(id)
            }
        };
        self.rebuild.replace(id, added);
        added
    }

    /// Adds what the order of the whole puts before `id`. A barrier follows the collectives of all
    /// plans below its level, which stand for those that it followed.
    fn add_earlier(&mut self, id: NodeId) {
        for earlier in self.order.before(id).to_vec() {
            if self.stays[earlier.0] {
                self.value(earlier);
            }
        }
        if let Ok(index) = self.barriers.binary_search_by_key(&id, |&(_, barrier)| barrier) {
            let level = self.barriers[index].0;
            while let Some((_, plan, id)) = self.collectives.pop_if(|(own, ..)| *own < level) {
                self.planned(plan, id);
            }
        }
    }

    /// Adds the effects that `operator` must follow in a plan at `level`.
    fn add_effects_before(&mut self, operator: &Operator, level: Level) {
        let passed = &self.barriers[..self.barriers.partition_point(|&(own, _)| own <= level)];
        let barrier = passed.last().filter(|_| operator.op().is(Class::Collective));
        let sources = operator.symbols().into_iter().filter_map(|x| self.order.known_after(x));
        for effect in sources.chain(barrier.map(|&(_, id)| id)).collect_vec() {
            self.value(effect);
        }
    }

    fn planned(&mut self, plan: usize, id: NodeId) -> NodeId {
        if let Some(placed) = self.placed[plan][id.0] {
            return placed;
        }
        let (region, chosen) = self.plans[plan];
        let (node, origin) = (&chosen.graph[id], chosen.origins[id.0]);
        let original = region.nodes[origin.node.0];
        if node.op() == Op::Input {
            return self.value(original);
        }
        let (old, op) = (&self.rebuild.old[original], node.op());
        let name = match (origin.same_value && old.ty == node.ty, old.op() == op) {
            (true, _) => old.name.to_string(),
            (false, true) => format!("{}_local", old.name),
            (false, false) => format!("{}_{}", old.name, op.name()),
        };
        let operands = node.operands.iter().map(|&operand| self.planned(plan, operand)).collect();
        self.add_effects_before(&node.operator, region.depth.0);
        let Rebuild { old: whole, new, .. } = &mut self.rebuild;
        let added = new.add_typed(&name, node.operator.clone(), operands, node.ty.clone());
        new.set_source(added, old.source.clone());
        new.set_original(added, call_behind(whole, original, op));
        self.origins.push(original);
        *self.placed[plan][id.0].insert(added)
    }
}

/// The PyTorch call that may end in a node with operator `op` that was made for `id`. A rule may
/// have moved the whole call past the views and collectives that followed it.
fn call_behind(whole: &Graph, mut id: NodeId, op: Op) -> Option<Arc<Original>> {
    let only_moves = |op: Op| op.is(Class::View) || op.is(Class::Collective);
    while whole[id].original.is_none() && only_moves(whole[id].op()) {
        id = whole[id].operands[0];
    }
    whole[id].original.clone().filter(|_| whole[id].op() == op)
}
