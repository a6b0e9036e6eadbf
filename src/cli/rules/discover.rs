//! `commsat rules discover`.

use std::path::PathBuf;

use super::test::write_snapshots;
use crate::api::files::{self, Staged};
use crate::api::{ImportOptions, Optimizer, Options, Program};
use crate::cli::Outcome;
use crate::cost::Target;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Search only for rules that improve this job, in any form that `optimize` reads
    #[arg(value_name = "INPUT")]
    input: Vec<PathBuf>,
    /// Write the pack to this file, and its tests' snapshots beside it; `-` is standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Examine at most this many left sides, the smallest first [default: all]
    #[arg(long, value_name = "N")]
    budget: Option<usize>,
    #[command(flatten)]
    import: ImportOptions,
    #[command(flatten)]
    options: Options,
}

pub(super) fn run(Arguments { input, output, budget, import, options }: &Arguments) -> Outcome {
    let optimizer = Optimizer::new(options, Target::default())?;
    let input = (!input.is_empty()).then(|| Program::read(input, import)).transpose()?;
    let is_file = !files::is_dash(output) && (output.is_file() || !output.exists());
    let replaces = is_file && output.exists();
    if replaces {
        optimizer.may_replace_pack(output)?;
    }
    if is_file || output.is_dir() {
        // A path that cannot be written should fail now, and not after the search.
        Staged::default().add(output, b"")?;
    }
    let (pack, summary) = optimizer.discover(input.as_ref(), budget.unwrap_or(usize::MAX))?;

    let mut staged = Staged::default();
    staged.add(output, pack.text.as_bytes())?;
    if is_file {
        write_snapshots(output, &pack.snapshots, replaces)?;
    }
    staged.commit()?;
    if files::is_dash(output) {
        eprint!("{summary}");
        return Ok(());
    }
    Ok(files::print(&summary)?)
}
