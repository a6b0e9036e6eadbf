//! Graphs as they come out of `torch.compile`: in logs, of one rank, with no `job.json`.

use std::io::Read;

use itertools::Itertools;
use serde_json::Value;

use crate::import::{assert_has, dump, fixture, own_chunk, show_files, snapshot_errors};
use crate::support::{Ran, commsat_in, snapshot};

pub fn unzipped(path: &str) -> String {
    let mut text = String::new();
    flate2::read::GzDecoder::new(&*fixture(path)).read_to_string(&mut text).unwrap();
    text
}

fn logs(form: &str) -> [String; 2] {
    [0, 1].map(|rank| unzipped(&format!("logged_step/{form}/rank{rank}.log.gz")))
}

/// Shows each text as a file, with `options`.
fn show(texts: &[&str], options: &str) -> Ran {
    let files = ["a", "b"].into_iter().zip(texts.iter().map(|text| text.as_bytes())).collect_vec();
    let names = files.iter().map(|(name, _)| *name);
    show_files(&files, &names.chain(options.split(' ')).collect_vec())
}

fn without_names(graph: &str) -> Vec<&str> {
    let definitions = graph.lines().filter_map(|line| line.split_once(": "));
    definitions.map(|(_, rest)| rest.split(['(', '@']).next().unwrap()).collect()
}

#[test]
fn ranks_interleaved_in_one_log_are_told_apart() {
    let [first, second] = logs("log");
    let apart = show(&[&first, &second], "--world-size 2").succeeded();
    assert_has(&apart, "= shard(");
    assert_eq!(show(&[&second, &first], "--world-size 2").succeeded(), apart);
    let launchers: [fn(usize, &str) -> String; 9] = [
        |_, line| line.to_owned(),
        |_, line| format!("[default0]:{line}"),
        |rank, line| format!(" {rank}: {}", line.split_once(':').unwrap().1),
        |rank, line| format!("[1,{rank}]<stderr>:{}", line.split_once(':').unwrap().1),
        |_, line| format!("[node07] {line}"),
        |_, line| format!("10.0.0.1: {line}"),
        |rank, line| format!("trainer-{}  | {line}", 5 - rank),
        |_, line| format!("{}{line}", ["", "\r 10%|█   | 1/10 [00:01<00:09]"][line.len() % 2]),
        |rank, line| format!("2026-01-31T12:00:0{}Z (Worker pid=7{rank}) {line}", line.len() % 10),
    ];
    for label in launchers {
        let [first, second] = [(0, &first), (1, &second)]
            .map(|(rank, log)| log.lines().map(move |line| label(rank, line)));
        let noise = std::iter::repeat_n("node:7:7 [0] NCCL INFO x = 1".to_owned(), 200);
        let log = second.interleave(first).interleave(noise).join("\n");
        assert_eq!(show(&[&log], "--world-size 2").succeeded(), apart, "{log}");
    }
    let [first, second] = logs("trace");
    let joined = show(&[&(second + &first)], "--world-size 2").succeeded();
    assert_eq!(without_names(&joined), without_names(&apart));
}

#[test]
fn several_graphs_are_listed_and_any_can_be_picked() {
    let [log, _] = logs("trace");
    let shown = show(&[&log], "--world-size 2");
    snapshot("import", "listing", &shown.stderr);
    let last = shown.succeeded();
    assert_has(&last, "assume \"graph 9 of 9 is meant");
    for number in 1..=9 {
        let graph = show(&[&log], &format!("--world-size 2 --graph {number}")).succeeded();
        assert!(!graph.contains("call(") && !graph.contains("is meant"), "{graph}");
        assert_has(&graph, "f32[32, 4] = all_gather(");
        assert_has(&graph, "op=\"avg\"");
    }
    let local = dump("f32[2]", &["y = aten.neg.default(x)", "return (y,)"]);
    let local =
        log.lines().next().unwrap().replace("dynamo_output", "inductor_post_grad") + "\n" + &local;
    assert_has(&show(&[&(log + &local)], "--world-size 2").succeeded(), "graph 9 of 10 is meant");
}

