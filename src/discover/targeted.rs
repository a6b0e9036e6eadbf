//! Searches around the collectives of one graph, and keeps the rules that make its plan cheaper.

use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;

use super::Request;
use super::numerics::{Checked, checked, confined};
use super::patterns::patterns;
use super::search::Search;
use crate::diagnostic::Result;
use crate::dsl::{Floats, Rule, RuleSet, Stage};
use crate::ir::Graph;
use crate::optimize::regions::{self, Windows};
use crate::optimize::{Optimized, rewrite};
use crate::saturate::{Budget, Rewrites, Saturated, saturate};
use crate::schedule::Estimate;
use crate::threads::try_map;

/// What a rule is predicted to do for the graph, if all other rules are there.
pub(crate) struct Gain {
    pub without: Estimate,
    pub with: Estimate,
}

pub(super) struct Target<'a> {
    pub graph: &'a Graph,
    pub request: Request<'a>,
}

impl Target<'_> {
    /// The rules that the cheapest plan needs, the greatest gain first.
    pub fn rules(&self, search: &mut Search) -> Result<Vec<(Checked, Gain)>> {
        let mut pending = patterns();
        let mut rules = vec![];
        // A new rule carries a collective further, to operators that it had not met before.
        let mut best = loop {
            let optimized = self.optimized(&rules)?;
            let forms = self.forms(&optimized, &rules);
            let is_met = |pattern: &Arc<Rule>| forms.iter().any(|forms| forms.has_match(pattern));
            let met: Vec<_>;
            (met, pending) = pending.into_par_iter().partition(is_met);
            search.examine(&met, |rule| forms.iter().any(|forms| forms.would_grow(rule)));
            if search.found.len() == rules.len() {
                break optimized;
            }
            let unchecked = |rule: &Arc<Rule>| Checked { rule: rule.clone(), floats: Floats::All };
            rules = search.found.iter().map(unchecked).collect();
        };

        // The full check is slow, so only the rules that a plan uses get it.
        let mut passed = Vec::<Checked>::new();
        loop {
            let (used, unused): (Vec<_>, _) = rules.into_iter().partition(|x| uses(&best, x));
            if used.is_empty() {
                break;
            }
            let used = used.into_iter().map(|own| own.rule).collect_vec();
            passed.extend(checked(&used, self.request)?);
            rules = unused;
            best = self.optimized(&[&passed[..], &rules].concat())?;
        }
        passed.retain(|own| uses(&best, own));
        self.ranked(passed)
    }

    /// Drops each rule that the plan can do without, and sorts the others.
    fn ranked(&self, mut rules: Vec<Checked>) -> Result<Vec<(Checked, Gain)>> {
        let score = |estimate: &Estimate| self.request.options.objective.score(estimate.price());
        let mut with = self.optimized(&rules)?.after;
        loop {
            let without = try_map(&(0..rules.len()).collect_vec(), |&index| {
                Ok(self.optimized(&[&rules[..index], &rules[index + 1..]].concat())?.after)
            })?;
            if let Some(idle) = without.iter().rposition(|own| score(own) <= score(&with)) {
                rules.remove(idle);
                with = without[idle].clone();
                continue;
            }
            let gains = without.into_iter().map(|without| Gain { without, with: with.clone() });
            let ranked = rules.into_iter().zip(gains);
            return Ok(ranked.sorted_by_key(|(_, gain)| -score(&gain.without)).collect());
        }
    }

    fn optimized(&self, new: &[Checked]) -> Result<Optimized> {
        rewrite(self.graph, &self.with(new), self.request.options)
    }

    /// The known rules and the `new` ones, as `--rules` would load those.
    fn with(&self, new: &[Checked]) -> RuleSet {
        let mut set = self.request.known.clone();
        set.packs.push(confined(new));
        set
    }

    /// All that the rules make of each kind of region that communicates, unless no collective stays.
    /// The input counts too, since a plan may have left the way that a new rule would open.
    fn forms(&self, optimized: &Optimized, new: &[Checked]) -> Vec<Saturated> {
        let communicates = |graph: &Graph| graph.collectives().next().is_some();
        let set = self.with(new);
        let allowed =
            set.of_stage(Stage::Algebra).filter(|x| x.numerics <= self.request.options.numerics);
        let rewrites = Rewrites::new(allowed, self.request.options.cluster.gpus_per_node);
        let graphs = [&optimized.input, &optimized.plan];
        let graphs = graphs.into_iter().filter(|_| communicates(&optimized.plan));
        let regions = graphs.flat_map(|graph| regions::cut(graph, &Windows::default()).0);
        let regions = regions.filter(|region| communicates(&region.graph));
        let regions = regions.unique_by(|region| region.structure()).collect_vec();
        let forms = |graph| saturate(graph, &rewrites, Budget::for_graph(graph));
        regions.par_iter().map(|region| forms(&region.graph)).collect()
    }
}

fn uses(optimized: &Optimized, own: &Checked) -> bool {
    optimized.rule_counts().contains_key(own.rule.name.as_str())
}
