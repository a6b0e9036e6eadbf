//! `rules check`, the check of `--rules`, and `--verify`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::jobs::Job;
use crate::support::{cases, commsat, commsat_cached, commsat_in, keep_current, snapshot, stem};

const HEADER: &str = "commsat graph 1\nworld 4\n";
const GATHERED_RELU: &str = r#"input x: f32[8, 8]
output shard(relu(all_gather(x, dim=0, group=world)), dim=0, group=world)
"#;

#[test]
fn the_built_in_rules_are_sound() {
    let printed = commsat(["rules", "check", "--json"]).succeeded();
    let checked: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let rules = checked["rules"].as_array().unwrap();
    assert!(rules.iter().all(|rule| rule["verdict"] != "trusted"), "{printed}");
    let obstacles = rules.iter().map(|x| (x["name"].as_str().unwrap(), x["reason"].clone()));
    let obstacles = serde_json::Value::from_iter(obstacles);
    assert_eq!(obstacles.get("contract_gathered"), Some(&serde_json::Value::Null));
    keep_current("rules/proofs.json", &format!("{obstacles:#}\n"));
}

#[test]
fn sound_rules_raise_no_false_alarm() {
    let printed = commsat(["rules", "check", "tests/cases/sound.rules"]).succeeded();
    let verdicts = printed.lines().filter_map(|line| {
        let (name, verdict) = line.split_once(" ... ")?;
        let confined = verdict.split("; ").find(|part| part.starts_with("aggressive"))?;
        Some(format!("{name}: {confined}\n"))
    });
    snapshot("soundness", "confined", &verdicts.collect::<String>());
}

#[test]
fn unsound_rules_are_rejected_with_a_counterexample() {
    for case in cases("tests/cases/unsound") {
        let ran = commsat([Path::new("rules"), Path::new("check"), &case]);
        let rules = ran.stdout.lines().filter(|line| line.starts_with("rule "));
        let mut written = rules.filter(|line| !line.contains("_definition"));
        assert!(written.all(|line| line.ends_with("... refuted")), "{}", ran.stdout);
        snapshot("unsound", stem(&case), &ran.failed(1));
    }
}

#[test]
fn rules_that_never_stop_are_malformed() {
    let ran = commsat(["rules", "check", "tests/cases/endless.rules"]);
    snapshot("soundness", "endless", &ran.failed(2));
}

/// A folder with a graph as `job.graph` and one rule as `own.rules`.
fn workplace(graph: &str, rule: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("job.graph"), format!("{HEADER}{graph}")).unwrap();
    write_rule(folder.path(), rule);
    folder
}

fn write_rule(folder: &Path, rule: &str) {
    fs::write(folder.join("own.rules"), format!("commsat rules 1\nrule own {{ {rule} }}\n"))
        .unwrap();
}

/// A rule for each verdict but `refuted`. The prover knows nothing of the bits of an integer.
const PASSING: &str = r#"
    rule negated { neg(neg(x)) => x }
    rule masked {
        broadcast(sub(remainder(x, 8), and(x, 7)), root=_, group=_) => mul(x, 0)
        where dtype(x) == i64
    }
    rule counts { relu(x) => x trusted }"#;

fn with_passing_rules(more: &str) -> tempfile::TempDir {
    let graph = "input x: i64[64]
        output broadcast(sub(remainder(relu(neg(neg(x))), 8), and(x, 7)), root=0, group=world)";
    let folder = workplace(graph, "");
    fs::write(folder.path().join("own.rules"), format!("{PASSING}\n{more}")).unwrap();
    folder
}

