//! Makes a counterexample small, and its numbers plain.

use std::sync::Arc;

use itertools::Itertools;

use super::instance::{Instance, elements};
use super::sampler::SCALES;
use super::search::{Counterexample, Search};
use super::trial::Trial;
use super::work::Work;
use crate::ir::{Attr, DType, Int, Replication};
use crate::verify::{Cell, Probe, Recipe, Scale, Tensor};

const SHRUNK_SCALES: [Scale; 4] = [
    Scale { ranks: 2, ndim: 1, size: 1 },
    Scale { ranks: 4, ndim: 1, size: 1 },
    SCALES[0],
    SCALES[1],
];
const BUDGET: Work = 10_000_000;

/// Each plain number that is tried runs the whole trial, so only small instances get them.
const HEAVIEST_SIMPLIFIED: Work = 10_000;
const MOST_ELEMENTS: usize = 64;

/// The plainest counterexample among `first`, its variations and those of small instances.
pub(super) fn shrink(search: &mut Search, first: Counterexample) -> Counterexample {
    let trials = Trial::all(search.rule).collect_vec();
    let (mut best, end) = (first, search.sampler.spent + BUDGET);
    for &scale in SHRUNK_SCALES.iter().cycle() {
        if search.sampler.spent >= end {
            break;
        }
        let random = &mut search.sampler.random;
        let recipe = match best.instance.recipe.clone() {
            _ if random.u8(..3) == 0 => Recipe::new(scale, random),
            mut known if known.probes.len() > random.usize(..2) && random.bool() => {
                let index = random.usize(..known.probes.len());
                let lesser = lesser(known.probes.remove(index), random);
                lesser.into_iter().fold(known, Recipe::with)
            }
            known => known.varied(scale, random),
        };
        let Some(instance) = search.sampler.draw(recipe).filter(|x| x.weight < BUDGET / 4) else {
            continue;
        };
        let rank = |trial| trials.iter().position(|&other| other == trial);
        let bound = complexity(&best.instance, rank(best.trial));
        // On a large instance, the other trials would use up the budget.
        let tried = if instance.is_probed() { &[best.trial][..] } else { &trials };
        if complexity(&instance, rank(tried[0])) < bound
            && let Err(found) = search.test(&instance, tried)
            && complexity(&found.instance, rank(found.trial)) < bound
        {
            best = *found;
        }
    }
    if best.instance.weight <= HEAVIEST_SIMPLIFIED {
        // One element's change can free another's.
        best.simplify_numbers();
        best.simplify_numbers();
    }
    best
}

/// A probe that goes less far, if there is one.
fn lesser(probe: Probe, random: &mut fastrand::Rng) -> Option<Probe> {
    let mut less = |n: i64| (n > 2).then(|| random.i64((n / 2).max(2)..n));
    match probe {
        Probe::Ranks(count) => less(count as i64).map(|count| Probe::Ranks(count as usize)),
        Probe::Dims(ndim) => less(ndim as i64).map(|ndim| Probe::Dims(ndim as usize)),
        Probe::Size(size) => less(size).map(Probe::Size),
        Probe::Number(number) => less(number).map(Probe::Number),
        Probe::Mesh | Probe::DType(_) => None,
    }
}

/// Orders counterexamples by how hard they are to read. `trial` is a place in [`Trial::all`].
fn complexity(instance: &Instance, trial: Option<usize>) -> impl Ord + use<> {
    let graph = &instance.whole;
    let tensors = graph.nodes().filter_map(|(_, node)| node.ty.tensor()).collect_vec();
    let sizes = tensors.iter().flat_map(|x| x.shape.iter()).collect_vec();
    let has_empty = sizes.iter().any(|size| size.somewhere_below(&Int::Const(1)));
    let odd_sizes = sizes.iter().filter(|size| size.as_const().is_none()).count();
    let replicas = graph.inputs().filter(|(_, x)| x.replication != Replication::Nowhere).count();
    let odd_dtypes = tensors.iter().filter(|x| x.dtype != DType::F32).count();
    let attrs = graph.nodes().flat_map(|(_, node)| node.operator.attrs());
    let odd_groups = attrs.filter_map(Attr::as_group).filter(|group| !group.is_world()).count();
    (
        (has_empty || instance.is_trivial(), instance.weight > HEAVIEST_SIMPLIFIED, trial),
        (graph.world_size(), odd_sizes, odd_dtypes),
        (elements(graph), sizes.len(), odd_groups, replicas),
    )
}

impl Counterexample {
    /// Replaces each input element by 0 or a small whole number, where the fault survives that.
    fn simplify_numbers(&mut self) {
        for name in self.inputs.keys().cloned().collect_vec() {
            for rank in 0..self.inputs[&name].len() {
                // Backwards, so that the numbers that matter are left at the front.
                for index in (0..self.inputs[&name][rank].cells.len().min(MOST_ELEMENTS)).rev() {
                    for plain in [0, 1, -1, 2] {
                        if self.try_number(&name, rank, index, plain) {
                            break;
                        }
                    }
                }
            }
        }
    }

    fn try_number(&mut self, name: &Arc<str>, rank: usize, index: usize, plain: i32) -> bool {
        let old = &self.inputs[name][rank];
        let cell = match old.dtype.integer_range() {
            None => Cell::from(f64::from(plain)),
            Some((low, high)) if (low..=high).contains(&plain.into()) => i128::from(plain).into(),
            Some(_) => return false,
        };
        let mut new = Tensor::clone(old);
        new.cells[index] = cell;
        // The ranks that share the tensor are those on which the input is replicated.
        let (new, mut inputs) = (Arc::new(new), self.inputs.clone());
        let replace = |x: &Arc<Tensor>| if Arc::ptr_eq(x, old) { &new } else { x }.clone();
        inputs.insert(name.clone(), self.inputs[name].iter().map(replace).collect());
        let Some(Err(fault)) = self.trial.run(&self.instance, &inputs) else {
            return false;
        };
        (self.inputs, self.fault) = (inputs, fault);
        true
    }
}
