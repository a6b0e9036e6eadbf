//! Sorts the atoms that bind variables or read tensors into classes that are proved equal.

use super::{Solver, Step};
use crate::prove::term::{Kind, ONE, Term, ZERO};

impl Solver<'_> {
    pub(super) fn opaque(&mut self, atom: Term) -> Step<Term> {
        if self.representatives.contains(&atom) {
            return self.introduce(class_of(atom));
        }
        self.wait_for_facts()?;
        self.representatives.push(atom);
        let simpler = self.simpler_than(self.representatives.len() - 1);
        let Some(simpler) = simpler else { return self.introduce(class_of(atom)) };
        self.representatives.retain(|&known| known != atom);
        self.normal(simpler)
    }

    /// Tries again, with today's facts. Returns whether some classes have become one.
    pub(super) fn merge_classes(&mut self) -> bool {
        let merged = (0..self.representatives.len()).find_map(|index| {
            let class = class_of(self.representatives[index]);
            let is_open = self.rewrites.iter().all(|rewrite| rewrite.0 != class);
            Some((class, is_open.then(|| self.simpler_than(index))??))
        });
        merged.map(|(class, simpler)| self.rewrite(class, class_of(simpler))).is_some()
    }

    /// An atom that is proved equal to the representative with this index: an earlier one, or a
    /// series that is plainly constant.
    fn simpler_than(&self, index: usize) -> Option<Term> {
        let atom = self.representatives[index];
        let mut solver = self.given([]);
        solver.is_sorting = true;
        let is_series = atom.kind() == Kind::Series;
        let is_constant = is_series && atom.as_constant_series().is_some();
        let constant = (is_series && !is_constant).then(|| {
            let is_filled = solver.decide(ZERO.below(atom.count())).unwrap_or(false);
            Term::series(atom.count(), |_| if is_filled { atom.at(ZERO) } else { ONE })
        });
        let earlier = self.representatives[..index].iter().copied();
        let earlier = earlier.filter(|x| x.kind() == atom.kind() && !is_constant);
        constant.into_iter().chain(earlier).find(|&other| solver.same_atom(atom, other))
    }
}

/// A series is no number, so it is never in a polynomial and can stand for itself.
fn class_of(atom: Term) -> Term {
    if atom.kind() == Kind::Series { atom } else { Term::new(Kind::Class, [atom]) }
}
