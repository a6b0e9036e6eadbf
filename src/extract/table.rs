//! Stores an extraction problem as one array of e-nodes, with links to children and to users.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::ops::Range;

use itertools::Itertools;

use super::Cost;

/// A choice, without its children.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub class: usize,
    pub cost: Cost,
    pub pivotal: bool,
}

/// Identifies an e-node by its class and index in the whole problem, so it survives renumbering.
pub(super) type Name = (usize, usize);

/// For each class of a table, its node, if it has one.
pub(super) type Picks = Vec<Option<usize>>;

/// A solution names its nodes by [`Name`], so it stays valid when a table is renumbered.
pub(super) struct Candidate {
    pub cost: Cost,
    pub names: BTreeSet<Name>,
}

impl Candidate {
    /// Adds the plan of another piece.
    pub fn join(&mut self, other: Self) {
        self.cost += other.cost;
        self.names.extend(other.names);
    }

    /// Becomes `other` if that is cheaper, and says whether it was.
    pub fn keep_cheaper(&mut self, other: Option<Self>) -> bool {
        other.filter(|other| other.cost < self.cost).map(|other| *self = other).is_some()
    }
}

#[derive(Clone)]
pub(super) struct Table {
    /// The nodes are sorted by class.
    pub nodes: Vec<Node>,
    pub names: Vec<Name>,
    pub roots: Vec<usize>,
    /// For each class, where its nodes start.
    starts: Vec<usize>,
    children: Lists,
    users: Lists,
}

impl Table {
    /// `rows` must be in order of their classes.
    pub fn new(
        class_count: usize,
        roots: Vec<usize>,
        rows: impl Iterator<Item = (Node, Name, impl Iterator<Item = usize>)>,
    ) -> Self {
        let (mut nodes, mut names) = (vec![], vec![]);
        let mut children = Lists { starts: vec![0], items: vec![] };
        for (node, name, own) in rows {
            nodes.push(node);
            names.push(name);
            children.items.extend(own);
            children.starts.push(children.items.len());
        }
        let starts = starts(class_count, nodes.iter().map(|node| node.class));
        Self { nodes, names, roots, starts, users: children.inverse(class_count), children }
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn class_count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn choices(&self, class: usize) -> Range<usize> {
        self.starts[class]..self.starts[class + 1]
    }

    pub fn children(&self, node: usize) -> &[usize] {
        self.children.get(node)
    }

    /// The nodes that have `class` as a child.
    pub fn users(&self, class: usize) -> &[usize] {
        self.users.get(class)
    }

    /// For each node, how many children it has.
    pub fn arities(&self) -> Vec<usize> {
        self.children.starts.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    /// Returns a key that is equal for tables that differ only in their nodes' names.
    pub fn structure(&self) -> impl Hash + Eq + '_ {
        (&self.nodes, &self.roots, &self.children)
    }

    /// Returns the table of the nodes that pass `keep` and can be in a solution, if one exists.
    /// Classes are renumbered so that each has a node whose children all come before it.
    pub fn keeping(&self, keep: impl Fn(usize) -> bool) -> Option<Self> {
        let mut waiting = self.arities();
        (0..self.len()).filter(|&node| !keep(node)).for_each(|node| waiting[node] = usize::MAX);
        let mut ready = waiting.iter().positions(|&count| count == 0).collect_vec();
        let (mut order, mut computable, mut next) = (vec![], vec![false; self.class_count()], 0);
        while let Some(&node) = ready.get(next) {
            next += 1;
            let class = self.nodes[node].class;
            if !std::mem::replace(&mut computable[class], true) {
                order.push(class);
                for &user in self.users(class) {
                    waiting[user] -= 1;
                    ready.extend((waiting[user] == 0).then_some(user));
                }
            }
        }
        if !self.roots.iter().all(|&root| computable[root]) {
            return None;
        }

        let usable = |class: usize| self.choices(class).filter(|&node| waiting[node] == 0);
        let reached = self.closure(|class| usable(class).flat_map(|node| self.children(node)));
        order.retain(|&class| reached[class]);
        let mut numbers = vec![0; self.class_count()];
        order.iter().enumerate().for_each(|(number, &class)| numbers[class] = number);
        let rows = order.iter().flat_map(|&class| usable(class)).map(|node| {
            let children = self.children(node).iter().map(|&child| numbers[child]);
            let class = numbers[self.nodes[node].class];
            (Node { class, ..self.nodes[node] }, self.names[node], children)
        });
        Some(Self::new(order.len(), self.roots.iter().map(|&root| numbers[root]).collect(), rows))
    }

    /// For each class, whether it is a root or `next` leads to it from one.
    pub fn closure<'a, I>(&self, next: impl Fn(usize) -> I) -> Vec<bool>
    where
        I: IntoIterator<Item = &'a usize>,
    {
        let (mut marked, mut pending) = (vec![false; self.class_count()], self.roots.clone());
        while let Some(class) = pending.pop() {
            if !std::mem::replace(&mut marked[class], true) {
                pending.extend(next(class));
            }
        }
        marked
    }

    pub fn plan(&self, nodes: impl IntoIterator<Item = usize>) -> Candidate {
        let (costs, names): (Vec<_>, _) =
            nodes.into_iter().map(|node| (self.nodes[node].cost, self.names[node])).unzip();
        Candidate { cost: costs.iter().sum(), names }
    }

    /// For each node, whether it is in `plan`.
    pub fn marks(&self, plan: &Candidate) -> Vec<bool> {
        self.names.iter().map(|name| plan.names.contains(name)).collect()
    }
}

/// Lists of numbers, stored end to end.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Lists {
    starts: Vec<usize>,
    items: Vec<usize>,
}

impl Lists {
    fn get(&self, index: usize) -> &[usize] {
        &self.items[self.starts[index]..self.starts[index + 1]]
    }

    /// For each number below `count`, the lists that hold it.
    fn inverse(&self, count: usize) -> Self {
        let starts = starts(count, self.items.iter().copied());
        let (mut ends, mut items) = (starts.clone(), vec![0; self.items.len()]);
        for index in 0..self.starts.len() - 1 {
            for &item in self.get(index) {
                items[ends[item]] = index;
                ends[item] += 1;
            }
        }
        Self { starts, items }
    }
}

/// Where each number up to `count` would start if `keys` were sorted.
fn starts(count: usize, keys: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut starts = vec![0; count + 1];
    keys.for_each(|key| starts[key + 1] += 1);
    (0..count).for_each(|key| starts[key + 1] += starts[key]);
    starts
}
