//! Decides what runs together and prices the result. Knows nothing of rules or back ends.

mod estimate;
mod fuse;
mod verify;

pub(crate) use estimate::{Estimate, estimate};
pub(crate) use fuse::{Launch, launches};
pub(crate) use verify::{verify, verify_effects};
