//! Runs the extractor of `optimize` on e-graphs in extraction-gym's JSON format, beside the costs
//! that others found.
//!
//!     cargo bench --bench extraction -- FOLDER
//!
//! Fails if a cost is above one that the folder's `index.json` gives. See docs/extraction.md.

#[allow(dead_code, unused_imports, reason = "only a part of the module is needed here")]
#[path = "../src/extract/mod.rs"]
mod extract;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use extract::{Choice, Cost, Problem, Selection, extract};

/// The extractor's costs are integers.
const SCALE: f64 = 1e12;

/// An index gives six decimals.
const TOLERANCE: f64 = 1e-6;

const REPEATS: usize = 5;

#[derive(Deserialize)]
struct EGraph {
    nodes: BTreeMap<String, ENode>,
    root_eclasses: Vec<String>,
}

#[derive(Deserialize)]
struct ENode {
    eclass: String,
    /// E-nodes, each of which stands for its class.
    #[serde(default)]
    children: Vec<String>,
    cost: Option<f64>,
}

/// A line of `index.json`.
#[derive(Deserialize)]
struct Known {
    file: String,
    published_dag_cost: Option<f64>,
    #[serde(rename = "our_ilp_dag_cost")]
    ilp_dag_cost: Option<f64>,
}

fn main() -> Result<()> {
    // cargo adds `--bench`.
    let Some(folder) = std::env::args_os().skip(1).find(|argument| argument != "--bench") else {
        println!("skipped: give a folder, as in `cargo bench --bench extraction -- FOLDER`");
        return Ok(());
    };
    let folder = PathBuf::from(folder);
    let index = folder.join("index.json");
    let known: Vec<Known> = if index.exists() { read(&index)? } else { vec![] };
    let entries = fs::read_dir(&folder).with_context(|| format!("cannot list {folder:?}"))?;
    let mut paths: Vec<_> = entries.map_ok(|entry| entry.path()).try_collect()?;
    paths.retain(|path| *path != index && path.extension().is_some_and(|end| end == "json"));
    ensure!(!paths.is_empty(), "{folder:?} holds no e-graph");

    println!("| e-graph | e-nodes | ILP | published | commsat | proved optimal | ms |");
    println!("| --- | ---: | ---: | ---: | ---: | --- | ---: |");
    let mut missed = vec![];
    for path in paths.iter().sorted() {
        let known = known.iter().find(|known| path.ends_with(&known.file));
        let others =
            known.map_or([None; 2], |known| [known.ilp_dag_cost, known.published_dag_cost]);
        let cost = measure(path, others).with_context(|| format!("in {path:?}"))?;
        missed
            .extend(others.iter().flatten().any(|other| cost > other + TOLERANCE).then_some(path));
    }
    ensure!(missed.is_empty(), "a lower cost is known for {missed:?}");
    Ok(())
}

/// Prints a row of the table, and returns the cost.
fn measure(path: &Path, others: [Option<f64>; 2]) -> Result<f64> {
    let egraph: EGraph = read(path)?;
    let problem = problem(&egraph)?;
    let start = problem.any_selection(|_, _| true);
    ensure!(covers_roots(&problem, &start), "a root cannot be computed without a cycle");

    let timed = |_| {
        let began = Instant::now();
        (extract(&problem, &start, |_, _| true), began.elapsed())
    };
    let runs = (0..REPEATS).map(timed).sorted_by_key(|(_, time)| *time).collect_vec();
    let (found, median) = &runs[REPEATS / 2];
    ensure!(runs.iter().all(|(run, _)| run.selection == found.selection), "the runs differ");
    ensure!(covers_roots(&problem, &found.selection), "the result has a cycle or a gap");

    let cost = problem.cost(&found.selection) as f64 / SCALE;
    let shown = |cost: Option<f64>| cost.map_or(String::new(), |cost| format!("{cost:.6}"));
    println!(
        "| {} | {} | {} | {cost:.6} | {} | {:.1} |",
        path.file_stem().unwrap_or_default().display(),
        egraph.nodes.len(),
        others.map(shown).join(" | "),
        if found.optimal { "yes" } else { "no" },
        median.as_secs_f64() * 1e3,
    );
    Ok(cost)
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
    serde_json::from_slice(&text).with_context(|| format!("cannot parse {path:?}"))
}

fn problem(egraph: &EGraph) -> Result<Problem> {
    let names = egraph.nodes.values().map(|node| &node.eclass).sorted().dedup().collect_vec();
    let class = |name: &String| {
        names.binary_search(&name).ok().with_context(|| format!("there is no class {name:?}"))
    };
    let class_of = |name: &String| {
        class(&egraph.nodes.get(name).with_context(|| format!("there is no node {name:?}"))?.eclass)
    };
    let mut classes = vec![vec![]; names.len()];
    for (name, node) in &egraph.nodes {
        let cost = node.cost.unwrap_or(1.0);
        ensure!((0.0..1e18).contains(&cost), "the cost of {name:?} is not between 0 and 1e18");
        let children: Vec<_> = node.children.iter().map(class_of).try_collect()?;
        classes[class(&node.eclass)?].push(Choice {
            children: children.into_iter().unique().collect(),
            cost: (cost * SCALE).round() as Cost,
            pivotal: false,
        });
    }
    Ok(Problem { classes, roots: egraph.root_eclasses.iter().map(class).try_collect()? })
}

/// Whether `selection` computes the roots without a cycle. Shares no code with the extractor.
fn covers_roots(problem: &Problem, selection: &Selection) -> bool {
    let mut computed = vec![false; selection.len()];
    let mut grew = true;
    while std::mem::take(&mut grew) {
        for (class, choices) in problem.classes.iter().enumerate() {
            let is_ready =
                |pick: usize| choices[pick].children.iter().all(|&child| computed[child]);
            if !computed[class] && selection[class].is_some_and(is_ready) {
                (computed[class], grew) = (true, true);
            }
        }
    }
    problem.roots.iter().all(|&root| computed[root])
}
