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
