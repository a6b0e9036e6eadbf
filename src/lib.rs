//! Rewrites the collectives of multi-GPU tensor programs by checked rules.
//!
//! ```no_run
//! use commsat::{Form, ImportOptions, Objective, Optimizer, Options, Program, Target};
//!
//! let mut options = Options::default();
//! options.objective = Objective::Bytes;
//! let job = Program::read(&["job".into()], &ImportOptions::default())?;
//! let found = Optimizer::new(&options, Target::pytorch())?.optimize(&job, false)?;
//! found.plan().save("plan.py".as_ref(), Form::Python)?;
//! # Ok::<(), commsat::Error>(())
//! ```

#[macro_use]
mod keyword;

mod api;
mod cli;
mod cost;
mod diagnostic;
mod discover;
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
mod prove;
mod report;
mod saturate;
mod schedule;
#[cfg(test)]
mod testing;
mod threads;
mod verify;

pub use api::{
    Failure, Form, ImportOptions, Optimization, Optimizer, Options, Plan, Prices, Program,
    optimize_with_costs,
};
pub use cli::run_command_line;
pub use cost::{CostModel, Objective, Operation, Target};
pub use diagnostic::Error;
pub use dsl::Numerics;
pub use optimize::{Capacity, Pass};

/// What only the Python package needs. It is built from the same source, so this need not be stable.
#[doc(hidden)]
pub mod python {
    pub use commsat_runtime::CacheEntry;

    pub use crate::api::{Matrices, OnCuda, Operators, RankPlan, TensorType, declared, live};
    pub use crate::cli::run_command;
    pub use crate::emit::torch::HELPERS;
}
