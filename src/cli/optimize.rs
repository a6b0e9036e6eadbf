//! `commsat optimize`.

use std::path::PathBuf;

use super::Outcome;
use super::files::{self, Staged};
use super::input::Input;
use crate::api::{Form, Optimizer, Options};
use crate::cost::Target;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    input: Input,
    /// Write the plan to this file; `-` is standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The form of the plan [default: as the file's suffix says, or else graph]
    #[arg(long, value_enum, requires = "output")]
    emit: Option<Form>,
    /// Write the figures to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write a web page with the graphs and their predicted timelines to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the predicted timelines to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Run the original and the plan on CPU ranks with random inputs, and compare them
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    options: Options,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let Arguments { input, output, emit, report, html, trace, verify, options } = arguments;
    let form = output.as_ref().map(|path| emit.unwrap_or_else(|| Form::of(path)));
    let target = if form == Some(Form::Python) { Target::pytorch() } else { Target::default() };
    let optimizer = Optimizer::new(options, target)?.with_progress_bar();
    let found = optimizer.optimize(&input.read()?, *verify)?;

    let mut staged = Staged::default();
    if let Some((path, form)) = output.as_ref().zip(form) {
        found.plan().stage(&mut staged, path, form)?;
    }
    if let Some(path) = report {
        staged.add(path, format!("{:#}\n", found.report()).as_bytes())?;
    }
    if let Some(path) = html {
        staged.add(path, found.html().as_bytes())?;
    }
    if let Some(path) = trace {
        staged.add(path, found.trace().as_bytes())?;
    }
    staged.commit()?;
    let summary = found.summary();
    match [output, report, html, trace].into_iter().flatten().any(|path| files::is_dash(path)) {
        true => eprint!("{summary}"),
        false => files::print(&summary)?,
    }
    Ok(())
}
