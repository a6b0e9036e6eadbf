//! What the engine adds to the rules on whole models: batches, windows and restarts.

use std::fmt::Write;
use std::fs;

use serde_json::{Value, json};

use crate::support::commsat_in;

/// The report and the plan.
fn optimize(ranks: usize, body: &str, options: &[&str]) -> (Value, String) {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name);
    fs::write(file("model"), format!("commsat graph 1\nworld {ranks}\n{body}")).unwrap();
    let arguments = ["optimize", "model", "-o", "plan", "--report", "report"];
    commsat_in(folder.path(), arguments.iter().chain(options)).succeeded();
    let report = serde_json::from_slice(&fs::read(file("report")).unwrap()).unwrap();
    (report, fs::read_to_string(file("plan")).unwrap())
}

/// Newton-Schulz on `count` matrices whose shards have the type `shard`.
fn muon(count: usize, shard: &str, steps: usize) -> String {
    let dtype = shard.split('[').next().unwrap();
    let mut body = String::new();
    for m in 0..count {
        body += &format!(
            "input grad{m}: {shard}
            whole{m} = all_gather(grad{m}, dim=0, group=world)
            wide{m} = cast(whole{m}, dtype=f32)
            x{m}_0 = div(whole{m}, cast(sqrt(sum(mul(wide{m}, wide{m}), dims=[0, 1])), dtype={dtype}))
            "
        );
        for step in 0..steps {
            let (x, a) = (format!("x{m}_{step}"), format!("a{m}_{step}"));
            writeln!(body, "{a} = matmul(transpose({x}, perm=[1, 0]), {x})").unwrap();
            let b = format!("addmm({a}, {a}, {a}, alpha=2.0315, beta=-4.775)");
            writeln!(body, "x{m}_{} = addmm({x}, {x}, {b}, beta=3.4445)", step + 1).unwrap();
        }
        writeln!(body, "output shard(x{m}_{steps}, dim=0, group=world)").unwrap();
    }
    body
}

#[test]
fn square_matrices_go_whole_to_owners_even_when_some_ranks_get_none() {
    for count in [3, 4, 7] {
        let options = ["--objective=bytes", "--passes=sink", "--verify"];
        let (report, _) = optimize(4, &muon(count, "f32[4, 16]", 3), &options);
        let exchanges = 2 * count.div_ceil(4);
        assert_eq!(report["after"]["collectives"], json!({"all_to_all": exchanges}), "{count}");
    }
}

#[test]
fn the_cost_model_chooses_for_each_shape() {
    let tall = muon(2, "bf16[16384, 512]", 5).replace("grad", "tall").replace("whole", "all");
    let tall = tall.replace("wide", "f").replace("x0_", "p").replace("x1_", "q");
    let tall = tall.replace("a0_", "g").replace("a1_", "h");
    let (report, _) = optimize(8, &(tall + &muon(8, "bf16[512, 4096]", 5)), &[]);
    let collectives = report["after"]["collectives"].as_object().unwrap();
    assert_eq!(Vec::from_iter(collectives.keys()), ["all_reduce", "all_to_all"]);
}

#[test]
fn gram_space_restarts_every_two_steps_in_16_bits_and_only_on_request() {
    let reductions = |shard: &str, steps: usize, numerics: &str| {
        let options = ["--objective=bytes", "--numerics", numerics, "--verify"];
        let (report, plan) = optimize(4, &muon(1, shard, steps), &options);
        (report["after"]["collectives"]["all_reduce"].as_u64().unwrap(), plan)
    };
    assert_eq!(reductions("bf16[64, 8]", 5, "reassociate").0, 5);
    assert_eq!(reductions("f32[64, 8]", 5, "aggressive").0, 1);
    assert_eq!(reductions("bf16[64, 8]", 8, "aggressive").0, 4);

    // The plan keeps its fences, so optimizing it again cannot lengthen a chain.
    let (count, plan) = reductions("bf16[64, 8]", 5, "aggressive");
    let body = plan.split_once("world 4\n").unwrap().1;
    let (again, _) = optimize(4, body, &["--objective=bytes", "--numerics=aggressive"]);
    assert_eq!((count, &again["after"]["collectives"]), (3, &json!({"all_reduce": 3})));
}

/// Each layer gathers what the one before has just sharded, wherever the cuts fall.
#[test]
fn rewrites_span_the_cuts_of_a_long_model() {
    let mut body = "input x0: f32[4, 4]\ninput w: f32[4, 4] replicated\n".to_owned();
    for i in 0..150 {
        let work = format!("tanh(matmul(all_gather(x{i}, dim=0, group=world), w))");
        writeln!(body, "x{} = shard({work}, dim=0, group=world)", i + 1).unwrap();
    }
    let (report, _) = optimize(2, &(body + "output x150\n"), &["--objective=bytes", "--verify"]);
    assert_eq!(
        (&report["after"]["collectives"], &report["unfinished_regions"]),
        (&json!({}), &json!(0))
    );
}

#[test]
fn a_computed_rate_or_one_for_each_matrix_does_not_keep_them_apart() {
    let head = "input base: f32[] replicated\nrate = mul(base, 0.5)\n".to_owned();
    for shared in [true, false] {
        let mut body = head.clone() + &muon(4, "f32[4, 16]", 3).replace("output shard", "// ");
        for m in 0..4 {
            let rate = if shared { "rate".to_owned() } else { format!("0.{}", m + 1) };
            writeln!(body, "output mul(shard(x{m}_3, dim=0, group=world), {rate})").unwrap();
        }
        let (report, _) = optimize(4, &body, &["--objective=bytes", "--verify"]);
        assert_eq!(report["after"]["collectives"], json!({"all_to_all": 2}), "{shared}");
    }
}

/// The fewest bytes cross between a residual and its norm, so that is where the cuts fall.
#[test]
fn every_norm_of_a_long_model_gets_its_kernel() {
    let mut body = "input h0: f32[8, 1024] replicated\ninput w: f32[1024, 1024]\n".to_owned();
    for i in 0..100 {
        let unit = format!("mul(h{i}, rsqrt(sum(mul(h{i}, h{i}), dims=[1])))");
        let total = format!("all_reduce(matmul({unit}, w), op=\"sum\", group=world)");
        writeln!(body, "h{} = add(h{i}, {total})", i + 1).unwrap();
    }
    let (_, plan) = optimize(8, &(body + "output sum(mul(h100, h100), dims=[1])\n"), &[]);
    assert_eq!(plan.matches("shots=").count(), 100);
}
