//! The rule language as its authors meet it: its messages, its formatter and its catalogue.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::support::{cases, commsat, commsat_in, keep_current, root, snapshot, stem};

const CORE: &str = "tests/cases/language/core.rules";
const FEATURES: &str = "tests/cases/language/features.rules";
const UNTIDY: &str = "tests/cases/layout/untidy.rules";

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn formatted(text: &str) -> String {
    let folder = folder_with(&[("pack.rules", text)]);
    commsat_in(folder.path(), ["rules", "fmt", "pack.rules"]).succeeded();
    read(folder.path().join("pack.rules"))
}

#[test]
fn every_mistake_of_a_file_is_reported_in_one_run() {
    for case in cases("tests/cases/bad_rules") {
        let messages = commsat(["rules", "list", case.to_str().unwrap()]).failed(2);
        snapshot("bad_rules", stem(&case), &messages);
    }
}

#[test]
fn unused_names_are_only_warnings() {
    let ran = commsat(["rules", "list", "tests/cases/language/warnings.rules"]);
    snapshot("language", "warnings", &ran.stderr);
    assert!(ran.succeeded().contains("unused_variable"));
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let listed = |text: &str| {
        let folder = folder_with(&[("pack.rules", text)]);
        let ran = commsat_in(folder.path(), ["rules", "list", "--markdown", "pack.rules"]);
        (ran.status, ran.stdout, ran.stderr)
    };
    for text in [UNTIDY, "tests/cases/bad_rules/syntax.rules"].map(read) {
        assert_eq!(listed(&windows(&text)), listed(&text));
    }
    assert_eq!(formatted(&windows(&read(UNTIDY))), formatted(&read(UNTIDY)));
}

#[test]
fn input_that_is_no_rule_file_is_refused() {
    let rule = |right: String| format!("rule r {{ neg(x) => {right} }}");
    let inputs = [
        (rule("neg(".repeat(10_000)), "brackets nest more than 64 deep"),
        (rule("-".repeat(10_000) + "1"), "is too long"),
        (rule("if(".repeat(60)), "expected an expression"),
        (rule("if true then x else ".repeat(300) + "x"), "is too long"),
        (rule("if ".repeat(100_000)), "error: "),
        ("commsat graph 1\nworld 2\n".to_owned(), "expected `rules`, found `graph`"),
    ];
    for (text, message) in inputs {
        let folder = folder_with(&[("pack.rules", &text)]);
        let messages = commsat_in(folder.path(), ["rules", "list", "pack.rules"]).failed(2);
        assert!(messages.contains(message), "{messages}");
    }
}

#[test]
fn formatting_gives_one_layout_and_then_rests() {
    let tidy = formatted(&read(UNTIDY));
    snapshot("language", "layout", &tidy);
    assert_eq!(formatted(&tidy), tidy);
    assert_eq!(formatted("\n\n"), "");
}

#[test]
fn checking_the_layout_prints_a_diff_and_writes_nothing() {
    let untidy = "rule r { neg(neg(x)) => x }\n";
    let folder = folder_with(&[("a.rules", untidy), ("b.rules", &formatted(untidy))]);
    let ran = commsat_in(folder.path(), ["rules", "fmt", "--check", "a.rules", "b.rules"]);
    assert_eq!(
        ran.stdout,
        "--- a.rules\n+++ a.rules\n@@ -1 +1,3 @@\n\
         -rule r { neg(neg(x)) => x }\n+rule r {\n+    neg(neg(x)) => x\n+}\n"
    );
    assert_eq!(ran.failed(1), "error: `commsat rules fmt` would change a.rules\n");
    assert_eq!(read(folder.path().join("a.rules")), untidy);
    assert_eq!(commsat_in(folder.path(), ["rules", "fmt", "--check", "b.rules"]).succeeded(), "");
}

#[test]
fn a_syntax_error_keeps_every_file_from_being_formatted() {
    let files = [("a.rules", "rule r { neg(neg(x)) => x }"), ("b.rules", "rule r { neg(x }")];
    let folder = folder_with(&files);
    let messages = commsat_in(folder.path(), ["rules", "fmt", "."]).failed(2);
    assert!(messages.contains("b.rules:1:16"), "{messages}");
    for (name, text) in files {
        assert_eq!(read(folder.path().join(name)), text);
    }
    commsat_in(folder.path(), ["rules", "fmt", "a.rules", "./a.rules"]).succeeded();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), files.len());
}

