//! Tells rounding from a wrong result. Knows nothing of where the results came from.
//!
//! No fixed tolerance suits both a bf16 iteration and a sum that cancels. So where two results are
//! not plainly close, the graph is run again with its values perturbed, to see how far they can move.

use itertools::{Itertools, izip};

use super::{Inputs, Precision, Rounding, Value, evaluate, rounding};
use crate::diagnostic::Result;
use crate::ir::Graph;

/// How often a graph is perturbed before a difference is taken to be real.
const PERTURBATIONS: u64 = 8;
/// The same for rounding in the graph's own dtypes, where a plan comes nearer to what is allowed.
const FAITHFUL_PERTURBATIONS: u64 = 160;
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
    /// An allowance so large that every error is within it.
    const BOUNDLESS: Self = Self { gap: f64::INFINITY, scale: 0.0, mismatches: usize::MAX };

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

    /// Leaves out each result on whose way the graph overflows or underflows in its own dtypes.
    pub fn in_range(graph: &'a Graph, inputs: &'a Inputs) -> Result<Self> {
        let results = evaluate(graph, inputs, Rounding::in_range(Precision::Wide))?;
        Ok(Self { graph, inputs, precision: Precision::Wide, results })
    }

    pub fn distances(&self, results: &[Value]) -> Vec<Distance> {
        izip!(results, &self.results).map(|(got, wanted)| Distance::between(got, wanted)).collect()
    }

    /// The first result in which the two graphs differ over the reals.
    pub fn first_unequal(&self, other: &Self) -> Option<usize> {
        let found = self.distances(&other.results);
        let allowed = found.iter().map(|distance| distance.share(1e-11)).collect();
        let perturbations = (0..PERTURBATIONS).cartesian_product([self, other]);
        let moved = perturbations.map(|(seed, side)| side.perturbed(side.precision, seed));
        first_excess(&found, allowed, moved)
    }

    /// The first result of `plan` that breaks the promise of `reassociate`, with this graph's value
    /// and the plan's, where each operator rounds as PyTorch and NCCL do.
    pub fn first_beyond_bound(&self, plan: &Graph) -> Result<Option<(usize, Value, Value)>> {
        if self.results.iter().all(Value::is_empty) {
            return Ok(None);
        }
        let faithful = |graph| evaluate(graph, self.inputs, Precision::Faithful);
        let (own, mut candidate) = (faithful(self.graph)?, faithful(plan)?);
        // An index or a comparison may flip on any change of rounding, so only floats are bounded.
        for (candidate, own) in izip!(&mut candidate, &own).filter(|(_, x)| !x[0].dtype.is_float())
        {
            candidate.clone_from(own);
        }
        let index = self.first_inaccurate(&own, plan, &candidate, 0.0);
        Ok(index.map(|index| (index, own[index].clone(), candidate[index].clone())))
    }

    /// Finds a result of `plan` whose error is far above what this graph's own rounding explains.
    /// `own` and `candidate` are the two graphs' results in their real dtypes. A relative error of
    /// at most `forgiven` always passes.
    pub fn first_inaccurate(
        &self,
        own: &[Value],
        plan: &Graph,
        candidate: &[Value],
        forgiven: f64,
    ) -> Option<usize> {
        let allowed = izip!(self.distances(own), own).map(|(error, value)| {
            error.larger(error.share(rounding::epsilon(value[0].dtype).max(forgiven / SAME_ORDER)))
        });
        let perturb = |seed| self.perturbed(Precision::Faithful, seed);
        let excuses = std::iter::once_with(|| self.out_of_range(plan));
        let perturbations =
            (0..2).map(perturb).chain(excuses).chain((2..FAITHFUL_PERTURBATIONS).map(perturb));
        first_excess(&self.distances(candidate), allowed.collect(), perturbations)
    }

    /// Exempts a result if this graph overflows or underflows while computing it. If the graph stays
    /// in range only because a sum cancels, `plan` may leave the range too.
    fn out_of_range(&self, plan: &Graph) -> Vec<Distance> {
        let leaves = |graph, precision| {
            let results = evaluate(graph, self.inputs, Rounding::in_range(precision));
            results.unwrap_or_default().iter().map(Value::is_empty).collect_vec()
        };
        let own = leaves(self.graph, Precision::Wide);
        let at_worst = leaves(self.graph, Precision::Uncancelled);
        let planned = leaves(plan, Precision::Wide);
        let excuse = |index| {
            let holds = |verdicts: &[bool]| verdicts.get(index) == Some(&true);
            let is_excused = holds(&own) || (holds(&at_worst) && holds(&planned));
            if is_excused { Distance::BOUNDLESS } else { Distance::default() }
        };
        (0..self.results.len()).map(excuse).collect()
    }

    /// How far perturbing moves each result; nothing if it moves an index out of range.
    fn perturbed(&self, precision: Precision, seed: u64) -> Vec<Distance> {
        let rounding = Rounding { perturbed: Some(super::seed_of([seed])), ..precision.into() };
        self.distances(&evaluate(self.graph, self.inputs, rounding).unwrap_or_default())
    }
}

/// Draws on `perturbations` only while some distance is not explained.
fn first_excess(
    found: &[Distance],
    mut allowed: Vec<Distance>,
    mut perturbations: impl Iterator<Item = Vec<Distance>>,
) -> Option<usize> {
    loop {
        let excess = izip!(found, &allowed).position(|(found, &a)| !found.is_explained_by(a))?;
        let Some(moved) = perturbations.next() else { return Some(excess) };
        izip!(&mut allowed, moved).for_each(|(allowed, moved)| *allowed = allowed.larger(moved));
    }
}
