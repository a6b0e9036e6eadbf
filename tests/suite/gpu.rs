//! The CUDA back end. Tests that need a GPU or NVRTC are ignored, and fail if run without one.
//! `test.sh` runs those that the machine can, and finds the ones that need only NVRTC by their names.

use commsat_runtime::{DType, Number, Tensor};
use itertools::Itertools;

use crate::jobs::{Job, finish, mismatch};
use crate::peer_kernels::every_row_length;
use crate::run::{BAD_INDEX, BAD_INDEX_MESSAGE, SWAP};
use crate::support::{cases, commsat};
use crate::symmetric;

pub const CUDA: [&str; 4] = ["--backend", "cuda", "--timeout", "60"];

#[test]
fn with_no_driver_the_error_says_what_to_install() {
    let doctor = commsat(["doctor"]).succeeded();
    if doctor.lines().any(|line| line.starts_with("driver") && line.contains("missing:")) {
        assert!(Job::new(BAD_INDEX).run(&CUDA).failed(2).contains("Install an NVIDIA driver"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile_with_nvrtc() {
    let sweeps = DType::ALL.map(every_operator).into_iter().chain([
        every_tiling(),
        every_row_length(8),
        symmetric::products("bf16", [1, 3072, 8]),
    ]);
    let jobs = cases("tests/cases/run").into_iter().map(|case| Job::from_case(&case));
    // The kernels of a graph with an `item` are made as it runs.
    for job in jobs
        .filter(|job| !job.text.contains("item("))
        .chain(sweeps.map(|text| with_random_inputs(&text)))
    {
        let report = job.commsat(&["doctor", "--compile", "job.graph", "--sm", "80"]);
        assert!(report.succeeded().ends_with("bytes of code for sm_80\n"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_operator_gives_its_values() {
    for case in cases("tests/cases/run") {
        for replay in [&[][..], &["--replay"]] {
            let job = Job::from_case(&case);
            job.run(&[&CUDA, replay].concat()).succeeded();
            job.assert_outputs();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_step_runs_on_what_the_last_one_updated() {
    let job = Job::new(SWAP);
    job.run(&[&CUDA[..], &["--steps", "4", "--replay"]].concat()).succeeded();
    job.assert_outputs();
}

#[test]
#[ignore = "needs a GPU"]
fn too_little_memory_is_reported_before_any_launch() {
    let job = Job::new("commsat graph 1\nworld 1\noutput iota(size=1000000000000)");
    assert!(job.run(&CUDA).failed(1).contains("bytes are needed and"));
}

#[test]
#[ignore = "needs a GPU"]
fn a_bad_index_ends_the_job_and_leaves_no_output() {
    let job = Job::new(BAD_INDEX);
    assert!(job.run(&CUDA).failed(1).ends_with(BAD_INDEX_MESSAGE));
    for (status, message) in [0, 1].map(|rank| job.start_rank(rank, &CUDA)).map(finish) {
        assert!(status == Some(1) && message.ends_with(BAD_INDEX_MESSAGE), "{status:?}: {message}");
    }
    assert!(!job.path("out").exists());
}

#[test]
#[ignore = "needs a GPU"]
fn every_dtype_agrees_with_the_cpu() {
    std::thread::scope(|scope| {
        for dtype in DType::ALL {
            scope.spawn(move || assert_agrees(&every_operator(dtype)));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_tiling_agrees_with_the_cpu() {
    assert_agrees(&every_tiling());
}

/// The language reference lists the operators, and another test keeps that list current.
#[test]
fn the_sweep_has_every_operator_and_runs_on_the_cpu() {
    let page = std::fs::read_to_string(crate::support::root().join("docs/language.md")).unwrap();
    let (_, table) = page.split_once("| operator | class | meaning |\n").unwrap();
    let rows = table.lines().skip(1).take_while(|row| !row.is_empty());
    let sweeps = DType::ALL.map(every_operator);
    for name in rows.map(|row| row.split(['`', '(']).nth(1).unwrap()) {
        // The gradients of attention cannot be made exact, so their case has a tolerance.
        let is_swept = name == "attention_backward"
            || sweeps.iter().flat_map(|x| x.split([' ', '('])).any(|word| word == name);
        assert!(is_swept, "add `{name}` to `every_operator` in {}", file!());
    }
    for text in sweeps {
        with_random_inputs(&text).run(&[]).succeeded();
    }
}

#[test]
fn every_collective_agrees_with_the_evaluator_and_has_its_python_helper() {
    let sweep = every_operator(DType::F64);
    let mut lines =
        sweep.lines().filter(|line| !line.starts_with("output") || line.contains("group="));
    let job = with_random_inputs(&lines.join("\n"));
    let command = "optimize job.graph --no-default-rules --verify --report report.json -o plan.py";
    job.commsat(&command.split(' ').collect_vec()).succeeded();
    let read = |name| std::fs::read_to_string(job.path(name)).unwrap();

    let report: serde_json::Value = serde_json::from_str(&read("report.json")).unwrap();
    let error = report["verification"]["original_error"].as_f64().unwrap();
    assert!(error < 1e-12, "src/lower and src/verify/evaluate disagree on a collective");

    let plan = read("plan.py");
    let words = plan.split_inclusive(|c: char| !c.is_alphanumeric() && !"_.".contains(c));
    let helpers = words.filter(|word| word.starts_with('_') && word.ends_with('('));
    let helpers = helpers.filter(|word| !word.contains('.')).collect_vec();
    assert!(helpers.contains(&"_broadcast("));
    for helper in helpers {
        let is_defined =
            ["def", "class"].iter().any(|how| plan.contains(&format!("{how} {helper}")));
        assert!(is_defined, "define `{helper}...)` in src/emit/torch/helpers.py");
    }
}

/// Applies each operator that takes `dtype` to wild elements, and those that add up to tame ones.
fn every_operator(dtype: DType) -> String {
    let mut text = format!(
        "commsat graph 1\nworld 2\ninput x: {dtype}[48, 64] // wild\ninput y: {dtype}[48, 64] // wild
        input a: {dtype}[48, 64]\ninput at: i32[48]\n"
    );
    let mut each = |ops: &str, operands: &str, comment: &str| {
        ops.split(' ').for_each(|op| text += &format!("output {op}({operands}) // {comment}\n"));
    };
    DType::ALL.iter().for_each(|to| each("cast", &format!("x, dtype={to}"), ""));
    each("eq ne lt le gt ge maximum minimum", "x, y", "");
    each("where", "lt(x, y), x, 1", "");
    each("amax amin", "x, dims=[0]", "");
    each("argsort argmax argmin", "x, dim=1", "");
    each("topk", "x, dim=0, count=5", "");
    each("index_select", "x, at, dim=1", "");
    each("index_copy", "x, at, y, dim=0", "");
    each("take_along", "x, reshape(at, shape=[48, 1]), dim=1", "");
    each("full", &format!("value=1, shape=[3], dtype={dtype}"), "");
    each("iota", "size=70", "");
    each("transpose", "x, perm=[1, 0]", "");
    each("reshape", "x, shape=[64, 48]", "");
    each("expand", "x, shape=[2, 48, 64]", "");
    each("slice", "x, dim=1, start=1, end=60, step=3", "");
    each("flip", "x, dim=0", "");
    each("fence", "x", "");
    each("by_rank", "x, y, pick={1, 0}", "");
    each("concat", "x, y, dim=1", "");
    each("pad", "x, dim=1, before=1, after=2", "");
    each("broadcast", "x, root=1, group=world", "");
    each("permute", "x, source={1, -1}, group=world", "");
    each("all_to_all", "x, split_dim=0, concat_dim=1, group=world", "");
    each("all_to_all_v", "x, send=[8, 40], receive=[{8, 40}, {8, 40}], group=world", "");
    let halves = "full(value=24, shape=[2], dtype=i64)";
    each("all_to_all_vdev", &format!("x, {halves}, {halves}, capacity=50, group=world"), "");
    each("shard all_gather", "x, dim=1, group=world", "");
    each("all_reduce", "x, op=\"max\", group=world", "");
    each("reduce_scatter", "x, op=\"min\", dim=1, group=world", "");
    if dtype != DType::Bool {
        each("neg abs sign relu", "x", "");
        each("add sub mul trunc_div remainder fmod", "x, y", "");
        each("floor_div pow", "x, y", "~");
        each("sum", "a, dims=[1]", "");
        each("prod", "slice(a, dim=0, start=0, end=2), dims=[0]", "");
        each("cumsum", "a, dim=0", "");
        each("index_add", "a, at, a, dim=0", "");
        each("matmul", "a, transpose(a, perm=[1, 0])", "");
        each("all_reduce", "a, op=\"sum\", group=world", "");
        each("all_reduce", "a, op=\"prod\", group=world", "");
    }
    if dtype.is_float() {
        each("round floor ceil trunc sqrt reciprocal", "x", "");
        each("rsqrt exp exp2 expm1 log log2 log10 log1p erf sin cos tanh sigmoid", "x", "~");
        each("div", "x, y", "");
        each(
            "addmm",
            "slice(a, dim=1, start=0, end=48), a, transpose(a, perm=[1, 0]), alpha=2",
            "",
        );
        each("all_reduce", "a, op=\"avg\", group=world", "");
        if dtype.size() > 1 {
            // Queries of 0 weigh all 16 keys alike, so every sum is exact.
            let [q, k] = ["mul(a, 0)", "a"].map(|x| format!("reshape({x}, shape=[1, 3, 16, 64])"));
            each("get", &format!("attention({q}, {k}, {k}, scale=1), index=0"), "");
        }
    } else {
        each("not", "x", "");
        each("and or xor", "x, y", "");
        each("all_reduce", "x, op=\"band\", group=world", "");
        each("all_reduce", "x, op=\"bor\", group=world", "");
        each("reduce_scatter", "x, op=\"bxor\", dim=1, group=world", "");
    }
    text
}

/// Shapes and strides that take each path through the kernel generator and cuBLASLt.
fn every_tiling() -> String {
    let mut text = "commsat graph 1\nworld 1\n".to_owned();
    let shapes =
        [[1, 1, 1], [1, 3, 70001], [2, 1024, 512], [3, 40000, 2], [37, 33, 31], [600, 8, 24]];
    for (i, [batch, rows, columns]) in shapes.into_iter().enumerate() {
        let dtype = ["f32", "bf16"][i % 2];
        text += &format!("input x{i}: {dtype}[{batch}, {rows}, {columns}]\n");
        text += &format!("t{i} = transpose(x{i}, perm=[0, 2, 1])\n");
        text += &format!("s{i} = slice(x{i}, dim=2, start=1, end={columns})\n");
        for view in
            [format!("x{i}"), format!("t{i}"), format!("s{i}"), format!("flip(x{i}, dim=2)")]
        {
            for dims in ["0", "1", "2", "0, 2", "0, 1, 2"] {
                text += &format!("output sum(add({view}, 1), dims=[{dims}]) //\n");
            }
            text += &format!("output mul({view}, amax({view}, dims=[1])) //\n");
            text += &format!("output cumsum({view}, dim=2), argsort({view}, dim=1) // //\n");
        }
        let (a, b) = if rows < columns { ("x", "t") } else { ("t", "x") };
        text += &format!("g{i} = sign(matmul({a}{i}, {b}{i}))\n");
        text += &format!(
            "output matmul({a}{i}, {b}{i}), neg(addmm({a}{i}, g{i}, {a}{i}, alpha=2, beta=3)) // //\n"
        );
        text += &format!("output matmul(slice(g{i}, dim=0, start=0, end=1), {a}{i}) //\n");
    }
    text
}

/// Tame elements are small whole numbers, whose sums are exact in any order. Wild ones also take
/// any bits at all.
pub fn with_random_inputs(text: &str) -> Job {
    let mut random = fastrand::Rng::with_seed(7);
    Job::with_inputs(text, |_, dtype, shape, comment| {
        let tame = Tensor::from_fn(dtype, shape, |_| Number::Int(random.i64(-4..=4)));
        let mut bytes = tame.bytes().to_vec();
        if comment.contains("wild") && dtype != DType::Bool {
            bytes.iter_mut().skip(tame.bytes().len() / 4).for_each(|byte| *byte = random.u8(..));
        }
        Tensor::new(dtype, shape.to_vec(), bytes).unwrap()
    })
}

fn assert_agrees(text: &str) {
    assert_job_agrees(&with_random_inputs(text), &[&[]]);
}

/// `ways` holds the options of each run on the GPU.
pub fn assert_job_agrees(job: &Job, ways: &[&[&str]]) {
    let outputs = |options: &[&str]| {
        job.run(options).succeeded();
        Vec::from_iter((0..job.world_size).map(|rank| job.outputs(rank)))
    };
    let mut mismatches = Vec::new();
    let on_cpu = outputs(&[]);
    let on_gpu = |way: &&[&str]| {
        outputs(&[&CUDA, *way].concat())
            .into_iter()
            .map(|gpu| (way.join(" "), gpu))
            .collect::<Vec<_>>()
    };
    for (cpu, (way, gpu)) in on_cpu.iter().cycle().zip(ways.iter().flat_map(on_gpu)) {
        for (index, (line, comment)) in job.output_comments().enumerate() {
            let (want, got) = (&cpu[&format!("out{index}")], &gpu[&format!("out{index}")]);
            let (relative, absolute) =
                if comment.contains('~') { slack(want.dtype()) } else { (0.0, 0.0) };
            let found = mismatch(got, want, |want| relative * want.abs() + absolute);
            mismatches.extend(found.map(|found| format!("{line} {} {way}: {found}", want.dtype())));
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

/// The relative and absolute error of a few units in the last place of f32 and f64, or else of one.
fn slack(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::F64 => (1e-15, 1e-307),
        DType::F32 => (1e-6, 1e-37),
        DType::F16 => (1e-3, 6e-8),
        DType::BF16 => (8e-3, 1e-37),
        _ => (0.25, 2e-3),
    }
}
