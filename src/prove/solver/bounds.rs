//! Inequalities between polynomials of integers.
//!
//! Each bound limits its greatest monomial by lesser ones. A query replaces its own greatest
//! monomial by such a limit, times factors that are not negative, until a constant is left.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::prove::term::{Kind, ONE, Term, ZERO};

/// How many replacements one query may try.
const STEPS: usize = 60;

/// Further bounds are dropped, which loses proofs and nothing else.
const MAX_BOUNDS: usize = 160;
const MAX_DEGREE: usize = 5;

/// `value` is not negative.
#[derive(Clone, Copy)]
struct Bound {
    value: Term,
    lead: Term,
    weight: i128,
}

#[derive(Clone, Default)]
pub(super) struct Bounds(Vec<Bound>);

impl Bounds {
    /// Whether `value`, in normal form, is shown not to be negative.
    pub fn entail(&self, value: Term) -> bool {
        self.search(value, &mut { STEPS })
    }

    fn search(&self, value: Term, steps: &mut usize) -> bool {
        let Some(goal) = Bound::of(value) else { return value.constant() >= 0 };
        let same_way = self.0.iter().rev().filter(|bound| (bound.weight > 0) == (goal.weight > 0));
        for bound in same_way {
            let Some(factor) = goal.lead.without(bound.lead) else { continue };
            let Some(left) = steps.checked_sub(1) else { return false };
            *steps = left;
            if factor.factors().into_iter().all(|atom| self.is_natural(atom, steps)) {
                let rest = value.times(bound.weight.abs())
                    - (bound.value * factor).times(goal.weight.abs());
                if self.search(rest, steps) {
                    return true;
                }
            }
        }
        false
    }

    fn is_natural(&self, atom: Term, steps: &mut usize) -> bool {
        let says_so = |x: &Bound| {
            x.lead == atom && x.weight == 1 && x.value.node().args.len() <= 2 && {
                x.value == atom || x.value.constant() < 0
            }
        };
        self.0.iter().any(says_so) || self.search(atom, steps)
    }

    /// Records that `value` is not negative. Returns what follows from that and an opposite bound.
    pub fn add(&mut self, value: Term) -> Vec<Term> {
        let is_small =
            |x: &Bound| self.0.len() < MAX_BOUNDS && x.lead.factors().len() <= MAX_DEGREE;
        let Some(new) = Bound::of(value).filter(is_small) else { return vec![] };
        let opposite = self.0.iter().filter(|old| (old.weight > 0) != (new.weight > 0));
        let pairs = opposite.flat_map(|&old| [(old, new), (new, old)]);
        let sums = pairs.filter_map(|(long, short)| {
            let factor = long.lead.without(short.lead)?;
            let is_natural = factor.factors().into_iter().all(|atom| self.entail(atom));
            let short_part = || (short.value * factor).times(long.weight.abs());
            // Higher and higher powers could follow each other for ever.
            let is_small = degree(short.value) + degree(factor) <= degree(long.value);
            (is_natural && is_small).then(|| long.value.times(short.weight.abs()) + short_part())
        });
        let sums = sums.dedup().collect();
        let is_weaker = |old: &Bound| (old.value - value).as_number().is_some_and(|gap| gap >= 0);
        self.0.retain(|old| old.lead != new.lead || !is_weaker(old));
        self.0.push(new);
        sums
    }

    /// Removes the bounds for which `is_stale` holds, and returns their values.
    pub fn remove(&mut self, is_stale: impl Fn(Term) -> bool) -> Vec<Term> {
        self.0.extract_if(.., |bound| is_stale(bound.value)).map(|bound| bound.value).collect()
    }
}

impl Bound {
    fn of(value: Term) -> Option<Self> {
        let (lead, weight) = lead(value)?;
        Some(Self { value, lead, weight })
    }
}

fn degree(value: Term) -> usize {
    value.monomials().into_iter().map(|(monomial, _)| monomial.factors().len()).max().unwrap_or(0)
}

/// The greatest monomial but for the constant, with its weight.
pub(super) fn lead(value: Term) -> Option<(Term, i128)> {
    let mut monomials = value.monomials();
    monomials.retain(|&(monomial, _)| monomial != ONE);
    if let [only] = monomials[..] {
        return Some(only);
    }
    monomials.into_iter().max_by_key(|(monomial, _)| {
        let mut atoms = monomial.factors().into_iter().map(precedence).collect_vec();
        atoms.sort_unstable_by_key(|&atom| Reverse(atom));
        atoms
    })
}

/// Orders atoms so that each is greater than those that bound it: an index is below a size.
pub(super) fn precedence(atom: Term) -> (u8, u32, Term) {
    let node = atom.node();
    let class = match node.kind {
        Kind::Ranks(_) => 0,
        Kind::Symbol(_) | Kind::Greater | Kind::Volume => 1,
        Kind::Position(_) => 2,
        Kind::Variable(_) | Kind::Coordinate | Kind::Class | Kind::Whole => 4,
        _ => 3,
    };
    (class, node.depth, atom)
}

/// The greatest common divisor of the weights but for the constant.
pub(super) fn common_weight(value: Term) -> i128 {
    let gcd = |mut a: i128, mut b: i128| {
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a.abs()
    };
    let monomials = value.monomials().into_iter().filter(|&(monomial, _)| monomial != ONE);
    monomials.fold(0, |all, (_, weight)| gcd(all, weight)).max(1)
}

/// With each weight divided by `divisor`, and rounded down.
pub(super) fn scaled_down(value: Term, divisor: i128) -> Term {
    let monomials = value.monomials().into_iter();
    Term::weighted(monomials.map(|(x, weight)| (x, weight.div_euclid(divisor))).collect())
}

/// Each way to write `value` without its constant as an atom times more than a number.
pub(super) fn factorings(value: Term) -> Vec<(Term, Term)> {
    let mut monomials = value.monomials();
    monomials.retain(|&(monomial, _)| monomial != ONE);
    let atoms = monomials.first().map_or(ZERO, |first| first.0).factors().into_iter().dedup();
    let factorings = atoms.filter_map(|atom| {
        let rest = monomials.iter().map(|&(x, weight)| Some((x.without(atom)?, weight)));
        let rest = Term::weighted(rest.collect::<Option<_>>()?);
        rest.as_number().is_none().then_some((atom, rest))
    });
    factorings.collect()
}
