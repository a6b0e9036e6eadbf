//! The CUDA and NCCL back end of commsat.
//!
//! `program` turns a plan into kernel source and a list of launches, with no GPU in sight. `api`
//! wraps NVIDIA's libraries, which are loaded at run time, and `executor` drives them. This crate
//! must not know how a plan was made, nor how the ranks were started.

#[allow(unsafe_code)]
mod api;
mod cache;
#[allow(unsafe_code)]
mod executor;
mod placement;
mod program;
mod survey;

pub use executor::Cuda;
pub use survey::{Library, Survey, compile};
