//! What is proved about the signs of symbolic integers. A value that a symbol had while the program
//! was traced proves nothing.

use std::collections::HashSet;

use super::build::{ONE, ZERO};
use crate::import::torch::program::Body;
use crate::ir::Int;

#[derive(Default)]
pub(super) struct Signs {
    /// The symbolic sizes of the program's tensors. Any other symbol may be negative.
    sizes: HashSet<Int>,
}

impl Signs {
    pub fn learn(&mut self, body: &Body) {
        let inputs = body.inputs.iter().map(|(_, recorded)| recorded);
        let recorded = inputs.chain(body.statements.iter().map(|statement| &statement.recorded));
        let sizes = recorded.filter_map(|value| value.layout()).flat_map(|x| x.ty.shape.iter());
        self.sizes.extend(sizes.filter(|size| matches!(size, Int::Symbolic(_))).cloned());
    }

    pub fn is_never_negative(&self, value: &Int) -> bool {
        value.is_never_negative(&|part| self.sizes.contains(part))
    }

    /// By how much `value` is less than 0.
    pub fn below_zero(&self, value: &Int) -> Int {
        if self.is_never_negative(value) { ZERO } else { (&ZERO - value).larger(&ZERO) }
    }

    /// The place in `size` elements of an `index` that counts from the end if it is negative.
    pub fn counted_from_start(&self, index: &Int, size: &Int) -> Int {
        match self.below_zero(index).smaller(&ONE) {
            ZERO => index.clone(),
            is_negative => index + &(size * &is_negative),
        }
    }
}
