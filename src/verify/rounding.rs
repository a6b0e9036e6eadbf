//! What the reference evaluator does with a result that its dtype cannot hold. Must not know how a
//! back end rounds: each format follows from the widths of its fields.

use super::{Cell, Tensor};
use crate::ir::{DType, Exactness, Op};

/// How floats are rounded. Integers always wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    /// As the operator table says, with sums taken in an order that depends on operator and shapes.
    /// A sum across ranks rounds at every hop, as NCCL's does.
    Faithful,
    /// In f64, except that a cast to a dtype that cannot hold its operand's still rounds.
    CastsOnly,
    /// In f64 throughout.
    Wide,
    /// In f64, but sums add the magnitudes of their terms, except in f16 and the 8-bit floats.
    Uncancelled,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rounding {
    pub precision: Precision,
    /// With a seed, each computed value is also off by about as much as its rounding can be, which
    /// shows how far honest rounding can move a result. In f64 the inputs are too.
    pub perturbed: Option<u64>,
    /// Whether a value that leaves the range of its dtype is empty, with all that follows from it.
    pub stays_in_range: bool,
}

impl From<Precision> for Rounding {
    fn from(precision: Precision) -> Self {
        Self { precision, perturbed: None, stays_in_range: false }
    }
}

impl Rounding {
    pub(super) fn in_range(precision: Precision) -> Self {
        Self { stays_in_range: true, ..precision.into() }
    }

    /// Whether the steps within an operator round, and so their order matters.
    pub(super) fn rounds_each_step(self) -> bool {
        self.precision == Precision::Faithful && self.perturbed.is_none()
    }

    /// Rounds a literal or a partial result to the type in which `dtype` is computed.
    pub(super) fn while_computing(self, dtype: DType, value: f64) -> f64 {
        if self.rounds_each_step() && dtype != DType::F64 { (value as f32).into() } else { value }
    }

    /// Rounds a partial result that goes to the next rank.
    pub(super) fn while_sending(self, dtype: DType, x: Cell) -> Cell {
        if self.rounds_each_step() && dtype.is_float() { round(dtype, x.real()).into() } else { x }
    }

    /// Rounds the result of `op`, whose first operand has the dtype `from`.
    pub(super) fn finish(self, op: Op, from: Option<DType>, result: &mut Tensor) {
        let (dtype, cells) = (result.dtype, &mut result.cells);
        if !dtype.is_float() {
            return cells.iter_mut().for_each(|cell| *cell = wrap(dtype, cell.whole(dtype)).into());
        }
        let narrows = op.info().exactness == Exactness::Converts
            && from.is_some_and(|from| !dtype.holds(from));
        let faithful = self.precision == Precision::Faithful;
        if let Some(seed) = self.perturbed.filter(|_| is_inexact(op) && !faithful) {
            cells.iter_mut().for_each(|cell| *cell = perturb(dtype, cell.real(), seed).into());
        }
        if faithful || (narrows && self.precision == Precision::CastsOnly) {
            cells.iter_mut().for_each(|cell| *cell = round(dtype, cell.real()).into());
        }
    }
}

/// Whether `op` makes new numbers, and does not only move or choose among its operands'.
pub(super) fn is_inexact(op: Op) -> bool {
    op == Op::Input || matches!(op.info().exactness, Exactness::Rounds | Exactness::Accumulates)
}

/// Equal numbers move alike, so that ties and replicas survive. Counts and masks do not move.
fn perturb(dtype: DType, x: f64, seed: u64) -> f64 {
    if x.fract() == 0.0 && x.abs() * epsilon(dtype) < 0.25 {
        return x;
    }
    x * (1.0 + 1e-13 * (2.0 * fastrand::Rng::with_seed(seed ^ x.to_bits()).f64() - 1.0))
}

/// The gap between 1 and the next float of `dtype`; 0 for an integer.
pub(super) fn epsilon(dtype: DType) -> f64 {
    dtype.float_bits().map_or(0.0, |(_, fraction)| power_of_two(-(fraction as i32)))
}

/// The greatest finite value of a float.
pub(super) fn largest(dtype: DType) -> f64 {
    match dtype {
        DType::F8E4M3 => 448.0,
        _ => 2.0 / least_normal(dtype) * (2.0 - epsilon(dtype)),
    }
}

