//! The order of a plan, its buckets and pipelines, and its memory.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Ran, cases, commsat, commsat_in, root, snapshot, stem};

struct Plan {
    text: String,
    report: Value,
}

impl Plan {
    /// Schedules the graph in `text`, with no rules.
    fn of_text(text: &str, options: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [input, plan, report] = ["in", "plan", "report"].map(|name| folder.path().join(name));
        fs::write(&input, text).unwrap();
        let [input, plan, report] = [&input, &plan, &report].map(|path| path.to_str().unwrap());
        let arguments = ["optimize", input, "--no-default-rules", "-o", plan, "--report", report];
        commsat(arguments.iter().chain(options)).succeeded();
        let report = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
        Self { text: fs::read_to_string(plan).unwrap(), report }
    }

    fn of(name: &str, options: &[&str]) -> Self {
        Self::of_text(&case(name), options)
    }

    /// The names of its nodes.
    fn order(&self) -> String {
        let definitions =
            self.text.lines().filter(|line| line.ends_with(')') && line.contains('='));
        Vec::from_iter(definitions.map(|line| line.split(':').next().unwrap())).join(" ")
    }

    fn figure(&self, side: &str, name: &str) -> f64 {
        self.report[side][name].as_f64().unwrap()
    }

    fn speedup(&self) -> f64 {
        self.figure("before", "time_us") / self.figure("after", "time_us")
    }

    fn collectives(&self) -> &Value {
        &self.report["after"]["collectives"]
    }
}

fn case(name: &str) -> String {
    fs::read_to_string(root().join(format!("tests/cases/schedule/{name}.graph"))).unwrap()
}

fn optimize(name: &str, options: &[&str]) -> Ran {
    let input = format!("{name}.graph");
    let arguments = ["optimize", &input, "--no-default-rules"];
    commsat_in(&root().join("tests/cases/schedule"), arguments.iter().chain(options))
}

/// The order of each case under each pass alone, and under several.
fn orders(options: &[&str]) -> String {
    let mut text = String::new();
    for path in cases("tests/cases/schedule/orders") {
        text += &format!("{}\n", stem(&path));
        for passes in ["none", "raise", "sink", "fill", "raise,sink", "raise,sink,fill"] {
            let name = format!("orders/{}", stem(&path));
            let plan = Plan::of(&name, &[&["--passes", passes], options].concat());
            text += &format!("  {passes:16} {}\n", plan.order());
        }
    }
    text
}

#[test]
fn each_pass_has_its_order_alone_and_with_the_others() {
    snapshot("schedule", "orders", &orders(&[]));
}

#[test]
fn each_pass_has_its_order_under_overridden_costs() {
    snapshot(
        "schedule",
        "orders_overridden",
        &orders(&["--costs", "tests/cases/schedule/costs.toml"]),
    );
}

#[test]
fn a_plan_is_priced_in_its_own_order_and_is_not_made_worse() {
    let plan = Plan::of("orders/dependent_pair", &[]);
    assert!(plan.speedup() > 1.15);
    let again = Plan::of_text(&plan.text, &["--passes", "none"]);
    assert_eq!(again.report["before"], plan.report["after"]);
    assert_eq!(again.text, plan.text);
}

#[test]
fn overlap_gains_what_interference_leaves() {
    let graph = r#"commsat graph 1
        world 8
        input x: bf16[8192, 8192]
        output all_reduce(x, op="sum", group=world), matmul(x, x)"#;
    let preset = fs::read_to_string(root().join("clusters/h100-sxm.toml")).unwrap();
    let saved_us = |share: f64| {
        let cluster = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
        fs::write(&cluster, format!("interference = {share:?}\n{preset}")).unwrap();
        let plan = Plan::of_text(graph, &["--cluster", cluster.path().to_str().unwrap()]);
        plan.figure("before", "time_us") - plan.figure("after", "time_us")
    };
    assert!((saved_us(0.25) / saved_us(0.0) - 0.75).abs() < 0.01);
    assert_eq!(saved_us(1.0), 0.0);
}

