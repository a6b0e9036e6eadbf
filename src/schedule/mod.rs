//! Decides what runs together and prices the result. Knows nothing of rules or back ends.

mod estimate;
mod fuse;

pub(crate) use estimate::{Estimate, estimate};
pub(crate) use fuse::{Launch, launches};
