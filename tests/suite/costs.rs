//! The cost model: `commsat cost`, `commsat calibrate`, cluster files and overrides.

use std::fs;

use commsat::{CostModel, Operation, optimize_with_costs};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Ran, cases, commsat_in, root, snapshot, stem};

const KINDS: [&str; 5] = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"];
const GIB: u64 = 1 << 30;

/// A folder to run commands in.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn run(&self, line: &str) -> Ran {
        commsat_in(self.0.path(), line.split_whitespace())
    }

    fn cost(&self, kind: &str, bytes: u64, ranks: u32, options: &str) -> Value {
        let said =
            self.run(&format!("cost {kind} --bytes {bytes} --ranks {ranks} --json {options}"));
        serde_json::from_str(&said.succeeded()).unwrap()
    }

    fn time(&self, kind: &str, bytes: u64, ranks: u32, options: &str) -> f64 {
        self.cost(kind, bytes, ranks, options)["time_us"].as_f64().unwrap()
    }

    /// The predicted time of `graph` as it is written.
    fn graph_time(&self, graph: &str, options: &str) -> f64 {
        self.write("job.graph", graph);
        self.run(&format!("optimize job.graph --no-default-rules --report r.json {options}"))
            .succeeded();
        let report = fs::read(self.0.path().join("r.json")).unwrap();
        serde_json::from_slice::<Value>(&report).unwrap()["before"]["time_us"].as_f64().unwrap()
    }
}

fn case(name: &str) -> String {
    fs::read_to_string(root().join("tests/cases/costs").join(name)).unwrap()
}

/// What nccl-tests would print for nodes of four GPUs.
fn table(ranks: u32, rows: impl IntoIterator<Item = (u64, f64)>) -> String {
    let hosts = (0..ranks).map(|rank| {
        format!("# Rank {rank} Group 0 Pid 1 on n{} device 0 [0x07] NVIDIA H100\n", rank / 4)
    });
    let rows = rows.into_iter().map(|(bytes, time)| {
        let half = format!("{time:.2} 1.00 1.00 0");
        format!("{bytes} {} float sum -1 {half} {half}\n", bytes / 4)
    });
    hosts.chain(rows).collect()
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value / expected - 1.0).abs() <= tolerance, "{value} is not near {expected}");
}

#[test]
fn each_preset_picks_its_algorithms() {
    let (desk, mut text) = (Desk::new(), String::new());
    for preset in cases("clusters") {
        for (kind, ranks) in
            [("all_reduce", 8), ("all_reduce", 80), ("all_gather", 80), ("all_to_all", 16)]
        {
            for bytes in [1 << 10, 1 << 24, GIB] {
                let line = format!(
                    "cost {kind} --bytes {bytes} --ranks {ranks} --cluster {}",
                    stem(&preset)
                );
                text += &desk.run(&line).succeeded();
            }
        }
    }
    snapshot("costs", "presets", &text);
}

#[test]
fn no_collective_is_faster_than_its_bytes_can_leave_a_node() {
    let desk = Desk::new();
    // Ten nodes, each with eight ports of 50 GB/s.
    let leave = |bytes: f64| bytes / 400e3;
    let shares = [2.0 * 0.9, 0.9, 0.9, 8.0 * 0.9, 1.0];
    for (kind, share) in KINDS.into_iter().zip(shares) {
        let (time, bound) = (desk.time(kind, 16 * GIB, 80, ""), leave(share * (16 * GIB) as f64));
        assert!(bound < time && time < 1.35 * bound, "{kind}: {time} against {bound}");
    }
}

#[test]
fn a_group_is_priced_by_the_nodes_that_it_spans() {
    let desk = Desk::new();
    let time = |group: &str| {
        let gather = format!("group g = {group}\ny = all_gather(x, dim=0, group=g)");
        desk.graph_time(
            &format!("commsat graph 1\nworld 16\ninput x: u8[{GIB}]\n{gather}\noutput y"),
            "",
        )
    };
    let (within, across) = (time("[[0, 7]]"), time("[[7, 8]]"));
    assert_near(within, desk.time("all_gather", 2 * GIB, 2, ""), 1e-4);
    assert_near(across, desk.time("all_gather", 2 * GIB, 2, "--nodes 2"), 1e-4);
    assert!(across > 5.0 * within);
    assert_eq!(time("[[0, 1], [7, 8]]"), across);
}

