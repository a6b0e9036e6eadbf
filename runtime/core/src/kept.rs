//! The values that a back end holds from one plan to the next. Must not know where they lie.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::plan::Plan;
use crate::{Error, Result};

/// By name, each value's length in bytes and the memory that holds it.
#[derive(Clone, Debug)]
pub struct Kept<Memory>(BTreeMap<String, (usize, Memory)>);

impl<Memory> Default for Kept<Memory> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Memory> Kept<Memory> {
    /// Frees the values that `plan` does not keep, and calls `fill` to restore each kept input.
    pub fn restore(
        &mut self,
        plan: &Plan,
        mut fill: impl FnMut(&Memory, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        self.0.retain(|name, _| plan.kept.contains(name));
        for (name, view) in plan.inputs.iter().filter(|(name, _)| plan.kept.contains(name)) {
            let place = plan.bytes_of(view);
            match self.0.get(name) {
                Some((len, memory)) if *len == place.len() => fill(memory, place)?,
                _ => return Err(Error::Plan(format!("no earlier plan kept `{name}`"))),
            }
        }
        Ok(())
    }

    /// Stores a `copy` of each output that `plan` keeps for the next plan.
    pub fn save(
        &mut self,
        plan: &Plan,
        copy: impl Fn(Range<usize>) -> Result<Memory>,
    ) -> Result<()> {
        for (name, view) in plan.outputs.iter().filter(|(name, _)| plan.kept.contains(name)) {
            let place = plan.bytes_of(view);
            self.0.insert(name.clone(), (place.len(), copy(place)?));
        }
        Ok(())
    }
}
