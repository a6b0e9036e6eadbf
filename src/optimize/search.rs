//! From a graph and rules to the cheapest plan that the rules prove equal to it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use super::capacity::{Capacity, on_device};
use super::improve::{Improved, improve};
use crate::cost::{Cluster, GUESSED_SIZE, Objective};
use crate::diagnostic::Result;
use crate::dsl::{Numerics, RuleSet};
use crate::ir::{Graph, Int};
use crate::saturate::{Choices, Saturated, Step};
use crate::schedule::{
    Estimate, Goal, Origin, Passes, Scheduled, default_memory_limit, estimate, pin, schedule,
    verify, verify_effects,
};
use crate::threads::with_deep_stacks;

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub cluster: Cluster,
    pub objective: Objective,
    /// The loosest class of rule allowed.
    pub numerics: Numerics,
    pub passes: Passes,
    /// Groups of values, by name, that stay together.
    pub pins: Vec<Vec<String>>,
    /// In bytes on a rank. `None` for a little more than the input needs.
    pub memory_limit: Option<u64>,
    /// With one, uneven exchanges keep their sizes on the device.
    pub capacity: Option<Capacity>,
    /// Whether a rank may change a size that no collective depends on, and must then still be able
    /// to run the plan.
    pub has_own_lengths: bool,
    pub progress: Progress,
}

/// Is told how many of a pass's regions are solved, and how many it has.
#[derive(Clone, Default)]
pub(crate) struct Progress(pub Option<Arc<dyn Fn(usize, usize) + Send + Sync>>);

/// Prints the same with or without a listener, because ranks compare their printed options.
impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

impl Progress {
    pub(super) fn report(&self, done: usize, total: usize) {
        self.0.iter().for_each(|listener| listener(done, total));
    }
}

impl Options {
    pub(super) fn score(&self, graph: &Graph) -> i128 {
        self.objective.score(estimate(graph, &self.cluster).price())
    }

    /// The options for what runs with a framework's own products, as an input does there.
    pub(super) fn without_mirror_marks(&self) -> Self {
        let mut options = self.clone();
        options.cluster.target.symmetric_kernel &= !self.cluster.needs_mirror_marks();
        options
    }

    pub(super) fn choices<'a>(&self, saturated: &'a Saturated, graph: &'a Graph) -> Choices<'a> {
        saturated.choices(graph, |operator, operands, result| {
            let price = match result.symmetry.mirrors() && operator.op().multiplies_matrices() {
                true => self.cluster.symmetric_price(operator, operands, result.ty),
                false => self.cluster.price_in_context(operator, operands, result.ty),
            };
            self.objective.score(price)
        })
    }
}

pub(crate) struct Optimized {
    /// What was given, in its own order, with declared operators recognized.
    pub given: Graph,
    /// The same without its waits and its dead nodes: what the rules saw.
    pub input: Graph,
    pub plan: Graph,
    pub before: Estimate,
    pub after: Estimate,
    /// The proof that the plan equals `input`, whose nodes the steps name.
    pub steps: Vec<Step>,
    /// The rules that applied somewhere, whether or not the plan uses what they found.
    pub fired: BTreeSet<String>,
    /// In how many regions a budget ran out, so that a better plan may exist.
    pub unfinished_regions: usize,
    pub assumptions: Vec<String>,
    /// What the plan's buckets, pipelines and kernels do to the numbers.
    schedule_numerics: Numerics,
}

impl Optimized {
    /// How often the proof uses each rule.
    pub fn rule_counts(&self) -> BTreeMap<&str, usize> {
        self.steps
            .iter()
            .filter_map(|step| step.rule.as_ref())
            .map(|rule| rule.name.as_str())
            .counts()
            .into_iter()
            .collect()
    }

    /// The loosest class among the rules that the plan needs and its schedule.
    pub fn numerics(&self) -> Numerics {
        self.steps.iter().map(Step::numerics).fold(self.schedule_numerics, Numerics::max)
    }
}

