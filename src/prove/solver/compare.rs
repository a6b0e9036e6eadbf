//! Shows two values equal, by pairing their summands and then the factors of those.

use std::collections::BTreeSet;

use itertools::{Itertools, izip};

use super::summands::{Binder, Summand};
use super::{Solver, Step};
use crate::prove::term::{Kind, Monoid, ONE, SymbolId, Term, ZERO};

/// How much is done to the binders before summands are paired.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effort {
    Plain,
    CutBinders,
    DropIdleBinders,
}

impl Solver<'_> {
    /// Whether `right` is shown to be defined, and equal to `left`, wherever that is defined.
    pub fn equal(&mut self, left: Term, right: Term) -> Step<bool> {
        let (left, right) = (self.chosen(left)?, self.chosen(right)?);
        if left == right {
            return Ok(true);
        }
        if !left.node().has_data && !right.node().has_data {
            return self.vanishes(left - right);
        }
        let monoid = [left, right].into_iter().find_map(|side| match side.kind() {
            Kind::Fold(monoid) | Kind::Join(monoid) if monoid != Monoid::Sum => Some(monoid),
            _ => None,
        });
        let monoid = monoid.unwrap_or(Monoid::Sum);
        let mut sides = [left, right].map(|_| vec![]);
        for effort in [Effort::Plain, Effort::CutBinders, Effort::DropIdleBinders] {
            for (side, value) in izip!(&mut sides, [left, right]) {
                *side = match effort {
                    Effort::DropIdleBinders => self.without_idle_binders(monoid, side)?,
                    _ => self.summands(monoid, value, effort == Effort::CutBinders)?,
                };
            }
            let is_last = effort == Effort::DropIdleBinders
                || sides.iter().flatten().all(|summand| summand.binders.is_empty());
            let outlines =
                sides.each_ref().map(|side| BTreeSet::from_iter(side.iter().map(outline)));
            let are_equal = (is_last || outlines[0] == outlines[1])
                && match monoid {
                    Monoid::Sum => self.sums_agree(&sides[0], &sides[1]),
                    _ => self.items_agree(monoid, &sides[0], &sides[1]),
                };
            if are_equal || is_last {
                return Ok(are_equal);
            }
        }
        Ok(false)
    }

    pub(super) fn shows_equal(&self, left: Term, right: Term) -> bool {
        left == right || self.given([]).proves(&|solver| solver.equal(left, right))
    }

    /// `value` without the choices around it.
    fn chosen(&mut self, mut value: Term) -> Step<Term> {
        while value.kind() == Kind::If {
            value = value.arg(if self.decide(value.arg(0))? { 1 } else { 2 });
        }
        Ok(value)
    }

    /// Whether the weights of like summands add up to the same on both sides.
    fn sums_agree(&self, left: &[Summand], right: &[Summand]) -> bool {
        let mut classes: Vec<(&Summand, Term)> = vec![];
        for (summand, sign) in left.iter().map(|x| (x, 1)).chain(right.iter().map(|x| (x, -1))) {
            let alike = classes.iter_mut().filter(|(known, _)| outline(known) == outline(summand));
            let like = alike.into_iter().find_map(|(known, weight)| {
                let has_same_factors = |scope: &Self, body| scope.same_factors(known.body, body);
                Some((weight, self.renamed_like(known, summand, &has_same_factors)?))
            });
            match like {
                Some((weight, body)) => *weight = *weight + weight_of(body).times(sign),
                None if sign < 0 && summand.body.node().is_partial => return false,
                None => classes.push((summand, weight_of(summand.body).times(sign))),
            }
        }
        let cancels = |(summand, weight): &(&Summand, Term)| {
            *weight == ZERO || self.under(&summand.binders).proves(&|x| x.vanishes(*weight))
        };
        classes.iter().all(cancels)
    }

    /// Whether each item on one side has an equal on the other.
    fn items_agree(&self, monoid: Monoid, left: &[Summand], right: &[Summand]) -> bool {
        let (mut is_paired, mut rest) = (vec![false; left.len()], vec![]);
        let are_same = |old: &Summand, new: &Summand| {
            // An item that was not taken apart would come back here for ever.
            let is_smaller =
                |body: Term| ![Kind::Fold(monoid), Kind::Join(monoid)].contains(&body.kind());
            let is_equal = |scope: &Self, body| {
                is_smaller(old.body) && is_smaller(body) && scope.shows_equal(old.body, body)
            };
            self.renamed_like(old, new, &is_equal).is_some()
        };
        for new in right {
            match izip!(left, &mut is_paired)
                .find(|(old, is_paired)| !**is_paired && are_same(old, new))
            {
                Some((_, is_paired)) => *is_paired = true,
                None if monoid.ignores_repeats() => rest.push(new),
                None => return false,
            }
        }
        let is_repeat =
            |old| monoid.ignores_repeats() && right.iter().any(|new| are_same(old, new));
        izip!(left, is_paired).all(|(old, is_paired)| is_paired || is_repeat(old))
            && rest.into_iter().all(|new| left.iter().any(|old| are_same(old, new)))
    }

    /// The body of `summand` with the variables of `model`, in an order in which both run over the
    /// same values and the body is accepted.
    fn renamed_like(
        &self,
        model: &Summand,
        summand: &Summand,
        accepts: &dyn Fn(&Self, Term) -> bool,
    ) -> Option<Term> {
        let count = model.binders.len();
        if summand.binders.len() != count {
            return None;
        }
        let orders = model.binders.iter().permutations(count).filter(|order| {
            izip!(order, &summand.binders).all(|(a, b)| a.is_vector() == b.is_vector())
        });
        if count == 0 {
            return accepts(self, summand.body).then_some(summand.body);
        }
        let mut scope = self.under(&model.binders);
        let scope = if scope.settle().is_ok() { scope } else { self.under(&model.binders) };
        orders.into_iter().find_map(|order| {
            let pairs =
                izip!(&summand.binders, &order).map(|(old, new)| (old.variable, new.variable));
            let pairs = pairs.collect_vec();
            let binders = izip!(&summand.binders, &order).map(|(old, new)| Binder {
                variable: new.variable,
                extent: old.extent.with_all(&pairs),
            });
            let (binders, body) = (binders.collect_vec(), summand.body.with_all(&pairs));
            let is_like = scope.has_extents(&model.binders, &binders)
                && accepts(&scope, body)
                && self.under(&binders).has_extents(&binders, &model.binders);
            is_like.then_some(body)
        })
    }

    /// Whether two summands with the same variables have the same extents and bodies.
    pub(super) fn coincide(&self, a: &Summand, b: &Summand) -> bool {
        let scope = self.under(&a.binders);
        scope.has_extents(&a.binders, &b.binders)
            && scope.shows_equal(a.body, b.body)
            && self.under(&b.binders).has_extents(&b.binders, &a.binders)
    }

    /// Whether the variables, which are within the extents `own`, are within the `other` ones too.
    fn has_extents(&self, own: &[Binder], other: &[Binder]) -> bool {
        other.iter().all(|other| {
            let mut own = own.iter().filter(|own| own.variable == other.variable);
            own.any(|own| self.same_argument(own.extent, other.extent))
        })
    }

    /// Whether two monomials have the same factors, apart from their weights.
    fn same_factors(&self, a: Term, b: Term) -> bool {
        let (ours, mut theirs) = (data_of(a), data_of(b));
        [a, b].iter().all(|body| body.monomials().len() == 1)
            && ours.len() == theirs.len()
            && ours.into_iter().all(|own| {
                let same = theirs.iter().position(|&other| self.same_atom(own, other));
                same.map(|index| theirs.remove(index)).is_some()
            })
    }

    pub(super) fn same_atom(&self, a: Term, b: Term) -> bool {
        let (own, other) = (a.node(), b.node());
        let pairs = || own.args.iter().zip(&*other.args);
        match (own.kind, other.kind) {
            _ if a == b => true,
            (Kind::Read { tensor, .. }, Kind::Read { tensor: same, .. }) => {
                tensor == same && self.same_element(tensor, a, b)
            }
            (Kind::Series | Kind::Array, _) if own.kind == other.kind => {
                let binder = Binder { variable: Term::variable(), extent: a.count() };
                let [own, other] = [a, b].map(|items| items.at(binder.variable));
                self.same_argument(a.count(), b.count())
                    && self.under(&[binder]).shows_equal(own, other)
            }
            (Kind::Fold(Monoid::Sum), _) => {
                own.kind == other.kind && self.same_atom(a.arg(0), b.arg(0))
            }
            (Kind::Fold(_) | Kind::Join(_) | Kind::If, _) | (_, Kind::Fold(_) | Kind::If) => {
                other.kind != Kind::Fold(Monoid::Sum) && self.shows_equal(a, b)
            }
            _ => {
                (own.kind, own.args.len()) == (other.kind, other.args.len())
                    && pairs().all(|(&a, &b)| self.same_argument(a, b))
            }
        }
    }

    /// Whether two numbers, series, arrays or functions of the axis are equal.
    fn same_argument(&self, a: Term, b: Term) -> bool {
        match (a.kind(), b.kind()) {
            _ if a == b => true,
            (Kind::Lambda(_), Kind::Lambda(_)) => {
                let axis = Term::variable();
                self.given([axis.at_least(ZERO)]).shows_equal(a.at(axis), b.at(axis))
            }
            (Kind::Series | Kind::Array, _) => a.kind() == b.kind() && self.same_atom(a, b),
            (Kind::Lambda(_), _) | (_, Kind::Lambda(_) | Kind::Series | Kind::Array) => false,
            _ => self.shows_equal(a, b),
        }
    }

    /// Whether two reads of `tensor` are of one element. Each is known to be of some element.
    fn same_element(&self, tensor: SymbolId, a: Term, b: Term) -> bool {
        let pair = |index| [a, b].map(|read| read.arg(index));
        let ([ranks, members, positions, coordinates], sizes) = ([0, 1, 3, 4].map(pair), a.arg(2));
        let is_flat =
            [a, b].iter().all(|read| matches!(read.kind(), Kind::Read { is_flat: true, .. }));
        let axis = Term::variable();
        let ([own, other], size) = (coordinates.map(|function| function.at(axis)), sizes.at(axis));
        let same_coordinate = |solver: &mut Solver| {
            Ok(solver.same_number(own, other)?
                || solver.decide(size.equals(ONE))?
                || solver.same_number(own.within(size), other.within(size))?)
        };
        self.given([]).proves(&|solver| {
            Ok((ranks[0] == ranks[1] || solver.same_rank(tensor, ranks)?)
                && solver.same_number(members[0], members[1])?
                && match is_flat {
                    true => solver.same_number(positions[0], positions[1])?,
                    false if own == other => true,
                    false => solver.given([axis.indexes(sizes.count())]).proves(&same_coordinate),
                })
        })
    }

    /// Whether `tensor` is the same on both ranks.
    fn same_rank(&mut self, tensor: SymbolId, mut ranks: [Term; 2]) -> Step<bool> {
        loop {
            let equations = self.equations;
            for rank in &mut ranks {
                *rank = self.rank_for(tensor, *rank, ZERO)?;
            }
            self.settle()?;
            if ranks[0] == ranks[1] || equations == self.equations {
                return Ok(ranks[0] == ranks[1]);
            }
        }
    }
}

/// The factors of a monomial that depend on data.
fn data_of(body: Term) -> Vec<Term> {
    let atoms = body.monomials().into_iter().take(1).flat_map(|(monomial, _)| monomial.factors());
    atoms.filter(|atom| atom.node().has_data).collect()
}

/// A monomial without the factors that depend on data.
fn weight_of(body: Term) -> Term {
    let monomials = body.monomials().into_iter().map(|(monomial, weight)| {
        let atoms = monomial.factors().into_iter().filter(|atom| !atom.node().has_data);
        (Term::monomial(atoms.collect()), weight)
    });
    Term::weighted(monomials.collect())
}

/// What summands that can be paired have in common at a glance.
fn outline(summand: &Summand) -> (usize, Vec<Option<SymbolId>>) {
    (summand.binders.len(), data_of(summand.body).into_iter().map(tensor_of).sorted().collect())
}

fn tensor_of(atom: Term) -> Option<SymbolId> {
    if let Kind::Read { tensor, .. } = atom.kind() { Some(tensor) } else { None }
}
