//! Tries buckets, pipelines and orders for equal graphs, and keeps the cheapest that fits in memory.

use bytesize::ByteSize;

use super::bucket::bucketings;
use super::memory::{lean_order, peak};
use super::overlap::overlap;
use super::rebuild::{in_order, with_waits};
use super::ring::with_rings;
use super::sites::chunkings;
use super::work::{TaskId, Work};
use super::{Estimate, Goal, Pass, estimate};
use crate::cost::{Objective, Price};
use crate::diagnostic::{Diagnostic, Result};
use crate::ir::Graph;

const ATTEMPTS: usize = 3;

/// Chunks multiply the launches, whose cost on the host is not priced, so they must win clearly.
const PIPELINE_MARGIN: f64 = 1.02;

pub(crate) struct Scheduled {
    pub graph: Graph,
    pub estimate: Estimate,
    pub origin: Origin,
}

/// How a schedule came about.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    /// The index of the rewritten graph that it is of; `None` for the given one.
    pub candidate: Option<usize>,
    /// Whether its buckets or pipelines may change the rounding.
    pub rounds: bool,
}

impl Origin {
    pub fn of(candidate: Option<usize>) -> Self {
        Self { candidate, rounds: false }
    }
}

/// The best schedule of `given` or of one of `rewritten`, equal graphs with no waits. It is `given`
/// as it stands unless another is cheaper or that one does not fit. None may have dead nodes.
pub(crate) fn schedule(given: &Graph, rewritten: &[&Graph], goal: &Goal) -> Result<Scheduled> {
    let mut contest = Contest { goal, best: None, least_peak: u64::MAX, margin: 1.0 };
    contest.enter(given.clone(), Origin::default());
    for (index, graph) in rewritten.iter().enumerate() {
        contest.vary(graph, Origin::of(Some(index)));
    }
    // Rules are chosen with no view of overlap or memory, so the given graph may still win.
    contest.vary(&given.without_waits(), Origin::default());

    let Contest { best, least_peak, .. } = contest;
    best.ok_or_else(|| {
        let [limit, least] = [goal.memory_limit, least_peak].map(ByteSize);
        Diagnostic::error(format!("no plan was found within the memory limit of {limit}"))
            .help(format!("the least that can be met is {least}: `--memory-limit {least_peak}`"))
            .into()
    })
}

struct Contest<'a> {
    goal: &'a Goal<'a>,
    best: Option<Scheduled>,
    /// Among all entries, whether or not they fit.
    least_peak: u64,
    /// The factor by which the next entry must be faster than the best.
    margin: f64,
}

impl Contest<'_> {
    /// Enters `graph` as it is, in buckets, and the best of those in pipelines.
    fn vary(&mut self, graph: &Graph, origin: Origin) {
        let Goal { cluster, objective, passes, may_round, .. } = *self.goal;
        let work = Work::new(graph, cluster);
        // Neither buckets nor chunks save arithmetic or bytes.
        let floor = Price { time_us: work.busy_us(false), collectives: 0, ..work.least_price() };
        if !self.would_win(floor) {
            return;
        }
        self.order(graph, &work, origin);

        let mut best_bucketed = None;
        if passes.has(Pass::Bucket) {
            for (bucketed, rounds) in bucketings(graph, &work, self.goal) {
                if self.order(
                    &bucketed,
                    &Work::new(&bucketed, cluster),
                    Origin { rounds, ..origin },
                ) {
                    best_bucketed = Some(bucketed);
                }
            }
        }
        // A product of another shape may be summed in another order.
        let may_cut = passes.has(Pass::Pipeline) && may_round && objective == Objective::Time;
        self.margin = PIPELINE_MARGIN;
        if may_cut && self.would_win(floor) {
            let chunked = chunkings(best_bucketed.as_ref().unwrap_or(graph), self.goal);
            for cut in chunked.chain(with_rings(graph)) {
                self.order(&cut, &Work::new(&cut, cluster), Origin { rounds: true, ..origin });
            }
        }
        self.margin = 1.0;
    }

    /// Enters `graph` in the best order that fits, and says whether that leads.
    fn order(&mut self, graph: &Graph, work: &Work, origin: Origin) -> bool {
        if !self.would_win(work.least_price()) {
            return false;
        }
        let limit = self.goal.memory_limit as f64;
        let own_peak = peak(work, work.ids());
        self.least_peak = self.least_peak.min(own_peak as u64);
        let start = match own_peak <= limit {
            true => graph.clone(),
            false => reordered(graph, work, &lean_order(work)),
        };
        let awaited = with_waits(&start);
        let leads_as_it_is = self.enter(start, origin);
        self.enter_overlapped(&awaited, origin) || leads_as_it_is
    }

    /// Fusion follows the order, so a graph may need more memory than its order of launches did.
    /// It is then ordered again with that much less.
    fn enter_overlapped(&mut self, awaited: &Graph, origin: Origin) -> bool {
        let Goal { cluster, passes, memory_limit, .. } = *self.goal;
        let work = Work::new(awaited, cluster);
        let (least, mut room) = (peak(&work, work.ids()), memory_limit as f64);
        for _ in 0..ATTEMPTS {
            let order = (least <= room).then(|| overlap(&work, passes, room));
            let Some(order) = order.filter(|order| !order.is_sorted()) else { break };
            let graph = reordered(awaited, &work, &order);
            let estimate = estimate(&graph, cluster);
            match estimate.peak_bytes.saturating_sub(memory_limit) {
                0 => return self.judge(Scheduled { graph, estimate, origin }),
                excess => room = least.max(room - excess as f64),
            }
        }
        false
    }

    fn enter(&mut self, graph: Graph, origin: Origin) -> bool {
        self.judge(Scheduled { estimate: estimate(&graph, self.goal.cluster), graph, origin })
    }

    fn judge(&mut self, entry: Scheduled) -> bool {
        let (peak, price) = (entry.estimate.peak_bytes, entry.estimate.price());
        self.least_peak = self.least_peak.min(peak);
        let leads = peak <= self.goal.memory_limit && self.would_win(price);
        if leads {
            self.best = Some(entry);
        }
        leads
    }

    fn would_win(&self, price: Price) -> bool {
        let score = |price| self.goal.objective.score(price);
        let price = Price { time_us: price.time_us * self.margin, ..price };
        self.best.as_ref().is_none_or(|best| score(price) < score(best.estimate.price()))
    }
}

fn reordered(graph: &Graph, work: &Work, order: &[TaskId]) -> Graph {
    in_order(graph, order.iter().map(|&id| &work.tasks[id].launch))
}
