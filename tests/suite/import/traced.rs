//! Programs that PyTorch traced and ran. `tests/fixtures/generate` made them and their results.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use super::{CASES, assert_has, assert_matches_pytorch, read_json, show_files};
use crate::support::{cases, commsat, commsat_in, root, snapshot, stem};

/// Each form of each case, with the case's folder and its `case.json`.
fn jobs() -> impl Iterator<Item = (PathBuf, PathBuf, Value)> {
    cases(CASES).into_iter().flat_map(|case| {
        let facts = read_json(&root().join(&case).join("case.json"));
        let forms = ["dynamo", "export", "functional", "fx", "log", "script", "trace"]
            .map(|form| case.join(form));
        let forms = forms.into_iter().filter(|job| root().join(job).exists());
        forms.map(move |job| (job, case.clone(), facts.clone()))
    })
}

fn show(job: &str) -> String {
    commsat(["show", &format!("{CASES}/{job}")]).succeeded()
}

#[test]
fn imported_graphs_compute_what_pytorch_did() {
    for (job, case, facts) in jobs() {
        if let Some(tolerance) = facts["tolerance"].as_f64() {
            assert_matches_pytorch(&job, &case, tolerance);
        }
    }
}

#[test]
fn their_plans_compute_it_too() {
    let folder = TempDir::new().unwrap();
    let plan = folder.path().join("plan.graph");
    for (job, case, facts) in jobs() {
        if let Some(tolerance) = facts["tolerance"].as_f64() {
            commsat([
                Path::new("optimize"),
                &job,
                Path::new("--objective=bytes"),
                Path::new("-o"),
                &plan,
            ])
            .succeeded();
            assert_matches_pytorch(&plan, &case, tolerance);
        }
    }
}

#[test]
fn imported_graphs_parse_back() {
    for (job, ..) in jobs().filter(|(.., facts)| facts["expect"]["refuse"].is_null()) {
        // Stored values are not part of the text.
        let text = commsat([Path::new("show"), &job]).succeeded().replace("\nstored ", "\ninput ");
        let again = show_files(&[("g", text.as_bytes())], &["g"]).succeeded();
        assert_eq!(again, text, "{}", job.display());
    }
}

#[test]
fn graphs_are_canonical() {
    for job in [
        "collective_spellings/export",
        "host_integers/fx",
        "lars_no_grad/export",
        "mlp_stored_weights/export",
        "muon_torch_optim/fx",
        "opaque_operators/export",
        "ranks_differ/fx",
        "ranks_reorder/fx",
        "ranks_sit_out/export",
        "ranks_uneven/export",
        "trap_gathered_output/fx",
    ] {
        snapshot("import", &job.replace('/', "_"), &show(job));
    }
}

#[test]
fn a_shard_is_lifted_only_where_the_ranks_prove_it() {
    for form in ["export", "fx"] {
        let uneven = show(&format!("muon_uneven_rows/{form}"));
        assert_has(&uneven, "pad(grad, dim=0, after={0, 0, 0, 3})");
        assert_has(&uneven, "dim=0, start=0, end=125)");
        assert_has(&uneven, "dim=0, group=world, sizes={32, 32, 32, 29})");
        assert_has(&show(&format!("muon_columns/{form}")), "all_gather(grad, dim=1, group=world)");
        assert_has(&show(&format!("muon_mesh/{form}")), "shard(add_10, dim=0, group=g1)");
        assert_has(&show(&format!("trap_first_chunk/{form}")), "dim=0, start=0, end=32)");
        let other_axis = show(&format!("trap_mesh_other_axis/{form}"));
        assert_has(&other_axis, "start={0, 0, 32, 32}, end={32, 32, 64, 64})");
    }
}

#[test]
fn the_example_keeps_its_source_lines() {
    let graph = commsat(["show", "examples/muon"]).succeeded();
    assert_has(&graph, "bf16[65536, 64] = all_gather(");
    assert_has(&graph, "dim=0, group=world) @ \"export.py:");
}

#[test]
fn jobs_that_would_hang_are_refused() {
    for (job, case, _) in jobs().filter(|(.., facts)| facts["expect"]["refuse"] == true) {
        let message = commsat_in(&root().join(&job), ["show", "job.json"]).failed(2);
        snapshot("import", &format!("{}_{}", stem(&case), stem(&job)), &message);
    }
}
