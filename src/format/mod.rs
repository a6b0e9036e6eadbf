//! Reads and writes graphs. Knows nothing of rules, costs or back ends, and opens no file itself.

mod aten;
mod fx;
mod job;
pub(crate) mod json;
mod load;
mod merge;
pub(crate) mod nccl_tests;
mod program;
mod pt2;
pub(crate) mod python;
pub(crate) mod text;
mod trace;
pub(crate) mod weights;

pub(crate) use load::{Files, load};
