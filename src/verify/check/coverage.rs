//! Keeps track of which branches and alternatives of a rule its instances have reached.

use super::instance::{Instance, on_machines};
use crate::dsl::{Branch, Rule, Term};
use crate::ir::Attr;

/// The branches that no instance has reached yet, each with a condition that holds where one does.
/// A `let` that is used twice gives a branch two entries, and either will do.
pub(super) struct Coverage<'a>(Vec<(&'a Branch, Term)>);

impl<'a> Coverage<'a> {
    pub fn of(rule: &'a Rule) -> Self {
        let sides = rule.left.iter().chain(&rule.right).map(|term| (term, None));
        let guards = rule.guards.iter().map(|guard| (&guard.condition, Some(true)));
        Self(sides.chain(guards).flat_map(|(term, wanted)| goals(rule, term, wanted)).collect())
    }

    pub fn is_complete(&self) -> bool {
        self.0.is_empty()
    }

    /// The first branch that the rule may not leave untested.
    pub fn missing(&self) -> Option<&'a Branch> {
        self.0.iter().map(|&(branch, _)| branch).find(|branch| branch.is_required)
    }

    /// The branches that `instance` is the first to reach.
    pub fn new_in(&self, instance: &Instance) -> Vec<&'a Branch> {
        let holds = |condition: &Term| {
            let condition = on_machines(condition, &instance.machines);
            condition.attr_in(&instance.whole, &instance.found.bound) == Ok(true.into())
        };
        self.0.iter().filter(|(_, condition)| holds(condition)).map(|&(branch, _)| branch).collect()
    }

    pub fn mark(&mut self, reached: &[&Branch]) {
        self.0.retain(|(branch, _)| !reached.iter().any(|other| other.is_same_text(branch)));
    }
}

/// The branches within `term`. If it is a condition, only those that give it the value `wanted`.
fn goals<'a>(rule: &'a Rule, term: &Term, wanted: Option<bool>) -> Vec<(&'a Branch, Term)> {
    let written = |arm: usize, condition: Term| {
        let branch = rule.branches.iter().find(|x| x.arm == arm && x.choice == *term);
        branch.map(|branch| (branch, condition))
    };
    let within = |terms: &mut dyn Iterator<Item = &Term>| {
        terms.flat_map(|term| goals(rule, term, None)).collect()
    };
    match term {
        Term::If(parts) => {
            let [condition, then, otherwise] = &**parts;
            let has_outcome = |term: &Term| wanted.map_or(constant(true), |value| is(term, value));
            let mut found = vec![];
            for (arm, (taken, outcome)) in
                [(true, then), (false, otherwise)].into_iter().enumerate()
            {
                let is_ruled_out = wanted.is_some_and(|value| *outcome == constant(!value));
                if is_ruled_out || *condition == constant(!taken) {
                    continue;
                }
                // A failed condition of a plain `if` has no alternatives that the rule relies on.
                let sides = match taken || wanted.is_some_and(|value| *outcome == constant(value)) {
                    true => goals(rule, condition, Some(taken)),
                    false => vec![],
                };
                let own = written(arm, has_outcome(outcome));
                let inner = own.into_iter().chain(goals(rule, outcome, wanted));
                let taking = |(branch, goal)| (branch, both(is(condition, taken), goal));
                found.extend(sides.into_iter().chain(inner.map(taking)));
            }
            found
        }
        Term::Function(function, arguments) => match (function.name, &arguments[..], wanted) {
            ("not", [condition], _) => goals(rule, condition, wanted.map(|value| !value)),
            ("in", [item, Term::Constant(Attr::List(items))], Some(true)) => {
                let equals =
                    |x: &Attr| Term::function("==", [item.clone(), Term::Constant(x.clone())]);
                items.iter().enumerate().filter_map(|(arm, x)| written(arm, equals(x))).collect()
            }
            _ => within(&mut arguments.iter()),
        },
        Term::Each(slot, each) => {
            let for_some = |(branch, goal): (_, Term)| {
                let all = Term::List(vec![Term::Each(*slot, goal.into())]);
                (branch, Term::function("in", [constant(true), all]))
            };
            goals(rule, each, wanted).into_iter().map(for_some).collect()
        }
        Term::List(items) => within(&mut items.iter()),
        Term::Apply(call) => within(&mut call.arguments()),
        Term::Variable(_) | Term::Constant(_) | Term::World | Term::Nodes => vec![],
    }
}

fn constant(value: bool) -> Term {
    Term::Constant(value.into())
}

fn is(condition: &Term, value: bool) -> Term {
    if value { condition.clone() } else { Term::function("not", [condition.clone()]) }
}

fn both(first: Term, second: Term) -> Term {
    Term::If([first, second, constant(false)].into())
}
