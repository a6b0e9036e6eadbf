//! Why each collective of a plan is still there.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use super::Options;
use super::regions::{self, Region, Windows};
use super::solve::Rules;
use crate::diagnostic::Result;
use crate::dsl::{Refusal, Rule, RuleSet, Stage};
use crate::extract::extract;
use crate::ir::{Graph, NodeId, Op, Operator};
use crate::saturate::{Budget, Choices, Rewrites, Saturated, saturate};
use crate::schedule::{Estimate, estimate};
use crate::threads::with_deep_stacks;

#[derive(Clone)]
pub(crate) enum Reason {
    /// The rules can do without it. These are the prices of its region with it and without.
    Cheaper { with: Estimate, without: Estimate },
    /// The rules can carry it no further than these nodes.
    Stopped(Vec<Obstacle>),
}

#[derive(Clone)]
pub(crate) struct Obstacle {
    pub node: NodeId,
    pub cause: Cause,
}

#[derive(Clone)]
pub(crate) enum Cause {
    /// The collective's result, or this value that it was carried to, is itself needed.
    Needed,
    /// No rule applies to the node. These nearly do: each is refused, or else is too loose.
    Operator(Vec<(Arc<Rule>, Option<Refusal>)>),
}

/// Each collective of `plan`, in order, with the reason that it stays.
pub(crate) fn explain(
    plan: &Graph,
    rules: &RuleSet,
    options: &Options,
) -> Result<Vec<(NodeId, Reason)>> {
    // The later stages choose how a collective runs, and not whether.
    let algebra = Rules::new(rules, Stage::Algebra, options);
    with_deep_stacks(|| {
        let (regions, _) = regions::cut(plan, &Windows::default());
        let mut known = HashMap::new();
        let communicating =
            regions.iter().filter(|region| region.graph.collectives().next().is_some());
        let reasons = communicating.flat_map(|region| {
            let own = known
                .entry(region.structure())
                .or_insert_with(|| within(&region.graph, algebra.all(), rules, options));
            own.iter()
                .map(|(id, reason)| (region.nodes[id.0], reason.in_whole(region)))
                .collect_vec()
        });
        reasons.sorted_by_key(|(id, _)| *id).collect()
    })
}

impl Reason {
    fn in_whole(&self, region: &Region) -> Self {
        let Self::Stopped(obstacles) = self else { return self.clone() };
        Self::Stopped(
            obstacles
                .iter()
                .map(|o| Obstacle { node: region.nodes[o.node.0], ..o.clone() })
                .collect(),
        )
    }
}

fn within(
    graph: &Graph,
    rewrites: &Rewrites,
    rules: &RuleSet,
    options: &Options,
) -> Vec<(NodeId, Reason)> {
    let saturated = saturate(graph, rewrites, Budget::for_graph(graph));
    let inquiry = Inquiry {
        graph,
        saturated: &saturated,
        choices: options.choices(&saturated, graph),
        rules,
        options,
    };
    graph.collectives().map(|(id, _)| (id, inquiry.reason(id))).collect()
}

struct Inquiry<'a> {
    graph: &'a Graph,
    saturated: &'a Saturated,
    choices: Choices<'a>,
    rules: &'a RuleSet,
    options: &'a Options,
}

impl Inquiry<'_> {
    fn reason(&self, id: NodeId) -> Reason {
        let Choices { problem, start, class_of, .. } = &self.choices;
        let collective = &self.graph[id].operator;
        // Cutting an all_reduce in two is not doing without it.
        let ops = match collective.op() {
            Op::AllReduce => [Op::AllReduce, Op::ReduceScatter],
            op => [op; 2],
        };
        let alike =
            |other: &Operator| ops.contains(&other.op()) && other.group() == collective.group();
        // Moving it elsewhere is not doing without it. The graph's other collectives may stay.
        let forbidden = |class: usize, pick: usize| {
            let is_another = class != class_of[id.0] && start[class] == Some(pick);
            !is_another && self.choices.operators(class).nth(pick).is_some_and(alike)
        };
        let without = problem.any_selection(|class, pick| !forbidden(class, pick));
        if problem.roots.iter().any(|&root| without[root].is_none()) {
            return Reason::Stopped(self.obstacles(
                id,
                |node| without[class_of[node.0]].is_none(),
                alike,
            ));
        }
        let selection = extract(problem, &without, |class, pick| !forbidden(class, pick)).selection;
        let alternative = self.choices.build(&selection).graph;
        Reason::Cheaper {
            with: estimate(self.graph, &self.options.cluster),
            without: estimate(&alternative, &self.options.cluster),
        }
    }

    /// Follows the collective through the values that it can be carried to, up to the first that
    /// need it and cannot take it along.
    fn obstacles(
        &self,
        collective: NodeId,
        needs_it: impl Fn(NodeId) -> bool,
        alike: impl Fn(&Operator) -> bool,
    ) -> Vec<Obstacle> {
        let (mut carried, mut obstacles) = (vec![false; self.graph.len()], vec![]);
        for (id, node) in self.graph.nodes().filter(|&(id, _)| needs_it(id)) {
            let reached = node.operands.iter().any(|operand| carried[operand.0]);
            let follows_obstacle =
                node.operands.iter().any(|&operand| needs_it(operand) && !carried[operand.0]);
            let takes_it = !alike(&node.operator)
                && self.choices.operators(self.choices.class_of[id.0]).any(&alike);
            carried[id.0] = id == collective || (reached && takes_it);
            if carried[id.0] && self.graph.outputs.contains(&id) {
                obstacles.push(Obstacle { node: id, cause: Cause::Needed });
            } else if reached && !carried[id.0] && !follows_obstacle {
                obstacles.push(Obstacle {
                    node: id,
                    cause: Cause::Operator(self.near_misses(id, collective)),
                });
            }
        }
        obstacles
    }

    fn near_misses(&self, node: NodeId, collective: NodeId) -> Vec<(Arc<Rule>, Option<Refusal>)> {
        let attempts = self.rules.of_stage(Stage::Algebra).filter_map(|rule| {
            let refusal = self.saturated.attempt(rule, node, self.graph[collective].op())?.err();
            (refusal.is_some() || rule.numerics > self.options.numerics)
                .then(|| (rule.clone(), refusal))
        });
        attempts.collect()
    }
}
