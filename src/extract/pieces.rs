//! Cuts a problem into pieces that can be solved apart.
//!
//! A class that every solution needs is paid for whatever its users choose, so it separates them
//! from its own choices. Only a cycle through it could tie them together again.

use itertools::Itertools;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;
use petgraph::unionfind::UnionFind;

use super::{Choice, Problem};

/// How far below a class to look for what all its choices need.
const LOOK_AHEAD: usize = 3;

pub(super) struct Piece {
    /// For each class of the piece, its index in the whole.
    pub classes: Vec<usize>,
    /// Its choices are in the same order as the whole's.
    pub problem: Problem,
}

/// The pieces that have a choice to make.
pub(super) fn split(problem: &Problem) -> Vec<Piece> {
    let count = problem.classes.len();
    let children = |class: usize| {
        problem.classes[class].iter().flat_map(|choice| choice.children.iter().copied())
    };
    let reachable = closure(problem, |class| children(class).collect());
    let certain = closure(problem, |class| always_needed(problem, class, LOOK_AHEAD));

    let (mut sets, mut graph) = (UnionFind::new(count), DiGraph::<(), (), usize>::default());
    (0..count).for_each(|_| _ = graph.add_node(()));
    for class in (0..count).filter(|&class| reachable[class]) {
        for child in children(class) {
            graph.add_edge(class.into(), child.into(), ());
            if !certain[child] {
                sets.union(class, child);
            }
        }
    }
    for cycle in kosaraju_scc(&graph) {
        cycle.iter().for_each(|member| _ = sets.union(cycle[0].index(), member.index()));
    }

    let members =
        (0..count).filter(|&class| reachable[class]).into_group_map_by(|&class| sets.find(class));
    let open = members
        .into_values()
        .filter(|classes| classes.iter().any(|&class| problem.classes[class].len() > 1));
    let piece = |classes: Vec<usize>| {
        let within = |choice: &Choice| {
            let children =
                choice.children.iter().filter_map(|child| classes.binary_search(child).ok());
            Choice { children: children.collect(), ..*choice }
        };
        let own = classes.iter().map(|&class| problem.classes[class].iter().map(within).collect());
        let roots = classes.iter().positions(|&class| certain[class]).collect();
        Piece { problem: Problem { classes: own.collect(), roots }, classes }
    };
    open.sorted().map(piece).collect()
}

/// The roots, and all that `next` leads to from them.
fn closure(problem: &Problem, next: impl Fn(usize) -> Vec<usize>) -> Vec<bool> {
    let (mut marked, mut pending) = (vec![false; problem.classes.len()], problem.roots.clone());
    while let Some(class) = pending.pop() {
        if !std::mem::replace(&mut marked[class], true) {
            pending.extend(next(class));
        }
    }
    marked
}

/// Classes within `depth` steps that every choice of `class` needs.
fn always_needed(problem: &Problem, class: usize, depth: usize) -> Vec<usize> {
    let choices = &problem.classes[class];
    let depth = if choices.len() == 1 && depth == LOOK_AHEAD { 1 } else { depth };
    let needs = |choice: &Choice| {
        let below = choice
            .children
            .iter()
            .filter(|_| depth > 1)
            .flat_map(|&child| always_needed(problem, child, depth - 1));
        below.chain(choice.children.iter().copied()).collect_vec()
    };
    let Some((first, others)) = choices.split_first() else { return vec![] };
    let mut shared = needs(first);
    for other in others {
        if shared.is_empty() {
            break;
        }
        let needed = needs(other);
        shared.retain(|class| needed.contains(class));
    }
    shared
}
