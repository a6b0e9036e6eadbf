//! The cheapest form of one region.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;

use super::Options;
use super::half::Halves;
use crate::dsl::{Numerics, Rule, RuleSet, Stage};
use crate::extract::extract;
use crate::ir::{Graph, NodeId, Op, Operator, Rebuild};
use crate::saturate::{Budget, Chosen, Rewrites, Saturated, Step, saturate};

pub(super) struct Solution {
    pub chosen: Chosen,
    /// Whether that is not just the region as it was.
    pub is_new: bool,
    pub score: i128,
    pub steps: Vec<Step>,
    pub fired: BTreeSet<String>,
    pub complete: bool,
}

impl Solution {
    /// The same solution, if it was found for a graph whose nodes stand for `origins`.
    pub fn with_origins(mut self, origins: &[NodeId]) -> Self {
        for origin in &mut self.chosen.origins {
            (origin.node, origin.place) = (origins[origin.node.0], origins[origin.place.0]);
        }
        self.steps.iter_mut().for_each(|step| step.at = origins[step.at.0]);
        self
    }
}

/// The rules of one stage, as far as their numerics are allowed.
pub(super) struct Rules {
    /// None of these is aggressive.
    bounded: Rewrites,
    /// The same with the aggressive ones, if there are any.
    aggressive: Option<Rewrites>,
}

impl Rules {
    pub fn new(set: &RuleSet, stage: Stage, options: &Options) -> Self {
        let allowed = set.of_stage(stage).filter(|rule| rule.numerics <= options.numerics);
        let is_bounded = |rule: &&Arc<Rule>| rule.numerics < Numerics::Aggressive;
        let (allowed, ranks_per_node) = (allowed.collect_vec(), options.cluster.gpus_per_node);
        let bounded = Rewrites::new(allowed.iter().copied().filter(is_bounded), ranks_per_node);
        let has_aggressive = !allowed.iter().all(is_bounded);
        Self { bounded, aggressive: has_aggressive.then(|| Rewrites::new(allowed, ranks_per_node)) }
    }

    pub fn all(&self) -> &Rewrites {
        self.aggressive.as_ref().unwrap_or(&self.bounded)
    }

    /// Recovery has no fences, since it only returns to what the program would be on one device.
    pub fn for_recovery(set: &RuleSet, options: &Options) -> Rewrites {
        let Self { bounded, aggressive } = Self::new(set, Stage::Recovery, options);
        let is_barred = |rule: &Rule| options.has_own_lengths && rule.undoes_reduction();
        aggressive.unwrap_or(bounded).without(is_barred).inverting_gathers()
    }

    pub fn without_aggressive(self) -> Self {
        Self { aggressive: None, ..self }
    }
}

pub(super) fn solve(graph: &Graph, rules: &Rules, options: &Options) -> Solution {
    let mut restarts = None;
    let halves = rules.aggressive.as_ref().map(|_| Halves::find(graph));
    let bounded = within_bound(&rules.bounded, Numerics::Reassociate, |bounded| {
        let mut saturated = saturate(graph, bounded, Budget::for_graph(graph));
        if let (None, Some(aggressive), Some(halves)) = (&restarts, &rules.aggressive, &halves) {
            let found = saturated.restarts(graph, aggressive, |id| halves.contains(id));
            restarts = Some((aggressive, found));
        }
        cheapest(graph, &mut saturated, options)
    });
    let Some(((aggressive, restarts), halves)) = restarts.zip(halves) else { return bounded };

    // Fences may hide something from the bounded rules, so their own plan stays in the race.
    let (fenced, origins) = with_fences(graph, &restarts, halves);
    let mut saturated = saturate(&fenced, aggressive, Budget::for_graph(&fenced));
    let aggressive = cheapest(&fenced, &mut saturated, options).with_origins(&origins);
    let (fired, complete) =
        (&aggressive.fired | &bounded.fired, aggressive.complete && bounded.complete);
    // A plan that only moved into f16 would be reported as no more than reassociated.
    let is_needed = aggressive.steps.iter().any(|step| step.numerics() == Numerics::Aggressive);
    let wins = is_needed && aggressive.score < bounded.score;
    Solution { fired, complete, ..if wins { aggressive } else { bounded } }
}

/// What `search` finds, repeated without each irreversible rule that its proof uses backwards.
///
/// An e-graph holds only equalities. R(a - b) may stand for R(a) - R(b), and where a graph needs
/// both, extraction could as well put the second for the first, which loses digits.
pub(super) fn within_bound(
    rules: &Rewrites,
    numerics: Numerics,
    mut search: impl FnMut(&Rewrites) -> Solution,
) -> Solution {
    let found = search(rules);
    let reversed = found.steps.iter().filter(|step| step.numerics() > numerics);
    let reversed = reversed.filter_map(|step| step.rule.as_ref()).collect_vec();
    if reversed.is_empty() {
        return found;
    }
    let rules = rules.without(|rule| reversed.iter().any(|other| other.name == rule.name));
    within_bound(&rules, numerics, search)
}

fn cheapest(graph: &Graph, saturated: &mut Saturated, options: &Options) -> Solution {
    let choices = options.choices(saturated, graph);
    // The input's own operators stay legal, so that the input itself is always a solution.
    let is_legal = |operator: &Operator| {
        options.cluster.target.runs(operator)
            || graph.nodes().any(|(_, node)| node.operator == *operator)
    };
    let legal = |class| choices.operators(class).map(is_legal).collect_vec();
    let legal = (0..choices.problem.classes.len()).map(legal).collect_vec();
    let extraction = extract(&choices.problem, &choices.start, |class, pick| legal[class][pick]);
    let chosen = choices.build(&extraction.selection);
    // Extraction can only guess at fusion, so the full estimate has the last word.
    let (before, after) = (options.score(graph), options.score(&chosen.graph));
    let (steps, chosen) = match after < before {
        true => (saturated.proof(&chosen), chosen),
        false => (vec![], Chosen::unchanged(graph)),
    };
    Solution {
        chosen,
        is_new: after < before,
        score: before.min(after),
        steps,
        fired: saturated.fired().map(str::to_owned).collect(),
        complete: saturated.complete && extraction.complete,
    }
}

/// `graph` with its `halves` in f16 and a fence after each of `restarts`, and for each node the one
/// that it stands for.
fn with_fences(graph: &Graph, restarts: &[NodeId], mut halves: Halves) -> (Graph, Vec<NodeId>) {
    let (mut rebuild, mut origins) = (Rebuild::new(graph), vec![]);
    for (id, _) in graph.nodes() {
        halves.copy(&mut rebuild, id, |new, value| match restarts.contains(&id) {
            true => new.add("", Op::Fence, &[value], &[]).unwrap_or(value),
            false => value,
        });
        origins.resize(rebuild.new.len(), id);
    }
    let fenced = rebuild.finish();
    let live = fenced.liveness();
    let is_kept = |id: NodeId| live[id.0] || fenced[id].op() == Op::Input;
    let origins = fenced.nodes().filter(|(id, _)| is_kept(*id)).map(|(id, _)| origins[id.0]);
    (fenced.keeping(is_kept), origins.collect())
}
