//! Importing PyTorch's own device-side collectives, and its unsynchronised reads.

use std::fs;

use crate::jobs::Job;

/// A job with the inputs and expected outputs of `graph`, whose program is then replaced by a dump.
fn imported(graph: &str, parameters: &str, lines: &[&str]) -> Job {
    let job = Job::new(&format!("commsat graph 1\nworld 2\n{graph}"));
    let body = lines.iter().map(|line| format!("        {line}\n")).collect::<String>();
    let dump = format!("class G(torch.nn.Module):\n    def forward(self, {parameters}):\n{body}");
    fs::write(job.path("dump.txt"), dump).unwrap();
    let shown = job.commsat(&["show", "dump.txt", "dump.txt", "--world-size", "2"]).succeeded();
    fs::write(job.path("job.graph"), shown).unwrap();
    job
}

#[test]
fn all_to_all_vdev_fills_its_table_and_leaves_the_other_rows() {
    let graph = |table: &str| {
        format!(
            "input x: f32[3] // 1 2 3 | 4 5 6\ninput rows: f32[4] // 9 9 9 9
        input table: i64[3, 2] // 2 0 7 7 7 7 | 1 2 7 7 7 7
        output rows // 1 2 4 9 | 5 6 9 9\noutput table // {table}"
        )
    };
    let parameters = r#"x: "f32[3]", rows: "f32[4]", table: "i64[3, 2]""#;
    let in_one_table = ["done = torch.ops.symm_mem.all_to_all_vdev.default(x, rows, table, '0')"];
    let in_two = [
        "sent = torch.ops.aten.select.int(table, 0, 0)",
        "rest = torch.ops.aten.slice.Tensor(table, 0, 1, 3)",
        "done = torch.ops.symm_mem.all_to_all_vdev.default(x, rows, sent, rest, '0')",
    ];
    for call in [&in_one_table[..], &in_two] {
        let lines = [call, &["return (rows, table)"]].concat();
        let job = imported(&graph("2 0 2 1 0 2 | 1 2 0 2 0 0"), parameters, &lines);
        job.run(&[]).succeeded();
        job.assert_outputs();
    }
}

#[test]
fn the_other_collectives_keep_their_kernels() {
    let job = imported(
        "input x: f32[2] // 1 2 | 3 4\ninput y: f32[2] // 0 0
        output y // 1 3 | 2 4\noutput once // 4 6\noutput x // 4 6",
        r#"x: "f32[2]", y: "f32[2]""#,
        &[
            "shares = torch.ops.symm_mem.nvshmem_all_to_all.default(x, y, '0')",
            "once = torch.ops.symm_mem.one_shot_all_reduce.default(x, 'sum', '0')",
            "twice = torch.ops.symm_mem.two_shot_all_reduce_.default(x, 'sum', '0')",
            "return (y, once, x)",
        ],
    );
    assert_eq!(fs::read_to_string(job.path("job.graph")).unwrap().matches("shots=").count(), 3);
    job.run(&[]).succeeded();
    job.assert_outputs();
}

#[test]
fn a_read_of_a_non_blocking_copy_is_pointed_out() {
    for (flag, is_warned) in [("True", true), ("False", false)] {
        let copy =
            format!("host = torch.ops.prims.device_put.default(n, device(type='cpu'), {flag})");
        let lines = [
            &copy,
            "first = torch.ops.aten.select.int(host, 0, 0)",
            "size = torch.ops.aten._local_scalar_dense.default(first)",
            "return (size,)",
        ];
        let shown = fs::read_to_string(imported("", r#"n: "i64[2]""#, &lines).path("job.graph"));
        assert_eq!(shown.unwrap().contains("`host` has arrived when the host reads it"), is_warned);
    }
}
