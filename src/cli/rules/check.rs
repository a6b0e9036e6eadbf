//! `commsat rules check`.

use std::path::PathBuf;

use itertools::Itertools;

use crate::api::files;
use crate::api::rules::require_sound;
use crate::cli::Outcome;
use crate::dsl::Pack;
use crate::optimize::report_on;
use crate::report;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Rule files, or folders of them; the built-in packs if there are none
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Draws other instances
    #[arg(long, value_name = "N", default_value_t)]
    seed: u64,
    /// Print the verdicts as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let built_in = arguments.paths.is_empty();
    let set = super::load(&arguments.paths, built_in)?;
    let is_asked = |(i, pack): &(usize, &Pack)| pack.built_in == built_in || set.given.contains(i);
    let packs = set.packs.iter().enumerate().filter(is_asked).map(|(_, pack)| pack).collect_vec();
    let reports = report_on(&set, &packs, arguments.seed)?;
    files::print(&match arguments.json {
        true => format!("{:#}\n", report::check_json(&reports)),
        false => report::check_text(&reports),
    })?;
    require_sound(reports.into_iter().flat_map(|report| report.failures))
}
