//! The composite operators of neural networks: softmax and layer norms.

use itertools::Itertools;

use super::Translator;
use super::build::computed_in;
use super::channel_norm::standardize;
use super::formula::formula;
use super::reduction::widened;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{DType, NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let result = match call.name {
        "softmax" | "log_softmax" | "_softmax" | "_log_softmax" => {
            let third = if call.name.starts_with('_') { "half_to_float" } else { "dtype" };
            let [x, dim, dtype] = call.bind(["self", "dim", third])?;
            let dtype = match dtype {
                Value::Bool(to_float) => to_float.then_some(DType::F32),
                _ => dtype.dtype()?,
            };
            let x = t.read_as(&x, dtype.unwrap_or(t.type_of(&x)?.dtype))?;
            softmax(t, x, &dim.dims(t.b.ndim(x))?, call.name.contains("log"))?
        }
        "rms_norm" | "_fused_rms_norm" | "layer_norm" | "native_layer_norm" => {
            return normalize(t, call);
        }
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

pub(super) fn softmax(
    t: &mut Translator,
    x: NodeId,
    dims: &[usize],
    logarithm: bool,
) -> Translated<NodeId> {
    widened(t, x, |t, x| {
        let peak = t.b.reduce(Op::Amax, x, dims)?;
        let shifted = t.b.binary(Op::Sub, x, peak)?;
        let exp = t.b.unary(Op::Exp, shifted)?;
        let sum = t.b.reduce(Op::Sum, exp, dims)?;
        if logarithm { formula!(t.b, Sub(shifted, Log(sum))) } else { formula!(t.b, Div(exp, sum)) }
    })
}

fn normalize(t: &mut Translator, call: &Call) -> Translated<Value> {
    let centered = !call.name.ends_with("rms_norm");
    let [x, shape, weight, bias, epsilon, _] = if centered {
        call.bind(["input", "normalized_shape", "weight", "bias", "eps", "cudnn_enable"])?
    } else {
        let [x, shape, weight, epsilon] =
            call.bind(["input", "normalized_shape", "weight", "eps"])?;
        [x, shape, weight, Value::None, epsilon, Value::None]
    };
    let ty = t.type_of(&x)?;
    let wide = computed_in(ty.dtype);
    let default = match wide {
        _ if centered => 1e-5,
        DType::F64 => f64::EPSILON,
        _ => f32::EPSILON.into(),
    };
    let dims = (ty.ndim().saturating_sub(shape.ints()?.len())..ty.ndim()).collect_vec();
    let x = t.read_as(&x, wide)?;
    let mean = t.b.mean(x, &dims)?;
    let x = if centered { t.b.binary(Op::Sub, x, mean)? } else { x };
    let square = t.b.binary(Op::Mul, x, x)?;
    let variance = t.b.mean(square, &dims)?;
    let (mut result, factor) = standardize(t, x, variance, &epsilon.or(default))?;
    for (op, parameter) in [(Op::Mul, weight), (Op::Add, bias)] {
        if !parameter.is_none() {
            let parameter = t.read_as(&parameter, wide)?;
            result = t.b.binary(op, result, parameter)?;
        }
    }
    let result = t.b.cast(result, ty.dtype)?;
    if call.name == "_fused_rms_norm" {
        return Ok(Value::list([result, factor].map(|result| t.fresh(result))));
    }
    if call.name != "native_layer_norm" {
        return Ok(t.fresh(result));
    }
    // The dtype of the statistics depends on the device.
    supported(wide == ty.dtype)?;
    Ok(Value::list([result, mean, factor].map(|result| t.fresh(result))))
}
