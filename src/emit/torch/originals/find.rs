//! Tells whether the nodes that end in a given one are still the translation of its original call.
//!
//! A note on a node proves nothing, since rules and people change graphs. So the call is translated
//! again, on the types that its operands have in the graph, and compared node by node.

use std::rc::Rc;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::import::torch::aten::{Translation, without_reshapes};
use crate::import::trace::Step;
use crate::ir::{Attr, Graph, Int, Node, NodeId, Op, Original, Type};

/// A call that gives a node's value, up to a reshape.
pub(super) struct Found {
    /// The original call, on the types that its operands have in the graph.
    pub call: Original,
    /// Each operand, up to a reshape; `None` for one that only the call's other results need.
    pub operands: Vec<Option<NodeId>>,
    /// Which result it is, if the call returns several.
    pub index: Option<usize>,
    /// The type of that result, if it is the same on all ranks or is the node's.
    pub ty: Type,
    /// The sort that the node comes from, if there is one.
    pub sort: Option<NodeId>,
}

/// A step of a translation, and the node that stands in its place. Reshapes are passed over on both
/// sides, since import joins them with those around the call.
struct Place<'a> {
    step_id: NodeId,
    step: &'a Step,
    node_id: NodeId,
    node: &'a Node,
    /// The types that the step and the node have after those reshapes.
    used_as: [&'a Type; 2],
}

impl Place<'_> {
    fn agrees(&self, rank: Option<usize>) -> bool {
        let same = |ours: &Attr, theirs: &Attr| match rank.map(|rank| theirs.on_rank(rank)) {
            // A table with a fraction in it holds its whole numbers as floats.
            Some(Attr::Real(own)) => ours.to_real() == Some(own),
            own => ours == own.as_ref().unwrap_or(theirs),
        };
        let [ours, theirs] = self.used_as;
        let same_type = (ours.is_number() && theirs.is_number())
            || (theirs.same_as(theirs) && same(&ours.clone().into(), &theirs.clone().into()));
        let mut attrs = self.step.attrs.iter().zip(self.node.operator.attrs());
        same_type && (self.step.op == Op::Input || attrs.all(|(ours, theirs)| same(ours, theirs)))
    }
}

pub(super) struct Finder<'a> {
    graph: &'a Graph,
    translations: FxHashMap<Original, Option<Rc<Translation>>>,
}

