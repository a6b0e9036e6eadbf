//! Reads and writes graphs. Knows nothing of rules, costs or back ends, and opens no file itself.

mod aten;
#[cfg(test)]
mod fuzz;
mod fx;
mod guess;
mod job;
pub(crate) mod json;
mod limits;
mod load;
mod merge;
mod mesh;
pub(crate) mod nccl_tests;
mod parallel;
mod program;
mod pt2;
pub(crate) mod python;
pub(crate) mod saved;
mod schema;
mod sizes;
pub(crate) mod text;
mod trace;
mod updates;
pub(crate) mod weights;

pub(crate) use guess::{accept_guesses, refuse_guesses};
pub(crate) use limits::{file_limit, more_than};
pub(crate) use load::{Files, Imported, Options, import, load};
pub(crate) use program::Selection;
pub(crate) use sizes::without_size_inputs;
