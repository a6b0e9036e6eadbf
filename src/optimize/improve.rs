//! Rewrites a whole graph, stage by stage and region by region, on all cores.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use itertools::Itertools;
use rayon::prelude::*;

use super::Options;
use super::recover::{is_worth_recovering, recover};
use super::regions::{self, Region, Structure, Windows};
use super::solve::{Rules, Solution, solve};
use crate::dsl::{RuleSet, Stage};
use crate::ir::{Graph, NodeId};
use crate::saturate::{Rewrites, Step};

/// A graph that equals the input.
pub(super) struct Rewritten {
    pub graph: Graph,
    /// The proof, which names nodes of the input.
    pub steps: Vec<Step>,
    /// For each node, the one of the input that it stands for.
    origins: Vec<NodeId>,
    /// The windows in which the latest pass solved this graph.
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
    let mut search =
        Improver { options, solved: HashMap::new(), fired: BTreeSet::new(), unfinished_regions: 0 };
    let mut candidates = vec![Rewritten::unchanged(input)];
    for stage in Stage::ALL {
        match stage {
            // Only the algebra's results show where recovery pays, so the two run together.
            Stage::Recovery => continue,
            Stage::Routing if options.cluster.routes_well(input.world_size()) => continue,
            // The algebra cannot see that work is nearly free within a kernel, and may have moved
            // it away. So the input gets its kernels too.
            Stage::Kernels if candidates.iter().all(|found| found.is_new) => {
                candidates.push(Rewritten::unchanged(input));
            }
            _ => {}
        }
        let rules = Rules::new(set, stage, options);
        let first_pass = |found| match stage {
            Stage::Algebra => {
                search.with_recovery(found, &Rules::for_recovery(set, options), &rules)
            }
            _ => vec![search.by_windows(found, &rules)],
        };
        let solved = candidates.into_iter().flat_map(first_pass).collect_vec();
        let bounded = rules.without_aggressive();
        search.solved.clear();
        candidates = solved.into_iter().map(|found| search.across_cuts(found, &bounded)).collect();
        search.solved.clear();
    }
    candidates.retain(|candidate| candidate.is_new);
    Improved { candidates, fired: search.fired, unfinished_regions: search.unfinished_regions }
}

struct Improver<'a> {
    options: &'a Options,
    /// What the current rules have made of each kind of region.
    solved: HashMap<Structure, Arc<Solution>>,
    fired: BTreeSet<String>,
    unfinished_regions: usize,
}

