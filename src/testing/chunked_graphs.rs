//! Pipelines keep their results. Those that pay on a real cluster are too large to run in a test, so
//! these are priced by size alone.

use std::sync::Arc;

use fastrand::Rng;
use itertools::Itertools;

use crate::cost::{Cluster, CostModel, Operation};
use crate::diagnostic::Source;
use crate::dsl::RuleSet;
use crate::format::text;
use crate::ir::{Graph, Op};
use crate::optimize::{Options, Verdict, optimize};

struct BySize;

impl CostModel for BySize {
    fn time_us(&self, operation: &Operation<'_>) -> Option<f64> {
        let shapes = operation.operand_shapes();
        let elements = |shape: &[u64]| shape.iter().product::<u64>() as f64;
        match (operation.name(), shapes.as_slice()) {
            ("matmul" | "addmm", [.., left, right]) => {
                Some(elements(left) * right[right.len() - 1] as f64)
            }
            _ if operation.ranks() > 1 => Some(10.0 * elements(&shapes[0])),
            _ => None,
        }
    }
}

const INPUTS: &str = "commsat graph 1
    world 4
    group pairs = [[2, 0], [1, 3]]
    input x: f32[8, 6]
    input batch: f32[3, 8, 6]
    input w: f32[6, 16]
    input v: f32[16, 6]
    input bias: f32[16]
    input one: f32[1, 1]
";

/// The plan for `text`, which must give the same results.
fn verified_plan(text: &str) -> Graph {
    let graph = text::parse(&Source::new("test", text.to_owned())).unwrap().graph;
    let cluster = Cluster::default().with_cost_model(Arc::new(BySize));
    let (rules, options) = (RuleSet::default(), Options { cluster, ..Options::default() });
    let optimized = optimize(&graph, &rules, &options).unwrap();
    if let Verdict::Differs(why) = optimized.verify(&rules).unwrap() {
        panic!("{text}\n{why}");
    }
    optimized.plan
}

fn is_cut(plan: &Graph) -> bool {
    plan.collectives().count() > 1
}

#[test]
fn each_kind_of_pair_is_cut_and_keeps_its_results() {
    for body in [
        "output matmul(all_gather(x, dim=0, group=pairs), w)",
        "output matmul(all_gather(batch, dim=1, group=world), w)",
        "g = all_gather(batch, dim=0, group=world)
         output matmul(g, w), matmul(g, transpose(v, perm=[1, 0])), g",
        "g = reshape(all_gather(batch, dim=1, group=pairs), shape=[48, 6])
         output addmm(bias, g, w, alpha=2)",
        r#"output reduce_scatter(matmul(batch, w), op="avg", dim=1, group=pairs)"#,
        r#"y = reshape(addmm(bias, x, w), shape=[2, 4, 16])
           output reduce_scatter(y, op="sum", dim=1, group=world)"#,
        r#"output all_reduce(addmm(one, x, w), op="max", group=world)"#,
        "output matmul(all_to_all(x, split_dim=0, concat_dim=0, group=pairs), w)",
        "output matmul(all_to_all(batch, split_dim=1, concat_dim=0, group=world), w)",
        "output all_to_all(addmm(bias, x, w), split_dim=1, concat_dim=0, group=world)",
        "heads = transpose(reshape(matmul(x, w), shape=[8, 4, 4]), perm=[1, 0, 2])
         output all_to_all(heads, split_dim=0, concat_dim=0, group=world)",
    ] {
        assert!(is_cut(&verified_plan(&format!("{INPUTS}{body}"))), "not cut: {body}");
    }
}

/// Only the contracted dimension can be halved here.
fn contractions(dtype: &str) -> [String; 4] {
    [
        "matmul(all_gather(part, dim=1, group=world), w)",
        "matmul(x, all_gather(transpose(part, perm=[1, 0]), dim=0, group=world))",
        "matmul(batch, transpose(all_gather(part, dim=1, group=world), perm=[1, 0]))",
        "matmul(reshape(all_gather(flat, dim=0, group=world), shape=[1, 32]), w)",
    ]
    .map(|product| {
        format!(
            "commsat graph 1
            world 4
            input part: {dtype}[5, 8]
            input flat: {dtype}[8]
            input w: {dtype}[32, 3]
            input x: {dtype}[3, 32]
            input batch: {dtype}[3, 1, 32]
            input bias: {dtype}[1]
            output {product}"
        )
    })
}

