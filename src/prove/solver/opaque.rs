//! Sorts the atoms that bind variables or read tensors into classes that are proved equal.

use super::{Solver, Step};
use crate::prove::term::{Kind, ONE, Term, ZERO};

impl Solver<'_> {
    pub(super) fn opaque(&mut self, atom: Term) -> Step<Term> {
        if self.representatives.iter().any(|known| known.0 == atom) {
            return self.introduce(class_of(atom));
        }
        self.wait_for_facts()?;
        self.representatives.push((atom, self.level));
        let simpler = self.simpler_than(self.representatives.len() - 1);
        let Some(simpler) = simpler else { return self.introduce(class_of(atom)) };
        self.representatives.retain(|known| known.0 != atom);
        match self.representatives.iter().any(|known| known.0 == simpler) {
            true => self.introduce(class_of(simpler)),
            false => self.normal(simpler),
        }
    }

    /// Tries again, with today's facts. Returns whether some classes have become one.
    pub(super) fn merge_classes(&mut self) -> bool {
        let merged = (0..self.representatives.len()).find_map(|index| {
            let (atom, level) = self.representatives[index];
            let class = class_of(atom);
            let is_open =
                level == self.level && self.rewrites.iter().all(|rewrite| rewrite.0 != class);
            Some((class, is_open.then(|| self.simpler_than(index))??))
        });
        merged.map(|(class, simpler)| self.rewrite(class, class_of(simpler))).is_some()
    }

    /// An atom that is proved equal to the representative with this index: an earlier one, or a
    /// series that is plainly constant.
    fn simpler_than(&self, index: usize) -> Option<Term> {
        let atom = self.representatives[index].0;
        let mut solver = self.given([]);
        solver.level = self.level + 1;
        solver.is_sorting |= !atom.node().has_data;
        let is_series = atom.kind() == Kind::Series;
        let is_constant = is_series && atom.as_constant_series().is_some();
        let mut count = |atom: Term| is_series.then(|| solver.normal(atom.count()).ok()).flatten();
        let own = count(atom);
        let earlier = self.representatives[..index].iter().map(|known| known.0);
        let earlier = earlier.filter(|x| x.kind() == atom.kind() && !is_constant);
        let earlier =
            earlier.filter(|&x| own.zip(count(x)).is_none_or(|(own, other)| own == other));
        let mut candidates = Vec::from_iter(earlier);
        if is_series && !is_constant {
            let is_filled = solver.decide(ZERO.below(atom.count())).unwrap_or(false);
            candidates
                .push(Term::series(atom.count(), |_| if is_filled { atom.at(ZERO) } else { ONE }));
        }
        candidates.into_iter().find(|&other| solver.same_atom(atom, other))
    }
}

/// A series is no number, so it is never in a polynomial and can stand for itself.
fn class_of(atom: Term) -> Term {
    if atom.kind() == Kind::Series { atom } else { Term::new(Kind::Class, [atom]) }
}
