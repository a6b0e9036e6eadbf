//! Gives each class the choice that is cheapest for that class alone.
//!
//! Classes are settled in order of cost, as in Dijkstra's algorithm, and a choice counts only once
//! its children are settled, so the result has no cycle.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Cost, Problem, Selection};

pub(super) struct Greedy<'a> {
    problem: &'a Problem,
    /// For each class, the choices that have it as a child.
    users: Vec<Vec<(usize, usize)>>,
    /// For each class, where its choices start in `waiting`.
    offsets: Vec<usize>,
    /// For each choice, how many children it has.
    waiting: Vec<usize>,
    is_root: Vec<bool>,
    /// The words in a set of classes; 0 if sharing is not tracked.
    words: usize,
    /// For each settled class, the set of classes that it pays for.
    sets: Vec<u64>,
}

impl<'a> Greedy<'a> {
    /// With `shares`, a class that two children need is counted once, in quadratic memory.
    /// Without, a choice is as dear as its dearest path.
    pub fn new(problem: &'a Problem, shares: bool) -> Self {
        let count = problem.classes.len();
        let (mut users, mut offsets, mut waiting) = (vec![vec![]; count], vec![], vec![]);
        for (class, choices) in problem.classes.iter().enumerate() {
            offsets.push(waiting.len());
            for (pick, choice) in choices.iter().enumerate() {
                waiting.push(choice.children.len());
                choice.children.iter().for_each(|&child| users[child].push((class, pick)));
            }
        }
        let mut is_root = vec![false; count];
        problem.roots.iter().for_each(|&root| is_root[root] = true);
        let words = if shares { count.div_ceil(64) } else { 0 };
        Self { problem, users, offsets, waiting, is_root, words, sets: vec![0; count * words] }
    }

    /// The work of one selection, in the units of the search's budget.
    pub fn work(&self) -> usize {
        self.waiting.len() * (1 + self.words / 16)
    }

    /// `price` gives the cost of a class's choice, or `None` to forbid it.
    pub fn select(&mut self, price: impl Fn(usize, usize) -> Option<Cost>) -> Selection {
        let (classes, words) = (&self.problem.classes, self.words);
        let (mut selection, mut waiting) = (vec![None; classes.len()], self.waiting.clone());
        // What a settled class costs by itself, and with all that it pays for.
        let (mut own, mut total) = (vec![0; classes.len()], vec![0; classes.len()]);
        let (mut best, mut set) = (vec![Cost::MAX; classes.len()], vec![0u64; words]);
        let mut ready = BinaryHeap::new();
        for (class, choices) in classes.iter().enumerate() {
            let leaves = (0..choices.len()).filter(|&pick| choices[pick].children.is_empty());
            ready.extend(
                leaves.filter_map(|pick| Some(Reverse((price(class, pick)?, class, pick)))),
            );
        }
        while let Some(Reverse((cost, class, pick))) = ready.pop() {
            if selection[class].is_some() {
                continue;
            }
            selection[class] = Some(pick);
            set.fill(0);
            // A root is paid for anyway, so its users get it free.
            if !self.is_root[class] {
                (own[class], total[class]) = (price(class, pick).unwrap_or(0), cost);
                for &child in &classes[class][pick].children {
                    set.iter_mut()
                        .zip(&self.sets[child * words..])
                        .for_each(|(word, other)| *word |= other);
                }
                set.get_mut(class / 64).into_iter().for_each(|word| *word |= 1 << (class % 64));
            }
            self.sets[class * words..][..words].copy_from_slice(&set);

            for &(user, pick) in &self.users[class] {
                waiting[self.offsets[user] + pick] -= 1;
                if waiting[self.offsets[user] + pick] > 0 || selection[user].is_some() {
                    continue;
                }
                let Some(price) = price(user, pick) else { continue };
                let cost =
                    price + self.union_cost(&classes[user][pick].children, &own, &total, &mut set);
                if cost < best[user] {
                    best[user] = cost;
                    ready.push(Reverse((cost, user, pick)));
                }
            }
        }
        selection
    }

    /// What `children` pay for together: the dearest one's total, and what the others add to it.
    fn union_cost(
        &self,
        children: &[usize],
        own: &[Cost],
        total: &[Cost],
        set: &mut [u64],
    ) -> Cost {
        let Some(&dearest) = children.iter().max_by_key(|&&child| total[child]) else { return 0 };
        let (mut cost, words) = (total[dearest], self.words);
        set.copy_from_slice(&self.sets[dearest * words..][..words]);
        for &child in children.iter().filter(|&&child| child != dearest) {
            for (index, (word, other)) in
                set.iter_mut().zip(&self.sets[child * words..]).enumerate()
            {
                let mut new = other & !*word;
                *word |= new;
                while new != 0 {
                    cost += own[index * 64 + new.trailing_zeros() as usize];
                    new &= new - 1;
                }
            }
        }
        cost
    }
}
