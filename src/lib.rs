//! Rewrites the collectives of multi-GPU tensor programs by checked rules.

mod cli;
mod diagnostic;
mod format;
mod ir;
mod schedule;

pub use cli::run_command_line;
pub use diagnostic::Error;
