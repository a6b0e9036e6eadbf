//! `commsat show`.

use super::input::Input;
use super::{Outcome, files};
use crate::format::text;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    input: Input,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    Ok(files::print(&text::print(&arguments.input.load()?, None))?)
}
