//! Looks for a counterexample to a rule: first to its values, and then to its bound on rounding.

use fastrand::Rng;
use itertools::Itertools;

use super::coverage::Coverage;
use super::instance::{Instance, Obstacle};
use super::sampler::Sampler;
use super::trial::{Fault, Trial};
use super::work::{Effort, Work};
use crate::dsl::{Basis, Branch, Floats, Rule, RuleSet};
use crate::ir::DType;
use crate::verify::{Data, Inputs, Probe, Recipe, seed_of};

/// How often a probe is drawn before it is left out of a round.
const DRAWS_PER_PROBE: usize = 16;
/// A probe that has taken this much work is left out of further rounds.
const LARGEST_SHARE: Work = 4_000_000;
/// The most work that the trials of an instance get, unless that leaves too few of them. Small
/// instances get less, because many shapes find more than many sets of data.
const WORK_PER_PROBE: Work = 400_000;
const WORK_PER_INSTANCE: Work = 8000;
const LEAST_TRIALS: usize = 3;
/// Judging rounding can take hundreds of evaluations, so only lighter instances are judged.
const HEAVIEST_ROUNDED: Work = 400_000;
/// The error of a 16-bit sum that rounds at each hop shows only on many ranks.
const LONG_RINGS: [usize; 3] = [400, 160, 288];

#[derive(Clone)]
pub(super) struct Counterexample {
    pub instance: Instance,
    pub trial: Trial,
    pub inputs: Inputs,
    pub fault: Fault,
}

/// Why a rule did not pass.
pub(super) enum Finding {
    Refuted(Box<Counterexample>),
    /// No instance tested the rule. Holds what stopped the most promising one.
    Untested(Obstacle),
    Unreached(Box<Branch>),
}

pub(super) struct Search<'a> {
    pub rule: &'a Rule,
    pub sampler: Sampler<'a>,
    effort: Effort,
    coverage: Coverage<'a>,
    /// The recipes of the instances that were the first to reach a branch.
    pioneers: Vec<Recipe>,
    /// How many instances had something to compare, and passed.
    pub passed: usize,
    /// Where the rule is held to its bound on rounding error and range.
    pub floats: Floats,
    /// Whether the rule says, or some data has shown, that the bound fails from right to left.
    pub is_irreversible: bool,
}

impl<'a> Search<'a> {
    pub fn new(set: &'a RuleSet, rule: &'a Rule, effort: Effort, seed: u64) -> Self {
        let random = Rng::with_seed(seed_of(rule.name.bytes().map(u64::from).chain([seed])));
        Self {
            rule,
            sampler: Sampler::new(set, rule, random),
            effort,
            coverage: Coverage::of(rule),
            pioneers: vec![],
            passed: 0,
            floats: Floats::All,
            is_irreversible: rule.is_irreversible,
        }
    }

    pub fn run(&mut self) -> Result<(), Finding> {
        self.values()?;
        self.rounding().map(drop).map_err(Finding::Refuted)
    }

    /// Compares the sides on small instances, on probes, and in each branch.
    pub fn values(&mut self) -> Result<(), Finding> {
        let compared = (self.on_small_instances())
            .and_then(|()| self.on_probes())
            .and_then(|()| self.on_rare_instances());
        compared.map_err(Finding::Refuted)?;
        match self.coverage.missing() {
            _ if self.passed == 0 => Err(Finding::Untested(self.sampler.obstacle())),
            Some(branch) => Err(Finding::Unreached(Box::new(branch.clone()))),
            None => Ok(()),
        }
    }

    fn on_small_instances(&mut self) -> Result<(), Box<Counterexample>> {
        let end = self.sampler.spent + self.effort.small;
        while self.sampler.spent < end && self.passed < self.effort.instances {
            let recipe = self.sampler.recipe();
            if let Some(instance) = self.sampler.draw(recipe) {
                self.compare(&instance)?;
            }
        }
        Ok(())
    }

    /// Goes round the probes from the cheapest, and then gives each an equal share of more work.
    fn on_probes(&mut self) -> Result<(), Box<Counterexample>> {
        let probes = self.effort.affordable(&self.sampler.probes);
        let end = self.sampler.spent + self.effort.all_rounds;
        let mut shares = vec![0; probes.len()];
        for index in (0..probes.len()).cycle().take(self.effort.rounds * probes.len()) {
            if self.sampler.spent < end && shares[index] < LARGEST_SHARE {
                shares[index] += self.on_probe(probes[index])?;
            }
        }
        let end = self.sampler.spent + self.effort.probes;
        while let Some(index) = shares.iter().position_min().filter(|_| self.sampler.spent < end) {
            shares[index] += self.on_probe(probes[index])?;
        }
        Ok(())
    }

    /// Returns the work that it took.
    fn on_probe(&mut self, probe: Probe) -> Result<Work, Box<Counterexample>> {
        let start = self.sampler.spent;
        let found = (0..DRAWS_PER_PROBE).find_map(|_| {
            let recipe = self.sampler.recipe().with(probe);
            self.sampler.draw(recipe).filter(|x| !x.is_trivial() && x.shows(probe))
        });
        found.map_or(Ok(()), |instance| self.compare(&instance))?;
        Ok(self.sampler.spent - start)
    }

