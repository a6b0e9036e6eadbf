//! `commsat rules list`.

use std::path::PathBuf;

use itertools::Itertools;

use crate::cli::{Outcome, files};
use crate::report;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Rule files, or folders of them [default: the built-in packs]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print a full reference in Markdown, with the text of each rule
    #[arg(long)]
    markdown: bool,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let built_in = arguments.paths.is_empty();
    let set = super::load(&arguments.paths, built_in)?;
    let asked = set.packs.iter().enumerate().filter(|(i, _)| built_in || set.given.contains(i));
    let packs = asked.map(|(_, pack)| pack).collect_vec();
    let render = if arguments.markdown { report::reference } else { report::catalogue };
    Ok(files::print(&render(&packs))?)
}
