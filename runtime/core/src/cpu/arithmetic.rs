//! Elementwise functions over blocks of words. Must not know where the words come from.
//!
//! Floats are computed in f64 and rounded afterwards. For `+ - * /` and square roots that gives
//! the very bits of f32 arithmetic, because f64 has more than twice as many.

use std::cmp::Ordering;

use crate::DType;
use crate::dtype::{Word, specialized};
use crate::plan::{Binary, Unary};

/// Rounds or wraps each word to `dtype`.
pub(super) fn round(dtype: DType, words: &mut [Word]) {
    specialized!(dtype, words.iter_mut().for_each(|word| *word = dtype.round(*word)))
}

/// Replaces each word `x` by `op(x)`, not yet rounded.
pub(super) fn unary(op: Unary, dtype: DType, xs: &mut [Word]) {
    use Unary::*;
    fn ints(xs: &mut [Word], f: impl Fn(i64) -> i64) {
        xs.iter_mut().for_each(|x| *x = f(*x as i64) as Word);
    }
    fn floats(xs: &mut [Word], f: impl Fn(f64) -> f64) {
        xs.iter_mut().for_each(|x| *x = f(f64::from_bits(*x)).to_bits());
    }
    if !dtype.is_float() {
        let signed = dtype != DType::U64;
        return match op {
            Neg => ints(xs, i64::wrapping_neg),
            Abs if signed => ints(xs, i64::wrapping_abs),
            Relu if signed => ints(xs, |x| x.max(0)),
            Sign if signed => ints(xs, i64::signum),
            Sign => ints(xs, |x| i64::from(x != 0)),
            Not if dtype == DType::Bool => ints(xs, |x| x ^ 1),
            Not => ints(xs, |x| !x),
            _ => {}
        };
    }
    match op {
        Neg => floats(xs, |x| -x),
        Abs => floats(xs, f64::abs),
        Sign => floats(xs, |x| f64::from(i8::from(x > 0.0) - i8::from(x < 0.0))),
        Relu => floats(xs, |x| if x < 0.0 { 0.0 } else { x }),
        Round => floats(xs, f64::round_ties_even),
        Floor => floats(xs, f64::floor),
        Ceil => floats(xs, f64::ceil),
        Trunc => floats(xs, f64::trunc),
        Sqrt => floats(xs, f64::sqrt),
        Rsqrt => floats(xs, |x| x.sqrt().recip()),
        Reciprocal => floats(xs, f64::recip),
        Exp => floats(xs, libm::exp),
        Exp2 => floats(xs, libm::exp2),
        Expm1 => floats(xs, libm::expm1),
        Log => floats(xs, libm::log),
        Log2 => floats(xs, libm::log2),
        Log10 => floats(xs, libm::log10),
        Log1p => floats(xs, libm::log1p),
        Erf => floats(xs, libm::erf),
        Sin => floats(xs, libm::sin),
        Cos => floats(xs, libm::cos),
        Tanh => floats(xs, libm::tanh),
        Sigmoid => floats(xs, |x| (1.0 + libm::exp(-x)).recip()),
        Not => unreachable!("a valid plan inverts no float"),
    }
}

/// Replaces each word `x` by `op(x, y)`, not yet rounded. `dtype` is that of the operands.
pub(super) fn binary(op: Binary, dtype: DType, xs: &mut [Word], ys: &[Word]) {
    use Ordering::*;
    let mut compare = |holds: fn(Option<Ordering>) -> bool| {
        zip(xs, ys, |x, y| holds(order(dtype, x, y)).into());
    };
    match op {
        Binary::Eq => compare(|order| order == Some(Equal)),
        Binary::Ne => compare(|order| order != Some(Equal)),
        Binary::Lt => compare(|order| order == Some(Less)),
        Binary::Le => compare(|order| matches!(order, Some(Less | Equal))),
        Binary::Gt => compare(|order| order == Some(Greater)),
        Binary::Ge => compare(|order| matches!(order, Some(Greater | Equal))),
        _ if dtype.is_float() => float_binary(op, dtype.compute(), xs, ys),
        _ => int_binary(op, dtype, xs, ys),
    }
}