impl Improver<'_> {
    /// As [`Self::with_batches`], and also from the whole-tensor form of the regions that gain by it.
    fn with_recovery(
        &mut self,
        input: Rewritten,
        back: &Rewrites,
        rules: &Rules,
    ) -> Vec<Rewritten> {
        let regions = regions::split(&input.graph, &Windows::default());
        let kinds = regions::kinds(&regions);
        let firsts = regions.iter().zip(&kinds).unique_by(|(_, kind)| **kind).collect_vec();
        let recovered = firsts.par_iter().map(|(region, _)| {
            let is_open = back.may_apply(&region.graph) && is_worth_recovering(&region.graph);
            is_open.then(|| recover(&region.graph, back, self.options))
        });
        let recovered: Vec<_> = recovered.collect();
        self.fired.extend(recovered.iter().flatten().flat_map(|found| found.fired.iter().cloned()));
        let with_kinds = |is_wanted: &dyn Fn(usize) -> bool| {
            let plans = regions.iter().zip(&kinds).filter_map(|(region, &kind)| {
                Some((region, recovered[kind].as_ref().filter(|s| s.is_new && is_wanted(kind))?))
            });
            let plans = plans.collect_vec();
            (!plans.is_empty()).then(|| input.with(&plans))
        };
        let Some(whole) = with_kinds(&|_| true) else { return self.with_batches(input, rules).0 };

        let members = regions.iter().zip(&kinds);
        let kind_of: HashMap<NodeId, usize> = members
            .flat_map(|(region, &kind)| region.members.iter().map(move |&id| (id, kind)))
            .collect();
        let by_kind = |scores: Vec<(NodeId, i128)>| {
            let scores = scores.into_iter().map(|(id, score)| (kind_of.get(&id).copied(), score));
            scores.into_grouping_map().sum()
        };
        let (as_given, before) = self.with_batches(input.with(&[]), rules);
        let (before, after) = (by_kind(before), by_kind(self.with_batches(whole, rules).1));
        let best = with_kinds(&|kind| after.get(&Some(kind)) < before.get(&Some(kind)));
        best.into_iter().flat_map(|best| self.with_batches(best, rules).0).chain(as_given).collect()
    }

    /// As [`Self::by_windows`], with the deep batches that pay, with the shallow ones, and with none.
    /// Also gives each region's best score, beside a node of the input that the region stands for.
    fn with_batches(
        &mut self,
        found: Rewritten,
        rules: &Rules,
    ) -> (Vec<Rewritten>, Vec<(NodeId, i128)>) {
        let (singles, windows) = regions::cut(&found.graph, &Windows::default());
        let found = Rewritten { windows, ..found };
        let batches = regions::batches(&singles);
        let all = singles.iter().chain(batches.iter().map(|batch| &batch.region)).collect_vec();
        let solutions = self.solve_all(&all, rules);
        let mut scores = solutions.iter().map(|solution| solution.score).collect_vec();

        // For each single region, the one among `all` that stands for it.
        let mut owners = (0..singles.len()).collect_vec();
        let mut choices = vec![owners.clone()];
        for is_deep in [false, true] {
            for (index, batch) in (singles.len()..).zip(&batches) {
                let apart = batch.members.iter().map(|&member| scores[member]).sum();
                if batch.is_deep == is_deep && scores[index] < apart {
                    for &member in &batch.members {
                        owners[member] = index;
                        scores[member] = scores[index] / batch.members.len() as i128;
                    }
                }
            }
            choices.extend((!choices.contains(&owners)).then(|| owners.clone()));
        }
        let joined = choices.into_par_iter().rev().map(|owners| {
            let chosen = owners.into_iter().sorted().dedup();
            found.with(&chosen.map(|index| (all[index], &*solutions[index])).collect_vec())
        });
        let origins = singles.iter().map(|region| found.origins[region.members[0].0]);
        (joined.collect(), origins.zip(scores).collect())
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
        let solutions = self.solve_all(&open, rules);
        let plans = open.into_iter().zip(solutions.iter().map(Arc::as_ref));
        let changed = plans.filter(|(_, solution)| solution.is_new).collect_vec();
        if changed.is_empty() { found } else { found.with(&changed) }
    }

    /// A solution for each region. Like regions are solved once.
    fn solve_all(&mut self, regions: &[&Region], rules: &Rules) -> Vec<Arc<Solution>> {
        let (structures, options) =
            (regions.iter().map(|r| r.structure()).collect_vec(), self.options);
        let new = structures.iter().zip(regions).filter(|(key, _)| !self.solved.contains_key(key));
        let new = new.collect_vec();
        // The largest go first, so that no core is left with one at the end.
        let jobs =
            new.iter().unique_by(|(key, _)| key).sorted_by_key(|(_, r)| Reverse(r.graph.len()));
        let (total, done) = (jobs.len(), AtomicUsize::new(0));
        options.progress.report(0, total);
        let solved = jobs.par_bridge().map(|&(key, region)| {
            let solution = solve(&region.graph, rules, options);
            options.progress.report(done.fetch_add(1, Ordering::Relaxed) + 1, total);
            (key.clone(), Arc::new(solution))
        });
        let solved: Vec<_> = solved.collect();
        self.fired.extend(solved.iter().flat_map(|(_, solution)| solution.fired.iter().cloned()));
        self.solved.extend(solved);
        self.unfinished_regions += new.iter().filter(|(key, _)| !self.solved[key].complete).count();
        structures.iter().map(|key| self.solved[key].clone()).collect()
    }
}
