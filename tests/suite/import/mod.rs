//! PyTorch's graphs in, one graph out. This file has what the tests share.

mod calls;
mod mistakes;
mod opaque_collectives;
mod ranks;
mod traced;

use std::fs;
use std::path::{Path, PathBuf};

use commsat_runtime::{DType, Tensors, from_safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::jobs::mismatch;
use crate::support::{Ran, cases, commsat, commsat_in, root, snapshot, stem};

const CASES: &str = "tests/fixtures/cases";

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn fixture(path: &str) -> Vec<u8> {
    fs::read(root().join(CASES).join(path)).unwrap()
}

/// Shows `arguments` in a folder that holds `files`.
pub fn show_files(files: &[(&str, &[u8])], arguments: &[&str]) -> Ran {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    commsat_in(folder.path(), [&["show"], arguments].concat())
}

/// A dump of `forward(self, x)`, in which `aten.` and `c10d.` are written out.
pub fn dump(x: &str, lines: &[&str]) -> String {
    let body = lines.join("\n        ").replace("aten.", "torch.ops.aten.");
    let body = body.replace(" c10d.", " torch.ops._c10d_functional.");
    format!("class Step(torch.nn.Module):\n    def forward(self, x: \"{x}\"):\n        {body}\n")
}

/// Shows `job` with these dumps as the graphs of its first ranks.
pub fn show_job(mut job: Value, dumps: &[String]) -> Ran {
    let names = Vec::from_iter((0..dumps.len()).map(|rank| format!("rank{rank}.txt")));
    job["graphs"] =
        names.iter().enumerate().map(|(r, name)| (r.to_string(), json!(name))).collect();
    let job = job.to_string();
    let graphs = names.iter().zip(dumps).map(|(name, dump)| (name.as_str(), dump.as_bytes()));
    show_files(&Vec::from_iter(graphs.chain([("job.json", job.as_bytes())])), &["."])
}

/// Pins the messages of commands that must have refused their input.
pub fn snapshot_errors<const N: usize>(name: &str, refusals: [Ran; N]) {
    snapshot("import", name, &refusals.map(|ran| ran.failed(2)).join("\n"));
}

#[track_caller]
pub fn assert_has(graph: &str, line: &str) {
    assert!(graph.contains(line), "no `{line}` in:\n{graph}");
}

pub fn assert_matches_pytorch(job: &Path, case: &Path, tolerance: f64) {
    let out = TempDir::new().unwrap();
    let options = [Path::new("--inputs"), &case.join("inputs"), Path::new("--outputs"), out.path()];
    commsat([&[Path::new("run"), job][..], &options].concat()).succeeded();
    let read = |path: PathBuf| -> Tensors { from_safetensors(&fs::read(path).unwrap()).unwrap() };
    for file in cases(case.join("expected").to_str().unwrap()) {
        let got = read(out.path().join(file.file_name().unwrap()));
        for (name, want) in &read(root().join(&file)) {
            let place = format!("{}, {}, {name}", job.display(), stem(&file));
            let got = &got[name];
            assert_eq!((got.dtype(), got.shape()), (want.dtype(), want.shape()), "{place}");
            let magnitudes = want.numbers().map(|number| number.to_f64().abs());
            let scale = magnitudes.filter(|x| x.is_finite()).fold(0.0, f64::max);
            // PyTorch's own kernels differ in where they round 16-bit floats.
            let last_bit = if want.dtype() == DType::BF16 { 1.0 / 128.0 } else { 0.0 };
            let allowed = |want: f64| (tolerance * scale).max(last_bit * want.abs());
            assert_eq!(mismatch(got, want, allowed), None, "{place}");
        }
    }
}

/// Gathers, scales by a constant that depends on the rank, and keeps chunk `position` of `size`.
pub fn own_chunk(group: &str, size: usize, position: usize) -> String {
    dump(
        "f32[2, 3]",
        &[
            &format!("whole = c10d.all_gather_into_tensor.default(x, {size}, '{group}')"),
            &format!("scaled = aten.mul.Tensor(whole, {position}.5)"),
            "chunks = aten.split.Tensor(scaled, 2)",
            &format!("mine = chunks[{position}]"),
            "return (mine,)",
        ],
    )
}
