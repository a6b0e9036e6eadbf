//! `rules discover`, and `--without`.

use std::fs;

use tempfile::TempDir;

use crate::support::{Ran, commsat_in};

const RELU: &str = "commsat graph 1\nworld 4\ninput x: f32[1024, 1024]
output shard(relu(all_gather(x, dim=0, group=world)), dim=0, group=world)\n";

struct Folder(TempDir);

impl Folder {
    fn with_graph(graph: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("job.graph"), graph).unwrap();
        Self(folder)
    }

    fn run(&self, line: &str) -> Ran {
        commsat_in(self.0.path(), line.split(' '))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn assert_is_a_finished_pack(&self, name: &str) {
        self.run(&format!("rules fmt --check {name}")).succeeded();
        self.run(&format!("rules test {name}")).succeeded();
        let checked = self.run(&format!("rules check {name}"));
        assert_eq!((checked.status, &*checked.stderr), (0, ""));
        let mut verdicts = checked.stdout.lines().filter(|line| line.starts_with("rule "));
        assert!(verdicts.all(|line| line.contains("... proved")), "{}", checked.stdout);
    }
}

#[test]
fn rules_that_were_taken_away_are_found_again_for_a_graph() {
    let folder = Folder::with_graph(RELU);
    let plan = |options: &str| {
        folder.run(&format!("optimize job.graph --no-default-rules -o -{options}")).succeeded()
    };
    assert!(plan("").contains("all_gather("));
    let summary =
        folder.run("rules discover job.graph --no-default-rules -o new.rules").succeeded();
    assert!(summary.ends_with("new proved rules: 2\n"), "{summary}");
    assert!(!plan(" --rules new.rules").contains("all_gather("));
    folder.assert_is_a_finished_pack("new.rules");

    // What is known is not found again, and the old snapshots go with the old rules.
    fs::copy(folder.0.path().join("new.rules"), folder.0.path().join("old.rules")).unwrap();
    let again = "rules discover job.graph --no-default-rules --rules old.rules -o new.rules";
    assert!(folder.run(again).succeeded().ends_with("new proved rules: 0\n"));
    assert_eq!(fs::read_dir(folder.0.path().join("snapshots/new")).unwrap().count(), 0);
}

#[test]
fn a_search_replaces_only_what_an_earlier_one_wrote() {
    let folder = Folder::with_graph(RELU);
    let search = "rules discover job.graph --no-default-rules";
    let mine = "rule twice { abs(abs(x)) => abs(x) }";
    fs::write(folder.0.path().join("mine.rules"), mine).unwrap();
    fs::create_dir_all(folder.0.path().join("snapshots/new")).unwrap();
    fs::write(folder.0.path().join("snapshots/new/other.snap"), "kept").unwrap();
    folder.run(&format!("{search} -o new.rules")).succeeded();
    assert_eq!(folder.read("snapshots/new/other.snap"), "kept");

    let cases = [("mine.rules", ""), ("job.graph", ""), ("new.rules", " --rules ./new.rules")];
    for (file, known) in cases {
        let before = folder.read(file);
        let refusal = folder.run(&format!("{search}{known} -o {file}")).failed(2);
        assert!(refusal.contains(&format!("will not replace {file}")), "{refusal}");
        assert_eq!(folder.read(file), before);
    }
}

#[test]
fn a_general_search_keeps_its_budget_and_repeats() {
    let folder = Folder::with_graph(RELU);
    let search = "rules discover --without reduce_replica --budget 2 -o";
    let summary = folder.run(&format!("{search} new.rules")).succeeded();
    assert!(summary.contains("left sides examined: 2\n"), "{summary}");
    let pack = folder.read("new.rules");
    assert!(pack.contains(r#"all_reduce(x, op="sum", group=g) => mul(x, ranks(g))"#), "{pack}");
    assert_eq!(folder.run(&format!("{search} -")).succeeded(), pack);
    folder.assert_is_a_finished_pack("new.rules");
}

#[test]
fn a_pack_or_a_rule_can_be_left_out() {
    let folder = Folder::with_graph(RELU);
    let explained = |options: &str| folder.run(&format!("explain job.graph{options}")).succeeded();
    assert!(explained("").contains("No collective stays"));
    assert!(explained(" --without shard_of_gather").contains("commsat rules discover"));
    assert!(explained(" --without gather").contains("commsat rules discover"));
    let refusal = folder.run("explain job.graph --without gahter").failed(2);
    assert!(refusal.contains("did you mean `gather`?"), "{refusal}");
}

#[test]
fn a_failed_search_harms_no_file() {
    let folder = Folder::with_graph("commsat graph 1\nworld 4\noutput x\n");
    fs::write(folder.0.path().join("new.rules"), "kept").unwrap();
    folder.run("rules discover job.graph -o new.rules").failed(2);
    assert_eq!(folder.read("new.rules"), "kept");
    assert!(folder.run("rules discover -o absent/new.rules").failed(2).contains("cannot write"));
}