#[test]
fn files_of_version_1_keep_their_meaning() {
    let desk = Desk::new();
    desk.write("old.toml", &case("../frozen/v1.cluster.toml"));
    let time = |kind, bytes, ranks| desk.time(kind, bytes, ranks, "--cluster old.toml --nodes 2");
    assert_eq!(time("broadcast", 1, 4), 7.0);
    assert_eq!(time("all_gather", 1500, 4), 45.0);
    // One port of 46 GB/s carries half of the tensor.
    assert_near(time("all_gather", 92_000_000_000, 2), 1e6, 0.01);

    desk.write("costs.toml", &case("../frozen/v1.costs.toml"));
    let time = |kind| desk.time(kind, 1, 4, "--costs costs.toml");
    assert_eq!([time("all_gather"), time("broadcast")], [30.0, 100.0]);
}

#[test]
fn overrides_go_from_the_most_specific_to_the_default() {
    let desk = Desk::new();
    let time = |costs: &str| {
        desk.write("costs.toml", costs);
        desk.graph_time(&case("mixed.graph"), "--costs costs.toml")
    };
    // A product, one fused kernel, a collective and a call.
    assert_eq!(time("collective = 100\nmatmul = 5\ndefault = 1"), 107.0);
    assert_eq!(time("collective = 100\nall_reduce = 20\ndefault = 0"), 20.0);
    assert_eq!(time("pointwise = 3\nexp = 8\ndefault = 0"), 8.0);
    assert_eq!(time("call = 2\n\"call:lib.solve\" = 40\ndefault = 0"), 40.0);
    assert_eq!(time("call = 2\n\"call:lib.other\" = 40\ndefault = 0"), 2.0);
    assert_eq!(desk.time("all_to_all", GIB, 8, "--costs costs.toml"), 0.0);
}

