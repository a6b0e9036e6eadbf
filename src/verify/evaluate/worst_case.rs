//! How far an operator's rounding can move its result, and whether it comes near the ends of its
//! dtype's range, in the worst order of its sums.
//!
//! PyTorch accumulates in f32 or f64 and rounds once. NCCL rounds at every hop.

use fastrand::Rng;

use super::Site;
use crate::ir::{Class, DType, Exactness, Op, Operator, ReduceOp};
use crate::verify::rounding::{epsilon, largest, least_normal};
use crate::verify::{Cell, Tensor, seed_of};

/// Within this factor of the largest float, a value counts as an overflow.
const HEADROOM: f64 = 8.0;

impl Site<'_> {
    /// Whether it adds or multiplies many floats, in an order that is not specified.
    pub(super) fn accumulates(&self) -> bool {
        let selects = || matches!(self.node.operator.reduce_op(), ReduceOp::Max | ReduceOp::Min);
        self.op().info().exactness == Exactness::Accumulates
            && self.dtype.is_float()
            && !(self.op().is(Class::Collective) && selects())
    }

    /// The dtype in which partial results are kept.
    fn accumulator(&self) -> DType {
        let widens = self.dtype.is_narrow() && !self.op().is(Class::Collective);
        if widens { DType::F32 } else { self.dtype }
    }

    fn rounds(&self, operands: &[&Tensor]) -> bool {
        self.dtype.is_float()
            && match self.op().info().exactness {
                Exactness::Exact => false,
                Exactness::Converts => !self.dtype.holds(operands[0].dtype),
                Exactness::Rounds => true,
                Exactness::Accumulates => self.accumulates(),
            }
    }

    /// The most error that accumulating adds to `total`, whose terms' magnitudes add up to `reach`.
    fn accumulation_error(&self, operands: &[&Tensor]) -> impl Fn(f64, f64) -> f64 {
        let (op, operator) = (self.op(), &self.node.operator);
        let steps = match op {
            _ if op.is(Class::Collective) => operator.group().peers(self.rank).len(),
            Op::Sum | Op::Prod => operator.dims().iter().map(|&d| operands[0].shape[d]).product(),
            Op::Cumsum => self.shape[self.dim()],
            Op::IndexAdd => operands[1].cells.len(),
            Op::Matmul | Op::Addmm => *operands[operands.len() - 2].shape.last().unwrap_or(&0),
            _ => unreachable!("`{}` needs its number of terms here", op.name()),
        } as f64;
        let is_ring = op.is(Class::Collective);
        let multiplies = op == Op::Prod || (is_ring && operator.reduce_op() == ReduceOp::Prod);
        let (unit, floor) = (epsilon(self.accumulator()), least_normal(self.accumulator()));
        move |total, reach| {
            let rounded = match (multiplies, is_ring) {
                (true, _) => steps * total,
                (false, true) => steps * reach / 2.0,
                // A kernel adds in blocks, so its error grows far more slowly than its length.
                (false, false) => 2.0 * reach + steps.sqrt() * total,
            };
            unit * (rounded + steps * floor)
        }
    }

    /// Moves each element by up to twice what its rounding can. `reach` is the result for the
    /// terms' magnitudes, if it accumulates.
    pub(super) fn perturb(
        &self,
        operands: &[&Tensor],
        cells: &mut [Cell],
        reach: Option<&[Cell]>,
        seed: u64,
    ) {
        if !self.rounds(operands) {
            return;
        }
        // Like elements round alike, and then their errors add up. Some runs must show that.
        let in_step = seed.is_multiple_of(4);
        let rank = if in_step { 0 } else { self.rank };
        let place = self.node.operands.iter().map(|id| id.0).chain([self.op() as usize, rank]);
        let mut random = Rng::with_seed(seed_of(place.map(|word| word as u64).chain([seed])));
        let mut draw = || 4.0 * random.f64() - 2.0;
        let (common, accumulated) = (draw(), reach.map(|_| self.accumulation_error(operands)));
        let (unit, floor) = (epsilon(self.dtype), least_normal(self.dtype));
        // The bound on Y - Y counts the rounding of each Y, though one run would round both alike.
        let is_own_difference = self.op() == Op::Sub && operands[0] == operands[1];
        let reach = if is_own_difference { Some(&operands[0].cells[..]) } else { reach };
        for (index, cell) in cells.iter_mut().enumerate() {
            let (x, reach) = (cell.real(), reach.map_or(0.0, |reach| reach[index].real().abs()));
            let error = unit * if is_own_difference { reach } else { x.abs() }.max(floor)
                + accumulated.as_ref().map_or(0.0, |error| error(x.abs(), reach));
            // Terms that cancel to within their error may give exactly 0, which no draw would hit.
            let vanishes = x.abs() <= error && seed % 4 == 1;
            if (x != 0.0 || reach != 0.0) && error.is_finite() {
                let moved = x + error * if in_step { common } else { draw() };
                *cell = if vanishes { 0.0 } else { moved }.into();
            }
        }
    }

    /// Whether the result or a partial one can overflow, or the whole result underflows.
    pub(super) fn leaves_range(
        &self,
        operands: &[&Tensor],
        cells: &[Cell],
        reach: Option<&[Cell]>,
    ) -> bool {
        if !self.rounds(operands) {
            return false;
        }
        // An infinity that was there before, as in a mask, is no overflow.
        let inherits = operands.iter().any(|x| x.numbers().any(f64::is_infinite));
        let greatest = |cells: &[Cell]| {
            let sizes = cells.iter().map(|cell| cell.real().abs());
            sizes.filter(|size| size.is_finite() || !inherits).fold(0.0, f64::max)
        };
        let (result, partial) = (greatest(cells), reach.map_or(0.0, greatest));
        // The product in an `addmm` is accumulated before it is scaled.
        let scale =
            if self.op() == Op::Addmm { self.number(Operator::alpha).real().abs() } else { 1.0 };
        HEADROOM * result > largest(self.dtype)
            || HEADROOM * partial / scale.min(1.0) > largest(self.accumulator())
            || (0.0 < result && result < least_normal(self.dtype))
    }
}
