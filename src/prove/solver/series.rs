//! The normal forms of series, and of the products of sizes that a reshape needs.

use super::{Solver, Step, Stop};
use crate::prove::term::{AXIS, Kind, ONE, Term, ZERO};

/// The sizes of one symbol at the axes `start..end`.
#[derive(Clone, Copy)]
pub(super) struct Run {
    /// Mentions `AXIS`.
    size: Term,
    start: Term,
    end: Term,
}

/// What the item of a series is at any index.
enum Item {
    /// This normal form.
    Plain(Term),
    /// The items before this index differ in form from those after it.
    ChangesAt(Term),
    Unknown,
}

impl Solver<'_> {
    pub(super) fn series(&mut self, series: Term) -> Step<Term> {
        if self.is_settled(series) {
            return self.replaced(series);
        }
        let (count, index) = (self.settled(series.count())?, Term::variable());
        let item = self.item(series, count, index)?;
        self.representatives.retain(|known| known.0 != series);
        self.plain_series.retain(|&known| known != series);
        match item {
            Item::Plain(item) => {
                let plain = Term::new(Kind::Series, [count, item.function_of(index)]);
                if !self.plain_series.contains(&plain) {
                    self.plain_series.push(plain);
                }
                self.opaque(plain)
            }
            Item::ChangesAt(_) | Item::Unknown => self.opaque(series),
        }
    }

    pub(super) fn volume(&mut self, series: Term) -> Step<Term> {
        let (count, index) = (self.settled(series.count())?, Term::variable());
        if let Some(indices) = count.unrolled() {
            return self.normal(indices.map(|index| series.at(index)).product());
        }
        let part =
            |start: Term, end: Term| Term::series(end - start, |at| series.at(start + at)).volume();
        let is_settled = self.is_settled(series);
        let series = match if is_settled { Item::Unknown } else { self.item(series, count, index)? }
        {
            Item::Plain(ONE) => return Ok(ONE),
            Item::Plain(item) => self.plain(count, item.function_of(index))?,
            Item::ChangesAt(cut) if self.decide(cut.indexes(count))? => {
                return self.normal(part(ZERO, cut) * series.at(cut) * part(cut + ONE, count));
            }
            Item::ChangesAt(_) | Item::Unknown => self.series(series)?,
        };
        match Term::of(Kind::Volume, &[count, series]) {
            ONE => Ok(ONE),
            volume => self.introduce(volume),
        }
    }

    /// Whether `series` stands for its class, unless an equation has come up for a normal item.
    fn is_settled(&self, series: Term) -> bool {
        let is_stale = |&(old, _): &(Term, Term)| old != series && series.contains(old);
        self.representatives.iter().any(|known| known.0 == series)
            && !(self.plain_series.contains(&series) && self.rewrites.iter().any(is_stale))
    }

    fn plain(&mut self, count: Term, function: Term) -> Step<Term> {
        let series = Term::new(Kind::Series, [count, function]);
        if self.representatives.iter().all(|known| known.0 != series) {
            self.plain_series.push(series);
            self.representatives.push((series, self.level));
        }
        Ok(self.rewrites.iter().find(|rewrite| rewrite.0 == series).map_or(series, |x| x.1))
    }

    /// The item at `index`, a new variable.
    fn item(&mut self, series: Term, count: Term, index: Term) -> Step<Item> {
        self.wait_for_facts()?;
        let mut scope = self.given([index.indexes(count)]);
        scope.is_lean = true;
        // A variable that came up in the scope would mean nothing outside it.
        let is_usable = |term: Term| term.node().newest <= index.node().newest;
        Ok(match scope.settle().and_then(|()| scope.settled(series.at(index))) {
            Ok(item) if is_usable(item) => Item::Plain(item),
            Err(Stop::Split(on)) if is_usable(on) && on.node().args.len() == 1 => {
                let cuts = [index - on.arg(0), index + on.arg(0)];
                cuts.into_iter()
                    .find(|cut| !cut.mentions(index))
                    .map_or(Item::Unknown, Item::ChangesAt)
            }
            Err(Stop::GiveUp) => return Err(Stop::GiveUp),
            _ => Item::Unknown,
        })
    }

    /// Learns how the product of `series` is made up of those of the other runs of its symbol.
    pub(super) fn relate_volumes(&mut self, series: Term) {
        let item = series.at(AXIS);
        let node = item.node();
        let (Kind::Symbol(_), &[rank, axis, member]) = (node.kind, &*node.args) else { return };
        let (size, start) = (Term::new(node.kind, [rank, AXIS, member]), axis - AXIS);
        if [start, rank, member].iter().any(|term| term.mentions(AXIS)) {
            return;
        }
        let new = Run { size, start, end: start + series.count() };
        for old in self.runs.clone().into_iter().filter(|old| old.size == size) {
            for (run, cut) in [(new, old.start), (new, old.end), (old, new.start), (old, new.end)] {
                if cut != run.start && cut != run.end {
                    let parts =
                        Run { end: cut, ..run }.volume() * Run { start: cut, ..run }.volume();
                    let is_inside = Term::all([cut.at_least(run.start), run.end.at_least(cut)]);
                    self.note(is_inside.implies(run.volume().equals(parts)));
                }
            }
        }
        self.runs.push(new);
    }
}

impl Run {
    fn volume(self) -> Term {
        Term::series(self.end - self.start, |at| self.size.with(AXIS, self.start + at)).volume()
    }
}
