//! Chooses the cheapest acyclic graph in an e-graph, paying once for what is shared.
//! Knows nothing of egg, operators or what a cost measures.
//!
//! The problem is NP-hard. It is cut into independent pieces, and each is improved by local
//! search from the input, so the result is never worse than the input.

mod greedy;
mod pieces;
mod polish;
mod search;

use std::collections::HashMap;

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
}

/// Improves on `start`, an acyclic selection that covers the roots.
pub(crate) fn extract(problem: &Problem, start: &Selection) -> Extraction {
    let (mut selection, mut complete) = (start.clone(), true);
    // A model's layers repeat, and so do their pieces.
    let mut solved = HashMap::new();
    for piece in pieces::split(problem) {
        let own_start: Selection = piece.classes.iter().map(|&class| start[class]).collect();
        let found = solved
            .entry((piece.problem, own_start))
            .or_insert_with_key(|(problem, start)| search::improve(problem, start));
        complete &= found.complete;
        piece
            .classes
            .iter()
            .zip(&found.selection)
            .for_each(|(&class, &pick)| selection[class] = pick);
    }
    Extraction { selection: problem.needed(&selection), complete }
}

/// As [`extract`], but never using a `forbidden` choice, which `start` must not use either.
pub(crate) fn extract_without(
    problem: &Problem,
    start: &Selection,
    forbidden: impl Fn(usize, usize) -> bool,
) -> Selection {
    let mut restricted = problem.clone();
    for (class, choices) in restricted.classes.iter_mut().enumerate() {
        // A choice that needs its own class can never be taken.
        choices
            .iter_mut()
            .enumerate()
            .filter(|(pick, _)| forbidden(class, *pick))
            .for_each(|(_, choice)| choice.children = vec![class]);
    }
    extract(&restricted, start).selection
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
        self.classes
            .iter()
            .zip(selection)
            .filter_map(|(choices, pick)| Some(choices[(*pick)?].cost))
            .sum()
    }

    /// An acyclic choice for every class that can be computed from the choices that are `allowed`.
    pub fn any_selection(&self, allowed: impl Fn(usize, usize) -> bool) -> Selection {
        greedy::Greedy::new(self, false)
            .select(|class, pick| allowed(class, pick).then(|| self.classes[class][pick].cost))
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn is_valid(problem: &Problem, selection: &Selection) -> bool {
        let computable = problem.any_selection(|class, pick| selection[class] == Some(pick));
        problem.roots.iter().all(|&root| computable[root].is_some())
    }

    fn optimum(problem: &Problem) -> Cost {
        let all = problem
            .classes
            .iter()
            .map(|choices| (0..choices.len()).map(Some))
            .multi_cartesian_product();
        all.filter(|picks| is_valid(problem, picks))
            .map(|picks| problem.cost(&problem.needed(&picks)))
            .min()
            .unwrap()
    }

    fn choice(cost: Cost, children: &[usize]) -> Choice {
        Choice { children: children.to_vec(), cost, pivotal: cost > 10 }
    }

    #[test]
    fn one_shared_collective_beats_several_that_are_each_cheaper() {
        let mut classes = vec![vec![choice(0, &[])], vec![choice(50, &[0])]];
        classes.extend((0..8).map(|_| vec![choice(20, &[0]), choice(2, &[1])]));
        let problem = Problem { classes, roots: (2..10).collect() };
        let found = extract(&problem, &vec![Some(0); 10]);
        assert_eq!(problem.cost(&found.selection), 50 + 8 * 2);
    }

    #[test]
    fn random_problems_with_cycles_come_out_valid_and_nearly_always_optimal() {
        let (mut random, mut optimal) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..300 {
            let mut class = |index: usize| {
                let options = (0..random.usize(1..4)).map(|option| {
                    let bound = if option == 0 { index } else { 7 };
                    let children = (0..bound.min(random.usize(..3)))
                        .map(|_| random.usize(..bound))
                        .unique()
                        .collect_vec();
                    choice(random.i128(0..30), &children)
                });
                options.collect_vec()
            };
            let problem = Problem { classes: (0..7).map(&mut class).collect(), roots: vec![5, 6] };
            let start = vec![Some(0); 7];
            let found = extract(&problem, &start).selection;
            assert!(is_valid(&problem, &found), "{problem:?}");
            assert!(problem.cost(&found) <= problem.cost(&problem.needed(&start)));
            optimal += usize::from(problem.cost(&found) == optimum(&problem));
        }
        assert!(optimal >= 297, "{optimal} of 300");
    }
}
