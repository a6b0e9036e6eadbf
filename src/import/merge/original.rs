//! Merges the ranks' notes on the PyTorch call that a step came from.

use std::sync::Arc;

use itertools::Itertools;

use super::emit::Emitter;
use super::likeness::{Tuple, without_numbers};
use super::world::Guess;
use crate::ir::{Attr, Original};

impl Emitter<'_> {
    /// The call behind `steps`, if all ranks made the same one up to its sizes and constants.
    pub fn original(&self, steps: &Tuple) -> Option<Arc<Original>> {
        let each = self.traces.iter().zip(steps).map(|(trace, id)| trace[(*id)?].original.as_ref());
        let each: Vec<_> = each.collect::<Option<_>>()?;
        if each.iter().all_equal() {
            return Some(each[0].clone());
        }
        let args = each.iter().map(|call| Attr::List(call.args.clone())).collect_vec();
        let target = each.iter().map(|call| &call.target).all_equal_value().ok()?.clone();
        args.iter().map(without_numbers).all_equal_value().ok()?;
        // Guessing is safe here, because the call is emitted only if it matches the nodes.
        let args = self.world.spread(&args.iter().collect_vec(), None, &mut Guess::None);
        Some(Original { target, args: args.as_list()?.into() }.into())
    }
}
