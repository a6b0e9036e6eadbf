//! Draws instances of a rule, and learns from each draw where to look next.

use fastrand::Rng;

use super::instance::{Instance, Obstacle};
use super::probes::{constants, extent, probes};
use super::work::{self, Work};
use crate::dsl::{Rule, RuleSet, Term};
use crate::ir::Attr;
use crate::verify::{Generator, Probe, Recipe, Scale};

/// Small instances are quick and find most faults; some faults need room.
pub(super) const SCALES: [Scale; 5] = [
    Scale { ranks: 2, ndim: 2, size: 2 },
    Scale { ranks: 4, ndim: 2, size: 3 },
    Scale { ranks: 4, ndim: 4, size: 2 },
    Scale { ranks: 6, ndim: 3, size: 4 },
    Scale { ranks: 3, ndim: 1, size: 16 },
];

/// What an instance may weigh for each of the rule's operators: without a probe, and for each
/// element that a probe adds.
const WEIGHT_PER_OPERATOR: Work = 5000;
const WEIGHT_PER_ELEMENT: Work = 10;
const HEAVIEST: Work = 40_000_000;

pub(super) struct Sampler<'a> {
    set: &'a RuleSet,
    rule: &'a Rule,
    constants: Vec<Attr>,
    operators: usize,
    pub probes: Vec<Probe>,
    /// The probes that go exactly to a constant of the rule.
    named: Vec<Probe>,
    pub random: Rng,
    /// The work of the whole check so far.
    pub spent: Work,
    /// The recipes that gave an instance: those without a probe, if there are any.
    fruitful: Vec<Recipe>,
    /// What stopped the draw that got furthest.
    obstacle: Option<Obstacle>,
    /// The same among the draws that were refused, with the latest recipe that got as far. An empty
    /// tensor meets many guards, but is no step towards one that has elements.
    nearest: Option<(Obstacle, Recipe)>,
}

impl<'a> Sampler<'a> {
    pub fn new(set: &'a RuleSet, rule: &'a Rule, random: Rng) -> Self {
        let constants = constants(rule);
        let probes = probes(rule, &constants);
        let is_named = |probe: &&Probe| match **probe {
            Probe::Size(n) | Probe::Number(n) => constants.contains(&n.into()),
            Probe::Ranks(n) | Probe::Dims(n) => constants.contains(&n.into()),
            Probe::Mesh | Probe::DType(_) => false,
        };
        let named = probes.iter().filter(is_named).copied().collect();
        let calls = rule.subterms().into_iter().filter_map(Term::application);
        let operators = 2 + calls.map(work::operators_in).sum::<usize>();
        let (spent, fruitful, obstacle, nearest) = Default::default();
        Self {
            set,
            rule,
            constants,
            operators,
            probes,
            named,
            random,
            spent,
            fruitful,
            obstacle,
            nearest,
        }
    }

    /// What stopped the most promising draw.
    pub fn obstacle(&self) -> Obstacle {
        self.obstacle.clone().filter(|_| self.fruitful.is_empty()).unwrap_or(Obstacle::Trivial)
    }

    /// A new recipe, or a variation on one that did well.
    pub fn recipe(&mut self) -> Recipe {
        let scale = self.scale();
        let nearest = self.nearest.as_ref().map(|(_, recipe)| recipe);
        match self.random.choice(&self.fruitful).or(nearest) {
            Some(known) if self.random.u8(..3) > 0 => known.clone().varied(scale, &mut self.random),
            _ => Recipe::new(scale, &mut self.random),
        }
    }

    /// The same with up to three probes, for conditions that no small instance meets.
    pub fn bold_recipe(&mut self) -> Recipe {
        let mut recipe = self.recipe();
        for _ in 0..[0, 0, 0, 1, 1, 1, 2, 3][self.random.usize(..8)] {
            // A condition is most often met at the very numbers that it names.
            let named = self.random.choice(&self.named).filter(|_| self.random.u8(..3) > 0);
            let probe = named.or_else(|| self.random.choice(&self.probes));
            recipe = probe.copied().into_iter().fold(recipe, Recipe::with);
        }
        recipe
    }

    pub fn varied(&mut self, recipe: &Recipe) -> Recipe {
        recipe.clone().varied(self.scale(), &mut self.random)
    }

    pub fn draw(&mut self, recipe: Recipe) -> Option<Instance> {
        let mut generator = Generator::following(&recipe, self.constants.clone());
        let heaviest = self.heaviest(&recipe);
        let drawn = Instance::draw(self.set, self.rule, (&recipe, &mut generator), heaviest);
        self.spent += work::to_draft(generator.typed, generator.world_size());
        match &drawn {
            Ok(instance) if instance.is_trivial() => self.note(Obstacle::Trivial, &recipe),
            Ok(_) => self.remember(&recipe),
            Err(obstacle) => self.note(obstacle.clone(), &recipe),
        }
        drawn.ok()
    }

    fn remember(&mut self, recipe: &Recipe) {
        let has_small = self.fruitful.first().is_some_and(|known| known.probes.is_empty());
        if recipe.probes.is_empty() && !has_small {
            self.fruitful.clear();
        }
        if recipe.probes.is_empty() || !has_small {
            self.fruitful.push(recipe.clone());
        }
    }

    fn note(&mut self, obstacle: Obstacle, recipe: &Recipe) {
        let stage = obstacle.stage();
        if stage < Obstacle::Trivial
            && self.nearest.as_ref().is_none_or(|(known, _)| *known <= stage)
        {
            self.nearest = Some((stage.clone(), recipe.clone()));
        }
        // The first draw that got so far tends to have the plainest message.
        if self.obstacle.as_ref().is_none_or(|known| known.stage() < stage) {
            self.obstacle = Some(obstacle);
        }
    }

    fn scale(&mut self) -> Scale {
        SCALES[self.random.usize(..SCALES.len())]
    }

    fn heaviest(&self, recipe: &Recipe) -> Work {
        let elements = recipe.probes.iter().map(|&probe| extent(probe).max(1) as Work);
        let probed = elements.fold(WEIGHT_PER_ELEMENT, Work::saturating_mul);
        let each = probed.saturating_add(WEIGHT_PER_OPERATOR * (1 + recipe.probes.len() as Work));
        each.saturating_mul(self.operators as Work).min(HEAVIEST)
    }
}
