//! `commsat explain`.

use super::input::Input;
use super::search::Search;
use super::{Outcome, files};
use crate::{optimize, report};

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    search: Search,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let (rules, options) = arguments.search.load()?;
    let optimized = optimize::rewrite(&arguments.input.load()?, &rules, &options)?;
    let reasons = optimize::explain(&optimized.plan, &rules, &options)?;
    Ok(files::print(&report::explanation(&optimized, &reasons))?)
}
