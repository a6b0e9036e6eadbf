//! Proves and tests the rules of a file. That can take seconds, so a thread of its own does it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::{io, thread};

use itertools::Itertools;

use crate::diagnostic::{Diagnostic, Source};
use crate::dsl::{Pack, RuleSet};
use crate::optimize::{RuleReport, RuleVerdict, report_on};
use crate::report::verdict_in_full;

/// A rule that is refuted or only tested, as a remark on its text.
pub(super) type Remark = (RuleVerdict, Diagnostic);

/// Starts the thread. It checks the given pack of each set that it is sent, and tells `done` the
/// pack's text and its remarks.
pub(super) fn start(
    done: impl Fn(Arc<Source>, Vec<Remark>) + Send + 'static,
) -> io::Result<Sender<RuleSet>> {
    let (sender, receiver) = channel::<RuleSet>();
    thread::Builder::new().spawn(move || {
        let mut pending = VecDeque::new();
        while let Some(set) = pending.pop_front().or_else(|| receiver.recv().ok()) {
            pending.extend(receiver.try_iter());
            let pack = own(&set);
            let is_outdated =
                pending.iter().any(|later| own(later).source.name == pack.source.name);
            if !is_outdated {
                done(
                    pack.source.clone(),
                    remarks(&report_on(&set, &[pack], 0).unwrap_or_default()),
                );
            }
        }
    })?;
    Ok(sender)
}

/// The verdict on the rule called `name` in the file `source`, if that has no mistake in the rule.
pub(super) fn on_rule(set: &RuleSet, source: &Source, name: &str) -> Option<String> {
    let mut pack = set.packs.iter().find(|pack| *pack.source == *source)?.clone();
    pack.rules.retain(|rule| rule.name == name);
    let report = report_on(set, &[&pack], 0).ok()?.pop()?;
    Some(match &report.verdict {
        RuleVerdict::Refuted(why) => format!("Verdict: refuted; {why}."),
        _ => format!("Verdict: {}.", verdict_in_full(&report)),
    })
}

fn own(set: &RuleSet) -> &Pack {
    &set.packs[set.given[0]]
}

fn remarks(reports: &[RuleReport]) -> Vec<Remark> {
    let remarks = reports.iter().flat_map(|report @ RuleReport { rule, verdict, .. }| {
        let mut problems = report.problems().cloned().collect_vec();
        if let (RuleVerdict::Tested(obstacle), false) = (verdict, rule.is_derived()) {
            let message = format!("rule `{}` is tested, but not proved: {obstacle}", rule.name);
            problems.push(Diagnostic::warning(message).at(&rule.source, rule.span.clone()));
        }
        problems.into_iter().map(|problem| (verdict.clone(), problem))
    });
    // A false property refutes many of its rules, and one counterexample is enough.
    let place = |x: &Diagnostic| x.labels.first().map(|label| label.span.clone());
    remarks.unique_by(|(_, problem)| (place(problem), problem.message.clone())).collect()
}
