//! Shows how far a long search has come.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::optimize::Progress;

/// A quicker run shows nothing.
const PATIENCE: Duration = Duration::from_millis(500);

pub(super) fn on_terminal() -> Progress {
    let start = Instant::now();
    let style = ProgressStyle::with_template("searching {bar:30} {pos}/{len} regions");
    let bar = ProgressBar::no_length().with_style(style.expect("a fixed template"));
    let listener = move |done: usize, total: usize| {
        if done == total {
            bar.finish_and_clear();
        } else if start.elapsed() > PATIENCE {
            bar.reset();
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        }
    };
    Progress(std::io::stderr().is_terminal().then(|| Arc::new(listener) as _))
}
