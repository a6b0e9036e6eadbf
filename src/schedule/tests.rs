//! The scheduler on random graphs: against the optimum, and against its constraints.

use itertools::Itertools;

use super::overlap::{nanoseconds, overlap};
use super::rebuild::with_waits;
use super::work::{TaskId, Work};
use super::{Goal, Pass, Passes, estimate, pin, schedule, verify, verify_effects};
use crate::cost::{Cluster, Objective};
use crate::ir::{Attr, DType, Graph, Group, Int, NodeId, Op, Purity, Rebuild, TensorType, Type};

/// Matmuls, joins and all_reduces of several sizes, whose times are of one order.
fn random_graph(random: &mut fastrand::Rng, operators: u32) -> Graph {
    let mut graph = Graph::new(8);
    let matrix = |graph: &mut Graph, rows: Int, columns: i64| {
        let ty = TensorType::new(DType::BF16, [rows, columns.into()]);
        graph.add_input(&format!("in{}", graph.len()), ty.into(), None).unwrap()
    };
    let mut values = vec![matrix(&mut graph, Int::Const(4096), 4096)];
    for _ in 0..operators {
        let mut pick = || values[random.u32(..values.len() as u32) as usize];
        let (x, y) = (pick(), pick());
        let sum = [("op", "sum".into()), ("group", Group::world(8).into())];
        let added = match random.u32(..6) {
            0 | 1 => graph.add("", Op::AllReduce, &[x], &sum),
            2 => graph.add("", Op::Concat, &[x, y], &[("dim", 1i64.into())]),
            _ => {
                let rows = graph[x].ty.shape()[1].clone();
                let weight = matrix(&mut graph, rows, 1024 << random.u32(..4));
                graph.add("", Op::Matmul, &[x, weight], &[])
            }
        };
        values.push(added.unwrap());
    }
    graph.outputs = Vec::<NodeId>::from(&values[1..]);
    graph
}

/// Tries every order that could beat `best`. It waits for a collective where it is first used.
fn search(work: &Work, ends: &mut [Option<f64>], now: f64, drained: f64, best: &mut f64) {
    let left = work.ids().filter(|&id| ends[id].is_none()).collect_vec();
    let time_left = |communicates: bool| -> f64 {
        let tasks = left.iter().map(|&id| &work.tasks[id]);
        tasks.filter(|t| t.is_collective() == communicates).map(|t| t.price.time_us).sum()
    };
    let bound = (now + time_left(false)).max(now.max(drained) + time_left(true));
    if bound >= *best - 1e-6 {
        return;
    } else if left.is_empty() {
        *best = bound;
    }
    for &id in &left {
        let task = &work.tasks[id];
        let operands_at = task.needs.iter().try_fold(now, |at, &n| Some(at.max(ends[n]?)));
        let Some(issue) = operands_at else { continue };
        let start = if task.is_collective() { issue.max(drained) } else { issue };
        let end = *ends[id].insert(start + task.price.time_us);
        match task.is_collective() {
            true => search(work, ends, issue, end, best),
            false => search(work, ends, end, drained, best),
        }
        ends[id] = None;
    }
}

#[test]
fn small_graphs_come_within_three_percent_of_the_optimum() {
    const GRAPHS: u32 = 100;
    let (mut random, cluster) = (fastrand::Rng::with_seed(1), Cluster::default());
    let (mut given, mut scheduled) = (0.0, 0.0);
    for _ in 0..GRAPHS {
        let operators = random.u32(6..=12);
        let graph = random_graph(&mut random, operators);
        let (plain, work) = (Work::new(&graph, &cluster), Work::new(&with_waits(&graph), &cluster));
        let time_us = |order: &[TaskId]| nanoseconds(&work, order) as f64 / 1e3;
        let found = time_us(&overlap(&work, Passes::default(), f64::INFINITY));
        let mut optimum = found + 0.01;
        search(&plain, &mut vec![None; plain.tasks.len()], 0.0, 0.0, &mut optimum);
        assert!(optimum < found + 0.005, "the search misses an order that the scheduler found");
        given += time_us(&work.ids().collect_vec()) / optimum / f64::from(GRAPHS);
        scheduled += found / optimum / f64::from(GRAPHS);
    }
    println!("over the optimum: {given:.4} as given, {scheduled:.4} scheduled");
    assert!(given > 1.2, "the graphs leave too little to gain: {given}");
    assert!(scheduled < 1.03, "{scheduled}");
}

/// `graph` with effects strewn in, pinned groups, and few enough outputs that memory is freed.
fn constrained(graph: &Graph, random: &mut fastrand::Rng, cluster: &Cluster) -> Graph {
    let mut rebuild = Rebuild::with_inputs(graph);
    for (id, _) in graph.nodes() {
        let value = rebuild.value(id);
        if random.u32(..15) == 0 {
            let purity = if random.bool() { Purity::Ordered } else { Purity::Effectful };
            let effect = [
                ("target", "lib.log".into()),
                ("args", Attr::list([Attr::Operand(0)])),
                ("result", Type::Unknown.into()),
                ("purity", purity.into()),
            ];
            rebuild.add((id, "_log"), Op::Call, &[value], &effect);
        }
    }
    let mut graph = rebuild.finish();
    let used = graph.nodes().flat_map(|(_, node)| node.operands.clone()).collect_vec();
    graph.outputs.retain(|id| !used.contains(id));
    for _ in 0..3 {
        let names = (0..3)
            .map(|_| graph[NodeId(random.u32(..graph.len() as u32) as usize)].name.to_string());
        let groups = [names.collect()];
        graph = pin(graph.clone(), &groups, cluster).unwrap_or(graph);
    }
    graph
}

#[test]
fn every_schedule_keeps_its_effects_its_pins_and_its_limit() {
    let (mut random, cluster) = (fastrand::Rng::with_seed(2), Cluster::default());
    let (mut pins, mut refusals, mut gains) = (0, 0, 0);
    for _ in 0..200 {
        let graph = constrained(&random_graph(&mut random, 24), &mut random, &cluster);
        let before = estimate(&graph, &cluster);
        let all = [Pass::Raise, Pass::Sink, Pass::Fill, Pass::Polish, Pass::Bucket];
        let mut goal = Goal {
            has_own_lengths: false,
            cluster: &cluster,
            objective: if random.bool() { Objective::Time } else { Objective::Bytes },
            passes: all.into_iter().filter(|_| random.u32(..4) > 0).collect(),
            may_round: true,
            memory_limit: before.peak_bytes / 100 * random.u64(85..130),
        };
        let best = schedule(&graph, &[], &goal).unwrap_or_else(|refusal| {
            let text = refusal.to_string();
            goal.memory_limit = text.rsplit(' ').next().unwrap().trim_matches('`').parse().unwrap();
            refusals += 1;
            schedule(&graph, &[], &goal).expect("the least limit can be met")
        });
        verify(&best.graph).and(verify_effects(&best.graph, &graph)).unwrap();
        assert!(best.estimate.peak_bytes <= goal.memory_limit);
        let [old, new] = [&before, &best.estimate].map(|side| goal.objective.score(side.price()));
        assert!(new <= old || before.peak_bytes > goal.memory_limit);
        gains += usize::from(new < old);

        let runs = best.graph.launches().into_iter().map(|l| best.graph[l.nodes[0]].pin).dedup();
        assert_eq!(runs.flatten().count(), graph.pins().len(), "a pinned group is in pieces");
        pins += graph.pins().len();
    }
    assert!(pins > 20 && refusals > 20 && gains > 100, "{pins} {refusals} {gains}");
}
