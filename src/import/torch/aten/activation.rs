//! Activation functions, and the gradients of those that ATen names.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Translator;
use super::build::ZERO;
use super::formula::formula;
use super::pointwise::{clamp, fused, scaled};
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let result = match call.name {
        "silu" => fused(t, &call.bind(["self"])?, |t, [x]| formula!(t.b, Mul(x, Sigmoid(x))))?,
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
                let curve = formula!(t.b, Log1p(Exp(sharpened)))?;
                let curve = match beta.or(1).float()? {
                    1.0 => curve,
                    beta => t.b.with(Op::Div, curve, beta)?,
                };
                t.b.add(Op::Where, &[linear, x, curve], &[])
            })?
        }
        "log_sigmoid" => fused(t, &call.bind(["self"])?, |t, [x]| {
            formula!(t.b, Sub(Minimum(x, 0i64), Log1p(Exp(Neg(Abs(x))))))
        })?,
        "logaddexp" => fused(t, &call.bind(["self", "other"])?, |t, [a, b]| {
            // The gap between equal infinities is 0.
            let gap = formula!(t.b, Where(Ne(a, b), Sub(a, b), 0i64))?;
            formula!(t.b, Add(Maximum(a, b), Log1p(Exp(Neg(Abs(gap))))))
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
                formula!(t.b, Mul(value, Sigmoid(gate)))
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
            formula!(t.b, Where(Le(x, threshold), 0i64, grad))?
        }
        "silu_backward" => fused(t, &call.bind(["grad_output", "self"])?, |t, [grad, x]| {
            let gate = t.b.unary(Op::Sigmoid, x)?;
            formula!(t.b, Mul(Mul(grad, gate), Add(Mul(x, Sub(1i64, gate)), 1i64)))
        })?,
        "tanh_backward" | "sigmoid_backward" => {
            fused(t, &call.bind(["grad_output", "output"])?, |t, [grad, y]| {
                // The slope is a product, since a difference with `y * y` would cancel near 1.
                let one = t.b.literal(1i64)?;
                match call.name {
                    "tanh_backward" => formula!(t.b, Mul(grad, Mul(Sub(one, y), Add(y, one)))),
                    _ => formula!(t.b, Mul(grad, Mul(Sub(one, y), y))),
                }
            })?
        }
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

fn gelu(t: &mut Translator, x: NodeId, by_tanh: bool) -> Translated<NodeId> {
    if !by_tanh {
        return formula!(t.b, Mul(Mul(x, 0.5), Add(Erf(Mul(x, FRAC_1_SQRT_2)), 1i64)));
    }
    let (half, scale) = (formula!(t.b, Mul(x, 0.5))?, FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
    let cubic = formula!(t.b, Add(x, Mul(Mul(Mul(x, x), x), 0.044715)))?;
    formula!(t.b, Mul(half, Add(Tanh(Mul(cubic, scale)), 1i64)))
}
