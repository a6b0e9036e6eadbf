//! The CUDA and NCCL back end of commsat.
//!
//! `program` turns a plan into kernel source and a list of launches, with no GPU in sight. `api`
//! wraps NVIDIA's libraries, which are loaded at run time, and `loaded` drives them. This crate
//! must not know how a plan was made, nor how the ranks were started.

#[allow(unsafe_code)]
mod api;
mod compiler;
mod executor;
#[allow(unsafe_code)]
mod launcher;
#[allow(unsafe_code)]
mod loaded;
#[allow(unsafe_code)]
mod operators;
mod placement;
mod program;
#[allow(unsafe_code)]
mod resident;
mod survey;
mod symmetric_memory;
mod symmetric_product;
#[allow(unsafe_code)]
mod tune;

pub use executor::{Cuda, Settings};
pub use operators::{Members, Operators};
pub use resident::Resident;
pub use survey::{Library, Survey, compile};
