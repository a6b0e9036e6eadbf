//! A collective inside an opaque call is counted, priced and ordered as one.

use std::fs;

use serde_json::{Value, json};

use super::{assert_has, dump, show_job};
use crate::support::commsat_in;

/// The report and the plan of `optimize` on `files`, which the arguments name.
fn optimize(files: &[(&str, &str)], arguments: &str) -> (Value, String) {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let line = format!("optimize {arguments} --report report -o plan");
    commsat_in(folder.path(), line.split(' ')).succeeded();
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    (serde_json::from_str(&read("report")).unwrap(), read("plan"))
}

/// The figures for one call of `x` on 4 ranks, which its plan must repeat when it is read back.
fn figures(x: &str, call: &str) -> Value {
    let text = dump(x, &[&format!("y = {call}"), "return (y,)"]);
    let (report, plan) = optimize(&[("a", &text)], "a --world-size 4");
    assert_eq!(optimize(&[("a", &plan)], "a").0["before"], report["after"]);
    report["before"].clone()
}

#[test]
fn an_unknown_dtype_or_reduction_costs_what_a_known_one_does() {
    let calls = [
        "c10d.all_reduce.default(x, 'sum', '0')",
        "c10d.all_reduce_.default(x, 'sum', '0')",
        "c10d.all_reduce_coalesced.default([x], 'sum', '0')",
        "c10d.reduce_scatter_tensor.default(x, 'sum', 4, '0')",
        "c10d.all_gather_into_tensor.default(x, 4, '0')",
        "c10d.all_to_all_single.default(x, [], [], '0')",
        "c10d.broadcast.default(x, 0, '0')",
    ];
    for call in calls {
        let known = figures("i64[65536]", call);
        let mut others =
            ["c64[65536]", "c128[32768]", "f8e8m0fnu[524288]"].map(|x| figures(x, call)).to_vec();
        others.push(figures("i64[65536]", &call.replace("sum", "premul_sum")));
        for other in others {
            for figure in ["collectives", "wire_bytes", "time_us", "exposed_us"] {
                assert_eq!(other[figure], known[figure], "{figure} of {call}");
            }
        }
    }
}

#[test]
fn the_collectives_of_other_libraries_are_counted() {
    let calls = [
        ("c10d.isend.default(x, 1, 0, '0')", "send", 4096),
        ("torch.ops.c10d.allreduce_.default([x], group.world, op.sum, None)", "all_reduce", 6144),
        ("torch.ops.symm_mem.multimem_all_reduce_.default(x, 'sum', '0')", "all_reduce", 6144),
        ("torch.ops.serve.fused_allgather_norm.default(x, 1e-05)", "all_gather", 12288),
        (
            "torch.ops.higher_order.auto_functionalized(torch.ops.my.all_reduce.default, t = x)",
            "all_reduce",
            6144,
        ),
    ];
    for (call, kind, bytes) in calls {
        let before = figures("f32[1024]", call);
        assert_eq!(before["collectives"], json!({kind: 1}), "{call}");
        assert_eq!(before["wire_bytes"], bytes, "{call}");
    }
    assert_eq!(figures("f32[1024]", "torch.ops.my.gather_rows.default(x)")["wire_bytes"], 0);
}

#[test]
fn a_written_call_need_not_list_its_collective() {
    let graph = r#"commsat graph 1
        world 4
        input x: i32[1024]
        output call(x, target="_c10d_functional.all_reduce.default", args=[$0, "bor", "0"],
            result=i32[1024], purity="effectful")"#;
    assert_eq!(optimize(&[("a", graph)], "a").0["before"]["wire_bytes"], 6144);
}

#[test]
fn an_opaque_collective_has_its_group_and_its_turn_on_it() {
    let rank = |group: &str, ops: [&str; 2]| {
        let [a, b] = ops.map(|op| format!("{op} = c10d.all_reduce.default(x, '{op}', '{group}')"));
        dump("i32[4]", &[&a, &b, "return (premul_sum, max)"])
    };
    let job = json!({"world_size": 4, "groups": {"1": [0, 2], "2": [1, 3]}});
    let mut dumps = ["1", "2", "1", "2"].map(|group| rank(group, ["premul_sum", "max"]));
    let graph = show_job(job.clone(), &dumps).succeeded();
    assert_has(&graph, "group g0 = [[0, 2], [1, 3]]");
    assert_has(&graph, "args=[$0, \"premul_sum\", g0]");
    assert_has(&graph, "collectives=[all_reduce(i32[4], g0)]");
    dumps[2] = rank("1", ["max", "premul_sum"]);
    assert_has(&show_job(job, &dumps).failed(2), "call 1 on group '1' cannot meet");
}

const FUSED: &str = r#"
operator summed_with(x, residual) {
    torch "kernels.summed_with"
    equals add(all_reduce(x, op="sum", group=world), residual)
}

rule fuse {
    add(all_reduce(x, op="sum", group=world), r) => summed_with(x, r)
    stage kernels
}"#;

#[test]
fn a_declared_operator_sends_what_its_definition_does() {
    let graph = "commsat graph 1\nworld 8\ninput x: f32[4096]\ninput r: f32[4096]\n\
        output add(all_reduce(x, op=\"sum\", group=world), r)";
    let (report, plan) = optimize(&[("a", graph), ("b", FUSED)], "a --rules b --no-default-rules");
    assert_has(&plan, "target=\"kernels.summed_with.default\"");
    assert_eq!(report["after"]["collectives"], json!({"all_reduce": 1}));
    assert_eq!(report["after"]["wire_bytes"], 2 * 16384 * 7 / 8);
    assert_eq!(report["after"]["exposed_us"], report["before"]["exposed_us"]);
    assert_eq!(optimize(&[("a", &plan)], "a").0["before"], report["after"]);

    let trusted = "`kernels.summed_with.default` computes what `equals` says";
    assert_has(&report["assumptions"].to_string(), trusted);
    let called = dump("f32[4]", &["y = torch.ops.kernels.summed_with(x, x)", "return (y,)"]);
    let (report, _) = optimize(&[("a", &called), ("b", FUSED)], "a --rules b --world-size 1");
    assert_has(&report["assumptions"].to_string(), trusted);
}

#[test]
fn a_derived_size_is_priced_at_its_value() {
    let sizes = [
        ("div(s0, 8)", 128),
        ("mod(s0, 10)", 4),
        ("min(s0, 7)", 7),
        ("2*max(1, div(s0 + 3, 4))", 512),
    ];
    for (size, elements) in sizes {
        let graph = format!(
            "commsat graph 1\nworld 2\ninput x: f32[<{size}>]\noutput all_gather(x, dim=0, group=world)"
        );
        assert_eq!(
            optimize(&[("a", &graph)], "a").0["before"]["wire_bytes"],
            4 * elements,
            "{size}"
        );
    }
}
