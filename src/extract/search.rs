//! Finds a cheap plan for one piece, and then tries to prove that none is cheaper.
//!
//! A shared gather disappears only when all its users change at once. So each move of the local
//! search bans one node of the plan and lets every class choose again. Each cheaper plan lets the
//! lower bound rule out more nodes, and the rest go to branch and bound.

use std::cmp::Reverse;

use itertools::Itertools;

use super::bound::Bound;
use super::guess::{guess, guess_by_bound};
use super::table::{Candidate, Node, Table};
use super::{Cost, Solved, Work, exact};

/// The local search may spend this much work on one piece. It seldom needs a third of it.
const MOVING: usize = 3_000_000;

/// One exact search over a subset of the nodes may spend this much work.
const PROBING: usize = 100_000;

/// Proving one piece's plan optimal may spend this much work.
const PROVING: usize = 1_000_000;

/// A node that is not pivotal is banned only if it costs at least 1/`NOTABLE` of the plan.
const NOTABLE: Cost = 40;

/// `start` solves the whole problem, and may use nodes that were pruned from `piece`.
pub(super) fn improve(piece: &Table, start: &Candidate) -> (Candidate, Solved) {
    let (mut table, mut work) = (piece.clone(), Work(MOVING));
    let (given, cost) = (table.marks(start), |node: usize| piece.nodes[node].cost);
    let near = guess(piece, |node| Some(if given[node] { 0 } else { cost(node) }), &mut work);
    let mut best = near.expect("every class of a piece can be computed");
    best.keep_cheaper(guess(piece, |node| Some(cost(node)), &mut work));

    let settled = loop {
        let bound = Bound::new(&table, &mut work);
        best.keep_cheaper(guess_by_bound(&table, &bound, &mut work));
        if bound.cost >= best.cost {
            return (best, Solved::Optimal);
        }
        let (least, picked) = (bound.with_each_node(&table, &mut work), table.marks(&best));
        let keeping = |keep: &dyn Fn(usize) -> bool| {
            table.keeping(|node| keep(node) || picked[node]).expect("the plan is kept")
        };
        let (hopeful, before) = (keeping(&|node| least[node] < best.cost), best.cost);
        // Local search is faster on a smaller table, so it waits until pruning slows down.
        if hopeful.len() * 10 >= table.len() * 9 {
            ban_each(&hopeful, &mut best, &mut work);
            if best.cost == before {
                // Few nodes have a reduced cost of zero, and the optimum is often among them.
                let paid = keeping(&|node| bound.rest[node] == 0);
                best.keep_cheaper(exact::solve(&paid, before, &mut Work(PROBING)));
                work.spend(PROBING);
            }
            if best.cost == before || work.is_spent() {
                break !work.is_spent();
            }
        }
        table = hopeful;
    };

    let mut work = Work(PROVING);
    best.keep_cheaper(exact::solve(&table, best.cost, &mut work));
    match (work.is_spent(), settled) {
        (false, _) => (best, Solved::Optimal),
        (true, true) => (best, Solved::Settled),
        (true, false) => (best, Solved::CutShort),
    }
}

/// Bans each pivotal or expensive node of `best` in turn, starting with the costliest.
fn ban_each(table: &Table, best: &mut Candidate, work: &mut Work) {
    let mut picked = table.marks(best);
    let is_notable = |node: &Node| node.pivotal || node.cost > best.cost / NOTABLE;
    let notable = (0..table.len()).filter(|&node| picked[node] && is_notable(&table.nodes[node]));
    for banned in notable.sorted_by_key(|&node| Reverse(table.nodes[node].cost)) {
        if !picked[banned] || work.is_spent() {
            continue;
        }
        // The plan's other nodes are priced at zero, so the search repairs it and keeps them.
        let price = |node: usize| match picked[node] {
            true => (node != banned).then_some(0),
            false => Some(table.nodes[node].cost),
        };
        if best.keep_cheaper(guess(table, price, work)) {
            picked = table.marks(best);
        }
    }
}
