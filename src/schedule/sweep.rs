//! The three passes that hide communication, as one sweep over the tasks in their given order.
//!
//! With no pass on, the sweep takes each task when it is due. A pass lets it take another one first.

use std::collections::{BTreeSet, VecDeque};

use itertools::Itertools;

use super::memory::MemoryBudget;
use super::timeline::Clock;
use super::work::{Role, TaskId, Work};
use super::{Pass, Passes};

/// How many tasks one decision may look at.
const CHOICES: usize = 32;

/// Among how many next collectives one may be sought for the work that waits for it.
const HORIZON: usize = 64;

/// Stands for the collective of a task that no collective needs.
const NONE: TaskId = TaskId::MAX;

/// Work is too long for a shadow if it takes more than this many times what is left of it.
const OVERHANG: f64 = 2.0;

#[derive(Clone, Copy)]
pub(super) struct Tactic {
    pub passes: Passes,
    /// A collective is raised from among this many next ones.
    pub reach: usize,
    /// Whether a short stall is taken in order to keep long work for the next shadow.
    pub is_thrifty: bool,
    /// Whether the collective that the most work waits for is raised ahead of the next one.
    pub seeks_work: bool,
}

/// An order of all tasks.
pub(super) fn sweep(work: &Work, tactic: Tactic, limit: f64) -> Vec<TaskId> {
    let mut sweep = Sweep::new(work, tactic, limit);
    while let Some(due) = sweep.due() {
        let next = sweep.for_next_collective().unwrap_or_else(|| {
            let other = sweep.filler(due).unwrap_or(due);
            sweep.stall_instead_of(other).unwrap_or(other)
        });
        let next = sweep.raised_ahead_of(next).unwrap_or(next);
        work.with_followers(next).for_each(|id| sweep.run(id));
    }
    sweep.order
}

fn unlocks_us(work: &Work) -> Vec<f64> {
    let (mut latest, mut times) = (vec![None; work.tasks.len()], vec![0.0; work.tasks.len()]);
    for (id, task) in work.tasks.iter().enumerate() {
        let awaited = task.needs.iter().filter_map(|&need| latest[need]).max();
        latest[id] = task.is_collective().then_some(id).or(awaited);
        if let (Role::Compute, Some(collective)) = (task.role, awaited) {
            times[collective] += task.price.time_us;
        }
    }
    times
}

struct Sweep<'a> {
    work: &'a Work,
    tactic: Tactic,
    clock: Clock<'a>,
    budget: MemoryBudget<'a>,
    order: Vec<TaskId>,
    done: Vec<bool>,
    /// Every task before this one is done, or is a wait that was put off.
    cursor: TaskId,
    /// For each task, how many of its needs are not done.
    missing: Vec<usize>,
    /// For each task, the first collective that depends on it.
    serves: Vec<TaskId>,
    /// For each collective, the time of the work that waits for it last.
    unlocks_us: Vec<f64>,
    /// The compute tasks that could run now, each after the collective that it serves.
    ready: BTreeSet<(TaskId, TaskId)>,
    unissued: BTreeSet<TaskId>,
    /// The waits of the collectives in flight, in the order in which those end.
    waits: VecDeque<TaskId>,
}

impl<'a> Sweep<'a> {
    fn new(work: &'a Work, tactic: Tactic, limit: f64) -> Self {
        let mut serves = vec![NONE; work.tasks.len()];
        for (id, task) in work.tasks.iter().enumerate().rev() {
            let own = if task.is_collective() { id } else { NONE };
            serves[id] = task.users.iter().map(|&user| serves[user]).fold(own, TaskId::min);
        }
        let ready = work.tasks.iter().positions(|t| t.role == Role::Compute && t.needs.is_empty());
        Self {
            work,
            tactic,
            clock: Clock::new(work),
            budget: MemoryBudget::new(work, limit),
            order: vec![],
            done: vec![false; work.tasks.len()],
            cursor: 0,
            missing: work.tasks.iter().map(|task| task.needs.len()).collect(),
            ready: ready.map(|id| (serves[id], id)).collect(),
            serves,
            unlocks_us: unlocks_us(work),
            unissued: work.tasks.iter().positions(|task| task.is_collective()).collect(),
            waits: VecDeque::new(),
        }
    }

    /// The next task in the given order. Sinking puts a wait off until its result or its memory is
    /// needed, or until it costs nothing.
    fn due(&mut self) -> Option<TaskId> {
        let (tasks, sinks) = (&self.work.tasks, self.tactic.passes.has(Pass::Sink));
        while sinks && let Some(&wait) = self.waits.front().filter(|&&w| !self.clock.stalls_at(w)) {
            self.run(wait);
        }
        let is_put_off = |id: TaskId| sinks && matches!(tasks[id].role, Role::Wait { .. });
        let next = (self.cursor..tasks.len()).find(|&id| !self.done[id] && !is_put_off(id));
        self.cursor = next.unwrap_or(tasks.len());
        let oldest_wait = self.waits.front().copied();
        let Some(next) = next else { return oldest_wait };
        // Thousands may be in flight, so they are searched only if `next` lacks something.
        let mut waits = self.waits.iter().take_while(|_| self.missing[next] > 0);
        let needed = waits.find(|wait| tasks[next].needs.binary_search(wait).is_ok());
        needed.copied().or(oldest_wait.filter(|_| sinks && !self.fits(next))).or(Some(next))
    }