#[test]
fn a_contracted_dimension_is_cut_and_narrow_floats_are_rounded_once() {
    for dtype in ["f64", "f32", "bf16", "f16", "i32"] {
        let plain = contractions(dtype);
        let with_bias = plain.iter().filter(|_| dtype != "i32").map(|text| {
            let open = text.replace("matmul(", "addmm(bias, ");
            format!("{}, alpha=2, beta=-3)", open.strip_suffix(')').unwrap())
        });
        for text in plain.iter().cloned().chain(with_bias) {
            let plan = verified_plan(&text);
            assert!(is_cut(&plan), "not cut: {text}");
            let computed = plan.nodes().filter(|(_, node)| {
                matches!(node.op(), Op::Matmul | Op::Addmm | Op::Add | Op::Mul | Op::Cast)
            });
            let narrow = computed.filter(|(_, node)| node.ty.tensor().unwrap().dtype.is_narrow());
            assert_eq!(narrow.count(), usize::from(dtype.ends_with("16")), "{text}");
        }
    }
}

/// A collective and a product in either order, with random reshapes and transposes between them.
fn random_pair(random: &mut Rng) -> String {
    let mut shape = (0..random.usize(2..=3)).map(|_| size(random)).collect_vec();
    let dtype = random.choice(["f32", "bf16"]).unwrap();
    let (group, ranks) = [("world", 4), ("pairs", 2)][random.usize(0..2)];
    let mut inputs = format!("input x: {dtype}{shape:?}\n");
    let mut value = "x".to_owned();
    let leads = random.bool();
    for is_collective in [leads, !leads] {
        let last = shape.len() - 1;
        if is_collective {
            let [split, joined] = [(); 2].map(|()| random.usize(0..=last));
            value = if shape[split] % ranks == 0 && random.bool() {
                shape[split] /= ranks;
                shape[joined] *= ranks;
                format!(
                    "all_to_all({value}, split_dim={split}, concat_dim={joined}, group={group})"
                )
            } else if leads {
                shape[joined] *= ranks;
                format!("all_gather({value}, dim={joined}, group={group})")
            } else if shape[split] % ranks == 0 {
                shape[split] /= ranks;
                format!(r#"reduce_scatter({value}, op="sum", dim={split}, group={group})"#)
            } else {
                format!(r#"all_reduce({value}, op="sum", group={group})"#)
            };
        } else {
            let (is_left, free) = (random.bool(), size(random));
            let mut other = if random.bool() { shape[..last - 1].to_vec() } else { vec![] };
            let depth = std::mem::replace(&mut shape[last - usize::from(!is_left)], free);
            other.extend(if is_left { [depth, free] } else { [free, depth] });
            inputs += &format!("input w: {dtype}{other:?}\n");
            value =
                if is_left { format!("matmul({value}, w)") } else { format!("matmul(w, {value})") };
        }
        for _ in 0..random.usize(0..=2) {
            value = view(&value, &mut shape, random);
        }
    }
    format!("commsat graph 1\nworld 4\ngroup pairs = [[2, 0], [1, 3]]\n{inputs}output {value}")
}

fn size(random: &mut Rng) -> usize {
    random.choice([1, 2, 3, 4, 6, 8, 16]).unwrap()
}

fn view(value: &str, shape: &mut Vec<usize>, random: &mut Rng) -> String {
    if random.bool() {
        let mut perm = (0..shape.len()).collect_vec();
        random.shuffle(&mut perm);
        *shape = perm.iter().map(|&dim| shape[dim]).collect();
        return format!("transpose({value}, perm={perm:?})");
    }
    let mut left: usize = shape.iter().product();
    shape.clear();
    for _ in 0..random.usize(1..=2) {
        let sizes = (1..=left.min(24)).filter(|size| left.is_multiple_of(*size));
        let size = random.choice(sizes.collect_vec()).unwrap();
        shape.push(size);
        left /= size;
    }
    shape.insert(random.usize(0..=shape.len()), left);
    format!("reshape({value}, shape={shape:?})")
}

#[test]
fn random_pairs_keep_their_results() {
    let mut random = Rng::with_seed(0);
    let cut = (0..300).filter(|_| is_cut(&verified_plan(&random_pair(&mut random)))).count();
    assert!(cut > 100, "only {cut} were cut");
}

#[test]
fn a_rank_with_its_own_lengths_gets_no_reshape_of_them() {
    let text = &contractions("f32")[1];
    let graph = text::parse(&Source::new("test", text.clone())).unwrap().graph;
    let cluster = Cluster::default().with_cost_model(Arc::new(BySize));
    let options = Options { cluster, has_own_lengths: true, ..Options::default() };
    assert!(!is_cut(&optimize(&graph, &RuleSet::default(), &options).unwrap().plan));
}
