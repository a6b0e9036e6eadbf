//! The composite operators of neural networks: softmax, layer norms and attention.

use itertools::Itertools;

use super::Translator;
use super::build::{ONE, ZERO, computed_in};
use super::channel_norm::standardize;
use super::formula::formula;
use super::layout::{replicate, triangle};
use super::reduction::{finite_peak, widened};
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{DType, NodeId, Op};

const ATTENTION_PARAMETERS: [&str; 8] =
    ["query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"];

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
        "rms_norm" | "layer_norm" | "native_layer_norm" => return normalize(t, call),
        "_scaled_dot_product_flash_attention_for_cpu" => {
            let names = ["query", "key", "value", "dropout_p", "is_causal", "attn_mask", "scale"];
            let [q, k, v, dropout, causal, mask, scale] = call.bind(names)?;
            supported(dropout.or(0).equals(0.0))?;
            let results = attention(t, [q, k, v], &mask, causal.flag()?, &scale)?;
            return Ok(Value::list(results.map(|result| t.fresh(result))));
        }
        "scaled_dot_product_attention" => {
            let [q, k, v, mask, dropout, causal, scale, _] = call.bind(ATTENTION_PARAMETERS)?;
            // On a GPU this is one kernel that never stores the scores.
            let on_cpu = call.recorded.layout().is_some_and(|l| l.device.as_deref() == Some("cpu"));
            supported(on_cpu && dropout.or(0).equals(0.0))?;
            attention(t, [q, k, v], &mask, causal.flag()?, &scale)?[0]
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
    let centered = call.name != "rms_norm";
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
    if call.name != "native_layer_norm" {
        return Ok(t.fresh(result));
    }
    // The dtype of the statistics depends on the device.
    supported(wide == ty.dtype)?;
    Ok(Value::list([result, mean, factor].map(|result| t.fresh(result))))
}

/// The result, and each query's log-sum-exp. A query whose keys are all masked gives zeros.
fn attention(
    t: &mut Translator,
    [q, k, v]: [Value; 3],
    mask: &Value,
    causal: bool,
    scale: &Value,
) -> Translated<[NodeId; 2]> {
    let ty = t.type_of(&q)?;
    let (wide, last) = (computed_in(ty.dtype), ty.ndim().saturating_sub(1));
    let q = t.read_as(&q, wide)?;
    let (k, v) = (for_each_head(t, &k, q)?, for_each_head(t, &v, q)?);
    let depth = || Value::Int(t.b.size(q, last)?).float();
    let scale = if scale.is_none() { depth()?.sqrt().recip() } else { scale.float()? };
    let k = t.b.transpose_matrix(k)?;
    let mut scores = formula!(t.b, Mul(Matmul(q, k), scale))?;
    if causal {
        let shape = t.b.shape(scores);
        let visible = triangle(&mut t.b, Op::Le, &shape, ZERO)?;
        scores = t.b.keep(visible, scores, f64::NEG_INFINITY)?;
    }
    if !mask.is_none() {
        scores = match t.type_of(mask)?.dtype {
            DType::Bool => {
                t.read(mask).and_then(|mask| t.b.keep(mask, scores, f64::NEG_INFINITY))?
            }
            _ => t.read_as(mask, wide).and_then(|mask| t.b.binary(Op::Add, scores, mask))?,
        };
    }
    let dims = [t.b.ndim(scores) - 1];
    let peak = if mask.is_none() {
        t.b.reduce(Op::Amax, scores, &dims)?
    } else {
        finite_peak(t, scores, &dims)?
    };
    let exp = formula!(t.b, Exp(Sub(scores, peak)))?;
    let mut sum = t.b.reduce(Op::Sum, exp, &dims)?;
    if !mask.is_none() {
        sum = formula!(t.b, Where(Ne(sum, 0i64), sum, 1i64))?;
    }
    let mixed = formula!(t.b, Matmul(Div(exp, sum), v))?;
    let logsumexp = formula!(t.b, Add(Log(sum), peak))?;
    Ok([t.b.cast(mixed, ty.dtype)?, t.b.squeeze(logsumexp, &dims)?])
}

/// Keys or values, in the dtype of the queries `q`, with a head that several share repeated.
fn for_each_head(t: &mut Translator, x: &Value, q: NodeId) -> Translated<NodeId> {
    let x = t.read_as(x, t.b.dtype(q)?)?;
    let (own, queries) = (t.b.shape(x), t.b.shape(q));
    let ([batch @ .., heads, length, depth], [.., wanted, _, _]) = (&*own, &*queries) else {
        return Ok(x);
    };
    if *heads == ONE || *wanted == ONE || heads.same_as(wanted) {
        return Ok(x);
    }
    let with = |middle: &[_]| [batch, middle, &[length.clone(), depth.clone()]].concat();
    let (spread, copies) =
        (with(&[heads.clone(), ONE]), with(&[heads.clone(), wanted.floor_div(heads)]));
    replicate(&mut t.b, x, [&spread, &copies, &with(std::slice::from_ref(wanted))])
}
