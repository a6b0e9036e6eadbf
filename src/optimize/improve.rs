//! Rewrites a whole graph, stage by stage and region by region, on all cores.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use itertools::Itertools;
use rayon::prelude::*;

use super::Options;
use super::regions::{self, Region, Windows};
use super::solve::{Rules, Solution, solve};
use crate::dsl::{RuleSet, Stage};
use crate::ir::{Graph, NodeId};
use crate::saturate::Step;

/// A graph that equals the input.
pub(super) struct Rewritten {
    pub graph: Graph,
    /// The proof, which names nodes of the input.
    pub steps: Vec<Step>,
    /// For each node, the one of the input that it stands for.
    origins: Vec<NodeId>,
    /// Those that the latest pass solved it in.
    windows: Windows,
    is_new: bool,
}

impl Rewritten {
    fn unchanged(input: &Graph) -> Self {
        let (graph, origins) = (input.clone(), input.nodes().map(|(id, _)| id).collect());
        Self { graph, steps: vec![], origins, windows: Windows::default(), is_new: false }
    }

    /// The same with these of its regions replaced by their solutions.
    fn with(&self, plans: &[(&Region, &Solution)]) -> Self {
        let chosen = plans.iter().map(|(region, solution)| (*region, &solution.chosen));
        let (graph, moved_from) = regions::join(&self.graph, &chosen.collect_vec());
        let steps = plans.iter().flat_map(|(region, solution)| {
            let at = |step: &Step| self.origins[region.nodes[step.at.0].0];
            solution.steps.iter().map(move |step| Step { at: at(step), ..step.clone() })
        });
        Self {
            graph,
            steps: self.steps.iter().cloned().chain(steps).collect(),
            origins: moved_from.iter().map(|id| self.origins[id.0]).collect(),
            windows: moved_from.iter().map(|&id| self.windows.of(id)).collect(),
            is_new: self.is_new || plans.iter().any(|(_, solution)| solution.is_new),
        }
    }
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
    let mut search = Improver { options, fired: BTreeSet::new(), unfinished_regions: 0 };
    let mut candidates = vec![Rewritten::unchanged(input)];
    for stage in Stage::ALL {
        match stage {
            Stage::Routing if input.world_size() <= options.cluster.gpus_per_node => continue,
            // The algebra cannot see that work is nearly free within a kernel, and may have moved
            // it away. So the input gets its kernels too.
            Stage::Kernels if candidates.iter().all(|found| found.is_new) => {
                candidates.push(Rewritten::unchanged(input));
            }
            _ => {}
        }
        let rules = Rules::new(set, stage, options);
        let first_pass = |found| match stage {
            Stage::Algebra => search.with_batches(found, &rules),
            _ => vec![search.by_windows(found, &rules)],
        };
        let solved = candidates.into_iter().flat_map(first_pass).collect_vec();
        let bounded = rules.without_aggressive();
        candidates = solved.into_iter().map(|found| search.across_cuts(found, &bounded)).collect();
    }
    candidates.retain(|candidate| candidate.is_new);
    Improved { candidates, fired: search.fired, unfinished_regions: search.unfinished_regions }
}

struct Improver<'a> {
    options: &'a Options,
    fired: BTreeSet<String>,
    unfinished_regions: usize,
}

impl Improver<'_> {
    /// As [`Self::by_windows`], once with the batches that pay, if any do, and once with none.
    fn with_batches(&mut self, found: Rewritten, rules: &Rules) -> Vec<Rewritten> {
        let (singles, windows) = regions::cut(&found.graph, &Windows::default());
        let found = Rewritten { windows, ..found };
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
        let joined = choices.into_par_iter().rev().map(|is_chosen| {
            found.with(&is_chosen.iter().positions(|&chosen| chosen).map(solved).collect_vec())
        });
        joined.collect()
    }

    /// Solves each region, and a long one window by window.
    fn by_windows(&mut self, found: Rewritten, rules: &Rules) -> Rewritten {
        let found = Rewritten { windows: Windows::default(), ..found };
        if !rules.all().may_apply(&found.graph) {
            return found;
        }
        let (regions, windows) = regions::cut(&found.graph, &found.windows);
        self.rewrite(Rewritten { windows, ..found }, &regions, rules)
    }

    /// Cuts the graph elsewhere, to find the rewrites that span a cut of the pass before.
    fn across_cuts(&mut self, found: Rewritten, rules: &Rules) -> Rewritten {
        if !found.windows.is_cut() {
            return found;
        }
        let (mut regions, _) = regions::cut(&found.graph, &found.windows);
        regions.retain(|region| !region.members.iter().map(|&id| found.windows.of(id)).all_equal());
        self.rewrite(found, &regions, rules)
    }

    /// `found` with each of `regions` in the cheapest form that the rules find.
    fn rewrite(&mut self, found: Rewritten, regions: &[Region], rules: &Rules) -> Rewritten {
        let open =
            regions.iter().filter(|region| rules.all().may_apply(&region.graph)).collect_vec();
        let (solutions, kinds) = self.solve_all(&open, rules);
        let plans = open.into_iter().zip(kinds).map(|(region, kind)| (region, &solutions[kind]));
        let changed = plans.filter(|(_, solution)| solution.is_new).collect_vec();
        if changed.is_empty() { found } else { found.with(&changed) }
    }

    /// A solution for each kind of region, and each region's kind.
    fn solve_all(&mut self, regions: &[&Region], rules: &Rules) -> (Vec<Solution>, Vec<usize>) {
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
