//! Rewrites the collectives of multi-GPU tensor programs by checked rules.

mod api;
mod cli;
mod cost;
mod diagnostic;
mod dsl;
mod emit;
mod execute;
mod extract;
mod format;
mod import;
mod ir;
mod lower;
mod lsp;
mod optimize;
mod report;
mod saturate;
mod schedule;
#[cfg(test)]
mod testing;
mod verify;

pub use api::{Plan, optimize_with_costs};
#[doc(hidden)]
pub use cli::embedded;
pub use cli::run_command_line;
pub use cost::{CostModel, Operation};
pub use diagnostic::Error;
