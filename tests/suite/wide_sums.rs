//! A long sum of all_reduced norms, as in gradient clipping, must not flood the search.

use std::fs;

use serde_json::Value;

use crate::support::commsat_in;

#[test]
fn the_search_of_a_chain_of_norms_ends_within_its_budget() {
    for sum in ["add(TOTAL, NORM)", "add(NORM, TOTAL)"] {
        let mut text = "commsat graph 1\nworld 8\ninput t0: f32[1]\n".to_owned();
        for i in 1..=200 {
            let norm =
                format!(r#"all_reduce(sum(mul(g{i}, g{i}), dims=[0]), op="sum", group=world)"#);
            let sum = sum.replace("TOTAL", &format!("t{}", i - 1)).replace("NORM", &norm);
            text += &format!("input g{i}: f32[64]\nt{i} = {sum}\n");
        }
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("in.graph"), text + "output t200").unwrap();
        let command = ["optimize", "in.graph", "--objective=bytes", "--report=report.json"];
        commsat_in(folder.path(), command).succeeded();
        let report = fs::read(folder.path().join("report.json")).unwrap();
        let report: Value = serde_json::from_slice(&report).unwrap();
        assert_eq!(report["unfinished_regions"], 0, "{sum}");
        assert_eq!(report["after"]["collectives"]["all_reduce"], 1, "{sum}");
    }
}
