//! Rewrites the collectives of multi-GPU tensor programs by checked rules.

mod cli;
mod cost;
mod diagnostic;
mod dsl;
mod extract;
mod format;
mod ir;
mod lower;
mod lsp;
#[cfg(test)]
mod mutants;
mod pipeline;
mod report;
mod saturate;
mod schedule;
mod verify;

#[doc(hidden)]
pub use cli::embedded;
pub use cli::run_command_line;
pub use cost::{CostModel, Operation};
pub use diagnostic::Error;
pub use pipeline::{Plan, optimize_with_costs};
