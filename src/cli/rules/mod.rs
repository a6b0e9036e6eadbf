//! `commsat rules`.

mod check;
mod discover;
mod fmt;
mod list;
mod test;

use super::Outcome;
use crate::api::rules::{load, rule_files};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Prove rules, and look for counterexamples to them
    Check(check::Arguments),
    /// Run the tests in rule files and compare their plans with snapshots
    Test(test::Arguments),
    /// List rules with their numerics and what they do
    List(list::Arguments),
    /// Put rule files in the canonical layout
    Fmt(fmt::Arguments),
    /// Search for new rules, prove them and write them as a pack
    Discover(Box<discover::Arguments>),
}

pub(super) fn run(command: &Command) -> Outcome {
    match command {
        Command::Check(arguments) => check::run(arguments),
        Command::Test(arguments) => test::run(arguments),
        Command::List(arguments) => list::run(arguments),
        Command::Fmt(arguments) => fmt::run(arguments),
        Command::Discover(arguments) => discover::run(arguments),
    }
}
