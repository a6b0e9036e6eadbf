//! Turns one left side into proved rules: finds right sides, and the weakest guards of each.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::Itertools;

use super::examples::{Example, Traffic, examples};
use super::spell::spell;
use super::synthesis::{generalize, right_sides};
use super::terms::{self, call, communicates, guard, is_local, named_op};
use super::tidy::{equation, tidy};
use super::vocabulary::{Condition, Vocabulary, kind};
use crate::cost::Cluster;
use crate::dsl::{Numerics, Rule, RuleSet, Term};
use crate::ir::{Attr, AttrKind, Op, ReduceOp};
use crate::prove::prove;

/// On how many examples right sides are enumerated. Between these bounds, each case gets one.
const LEAST_PROBES: usize = 8;
const MOST_PROBES: usize = 32;
/// How many of the right sides of one example are tried.
const TRIES: usize = 2;

pub(super) struct Conjectures {
    /// The most widely applicable first. Their numerics are not yet known.
    pub proved: Vec<Rule>,
    /// How many others were not new, and so were not taken to the prover.
    pub old: usize,
    /// How many others held on every example that their guards allow.
    pub unproved: usize,
}

/// The rules with the left side of `pattern`. Proofs are slow, so only what `is_new` gets one.
pub(super) fn conjectures(
    pattern: &Rule,
    cluster: &Cluster,
    is_new: impl Fn(&Rule) -> bool,
) -> Conjectures {
    let (examples, vocabulary) = (examples(pattern), Vocabulary::of(pattern));
    let conditions = vocabulary.conditions();
    let truth = |x: &Example| conditions.iter().map(|c| x.instance.satisfies(&c.term)).collect();
    let truths = examples.iter().map(truth).collect();
    let study = Study { examples: &examples, conditions: &conditions, truths, cluster };

    let [mut proved, mut old, mut unproved]: [Vec<Rule>; 3] = Default::default();
    for probe in study.probes() {
        let example = &examples[probe];
        let applies = |rule: &Rule| example.instance.rewritten(rule).is_some();
        if proved.iter().chain(&old).chain(&unproved).any(applies) {
            continue;
        }
        for right in right_sides(pattern, &vocabulary, example, cluster).into_iter().take(TRIES) {
            let rule = Rule { right: vec![right], ..pattern.clone() };
            let rule = generalize(rule, &vocabulary, example, &examples);
            let candidate = Candidate::new(rule, &study);
            let Some(guards) = candidate.fewest_guards(probe) else { continue };
            let Some(limits) = candidate.limits(&guards, &vocabulary) else { continue };
            let limited = |mut rule: Rule| {
                rule.guards.extend(limits.iter().map(|limit| guard(limit.clone(), true)));
                rule
            };
            let widest = candidate.with_more_reductions(&guards, |_| true);
            if !is_new(&tidy(&limited(widest.clone()))) {
                old.push(widest);
                break;
            }
            match candidate.proved(&guards, probe) {
                Some(rule) => {
                    proved.push(limited(rule));
                    break;
                }
                None => unproved.push(candidate.with(&guards)),
            }
        }
    }
    let reach = |rule: &Rule| examples.iter().filter(|x| x.verdict(rule).is_some()).count();
    let proved = proved.iter().sorted_by_cached_key(|rule| Reverse(reach(rule)));
    Conjectures { proved: proved.map(tidy).collect(), old: old.len(), unproved: unproved.len() }
}

/// Whether the sides of `rule` are proved equal, once it is written as it will be.
pub(super) fn is_proved(rule: &Rule) -> bool {
    let parsed = terms::parse(&spell(rule));
    parsed.is_some_and(|rule| prove(&RuleSet::default(), &rule).is_ok())
}

/// The examples of one left side.
struct Study<'a> {
    examples: &'a [Example],
    conditions: &'a [Condition],
    /// For each example, whether each condition holds.
    truths: Vec<Vec<bool>>,
    cluster: &'a Cluster,
}

