//! What one rank receives from a collective.

use itertools::Itertools;

use super::{Computed, Site, Value, fold};
use crate::ir::{CollectiveOp, Operator, ReduceOp};
use crate::verify::{Cell, Tensor};

pub(super) fn apply(site: &Site, op: CollectiveOp, operands: &[&Value]) -> Computed<Vec<Cell>> {
    use CollectiveOp::*;
    let (operator, operand) = (&site.node.operator, operands[0]);
    let (peers, own) = (operator.group().peers(site.rank), operator.group().position(site.rank));
    let sent = peers.iter().map(|&peer| &*operand[peer]).collect_vec();
    let shares = |dim: usize| {
        let len = sent[0].shape[dim] / peers.len();
        sent.iter().map(|x| x.select(dim, own * len..(own + 1) * len)).collect_vec()
    };
    let concat = |parts: Vec<Tensor>, dim| Tensor::concat(&parts.iter().collect_vec(), dim).cells;
    Ok(match op {
        AllGather => Tensor::concat(&sent, site.dim()).cells,
        Broadcast => sent[site.count(Operator::root)].cells.clone(),
        Permute => match operator.sender_to(site.rank) {
            Some(sender) => operand[sender].cells.clone(),
            None => vec![Cell::default(); sent[0].cells.len()],
        },
        AllReduce => reduce(site, &sent),
        ReduceScatter => reduce(site, &shares(site.dim()).iter().collect_vec()),
        AllToAll => concat(shares(operator.split_dim()), operator.concat_dim()),
        AllToAllVDev => exchange_rows(site, operands)?,
        AllToAllV => {
            let splits = operator.send();
            let rows = peers.iter().map(|&peer| {
                let end = |count| splits[..count].iter().filter_map(|n| n.at(peer)).sum::<i64>();
                operand[peer].select(0, end(own) as usize..end(own + 1) as usize)
            });
            concat(rows.collect(), 0)
        }
    })
}

/// An `all_to_all_vdev` of a tensor by its two tables, unless they are wrong.
fn exchange_rows(site: &Site, operands: &[&Value]) -> Computed<Vec<Cell>> {
    let (operator, rank) = (&site.node.operator, site.rank);
    let table = |x: &Tensor| x.cells.iter().map(|cell| cell.whole(x.dtype)).collect_vec();
    let (own, mut cells) = (operator.group().position(rank), vec![]);
    for (&peer, expected) in operator.group().peers(rank).iter().zip(table(&operands[2][rank])) {
        let (x, send) = (&operands[0][peer], table(&operands[1][peer]));
        let unsent = x.shape[0] as i128 - send.iter().sum::<i128>();
        let divides = unsent == 0 || (unsent > 0 && operator.padded());
        if !divides || send.iter().any(|&count| count < 0) || send[own] != expected {
            return Err(format!("the splits of rank {peer} do not fit"));
        }
        let end = |count| send[..count].iter().sum::<i128>() as usize;
        cells.extend(x.select(0, end(own)..end(own + 1)).cells);
    }
    let room = site.shape.iter().product::<usize>().checked_sub(cells.len());
    let zero: Cell = if site.dtype.is_float() { 0.0.into() } else { 0i128.into() };
    cells.extend(std::iter::repeat_n(zero, room.ok_or("more rows arrive than its capacity")?));
    Ok(cells)
}

/// As in NCCL's ring: each element starts at another rank, each hop rounds to the dtype, and an
/// average is a sum of shares.
fn reduce(site: &Site, sent: &[&Tensor]) -> Vec<Cell> {
    let (how, order) = (site.node.operator.reduce_op(), fold::order(site, sent.len()));
    let stored = |x: Cell| site.rounding.while_sending(site.dtype, x);
    let share = |x: Cell| stored((x.real() / sent.len() as f64).into());
    // In f64 the sum comes first, so that whole numbers that cancel give exactly 0.
    let shares_first = how == ReduceOp::Avg && site.rounding.rounds_each_step();
    let total = |element: usize| {
        let ring = order.iter().map(|position| sent[(position + element) % sent.len()]);
        let terms = ring.map(|x| x.cells[element]);
        let terms = terms.map(|x| if shares_first { share(x) } else { x });
        let total = terms.reduce(|a, b| stored(fold::combine(site, fold::combiner(how), a, b)));
        let total = total.expect("a group has no empty part");
        if how == ReduceOp::Avg && !shares_first { share(total) } else { total }
    };
    (0..sent[0].cells.len()).map(total).collect()
}
