//! Pairs the ranks' collectives as they would pair at run time, or says why the job would hang.

use std::collections::{BTreeMap, HashMap};

use itertools::{EitherOrBoth, Itertools};

use super::likeness::{Outline, Tuple};
use crate::diagnostic::{Diagnostic, Result};
use crate::import::job::Job;
use crate::import::trace::{Event, Trace};
use crate::ir::{Attr, NodeId, Op};

/// The calls, one per rank of a group, that complete together.
struct Match {
    /// Each call, with the index of its trace.
    calls: Vec<(usize, NodeId)>,
    launched: usize,
    done: bool,
}

/// Orders the collectives and effects in a way that is valid on every rank. Calls on disjoint
/// groups may become one collective of the merged graph.
pub(super) fn pair(job: &Job, traces: &[Trace]) -> Result<Vec<Tuple>> {
    let matches = pair_calls(job, traces)?;
    let calls = matches
        .iter()
        .enumerate()
        .flat_map(|(m, matched)| matched.calls.iter().map(move |&c| (c, m)));
    let mut run = Run {
        traces,
        match_of: calls.collect(),
        matches,
        cursors: vec![0; traces.len()],
        pending: vec![vec![]; traces.len()],
    };
    let mut order = vec![];
    loop {
        (0..traces.len()).for_each(|trace| run.advance(trace));
        match run.complete_next() {
            Some(tuple) => order.push(tuple),
            None => return run.wait_cycle().map_or(Ok(order), |error| Err(error.into())),
        }
    }
}

/// Matches each rank's n-th call on a group with the other members' n-th. Effects have no group,
/// and must be the same on all ranks. An effect that contains a collective also counts as a call on
/// that collective's group.
fn pair_calls(job: &Job, traces: &[Trace]) -> Result<Vec<Match>> {
    let mut calls = BTreeMap::<Option<&str>, Vec<Vec<NodeId>>>::new();
    for (index, trace) in traces.iter().enumerate() {
        for event in &trace.events {
            if let Event::Launch(id) = *event {
                let inner = trace[id].inner_groups().into_iter().unique().map(Some);
                for group in inner.chain([trace[id].group()]) {
                    calls.entry(group).or_insert_with(|| vec![vec![]; traces.len()])[index]
                        .push(id);
                }
            }
        }
    }
    let mut matches = vec![];
    for (group, calls) in calls.iter().rev() {
        let inside =
            |trace: &Trace| group.is_none_or(|name| job.groups[name].contains(&trace.rank));
        let members = traces.iter().positions(inside).collect_vec();
        for (&a, &b) in members.iter().tuple_windows() {
            compare(*group, (&traces[a], &calls[a]), (&traces[b], &calls[b]))?;
        }
        let Some(&first) = members.first() else { continue };
        let own = calls[first].iter().positions(|&id| traces[first][id].group() == *group);
        matches.extend(own.map(|n| {
            let calls = members.iter().map(|&trace| (trace, calls[trace][n])).collect();
            Match { calls, launched: 0, done: false }
        }));
    }
    Ok(matches)
}

type Calls<'a> = (&'a Trace, &'a [NodeId]);

fn compare(group: Option<&str>, (a, a_calls): Calls, (b, b_calls): Calls) -> Result<()> {
    for (n, pair) in a_calls.iter().zip_longest(b_calls).enumerate() {
        let why = match pair {
            EitherOrBoth::Both(&x, &y) => match difference((a, x), (b, y)) {
                Some(what) => format!("differ in {what}"),
                None => continue,
            },
            _ => "make different numbers of calls".to_owned(),
        };
        let (ranks, number) = (format!("rank {} and rank {}", a.rank, b.rank), n + 1);
        let error = Diagnostic::error(match group {
            Some(name) => format!("call {number} on group '{name}' cannot meet: {ranks} {why}"),
            None => format!("one graph cannot hold call {number} with side effects: {ranks} {why}"),
        });
        let note = |trace: &Trace, calls: &[NodeId]| match calls.get(n) {
            Some(&id) => format!("rank {} calls {}", trace.rank, describe(trace, id)),
            None => format!("rank {} makes no such call in {}", trace.rank, trace.file),
        };
        return Err(error.note(note(a, a_calls)).note(note(b, b_calls)).into());
    }
    Ok(())
}

