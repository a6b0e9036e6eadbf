//! `rules test`, on the built-in packs and on a user's own.

use std::fs;

use crate::support::{commsat, commsat_in, snapshot, stem};

const PACK: &str = r#"
use gather

rule relu_twice { relu(relu(x)) => relu(x) numerics exact }

test twice {
    fires relu_twice
    silent shard_of_gather
    graph {
        world 2
        input x: f32[4]
        output relu(relu(x))
    }
}
"#;

/// The command writes the plans, and insta judges them.
#[test]
fn built_in_packs_pass_their_tests_and_match_their_snapshots() {
    let fresh = tempfile::tempdir().unwrap();
    commsat(["rules", "test", "rules", "--bless", "--snapshots", fresh.path().to_str().unwrap()])
        .succeeded();
    for pack in fs::read_dir(fresh.path()).unwrap().map(Result::unwrap) {
        for test in fs::read_dir(pack.path()).unwrap().map(|entry| entry.unwrap().path()) {
            let text = fs::read_to_string(&test).unwrap();
            let folder = format!("rules/{}", pack.file_name().display());
            snapshot(&folder, stem(&test), text.split_once("\n---\n").unwrap().1);
        }
    }
    // This also refuses a snapshot that no test has.
    commsat(["rules", "test", "rules", "--snapshots", "snapshots/rules"]).succeeded();
}

#[test]
fn a_users_pack_is_blessed_compared_and_cleaned() {
    let folder = tempfile::tempdir().unwrap();
    let run = |pack: &str, flags: &[&str]| {
        fs::write(folder.path().join("mine.rules"), pack).unwrap();
        commsat_in(folder.path(), ["rules", "test", "mine.rules"].iter().chain(flags))
    };
    assert!(
        run(PACK, &[]).failed(1).contains("there is no snapshot snapshots/mine/twice.snap yet")
    );
    assert_eq!(
        run(PACK, &["--bless"]).succeeded(),
        "test mine::twice ... blessed\n1 passed, 0 failed\n"
    );
    assert_eq!(run(PACK, &[]).succeeded(), "test mine::twice ... ok\n1 passed, 0 failed\n");
    snapshot("rule_tests", "changed_plan", &run(&PACK.replace("f32[4]", "f32[5]"), &[]).failed(1));

    let renamed = PACK.replace("test twice", "test again");
    assert!(run(&renamed, &[]).failed(1).contains("snapshots/mine/twice.snap belongs to no test"));
    run(&renamed, &["--bless"]).succeeded();
    assert!(!folder.path().join("snapshots/mine/twice.snap").exists());

    let swapped = PACK
        .replace("fires relu_twice", "silent relu_twice")
        .replace("silent shard", "fires shard");
    snapshot("rule_tests", "wrong_expectations", &run(&swapped, &["--bless"]).failed(1));
    snapshot(
        "rule_tests",
        "malformed_graph",
        &run(&PACK.replace("output relu(", "output rellu("), &[]).failed(2),
    );
}
