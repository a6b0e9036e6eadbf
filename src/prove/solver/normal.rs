//! The normal form of a term: a polynomial with no choice in it, and nothing left to replace.

use super::{Solver, Step, Stop};
use crate::prove::term::{self, Kind, ONE, Term, ZERO};

impl Solver<'_> {
    pub fn decide(&mut self, condition: Term) -> Step<bool> {
        match self.normal(condition)? {
            ONE => Ok(true),
            ZERO => Ok(false),
            _ => Err(Stop::GiveUp),
        }
    }

    /// Whether `value` is shown to be 0, with no split on that very question.
    pub(super) fn vanishes(&mut self, value: Term) -> Step<bool> {
        let value = self.settled(value)?;
        Ok(self.test_zero(value).unwrap_or(false))
    }

    /// Whether two numbers are shown to have one normal form.
    pub(super) fn same_number(&mut self, a: Term, b: Term) -> Step<bool> {
        let difference = self.normal(a)? - self.normal(b)?;
        self.vanishes(difference)
    }

    /// The normal form, once the facts that it brings up have been taken in.
    pub(super) fn settled(&mut self, mut term: Term) -> Step<Term> {
        loop {
            let equations = self.equations;
            term = self.normal(term)?;
            self.settle()?;
            if equations == self.equations {
                return Ok(term);
            }
        }
    }

    /// Equals `term`. If facts come up on the way, it may still have an atom that they replace.
    pub(super) fn normal(&mut self, term: Term) -> Step<Term> {
        if term == ZERO || term == ONE {
            return Ok(term);
        }
        let equations = self.equations;
        let known = match self.normal_forms.get(&term) {
            Some(&(normal, then)) if then == equations => return Ok(normal),
            Some(&(normal, _)) => normal,
            None => term,
        };
        term::spend(1);
        self.check_work()?;
        self.nesting += 1;
        let normal = if known == term { self.afresh(term) } else { self.normal(known) };
        self.nesting -= 1;
        self.normal_forms.insert(term, (normal?, equations));
        normal
    }

    fn afresh(&mut self, term: Term) -> Step<Term> {
        let node = term.node();
        match (node.kind, &*node.args) {
            (Kind::Sum, args) => {
                let normal = self.all_normal(args)?;
                if normal.iter().eq(args) {
                    return Ok(term);
                }
                Ok(Term::combination(normal.into_iter().zip(node.weights.iter().copied())))
            }
            (Kind::Product, args) => match self.all_normal(args)? {
                normal if normal.iter().eq(args) => self.replaced(term),
                normal => self.normal(normal.into_iter().product()),
            },
            (Kind::IsZero, &[value]) => {
                let value = self.settled(value)?;
                Ok(self.test_zero(value)?.into())
            }
            (Kind::NotNegative, &[value]) => {
                let value = self.settled(value)?;
                Ok(self.test_sign(value)?.into())
            }
            (Kind::All, conditions) => {
                let mut verdict = Ok(ONE);
                for &condition in conditions {
                    match self.decide(condition) {
                        Ok(true) => {}
                        Ok(false) => return Ok(ZERO),
                        Err(split @ Stop::Split(_)) => verdict = verdict.and(Err(split)),
                        Err(stop) => return Err(stop),
                    }
                }
                verdict
            }
            (Kind::If, &[condition, then, otherwise]) => {
                let branch = if self.decide(condition)? { then } else { otherwise };
                self.normal(branch)
            }
            (Kind::Assuming, &[fact, value]) => {
                self.learn_first(fact);
                self.normal(value)
            }
            (Kind::Within, &[index, count]) => {
                let index = self.normal(index)?;
                self.learn_first(index.indexes(count));
                Ok(index)
            }
            _ => self.atom(term),
        }
    }

    pub(super) fn all_normal(&mut self, terms: &[Term]) -> Step<Vec<Term>> {
        terms.iter().map(|&term| self.normal(term)).collect()
    }

    /// The normal form of a monomial whose atoms' arguments are in normal form.
    pub(super) fn replaced(&mut self, monomial: Term) -> Step<Term> {
        let is_product = monomial.kind() == Kind::Product;
        let replacement = self.rewrites.iter().find_map(|&(old, new)| match is_product {
            true => Some(monomial.without(old)? * new),
            false => (old == monomial).then_some(new),
        });
        replacement.map_or(Ok(monomial), |replacement| self.normal(replacement))
    }
}
