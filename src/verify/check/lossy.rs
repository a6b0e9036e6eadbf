//! Holds a lossy rule to its tolerance.

use fastrand::Rng;
use itertools::izip;

use super::instance::Instance;
use super::trial::{Comparison, Fault, differ, fails, passed};
use crate::verify::{Data, Distance, Inputs, Precision, Value, evaluate, random_inputs};

/// On how many sets of inputs the usual size of a result is measured.
const SAMPLES: u64 = 16;

/// Each root may be off by the tolerance times its own norm. A result whose few terms happen to
/// cancel would allow no error at all, so its usual norm on such `data` counts if that is larger.
pub(super) fn within_tolerance(instance: &Instance, inputs: &Inputs, data: Data) -> Comparison {
    let values = evaluate(&instance.expanded, inputs, Precision::CastsOnly).unwrap_or_default();
    let of_left = values.iter().take(instance.first_right).flatten();
    if !of_left.flat_map(|tensor| tensor.numbers()).all(f64::is_finite) {
        return None;
    }
    let left = evaluate(&instance.left, inputs, Precision::CastsOnly).ok()?;
    let right = match evaluate(&instance.right, inputs, Precision::CastsOnly) {
        Ok(right) => right,
        Err(why) => return fails(&why),
    };
    for (root, (old, new)) in izip!(&left, &right).enumerate() {
        if Distance::between(new, old).mismatches > 0 {
            return differ(&left, &right, root);
        }
        let gap = norm(izip!(numbers(old), numbers(new)).map(|(a, b)| a - b));
        let own = norm(numbers(old));
        if gap > instance.tolerance * own {
            let error = gap / own.max(usual_norm(instance, root, data));
            if error > instance.tolerance {
                return Some(Err(Fault::Lossy { left: old.clone(), right: new.clone(), error }));
            }
        }
    }
    passed(&left)
}

fn usual_norm(instance: &Instance, root: usize, data: Data) -> f64 {
    let samples = (0..SAMPLES).filter_map(|seed| {
        let inputs = random_inputs(&instance.whole, data, &mut Rng::with_seed(seed)).ok()?;
        let results = evaluate(&instance.left, &inputs, Precision::CastsOnly).ok()?;
        Some(norm(numbers(&results[root]))).filter(|norm| norm.is_finite())
    });
    // The median, since one quotient by a small number would swamp a mean.
    let mut norms = Vec::from_iter(samples);
    norms.sort_by(f64::total_cmp);
    norms.get(norms.len() / 2).copied().unwrap_or(0.0)
}

fn numbers(value: &Value) -> impl Iterator<Item = f64> {
    value.iter().flat_map(|tensor| tensor.numbers())
}

fn norm(numbers: impl Iterator<Item = f64>) -> f64 {
    numbers.fold(0.0, libm::hypot)
}
