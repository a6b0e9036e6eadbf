//! Arithmetic on terms. Products are always multiplied out, so equal polynomials are one term.

use std::iter::{Product, Sum};
use std::ops::{Add, Mul, Neg, Sub};

use itertools::Itertools;

use super::{Fault, Key, Kind, ONE, Term, ZERO, fault, report, spend};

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
        self.monomials().first().filter(|(first, _)| *first == ONE).map_or(0, |&(_, n)| n)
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
            _ => Self::stored(Key {
                kind: Kind::Sum,
                args: monomials.iter().map(|&(monomial, _)| monomial).collect(),
                weights: monomials.iter().map(|&(_, weight)| weight).collect(),
            }),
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

    pub fn times(self, weight: i128) -> Self {
        if weight == 1 {
            return self;
        }
        let scaled = self.monomials().into_iter().map(|(x, own)| (x, product(own, weight)));
        Self::weighted(scaled.collect())
    }
}

fn too_large() -> Term {
    report(Fault::TooLarge);
    ZERO
}

fn product(a: i128, b: i128) -> i128 {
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
        let mut monomials = self.monomials();
        monomials.extend(other.monomials().into_iter().map(|(x, weight)| (x, -weight)));
        Self::weighted(monomials)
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
        Self::weighted(terms.flat_map(Self::monomials).collect())
    }
}

impl Product for Term {
    fn product<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(ONE, Mul::mul)
    }
}