/// A record of `TORCH_TRACE`.
fn record(fields: &str, payload: &str) -> String {
    let payload = payload.lines().map(|line| format!("\t{line}\n")).join("");
    format!("V0131 12:00:00.000000 7 torch/a.py:1] {{{fields}, \"rank\": 0}}\n{payload}")
}

#[test]
fn a_whole_trace_is_read_and_one_that_ends_in_a_compilation_is_not() {
    let [graphs, _] = logs("trace");
    let quoted = serde_json::json!({"components": [own_chunk("0", 2, 0)]});
    let records = [
        record("\"dynamo_start\": {}", ""),
        record("\"chromium_event\": {}", &format!("{quoted:#}")),
        record("\"artifact\": {\"name\": \"key\", \"encoding\": \"string\"}", &quoted.to_string()),
        graphs.clone(),
        record("\"compilation_metrics\": {}", ""),
    ];
    let (whole, options) = (records.concat(), "--world-size 2");
    assert_eq!(show(&[&whole], options).succeeded(), show(&[&graphs], options).succeeded());
    let skipped = whole.clone() + &records[0] + &records[4];
    show(&[&skipped], options).succeeded();

    let [log, _] = logs("log");
    let heading = log.rfind("TRACED GRAPH\n").unwrap() + "TRACED GRAPH\n".len();
    for cut in [whole + &records[..3].concat(), log[..heading].to_owned()] {
        assert_has(&show(&[&cut], options).failed(2), "ends here while a graph is being compiled");
        show(&[&cut], "--world-size 2 --graph 1").succeeded();
    }
}

#[test]
fn a_script_may_have_an_empty_class_for_a_subgraph() {
    let script = unzipped("logged_step/script/rank0.py.gz");
    let stub = "class Stub(torch.nn.Module):
    def __init__(self):
        super().__init__()
    def forward(self, *args, **kwargs):
        pass
class Repro";
    let shown = |text: &str| show(&[text], "--world-size 2").succeeded();
    assert_eq!(shown(&script.replacen("class Repro", stub, 1)), shown(&script));
}

#[test]
fn dynamos_graph_computes_what_pytorch_did() {
    let folder = tempfile::tempdir().unwrap();
    let logs =
        logs("log").map(|log| log.replace("L_arg0_1_", "arg0_1").replace("L_arg1_1_", "arg1_1"));
    let path = folder.path().join("dynamo.graph");
    std::fs::write(&path, show(&[&logs[0], &logs[1]], "--world-size 2 --graph 1").succeeded())
        .unwrap();
    crate::import::assert_matches_pytorch(&path, "tests/fixtures/cases/logged_step".as_ref(), 1e-4);
}

#[test]
fn a_script_gets_the_types_that_a_log_records() {
    let [log, script] = ["log/rank0.log.gz", "script/rank0.py.gz"].map(|path| {
        show(&[&unzipped(&format!("logged_opaque/{path}"))], "--world-size 2").succeeded()
    });
    // Nothing tells the type of a branch's result.
    let log = log.replace("(f32[5])", "(unknown)").replace("f32[5] = get", "unknown = get");
    assert_eq!(without_names(&script), without_names(&log));
}

#[test]
fn attention_and_kernels_in_a_script_have_types() {
    let script = "class Repro(torch.nn.Module):
    def __init__(self) -> None:
        self.score = lambda score, b, h, m, n: score
    def forward(self, q, v, w, ends):
        score = self.score
        flex = torch.ops.higher_order.flex_attention(q, q, v, score, (8, 8), 0.5, {'A': 1}, (), ())
        mixed = flex[0]
        fused = torch.ops.aten._scaled_dot_product_cudnn_attention.default(q, q, mixed, None, True)
        out = fused[0]
        rows = torch.ops.aten.view.default(out, [-1, 6])
        kernel = torch.ops.higher_order.triton_kernel_wrapper_functional(kernel_idx = 0, kwargs = {'o': rows})
        filled = kernel['o']
        experts = torch.ops.aten._grouped_mm.default(filled, w, ends)
        whole = torch.ops.vllm.all_gather.default(experts, -1, 2, group_name = 'tp:0')
        return (whole,)
def load_args(reader):
    buf0 = reader.storage(None, 1024)
    reader.tensor(buf0, (1, 2, 8, 4), dtype=torch.bfloat16, is_leaf=True)  # q
    reader.tensor(buf0, (1, 2, 8, 6), (96, 6, 12, 1), dtype=torch.bfloat16, storage_offset=64)  # v
    reader.tensor(buf0, (3, 6, 5), dtype=torch.bfloat16, storage_offset=160)  # w
    reader.tensor(buf0, (3,), dtype=torch.int32, storage_offset=128)  # ends
";
    snapshot("import", "script", &show(&[script], "--world-size 2").succeeded());
}

