//! Activation functions, and the gradients of those that ATen names.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Translator;
use super::build::ZERO;
use super::pointwise::{clamp, fused, scaled};
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let result = match call.name {
        "silu" => fused(t, &call.bind(["self"])?, |t, [x]| {
            let gate = t.b.unary(Op::Sigmoid, x)?;
            t.b.binary(Op::Mul, x, gate)
        })?,
        "gelu" => {
            let [x, approximation] = call.bind(["self", "approximate"])?;
            let by_tanh = matches!(approximation.text(), Ok("tanh"));
            supported(by_tanh || approximation.is_none() || approximation.text()? == "none")?;
            fused(t, &[x], |t, [x]| gelu(t, x, by_tanh))?
        }
        "leaky_relu" => {
            let [x, slope] = call.bind(["self", "negative_slope"])?;
            fused(t, &[x], |t, [x]| {
                let (positive, leak) = (t.b.with(Op::Gt, x, 0i64)?, scaled(t, x, &slope.or(0.01))?);
                t.b.add(Op::Where, &[positive, x, leak], &[])
            })?
        }
        "elu" => {
            let [x, alpha] = call.bind(["self", "alpha"])?;
            fused(t, &[x], |t, [x]| {
                let (positive, curve) = (t.b.with(Op::Gt, x, 0i64)?, t.b.unary(Op::Expm1, x)?);
                let curve = scaled(t, curve, &alpha.or(1))?;
                t.b.add(Op::Where, &[positive, x, curve], &[])
            })?
        }
        "softplus" => {
            let [x, beta, threshold] = call.bind(["self", "beta", "threshold"])?;
            fused(t, &[x], |t, [x]| {
                let sharpened = scaled(t, x, &beta.or(1))?;
                let linear = t.b.with(Op::Gt, sharpened, threshold.or(20).float()?)?;
                let exp = t.b.unary(Op::Exp, sharpened)?;
                let curve = t.b.unary(Op::Log1p, exp)?;
                let curve = match beta.or(1).float()? {
                    1.0 => curve,
                    beta => t.b.with(Op::Div, curve, beta)?,
                };
                t.b.add(Op::Where, &[linear, x, curve], &[])
            })?
        }
        "log_sigmoid" => fused(t, &call.bind(["self"])?, |t, [x]| {
            let (floor, excess) = (t.b.with(Op::Minimum, x, 0i64)?, soft_excess(t, x)?);
            t.b.binary(Op::Sub, floor, excess)
        })?,
        "logaddexp" => fused(t, &call.bind(["self", "other"])?, |t, [a, b]| {
            // The gap between equal infinities is 0.
            let (differ, gap) = (t.b.binary(Op::Ne, a, b)?, t.b.binary(Op::Sub, a, b)?);
            let gap = t.b.keep(differ, gap, 0i64)?;
            let (peak, excess) = (t.b.binary(Op::Maximum, a, b)?, soft_excess(t, gap)?);
            t.b.binary(Op::Add, peak, excess)
        })?,
        "glu" => {
            let [x, dim] = call.bind(["self", "dim"])?;
            fused(t, &[x], |t, [x]| {
                let dim = dim.or(-1).dim(t.b.ndim(x))?;
                let half = t.b.size(x, dim)?.floor_div(&2i64.into());
                let end = &half + &half;
                supported(!end.differs_from(&t.b.size(x, dim)?))?;
                let (value, gate) =
                    (t.b.slice(x, dim, &ZERO, &half)?, t.b.slice(x, dim, &half, &end)?);
                let gate = t.b.unary(Op::Sigmoid, gate)?;
                t.b.binary(Op::Mul, value, gate)
            })?
        }
        "hardtanh" => {
            let [x, low, high] = call.bind(["self", "min_val", "max_val"])?;
            clamp(t, [x, low.or(-1), high.or(1)])?
        }
        "relu6" => call.bind(["self"]).and_then(|[x]| clamp(t, [x, 0.into(), 6.into()]))?,
        "threshold_backward" => {
            let [grad, x, threshold] = call.bind(["grad_output", "self", "threshold"])?;
            let (grad, x) = (t.read(&grad)?, t.read(&x)?);
            let threshold = t.rounded_operand(&threshold, t.b.dtype(x)?)?;
            let (blocked, zero) = (t.b.binary(Op::Le, x, threshold)?, t.b.literal(0i64)?);
            t.b.add(Op::Where, &[blocked, zero, grad], &[])?
        }
        "tanh_backward" | "sigmoid_backward" => {
            fused(t, &call.bind(["grad_output", "output"])?, |t, [grad, y]| {
                // The slope is a product, since a difference with `y * y` would cancel near 1.
                let one = t.b.literal(1i64)?;
                let to_top = t.b.binary(Op::Sub, one, y)?;
                let from_bottom =
                    if call.name == "tanh_backward" { t.b.binary(Op::Add, y, one)? } else { y };
                let slope = t.b.binary(Op::Mul, to_top, from_bottom)?;
                t.b.binary(Op::Mul, grad, slope)
            })?
        }
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

/// `log(1 + exp(-|x|))`, which cannot overflow.
fn soft_excess(t: &mut Translator, x: NodeId) -> Translated<NodeId> {
    [Op::Abs, Op::Neg, Op::Exp, Op::Log1p].into_iter().try_fold(x, |x, op| t.b.unary(op, x))
}

fn gelu(t: &mut Translator, x: NodeId, by_tanh: bool) -> Translated<NodeId> {
    let half = t.b.with(Op::Mul, x, 0.5)?;
    let curve = if by_tanh {
        let square = t.b.binary(Op::Mul, x, x)?;
        let cube = t.b.binary(Op::Mul, square, x)?;
        let correction = t.b.with(Op::Mul, cube, 0.044715)?;
        let corrected = t.b.binary(Op::Add, x, correction)?;
        let inner = t.b.with(Op::Mul, corrected, FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?;
        t.b.unary(Op::Tanh, inner)?
    } else {
        let inner = t.b.with(Op::Mul, x, FRAC_1_SQRT_2)?;
        t.b.unary(Op::Erf, inner)?
    };
    let gate = t.b.with(Op::Add, curve, 1i64)?;
    t.b.binary(Op::Mul, half, gate)
}
