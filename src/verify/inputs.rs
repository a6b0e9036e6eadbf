//! Seeded random inputs for a graph.

use std::sync::Arc;

use fastrand::Rng;

use super::edges::{Edges, element_of};
use super::hostile::Pattern;
use super::{Cell, Inputs, Tensor, Value, rounding};
use crate::diagnostic::{Error, Result};
use crate::ir::{DType, Graph, Node, Type};

/// The kind of numbers that inputs hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Data {
    /// Around 0, with both signs and every bit in use.
    Signed,
    /// As `Signed`, but with rows of about unit length, so that products of many stay in range.
    Small,
    /// Between 0 and 1, where roots and logarithms are defined.
    Positive,
    /// Small whole numbers, with many ties and zeros.
    Whole,
    /// Floats of very different magnitudes, and integers from their whole range.
    Scattered,
    /// As `Whole`, with NaN, infinities and -0 among them.
    Special,
    /// Near 1000, where a difference of large terms loses its digits.
    Offset,
    /// Floats that differ only in their signs and last bits, so that sums cancel: across ranks,
    /// along rows and between inputs.
    Cancelling,
    /// Each input holds like positive floats, from anywhere in the range of its dtype.
    Scales,
    /// Positive floats whose squares overflow.
    Huge,
    /// Positive floats whose squares underflow.
    Tiny,
    /// Each input holds like floats of either sign, whose exponentials are near an end of the range.
    Logits,
    /// The graph's own numbers and the limits of its dtypes, and the numbers beside them.
    Edges,
    /// Each integer is the greatest of its dtype, and each float is 1, so that sums grow fastest.
    Greatest,
    /// Each input rises or falls, from element to element and from rank to rank.
    Monotonic,
}

/// Inputs that differ between ranks unless they are declared replicated. Stored ones keep their
/// values, and integers that serve as indices are in range.
pub(crate) fn random_inputs(graph: &Graph, data: Data, random: &mut Rng) -> Result<Inputs> {
    let limits = index_limits(graph);
    let mut pattern = Pattern::new(graph, data, random);
    let mut edges = (data == Data::Edges).then(|| Edges::new(graph));
    let inputs = graph.inputs().map(|(id, node)| {
        let mut value = Value::new();
        pattern.iter_mut().for_each(|pattern| pattern.next_input(random));
        let (dtype, len) = node.ty.tensor().map_or((DType::I64, 1), |tensor| {
            (tensor.dtype, tensor.numel().at(0).unwrap_or(1) as usize)
        });
        edges.iter_mut().for_each(|edges| edges.next_input(dtype, len, random));
        let slope = if data == Data::Monotonic && random.u8(..3) == 0 { -1.0 } else { 1.0 };
        for rank in 0..graph.world_size() {
            let sets = node.operator.replicated();
            let tensor = match sets.and_then(|sets| sets.peers(rank).iter().find(|&&r| r < rank)) {
                Some(&twin) => value[twin].clone(),
                None => Arc::new(input_on(graph, node, rank, |dtype, row, index| {
                    match (&pattern, &edges, limits[id.0]) {
                        (Some(pattern), ..) if dtype.is_float() => {
                            pattern.element(dtype, rank, index, random).into()
                        }
                        (_, Some(edges), None) if node.ty.tensor().is_some() => {
                            edges.element(random)
                        }
                        (.., None) if data == Data::Monotonic => {
                            element_of(dtype, slope * (rank * len + index) as f64)
                        }
                        (.., limit) => element(dtype, data, row, limit, random),
                    }
                })?),
            };
            value.push(tensor);
        }
        Ok((node.name.clone(), value))
    });
    inputs.collect()
}

