//! Reads from a rule where its behaviour may change, and lists the probes that go there.

use itertools::Itertools;

use crate::dsl::{Head, Rule, Sort, Term};
use crate::ir::{Attr, AttrKind};
use crate::verify::Probe;

/// The last of each list is beyond what some narrow type can count: 288 ranks overflow an i16 with
/// values of i8, and the sizes pass the whole numbers of bf16, f16 and u16. The large ones have many
/// divisors, so that they pass a guard that asks for a multiple.
const RANKS: [i64; 8] = [7, 8, 9, 12, 16, 24, 72, 288];
const SIZES: [i64; 10] = [5, 7, 8, 12, 17, 48, 301, 384, 4608, 73_728];
const NUMBERS: [i64; 8] = [3, 4, 5, 8, 128, 257, 2049, 65_537];

const MOST_RANKS: i64 = 1100;
const LARGEST_SIZE: i64 = 1 << 21;
const MOST_DIMS: usize = 8;
/// Meshes differ in more ways than the other probes do.
const MESHES: usize = 6;
/// The pairs of this many constants give further thresholds.
const PAIRED: usize = 4;

/// The constants of `rule`, and of the operators that it calls.
pub(super) fn constants(rule: &Rule) -> Vec<Attr> {
    let declared = heads(rule).flat_map(|head| match head {
        Head::Declared(x) => {
            let conditions = x.conditions.iter().map(|guard| &guard.condition);
            conditions.chain(x.definition.iter().flatten()).collect()
        }
        Head::Op(_) | Head::Variable(_) => vec![],
    });
    let mut constants = vec![];
    for term in declared.flat_map(Term::subterms).chain(rule.subterms()) {
        if let Term::Constant(attr) = term {
            attr.walk(&mut |attr| constants.push(attr.clone()));
        }
    }
    constants.into_iter().unique().collect()
}

/// The probes for a rule with these `constants`, from the cheapest.
pub(super) fn probes(rule: &Rule, constants: &[Attr]) -> Vec<Probe> {
    let thresholds = thresholds(constants);
    let up_to = |usual: &[i64], most: i64| {
        let own = thresholds.iter().filter(|n| (3..=most).contains(*n));
        usual.iter().chain(own).copied().unique().collect_vec()
    };
    let mut probes = (5..=MOST_DIMS).map(Probe::Dims).collect_vec();
    probes.extend(up_to(&NUMBERS, i64::MAX).into_iter().map(Probe::Number));
    probes.extend(up_to(&SIZES, LARGEST_SIZE).into_iter().map(Probe::Size));
    if has_groups(rule) {
        probes.extend([Probe::Mesh; MESHES]);
        probes.extend(up_to(&RANKS, MOST_RANKS).into_iter().map(|n| Probe::Ranks(n as usize)));
    }
    probes.sort_by_key(|&probe| extent(probe));
    probes
}

/// About how many elements `probe` adds to each value of a program.
pub(super) fn extent(probe: Probe) -> i64 {
    match probe {
        Probe::Size(size) => size,
        // Each rank hears from each other one.
        Probe::Ranks(count) => (count * count / 2) as i64,
        Probe::Mesh => 200,
        Probe::Dims(ndim) => 1 << ndim,
        Probe::Number(_) | Probe::DType(_) => 0,
    }
}

/// The numbers at, beside and at multiples of each whole constant, and those that two of them set
/// together, as `n > 100` and `n % 8 == 0` do.
fn thresholds(constants: &[Attr]) -> Vec<i64> {
    let whole = constants.iter().filter_map(|attr| attr.as_int()?.as_const()?.checked_abs());
    let whole = whole.filter(|&n| n > 1).map(i128::from).sorted().dedup().collect_vec();
    let alone = whole.iter().flat_map(|&n| [n - 1, n, n + 1, 2 * n, 3 * n]);
    let pairs = whole.iter().rev().take(PAIRED).tuple_combinations();
    let together = pairs.flat_map(|(&a, &b)| [(a / b + 1) * b, a * b, a / b, a + b]);
    alone.chain(together).filter_map(|n| i64::try_from(n).ok()).collect()
}

fn has_groups(rule: &Rule) -> bool {
    let members = rule.variables.iter().flat_map(|variable| &variable.members);
    let mut attrs = members.flat_map(|op| op.info().attrs);
    rule.variables.iter().any(|variable| variable.sort == Sort::Group)
        || attrs.any(|spec| spec.kind == AttrKind::Group)
        || rule.subterms().iter().any(|term| matches!(term, Term::World | Term::Nodes))
        || heads(rule).any(|head| matches!(head, Head::Declared(x) if x.knows_ranks))
}

fn heads(rule: &Rule) -> impl Iterator<Item = &Head> {
    rule.subterms().into_iter().filter_map(Term::application).map(|call| &call.head)
}
