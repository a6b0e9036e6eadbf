//! Finds a plan quickly. It starts from a greedy one, and changes one class's node at a time for as
//! long as the total cost falls.

use super::bound::Bound;
use super::table::{Candidate, Picks, Table};
use super::{Cost, Work, greedy};

/// Polishing ends after this many steps for each node of the table.
const MAX_STEPS: usize = 100;

/// This many polishing steps count as one unit of [`Work`].
const STEPS_PER_UNIT: usize = 8;

/// `price` tells the greedy choice what a node costs, or forbids the node with `None`.
pub(super) fn guess(
    table: &Table,
    price: impl Fn(usize) -> Option<Cost>,
    work: &mut Work,
) -> Option<Candidate> {
    work.spend(2 * table.len());
    let (picks, users) = (greedy::select(table, &price)?, vec![0; table.class_count()]);
    let mut draft = Draft { table, picks, users, pending: vec![], steps: 0 };
    draft.count(&table.roots, 1);
    let mut improved = true;
    while std::mem::take(&mut improved) {
        for (node, own) in table.nodes.iter().enumerate() {
            let is_open = draft.users[own.class] > 0 && draft.steps < MAX_STEPS * table.len();
            improved |= is_open && price(node).is_some() && draft.try_switch(node);
        }
    }
    work.spend(draft.steps / STEPS_PER_UNIT);
    let needed = draft.picks.iter().zip(&draft.users).filter(|&(_, &users)| users > 0);
    Some(table.plan(needed.filter_map(|(&pick, _)| pick)))
}

/// Prefers nodes with a low reduced cost in `bound`, which favours those that many users share.
pub(super) fn guess_by_bound(table: &Table, bound: &Bound, work: &mut Work) -> Option<Candidate> {
    guess(table, |node| Some(table.nodes[node].cost + 4 * bound.rest[node]), work)
}

struct Draft<'a> {
    table: &'a Table,
    /// The picks are acyclic over all classes, including those that the roots do not need.
    picks: Picks,
    /// Counts, for each class, the roots and needed nodes that use it.
    users: Vec<i32>,
    pending: Vec<usize>,
    steps: usize,
}

impl Draft<'_> {
    /// Makes `node` the pick of its class, if that lowers the total cost.
    fn try_switch(&mut self, node: usize) -> bool {
        let (table, class) = (self.table, self.table.nodes[node].class);
        let Some(current) = self.picks[class].filter(|&current| current != node) else {
            return false;
        };
        let (old, new) = (table.children(current), table.children(node));
        if new.iter().any(|&child| self.picks[child].is_none()) {
            return false;
        }
        let added = table.nodes[node].cost + self.count(new, 1);
        let saved = table.nodes[current].cost + self.count(old, -1);
        if added < saved && !self.reaches(new, class) {
            self.picks[class] = Some(node);
            return true;
        }
        self.count(old, 1);
        self.count(new, -1);
        false
    }

    /// Adds `step` to the user count of each of `classes`. Returns the cost of the classes that
    /// become needed or unneeded as a result.
    fn count(&mut self, classes: &[usize], step: i32) -> Cost {
        let mut cost = 0;
        self.pending.extend(classes);
        while let Some(class) = self.pending.pop() {
            self.steps += 1;
            self.users[class] += step;
            if let Some(node) = self.picks[class].filter(|_| self.users[class] == step.max(0)) {
                cost += self.table.nodes[node].cost;
                self.pending.extend(self.table.children(node));
            }
        }
        cost
    }

    fn reaches(&mut self, from: &[usize], target: usize) -> bool {
        let (mut seen, mut pending) = (vec![false; self.users.len()], from.to_vec());
        while let Some(class) = pending.pop() {
            self.steps += 1;
            if class == target {
                return true;
            }
            if !std::mem::replace(&mut seen[class], true) {
                pending.extend(self.picks[class].map_or(&[][..], |node| self.table.children(node)));
            }
        }
        false
    }
}
