//! Cases restated from the tests of XLA's collective passes. The first line of each gives the
//! launches and the bytes of XLA's own result.

use std::fs;

use serde_json::Value;

use crate::support::{cases, commsat, root, stem};

/// These send less than XLA does, at the price of a launch, as `--objective bytes` asks.
const IN_MORE_LAUNCHES: [&str; 1] = ["combine_rs_dimensions"];

#[test]
fn each_plan_is_verified_and_sends_no_more_than_xla_does() {
    let report = tempfile::NamedTempFile::new().unwrap();
    for path in cases("tests/cases/xla") {
        let (name, text) = (stem(&path), fs::read_to_string(root().join(&path)).unwrap());
        let target = |key: &str| -> u64 {
            let (_, rest) = text.split_once(key).unwrap();
            rest.split_whitespace().next().unwrap().parse().unwrap()
        };
        let [input, output] = [&*path, report.path()].map(|path| path.to_str().unwrap());
        commsat(["optimize", input, "--objective=bytes", "--verify", "--report", output])
            .succeeded();
        let report: Value = serde_json::from_slice(&fs::read(output).unwrap()).unwrap();
        let counts = report["after"]["collectives"].as_object().unwrap().values();
        let launches: u64 = counts.map(|count| count.as_u64().unwrap()).sum();
        let bytes = report["after"]["wire_bytes"].as_u64().unwrap();

        let extra = u64::from(IN_MORE_LAUNCHES.contains(&name));
        assert!(launches <= target("launches<=") + extra, "{name}: {launches} launches");
        assert!(bytes + extra <= target("bytes<="), "{name}: {bytes} bytes");
    }
}
