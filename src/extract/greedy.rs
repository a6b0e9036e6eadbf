//! Gives each class the node that is cheapest for that class alone.
//!
//! Classes are settled in order of cost, as in Dijkstra's algorithm, and a node counts only once
//! its children are settled, so the result has no cycle.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use itertools::Itertools;

use super::Cost;
use super::table::{Picks, Table};

/// Tracking what more classes share takes too much memory. The others count along one path only.
const MAX_SHARED: usize = 8192;

/// `price` gives the cost of a node, or `None` to forbid it. Fails if a root cannot be computed.
pub(super) fn select(table: &Table, price: impl Fn(usize) -> Option<Cost>) -> Option<Picks> {
    let count = table.class_count();
    let (mut picks, mut offers) = (vec![None; count], vec![(Cost::MAX, 0); count]);
    let mut bills = Bills { of: vec![(0, 0..0); count], items: vec![], words: vec![] };
    let mut waiting = table.arities();
    let mut ready = waiting.iter().positions(|&count| count == 0).collect_vec();
    let (mut queue, mut level, mut now) = (BinaryHeap::new(), vec![], 0);
    loop {
        for node in ready.drain(..) {
            let class = table.nodes[node].class;
            // The dearest child was settled just now, so most nodes need no closer look.
            let Some(price) = price(node).filter(|price| now + price < offers[class].0) else {
                continue;
            };
            let cost = price + bills.total(table.children(node));
            if cost < offers[class].0 {
                offers[class] = (cost, node);
                if cost == now { level.push(class) } else { queue.push(Reverse((cost, class))) }
            }
        }
        let Some(class) = level.pop().or_else(|| Some(queue.pop()?.0.1)) else {
            return table.roots.iter().all(|&root| picks[root].is_some()).then_some(picks);
        };
        if picks[class].is_none() {
            let (cost, node) = offers[class];
            (picks[class], now) = (Some(node), cost);
            bills.settle(class, table.children(node), price(node)?, cost);
            for &user in table.users(class) {
                waiting[user] -= 1;
                ready.extend((waiting[user] == 0).then_some(user));
            }
        }
    }
}

/// What each settled class pays for, so that what two children share is counted once.
struct Bills {
    /// For each class, its total, and where in `words` the set of its items is.
    of: Vec<(Cost, Range<usize>)>,
    /// The prices of the settled nodes that are not free.
    items: Vec<Cost>,
    words: Vec<u64>,
}

impl Bills {
    /// What `children` pay for together: the dearest one's total, and what the others add to it.
    fn total(&self, children: &[usize]) -> Cost {
        let Some(&dearest) = children.iter().max_by_key(|&&child| self.of[child].0) else {
            return 0;
        };
        let word = |class: usize, index: usize| self.set(class).get(index).copied().unwrap_or(0);
        let mut total = self.of[dearest].0;
        for (place, &child) in children.iter().enumerate().filter(|&(_, &child)| child != dearest) {
            for (index, own) in self.set(child).iter().enumerate() {
                let mut new = own & !word(dearest, index);
                children[..place].iter().for_each(|&other| new &= !word(other, index));
                while new != 0 {
                    total += self.items[index * 64 + new.trailing_zeros() as usize];
                    new &= new - 1;
                }
            }
        }
        total
    }

    fn settle(&mut self, class: usize, children: &[usize], price: Cost, total: Cost) {
        if let Some(&same) = children.iter().find(|&&child| self.of[child].0 == total) {
            self.of[class] = self.of[same].clone();
            return;
        }
        let start = self.words.len();
        self.words.resize(start + self.items.len() / 64 + 1, 0);
        let (earlier, own) = self.words.split_at_mut(start);
        for &child in children {
            let set = &earlier[self.of[child].1.clone()];
            own.iter_mut().zip(set).for_each(|(word, other)| *word |= other);
        }
        if price > 0 && self.items.len() < MAX_SHARED {
            own[self.items.len() / 64] |= 1 << (self.items.len() % 64);
            self.items.push(price);
        }
        self.of[class] = (total, start..self.words.len());
    }

    fn set(&self, class: usize) -> &[u64] {
        &self.words[self.of[class].1.clone()]
    }
}