impl Study<'_> {
    /// A few examples of each case: those that satisfy the most guards, and are the richest.
    fn probes(&self) -> impl Iterator<Item = usize> {
        let held = move |example: usize| {
            let conditions = self.conditions.iter().zip(&self.truths[example]);
            conditions.filter(|(_, holds)| **holds).map(|(condition, _)| condition)
        };
        let promise = move |&example: &usize| {
            let alike = held(example).filter(|condition| condition.asks_ranks_to_agree()).count();
            Reverse((alike, self.examples[example].richness()))
        };
        let case = move |&example: &usize| {
            let truths = self.conditions.iter().zip(&self.truths[example]);
            truths.filter(|(x, _)| x.splits_cases).map(|(_, holds)| *holds).collect_vec()
        };
        let telling = (0..self.examples.len()).filter(|&x| !self.examples[x].is_constant());
        let mut seen = HashMap::<Vec<bool>, usize>::new();
        let rounds = telling.sorted_by_cached_key(promise).map(|example| {
            (*seen.entry(case(&example)).and_modify(|round| *round += 1).or_default(), example)
        });
        let rounds = rounds.sorted_by_key(|&(round, _)| round).enumerate();
        let due = rounds.take_while(|&(count, (round, _))| round == 0 || count < LEAST_PROBES);
        due.map(|(_, (_, example))| example).take(MOST_PROBES)
    }

    fn allows(&self, guards: &[usize], example: usize) -> bool {
        guards.iter().all(|&guard| self.truths[example][guard])
    }
}

/// A rewrite whose guards are yet to be chosen. A guard is an index into the study's conditions.
struct Candidate<'a> {
    rule: Rule,
    study: &'a Study<'a>,
    /// The examples on which its sides agree, and those on which they differ.
    agreeing: Vec<usize>,
    differing: Vec<usize>,
}

impl<'a> Candidate<'a> {
    fn new(rule: Rule, study: &'a Study<'a>) -> Self {
        let verdicts = study.examples.iter().map(|example| example.verdict(&rule)).collect_vec();
        let [agreeing, differing] =
            [true, false].map(|x| verdicts.iter().positions(|own| *own == Some(x)).collect());
        Self { rule, study, agreeing, differing }
    }

    fn with(&self, guards: &[usize]) -> Rule {
        let guards = guards.iter().sorted().map(|&index| &self.study.conditions[index].term);
        let guards = guards.map(|condition| guard(condition.clone(), false)).collect();
        Rule { guards, numerics: Numerics::Aggressive, ..self.rule.clone() }
    }

    fn is_unrefuted(&self, guards: &[usize]) -> bool {
        !self.differing.iter().any(|&example| self.study.allows(guards, example))
    }

    /// Starts from all that is true of `probe`, and drops each guard that `holds` can do without.
    /// The guards that exclude the most examples go first.
    fn weakened(&self, probe: usize, holds: impl Fn(&[usize]) -> bool) -> Option<Vec<usize>> {
        let truths = &self.study.truths;
        let reach = |&guard: &usize| self.agreeing.iter().filter(|&&x| truths[x][guard]).count();
        let mut guards = truths[probe].iter().positions(|&x| x).sorted_by_key(reach).collect_vec();
        holds(&guards).then_some(())?;
        // Few guards are needed, so most can go in runs.
        let mut runs = vec![guards.clone()];
        while let Some(run) = runs.pop() {
            let fewer = guards.iter().copied().filter(|guard| !run.contains(guard)).collect_vec();
            if holds(&fewer) {
                guards = fewer;
            } else if run.len() > 1 {
                runs.extend(run.chunks(run.len().div_ceil(2)).rev().map(<[usize]>::to_vec));
            }
        }
        Some(guards)
    }

    /// Guards that exclude every example on which the sides differ, and none that is not needed.
    fn fewest_guards(&self, probe: usize) -> Option<Vec<usize>> {
        let mut guards = self.weakened(probe, |guards| self.is_unrefuted(guards))?;
        // Types often force two attributes to be equal. A pattern that says so is easier to read.
        let allowed =
            self.agreeing.iter().filter(|&&x| self.study.allows(&guards, x)).collect_vec();
        let forced = self.study.conditions.iter().enumerate().filter(|(index, condition)| {
            self.is_layout(&condition.term)
                && allowed.iter().all(|&&x| self.study.truths[x][*index])
        });
        guards.extend(forced.map(|(index, _)| index));
        Some(guards.into_iter().unique().collect())
    }