    /// Work that the next collective needs. It is the first choice for a shadow, and outside of one
    /// it brings the collective forward.
    fn for_next_collective(&self) -> Option<TaskId> {
        let in_shadow = self.clock.drained_us > self.clock.now_us;
        let &(served, id) = self.ready.first()?;
        let is_on = self.tactic.passes.has(if in_shadow { Pass::Fill } else { Pass::Raise });
        (is_on && self.unissued.first() == Some(&served) && self.fits(id)).then_some(id)
    }

    /// Other work for the time that `due` would stand idle. Work that is too long comes last.
    fn filler(&self, due: TaskId) -> Option<TaskId> {
        if !self.tactic.passes.has(Pass::Fill) || !self.clock.stalls_at(due) {
            return None;
        }
        let longest_us = OVERHANG * self.clock.stall_us(due);
        let excess_us = |&id: &TaskId| (self.time_us(id) - longest_us).max(0.0);
        let choices = self.ready.iter().take(CHOICES).map(|&(_, id)| id);
        choices.sorted_by(|a, b| excess_us(a).total_cmp(&excess_us(b))).find(|&id| self.fits(id))
    }

    /// The wait that holds up the next collective, if `other` would be of more use under that one.
    fn stall_instead_of(&self, other: TaskId) -> Option<TaskId> {
        let (&wait, &collective) = (self.waits.front()?, self.unissued.first()?);
        let is_spare =
            self.work.tasks[other].role == Role::Compute && self.serves[other] > collective;
        let is_long = self.time_us(other) > OVERHANG * self.clock.stall_us(wait);
        (self.tactic.is_thrifty && self.serves[wait] == collective && is_spare && is_long)
            .then_some(wait)
    }

    /// A collective, or a step toward one, if the communication stream would run dry during `next`.
    fn raised_ahead_of(&self, next: TaskId) -> Option<TaskId> {
        let busy_us = self.clock.stall_us(next) + self.time_us(next);
        let runs_dry = self.clock.drained_us <= self.clock.now_us + busy_us;
        if !self.tactic.passes.has(Pass::Raise)
            || !runs_dry
            || self.work.tasks[next].is_collective()
        {
            return None;
        }
        let within_reach = self.unissued.iter().copied().take(self.tactic.reach);
        let ahead =
            self.unissued.iter().copied().take(if self.tactic.seeks_work { HORIZON } else { 0 });
        let richest = ahead.min_by(|&a, &b| self.unlocks_us[b].total_cmp(&self.unlocks_us[a]));
        let mut choices = richest.into_iter().chain(within_reach);
        let (collective, step) = choices.find_map(|id| Some((id, self.step_toward(id)?)))?;
        (self.fits(collective) && self.fits(step)).then_some(step)
    }

    /// The first task on the way to `collective`, if that way has no stall and is shorter than the
    /// collective itself.
    fn step_toward(&self, collective: TaskId) -> Option<TaskId> {
        let (mut pending, mut way_us) = (BTreeSet::from([collective]), 0.0);
        for looks_left in (0..CHOICES).rev() {
            let id = pending.pop_last().filter(|&id| self.missing[id] <= looks_left)?;
            if id != collective {
                way_us += self.time_us(id);
                let is_blocked = self.work.tasks[id].is_collective() || self.clock.stalls_at(id);
                if is_blocked || way_us > self.time_us(collective) {
                    return None;
                }
            }
            let needs = self.work.tasks[id].needs.iter().rev();
            pending.extend(needs.filter(|&&need| !self.done[need]).take(self.missing[id]));
            if pending.is_empty() {
                return Some(id);
            }
        }
        None
    }

    fn time_us(&self, id: TaskId) -> f64 {
        self.work.with_followers(id).map(|id| self.work.tasks[id].price.time_us).sum()
    }

    fn fits(&self, id: TaskId) -> bool {
        self.budget.has_room(self.cursor, id)
    }

    fn run(&mut self, id: TaskId) {
        let task = &self.work.tasks[id];
        self.clock.run(id);
        self.budget.run(self.cursor, id);
        self.order.push(id);
        self.done[id] = true;
        match task.role {
            Role::Compute => _ = self.ready.remove(&(self.serves[id], id)),
            Role::Wait { .. } => {
                let place = self.waits.iter().position(|&wait| wait == id);
                place.and_then(|place| self.waits.remove(place));
            }
            Role::Collective { wait } => {
                self.unissued.remove(&id);
                self.waits.extend(wait);
            }
        }
        for &user in &task.users {
            self.missing[user] -= 1;
            if self.missing[user] == 0 && self.work.tasks[user].role == Role::Compute {
                self.ready.insert((self.serves[user], user));
            }
        }
    }
}
