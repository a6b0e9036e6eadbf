//! What import guesses may be reported and stored, but runs only once the user confirms it.

use std::fs;

use serde_json::{Value, json};

use crate::import::{assert_has, dump};
use crate::jobs::Job;
use crate::support::{Ran, snapshot};

/// Four ranks with inputs of 1, 10, 100 and 1000, and these dumps as `r0`, `r1`, ...
fn job(dumps: &[String]) -> Job {
    let job =
        Job::new("commsat graph 1\nworld 4\ninput x: f32[1] // 1 | 10 | 100 | 1000\noutput x");
    for (rank, text) in dumps.iter().enumerate() {
        fs::write(job.path(&format!("r{rank}")), text).unwrap();
    }
    job
}

fn command(job: &Job, line: &str) -> Ran {
    job.commsat(&Vec::from_iter(line.split(' ')))
}

fn run(job: &Job, input: &str) -> Ran {
    command(job, &format!("run {input} --inputs in --outputs out"))
}

/// Each rank's result of a run.
fn results(job: &Job, input: &str) -> [f64; 4] {
    run(job, input).succeeded();
    [0, 1, 2, 3].map(|rank| job.outputs(rank)["out0"].numbers().next().unwrap().to_f64())
}

fn scaled_sum(scale: f64, group: &str) -> String {
    let scaled = format!("y = aten.mul.Tensor(x, {scale:?})");
    let sum = format!("z = c10d.all_reduce.default(y, 'sum', '{group}')");
    dump("f32[1]", &[&scaled, &sum, "return (z,)"])
}

#[test]
fn a_constant_is_not_continued_to_a_rank_without_a_graph() {
    let job = job(&[1.0, 0.0, 0.0, 0.0].map(|scale| scaled_sum(scale, "0")));
    assert_eq!(results(&job, "r0 r1 r2 r3 --world-size 4"), [1.0; 4]);
    let partial = json!({"world_size": 4, "graphs": {"0": "r0", "1": "r1"}});
    fs::write(job.path("job.json"), partial.to_string()).unwrap();
    let refusal = run(&job, "job.json").failed(2);
    snapshot("import", "guess_is_refused", &refusal);

    for plan in ["plan.graph", "plan.json"] {
        command(&job, &format!("optimize job.json -o {plan} --report report")).succeeded();
        assert_eq!(run(&job, plan).failed(2), refusal);
        assert_eq!(command(&job, &format!("optimize {plan} -o plan.py")).failed(2), refusal);
        assert_eq!(command(&job, &format!("bench job.graph --plan {plan}")).failed(2), refusal);
    }
    assert!(!job.path("plan.py").exists());
    let report: Value = serde_json::from_slice(&fs::read(job.path("report")).unwrap()).unwrap();
    assert_has(report["guesses"][0].as_str().unwrap(), "lacks the graphs of ranks 2, 3");
    assert_eq!(report["assumptions"], report["guesses"]);
    command(&job, "bench job.json --compute-only --runs 1").succeeded();
}

#[test]
fn graphs_that_agree_say_nothing_of_another_rank() {
    let job = job(&[1.0, 1.0, 1.0, 2.0].map(|scale| scaled_sum(scale, "0")));
    assert_eq!(results(&job, "r0 r1 r2 r3 --world-size 4"), [2111.0; 4]);
    assert_has(&run(&job, "r0 r1 r2 --world-size 4").failed(2), "lacks the graph of rank 3");
}

#[test]
fn a_confirmed_guess_runs_and_stays_confirmed() {
    let job = job(&[1.0, 2.0].map(|scale| scaled_sum(scale, "0")));
    assert_eq!(results(&job, "r0 r1 --world-size 4 --accept-guesses"), [4321.0; 4]);
    command(&job, "optimize r0 r1 --world-size 4 --accept-guesses -o plan").succeeded();
    assert_eq!(results(&job, "plan"), [4321.0; 4]);
    assert_has(&command(&job, "show plan").succeeded(), "assume \"as confirmed, all 4 ranks");
}

