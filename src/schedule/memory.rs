//! Keeps an order of tasks within a memory limit. Knows nothing of time.

use std::cmp::Reverse;

use itertools::Itertools;

use super::peaks::Peaks;
use super::timeline::Memory;
use super::work::{TaskId, Work};

/// The bytes that are live during each task of `order`.
pub(super) fn profile(work: &Work, order: impl IntoIterator<Item = TaskId>) -> Vec<f64> {
    let mut memory = Memory::new(work);
    order.into_iter().map(|id| memory.run(id)).collect()
}

pub(super) fn peak(work: &Work, order: impl IntoIterator<Item = TaskId>) -> f64 {
    profile(work, order).into_iter().fold(work.input_bytes, f64::max)
}

/// Lets a task run early only if all that it overtakes will still fit in its turn.
pub(super) struct MemoryBudget<'a> {
    work: &'a Work,
    limit: f64,
    memory: Memory<'a>,
    /// For each task to come, the most that will be live if the rest runs in the given order.
    booked: Peaks,
}

impl<'a> MemoryBudget<'a> {
    pub fn new(work: &'a Work, limit: f64) -> Self {
        Self {
            work,
            limit,
            memory: Memory::new(work),
            booked: Peaks::new(&profile(work, work.ids())),
        }
    }

    /// Whether `id` can run now, when it is the turn of `cursor`.
    pub fn has_room(&self, cursor: TaskId, id: TaskId) -> bool {
        let results = self.work.with_followers(id).map(|id| self.work.tasks[id].allocates);
        let room = self.limit - results.sum::<f64>();
        self.memory.live <= room && self.booked.first_above(cursor..id, room).is_none()
    }

    pub fn run(&mut self, cursor: TaskId, id: TaskId) {
        let task = &self.work.tasks[id];
        self.memory.run(id);
        self.booked.add(cursor..id, task.allocates);
        for &held in &task.holds {
            let temporary = &self.work.temporaries[held];
            if let (0, Some(&last)) = (self.memory.holders_left[held], temporary.holders.last()) {
                self.booked.add(cursor..last + 1, -temporary.bytes);
            }
        }
    }
}

/// An order that needs little memory: each value is made when it is first needed, the longest chain
/// first, and a task that frees as much as it takes runs as soon as it can.
pub(super) fn lean_order(work: &Work) -> Vec<TaskId> {
    let mut depths = Vec::<usize>::with_capacity(work.tasks.len());
    for task in &work.tasks {
        depths.push(task.needs.iter().map(|&need| depths[need] + 1).max().unwrap_or(0));
    }
    let missing = work.tasks.iter().map(|task| task.needs.len()).collect();
    let done = vec![false; work.tasks.len()];
    let mut lean = Lean { work, memory: Memory::new(work), missing, done, order: vec![] };
    let mut wanted = work.ids().rev().filter(|&id| work.tasks[id].users.is_empty()).collect_vec();
    while let Some(&id) = wanted.last() {
        if lean.missing[id] == 0 {
            wanted.pop();
            lean.run(id);
        } else {
            let needs = work.tasks[id].needs.iter().filter(|&&need| !lean.done[need]);
            wanted.extend(needs.sorted_by_key(|&&need| (depths[need], Reverse(need))));
        }
    }
    lean.order
}

struct Lean<'a> {
    work: &'a Work,
    memory: Memory<'a>,
    /// For each task, how many of its needs are not done.
    missing: Vec<usize>,
    done: Vec<bool>,
    order: Vec<TaskId>,
}

impl Lean<'_> {
    /// Runs `first`, and then whatever it makes free of charge.
    fn run(&mut self, first: TaskId) {
        let (work, mut candidates) = (self.work, vec![first]);
        while let Some(id) = candidates.pop() {
            if self.done[id] || self.missing[id] > 0 || (id != first && self.growth(id) > 0.0) {
                continue;
            }
            for id in work.with_followers(id) {
                let task = &work.tasks[id];
                self.memory.run(id);
                self.done[id] = true;
                self.order.push(id);
                task.users.iter().for_each(|&user| self.missing[user] -= 1);
                let nearly_free = task.holds.iter().filter(|&&t| self.memory.holders_left[t] == 1);
                candidates.extend(nearly_free.flat_map(|&held| &work.temporaries[held].holders));
                candidates.extend(task.users.iter().rev());
            }
        }
    }

    /// How much more is live after `id` than before it.
    fn growth(&self, id: TaskId) -> f64 {
        let task = &self.work.tasks[id];
        let freed = task.holds.iter().filter(|&&held| self.memory.holders_left[held] == 1);
        task.allocates - freed.map(|&held| self.work.temporaries[held].bytes).sum::<f64>()
    }
}
