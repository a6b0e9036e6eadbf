//! Instances with data, on which a candidate is cheap to try.

use std::cell::RefCell;

use fastrand::Rng;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::draw::{Instance, instances};
use crate::cost::Cluster;
use crate::dsl::{Rule, Term};
use crate::ir::{Attr, Class, Graph, NodeId, Operator};
use crate::verify::{Data, Distance, Inputs, Precision, Value, evaluate, random_inputs};

const EXAMPLES: usize = 128;
const DRAWS: usize = 1000;

/// Far above the rounding of f64, in which examples are computed.
const TOLERANCE: f64 = 1e-9;

/// The nodes that a right side adds to an instance, and its root.
type Added = (Vec<(Operator, Vec<NodeId>)>, NodeId);

pub(super) struct Example {
    pub instance: Instance,
    /// Inputs, and the value of the left side on them.
    runs: Vec<(Inputs, Value)>,
    /// Many candidates come to the same nodes on one example.
    verdicts: RefCell<FxHashMap<Added, bool>>,
}

pub(super) fn examples(pattern: &Rule) -> Vec<Example> {
    let mut random = Rng::with_seed(0);
    let example = |instance: Instance| {
        // Whole numbers have the ties and zeros that tell comparisons apart.
        let runs = [Data::Signed, Data::Whole, Data::Whole].into_iter().filter_map(|data| {
            let inputs = random_inputs(&instance.graph, data, &mut random).ok()?;
            let wanted = evaluate(&instance.graph, &inputs, Precision::CastsOnly).ok()?.pop()?;
            let is_real = !wanted.iter().flat_map(|x| x.numbers()).any(f64::is_infinite);
            is_real.then_some((inputs, wanted))
        });
        let runs = runs.collect_vec();
        (!runs.is_empty()).then(|| Example { instance, runs, verdicts: RefCell::default() })
    };
    instances(pattern, DRAWS).filter_map(example).take(EXAMPLES).collect()
}

impl Instance {
    /// The same graph with the right side of `rule` as its output, if the rule applies.
    pub fn rewritten(&self, rule: &Rule) -> Option<Graph> {
        let replacement = rule.instantiate(&self.graph, &self.found).ok()?;
        let mut graph = self.graph.clone();
        graph.outputs = replacement.append_to(&mut graph);
        Some(graph)
    }

    pub fn value(&self, term: &Term) -> Option<Attr> {
        term.attr_in(&self.graph, &self.found.bound).ok()
    }

    pub fn satisfies(&self, condition: &Term) -> bool {
        self.value(condition) == Some(Attr::Bool(true))
    }
}

impl Example {
    /// Whether the sides of `rule` agree here, if it applies.
    pub fn verdict(&self, rule: &Rule) -> Option<bool> {
        let graph = self.instance.rewritten(rule)?;
        let new = graph.nodes().skip(self.instance.graph.len());
        let new = new.map(|(_, node)| (node.operator.clone(), node.operands.clone()));
        let mut verdicts = self.verdicts.borrow_mut();
        let verdict = verdicts.entry((new.collect(), graph.outputs[0]));
        Some(*verdict.or_insert_with(|| self.is_computed_by(&graph)))
    }

    /// Whether the output of `graph`, which has this example's inputs, equals the left side.
    pub fn is_computed_by(&self, graph: &Graph) -> bool {
        self.runs.iter().all(|(inputs, wanted)| {
            evaluate(graph, inputs, Precision::CastsOnly).is_ok_and(|results| {
                let distance = Distance::between(&results[0], wanted);
                distance.mismatches == 0 && distance.relative() < TOLERANCE
            })
        })
    }

    /// Whether the left side is one number throughout, as `x * 0` is. Much else equals that.
    pub fn is_constant(&self) -> bool {
        let tensors = self.runs.iter().flat_map(|(_, wanted)| wanted);
        tensors.flat_map(|x| x.numbers()).filter(|x| !x.is_nan()).all_equal()
    }

    /// How unlikely a false candidate is to agree here: floats count first, then the least size.
    pub fn richness(&self) -> impl Ord + use<> {
        let nodes = self.instance.graph.nodes();
        let tensors = nodes.filter_map(|(_, node)| node.ty.tensor()).collect_vec();
        let sizes = tensors.iter().flat_map(|x| x.shape.iter()).filter_map(|size| size.at(0));
        let ones = sizes.filter(|&size| size == 1).count();
        let mut values = self.runs[0].1[0].numbers();
        (
            values.all(f64::is_finite) && tensors.iter().any(|x| x.dtype.is_float()),
            std::cmp::Reverse(ones),
            tensors.iter().map(|x| x.ndim()).sum::<usize>(),
        )
    }
}

/// What a graph's output takes, in the order in which that matters to the search.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Traffic {
    /// In twelfths of a byte, so that a share of 2, 3 or 4 ranks is whole.
    pub sent: u64,
    pub collectives: usize,
    pub operators: usize,
}

impl Traffic {
    pub fn of(graph: &Graph, cluster: &Cluster) -> Self {
        let (live, mut traffic) = (graph.liveness(), Self::default());
        for (_, node) in graph.nodes().filter(|(id, node)| live[id.0] && !node.operands.is_empty())
        {
            traffic.operators += 1;
            if node.op().is(Class::Collective) {
                let sent = &graph[node.operands[0]].ty;
                let bytes = cluster.price(&node.operator, &[sent], &node.ty).wire_bytes;
                traffic.sent += (12.0 * bytes).round() as u64;
                traffic.collectives += 1;
            }
        }
        traffic
    }
}
