//! The operators that combine many elements of one rank: reductions, scans, sorts and products.

use std::cmp::Ordering;

use itertools::Itertools;

use super::{Site, pointwise};
use crate::ir::{DType, Op, Operator, ReduceOp};
use crate::verify::{Cell, Tensor, seed_of};

/// The order in which `count` terms are combined. A real kernel's depends on its operator and its
/// shapes, so the faithful one does too.
pub(super) fn order(site: &Site, count: usize) -> Vec<usize> {
    let mut order = (0..count).collect_vec();
    if site.rounding.rounds_each_step() {
        let shapes = site.node.operands.iter().filter_map(|&id| site.graph[id].ty.tensor());
        let sizes = shapes.filter_map(|ty| ty.shape_at(site.rank)).flatten();
        let part =
            site.op().collective_kind().map(|_| site.node.operator.group().peers(site.rank)[0]);
        let words = sizes.chain(part).chain([site.op() as usize]).map(|word| word as u64);
        fastrand::Rng::with_seed(seed_of(words)).shuffle(&mut order);
    }
    order
}

/// One step of a fold by the pointwise operator `op`.
pub(super) fn combine(site: &Site, op: Op, a: Cell, b: Cell) -> Cell {
    if site.magnitudes {
        let (a, b) = (a.real().abs(), b.real().abs());
        // A partial product can leave the range at either end.
        let extent = |x: f64| if x == 0.0 { 1.0 } else { x.max(1.0 / x) };
        return if op == Op::Mul { extent(a) * extent(b) } else { a + b }.into();
    }
    let cell = pointwise::binary(op, site.dtype, a, b, |x| x);
    let rounded = || site.rounding.while_computing(site.dtype, cell.real()).into();
    if site.dtype.is_float() { rounded() } else { cell }
}

pub(super) fn combiner(how: ReduceOp) -> Op {
    match how {
        ReduceOp::Sum | ReduceOp::Avg => Op::Add,
        ReduceOp::Prod => Op::Mul,
        ReduceOp::Max => Op::Maximum,
        ReduceOp::Min => Op::Minimum,
        ReduceOp::And => Op::And,
        ReduceOp::Or => Op::Or,
        ReduceOp::Xor => Op::Xor,
    }
}

pub(super) fn reduce(site: &Site, x: &Tensor) -> Vec<Cell> {
    let (dims, range) = (site.node.operator.dims(), x.dtype.integer_range());
    let (op, real, whole) = match site.op() {
        Op::Sum => (Op::Add, 0.0, Some(0)),
        Op::Prod => (Op::Mul, 1.0, Some(1)),
        Op::Amax => (Op::Maximum, f64::NEG_INFINITY, range.map(|(low, _)| low)),
        Op::Amin => (Op::Minimum, f64::INFINITY, range.map(|(_, high)| high)),
        op => unreachable!("`{}` is not evaluated as a reduction", op.name()),
    };
    let identity = range.and(whole).map_or(real.into(), Cell::from);
    let (lanes, len) = (moved_last(x, &dims), dims.iter().map(|&dim| x.shape[dim]).product());
    let (lanes, order) = (x.transpose(&lanes), order(site, len));
    let total = |lane: usize| {
        let terms = order.iter().map(|i| lanes.cells[lane * len + i]);
        terms.fold(identity, |total, term| combine(site, op, total, term))
    };
    (0..site.shape.iter().product()).map(total).collect()
}

/// The permutation that puts `dims` after the other dimensions.
fn moved_last(x: &Tensor, dims: &[usize]) -> Vec<usize> {
    (0..x.shape.len()).sorted_by_key(|dim| dims.contains(dim)).collect()
}

pub(super) fn along_lanes(site: &Site, x: &Tensor) -> Vec<Cell> {
    let (perm, len) = (moved_last(x, &[site.dim()]), x.shape[site.dim()]);
    let (lanes, order) = (x.transpose(&perm), order(site, len));
    let cells = lanes.cells.chunks(len.max(1)).flat_map(|lane| match site.op() {
        Op::Cumsum => running_sums(site, lane, &order),
        Op::Argsort | Op::TopK | Op::Argmax | Op::Argmin => ranking(site, x.dtype, lane),
        op => unreachable!("`{}` is not evaluated along lanes", op.name()),
    });
    let shape = perm.iter().map(|&dim| site.shape[dim]).collect();
    let back = (0..perm.len()).sorted_by_key(|&dim| perm[dim]).collect_vec();
    Tensor { dtype: site.dtype, shape, cells: cells.collect() }.transpose(&back).cells
}

