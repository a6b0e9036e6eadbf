//! Writes a value as a list of summands, each a product under some sums. Maxima and the other
//! monoids are listed likewise, but nothing distributes over them.

use super::{Solver, Step, Stop};
use crate::prove::term::{self, Kind, Monoid, ONE, Term, ZERO};

const MAX_SUMMANDS: usize = 200;
const MAX_BINDERS: usize = 5;

/// A variable that runs over `0..extent`, or a vector with an extent for each axis.
#[derive(Clone, Copy)]
pub(super) struct Binder {
    pub variable: Term,
    pub extent: Term,
}

impl Binder {
    pub fn is_vector(self) -> bool {
        matches!(self.extent.kind(), Kind::Lambda(_))
    }
}

#[derive(Clone)]
pub(super) struct Summand {
    /// An extent can depend on the variables before it.
    pub binders: Vec<Binder>,
    /// In a sum, a monomial times a number.
    pub body: Term,
}

/// Lists the summands of one value.
struct Expansion<'a> {
    /// The facts outside all the binders.
    origin: Solver<'a>,
    monoid: Monoid,
    /// Whether to cut a binder into the pieces that its body tells apart.
    cuts_binders: bool,
    binders: Vec<Binder>,
    /// The series by which the binders have been cut.
    cuts: Vec<Term>,
    summands: Vec<Summand>,
}

impl<'a> Solver<'a> {
    pub(super) fn summands(
        &mut self,
        monoid: Monoid,
        value: Term,
        cuts_binders: bool,
    ) -> Step<Vec<Summand>> {
        let (origin, (binders, cuts, summands)) = (self.given([]), Default::default());
        let mut expansion = Expansion { origin, monoid, cuts_binders, binders, cuts, summands };
        expansion.expand(self, value)?;
        Ok(expansion.summands)
    }

    /// A copy in which the variables of `binders` are within their extents.
    pub(super) fn under(&self, binders: &[Binder]) -> Self {
        let (vectors, scalars): (Vec<Binder>, Vec<_>) = binders.iter().partition(|x| x.is_vector());
        let mut solver = self.given(scalars.iter().map(|x| x.variable.indexes(x.extent)));
        vectors.iter().for_each(|x| solver.add_vector(x.variable, x.extent));
        solver
    }

    /// Drops each binder whose variable makes no difference to the body.
    pub(super) fn without_idle_binders(
        &self,
        monoid: Monoid,
        all: &[Summand],
    ) -> Step<Vec<Summand>> {
        let mut summands = vec![];
        for summand in all {
            let Summand { binders, body } = self.with_fewer_binders(monoid, summand.clone())?;
            let bodies = if monoid == Monoid::Sum { body.monomials() } else { vec![(body, 1)] };
            let summand = |(part, weight): (Term, _)| Summand {
                binders: binders.clone(),
                body: part.times(weight),
            };
            summands.extend(bodies.into_iter().map(summand));
        }
        Ok(summands)
    }

    fn with_fewer_binders(&self, monoid: Monoid, mut summand: Summand) -> Step<Summand> {
        for index in (0..summand.binders.len()).rev() {
            let (binder, body) = (summand.binders[index], summand.body);
            let later = &summand.binders[index + 1..];
            let is_zero =
                || !body.node().has_data && self.under(&summand.binders).shows_equal(body, ZERO);
            let may_go = monoid == Monoid::Sum || monoid.ignores_repeats() || is_zero();
            if !may_go || binder.is_vector() {
                continue;
            }
            let first = |term: Term| term.with(binder.variable, ZERO);
            let moved = later.iter().map(|x| Binder { extent: first(x.extent), ..*x });
            let mut fewer = Summand { binders: summand.binders.clone(), body: first(body) };
            fewer.binders.splice(index + 1.., moved);
            if !self.coincide(&summand, &fewer) {
                continue;
            }
            let mut scope = self.under(&summand.binders[..index]);
            let is_filled = scope.settle().and_then(|()| scope.decide(binder.extent.at_least(ONE)));
            if outside(&summand.binders, is_filled)? == Some(true) {
                fewer.binders.remove(index);
                fewer.body = fewer.body * if monoid == Monoid::Sum { binder.extent } else { ONE };
                summand = fewer;
            }
        }
        Ok(summand)
    }
}

