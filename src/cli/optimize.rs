//! `commsat optimize`.

use std::path::{Path, PathBuf};

use super::files::{self, Staged};
use super::input::Input;
use super::search::Search;
use super::{Failure, Outcome};
use crate::diagnostic::{Error, Result};
use crate::emit::torch;
use crate::format::{self, json, text, weights};
use crate::ir::Graph;
use crate::optimize::{self, Verdict};
use crate::report;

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
    search: Search,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Form {
    /// The .graph text format
    Graph,
    /// The same graph as JSON
    Json,
    /// A module for PyTorch
    Python,
    /// A picture, for Graphviz
    Dot,
}

impl Form {
    pub fn of(path: &Path) -> Self {
        match path.extension().and_then(|suffix| suffix.to_str()) {
            Some("json") => Self::Json,
            Some("py") => Self::Python,
            Some("dot") => Self::Dot,
            _ => Self::Graph,
        }
    }
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let (rules, mut options) = arguments.search.load()?;
    let output = arguments.output.as_ref();
    let output = output.map(|path| (path, arguments.emit.unwrap_or_else(|| Form::of(path))));
    options.cluster.is_nccl_only = output.is_some_and(|(_, form)| form == Form::Python);
    let imported = arguments.input.import()?;
    let mut optimized = optimize::optimize(&imported.graph, &rules, &options)?;
    let bolder = imported.with_own_chunks.map(|graph| optimize::optimize(&graph, &rules, &options));
    if let Some(Ok(bolder)) = bolder {
        optimized.assumptions.push(report::forgone(&optimized, &bolder));
    }

    let verification = match arguments.verify.then(|| optimized.verify(&rules)).transpose()? {
        Some(Verdict::Differs(why)) => return Err(Failure::Check(why)),
        Some(Verdict::Agrees(verification)) => Some(verification),
        None => None,
    };

    let mut staged = Staged::default();
    if let Some((path, form)) = output {
        stage_plan(&mut staged, &optimized.plan, path, form)?;
    }
    if let Some(path) = &arguments.report {
        staged.add(
            path,
            format!("{:#}\n", report::json(&optimized, &options, verification)).as_bytes(),
        )?;
    }
    if let Some(path) = &arguments.html {
        staged.add(path, report::html(&optimized, &options).as_bytes())?;
    }
    if let Some(path) = &arguments.trace {
        staged.add(path, report::trace(&optimized, &options).to_string().as_bytes())?;
    }
    staged.commit()?;
    let summary = report::summary(&optimized, &options, verification);
    let Arguments { output, report, html, trace, .. } = arguments;
    match [output, report, html, trace].into_iter().flatten().any(|path| files::is_dash(path)) {
        true => eprint!("{summary}"),
        false => files::print(&summary)?,
    }
    Ok(())
}

pub(super) fn stage_plan(staged: &mut Staged, plan: &Graph, path: &Path, form: Form) -> Result<()> {
    if form == Form::Python {
        format::refuse_guesses(plan)?;
    }
    let has_weights = !plan.stored.is_empty() && form != Form::Dot;
    if has_weights && files::is_dash(path) {
        return Err(Error::new("the plan has stored weights, so it must be written to a file"));
    }
    let weights_file = has_weights
        .then(|| format!("{}.safetensors", path.file_name().unwrap_or_default().display()));
    if let Some(name) = &weights_file {
        staged.add(&path.with_file_name(name), &weights::serialize(plan)?)?;
    }
    let contents = match form {
        Form::Graph => text::print(plan, weights_file.as_deref()),
        Form::Json => json::print(plan, weights_file.as_deref()),
        Form::Python => torch::print(plan, weights_file.as_deref(), None)?,
        Form::Dot => report::dot(plan),
    };
    staged.add(path, contents.as_bytes())
}
