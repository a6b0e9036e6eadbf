//! Searches for new rules, and shows how far the search has come.

use std::io::IsTerminal;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Optimizer, Program};
use crate::diagnostic::Result;
use crate::discover::{Phase, Request, Written, discover};
use crate::report;

/// A log gets a line for this many steps, where a terminal gets a bar.
const STEPS_PER_LINE: usize = 100;

impl Optimizer {
    /// A pack of the proved rules that this optimizer lacks, and a summary of it. At most `budget`
    /// left sides are examined. With an `input`, the pack has only rules that improve its plan.
    pub(crate) fn discover(
        &self,
        input: Option<&Program>,
        budget: usize,
    ) -> Result<(Written, String)> {
        let style = ProgressStyle::with_template("{msg} {bar:30} {pos}/{len}");
        let bar = ProgressBar::no_length().with_style(style.expect("a fixed template"));
        let bar = bar.with_finish(ProgressFinish::AndClear);
        let progress = |phase: Phase, done: usize, total: usize| {
            let doing = match phase {
                Phase::Examining => "examining left sides",
                Phase::Checking => "checking rules",
            };
            if std::io::stderr().is_terminal() {
                bar.set_message(doing);
                bar.set_length(total as u64);
                bar.set_position(done as u64);
            } else if done > 0 && done.is_multiple_of(STEPS_PER_LINE) {
                eprintln!("{doing}: {done} of {total}");
            }
        };
        let request =
            Request { known: &self.rules, options: &self.options, budget, progress: &progress };
        let found = discover(input.map(|input| &input.graph), request)?;
        Ok((found.written(report::gain)?, report::discovery(&found)))
    }
}
