//! Plays tasks on a compute stream and a communication stream. Knows nothing of how they were ordered.

use std::ops::Range;

use super::work::{Role, TaskId, Work};
use crate::cost::Cluster;
use crate::ir::{Graph, NodeId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    Compute,
    Communication,
}

/// One kernel or collective.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub nodes: Vec<NodeId>,
    pub stream: Stream,
    pub start_us: f64,
    pub end_us: f64,
}

/// A time in which the compute stream waits for `collective`.
#[derive(Clone, Debug)]
pub(crate) struct Stall {
    pub collective: NodeId,
    pub start_us: f64,
    pub end_us: f64,
}

/// The predicted course of one step on the busiest rank.
#[derive(Clone, Debug, Default)]
pub(crate) struct Timeline {
    /// In the order of issue. A wait has none.
    pub spans: Vec<Span>,
    pub stalls: Vec<Stall>,
    /// Times, in order, each with the bytes that are live from then on.
    pub memory: Vec<(f64, u64)>,
    pub end_us: f64,
}

pub(crate) fn timeline(graph: &Graph, cluster: &Cluster) -> Timeline {
    Timeline::of(&Work::new(graph, cluster))
}

impl Timeline {
    pub(super) fn of(work: &Work) -> Self {
        let (mut clock, mut memory) = (Clock::new(work), Memory::new(work));
        let mut timeline = Self { memory: vec![(0.0, memory.live as u64)], ..Self::default() };
        for (id, task) in work.tasks.iter().enumerate() {
            let issued_us = clock.now_us;
            let Range { start: start_us, end: end_us } = clock.run(id);
            let (stream, awaited) = match task.role {
                Role::Compute => (Some(Stream::Compute), None),
                Role::Collective { .. } => (Some(Stream::Communication), Some(id)),
                Role::Wait { collective } => (None, Some(collective)),
            };
            let span = |stream| Span { nodes: task.launch.nodes.clone(), stream, start_us, end_us };
            timeline.spans.extend(stream.map(span));
            if let Some(awaited) = awaited.filter(|_| clock.now_us > issued_us) {
                let collective = work.node(awaited);
                timeline.stalls.push(Stall {
                    collective,
                    start_us: issued_us,
                    end_us: clock.now_us,
                });
            }
            timeline.memory.push((issued_us, memory.run(id) as u64));
            timeline.memory.push((clock.now_us, memory.live as u64));
        }
        timeline.memory.dedup_by_key(|(_, bytes)| *bytes);
        Self { end_us: clock.now_us, ..timeline }
    }

    pub fn exposed_us(&self) -> f64 {
        self.stalls.iter().fold(0.0, |total, stall| total + (stall.end_us - stall.start_us))
    }

    pub fn peak_bytes(&self) -> u64 {
        self.memory.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0)
    }
}

/// How far each stream has come.
pub(super) struct Clock<'a> {
    work: &'a Work,
    /// On the compute stream, which issues everything.
    pub now_us: f64,
    /// When the communication stream has done all that it was given.
    pub drained_us: f64,
    ends_us: Vec<f64>,
}

impl<'a> Clock<'a> {
    pub fn new(work: &'a Work) -> Self {
        Self { work, now_us: 0.0, drained_us: 0.0, ends_us: vec![0.0; work.tasks.len()] }
    }

    /// How long the compute stream would stand idle at `id` now.
    pub fn stall_us(&self, id: TaskId) -> f64 {
        match self.work.tasks[id].role {
            Role::Wait { collective } => (self.ends_us[collective] - self.now_us).max(0.0),
            _ => 0.0,
        }
    }

    pub fn stalls_at(&self, id: TaskId) -> bool {
        self.stall_us(id) > 0.0
    }

    /// Issues `id`, and returns when it runs.
    pub fn run(&mut self, id: TaskId) -> Range<f64> {
        let task = &self.work.tasks[id];
        let start = match task.role {
            Role::Compute => self.now_us,
            Role::Collective { .. } => self.now_us.max(self.drained_us),
            Role::Wait { collective } => self.now_us.max(self.ends_us[collective]),
        };
        let end = start + task.price.time_us;
        self.ends_us[id] = end;
        if task.is_collective() {
            self.drained_us = end;
        }
        if let Role::Collective { wait: Some(_) } = task.role {
            self.now_us += self.work.interference * task.price.time_us;
        } else {
            self.now_us = end;
        }
        start..end
    }
}

/// The bytes that are live. A result exists from the moment that its task is issued.
pub(super) struct Memory<'a> {
    work: &'a Work,
    pub live: f64,
    /// For each temporary, how many of its holders are still to run.
    pub holders_left: Vec<usize>,
}

impl<'a> Memory<'a> {
    pub fn new(work: &'a Work) -> Self {
        let holders_left = work.temporaries.iter().map(|buffer| buffer.holders.len()).collect();
        Self { work, live: work.input_bytes, holders_left }
    }

    /// Runs `id`, and returns the bytes that are live meanwhile.
    pub fn run(&mut self, id: TaskId) -> f64 {
        let task = &self.work.tasks[id];
        self.live += task.allocates;
        let meanwhile = self.live;
        for &held in &task.holds {
            self.holders_left[held] -= 1;
            if self.holders_left[held] == 0 {
                self.live -= self.work.temporaries[held].bytes;
            }
        }
        meanwhile
    }
}
