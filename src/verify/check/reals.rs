//! Compares the sides of an instance in f64, and tells a false rule from what f64 gets wrong.

use itertools::Itertools;

use super::instance::Instance;
use super::trial::{Comparison, Trial, any, differ, fails, passed};
use crate::verify::{Data, Inputs, Precision, Reference, Value, evaluate};

/// Two results that are this close, relative to their norm, are equal in f64.
const CLOSE: f64 = 3e-11;
/// In f64, a term is lost beside one that is about this many times as large.
const ABSORBING: f64 = 1e14;

pub(super) fn equal_in_f64(
    trial: Trial,
    instance: &Instance,
    inputs: &Inputs,
    precision: Precision,
) -> Comparison {
    let left = Reference::new(&instance.left, inputs, precision).ok()?;
    let right = instance.right_before_rounding();
    let right = match Reference::new(&right, inputs, precision) {
        Ok(right) => right,
        Err(why) => return fails(&why),
    };
    let distances = left.distances(&right.results);
    let Some(apart) = distances.iter().position(|x| x.mismatches > 0 || x.relative() > CLOSE)
    else {
        return passed(&left.results);
    };
    let values = evaluate(&instance.expanded, inputs, precision).ok()?;
    if is_beyond_f64(trial, instance, &values) {
        return None;
    }
    // Rounding could explain either result of a tie, unless nothing was rounded.
    let is_exact = !instance.rounds() || (is_short(&values) && spread(&values) <= ABSORBING);
    match if is_exact { Some(apart) } else { left.first_unequal(&right) } {
        Some(root) => differ(&left.results, &right.results, root),
        None => passed(&left.results),
    }
}

/// The reals have no infinity, and f64 overflows, underflows and absorbs where they do not.
fn is_beyond_f64(trial: Trial, instance: &Instance, values: &[Value]) -> bool {
    let left = &values[..instance.first_right];
    let is_undefined = match trial {
        Trial::Reals(_) => any(left, |x| !x.is_finite()),
        _ => any(left, |x| x.is_infinite() || x.is_subnormal()),
    };
    let leaves_range = || {
        let exponentiates = instance.exponentiates();
        instance.rounds() && any(values, |x| is_extreme(x) && (x.is_finite() || exponentiates))
    };
    match trial.data() {
        Data::Scattered => {
            any(values, is_extreme) || (instance.exponentiates() && spread(values) > ABSORBING)
        }
        Data::Edges | Data::Greatest | Data::Monotonic => {
            is_undefined || leaves_range() || (instance.rounds() && spread(values) > ABSORBING)
        }
        _ => is_undefined || (instance.is_probed() && leaves_range()),
    }
}

/// Whether each float has so few digits that f64 can hardly have rounded it.
fn is_short(values: &[Value]) -> bool {
    let floats = values.iter().flatten().filter(|tensor| tensor.dtype.is_float());
    floats.flat_map(|x| x.numbers()).all(|x| x.is_finite() && x.to_bits().trailing_zeros() >= 32)
}

/// The ratio of the largest finite float to the smallest that is not 0.
fn spread(values: &[Value]) -> f64 {
    let floats = values.iter().flatten().filter(|tensor| tensor.dtype.is_float());
    let sizes = floats.flat_map(|x| x.numbers()).filter(|x| x.is_finite() && *x != 0.0);
    sizes.map(f64::abs).minmax().into_option().map_or(1.0, |(least, most)| most / least)
}

/// Whether a product of a few such numbers leaves the range of f64.
fn is_extreme(x: f64) -> bool {
    x != 0.0 && !(1e-100..1e100).contains(&x.abs())
}
