//! Which of NVIDIA's libraries are chosen, and how CUDA ranks start, tried with stand-ins.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::jobs::{Job, finish};
use crate::run::SWAP;

/// Builds `path` from C source, with an empty function for each of the `unused` names.
fn stand_in(path: &Path, source: &str, unused: &str) {
    let empty = unused.split_whitespace().map(|name| format!("int {name}() {{ return 0; }}\n"));
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let source_file = path.with_extension("c");
    fs::write(&source_file, String::from_iter(empty) + source).unwrap();
    let mut compile = Command::new("cc");
    assert!(
        compile
            .args(["-shared", "-fPIC", "-o"])
            .args([path, &source_file])
            .status()
            .unwrap()
            .success()
    );
}

/// An NVRTC for one architecture, whose machine code has as many bytes as that has for a number.
fn nvrtc(path: &Path, architecture: u32) {
    let source = format!(
        "int nvrtcVersion(int* major, int* minor) {{ *major = 12; *minor = 0; return 0; }}
        int nvrtcGetNumSupportedArchs(int* count) {{ *count = 1; return 0; }}
        int nvrtcGetSupportedArchs(int* all) {{ *all = {architecture}; return 0; }}
        int nvrtcGetCUBINSize(void* program, long* size) {{ *size = {architecture}; return 0; }}"
    );
    let unused = "nvrtcGetErrorString nvrtcCreateProgram nvrtcDestroyProgram nvrtcCompileProgram
        nvrtcGetProgramLogSize nvrtcGetProgramLog nvrtcGetCUBIN";
    stand_in(path, &source, unused);
}

/// commsat, with the job's `system` on the loader's path and its `toolkit` as CUDA_HOME.
fn commsat(job: &Job, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_commsat"));
    command.args(arguments.split(' ')).current_dir(job.path("")).env_remove("COMMSAT_CUDA_PATH");
    command.env("LD_LIBRARY_PATH", job.path("system")).env("CUDA_HOME", job.path("toolkit"));
    command
}

fn printed(mut command: Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn the_nvrtc_is_the_first_that_knows_the_gpu() {
    let job = Job::new(SWAP);
    nvrtc(&job.path("system/libnvrtc.so.12"), 11);
    nvrtc(&job.path("toolkit/lib/libnvrtc.so.12"), 999);
    let compile = |sm| printed(commsat(&job, &format!("doctor --compile job.graph --sm {sm}")));
    assert_eq!(compile(11), "compiled 11 bytes of code for sm_11\n");
    assert_eq!(compile(999), "compiled 999 bytes of code for sm_999\n");
    assert!(compile(5).contains("cannot compile for sm_5"), "{}", compile(5));
}

#[test]
fn an_nccl_that_is_too_old_is_passed_over() {
    let job = Job::new(SWAP);
    for (folder, version) in [("system", 21700), ("toolkit/lib", 29901)] {
        let source = format!("int ncclGetVersion(int* code) {{ *code = {version}; return 0; }}");
        let unused = "ncclGetErrorString ncclGetLastError ncclGetUniqueId ncclCommInitRank
            ncclCommGetAsyncError ncclCommAbort ncclGroupStart ncclGroupEnd ncclAllGather
            ncclBroadcast ncclAllReduce ncclReduceScatter ncclSend ncclRecv";
        stand_in(&job.path(folder).join("libnccl.so.2"), &source, unused);
    }
    let report = printed(commsat(&job, "doctor"));
    assert!(report.contains("NCCL      2.99.1 in"), "{report}");
}

#[test]
fn cuda_ranks_get_the_graph_that_came_on_standard_input() {
    let job = Job::new(SWAP);
    let driver = "int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
        int cuDeviceGetCount(int* count) { *count = 0; return 0; }";
    stand_in(&job.path("system/libcuda.so"), driver, "cuInit");
    for input in ["-", "/dev/stdin"] {
        let mut run =
            commsat(&job, &format!("run {input} --inputs in --outputs out --backend cuda"));
        let mut run = run.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        run.stdin.take().unwrap().write_all(SWAP.as_bytes()).unwrap();
        // The ranks look for a GPU only after they have read the graph and compared it.
        let (status, message) = finish(run);
        assert_eq!(status, Some(2), "{message}");
        assert!(
            message.starts_with("error: rank ") && message.contains("no usable GPU"),
            "{message}"
        );
    }
}

#[test]
fn an_empty_variable_names_no_folder_for_the_cache() {
    let job = Job::new(SWAP);
    let rule = "/// Twice negated.\nrule twice {\n    neg(neg(x)) => x\n    numerics exact\n}\n";
    fs::write(job.path("own.rules"), rule).unwrap();
    let mut optimize = commsat(&job, "optimize job.graph --no-default-rules --rules own.rules");
    optimize.env("COMMSAT_CACHE", "").env("XDG_CACHE_HOME", "").env("HOME", job.path("home"));
    let printed = printed(optimize);
    assert!(job.path("home/.cache/commsat/rules").is_dir(), "{printed}");
    assert!(!job.path("commsat").exists() && !job.path("rules").exists());
}
