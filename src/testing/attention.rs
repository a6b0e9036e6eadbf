//! Attention keeps its results when it is cut into blocks, or into the steps of a ring.

use std::sync::Arc;

use fastrand::Rng;

use crate::cost::{Cluster, CostModel, Operation};
use crate::diagnostic::Source;
use crate::dsl::RuleSet;
use crate::format::text;
use crate::ir::{Blocking, Graph, Op};
use crate::optimize::{Options, Verdict, optimize};
use crate::verify::{Data, Precision, Reference, random_inputs};

const MASKS: [&str; 4] = [
    "scale=0.5",
    "scale=0.5, causal=true",
    "scale=0.5, causal=true, offset={-3, 0, 2, 40}",
    "bias, scale=0.5, causal=true, offset=4",
];

fn parse(text: String) -> Graph {
    text::parse(&Source::new("test", text)).unwrap().graph
}

fn count(graph: &Graph, op: Op) -> usize {
    graph.nodes().filter(|(_, node)| node.op() == op).count()
}

#[test]
fn blocks_of_queries_give_the_results_of_one_block() {
    for mask in MASKS {
        let graph = parse(format!(
            "commsat graph 1
            world 4
            input q: f32[2, 4, 7, 3]
            input k: f32[2, 2, 9, 3]
            input v: f32[2, 2, 9, 5]
            input gradient: f32[2, 4, 7, 5]
            input bias: f32[1, 4, 7, 9]
            forward = attention(q, k, v, {mask})
            out = get(forward, index=0)
            log_sum = get(forward, index=1)
            back = attention_backward(q, k, v, out, log_sum, gradient, {mask})
            output out, log_sum, get(back, index=0), get(back, index=1), get(back, index=2)"
        ));
        let blocking = Blocking { scores: 1, least_queries: 2, ..Blocking::FAST };
        let (in_blocks, _) = graph.without_attention(blocking);
        assert_eq!(count(&in_blocks, Op::Exp), 8, "four blocks in each pass");

        let inputs = random_inputs(&graph, Data::Signed, &mut Rng::with_seed(0)).unwrap();
        let [whole, cut] =
            [&graph, &in_blocks].map(|x| Reference::new(x, &inputs, Precision::Wide).unwrap());
        assert_eq!(whole.first_unequal(&cut), None, "{mask}");
    }
}

/// Prices under which small blocks of keys are worth passing around.
struct ByKeys;

impl CostModel for ByKeys {
    fn time_us(&self, operation: &Operation<'_>) -> Option<f64> {
        let keys = |operand: usize| operation.operand_shapes()[operand][2] as f64;
        match operation.name() {
            "attention" => Some(1000.0 * keys(1)),
            "all_gather" => Some(4500.0),
            "permute" => Some(1400.0),
            _ => None,
        }
    }
}

#[test]
fn a_ring_gives_the_results_of_gathered_keys() {
    for (mask, dtype) in MASKS.into_iter().zip(["f32", "bf16", "f32", "f16"]) {
        let graph = parse(format!(
            "commsat graph 1
            world 4
            group ring = [[2, 0, 3, 1]]
            input q: {dtype}[1, 4, 3, 4]
            input own_k: {dtype}[1, 2, 3, 4]
            input own_v: {dtype}[1, 2, 3, 4]
            input bias: {dtype}[1, 4, 3, 12]
            k = all_gather(own_k, dim=2, group=ring)
            v = all_gather(own_v, dim=2, group=ring)
            forward = attention(q, k, v, {mask})
            output get(forward, index=0), get(forward, index=1)"
        ));
        let cluster = Cluster::default().with_cost_model(Arc::new(ByKeys));
        let (rules, options) = (RuleSet::default(), Options { cluster, ..Options::default() });
        let optimized = optimize(&graph, &rules, &options).unwrap();
        assert_eq!(count(&optimized.plan, Op::Attention), 4, "{mask}");
        assert_eq!(count(&optimized.plan, Op::AllGather), 0, "{mask}");
        if let Verdict::Differs(why) = optimized.verify(&rules).unwrap() {
            panic!("{mask}\n{why}");
        }
    }
}
