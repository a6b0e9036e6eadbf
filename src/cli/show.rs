//! `commsat show`.

use super::input::Input;
use super::{Outcome, files};

pub(super) fn run(input: &Input) -> Outcome {
    Ok(files::print(&input.read()?.text())?)
}
