//! Finds the order of given tasks that takes the least time within a memory limit.

use itertools::Itertools;

use super::memory::{peak, profile};
use super::peaks::Peaks;
use super::sweep::{Tactic, sweep};
use super::timeline::Clock;
use super::work::{Role, TaskId, Work};
use super::{Pass, Passes};

/// Looking far ahead keeps the wire busy, but may delay a collective that is needed sooner.
const REACHES: [usize; 3] = [1, 4, 16];

/// How many tasks polishing may play in all.
const POLISH_BUDGET: usize = 100_000;

/// The order of `work` is kept unless another is faster.
pub(super) fn overlap(work: &Work, passes: Passes, limit: f64) -> Vec<TaskId> {
    let swept = tactics(passes).map(|tactic| sweep(work, tactic, limit));
    let mut order = (std::iter::once(work.ids().collect_vec()).chain(swept))
        .min_by_key(|order| (nanoseconds(work, order), peak(work, order.iter().copied()) as u64))
        .expect("the given order is one");
    if passes.has(Pass::Polish) {
        polish(work, &mut order, limit);
    }
    if passes.has(Pass::Sink) && !order.is_sorted() {
        with_slack(work, &order, limit)
    } else {
        order
    }
}

/// Work that fills one shadow may be missed in the next, or take the memory of a prefetch, so it is
/// also tried with less filling and with none.
fn tactics(passes: Passes) -> impl Iterator<Item = Tactic> {
    let reaches = if passes.has(Pass::Raise) { &REACHES[..] } else { &REACHES[..1] };
    let fillings =
        [(passes, passes.has(Pass::Fill)), (passes, false), (passes.without(Pass::Fill), false)];
    let all = fillings.into_iter().dedup().cartesian_product(reaches);
    let all = all.map(|((passes, is_thrifty), &reach)| Tactic {
        passes,
        reach,
        is_thrifty,
        seeks_work: false,
    });
    let seeking = Tactic { passes, reach: REACHES[1], is_thrifty: true, seeks_work: true };
    all.chain((passes.has(Pass::Raise) && passes.has(Pass::Fill)).then_some(seeking))
}

/// Whole, so that the rounding of a sum does not pass for a gain.
pub(super) fn nanoseconds(work: &Work, order: &[TaskId]) -> u64 {
    let mut clock = Clock::new(work);
    order.iter().for_each(|&id| _ = clock.run(id));
    (clock.now_us * 1e3).round() as u64
}

/// Moves one task at a time, with those that must move along, for as long as that saves time.
fn polish(work: &Work, order: &mut Vec<TaskId>, limit: f64) {
    let count = order.len();
    let moves = (1..count).flat_map(|length| (length..count).map(move |end| end - length..=end));
    let moves = moves.cartesian_product([Direction::Earlier, Direction::Later]);
    let (mut best, mut failures) = (nanoseconds(work, order), 0);
    let floor = (work.least_price().time_us * 1e3).round() as u64;
    for (tasks, direction) in moves.cycle().take(POLISH_BUDGET / count.max(1)) {
        if best <= floor || failures == count * (count - 1) {
            break;
        }
        let mut trial = order.clone();
        direction.move_across(work, &mut trial[tasks]);
        let time = nanoseconds(work, &trial);
        let keeps_pins = || trial.windows(2).all(|w| !work.tasks[w[1]].follows || w[0] + 1 == w[1]);
        failures += 1;
        if time < best && keeps_pins() && peak(work, trial.iter().copied()) <= limit {
            (*order, best, failures) = (trial, time, 0);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Earlier,
    Later,
}

impl Direction {
    /// Moves the task at one end of `tasks` toward the other, pushing what it cannot pass.
    fn move_across(self, work: &Work, tasks: &mut [TaskId]) {
        let is_earlier = self == Self::Earlier;
        let mut moves = vec![false; work.tasks.len()];
        for step in 0..tasks.len() {
            let id = tasks[if is_earlier { tasks.len() - 1 - step } else { step }];
            let pushers = if is_earlier { &work.tasks[id].users } else { &work.tasks[id].needs };
            moves[id] = step == 0 || pushers.iter().any(|&pusher| moves[pusher]);
        }
        tasks.sort_by_key(|&id| moves[id] != is_earlier);
    }
}

/// Sinks each wait on toward its first user, so that a collective that is slower than predicted
/// still does not stall. That may add to the peak what one collective holds, and no more.
fn with_slack(work: &Work, order: &[TaskId], limit: f64) -> Vec<TaskId> {
    let live = profile(work, order.iter().copied());
    let collectives = work.tasks.iter().filter(|task| task.is_collective());
    let largest =
        collectives.flat_map(|task| &task.holds).map(|&held| work.temporaries[held].bytes);
    let ceiling = limit.min(live.iter().copied().fold(0.0, f64::max) + largest.fold(0.0, f64::max));
    let (mut live, mut places) = (Peaks::new(&live), vec![0; order.len()]);
    order.iter().enumerate().for_each(|(place, &id)| places[id] = place);
    let mut targets = places.clone();
    for (place, &id) in order.iter().enumerate() {
        let task = &work.tasks[id];
        if task.follows || !matches!(task.role, Role::Wait { .. }) {
            continue;
        }
        let held = task.holds.iter().map(|&held| &work.temporaries[held]);
        // Each buffer now lives on from its last use, up to the wait's new place.
        let longer = held.map(|buffer| {
            let last_use = buffer.holders.iter().map(|&id| places[id]).fold(place, usize::max);
            (last_use + 1, buffer.bytes)
        });
        let longer = longer.collect_vec();
        let first_use = task.users.iter().map(|&user| places[user]).min().unwrap_or(order.len());
        longer.iter().for_each(|&(from, bytes)| live.add(from..first_use, bytes));
        let end = live.first_above(place + 1..first_use, ceiling);
        let is_gap = |&at: &usize| order.get(at).is_none_or(|&next| !work.tasks[next].follows);
        let end = (place + 1..=end.unwrap_or(first_use)).rfind(is_gap).unwrap_or(place + 1);
        longer.iter().for_each(|&(from, bytes)| live.add(from.max(end)..first_use, -bytes));
        targets[id] = end - 1;
    }
    // A wait that was sunk stands after the task whose place it shares.
    order.iter().copied().sorted_by_key(|&id| (targets[id], targets[id] != places[id])).collect()
}