/// Sums in blocks whose length comes from `order`, as a parallel scan does.
fn running_sums(site: &Site, lane: &[Cell], order: &[usize]) -> Vec<Cell> {
    let mut sums: Vec<Cell> = Vec::with_capacity(lane.len());
    for block in lane.chunks(order[0] + 1) {
        let (carry, mut within) = (sums.last().copied(), None);
        for &term in block {
            let add = |a: Option<Cell>, b| a.map_or(b, |a| combine(site, Op::Add, a, b));
            let partial = add(within, term);
            within = Some(partial);
            sums.push(add(carry, partial));
        }
    }
    sums
}

/// The result of `argsort`, `topk`, `argmax` or `argmin` for one lane.
fn ranking(site: &Site, dtype: DType, lane: &[Cell]) -> Vec<Cell> {
    let (op, is_nan) = (site.op(), |i: usize| lane[i].number(dtype).is_nan());
    let descending = op == Op::Argmax || (op != Op::Argmin && site.node.operator.descending());
    let compare = |&i: &usize, &j: &usize| {
        let unordered = is_nan(i).cmp(&is_nan(j));
        let unordered = if op == Op::Argmin { unordered.reverse() } else { unordered };
        let ascending: Ordering = pointwise::order(dtype, lane[i], lane[j]).unwrap_or(unordered);
        if descending { ascending.reverse() } else { ascending }
    };
    let positions = (0..lane.len()).sorted_by(compare).take(site.shape[site.dim()]);
    positions.map(|position| (position as i128).into()).collect()
}

/// `matmul` and `addmm`.
pub(super) fn multiply(site: &Site, operands: &[&Tensor]) -> Vec<Cell> {
    let [addend @ .., a, b] = operands else { unreachable!("a product has two factors") };
    let (batch, &[rows, columns]) = site.shape.split_last_chunk().expect("a product is a matrix");
    let inner = a.shape[a.shape.len() - 1];
    let a = a.broadcast(&[batch, &[rows, inner]].concat());
    let b = b.broadcast(&[batch, &[inner, columns]].concat());
    let (order, mut cells) =
        (order(site, inner), vec![Cell::default(); site.shape.iter().product()]);
    let in_f32 = site.rounding.rounds_each_step() && site.dtype != DType::F64;
    for (matrix, result) in cells.chunks_mut((rows * columns).max(1)).enumerate() {
        let (a, b) = (&a.cells[matrix * rows * inner..], &b.cells[matrix * inner * columns..]);
        // A band of `b` stays in the cache while every row of the result takes from it.
        for band in order.chunks(64) {
            for (row, sums) in result.chunks_mut(columns).enumerate() {
                for &k in band {
                    let (x, pairs) = (a[row * inner + k], sums.iter_mut().zip(&b[k * columns..]));
                    if !site.dtype.is_float() {
                        pairs.for_each(|(sum, &y)| {
                            *sum = combine(site, Op::Add, *sum, combine(site, Op::Mul, x, y));
                        });
                    } else if site.magnitudes {
                        add_terms(pairs, |sum, y| sum + (x.real() * y).abs());
                    } else if in_f32 {
                        add_terms(pairs, |sum, y| (sum as f32 + (x.real() * y) as f32).into());
                    } else {
                        add_terms(pairs, |sum, y| sum + x.real() * y);
                    }
                }
            }
        }
    }
    if let [addend] = addend {
        let (alpha, beta) = (site.number(Operator::alpha), site.number(Operator::beta));
        for (cell, &c) in cells.iter_mut().zip(&addend.broadcast(&site.shape).cells) {
            let (product, c) = (alpha.real() * cell.real(), beta.real() * c.real());
            *cell = if site.magnitudes { product.abs() + c.abs() } else { product + c }.into();
        }
    }
    cells
}

fn add_terms<'a>(
    pairs: impl Iterator<Item = (&'a mut Cell, &'a Cell)>,
    step: impl Fn(f64, f64) -> f64,
) {
    pairs.for_each(|(sum, y)| *sum = step(sum.real(), y.real()).into());
}