pub(crate) fn optimize(graph: &Graph, rules: &RuleSet, options: &Options) -> Result<Optimized> {
    // Another kernel adds in another order.
    let is_exact = options.numerics == Numerics::Exact;
    let options = &if is_exact { options.without_mirror_marks() } else { options.clone() };
    rewrite_and(graph, rules, options, |given, before, candidates| {
        let default_limit = default_memory_limit(before.peak_bytes);
        let goal = Goal {
            cluster: &options.cluster,
            objective: options.objective,
            passes: options.passes,
            may_round: options.numerics >= Numerics::Reassociate,
            has_own_lengths: options.has_own_lengths,
            memory_limit: options.memory_limit.unwrap_or(default_limit),
        };
        schedule(&given.pruned(), candidates, &goal)
    })
}

/// What the rules alone make of `graph`: the plan before it is scheduled.
pub(crate) fn rewrite(graph: &Graph, rules: &RuleSet, options: &Options) -> Result<Optimized> {
    rewrite_and(graph, rules, options, |given, _, candidates| {
        let input = given.without_waits().pruned();
        let rewritten = candidates.iter().enumerate().map(|(index, &graph)| (Some(index), graph));
        let all = [(None, &input)].into_iter().chain(rewritten);
        let best = all.min_by_key(|(_, graph)| options.score(graph));
        let (candidate, graph) = best.expect("the input is among them");
        let (estimate, origin) = (estimate(graph, &options.cluster), Origin::of(candidate));
        Ok(Scheduled { graph: graph.clone(), estimate, origin })
    })
}

/// `choose` is given the input, its estimate and its rewritten forms.
fn rewrite_and(
    graph: &Graph,
    rules: &RuleSet,
    options: &Options,
    choose: impl FnOnce(&Graph, &Estimate, &[&Graph]) -> Result<Scheduled> + Send,
) -> Result<Optimized> {
    let given = match options.cluster.target.opaque_operators {
        true => rules.recognize_operators(graph)?,
        false => rules.expand_operators(graph)?,
    };
    verify(&given)?;
    with_deep_stacks(|| {
        let given = pin(given, &options.pins, &options.cluster)?;
        let bounded = options.capacity.map(|capacity| on_device(&given, capacity));
        let start = bounded.as_ref().unwrap_or(&given);
        let input = start.without_waits().pruned();
        let (Improved { mut candidates, fired, unfinished_regions }, before) = rayon::join(
            || improve(&input, rules, options),
            || estimate(&given, &options.without_mirror_marks().cluster),
        );
        let graphs = candidates.iter().map(|candidate| &candidate.graph).collect_vec();
        let padded = bounded.as_ref().map(|bounded| estimate(bounded, &options.cluster));
        let Scheduled { graph: mut plan, estimate: after, origin } =
            choose(start, padded.as_ref().unwrap_or(&before), &graphs)?;
        let may_mark = options.cluster.needs_mirror_marks();
        let marked = may_mark.then(|| plan.with_mirror_marks()).flatten();
        let rounds = origin.rounds || marked.is_some();
        plan = marked.unwrap_or(plan);
        verify(&plan)?;
        verify_effects(&plan, start)?;
        let steps = origin.candidate.map_or(vec![], |index| candidates.swap_remove(index).steps);
        let trusted = rules.trusted_definitions(graph).chain(rules.trusted_definitions(&plan));
        let trusted =
            trusted.chain(steps.iter().filter_map(|x| x.rule.as_ref()?.assumption.clone()));
        plan.assumptions = start.assumptions.iter().cloned().chain(trusted).unique().collect();
        Ok(Optimized {
            steps,
            schedule_numerics: if rounds { Numerics::Reassociate } else { Numerics::Exact },
            assumptions: plan.assumptions.iter().cloned().chain(priced_sizes(start)).collect(),
            given,
            input,
            plan,
            before,
            after,
            fired,
            unfinished_regions,
        })
    })?
}

fn priced_sizes(given: &Graph) -> Option<String> {
    let is_guessed = given.nodes().any(|(_, node)| !node.ty.shape().iter().all(Int::is_static));
    is_guessed.then(|| {
        format!("each size that is not known ahead of the run is priced as {GUESSED_SIZE}")
    })
}
