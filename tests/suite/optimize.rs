//! `commsat optimize`, from PyTorch's graphs to plans that give PyTorch's results.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{cases, commsat, commsat_in, root, snapshot};

/// Optimizes `input` into `plan` in a new folder, and returns that with the report.
fn optimize(input: impl AsRef<Path>, options: &[&str]) -> (TempDir, Value) {
    let (folder, input) = (tempfile::tempdir().unwrap(), root().join(input));
    let arguments = ["optimize", input.to_str().unwrap(), "-o", "plan", "--report", "report"];
    commsat_in(folder.path(), arguments.iter().chain(options)).succeeded();
    let report = serde_json::from_slice(&fs::read(folder.path().join("report")).unwrap()).unwrap();
    (folder, report)
}

fn plan(folder: &TempDir) -> String {
    fs::read_to_string(folder.path().join("plan")).unwrap()
}

#[test]
fn muon_trades_its_gather_for_gram_reductions_in_every_spelling() {
    for (case, reductions) in
        [("gram", 5), ("bf16", 5), ("torch_optim", 5), ("uneven_rows", 5), ("mesh", 6)]
    {
        for form in ["export", "fx"] {
            let (_, report) = optimize(
                format!("tests/fixtures/cases/muon_{case}/{form}"),
                &["--objective", "bytes"],
            );
            assert_eq!(
                report["after"]["collectives"],
                json!({"all_reduce": reductions}),
                "{case} {form}"
            );
            let rules = report["rules"].as_object().unwrap().iter();
            let contractions = rules.filter(|(name, _)| {
                name.starts_with("contract_gathered") || name.ends_with("gram_gathered")
            });
            assert!(contractions.map(|(_, n)| n.as_u64().unwrap()).sum::<u64>() >= 5, "{case}");
        }
    }
}

#[test]
fn the_example_gives_one_plan_every_time() {
    let (first, second) = (optimize("examples/muon", &[]).0, optimize("examples/muon", &[]).0);
    assert_eq!(plan(&first), plan(&second));
    snapshot("optimize", "muon_example", &plan(&first));
}

#[test]
fn without_rules_or_with_only_exact_ones_the_gather_stays() {
    for option in ["--no-default-rules", "--numerics=exact"] {
        let (_, report) = optimize("examples/muon", &[option]);
        assert_eq!(report["after"]["collectives"], json!({"all_gather": 1}));
        assert_eq!(report["numerics"], "exact");
    }
}

#[test]
fn the_objective_decides_between_bytes_and_time() {
    let small = "tests/fixtures/cases/muon_gram/fx";
    assert_eq!(optimize(small, &[]).1["after"]["collectives"], json!({"all_gather": 1}));
    let (_, report) = optimize(small, &["--objective", "bytes"]);
    // A 128 x 8 gather, against five 8 x 8 Gram matrices, in f32 on four ranks.
    assert_eq!(report["before"]["wire_bytes"], 128 * 8 * 4 * 3 / 4);
    assert_eq!(report["after"]["wire_bytes"], 2 * 5 * 64 * 4 * 3 / 4);
}

#[test]
fn json_holds_the_same_graph_as_text() {
    for input in cases("tests/cases/graphs")
        .into_iter()
        .chain(["tests/fixtures/cases/mlp_stored_weights/export".into()])
    {
        let shown = |options: &[&str]| {
            commsat_in(optimize(&input, options).0.path(), ["show", "plan"]).succeeded()
        };
        assert_eq!(shown(&["--emit", "json"]), shown(&[]));
    }
}

#[test]
fn a_picture_names_every_node() {
    let (folder, _) = optimize("tests/cases/explain/gram.graph", &["--emit", "dot"]);
    snapshot("optimize", "gram_picture", &plan(&folder));
}

#[test]
fn nothing_moves_across_an_effect() {
    let (folder, report) = optimize("tests/cases/explain/effect.graph", &[]);
    assert_eq!(report["after"]["collectives"], json!({"all_gather": 1}));
    assert!(plan(&folder).find("all_gather(").unwrap() < plan(&folder).find("call(").unwrap());
}

#[test]
fn a_failure_leaves_no_file_and_harms_none() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("plan"), "mine").unwrap();
    let input = root().join("tests/cases/explain/gram.graph");
    let arguments =
        ["optimize", input.to_str().unwrap(), "-o", "plan", "--report", "missing/report"];
    assert!(
        commsat_in(folder.path(), arguments)
            .failed(2)
            .starts_with("error: cannot write missing/report")
    );
    assert_eq!((plan(&folder).as_str(), fs::read_dir(folder.path()).unwrap().count()), ("mine", 1));
}

#[test]
fn frozen_samples_still_open_whole() {
    let folder = "tests/cases/frozen";
    let text = commsat(["show", &format!("{folder}/v1.graph")]).succeeded();
    snapshot("optimize", "frozen_v1", &text);
    assert_eq!(commsat(["show", &format!("{folder}/v1.graph.json")]).succeeded(), text);
    let second = commsat(["show", &format!("{folder}/v2.graph")]).succeeded();
    snapshot("optimize", "frozen_v2", &second);
    assert_eq!(commsat(["show", &format!("{folder}/v2.graph.json")]).succeeded(), second);
    snapshot(
        "optimize",
        "frozen_v1_job",
        &commsat(["show", &format!("{folder}/v1.job.json")]).succeeded(),
    );
    let checked = commsat(["rules", "check", &format!("{folder}/v1.rules")]).succeeded();
    assert!(checked.contains("0 refuted"), "{checked}");

    let (_, report) = optimize("tests/cases/explain/gram.graph", &[]);
    // Whoever reads old reports must find every field in new ones.
    let frozen: Value =
        serde_json::from_slice(&fs::read(root().join(folder).join("v1.report.json")).unwrap())
            .unwrap();
    for (old, new) in [(&frozen, &report), (&frozen["after"], &report["after"])] {
        for (field, value) in old.as_object().unwrap() {
            assert_eq!(
                std::mem::discriminant(value),
                std::mem::discriminant(&new[field]),
                "{field}"
            );
        }
    }
}
