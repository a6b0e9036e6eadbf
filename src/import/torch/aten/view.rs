//! Operators whose result shares, or may share, the memory of their operand.

use itertools::Itertools;

use super::Translator;
use super::build::{ONE, ZERO, without};
use super::memory::View;
use super::shape::{
    can_view, count, is_contiguous, new_shape, permutation, piece_sizes, size, sizes_of, slice,
};
use super::value::{Call, Stop, Translated, Value, is_listed, supported};
use crate::ir::{Int, TensorType};

const VIEWS: &str = "alias detach lift_fresh positive resolve_conj resolve_neg view _unsafe_view \
    view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze expand expand_as \
    broadcast_to permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis slice narrow \
    select split split_with_sizes unsafe_split chunk unsafe_chunk tensor_split unbind contiguous \
    to type_as device_put convert_element_type dropout broadcast_tensors diagonal";

/// These may return a view too, but not one that is modelled.
const OTHER_VIEWS: &str = "as_strided _reshape_alias linalg_diagonal unfold mH matrix_H \
    adjoint view_as_real view_as_complex real imag conj _conj _neg_view hsplit vsplit dsplit \
    atleast_1d atleast_2d atleast_3d meshgrid einsum sum_to_size \
    broadcast_in_dim collapse_view split_dim view_of";

pub(super) fn is_view(name: &str) -> bool {
    is_listed(VIEWS, name) || is_listed(OTHER_VIEWS, name)
}

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    if let Some(name) = call.name.strip_suffix("_copy").filter(|name| is_view(name)) {
        let views = translate(t, &Call { name, picked: None, ..call.clone() })?;
        return copied(t, &views);
    }
    if !is_listed(VIEWS, call.name) {
        return Err(Stop::Unknown);
    }
    let x = call.values().next().ok_or(Stop::Unsupported)?;
    if call.name == "broadcast_tensors" {
        return broadcast(t, x.items()?);
    }
    let ty = t.type_of(x)?;
    match call.name {
        "alias" | "detach" | "lift_fresh" | "positive" | "resolve_conj" | "resolve_neg" => {
            t.view(x, View::Same)
        }
        "dropout" => {
            let [_, probability, train] = call.bind(["input", "p", "train"])?;
            supported(probability.equals(0.0) || !train.flag()?)?;
            t.view(x, View::Same)
        }
        "contiguous" | "to" | "type_as" | "device_put" | "convert_element_type" => {
            convert(t, call, x)
        }
        "view" | "_unsafe_view" | "view_as" | "unflatten" | "squeeze" | "unsqueeze" => {
            t.view(x, View::Reshape(new_shape(t, call, &ty)?))
        }
        "reshape" | "reshape_as" | "flatten" | "ravel" => {
            let shape = new_shape(t, call, &ty)?;
            let shares = t.memory.layout(x.tensor()?).and_then(|layout| match call.name {
                "ravel" => is_contiguous(layout),
                _ => can_view(layout, &shape),
            });
            view_or_copy(t, call, x, View::Reshape(shape), shares)
        }
        "expand" | "expand_as" | "broadcast_to" => {
            let parameter = if call.name == "expand_as" { "other" } else { "size" };
            let [_, size, _] = call.bind(["self", parameter, "implicit"])?;
            let mut shape = sizes_of(t, &size)?;
            for (size, own) in shape.iter_mut().rev().zip(ty.shape.iter().rev()) {
                if *size == Int::Const(-1) {
                    *size = own.clone();
                }
            }
            t.view(x, View::Expand(shape))
        }
        "slice" | "narrow" => t.view(x, slice(&t.signs, call, &ty)?),
        "select" => {
            let [_, dim, index] = call.bind(["self", "dim", "index"])?;
            select(t, x, dim.dim(ty.ndim())?, &index.int()?)
        }
        "diagonal" => diagonal(t, call, &ty),
        "unbind" => {
            let [_, dim] = call.bind(["self", "dim"])?;
            let dim = dim.or(0).dim(ty.ndim())?;
            let items = (0..count(size(&ty, dim)?)?).map(|index| select(t, x, dim, &index.into()));
            Ok(Value::List(items.try_collect()?))
        }
        "split" | "split_with_sizes" | "unsafe_split" | "chunk" | "unsafe_chunk"
        | "tensor_split" => split(t, call, x, &ty),
        _ => t.view(x, View::Transpose(permutation(call, ty.ndim())?)),
    }
}

fn copied(t: &mut Translator, value: &Value) -> Translated<Value> {
    match value {
        Value::List(items) => Ok(Value::List(items.iter().map(|x| copied(t, x)).try_collect()?)),
        _ => t.read(value).map(|x| t.fresh(x)),
    }
}

fn broadcast(t: &mut Translator, tensors: &[Value]) -> Translated<Value> {
    let mut reversed = vec![];
    for tensor in tensors {
        let own = t.type_of(tensor)?.shape;
        reversed.resize(reversed.len().max(own.len()), ONE);
        let sizes = reversed.iter_mut().zip(own.iter().rev());
        sizes.filter(|(size, _)| **size == ONE).for_each(|(size, own)| *size = own.clone());
    }
    let view = View::Expand(reversed.into_iter().rev().collect());
    Ok(Value::List(tensors.iter().map(|tensor| t.view(tensor, view.clone())).try_collect()?))
}

