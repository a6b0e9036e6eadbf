//! The plan format of commsat, and its CPU back end.
//!
//! A [`plan::Plan`] is what one rank does. A [`Backend`] executes it, and reaches the other ranks
//! through [`Peers`]. This crate must not know how a plan was made: no graph, rule or cost.

#![forbid(unsafe_code)]

mod backend;
mod cache;
mod cpu;
mod dtype;
mod error;
pub mod folders;
mod fp8;
mod kept;
mod peers;
pub mod plan;
mod tensor;

pub use backend::{Backend, RunOutput};
pub use cache::CacheEntry;
pub use cpu::Cpu;
pub use dtype::{DType, Number};
pub use error::{Error, Result};
pub use kept::Kept;
pub use peers::{Message, Peers, on_threads};
pub use tensor::{Tensor, Tensors, from_safetensors, to_safetensors};
