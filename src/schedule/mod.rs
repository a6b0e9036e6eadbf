//! Decides in which order a graph's launches run, and prices the result. Knows nothing of rules or
//! back ends.
//!
//! A schedule is a graph. Its order is the order of issue, and its waits say where the compute
//! stream meets the one communication stream.

mod bucket;
mod choose;
mod chunk;
mod cut;
mod estimate;
mod gain;
mod goal;
mod memory;
mod overlap;
mod pack;
mod peaks;
mod rebuild;
mod ring;
mod sites;
mod sweep;
#[cfg(test)]
mod tests;
mod timeline;
mod together;
mod verify;
mod work;

pub(crate) use choose::{Origin, Scheduled, schedule};
pub(crate) use estimate::{Estimate, estimate};
pub use goal::Pass;
pub(crate) use goal::{Goal, Passes, default_memory_limit};
pub(crate) use timeline::{Stream, timeline};
pub(crate) use together::pin;
pub(crate) use verify::{verify, verify_effects};
