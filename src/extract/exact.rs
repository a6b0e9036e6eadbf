//! Solves extraction by branch and bound. Each branch is simplified and split again, so that
//! independent choices add to the search time instead of multiplying it.

use itertools::Itertools;

use super::bound::Bound;
use super::guess::guess_by_bound;
use super::pieces::split;
use super::simplify::simplify;
use super::table::{Candidate, Table};
use super::{Cost, Work};

/// Building, simplifying and splitting a table takes about this many passes over it.
const PREPARING: usize = 6;

/// The cheapest plan that costs less than `limit`, or if `work` runs out, the cheapest so far.
/// `table` must be numbered as [`Table::keeping`] does.
pub(super) fn solve(table: &Table, limit: Cost, work: &mut Work) -> Option<Candidate> {
    if work.is_spent() {
        return None;
    }
    work.spend(PREPARING * table.len());
    let (mut plan, pieces) = split(&simplify(table));
    let bounds = pieces.iter().map(|piece| Bound::new(piece, work)).collect_vec();
    // The slack is how far the pieces' total cost may exceed their lower bounds.
    let mut slack = limit - plan.cost - bounds.iter().map(|bound| bound.cost).sum::<Cost>();
    if slack <= 0 {
        return None;
    }
    for (piece, bound) in pieces.iter().zip(&bounds).sorted_by_key(|(piece, _)| piece.len()) {
        let found = branch(piece, bound, bound.cost + slack, work)?;
        slack -= found.cost - bound.cost;
        plan.join(found);
    }
    Some(plan)
}

fn branch(table: &Table, bound: &Bound, limit: Cost, work: &mut Work) -> Option<Candidate> {
    let guess = guess_by_bound(table, bound, work)?;
    let (picked, mut to_beat) = (table.marks(&guess), limit.min(guess.cost));
    let mut best = (guess.cost < limit).then_some(guess);
    if bound.cost >= to_beat {
        return best;
    }
    let least = bound.with_each_node(table, work);
    if least.iter().filter(|&&least| least < to_beat).count() * 5 < table.len() * 4 {
        let hopeful = table.keeping(|node| least[node] < to_beat);
        return hopeful.and_then(|table| solve(&table, to_beat, work)).or(best);
    }

    // Branching on an expensive node that many users may share narrows the search the most.
    let class_of = |node: usize| table.nodes[node].class;
    let is_open = |class: usize| table.choices(class).len() > 1 || !table.roots.contains(&class);
    let open = (0..table.len()).filter(|&node| picked[node] && is_open(class_of(node)));
    let weight = |&node: &usize| {
        let users = table.users(class_of(node)).len();
        (table.nodes[node].cost - bound.rest[node]).saturating_mul(users as Cost)
    };
    let pivot = open.max_by_key(weight).expect("a piece has a choice to make");
    let mut with_pivot = table.clone();
    with_pivot.roots.push(class_of(pivot));
    for (table, is_in) in [(&with_pivot, true), (table, false)] {
        let fits = |node: usize| class_of(node) != class_of(pivot) || (node == pivot) == is_in;
        let side = table.keeping(|node| least[node] < to_beat && fits(node));
        if let Some(found) = side.and_then(|side| solve(&side, to_beat, work)) {
            to_beat = found.cost;
            best = Some(found);
        }
    }
    best
}
