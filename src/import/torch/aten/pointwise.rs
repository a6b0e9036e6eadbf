//! Arithmetic, comparisons and logic, element by element.

use super::Translator;
use super::build::computed_in;
use super::formula::formula;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{DType, NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let result = match call.name {
        "neg" | "abs" | "sign" | "relu" | "round" | "floor" | "ceil" | "trunc" => {
            let x = t.read(&call.bind(["self"])?[0])?;
            let dtype = t.b.dtype(x)?;
            supported(dtype != DType::Bool)?;
            match named(call.name)? {
                Op::Round | Op::Floor | Op::Ceil | Op::Trunc if dtype.is_integer() => x,
                op => t.b.unary(op, x)?,
            }
        }
        "sqrt" | "rsqrt" | "reciprocal" | "exp" | "exp2" | "expm1" | "log" | "log2" | "log10"
        | "log1p" | "erf" | "sin" | "cos" | "tanh" | "sigmoid" => {
            let [x] = call.bind(["self"])?;
            let x = t.read_as(&x, t.promoted_float(&[&x])?)?;
            t.b.unary(named(call.name)?, x)?
        }
        "xlogy" if call.values().all(|value| value.tensor().is_ok()) => {
            fused(t, &call.bind(["self", "other"])?, |t, [x, y]| {
                formula!(t.b, Where(Or(Ne(x, 0i64), Ne(y, y)), Mul(x, Log(y)), 0i64))
            })?
        }
        "add" | "sub" | "subtract" | "rsub" => {
            let [a, b, alpha] = call.bind(["self", "other", "alpha"])?;
            let (a, b) = if call.name == "rsub" { (b, a) } else { (a, b) };
            add(t, if call.name == "add" { Op::Add } else { Op::Sub }, a, b, &alpha.or(1))?
        }
        "mul" | "multiply" => binary(t, Op::Mul, call)?,
        "maximum" | "minimum" | "remainder" | "fmod" | "eq" | "ne" | "lt" | "le" | "gt" | "ge" => {
            binary(t, named(call.name)?, call)?
        }
        "max" if call.overload == "other" => binary(t, Op::Maximum, call)?,
        "min" if call.overload == "other" => binary(t, Op::Minimum, call)?,
        "floor_divide" => binary(t, Op::FloorDiv, call)?,
        "bitwise_and" | "__and__" => binary(t, Op::And, call)?,
        "bitwise_or" | "__or__" => binary(t, Op::Or, call)?,
        "bitwise_xor" | "__xor__" => binary(t, Op::Xor, call)?,
        "logical_and" | "logical_or" | "logical_xor" => {
            let [a, b] = call.bind(["self", "other"])?;
            combine(t, named(&call.name["logical_".len()..])?, &a, &b, DType::Bool)?
        }
        "bitwise_not" | "logical_not" => {
            let [x] = call.bind(["self"])?;
            let x =
                if call.name == "logical_not" { t.read_as(&x, DType::Bool)? } else { t.read(&x)? };
            t.b.unary(Op::Not, x)?
        }
        "div" | "divide" | "true_divide" if call.namespace == "aten" => {
            let [a, b, rounding] = call.bind(["self", "other", "rounding_mode"])?;
            let (op, dtype) = match rounding.text() {
                Ok("floor") => (Op::FloorDiv, t.promoted(&[&a, &b])?),
                Ok("trunc") => (Op::TruncDiv, t.promoted(&[&a, &b])?),
                _ if rounding.is_none() => (Op::Div, t.promoted_float(&[&a, &b])?),
                _ => return Err(Stop::Unsupported),
            };
            combine(t, op, &a, &b, dtype)?
        }
        "square" => power(t, &call.bind(["self"])?[0], &Value::from(2))?,
        "pow" => {
            let [base, exponent] = call.bind(["self", "exponent"])?;
            power(t, &base, &exponent)?
        }
        "clamp" | "clip" => clamp(t, call.bind(["self", "min", "max"])?)?,
        "clamp_min" => {
            call.bind(["self", "min"]).and_then(|[x, low]| clamp(t, [x, low, Value::None]))?
        }
        "clamp_max" => {
            call.bind(["self", "max"]).and_then(|[x, high]| clamp(t, [x, Value::None, high]))?
        }
        "where" => {
            let [condition, a, b] = call.bind(["condition", "self", "other"])?;
            choose(t, &condition, &a, &b, t.promoted(&[&a, &b])?)?
        }
        "masked_fill" => {
            let [x, mask, value] = call.bind(["self", "mask", "value"])?;
            choose(t, &mask, &value, &x, t.type_of(&x)?.dtype)?
        }
        "isnan" | "isinf" | "isfinite" => classify(t, call)?,
        "nan_to_num" => nan_to_num(t, call)?,
        "lerp" => lerp(t, call.bind(["self", "end", "weight"])?)?,
        "addcmul" | "addcdiv" => {
            let [x, a, b, factor] = call.bind(["self", "tensor1", "tensor2", "value"])?;
            fused(t, &[x, a, b], |t, [x, a, b]| {
                let a = scaled(t, a, &factor.or(1))?;
                let term =
                    t.b.binary(if call.name == "addcmul" { Op::Mul } else { Op::Div }, a, b)?;
                t.b.binary(Op::Add, x, term)
            })?
        }
        "fma" => {
            fused(t, &call.bind(["a", "b", "c"])?, |t, [a, b, c]| formula!(t.b, Add(Mul(a, b), c)))?
        }
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

fn named(name: &str) -> Translated<Op> {
    Op::named(name).ok_or(Stop::Unknown)
}

/// A float kernel of several steps, which rounds only its result.
pub(super) fn fused<const N: usize>(
    t: &mut Translator,
    values: &[Value; N],
    kernel: impl FnOnce(&mut Translator, [NodeId; N]) -> Translated<NodeId>,
) -> Translated<NodeId> {
    let dtype = t.promoted_float(&values.each_ref())?;
    fused_in(t, dtype, values, kernel)
}

fn fused_in<const N: usize>(
    t: &mut Translator,
    dtype: DType,
    values: &[Value; N],
    kernel: impl FnOnce(&mut Translator, [NodeId; N]) -> Translated<NodeId>,
) -> Translated<NodeId> {
    let mut operands = [NodeId(0); N];
    for (operand, value) in operands.iter_mut().zip(values) {
        *operand = t.operand(value, computed_in(dtype))?;
    }
    let result = kernel(t, operands)?;
    t.b.cast(result, dtype)
}

/// `x * factor`.
pub(super) fn scaled(t: &mut Translator, x: NodeId, factor: &Value) -> Translated<NodeId> {
    if factor.equals(1.0) {
        return Ok(x);
    }
    let factor = t.operand(factor, t.b.dtype(x)?)?;
    t.b.binary(Op::Mul, x, factor)
}

fn binary(t: &mut Translator, op: Op, call: &Call) -> Translated<NodeId> {
    let [a, b] = call.bind(["self", "other"])?;
    combine(t, op, &a, &b, t.promoted(&[&a, &b])?)
}

fn combine(t: &mut Translator, op: Op, a: &Value, b: &Value, dtype: DType) -> Translated<NodeId> {
    let op = match (op, dtype) {
        (Op::Add, DType::Bool) => Op::Or,
        (Op::Mul, DType::Bool) => Op::And,
        _ => op,
    };
    if matches!(op, Op::Mul | Op::Div | Op::FloorDiv | Op::TruncDiv) && is_wide_scalar(t, b, dtype)
    {
        let (a, b) = (t.materialize(a, dtype)?, t.read_as(b, DType::F32)?);
        let a = t.b.widen(a)?;
        let result = t.b.binary(op, a, b)?;
        return t.b.cast(result, dtype);
    }
    let rounding = [Op::Eq, Op::Ne, Op::Lt, Op::Le, Op::Gt, Op::Ge, Op::Remainder, Op::Fmod];
    let rounds = rounding.contains(&op);
    let operand = if rounds { Translator::rounded_operand } else { Translator::operand };
    let a = if b.tensor().is_ok() { operand(t, a, dtype)? } else { t.materialize(a, dtype)? };
    let b = operand(t, b, dtype)?;
    t.b.binary(op, a, b)
}

/// Whether `value` is a scalar tensor that a kernel on `dtype` multiplies or divides by in f32, as it
/// does by a number. One that lies on a GPU is rounded to `dtype` like any other tensor.
fn is_wide_scalar(t: &Translator, value: &Value, dtype: DType) -> bool {
    let device = value.tensor().ok().and_then(|tensor| t.memory.layout(tensor)?.device.as_deref());
    matches!(dtype, DType::BF16 | DType::F16)
        && device != Some("cuda")
        && t.type_of(value).is_ok_and(|ty| ty.ndim() == 0 && !dtype.holds(ty.dtype))
}

/// `a + alpha * b` or `a - alpha * b`.
fn add(t: &mut Translator, op: Op, a: Value, b: Value, alpha: &Value) -> Translated<NodeId> {
    let dtype = t.promoted(&[&a, &b])?;
    if alpha.equals(1.0) {
        return combine(t, op, &a, &b, dtype);
    }
    supported(dtype != DType::Bool)?;
    let b = t.materialize(&b, computed_in(dtype))?;
    let term = scaled(t, b, alpha)?;
    fused_in(t, dtype, &[a], |t, [a]| t.b.binary(op, a, term))
}

fn power(t: &mut Translator, base: &Value, exponent: &Value) -> Translated<NodeId> {
    let dtype = t.promoted(&[base, exponent])?;
    supported(dtype != DType::Bool)?;
    match (base, exponent) {
        (Value::Tensor(_), Value::Float(_) | Value::Int(_)) if exponent.float().is_ok() => {
            let x = t.read_as(base, dtype)?;
            raise(t, x, exponent.float()?)
        }
        _ => combine(t, Op::Pow, base, exponent, dtype),
    }
}

/// `x` to a constant power, by the operators that PyTorch's kernel picks.
pub(super) fn raise(t: &mut Translator, x: NodeId, exponent: f64) -> Translated<NodeId> {
    match exponent {
        1.0 => Ok(x),
        2.0 => t.b.binary(Op::Mul, x, x),
        0.5 => t.b.unary(Op::Sqrt, x),
        -0.5 => t.b.unary(Op::Rsqrt, x),
        -1.0 => t.b.unary(Op::Reciprocal, x),
        _ => t.b.with(Op::Pow, x, exponent),
    }
}

pub(super) fn clamp(t: &mut Translator, [x, low, high]: [Value; 3]) -> Translated<NodeId> {
    let given: Vec<&Value> = [&x, &low, &high].into_iter().filter(|v| !v.is_none()).collect();
    let dtype = t.promoted(&given)?;
    let mut result = t.read_as(&x, dtype)?;
    for (op, bound) in [(Op::Maximum, &low), (Op::Minimum, &high)] {
        if !bound.is_none() {
            let bound = t.operand(bound, dtype)?;
            result = t.b.binary(op, result, bound)?;
        }
    }
    Ok(result)
}

pub(super) fn choose(
    t: &mut Translator,
    condition: &Value,
    a: &Value,
    b: &Value,
    dtype: DType,
) -> Translated<NodeId> {
    let condition = t.read_as(condition, DType::Bool)?;
    let a = if b.tensor().is_ok() { t.operand(a, dtype)? } else { t.materialize(a, dtype)? };
    let b = t.operand(b, dtype)?;
    t.b.add(Op::Where, &[condition, a, b], &[])
}

fn classify(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let x = t.read(&call.bind(["self"])?[0])?;
    if !t.b.dtype(x)?.is_float() {
        return t.b.full(call.name == "isfinite", &t.b.shape(x), DType::Bool);
    }
    if call.name == "isnan" {
        return t.b.binary(Op::Ne, x, x);
    }
    let magnitude = t.b.unary(Op::Abs, x)?;
    t.b.with(if call.name == "isinf" { Op::Eq } else { Op::Lt }, magnitude, f64::INFINITY)
}

fn nan_to_num(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let [x, nan, high, low] = call.bind(["self", "nan", "posinf", "neginf"])?;
    let x = t.read(&x)?;
    let greatest = match t.b.dtype(x)? {
        DType::BF16 => half::bf16::MAX.to_f64(),
        DType::F16 => half::f16::MAX.to_f64(),
        DType::F32 => f32::MAX.into(),
        DType::F64 => f64::MAX,
        dtype => return supported(!dtype.is_float()).map(|()| x),
    };
    let is_number = t.b.binary(Op::Eq, x, x)?;
    let mut result = t.b.keep(is_number, x, nan.or(0).float()?)?;
    for (sign, replacement) in [(1.0, high), (-1.0, low)] {
        let is_other = t.b.with(Op::Ne, x, sign * f64::INFINITY)?;
        result = t.b.keep(is_other, result, replacement.or(sign * greatest).float()?)?;
    }
    Ok(result)
}

/// Starts from the nearer end, as PyTorch does, so that a weight of 1 gives `end` exactly.
fn lerp(t: &mut Translator, [start, end, weight]: [Value; 3]) -> Translated<NodeId> {
    if let Ok(weight) = weight.float() {
        return fused(t, &[start, end], |t, [start, end]| {
            let (base, factor) =
                if weight.abs() < 0.5 { (start, weight) } else { (end, weight - 1.0) };
            formula!(t.b, Add(base, Mul(Sub(end, start), factor)))
        });
    }
    t.type_of(&weight)?;
    fused(t, &[start, end, weight], |t, [start, end, weight]| {
        let near_start = formula!(t.b, Lt(Abs(weight), 0.5))?;
        let factor = formula!(t.b, Where(near_start, weight, Sub(weight, 1i64)))?;
        formula!(t.b, Add(Where(near_start, start, end), Mul(Sub(end, start), factor)))
    })
}
