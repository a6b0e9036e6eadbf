//! Looks for a counterexample to a rule, and makes it small.

use std::sync::Arc;

use fastrand::Rng;
use itertools::Itertools;

use super::instance::{Instance, Obstacle, elements};
use super::trial::{Fault, Trial};
use super::work::{self, Work};
use crate::dsl::{Basis, Floats, Head, Rule, RuleSet, Term};
use crate::ir::{Attr, DType, Int, Replication};
use crate::verify::{Cell, Data, Generator, Inputs, Scale, Tensor, seed_of};

/// Small instances are quick and find most faults; some faults need room.
const SCALES: [Scale; 4] = [
    Scale { ranks: 2, ndim: 2, size: 2 },
    Scale { ranks: 4, ndim: 2, size: 3 },
    Scale { ranks: 4, ndim: 4, size: 2 },
    Scale { ranks: 6, ndim: 3, size: 4 },
];
const SHRUNK_SCALES: [Scale; 4] = [
    Scale { ranks: 2, ndim: 1, size: 1 },
    Scale { ranks: 4, ndim: 1, size: 1 },
    SCALES[0],
    SCALES[1],
];
/// The error of a 16-bit sum that rounds at each hop shows only on many ranks.
const LONG_RING: Scale = Scale { ranks: 400, ndim: 2, size: 2 };
const LONG_RING_DRAWS: usize = 60;
const LONG_RING_ELEMENTS: i64 = 5000;

/// How many instances must pass, and how many more for each operator that a class stands for.
const INSTANCES: usize = 600;
const INSTANCES_PER_MEMBER: usize = 20;
/// A declaration makes many rules, which all test the same few claims.
const DERIVED_INSTANCES: usize = 60;
/// Some rules of a property fit no call of the operator, and are given up after this many misfits.
const PROPERTY_MISFITS: usize = 3000;
const DRAWS_PER_INSTANCE: usize = 20;
const DRAWS_TO_SHRINK: usize = 4000;
/// The work after which a rule has passed, and how many instances it needs in spite of that.
const BUDGET: Work = 10_000_000;
const LEAST_INSTANCES: usize = 20;

#[derive(Clone)]
pub(super) struct Counterexample {
    pub instance: Instance,
    pub trial: Trial,
    pub inputs: Inputs,
    pub fault: Fault,
}

pub(super) enum Finding {
    /// Holds the number of instances that passed, and the floats in which rounding was checked.
    Holds(usize, Floats),
    Refuted(Box<Counterexample>),
    /// No instance tested the rule. Holds what stopped the most promising one.
    Untested(Obstacle),
}

/// A stream of instances of one rule.
pub(super) struct Search<'a> {
    set: &'a RuleSet,
    rule: &'a Rule,
    trials: &'static [Trial],
    mentioned: Vec<Attr>,
    random: Rng,
    misfits: usize,
    spent: Work,
    /// Where the rule is held to its bound on rounding error and range.
    pub floats: Floats,
    /// Whether the rule says, or some data has shown, that the bound fails from right to left.
    pub is_irreversible: bool,
}

impl<'a> Search<'a> {
    pub fn new(set: &'a RuleSet, rule: &'a Rule, seed: u64) -> Self {
        let mut mentioned = vec![];
        let heads = rule.subterms().into_iter().filter_map(Term::application).map(|x| &x.head);
        let conditions = heads.flat_map(|head| match head {
            Head::Declared(declaration) => &declaration.conditions[..],
            Head::Op(_) | Head::Variable(_) => &[],
        });
        for term in conditions.flat_map(|guard| guard.condition.subterms()).chain(rule.subterms()) {
            if let Term::Constant(attr) = term {
                attr.walk(&mut |attr| mentioned.push(attr.clone()));
            }
        }
        let random = Rng::with_seed(seed_of(rule.name.bytes().map(u64::from).chain([seed])));
        let (trials, is_irreversible) = (Trial::all(rule), rule.is_irreversible);
        let floats = Floats::All;
        Self { set, rule, trials, mentioned, random, misfits: 0, spent: 0, floats, is_irreversible }
    }

    pub fn run(&mut self) -> Finding {
        let members: usize = self.rule.variables.iter().map(|v| v.members.len()).sum();
        let wanted = match self.rule.is_derived() {
            true => DERIVED_INSTANCES,
            false => INSTANCES + INSTANCES_PER_MEMBER * members,
        };
        let budget = self.spent + BUDGET * wanted as Work / INSTANCES as Work;
        let (mut passed, mut furthest) = (0, None);
        let (mut tried, mut adds_hops) = (Floats::None, false);
        for &scale in SCALES.iter().cycle().take(wanted * DRAWS_PER_INSTANCE) {
            if matches!(self.rule.basis, Basis::Property { .. }) && self.misfits > PROPERTY_MISFITS
            {
                break;
            }
            let instance = match self.draw(scale) {
                Ok(instance) => instance,
                Err(obstacle) => {
                    furthest = obstacle.or_later(furthest).into();
                    continue;
                }
            };
            match self.test(&instance, self.trials) {
                Err(counterexample) => return Finding::Refuted(counterexample),
                Ok(true) if !instance.is_trivial() => passed += 1,
                Ok(_) => furthest = Obstacle::Trivial.or_later(furthest).into(),
            }
            if instance.floats() <= self.floats {
                tried = tried.max(instance.floats());
                adds_hops |= instance.adds_hops();
            }
            if passed >= wanted || (self.spent >= budget && passed >= LEAST_INSTANCES) {
                break;
            }
        }
        if adds_hops && let Some(counterexample) = self.on_long_rings() {
            return Finding::Refuted(counterexample);
        }
        match furthest {
            Some(obstacle) if passed == 0 => Finding::Untested(obstacle),
            _ => Finding::Holds(passed, tried),
        }
    }