    /// Hunts for what the draws so far have missed: a branch, or enough instances of any kind.
    fn on_rare_instances(&mut self) -> Result<(), Box<Counterexample>> {
        let start = self.sampler.spent;
        while self.sampler.spent - start < self.effort.hunt {
            let is_late = self.passed > 0 && self.sampler.spent - start > 2 * self.effort.small;
            let has_enough = is_late || self.passed >= self.effort.least_instances;
            if has_enough && self.coverage.is_complete() {
                break;
            }
            let recipe = self.sampler.bold_recipe();
            let drawn = self.sampler.draw(recipe).filter(|x| !(x.is_trivial() && x.is_probed()));
            let Some(instance) = drawn else { continue };
            let is_cheap = instance.weight <= WORK_PER_PROBE || self.passed == 0;
            if (is_cheap && !has_enough) || !self.coverage.new_in(&instance).is_empty() {
                self.compare(&instance)?;
            }
        }
        // Few instances may take a branch by chance, so each gets some of its own.
        self.pioneers.clone().iter().try_for_each(|recipe| self.around(recipe))
    }

    /// Compares the sides on variations of `recipe`.
    pub fn around(&mut self, recipe: &Recipe) -> Result<(), Box<Counterexample>> {
        let end = self.sampler.spent + self.effort.variations;
        while self.sampler.spent < end {
            let varied = self.sampler.varied(recipe);
            if let Some(instance) = self.sampler.draw(varied) {
                self.compare(&instance)?;
            }
        }
        Ok(())
    }

    fn compare(&mut self, instance: &Instance) -> Result<(), Box<Counterexample>> {
        let work = if instance.is_probed() { WORK_PER_PROBE } else { WORK_PER_INSTANCE };
        let mut trials = Trial::of_values(self.rule, instance, &mut self.sampler.random);
        trials.truncate(LEAST_TRIALS.max((work / instance.weight.max(1)) as usize));
        let is_tested = self.test(instance, &trials)? && !instance.is_trivial();
        self.passed += usize::from(is_tested);
        // A branch may be meant for empty tensors, but an empty one tests no branch for large ones.
        if is_tested || (instance.is_trivial() && !instance.is_probed()) {
            let reached = self.coverage.new_in(instance);
            self.pioneers.extend((!reached.is_empty()).then(|| instance.recipe.clone()));
            self.coverage.mark(&reached);
        }
        Ok(())
    }

    /// Holds the rule to its bound in `self.floats`. Returns the floats in which it was tried.
    pub fn rounding(&mut self) -> Result<Floats, Box<Counterexample>> {
        let (mut tried, mut adds_hops) = (Floats::None, false);
        let trials = Trial::of_rounding(self.rule);
        let probes = Effort::LIGHT.affordable(&self.sampler.probes);
        let (start, mut pending) = (self.sampler.spent, self.pioneers.clone());
        let (mut judged, mut lightest) = (0, HEAVIEST_ROUNDED);
        while !trials.is_empty() && self.effort.goes_on_rounding(self.sampler.spent - start, judged)
        {
            let is_pioneer = !pending.is_empty();
            let recipe = pending.pop().unwrap_or_else(|| {
                let recipe = self.sampler.recipe();
                match self.sampler.random.choice(&probes) {
                    Some(&probe) if self.sampler.random.u8(..8) == 0 => recipe.with(probe),
                    _ => recipe,
                }
            });
            let Some(instance) = self.sampler.draw(recipe) else { continue };
            if instance.floats() <= self.floats {
                tried = tried.max(instance.floats());
                adds_hops |= instance.adds_hops();
            }
            if instance.is_trivial() || instance.weight > HEAVIEST_ROUNDED {
                continue;
            }
            // Most faults of rounding need the right data and no room, so light instances get most
            // of the work.
            lightest = lightest.min(instance.weight);
            if is_pioneer || self.sampler.random.u64(..=instance.weight) <= 3 * lightest {
                judged += usize::from(self.test(&instance, trials)?);
            }
        }
        if adds_hops {
            self.on_long_rings()?;
        }
        Ok(tried)
    }

    fn on_long_rings(&mut self) -> Result<(), Box<Counterexample>> {
        let end = self.sampler.spent + self.effort.rounding / 2;
        for ranks in LONG_RINGS.into_iter().cycle() {
            if self.sampler.spent >= end {
                break;
            }
            let recipe = self.sampler.recipe().with(Probe::DType(DType::BF16));
            let drawn = self.sampler.draw(recipe.with(Probe::Ranks(ranks)));
            if let Some(instance) = drawn.filter(|x| x.adds_hops() && x.weight <= HEAVIEST_ROUNDED)
            {
                self.test(&instance, &[Data::Greatest, Data::Scales].map(Trial::Accuracy))?;
            }
        }
        Ok(())
    }

    /// Runs `trials` until one fails. Otherwise says whether any had something to compare.
    pub fn test(
        &mut self,
        instance: &Instance,
        trials: &[Trial],
    ) -> Result<bool, Box<Counterexample>> {
        let mut compared = false;
        let trials = trials.iter().filter(|trial| trial.suits(instance, self.floats)).collect_vec();
        for &trial in trials.into_iter().flat_map(|x| std::iter::repeat_n(x, x.repeats(instance))) {
            self.sampler.spent += trial.evaluations() * instance.weight;
            let Some(inputs) = trial.inputs(instance, &mut self.sampler.random) else { continue };
            if !self.is_irreversible && self.rule.basis != Basis::Definition {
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
}
