//! Reductions, scans and sorts.

use super::Translator;
use super::build::{ONE, ZERO};
use super::formula::formula;
use super::pointwise::raise;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{DType, Int, NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    match (call.name, call.overload) {
        ("sum" | "prod" | "mean", _) if call.namespace == "aten" => {
            let [x, dims, keep, dtype] = call.bind(["self", "dim", "keepdim", "dtype"])?;
            let dtype = dtype.dtype()?.unwrap_or(accumulated(t.type_of(&x)?.dtype));
            supported(dtype != DType::Bool)?;
            let x = t.read_as(&x, dtype)?;
            reduced(t, x, &dims, &keep, |t, dims| match call.name {
                "sum" => t.b.reduce(Op::Sum, x, dims),
                "prod" => t.b.reduce(Op::Prod, x, dims),
                _ => widened(t, x, |t, x| t.b.mean(x, dims)),
            })
        }
        ("max" | "min", "dim") => {
            let [x, dim, keep] = call.bind(["self", "dim", "keepdim"])?;
            let ops =
                if call.name == "max" { [Op::Amax, Op::Argmax] } else { [Op::Amin, Op::Argmin] };
            let x = t.read(&x)?;
            let values = reduced(t, x, &dim, &keep, |t, dims| t.b.reduce(ops[0], x, dims))?;
            Ok(Value::list([values, position(t, ops[1], x, &dim, &keep)?]))
        }
        ("amax" | "amin" | "max" | "min" | "any" | "all", _) => {
            let [x, dims, keep] = call.bind(["self", "dim", "keepdim"])?;
            let is_logical = matches!(call.name, "any" | "all");
            supported(!is_logical || !dims.items().is_ok_and(<[_]>::is_empty))?;
            let x = if is_logical { t.read_as(&x, DType::Bool)? } else { t.read(&x)? };
            let op = if matches!(call.name, "amax" | "max" | "any") { Op::Amax } else { Op::Amin };
            reduced(t, x, &dims, &keep, |t, dims| t.b.reduce(op, x, dims))
        }
        ("argmax" | "argmin", _) => {
            let [x, dim, keep] = call.bind(["self", "dim", "keepdim"])?;
            let x = t.read(&x)?;
            position(t, if call.name == "argmax" { Op::Argmax } else { Op::Argmin }, x, &dim, &keep)
        }
        ("var" | "std" | "var_mean" | "std_mean", _) if call.namespace == "aten" => {
            variance(t, call)
        }
        ("linalg_vector_norm" | "norm" | "linalg_norm" | "linalg_matrix_norm", _) => norm(t, call),
        ("logsumexp", _) => {
            let [x, dims, keep] = call.bind(["self", "dim", "keepdim"])?;
            let x = t.read_as(&x, t.promoted_float(&[&x])?)?;
            reduced(t, x, &dims, &keep, |t, dims| widened(t, x, |t, x| logsumexp(t, x, dims)))
        }
        ("cumsum", _) => {
            let [x, dim, dtype] = call.bind(["self", "dim", "dtype"])?;
            let ty = t.type_of(&x)?;
            let x = t.read_as(&x, dtype.dtype()?.unwrap_or(accumulated(ty.dtype)))?;
            let sums =
                if ty.ndim() == 0 { x } else { t.b.along(Op::Cumsum, &[x], dim.dim(ty.ndim())?)? };
            Ok(t.fresh(sums))
        }
        ("sort" | "argsort", _) => {
            let [x, dim, descending, _] = call.bind(["self", "dim", "descending", "stable"])?;
            let both = sort(t, &x, &dim, descending.flag()?, None)?;
            Ok(if call.name == "sort" { Value::list(both) } else { both[1].clone() })
        }
        ("topk", _) => {
            let [x, k, dim, largest, _] = call.bind(["self", "k", "dim", "largest", "sorted"])?;
            sort(t, &x, &dim, largest.is_none() || largest.flag()?, Some(k.int()?)).map(Value::list)
        }
        _ => Err(Stop::Unknown),
    }
}

fn accumulated(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::I64 }
}

/// Applies `kernel` to `x` in the dtype in which PyTorch computes, and rounds its result.
pub(super) fn widened(
    t: &mut Translator,
    x: NodeId,
    kernel: impl FnOnce(&mut Translator, NodeId) -> Translated<NodeId>,
) -> Translated<NodeId> {
    let wide = t.b.widen(x)?;
    let result = kernel(t, wide)?;
    t.b.cast(result, t.b.dtype(x)?)
}

/// Runs `reduce` on the dimensions of `x` that `dims` names, and drops them unless told to `keep`.
fn reduced(
    t: &mut Translator,
    x: NodeId,
    dims: &Value,
    keep: &Value,
    reduce: impl FnOnce(&mut Translator, &[usize]) -> Translated<NodeId>,
) -> Translated<Value> {
    let dims = dims.dims(t.b.ndim(x))?;
    let kept = reduce(t, &dims)?;
    let result = if keep.flag()? { kept } else { t.b.squeeze(kept, &dims)? };
    Ok(t.fresh(result))
}

/// Where the extreme lies along `dim`, or among all elements.
fn position(t: &mut Translator, op: Op, x: NodeId, dim: &Value, keep: &Value) -> Translated<Value> {
    reduced(t, x, dim, keep, |t, dims| {
        if let [dim] = *dims {
            return t.b.along(op, &[x], dim);
        }
        let flat = t.b.flatten(x)?;
        let index = t.b.along(op, &[flat], 0)?;
        t.b.reshape(index, &vec![ONE; dims.len()])
    })
}

