//! Operators whose result shares, or may share, the memory of their operand.

use itertools::Itertools;

use super::Translator;
use super::build::{ONE, ZERO, swapped, without};
use super::memory::View;
use super::value::{Call, Outcome, Stop, Value, supported};
use crate::format::program::Layout;
use crate::ir::{Int, TensorType};

/// Also the operators of this kind that stay opaque.
const VIEWS: &str = "alias detach lift_fresh positive resolve_conj resolve_neg view _unsafe_view \
    view_as reshape reshape_as _reshape_alias flatten ravel unflatten squeeze unsqueeze expand \
    expand_as broadcast_to permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis slice \
    narrow select split split_with_sizes unsafe_split chunk unsafe_chunk tensor_split unbind \
    contiguous to type_as device_put convert_element_type dropout as_strided diagonal unfold mH \
    matrix_H adjoint view_as_real view_as_complex real imag conj _conj _neg_view hsplit vsplit \
    dsplit atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid broadcast_in_dim einsum";

/// More pieces than any model is cut into.
const MAX_PIECES: i64 = 1 << 20;

pub(super) fn is_view(name: &str) -> bool {
    VIEWS.split(' ').any(|view| view == name)
}

pub(super) fn translate(t: &mut Translator, call: &Call) -> Outcome<Value> {
    if let Some(name) = call.name.strip_suffix("_copy").filter(|name| is_view(name)) {
        let views = translate(t, &Call { name, ..call.clone() })?;
        return copied(t, &views);
    }
    if !is_view(call.name) {
        return Err(Stop::Unknown);
    }
    let x = call.values().next().ok_or(Stop::Unsupported)?;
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
            let [_, size, _] = call.bind([
                "self",
                if call.name == "expand_as" { "other" } else { "size" },
                "implicit",
            ])?;
            let mut shape = sizes_of(t, &size)?;
            for (size, own) in shape.iter_mut().rev().zip(ty.shape.iter().rev()) {
                if *size == Int::Const(-1) {
                    *size = own.clone();
                }
            }
            t.view(x, View::Expand(shape))
        }
        "slice" | "narrow" => t.view(x, slice(call, &ty)?),
        "select" => {
            let [_, dim, index] = call.bind(["self", "dim", "index"])?;
            select(t, x, dim.dim(ty.ndim())?, &index.int()?)
        }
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

fn copied(t: &mut Translator, value: &Value) -> Outcome<Value> {
    match value {
        Value::List(items) => Ok(Value::List(items.iter().map(|x| copied(t, x)).try_collect()?)),
        _ => t.read(value).map(|x| t.fresh(x)),
    }
}

