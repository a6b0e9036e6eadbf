//! PyTorch's graphs in, one graph out. `tests/fixtures/generate` made the cases and their results.

use std::fs;
use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};

use commsat_runtime::{DType, Tensors, from_safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::jobs::mismatch;
use crate::support::{Ran, cases, commsat, commsat_in, root, snapshot, stem};

const CASES: &str = "tests/fixtures/cases";

/// Each form of each case, with the case's folder and its `case.json`.
fn jobs() -> impl Iterator<Item = (PathBuf, PathBuf, Value)> {
    cases(CASES).into_iter().flat_map(|case| {
        let facts = read_json(&root().join(&case).join("case.json"));
        let forms =
            ["dynamo", "export", "functional", "fx", "log", "script", "trace"].map(|form| case.join(form));
        let forms = forms.into_iter().filter(|job| root().join(job).exists());
        forms.map(move |job| (job, case.clone(), facts.clone()))
    })
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn show(job: &str) -> String {
    commsat(["show", &format!("{CASES}/{job}")]).succeeded()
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
    let body = body.replace("c10d.", "torch.ops._c10d_functional.");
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

fn show_alone(lines: &[&str]) -> Ran {
    show_job(json!({"world_size": 1}), &[dump("f32[2, 3]", lines)])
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

#[test]
fn imported_graphs_compute_what_pytorch_did() {
    for (job, case, facts) in jobs() {
        if let Some(tolerance) = facts["tolerance"].as_f64() {
            assert_matches_pytorch(&job, &case, tolerance);
        }
    }
}

#[test]
fn their_plans_compute_it_too() {
    let folder = TempDir::new().unwrap();
    let plan = folder.path().join("plan.graph");
    for (job, case, facts) in jobs() {
        if let Some(tolerance) = facts["tolerance"].as_f64() {
            commsat([
                Path::new("optimize"),
                &job,
                Path::new("--objective=bytes"),
                Path::new("-o"),
                &plan,
            ])
            .succeeded();
            assert_matches_pytorch(&plan, &case, tolerance);
        }
    }
}

#[test]
fn imported_graphs_parse_back() {
    for (job, ..) in jobs().filter(|(.., facts)| facts["expect"]["refuse"].is_null()) {
        // Stored values are not part of the text.
        let text = commsat([Path::new("show"), &job]).succeeded().replace("\nstored ", "\ninput ");
        let again = show_files(&[("g", text.as_bytes())], &["g"]).succeeded();
        assert_eq!(again, text, "{}", job.display());
    }
}

#[test]
fn graphs_are_canonical() {
    for job in [
        "collective_spellings/export",
        "host_integers/fx",
        "lars_no_grad/export",
        "mlp_stored_weights/export",
        "muon_torch_optim/fx",
        "opaque_operators/export",
        "ranks_differ/fx",
        "ranks_reorder/fx",
        "ranks_sit_out/export",
        "ranks_uneven/export",
        "trap_gathered_output/fx",
    ] {
        snapshot("import", &job.replace('/', "_"), &show(job));
    }
}

#[test]
fn a_shard_is_lifted_only_where_the_ranks_prove_it() {
    for form in ["export", "fx"] {
        let uneven = show(&format!("muon_uneven_rows/{form}"));
        assert_has(&uneven, "pad(grad, dim=0, after={0, 0, 0, 3})");
        assert_has(&uneven, "dim=0, start=0, end=125)");
        assert_has(&uneven, "dim=0, group=world, sizes={32, 32, 32, 29})");
        assert_has(&show(&format!("muon_columns/{form}")), "all_gather(grad, dim=1, group=world)");
        assert_has(&show(&format!("muon_mesh/{form}")), "shard(add_10, dim=0, group=g1)");
        assert_has(&show(&format!("trap_first_chunk/{form}")), "dim=0, start=0, end=32)");
        let other_axis = show(&format!("trap_mesh_other_axis/{form}"));
        assert_has(&other_axis, "start={0, 0, 32, 32}, end={32, 32, 64, 64})");
    }
}

#[test]
fn the_example_keeps_its_source_lines() {
    let graph = commsat(["show", "examples/muon"]).succeeded();
    assert_has(&graph, "bf16[65536, 64] = all_gather(");
    assert_has(&graph, "dim=0, group=world) @ \"export.py:");
}

#[test]
fn jobs_that_would_hang_are_refused() {
    for (job, case, _) in jobs().filter(|(.., facts)| facts["expect"]["refuse"] == true) {
        let message = commsat_in(&root().join(&job), ["show", "job.json"]).failed(2);
        snapshot("import", &format!("{}_{}", stem(&case), stem(&job)), &message);
    }
    let pair = |calls: [&str; 2]| {
        let dumps = calls.map(|call| dump("f32[2, 3]", &[&format!("y = {call}"), "return (y,)"]));
        show_job(json!({"world_size": 2}), &dumps)
    };
    let sum = "c10d.all_reduce.default(x, 'sum', '0')";
    let exchange = |splits| format!("c10d.all_to_all_single.default(x, {splits}, '0')");
    snapshot_errors(
        "calls_that_cannot_meet",
        [
            pair([sum, "c10d.all_reduce.default(x, 'max', '0')"]),
            pair([sum, "c10d.all_gather_into_tensor.default(x, 2, '0')"]),
            pair(["c10d.broadcast.default(x, 0, '0')", "c10d.broadcast.default(x, 1, '0')"]),
            pair([&exchange("[1, 1], [1, 1]"), &exchange("[2, 2], [0, 2]")]),
            pair(["torch.ops.comms.send.default(x)", "torch.ops.comms.receive.default(x)"]),
        ],
    );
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

#[test]
fn ranks_without_a_graph_are_inferred_and_said_to_be() {
    let pairs = [own_chunk("1", 2, 0), own_chunk("1", 2, 1)];
    let mesh = show_job(json!({"world_size": 6, "groups": {"1": [0, 1]}}), &pairs);
    snapshot("import", "inferred_mesh", &mesh.succeeded());
    let single = show_job(json!({"world_size": 4}), &[own_chunk("0", 4, 0)]);
    snapshot("import", "inferred_from_one_graph", &single.succeeded());
    let large = [own_chunk("0", 1024, 0), own_chunk("0", 1024, 1)];
    let large = show_job(json!({"world_size": 1024}), &large).succeeded();
    assert_has(&large, "1022.5, 1023.5})\nmine: f32[2, 3] = shard(scaled, dim=0, group=world)");
}

#[test]
fn a_step_that_fits_only_some_ranks_keeps_the_others_values() {
    let rank = |x: &str, lines: &[&str]| dump(x, &[lines, &["return (y,)"]].concat());
    let negated = "y = aten.neg.default(cut)";
    let dumps = [
        rank("f32[4]", &["cut = aten.slice.Tensor(x, 0, 2, 4)", negated]),
        rank("f32[2]", &["cut = aten.alias.default(x)", negated]),
        rank("f32[2]", &["y = aten.exp.default(x)"]),
    ];
    let graph = show_job(json!({"world_size": 3}), &dumps).succeeded();
    assert_has(&graph, "by_rank(x, full, pick={0, 0, 1})");
    assert_has(&graph, "slice(by_rank, dim=0, start={2, 0, 2}, end={4, 2, 4})");
}

#[test]
fn bare_files_need_only_the_world_size() {
    let (first, second) =
        (fixture("muon_gram/export/rank0.pt2"), fixture("muon_gram/export/rank1.pt2"));
    let files = [("a.txt", &*first), ("b.json", &*second)];
    let graph = show_files(&files, &["a.txt", "b.json", "--world-size", "4"]).succeeded();
    assert_has(&graph, "shard(add_10, dim=0, group=world)");
    let renamed = own_chunk("7", 4, 0);
    let renamed = [("a", renamed.as_bytes())];
    let graph = show_files(&renamed, &["a", "--world-size", "4"]).succeeded();
    assert_has(&graph, "assume \"group '7' is the world, in rank order\"");
    snapshot_errors(
        "bad_usage",
        [
            show_files(&files, &["a.txt"]),
            show_files(&files, &["a.txt", "b.json", "--world-size", "1"]),
            show_files(&files, &["a.txt", "--world-size", "8"]),
            show_files(&renamed, &["a", "--world-size", "6"]),
            commsat(["show", "examples/muon", "--world-size", "8"]),
            commsat(["show", "examples/muon/rank0.pt2", "examples/muon/job.json"]),
        ],
    );
}

#[test]
fn mistakes_in_a_job_are_named() {
    let graph = own_chunk("1", 2, 0);
    let text = |job: &str| show_files(&[("job.json", job.as_bytes())], &["job.json"]);
    let job = |job: Value| show_job(job, std::slice::from_ref(&graph));
    let groups = json!({"1": [0, 1]});
    snapshot_errors(
        "bad_jobs",
        [
            text(r#"{"world_size": 2,"#),
            text(r#"{"graphs": {"0": "a"}}"#),
            text(r#"{"world_size": 2, "graph": {}}"#),
            text(r#"{"world_size": -1}"#),
            text(r#"{"world_size": 2, "graphs": {}}"#),
            text(r#"{"world_size": 2, "graphs": {"2": "a"}}"#),
            job(json!({"version": 2, "world_size": 2})),
            job(json!({"world_size": 0})),
            job(json!({"world_size": 2})),
            job(json!({"world_size": 2, "groups": {"1": [0, 2]}})),
            job(json!({"world_size": 2, "groups": {"1": [0, 0]}})),
            job(json!({"world_size": 3, "groups": {"1": [1, 2]}})),
            job(json!({"world_size": 3, "groups": groups})),
            job(json!({"world_size": 2, "groups": groups, "replicated": {"y": [[0, 1]]}})),
            job(json!({"world_size": 2, "groups": groups, "replicated": {"x": [[0], [0]]}})),
        ],
    );
}

#[test]
fn mistakes_in_a_dump_are_named() {
    let node = |line: &str| show_alone(&[line, "return (y,)"]);
    let two = |other: String| {
        show_job(json!({"world_size": 2}), &[dump("f32[2]", &["return (x,)"]), other])
    };
    snapshot_errors(
        "bad_dumps",
        [
            show_alone(&["y = aten.neg.default(x)"]),
            node("y = aten.add.Tensor(x, [1 2])"),
            node("y = aten.neg.default(z)"),
            node("y: \"f32[2, \" = aten.neg.default(x)"),
            node("y: \"f32[3, 2]\" = aten.neg.default(x)"),
            node("y = aten.mm.default(x, x)"),
            node("y = aten.sum.dim_IntList(x, [2])"),
            node("y = self.true_graph_0"),
            two(dump("f16[2]", &["return (x,)"])),
            two(dump("f32[2]", &["return (x, x)"])),
        ],
    );
}

#[test]
fn writes_that_cannot_be_modelled_are_refused() {
    let write = |view: &str| show_alone(&[view, "z = aten.add_.Tensor(y, 1)", "return (z,)"]);
    snapshot_errors(
        "bad_writes",
        [
            write("y = aten.expand.default(x, [4, 2, 3])"),
            write("y: \"f32[2]\" = aten.as_strided.default(x, [2], [2])"),
            // Without strides, nothing tells whether this is a view or a copy.
            write("y = aten.reshape.default(x, [6])"),
        ],
    );
}

#[test]
fn a_wait_stays_only_for_a_collective_that_is_not_understood() {
    let lines = [
        "given = c10d.wait_tensor.default(x)",
        "a = c10d.all_reduce.default(given, 'sum', '0', None)",
        "both = c10d.wait_tensors.default([a, given])",
        "b = both[0]",
        "buffer = aten.empty_like.default(b)",
        "receiving = c10d.irecv.default(buffer, 0, 7, '0')",
        "received = c10d.wait_tensor.default(receiving)",
        "again = c10d.wait_tensor.default(received)",
        "y = aten.add.Tensor(buffer, b)",
        "return (y,)",
    ];
    let graph = show_job(json!({"world_size": 2}), &[dump("f32[2]", &lines)]);
    snapshot("import", "waits", &graph.succeeded());
}

/// The archive at `path`, with `edit` applied to the member whose name ends in `member`.
fn edited(path: &str, member: &str, edit: impl Fn(Vec<u8>) -> Vec<u8>) -> Vec<u8> {
    let mut archive = zip::ZipArchive::new(Cursor::new(fixture(path))).unwrap();
    let mut copy = zip::ZipWriter::new(Cursor::new(vec![]));
    for index in 0..archive.len() {
        let (mut file, mut bytes) = (archive.by_index(index).unwrap(), vec![]);
        file.read_to_end(&mut bytes).unwrap();
        let name = file.name().unwrap().into_owned();
        copy.start_file(&name, zip::write::SimpleFileOptions::default()).unwrap();
        copy.write_all(&if name.ends_with(member) { edit(bytes) } else { bytes }).unwrap();
    }
    copy.finish().unwrap().into_inner()
}

#[test]
fn damaged_files_are_named() {
    let archive = "mlp_stored_weights/export/rank0.pt2";
    let file = |bytes: &[u8]| show_files(&[("file", bytes)], &["file", "--world-size", "2"]);
    let replaced = |member: &str, from: &str, to: &str| {
        let edit = |json| String::from_utf8(json).unwrap().replace(from, to).into_bytes();
        file(&edited(archive, member, edit))
    };
    let pickled = replaced("weights_config.json", "\"use_pickle\": false", "\"use_pickle\": true");
    assert_has(&pickled.succeeded(), "\ninput p_up: f32[6, 8]");
    let mut job = read_json(&root().join(CASES).join("mlp_stored_weights/export/job.json"));
    job["replicated"] = json!({"p_up": [[0, 1]]});
    let (job, other) = (job.to_string(), fixture("mlp_stored_weights/export/rank1.pt2"));
    let ranks =
        [("job.json", job.as_bytes()), ("rank0.pt2", &fixture(archive)), ("rank1.pt2", &other)];
    snapshot_errors(
        "damaged_files",
        [
            file(b""),
            file(b"\x80\x02\x00"),
            file(&fixture(archive)[..900]),
            file(&fixture("muon_gram/fx/rank0.txt.gz")[..200]),
            file(&edited(archive, "model.json", |json| json[..100].to_vec())),
            file(&edited(archive, "weight_1", |data| data[..40].to_vec())),
            replaced("model.json", "\"major\": 8", "\"major\": 9"),
            replaced("model.json", "aten.silu", "aten.sum"),
            show_files(&ranks, &["job.json"]),
        ],
    );
}

#[test]
fn dynamic_sizes_and_unknown_spellings_are_carried() {
    let lines = [
        "# File: /home/user/model.py:12 in forward, code: torch.ops.aten.neg(x)",
        "rows: \"Sym(s0)\" = aten.sym_size.int(x, 0)",
        "twice: \"Sym(2*s0)\" = rows * 2",
        "enough: \"Sym(2*s0 >= 4)\" = twice >= 4",
        "check = aten._assert_scalar.default(enough, \"expected 2*s0 >= 4\");  enough = check = None",
        "world: \"f32[2*s0, 2]\" = aten.view.default(x, [twice, -1])",
        "_tensor_constant0: \"f32[2]\" = self._tensor_constant0",
        "input: \"f32[2*s0, 2]\" = aten.mul.Tensor(world, _tensor_constant0)",
        "rounded: \"f32[2*s0, 2]\" = aten.round.decimals(input, decimals = 2)",
        "untyped = torch.ops.mine.kernel.default(rounded, {'warps': 4}, -inf)",
        "inf_1: \"f32[2*s0, 2]\" = aten.neg.default(untyped)",
        "return (inf_1, twice)",
    ];
    let graph =
        show_job(json!({"world_size": 1}), &[dump("f32[s0, 4][4, 1]cuda:0", &lines)]).succeeded();
    assert_eq!(show_files(&[("g", graph.as_bytes())], &["g"]).succeeded(), graph);
    snapshot("import", "dynamic_and_unknown", &graph);
}