fn variance(t: &mut Translator, call: &Call) -> Translated<Value> {
    let [x, dims, correction, keep] = match call.overload {
        "correction" => call.bind(["self", "dim", "correction", "keepdim"])?,
        "dim" => call.bind(["self", "dim", "unbiased", "keepdim"])?,
        _ => {
            call.bind(["self", "unbiased"]).map(|[x, flag]| [x, Value::None, flag, Value::None])?
        }
    };
    let (x, correction) = (t.read(&x)?, correction.or(1).float()?);
    let (wide, dtype) = (t.b.widen(x)?, t.b.dtype(x)?);
    let mean = t.b.mean(wide, &dims.dims(t.b.ndim(x))?)?;
    let spread = reduced(t, x, &dims, &keep, |t, dims| {
        let deviation = t.b.binary(Op::Sub, wide, mean)?;
        let square = t.b.binary(Op::Mul, deviation, deviation)?;
        let sum = t.b.reduce(Op::Sum, square, dims)?;
        let variance = match t.b.count(x, dims) {
            Int::Const(count) => t.b.with(Op::Div, sum, (count as f64 - correction).max(0.0))?,
            count => {
                supported(correction.fract() == 0.0)?;
                t.b.with(Op::Div, sum, (&count - &(correction as i64).into()).larger(&ZERO))?
            }
        };
        let spread = raise(t, variance, if call.name.starts_with("std") { 0.5 } else { 1.0 })?;
        t.b.cast(spread, dtype)
    })?;
    if !call.name.ends_with("_mean") {
        return Ok(spread);
    }
    Ok(Value::list([spread, reduced(t, x, &dims, &keep, |t, _| t.b.cast(mean, dtype))?]))
}

fn norm(t: &mut Translator, call: &Call) -> Translated<Value> {
    let parameter = if call.name == "norm" { "p" } else { "ord" };
    let [x, order, mut dims, keep, dtype] =
        call.bind(["self", parameter, "dim", "keepdim", "dtype"])?;
    let ty = t.type_of(&x)?;
    if call.name == "linalg_matrix_norm" {
        dims = dims.or(Value::list([(-2).into(), (-1).into()]));
    }
    let order = if order.is_none() || matches!(order.text(), Ok("fro")) {
        2.0
    } else {
        // On a matrix, `linalg.norm` takes an order to mean an operator norm.
        let on_vectors = matches!(call.name, "linalg_vector_norm" | "norm");
        supported(on_vectors || dims.dims(ty.ndim())?.len() == 1)?;
        order.float()?
    };
    let x = t.read_as(&x, dtype.dtype()?.unwrap_or(ty.dtype))?;
    reduced(t, x, &dims, &keep, |t, dims| {
        widened(t, x, |t, x| {
            let magnitude = if order % 2.0 == 0.0 { x } else { t.b.unary(Op::Abs, x)? };
            match order {
                f64::INFINITY => t.b.reduce(Op::Amax, magnitude, dims),
                f64::NEG_INFINITY => t.b.reduce(Op::Amin, magnitude, dims),
                0.0 => {
                    let nonzero = t.b.with(Op::Ne, x, 0i64)?;
                    let ones = t.b.cast(nonzero, t.b.dtype(x)?)?;
                    t.b.reduce(Op::Sum, ones, dims)
                }
                _ => {
                    let powers = raise(t, magnitude, order)?;
                    let sum = t.b.reduce(Op::Sum, powers, dims)?;
                    raise(t, sum, order.recip())
                }
            }
        })
    })
}

/// The maximum of `x`, or 0 where subtracting it would give NaN.
fn finite_peak(t: &mut Translator, x: NodeId, dims: &[usize]) -> Translated<NodeId> {
    let peak = t.b.reduce(Op::Amax, x, dims)?;
    formula!(t.b, Where(Ne(Abs(peak), f64::INFINITY), peak, 0i64))
}

fn logsumexp(t: &mut Translator, x: NodeId, dims: &[usize]) -> Translated<NodeId> {
    let peak = finite_peak(t, x, dims)?;
    let exp = formula!(t.b, Exp(Sub(x, peak)))?;
    let sum = t.b.reduce(Op::Sum, exp, dims)?;
    formula!(t.b, Add(Log(sum), peak))
}

/// The sorted values and their indices, or only the `first` few of them.
fn sort(
    t: &mut Translator,
    x: &Value,
    dim: &Value,
    descending: bool,
    first: Option<Int>,
) -> Translated<[Value; 2]> {
    let x = t.read(x)?;
    let dim = dim.or(-1).dim(t.b.ndim(x))?;
    let mut attrs = vec![("dim", dim.into()), ("descending", descending.into())];
    let order = if let Some(count) = first.as_ref().and_then(Int::as_const) {
        attrs.push(("count", count.into()));
        t.b.add(Op::TopK, &[x], &attrs)?
    } else {
        let order = t.b.add(Op::Argsort, &[x], &attrs)?;
        t.b.slice(order, dim, &ZERO, &first.unwrap_or(t.b.size(x, dim)?))?
    };
    let values = t.b.along(Op::TakeAlong, &[x, order], dim)?;
    Ok([values, order].map(|result| t.fresh(result)))
}