fn difference((a, x): (&Trace, NodeId), (b, y): (&Trace, NodeId)) -> Option<&'static str> {
    let (first, second) = (&a[x], &b[y]);
    if first.group().is_none() || second.group().is_none() {
        return (Outline::of(a, x) != Outline::of(b, y)).then_some("the operator or its arguments");
    }
    let (sent, other) = (a[first.operands[0]].ty.tensor()?, b[second.operands[0]].ty.tensor()?);
    let free_rows = usize::from(first.op == Op::AllToAllV);
    let mut sizes = sent.shape.iter().zip(&*other.shape).skip(free_rows);
    let differences = [
        (first.op != second.op, "the kind of collective"),
        (sent.dtype != other.dtype, "dtype"),
        (sent.ndim() != other.ndim() || sizes.any(|(a, b)| a.differs_from(b)), "shape"),
        (first.attr("op") != second.attr("op"), "the reduction"),
        (first.attr("root") != second.attr("root"), "the root"),
        (Outline::of(a, x) != Outline::of(b, y), "how they split the tensor"),
    ];
    differences.into_iter().find(|(differs, _)| *differs).map(|(_, what)| what)
}

fn describe(trace: &Trace, id: NodeId) -> String {
    let step = &trace[id];
    let name = step.attr("target").and_then(Attr::as_text).or(step.op.collective_kind());
    let operands = step.operands.iter().map(|&operand| trace[operand].ty.to_string());
    let attrs = step.named_attrs().filter(|(name, _)| ["op", "root", "group"].contains(name));
    let arguments = operands.chain(attrs.map(|(name, value)| format!("{name}={value}"))).join(", ");
    format!("{}({arguments}) as {}", name.unwrap_or(step.op.name()), trace.place(id))
}

/// Simulates the ranks until each one blocks or ends.
struct Run<'a> {
    traces: &'a [Trace],
    matches: Vec<Match>,
    match_of: HashMap<(usize, NodeId), usize>,
    /// Tracks each trace's next event, and the collectives that it has in flight.
    cursors: Vec<usize>,
    pending: Vec<Vec<usize>>,
}

impl Run<'_> {
    fn advance(&mut self, trace: usize) {
        while let Some(&event) = self.traces[trace].events.get(self.cursors[trace]) {
            let (Event::Launch(id) | Event::Wait(id)) = event;
            let matched = self.match_of[&(trace, id)];
            match event {
                Event::Wait(_) if !self.matches[matched].done => return,
                Event::Wait(_) => {}
                Event::Launch(_) => {
                    self.matches[matched].launched += 1;
                    self.pending[trace].push(matched);
                }
            }
            self.cursors[trace] += 1;
        }
    }

    /// Completes the first matched that all its ranks have launched, and others like it.
    fn complete_next(&mut self) -> Option<Tuple> {
        let (mut tuple, mut outline) = (vec![None; self.traces.len()], None);
        for trace in 0..self.traces.len() {
            for &index in &self.pending[trace] {
                if tuple[trace].is_some() {
                    break;
                }
                let matched = &mut self.matches[index];
                let free = || matched.calls.iter().all(|&(member, _)| tuple[member].is_none());
                if matched.launched < matched.calls.len() || !free() {
                    continue;
                }
                let (first, id) = matched.calls[0];
                let own = || Outline::of(&self.traces[first], id);
                if *outline.get_or_insert_with(own) == own() {
                    matched.calls.iter().for_each(|&(member, id)| tuple[member] = Some(id));
                    matched.done = true;
                }
            }
        }
        for pending in &mut self.pending {
            pending.retain(|&matched| !self.matches[matched].done);
        }
        outline.map(|_| tuple)
    }

    /// Reports the ranks that are deadlocked, if any rank has not ended.
    fn wait_cycle(&self) -> Option<Diagnostic> {
        let awaited = |trace: usize| match self.traces[trace].events.get(self.cursors[trace])? {
            Event::Launch(id) | Event::Wait(id) => Some(*id),
        };
        let mut trace = (0..self.traces.len()).find(|&trace| awaited(trace).is_some())?;
        let mut chain: Vec<(usize, NodeId)> = vec![];
        while chain.iter().all(|&(seen, _)| seen != trace) {
            let id = awaited(trace)?;
            chain.push((trace, id));
            let matched = self.match_of[&(trace, id)];
            let mut members = self.matches[matched].calls.iter().map(|&(member, _)| member);
            trace = members.find(|&member| !self.pending[member].contains(&matched))?;
        }
        let cycle = chain.into_iter().skip_while(|&(seen, _)| seen != trace).collect_vec();
        let rank = |trace: usize| format!("rank {}", self.traces[trace].rank);
        let ranks = cycle.iter().map(|&(trace, _)| rank(trace)).join(" and ");
        let mut error =
            Diagnostic::error(format!("the collectives cannot meet: {ranks} wait for one another"));
        for (&(trace, id), &(next, _)) in cycle.iter().circular_tuple_windows() {
            let call = describe(&self.traces[trace], id);
            error = error.note(format!("{} waits for {} at {call}", rank(trace), rank(next)));
        }
        Some(error)
    }
}
