//! Declared operators: their results, their properties and their prices, and rules on trust.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Ran, commsat, commsat_in, root, snapshot, stem};

const KERNELS: &str = "tests/cases/language/kernels.rules";

/// A folder with a job in it, and `KERNELS` as `kernels.rules`.
struct Job(tempfile::TempDir);

impl Job {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(root().join(KERNELS), folder.path().join("kernels.rules")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        Self(folder)
    }

    fn of_graph(body: &str) -> Self {
        Self::with(&[("job", &format!("commsat graph 2\nworld 4\n{body}"))])
    }

    /// One FX dump for both of two ranks.
    fn of_dump(lines: &[&str], schemas: &[&str]) -> Self {
        let inputs = r#"x: "f32[8]", y: "f32[8]""#;
        let dump = format!("def forward(self, {inputs}):\n    {}\n", lines.join("\n    "));
        let job = json!({"world_size": 2, "graphs": {"0": "a", "1": "a"}, "schemas": schemas});
        let made = Self::with(&[("a", &dump), ("job.json", &job.to_string())]);
        let graph = made.run("show job.json").succeeded();
        made.write("job", &graph)
    }

    fn write(self, name: &str, text: &str) -> Self {
        fs::write(self.0.path().join(name), text).unwrap();
        self
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn run(&self, command: &str) -> Ran {
        commsat_in(self.0.path(), command.split_whitespace())
    }

    /// The report and the plan.
    fn optimize(&self, options: &str) -> (Value, String) {
        let rules = "--rules kernels.rules --no-check-rules";
        self.run(&format!("optimize job {rules} -o plan --report report {options}")).succeeded();
        (self.read("report").parse().unwrap(), self.read("plan"))
    }
}

#[track_caller]
fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "`{wanted}` is not in\n{text}");
}

/// Each verdict of `rules check`, without its number of instances and what stopped its proof.
fn verdicts(printed: &str) -> String {
    let line = |line: &str| match line.split_once(", ").filter(|_| line.starts_with("rule ")) {
        Some((verdict, rest)) => {
            let remarks = rest.split_once("instances").unwrap().1;
            format!("{verdict}{}\n", remarks.split("; not proved").next().unwrap())
        }
        None => format!("{line}\n"),
    };
    printed.lines().map(line).collect()
}

#[test]
fn properties_are_checked_where_there_is_a_definition() {
    let printed = verdicts(&commsat(["rules", "check", KERNELS]).succeeded());
    let templates = ["gathered", "after_gather", "sharded", "exchanged", "routed", "broadcast"];
    for template in templates {
        assert_has(&printed.replace("tested", "proved"), &format!("product_{template} ... proved"));
        assert_has(&printed, &format!("quantize_{template} ... trusted"));
    }
    snapshot("declared", "verdicts", &printed);
}

#[test]
fn a_property_that_contradicts_the_definition_is_refuted_once() {
    let ran = commsat(["rules", "check", "tests/cases/language/false_properties.rules"]);
    snapshot("declared", "false_properties", &ran.failed(1));
}

const SUMMED: &str = r#"input x: f32[1000]
    input history: f32[1000]
    h = all_reduce(x, op="sum", group=world)
    output mul(h, h), add(history, h)"#;

#[test]
fn a_kernel_is_chosen_by_its_own_price_and_emitted_as_its_call() {
    let job = Job::of_graph(SUMMED);
    let (report, plan) = job.optimize("--verify");
    snapshot("declared", "fused", &plan);
    assert_eq!(report["after"]["time_us"], 3.0);
    assert_eq!(report["after"]["collectives"], json!({"all_reduce": 1}));
    assert_eq!(report["after"]["wire_bytes"], report["before"]["wire_bytes"]);
    assert_has(&report["assumptions"].to_string(), "`lib.summed.default` computes what `equals`");
    let python = job.optimize("--emit python").1;
    assert_has(
        &python,
        "(*torch.ops.lib.summed.default(x.contiguous(), written, None, world.name), written)",
    );

    // The call stays when the plan is read again, and goes where it costs more than its definition.
    let again = Job::with(&[("job", &plan), ("costs", "\"call:lib.summed.default\" = 500")]);
    assert_eq!(again.optimize("").0["before"], report["after"]);
    assert!(!again.optimize("--costs costs").1.contains("call("));
    let large = Job::of_graph(&SUMMED.replace("1000", "1000000"));
    assert!(!large.optimize("").1.contains("call("));
}

#[test]
fn a_kernel_gets_no_group_that_a_name_cannot_stand_for() {
    for (parts, is_fused) in [("[[0, 2], [1, 3]]", true), ("[[0, 1, 2], [3]]", false)] {
        let job = Job::of_graph(&format!("group g = {parts}\n{}", SUMMED.replace("world", "g")));
        assert_eq!(job.optimize("").1.contains("call("), is_fused, "{parts}");
    }
}