#[test]
fn the_check_gives_one_of_four_verdicts() {
    let folder = with_passing_rules("rule wrong { abs(x) => x }");
    let run = |command: &str| commsat_in(folder.path(), command.split(' '));
    let text = run("rules check own.rules").stdout;
    assert!(text.ends_with("... refuted\n1 proved, 1 tested, 1 trusted, 1 refuted\n"), "{text}");

    let ran = run("rules check own.rules --json");
    let json: Value = ran.stdout.parse().unwrap();
    assert!(ran.failed(1).contains("rule `wrong` is unsound"));
    let field =
        |name| Value::from_iter(json["rules"].as_array().unwrap().iter().map(|x| x[name].clone()));
    assert_eq!(field("name"), json!(["negated", "masked", "counts", "wrong"]));
    assert_eq!(field("verdict"), json!(["proved", "tested", "trusted", "refuted"]));
    let obstacle = json["rules"][1]["reason"].as_str().unwrap();
    assert!(text.contains(&format!("instances; not proved: {obstacle}\n")), "{text}");

    let reference = run("rules list own.rules --markdown").succeeded();
    for told in ["`reassociate`, proved.*", &format!("Not proved: {obstacle}."), "Refuted: rule"] {
        assert!(reference.contains(told), "{reference}");
    }
}

#[test]
fn a_plan_reports_the_verdicts_on_the_rules_that_it_uses() {
    let folder = with_passing_rules("rule idle { abs(abs(x)) => abs(x) }");
    let optimize = |options: &str| {
        let command = "optimize job.graph --rules own.rules --no-default-rules \
            --report report.json --html page.html";
        let words = command.split(' ').chain(options.split_whitespace());
        let printed = commsat_in(folder.path(), words).succeeded();
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        (printed, read("report.json").parse::<Value>().unwrap(), read("page.html"))
    };
    let (printed, report, page) = optimize("");
    let verdicts = json!({"counts": "trusted", "masked": "tested", "negated": "proved"});
    assert_eq!(report["verdicts"], verdicts);
    let tested = format!("masked is tested: {}", report["unproved"]["masked"].as_str().unwrap());
    for told in ["verdicts: 1 proved, 1 tested, 1 trusted", &tested] {
        assert!(printed.contains(told) && page.contains(told), "{printed}");
    }
    let (_, unchecked, _) = optimize("--no-check-rules");
    assert_eq!(unchecked["verdicts"]["masked"], "trusted");
}

#[test]
fn a_file_with_an_estimate_under_where_opens_and_fails_only_its_check() {
    let folder = workplace(GATHERED_RELU, "neg(neg(x)) => x where rounds(x) == 0");
    let run = |command: &str| commsat_in(folder.path(), command.split(' '));
    run("rules list own.rules").succeeded();
    run("optimize job.graph --rules own.rules --no-check-rules").succeeded();
    let why = run("optimize job.graph --rules own.rules").failed(1);
    assert!(why.contains("move this guard from `where` to `limit`"), "{why}");
    write_rule(folder.path(), "neg(neg(x)) => x limit rounds(x) == 0");
    run("optimize job.graph --rules own.rules").succeeded();
}

#[test]
fn a_users_rules_are_checked_once_for_each_text() {
    let folder = workplace(GATHERED_RELU, "relu(relu(x)) => relu(x)");
    let (cache, command) = (folder.path().join("cache"), "optimize job.graph --rules own.rules");
    let optimize = || commsat_cached(folder.path(), &cache, command.split(' '));
    assert_eq!(optimize().failed(0), "checking the rules in own.rules\n");
    assert_eq!(optimize().failed(0), "");
    write_rule(folder.path(), "relu(x) => x");
    for _ in 0..2 {
        assert!(optimize().failed(1).contains("error: rule `own` is unsound"));
    }
}

#[test]
fn plans_keep_sums_that_cancel_and_scales_that_protect() {
    for case in cases("tests/cases/numerics") {
        let job = Job::from_case(&case);
        job.commsat(&[
            "optimize",
            "job.graph",
            "--objective",
            "bytes",
            "--verify",
            "-o",
            "plan.graph",
        ])
        .succeeded();
        let plan = fs::read_to_string(job.path("plan.graph")).unwrap();
        assert!(!plan.contains("all_gather("), "{plan}");
        fs::write(job.path("job.graph"), plan).unwrap();
        job.run(&[]).succeeded();
        job.assert_outputs();
    }
}

