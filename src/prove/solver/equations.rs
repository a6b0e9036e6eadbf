//! Takes in comparisons of polynomials in normal form, and answers them.

use super::bounds::{common_weight, factorings, scaled_down};
use super::{Solver, Step, Stop};
use crate::prove::term::{Kind, ONE, Term, ZERO};

impl Solver<'_> {
    /// Whether `value`, in normal form, is 0.
    pub(super) fn test_zero(&mut self, value: Term) -> Step<bool> {
        if let Some(number) = value.as_number() {
            return Ok(number == 0);
        }
        let value = with_positive_lead(value);
        if let Some(truth) = self.recall(value.is_zero()) {
            return Ok(truth);
        }
        if self.is_whole(value) {
            let is_apart = value.constant() % common_weight(value) != 0;
            if is_apart || self.bounds.at_least(value, 1) || self.bounds.at_most(value, -1) {
                return Ok(false);
            }
            if self.bounds.at_most(value, 0) && self.entails(value) {
                return Ok(true);
            }
        }
        Err(Stop::Split(value.is_zero()))
    }

    /// Whether `value`, in normal form, is not negative.
    pub(super) fn test_sign(&mut self, value: Term) -> Step<bool> {
        let condition = value.at_least(ZERO);
        match self.recall(condition) {
            Some(truth) => Ok(truth),
            None if self.entails(value) => Ok(true),
            None if self.bounds.at_most(value, -1) => Ok(false),
            None => Err(Stop::Split(condition)),
        }
    }

    /// Whether `value`, in normal form, is known not to be negative. Only integers have bounds.
    pub(super) fn entails(&self, value: Term) -> bool {
        self.bounds.at_least(value, 0)
    }

    pub(super) fn is_whole(&self, value: Term) -> bool {
        let node = value.node();
        match node.kind {
            Kind::Sum | Kind::Product | Kind::Class => node.args.iter().all(|&x| self.is_whole(x)),
            Kind::Symbol(id) | Kind::Read { tensor: id, .. } => self.theory.symbols[id].is_whole,
            Kind::Ratio | Kind::Inverse { .. } | Kind::Real(_) | Kind::Wrap(_) => false,
            Kind::Fold(_) | Kind::Join(_) | Kind::Apply(..) => false,
            _ => true,
        }
    }

    fn recall(&self, condition: Term) -> Option<bool> {
        self.decided.iter().find(|known| known.0 == condition).map(|known| known.1)
    }

    fn remember(&mut self, condition: Term, truth: bool) -> Step<()> {
        match self.recall(condition) {
            Some(known) if known != truth => return Err(Stop::Contradiction),
            Some(_) => {}
            None => self.decided.push((condition, truth)),
        }
        self.touched |= condition.node().atoms;
        Ok(())
    }

    pub(super) fn assume_sign(&mut self, value: Term, is_not_negative: bool) -> Step<()> {
        if !self.is_whole(value) {
            return self.remember(value.at_least(ZERO), is_not_negative);
        }
        let value = if is_not_negative { value } else { -value - ONE };
        let value = scaled_down(value, common_weight(value));
        if self.bounds.has(value) {
            return Ok(());
        }
        if self.bounds.at_most(value, -1) {
            return Err(Stop::Contradiction);
        }
        let constant = value.constant();
        for (atom, rest) in factorings(value) {
            if constant < 0 && self.entails(atom) {
                [atom, rest].into_iter().for_each(|factor| self.learn_first(factor.at_least(ONE)));
            } else if constant >= 0 && self.bounds.at_least(atom, constant + 1) {
                self.learn_first(rest.at_least(ZERO));
            }
        }
        if self.entails(value) {
            return Ok(());
        }
        if self.bounds.at_most(value, 0) {
            self.urgent.push(value.is_zero());
        }
        self.touched |= value.node().atoms;
        let sums = self.bounds.add(value);
        let sums = sums.into_iter().map(|sum| sum.at_least(ZERO));
        self.urgent.splice(..0, sums.filter(|&sum| sum != ONE && self.seen.insert(sum)));
        Ok(())
    }

    pub(super) fn assume_nonzero(&mut self, value: Term) -> Step<()> {
        match self.test_zero(value) {
            Ok(is_zero) => return if is_zero { Err(Stop::Contradiction) } else { Ok(()) },
            Err(_) => self.remember(with_positive_lead(value).is_zero(), false)?,
        }
        if self.is_whole(value) {
            self.note(Term::any([value.at_least(ONE), value.below(ZERO)]));
        }
        Ok(())
    }

    /// `spared` are variables that should not be solved for.
    pub(super) fn assume_zero(&mut self, value: Term, spared: &[Term]) -> Step<()> {
        if matches!(self.test_zero(value), Ok(false)) {
            return Err(Stop::Contradiction);
        }
        let (constant, divisor) = (value.constant(), common_weight(value));
        if value == ZERO || constant % divisor != 0 {
            return Ok(());
        }
        let value = with_positive_lead(scaled_down(value, divisor));
        for (atom, rest) in factorings(value) {
            if constant == 0 {
                match (self.test_zero(atom), self.test_zero(rest)) {
                    (Ok(false), _) => return self.assume_zero(rest, spared),
                    (_, Ok(false)) => return self.assume_zero(atom, spared),
                    _ => self.learn(Term::any([rest.is_zero(), atom.is_zero()])),
                }
            } else if value.constant() == -1 && self.is_whole(value) && self.entails(atom) {
                self.urgent.extend([atom.equals(ONE), rest.equals(ONE)]);
                return Ok(());
            }
        }
        let Some((monomial, weight)) = solvable(value, spared) else {
            if self.is_whole(value) && self.recall(value.is_zero()).is_none() {
                self.urgent.extend([value.at_least(ZERO), ZERO.at_least(value)]);
            }
            return self.remember(value.is_zero(), true);
        };
        let replacement = monomial - value.times(weight);
        // An integer must not be replaced by a term that has no bounds.
        match self.is_whole(monomial) && !self.is_whole(replacement) {
            true if replacement.node().args.is_empty() || replacement.kind() != Kind::Sum => {
                self.rewrite(replacement, monomial)
            }
            true => return self.remember(value.is_zero(), true),
            false => self.rewrite(monomial, replacement),
        }
        Ok(())
    }

    /// From now on replaces `monomial`, and so takes in again all that was known in terms of it.
    pub(super) fn rewrite(&mut self, monomial: Term, replacement: Term) {
        let (atoms, bits) = (monomial.factors(), monomial.node().atoms);
        let is_stale = |term: Term| match atoms[..] {
            [atom] => term.contains(atom),
            _ => {
                let mut parts = term.parts(|x| x.atoms & bits == bits && !x.kind.is_opaque());
                parts.any(|part| part.without(monomial).is_some())
            }
        };
        let bounds = self.bounds.remove(is_stale).into_iter().map(|value| value.at_least(ZERO));
        self.urgent.extend(bounds.rev());
        let decided = self.decided.extract_if(.., |known| is_stale(known.0));
        self.urgent.extend(decided.map(|(known, truth)| if truth { known } else { !known }));
        // What is replaced could come back out of a replacement in which atoms change or multiply.
        let is_outdated = |&mut (old, new): &mut (Term, Term)| {
            let is_plain = || {
                let mut parts = new.monomials().into_iter().flat_map(|(part, _)| part.factors());
                old.kind() != Kind::Product && parts.all(|atom| atom == monomial || !is_stale(atom))
            };
            is_stale(old) || (is_stale(new) && !is_plain())
        };
        for (old, new) in self.rewrites.extract_if(.., is_outdated) {
            self.normal_forms.remove(&old);
            self.urgent.push(old.equals(new));
        }
        self.rewrites.push((monomial, replacement));
        self.touched |= bits;
        self.equations += 1;
    }
}

fn with_positive_lead(value: Term) -> Term {
    if value.node().lead.is_some_and(|(_, weight)| weight < 0) { -value } else { value }
}

/// The monomial for which `value = 0` is best solved, with its weight, which is 1 or -1.
fn solvable(value: Term, spared: &[Term]) -> Option<(Term, i128)> {
    let monomials = value.monomials();
    let stands_alone = |&(atom, weight): &(Term, i128)| {
        let mut others = monomials.iter().filter(|other| other.0 != atom);
        weight.abs() == 1 && atom.kind() != Kind::Product && !others.any(|x| x.0.contains(atom))
    };
    let atoms = monomials.iter().copied().filter(stands_alone);
    let best = atoms.max_by_key(|&(atom, _)| (!spared.contains(&atom), atom.node().precedence));
    best.or_else(|| {
        value.node().lead.filter(|&(x, weight)| weight.abs() == 1 && x.kind() == Kind::Product)
    })
}
