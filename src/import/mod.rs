//! Reads a job's graphs and merges its ranks. Knows nothing of rules or costs, and opens no file.

mod job;
mod load;
mod merge;
mod mesh;
mod sizes;
pub(crate) mod torch;
pub(crate) mod trace;

pub(crate) use crate::format::Files;
pub(crate) use load::{Imported, Options, from_dumps, from_text, import, load};
pub(crate) use sizes::without_size_inputs;
pub(crate) use torch::program::Selection;
