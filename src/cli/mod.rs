//! The command line, with a file for each command.

mod bench;
pub(crate) mod calibrate;
mod completions;
mod cost;
mod doctor;
mod examples;
mod explain;
mod input;
mod lsp;
mod optimize;
mod rules;
mod run;
mod show;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::api::{Failure, files};
use crate::execute::launch::INTERPRETER;

/// Rewrites the collectives of multi-GPU tensor programs by checked rules.
#[derive(Parser)]
#[command(name = "commsat", version, after_help = examples::GENERAL)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Rewrite a job's collectives, and print what changed and what it saves
    #[command(after_help = examples::OPTIMIZE)]
    Optimize(optimize::Arguments),
    /// Say which rules lead to the plan, and why each remaining collective stays
    #[command(after_help = examples::EXPLAIN)]
    Explain(explain::Arguments),
    /// Print a job as one graph, in the .graph text format
    #[command(after_help = examples::SHOW)]
    Show(input::Input),
    /// Execute a job as it stands, with no rewriting
    #[command(after_help = examples::RUN)]
    Run(run::Arguments),
    /// Time a job's optimized plan against the job itself
    #[command(after_help = examples::BENCH)]
    Bench(bench::Arguments),
    /// Check, test, list, format and discover rules
    #[command(subcommand, after_help = examples::RULES)]
    Rules(rules::Command),
    /// Estimate the time of one collective
    #[command(after_help = examples::COST)]
    Cost(cost::Arguments),
    /// Fit a cluster to the output of nccl-tests
    #[command(after_help = examples::CALIBRATE)]
    Calibrate(calibrate::Arguments),
    /// Say which GPUs and libraries were found
    Doctor(doctor::Arguments),
    /// Serve an editor that has rule files open, over the Language Server Protocol
    Lsp(lsp::Arguments),
    /// Print a script that completes commands and options in a shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions(completions::Arguments),
}

impl From<commsat_runtime::Error> for Failure {
    fn from(error: commsat_runtime::Error) -> Self {
        if error.is_bad_input() { Self::Input(error.into()) } else { Self::Check(error.into()) }
    }
}

type Outcome = Result<(), Failure>;

/// Runs the `commsat` command on this process's arguments.
pub fn run_command_line() -> ExitCode {
    dispatch(Arguments::parse()).into()
}

/// Runs the `commsat` command inside a Python `interpreter`, and returns its exit status.
pub fn run_command(interpreter: PathBuf, arguments: Vec<OsString>) -> u8 {
    INTERPRETER.get_or_init(|| interpreter);
    dispatch(Arguments::parse_from(arguments))
}

/// Runs a command and returns its exit status.
fn dispatch(arguments: Arguments) -> u8 {
    let outcome = match arguments.command {
        Command::Optimize(arguments) => optimize::run(&arguments),
        Command::Rules(command) => rules::run(&command),
        Command::Explain(arguments) => explain::run(&arguments),
        Command::Show(input) => show::run(&input),
        Command::Run(arguments) => run::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Cost(arguments) => cost::run(&arguments),
        Command::Calibrate(arguments) => calibrate::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Lsp(arguments) => lsp::run(&arguments),
        Command::Completions(arguments) => completions::run(&arguments),
    };
    let (error, status) = match outcome {
        Ok(()) => return 0,
        Err(Failure::Check(error)) => (error, 1),
        Err(Failure::Input(error)) => (error, 2),
    };
    eprintln!("{error}");
    status
}
