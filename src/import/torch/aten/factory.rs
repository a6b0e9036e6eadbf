//! Operators that make a tensor from numbers.

use super::Translator;
use super::build::ZERO;
use super::layout::triangle;
use super::pointwise::scaled;
use super::promote::element;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{DType, Int, NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    // What an empty tensor holds is not defined, so zeros will do.
    let implied = Value::from(i64::from(call.name.contains("ones")));
    let (model, size, value, dtype) = match call.name {
        "empty" | "zeros" | "ones" => {
            let [size, dtype] = call.bind(["size", "dtype"])?;
            (Value::None, size, Value::Float(implied.float()?), dtype)
        }
        "empty_strided" | "empty_permuted" => {
            let order = if call.name == "empty_strided" { "stride" } else { "physical_layout" };
            let [size, _, dtype] = call.bind(["size", order, "dtype"])?;
            (Value::None, size, Value::Float(0.0), dtype)
        }
        "full" => {
            let [size, value, dtype] = call.bind(["size", "fill_value", "dtype"])?;
            (Value::None, size, value, dtype)
        }
        "scalar_tensor" => {
            let [value, dtype] = call.bind(["s", "dtype"])?;
            (Value::None, Value::list([]), value, dtype)
        }
        "empty_like" | "zeros_like" | "ones_like" | "zero" => {
            let [model, dtype] = call.bind(["self", "dtype"])?;
            (model, Value::None, implied, dtype)
        }
        "full_like" | "fill" => {
            let parameter = if call.name == "fill" { "value" } else { "fill_value" };
            let [model, value, dtype] = call.bind(["self", parameter, "dtype"])?;
            (model, Value::None, value, dtype)
        }
        "new_empty" | "new_zeros" | "new_ones" => {
            let [model, size, dtype] = call.bind(["self", "size", "dtype"])?;
            (model, size, implied, dtype)
        }
        "new_full" => {
            let [model, size, value, dtype] = call.bind(["self", "size", "fill_value", "dtype"])?;
            (model, size, value, dtype)
        }
        "arange" | "iota" => return range(t, call).map(|range| t.fresh(range)),
        "eye" => {
            let [rows, columns, dtype] = call.bind(["n", "m", "dtype"])?;
            let shape = [rows.int()?, columns.or(rows).int()?];
            let diagonal = triangle(&mut t.b, Op::Eq, &shape, ZERO)?;
            let eye = t.b.cast(diagonal, chosen_dtype(call, &dtype, DType::F32)?)?;
            return Ok(t.fresh(eye));
        }
        _ => return Err(Stop::Unknown),
    };
    let default = t.promoted(&[&model.or(value.clone())])?;
    let dtype = chosen_dtype(call, &dtype, default)?;
    let shape = if size.is_none() { t.type_of(&model)?.shape.to_vec() } else { size.ints()? };
    let filled = match value {
        Value::Tensor(_) => t.read_as(&value, dtype).and_then(|x| t.b.expand(x, &shape))?,
        _ => t.b.full(element(&value, dtype)?, &shape, dtype)?,
    };
    Ok(t.fresh(filled))
}

/// Only the recorded type tells what the default dtype was while the program was traced.
fn chosen_dtype(call: &Call, given: &Value, default: DType) -> Translated<DType> {
    Ok(given.dtype()?.or(call.recorded_dtype()).unwrap_or(default))
}

fn range(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let (length, start, step, dtype) = if call.name == "iota" {
        let [length, start, step, dtype] = call.bind(["length", "start", "step", "dtype"])?;
        (length.int()?, start, step, chosen_dtype(call, &dtype, DType::I64)?)
    } else {
        let [start, end, step, dtype] = match call.overload {
            "default" => {
                call.bind(["end", "dtype"]).map(|[end, d]| [0.into(), end, 1.into(), d])?
            }
            _ => call.bind(["start", "end", "step", "dtype"])?,
        };
        let step = step.or(1);
        let dtype = chosen_dtype(call, &dtype, t.promoted(&[&start, &end, &step])?)?;
        (range_length(&start, &end, &step)?, start, step, dtype)
    };
    let whole = start.int().is_ok() && step.int().is_ok();
    supported(whole || dtype.is_float())?;
    let exact = if whole { DType::I64 } else { DType::F64 };
    let steps = t.b.iota(&length, 0)?;
    let steps = t.b.cast(steps, exact)?;
    let mut range = scaled(t, steps, &step)?;
    if !start.equals(0.0) {
        let start = t.operand(&start, exact)?;
        range = t.b.binary(Op::Add, range, start)?;
    }
    t.b.cast(range, dtype)
}

fn range_length(start: &Value, end: &Value, step: &Value) -> Translated<Int> {
    Ok(match (start.int(), end.int(), step.int()) {
        (Ok(start), Ok(end), Ok(step)) => &ZERO - &(&start - &end).floor_div(&step),
        _ => Int::Const(((end.float()? - start.float()?) / step.float()?).ceil() as i64),
    })
}
