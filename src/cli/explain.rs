//! `commsat explain`.

use super::input::Input;
use super::{Outcome, files};
use crate::api::{Optimizer, Options};
use crate::cost::Target;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    options: Options,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let optimizer = Optimizer::new(&arguments.options, Target::default())?.with_progress_bar();
    Ok(files::print(&optimizer.explain(&arguments.input.read()?)?)?)
}
