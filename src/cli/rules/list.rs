//! `commsat rules list`.

use std::path::PathBuf;

use itertools::Itertools;

use crate::cli::{Outcome, files};
use crate::diagnostic::Result;
use crate::dsl::{Pack, RuleSet};
use crate::optimize::{RuleVerdicts, by_proof, report_on};
use crate::report;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Rule files, or folders of them [default: the built-in packs]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print a full reference in Markdown, with the text and the verdict of each rule
    #[arg(long)]
    markdown: bool,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let built_in = arguments.paths.is_empty();
    let set = super::load(&arguments.paths, built_in)?;
    let asked = set.packs.iter().enumerate().filter(|(i, _)| built_in || set.given.contains(i));
    let packs = asked.map(|(_, pack)| pack).collect_vec();
    if !arguments.markdown {
        return Ok(files::print(&report::catalogue(&packs))?);
    }
    let judged = packs.into_iter().map(|pack| verdicts(&set, pack).map(|found| (pack, found)));
    Ok(files::print(&report::reference(&judged.collect::<Result<Vec<_>>>()?))?)
}

/// The built-in packs have passed the tester before they ship.
fn verdicts(set: &RuleSet, pack: &Pack) -> Result<RuleVerdicts> {
    if pack.built_in {
        return Ok(by_proof(set, pack.rules.iter(), |_| true));
    }
    let reports = report_on(set, &[pack], 0)?.into_iter();
    Ok(reports.map(|report| (report.rule.name.clone(), report.verdict)).collect())
}
