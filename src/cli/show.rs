//! `commsat show`.

use super::input::Input;
use super::{Outcome, files};

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    input: Input,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    Ok(files::print(&arguments.input.read()?.text())?)
}