#[test]
fn nested_arguments_and_long_definitions_are_read() {
    let text = "class step(torch.nn.Module):
    def forward(
        self,
        state,  # a dictionary
    ) -> Tuple[Tensor]:
        state_1: \"f32[2]\"; state_2: \"f32[3, 2]\";
        state_1, state_2, = fx_pytree.tree_flatten_spec([state], self._in_spec)
        _tensor_constant0 = self._tensor_constant0
        lifted: \"f32[]\" = torch.ops.aten.lift_fresh_copy.default(_tensor_constant0)
        y = torch.ops.aten.addcmul.default(state_1, state_2, lifted)
        return pytree.tree_unflatten([
            y,  # PlainAOTOutput(idx=0)
        ], self._out_spec)
";
    let graph = show(&[text], "--world-size 1").succeeded();
    assert_has(
        &graph,
        "input state_1: f32[2]\ninput state_2: f32[3, 2]\ninput _tensor_constant0: f32[]\n",
    );
    assert_has(&graph, "y: f32[3, 2] = add(");
}

#[test]
fn a_repeated_region_is_read_at_each_call() {
    let call = |x| format!("torch.ops.higher_order.invoke_subgraph(layer, 'subgraph_0', {x})");
    let [first, second] = [("a", "x"), ("b", "y")].map(|(to, x)| format!("{to} = {}", call(x)));
    let outer = ["layer = self.Step", &first, "y = a[0]", &second, "z = b[0]", "return (z,)"];
    let inner = ["y = c10d.all_gather_into_tensor.default(x, 2, '0')", "return (y,)"];
    let inner = dump("f32[2]", &inner).lines().map(|line| format!("    {line}\n")).join("");
    let graph = show(&[&(dump("f32[2]", &outer) + &inner)], "--world-size 2").succeeded();
    assert_has(&graph, "f32[8] = all_gather(");
}

#[test]
fn symbolic_sizes_take_hints_or_options() {
    for path in ["log/rank0.log.gz", "trace/rank0.log.gz", "script/rank0.py.gz", "export/rank0.pt2"]
    {
        let bytes = fixture(&format!("logged_dynamic/{path}"));
        let show = |options: &[&str]| {
            show_files(&[("a", &bytes)], &[&["a", "--world-size", "2"], options].concat())
        };
        let (hinted, dynamic) = (show(&[]).succeeded(), show(&["--dynamic"]).succeeded());
        let symbol = dynamic.split(['<', '>']).nth(1).unwrap();
        assert_has(&hinted, &format!("the size `{symbol}` is 6, as when traced"));
        assert_has(&hinted, "f32[12, 4] = all_gather(");
        assert_has(
            &show(&["--size", &format!("{symbol}=50")]).succeeded(),
            "f32[100, 4] = all_gather(",
        );
        let refusal = format!("`--size s1000`: the symbols in the inputs' sizes are {symbol}");
        assert_has(&show(&["--size", "s1000=5"]).failed(2), &refusal);
    }
}