#[test]
fn a_pinned_group_stays_together_and_fuses_only_within() {
    assert_eq!(Plan::of("pinned", &[]).order(), "scaled shifted clipped total side total_done out");
    let kept = Plan::of("pinned", &["--pin", "scaled,side"]);
    assert_eq!(kept.order(), "scaled side shifted clipped total out");

    let time_us = |pin: &[&str]| Plan::of("pinned", pin).figure("after", "time_us");
    assert_eq!(time_us(&["--pin", "scaled,shifted,clipped"]), time_us(&[]));
    assert!(time_us(&["--pin", "scaled,shifted"]) > time_us(&[]));
    let with_collective = Plan::of("pinned", &["--pin", "clipped,total"]);
    assert_eq!(with_collective.order(), "scaled shifted clipped total side total_done out");
}

#[test]
fn a_plan_keeps_its_pins_in_either_form() {
    for form in ["graph", "json"] {
        let plan = Plan::of("pinned", &["--pin", "scaled,shifted", "--emit", form]);
        let again = Plan::of_text(&plan.text, &[]);
        assert!(again.text.contains("\npin scaled, shifted\n"), "{}", again.text);
        assert_eq!(again.report["before"], plan.report["after"]);
    }
}

#[test]
fn rules_leave_pinned_operators_alone() {
    let job = ["optimize", "tests/cases/explain/gram.graph", "--objective", "bytes"];
    assert!(commsat(job).succeeded().contains("contract_gathered"));
    let pinned = commsat(job.iter().chain(&["--pin", "whole"])).succeeded();
    assert!(!pinned.contains("_gathered"), "{pinned}");
}

#[test]
fn bad_options_are_refused() {
    let refusals = [
        &["--pin", "scaled,shiftd"][..],
        &["--pin", "grad,scaled"],
        &["--pin", "scaled,clipped"],
        &["--pin", "scaled,shifted", "--pin", "shifted,clipped"],
        &["--passes", "rise"],
        &["--memory-limit", "lots"],
        &["--memory-limit", "1MiB"],
    ];
    let said = refusals.map(|options| {
        format!("$ {}\n{}", options.join(" "), optimize("pinned", options).failed(2))
    });
    snapshot("schedule", "refusals", &said.join("\n"));
}

#[test]
fn buckets_keep_the_values_on_every_dimension() {
    let plan = Plan::of("buckets", &["--objective", "bytes", "--verify"]);
    let counts = json!({"all_gather": 1, "all_reduce": 5, "all_to_all": 1, "reduce_scatter": 1});
    assert_eq!(*plan.collectives(), counts);
    assert_eq!(plan.figure("after", "wire_bytes"), plan.figure("before", "wire_bytes"));
    assert_eq!(plan.report["numerics"], "reassociate");
}

#[test]
fn exact_numerics_keep_float_sums_out_of_buckets() {
    let plan = Plan::of("buckets", &["--objective", "bytes", "--numerics", "exact", "--verify"]);
    let counts = json!({"all_gather": 1, "all_reduce": 9, "all_to_all": 1, "reduce_scatter": 3});
    assert_eq!(*plan.collectives(), counts);
    assert_eq!(plan.report["numerics"], "exact");
}

#[test]
fn buckets_form_no_cycle() {
    let plan = Plan::of("crossed", &["--objective", "bytes", "--verify"]);
    assert_eq!(*plan.collectives(), json!({"all_gather": 1, "all_reduce": 2}));
}

/// A graph of one all_reduce for each of `sizes`, with `between` after each.
fn reductions(sizes: &[usize], between: &str) -> String {
    let lines = sizes.iter().enumerate().map(|(i, size)| {
        let between = between.replace('#', &i.to_string());
        format!(
            "input x{i}: f32[{size}]\noutput all_reduce(x{i}, op=\"sum\", group=world)\n{between}\n"
        )
    });
    format!("commsat graph 1\nworld 8\n{}", String::from_iter(lines))
}

#[test]
fn a_bucket_takes_only_what_is_worth_its_copy() {
    let graph = reductions(&[100, 1 << 26, 100, 1 << 26, 100], "");
    assert_eq!(*Plan::of_text(&graph, &[]).collectives(), json!({"all_reduce": 3}));
    let fewest = Plan::of_text(&graph, &["--objective", "bytes"]);
    assert_eq!(*fewest.collectives(), json!({"all_reduce": 1}));
}

#[test]
fn no_bucket_and_no_wait_crosses_an_effect() {
    let effect = r#"log# = call(target="lib.log", args=[], result=unknown, purity="effectful")"#;
    let plan = Plan::of_text(&reductions(&[100, 100], effect), &[]);
    assert_eq!(plan.order(), "all_reduce log0 all_reduce_1 log1");
}

