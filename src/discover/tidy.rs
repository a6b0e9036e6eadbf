//! Writes a candidate as its author would: with its equations in the pattern, and no idle names.

use super::spell::spell;
use super::terms::{self, replaced};
use crate::dsl::{Application, Head, Rule, Term};

pub(super) fn tidy(rule: &Rule) -> Rule {
    let mut rule = rule.clone();
    while let Some(index) = rule.guards.iter().position(|x| equation(&x.condition).is_some()) {
        let condition = rule.guards.remove(index).condition;
        let Some((side, variable, value)) = equation(&condition) else { continue };
        rule = replaced(&rule, &|term| (term == side || term == variable).then(|| value.clone()));
    }
    rule.guards.retain(|guard| !is_trivial(&guard.condition));
    rule.guards = super::vocabulary::distinct(rule.guards, |guard| guard.condition.clone());
    replaced(&rule, &without_defaults)
}

/// `rule` with the only member of a class in the place of the variable that stands for it.
pub(super) fn without_lone_members(rule: &Rule) -> Rule {
    fn named(rule: &Rule, term: &Term) -> Option<Term> {
        let own = term.application()?;
        let Head::Variable(slot) = own.head else { return None };
        let &[op] = &rule.variables[slot].members[..] else { return None };
        Some(within(&Application { head: Head::Op(op), ..own.clone() }, &|x| named(rule, x)))
    }
    let plain = replaced(rule, &|term| named(rule, term));
    // A function such as `combiner` may still need the variable.
    if terms::parse(&spell(&plain)).is_some() { plain } else { rule.clone() }
}

/// If `condition` fixes a variable: its left side, that variable and the value.
pub(super) fn equation(condition: &Term) -> Option<(&Term, &Term, &Term)> {
    let Term::Function(function, sides) = condition else { return None };
    let ("==", [side, value @ (Term::Variable(_) | Term::Constant(_))]) =
        (function.name, &sides[..])
    else {
        return None;
    };
    match side {
        Term::Variable(_) if side != value => Some((side, side, value)),
        // A dimension that is counted from the end can be written as such.
        Term::Function(function, parts) if function.name == "-" => {
            matches!(parts[0], Term::Variable(_)).then_some((side, &parts[0], value))
        }
        _ => None,
    }
}

/// Whether an equation that is now in the pattern has left `condition` with nothing to ask.
fn is_trivial(condition: &Term) -> bool {
    let Term::Function(function, arguments) = condition else { return false };
    match (function.name, &arguments[..]) {
        ("==", [a, b]) if a == b => true,
        ("uniform", [Term::Constant(_), _]) => true,
        _ => condition.slots().is_empty(),
    }
}

fn without_defaults(term: &Term) -> Option<Term> {
    let mut own = term.application()?.clone();
    let specs = terms::named_op(&own)?.info().attrs;
    own.attrs.retain(|(name, value)| {
        let default = specs.iter().find(|spec| spec.name == &**name).and_then(|spec| spec.default);
        default.is_none_or(|default| *value != Term::Constant(default()))
    });
    Some(within(&own, &without_defaults))
}

/// `application` with `new` applied to its parts, and not to itself.
fn within(application: &Application, new: &dyn Fn(&Term) -> Option<Term>) -> Term {
    let mut own = application.clone();
    own.operands.iter_mut().for_each(|term| *term = term.replaced(new));
    own.attrs.iter_mut().for_each(|(_, term)| *term = term.replaced(new));
    Term::Apply(own)
}