#[test]
fn a_cost_model_of_the_users_changes_the_plan() {
    struct Expensive(&'static str);
    impl CostModel for Expensive {
        fn time_us(&self, operation: &Operation<'_>) -> Option<f64> {
            let is_dear = operation.name() == self.0 && operation.ranks() == 2;
            let columns = operation.operand_shapes()[0][1] as f64;
            Some(if is_dear { 1e6 * columns + operation.predicted_us() } else { f64::NAN })
        }
    }
    let graph = fs::read_to_string(root().join("tests/cases/explain/gram.graph")).unwrap();
    let plan = |expensive, cluster: &str| {
        optimize_with_costs(&graph, cluster, Expensive(expensive)).unwrap()
    };
    let (reduced, gathered) =
        (plan("all_gather", "a100-sxm"), plan("all_reduce", &case("../frozen/v1.cluster.toml")));
    assert!(!reduced.graph.contains("all_gather(") && !gathered.graph.contains("all_reduce("));
    assert_near(reduced.before_us, 16e6, 1e-4);
    assert!(reduced.after_us < 1e3);
}

#[test]
fn attention_is_priced_by_its_arithmetic() {
    let desk = Desk::new();
    let time = |variant: &str, arguments: &str| {
        let ty = "bf16[4, 32, 16384, 128]";
        let target = format!("aten._scaled_dot_product_{variant}.default");
        let call = format!(
            "call(x, target=\"{target}\", args=[{arguments}], result={ty}, purity=\"pure\")"
        );
        desk.write("gpu.toml", &case("../frozen/v1.cluster.toml"));
        desk.graph_time(
            &format!("commsat graph 1\nworld 1\ninput x: {ty}\ny = {call}\noutput y"),
            "--cluster gpu.toml",
        )
    };
    let full = 4.0 * (4.0 * 32.0 * 16384.0 * 16384.0 * 128.0) / 350e6;
    assert_near(time("flash_attention", "$0, $0, $0"), full, 0.01);
    assert_near(time("flash_attention", "$0, $0, $0, 0.0, true"), full / 2.0, 0.01);
    assert_near(time("efficient_attention", "$0, $0, $0, none, true, 0.0, false"), full, 0.01);
    assert_near(
        time("flash_attention_backward", "$0, $0, $0, $0, is_causal=true"),
        1.25 * full,
        0.01,
    );
}

#[test]
fn calibration_recovers_a_cluster_for_sizes_and_groups_that_were_not_timed() {
    let desk = Desk::new();
    let slow = case("../frozen/v1.cluster.toml")
        .replace("gpus_per_node = 8", "gpus_per_node = 4")
        .replace("gb_per_s = 46.0", "gb_per_s = 11.0")
        .replace("gb_per_s = 367.0", "gb_per_s = 200.0");
    desk.write("slow.toml", &slow);
    let truth = |kind, bytes, ranks| desk.time(kind, bytes, ranks, "--cluster slow.toml");
    for (name, kind, ranks) in
        [("AllGather.log", "all_gather", 4), ("alltoall_8.txt", "all_to_all", 8)]
    {
        let sizes = (10..=32).step_by(2).map(|power| 1 << power);
        desk.write(name, &table(ranks, sizes.map(|bytes| (bytes, truth(kind, bytes, ranks)))));
    }
    desk.run("calibrate AllGather.log alltoall_8.txt -o fit.toml").succeeded();
    let unseen = [("all_gather", 4), ("all_to_all", 8), ("reduce_scatter", 2), ("all_reduce", 40)];
    for (kind, ranks) in unseen {
        for bytes in [1 << 15, 1 << 29, 1 << 35] {
            assert_near(
                desk.time(kind, bytes, ranks, "--cluster fit.toml"),
                truth(kind, bytes, ranks),
                0.05,
            );
        }
    }
}

#[test]
fn calibration_reads_output_as_it_is_pasted() {
    let desk = Desk::new();
    desk.write("all_gather.txt", &case("pasted.txt"));
    let ran = desk.run("calibrate all_gather.txt -o fit.toml");
    snapshot("costs", "pasted", &format!("{}{}", ran.stderr, ran.stdout));
    // The header outranks the name. One outlier gives way to its repeat, one to its neighbours.
    let time = |bytes| desk.time("all_reduce", bytes, 4, "--cluster fit.toml");
    assert_eq!([1024, 4096, 16384, 65536, GIB].map(time), [30.0, 31.0, 33.0, 36.8, 36500.0]);

    let given = desk.run("calibrate all_gather.txt --kind broadcast").succeeded();
    assert!(given.contains("broadcast on 4 ranks in 2 nodes") && !given.contains("all_reduce"));
}

#[test]
fn calibration_keeps_what_its_tables_do_not_cover() {
    let desk = Desk::new();
    desk.write("old.toml", &case("../frozen/v1.cluster.toml"));
    desk.write("all_reduce.txt", &table(4, [(1024, 20.0)]));
    desk.run("calibrate all_reduce.txt --cluster old.toml -o new.toml").succeeded();
    let time =
        |kind, nodes| desk.time(kind, 1024, 4, &format!("--cluster new.toml --nodes {nodes}"));
    assert_eq!([time("all_reduce", 1), time("broadcast", 1)], [20.0, 7.0]);
    assert_near(time("all_gather", 2), 40.24, 1e-9);
}

#[test]
fn bad_input_is_refused_by_name() {
    let (desk, sample) = (Desk::new(), case("../frozen/v1.cluster.toml"));
    let cluster = "cost all_reduce --bytes 1 --ranks 2 --cluster";
    let costs = "cost all_reduce --bytes 1 --ranks 2 --costs";
    let calibrate = "calibrate -o out.toml";
    let files = [
        (cluster, "missing.toml", sample.replace("tensor_tflops = 700.0\n", "")),
        (cluster, "negative.toml", sample.replace("= 367.0", "= -367.0")),
        (cluster, "nan.toml", sample.replace("latency_us = 22.0", "latency_us = nan")),
        (cluster, "zero.toml", sample.replace("gpus_per_node = 8", "gpus_per_node = 0")),
        (cluster, "percent.toml", sample.replace("interference = 0.25", "interference = 25")),
        (cluster, "unknown.toml", sample.replace("[switch]", "[swich]")),
        (cluster, "later.toml", sample.replace("version = 1", "novelty = 1\nversion = 2")),
        (cluster, "unordered.toml", sample.replace("[3000,", "[300,")),
        (costs, "misspelt.toml", "matmull = 5".to_owned()),
        (costs, "view.toml", "transpose = 5".to_owned()),
        (costs, "refund.toml", "matmul = -5".to_owned()),
        (calibrate, "all_reduce_empty.txt", table(8, [(0, 1.0)])),
        (calibrate, "all_reduce_headless.txt", table(0, [(8, 1.0)])),
        (calibrate, "nameless.txt", table(8, [(8, 1.0)])),
    ];
    let mut lines = vec![
        format!("{cluster} h100-smx"),
        format!("{cluster} absent.toml"),
        "cost all_reduce --bytes 1 --ranks 16 --nodes 1".to_owned(),
    ];
    for (command, name, text) in files {
        desk.write(name, &text);
        lines.push(format!("{command} {name}"));
    }
    let said = lines.iter().map(|line| format!("$ commsat {line}\n{}\n", desk.run(line).failed(2)));
    snapshot("costs", "refusals", &said.collect::<String>());
    assert!(!desk.0.path().join("out.toml").exists());
}
