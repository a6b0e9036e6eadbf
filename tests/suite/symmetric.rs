//! Symmetric products on a GPU, beside whole ones. All sums are of small integers, and so exact.

use crate::gpu::{CUDA, with_random_inputs};
use crate::support::commsat_in;

/// Batch, side and depth. Hopper's kernel takes these with whole tiles, with split ones, with both,
/// with ragged edges, with unaligned rows, and with several short tiles for each cluster.
const SHAPES: [[usize; 3]; 6] = [
    [1, 4096, 512],
    [1, 1024, 16384],
    [3, 2048, 4096],
    [2, 2120, 2000],
    [1, 3001, 2051],
    [70, 760, 520],
];

/// Less than the code of Hopper's kernel, and more than that of the copies that align its rows.
const KERNEL_BYTES: usize = 50_000;

/// Each product of `s` has a twin of `y`, which equals `s` though nothing says so.
pub fn products(dtype: &str, [batch, side, depth]: [usize; 3]) -> String {
    let (batch, perm, all) = match batch {
        1 => (String::new(), "perm=[1, 0]", "dims=[0, 1]"),
        _ => (format!("{batch}, "), "perm=[0, 2, 1]", "dims=[0, 1, 2]"),
    };
    let mut text = format!(
        "commsat graph 1\nworld 1
        input wide: {dtype}[{batch}{side}, {depth}]
        input tall: {dtype}[{batch}{depth}, {side}]
        input thin: {dtype}[{batch}{side}, 8]\n"
    );
    for x in ["wide", "tall", "thin"] {
        text += &format!("{x}_s = sign({x})\n{x}_y = neg(sign(neg({x})))\n");
        text += &format!("{x}_t = transpose({x}_s, {perm})\n");
    }
    for v in ["s", "y"] {
        text += &format!("g_{v} = matmul(thin_{v}, thin_t)\nf_{v} = transpose(g_{v}, {perm})\n");
    }
    for product in [
        "matmul(wide_?, wide_t)",
        &format!("matmul(tall_t, tall_?, wide={})", dtype != "f32"),
        "addmm(g_?, tall_t, tall_?, alpha=2, beta=3)",
        "addmm(f_?, wide_?, wide_t, alpha=-1)",
        "addmm(g_?, g_?, g_?, alpha=0.5, beta=3)",
        "addmm(g_?, f_?, f_?, alpha=0.5, beta=-1)",
    ] {
        let [got, want] = ["s", "y"].map(|v| product.replace('?', v));
        text += &format!("output amax(abs(sub({got}, {want})), {all}) // 0\n");
    }
    text + &format!("output amax(g_s, {all}) // 8\n")
}

#[test]
#[ignore = "needs a GPU"]
fn a_symmetric_product_equals_the_whole_one() {
    let halves = SHAPES.into_iter().zip(["bf16", "f16"].into_iter().cycle());
    // No GPU has a kernel of its own for f32, so this one goes by blocks.
    let cases = halves.chain([([1, 3072, 8], "f32")]);
    std::thread::scope(|scope| {
        for (shape, dtype) in cases {
            scope.spawn(move || {
                let job = with_random_inputs(&products(dtype, shape));
                for options in [&[][..], &["--replay", "--tune"]] {
                    job.run(&[&CUDA, options].concat()).succeeded();
                    job.assert_outputs();
                }
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_symmetric_product_waits_for_the_collective_before_it() {
    let text = r#"commsat graph 1
        world 2
        input x: bf16[8, 4096]
        s = sign(x)
        t = transpose(s, perm=[1, 0])
        g = all_reduce(matmul(t, s), op="sum", group=world)
        got = addmm(g, g, g, alpha=2, beta=3)
        h = all_reduce(matmul(t, neg(sign(neg(x)))), op="sum", group=world)
        output amax(abs(sub(got, addmm(h, h, h, alpha=2, beta=3))), dims=[0, 1]) // 0"#;
    let job = with_random_inputs(text);
    for options in [&[][..], &["--replay"]] {
        job.run(&[&CUDA, options].concat()).succeeded();
        job.assert_outputs();
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn hopper_takes_its_own_kernel_for_each_of_the_shapes_with_nvrtc() {
    for [batch, side, depth] in SHAPES {
        // A batch never goes by blocks, so only Hopper's kernel can add to the code.
        let code_bytes = |second: &str| {
            let ty = format!("bf16[{batch}, {side}, {depth}]");
            let graph = format!(
                "commsat graph 1\nworld 1\ninput x: {ty}\ninput y: {ty}
                output matmul(x, transpose({second}, perm=[0, 2, 1]))"
            );
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("job.graph"), graph).unwrap();
            let command = ["doctor", "--compile", "job.graph", "--sm", "90"];
            let report = commsat_in(folder.path(), command).succeeded();
            report.split(' ').nth(1).unwrap().parse::<usize>().unwrap()
        };
        assert!(code_bytes("x") > code_bytes("y") + KERNEL_BYTES, "{batch} × {side} × {depth}");
    }
}
