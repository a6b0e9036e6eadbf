//! Builds the terms of candidate rules, and takes them apart.

use std::sync::Arc;

use itertools::Itertools;

use crate::diagnostic::{Result, Source};
use crate::dsl::{Application, Guard, Head, Rule, RuleSet, Sort, Term};
use crate::ir::{Attr, Class, Op};

pub(super) fn call<const N: usize>(function: &str, arguments: [&Term; N]) -> Term {
    Term::function(function, arguments.map(Term::clone))
}

pub(super) fn constant(value: impl Into<Attr>) -> Term {
    Term::Constant(value.into())
}

pub(super) fn apply(op: Op, operands: &[&Term], attrs: &[(&str, Term)]) -> Term {
    Term::Apply(Application {
        head: Head::Op(op),
        operands: operands.iter().copied().cloned().collect(),
        attrs: attrs.iter().map(|(name, term)| ((*name).into(), term.clone())).collect(),
    })
}

pub(super) fn guard(condition: Term, only_limits: bool) -> Guard {
    Guard { condition, span: 0..0, text: String::new(), only_limits }
}

/// The applications that compute `term`, each before its operands. Those in attributes do not.
pub(super) fn applications(term: &Term) -> Vec<&Application> {
    match term {
        Term::Apply(own) => {
            std::iter::once(own).chain(own.operands.iter().flat_map(applications)).collect()
        }
        Term::If(parts) => applications(&parts[2]),
        _ => vec![],
    }
}

/// The built-in operator that `application` names, unless a variable stands for it.
pub(super) fn named_op(application: &Application) -> Option<Op> {
    if let Head::Op(op) = application.head { Some(op) } else { None }
}

/// The built-in operators that `application`, which is a part of `rule`, can be.
pub(super) fn members<'a>(rule: &'a Rule, application: &'a Application) -> &'a [Op] {
    match &application.head {
        Head::Op(op) => std::slice::from_ref(op),
        Head::Variable(slot) => &rule.variables[*slot].members,
        Head::Declared(_) => &[],
    }
}

pub(super) fn communicates(application: &Application) -> bool {
    named_op(application).is_some_and(|op| op.is(Class::Collective))
}

/// Whether `application` has nothing to do with groups.
pub(super) fn is_local(application: &Application) -> bool {
    !communicates(application) && named_op(application) != Some(Op::Shard)
}

/// The variables of `rule` that have this sort, in the order in which its left side shows them.
pub(super) fn variables(rule: &Rule, sort: Sort) -> Vec<Term> {
    let slots = rule.left[0].slots().into_iter().unique();
    slots.filter(|&slot| rule.variables[slot].sort == sort).map(Term::Variable).collect()
}

/// `rule` with each outermost term for which `new` gives another replaced, wherever it stands.
pub(super) fn replaced(rule: &Rule, new: &dyn Fn(&Term) -> Option<Term>) -> Rule {
    let all = |terms: &[Term]| terms.iter().map(|term| term.replaced(new)).collect();
    let guards = rule.guards.iter().map(|old| guard(old.condition.replaced(new), old.only_limits));
    Rule {
        left: all(&rule.left),
        right: all(&rule.right),
        guards: guards.collect(),
        ..rule.clone()
    }
}

/// A rule set with one pack, which is this text.
pub(super) fn load(name: &str, text: &str) -> Result<RuleSet> {
    let source = Source::new(format!("{name}.rules"), text);
    RuleSet::load(&|_| Ok(source.clone()), &[source.name.as_str().into()], false)
}

/// The rule in `text`, unless the language refuses it.
pub(super) fn parse(text: &str) -> Option<Arc<Rule>> {
    load("candidate", text).ok()?.rules().next().cloned()
}
