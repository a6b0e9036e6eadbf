//! The `.graph` format.

use std::fs;
use std::path::Path;

use crate::import::show_files;
use crate::support::{cases, commsat, commsat_in, snapshot, stem};

#[test]
fn graphs_print_and_parse_back() {
    let folder = tempfile::tempdir().unwrap();
    for case in cases("tests/cases/graphs") {
        let shown = commsat([Path::new("show"), &case]).succeeded();
        snapshot("graphs", stem(&case), &shown);
        fs::write(folder.path().join("again"), &shown).unwrap();
        assert_eq!(commsat_in(folder.path(), ["show", "again"]).succeeded(), shown);
    }
}

#[test]
fn malformed_graphs_are_refused_with_their_lines() {
    for case in cases("tests/cases/bad_graphs") {
        snapshot("bad_graphs", stem(&case), &commsat([Path::new("show"), &case]).failed(2));
    }
}

#[test]
fn a_mistake_in_every_line_is_not_reported_without_end() {
    let lines = (0..20_000).map(|n| format!("y{n} = neg(x)\nz{n} = neg(y{n})\n"));
    let text = format!("commsat graph 1\nworld 1\n{}", String::from_iter(lines));
    let message = show_files(&[("a", text.as_bytes())], &["a"]).failed(2);
    assert_eq!(message.matches("error: unknown value `x`").count(), 50);
}

#[test]
fn a_frozen_job_with_schemas_says_what_a_call_writes() {
    let shown = commsat(["show", "tests/cases/frozen/v1.schemas.job.json"]).succeeded();
    for wanted in ["assume \"the caller clears `x`\"", "args=[$0, written($1)]", "update y ="] {
        assert!(shown.contains(wanted), "{shown}");
    }
}
