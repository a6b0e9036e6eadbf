//! `commsat explain`.

use std::path::Path;

use crate::support::{cases, commsat, snapshot, stem};

#[test]
fn each_kind_of_reason_is_given() {
    for case in cases("tests/cases/explain") {
        snapshot("explain", stem(&case), &commsat([Path::new("explain"), &case]).succeeded());
    }
}

#[test]
fn a_rule_that_is_too_loose_names_the_option_that_allows_it() {
    let said =
        commsat(["explain", "tests/cases/explain/gram.graph", "--numerics", "exact"]).succeeded();
    let line = said.lines().find(|line| line.contains("`contract_gathered`")).unwrap();
    assert!(line.ends_with("needs `--numerics reassociate`"), "{said}");
}