/// `shares` says whether the result is a view, if that is known.
fn view_or_copy(
    t: &mut Translator,
    call: &Call,
    x: &Value,
    view: View,
    shares: Option<bool>,
) -> Outcome<Value> {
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
fn convert(t: &mut Translator, call: &Call, x: &Value) -> Outcome<Value> {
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

fn size(ty: &TensorType, dim: usize) -> Outcome<&Int> {
    ty.shape.get(dim).ok_or(Stop::Unsupported)
}

fn count(pieces: &Int) -> Outcome<i64> {
    pieces.as_const().filter(|count| (0..=MAX_PIECES).contains(count)).ok_or(Stop::Unsupported)
}

/// A list of sizes, or the shape of a tensor.
fn sizes_of(t: &Translator, value: &Value) -> Outcome<Vec<Int>> {
    t.type_of(value).map(|other| other.shape.to_vec()).or_else(|_| value.ints())
}

fn new_shape(t: &Translator, call: &Call, ty: &TensorType) -> Outcome<Vec<Int>> {
    let (ndim, shape) = (ty.ndim(), &*ty.shape);
    Ok(match call.name {
        "squeeze" => {
            let [_, dims] = call.bind(["self", "dim"])?;
            let mut dims =
                if dims.items().is_ok_and(<[_]>::is_empty) { vec![] } else { dims.dims(ndim)? };
            dims.retain(|&dim| shape[dim] == ONE);
            without(shape, &dims)
        }
        "unsqueeze" => {
            let dim = call.bind(["self", "dim"])?[1].dim(ndim + 1)?;
            [&shape[..dim], &[ONE], &shape[dim..]].concat()
        }
        "flatten" | "ravel" if ndim == 0 => vec![ONE],
        "flatten" | "ravel" => {
            let [_, first, last] = call.bind(["self", "start_dim", "end_dim"])?;
            let (first, last) = (first.or(0).dim(ndim)?, last.or(-1).dim(ndim)?);
            let joined = Int::product(shape.get(first..=last).ok_or(Stop::Unsupported)?);
            [&shape[..first], &[joined], &shape[last + 1..]].concat()
        }
        "unflatten" => {
            let [_, dim, sizes] = call.bind(["self", "dim", "sizes"])?;
            let dim = dim.dim(ndim)?;
            let sizes = complete(sizes.ints()?, size(ty, dim)?);
            [&shape[..dim], &sizes, &shape[dim + 1..]].concat()
        }
        name => {
            let parameter = match name {
                "reshape" => "shape",
                "view_as" | "reshape_as" => "other",
                _ => "size",
            };
            complete(sizes_of(t, &call.bind(["self", parameter])?[1])?, &ty.numel())
        }
    })
}

/// Replaces a size of -1 with what makes the product `total`.
fn complete(mut sizes: Vec<Int>, total: &Int) -> Vec<Int> {
    if let Some(open) = sizes.iter().position(|size| *size == Int::Const(-1)) {
        sizes[open] = total.floor_div(&Int::product(&without(&sizes, &[open])));
    }
    sizes
}

fn permutation(call: &Call, ndim: usize) -> Outcome<Vec<usize>> {
    let each = |dims: &Value| -> Outcome<Vec<usize>> {
        dims.ints()?.into_iter().map(|dim| Value::Int(dim).dim(ndim)).collect()
    };
    Ok(match call.name {
        "t" | "numpy_T" => (0..ndim).rev().collect(),
        "mT" => swapped(ndim, ndim.saturating_sub(2), ndim.saturating_sub(1)),
        "permute" => each(&call.bind(["self", "dims"])?[1])?,
        "transpose" | "swapaxes" | "swapdims" => {
            let [_, a, b] = call.bind(["self", "dim0", "dim1"])?;
            swapped(ndim, a.dim(ndim)?, b.dim(ndim)?)
        }
        "movedim" | "moveaxis" if ndim > 0 => {
            let [_, from, to] = call.bind(["self", "source", "destination"])?;
            let (from, to) = (each(&from)?, each(&to)?);
            let mut perm = (0..ndim).filter(|dim| !from.contains(dim)).collect_vec();
            for (to, from) in to.into_iter().zip(from).sorted() {
                perm.insert(to.min(perm.len()), from);
            }
            perm
        }
        _ => return Err(Stop::Unsupported),
    })
}

fn slice(call: &Call, ty: &TensorType) -> Outcome<View> {
    if call.name == "narrow" {
        let [_, dim, start, length] = call.bind(["self", "dim", "start", "length"])?;
        let dim = dim.dim(ty.ndim())?;
        let start = from_start(&start.int()?, size(ty, dim)?);
        return Ok(View::Slice { dim, end: &start + &length.int()?, start, step: 1 });
    }
    let [_, dim, start, end, step] = call.bind(["self", "dim", "start", "end", "step"])?;
    python_slice(ty, [&dim, &start, &end, &step])
}

/// `start:end:step` along `dim`, with Python's defaults and clamping.
pub(super) fn python_slice(ty: &TensorType, [dim, start, end, step]: [&Value; 4]) -> Outcome<View> {
    let dim = dim.or(0).dim(ty.ndim())?;
    let size = size(ty, dim)?;
    let clamp = |bound: Int| match bound {
        ZERO => ZERO,
        Int::Const(i64::MAX) => size.clone(),
        Int::Const(1..) => bound.smaller(size),
        Int::Const(_) => from_start(&bound, size).larger(&ZERO),
        _ => bound.smaller(size),
    };
    let (start, end) = (clamp(start.or(0).int()?), clamp(end.or(i64::MAX).int()?));
    let end = if start == ZERO || end == *size { end } else { end.larger(&start) };
    Ok(View::Slice { dim, start, end, step: step.or(1).constant()? })
}

pub(super) fn from_start(index: &Int, size: &Int) -> Int {
    if index.somewhere_below(&ZERO) { index + size } else { index.clone() }
}

fn select(t: &mut Translator, x: &Value, dim: usize, index: &Int) -> Outcome<Value> {
    let ty = t.type_of(x)?;
    let start = from_start(index, size(&ty, dim)?);
    let row = t.view(x, View::Slice { dim, end: &start + &ONE, start, step: 1 })?;
    t.view(&row, View::Reshape(without(&ty.shape, &[dim])))
}

fn split(t: &mut Translator, call: &Call, x: &Value, ty: &TensorType) -> Outcome<Value> {
    let parameter = match call.name {
        "split_with_sizes" => "split_sizes",
        "chunk" | "unsafe_chunk" => "chunks",
        "tensor_split" => "sections",
        _ => "split_size",
    };
    let [_, how, dim] = call.bind(["self", parameter, "dim"])?;
    let dim = dim.or(0).dim(ty.ndim())?;
    let (mut start, mut pieces) = (ZERO, vec![]);
    for length in piece_sizes(parameter, &how, size(ty, dim)?)? {
        let end = &start + &length;
        pieces.push(t.view(x, View::Slice { dim, start, end: end.clone(), step: 1 })?);
        start = end;
    }
    Ok(Value::list(pieces))
}

fn piece_sizes(parameter: &str, how: &Value, total: &Int) -> Outcome<Vec<Int>> {
    let divide_up = |by: &Int| (&(total + by) - &ONE).floor_div(by);
    let of_size = |piece: Int| {
        let whole_pieces =
            count(&divide_up(&piece)).or_else(|_| count(&total.floor_div(&piece)))?.max(1) - 1;
        let last = total - &(&piece * &whole_pieces.into());
        Ok((0..whole_pieces).map(|_| piece.clone()).chain([last]).collect())
    };
    match (parameter, how) {
        ("sections", Value::List(_)) => {
            let cuts = how.ints()?.into_iter().map(|cut| from_start(&cut, total).smaller(total));
            let bounds = [ZERO].into_iter().chain(cuts).chain([total.clone()]);
            let sizes = bounds.tuple_windows().map(|(start, end)| &end - &start).collect_vec();
            supported(!sizes.iter().any(|size| size.somewhere_below(&ZERO))).map(|()| sizes)
        }
        (_, Value::List(_)) => how.ints(),
        ("split_size", _) if *total == ZERO => Ok(vec![ZERO]),
        ("split_size", _) => of_size(how.int()?),
        ("chunks", _) if total.is_static() && *total != ZERO => of_size(divide_up(&how.int()?)),
        _ => {
            let pieces = how.int()?;
            let (share, longer) = (total.floor_div(&pieces), count(&total.modulo(&pieces))?);
            Ok((0..count(&pieces)?).map(|i| &share + &i64::from(i < longer).into()).collect())
        }
    }
}

fn is_contiguous(layout: &Layout) -> Option<bool> {
    let innermost =
        layout.strides.as_ref()?.iter().zip(&*layout.ty.shape).rfind(|(_, n)| **n != ONE);
    Some(
        innermost.is_none_or(|(stride, _)| *stride == ONE)
            && can_view(layout, &[layout.ty.numel()])?,
    )
}

/// Whether `reshape` returns a view: it does unless a new dimension would span a gap in memory.
fn can_view(layout: &Layout, shape: &[Int]) -> Option<bool> {
    let dims = layout.ty.shape.iter().zip(layout.strides.as_ref()?).filter(|(n, _)| **n != ONE);
    let boundaries = (0..shape.len()).map(|dim| Int::product(&shape[..dim])).collect_vec();
    let mut outer = ONE;
    for ((size, stride), (next_size, next_stride)) in dims.tuple_windows() {
        outer = &outer * size;
        let span = next_size * next_stride;
        if !stride.same_as(&span) && !boundaries.contains(&outer) {
            return (stride.differs_from(&span) && outer.is_static()).then_some(false);
        }
    }
    Some(true)
}