/// How two words compare; `None` if either is NaN.
pub(super) fn order(dtype: DType, x: Word, y: Word) -> Option<Ordering> {
    match dtype.is_float() {
        true => f64::from_bits(x).partial_cmp(&f64::from_bits(y)),
        false => Some(exact(dtype, x).cmp(&exact(dtype, y))),
    }
}

fn exact(dtype: DType, word: Word) -> i128 {
    if dtype == DType::U64 { word.into() } else { (word as i64).into() }
}

fn zip(xs: &mut [Word], ys: &[Word], f: impl Fn(Word, Word) -> Word) {
    xs.iter_mut().zip(ys).for_each(|(x, &y)| *x = f(*x, y));
}

fn float_binary(op: Binary, compute: DType, xs: &mut [Word], ys: &[Word]) {
    use Binary::*;
    fn floats(xs: &mut [Word], ys: &[Word], f: impl Fn(f64, f64) -> f64) {
        zip(xs, ys, |x, y| f(f64::from_bits(x), f64::from_bits(y)).to_bits());
    }
    let rounded = |x: f64| f64::from_bits(compute.round(x.to_bits()));
    let wraps = |rest: f64, y: f64| rest != 0.0 && (rest < 0.0) != (y < 0.0);
    // As Python does it: `floor(x / y)` is wrong where the quotient rounds up to an integer.
    let floor_div = |x: f64, y: f64| {
        let rest = x % y;
        let quotient = rounded(rounded(rounded(x - rest) / y) - f64::from(wraps(rest, y)));
        match quotient {
            _ if y == 0.0 => x / y,
            0.0 => 0f64.copysign(x / y),
            _ => quotient.floor() + f64::from(quotient - quotient.floor() > 0.5),
        }
    };
    match op {
        Add => floats(xs, ys, |x, y| x + y),
        Sub => floats(xs, ys, |x, y| x - y),
        Mul => floats(xs, ys, |x, y| x * y),
        Div => floats(xs, ys, |x, y| x / y),
        FloorDiv => floats(xs, ys, floor_div),
        TruncDiv => floats(xs, ys, |x, y| rounded(x / y).trunc()),
        Remainder => floats(xs, ys, |x, y| if wraps(x % y, y) { x % y + y } else { x % y }),
        Fmod => floats(xs, ys, |x, y| x % y),
        Pow => floats(xs, ys, |x, y| if y == 2.0 { x * x } else { libm::pow(x, y) }),
        Maximum => floats(xs, ys, |x, y| if x >= y || x.is_nan() { x } else { y }),
        Minimum => floats(xs, ys, |x, y| if x <= y || x.is_nan() { x } else { y }),
        Eq | Ne | Lt | Le | Gt | Ge | And | Or | Xor => unreachable!("not float arithmetic"),
    }
}

fn int_binary(op: Binary, dtype: DType, xs: &mut [Word], ys: &[Word]) {
    use Binary::*;
    let mut exactly = |f: fn(i128, i128) -> i128| {
        zip(xs, ys, |x, y| f(exact(dtype, x), exact(dtype, y)) as Word);
    };
    fn floor_div(x: i128, y: i128) -> i128 {
        x.checked_div(y).map_or(0, |q| q - i128::from(q * y != x && (x < 0) != (y < 0)))
    }
    match op {
        Add => zip(xs, ys, Word::wrapping_add),
        Sub => zip(xs, ys, Word::wrapping_sub),
        Mul => zip(xs, ys, Word::wrapping_mul),
        And => zip(xs, ys, |x, y| x & y),
        Or => zip(xs, ys, |x, y| x | y),
        Xor => zip(xs, ys, |x, y| x ^ y),
        Div | TruncDiv => exactly(|x, y| x.checked_div(y).unwrap_or(0)),
        FloorDiv => exactly(floor_div),
        Remainder => exactly(|x, y| if y == 0 { 0 } else { x - floor_div(x, y) * y }),
        Fmod => exactly(|x, y| x.checked_rem(y).unwrap_or(0)),
        Pow => exactly(power),
        Maximum => exactly(i128::max),
        Minimum => exactly(i128::min),
        Eq | Ne | Lt | Le | Gt | Ge => unreachable!("not integer arithmetic"),
    }
}

/// A negative power is the true one rounded toward zero.
fn power(mut base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut result, mut bits) = (1_i128, exponent.unsigned_abs());
    while bits > 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        bits >>= 1;
    }
    result
}
