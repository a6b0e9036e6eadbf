//! Examines left sides within a budget, and keeps the rules that are new.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use itertools::Itertools;
use rayon::prelude::*;

use super::conjecture::conjectures;
use super::derive::{beside, is_derived};
use super::numerics::classified;
use super::spell::spell;
use super::tidy::without_lone_members;
use super::{Phase, Request, Tally, patterns, terms, words};
use crate::dsl::{Numerics, Rule};

pub(super) struct Search<'a> {
    request: Request<'a>,
    /// They are proved and named, but not yet checked in full.
    pub found: Vec<Arc<Rule>>,
    pub tally: Tally,
}

impl<'a> Search<'a> {
    pub fn new(request: Request<'a>) -> Self {
        Self { request, found: vec![], tally: Tally::default() }
    }

    /// Keeps the new rules with these left sides that are `is_wanted`. Smaller left sides go first,
    /// so that their rules can derive those of larger ones.
    pub fn examine(&mut self, patterns: &[Arc<Rule>], is_wanted: impl Fn(&Rule) -> bool + Sync) {
        let Request { known, options, budget, progress } = self.request;
        let count = patterns.len().min(budget - self.tally.examined);
        self.tally.examined += count;
        self.tally.unexamined += patterns.len() - count;
        let done = AtomicUsize::new(0);
        for level in patterns[..count].chunk_by(|a, b| patterns::size(a) == patterns::size(b)) {
            let known = beside(known.rules().chain(&self.found), Numerics::default());
            let results = level.par_iter().with_max_len(1).map(|pattern| {
                let is_new = |rule: &Rule| is_wanted(rule) && !is_derived(rule, &known);
                let found = conjectures(pattern, &options.cluster, is_new);
                let new = found.proved.iter().flat_map(classified).collect_vec();
                progress(Phase::Examining, done.fetch_add(1, Ordering::Relaxed) + 1, count);
                (new, found.old, found.unproved)
            });
            let mut candidates = vec![];
            for (new, derived, unproved) in results.collect::<Vec<_>>() {
                candidates.extend(new);
                self.tally.derived += derived;
                self.tally.unproved += unproved;
            }
            merged(candidates).iter().for_each(|rule| self.keep_if_new(rule));
        }
    }

    fn keep_if_new(&mut self, rule: &Rule) {
        let earlier = || self.request.known.rules().chain(&self.found);
        if is_derived(rule, &beside(earlier(), rule.numerics)) {
            self.tally.derived += 1;
        } else if rule.numerics > self.request.options.numerics {
            self.tally.too_loose += 1;
        } else {
            let name = words::name(rule, |name| earlier().any(|other| other.name == name));
            self.found.extend(terms::parse(&spell(&Rule { name, ..rule.clone() })));
        }
    }
}

/// Joins the rules that differ only in the members of their class.
fn merged(rules: Vec<Rule>) -> Vec<Rule> {
    let mut joined = Vec::<(String, Rule)>::new();
    for rule in rules {
        let mut bare = rule.clone();
        bare.variables.iter_mut().for_each(|variable| variable.members.clear());
        let text = spell(&bare);
        let Some((_, earlier)) = joined.iter_mut().find(|(other, _)| *other == text) else {
            joined.push((text, rule));
            continue;
        };
        for (all, own) in earlier.variables.iter_mut().zip(&rule.variables) {
            all.members =
                all.members.iter().chain(&own.members).copied().sorted().dedup().collect();
        }
    }
    joined.iter().map(|(_, rule)| without_lone_members(rule)).collect()
}
