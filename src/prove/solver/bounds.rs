//! Inequalities between polynomials of integers.
//!
//! Each bound limits its greatest monomial by lesser ones. A query replaces its own greatest
//! monomial by such a limit, times factors that are not negative, until a constant is left.

use itertools::Itertools;

use crate::prove::term::{ONE, Term, ZERO};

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
    /// A Bloom filter of the atoms of `lead`.
    atoms: u128,
    /// Whether it says just that `lead` is at least some natural number.
    shows_natural: bool,
}

#[derive(Clone, Default)]
pub(super) struct Bounds(Vec<Bound>);

impl Bounds {
    /// Whether `value`, in normal form, is shown not to be negative.
    pub fn entail(&self, value: Term) -> bool {
        self.search(value, &mut { STEPS })
    }

    fn search(&self, value: Term, steps: &mut usize) -> bool {
        let Some((lead, weight)) = value.node().lead else { return value.constant() >= 0 };
        let atoms = lead.node().atoms;
        let same_way = self.0.iter().rev().filter(|bound| (bound.weight > 0) == (weight > 0));
        for bound in same_way.filter(|bound| bound.atoms & atoms == bound.atoms) {
            let Some(factor) = lead.without(bound.lead) else { continue };
            let Some(left) = steps.checked_sub(1) else { return false };
            *steps = left;
            if factor == ONE || factor.factors().into_iter().all(|x| self.is_natural(x, steps)) {
                let rest = [(value, bound.weight.abs()), (bound.value * factor, -weight.abs())];
                if bound.value == value || self.search(Term::combination(rest), steps) {
                    return true;
                }
            }
        }
        false
    }

    fn is_natural(&self, atom: Term, steps: &mut usize) -> bool {
        let says_so = |bound: &Bound| bound.lead == atom && bound.shows_natural;
        self.0.iter().any(says_so) || self.search(atom, steps)
    }

    /// Records that `value` is not negative. Returns what follows from that and an opposite bound.
    pub fn add(&mut self, value: Term) -> Vec<Term> {
        let is_small =
            |x: &Bound| self.0.len() < MAX_BOUNDS && x.lead.factors().len() <= MAX_DEGREE;
        let Some(new) = Bound::of(value).filter(is_small) else { return vec![] };
        let opposite = self.0.iter().filter(|old| (old.weight > 0) != (new.weight > 0));
        let opposite = opposite.filter(|old| old.atoms & new.atoms != 0);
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
        let (node, constant) = (value.node(), value.constant());
        let (lead, weight) = node.lead?;
        let shows_natural = value == lead || (weight > 0 && constant < 0 && node.args.len() == 2);
        Some(Self { value, lead, weight, atoms: lead.node().atoms, shows_natural })
    }
}

fn degree(value: Term) -> usize {
    value.monomials().into_iter().map(|(monomial, _)| monomial.factors().len()).max().unwrap_or(0)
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
