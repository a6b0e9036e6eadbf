//! Python's `x[index]` and `x[index] = value`, as the ATen calls that PyTorch makes of them.

use itertools::Itertools;

use super::Translator;
use super::build::ONE;
use super::value::{Stop, Translated, Value, supported};
use crate::import::torch::program::Argument;
use crate::ir::DType;

pub(super) fn get(t: &mut Translator, x: &Value, index: &Value) -> Translated<Value> {
    match narrowed(t, x, index)? {
        (view, indices) if indices.is_empty() => Ok(view),
        (view, indices) => t.aten("index", [view, Value::list(indices)]),
    }
}

/// Returns `x`, as the line that FX prints does.
pub(super) fn set(
    t: &mut Translator,
    x: &Value,
    index: &Value,
    value: &Value,
) -> Translated<Value> {
    match write(t, x, index, value) {
        Ok(_) => Ok(x.clone()),
        Err(Stop::Invalid(why)) => Err(why.into()),
        Err(_) => {
            Err("cannot model this assignment; a post-grad graph spells it out".to_owned().into())
        }
    }
}

fn write(t: &mut Translator, x: &Value, index: &Value, value: &Value) -> Translated<Value> {
    let (view, indices) = narrowed(t, x, index)?;
    let value = t.materialize(value, t.type_of(&view)?.dtype)?;
    let leading_ones = t.b.shape(value).iter().take_while(|size| **size == ONE).count();
    let value = t.b.squeeze(value, &(0..leading_ones).collect_vec())?;
    let value = t.fresh(value);
    if indices.is_empty() {
        t.aten("copy_", [view, value])
    } else {
        t.aten("index_put_", [view, Value::list(indices), value])
    }
}

/// The view that the integers, slices, `None` and `...` of `index` take, and the tensors that are
/// left to index it with, by dimension.
fn narrowed(t: &mut Translator, x: &Value, index: &Value) -> Translated<(Value, Vec<Value>)> {
    let items = index.items().unwrap_or(std::slice::from_ref(index));
    let named = items.iter().map(|item| width(t, item)).sum::<Translated<usize>>()?;
    let skipped = t.type_of(x)?.ndim().checked_sub(named).ok_or(Stop::Unsupported)?;
    let (mut view, mut indices, mut dim) = (t.aten("alias", [x.clone()])?, vec![], 0);
    for item in items {
        let at = Value::from(dim as i64);
        (view, dim) = match item {
            Value::Int(_) => (t.aten("select", [view, at, item.clone()])?, dim),
            Value::None => (t.aten("unsqueeze", [view, at])?, dim + 1),
            Value::Slice(bounds) => {
                let [start, stop, step] = bounds.to_vec().try_into().map_err(|_| Stop::Unknown)?;
                (t.aten("slice", [view, at, start, stop, step])?, dim + 1)
            }
            Value::Constant(Argument::Global(name)) if &**name == "Ellipsis" => {
                (view, dim + skipped)
            }
            _ => {
                indices.resize(dim, Value::None);
                indices.push(as_tensor(t, item)?);
                (view, dim + width(t, item)?)
            }
        };
    }
    Ok((view, indices))
}

/// How many dimensions an item of an index stands for.
fn width(t: &Translator, item: &Value) -> Translated<usize> {
    match item {
        Value::Int(_) | Value::Slice(_) | Value::List(_) => Ok(1),
        Value::Tensor(_) => {
            let ty = t.type_of(item)?;
            // PyTorch reads a scalar on the host, and takes a view.
            supported(ty.ndim() > 0)?;
            Ok(if ty.dtype == DType::Bool { ty.ndim() } else { 1 })
        }
        _ => Ok(0),
    }
}

/// A tensor, or one that holds a list of integers.
fn as_tensor(t: &mut Translator, item: &Value) -> Translated<Value> {
    let Value::List(numbers) = item else { return item.tensor().map(Value::Tensor) };
    supported(!numbers.is_empty())?;
    let parts = numbers.iter().map(|number| t.b.full(number.int()?, &[ONE], DType::I64));
    let parts: Vec<_> = parts.try_collect()?;
    t.b.concat(&parts, 0).map(|joined| t.fresh(joined))
}
