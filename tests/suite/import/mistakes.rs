//! Jobs, dumps and archives that are refused, and what is said of them.

use std::io::{Cursor, Read, Write};

use serde_json::{Value, json};

use super::{
    CASES, assert_has, dump, fixture, own_chunk, read_json, show_files, show_job, snapshot_errors,
};
use crate::support::{Ran, root};

fn show_alone(lines: &[&str]) -> Ran {
    show_job(json!({"world_size": 1}), &[dump("f32[2, 3]", lines)])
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
            node("y = self._torchbind_obj0"),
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
            show_alone(&["m = x > 0", "y = x[0]", "x[m] = y;  z = x", "return (x,)"]),
        ],
    );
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
            file(&edited("opaque_operators/export/rank0.pt2", "model.json", |json| {
                let json = String::from_utf8(json).unwrap();
                json.replace("\"kind\": 1", "\"kind\": 2").replace("\"self\"", "\"a b\"").into()
            })),
            show_files(&ranks, &["job.json"]),
        ],
    );
}
