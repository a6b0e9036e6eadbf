//! Rewrites a whole graph, region by region and on all cores.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use itertools::Itertools;
use rayon::prelude::*;

use super::Options;
use super::regions::{self, Region, Windows};
use super::solve::{Rules, Solution, solve};
use crate::dsl::{Numerics, Rule, RuleSet};
use crate::ir::{Graph, NodeId, Op};
use crate::saturate::{Rewrites, Step};

/// A graph that equals the input.
pub(super) struct Rewritten {
    pub graph: Graph,
    /// The proof, which names nodes of the input.
    pub steps: Vec<Step>,
    /// For each node, the one of the input that it stands for.
    origins: Vec<NodeId>,
    is_new: bool,
}

pub(super) struct Improved {
    /// Those that may be cheaper than the input, the most promising first. Only a schedule shows
    /// which is best, since buckets, overlap and memory span regions.
    pub candidates: Vec<Rewritten>,
    pub fired: BTreeSet<String>,
    pub unfinished_regions: usize,
}

/// `input` has no waits and no dead nodes.
pub(super) fn improve(input: &Graph, set: &RuleSet, options: &Options) -> Improved {
    let is_careful = |rule: &Rule| rule.numerics < Numerics::Aggressive;
    let is_algebra = |rule: &Rule| !rule.names_nodes() && !rule.names_shots();
    let careful = options.rewrites(set, |rule| is_algebra(rule) && is_careful(rule));
    let bold = options.rewrites(set, is_algebra);
    let kernels = options.rewrites(set, Rule::names_shots);
    let routing = options.rewrites(set, Rule::names_nodes);

    let mut search = Search { options, fired: BTreeSet::new(), unfinished_regions: 0 };
    let windows = regions::windows(input, &vec![0; input.len()]);
    let bold = (bold.rules().len() > careful.rules().len()).then_some(&bold);
    let mut candidates = search.first_pass(input, &windows, Rules { careful: &careful, bold });
    if windows.iter().any(|&window| window != 0) {
        let mend = |candidate| search.mend_seams(candidate, &windows, &careful);
        candidates = candidates.into_iter().map(mend).collect();
    }
    if input.world_size() > options.cluster.gpus_per_node && routing.rules().len() > 0 {
        candidates = candidates.into_iter().map(|found| search.route(found, &routing)).collect();
    }
    if kernels.rules().len() > 0 {
        candidates = search.choose_kernels(input, candidates, &kernels);
    }
    candidates.retain(|candidate| candidate.is_new);
    Improved { candidates, fired: search.fired, unfinished_regions: search.unfinished_regions }
}

struct Search<'a> {
    options: &'a Options,
    fired: BTreeSet<String>,
    unfinished_regions: usize,
}

