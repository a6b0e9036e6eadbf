//! The checks that no step sees memory before it is written, or while a collective holds it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{BufferId, Plan, Step, View, Work};
use crate::{Error, Result};

impl Plan {
    /// For each collective in order, the index of the step at which it is known to be done: its
    /// wait, or itself if it has none.
    pub fn completions(&self) -> Vec<usize> {
        let mut completions = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            match step.work {
                Work::Collective(_) => completions.push(index),
                Work::Wait(nth) => completions.get_mut(nth).into_iter().for_each(|at| *at = index),
                _ => {}
            }
        }
        completions
    }

    /// The plan's views must be known to lie inside their buffers.
    pub(super) fn check_order(&self) -> Result<()> {
        let mut order = Order { plan: self, written: BTreeMap::new(), in_flight: BTreeMap::new() };
        self.inputs.iter().for_each(|(_, view)| order.write(view));
        let mut completions = self.completions().into_iter().enumerate();
        for (index, step) in self.steps.iter().enumerate() {
            order.step(step).map_err(|why| Error::Plan(format!("`{}`: {why}", step.name)))?;
            if let Work::Collective(_) = step.work {
                order.in_flight.extend(
                    completions
                        .next()
                        .filter(|&(_, done)| done > index)
                        .map(|(nth, _)| (nth, step)),
                );
            }
        }
        self.outputs.iter().try_for_each(|(name, view)| {
            order.read(view).map_err(|why| Error::Plan(format!("`{name}`: {why}")))
        })
    }
}

struct Order<'a> {
    plan: &'a Plan,
    /// Holds the buffers with valid contents, by start offset. They never overlap.
    written: BTreeMap<usize, BufferId>,
    /// The collectives that have not been waited for, by their number.
    in_flight: BTreeMap<usize, &'a Step>,
}

impl Order<'_> {
    fn step(&mut self, step: &Step) -> std::result::Result<(), String> {
        if let Work::Wait(nth) = step.work {
            return self
                .in_flight
                .remove(&nth)
                .map(drop)
                .ok_or("it waits for no collective in flight".into());
        }
        let (reads, writes) = (step.work.reads(), step.work.writes());
        for held in self.in_flight.values() {
            let meet = |ours: &[&View], theirs: &[&View]| {
                ours.iter().any(|a| theirs.iter().any(|b| self.overlap(a, b)))
            };
            if meet(&reads, &held.work.writes()) {
                return Err(format!(
                    "it reads the result of `{}` before waiting for it",
                    held.name
                ));
            }
            if meet(&writes, &held.work.reads()) || meet(&writes, &held.work.writes()) {
                return Err(format!("it overwrites memory that `{}` still holds", held.name));
            }
        }
        reads.iter().try_for_each(|view| self.read(view))?;
        writes.iter().for_each(|view| self.write(view));
        Ok(())
    }

    fn read(&self, view: &View) -> std::result::Result<(), String> {
        let bytes = self.bytes(view);
        let there = view.is_empty() || self.written.get(&bytes.start) == Some(&view.buffer);
        there.then_some(()).ok_or("it reads a buffer that is not yet written, or was reused".into())
    }

    fn write(&mut self, view: &View) {
        let bytes = self.bytes(view);
        if bytes.is_empty() {
            return;
        }
        while let Some((&start, earlier)) = self.written.range(..bytes.end).next_back()
            && self.plan.buffers[earlier.0].end > bytes.start
        {
            self.written.remove(&start);
        }
        self.written.insert(bytes.start, view.buffer);
    }

    fn overlap(&self, a: &View, b: &View) -> bool {
        let (a, b) = (self.bytes(a), self.bytes(b));
        a.start < b.end && b.start < a.end
    }

    /// Returns a view's whole buffer, even if the view is empty: an empty reduction still writes.
    fn bytes(&self, view: &View) -> Range<usize> {
        self.plan.buffers.get(view.buffer.0).cloned().unwrap_or_default()
    }
}
