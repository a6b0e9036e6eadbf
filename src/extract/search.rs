//! Local search with joint moves.
//!
//! A shared gather goes only when all its users stop needing it, and comes only when several
//! agree to pay for it, so no change to a single class finds either. A joint move forbids one
//! choice or makes one free, and lets every class choose again.

use std::collections::HashSet;

use super::greedy::Greedy;
use super::polish::polish;
use super::{Cost, Extraction, Problem, Selection};

/// Choices looked at for one piece. About a second's work.
const BUDGET: usize = 30_000_000;

/// Above this many classes, tracking what they share takes too much memory.
const MAX_SHARING_CLASSES: usize = 16_384;

/// A choice that is not pivotal is worth forbidding if it is at least this part of the whole cost.
const NOTABLE: Cost = 20;

#[derive(Clone, Copy)]
enum Move {
    Forbid(usize, usize),
    Free(usize, usize),
}

pub(super) fn improve(problem: &Problem, start: &Selection) -> Extraction {
    let (greedy, best) =
        (Greedy::new(problem, problem.classes.len() <= MAX_SHARING_CLASSES), problem.needed(start));
    let mut search =
        Search { problem, greedy, cost: problem.cost(&best), best, tried: HashSet::new(), work: 0 };
    search.polish_best();
    search.choose_again(None, false);
    loop {
        let before = search.cost;
        for (class, choices) in problem.classes.iter().enumerate() {
            for (pick, choice) in choices.iter().enumerate() {
                let notable = choice.pivotal || choice.cost >= search.cost / NOTABLE;
                if search.work >= BUDGET {
                    return Extraction { selection: search.best, complete: false };
                } else if search.best[class] == Some(pick) && notable {
                    search.try_move(Move::Forbid(class, pick));
                } else if notable && choice.cost < search.cost {
                    search.try_move(Move::Free(class, pick));
                }
            }
        }
        if search.cost == before {
            return Extraction { selection: search.best, complete: true };
        }
    }
}

struct Search<'a> {
    problem: &'a Problem,
    greedy: Greedy<'a>,
    /// Holds just the classes that the roots need.
    best: Selection,
    cost: Cost,
    /// Many moves lead to the same place.
    tried: HashSet<Vec<(usize, usize)>>,
    work: usize,
}

impl Search<'_> {
    fn try_move(&mut self, change: Move) {
        // First with what is already chosen free of charge, which mends it locally; then afresh.
        self.choose_again(Some(change), true);
        self.choose_again(Some(change), false);
    }

    fn polish_best(&mut self) {
        let (best, classes) = (&self.best, &self.problem.classes);
        let selection = self.greedy.select(|class, pick| match best[class] {
            Some(own) => (own == pick).then_some(0),
            None => Some(classes[class][pick].cost),
        });
        self.consider(selection);
    }

    fn choose_again(&mut self, change: Option<Move>, keeps: bool) {
        let (best, classes) = (&self.best, &self.problem.classes);
        let selection = self.greedy.select(|class, pick| match change {
            Some(Move::Forbid(c, p)) if (c, p) == (class, pick) => None,
            Some(Move::Free(c, p)) if (c, p) == (class, pick) => Some(0),
            _ if keeps && best[class] == Some(pick) => Some(0),
            _ => Some(classes[class][pick].cost),
        });
        self.work += self.greedy.work();
        if self.problem.roots.iter().all(|&root| selection[root].is_some()) {
            self.consider(selection);
        }
    }

    fn consider(&mut self, mut selection: Selection) {
        let needed = self.problem.needed(&selection).into_iter().enumerate();
        if !self.tried.insert(needed.filter_map(|(class, pick)| Some((class, pick?))).collect()) {
            return;
        }
        let (cost, work) = polish(self.problem, &mut selection, BUDGET.saturating_sub(self.work));
        self.work += work;
        if cost < self.cost {
            (self.best, self.cost) = (self.problem.needed(&selection), cost);
        }
    }
}
