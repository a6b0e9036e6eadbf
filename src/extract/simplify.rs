//! Drops the e-nodes that an optimal solution never needs, and finds the classes that it must use.

use std::collections::VecDeque;

use super::table::Table;

/// Each class remembers this many classes that it requires. The nearest imply the others.
const MAX_NEEDS: usize = 8;

/// Each node is compared with at most this many others of its class, to bound the time.
const MAX_RIVALS: usize = 64;

/// A table with the same optimum, whose roots are all the classes that are known to be needed.
/// `table` must be numbered as [`Table::keeping`] does.
pub(super) fn simplify(table: &Table) -> Table {
    let needs = Needs::new(table);
    let mut useful = vec![false; table.len()];
    let (mut choices, mut rivals) = (vec![], vec![]);
    for class in 0..table.class_count() {
        choices.clear();
        choices.extend(table.choices(class).filter(|&node| !needs.includes(node, class)));
        choices.sort_by_key(|&node| (table.nodes[node].cost, table.children(node).len()));
        rivals.clear();
        for &node in &choices {
            // A rival costs no more, so it dominates this node if it requires no extra class.
            let is_as_good = |&rival: &usize| {
                table.children(rival).iter().all(|&child| needs.includes(node, child))
            };
            useful[node] = !rivals.iter().take(MAX_RIVALS).any(is_as_good);
            rivals.extend(useful[node].then_some(node));
        }
    }
    let certain = table.closure(|class| needs.of(class));
    let mut table = table.clone();
    table.roots = (0..certain.len()).filter(|&class| certain[class]).collect();
    table.keeping(|node| useful[node]).expect("a choice goes only if another can stand for it")
}

/// Lists, for each class, classes that are required however it is computed.
struct Needs<'a> {
    table: &'a Table,
    lists: Vec<([usize; MAX_NEEDS], usize)>,
}

impl<'a> Needs<'a> {
    /// Starts from what one node of each class requires, and removes what another can avoid.
    fn new(table: &'a Table) -> Self {
        let count = table.class_count();
        let mut needs = Self { table, lists: vec![([0; MAX_NEEDS], 0); count] };
        let mut below = vec![];
        for class in 0..count {
            let is_early = |&node: &usize| table.children(node).iter().all(|&child| child < class);
            let mut early = table.choices(class).filter(is_early);
            below.clear();
            for &child in early.next().map_or(&[][..], |node| table.children(node)) {
                below.push(child);
                below.extend(needs.of(child));
            }
            early.for_each(|node| below.retain(|&need| needs.includes(node, need)));
            below.sort_unstable_by(|a, b| b.cmp(a));
            below.dedup();
            below.truncate(MAX_NEEDS);
            needs.set(class, &below);
        }

        let (mut pending, mut is_pending) = (VecDeque::from_iter(0..count), vec![true; count]);
        while let Some(class) = pending.pop_front() {
            is_pending[class] = false;
            below.clear();
            below.extend(needs.of(class));
            for node in table.choices(class) {
                if !below.is_empty() && !needs.includes(node, class) {
                    below.retain(|&need| needs.includes(node, need));
                }
            }
            if below.len() < needs.of(class).len() {
                needs.set(class, &below);
                let users = table.users(class).iter().map(|&user| table.nodes[user].class);
                pending
                    .extend(users.filter(|&user| !std::mem::replace(&mut is_pending[user], true)));
            }
        }
        needs
    }

    fn of(&self, class: usize) -> &[usize] {
        let (list, length) = &self.lists[class];
        &list[..*length]
    }

    fn set(&mut self, class: usize, needs: &[usize]) {
        self.lists[class].0[..needs.len()].copy_from_slice(needs);
        self.lists[class].1 = needs.len();
    }

    /// Whether taking `node` is known to need `class`.
    fn includes(&self, node: usize, class: usize) -> bool {
        let children = self.table.children(node);
        children.iter().any(|&child| child == class || self.of(child).contains(&class))
    }
}
