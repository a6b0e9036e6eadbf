//! Picks one graph of each rank from those that a file holds.

use std::sync::Arc;

use itertools::Itertools;

use super::log::{Printed, is_post_grad};
use crate::diagnostic::{Diagnostic, Error, Result, Source};

pub(super) struct Choice<'a> {
    /// In the order of their ranks.
    pub graphs: Vec<Printed<'a>>,
    /// Lists the candidate graphs, if there were several and the user selected none.
    pub listing: Option<String>,
    pub assumption: Option<String>,
    /// Replaces `assumption` if the graphs come from several programs.
    pub guess: Option<String>,
}

/// `number` counts a rank's graphs from 1. With a `rank`, the other ranks of the file are left out.
pub(super) fn choose<'a>(
    source: &Arc<Source>,
    graphs: Vec<Printed<'a>>,
    number: Option<usize>,
    rank: Option<usize>,
) -> Result<Choice<'a>> {
    let ranks = by_rank(&source.name, graphs, rank)?;
    let mut choice = Choice { graphs: vec![], listing: None, assumption: None, guess: None };
    if let (None, Some((a, b))) = (number, ranks.iter().tuple_windows().find(differ_in_number)) {
        let has = |all: &[Printed]| format!("rank {} has {}", all[0].rank.unwrap_or(0), all.len());
        let why = format!("the ranks have different numbers of graphs: {}, and {}", has(a), has(b));
        return Err(refusal(Diagnostic::error(format!("{}: {why}", source.name)), a));
    }
    for mut all in ranks {
        let index = match number {
            Some(number) if (1..=all.len()).contains(&number) => number - 1,
            Some(number) => {
                let error = Diagnostic::error(format!("{} has no graph {number}", source.name));
                return Err(refusal(error, &all));
            }
            // A truncated graph might have been the right choice, so it is not skipped.
            None => (all.iter().position(|graph| !graph.is_complete()))
                .or_else(|| all.iter().position_max_by_key(|graph| merit(graph)))
                .unwrap_or(0),
        };
        if !all[index].is_complete() {
            let last = all[index].lines.last().filter(|line| !line.text.is_empty());
            let why = if last.is_some() { super::UNFINISHED } else { UNLOGGED };
            let end = all[index].lines.last().map_or(0..0, |line| line.span.clone());
            let error = Diagnostic::error(why).at(source, end);
            return Err(if all.len() > 1 { refusal(error, &all) } else { error.into() });
        }
        if number.is_none() && all.len() > 1 && choice.listing.is_none() {
            let (chosen, count) = (index + 1, all.len());
            choice.listing = Some(format!("{} holds these graphs:\n{}", source.name, list(&all)));
            let is_one_program = all.iter().map(stage_of_any_program).all_unique();
            let claim = if is_one_program { &mut choice.assumption } else { &mut choice.guess };
            *claim = Some(format!("graph {chosen} of {count} is meant; {HELP}"));
        }
        choice.graphs.push(all.swap_remove(index));
    }
    Ok(choice)
}

const UNLOGGED: &str = "the log ends here while a graph is being compiled; is it cut off?";
const HELP: &str = "`--graph N` picks one";

fn by_rank<'a>(
    file: &str,
    graphs: Vec<Printed<'a>>,
    wanted: Option<usize>,
) -> Result<Vec<Vec<Printed<'a>>>> {
    let by_rank = graphs.into_iter().into_group_map_by(|graph| graph.rank).into_values();
    let mut ranks = by_rank.sorted_by_key(|all| all[0].rank).collect_vec();
    // PyTorch names the rank only once there is a process group.
    if ranks.len() > 1 && ranks[0][0].rank.is_none() {
        let unnamed = ranks.remove(0);
        if let Some(graph) = unnamed.iter().find(|graph| collectives(graph) > 0) {
            let line = graph.lines[0].number;
            let why = "the other graphs of the file name their ranks, but this one does not";
            return Err(Error::new(format!("{file}:{line}: {why}")));
        }
    }
    if let (Some(wanted), 2..) = (wanted, ranks.len()) {
        ranks.retain(|all| all[0].rank == Some(wanted));
        if ranks.is_empty() {
            return Err(Error::new(format!("{file} holds no graph of rank {wanted}")));
        }
    }
    if ranks.is_empty() {
        return Err(super::no_graph(file));
    }
    Ok(ranks)
}

/// Returns a graph's stage without its compilation id. One program logs each stage once.
fn stage_of_any_program<'a>(graph: &Printed<'a>) -> &'a str {
    graph.stage.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default()
}

fn differ_in_number((a, b): &(&Vec<Printed>, &Vec<Printed>)) -> bool {
    a.len() != b.len()
}

/// Ranks a graph as the default choice. The later of two equal graphs wins.
fn merit(graph: &Printed) -> impl Ord + use<> {
    let has = |text: &str| graph.lines.iter().any(|l| !l.is_comment() && l.text.contains(text));
    let is_typed = graph.is_script || has(": \"");
    (collectives(graph) > 0, is_typed, is_post_grad(graph.stage), has("torch.ops.aten."))
}

fn collectives(graph: &Printed) -> usize {
    let kinds =
        ["all_gather", "all_reduce", "reduce_scatter", "all_to_all", "alltoall", "broadcast"];
    let targets = graph
        .lines
        .iter()
        .filter(|line| !line.is_comment())
        .filter_map(|line| line.text.split_once("torch.ops.")?.1.split('(').next());
    let is_local = |target: &str| target.starts_with("aten.") || target.starts_with("prims.");
    targets.filter(|t| !is_local(t) && kinds.iter().any(|kind| t.contains(kind))).count()
}

fn list(graphs: &[Printed]) -> String {
    let rows = graphs.iter().zip(1..).map(|(graph, number)| {
        let stage =
            if graph.stage.is_empty() { String::new() } else { format!("{}, ", graph.stage) };
        let contents = match collectives(graph) {
            _ if !graph.is_complete() => "cut off".to_owned(),
            1 => "1 collective".to_owned(),
            count => format!("{count} collectives"),
        };
        format!("{number:>3}: line {}, {stage}{contents}", graph.lines[0].number)
    });
    rows.format("\n").to_string()
}

fn refusal(error: Diagnostic, graphs: &[Printed]) -> Error {
    error.note(format!("its graphs are:\n{}", list(graphs))).help(HELP).into()
}
