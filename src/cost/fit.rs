//! Fits a few positive figures to measurements. Knows nothing of what they stand for.

/// How hard a figure is held to where it began, against one measurement: enough to leave alone
/// those on which the measurements say nothing.
const INERTIA: f64 = 0.1;

/// Errors below about this count by their square and larger ones by their size, so that an outlier
/// has little pull.
const SMALL_ERROR: f64 = 0.05;

/// The factors on the figures that bring the `ratios` of prediction to measurement nearest to 1.
pub(super) fn factors<const N: usize>(ratios: impl Fn([f64; N]) -> Vec<f64>) -> [f64; N] {
    let distance = |ratio: &f64| libm::hypot(libm::log(*ratio), SMALL_ERROR);
    let loss = |factors: [f64; N]| {
        ratios(factors).iter().map(distance).sum::<f64>()
            + INERTIA * factors.iter().map(distance).sum::<f64>()
    };
    // A compass search, since a choice of the fastest among several ways has no gradient.
    let (mut best, mut least) = ([1.0; N], loss([1.0; N]));
    let mut step = 2.0f64;
    while step > 1.001 {
        let before = least;
        for (index, change) in itertools::iproduct!(0..N, [step, 1.0 / step]) {
            let mut trial = best;
            trial[index] *= change;
            let trial_loss = loss(trial);
            if trial_loss < least && (1e-3..=1e3).contains(&trial[index]) {
                (best, least) = (trial, trial_loss);
            }
        }
        if least == before {
            step = step.sqrt();
        }
    }
    best
}

pub(super) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some((values[last / 2] + values[last.div_ceil(2)]) / 2.0)
}