#[test]
fn a_group_is_a_guess_unless_its_callers_and_its_size_show_it() {
    let names = ["1", "2", "1", "2"];
    let untold = job(&names.map(|group| scaled_sum(1.0, group)));
    let all = "r0 r1 r2 r3 --world-size 4";
    assert_has(&run(&untold, "r0 --world-size 4").failed(2), "group '1' is the world; `groups`");
    assert_has(&run(&untold, all).failed(2), "group '1' has the 2 ranks that call it; `groups`");
    let sums = [101.0, 1010.0, 101.0, 1010.0];
    assert_eq!(results(&untold, &format!("{all} --accept-guesses")), sums);

    let gathered = |group: &str, size: usize| {
        let gather = format!("y = c10d.all_gather_into_tensor.default(x, {size}, '{group}')");
        dump("f32[1]", &[&gather, "z = aten.sum.default(y)", "return (z,)"])
    };
    assert_eq!(results(&job(&names.map(|group| gathered(group, 2))), all), sums);
    assert_eq!(results(&job(&["7"; 4].map(|group| gathered(group, 4))), all), [1111.0; 4]);
}

#[test]
fn groups_of_one_rank_send_nothing() {
    let dumps = ["1", "2", "3", "4"].map(|own| {
        let gather = "y = c10d.all_gather_into_tensor.default(x, 4, '5')";
        let sum = format!("z = c10d.all_reduce.default(x, 'sum', '{own}')");
        dump("f32[1]", &[gather, &sum, "w = aten.add.Tensor(y, z)", "return (w,)"])
    });
    let job = job(&dumps);
    assert_eq!(results(&job, "r0 r1 r2 r3 --world-size 4"), [2.0, 11.0, 101.0, 1001.0]);
    assert_has(&run(&job, "r0 r1 --world-size 4").failed(2), "group '1' has one rank");
}

#[test]
fn a_file_of_several_programs_runs_only_the_one_that_is_picked() {
    let job = job(&[1, 2, 3, 4].map(|_| scaled_sum(1.0, "0") + &scaled_sum(2.0, "0")));
    let all = "r0 r1 r2 r3 --world-size 4";
    assert_has(&run(&job, all).failed(2), "graph 2 of 2 is meant; `--graph N` picks one");
    assert_eq!(results(&job, &format!("{all} --graph 1")), [1111.0; 4]);
}

#[test]
fn an_example_of_an_integer_is_not_its_value() {
    let script = "s3 = 6
class Repro(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
    def forward(self, rows, x, count):
        y = torch.ops.aten.div.Tensor(x, rows)
        z = torch.ops.aten.mul.Tensor(y, count)
        return (z,)
def load_args(reader):
    reader.symint(6)  # rows
    buf0 = reader.storage(None, 4*s3)
    reader.tensor(buf0, (s3,), is_leaf=True)  # x
    reader.symint(5)  # count
";
    let job = job(&[script.to_owned(), script.replace("symint(5)", "symint(5, expr='s4')")]);
    let show = |input| command(&job, &format!("show --world-size 1 {input}")).succeeded();
    assert_has(&show("r0"), "guess \"`count` is 5, as when traced");
    assert_has(&show("r0 --size s3=8"), "y: f32[8] = div(x, 8)\nz: f32[8] = mul(y, <count>)");
    fs::write(job.path("r1"), "s4 = 5\n".to_owned() + &fs::read_to_string(job.path("r1")).unwrap())
        .unwrap();
    assert_has(&show("r1"), "guess \"the size `s4` is 5, as when traced");
    assert!(!show("r1 --size s4=5").contains("guess"));
}

#[test]
fn version_1_records_its_guesses_as_assumptions() {
    let job = job(&[]);
    let guesses = [
        "all 4 ranks run the program in the graphs of ranks 0, 1, with the constants seen there",
        "group '1' has 2 ranks that are next to one another",
        "group '1' is the world, in rank order",
    ];
    for text in guesses.into_iter().chain(["the size `s0` is 1"]) {
        let graph =
            format!("commsat graph 1\nworld 4\nassume \"{text}\"\ninput x: f32[1]\noutput x");
        let json = json!({
            "format": "commsat graph", "version": 1, "world_size": 4, "assumptions": [text],
            "inputs": [{"name": "x", "type": "f32[1]"}], "nodes": [], "outputs": ["x"],
        });
        for file in [graph, json.to_string()] {
            fs::write(job.path("old"), file).unwrap();
            assert_has(&command(&job, "show old").succeeded(), text);
            assert_eq!(run(&job, "old").status, if guesses.contains(&text) { 2 } else { 0 });
            assert_eq!(results(&job, "old --accept-guesses"), [1.0, 10.0, 100.0, 1000.0]);
        }
    }
}
