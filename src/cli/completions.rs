//! `commsat completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Outcome, files};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The shell that will read the script
    shell: Shell,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let (mut command, mut script) = (super::Arguments::command(), vec![]);
    clap_complete::generate(arguments.shell, &mut command, "commsat", &mut script);
    Ok(files::print(&String::from_utf8_lossy(&script))?)
}
