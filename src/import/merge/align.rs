//! Decides which steps of the ranks become which nodes. Knows nothing of sizes or constants.
//!
//! Each merged node is a tuple with one step per rank. Inputs, collectives and results are matched
//! first, as anchors. The operands of matching steps are then matched in turn.

use std::collections::HashMap;

use itertools::Itertools;

use super::likeness::{Families, Outline, Tuple, members};
use crate::import::trace::Trace;
use crate::ir::{NodeId, Op};

pub(super) struct Aligned {
    /// The value that the node has on each rank.
    pub values: Tuple,
    pub form: Form,
    /// Indices of other nodes.
    pub operands: Vec<usize>,
}

pub(super) enum Form {
    /// These steps apply one operator, which must be an identity on the other ranks.
    Operator(Tuple),
    /// Each rank takes the operand with this index.
    ByRank(Vec<Option<usize>>),
}

pub(super) struct Alignment<'a> {
    traces: &'a [Trace],
    families: Families,
    anchors: usize,
    /// The anchors (inputs, collectives and results) come first, in their order.
    pub nodes: Vec<Aligned>,
    tuples: Vec<Tuple>,
    index_of: HashMap<Tuple, usize>,
}

impl<'a> Alignment<'a> {
    pub fn new(traces: &'a [Trace], anchors: &[Tuple]) -> Self {
        let families = Families::new(traces, anchors);
        let index_of = anchors.iter().cloned().zip(0..).collect();
        Self {
            traces,
            families,
            anchors: anchors.len(),
            nodes: vec![],
            tuples: anchors.to_vec(),
            index_of,
        }
    }

    /// The index of the node that has these values.
    pub fn node(&mut self, values: Tuple) -> usize {
        // Other ranks may compute the same value, even if only some ranks need it. But constants that
        // look alike may serve unrelated work, such as on the matrices of two owners.
        let family =
            members(&values).map(|(trace, id)| self.families.of(trace, id)).all_equal_value();
        let shared = family.ok().flatten().filter(|&family| !self.families.is_constant(family));
        let values = shared.map_or(values, |family| self.families.tuple(family).clone());
        *self.index_of.entry(values).or_insert_with_key(|values| {
            self.tuples.push(values.clone());
            self.tuples.len() - 1
        })
    }

    /// Adds every node that the requested nodes depend on.
    pub fn complete(&mut self) {
        while let Some(values) = self.tuples.get(self.nodes.len()).cloned() {
            let (form, operands) = self.decide(&values);
            let operands = operands.into_iter().map(|operand| self.node(operand)).collect();
            self.nodes.push(Aligned { values, form, operands });
        }
    }

    /// For each node, how many slices are taken of it.
    pub fn slices(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        for node in &self.nodes {
            if let Form::Operator(steps) = &node.form
                && members(steps).any(|(trace, id)| self.traces[trace][id].op == Op::Slice)
            {
                counts[node.operands[0]] += 1;
            }
        }
        counts
    }

    fn decide(&self, values: &Tuple) -> (Form, Vec<Tuple>) {
        let family = |(trace, id)| self.families.of(trace, id);
        let related = members(values).all(|member| family(member).is_some())
            && members(values).map(family).all_equal();
        let parts = if related { vec![values.clone()] } else { self.partition(values) };
        let steps = if let [all] = &*parts { Some(all) } else { self.extra_step(values, &parts) };
        let Some((steps, (first, id))) =
            steps.and_then(|steps| Some((steps, members(steps).next()?)))
        else {
            let pick = |trace: usize| parts.iter().position(|part| part[trace].is_some());
            return (Form::ByRank((0..values.len()).map(pick).collect()), parts);
        };
        let operands = (0..self.traces[first][id].operands.len()).map(|index| {
            let operand =
                |(trace, step): (&Trace, &Option<NodeId>)| step.map(|id| trace[id].operands[index]);
            self.traces
                .iter()
                .zip(steps)
                .map(operand)
                .zip(values)
                .map(|(own, same)| own.or(*same))
                .collect()
        });
        (Form::Operator(steps.clone()), operands.collect())
    }

    /// Splits a tuple into tuples whose steps can be merged into one node.
    fn partition(&self, values: &Tuple) -> Vec<Tuple> {
        let (mut keys, mut parts) = (vec![], vec![]);
        for (trace, id) in members(values) {
            let key = self
                .settled(values, (trace, id))
                .ok_or_else(|| Outline::of(&self.traces[trace], id));
            let part = keys.iter().position(|known| *known == key).unwrap_or_else(|| {
                keys.push(key);
                parts.push(vec![None; values.len()]);
                parts.len() - 1
            });
            parts[part][trace] = Some(id);
        }
        parts
    }

    /// Returns a step's family if it must be a node: it is an anchor, or all these ranks have it.
    fn settled(&self, ranks: &Tuple, (trace, id): (usize, NodeId)) -> Option<usize> {
        self.families.of(trace, id).filter(|&family| {
            let relatives = self.families.tuple(family);
            family < self.anchors || members(ranks).all(|(trace, _)| relatives[trace].is_some())
        })
    }

    /// If ranks differ only by steps that can be identities, returns the first of them to merge.
    fn extra_step<'t>(&self, values: &Tuple, parts: &'t [Tuple]) -> Option<&'t Tuple> {
        let runs = values
            .iter()
            .enumerate()
            .map(|(trace, id)| Some(self.adaptable_run(values, trace, (*id)?)));
        let runs = runs.collect_vec();
        let bases = runs.iter().map(|run| run.map(|(_, base)| base)).collect();
        let longest =
            |part: &&Tuple| members(part).filter_map(|(trace, _)| Some(runs[trace]?.0)).max();
        parts.iter().max_by_key(longest).filter(|_| self.partition(&bases).len() == 1)
    }

    /// Counts the consecutive steps, going back from `id`, that can be made identities on other
    /// ranks, and returns the value that they start from.
    fn adaptable_run(&self, ranks: &Tuple, index: usize, mut id: NodeId) -> (usize, NodeId) {
        let (trace, mut length) = (&self.traces[index], 0);
        while let (Op::Pad | Op::Slice | Op::Reshape | Op::Expand, &[operand]) =
            (trace[id].op, &*trace[id].operands)
            && trace[id].ty.shape().len() == trace[operand].ty.shape().len()
            && self.settled(ranks, (index, id)).is_none()
        {
            (length, id) = (length + 1, operand);
        }
        (length, id)
    }
}
