//! A lower bound on the cost of a table, by dual ascent.
//!
//! Take any set of e-classes that contains a root. An acyclic solution must compute one of them
//! from outside the set, so the cheapest such node's cost is added to the bound and subtracted from
//! all such nodes. This repeats until the roots cost nothing.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;

use super::settle::depths;
use super::table::Table;
use super::{Cost, Work};

/// The bound is valid after any number of passes, and seldom needs ten.
const MAX_PASSES: usize = 40;

pub(super) struct Bound {
    /// Every solution costs at least this, plus the `rest` of each node that it uses.
    pub cost: Cost,
    /// Holds each node's reduced cost: the part that the bound has not counted.
    pub rest: Vec<Cost>,
    /// Holds each class's costliest path to a leaf, measured in reduced costs.
    depths: Vec<Cost>,
}

impl Bound {
    /// Every class of `table` must be computable.
    pub fn new(table: &Table, work: &mut Work) -> Self {
        let mut rest = table.nodes.iter().map(|node| node.cost).collect_vec();
        let (mut cost, mut passes) = (0, 0);
        loop {
            let (depths, _) = depths(table, |node| Some(rest[node]));
            work.spend(table.len());
            passes += 1;
            if passes > MAX_PASSES || table.roots.iter().all(|&root| depths[root] == 0) {
                return Self { cost, rest, depths };
            }
            let mut zones = Zones::new(table, &depths);
            for &root in table.roots.iter().sorted_by_key(|&&root| Reverse(depths[root])) {
                cost += zones.grow(root, &mut rest);
            }
        }
    }

    /// Returns, for each node, a lower bound on the cost of any solution that uses it.
    pub fn with_each_node(&self, table: &Table, work: &mut Work) -> Vec<Cost> {
        work.spend(2 * table.len());
        // Such a solution has a path from a root to the node, and on from there to a leaf.
        let mut above = vec![Cost::MAX; table.class_count()];
        table.roots.iter().for_each(|&root| above[root] = 0);
        let mut queue = BinaryHeap::from_iter(table.roots.iter().map(|&root| Reverse((0, root))));
        while let Some(Reverse((distance, class))) = queue.pop() {
            if distance > above[class] {
                continue;
            }
            for node in table.choices(class) {
                for &child in table.children(node) {
                    if distance + self.rest[node] < above[child] {
                        above[child] = distance + self.rest[node];
                        queue.push(Reverse((above[child], child)));
                    }
                }
            }
        }
        let through = |node: usize| {
            let below = table.children(node).iter().map(|&child| self.depths[child]).max();
            self.cost + above[table.nodes[node].class] + self.rest[node] + below.unwrap_or(0)
        };
        (0..table.len()).map(through).collect()
    }
}

/// A zone is a set of classes that dual ascent grows from one root.
struct Zones<'a> {
    table: &'a Table,
    depths: &'a [Cost],
    /// Maps each class to the root of the zone that contains it.
    owners: Vec<Option<usize>>,
    /// Holds, for each node that leaves a zone, the zone's gain at which its reduced cost is zero.
    due: Vec<Option<Cost>>,
}

impl<'a> Zones<'a> {
    fn new(table: &'a Table, depths: &'a [Cost]) -> Self {
        let (owners, due) = (vec![None; table.class_count()], vec![None; table.len()]);
        Self { table, depths, owners, due }
    }

    /// Grows the zone by the deepest child of each node whose reduced cost reaches zero, until that
    /// child is free or in another zone. Lowers `rest`, and returns the increase in the bound.
    fn grow(&mut self, root: usize, rest: &mut [Cost]) -> Cost {
        let Self { table, depths, owners, due } = self;
        let (mut queue, mut gained, mut next) = (BinaryHeap::new(), 0, Some(root));
        while let Some(class) = next.filter(|&class| depths[class] > 0 && owners[class].is_none()) {
            owners[class] = Some(root);
            for &user in table.users(class) {
                due[user].take().into_iter().for_each(|due| rest[user] = due - gained);
            }
            for node in table.choices(class) {
                if table.children(node).iter().all(|&child| owners[child] != Some(root)) {
                    due[node] = Some(gained + rest[node]);
                    queue.push(Reverse((gained + rest[node], node)));
                }
            }
            while queue.peek().is_some_and(|&Reverse((_, node))| due[node].is_none()) {
                queue.pop();
            }
            let &Reverse((paid, node)) = queue.peek().expect("every class can be computed");
            gained = paid;
            next = table.children(node).iter().copied().max_by_key(|&child| depths[child]);
        }
        for Reverse((_, node)) in queue {
            due[node].take().into_iter().for_each(|due| rest[node] = due - gained);
        }
        gained
    }
}
