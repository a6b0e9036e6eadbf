//! Activation functions, and the gradients of those that ATen names.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Translator;
use super::pointwise::{clamp, fused, scaled};
use super::value::{Call, Outcome, Stop, Value, supported};
use crate::ir::{NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Outcome<Value> {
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
                let curve = scaled(t, curve, &Value::Float(beta.or(1).float()?.recip()))?;
                t.b.add(Op::Where, &[linear, x, curve], &[])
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
                let square = t.b.binary(Op::Mul, y, y)?;
                let top = if call.name == "tanh_backward" { t.b.literal(1i64)? } else { y };
                let slope = t.b.binary(Op::Sub, top, square)?;
                t.b.binary(Op::Mul, grad, slope)
            })?
        }
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

fn gelu(t: &mut Translator, x: NodeId, by_tanh: bool) -> Outcome<NodeId> {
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