impl<'a> Finder<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, translations: FxHashMap::default() }
    }

    pub fn find(&mut self, end: NodeId) -> Option<Found> {
        let original = self.graph[end].original.as_deref()?;
        self.on_all_ranks(original, end).or_else(|| {
            let moved = self.moved(original, end)?;
            self.on_all_ranks(&moved, end).filter(|_| self.runs_anywhere(original, &moved))
        })
    }

    fn translation(&mut self, call: Original) -> Option<Rc<Translation>> {
        let translate = |call: &Original| Translation::of(call).map(Rc::new);
        self.translations.entry(call).or_insert_with_key(translate).clone()
    }

    fn on_all_ranks(&mut self, call: &Original, end: NodeId) -> Option<Found> {
        if call.on_rank(0) == *call {
            return self.on_rank(call, end, None);
        }
        let first = self.on_rank(call, end, Some(0))?;
        for rank in 1..self.graph.world_size() {
            let other = self.on_rank(call, end, Some(rank))?;
            if (&other.operands, other.index) != (&first.operands, first.index) {
                return None;
            }
        }
        Some(first)
    }

    /// With no `rank`, the nodes must be the same on all.
    fn on_rank(&mut self, call: &Original, end: NodeId, rank: Option<usize>) -> Option<Found> {
        let translation = self.translation(call.on_rank(rank.unwrap_or(0)))?;
        translation.results.iter().find_map(|&(index, result)| {
            let places = self.places(&translation, result, end)?;
            if !places.iter().all(|place| place.agrees(rank)) {
                return None;
            }
            let behind = |&input: &NodeId| {
                let uses = places.iter().filter(|place| place.step_id == input);
                uses.map(|place| place.node_id).dedup().at_most_one().ok()
            };
            let operands = translation.inputs.iter().map(behind).collect::<Option<_>>()?;
            let ty = match &translation.steps[result.0] {
                step if step.op != Op::Reshape => self.graph[end].ty.clone(),
                step if rank.is_none() => step.ty.clone(),
                _ => Type::Unknown,
            };
            let sort = places.iter().find(|place| matches!(place.step.op, Op::Argsort | Op::TopK));
            let sort = sort.map(|place| place.node_id);
            Some(Found { call: call.clone(), operands, index, ty, sort })
        })
    }

    /// Walks back from a `result` of the translation and from `end` together, as long as they have
    /// the same operators.
    fn places<'t>(
        &self,
        translation: &'t Translation,
        result: NodeId,
        end: NodeId,
    ) -> Option<Vec<Place<'t>>>
    where
        'a: 't,
    {
        let (graph, steps) = (self.graph, &translation.steps);
        let (mut places, mut seen) = (vec![], FxHashSet::default());
        let mut pending = vec![(without_reshapes(steps, result), end)];
        while let Some((ours, theirs)) = pending.pop() {
            let (step_id, mut node_id) = (without_reshapes(steps, ours), theirs);
            while graph[node_id].op() == Op::Reshape {
                node_id = graph[node_id].operands[0];
            }
            let (step, node) = (&steps[step_id.0], &graph[node_id]);
            let is_operand = step.op == Op::Input && !places.is_empty();
            if !is_operand && (step.op, step.operands.len()) != (node.op(), node.operands.len()) {
                return None;
            }
            if seen.insert((step_id, node_id)) {
                pending.extend(step.operands.iter().copied().zip(node.operands.iter().copied()));
            }
            let used_as = [&steps[ours.0].ty, &graph[theirs].ty];
            places.push(Place { step_id, step, node_id, node, used_as });
        }
        Some(places)
    }

    /// `original` on the types of the nodes that stand in the places of its tensors. They differ
    /// where a rule has moved the whole call across a collective.
    fn moved(&mut self, original: &Original, end: NodeId) -> Option<Original> {
        let translation = self.translation(original.on_rank(0))?;
        let mut results = translation.results.iter();
        let places = results.find_map(|&(_, result)| self.places(&translation, result, end))?;
        let recorded = original.operands();
        let args = original.args_with(|index| {
            let place = places.iter().find(|place| place.step_id == translation.inputs[index]);
            let types = place.into_iter().flat_map(|place| [place.used_as[1], &place.node.ty]);
            let mut alike = types.filter(|ty| ty.shape().len() == recorded[index].shape().len());
            alike.next().unwrap_or(recorded[index]).clone().into()
        });
        (args != original.args).then(|| Original { target: original.target.clone(), args })
    }

    /// Whether PyTorch takes the `moved` call as it took the original. Its operators may refuse an
    /// empty tensor, and those that find extremes do.
    fn runs_anywhere(&mut self, original: &Original, moved: &Original) -> bool {
        let Some(translation) = self.translation(moved.on_rank(0)) else { return false };
        let folds_unknown = translation.steps.iter().any(|step| {
            let folded = |x: &NodeId| translation.steps[x.0].ty.shape().iter().zip(step.ty.shape());
            matches!(step.op, Op::Amax | Op::Amin)
                && folded(&step.operands[0])
                    .any(|(before, after)| before != after && !before.is_static())
        });
        let changed = moved.operands().into_iter().zip(original.operands()).filter(|(a, b)| a != b);
        let mut sizes = changed.flat_map(|(ty, _)| ty.shape()).filter_map(Int::values).flatten();
        !folds_unknown && !sizes.contains(&0)
    }
}
