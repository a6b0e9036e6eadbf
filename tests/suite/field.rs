//! Faults that other systems have shipped. Each case of `tests/cases/field` names its report.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::import::{dump, show_job};
use crate::jobs::{Job, tensor};
use crate::support::{cases, commsat};

fn case(name: &str) -> Job {
    Job::from_case(Path::new(&format!("tests/cases/field/{name}.graph")))
}

/// Puts the plan in the place of the job's graph, and returns it with its report.
fn optimize(job: &Job, options: &[&str]) -> (String, Value) {
    fs::write(job.path("job.graph"), &job.text).unwrap();
    let command = ["optimize", "job.graph", "-o", "job.graph", "--report", "report.json"];
    job.commsat(&[&command, options].concat()).succeeded();
    let read = |name| fs::read_to_string(job.path(name)).unwrap();
    (read("job.graph"), serde_json::from_str(&read("report.json")).unwrap())
}

#[test]
fn each_graph_and_its_plans_give_the_right_values() {
    for job in cases("tests/cases/field").iter().map(|path| Job::from_case(path)) {
        for objective in [None, Some("time"), Some("bytes")] {
            if let Some(objective) = objective {
                optimize(&job, &["--objective", objective]);
            }
            job.run(&[]).succeeded();
            job.assert_outputs();
        }
    }
}

/// https://github.com/meta-pytorch/torchcomms/pull/3095
#[test]
fn unknown_communication_keeps_its_order() {
    let send = "sent: \"f32[1024]\" = torch.ops.comms.send.default(x)";
    let receive = "received: \"f32[1024]\" = torch.ops.comms.receive.default(x)";
    let reduce = "total = c10d.all_reduce.default(x, 'sum', '0')";
    let rank = |first, last| dump("f32[1024]", &[first, reduce, last, "return (received, total)"]);
    let pair = |dumps: [String; 2]| show_job(json!({"world_size": 2}), &dumps);

    let crossed = pair([rank(send, receive), rank(receive, send)]).failed(2);
    assert!(crossed.contains("one graph cannot hold call 1 with side effects"), "{crossed}");

    let graph = pair([rank(send, receive), rank(send, receive)]).succeeded();
    let job =
        Job::with_inputs(&graph, |_, dtype, shape, _| tensor(dtype, shape, &"0 ".repeat(1024)));
    let plan = optimize(&job, &[]).0;
    let places = ["sent: ", "total: ", "received: "].map(|call| plan.find(call).unwrap());
    assert!(places.is_sorted(), "{plan}");
}

#[test]
fn ranks_that_optimize_apart_agree() {
    let job = case("unequal_activations");
    let plans = [(); 3].map(|()| optimize(&job, &[]).0);
    assert!(plans.iter().all(|plan| *plan == plans[0]));
    for rank in [0, 1].map(|rank| job.start_rank(rank, &[])) {
        assert_eq!(crate::jobs::finish(rank), (Some(0), String::new()));
    }
    job.assert_outputs();
}

/// https://github.com/pytorch/pytorch/issues/182190
#[test]
fn split_sizes_are_read_only_once_they_have_arrived() {
    let lines = [
        "ones = aten.gt.Scalar(x, 0)",
        "count = aten.sum.default(ones)",
        "host = torch.ops.prims.device_put.default(count, device(type='cpu'), True)",
        "n: \"Sym(u0)\" = aten._local_scalar_dense.default(host)",
        "rest: \"Sym(2 - u0)\" = 2 - n",
        "y = c10d.all_to_all_single.default(x, [n, rest], [n, rest], '0')",
        "return (y,)",
    ];
    let rank = dump("f32[2]", &lines);
    let graph = show_job(json!({"world_size": 2}), &[rank.clone(), rank]).succeeded();
    let job = Job::with_inputs(&graph, |rank, dtype, shape, _| {
        tensor(dtype, shape, ["3 -4", "-5 6"][rank])
    });
    assert_eq!(optimize(&job, &[]).1["after"]["host_syncs"], 1);
    job.run(&[]).succeeded();
    for (rank, arrived) in ["3 -5", "-4 6"].into_iter().enumerate() {
        let got = &job.outputs(rank)["out0"];
        assert_eq!(*got, tensor(got.dtype(), &[2], arrived));
    }
}

#[test]
fn split_tables_that_disagree_are_refused() {
    let job = Job::new(&case("empty_splits").text.replace("receive=[1, 0]", "receive=[1, 1]"));
    assert!(job.run(&[]).failed(2).contains("rank 1 sends 0 rows to rank 0, which expects 1"));
}

/// https://github.com/jax-ml/jax/issues/20763
#[test]
fn overlap_does_not_multiply_memory() {
    let options = ["--memory-limit", "112MiB", "--report", "/dev/stdout"];
    let printed =
        commsat([&["optimize", "tests/cases/schedule/layers.graph"][..], &options].concat());
    let printed = printed.succeeded();
    let report = serde_json::Deserializer::from_str(&printed).into_iter::<Value>().next();
    let report = report.unwrap().unwrap();
    // The inputs take 36 MiB and the activations 8, which leaves room for two weights of 32.
    let peak = |side: &str| report[side]["peak_bytes"].as_u64().unwrap() >> 20;
    assert!(peak("before") > 256 && peak("after") <= 112, "{report}");
}

#[test]
fn tied_weights_share_a_reduce_scatter_only_if_it_is_linear() {
    let wire_bytes = |name| {
        let report = optimize(&case(name), &["--objective", "bytes"]).1;
        ["before", "after"].map(|side| report[side]["wire_bytes"].as_u64().unwrap())
    };
    assert_eq!((wire_bytes("tied_weights"), wire_bytes("not_linear")), ([8, 4], [16, 16]));
}

#[test]
fn a_cycle_in_the_e_graph_costs_nothing() {
    let (plan, report) = optimize(&case("cycle"), &[]);
    let time = |side: &str| report[side]["time_us"].as_f64().unwrap();
    assert!(time("after") <= time("before"));
    assert_eq!(plan.matches("all_gather(").count(), 1, "{plan}");
}
