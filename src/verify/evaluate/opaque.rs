//! Stands in for an operator whose meaning is not known, with a function that has no useful law.

use super::{Site, numbers_on};
use crate::ir::{Attr, DType, Purity};
use crate::verify::{Cell, Tensor, seed_of};

/// Each element of the result depends on every element of every operand, on their shapes and on
/// the attributes. The function is smooth, so that it does not magnify rounding.
pub(super) fn apply(site: &Site, operands: &[&Tensor]) -> Vec<Cell> {
    let operator = &site.node.operator;
    let mut words = Vec::from_iter(numbers_on(operator, site.rank).into_iter().flatten());
    for attr in operator.attrs() {
        attr.walk(&mut |attr| match attr {
            Attr::Int(_) | Attr::Real(_) | Attr::Type(_) | Attr::List(_) => {}
            other => words.extend(other.to_string().bytes().map(u64::from)),
        });
    }
    words.extend(operands.iter().flat_map(|x| &x.shape).map(|&size| size as u64));
    words.extend((operator.purity() != Purity::Pure).then_some(site.rank as u64));

    let mut random = fastrand::Rng::with_seed(seed_of(words));
    let numbers = operands.iter().flat_map(|x| x.numbers());
    let bounded = numbers.map(|x| if x.is_nan() { 2.0 } else { libm::atan(x) });
    let digest: f64 = bounded.map(|x| x * (0.5 + random.f64())).sum();
    let element = |_| {
        let wave = 4.0 * libm::sin(digest + 7.0 * random.f64());
        match site.dtype {
            DType::Bool => (wave > 0.0).into(),
            dtype if dtype.is_float() => wave.into(),
            _ => (wave as i128).into(),
        }
    };
    (0..site.shape.iter().product()).map(element).collect()
}
