//! The shapes, orders and bounds that the arguments of views spell. Adds nothing to a trace.

use itertools::Itertools;

use super::Translator;
use super::build::{ONE, ZERO, swapped, without};
use super::memory::View;
use super::signs::Signs;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::import::torch::program::Layout;
use crate::ir::{Int, TensorType};

/// More pieces than any model is cut into.
const MAX_PIECES: i64 = 1 << 18;

pub(super) fn size(ty: &TensorType, dim: usize) -> Translated<&Int> {
    ty.shape.get(dim).ok_or(Stop::Unsupported)
}

pub(super) fn count(pieces: &Int) -> Translated<i64> {
    pieces.as_const().filter(|count| (0..=MAX_PIECES).contains(count)).ok_or(Stop::Unsupported)
}

/// A list of sizes, or the shape of a tensor.
pub(super) fn sizes_of(t: &Translator, value: &Value) -> Translated<Vec<Int>> {
    t.type_of(value).map(|other| other.shape.to_vec()).or_else(|_| value.ints())
}

pub(super) fn new_shape(t: &Translator, call: &Call, ty: &TensorType) -> Translated<Vec<Int>> {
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

pub(super) fn permutation(call: &Call, ndim: usize) -> Translated<Vec<usize>> {
    let each = |dims: &Value| -> Translated<Vec<usize>> {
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

pub(super) fn slice(signs: &Signs, call: &Call, ty: &TensorType) -> Translated<View> {
    if call.name == "narrow" {
        let [_, dim, start, length] = call.bind(["self", "dim", "start", "length"])?;
        let dim = dim.dim(ty.ndim())?;
        let start = signs.counted_from_start(&start.int()?, size(ty, dim)?);
        return Ok(View::Slice { dim, end: &start + &length.int()?, start, step: 1 });
    }
    let [_, dim, start, end, step] = call.bind(["self", "dim", "start", "end", "step"])?;
    let dim = dim.or(0).dim(ty.ndim())?;
    let size = size(ty, dim)?;
    let (start, end) = (start.or(0).int()?, end.or(i64::MAX).int()?);
    let clamp = |bound: Int| match bound {
        ZERO => ZERO,
        Int::Const(i64::MAX) => size.clone(),
        Int::Const(..0) => (&bound + size).larger(&ZERO),
        _ if signs.is_never_negative(&bound) => bound.smaller(size),
        _ => signs.counted_from_start(&bound, size).larger(&ZERO).smaller(size),
    };
    let (start, end) = (clamp(start), clamp(end));
    let end = if start == ZERO || end == *size { end } else { end.larger(&start) };
    Ok(View::Slice { dim, start, end, step: step.or(1).constant()? })
}

pub(super) fn piece_sizes(
    signs: &Signs,
    parameter: &str,
    how: &Value,
    total: &Int,
) -> Translated<Vec<Int>> {
    let divide_up = |by: &Int| (&(total + by) - &ONE).floor_div(by);
    let of_size = |piece: Int| {
        let whole_pieces =
            count(&divide_up(&piece)).or_else(|_| count(&total.floor_div(&piece)))?.max(1) - 1;
        let last = total - &(&piece * &whole_pieces.into());
        Ok((0..whole_pieces).map(|_| piece.clone()).chain([last]).collect())
    };
    match (parameter, how) {
        ("sections", Value::List(_)) => {
            let cuts = how.ints()?;
            let ends = cuts.iter().map(|cut| signs.counted_from_start(cut, total).smaller(total));
            let bounds = [ZERO].into_iter().chain(ends).chain([total.clone()]);
            let sizes = bounds.tuple_windows().map(|(start, end)| &end - &start).collect_vec();
            // Pieces overlap where a cut lies before the one ahead of it.
            let mut gaps = [ZERO].iter().chain(&cuts).tuple_windows().map(|(a, b)| b - a);
            let ascend = gaps.all(|gap| signs.is_never_negative(&gap));
            supported(ascend || sizes.iter().all(|size| signs.is_never_negative(size)))?;
            Ok(sizes)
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

pub(super) fn is_contiguous(layout: &Layout) -> Option<bool> {
    let innermost =
        layout.strides.as_ref()?.iter().zip(&*layout.ty.shape).rfind(|(_, n)| **n != ONE);
    let has_unit_stride = innermost.is_none_or(|(stride, _)| *stride == ONE);
    Some(has_unit_stride && can_view(layout, &[layout.ty.numel()])?)
}

/// Whether `reshape` returns a view: it does unless a new dimension would span a gap in memory.
pub(super) fn can_view(layout: &Layout, shape: &[Int]) -> Option<bool> {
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
