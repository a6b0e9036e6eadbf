//! The pointwise operators on single elements. Knows nothing of ranks.

use std::borrow::Cow;
use std::cmp::Ordering;

use itertools::{Itertools, izip};

use super::Site;
use crate::ir::{DType, Op};
use crate::verify::{Cell, Tensor};

pub(super) fn apply(site: &Site, operands: &[&Tensor]) -> Vec<Cell> {
    let (op, types) = (site.op(), site.node.operands.iter().map(|&id| &site.graph[id].ty));
    let values = types.clone().skip(usize::from(op == Op::Where));
    let dtype = values.filter_map(|ty| ty.tensor()).next().map_or(site.dtype, |x| x.dtype);
    let operands = operands.iter().zip(types).map(|(x, ty)| match ty.is_number() {
        true => Tensor::filled(dtype, site.shape.clone(), site.operand(x, dtype)).cells.into(),
        false => match x.broadcast(&site.shape) {
            Cow::Borrowed(x) => Cow::from(&x.cells),
            Cow::Owned(x) => x.cells.into(),
        },
    });
    let round = |x| site.rounding.while_computing(dtype, x);
    match &operands.collect_vec()[..] {
        [x] if op == Op::Cast => x.iter().map(|&x| cast(dtype, site.dtype, x)).collect(),
        [x] if dtype.is_float() => x.iter().map(|x| real_unary(op, x.real()).into()).collect(),
        [x] => x.iter().map(|x| whole_unary(op, dtype, x.whole(dtype)).into()).collect(),
        [a, b] => izip!(&**a, &**b).map(|(&a, &b)| binary(op, dtype, a, b, round)).collect(),
        [condition, a, b] => izip!(&**condition, &**a, &**b)
            .map(|(&condition, &a, &b)| if condition == false.into() { b } else { a })
            .collect(),
        _ => unreachable!("a pointwise operator has one to three operands"),
    }
}

/// Not yet rounded or wrapped. A float beyond the 64-bit integers becomes the nearest of them.
pub(super) fn cast(from: DType, to: DType, x: Cell) -> Cell {
    match to {
        DType::Bool => (x.number(from) != 0.0).into(),
        _ if to.is_float() => x.number(from).into(),
        DType::U64 if from.is_float() && x.real() > 0.0 => i128::from(x.real() as u64).into(),
        _ if from.is_float() => i128::from(x.real() as i64).into(),
        _ => x,
    }
}

/// How two elements compare; `None` if either is NaN.
pub(super) fn order(dtype: DType, a: Cell, b: Cell) -> Option<Ordering> {
    match dtype.is_float() {
        true => a.real().partial_cmp(&b.real()),
        false => Some(a.whole(dtype).cmp(&b.whole(dtype))),
    }
}

/// Not yet rounded or wrapped; `round` is for the steps on the way.
pub(super) fn binary(op: Op, dtype: DType, a: Cell, b: Cell, round: impl Fn(f64) -> f64) -> Cell {
    let holds = |test: fn(Ordering) -> bool| order(dtype, a, b).is_some_and(test);
    match op {
        Op::Eq => holds(Ordering::is_eq).into(),
        Op::Ne => (!holds(Ordering::is_eq)).into(),
        Op::Lt => holds(Ordering::is_lt).into(),
        Op::Le => holds(Ordering::is_le).into(),
        Op::Gt => holds(Ordering::is_gt).into(),
        Op::Ge => holds(Ordering::is_ge).into(),
        _ if dtype.is_float() => real_binary(op, a.real(), b.real(), round).into(),
        _ => whole_binary(op, a.whole(dtype), b.whole(dtype)).into(),
    }
}

fn real_unary(op: Op, x: f64) -> f64 {
    match op {
        Op::Neg => -x,
        Op::Abs => x.abs(),
        Op::Sign if x == 0.0 || x.is_nan() => 0.0,
        Op::Sign => x.signum(),
        Op::Relu if x < 0.0 => 0.0,
        Op::Relu => x,
        Op::Sqrt => x.sqrt(),
        Op::Rsqrt => 1.0 / x.sqrt(),
        Op::Reciprocal => 1.0 / x,
        Op::Exp => libm::exp(x),
        Op::Exp2 => libm::exp2(x),
        Op::Expm1 => libm::expm1(x),
        Op::Log => libm::log(x),
        Op::Log2 => libm::log2(x),
        Op::Log10 => libm::log10(x),
        Op::Log1p => libm::log1p(x),
        Op::Erf => libm::erf(x),
        Op::Sin => libm::sin(x),
        Op::Cos => libm::cos(x),
        Op::Tanh => libm::tanh(x),
        Op::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
        Op::Round => x.round_ties_even(),
        Op::Floor => x.floor(),
        Op::Ceil => x.ceil(),
        Op::Trunc => x.trunc(),
        _ => unreachable!("`{}` does not take one float", op.name()),
    }
}

fn whole_unary(op: Op, dtype: DType, n: i128) -> i128 {
    match op {
        Op::Neg => -n,
        Op::Abs => n.abs(),
        Op::Sign => n.signum(),
        Op::Relu => n.max(0),
        Op::Not if dtype == DType::Bool => 1 - n,
        Op::Not => !n,
        _ => unreachable!("`{}` does not take one integer", op.name()),
    }
}

fn real_binary(op: Op, a: f64, b: f64, round: impl Fn(f64) -> f64) -> f64 {
    let overshoots = || a % b != 0.0 && (a % b < 0.0) != (b < 0.0);
    match op {
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::Div => a / b,
        Op::FloorDiv if b == 0.0 => a / b,
        Op::FloorDiv => match (round(round(a - a % b) / b) - f64::from(overshoots())).round() {
            0.0 => 0f64.copysign(a / b),
            quotient => quotient,
        },
        Op::TruncDiv => round(a / b).trunc(),
        Op::Remainder if overshoots() => a % b + b,
        Op::Remainder | Op::Fmod => a % b,
        Op::Pow if b == 2.0 => a * a,
        Op::Pow => libm::pow(a, b),
        Op::Maximum | Op::Minimum if a.is_nan() || b.is_nan() => f64::NAN,
        // Which zero wins is left open, so it must not depend on the order of the operands.
        Op::Maximum => std::cmp::max_by(a, b, f64::total_cmp),
        Op::Minimum => std::cmp::min_by(a, b, f64::total_cmp),
        _ => unreachable!("`{}` does not take two floats", op.name()),
    }
}

fn whole_binary(op: Op, a: i128, b: i128) -> i128 {
    let floor = || if b < 0 { (-a).div_euclid(-b) } else { a.div_euclid(b) };
    match op {
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a.wrapping_mul(b),
        Op::FloorDiv | Op::TruncDiv | Op::Remainder | Op::Fmod if b == 0 => 0,
        Op::FloorDiv => floor(),
        Op::TruncDiv => a / b,
        Op::Remainder => a - floor() * b,
        Op::Fmod => a % b,
        Op::Pow if b < 0 && a.abs() != 1 => 0,
        Op::Pow => (0..64).rev().fold(1, |power: i128, bit| {
            power.wrapping_mul(power).wrapping_mul(if b.abs() >> bit & 1 == 1 { a } else { 1 })
        }),
        Op::Maximum => a.max(b),
        Op::Minimum => a.min(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
        _ => unreachable!("`{}` does not take two integers", op.name()),
    }
}
