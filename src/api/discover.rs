//! Searches for new rules, and shows how far the search has come.

use std::io::IsTerminal;
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Optimizer, Program, files};
use crate::diagnostic::{Diagnostic, Result};
use crate::discover::{ABOUT, Phase, Request, Written, discover};
use crate::report;

/// A log gets a line for this many steps, where a terminal gets a bar.
const STEPS_PER_LINE: usize = 100;

impl Optimizer {
    /// Fails if a new pack in the place of the file at `path` would lose somebody's work.
    pub(crate) fn may_replace_pack(&self, path: &Path) -> Result<()> {
        let old = files::read_text(path)?;
        let place = path.canonicalize().ok();
        let mut known = self.rules.packs.iter().filter(|pack| !pack.built_in);
        let why = if known.any(|pack| Path::new(&pack.source.name).canonicalize().ok() == place) {
            "its rules count as known, so the new pack would lack them"
        } else if old.text.is_empty() || old.text.starts_with(&format!("//! {ABOUT}")) {
            return Ok(());
        } else {
            "it is not the result of an earlier search"
        };
        let refusal = Diagnostic::error(format!("will not replace {}: {why}", path.display()));
        Err(refusal.help("give `-o` another file").into())
    }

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
