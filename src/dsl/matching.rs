//! Finds a rule's left side in a graph or an e-graph.

use std::ops::ControlFlow::{self, Break, Continue};

use super::instantiate::Builder;
use super::{Application, Declaration, Facts, Head, Rule, Slot, Term};
use crate::ir::{Attr, AttrKind, Group, Op, Operator};

/// What rules apply to: values, each with one definition or several.
pub(crate) trait Values {
    type Id: Copy + Eq;

    fn world(&self) -> Group;
    fn nodes(&self) -> Group;
    fn facts(&self, id: Self::Id) -> Facts<'_>;
    fn definitions(&self, id: Self::Id) -> impl Iterator<Item = (&Operator, &[Self::Id])>;
    /// Every value. Only a rule with several roots asks.
    fn all(&self) -> impl Iterator<Item = Self::Id>;
    fn same(&self, a: Self::Id, b: Self::Id) -> bool {
        a == b
    }
}

/// What a variable stands for.
#[derive(Clone, Debug)]
pub(crate) enum Bound<Id> {
    Tensor(Id),
    Tensors(Vec<Id>),
    Operator(Operator),
    Attr(Attr),
}

/// A definition that an application of the left side matched.
#[derive(Clone, Debug)]
pub(crate) struct Matched<Id> {
    pub operator: Operator,
    pub operands: Vec<Id>,
    /// The earlier entry whose operand this is, and which operand; `None` for a root.
    pub user: Option<(usize, usize)>,
}

/// A place where a rule's left side fits. Its guards are yet to be tried.
#[derive(Clone, Debug)]
pub(crate) struct Match<Id> {
    pub roots: Vec<Id>,
    /// What each variable of the rule matched.
    pub bound: Vec<Option<Bound<Id>>>,
    pub definitions: Vec<Matched<Id>>,
}

impl Rule {
    /// The first `limit` matches whose first root is `root`.
    pub fn matches<V: Values>(&self, values: &V, root: V::Id, limit: usize) -> Vec<Match<V::Id>> {
        if !values.definitions(root).any(|(operator, _)| self.starts_with(operator.op())) {
            return vec![];
        }
        let bound = vec![None; self.variables.len()];
        let state = Match { roots: vec![], bound, definitions: vec![] };
        let (trail, goals, computed, found) = Default::default();
        let mut search =
            Matcher { rule: self, values, state, trail, goals, computed, found, limit };
        let _ = search.root(root);
        search.found
    }

    /// Whether the first root can be an `op`.
    pub fn starts_with(&self, op: Op) -> bool {
        matches!(&self.left[0], Term::Apply(root) if self.admits(&root.head, op))
    }

    /// Whether each application of the left side can be one of `ops`.
    pub fn may_match(&self, ops: &[Op]) -> bool {
        fn fits(rule: &Rule, pattern: &Term, ops: &[Op]) -> bool {
            pattern.application().is_none_or(|Application { head, operands, .. }| {
                ops.iter().any(|&op| rule.admits(head, op))
                    && operands.iter().all(|operand| fits(rule, operand, ops))
            })
        }
        self.left.iter().all(|root| fits(self, root, ops))
    }

    pub fn admits(&self, head: &Head, op: Op) -> bool {
        match head {
            Head::Op(wanted) => op == *wanted,
            Head::Variable(slot) => self.variables[*slot].members.contains(&op),
            Head::Declared(_) => op == Op::Call,
        }
    }
}

/// An application that must match some definition of a value.
#[derive(Clone, Copy)]
struct Goal<'a, Id> {
    pattern: &'a Application,
    value: Id,
    user: Option<(usize, usize)>,
}

/// An attribute in the graph, with what is needed to put another in the same form.
#[derive(Clone, Copy)]
struct Actual<'a> {
    value: &'a Attr,
    kind: AttrKind,
    ndim: usize,
    group: Option<&'a Group>,
}

impl Actual<'_> {
    fn equals(&self, wanted: Attr) -> bool {
        let wanted = self.kind.canonical("", wanted, self.ndim, self.group);
        wanted.is_ok_and(|wanted| wanted == *self.value)
    }
}

/// A backtracking search. Each step leaves the state as it found it.
struct Matcher<'a, V: Values> {
    rule: &'a Rule,
    values: &'a V,
    state: Match<V::Id>,
    /// The slots in the order in which they were bound.
    trail: Vec<Slot>,
    goals: Vec<Goal<'a, V::Id>>,
    /// Terms that can be compared only once all variables are bound.
    computed: Vec<(&'a Term, Actual<'a>)>,
    found: Vec<Match<V::Id>>,
    limit: usize,
}