#[test]
fn the_rule_reference_is_current() {
    keep_current("docs/rules.md", &commsat(["rules", "list", "--markdown"]).succeeded());
}

#[test]
fn a_pack_is_listed_without_those_that_it_uses() {
    snapshot("language", "list", &commsat(["rules", "list", FEATURES]).succeeded());
    let operators = "tests/cases/language/operators.rules";
    snapshot(
        "language",
        "reference",
        &commsat(["rules", "list", "--markdown", operators]).succeeded(),
    );
}

/// The names of the rules that led to the plan of a graph in `tests/cases/language`, and the plan.
fn optimized(graph: &str, options: &[&str]) -> (Vec<String>, String) {
    let folder = tempfile::tempdir().unwrap();
    let [plan, report] =
        ["plan", "report"].map(|name| folder.path().join(name).display().to_string());
    let graph = format!("tests/cases/language/graphs/{graph}.graph");
    let arguments = ["optimize", &graph, "--objective", "bytes", "-o", &plan, "--report", &report];
    commsat(arguments.iter().chain(options).chain(&["--no-check-rules"])).succeeded();
    let report: serde_json::Value = read(report).parse().unwrap();
    (report["rules"].as_object().unwrap().keys().cloned().collect(), read(plan))
}

#[test]
fn the_rules_of_these_tests_are_sound() {
    let verdicts = commsat(["rules", "check", FEATURES, CORE]).succeeded();
    assert!(verdicts.ends_with(" tested, 0 trusted, 0 refuted\n"), "{verdicts}");
}

#[test]
fn each_feature_of_the_language_rewrites_a_graph() {
    let cases = [
        ("odd_gathered", "odd_gathered"),
        ("join_then_reduce", "join_then_reduce"),
        ("slice_twice", "slice_twice"),
        ("sum_once", "sum_once"),
        ("scatter_and_gather", "scatter_and_gather"),
        ("one_extreme", "one_extreme"),
        ("fuse_gate", "fuse_gate"),
        ("vllm", "sum_once"),
        ("typed_only", ""),
    ];
    for (graph, wanted) in cases {
        let (rules, plan) = optimized(graph, &["--no-default-rules", "--rules", FEATURES]);
        assert_eq!(rules.join(" "), wanted, "{graph}");
        snapshot("language/plans", graph, &plan);
    }
}

#[test]
fn the_core_of_the_language_works_alone_and_beside_built_in_rules_of_the_same_names() {
    let (rules, plan) = optimized("core", &["--no-default-rules", "--rules", CORE]);
    assert_eq!(rules.len(), read(CORE).matches("rule ").count(), "{rules:?}");
    snapshot("language/plans", "core", &plan);
    let (_, beside) = optimized("core", &["--rules", CORE]);
    assert!(beside.contains("reduce_scatter(") && !beside.contains("all_gather(x"), "{beside}");
}

#[test]
fn a_stage_sees_the_results_of_those_before_it_and_no_others() {
    let rules_used = |ranks: usize, inner: &str, outer: &str| {
        let pack = format!(
            "rule inner {{ cumsum(x, dim=d) => x where size(x, d) == 1 stage {inner} }}
            rule outer {{ amax(amax(x, dims=d), dims=d) => amax(x, dims=d) stage {outer} }}"
        );
        let graph = format!(
            "commsat graph 1
            world {ranks}
            input x: f32[4096, 64]
            output amax(cumsum(amax(x, dims=[1]), dim=1), dims=[1])"
        );
        let folder = folder_with(&[("pack.rules", &pack), ("job.graph", &graph)]);
        let command = "explain job.graph --no-default-rules --rules pack.rules --no-check-rules";
        let said = commsat_in(folder.path(), command.split(' ')).succeeded();
        ["inner", "outer"].map(|rule| said.contains(rule))
    };
    assert_eq!(rules_used(2, "algebra", "kernels"), [true, true]);
    assert_eq!(rules_used(2, "kernels", "algebra"), [true, false]);
    assert_eq!(rules_used(2, "algebra", "routing"), [true, false]);
    assert_eq!(rules_used(16, "algebra", "routing"), [true, true]);
}

#[test]
fn a_variadic_variable_can_stand_for_all_operands_of_a_wide_operator() {
    let pack = r#"operator wide(a, b, c, d, e) { torch "lib.wide" type a purity pure }
        rule twice { neg(neg(wide(xs...))) => wide(xs...) }"#;
    let folder = folder_with(&[("pack.rules", pack)]);
    commsat_in(folder.path(), ["rules", "list", "pack.rules"]).succeeded();
}
