//! Tells rounding from a wrong result. Knows nothing of where the results came from.
//!
//! No fixed tolerance suits both a bf16 iteration and a sum that cancels. So where two results are
//! not plainly close, the graph is run again with its values shaken, to see how far they can move.

use itertools::{Itertools, izip};

use super::{Inputs, Precision, Rounding, Value, evaluate, rounding};
use crate::diagnostic::Result;
use crate::ir::Graph;

/// How often a graph is shaken before a difference is taken to be real.
const SHAKES: u64 = 8;
/// By what factor one error may exceed another of the same order.
const SAME_ORDER: f64 = 3.0;

/// How far a value is from a reference, over all ranks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Distance {
    /// The Euclidean distance between the floats that are finite in both.
    gap: f64,
    /// The norm of those floats in the reference.
    scale: f64,
    /// How many other elements differ: integers, bools, infinities and NaNs.
    pub mismatches: usize,
}

impl Distance {
    pub fn between(value: &Value, reference: &Value) -> Self {
        let mut distance = Self::default();
        for (tensor, reference) in value.iter().zip(reference) {
            distance.mismatches += usize::from(tensor.shape != reference.shape);
            for (&got, &wanted) in tensor.cells.iter().zip(&reference.cells) {
                if tensor.dtype.is_float() && got.real().is_finite() && wanted.real().is_finite() {
                    distance.gap = hypot(distance.gap, got.real() - wanted.real());
                    distance.scale = hypot(distance.scale, wanted.real());
                } else {
                    distance.mismatches += usize::from(!got.is_identical(wanted, tensor.dtype));
                }
            }
        }
        distance
    }

    pub fn relative(self) -> f64 {
        if self.gap == 0.0 { 0.0 } else { self.gap / self.scale }
    }

    /// Whether this is of the same order as `other`, or less.
    fn is_explained_by(self, other: Self) -> bool {
        self.gap <= SAME_ORDER * other.gap
            && self.mismatches as f64 <= SAME_ORDER * other.mismatches as f64
    }

    fn larger(self, other: Self) -> Self {
        let mismatches = self.mismatches.max(other.mismatches);
        Self { gap: self.gap.max(other.gap), mismatches, ..self }
    }

    /// A distance of `share` of the reference's norm.
    fn share(self, share: f64) -> Self {
        Self { gap: share * self.scale, mismatches: 0, ..self }
    }
}

/// The library's is slow, and is needed only where a square would leave the range of f64.
fn hypot(a: f64, b: f64) -> f64 {
    let square = a * a + b * b;
    if square.is_normal() || b == 0.0 && a == 0.0 { square.sqrt() } else { libm::hypot(a, b) }
}

/// A graph's results in f64.
pub(crate) struct Reference<'a> {
    graph: &'a Graph,
    inputs: &'a Inputs,
    precision: Precision,
    pub results: Vec<Value>,
}

impl<'a> Reference<'a> {
    pub fn new(graph: &'a Graph, inputs: &'a Inputs, precision: Precision) -> Result<Self> {
        Ok(Self { graph, inputs, precision, results: evaluate(graph, inputs, precision)? })
    }

    pub fn distances(&self, results: &[Value]) -> Vec<Distance> {
        izip!(results, &self.results).map(|(got, wanted)| Distance::between(got, wanted)).collect()
    }

    /// The first result in which the two graphs differ over the reals.
    pub fn first_unequal(&self, other: &Self) -> Option<usize> {
        let found = self.distances(&other.results);
        let allowed = found.iter().map(|distance| distance.share(1e-11)).collect();
        let shakes = (0..SHAKES).cartesian_product([self, other]);
        first_excess(&found, allowed, shakes.map(|(seed, side)| side.shaken(side.precision, seed)))
    }

    /// The first of the `candidate` results whose error is of a higher order than this graph's,
    /// which gave `own` when it was run in its dtypes. A relative error up to `forgiven` is none.
    pub fn first_inaccurate(
        &self,
        own: &[Value],
        candidate: &[Value],
        forgiven: f64,
    ) -> Option<usize> {
        let allowed = izip!(self.distances(own), own).map(|(error, value)| {
            error.larger(error.share(rounding::epsilon(value[0].dtype).max(forgiven / SAME_ORDER)))
        });
        let shakes = (0..SHAKES).map(|seed| self.shaken(Precision::Faithful, seed));
        first_excess(&self.distances(candidate), allowed.collect(), shakes)
    }

    /// How far shaking moves each result; nothing if it moves an index out of range.
    fn shaken(&self, precision: Precision, seed: u64) -> Vec<Distance> {
        let rounding = Rounding { precision, shaken: Some(super::seed_of([seed])) };
        self.distances(&evaluate(self.graph, self.inputs, rounding).unwrap_or_default())
    }
}

/// Draws on `shakes` only while some distance is not explained.
fn first_excess(
    found: &[Distance],
    mut allowed: Vec<Distance>,
    mut shakes: impl Iterator<Item = Vec<Distance>>,
) -> Option<usize> {
    loop {
        let excess = izip!(found, &allowed).position(|(found, &a)| !found.is_explained_by(a))?;
        let Some(moved) = shakes.next() else { return Some(excess) };
        izip!(&mut allowed, moved).for_each(|(allowed, moved)| *allowed = allowed.larger(moved));
    }
}