impl<'a, V: Values> Matcher<'a, V> {
    fn root(&mut self, value: V::Id) -> ControlFlow<()> {
        let Term::Apply(pattern) = &self.rule.left[self.state.roots.len()] else {
            return Continue(());
        };
        self.state.roots.push(value);
        self.pursue(Goal { pattern, value, user: None })?;
        self.state.roots.pop();
        Continue(())
    }

    fn proceed(&mut self) -> ControlFlow<()> {
        let values = self.values;
        if let Some(goal) = self.goals.pop() {
            self.pursue(goal)?;
            self.goals.push(goal);
        } else if self.state.roots.len() < self.rule.left.len() {
            // A root that is a part of the first one is among the values that matched it.
            let operands = self.state.definitions.iter().flat_map(|matched| &matched.operands);
            let candidates: Vec<_> = match self.rule.is_in_first_root(self.state.roots.len()) {
                true => operands.copied().collect(),
                false => values.all().collect(),
            };
            for value in candidates {
                if !self.state.roots.iter().any(|&root| values.same(root, value)) {
                    self.root(value)?;
                }
            }
        } else {
            let mut builder = Builder::new(values, &self.state.bound);
            let mut computed = self.computed.iter();
            if computed.all(|(term, actual)| builder.attr(term).is_ok_and(|a| actual.equals(a))) {
                self.found.push(self.state.clone());
            }
        }
        if self.found.len() < self.limit { Continue(()) } else { Break(()) }
    }

    fn pursue(&mut self, goal: Goal<'a, V::Id>) -> ControlFlow<()> {
        let values = self.values;
        for (operator, operands) in values.definitions(goal.value) {
            if !self.rule.admits(&goal.pattern.head, operator.op()) {
                continue;
            }
            self.attempt(|search| {
                if search.head(goal.pattern, operator, operands) {
                    search.state.definitions.push(Matched {
                        operator: operator.clone(),
                        operands: operands.to_vec(),
                        user: goal.user,
                    });
                    let absent = match &goal.pattern.head {
                        Head::Declared(declaration) => declaration.absent_in(operator),
                        Head::Op(_) | Head::Variable(_) => vec![],
                    };
                    search.operands(&goal.pattern.operands, &absent, operands, 0)?;
                    search.state.definitions.pop();
                }
                Continue(())
            })?;
        }
        Continue(())
    }

