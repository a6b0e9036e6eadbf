//! The engine's own transforms keep the results, whether or not they pay.

use itertools::Itertools;

use super::{agree, cases, show};
use crate::dsl::RuleSet;
use crate::ir::{Attr, Graph, NodeId, Op, Purity, Rebuild};
use crate::optimize::regions::{self, Region, Windows};
use crate::saturate::{Chosen, Rewrites};
use crate::schedule::{verify, verify_effects};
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
            if !agree(&graph, &plan, &inputs, false) {
                failures.push(format!("seed {seed}:\n{}\n{}", show(&graph), show(&plan)));
            }
        }
    }
    println!("{batched} graphs had batches, {} mismatches", failures.len());
    assert!(batched > 0 && failures.is_empty(), "{}", failures.join("\n"));
}

/// `graph` with effects strewn in. Each reads some earlier value, and half of them replace it.
fn with_effects(graph: &Graph, random: &mut fastrand::Rng) -> Graph {
    let mut rebuild = Rebuild::with_inputs(graph);
    for (id, _) in graph.nodes() {
        rebuild.value(id);
        let read = NodeId(random.usize(..=id.0));
        if random.u32(..6) > 0 || graph[read].ty.tensor().is_none() {
            continue;
        }
        let purity = if random.u32(..3) == 0 { Purity::Effectful } else { Purity::Ordered };
        let attrs = [
            ("target", "lib.f".into()),
            ("args", Attr::list([Attr::Operand(0)])),
            ("result", graph[read].ty.clone().into()),
            ("purity", purity.into()),
        ];
        let operand = rebuild[read];
        let call = rebuild.new.add("", Op::Call, &[operand], &attrs).unwrap();
        rebuild.replace(read, if random.bool() { call } else { operand });
    }
    rebuild.finish()
}

#[test]
fn any_plans_for_the_regions_keep_the_order_of_effects() {
    let set = RuleSet::built_in();
    let rewrites = Rewrites::new(set.rules(), 2);
    let mut spanning = 0;
    for (seed, graph, _) in cases(&set) {
        let mut random = fastrand::Rng::with_seed(seed);
        let graph = with_effects(&repeated(&graph, 1), &mut random);
        let regions = regions::split(&graph, &Windows::default());
        let spans_effect = |Region { members, .. }: &Region| {
            let mut between = members[0].0..members[members.len() - 1].0;
            between.any(|index| graph[NodeId(index)].operator.has_effect())
        };
        spanning += usize::from(regions.iter().any(spans_effect));

        let plan = joined(&graph, &regions.iter().collect_vec(), |region| {
            with_deep_stacks(|| super::arbitrary_choice(region, &rewrites, seed).0).unwrap()
        });
        if let Err(why) = verify(&plan).and(verify_effects(&plan, &graph)) {
            panic!("seed {seed}: {why}\n{}\n{}", show(&graph), show(&plan));
        }
    }
    assert!(spanning > 0);
}
