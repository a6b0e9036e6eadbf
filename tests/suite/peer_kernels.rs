//! Collectives that read their peers' memory: what the optimizer makes of them, and their kernels.

use std::fs;

use commsat_runtime::{Number, Tensor};
use serde_json::Value;

use crate::gpu::{CUDA, assert_job_agrees, with_random_inputs};
use crate::jobs::Job;

/// The ways in which such a collective can run on a GPU. NCCL's is slow to start for many ranks.
fn ways(ranks: usize) -> &'static [&'static [&'static str]] {
    const ALL: [&[&str]; 4] =
        [&["--streams"], &["--streams", "--replay"], &[], &["--no-peer-memory"]];
    &ALL[..if ranks < 4 { 4 } else { 3 }]
}

/// Runs `check` for each number of ranks, side by side.
fn on_a_gpu(counts: &[usize], check: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for &ranks in counts {
            let check = &check;
            scope.spawn(move || check(ranks));
        }
    });
}

/// Rows that take each path through the kernel, under an epilogue whose sums are exact.
pub fn every_row_length(ranks: usize) -> String {
    let mut text = format!("commsat graph 1\nworld {ranks}\n");
    let shapes = [[1, 1], [3, 7], [1100, 24], [130, 1000], [2, 8192], [1, 16383]];
    for (i, [rows, width]) in shapes.into_iter().enumerate() {
        let (dtype, shots) = (["f32", "bf16", "f16"][i % 3], 1 + (i + ranks / 4) % 2);
        text += &format!(
            "input x{i}: {dtype}[{rows}, {width}]\ninput weight{i}: {dtype}[{width}]
            h{i} = add(all_reduce(x{i}, op=\"sum\", group=world, shots={shots}), x{i})
            wide{i} = cast(h{i}, dtype=f32)
            shifted{i} = sub(mul(wide{i}, cast(weight{i}, dtype=f32)), sum(wide{i}, dims=[1]))
            scale{i} = div(maximum(amax(abs(shifted{i}), dims=[1]), 1), 127)
            output h{i}, scale{i}, cast(round(div(shifted{i}, scale{i})), dtype=i8) // // //\n"
        );
        // Its results are small and equal on all ranks, so the ranks share out the rows.
        text += &format!(
            "sum{i} = cast(all_reduce(neg(x{i}), op=\"sum\", group=world, shots=2), dtype=f32)
            top{i} = maximum(amax(abs(sum{i}), dims=[1]), 1)
            output top{i}, cast(round(mul(div(sum{i}, top{i}), 127)), dtype=i8) // //\n"
        );
    }
    text
}

/// There and back by random splits, many of them zero, with rows of each alignment.
fn random_exchanges(ranks: usize) -> Job {
    const ROWS: usize = 300;
    let mut random = fastrand::Rng::with_seed(ranks as u64);
    let mut splits = vec![vec![0; ranks]; ranks];
    for sent in &mut splits {
        let favourites = [(); 3].map(|()| random.usize(..ranks));
        (0..ROWS).for_each(|_| sent[favourites[random.usize(..3)]] += 1);
    }
    let mut text = format!(
        "commsat graph 1\nworld {ranks}\ninput send: i64[{ranks}] // splits
        receive = all_to_all(send, split_dim=0, concat_dim=0, group=world, shots=1)\n"
    );
    for width in [1, 6, 1024] {
        text += &format!(
            "input x{width}: i16[{ROWS}, {width}]
            y{width} = all_to_all_vdev(x{width}, send, receive, capacity={}, group=world)
            output y{width} //
            output all_to_all_vdev(y{width}, receive, send, capacity={ROWS}, group=world, padded=true) //\n",
            ROWS * ranks
        );
    }
    Job::with_inputs(&text, |rank, dtype, shape, comment| {
        Tensor::from_fn(dtype, shape, |index| match comment.contains("splits") {
            true => Number::Int(splits[rank][index]),
            false => Number::Int(random.i64(..)),
        })
    })
}

#[test]
#[ignore = "needs a GPU"]
fn every_row_length_agrees_with_the_cpu() {
    on_a_gpu(&[3, 8], |ranks| {
        assert_job_agrees(&with_random_inputs(&every_row_length(ranks)), ways(ranks));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_division_by_a_number_of_the_row_has_the_cpus_bits() {
    let text = "commsat graph 1\nworld 1
        input x: f32[65536, 2] // wild
        h = all_reduce(x, op=\"sum\", group=world, shots=1)
        output div(h, amax(h, dims=[1])), div(h, amin(abs(h), dims=[1])) // //";
    on_a_gpu(&[1], |_| assert_job_agrees(&with_random_inputs(text), &[&[]]));
}

#[test]
#[ignore = "needs a GPU"]
fn random_splits_agree_with_the_cpu() {
    on_a_gpu(&[2, 4, 8], |ranks| assert_job_agrees(&random_exchanges(ranks), ways(ranks)));
}

#[test]
fn rows_come_back_as_they_left() {
    let job = random_exchanges(4);
    job.run(&[]).succeeded();
    for rank in 0..4 {
        let inputs = fs::read(job.path(&format!("in/rank{rank}.safetensors"))).unwrap();
        let inputs = commsat_runtime::from_safetensors(&inputs).unwrap();
        assert_eq!(job.outputs(rank)["out3"], inputs["x6"]);
    }
}

fn assert_bad_splits_fail(options: &[&str]) {
    let failure = |send: &str, receive: &str| {
        let job = Job::new(&format!(
            "commsat graph 1\nworld 2\ninput x: f32[2] // 1 2
            input send: i64[2] // {send}\ninput receive: i64[2] // {receive}
            y = all_to_all_vdev(x, send, receive, capacity=3, group=world)\noutput y"
        ));
        job.run(options).failed(1).rsplit_once("`y`: ").unwrap().1.trim().to_owned()
    };
    assert_eq!(failure("2 0", "2 2 | 0 0"), "4 rows arrive, but the capacity is 3");
    assert_eq!(failure("1 1", "1 1 | 0 1"), "rank 0 sends 1 rows, but 0 are expected");
    for (send, receive) in [
        ("1 1 | 9000000000 1", "1 9000000000 | 1 1"),
        ("1 1 | -1 3", "1 -1 | 1 3"),
        ("1 1 | 0 1", "1 0 | 1 1"),
    ] {
        assert_eq!(failure(send, receive), "the splits of rank 1 do not divide its 2 rows");
    }
}

#[test]
fn bad_splits_are_an_error() {
    assert_bad_splits_fail(&[]);
}

#[test]
#[ignore = "needs a GPU"]
fn bad_splits_are_an_error_on_a_gpu() {
    for way in ["--streams", "--no-peer-memory"] {
        assert_bad_splits_fail(&[&CUDA[..], &[way]].concat());
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_exchange_of_a_group_too_large_to_map_compiles_with_nvrtc() {
    random_exchanges(9).commsat(&["doctor", "--compile", "job.graph"]).succeeded();
}

#[test]
#[ignore = "needs a GPU"]
fn a_group_too_large_to_map_says_so_and_sends_only_its_rows() {
    on_a_gpu(&[9], |ranks| {
        let job = random_exchanges(ranks);
        let outputs = || Vec::from_iter((0..ranks).map(|rank| job.outputs(rank)));
        job.run(&[]).succeeded();
        let on_cpu = outputs();
        let ran = job.run(&["--backend", "cuda", "--replay", "--report", "report.json"]);
        assert_eq!(ran.status, 0, "{}", ran.stderr);
        assert!(outputs() == on_cpu);
        assert!(ran.stderr.contains("note: a group of 9 ranks is too large"), "{}", ran.stderr);
        let report = fs::read(job.path("report.json")).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&report).unwrap()["host_syncs"], 6);
    });
}

const EXPERTS: &str = "commsat graph 1
    world 2
    input x: f32[3, 2] // 1 2 3 4 5 6 | 7 8 9 10 11 12
    input w: f32[2, 2] // 1 0 0 1 | 0 2 2 0
    input send: i64[2] // 3 0 | 1 2
    receive = all_to_all(send, split_dim=0, concat_dim=0, group=world)
    s0 = item(slice(send, dim=0, start=0, end=1), symbol=\"s0\")
    s1 = item(slice(send, dim=0, start=1, end=2), symbol=\"s1\")
    r0 = item(slice(receive, dim=0, start=0, end=1), symbol=\"r0\")
    r1 = item(slice(receive, dim=0, start=1, end=2), symbol=\"r1\")
    arrived = all_to_all_v(x, send=[<s0>, <s1>], receive=[<r0>, <r1>], group=world)
    done = WORK
    output all_to_all_v(done, send=[<r0>, <r1>], receive=[<s0>, <s1>], group=world) // ";

/// Runs the plan for `capacity`, and returns how often the host waited, or why it failed.
fn host_syncs(work: &str, expected: &str, capacity: &str) -> Result<Value, String> {
    let job = Job::new(&(EXPERTS.replace("WORK", work) + expected));
    job.commsat(&["optimize", "job.graph", "--capacity", capacity, "-o", "job.graph"]).succeeded();
    let ran = job.run(&["--report", "report.json"]);
    if !job.path("report.json").exists() {
        return Err(ran.failed(1));
    }
    job.assert_outputs();
    let report: Value =
        serde_json::from_slice(&fs::read(job.path("report.json")).unwrap()).unwrap();
    Ok(report["host_syncs"].clone())
}

#[test]
fn with_a_capacity_the_host_never_waits() {
    let (work, expected) = ("add(matmul(arrived, w), 1)", "2 3 4 5 6 7 | 8 9 21 19 25 23");
    assert_eq!(host_syncs(work, expected, "proved"), Ok(0.into()));
    assert_eq!(host_syncs(work, expected, "4"), Ok(0.into()));
    let why = host_syncs(work, expected, "3").unwrap_err();
    assert_eq!(why, "error: rank 0: `arrived`: 4 rows arrive, but the capacity is 3\n");
}

#[test]
fn padding_never_reaches_a_row_that_counts() {
    for (work, expected) in [
        ("sub(arrived, amin(arrived, dims=[0]))", "0 0 2 2 4 4 | 6 6 0 0 2 2"),
        ("flip(arrived, dim=0)", "7 8 5 6 3 4 | 1 2 11 12 9 10"),
        ("mul(arrived, <r0 + r1>)", "4 8 12 16 20 24 | 28 32 18 20 22 24"),
    ] {
        assert_eq!(host_syncs(work, expected, "proved"), Ok(1.into()), "{work}");
    }
}

#[test]
fn a_norm_joins_its_all_reduce_in_any_dtype_mix() {
    let text = "commsat graph 1\nworld 8\ninput x: bf16[4, 64]\ninput weight: f32[64]
        h = cast(add(x, all_reduce(x, op=\"sum\", group=world)), dtype=f32)
        output cast(mul(mul(h, rsqrt(sum(mul(h, h), dims=[1]))), weight), dtype=f8e4m3fn)";
    let job = Job::with_inputs(text, |_, dtype, shape, _| {
        Tensor::from_fn(dtype, shape, |_| Number::Int(1))
    });
    let printed =
        job.commsat(&["optimize", "job.graph", "--verify", "--trace", "trace.json"]).succeeded();
    assert!(printed.contains("fuse_widened_norm") && printed.contains("verified"), "{printed}");
    let trace = fs::read_to_string(job.path("trace.json")).unwrap();
    assert!(trace.contains("all_reduce, add, h, mul, sum, rsqrt, mul_1, mul_2, cast"), "{trace}");
}
