//! The engine's own transforms keep the results, whether or not they pay.

use itertools::Itertools;

use super::{agree, cases, show};
use crate::dsl::RuleSet;
use crate::ir::{Graph, Op, Rebuild};
use crate::optimize::regions::{self, Region, Windows};
use crate::saturate::{Chosen, Rewrites};
use crate::schedule::verify_effects;
use crate::threads::with_deep_stacks;
use crate::verify::{Data, Precision, evaluate, random_inputs};

/// `count` copies of `graph` on inputs of their own, each with a product after its gathers.
fn repeated(graph: &Graph, count: usize) -> Graph {
    let mut all = Graph::new(graph.world_size());
    for copy in 0..count {
        let mut rebuild = Rebuild::onto(graph, all);
        for (id, node) in graph.nodes() {
            if node.op() == Op::Input {
                let sets = node.operator.replicated().cloned();
                let name = format!("{}_of_{copy}", node.name);
                let input = rebuild.new.add_input(&name, node.ty.clone(), sets).unwrap();
                rebuild.replace(id, input);
            }
            let (x, new) = (rebuild.value(id), &mut rebuild.new);
            let square =
                (node.op() == Op::AllGather).then(|| new.add("", Op::Matmul, &[x; 2], &[]));
            new.outputs.extend(square.and_then(Result::ok));
        }
        let results = graph.results().map(|id| rebuild[id]).collect_vec();
        all = rebuild.new;
        all.outputs.extend(results);
    }
    all.pruned()
}

fn joined(graph: &Graph, regions: &[&Region], plan: impl Fn(&Graph) -> Chosen) -> Graph {
    let plans = regions.iter().map(|region| plan(&region.graph)).collect_vec();
    regions::join(graph, &regions.iter().copied().zip(&plans).collect_vec()).0
}

#[test]
fn batches_and_windows_keep_the_results() {
    let set = RuleSet::built_in();
    let rewrites = Rewrites::new(set.rules(), 2);
    let (mut batched, mut failures) = (0, vec![]);
    for (seed, graph, _) in cases(&set) {
        let mut random = fastrand::Rng::with_seed(seed);
        let graph = repeated(&graph, random.usize(2..=4));
        let inputs = random_inputs(&graph, Data::Signed, &mut random).unwrap();
        if evaluate(&graph, &inputs, Precision::Wide).is_err() {
            continue;
        }
        let plan = |region: &Graph| {
            with_deep_stacks(|| super::arbitrary_choice(region, &rewrites, seed).0).unwrap()
        };

        let singles = regions::split(&graph, &Windows::default());
        let batches = regions::batches(&singles);
        let batches = batches.iter().map(|batch| &batch.region).collect_vec();
        batched += usize::from(!batches.is_empty());

        let length = random.usize(2..=6);
        let windows: Windows = (0..graph.len()).map(|index| index / length).collect();
        let cut = regions::split(&graph, &windows);
        for plan in
            [joined(&graph, &batches, plan), joined(&graph, &cut.iter().collect_vec(), plan)]
        {
            if verify_effects(&plan, &graph).is_err() || !agree(&graph, &plan, &inputs, false) {
                failures.push(format!("seed {seed}:\n{}\n{}", show(&graph), show(&plan)));
            }
        }
    }
    println!("{batched} graphs had batches, {} mismatches", failures.len());
    assert!(batched > 0 && failures.is_empty(), "{}", failures.join("\n"));
}
