//! Finalizes, or settles, the cost of each e-class from the cheapest up, as Dijkstra's does.
//!
//! A node counts only once its children are settled, so the nodes that are picked form no cycle.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;

use super::Cost;
use super::table::{Picks, Table};

/// How the costs of a node's children add up.
pub(super) trait Tally {
    /// Returns the combined cost of `children`, which is at least that of the `costliest`.
    fn total(&self, children: &[usize], costliest: Cost) -> Cost;

    /// Notes that `class` costs `total`, by a node with these children and this price.
    fn record(&mut self, class: usize, children: &[usize], price: Cost, total: Cost);
}

/// For each class that can be computed, its least cost and the node that gives that. `price` gives
/// the cost of a node, or `None` to forbid it.
pub(super) fn settle(
    table: &Table,
    price: impl Fn(usize) -> Option<Cost>,
    mut tally: impl Tally,
) -> (Vec<Cost>, Picks) {
    let count = table.class_count();
    let (mut costs, mut picks) = (vec![Cost::MAX; count], vec![None; count]);
    let mut waiting = table.arities();
    let mut ready = waiting.iter().positions(|&count| count == 0).collect_vec();
    let (mut queue, mut level, mut now) = (BinaryHeap::new(), vec![], 0);
    loop {
        for node in ready.drain(..) {
            let class = table.nodes[node].class;
            // The costliest child was settled just now, so most nodes need no closer look.
            let Some(price) = price(node).filter(|price| now + price < costs[class]) else {
                continue;
            };
            let cost = price + tally.total(table.children(node), now);
            if cost < costs[class] {
                (costs[class], picks[class]) = (cost, Some(node));
                // Most prices are zero, and those need no sorting.
                let offer = (cost, class, node);
                if cost == now { level.push(offer) } else { queue.push(Reverse(offer)) }
            }
        }
        let Some((cost, class, node)) = level.pop().or_else(|| Some(queue.pop()?.0)) else {
            return (costs, picks);
        };
        if cost == costs[class] {
            now = cost;
            tally.record(class, table.children(node), price(node).unwrap_or(0), cost);
            for &user in table.users(class) {
                waiting[user] -= 1;
                ready.extend((waiting[user] == 0).then_some(user));
            }
        }
    }
}

/// Works like [`settle`], but a class costs as much as its costliest path to a leaf.
pub(super) fn depths(table: &Table, price: impl Fn(usize) -> Option<Cost>) -> (Vec<Cost>, Picks) {
    settle(table, price, CostliestPath)
}

struct CostliestPath;

impl Tally for CostliestPath {
    fn total(&self, _: &[usize], costliest: Cost) -> Cost {
        costliest
    }

    fn record(&mut self, _: usize, _: &[usize], _: Cost, _: Cost) {}
}
