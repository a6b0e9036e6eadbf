//! Changes one class's choice at a time, for as long as the true cost falls.

use super::{Cost, Problem, Selection};

/// `selection` must be acyclic over all its classes, needed or not, and stays so. Returns its cost
/// and the work done, which ends soon after `budget`.
pub(super) fn polish(problem: &Problem, selection: &mut Selection, budget: usize) -> (Cost, usize) {
    let mut state = State {
        problem,
        selection,
        users: vec![0; problem.classes.len()],
        pending: vec![],
        work: 0,
    };
    let mut cost = state.count(&problem.roots, 1);
    loop {
        let before = cost;
        for (class, choices) in
            problem.classes.iter().enumerate().filter(|(_, choices)| choices.len() > 1)
        {
            for pick in 0..choices.len() {
                if state.users[class] > 0 && state.work < budget {
                    cost += state.try_switch(class, pick);
                }
            }
        }
        if cost == before {
            return (cost, state.work);
        }
    }
}

struct State<'a> {
    problem: &'a Problem,
    selection: &'a mut Selection,
    /// For each class, how many needed choices and roots use it.
    users: Vec<i32>,
    pending: Vec<usize>,
    work: usize,
}

impl State<'_> {
    /// Switches `class` to `pick` if that pays, and returns the change in cost.
    fn try_switch(&mut self, class: usize, pick: usize) -> Cost {
        let Some(current) = self.selection[class].filter(|&current| current != pick) else {
            return 0;
        };
        let (old, new) =
            (&self.problem.classes[class][current], &self.problem.classes[class][pick]);
        if new.children.iter().any(|&child| self.selection[child].is_none()) {
            return 0;
        }
        let change =
            new.cost - old.cost + self.count(&new.children, 1) - self.count(&old.children, -1);
        if change < 0 && !self.reaches(&new.children, class) {
            self.selection[class] = Some(pick);
            return change;
        }
        self.count(&old.children, 1);
        self.count(&new.children, -1);
        0
    }

    /// Gives each of `classes` one user more or fewer. Returns the cost of the classes that thereby
    /// become needed or stop being so.
    fn count(&mut self, classes: &[usize], step: i32) -> Cost {
        let mut cost = 0;
        self.pending.extend(classes);
        while let Some(class) = self.pending.pop() {
            self.work += 1;
            self.users[class] += step;
            if let Some(pick) = self.selection[class].filter(|_| self.users[class] == step.max(0)) {
                let choice = &self.problem.classes[class][pick];
                cost += choice.cost;
                self.pending.extend(&choice.children);
            }
        }
        cost
    }

    fn reaches(&mut self, from: &[usize], target: usize) -> bool {
        let (mut seen, mut pending) = (vec![false; self.users.len()], from.to_vec());
        while let Some(class) = pending.pop() {
            self.work += 1;
            if class == target {
                return true;
            }
            if let (false, Some(pick)) =
                (std::mem::replace(&mut seen[class], true), self.selection[class])
            {
                pending.extend(&self.problem.classes[class][pick].children);
            }
        }
        false
    }
}
