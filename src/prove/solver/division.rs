//! Division of indices. An index that is written in digits is divided by dropping some. Any other
//! is replaced by two new digits, so that no quotient is left.

use super::{Solver, Step};
use crate::prove::term::{Kind, ONE, Term, ZERO};

impl Solver<'_> {
    pub(super) fn quotient(&mut self, value: Term, divisor: Term) -> Step<Term> {
        let [value, divisor] = self.both_settled(value, divisor)?;
        let atom = Term::of(Kind::Quotient, &[value, divisor]);
        if atom != Term::new(Kind::Quotient, [value, divisor]) {
            return Ok(atom);
        }
        if !self.is_whole(value) || !self.is_whole(divisor) || !self.test_sign(divisor - ONE)? {
            return self.introduce(atom);
        }
        let (whole, rest) = long_division(value, divisor);
        for carry in [0, -1, 1].map(Term::number) {
            if self.is_index(rest - carry * divisor, divisor) {
                return self.normal(whole + carry);
            }
        }
        // To divide by a product is to divide by each factor in turn.
        for factor in divisor.factors().into_iter().filter(|&factor| factor != divisor) {
            let (high, low) = long_division(value, factor);
            if let Some(other) = divisor.without(factor).filter(|_| self.is_index(low, factor)) {
                return self.quotient(high, other);
            }
        }
        for [known, known_divisor, quotient] in self.quotients.clone() {
            if [self.normal(known)?, self.normal(known_divisor)?] == [value, divisor] {
                return self.normal(quotient);
            }
        }
        self.wait_for_facts()?;
        let (high, low) = (Term::variable(), Term::variable());
        self.urgent.push(low.indexes(divisor));
        self.quotients.push([value, divisor, whole + high]);
        self.assume_zero(rest - high * divisor - low, &[high, low])?;
        self.settled(whole + high)
    }

    /// Wherever it is used, `index` is an element of some piece, and no size is negative.
    pub(super) fn owner(&mut self, sizes: Term, index: Term) -> Step<Term> {
        let [sizes, index] = self.both_settled(sizes, index)?;
        let count = sizes.count();
        if let Some(size) = sizes.as_constant_series() {
            let owner = index.in_blocks_of(size).0;
            return self.normal(owner.within(count));
        }
        let count = self.settled(count)?;
        if count == ONE {
            return Ok(ZERO);
        }
        for (series, piece) in self.offsets.clone() {
            let piece = self.normal(piece)?;
            if self.normal(series)? == sizes && self.is_index(piece, count) {
                let [rest, size] =
                    self.both_settled(index - sizes.offset(piece), sizes.at(piece))?;
                if self.is_index(rest, size) {
                    return self.normal(piece);
                }
            }
        }
        self.wait_for_facts()?;
        let (piece, rest) = (Term::variable(), Term::variable());
        let start = self.introduce(Term::new(Kind::Offset, [sizes, piece]))?;
        self.urgent.extend([rest.indexes(sizes.at(piece)), piece.indexes(count)]);
        self.assume_zero(index - start - rest, &[piece, rest, start])?;
        self.settled(piece)
    }

    fn both_settled(&mut self, a: Term, b: Term) -> Step<[Term; 2]> {
        loop {
            let equations = self.equations;
            let both = [self.settled(a)?, self.settled(b)?];
            if equations == self.equations {
                return Ok(both);
            }
        }
    }

    fn is_index(&self, value: Term, count: Term) -> bool {
        self.entails(value) && self.entails(count - ONE - value)
    }
}

/// A quotient and a remainder of polynomials.
fn long_division(value: Term, divisor: Term) -> (Term, Term) {
    let (lead, unit) = divisor.node().lead.unwrap_or((ONE, divisor.constant().max(1)));
    let multiples = value.monomials().into_iter().filter(|(_, weight)| weight % unit == 0);
    let whole = multiples.filter_map(|(monomial, weight)| {
        Some((if lead == ONE { monomial } else { monomial.without(lead)? }, weight / unit))
    });
    let whole = Term::weighted(whole.collect());
    (whole, value - whole * divisor)
}