/// The least positive value of a float that has all its digits.
pub(super) fn least_normal(dtype: DType) -> f64 {
    dtype.float_bits().map_or(1.0, |(exponent, _)| power_of_two(2 - (1 << (exponent - 1))))
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The nearest float of `dtype`, ties to even. The narrow ones round through f32.
pub(super) fn round(dtype: DType, x: f64) -> f64 {
    let Some((exponent_bits, fraction_bits)) = dtype.float_bits().filter(|_| dtype != DType::F64)
    else {
        return x;
    };
    let x = f64::from(x as f32);
    if dtype == DType::F32 || x.is_nan() {
        return x;
    }
    let bias = (1 << (exponent_bits - 1)) - 1;
    let exponent = ((x.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - bias, bias + 1);
    let unit = power_of_two(exponent - fraction_bits as i32);
    let nearest = (x / unit).round_ties_even() * unit;
    match dtype {
        // It spends the codes of the infinities on one more binade, and saturates.
        DType::F8E4M3 => nearest.clamp(-448.0, 448.0),
        _ if nearest.abs() >= power_of_two(bias + 1) => f64::INFINITY.copysign(x),
        _ => nearest,
    }
}

pub(super) fn wrap(dtype: DType, n: i128) -> i128 {
    match dtype.integer_range() {
        _ if dtype == DType::Bool => (n != 0).into(),
        Some((low, high)) => (n.wrapping_sub(low) & (high - low)) + low,
        None => n,
    }
}

/// The element that `dtype` stores as these little-endian bytes.
pub(super) fn decode(dtype: DType, bytes: &[u8]) -> Cell {
    let bits = bytes.iter().rev().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
    let (exponent_bits, fraction_bits) = match dtype.float_bits() {
        None => return wrap(dtype, bits.into()).into(),
        Some(_) if dtype == DType::F64 => return f64::from_bits(bits).into(),
        Some(widths) => widths,
    };
    let (top, one) = ((1 << exponent_bits) - 1, 1 << fraction_bits);
    let (exponent, fraction) = (bits >> fraction_bits & top, bits & (one - 1));
    let magnitude = match (exponent == top, dtype == DType::F8E4M3) {
        (true, true) if fraction == one - 1 => f64::NAN,
        (true, false) if fraction == 0 => f64::INFINITY,
        (true, false) => f64::NAN,
        _ => {
            let scale = exponent.max(1) as i32 - (top / 2) as i32 - fraction_bits as i32;
            (fraction + exponent.min(1) * one) as f64 * power_of_two(scale)
        }
    };
    let negative = bits >> (exponent_bits + fraction_bits) == 1;
    if negative { -magnitude } else { magnitude }.into()
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn sixteen_bit_floats_agree_with_a_library() {
        let same = |a: f64, b: f64| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for code in 0..=u16::MAX {
            let bytes = code.to_le_bytes();
            assert!(same(decode(DType::F16, &bytes).real(), f16::from_bits(code).to_f64()));
            assert!(same(decode(DType::BF16, &bytes).real(), bf16::from_bits(code).to_f64()));
            for low_bits in [0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x8000, 0xf000] {
                let x = f32::from_bits(u32::from(code) << 16 | low_bits);
                assert!(same(round(DType::F16, x.into()), f16::from_f32(x).to_f64()), "{x}");
                assert!(same(round(DType::BF16, x.into()), bf16::from_f32(x).to_f64()), "{x}");
            }
        }
    }

    #[test]
    fn the_ends_of_the_range_follow_from_the_fields() {
        assert_eq!([DType::F16, DType::F64].map(largest), [f16::MAX.to_f64(), f64::MAX]);
        assert_eq!(least_normal(DType::F32), f64::from(f32::MIN_POSITIVE));
    }

    #[test]
    fn overflow_saturates_or_wraps() {
        assert_eq!([449.0, f64::INFINITY].map(|x| round(DType::F8E4M3, x)), [448.0; 2]);
        assert_eq!(decode(DType::F8E4M3, &[0xfe]).real(), -448.0);
        assert_eq!([61439.0, 61440.0].map(|x| round(DType::F8E5M2, x)), [57344.0, f64::INFINITY]);
        assert_eq!([wrap(DType::I8, 130), wrap(DType::U64, -1)], [-126, u64::MAX.into()]);
    }
}