impl Search<'_> {
    /// The input with the batches that pay, if any do, and with none.
    fn first_pass(&mut self, input: &Graph, windows: &Windows, rules: Rules) -> Vec<Rewritten> {
        let singles = regions::split(input, windows);
        let batches = regions::batches(&singles);
        let all = singles.iter().chain(batches.iter().map(|batch| &batch.region)).collect_vec();
        let (solutions, kinds) = self.solve_all(&all, rules);
        let solved = |index: usize| (all[index], &solutions[kinds[index]]);

        let mut is_chosen = (0..all.len()).map(|index| index < singles.len()).collect_vec();
        let mut choices = vec![is_chosen.clone()];
        for (index, batch) in (singles.len()..).zip(&batches) {
            let apart: i128 = batch.members.iter().map(|&member| solved(member).1.score).sum();
            if solved(index).1.score < apart {
                is_chosen[index] = true;
                batch.members.iter().for_each(|&member| is_chosen[member] = false);
            }
        }
        choices.extend((is_chosen != choices[0]).then_some(is_chosen));
        let origins = input.nodes().map(|(id, _)| id).collect_vec();
        let joined = choices.into_par_iter().rev().map(|is_chosen| {
            let plans = is_chosen.iter().positions(|&chosen| chosen).map(solved).collect_vec();
            joined(input, &origins, &plans)
        });
        joined.collect()
    }

    /// Cuts the graph elsewhere, to find the rewrites that span a cut of the first pass.
    fn mend_seams(&mut self, found: Rewritten, first: &Windows, rewrites: &Rewrites) -> Rewritten {
        let earlier = found.origins.iter().map(|origin| first[origin.0]).collect_vec();
        let mut regions = regions::split(&found.graph, &regions::windows(&found.graph, &earlier));
        regions.retain(|region| !region.members.iter().map(|id| earlier[id.0]).all_equal());
        self.later_pass(found, &regions, rewrites)
    }

    /// Rules that name `nodes` choose how a collective travels. They come last, as they would
    /// multiply the forms of all that follows it.
    fn route(&mut self, found: Rewritten, rewrites: &Rewrites) -> Rewritten {
        let windows = regions::windows(&found.graph, &vec![0; found.graph.len()]);
        let mut regions = regions::split(&found.graph, &windows);
        regions.retain(|region| region.graph.collectives().next().is_some());
        self.later_pass(found, &regions, rewrites)
    }

    /// Rules that name `shots` come after all others. Extraction cannot see that an epilogue is
    /// nearly free, and would move it out of its kernel. So the input with its kernels also runs.
    fn choose_kernels(
        &mut self,
        input: &Graph,
        mut candidates: Vec<Rewritten>,
        rewrites: &Rewrites,
    ) -> Vec<Rewritten> {
        if candidates.iter().all(|candidate| candidate.is_new) {
            let origins = input.nodes().map(|(id, _)| id).collect();
            candidates.push(Rewritten {
                graph: input.clone(),
                steps: vec![],
                origins,
                is_new: false,
            });
        }
        let has_kernel = |region: &Region| {
            region.graph.nodes().any(|(_, node)| matches!(node.op(), Op::AllReduce | Op::AllToAll))
        };
        let with_kernels = |found: Rewritten| {
            let mut regions = regions::split(&found.graph, &vec![0; found.graph.len()]);
            regions.retain(has_kernel);
            self.later_pass(found, &regions, rewrites)
        };
        candidates.into_iter().map(with_kernels).collect()
    }

    fn later_pass(
        &mut self,
        found: Rewritten,
        regions: &[Region],
        careful: &Rewrites,
    ) -> Rewritten {
        let regions = regions.iter().collect_vec();
        let (solutions, kinds) = self.solve_all(&regions, Rules { careful, bold: None });
        let plans = regions.into_iter().zip(kinds).map(|(region, kind)| (region, &solutions[kind]));
        let changed = plans.filter(|(_, solution)| solution.is_new).collect_vec();
        if changed.is_empty() {
            return found;
        }
        let next = joined(&found.graph, &found.origins, &changed);
        Rewritten { steps: [found.steps, next.steps].concat(), ..next }
    }

    /// A solution for each kind of region, and each region's kind.
    fn solve_all(&mut self, regions: &[&Region], rules: Rules) -> (Vec<Solution>, Vec<usize>) {
        let (kinds, options) = (regions::kinds(regions.iter().copied()), self.options);
        let distinct = kinds.iter().zip(regions).unique_by(|(kind, _)| **kind);
        // The largest go first, so that no core is left with one at the end.
        let jobs = distinct.sorted_by_key(|(_, region)| Reverse(region.graph.len()));
        let (total, done) = (jobs.len(), AtomicUsize::new(0));
        options.progress.report(0, total);
        let solved = jobs.par_bridge().map(|(&kind, region)| {
            let solution = solve(&region.graph, rules, options);
            options.progress.report(done.fetch_add(1, Ordering::Relaxed) + 1, total);
            (kind, solution)
        });
        let solved = solved.collect::<Vec<_>>().into_iter().sorted_by_key(|(kind, _)| *kind);
        let solutions = solved.map(|(_, solution)| solution).collect_vec();
        self.fired.extend(solutions.iter().flat_map(|solution| solution.fired.iter().cloned()));
        self.unfinished_regions += kinds.iter().filter(|&&kind| !solutions[kind].complete).count();
        (solutions, kinds)
    }
}

/// `origins` gives, for each node of `graph`, the one of the input that it stands for.
fn joined(graph: &Graph, origins: &[NodeId], plans: &[(&Region, &Solution)]) -> Rewritten {
    let chosen = plans.iter().map(|(region, solution)| (*region, &solution.chosen));
    let (graph, moved_from) = regions::join(graph, &chosen.collect_vec());
    let steps = plans.iter().flat_map(|(region, solution)| {
        let at = |step: &Step| origins[region.nodes[step.at.0].0];
        solution.steps.iter().map(move |step| Step { at: at(step), ..step.clone() })
    });
    let origins = moved_from.iter().map(|id| origins[id.0]).collect();
    let is_new = plans.iter().any(|(_, solution)| solution.is_new);
    Rewritten { graph, steps: steps.collect(), origins, is_new }
}