/// `draw` is given the dtype, the length of a row and the element's index.
fn input_on(
    graph: &Graph,
    node: &Node,
    rank: usize,
    mut draw: impl FnMut(DType, usize, usize) -> Cell,
) -> Result<Tensor> {
    let typed = match &node.ty {
        Type::Tensor(tensor) => tensor.shape_at(rank).map(|shape| (tensor.dtype, shape)),
        Type::Integer => Some((DType::I64, vec![])),
        Type::Real => Some((DType::F64, vec![])),
        Type::Tuple(_) | Type::Unknown => None,
    };
    let refuse = |why: &str| Error::new(format!("input `{}` is {}, {why}", node.name, node.ty));
    let (dtype, shape) = typed.ok_or_else(|| refuse("whose size is not known ahead of the run"))?;
    let (len, row) = (shape.iter().product(), shape.last().copied().unwrap_or(1));
    let mut cells = vec![];
    cells.try_reserve_exact(len).map_err(|_| refuse("which does not fit in memory"))?;
    match graph.stored.get(&*node.name) {
        Some(ranks) => {
            cells.extend(ranks[rank].chunks(dtype.bytes()).map(|b| rounding::decode(dtype, b)));
        }
        None => cells.extend((0..len).map(|index| draw(dtype, row, index))),
    }
    if cells.len() != len {
        return Err(refuse("which its stored value is not"));
    }
    Ok(Tensor { dtype, shape, cells })
}

/// For each node that an index is computed from, the least size that such an index addresses.
fn index_limits(graph: &Graph) -> Vec<Option<i64>> {
    let mut limits: Vec<Option<i64>> = vec![None; graph.len()];
    for (id, node) in graph.nodes().rev() {
        for (position, operand) in node.operands.iter().enumerate() {
            let limit = if node.op().takes_indices() && position == 1 {
                let size = &graph[node.operands[0]].ty.shape()[node.operator.dim()];
                size.values().and_then(|sizes| sizes.iter().copied().min())
            } else {
                limits[id.0]
            };
            limits[operand.0] = limits[operand.0].into_iter().chain(limit).min();
        }
    }
    limits
}

fn element(dtype: DType, data: Data, row: usize, limit: Option<i64>, random: &mut Rng) -> Cell {
    let Some((low, high)) = dtype.integer_range() else {
        return rounding::round(dtype, real(data, row, random)).into();
    };
    let (least, most) = match (limit.map(|size| i128::from(size.max(1))), data) {
        (Some(size), Data::Whole | Data::Scattered | Data::Special) => (-size, size - 1),
        (Some(size), Data::Edges) => {
            [(-size, -size), (-1, 0), (size - 1, size - 1)][random.usize(..3)]
        }
        (Some(size), Data::Greatest) => (size - 1, size - 1),
        (Some(size), _) => (0, size - 1),
        (None, Data::Greatest) => (high, high),
        (None, _) if dtype == DType::Bool => (0, 1),
        (None, Data::Scattered) => (low, high),
        (None, Data::Whole | Data::Special | Data::Edges | Data::Monotonic) => (-3, 3),
        (None, Data::Positive | Data::Offset | Data::Scales | Data::Huge | Data::Tiny) => (1, 9),
        (None, Data::Signed | Data::Small | Data::Cancelling | Data::Logits) => (-9, 9),
    };
    random.i128(least.clamp(low, high)..=most.clamp(low, high)).into()
}

fn real(data: Data, row: usize, random: &mut Rng) -> f64 {
    const SPECIAL: [f64; 4] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0];
    let mut bell = || 2.0 * (random.f64() + random.f64() + random.f64()) - 3.0;
    match data {
        Data::Signed => bell(),
        Data::Small => bell() / (row as f64).sqrt(),
        Data::Offset => 1000.0 + bell(),
        Data::Cancelling | Data::Scales | Data::Huge | Data::Tiny | Data::Logits => {
            unreachable!("it has a pattern")
        }
        Data::Scattered => libm::ldexp(bell(), random.i32(-20..=20)),
        Data::Positive => 0.05 + 0.9 * random.f64(),
        Data::Special if random.u8(..3) == 0 => SPECIAL[random.usize(..SPECIAL.len())],
        Data::Greatest => 1.0,
        Data::Whole | Data::Special | Data::Edges | Data::Monotonic => random.i8(-3..=3).into(),
    }
}
