//! Counts the work of a check, so that it ends at the same point on every machine.
//!
//! A unit is about the time that the evaluator takes for one element.

use super::probes::extent;
use crate::dsl::{Application, Head, Rule, Term};
use crate::ir::{Class, Graph, Int, Node, Op};
use crate::verify::Probe;

pub(super) type Work = u64;

/// What a node costs on one rank before its first element.
const PER_TENSOR: Work = 40;
/// About how many operators spell attention.
const ATTENTION_STEPS: Work = 25;
/// What it costs to type one node of a draft.
const PER_DRAFTED_NODE: Work = 100;

/// How much work each part of a check gets.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    /// For small instances, unless this many have passed before.
    pub small: Work,
    pub instances: usize,
    /// How often each probe of up to `extent` elements is tried, as far as `all_rounds` allows.
    pub rounds: usize,
    pub extent: i64,
    pub all_rounds: Work,
    /// For more instances of the cheaper probes.
    pub probes: Work,
    /// For finding a branch that was missed, or `least_instances` of a rule that rarely applies.
    pub hunt: Work,
    pub least_instances: usize,
    /// For variations on one instance, such as the first to reach a branch.
    pub variations: Work,
    pub rounding: Work,
}

impl Effort {
    /// For a rule whose truth rests on its test.
    const FULL: Self = Self {
        small: 7_000_000,
        instances: 1000,
        rounds: 1,
        extent: i64::MAX,
        all_rounds: 150_000_000,
        probes: 3_000_000,
        hunt: 60_000_000,
        least_instances: 100,
        variations: 500_000,
        rounding: 6_000_000,
    };
    /// A user's rule is checked once, and the result is cached, so it can afford more.
    const THOROUGH: Self = Self {
        small: 25_000_000,
        instances: 2000,
        rounds: 4,
        probes: 12_000_000,
        rounding: 20_000_000,
        ..Self::FULL
    };
    /// A proof leaves only rounding, range and NaN to be tested.
    pub const LIGHT: Self = Self {
        small: 1_000_000,
        instances: 100,
        extent: 200,
        all_rounds: 1_000_000,
        probes: 0,
        least_instances: 20,
        variations: 100_000,
        rounding: 6_000_000,
        ..Self::FULL
    };
    /// A declaration makes many rules, which all test the same few claims, and some fit no call.
    const DERIVED: Self = Self {
        small: 3_000_000,
        instances: 60,
        all_rounds: 3_000_000,
        hunt: 3_000_000,
        rounding: 1_000_000,
        ..Self::LIGHT
    };

    pub fn of(rule: &Rule, is_built_in: bool, is_proved: bool) -> Self {
        /// This many operators of a class need as much again as a rule without one.
        const MEMBERS: usize = 30;
        let effort = match (is_proved, is_built_in) {
            _ if rule.is_derived() && sums_across_ranks(rule) => {
                Self { rounding: Self::LIGHT.rounding, ..Self::DERIVED }
            }
            _ if rule.is_derived() => Self::DERIVED,
            (true, true) => Self::LIGHT,
            (true, false) => {
                Self { small: 3_000_000, instances: 200, rounding: 16_000_000, ..Self::LIGHT }
            }
            (false, true) => Self::FULL,
            (false, false) => Self::THOROUGH,
        };
        let members: usize = rule.variables.iter().map(|variable| variable.members.len()).sum();
        let more = |work: Work| work * (MEMBERS + members) as Work / MEMBERS as Work;
        Self {
            small: more(effort.small),
            instances: more(effort.instances as Work) as usize,
            rounding: more(effort.rounding),
            ..effort
        }
    }

    /// A guess at a guard that no instance meets is not worth a long search.
    pub fn without_hunt(self) -> Self {
        Self { hunt: self.small, ..self }
    }

    pub fn affordable(self, probes: &[Probe]) -> Vec<Probe> {
        probes.iter().copied().filter(|&probe| extent(probe) <= self.extent).collect()
    }

    /// Whether to judge the rounding of another instance. Heavy ones get up to twice the work.
    pub fn goes_on_rounding(self, spent: Work, judged: usize) -> bool {
        spent < self.rounding * if (1..self.least_instances).contains(&judged) { 2 } else { 1 }
    }
}

fn sums_across_ranks(rule: &Rule) -> bool {
    let mut calls = rule.subterms().into_iter().filter_map(Term::application);
    calls.any(|call| matches!(call.head, Head::Op(Op::AllReduce | Op::ReduceScatter)))
}

/// About how many operators the evaluator runs for `call`.
pub(super) fn operators_in(call: &Application) -> usize {
    match &call.head {
        Head::Op(op) if op.attends() => ATTENTION_STEPS as usize / 2,
        Head::Declared(declaration) => {
            let terms = declaration.definition.iter().flatten().flat_map(Term::subterms);
            1 + terms.filter_map(Term::application).map(operators_in).sum::<usize>()
        }
        Head::Op(_) | Head::Variable(_) => 1,
    }
}

/// The work of evaluating every node of `graph` once.
pub(super) fn to_evaluate(graph: &Graph) -> Work {
    let ranks = graph.world_size() as Work;
    let on_a_rank = |node: &Node| {
        let read =
            node.operands.iter().map(|&id| elements(graph[id].ty.shape())).max().unwrap_or(0);
        let written = elements(node.ty.shape());
        let steps = match node.op() {
            op if op.multiplies_matrices() => {
                let factor = graph[node.operands[node.operands.len() - 2]].ty.shape();
                written.saturating_mul(elements(&factor[factor.len() - 1..])) / 4
            }
            op if op.attends() => {
                let [q, k] = [0, 1].map(|index| graph[node.operands[index]].ty.shape());
                let scores = elements(q).saturating_mul(elements(&k[2..3]));
                ATTENTION_STEPS.saturating_mul(scores.saturating_add(2 * PER_TENSOR))
            }
            op if op.is(Class::Collective) => {
                let peers = elements(std::slice::from_ref(node.operator.group().size()));
                peers.saturating_mul(if op == Op::AllReduce { read } else { 8 })
            }
            _ => 0,
        };
        PER_TENSOR.saturating_add(read.max(written)).saturating_add(steps)
    };
    let on_all_ranks = |node: &Node| {
        // Each rank looks among the others for one that has computed the same.
        let leaders = (0..graph.world_size()).filter(|&rank| node.replication.leader(rank) == rank);
        let distinct = leaders.count() as Work;
        on_a_rank(node).saturating_mul(distinct).saturating_add(ranks * (4 + distinct / 4))
    };
    graph.nodes().map(|(_, node)| on_all_ranks(node)).fold(0, Work::saturating_add)
}

/// The work of typing this many `nodes` on this many `ranks`.
pub(super) fn to_draft(nodes: usize, ranks: usize) -> Work {
    (nodes as Work + 1) * (PER_DRAFTED_NODE + ranks as Work)
}

/// The most elements of `shape` on a rank. The evaluator also steps along an empty tensor.
fn elements(shape: &[Int]) -> Work {
    let most = |size: &Int| size.values().and_then(|sizes| sizes.iter().copied().max());
    let sizes = shape.iter().map(|size| most(size).map_or(Work::MAX, |most| most.max(1) as Work));
    sizes.fold(1, Work::saturating_mul)
}