    /// Runs `step` and undoes what it bound and postponed.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> ControlFlow<()>) -> ControlFlow<()> {
        let (trail, goals, computed) = (self.trail.len(), self.goals.len(), self.computed.len());
        step(self)?;
        self.trail.drain(trail..).for_each(|slot| self.state.bound[slot] = None);
        self.goals.truncate(goals);
        self.computed.truncate(computed);
        Continue(())
    }

    /// Matches `patterns` with the operands of the latest definition, from `position` on. `absent`
    /// tells the patterns that stand for optional tensors which the call leaves out.
    fn operands(
        &mut self,
        patterns: &'a [Term],
        absent: &[bool],
        operands: &'a [V::Id],
        position: usize,
    ) -> ControlFlow<()> {
        let (left, later) = (&operands[position..], absent.get(1..).unwrap_or_default());
        match (patterns, left) {
            ([], []) => self.proceed(),
            ([pattern, rest @ ..], _) if absent.first() == Some(&true) => {
                let fits = match pattern {
                    Term::Variable(slot) => self.bind(*slot, Bound::Attr(Attr::None)),
                    _ => *pattern == Term::Constant(Attr::None),
                };
                if fits { self.operands(rest, later, operands, position) } else { Continue(()) }
            }
            ([Term::Each(slot, _), rest @ ..], _) => (0..=left.len()).try_for_each(|count| {
                self.attempt(|search| {
                    match search.bind(*slot, Bound::Tensors(left[..count].to_vec())) {
                        true => search.operands(rest, later, operands, position + count),
                        false => Continue(()),
                    }
                })
            }),
            ([pattern, rest @ ..], [value, ..]) if self.operand(pattern, *value, position) => {
                self.operands(rest, later, operands, position + 1)
            }
            _ => Continue(()),
        }
    }

    fn operand(&mut self, pattern: &'a Term, value: V::Id, position: usize) -> bool {
        match pattern {
            Term::Variable(slot) if self.rule.variables[*slot].sort == super::Sort::Tensor => {
                self.bind(*slot, Bound::Tensor(value))
            }
            Term::Apply(pattern) => {
                let user = Some((self.state.definitions.len() - 1, position));
                self.goals.push(Goal { pattern, value, user });
                true
            }
            _ => self.values.facts(value).literal.is_some_and(|value| {
                self.attr(pattern, Actual { value, kind: AttrKind::Number, ndim: 0, group: None })
            }),
        }
    }

    /// Matches the operator and its attributes.
    fn head(
        &mut self,
        pattern: &'a Application,
        operator: &'a Operator,
        operands: &[V::Id],
    ) -> bool {
        let ndim = operands.first().map_or(0, |&first| self.values.facts(first).ty.shape().len());
        let group = operator.attrs().iter().find_map(Attr::as_group);
        let actual = |value, kind| Actual { value, kind, ndim, group };
        if let Head::Declared(declaration) = &pattern.head {
            return self.declared(declaration, pattern, operator, operands);
        }
        let generic = if let Head::Variable(slot) = pattern.head { Some(slot) } else { None };
        let earlier = generic.and_then(|slot| self.state.bound[slot].clone());
        if generic.is_some_and(|slot| !self.bind(slot, Bound::Operator(operator.clone()))) {
            return false;
        }
        let mut attrs = operator.op().info().attrs.iter().zip(operator.attrs());
        attrs.all(|(spec, value)| match (pattern.attr(spec.name), &earlier) {
            (Some(term), _) => self.attr(term, actual(value, spec.kind)),
            (None, Some(Bound::Operator(earlier))) => earlier.attr(spec.name) == value,
            (None, _) => generic.is_some() || spec.default.is_some_and(|usual| usual() == *value),
        })
    }

    fn declared(
        &mut self,
        declaration: &Declaration,
        pattern: &'a Application,
        call: &'a Operator,
        operands: &[V::Id],
    ) -> bool {
        let Some(arguments) = declaration.arguments_of(call) else { return false };
        let fits = declaration.parameters.iter().zip(arguments).all(|(parameter, value)| {
            match (parameter.kind, pattern.attr(&parameter.name)) {
                (None, _) => true,
                (_, Some(Term::Constant(Attr::None))) => *value == Attr::None,
                (Some(kind), Some(term)) => {
                    self.attr(term, Actual { value, kind, ndim: 0, group: None })
                }
                (Some(_), None) => parameter.default.as_ref() == Some(value),
            }
        });
        let bound = declaration.bind(arguments, operands);
        fits && Builder::new(self.values, &bound).require(declaration).is_ok()
    }

    fn attr(&mut self, pattern: &'a Term, actual: Actual<'a>) -> bool {
        match pattern {
            Term::Variable(slot) => return self.bind(*slot, Bound::Attr(actual.value.clone())),
            Term::Constant(wanted) => return actual.equals(wanted.clone()),
            Term::List(patterns) if !patterns.iter().any(|item| matches!(item, Term::Each(..))) => {
                let binds = |(pattern, item): (&Term, &Attr)| match pattern {
                    Term::Variable(slot) => self.bind(*slot, Bound::Attr(item.clone())),
                    _ => true,
                };
                let items = actual.value.as_list().filter(|items| items.len() == patterns.len());
                if !items.is_some_and(|items| patterns.iter().zip(items).all(binds)) {
                    return false;
                }
            }
            _ => {}
        }
        self.computed.push((pattern, actual));
        true
    }

    fn bind(&mut self, slot: Slot, new: Bound<V::Id>) -> bool {
        let same = |a: &V::Id, b: &V::Id| self.values.same(*a, *b);
        match (&self.state.bound[slot], &new) {
            (Some(Bound::Tensor(a)), Bound::Tensor(b)) => same(a, b),
            (Some(Bound::Tensors(a)), Bound::Tensors(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
            }
            (Some(Bound::Operator(a)), Bound::Operator(b)) => a.op() == b.op(),
            (Some(Bound::Attr(a)), Bound::Attr(b)) => a == b,
            (Some(_), _) => false,
            (None, _) => {
                self.state.bound[slot] = Some(new);
                self.trail.push(slot);
                true
            }
        }
    }
}
