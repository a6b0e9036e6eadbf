//! The operators that make, select, rearrange and join elements on one rank.

use itertools::Itertools;

use super::{Computed, Site, fold};
use crate::ir::{Op, Operator};
use crate::verify::{Cell, Tensor};

pub(super) fn apply(site: &Site, operands: &[&Tensor]) -> Computed<Vec<Cell>> {
    let filled = |shape| Tensor::filled(site.dtype, shape, site.number(Operator::value));
    Ok(match (site.op(), operands) {
        (Op::Input, &[x]) if (x.dtype, &x.shape) == (site.dtype, &site.shape) => x.cells.clone(),
        (Op::Input, _) => return Err("no value of its type was given".to_owned()),
        (Op::Literal | Op::Full, _) => filled(site.shape.clone()).cells,
        (Op::Iota, _) => (0..site.shape[0] as i128).map(Cell::from).collect(),
        (Op::Reshape | Op::Fence | Op::Wait | Op::Item, &[x]) => x.cells.clone(),
        (Op::AsComplex | Op::AsReal, &[x]) => x.cells.clone(),
        (Op::Transpose, &[x]) => x.transpose(&site.node.operator.perm()).cells,
        (Op::Expand, &[x]) => x.broadcast(&site.shape).into_owned().cells,
        (Op::Slice, &[x]) => {
            let positions = (site.count(Operator::start)..site.count(Operator::end))
                .step_by(site.count(Operator::step));
            x.select(site.dim(), positions).cells
        }
        (Op::Flip, &[x]) => x.select(site.dim(), (0..x.shape[site.dim()]).rev()).cells,
        (Op::Shard, &[x]) => {
            let (group, sizes) = (site.node.operator.group(), &site.node.ty.shape()[site.dim()]);
            let before = group.peers(site.rank).iter().take_while(|&&peer| peer != site.rank);
            let own = site.shape[site.dim()];
            let start = match site.node.operator.sizes() {
                None => before.count() * own,
                Some(_) => before.filter_map(|&peer| sizes.at(peer)).sum::<i64>() as usize,
            };
            x.select(site.dim(), start..start + own).cells
        }
        (Op::ByRank, _) => operands[site.count(Operator::pick)].cells.clone(),
        (Op::Concat, _) => Tensor::concat(operands, site.dim()).cells,
        (Op::Pad, &[x]) => {
            let margin = |side| filled(x.shape_with(site.dim(), site.count(side)));
            Tensor::concat(&[&margin(Operator::before), x, &margin(Operator::after)], site.dim())
                .cells
        }
        (Op::IndexSelect, &[x, index]) => x.select(site.dim(), positions(site, x, index)?).cells,
        (Op::TakeAlong, &[x, index]) => {
            let ((_, size, inner), taken) = (x.around(site.dim()), index.shape[site.dim()]);
            let cell = |(i, position): (usize, usize)| {
                x.cells[(i / (taken * inner) * size + position) * inner + i % inner]
            };
            positions(site, x, index)?.into_iter().enumerate().map(cell).collect()
        }
        (Op::IndexAdd | Op::IndexCopy, &[x, index, source]) => scatter(site, x, index, source)?,
        (op, _) => unreachable!("`{}` is evaluated elsewhere", op.name()),
    })
}

/// The places in `x` that `index` names.
fn positions(site: &Site, x: &Tensor, index: &Tensor) -> Computed<Vec<usize>> {
    let size = x.shape[site.dim()] as i128;
    let position = |cell: &Cell| match cell.whole(index.dtype) {
        n if (-size..size).contains(&n) => Ok(n.rem_euclid(size) as usize),
        n => Err(format!("on rank {}, index {n} is outside a size of {size}", site.rank)),
    };
    index.cells.iter().map(position).try_collect()
}

fn scatter(site: &Site, x: &Tensor, index: &Tensor, source: &Tensor) -> Computed<Vec<Cell>> {
    let ((outer, size, inner), positions) = (x.around(site.dim()), positions(site, x, index)?);
    let adds = site.op() == Op::IndexAdd;
    let order =
        if adds { fold::order(site, positions.len()) } else { (0..positions.len()).collect() };
    let mut cells = x.cells.clone();
    for (block, slice, i) in itertools::iproduct!(0..outer, order, 0..inner) {
        let new = source.cells[(block * positions.len() + slice) * inner + i];
        let old = &mut cells[(block * size + positions[slice]) * inner + i];
        *old = if adds { fold::combine(site, Op::Add, *old, new) } else { new };
    }
    Ok(cells)
}
