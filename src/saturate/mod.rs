//! Equality saturation. The only user of egg; knows nothing of costs, files or back ends.

mod choices;
mod frontier;
mod language;
mod proof;
mod query;
mod restart;
mod rewrite;
mod symmetry;

use egg::Id;
use itertools::Itertools;

pub(crate) use choices::{Choices, Chosen};
pub(crate) use proof::Step;
pub(crate) use rewrite::Rewrites;

use crate::dsl::{Refusal, Rule};
use crate::ir::{Graph, NodeId, Op};
use language::{EGraph, ENode, FactAnalysis};

/// Limits on the work. They never count time, since ranks that optimize apart must agree.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub iterations: usize,
    /// How many e-nodes the rules may add.
    pub nodes: usize,
}

impl Budget {
    /// A collective may move one operator in each iteration, so both limits follow the size.
    pub fn for_graph(graph: &Graph) -> Self {
        Self { iterations: 100 + 2 * graph.len(), nodes: 10_000 + 20 * graph.len() }
    }

    /// Recovery repeats an owner's work once for each matrix, so it may need a copy for each input.
    pub fn for_recovery(graph: &Graph) -> Self {
        let usual = Self::for_graph(graph);
        let products = graph.nodes().filter(|(_, node)| node.op().multiplies_matrices());
        Self {
            nodes: usual.nodes + 20 * graph.inputs().count() * products.count().min(100),
            ..usual
        }
    }
}

/// A graph with every form of it that the rules found.
pub(crate) struct Saturated {
    egraph: EGraph,
    /// For each node of the graph, its own term.
    originals: Vec<Id>,
    outputs: Vec<Id>,
    /// Whether an irreversible rule has merged values that the input asks for separately.
    has_conflict: bool,
    /// Whether the rules had nothing more to add when the work ended.
    pub complete: bool,
}

/// `graph` must have no effect in it. Its updates are not looked at.
pub(crate) fn saturate(graph: &Graph, rewrites: &Rewrites, budget: Budget) -> Saturated {
    let analysis =
        FactAnalysis::new(graph.world_size(), rewrites.ranks_per_node, graph.len() + budget.nodes);
    let mut egraph =
        EGraph::new(analysis).with_explanations_enabled().without_explanation_length_optimization();
    let mut originals = Vec::<Id>::with_capacity(graph.len());
    for (id, node) in graph.nodes() {
        let children = node.operands.iter().map(|operand| originals[operand.0]).collect();
        egraph.analysis.origin = id;
        originals.push(egraph.add_uncanonical(ENode { operator: node.operator.clone(), children }));
    }
    // The reversible rules go first, to learn which values only an irreversible one makes equal.
    let is_reversible = |rule: &Rule| !rule.is_irreversible;
    let limit = egraph.analysis.node_limit;
    egraph.analysis.node_limit -= budget.nodes / 2;
    let is_settled = run(&mut egraph, rewrites, budget.iterations, |_, rule| is_reversible(rule));
    let classes = egraph.classes().map(|class| class.id).collect_vec();

    egraph.analysis.touched.extend(&classes);
    (egraph.analysis.node_limit, egraph.analysis.cut_short) = (limit, false);
    let is_due = |iteration, rule: &Rule| iteration > 0 || !(is_settled && is_reversible(rule));
    let complete = run(&mut egraph, rewrites, budget.iterations, is_due);
    if graph.nodes().any(|(_, node)| node.op().multiplies_matrices()) {
        symmetry::refresh(&mut egraph);
    }
    let has_conflict = !classes.iter().map(|&id| egraph.find(id)).all_unique();
    let outputs = graph.outputs.iter().map(|id| originals[id.0]).collect();
    Saturated { egraph, originals, outputs, has_conflict, complete }
}

/// Applies the rewrites until nothing changes, and says whether it got that far. egg's `Runner`
/// would do, but in a debug build it expands every term to a tree, which never ends on a deep graph.
fn run(
    egraph: &mut EGraph,
    rewrites: &Rewrites,
    iterations: usize,
    is_due: impl Fn(usize, &Rule) -> bool,
) -> bool {
    for iteration in 0..iterations {
        rewrite::begin_iteration(egraph, rewrites);
        rewrites.apply(egraph, |rule| is_due(iteration, rule));
        egraph.rebuild();
        if egraph.analysis.touched.is_empty() || egraph.total_size() > egraph.analysis.node_limit {
            return egraph.analysis.touched.is_empty() && !egraph.analysis.cut_short;
        }
    }
    false
}

impl Saturated {
    /// The names of the rules that applied somewhere, whether or not a plan uses what they found.
    pub fn fired(&self) -> impl Iterator<Item = &str> {
        self.egraph.analysis.fired.iter().map(String::as_str)
    }

    /// How `rule` fares at the value of `node`, if its left side fits there with an `op` in it.
    pub fn attempt(&self, rule: &Rule, node: NodeId, op: Op) -> Option<Result<(), Refusal>> {
        let matches =
            rule.matches(&self.egraph, self.originals[node.0], rewrite::MATCHES_PER_CLASS);
        let involved = matches
            .iter()
            .filter(|found| found.definitions.iter().any(|matched| matched.operator.op() == op));
        involved
            .map(|found| rule.instantiate(&self.egraph, found).map(drop))
            .min_by_key(Result::is_err)
    }
}
