//! Inequalities between polynomials of integers.
//!
//! Each bound limits its greatest monomial by lesser ones. A query replaces its own greatest
//! monomial by such a limit, times factors that are not negative, until a constant is left.

use std::rc::Rc;

use itertools::Itertools;

use crate::prove::term::{self, Kind, ONE, Term, ZERO};

/// How many replacements one query may try.
const STEPS: usize = 60;

/// Further bounds are dropped, which loses proofs and nothing else.
const MAX_BOUNDS: usize = 160;
const MAX_DEGREE: usize = 5;

/// A monomial with its weight. Lists of these rise in precedence, from the constant to the lead.
#[derive(Clone, Copy)]
struct Part {
    precedence: u128,
    monomial: Term,
    weight: i128,
}

/// `value` is not negative.
struct Bound {
    value: Term,
    parts: Vec<Part>,
    lead: Term,
    weight: i128,
    /// A Bloom filter of the atoms of `lead`.
    atoms: u128,
}

#[derive(Clone, Default)]
pub(super) struct Bounds(Vec<Rc<Bound>>);

impl Bounds {
    /// Whether `value`, in normal form, is shown to be at least `least`.
    pub fn at_least(&self, value: Term, least: i128) -> bool {
        self.search(&parts_of(value, 1, -least), &mut { STEPS })
    }

    pub fn at_most(&self, value: Term, most: i128) -> bool {
        self.search(&parts_of(value, -1, most), &mut { STEPS })
    }

    /// Whether the sum of `parts` is not negative. Most queries fail, so this makes few terms.
    fn search(&self, parts: &[Part], steps: &mut usize) -> bool {
        let [_, .., lead] = parts else { return parts[0].weight >= 0 };
        let node = lead.monomial.node();
        for bound in self.0.iter().rev() {
            let factor = match bound.lead == lead.monomial {
                _ if (bound.weight > 0) != (lead.weight > 0) => continue,
                true => ONE,
                false if node.kind != Kind::Product || bound.atoms & !node.atoms != 0 => continue,
                false if let Some(factor) = lead.monomial.without(bound.lead) => factor,
                false => continue,
            };
            let Some(left) = steps.checked_sub(1) else { return false };
            *steps = left;
            term::spend(1);
            let weights = [bound.weight.abs(), -lead.weight.abs()];
            let rest = match factor {
                ONE => combined([parts, &bound.parts], weights),
                _ if !self.is_natural(factor, steps) => None,
                _ => combined([parts, &parts_of(bound.value * factor, 1, 0)], weights),
            };
            if rest.is_some_and(|rest| self.search(&rest, steps)) {
                return true;
            }
        }
        false
    }

    fn is_natural(&self, monomial: Term, steps: &mut usize) -> bool {
        monomial.factors().into_iter().all(|atom| self.search(&parts_of(atom, 1, 0), steps))
    }

    pub fn has(&self, value: Term) -> bool {
        self.0.iter().any(|bound| bound.value == value)
    }

    /// Records that `value` is not negative. Returns what follows from that and an opposite bound.
    pub fn add(&mut self, value: Term) -> Vec<Term> {
        let is_small =
            |x: &Rc<Bound>| self.0.len() < MAX_BOUNDS && x.lead.factors().len() <= MAX_DEGREE;
        let Some(new) = Bound::of(value).filter(is_small) else { return vec![] };
        let opposite = self.0.iter().filter(|old| (old.weight > 0) != (new.weight > 0));
        let opposite = opposite.filter(|old| old.atoms & new.atoms != 0);
        let pairs = opposite.flat_map(|old| [(old, &new), (&new, old)]);
        let sums = pairs.filter_map(|(long, short)| {
            let factor = long.lead.without(short.lead)?;
            let is_natural = self.is_natural(factor, &mut { STEPS });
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
    fn of(value: Term) -> Option<Rc<Self>> {
        let (lead, weight) = value.node().lead?;
        Some(
            Self { value, parts: parts_of(value, 1, 0), lead, weight, atoms: lead.node().atoms }
                .into(),
        )
    }
}

/// Of `sign` times `value`, plus `shift`. The constant is always there.
fn parts_of(value: Term, sign: i128, shift: i128) -> Vec<Part> {
    let mut parts = Vec::with_capacity(6);
    parts.push(Part { precedence: 0, monomial: ONE, weight: shift });
    let mut add = |monomial: Term, weight: i128| match monomial {
        ONE => parts[0].weight += sign * weight,
        _ => parts.push(Part {
            precedence: monomial.node().precedence,
            monomial,
            weight: sign * weight,
        }),
    };
    let node = value.node();
    match node.kind {
        Kind::Sum => node.args.iter().zip(&node.weights).for_each(|(&x, &weight)| add(x, weight)),
        _ => add(value, 1),
    }
    parts.sort_unstable_by_key(|part| (part.precedence, part.monomial));
    parts
}

/// The sum of two lists times their weights, unless that overflows.
fn combined(lists: [&[Part]; 2], weights: [i128; 2]) -> Option<Vec<Part>> {
    let key = |part: &Part| (part.precedence, part.monomial);
    let mut sum = Vec::with_capacity(lists[0].len() + lists[1].len());
    for pair in lists[0].iter().merge_join_by(lists[1], |a, b| key(a).cmp(&key(b))) {
        let (own, other) = pair.left_and_right();
        let scaled = |part: Option<&Part>, by: i128| match part {
            Some(part) => part.weight.checked_mul(by),
            None => Some(0),
        };
        let weight = scaled(own, weights[0])?
            .checked_add(scaled(other, weights[1])?)
            .filter(|&sum| sum != i128::MIN)?;
        let part = *own.or(other)?;
        if weight != 0 || part.monomial == ONE {
            sum.push(Part { weight, ..part });
        }
    }
    Some(sum)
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
    let node = value.node();
    if node.lead.is_none_or(|(_, weight)| weight.abs() == 1) {
        return 1;
    }
    let monomials = node.args.iter().zip(&node.weights).filter(|(monomial, _)| **monomial != ONE);
    monomials.fold(0, |all, (_, &weight)| gcd(all, weight)).max(1)
}

/// With each weight divided by `divisor`, and rounded down.
pub(super) fn scaled_down(value: Term, divisor: i128) -> Term {
    if divisor == 1 {
        return value;
    }
    let monomials = value.monomials().into_iter();
    Term::weighted(monomials.map(|(x, weight)| (x, weight.div_euclid(divisor))).collect())
}

/// Each way to write `value` without its constant as an atom times more than a number.
pub(super) fn factorings(value: Term) -> Vec<(Term, Term)> {
    if value.node().lead.is_none_or(|(lead, _)| lead.kind() != Kind::Product) {
        return vec![];
    }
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