#[test]
fn a_users_rule_is_used_only_in_the_dtypes_in_which_it_keeps_its_bound() {
    let rule = r#"sum(all_gather(x, dim=0, group=g), dims=[0])
        => all_reduce(sum(x, dims=[0]), op="sum", group=g)"#;
    let folder = workplace("", rule);
    let (cache, command) = (folder.path().join("cache"), "optimize job.graph --rules own.rules");
    let optimize = |dtype: &str, options: &str| {
        let graph = "output sum(all_gather(x, dim=0, group=world), dims=[0])";
        let text = format!("{HEADER}input x: {dtype}[64, 4]\n{graph}");
        fs::write(folder.path().join("job.graph"), text).unwrap();
        let command = format!("{command} --no-default-rules --objective bytes {options}");
        commsat_cached(folder.path(), &cache, command.split_whitespace())
    };
    let first = optimize("bf16", "");
    assert!(first.stderr.contains("rule `own` is aggressive in floats of 16 bits or fewer"));
    let is_used = |ran: crate::support::Ran| ran.succeeded().contains("own (1)");
    assert!(!is_used(first) && !is_used(optimize("bf16", "")) && !is_used(optimize("f16", "")));
    assert!(is_used(optimize("f32", "")) && is_used(optimize("bf16", "--numerics aggressive")));
}

#[test]
fn a_users_rule_is_not_used_backwards_where_that_loses_digits() {
    let total = |x| format!("all_reduce({x}, op=\"sum\", group=world)");
    let (apart, joined) = (format!("sub({}, {})", total("a"), total("b")), total("sub(a, b)"));
    let inputs = "input a: f32[4]\ninput b: f32[4]";
    let graph = format!("{inputs}\noutput {}, {}, exp({apart}), {joined}", total("a"), total("b"));
    let folder = workplace("", &format!("{apart} => {joined}"));
    fs::write(folder.path().join("job.graph"), format!("{HEADER}{graph}")).unwrap();
    let command = "optimize job.graph --rules own.rules --no-default-rules --objective bytes \
        --passes none -o -";
    // The second run reads the verdict from the cache.
    for _ in 0..2 {
        let ran = commsat_cached(folder.path(), &folder.path().join("cache"), command.split(' '));
        assert!(ran.succeeded().contains("sub(a, b)"));
    }
}

#[test]
fn a_wide_product_is_stored_in_version_1() {
    let path = "tests/cases/frozen/v1.wide.graph";
    assert!(commsat(["show", path]).succeeded().contains("f32[2, 2] = matmul(a, b, wide=true)"));
}

#[test]
fn verify_stops_the_plan_of_an_unchecked_rule() {
    let folder = workplace(GATHERED_RELU, "relu(x) => x");
    let command = "optimize job.graph --rules own.rules --no-check-rules --verify -o plan.graph";
    snapshot("soundness", "mismatch", &commsat_in(folder.path(), command.split(' ')).failed(1));
    assert!(!folder.path().join("plan.graph").exists());
}

#[test]
fn verify_finds_the_bits_of_an_exact_plan_unchanged() {
    let folder = workplace(GATHERED_RELU, "");
    let printed = commsat_in(folder.path(), ["optimize", "job.graph", "--verify"]).succeeded();
    assert!(printed.contains("shard_of_gather") && printed.contains("bit for bit"), "{printed}");
}

#[test]
fn verify_reports_both_errors_of_a_bf16_plan() {
    let graph = "input x: bf16[4096, 16]
        whole = all_gather(x, dim=0, group=world)
        output matmul(transpose(whole, perm=[1, 0]), whole)";
    let folder = workplace(graph, "");
    let command = "optimize job.graph --verify --objective bytes --report report.json";
    let printed = commsat_in(folder.path(), command.split(' ')).succeeded();
    assert!(printed.contains("results up to rounding"), "{printed}");
    let report = fs::read(folder.path().join("report.json")).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    for side in ["original_error", "plan_error"] {
        let error = report["verification"][side].as_f64().unwrap();
        assert!((1e-4..1e-2).contains(&error), "{side} is {error}");
    }
}

#[test]
fn verify_names_an_operator_that_cannot_run() {
    let graph = r#"input x: f32[4]
        output call(x, target="lib.f", args=[$0], result=f32[4], purity="pure")"#;
    let folder = workplace(graph, "");
    let why = commsat_in(folder.path(), ["optimize", "job.graph", "--verify"]).failed(2);
    assert!(why.contains("commsat has no kernel for `lib.f`"), "{why}");
}
