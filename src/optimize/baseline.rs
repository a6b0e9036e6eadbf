//! What another compiler makes of the input, so that a plan is credited only with what it adds.

use std::collections::HashMap;
use std::iter::successors;

use itertools::Itertools;
use serde::Deserialize;

use super::{Optimized, Options, Pass, optimize, rewrite};
use crate::diagnostic::Result;
use crate::dsl::RuleSet;
use crate::ir::{Class, Graph, Node, NodeId, Op, Rebuild};
use crate::schedule::{Estimate, estimate};

/// How the input would run without commsat.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Baseline {
    /// Its nodes as they would be issued, if that is known. The others run when first needed.
    order: Vec<Event>,
    /// The names of the rules whose work the other compiler does as well.
    rules: Vec<String>,
    /// The passes whose work the other compiler is set to do as well.
    passes: Vec<Pass>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Event {
    Compute(String),
    Launch(String),
    /// The wait for the collective of this name.
    Wait(String),
}

impl Baseline {
    /// Makes this what the plan is compared with. `rules` are those that the plan was found by.
    pub(crate) fn apply(
        &self,
        optimized: &mut Optimized,
        rules: &RuleSet,
        options: &Options,
    ) -> Result<()> {
        let mut rules = rules.clone();
        let options = &options.without_mirror_marks();
        for pack in &mut rules.packs {
            pack.rules.retain(|rule| self.rules.contains(&rule.name));
        }
        let scheduled = (!self.passes.is_empty()).then(|| {
            let passes = self.passes.iter().copied().collect();
            let options = Options { passes, memory_limit: None, ..options.clone() };
            optimize(&optimized.given, &rules, &options)
        });

        // The order changes what the model fuses, so it decides only the exposed time.
        let mut busy_us = computing_us(&optimized.before);
        if !self.rules.is_empty() {
            busy_us = busy_us.min(computing_us(&rewrite(&optimized.given, &rules, options)?.after));
        }
        if !self.order.is_empty() {
            optimized.given = self.ordered(&optimized.given.without_waits());
            optimized.before = estimate(&optimized.given, &options.cluster);
        }
        optimized.before.time_us = busy_us + optimized.before.exposed_us;

        let score = |estimate: &Estimate| options.objective.score(estimate.price());
        if let Some(Optimized { plan, after, .. }) = scheduled.transpose()?
            && score(&after) < score(&optimized.before)
        {
            (optimized.given, optimized.before) = (plan, after);
        }
        Ok(())
    }

    /// `graph`, which has no waits, in this order and with its waits.
    fn ordered(&self, graph: &Graph) -> Graph {
        let listed: HashMap<_, _> = self.order.iter().zip(0..).collect();
        let position = |node: &Node, event: fn(String) -> Event| {
            let found = stems(&node.name).find_map(|stem| listed.get(&event(stem.to_owned())));
            found.copied().unwrap_or(usize::MAX)
        };
        let mut events = vec![];
        let mut first_use = vec![usize::MAX; graph.len()];
        for (id, node) in graph.nodes().rev() {
            let issued = if node.op().is(Class::Collective) && !node.takes_epilogue() {
                let awaited = first_use[id.0].min(position(node, Event::Wait));
                events.push((awaited, id, true));
                awaited.min(position(node, Event::Launch))
            } else {
                first_use[id.0].min(position(node, Event::Compute))
            };
            events.push((issued, id, false));
            for &NodeId(operand) in &node.operands {
                first_use[operand] = first_use[operand].min(issued);
            }
        }
        let mut rebuild = Rebuild::with_inputs(graph);
        for (_, id, is_wait) in events.into_iter().sorted() {
            let value = rebuild.value(id);
            if is_wait {
                let name = format!("{}_done", graph[id].name);
                let wait = rebuild.new.add(&name, Op::Wait, &[value], &[]);
                rebuild.replace(id, wait.unwrap_or(value));
            }
        }
        rebuild.finish()
    }
}

fn computing_us(estimate: &Estimate) -> f64 {
    estimate.time_us - estimate.exposed_us
}

/// `name` and what is left as each suffix is dropped, since new nodes are named after old ones.
pub(crate) fn stems(name: &str) -> impl Iterator<Item = &str> {
    successors(Some(name), |name| Some(name.rsplit_once('_')?.0))
}
