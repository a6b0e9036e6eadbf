//! Rewrites the collectives of multi-GPU tensor programs by checked rules.

mod cli;
mod diagnostic;
mod dsl;
mod format;
mod ir;
mod lower;
mod pipeline;
mod schedule;

pub use cli::run_command_line;
pub use diagnostic::Error;