/// The result of a step under `binders`, or `None` if it depends on them. A split that does not is
/// handed up.
fn outside<T>(binders: &[Binder], step: Step<T>) -> Step<Option<T>> {
    let is_inner =
        |on: Term| binders.first().is_some_and(|x| x.variable.node().newest <= on.node().newest);
    match step {
        Err(Stop::Split(on)) if is_inner(on) => Ok(None),
        Err(Stop::Contradiction) if !binders.is_empty() => Ok(None),
        other => other.map(Some),
    }
}

impl Expansion<'_> {
    fn expand(&mut self, scope: &mut Solver, value: Term) -> Step<()> {
        scope.check_work()?;
        if self.monoid != Monoid::Sum {
            return self.expand_part(scope, value, ONE).map(|is_done| self.keep(value, is_done));
        }
        for (monomial, weight) in value.monomials() {
            let mut is_done = false;
            for factor in monomial.factors() {
                let rest = monomial.without(factor).unwrap_or(ONE).times(weight);
                is_done = is_done || self.expand_part(scope, factor, rest)?;
            }
            self.keep(monomial.times(weight), is_done);
        }
        Ok(())
    }

    fn keep(&mut self, body: Term, is_done: bool) {
        if !is_done {
            self.summands.push(Summand { binders: self.binders.clone(), body });
        }
        if self.summands.len() > MAX_SUMMANDS {
            term::report(term::Fault::TooLarge);
        }
    }

    /// Expands `part` times `rest`, if `part` has anything to expand.
    fn expand_part(&mut self, scope: &mut Solver, part: Term, rest: Term) -> Step<bool> {
        let node = part.node();
        match (node.kind, &*node.args) {
            (Kind::If, &[condition, then, otherwise]) => {
                match outside(&self.binders, scope.decide(condition))? {
                    Some(holds) => {
                        self.expand(scope, if holds { then } else { otherwise } * rest)?
                    }
                    None if otherwise == ZERO => return self.sift(scope, condition, then * rest),
                    None if then == ZERO => return self.sift(scope, !condition, otherwise * rest),
                    None => return Ok(false),
                }
            }
            (Kind::Join(monoid), parts) if monoid == self.monoid => {
                parts.iter().try_for_each(|&part| self.expand(scope, part))?;
            }
            (Kind::Fold(monoid), &[items]) if monoid == self.monoid => {
                let binder = Binder { variable: Term::variable(), extent: items.count() };
                // An empty sum would hide that a factor outside it is undefined.
                if self.binders.len() == MAX_BINDERS
                    || (rest.node().is_partial && !is_filled(scope, binder))
                {
                    return Ok(false);
                }
                self.bind(scope, binder, items.at(binder.variable) * rest)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Expands the fold of `body` over `binder`.
    fn bind(&mut self, scope: &mut Solver, binder: Binder, body: Term) -> Step<()> {
        if !binder.is_vector() && outside(&self.binders, scope.settled(binder.extent))? == Some(ONE)
        {
            return self.expand(scope, body.with(binder.variable, ZERO));
        }
        let Some((sizes, axis)) = self.cut_of(scope, binder, body)? else {
            return self.enter(scope, binder, &|this, inner| this.expand(inner, body));
        };
        let piece = Binder { variable: Term::variable(), extent: sizes.count() };
        let (start, size) = (sizes.offset(piece.variable), sizes.at(piece.variable));
        let (variable, other) = (Term::variable(), Term::variable());
        let (extent, body) = match axis {
            None => (size, body.with(binder.variable, start + variable)),
            Some(axis) => (
                other.equals(axis).select(size, binder.extent.at(other)).function_of(other),
                body.with(binder.variable, variable).with_shift(variable, axis, start),
            ),
        };
        self.cuts.push(sizes);
        let within = Binder { variable, extent };
        let result = self.enter(scope, piece, &|this, inner| this.bind(inner, within, body));
        self.cuts.pop();
        result
    }

    fn enter(
        &mut self,
        scope: &Solver,
        binder: Binder,
        work: &dyn Fn(&mut Self, &mut Solver) -> Step<()>,
    ) -> Step<()> {
        let mut inner = scope.under(&[binder]);
        self.binders.push(binder);
        let result = inner.settle().and_then(|()| work(self, &mut inner));
        self.binders.pop();
        match result {
            // The binder runs over nothing.
            Err(Stop::Contradiction) => Ok(()),
            other => other,
        }
    }

    /// The sizes of pieces that make up the binder's extent and that `body` tells apart. For a
    /// vector, also the axis along which they lie.
    fn cut_of(
        &self,
        scope: &mut Solver,
        binder: Binder,
        body: Term,
    ) -> Step<Option<(Term, Option<Term>)>> {
        if !self.cuts_binders || self.binders.len() + 2 > MAX_BINDERS {
            return Ok(None);
        }
        let variable = binder.variable;
        let is_free = |term: &Term| !term.is_loose() && !term.mentions(variable);
        // The owner may be in a branch that is not taken, where an index or a peer need not exist.
        let is_defined = |sizes: Term| {
            sizes.parts(|_| true).all(|part| match part.kind() {
                Kind::Peer(_) => matches!(part.arg(1).kind(), Kind::Bound(_) | Kind::Variable(_)),
                _ => true,
            })
        };
        for owner in body.parts_around(variable).filter(|part| part.kind() == Kind::Owner) {
            let (sizes, index) = (owner.arg(0), owner.arg(1));
            if !is_free(&sizes)
                || !is_defined(sizes)
                || self.cuts.contains(&sizes)
                || !index.mentions(variable)
            {
                continue;
            }
            let is_ours = |part: &Term| part.kind() == Kind::Coordinate && part.arg(0) == variable;
            let axes = index.parts_around(variable).filter(is_ours).map(|part| part.arg(1));
            let axes = axes.filter(is_free).map(Some);
            for axis in axes.chain((!binder.is_vector()).then_some(None)) {
                let extent = axis.map_or(binder.extent, |axis| binder.extent.at(axis));
                outside(&self.binders, scope.settled(extent))?;
                if scope.shows_equal(extent, sizes.total()) {
                    return Ok(Some((sizes, axis)));
                }
            }
        }
        Ok(None)
    }

    /// Expands a sum of `body` where `condition` holds, if only one value of the last binder fits.
    fn sift(&mut self, scope: &mut Solver, condition: Term, body: Term) -> Step<bool> {
        let (Err(Stop::Split(on)), Monoid::Sum) = (scope.decide(condition), self.monoid) else {
            return Ok(false);
        };
        let Some(binder) = self.binders.pop() else { return Ok(false) };
        let result = self.sifted(scope, binder, [on, condition, body]);
        self.binders.push(binder);
        result
    }

    fn sifted(
        &mut self,
        scope: &Solver,
        binder: Binder,
        [on, condition, body]: [Term; 3],
    ) -> Step<bool> {
        let Binder { variable, extent } = binder;
        // The other terms of the sum are 0 only if they are defined.
        if on.kind() != Kind::IsZero || binder.is_vector() || body.node().is_partial {
            return Ok(false);
        }
        let candidates = [variable - on.arg(0), variable + on.arg(0)];
        let is_earlier = |value: &Term| value.node().newest < variable.node().newest;
        let Some(value) = candidates.into_iter().find(is_earlier) else { return Ok(false) };
        let mut outer = self.origin.under(&self.binders);
        let is_index = outer.given([]).proves(&|x| x.decide(value.indexes(extent)));
        if !is_index || !scope.shows_equal(condition, variable.equals(value)) {
            return Ok(false);
        }
        outer.settle()?;
        self.expand(&mut outer, body.with(variable, value)).map(|()| true)
    }
}

/// Whether `binder` is shown to run over something.
fn is_filled(scope: &Solver, binder: Binder) -> bool {
    let axis = Term::variable();
    let extent = if binder.is_vector() { binder.extent.at(axis) } else { binder.extent };
    scope.given([axis.at_least(ZERO)]).proves(&|solver| solver.decide(extent.at_least(ONE)))
}
