//! From a graph and rules to the cheapest plan that the rules prove equal to it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;

use super::regions::{self, Region};
use crate::cost::{Cluster, GUESSED_SIZE, Objective};
use crate::diagnostic::{Error, Result};
use crate::dsl::{Numerics, RuleSet};
use crate::extract::extract;
use crate::ir::{Graph, Int};
use crate::saturate::{Budget, Choices, Chosen, Rewrites, Saturated, Step, saturate};
use crate::schedule::{
    Estimate, Goal, Passes, default_memory_limit, estimate, pin, schedule, verify, verify_effects,
};

/// egg builds and drops a proof by recursion, as deep as the longest chain of operators.
const STACK_BYTES: usize = 256 << 20;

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
}

impl Options {
    pub(super) fn score(&self, graph: &Graph) -> i128 {
        self.objective.score(estimate(graph, &self.cluster).price())
    }

    pub(super) fn choices<'a>(&self, saturated: &'a Saturated, graph: &'a Graph) -> Choices<'a> {
        saturated.choices(graph, |operator, operands, result| {
            self.objective.score(self.cluster.price_in_context(operator, operands, result))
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
    is_rewritten: bool,
    /// What the plan's buckets and pipelines do to the numbers.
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
        self.steps
            .iter()
            .filter_map(|step| Some(step.rule.as_ref()?.numerics))
            .fold(self.schedule_numerics, Numerics::max)
    }
}

pub(crate) fn optimize(graph: &Graph, rules: &RuleSet, options: &Options) -> Result<Optimized> {
    rewrite_and(graph, rules, options, |given, rewritten| scheduled(given, rewritten, options))
}

/// What the rules alone make of `graph`: the plan before it is scheduled.
pub(crate) fn rewrite(graph: &Graph, rules: &RuleSet, options: &Options) -> Result<Optimized> {
    rewrite_and(graph, rules, options, |_, rewritten| Ok(rewritten))
}

fn rewrite_and(
    graph: &Graph,
    rules: &RuleSet,
    options: &Options,
    finish: impl FnOnce(&Graph, Optimized) -> Result<Optimized> + Send,
) -> Result<Optimized> {
    let given = rules.recognize_operators(graph)?;
    verify(&given)?;
    let rewrites = Rewrites::new(rules, options.numerics);
    with_deep_stack(|| {
        let given = pin(given, &options.pins, &options.cluster)?;
        let optimized = finish(&given, improve(&given, &rewrites, options))?;
        verify(&optimized.plan)?;
        verify_effects(&optimized.plan, &given)?;
        Ok(optimized)
    })?
}

fn scheduled(given: &Graph, optimized: Optimized, options: &Options) -> Result<Optimized> {
    let input_peak = optimized.before.peak_bytes;
    let goal = Goal {
        cluster: &options.cluster,
        objective: options.objective,
        passes: options.passes,
        may_round: options.numerics >= Numerics::Reassociate,
        memory_limit: options.memory_limit.unwrap_or_else(|| default_memory_limit(input_peak)),
    };
    let best = schedule(&given.pruned(), optimized.is_rewritten.then_some(&optimized.plan), &goal)?;
    Ok(Optimized {
        plan: best.graph,
        after: best.estimate,
        steps: if best.origin.is_rewritten { optimized.steps } else { vec![] },
        is_rewritten: best.origin.is_rewritten,
        schedule_numerics: if best.origin.rounds { Numerics::Reassociate } else { Numerics::Exact },
        ..optimized
    })
}

pub(super) fn with_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let thread = thread.map_err(|why| Error::new(format!("cannot start a thread: {why}")))?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn improve(given: &Graph, rewrites: &Rewrites, options: &Options) -> Optimized {
    let input = given.without_waits().pruned();
    let regions = regions::split(&input);
    let (mut solutions, mut known) = (vec![], HashMap::new());
    let solution_of = regions.iter().map(|region| {
        *known.entry(region.structure()).or_insert_with(|| {
            solutions.push(solve(region, rewrites, options));
            solutions.len() - 1
        })
    });
    let solved = regions
        .iter()
        .zip(solution_of.collect_vec())
        .map(|(region, index)| (region, &solutions[index]))
        .collect_vec();

    let mut plan = regions::join(
        &input,
        &solved.iter().map(|(region, solution)| (*region, &solution.chosen)).collect_vec(),
    )
    .pruned();
    let steps = solved.iter().flat_map(|(region, solution)| {
        solution.steps.iter().map(|step| Step { at: region.nodes[step.at.0], ..step.clone() })
    });
    let mut steps = steps.collect_vec();
    let is_rewritten = options.score(&plan) < options.score(&input);
    if !is_rewritten {
        (plan, steps) = (input.clone(), vec![]);
    }

    let mut assumptions = given.assumptions.clone();
    if given.nodes().any(|(_, node)| !node.ty.shape().iter().all(Int::is_static)) {
        assumptions.push(format!(
            "each size that is not known ahead of the run is priced as {GUESSED_SIZE}"
        ));
    }
    Optimized {
        given: given.clone(),
        before: estimate(given, &options.cluster),
        after: estimate(&plan, &options.cluster),
        steps,
        fired: solutions.iter().flat_map(|solution| solution.fired.iter().cloned()).collect(),
        unfinished_regions: solved.iter().filter(|(_, solution)| !solution.complete).count(),
        assumptions,
        is_rewritten,
        schedule_numerics: Numerics::Exact,
        plan,
        input,
    }
}

struct Solution {
    chosen: Chosen,
    steps: Vec<Step>,
    fired: Vec<String>,
    complete: bool,
}

fn solve(region: &Region, rewrites: &Rewrites, options: &Options) -> Solution {
    let graph = &region.graph;
    let mut saturated = saturate(graph, rewrites, Budget::for_graph(graph));
    let choices = options.choices(&saturated, graph);
    let extraction = extract(&choices.problem, &choices.start);
    let chosen = choices.build(&extraction.selection);
    // Extraction can only guess at fusion, so the full estimate has the last word.
    let (steps, chosen) = match options.score(&chosen.graph) < options.score(graph) {
        true => (saturated.proof(&chosen), chosen),
        false => (vec![], Chosen::unchanged(graph)),
    };
    let fired = saturated.fired().map(str::to_owned).collect();
    Solution { chosen, steps, fired, complete: saturated.complete && extraction.complete }
}
