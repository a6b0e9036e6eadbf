//! Operators that read and write at indices that a tensor gives.

use itertools::Itertools;

use super::Translator;
use super::build::{Builder, ONE, ZERO, inverse};
use super::formula::formula;
use super::memory::View;
use super::pointwise::{choose, scaled};
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{Class, DType, Int, NodeId, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let result = match call.name {
        "embedding" => {
            let [table, indices, ..] =
                call.bind(["weight", "indices", "padding_idx", "scale_grad_by_freq", "sparse"])?;
            let (table, _, indices) = indexed(t, &table, &0.into(), &indices)?;
            let [table, indices] = [table, indices].map(|x| t.fresh(x));
            select(t, &table, &[indices])?
        }
        "index" | "_unsafe_index" => {
            let [x, indices] = call.bind(["self", "indices"])?;
            select(t, &x, indices.items()?)?
        }
        "index_put" | "_unsafe_index_put" => put(t, call)?,
        "index_select" => {
            let [x, dim, index] = call.bind(["self", "dim", "index"])?;
            let (x, dim, index) = indexed(t, &x, &dim, &index)?;
            let index = t.b.flatten(index)?;
            t.b.along(Op::IndexSelect, &[x, index], dim)?
        }
        "index_add" | "index_copy" => {
            let [x, dim, index, source, alpha] =
                call.bind(["self", "dim", "index", "source", "alpha"])?;
            let (x, dim, index) = indexed(t, &x, &dim, &index)?;
            let (index, source) = (t.b.flatten(index)?, t.read(&source)?);
            let source = scaled(t, source, &alpha.or(1))?;
            update(&mut t.b, call.name == "index_add", [x, index, source], dim)?
        }
        "gather" => {
            let [x, dim, index, _] = call.bind(["self", "dim", "index", "sparse_grad"])?;
            let (mut x, dim, index) = indexed(t, &x, &dim, &index)?;
            for (other, size) in t.b.shape(index).iter().enumerate().filter(|&(d, _)| d != dim) {
                x = t.b.slice(x, other, &ZERO, size)?;
            }
            t.b.along(Op::TakeAlong, &[x, index], dim)?
        }
        "scatter" | "scatter_add" => scatter(t, call)?,
        "one_hot" => {
            let [x, classes] = call.bind(["self", "num_classes"])?;
            let (x, classes) = (t.read(&x)?, classes.int()?);
            supported(t.signs.is_never_negative(&classes))?;
            let x = without_wrapping(&mut t.b, x, &classes)?;
            let x = positions(&mut t.b, x, &classes)?;
            let column = t.b.reshape(x, &[t.b.shape(x), vec![ONE]].concat())?;
            let classes = t.b.iota(&classes, 0)?;
            let hot = t.b.binary(Op::Eq, column, classes)?;
            t.b.cast(hot, DType::I64)?
        }
        _ => return Err(Stop::Unknown),
    };
    Ok(t.fresh(result))
}

/// The operands of an operator in which PyTorch does not count a negative index from the end.
fn indexed(
    t: &mut Translator,
    x: &Value,
    dim: &Value,
    index: &Value,
) -> Translated<(NodeId, usize, NodeId)> {
    let x = t.read(x)?;
    supported(t.b.ndim(x) > 0)?;
    let (dim, index) = (dim.dim(t.b.ndim(x))?, t.read(index)?);
    let size = t.b.size(x, dim)?;
    Ok((x, dim, without_wrapping(&mut t.b, index, &size)?))
}

/// Moves each negative index below `-size`, where an operator refuses it.
pub(super) fn without_wrapping(b: &mut Builder, index: NodeId, size: &Int) -> Translated<NodeId> {
    if is_position(b, index) {
        return Ok(index);
    }
    let (index, size) = (b.cast(index, DType::I64)?, size.clone());
    formula!(*b, Where(Lt(index, 0i64), Sub(index, size), index))
}

/// Whether the operator that made `index` gives no negative numbers.
fn is_position(b: &Builder, mut index: NodeId) -> bool {
    while b.steps[index.0].op.is(Class::View) {
        index = b.steps[index.0].operands[0];
    }
    matches!(b.steps[index.0].op, Op::Iota | Op::Argsort | Op::Argmax | Op::Argmin)
}

/// Each index counted from the start. The lookup refuses one that is outside `size`, which as part
/// of an offset into several dimensions would land in a neighbouring row.
fn positions(b: &mut Builder, index: NodeId, size: &Int) -> Translated<NodeId> {
    let operands = [b.iota(size, 0)?, b.flatten(index)?];
    let positions = b.along(Op::IndexSelect, &operands, 0)?;
    b.reshape(positions, &b.shape(index))
}

fn update(
    b: &mut Builder,
    accumulate: bool,
    operands: [NodeId; 3],
    dim: usize,
) -> Translated<NodeId> {
    supported(!accumulate || b.dtype(operands[0])? != DType::Bool)?;
    b.along(if accumulate { Op::IndexAdd } else { Op::IndexCopy }, &operands, dim)
}