#[test]
fn a_pipeline_is_cut_only_where_it_pays_and_may_round() {
    let plan = Plan::of("mlp", &[]);
    assert!(plan.speedup() > 1.08, "{}", plan.speedup());
    assert!(plan.text.contains("rows_chunk_1") && plan.text.contains("out_chunk_1"));
    assert_eq!(plan.report["numerics"], "reassociate");

    let whole = json!({"all_gather": 1, "reduce_scatter": 1});
    for option in ["--numerics=exact", "--objective=bytes", "--passes=raise,sink,fill"] {
        assert_eq!(*Plan::of("mlp", &[option]).collectives(), whole, "{option}");
    }
    let small = case("mlp").replace("1024", "16").replace("8192", "64").replace("7168", "64");
    assert_eq!(*Plan::of_text(&small, &[]).collectives(), whole);
}

#[test]
fn exchanges_and_gathers_of_a_contracted_dimension_are_pipelined() {
    for (name, mark) in [
        ("experts", "returned_chunk_1"),
        ("heads_in", "heads_chunk_1"),
        ("heads_out", "heads_chunk_1"),
        ("contraction", "= concat(out_chunk, out_chunk_1"),
        ("partial_products", "= addmm(out_chunk, "),
    ] {
        let plan = Plan::of(name, &[]);
        assert!(plan.speedup() > 1.1 && plan.text.contains(mark), "{}", plan.text);
        assert_eq!(plan.figure("after", "wire_bytes"), plan.figure("before", "wire_bytes"));
        assert_eq!(plan.report["numerics"], "reassociate");

        let exact = Plan::of(name, &["--numerics=exact"]);
        assert_eq!(*exact.collectives(), exact.report["before"]["collectives"], "{name}");
    }
    let small = case("experts").replace("1024", "16").replace("2048", "64").replace("4096", "64");
    assert_eq!(*Plan::of_text(&small, &[]).collectives(), json!({"all_to_all": 2}));
}

#[test]
fn with_room_for_two_gathered_weights_no_more_are_live() {
    // The nine inputs and two activations take 4 MiB each.
    let mebibytes = |weights: u32| f64::from(11 * 4 + weights * 32);
    let within =
        |weights| Plan::of("layers", &["--memory-limit", &format!("{}MiB", mebibytes(weights))]);
    let (one, two) = (within(1), within(2));
    assert_eq!(one.figure("after", "peak_bytes"), mebibytes(1) * 1048576.0);
    assert_eq!(two.figure("after", "peak_bytes"), mebibytes(2) * 1048576.0);
    assert!(two.figure("after", "time_us") < one.figure("after", "time_us"));

    let refusal = optimize("layers", &["--memory-limit", "75MiB"]).failed(2);
    assert!(refusal.contains("the least that can be met is 76.0 MiB"), "{refusal}");
}

#[test]
fn prefetching_stops_at_the_default_limit() {
    // Gathers far outrun these matmuls, and each takes 2 GiB.
    let layers = (1..=4).map(|i| {
        let product = format!("matmul(h{}, all_gather(w{i}, dim=0, group=world))", i - 1);
        format!("input w{i}: bf16[4096, 32768]\nh{i} = {product}\n")
    });
    let start = "commsat graph 1\nworld 8\ninput h0: bf16[4096, 32768]";
    let graph = format!("{start}\n{}output h4", String::from_iter(layers));
    let growth =
        |plan: &Plan| plan.figure("after", "peak_bytes") - plan.figure("before", "peak_bytes");
    // A pipeline would hide the gathers in less memory.
    let whole = "--passes=raise,sink,fill,polish";
    let bounded = Plan::of_text(&graph, &[whole]);
    let free = Plan::of_text(&graph, &[whole, "--memory-limit", "80GB"]);
    assert!(growth(&bounded) <= f64::from(1 << 30) && growth(&free) > f64::from(1 << 30));
    assert!(free.speedup() > bounded.speedup());
}

#[test]
fn keys_that_many_heads_share_go_around_a_ring() {
    let plan = Plan::of("ring", &[]);
    assert!(plan.text.contains("permute(") && !plan.text.contains("all_gather("));
    assert!(plan.speedup() > 1.03, "{}", plan.speedup());
    assert!(optimize("ring", &[]).succeeded().contains("attention runs as a ring"));
}