/// Each group's name, and its size or else 0.
type Groups<'a> = &'a [(&'a str, usize)];

fn calls(groups: Groups) -> String {
    let lines = groups.iter().map(|(name, size)| match size {
        0 => format!("y{name} = c10d.all_reduce.default(x, 'sum', '{name}')"),
        _ => format!("y{name} = c10d.all_gather_into_tensor.default(x, {size}, '{name}')"),
    });
    let results = groups.iter().map(|(name, _)| format!("y{name}, ")).join("");
    let lines = lines.chain([format!("return ({results})")]).collect_vec();
    dump("f32[2]", &lines.iter().map(String::as_str).collect_vec())
}

#[test]
fn groups_are_inferred_from_their_sizes_and_said_to_be() {
    let cases: [(&str, &[Groups]); 5] = [
        ("a later group is further in", &[&[("10", 2), ("9", 4)]]),
        ("one that tells no size is what is left", &[&[("1", 0), ("5", 4), ("0", 0)]]),
        ("or else the world", &[&[("3", 0)]]),
        ("ranks that share a name share a group", &[&[("1", 2), ("5", 4)], &[("1", 2), ("6", 4)]]),
        ("a tracer's mesh may reuse '0'", &[&[("0", 4), ("1", 2)]]),
    ];
    let shown = cases.map(|(title, ranks)| {
        let dumps = ranks.iter().map(|groups| calls(groups)).collect_vec();
        let graph =
            show(&dumps.iter().map(String::as_str).collect_vec(), "--world-size 8").succeeded();
        let lines = graph.lines().filter(|line| line.contains("group") && !line.contains("shape"));
        format!("// {title}\n{}\n", lines.format("\n"))
    });
    snapshot("import", "inferred_groups", &shown.join("\n"));
}

#[test]
fn one_rank_does_not_show_whose_chunk_it_keeps() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a"), own_chunk("0", 4, 0)).unwrap();
    let optimize = |options: &[&str]| -> Value {
        let command = ["optimize", "a", "--world-size", "4", "--report", "report"];
        commsat_in(folder.path(), [&command, options].concat()).succeeded();
        serde_json::from_slice(&std::fs::read(folder.path().join("report")).unwrap()).unwrap()
    };
    let (careful, bold) = (optimize(&[]), optimize(&["--own-chunks"]));
    assert!(careful["after"]["wire_bytes"] != 0 && bold["after"]["wire_bytes"] == 0);
    assert_has(&careful["assumptions"].to_string(), "with `--own-chunks` the plan would take");
    assert_has(&bold["assumptions"].to_string(), "every rank takes the chunk at its rank");

    // Chunks that are all used are nobody's own.
    let halves =
        ["h = aten.chunk.default(x, 2)", "a = h[0]", "b = h[1]", "y = aten.sub.Tensor(a, b)"];
    let halves = dump("f32[4]", &[&halves[..], &["return (y,)"]].concat());
    assert!(!show(&[&halves], "--world-size 2 --own-chunks").succeeded().contains("shard"));
}

#[test]
fn logs_that_leave_a_doubt_are_refused() {
    let [first, second] = logs("log");
    let until = |log: &str, text: &str| log[..log.rfind(text).unwrap()].to_owned();
    let script = unzipped("logged_step/script/rank0.py.gz");
    let refusals = [
        show(&[&until(&first, "all_gather_into_tensor: ")], "--world-size 2"),
        show(&[&(until(&second, "TRACED GRAPH") + "\n" + &first)], "--world-size 2"),
        show(&[&(until(&first, " =====\n") + " =====\n")], "--world-size 2"),
        show(&[&(until(&first, "copy_") + &second)], "--world-size 2"),
        show(&["[rank0]: step 1, loss 2.5"], "--world-size 2"),
        show(&[&until(&script, "    buf1 =")], "--world-size 2"),
        show(&[first.lines().next().unwrap()], "--world-size 2"),
        show(&[&first], "--world-size 2 --graph 4"),
        show(&[&second], "--world-size 1"),
        show(&[&second, &second], "--world-size 2"),
        show(&[&calls(&[("1", 0), ("2", 0)])], "--world-size 4"),
        show(&[&calls(&[("1", 2)]), &calls(&[("1", 4)])], "--world-size 4"),
    ];
    // The rest quotes names and times that differ each time that the logs are made.
    snapshot_errors(
        "bad_logs",
        refusals.map(|ran| Ran { stderr: ran.stderr.lines().next().unwrap().to_owned(), ..ran }),
    );
}