/// NumPy's advanced indexing as one vector of indices into one dimension.
struct Lookup {
    /// Puts the indexed dimensions side by side, where the result has the indices' dimensions.
    perm: Vec<usize>,
    /// The operand, in that order, and with the indexed dimensions joined as `dim`.
    ordered: NodeId,
    joined: NodeId,
    dim: usize,
    index: NodeId,
    /// The shape of the elements that are picked.
    picked: Vec<Int>,
}

impl Lookup {
    fn new(t: &mut Translator, x: &Value, indices: &[Value]) -> Translated<Self> {
        let x = t.read(x)?;
        let dims = indices.iter().positions(|index| !index.is_none()).collect_vec();
        let (&first, &last) = dims.first().zip(dims.last()).ok_or(Stop::Unsupported)?;
        let mut index = None;
        for &dim in &dims {
            // Masks pick a number of elements that depends on the data.
            supported(matches!(t.type_of(&indices[dim])?.dtype, DType::I32 | DType::I64))?;
            let (mut next, size) = (t.read_as(&indices[dim], DType::I64)?, t.b.size(x, dim)?);
            if dims.len() > 1 {
                next = positions(&mut t.b, next, &size)?;
            }
            if let Some(outer) = index {
                next = formula!(t.b, Add(Mul(outer, size), next))?;
            }
            index = Some(next);
        }
        let index = index.ok_or(Stop::Unsupported)?;
        let dim = if last - first < dims.len() { first } else { 0 };
        let mut perm = (0..t.b.ndim(x)).filter(|other| !dims.contains(other)).collect_vec();
        perm.splice(dim..dim, dims.iter().copied());
        let ordered = t.b.transpose(x, &perm)?;
        let shape = t.b.shape(ordered);
        let with = |middle: &[Int]| [&shape[..dim], middle, &shape[dim + dims.len()..]].concat();
        let joined = t.b.reshape(ordered, &with(&[t.b.count(x, &dims)]))?;
        let picked = with(&t.b.shape(index));
        Ok(Self { perm, ordered, joined, dim, index: t.b.flatten(index)?, picked })
    }
}

fn select(t: &mut Translator, x: &Value, indices: &[Value]) -> Translated<NodeId> {
    let Lookup { joined, dim, index, picked, .. } = Lookup::new(t, x, indices)?;
    let selected = t.b.along(Op::IndexSelect, &[joined, index], dim)?;
    t.b.reshape(selected, &picked)
}

fn put(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let [x, indices, values, accumulate] =
        call.bind(["self", "indices", "values", "accumulate"])?;
    let (ty, accumulate) = (t.type_of(&x)?, accumulate.flag()?);
    if let [mask] = indices.items()?
        && let mask_type = t.type_of(mask)?
        && mask_type.dtype == DType::Bool
    {
        supported(!accumulate && t.type_of(&values)?.ndim() == 0)?;
        let mut shape = mask_type.shape.to_vec();
        shape.resize(ty.ndim(), ONE);
        let mask = t.view(mask, View::Reshape(shape))?;
        return choose(t, &mask, &values, &x, ty.dtype);
    }
    let Lookup { perm, ordered, joined, dim, index, picked } =
        Lookup::new(t, &x, indices.items()?)?;
    let values = t.read_as(&values, ty.dtype)?;
    let surplus = (0..t.b.ndim(values).saturating_sub(picked.len())).collect_vec();
    let values = t.b.squeeze(values, &surplus)?;
    let values = t.b.expand(values, &picked)?;
    let values = t.b.reshape(values, &t.b.ty(joined)?.with_size(dim, t.b.size(index, 0)?).shape)?;
    let updated = update(&mut t.b, accumulate, [joined, index, values], dim)?;
    let updated = t.b.reshape(updated, &t.b.shape(ordered))?;
    t.b.transpose(updated, &inverse(&perm))
}

/// Writes to the flattened operand, at offsets that take `dim` from the index.
fn scatter(t: &mut Translator, call: &Call) -> Translated<NodeId> {
    let parameter = if call.overload == "value" { "value" } else { "src" };
    let [x, dim, index, source] = call.bind(["self", "dim", "index", parameter])?;
    let (x, dim, index) = indexed(t, &x, &dim, &index)?;
    let (ty, extent) = (t.b.ty(x)?, t.b.shape(index));
    supported(extent.len() == ty.ndim())?;
    let mut source = t.materialize(&source, ty.dtype)?;
    for (dim, size) in extent.iter().enumerate().take(t.b.ndim(source)) {
        source = t.b.slice(source, dim, &ZERO, size)?;
    }
    let stride = |dim: usize| Value::Int(Int::product(&ty.shape[dim + 1..]));
    let index = positions(&mut t.b, index, &ty.shape[dim])?;
    let mut offsets = scaled(t, index, &stride(dim))?;
    for other in (0..ty.ndim()).filter(|&other| other != dim) {
        supported(!ty.shape[other].somewhere_below(&extent[other]))?;
        let places = t.b.iota(&extent[other], ty.ndim() - 1 - other)?;
        let term = scaled(t, places, &stride(other))?;
        offsets = t.b.binary(Op::Add, offsets, term)?;
    }
    let source = t.b.expand(source, &extent)?;
    let operands = [t.b.flatten(x)?, t.b.flatten(offsets)?, t.b.flatten(source)?];
    let updated = update(&mut t.b, call.name == "scatter_add", operands, 0)?;
    t.b.reshape(updated, &ty.shape)
}
