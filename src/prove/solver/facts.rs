//! Takes in facts of any form, and instantiates those of the theory where a proof needs them.

use itertools::Itertools;

use super::{Solver, Step, Stop};
use crate::prove::term::{AXIS, HOME, Kind, MEMBER, ONE, RANK, Term, ZERO};
use crate::prove::theory::Fact;

/// Further sites are left out, which loses proofs and nothing else.
const MAX_SITES: usize = 40;

/// A fact that says nothing definite until `condition` is decided.
#[derive(Clone, Copy)]
pub(super) struct Pending {
    fact: Term,
    condition: Term,
    /// A Bloom filter of the atoms that it waits for.
    atoms: u128,
    /// Whether a proof that fails should split on it.
    is_worth_a_guess: bool,
    /// That of the proof in which it was last tried.
    level: usize,
}

/// Values for the variables of a fact.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Site {
    pub rank: Term,
    pub axis: Option<Term>,
    pub member: Option<Term>,
}

impl Site {
    pub fn of_rank(rank: Term) -> Self {
        Self { rank, axis: None, member: None }
    }
}

impl Solver<'_> {
    pub(super) fn learn(&mut self, fact: Term) {
        if fact != ONE && self.seen.insert(fact) {
            self.agenda.push_back(fact);
        }
    }

    /// As `learn`, for a plain comparison.
    pub(super) fn learn_first(&mut self, fact: Term) {
        if fact != ONE && self.seen.insert(fact) {
            self.urgent.push(fact);
        }
    }

    /// As `learn`, for a fact that only serves to draw conclusions from others.
    pub(super) fn note(&mut self, fact: Term) {
        if fact != ONE && self.seen.insert(fact) {
            self.woken.push(Pending {
                fact,
                condition: ONE,
                atoms: 0,
                is_worth_a_guess: false,
                level: 0,
            });
        }
    }

    /// Instantiates the facts at `site`. Most proofs need none at an axis that stands for any, and
    /// facts can lead from one such axis to the next for ever. So those wait until the proof fails.
    pub(super) fn visit(&mut self, site: Site) {
        let is_named = |axis: Term| {
            let is_open = |x: Term| matches!(x.kind(), Kind::Image { .. });
            axis.node().newest <= HOME.node().newest
                && !(self.is_settling && axis.parts(|_| true).any(is_open))
        };
        match site.axis.is_none_or(is_named) {
            true => self.instantiate(site),
            false if self.sites.iter().chain(&self.dormant).any(|known| known.0 == site) => {}
            false => self.dormant.push((site, self.level)),
        }
    }

    /// Learns that the coordinate of a vector at `axis` is within its extents.
    pub(super) fn bound(&mut self, (vector, extents): (Term, Term), axis: Term) {
        let coordinate = Term::new(Kind::Coordinate, [vector, axis]);
        self.learn(axis.at_least(ZERO).implies(coordinate.below(extents.at(axis))));
    }

    /// Learns that `vector` lies within `extents`, a function of the axis.
    pub(super) fn add_vector(&mut self, vector: Term, extents: Term) {
        self.vectors.push((vector, extents));
        let axes = Vec::from_iter(self.sites.iter().filter_map(|site| site.0.axis));
        axes.into_iter().for_each(|axis| self.bound((vector, extents), axis));
    }

    pub(super) fn instantiate(&mut self, site: Site) {
        if self.is_lean
            || self.sites.iter().any(|known| known.0 == site)
            || self.sites.len() > MAX_SITES
        {
            return;
        }
        self.sites.push((site, self.level));
        for (vector, axis) in self.vectors.clone().into_iter().cartesian_product(site.axis) {
            self.bound(vector, axis);
        }
        let optional = [(AXIS, site.axis), (MEMBER, site.member)];
        let values = optional.iter().filter_map(|&(variable, value)| Some((variable, value?)));
        let values = Vec::from_iter(values);
        let at = |term: Term, rank| term.with_all(&[&values[..], &[(RANK, rank)]].concat());
        for &fact in &self.theory.facts {
            let (Fact::Holds(term) | Fact::Uniform(term, _)) = fact;
            if term.mentions(AXIS) != site.axis.is_some()
                || (site.member.is_none() && term.mentions(MEMBER))
            {
                continue;
            }
            let instance = match fact {
                Fact::Holds(_) => at(term, site.rank),
                Fact::Uniform(_, group) => match self.before_steps_in(group, site.rank) {
                    other if other == site.rank => continue,
                    other => at(term, site.rank).equals(at(term, other)),
                },
            };
            let is_axis = site.axis.filter(|&axis| !self.entails(axis));
            self.learn(is_axis.map_or(ONE, |axis| axis.at_least(ZERO)).implies(instance));
        }
    }

    /// Takes in the queued facts, and all that follows from them without a split.
    pub(super) fn settle(&mut self) -> Step<()> {
        if std::mem::replace(&mut self.is_settling, true) {
            return Ok(());
        }
        let result = self.take_all();
        self.is_settling = false;
        result
    }

    /// Fails unless all that is known has been taken in, as it should be before a step that cannot
    /// be taken back.
    pub(super) fn wait_for_facts(&mut self) -> Step<()> {
        self.settle()?;
        let is_quiet = self.urgent.is_empty() && self.agenda.is_empty() && self.touched == 0;
        if is_quiet && self.woken.is_empty() && !(self.is_lean && self.is_settling) {
            Ok(())
        } else {
            Err(Stop::Later)
        }
    }

    fn take_all(&mut self) -> Step<()> {
        loop {
            if let Some(fact) = self.urgent.pop().or_else(|| self.agenda.pop_front()) {
                self.take(fact, true)?;
            } else if let Some(Pending { fact, is_worth_a_guess, .. }) = self.woken.pop() {
                self.take(fact, is_worth_a_guess)?;
            } else if self.touched != 0 {
                let touched = std::mem::take(&mut self.touched);
                self.woken.extend(self.pending.extract_if(.., |x| x.atoms & touched != 0));
                self.woken.reverse();
            } else if let Some(fact) = self.late.pop_front().filter(|_| !self.is_lean) {
                self.take(fact, true)?;
            } else {
                return Ok(());
            }
        }
    }

    fn take(&mut self, fact: Term, is_worth_a_guess: bool) -> Step<()> {
        self.check_work()?;
        let mut atoms = 0;
        match self.assume(fact, true, &mut atoms) {
            Err(Stop::Split(condition)) => {
                let atoms = atoms | condition.node().atoms;
                let level = self.level;
                self.pending.push(Pending { fact, condition, atoms, is_worth_a_guess, level });
            }
            Err(Stop::Later) => self.late.push_back(fact),
            other => return other,
        }
        Ok(())
    }

    /// Adds to `awaited` the atoms of each further condition that would let it go on.
    fn assume(&mut self, condition: Term, truth: bool, awaited: &mut u128) -> Step<()> {
        let node = condition.node();
        match (node.kind, &*node.args) {
            _ if condition == truth.into() => Ok(()),
            _ if condition == (!truth).into() => Err(Stop::Contradiction),
            (Kind::Sum, &[ONE, negated]) if *node.weights == [1, -1] => {
                self.assume(negated, !truth, awaited)
            }
            (Kind::IsZero, &[value]) => match (self.settled(value)?, truth) {
                (value, true) => self.assume_zero(value, &[]),
                (value, false) => self.assume_nonzero(value),
            },
            (Kind::NotNegative, &[value]) => {
                let value = self.settled(value)?;
                self.assume_sign(value, truth)
            }
            (Kind::All, parts) if truth => parts.iter().try_for_each(|&part| self.take(part, true)),
            (Kind::All, parts) => {
                let mut open = vec![];
                for &part in parts {
                    match self.normal(part) {
                        Ok(ZERO) => return Ok(()),
                        Ok(_) => {}
                        Err(Stop::Split(on)) => open.push((part, on)),
                        Err(stop) => return Err(stop),
                    }
                }
                *awaited |= open.iter().fold(0, |all, (_, on)| all | on.node().atoms);
                match open[..] {
                    [] => Err(Stop::Contradiction),
                    [(only, _)] => self.assume(only, false, awaited),
                    [(_, on), ..] => Err(Stop::Split(on)),
                }
            }
            (Kind::If, &[test, then, otherwise]) => {
                let branch = if self.decide(test)? { then } else { otherwise };
                self.assume(branch, truth, awaited)
            }
            _ => match self.decide(condition)? == truth {
                true => Ok(()),
                false => Err(Stop::Contradiction),
            },
        }
    }

    /// A condition on which a split may help a proof that failed.
    pub(super) fn guess(&self) -> Option<Term> {
        let worthy =
            self.pending.iter().rev().filter(|x| x.is_worth_a_guess && x.level == self.level);
        // A group of one rank settles most. Next, the newest variable is the nearest to the goal.
        let is_of_ranks = |condition: Term| {
            condition
                .arg(0)
                .node()
                .lead
                .is_some_and(|(lead, _)| matches!(lead.kind(), Kind::Ranks(_)))
        };
        worthy.map(|x| x.condition).max_by_key(|&x| (is_of_ranks(x), x.node().newest))
    }

    /// Takes up what was put aside. Returns whether that brought anything new.
    pub(super) fn reconsider(&mut self) -> bool {
        let level = self.level;
        for (site, _) in self.dormant.extract_if(.., |site| site.1 == level).collect_vec() {
            self.instantiate(site);
        }
        if self.agenda.is_empty() && !self.is_sorting {
            let last_axis = (Site { axis: Some(ZERO), ..Site::of_rank(HOME) }, 0);
            let sites = self.sites.iter().copied().chain([last_axis]).collect_vec();
            let with_axis = sites.iter().filter(|site| site.0.axis.is_some());
            for (own, other) in sites.iter().cartesian_product(with_axis) {
                if own.1 == level || other.1 == level {
                    self.instantiate(Site { axis: other.0.axis, ..own.0 });
                }
            }
        }
        !self.agenda.is_empty() || (!self.is_sorting && self.merge_classes())
    }
}
