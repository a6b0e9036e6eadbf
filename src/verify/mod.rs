//! Decides by experiment whether two programs mean the same: a plan and its original, or the two
//! sides of a rule.
//!
//! Must not know the e-graph, and shares no arithmetic with the back ends.

mod check;
mod compare;
mod edges;
mod evaluate;
mod generator;
mod hostile;
mod inputs;
mod rounding;
mod tensor;

#[cfg(test)]
pub(crate) use check::draft;
pub(crate) use check::{Held, check_proved_rule, check_rule, check_suspects, left_sides, survives};
pub(crate) use compare::{Distance, Reference};
pub(crate) use evaluate::{Inputs, Value, evaluate};
pub(crate) use generator::{Generator, Probe, Recipe, Scale};
pub(crate) use inputs::{Data, random_inputs};
pub(crate) use rounding::{Precision, Rounding};
pub(crate) use tensor::{Cell, Tensor};

/// A seed that depends on every word, and is the same on every machine.
fn seed_of(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, |seed, word| fastrand::Rng::with_seed(seed ^ word).u64(..))
}