    fn on_long_rings(&mut self) -> Option<Box<Counterexample>> {
        let trial = Trial::Accuracy(Data::Scales);
        if !self.trials.contains(&trial) {
            return None;
        }
        (0..LONG_RING_DRAWS).find_map(|_| {
            let mut generator = Generator::new(self.random.fork(), LONG_RING, vec![]);
            generator.dtype = DType::BF16;
            let instance = Instance::draw(self.set, self.rule, &mut generator).ok()?;
            let is_small = elements(&instance.whole) <= LONG_RING_ELEMENTS;
            is_small.then(|| self.test(&instance, &[trial]).err())?
        })
    }

    /// Instances that are not trivial, as far as a bounded number of draws gives them.
    pub fn instances(&mut self) -> impl Iterator<Item = Instance> {
        let scales = SCALES.iter().cycle().take(INSTANCES * DRAWS_PER_INSTANCE);
        scales.filter_map(|&scale| self.draw(scale).ok()).filter(|found| !found.is_trivial())
    }

    /// The plainest counterexample among `first` and those of small instances, with plain numbers.
    pub fn shrink(&mut self, first: Counterexample) -> Counterexample {
        let (mut best, budget) = (first, self.spent + 2 * BUDGET);
        for &scale in SHRUNK_SCALES.iter().cycle().take(DRAWS_TO_SHRINK) {
            if self.spent >= budget {
                break;
            }
            let Ok(instance) = self.draw(scale) else { continue };
            let bound = self.complexity(&best.instance, best.trial);
            if self.complexity(&instance, self.trials[0]) < bound
                && let Err(found) = self.test(&instance, self.trials)
                && self.complexity(&found.instance, found.trial) < bound
            {
                best = *found;
            }
        }
        // One element's change can free another's.
        best.simplify_numbers();
        best.simplify_numbers();
        best
    }

    fn draw(&mut self, scale: Scale) -> Result<Instance, Obstacle> {
        let mut generator = Generator::new(self.random.fork(), scale, self.mentioned.clone());
        let instance = Instance::draw(self.set, self.rule, &mut generator);
        self.misfits += generator.misfits;
        let nodes = 3 * generator.misfits + self.rule.subterms().len();
        self.spent += work::to_draft(nodes, generator.world_size());
        instance
    }

    /// Runs `trials` until one fails. Otherwise says whether any had something to compare.
    fn test(&mut self, instance: &Instance, trials: &[Trial]) -> Result<bool, Box<Counterexample>> {
        let (mut compared, rule, floats) = (false, self.rule, self.floats);
        let trials = trials.iter().filter(|trial| trial.suits(instance, floats));
        for trial in trials.flat_map(|&trial| std::iter::repeat_n(trial, trial.repeats(instance))) {
            self.spent += trial.evaluations() * instance.weight;
            let Some(inputs) = trial.inputs(instance, &mut self.random) else { continue };
            if !self.is_irreversible && rule.basis != Basis::Definition {
                self.is_irreversible = trial.fails_backwards(instance, &inputs);
            }
            match trial.run(instance, &inputs) {
                None => {}
                Some(Ok(())) => compared = true,
                Some(Err(fault)) => {
                    let instance = instance.clone();
                    return Err(Box::new(Counterexample { instance, trial, inputs, fault }));
                }
            }
        }
        Ok(compared)
    }

    /// Orders counterexamples by how hard they are to read.
    fn complexity(&self, instance: &Instance, trial: Trial) -> impl Ord + use<> {
        let graph = &instance.whole;
        let tensors = graph.nodes().filter_map(|(_, node)| node.ty.tensor()).collect_vec();
        let sizes = tensors.iter().flat_map(|x| x.shape.iter()).collect_vec();
        let has_empty = sizes.iter().any(|size| size.somewhere_below(&Int::Const(1)));
        let odd_sizes = sizes.iter().filter(|size| size.as_const().is_none()).count();
        let replicas =
            graph.inputs().filter(|(_, x)| x.replication != Replication::Nowhere).count();
        let odd_dtypes = tensors.iter().filter(|x| x.dtype != DType::F32).count();
        let attrs = graph.nodes().flat_map(|(_, node)| node.operator.attrs());
        let odd_groups = attrs.filter_map(Attr::as_group).filter(|group| !group.is_world()).count();
        (
            has_empty || instance.is_trivial(),
            self.trials.iter().position(|&other| other == trial),
            (graph.world_size(), odd_sizes, odd_dtypes),
            (elements(graph), sizes.len(), odd_groups, replicas),
        )
    }
}

impl Counterexample {
    /// Replaces each input element by 0 or a small whole number, where the fault survives that.
    fn simplify_numbers(&mut self) {
        const MOST_ELEMENTS: usize = 64;
        // Each try runs the whole trial, so a large instance would take minutes.
        if self.instance.weight > BUDGET / 2000 {
            return;
        }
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
