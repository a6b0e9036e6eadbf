//! Decides what runs together and prices the result. Knows nothing of rules or back ends.

mod fuse;

pub(crate) use fuse::{Launch, launches};