    /// Whether `condition` fixes a dimension, or the sizes of shards.
    fn is_layout(&self, condition: &Term) -> bool {
        let mut attrs = terms::applications(&self.rule.left[0]).into_iter().flat_map(|x| &x.attrs);
        equation(condition).is_some_and(|(_, variable, _)| {
            attrs.any(|(name, term)| {
                term == variable && matches!(kind(name), AttrKind::Dim | AttrKind::Sizes)
            })
        })
    }

    /// The rule with the guards that the examples ask for, or else with those that a proof needs.
    fn proved(&self, guards: &[usize], probe: usize) -> Option<Rule> {
        let is_proved = |guards: &[usize]| is_proved(&tidy(&self.with(guards)));
        let guards = match is_proved(guards) {
            true => guards.to_vec(),
            false => self.weakened(probe, |x| self.is_unrefuted(x) && is_proved(x))?,
        };
        Some(self.with_more_reductions(&guards, is_proved))
    }

    /// Widens a guard `o == "sum"` to all the reductions that the examples allow and `accepts` takes.
    fn with_more_reductions(&self, guards: &[usize], accepts: impl Fn(&[usize]) -> bool) -> Rule {
        let reduction = |index: usize| match &self.study.conditions[index].term {
            Term::Function(_, sides) if let [op, Term::Constant(Attr::Text(name))] = &sides[..] => {
                ReduceOp::named(name).map(|name| (op, name))
            }
            _ => None,
        };
        let mut rule = self.with(guards);
        let Some((own, (op, _))) = guards.iter().find_map(|&x| Some((x, reduction(x)?))) else {
            return rule;
        };
        let holds = |&other: &usize| {
            let guards = guards.iter().map(|&x| if x == own { other } else { x }).collect_vec();
            let is_seen = self.agreeing.iter().any(|&example| self.study.allows(&guards, example));
            other == own || is_seen && self.is_unrefuted(&guards) && accepts(&guards)
        };
        let all = (0..self.study.conditions.len()).filter(|&index| reduction(index).is_some());
        let names = all.filter(holds).filter_map(reduction).map(|(_, name)| name).collect_vec();
        if names.len() > 1 {
            let (old, names) = (&self.study.conditions[own].term, Attr::list(names));
            let place = rule.guards.iter_mut().filter(|guard| guard.condition == *old);
            place.for_each(|x| x.condition = call("in", [op, &Term::Constant(names.clone())]));
        }
        rule
    }

    /// The `limit` guards under which the rule is of use, if it ever is. It is where it carries a
    /// collective or a shard toward another, and else only where it saves something.
    fn limits(&self, guards: &[usize], vocabulary: &Vocabulary) -> Option<Vec<Term>> {
        let (left, right) = (self.rule.left[0].application()?, self.rule.right[0].application());
        let carries = match named_op(left) {
            Some(Op::Shard) => left.operands[0].application().is_some_and(is_local),
            _ => is_local(left) && right.is_some_and(communicates),
        };
        if carries {
            return Some(vec![]);
        }
        let allowed = self.agreeing.iter().filter(|&&example| self.study.allows(guards, example));
        let changes = allowed.filter_map(|&example| {
            let instance = &self.study.examples[example].instance;
            let traffic = |graph| Traffic::of(graph, self.study.cluster);
            Some((instance, traffic(&instance.rewritten(&self.rule)?) < traffic(&instance.graph)))
        });
        let changes = changes.collect_vec();
        let paying = changes.iter().filter(|(_, pays)| *pays).count();
        let mut limits = vocabulary.limits().into_iter().filter(|limit| {
            let allowed = changes.iter().filter(|(instance, _)| instance.satisfies(limit));
            allowed.map(|(_, pays)| pays).all_equal_value() == Ok(&true)
        });
        match limits.next().filter(|_| paying < changes.len()) {
            Some(limit) => Some(vec![limit]),
            None => (3 * paying >= 2 * changes.len()).then(Vec::new),
        }
    }
}