#[test]
fn every_spelling_of_a_call_that_writes_has_the_same_results() {
    let wrapped = |version: &str, arguments: &str, picks: [usize; 2]| {
        let call = format!("torch.ops.higher_order.auto_functionalized{version}");
        let lines = [
            format!("both = {call}(torch.ops.lib.outputs.default, {arguments})"),
            format!("a: \"f32[8]\" = both[{}]", picks[0]),
            format!("b: \"f32[8]\" = both[{}]", picks[1]),
            "return (a, b)".to_owned(),
        ];
        Job::of_dump(&lines.each_ref().map(String::as_str), &[])
    };
    let in_place = [
        r#"a: "f32[8]" = torch.ops.aten.clone.default(x)"#,
        r#"b: "f32[8]" = torch.ops.aten.clone.default(y)"#,
        "done = torch.ops.lib.outputs.default(a, high = b)",
        "return (a, b)",
    ];
    let bases =
        "_x_base_index = 1, _low_base_index = None, _high_base_index = 0, _all_bases = [y, x]";
    let jobs = [
        wrapped("", "x = x, low = None, high = y", [1, 3]),
        wrapped("_v2", bases, [2, 1]),
        Job::of_dump(&in_place, &[]),
    ];
    for job in jobs {
        let job = job.write("costs", "\"call:lib.outputs.default\" = 500");
        let plan = job.optimize("--costs costs --verify").1;
        let outputs = plan.lines().filter_map(|line| line.strip_prefix("output "));
        let values = outputs.map(|name| {
            let line = plan.lines().find(|line| line.starts_with(&format!("{name}:")));
            line.unwrap().split(' ').nth(3).unwrap()
        });
        assert_eq!(Vec::from_iter(values), ["neg(x)", "ceil(x)"], "{plan}");
    }
    let slice = "_x_base_index = 0, _x_slice_dim = 0, _x_slice_start = 0, _x_slice_end = 4, \
        _low_base_index = 1, _all_bases = [x, y]";
    assert_has(
        &wrapped("_v2", slice, [1, 2]).optimize("").1,
        "higher_order.auto_functionalized_v2",
    );
}

#[test]
fn a_call_that_its_declaration_does_not_fit_is_refused_or_stays_opaque() {
    let lines = |group: &str| {
        [
            format!("both = torch.ops.lib.summed.default(x, y, None, '{group}')"),
            r#"square: "f32[8]" = both[1]"#.to_owned(),
            "return (square,)".to_owned(),
        ]
    };
    let job = |group, schemas| Job::of_dump(&lines(group).each_ref().map(String::as_str), schemas);
    let schema = [
        "lib::summed(Tensor x, Tensor(a!) history, Tensor? bias, str group_name) -> (Tensor, Tensor)",
    ];
    let (report, plan) = job("0", &schema).optimize("--verify");
    assert_has(&plan, "args=[$0, written($1), none, world]");
    assert_eq!(report["before"]["collectives"], json!({"all_reduce": 1}));

    let refusal =
        |job: Job| job.run("optimize job --rules kernels.rules --no-check-rules").failed(2);
    assert_has(&refusal(job("0", &[])), "the graph does not record that it writes `history`");
    assert_has(&refusal(job("tp", &schema)), "is the string \"tp\", and no group of the job");

    let other_shapes = Job::of_graph(
        r#"input x: f32[8]
        input y: f32[1]
        all = call(x, y, target="lib.summed", args=[$0, written($1), none, world],
            result=(f32[8], f32[8], f32[1]), purity="effectful")
        output get(all, index=0)"#,
    );
    assert_has(&other_shapes.optimize("").1, "purity=\"effectful\"");
}

fn call(name: &str, operands: &str, arguments: &str, result: &str) -> String {
    format!(
        r#"call({operands}, target="lib.{name}", args=[{arguments}], result={result}, purity="effectful")"#
    )
}

#[test]
fn a_property_carries_a_collective_with_no_rule_of_the_user() {
    let quantized = |dim: usize, smooth: &str, limit: &str| {
        let rows = format!("all_gather(x, dim={dim}, group=world)");
        let shape = if dim == 0 { "32, 64], f32[32" } else { "8, 256], f32[8" };
        let result = format!("(i8[{shape}, 1])");
        let both = call("quantize", &format!("{rows}, s"), &format!("$0, $1, {limit}"), &result);
        let inputs = format!("input x: f32[8, 64]\ninput s: f32[] {smooth}");
        let outputs = "output get(both, index=0), get(both, index=1)";
        Job::of_graph(&format!("{inputs}\nboth = {both}\n{outputs}")).optimize("--objective bytes")
    };
    let (report, plan) = quantized(0, "replicated", "7");
    snapshot("declared", "quantized", &plan);
    assert_eq!(report["after"]["wire_bytes"], 3 * 8 * (64 + 4));
    assert_has(&report["assumptions"].to_string(), "is `independent x along range(ndim(x) - 1)`");
    for (report, _) in [
        quantized(1, "replicated", "7"),
        quantized(0, "", "7"),
        quantized(0, "replicated", "{7, 7, 7, 1}"),
    ] {
        assert_eq!((&report["rules"], &report["assumptions"]), (&json!({}), &json!([])));
    }

    let restored = call("dequantize", "q, scale", "$0, $1", "f32[8, 64]");
    let inputs = "input q: i8[8, 64]\ninput scale: f32[8, 1]";
    let job =
        Job::of_graph(&format!("{inputs}\noutput all_gather({restored}, dim=0, group=world)"));
    assert_eq!(job.optimize("--objective bytes").0["after"]["wire_bytes"], 3 * 8 * (64 + 4));

    let projected = |dtype: &str, op: &str, options: &str| {
        let total = format!("all_reduce(x, op=\"{op}\", group=world), w");
        let inputs = format!("input x: {dtype}[8, 64]\ninput w: {dtype}[64, 2] replicated");
        let output = call("project", &total, "$0, $1", "unknown");
        let job = Job::of_graph(&format!("{inputs}\noutput {output}"));
        let report = job.optimize(&format!("--objective bytes {options}")).0;
        report["before"]["wire_bytes"].as_u64().unwrap()
            / report["after"]["wire_bytes"].as_u64().unwrap()
    };
    assert_eq!([projected("f32", "sum", ""), projected("f32", "max", "")], [32, 1]);
    assert_eq!(
        [projected("bf16", "sum", ""), projected("bf16", "sum", "--numerics aggressive")],
        [1, 32]
    );
}

