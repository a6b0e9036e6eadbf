//! Arithmetic on terms. Products are always multiplied out, so equal polynomials are one term.

use std::iter::{Product, Sum};
use std::ops::{Add, Mul, Neg, Sub};

use itertools::Itertools;

use super::{Fault, Kind, ONE, Term, ZERO, fault, report, spend};

/// The most monomials of a product, and the most atoms of a monomial.
const MAX_MONOMIALS: usize = 2000;
const MAX_DEGREE: usize = 32;

/// Weights stay so far below the end of `i128` that they can be negated and added freely.
const MAX_WEIGHT: i128 = 1 << 100;

impl Term {
    pub fn number(value: i128) -> Self {
        Self::weighted(vec![(ONE, value)])
    }

    pub fn as_number(self) -> Option<i128> {
        let node = self.node();
        match (self, &*node.args) {
            (ZERO, _) => Some(0),
            (ONE, _) => Some(1),
            (_, [ONE]) if node.kind == Kind::Sum => Some(node.weights[0]),
            _ => None,
        }
    }

    /// Each with its weight. The constant comes first, as a multiple of `ONE`.
    pub fn monomials(self) -> Vec<(Self, i128)> {
        let node = self.node();
        match node.kind {
            Kind::Sum => node.args.iter().copied().zip(node.weights.iter().copied()).collect(),
            _ => vec![(self, 1)],
        }
    }

    /// The atoms of a monomial.
    pub fn factors(self) -> Vec<Self> {
        let node = self.node();
        if node.kind == Kind::Product { node.args.to_vec() } else { vec![self] }
    }

    pub fn constant(self) -> i128 {
        let node = self.node();
        match node.weights.first() {
            Some(&weight) if node.args[0] == ONE => weight,
            _ => (self == ONE).into(),
        }
    }

    /// The sum of these monomials.
    pub fn weighted(mut monomials: Vec<(Self, i128)>) -> Self {
        monomials.sort_unstable();
        monomials.dedup_by(|next, kept| {
            let is_like = next.0 == kept.0;
            kept.1 += if is_like { next.1 } else { 0 };
            is_like
        });
        monomials.retain(|&(monomial, weight)| {
            if weight == 0 && monomial.node().is_partial {
                report(Fault::DroppedPartial);
            }
            weight != 0
        });
        match monomials[..] {
            [] => ZERO,
            [(only, 1)] => only,
            _ if monomials.iter().any(|(_, weight)| weight.abs() > MAX_WEIGHT) => too_large(),
            _ => {
                let (args, weights): (Vec<_>, Vec<_>) = monomials.into_iter().unzip();
                Self::stored(Kind::Sum, &args, &weights)
            }
        }
    }

    /// The product of these atoms.
    pub fn monomial(mut atoms: Vec<Self>) -> Self {
        atoms.sort_unstable();
        match atoms[..] {
            [] => ONE,
            [only] => only,
            _ if atoms.len() > MAX_DEGREE => {
                too_large();
                ONE
            }
            _ => Self::new(Kind::Product, atoms),
        }
    }

    /// This monomial divided by another, if it is a multiple of that.
    pub fn without(self, divisor: Self) -> Option<Self> {
        if self == divisor {
            return Some(ONE);
        }
        let node = self.node();
        if node.kind != Kind::Product {
            return None;
        }
        let mut atoms = node.args.to_vec();
        for atom in divisor.factors() {
            atoms.remove(atoms.iter().position(|&own| own == atom)?);
        }
        Some(Self::monomial(atoms))
    }

    /// The sum of these multiples of polynomials.
    pub fn combination(multiples: impl IntoIterator<Item = (Self, i128)>) -> Self {
        let mut monomials = Vec::with_capacity(8);
        for (term, factor) in multiples {
            let node = term.node();
            match node.kind {
                Kind::Sum => {
                    let weights = node.weights.iter().map(|&weight| product(weight, factor));
                    monomials.extend(node.args.iter().copied().zip(weights));
                }
                _ => monomials.push((term, factor)),
            }
        }
        Self::weighted(monomials)
    }

    pub fn times(self, weight: i128) -> Self {
        if weight == 1 { self } else { Self::combination([(self, weight)]) }
    }
}

fn too_large() -> Term {
    report(Fault::TooLarge);
    ZERO
}

fn product(a: i128, b: i128) -> i128 {
    if let (Ok(a), Ok(b)) = (i32::try_from(a), i32::try_from(b)) {
        return (i64::from(a) * i64::from(b)).into();
    }
    let bounded = a.checked_mul(b).filter(|product| product.unsigned_abs() <= MAX_WEIGHT as u128);
    bounded.unwrap_or_else(|| {
        too_large();
        0
    })
}

impl Add for Term {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        match (self, other) {
            (ZERO, x) | (x, ZERO) => x,
            _ => [self, other].into_iter().sum(),
        }
    }
}

impl Neg for Term {
    type Output = Self;

    fn neg(self) -> Self {
        self.times(-1)
    }
}

impl Sub for Term {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        if other == ZERO { self } else { Self::combination([(self, 1), (other, -1)]) }
    }
}

impl Mul for Term {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        match (self, other) {
            (ONE, x) | (x, ONE) => return x,
            (ZERO, x) | (x, ZERO) => return x.times(0),
            _ => {}
        }
        let (own, others) = (self.monomials(), other.monomials());
        if own.len() * others.len() > MAX_MONOMIALS || fault().is_some() {
            return too_large();
        }
        spend((own.len() * others.len()) as u64);
        let pairs = own.iter().cartesian_product(&others).map(|(&(a, m), &(b, n))| {
            let monomial = match (a, b) {
                (ONE, x) | (x, ONE) => x,
                _ => Self::monomial([a.factors(), b.factors()].concat()),
            };
            (monomial, product(m, n))
        });
        Self::weighted(pairs.collect())
    }
}

impl Sum for Term {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        Self::combination(terms.map(|term| (term, 1)))
    }
}

impl Product for Term {
    fn product<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(ONE, Mul::mul)
    }
}
