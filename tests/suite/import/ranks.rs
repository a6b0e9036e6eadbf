//! How the ranks' graphs become one, and what is inferred for a rank without a graph.

use serde_json::json;

use super::{assert_has, dump, fixture, own_chunk, show_files, show_job, snapshot_errors};
use crate::support::{commsat, snapshot};

#[test]
fn calls_that_cannot_meet_are_refused() {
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
    assert_has(&graph, "all_gather(x, dim=0, group=world)");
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
