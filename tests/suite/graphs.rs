//! The `.graph` format.

use std::fs;
use std::path::Path;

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
