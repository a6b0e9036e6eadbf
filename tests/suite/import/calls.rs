//! Calls that the traced programs do not have, or not on such a device.

use serde_json::json;

use super::{assert_has, dump, show_files, show_job};
use crate::support::snapshot;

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

#[test]
fn a_scalar_tensor_on_a_gpu_is_rounded_before_it_scales() {
    let show = |device: &str| {
        let sum = format!("s: \"f32[][]{device}\" = aten.sum.default(x, dtype = torch.float32)");
        let lines = [&sum, "y = aten.mul.Tensor(x, s)", "return (y,)"];
        show_job(json!({"world_size": 1}), &[dump("bf16[2]", &lines)]).succeeded()
    };
    assert_has(&show("cuda:0"), "y: bf16[2] = mul(x, ");
    assert_has(&show("cpu"), "y: bf16[2] = cast(");
}

fn show_alone(x: &str, lines: &[&str]) -> String {
    show_job(json!({"world_size": 1}), &[dump(x, lines)]).succeeded()
}

#[test]
fn a_factorization_takes_over_the_check_that_follows_it() {
    let show = |between: &str, result: &str| {
        let lines = [
            "both = aten.linalg_cholesky_ex.default(x, upper = True)",
            "factor: \"f32[2, 2]\" = both[0]",
            "info: \"i32[]\" = both[1]",
            between,
            "check = aten._linalg_check_errors.default(info, 'linalg.cholesky', is_matrix = True)",
            result,
        ];
        show_alone("f32[2, 2]", &lines)
    };
    let joined = show("# nothing", "return (factor,)");
    assert_has(&joined, "args=[$0, upper=true, check_errors=true]");
    assert!(!joined.contains("_linalg_check_errors"), "{joined}");
    assert_has(&show("# nothing", "return (x,)"), "_linalg_check_errors");
    assert_has(
        &show("reset = aten.zero_.default(info)", "return (factor,)"),
        "_linalg_check_errors",
    );
}

#[test]
fn what_depends_on_an_unknown_size_or_device_stays_opaque() {
    let chain = "y: \"f32[s0, s0]\" = aten.linalg_multi_dot.default([x, x, x])";
    assert_has(&show_alone("f32[s0, s0]", &[chain, "return (y,)"]), "= call(");
    let norm = |x: &str, pick: &str| {
        let call =
            "all = aten.native_batch_norm.default(x, None, None, None, None, True, 0.1, 0.1)";
        show_alone(x, &[call, pick, "return (y,)"]).contains("= call(")
    };
    assert!(norm("bf16[4, 2]", "y = all[1]"));
    assert!(!norm("bf16[4, 2]", "y: \"f32[2]\" = all[1]"));
    assert!(!norm("bf16[4, 2]", "y = all[0]"));
    assert!(!norm("f32[4, 2]", "y = all[1]"));
}