/// `shares` says whether the result is a view, if that is known.
fn view_or_copy(
    t: &mut Translator,
    call: &Call,
    x: &Value,
    view: View,
    shares: Option<bool>,
) -> Translated<Value> {
    let view = t.view(x, view)?;
    if shares == Some(true) {
        return Ok(view);
    }
    let copy = copied(t, &view)?;
    if shares.is_none() {
        t.memory.suspect(copy.tensor()?, x.tensor()?, &call.name.into());
    }
    Ok(copy)
}

/// Conversions, which return their operand if it is already as asked.
fn convert(t: &mut Translator, call: &Call, x: &Value) -> Translated<Value> {
    let (dtype, copy) = match (call.name, call.overload) {
        ("to", "dtype") => {
            let [_, dtype, _, copy, _] =
                call.bind(["self", "dtype", "non_blocking", "copy", "memory_format"])?;
            (dtype, copy)
        }
        ("to", "device") => {
            let [_, _, dtype, _, copy] =
                call.bind(["self", "device", "dtype", "non_blocking", "copy"])?;
            (dtype, copy)
        }
        ("to", "dtype_layout") => {
            call.bind(["self", "dtype", "copy"]).map(|[_, d, copy]| (d, copy))?
        }
        ("to" | "type_as", _) => {
            let [_, other, _, copy] = call.bind(["self", "other", "non_blocking", "copy"])?;
            (other, copy)
        }
        ("convert_element_type", _) => (call.bind(["a", "dtype"])?[1].clone(), Value::Bool(true)),
        _ => (Value::None, Value::None),
    };
    let own = t.type_of(x)?.dtype;
    let dtype = t.type_of(&dtype).map(|other| Some(other.dtype)).or_else(|_| dtype.dtype())?;
    if copy.flag()? || dtype.is_some_and(|dtype| dtype != own) {
        let converted = t.read_as(x, dtype.unwrap_or(own))?;
        return Ok(t.fresh(converted));
    }
    let layouts = t.memory.layout(x.tensor()?).zip(call.recorded.layout());
    let shares = layouts.and_then(|(before, after)| {
        let strides =
            before.strides.as_ref()?.iter().zip(after.strides.as_ref()?).zip(&*after.ty.shape);
        let unmoved = strides.into_iter().all(|((a, b), size)| a == b || *size == ONE);
        Some(unmoved && before.device == after.device)
    });
    view_or_copy(t, call, x, View::Same, shares)
}

fn select(t: &mut Translator, x: &Value, dim: usize, index: &Int) -> Translated<Value> {
    let ty = t.type_of(x)?;
    let start = t.signs.counted_from_start(index, size(&ty, dim)?);
    let row = t.view(x, View::Slice { dim, end: &start + &ONE, start, step: 1 })?;
    t.view(&row, View::Reshape(without(&ty.shape, &[dim])))
}

/// Every (columns + 1)-th element of the flattened matrix.
fn diagonal(t: &mut Translator, call: &Call, ty: &TensorType) -> Translated<Value> {
    let [x, offset, row_dim, column_dim] = call.bind(["self", "offset", "dim1", "dim2"])?;
    let dims = [row_dim.or(0).dim(ty.ndim())?, column_dim.or(1).dim(ty.ndim())?];
    let (rows, columns) = (count(size(ty, dims[0])?)?, count(size(ty, dims[1])?)?);
    let offset = offset.or(0).constant()?.clamp(-rows, columns);
    let (row, column) = (0.max(-offset), 0.max(offset));
    let (first, length) = (row * columns + column, (rows - row).min(columns - column));
    supported(length > 0)?;
    let perm = (0..ty.ndim()).filter(|dim| !dims.contains(dim)).chain(dims).collect();
    let matrices = t.view(&x, View::Transpose(perm))?;
    let shape = [without(&ty.shape, &dims), vec![(rows * columns).into()]].concat();
    let (dim, step) = (shape.len() - 1, columns + 1);
    let flat = t.view(&matrices, View::Reshape(shape))?;
    let end = first + (length - 1) * step + 1;
    t.view(&flat, View::Slice { dim, start: first.into(), end: end.into(), step })
}

fn split(t: &mut Translator, call: &Call, x: &Value, ty: &TensorType) -> Translated<Value> {
    let parameter = match call.name {
        "split_with_sizes" => "split_sizes",
        "chunk" | "unsafe_chunk" => "chunks",
        "tensor_split" => "sections",
        _ => "split_size",
    };
    let [_, how, dim] = call.bind(["self", parameter, "dim"])?;
    let dim = dim.or(0).dim(ty.ndim())?;
    let (mut start, mut pieces) = (ZERO, vec![]);
    let sizes = piece_sizes(&t.signs, parameter, &how, size(ty, dim)?)?;
    // A rank that keeps its own chunk should not pay for those of all the others.
    let mut is_used = vec![call.picked.is_none(); sizes.len()];
    for (index, _) in call.picked.unwrap_or_default().iter().filter(|pick| pick.0 < sizes.len()) {
        is_used[*index] = true;
    }
    if Int::total(&sizes).differs_from(size(ty, dim)?) {
        return Err(format!("the pieces add up to {} of {ty}", Int::total(&sizes)).into());
    }
    for (length, is_used) in sizes.iter().zip(is_used) {
        let end = &start + length;
        let slice = View::Slice { dim, start, end: end.clone(), step: 1 };
        pieces.push(if is_used { t.view(x, slice)? } else { Value::None });
        start = end;
    }
    Ok(Value::list(pieces))
}
