//! Operators that copy, join, pad and rearrange.

use itertools::Itertools;

use super::build::{Builder, ONE, ZERO};
use super::promote::element;
use super::value::{Call, Stop, Translated, Value, supported};
use super::{Translator, view};
use crate::ir::{Int, NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let result = match call.name {
        "clone" => t.read(&call.bind(["self"])?[0])?,
        "_to_copy" => {
            let [x, dtype] = call.bind(["self", "dtype"])?;
            t.read_as(&x, dtype.dtype()?.unwrap_or(t.type_of(&x)?.dtype))?
        }
        "copy" => {
            let [target, source, _] = call.bind(["self", "src", "non_blocking"])?;
            let ty = t.type_of(&target)?;
            let source = t.materialize(&source, ty.dtype)?;
            t.b.expand(source, &ty.shape)?
        }
        "cat" | "concat" | "concatenate" | "stack" => {
            let [parts, dim] = call.bind(["tensors", "dim"])?;
            join(t, parts.items()?, &dim.or(0), call.name == "stack")?
        }
        "constant_pad_nd" => pad(t, call.bind(["self", "pad", "value"])?)?,
        "pad" => {
            let [x, widths, mode, value] = call.bind(["self", "pad", "mode", "value"])?;
            supported(mode.is_none() || mode.text()? == "constant")?;
            pad(t, [x, widths, value])?
        }
        "flip" | "rev" => {
            let [x, dims] = call.bind(["self", "dims"])?;
            let x = t.read(&x)?;
            let dims = if dims.ints()?.is_empty() { vec![] } else { dims.dims(t.b.ndim(x))? };
            dims.into_iter().try_fold(x, |x, dim| t.b.along(Op::Flip, &[x], dim))?
        }
        "roll" => roll(t, call)?,
        "repeat" => {
            let [x, repeats] = call.bind(["self", "repeats"])?;
            let (x, repeats) = (t.read(&x)?, repeats.ints()?);
            let added = repeats.len().checked_sub(t.b.ndim(x)).ok_or(Stop::Unsupported)?;
            let sizes = [vec![ONE; added], t.b.shape(x)].concat();
            let spread = sizes.iter().flat_map(|size| [ONE, size.clone()]).collect_vec();
            let copies = repeats.iter().interleave(&sizes).cloned().collect_vec();
            let shape = repeats.iter().zip(&sizes).map(|(n, size)| n * size).collect_vec();
            replicate(&mut t.b, x, [&spread, &copies, &shape])?
        }
        "repeat_interleave" if call.overload == "self_int" => {
            let [x, count, dim, _] = call.bind(["self", "repeats", "dim", "output_size"])?;
            let (x, count) = (t.read(&x)?, count.int()?);
            let x = if dim.is_none() { t.b.flatten(x)? } else { x };
            let dim = dim.or(0).dim(t.b.ndim(x))?;
            let (sizes, size) = (t.b.shape(x), t.b.size(x, dim)?);
            let with = |middle: &[Int]| [&sizes[..dim], middle, &sizes[dim + 1..]].concat();
            let (shape, copies) = (with(&[&size * &count]), with(&[size.clone(), count]));
            replicate(&mut t.b, x, [&with(&[size, ONE]), &copies, &shape])?
        }
        "tril" | "triu" => {
            let [x, diagonal] = call.bind(["self", "diagonal"])?;
            let x = t.read(&x)?;
            let op = if call.name == "tril" { Op::Le } else { Op::Ge };
            let shape = t.b.shape(x);
            let mask = triangle(&mut t.b, op, &shape, diagonal.or(0).int()?)?;
            t.b.keep(mask, x, 0i64)?
        }
        "slice_scatter" | "select_scatter" | "diagonal_scatter" => return scatter_view(t, call),
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

/// `VIEW_scatter(x, source, ...)` is a copy of `x` with `source` written to its `VIEW(...)`.
fn scatter_view(t: &mut Translator, call: &Call) -> Translated<Value> {
    let [x, source, rest @ ..] = &*call.arguments else { return Err(Stop::Unsupported) };
    let copy = t.read(x).map(|x| t.fresh(x))?;
    let arguments = [std::slice::from_ref(&copy), rest].concat();
    let name = call.name.trim_end_matches("_scatter");
    let part = view::translate(t, &Call { name, arguments, ..call.clone() })?;
    t.store(&part, source)?;
    Ok(copy)
}

/// Compares each element's column, less its row, with `diagonal`, in a matrix that ends `shape`.
pub(super) fn triangle(
    b: &mut Builder,
    op: Op,
    shape: &[Int],
    diagonal: Int,
) -> Translated<NodeId> {
    let [.., rows, columns] = shape else { return Err(Stop::Unsupported) };
    let (row, column) = (b.iota(rows, 1)?, b.iota(columns, 0)?);
    let row = if diagonal == ZERO { row } else { b.with(Op::Add, row, diagonal)? };
    b.binary(op, column, row)
}

/// Reshapes `x`, broadcasts it, and reshapes it again.
pub(super) fn replicate(
    b: &mut Builder,
    x: NodeId,
    [spread, copies, shape]: [&[Int]; 3],
) -> Translated<NodeId> {
    let x = b.reshape(x, spread)?;
    let x = b.expand(x, copies)?;
    b.reshape(x, shape)
}

fn join(t: &mut Translator, parts: &[Value], dim: &Value, stack: bool) -> Translated<NodeId> {
    let dtype = t.promoted(&parts.iter().collect_vec())?;
    let mut parts: Vec<NodeId> = parts.iter().map(|part| t.read_as(part, dtype)).try_collect()?;
    let ndim = parts.iter().map(|&part| t.b.ndim(part)).max().unwrap_or(0);
    let dim = dim.dim(ndim + usize::from(stack))?;
    // `cat` skips an empty vector among tensors of any shape.
    parts.retain(|&part| t.b.ndim(part) == ndim || t.b.shape(part) != [ZERO]);
    for part in parts.iter_mut().filter(|_| stack) {
        let mut shape = t.b.shape(*part);
        shape.insert(dim.min(shape.len()), ONE);
        *part = t.b.reshape(*part, &shape)?;
    }
    t.b.concat(&parts, dim)
}

/// `widths` has a pair for each dimension, from the last; a negative one cuts.
fn pad(t: &mut Translator, [x, widths, value]: [Value; 3]) -> Translated<NodeId> {
    let (mut x, widths) = (t.read(&x)?, widths.ints()?);
    supported(widths.len() % 2 == 0 && widths.len() <= 2 * t.b.ndim(x))?;
    let value = element(&value.or(0), t.b.dtype(x)?)?;
    for (dim, (before, after)) in (0..t.b.ndim(x)).rev().zip(widths.iter().tuples()) {
        let [head, tail] = [before, after].map(|width| t.signs.below_zero(width));
        x = t.b.slice(x, dim, &head, &(&t.b.size(x, dim)? - &tail))?;
        let (before, after) = (before + &head, after + &tail);
        if before != ZERO || after != ZERO {
            let (before, after) = (("before", before.into()), ("after", after.into()));
            x = t.b.add(
                Op::Pad,
                &[x],
                &[("dim", dim.into()), before, after, ("value", value.clone())],
            )?;
        }
    }
    Ok(x)
}

fn roll(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let [x, shifts, dims] = call.bind(["self", "shifts", "dims"])?;
    let (original, mut dims) = (t.read(&x)?, dims.or(Value::list([])).ints()?);
    let mut x = original;
    if dims.is_empty() {
        (x, dims) = (t.b.flatten(x)?, vec![ZERO]);
    }
    for (shift, dim) in shifts.ints()?.iter().zip(dims) {
        let dim = Value::Int(dim).dim(t.b.ndim(x))?;
        let size = t.b.size(x, dim)?;
        let cut = if size == ZERO { ZERO } else { &size - &shift.modulo(&size) };
        let halves = [t.b.slice(x, dim, &cut, &size)?, t.b.slice(x, dim, &ZERO, &cut)?];
        x = t.b.concat(&halves, dim)?;
    }
    t.b.reshape(x, &t.b.shape(original))
}
