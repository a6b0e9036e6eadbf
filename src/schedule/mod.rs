//! Decides what runs together and prices the result. Knows nothing of rules or back ends.

mod estimate;
mod fuse;
mod timeline;
mod verify;
mod work;

pub(crate) use estimate::{Estimate, estimate};
pub(crate) use fuse::{Launch, launches};
pub(crate) use timeline::{Span, Stall, Stream, Timeline, timeline};
pub(crate) use verify::{verify, verify_effects};
