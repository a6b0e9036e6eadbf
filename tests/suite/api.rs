//! The library, as another crate calls it.

use commsat::{Optimizer, Options, Program, Target};

fn plan(graph: &str, options: &Options, target: Target) -> String {
    let job = Program::parse(&format!("commsat graph 1\n{graph}")).unwrap();
    Optimizer::new(options, target).unwrap().optimize(&job, false).unwrap().plan().text()
}

#[test]
fn a_peer_kernel_is_chosen_only_where_it_exists() {
    let graph = "world 8\ninput x: f32[64, 64]
        output all_to_all(x, split_dim=0, concat_dim=0, group=world)";
    let options = Options::default();
    assert!(plan(graph, &options, Target::runtime()).contains("shots=1"));
    assert!(!plan(graph, &options, Target::pytorch()).contains("shots"));

    let given = graph.replace("group=world", "group=world, shots=1");
    assert!(plan(&given, &options, Target::pytorch()).contains("shots=1"));
}

#[test]
fn a_plan_uses_only_the_process_groups_that_exist() {
    let graph = r#"world 64
        input x: bf16[1024, 1024]
        output all_reduce(x, op="sum", group=world)"#;
    let options = Options::default();
    let mut only_the_world = Target::default();
    only_the_world.process_groups = Some(vec![(0..64).collect()]);
    assert!(plan(graph, &options, Target::default()).contains("reduce_scatter("));
    assert!(!plan(graph, &options, only_the_world).contains("reduce_scatter("));
}

#[test]
fn a_rule_introduces_an_opaque_operator_only_where_it_can_be_called() {
    let rules = r#"commsat rules 1
        operator both(x, w) {
            torch "kernels.both"
            equals matmul(matmul(x, w), w)
        }
        rule fuse { matmul(matmul(x, w), w) => both(x, w) }"#;
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    let mut options = Options::default();
    options.rules = vec![file("own.rules", rules)];
    options.prices.costs = Some(file("costs.toml", "default = 1"));
    (options.default_rules, options.check_rules) = (false, false);

    let graph = "world 1\ninput x: f32[8, 8]\ninput w: f32[8, 8]\noutput matmul(matmul(x, w), w)";
    assert!(plan(graph, &options, Target::pytorch()).contains("kernels.both"));
    assert!(!plan(graph, &options, Target::runtime()).contains("kernels.both"));
}

#[test]
fn pytorch_gets_the_symmetric_kernel_only_where_rounding_may_change() {
    let graph = "world 2\ninput x: bf16[4096, 4096]\noutput matmul(x, transpose(x, perm=[1, 0]))";
    let mut options = Options::default();
    let job = Program::parse(&format!("commsat graph 1\n{graph}")).unwrap();
    let found = Optimizer::new(&options, Target::pytorch()).unwrap().optimize(&job, false).unwrap();
    let [before, after] = ["before", "after"].map(|side| found.report()[side]["time_us"].as_f64());
    assert!(after.unwrap() < 0.6 * before.unwrap(), "{}", found.summary());
    assert!(found.summary().contains("rounding: may change"), "{}", found.summary());
    assert!(found.plan().python(None).unwrap().contains("symmetric=True"));

    assert!(!job.python(None).unwrap().contains("_product("));
    options.numerics = commsat::Numerics::Exact;
    assert!(!plan(graph, &options, Target::pytorch()).contains("mirror"));
}

/// On eight H100s, TokenWeave's authors measured 64.5, 167 and 1593 µs for NCCL and a separate norm.
#[test]
fn the_fused_all_reduce_is_chosen_only_where_it_beats_published_times() {
    for (tokens, published_us) in [(128, 64.5), (1024, 167.0), (16384, 1593.0)] {
        let graph = format!(
            r#"commsat graph 1
            world 8
            input x: bf16[{tokens}, 8192]
            input residual: bf16[{tokens}, 8192] replicated
            h = add(all_reduce(x, op="sum", group=world), residual)
            wide = cast(h, dtype=f32)
            output h, cast(mul(wide, rsqrt(sum(mul(wide, wide), dims=[1]))), dtype=bf16)"#
        );
        for target in [Target::runtime(), Target::pytorch()] {
            let optimizer = Optimizer::new(&Options::default(), target).unwrap();
            let found = optimizer.optimize(&Program::parse(&graph).unwrap(), false).unwrap();
            let (plan, report) = (found.plan().text(), found.report());
            assert_eq!(plan.contains("shots="), tokens < 16384, "{plan}");
            let after_us = report["after"]["time_us"].as_f64().unwrap();
            assert!(!plan.contains("shots=") || after_us < published_us, "{report}");
        }
    }
}
