//! An effect holds back only what depends on it, and what must stay in order with it.

use std::fs;

use crate::support::commsat;

const INPUTS: &str = "commsat graph 1\nworld 8
    input x: f32[512, 64]\ninput y: f32[64, 64]\ninput z: f32[64, 64]\ninput n: i64[2]";
const GATHER: &str = "whole = all_gather(x, dim=0, group=world)";
const GRAM: &str = "gram = matmul(transpose(whole, perm=[1, 0]), whole)";
const RANDOM: &str = "aten.rand_like.default";
const UNKNOWN: &str = "lib.unknown";

fn effect(name: &str, target: &str, operand: &str) -> String {
    let attrs = r#"args=[$0], result=f32[64, 64], purity="effectful""#;
    format!("{name} = call({operand}, target=\"{target}\", {attrs})")
}

fn sum(name: &str, operand: &str) -> String {
    format!("{name} = all_reduce({operand}, op=\"sum\", group=world)")
}

/// The plan's effects by name and its collectives and waits by kind, in order.
fn plan(lines: &[&str], options: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let [input, plan] = ["in", "plan"].map(|name| folder.path().join(name));
    fs::write(&input, format!("{INPUTS}\n{}", lines.join("\n"))).unwrap();
    let arguments = ["optimize", input.to_str().unwrap(), "-o", plan.to_str().unwrap()];
    commsat(arguments.iter().chain(options)).succeeded();
    let text = fs::read_to_string(plan).unwrap();
    let steps =
        text.lines().filter_map(|line| match line.split_once(" = ")?.1.split_once('(')?.0 {
            "call" | "item" => line.split(':').next(),
            op => (op.starts_with("all_") || op == "wait").then_some(op),
        });
    Vec::from_iter(steps).join(" ")
}

/// The same without overlap.
fn rewritten(lines: &[&str]) -> String {
    plan(lines, &["--objective", "bytes", "--passes", "bucket"])
}

#[test]
fn a_rewrite_spans_an_effect_that_it_does_not_depend_on() {
    let around = |target| rewritten(&[GATHER, &effect("a", target, "y"), GRAM, "output gram, a"]);
    assert_eq!(around(RANDOM), "a all_reduce");
    assert_eq!(around(UNKNOWN), "all_reduce a");

    let dependent = effect("a", RANDOM, "exp(y)");
    assert_eq!(rewritten(&[GATHER, &dependent, GRAM, "output add(gram, a)"]), "a all_reduce");
}

#[test]
fn collectives_merge_across_an_effect_unless_it_may_communicate_or_links_them() {
    let between = |target, operand, second| {
        let (a, q) = (effect("a", target, operand), sum("q", second));
        rewritten(&[&sum("p", "y"), &a, &q, "output add(p, q), a"])
    };
    assert_eq!(between(RANDOM, "z", "a"), "a all_reduce");
    assert_eq!(between(RANDOM, "p", "a"), "all_reduce a all_reduce");
    assert_eq!(between(UNKNOWN, "z", "z"), "all_reduce a all_reduce");
}

#[test]
fn random_calls_keep_their_order_under_a_collective() {
    let (a, b) = (effect("a", RANDOM, "y"), effect("b", RANDOM, "y"));
    assert_eq!(plan(&[&a, &b, GATHER, "output b, whole"], &[]), "all_gather a b wait");

    let late = effect("a", RANDOM, "p");
    assert_eq!(plan(&[&sum("p", "y"), &late, &b, "output a, b"], &[]), "all_reduce a b");
}

#[test]
fn a_host_read_holds_back_only_the_sizes_that_use_it() {
    let read = |index: usize| {
        let count = format!("slice(n, dim=0, start={index}, end={})", index + 1);
        format!("u{index} = item({count}, symbol=\"u{index}\")")
    };
    let (p, q) = (sum("p", "y"), sum("q", "z"));
    let sized = sum("r", "full(value=1, shape=[<u0>], dtype=f32)");
    let lines = [&*p, &read(0), &read(1), &sized, &q, "output p, q, r"];
    let bucketed = plan(&lines, &["--no-default-rules", "--passes", "bucket"]);
    assert_eq!(bucketed, "u0 u1 all_reduce all_reduce");
    let raised = plan(&lines, &["--no-default-rules", "--passes", "raise,sink,fill,polish"]);
    assert!(raised.starts_with("all_reduce ") && raised.contains("u1 "), "{raised}");
    assert!(raised.rfind("all_reduce") > raised.find("u1"), "{raised}");
}
