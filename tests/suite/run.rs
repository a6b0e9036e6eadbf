//! `run`, `bench` and `doctor` on the CPU, which needs nothing installed.

use std::fs;
use std::path::Path;
use std::process::Child;

use commsat_runtime::{DType, Tensors};
use serde_json::{Value, json};

use crate::jobs::{Job, finish, tensor};
use crate::support::{cases, commsat};

const STEP: &str = "commsat graph 1
    world 2
    input x: f32[2] // 1 2 | 3 4
    input w: f32[2] replicated // 10 20
    total = all_reduce(x, op=\"sum\", group=world)
    update w = sub(w, total)
    output mul(total, x) // 4 12 | 12 24
";

/// Its outputs are those of the fourth step.
pub const SWAP: &str = "commsat graph 1
    world 2
    input a: i64[] // 1 | 2
    input b: i64[] // 10 | 20
    input total: i64[] // 0
    update a = b
    update b = a
    update total = add(total, all_reduce(a, op=\"sum\", group=world))
    output a, total // 10 | 20 // 36
";

/// Rank 1 fails, while rank 0 goes on to wait for it.
pub const BAD_INDEX: &str = "commsat graph 1
    world 2
    input x: f32[3] // 1 2 3
    input at: i64[1] // -3 | 3
    picked = index_select(x, at, dim=0)
    output all_reduce(picked, op=\"sum\", group=world)
";
pub const BAD_INDEX_MESSAGE: &str =
    "error: rank 1: `picked`: index 3 is out of range for a size of 3\n";

fn json_in(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn every_operator_gives_its_values() {
    for case in cases("tests/cases/run") {
        let job = Job::from_case(&case);
        job.run(&[]).succeeded();
        job.assert_outputs();
    }
}

#[test]
fn updates_are_written_under_the_name_of_their_input() {
    let job = Job::new(STEP);
    job.run(&[]).succeeded();
    job.assert_outputs();
    assert_eq!(job.outputs(1)["w"], tensor(DType::F32, &[2], "6 14"));
}

#[test]
fn each_collective_is_one_launch() {
    let job = Job::from_case(Path::new("tests/cases/run/collectives.graph"));
    job.run(&["--report", "report.json"]).succeeded();
    let counts = json!({"all_gather": 6, "all_reduce": 17, "all_to_all": 6, "broadcast": 1, "reduce_scatter": 3});
    assert_eq!(json_in(&job.path("report.json"))["collectives"], counts);
}

#[test]
fn each_step_runs_on_what_the_last_one_updated() {
    let job = Job::new(SWAP);
    job.run(&["--steps", "4"]).succeeded();
    job.assert_outputs();
}

#[test]
fn one_host_read_serves_all_the_sizes_before_it() {
    let job = Job::from_case(Path::new("tests/cases/run/experts.graph"));
    job.run(&["--report", "report.json"]).succeeded();
    assert_eq!(json_in(&job.path("report.json"))["host_syncs"], 2);
}

#[test]
fn split_tables_that_disagree_are_an_error() {
    let job = Job::new(
        "commsat graph 1
        world 2
        input x: f32[2] // 1 2
        input sent: i64[] // 1 | 2
        s = item(sent, symbol=\"s\")
        y = all_to_all_v(x, send=[<s>, <2 - s>], receive=[1, 1], group=world)
        output y",
    );
    assert!(job.run(&[]).failed(1).ends_with("rank 1 sends 2 rows to rank 0, which expects 1\n"));
}

#[test]
fn a_symbol_in_an_inputs_shape_is_that_of_its_tensor() {
    let text = "commsat graph 1\nworld 2\ninput x: f32[<n>]\noutput mul(x, <n>) // 7 | 14 16";
    let job =
        Job::with_inputs(text, |rank, dtype, _, _| tensor(dtype, &[rank + 1], ["7", "7 8"][rank]));
    job.run(&[]).succeeded();
    job.assert_outputs();
}

#[test]
fn an_iteration_on_a_transpose_needs_no_copies_and_reuses_its_memory() {
    let mut text =
        "commsat graph 1\nworld 1\ninput x: f32[64, 8]\nx0 = transpose(x, perm=[1, 0])\n"
            .to_owned();
    for (i, next) in (0..6).zip(1..) {
        text += &format!(
            "g{i} = all_reduce(matmul(x{i}, transpose(x{i}, perm=[1, 0])), op=\"sum\", group=world)\n"
        );
        text += &format!("x{next} = addmm(x{i}, g{i}, x{i})\n");
    }
    text += "output transpose(x6, perm=[1, 0])";
    let job = Job::with_inputs(&text, |_, dtype, shape, _| tensor(dtype, shape, &"0 ".repeat(512)));
    job.run(&["--report", "report.json"]).succeeded();
    // The input, two iterates and one Gram matrix.
    assert_eq!(json_in(&job.path("report.json"))["arena_bytes"], 4 * (3 * 64 * 8 + 8 * 8));
}

#[test]
fn unfit_tensors_are_refused_by_name() {
    let job = Job::new(STEP);
    let (x, w) = (tensor(DType::F32, &[2], "3 4"), tensor(DType::F32, &[2], "10 20"));
    let refusal = |tensors: &[(&str, _)]| {
        job.write_inputs(
            1,
            &Tensors::from_iter(tensors.iter().cloned().map(|(name, t)| (name.to_owned(), t))),
        );
        job.run(&[]).failed(2)
    };
    let file = "error: rank 1: in/rank1.safetensors:";
    assert_eq!(refusal(&[("w", w.clone())]), format!("{file} input `x` (f32[2]) is missing\n"));
    assert_eq!(
        refusal(&[("x", tensor(DType::F32, &[1, 2], "3 4")), ("w", w.clone())]),
        format!("{file} input `x` must be f32[2], but is f32[1, 2]\n")
    );
    assert_eq!(
        refusal(&[("x", tensor(DType::BF16, &[2], "3 4")), ("w", w)]),
        format!("{file} input `x` must be f32[2], but is bf16[2]\n")
    );
    assert_eq!(
        refusal(&[("x", x.clone()), ("w", x)]),
        "error: rank 1: input `w` is declared replicated, but differs from that of rank 0\n"
    );
    fs::write(job.path("in/rank1.safetensors"), "junk").unwrap();
    assert!(job.run(&[]).failed(2).starts_with(&format!("{file} not a safetensors file")));
    fs::remove_file(job.path("in/rank1.safetensors")).unwrap();
    assert!(job.run(&[]).failed(2).starts_with(&format!("{file} No such file")));
    assert!(!job.path("out").exists());
}

#[test]
fn nodes_that_cannot_run_are_refused_by_name() {
    let refusal = |line| {
        Job::new(&format!("commsat graph 1\nworld 1\ninput x: i64[] // 1\n{line}\noutput y"))
            .run(&[])
            .failed(2)
    };
    assert_eq!(
        refusal("y = call(x, target=\"lib.f\", args=[$0], result=i64[], purity=\"pure\")"),
        "error: cannot run `y`: commsat has no kernel for `lib.f`\n"
    );
    assert_eq!(
        refusal("y = expand(x, shape=[<s0>])"),
        "error: cannot run `y`: it depends on a size that no input and no `item` gives\n"
    );
}

#[test]
fn a_failed_rank_ends_the_job_and_harms_no_output() {
    let job = Job::new(BAD_INDEX);
    fs::create_dir(job.path("out")).unwrap();
    fs::write(job.path("out/rank0.safetensors"), "earlier").unwrap();
    assert_eq!(job.run(&[]).failed(1), BAD_INDEX_MESSAGE);
    assert_eq!(fs::read_to_string(job.path("out/rank0.safetensors")).unwrap(), "earlier");
    assert_eq!(fs::read_dir(job.path("out")).unwrap().count(), 1);
}

#[test]
fn under_a_launcher_each_process_is_one_rank() {
    let job = Job::from_case(Path::new("tests/cases/run/collectives.graph"));
    for rank in [3, 1, 0, 2].map(|rank| job.start_rank(rank, &[])) {
        assert_eq!(finish(rank), (Some(0), String::new()));
    }
    job.assert_outputs();
}

#[test]
fn under_a_launcher_all_ranks_learn_which_one_failed() {
    let job = Job::new(BAD_INDEX);
    for rank in [0, 1].map(|rank| job.start_rank(rank, &[])) {
        assert_eq!(finish(rank), (Some(1), BAD_INDEX_MESSAGE.into()));
    }
    assert!(!job.path("out").exists());
}

#[test]
fn ranks_with_different_graphs_or_options_do_not_start() {
    let job = Job::new(STEP);
    fs::write(job.path("other.graph"), STEP.replace("sum", "max")).unwrap();
    for other in [&["other.graph"][..], &["job.graph", "--replay"]] {
        let arguments = [&["run", "--inputs", "in", "--outputs", "out"], other].concat();
        let ranks = [job.start_rank(0, &[]), job.start_command(1, &arguments)];
        let message = "error: rank 1: its graph, options or version differ from those of rank 0\n";
        assert_eq!(ranks.map(finish), [0, 1].map(|_| (Some(2), message.into())));
    }
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let job = Job::new(STEP);
    let message = "error: no progress for 1 s (see --timeout): rank 1 never joined\n";
    assert_eq!(finish(job.start_rank(0, &["--timeout", "1"])), (Some(1), message.into()));
}

#[test]
fn bench_times_both_sides_and_says_what_it_timed() {
    let job = Job::new(STEP);
    let report: Value =
        serde_json::from_str(&job.commsat(&["bench", "job.graph", "--json"]).succeeded()).unwrap();
    let median = |side: &str| report[side]["median_us"].as_f64().unwrap();
    assert_eq!(report["speedup"], median("original") / median("plan"));
    assert_eq!((&report["ranks"], &report["compute_only"]), (&json!(2), &json!(false)));

    let table =
        job.commsat(&["bench", "job.graph", "--plan", "job.graph", "--compute-only"]).succeeded();
    assert!(
        table
            .starts_with("Compute only: rank 0 of 2, with no communication, over 20 runs on CPU\n")
    );
}

#[test]
fn doctor_accounts_for_every_part() {
    let report = commsat(["doctor"]).succeeded();
    for part in ["driver", "NVRTC", "cuBLASLt", "NCCL"] {
        let line = report.lines().find(|line| line.starts_with(part)).unwrap();
        assert_eq!(line.contains("missing"), line.to_lowercase().contains("install "), "{line}");
    }
}

/// Starts both ranks, and returns once rank 1 has joined and is stuck reading its inputs.
#[cfg(unix)]
pub fn with_rank_1_stuck(job: &Job, start: impl Fn(usize) -> Child) -> ([Child; 2], fs::File) {
    let pipe = job.path("in/rank1.safetensors");
    fs::remove_file(&pipe).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    ([0, 1].map(start), fs::File::create(pipe).unwrap())
}

#[test]
#[cfg(unix)]
fn a_rank_that_dies_is_named() {
    let job = Job::new(STEP);
    let ([first, mut second], _pipe) = with_rank_1_stuck(&job, |rank| job.start_rank(rank, &[]));
    second.kill().and_then(|()| second.wait()).unwrap();
    assert_eq!(finish(first), (Some(1), "error: rank 1: its process ended unexpectedly\n".into()));
}

#[test]
#[cfg(unix)]
fn a_rank_that_stalls_is_named_and_ends_too() {
    let job = Job::new(STEP);
    let (ranks, _pipe) = with_rank_1_stuck(&job, |rank| job.start_rank(rank, &["--timeout", "5"]));
    for (status, message) in ranks.map(finish) {
        assert_eq!(message, "error: no progress for 5 s (see --timeout): rank 1 did not finish\n");
        assert_eq!(status, Some(1));
    }
}
