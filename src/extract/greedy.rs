//! Gives each class the node that is cheapest for that class alone.

use std::ops::Range;

use super::Cost;
use super::settle::{Tally, settle};
use super::table::{Picks, Table};

/// Sharing is tracked for this many classes, to bound memory. Others count along one path only.
const MAX_SHARED: usize = 8192;

/// `price` gives the cost of a node, or `None` to forbid it. Fails if a root cannot be computed.
pub(super) fn select(table: &Table, price: impl Fn(usize) -> Option<Cost>) -> Option<Picks> {
    let bills = Bills { of: vec![(0, 0..0); table.class_count()], items: vec![], words: vec![] };
    let (_, picks) = settle(table, price, bills);
    table.roots.iter().all(|&root| picks[root].is_some()).then_some(picks)
}

/// Records the nodes that each class's cost includes, so that shared nodes are counted once.
struct Bills {
    /// Holds each class's total cost, and the range of `words` that is its bit set of `items`.
    of: Vec<(Cost, Range<usize>)>,
    /// The prices of the settled nodes that are not free.
    items: Vec<Cost>,
    words: Vec<u64>,
}

impl Bills {
    fn set(&self, class: usize) -> &[u64] {
        &self.words[self.of[class].1.clone()]
    }
}

impl Tally for Bills {
    /// Returns the costliest child's total, plus the nodes that only the other children need.
    fn total(&self, children: &[usize], _: Cost) -> Cost {
        let Some(&costliest) = children.iter().max_by_key(|&&child| self.of[child].0) else {
            return 0;
        };
        let mut total = self.of[costliest].0;
        let others = || children.iter().filter(|&&child| child != costliest);
        let word = |class: usize, index: usize| self.set(class).get(index).copied().unwrap_or(0);
        for index in 0..others().map(|&child| self.set(child).len()).max().unwrap_or(0) {
            let all = others().fold(0, |all, &child| all | word(child, index));
            let mut new = all & !word(costliest, index);
            while new != 0 {
                total += self.items[index * 64 + new.trailing_zeros() as usize];
                new &= new - 1;
            }
        }
        total
    }

    fn record(&mut self, class: usize, children: &[usize], price: Cost, total: Cost) {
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
}
