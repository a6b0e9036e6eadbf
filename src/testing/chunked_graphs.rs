//! Pipelines keep their results. Those that pay on a real cluster are too large to run in a test, so
//! these are priced by size alone.

use std::sync::Arc;

use crate::cost::{Cluster, CostModel, Operation};
use crate::diagnostic::Source;
use crate::dsl::RuleSet;
use crate::format::text;
use crate::optimize::{Options, Verdict, optimize};

struct BySize;

impl CostModel for BySize {
    fn time_us(&self, operation: &Operation<'_>) -> Option<f64> {
        let shapes = operation.operand_shapes();
        let elements = |shape: &[u64]| shape.iter().product::<u64>() as f64;
        match (operation.name(), shapes.as_slice()) {
            ("matmul" | "addmm", [.., left, right]) => Some(elements(left) * right[1] as f64),
            _ if operation.ranks() > 1 => Some(10.0 * elements(&shapes[0])),
            _ => None,
        }
    }
}

const INPUTS: &str = "commsat graph 1
    world 4
    group pairs = [[2, 0], [1, 3]]
    input x: f32[8, 6]
    input batch: f32[3, 8, 6]
    input w: f32[6, 16]
    input v: f32[16, 6]
    input bias: f32[16]
    input one: f32[1, 1]
";

#[test]
fn each_kind_of_pair_is_cut_and_keeps_its_results() {
    for body in [
        "output matmul(all_gather(x, dim=0, group=pairs), w)",
        "output matmul(all_gather(batch, dim=1, group=world), w)",
        "g = all_gather(batch, dim=0, group=world)
         output matmul(g, w), matmul(g, transpose(v, perm=[1, 0])), g",
        "g = reshape(all_gather(batch, dim=1, group=pairs), shape=[48, 6])
         output addmm(bias, g, w, alpha=2)",
        r#"output reduce_scatter(matmul(batch, w), op="avg", dim=1, group=pairs)"#,
        r#"y = reshape(addmm(bias, x, w), shape=[2, 4, 16])
           output reduce_scatter(y, op="sum", dim=1, group=world)"#,
        r#"output all_reduce(addmm(one, x, w), op="max", group=world)"#,
    ] {
        let graph = text::parse(&Source::new("test", format!("{INPUTS}{body}"))).unwrap().graph;
        let cluster = Cluster::default().with_cost_model(Arc::new(BySize));
        let (rules, options) = (RuleSet::default(), Options { cluster, ..Options::default() });
        let optimized = optimize(&graph, &rules, &options).unwrap();
        assert!(optimized.plan.collectives().count() > 1, "not cut: {body}");
        if let Verdict::Differs(why) = optimized.verify(&rules).unwrap() {
            panic!("{body}\n{why}");
        }
    }
}
