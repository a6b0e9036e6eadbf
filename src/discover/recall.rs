//! Measures how many built-in rules discovery finds again. This takes minutes:
//!
//! `cargo test --release --lib recall -- --ignored --nocapture`

use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;

use super::derive::{BUDGET, beside};
use super::{Request, discover};
use crate::dsl::{Numerics, Rule, RuleSet};
use crate::ir::Graph;
use crate::optimize::Options;
use crate::saturate::{Rewrites, saturate};
use crate::verify::left_sides;

const TAKEN_AWAY: [&str; 3] = ["gather", "linearity", "collectives"];
const INSTANCES: usize = 40;

/// Both sides of `rule`, on the checker's instances, as far as the optimizer would rewrite those.
fn sides(rule: &Arc<Rule>) -> Vec<(Graph, Graph)> {
    // Some limits ask for what only an e-graph knows.
    let guards = rule.guards.iter().filter(|guard| !guard.only_limits).cloned().collect();
    let (unlimited, alone) = (Rule { guards, ..Rule::clone(rule) }, Rewrites::new([rule], 2));
    let sides = |left: Graph| {
        let found = unlimited.matches(&left, left.outputs[0], 8);
        let replacement = found.iter().find_map(|x| unlimited.instantiate(&left, x).ok())?;
        let mut right = left.clone();
        right.outputs = replacement.append_to(&mut right);
        saturate(&left, &alone, BUDGET).has_form(&right).then_some((left, right))
    };
    let drawn = left_sides(&RuleSet::default(), &unlimited, 10 * INSTANCES, 0);
    // Peer kernels are chosen in a later stage than the algebra.
    let is_plain = |graph: &Graph| graph.collectives().all(|(_, x)| x.operator.shots() == 0);
    drawn.into_iter().filter(is_plain).filter_map(sides).take(INSTANCES).collect()
}

/// On what share of its instances `others` prove `rule` from both sides, and from the left alone.
fn shares(rule: &Arc<Rule>, others: &[&Arc<Rule>]) -> [f64; 2] {
    let (sides, rewrites) = (sides(rule), beside(others.iter().copied(), rule.numerics));
    let share = |start: &dyn Fn(&Graph, &Graph) -> Graph| {
        let is_derived = |(left, right): &&(Graph, Graph)| {
            saturate(&start(left, right), &rewrites, BUDGET).has_form(right)
        };
        sides.iter().filter(is_derived).count() as f64 / sides.len().max(1) as f64
    };
    let both = |left: &Graph, right: &Graph| {
        let mut both = right.clone();
        both.outputs.insert(0, left.outputs[0]);
        both
    };
    [share(&both), share(&|left, _| left.clone())]
}

/// How many of `rules` follow from `others` on nine instances in ten. Prints more.
pub(crate) fn count_derived(rules: &[&Arc<Rule>], others: &[&Arc<Rule>]) -> usize {
    let shares: Vec<_> = rules.par_iter().map(|rule| shares(rule, others)).collect();
    for (rule, [both, left]) in rules.iter().zip(&shares) {
        println!("{:<28} {both:.2} {left:.2}", rule.name);
    }
    let count = |way: usize, least: f64| shares.iter().filter(|x| x[way] >= least).count();
    for (way, start) in ["both sides", "the left side"].iter().enumerate() {
        let [all, most, half] = [1.0, 0.9, 0.5].map(|least| count(way, least));
        let total = rules.len();
        println!("of {total}, from {start}: {all} always, {most} on 90%, {half} on 50%");
    }
    count(0, 0.9)
}

#[test]
#[ignore = "takes minutes"]
fn two_thirds_of_three_packs_are_found_again() {
    let (all, mut known) = (RuleSet::built_in(), RuleSet::built_in());
    known.leave_out(&TAKEN_AWAY.map(str::to_owned)).unwrap();
    let packs = all.packs.iter().filter(|pack| TAKEN_AWAY.contains(&pack.name.as_str()));
    let lost = packs.flat_map(|pack| &pack.rules).collect_vec();
    let before = count_derived(&lost, &known.rules().collect_vec());

    let options = &Options { numerics: Numerics::Aggressive, ..Options::default() };
    let request = Request { known: &known, options, budget: usize::MAX, progress: &|_, _, _| () };
    let found = discover(None, request).unwrap().rules;
    let found = super::numerics::confined(&found.into_iter().map(|(rule, _)| rule).collect_vec());
    let after = count_derived(&lost, &known.rules().chain(&found.rules).collect_vec());
    assert!(3 * after >= 2 * lost.len(), "{before} before, {after} after, of {}", lost.len());
}
