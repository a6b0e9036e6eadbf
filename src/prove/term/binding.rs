//! Substitution, and the terms that bind a variable.
//!
//! A binder's level is above that of every binder inside it. So two functions that differ only in
//! the name of their variable are one term, and a substitution captures nothing.

use rustc_hash::FxHashMap;

use super::{Fault, Kind, Node, Term, ZERO, fault, report};

const MAX_LEVEL: u32 = 63;

impl Term {
    /// This term as a function of `variable`.
    pub fn function_of(self, variable: Self) -> Self {
        let level = self.node().level + 1;
        if level > MAX_LEVEL {
            report(Fault::TooLarge);
            return Self::new(Kind::Lambda(1), [ZERO]);
        }
        Self::new(Kind::Lambda(level), [self.with(variable, Self::new(Kind::Bound(level), []))])
    }

    /// The items `item(0)` to `item(count - 1)`.
    pub fn series(count: Self, item: impl FnOnce(Self) -> Self) -> Self {
        let variable = Self::variable();
        Self::new(Kind::Series, [count, item(variable).function_of(variable)])
    }

    /// The value of this function, or the item of this series or array, at `argument`.
    pub fn at(self, argument: Self) -> Self {
        let node = self.node();
        match (node.kind, &*node.args) {
            (Kind::Series | Kind::Array, &[_, function]) => function.at(argument),
            (Kind::Lambda(level), &[body]) => {
                let bound = Self::new(Kind::Bound(level), []);
                let enters = |node: &Node| node.loose >> level & 1 == 1;
                body.rewritten(&enters, &|term| (term == bound).then_some(argument))
            }
            // Only a fault leaves another term in the place of a function.
            _ => ZERO,
        }
    }

    /// The one value of a series that does not look at its index.
    pub fn as_constant_series(self) -> Option<Self> {
        let function = self.node().args.get(1)?.node();
        let (Kind::Lambda(level), &[body]) = (function.kind, &*function.args) else { return None };
        (body.node().loose >> level & 1 == 0).then_some(body)
    }

    /// Whether it has a variable whose binder is outside it.
    pub fn is_loose(self) -> bool {
        self.node().loose != 0
    }

    pub fn mentions(self, variable: Self) -> bool {
        self.parts_around(variable).any(|part| part == variable)
    }

    /// Its parts that mention `variable`, and perhaps a few others.
    pub fn parts_around(self, variable: Self) -> impl Iterator<Item = Self> {
        let wanted = variable.node();
        self.parts(move |node| node.may_mention(&wanted))
    }

    /// With `value` in the place of `variable`.
    pub fn with(self, variable: Self, value: Self) -> Self {
        self.with_all(&[(variable, value)])
    }

    /// With each value in the place of its variable, all at once.
    pub fn with_all(self, pairs: &[(Self, Self)]) -> Self {
        let changed = pairs.iter().filter(|(old, new)| old != new);
        let variables = Vec::from_iter(changed.map(|(variable, _)| variable.node()));
        let enters = |node: &Node| variables.iter().any(|variable| node.may_mention(variable));
        self.rewritten(&enters, &|term| Some(pairs.iter().find(|pair| pair.0 == term)?.1))
    }

    /// With `vector` moved by `distance` along `axis`. Neither of those may mention it.
    pub fn with_shift(self, vector: Self, axis: Self, distance: Self) -> Self {
        let wanted = vector.node();
        self.rewritten(&|node| node.may_mention(&wanted), &|term| {
            let is_ours = term.kind() == Kind::Coordinate && term.arg(0) == vector;
            is_ours.then(|| term + term.arg(1).equals(axis).select(distance, ZERO))
        })
    }

    /// With each `Ratio` replaced by what `quotient` makes of its two numbers.
    pub fn with_ratios(self, quotient: &dyn Fn(Self, Self) -> Self) -> Self {
        self.rewritten(&|node| node.has_ratio, &|term| {
            let part = |index| term.arg(index).with_ratios(quotient);
            (term.kind() == Kind::Ratio).then(|| quotient(part(0), part(1)))
        })
    }

    fn rewritten(self, enters: &dyn Fn(&Node) -> bool, new: &dyn Fn(Self) -> Option<Self>) -> Self {
        Rewriter { enters, new, done: FxHashMap::default() }.rewrite(self)
    }
}

impl Node {
    fn may_mention(&self, variable: &Self) -> bool {
        self.variables & variable.variables != 0 && self.newest >= variable.newest
    }
}

struct Rewriter<'a> {
    enters: &'a dyn Fn(&Node) -> bool,
    new: &'a dyn Fn(Term) -> Option<Term>,
    done: FxHashMap<Term, Term>,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, term: Term) -> Term {
        let node = term.node();
        if !(self.enters)(&node) || fault().is_some() {
            return term;
        }
        if let Some(known) = (self.new)(term).or_else(|| self.done.get(&term).copied()) {
            return known;
        }
        let result = match (node.kind, &*node.args) {
            (Kind::Sum, args) => Term::combination(
                args.iter().zip(&node.weights).map(|(&x, &n)| (self.rewrite(x), n)),
            ),
            (Kind::If, &[condition, then, otherwise]) => {
                let condition = self.rewrite(condition);
                match condition.as_number() {
                    Some(holds) => self.rewrite(if holds == 0 { otherwise } else { then }),
                    None => condition.select(self.rewrite(then), self.rewrite(otherwise)),
                }
            }
            (kind, args) => {
                Term::of(kind, &Vec::from_iter(args.iter().map(|&arg| self.rewrite(arg))))
            }
        };
        self.done.insert(term, result);
        result
    }
}
