//! `commsat rules`, and how every command finds rule files.

mod check;
mod fmt;
mod list;
mod test;

use std::fs;
use std::path::PathBuf;

use itertools::Itertools;

pub(super) use self::check::vet;
use super::Outcome;
use super::files::{self, read_text as read};
use crate::diagnostic::{Error, Result};
use crate::dsl::RuleSet;
use crate::format::text;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Look for counterexamples to rules
    Check(check::Arguments),
    /// Run the tests in rule files and compare their plans with snapshots
    Test(test::Arguments),
    /// List rules with their numerics and what they do
    List(list::Arguments),
    /// Put rule files in the canonical layout
    Fmt(fmt::Arguments),
}

pub(super) fn run(command: &Command) -> Outcome {
    match command {
        Command::Check(arguments) => check::run(arguments),
        Command::Test(arguments) => test::run(arguments),
        Command::List(arguments) => list::run(arguments),
        Command::Fmt(arguments) => fmt::run(arguments),
    }
}

/// The packs at `paths`, and the built-in ones if `built_in`. Prints their warnings.
pub(super) fn load(paths: &[PathBuf], built_in: bool) -> Result<RuleSet> {
    let set = RuleSet::load(&read, &rule_files(paths)?, built_in)?;
    set.warnings.iter().for_each(|warning| eprintln!("{warning}\n"));
    let own = set.packs.iter().filter(|pack| !pack.built_in);
    let graphs = own.flat_map(|pack| {
        pack.tests.iter().map(|test| text::parse_within(&pack.source, test.graph.clone()))
    });
    let mistakes = graphs.filter_map(Result::err).flat_map(|error| error.0).collect_vec();
    if mistakes.is_empty() { Ok(set) } else { Err(Error(mistakes)) }
}

/// `paths`, with each folder replaced by the `.rules` files in it.
fn rule_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let within = |path: &PathBuf| {
        if !path.is_dir() {
            return Ok(vec![path.clone()]);
        }
        let entries =
            fs::read_dir(path).and_then(|entries| entries.map_ok(|entry| entry.path()).collect());
        let mut found: Vec<PathBuf> = entries.map_err(|why| files::failed("read", path, &why))?;
        found.retain(|file| file.extension().is_some_and(|extension| extension == "rules"));
        found.sort();
        if found.is_empty() {
            Err(Error::new(format!("{} holds no .rules file", path.display())))
        } else {
            Ok(found)
        }
    };
    paths.iter().map(within).flatten_ok().collect()
}
