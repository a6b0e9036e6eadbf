//! Chooses the cheapest acyclic graph in an e-graph, paying once for what is shared.
//! Knows nothing of egg, operators or what a cost measures.
//!
//! The problem is NP-hard. It is simplified and cut into independent pieces. Each gets a lower
//! bound, which settles most; the others are searched within a budget of work. The result is never
//! worse than the input.

mod bound;
mod exact;
mod greedy;
mod guess;
mod pieces;
mod search;
mod settle;
mod simplify;
mod table;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use itertools::Itertools;

use table::{Candidate, Node, Table};

/// An integer, so that sums do not depend on their order or on the machine.
pub(crate) type Cost = i128;

/// One way to compute a class.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Choice {
    /// Distinct classes.
    pub children: Vec<usize>,
    pub cost: Cost,
    /// Whether it may pay only when several users share it, as a collective does.
    pub pivotal: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub classes: Vec<Vec<Choice>>,
    pub roots: Vec<usize>,
}

/// For each class, the index of its choice, if it has one.
pub(crate) type Selection = Vec<Option<usize>>;

pub(crate) struct Extraction {
    /// Holds just the classes that the roots need.
    pub selection: Selection,
    /// Whether the search ended because no move helped, and not on its budget.
    pub complete: bool,
    /// Whether it is proved that nothing is cheaper.
    #[cfg_attr(not(test), allow(dead_code, reason = "the tests and the benchmark read it"))]
    pub optimal: bool,
}

/// How the search of a piece ended, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Solved {
    Optimal,
    /// No move helps, but the proof ran out of budget.
    Settled,
    CutShort,
}

/// What is left of a search budget. It counts visits to e-nodes and not time, so that ranks which
/// optimize separately reach the same plan.
struct Work(usize);

impl Work {
    fn spend(&mut self, units: usize) {
        self.0 = self.0.saturating_sub(units);
    }

    fn is_spent(&self) -> bool {
        self.0 == 0
    }
}

/// Improves on `start`, an acyclic selection that covers the roots. It picks only the choices that are
/// `allowed`, given a class and an index, and those of `start` must be among them.
pub(crate) fn extract(
    problem: &Problem,
    start: &Selection,
    allowed: impl Fn(usize, usize) -> bool,
) -> Extraction {
    let (whole, start) = (problem.table(), problem.needed(start));
    let names = start.iter().enumerate().filter_map(|(class, &pick)| Some((class, pick?)));
    let given = Candidate { cost: problem.cost(&start), names: names.collect() };
    let table = whole.keeping(|node| allowed(whole.names[node].0, whole.names[node].1));
    let (mut plan, pieces) = pieces::split(&simplify::simplify(&table.expect("there is a start")));

    // A model's layers repeat, and so do their pieces.
    let (mut solved, mut worst) = (HashMap::new(), Solved::Optimal);
    for piece in &pieces {
        let picked = solved.entry(piece.structure()).or_insert_with(|| {
            let (found, outcome) = search::improve(piece, &given);
            worst = worst.max(outcome);
            piece.marks(&found)
        });
        plan.join(piece.plan(picked.iter().positions(|&is_picked| is_picked)));
    }
    let mut found = vec![None; problem.classes.len()];
    plan.names.into_iter().for_each(|(class, pick)| found[class] = Some(pick));
    let found = problem.needed(&found);
    Extraction {
        selection: if problem.cost(&found) < given.cost { found } else { start },
        complete: worst < Solved::CutShort,
        optimal: worst == Solved::Optimal,
    }
}

impl Problem {
    /// `selection` without the classes that the roots do not need.
    pub fn needed(&self, selection: &Selection) -> Selection {
        let (mut needed, mut pending) = (vec![None; self.classes.len()], self.roots.clone());
        while let Some(class) = pending.pop() {
            if let (None, Some(pick)) = (needed[class], selection[class]) {
                needed[class] = Some(pick);
                pending.extend(&self.classes[class][pick].children);
            }
        }
        needed
    }

    /// The cost of all that `selection` holds.
    pub fn cost(&self, selection: &Selection) -> Cost {
        let picks = self.classes.iter().zip(selection);
        picks.filter_map(|(choices, pick)| Some(choices[(*pick)?].cost)).sum()
    }

    /// An acyclic choice for every class that can be computed from the choices that are `allowed`.
    pub fn any_selection(&self, allowed: impl Fn(usize, usize) -> bool) -> Selection {
        let table = self.table();
        let price = |node: usize| {
            let (class, pick) = table.names[node];
            allowed(class, pick).then_some(table.nodes[node].cost)
        };
        let (_, picks) = settle::depths(&table, price);
        picks.into_iter().map(|pick| Some(table.names[pick?].1)).collect()
    }

    fn table(&self) -> Table {
        // The search adds up a few multiples of a solution's cost, which must not overflow.
        let ceiling = Cost::MAX / 8 / self.classes.len().max(1) as Cost;
        let rows = self.classes.iter().enumerate().flat_map(|(class, choices)| {
            choices.iter().enumerate().map(move |(pick, choice)| {
                let node =
                    Node { class, cost: choice.cost.clamp(0, ceiling), pivotal: choice.pivotal };
                (node, (class, pick), choice.children.iter().copied())
            })
        });
        Table::new(self.classes.len(), self.roots.clone(), rows)
    }
}