#[test]
fn a_trusted_rule_is_listed_and_not_checked_while_its_neighbours_are() {
    let trusted = "rule positive { relu(x) => x trusted \"counts are never negative\" }";
    let job = Job::of_graph("input x: f32[8]\noutput relu(x)").write("own.rules", trusted);
    assert_eq!(
        job.run("rules check own.rules").succeeded(),
        "rule own::positive ... trusted\n0 proved, 0 tested, 1 trusted, 0 refuted\n"
    );
    let listed = "rule `positive` is taken on trust (counts are never negative)";
    assert_has(
        &job.run("optimize job --rules own.rules").succeeded(),
        &format!("assumed: {listed}"),
    );
    assert_has(&job.run("optimize job --rules own.rules --verify").failed(1), listed);
    let job = job.write("own.rules", &format!("{trusted}\nrule other {{ abs(x) => x }}"));
    assert_has(&job.run("optimize job --rules own.rules").failed(1), "rule `other` is unsound");
}

#[test]
fn a_lossy_rule_is_used_only_on_request_and_passes_verification() {
    let rule = r#"rule in_steps {
        all_reduce(sin(x), op="sum", group=g) => div(cast(
            all_reduce(cast(round(mul(sin(x), 1000)), dtype=i16), op="sum", group=g), dtype=f32), 1000)
        where dtype(x) == f32, ranks(g) <= 32
        tolerance 0.01
    }"#;
    let graph = "input x: f32[4096]\noutput all_reduce(sin(x), op=\"sum\", group=world)";
    let job = Job::of_graph(graph).write("own.rules", rule);
    let command = "optimize job --rules own.rules --objective bytes --verify";
    assert!(!job.run(command).succeeded().contains("in_steps"));
    let printed = job.run(&format!("{command} --numerics aggressive")).succeeded();
    assert_has(&printed, "assumed: rule `in_steps` may add a relative error of 0.01 at each use");
    let job = job.write("own.rules", &rule.replace("tolerance 0.01", "numerics aggressive"));
    assert_has(&job.run("rules check own.rules").failed(1), "is unsound");
}

#[test]
fn the_optional_packs_are_sound_and_tidy_and_pass_their_tests() {
    commsat(["rules", "fmt", "--check", "rules/optional", "rules/templates", KERNELS]).succeeded();
    let printed = commsat(["rules", "check", "vllm", "flashinfer"]).succeeded();
    snapshot("declared", "optional", &verdicts(&printed));
    assert!(!commsat(["rules", "list"]).succeeded().contains("vllm"));

    let fresh = tempfile::tempdir().unwrap();
    let folder = fresh.path().to_str().unwrap();
    commsat(["rules", "test", "rules/optional", "--bless", "--snapshots", folder]).succeeded();
    for pack in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        for test in fs::read_dir(pack.path()).unwrap().map(|entry| entry.unwrap().path()) {
            let text = fs::read_to_string(&test).unwrap();
            let folder = format!("declared/{}", pack.file_name().display());
            snapshot(&folder, stem(&test), text.split_once("\n---\n").unwrap().1);
        }
    }
}

#[test]
fn the_examples_of_the_manual_are_sound_and_tidy() {
    let (page, job) =
        (fs::read_to_string(root().join("docs/operators.md")).unwrap(), Job::with(&[]));
    let blocks = page.split("```").skip(1).step_by(2).filter_map(|x| x.strip_prefix("rules"));
    let blocks = Vec::from_iter(blocks.map(|block| block.split_once('\n').unwrap()));
    assert!(blocks.len() > 3);
    blocks.into_iter().fold(job, |job, (info, code)| {
        let name = info.strip_prefix(" file=").unwrap_or("example.rules");
        let job = job.write(name, code);
        job.run(&format!("rules fmt --check {name}")).succeeded();
        let checked = job.run(&format!("rules check {name}"));
        assert_eq!((checked.status, &*checked.stderr), (0, ""), "{code}");
        job
    });
}
