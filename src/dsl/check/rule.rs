//! Checks a rule.

use std::ops::Bound::Unbounded;

use itertools::Itertools;

use super::growth::growing_variable;
use super::term::{Place, Scope};
use super::{Checker, all};
use crate::dsl::syntax::{self, Expr};
use crate::dsl::{Guard, Numerics, Rule, Sort, Stage, Term};

impl Checker<'_> {
    pub(super) fn rule(&mut self, rule: &syntax::Rule, doc: &str) {
        self.define("rule", &rule.name);
        let numerics = self.numerics(&rule.numerics);
        let known = Stage::ALL.map(|stage| (stage.name(), stage));
        let named = rule.stage.chunks(1).filter_map(|name| self.choice("stage", name, &known));
        let stages = Vec::from_iter(named.chain(rule.stage.is_empty().then_some(Stage::Algebra)));
        if rule.left.len() != rule.right.len() {
            let (left, right) = (rule.left.len(), rule.right.len());
            let message = format!("the sides must have as many roots, but have {left} and {right}");
            self.problems.push(self.error(&rule.name.span, message));
        }
        for reversed in [false, true].into_iter().take(if rule.two_way { 2 } else { 1 }) {
            let known = self.problems.len();
            let checked = self.direction(rule, doc, numerics, &stages, reversed);
            for problem in self.problems[known..].iter_mut().filter(|_| reversed) {
                problem.notes.push("`<=>` also rewrites from right to left".to_owned());
            }
            // A mistake in one direction would be reported again, in other words, for the other.
            let Some(checked) = checked else { return };
            self.add_rule(checked);
        }
    }

    fn direction(
        &mut self,
        rule: &syntax::Rule,
        doc: &str,
        numerics: Numerics,
        stages: &[Stage],
        reversed: bool,
    ) -> Option<Rule> {
        let (from, to) =
            if reversed { (&rule.right, &rule.left) } else { (&rule.left, &rule.right) };
        let mut scope = Scope::new(self, &rule.bindings);
        let generics = rule.generics.iter().map(|(name, members)| {
            let members = scope.checker.members(members);
            scope.declare(name, Sort::Operator, members.clone().unwrap_or_default()).and(members)
        });
        all(generics)?;
        // A first pass declares the variables, so that a pattern may compute from a later one.
        let known = scope.checker.problems.len();
        from.iter().for_each(|root| drop(scope.expect(root, Sort::Tensor, Place::Pattern)));
        scope.checker.problems.truncate(known);
        scope.start_again();

        let left = all(from.iter().map(|root| scope.root(root)));
        // A faulty left side binds too little, which would make every other variable look unbound.
        scope.lenient = left.is_none();
        let right = all(to.iter().map(|root| scope.expect(root, Sort::Tensor, Place::Value)));
        let conditions =
            rule.guards.iter().map(|g| (g, false)).chain(rule.limits.iter().map(|g| (g, true)));
        let guards = all(conditions.map(|(argument, only_limits)| {
            let condition = scope.unnamed(argument, Some(Sort::Condition), Place::Value)?;
            Some(Guard { condition, span: argument.value.span.clone(), only_limits })
        }));
        let (variables, unused_bindings) = scope.finish();
        let checked = Rule {
            name: rule.name.text.clone(),
            doc: doc.to_owned(),
            source: self.pack.source.clone(),
            span: rule.name.span.clone(),
            variables,
            left: left?,
            right: right?,
            guards: guards?,
            numerics,
            floats: (Unbounded, Unbounded),
            is_irreversible: rule.is_irreversible,
            stages: stages.to_vec(),
            reversed,
            is_definition: false,
        };
        for name in unused_bindings {
            self.warn(&name.span, format!("`{}` is never used", name.text), None);
        }
        self.variables(&checked)?;
        self.connected(&checked, from)?;
        if checked.left == checked.right {
            return self.refuse(&rule.name.span, "the two sides are the same");
        }
        if let Some(slot) = growing_variable(&checked) {
            let name = &checked.variables[slot].name;
            let problem = self
                .error(&to[0].span, "this side grows without bound")
                .note(format!("the rule matches it again, with a larger `{name}` each time"))
                .help(format!("match more around `{name}`, or add a `limit` that it will fail"));
            return self.report(problem);
        }
        (checked.left.len() == checked.right.len()).then_some(checked)
    }

    /// Every variable must be bound, and should be used.
    fn variables(&mut self, rule: &Rule) -> Option<()> {
        let bound = rule.left.iter().flat_map(Term::bound_slots).collect_vec();
        let conditions = rule.guards.iter().map(|guard| &guard.condition);
        let uses =
            rule.left.iter().chain(&rule.right).chain(conditions).flat_map(Term::slots).counts();
        let checked = rule.variables.iter().enumerate().map(|(slot, variable)| {
            let name = &variable.name;
            if !bound.contains(&slot) {
                let message = format!("`{name}` does not occur on the side that is matched");
                return self.refuse(&variable.span, message);
            }
            if uses[&slot] == 1 && variable.sort != Sort::Operator && !name.starts_with('_') {
                let help = "write `_` for a value that does not matter".to_owned();
                self.warn(&variable.span, format!("`{name}` is never used"), Some(help));
            }
            Some(())
        });
        all(checked).map(drop)
    }

    /// Unrelated roots would match in every combination.
    fn connected(&mut self, rule: &Rule, written: &[Expr]) -> Option<()> {
        let tensors = |root: &Term| {
            let slots = root.bound_slots().into_iter();
            slots.filter(|&slot| rule.variables[slot].sort == Sort::Tensor).collect_vec()
        };
        let mut seen = tensors(rule.left.first()?);
        for (root, Expr { span, .. }) in rule.left.iter().zip(written).skip(1) {
            if !tensors(root).iter().any(|slot| seen.contains(slot)) {
                return self.refuse(span, "this root shares no tensor with those before it");
            }
            seen.extend(tensors(root));
        }
        Some(())
    }
}

impl<'a> Scope<'a, '_, '_> {
    fn root(&mut self, root: &'a Expr) -> Option<Term> {
        match self.expect(root, Sort::Tensor, Place::Pattern)? {
            term @ Term::Apply(_) => Some(term),
            _ => self.refuse(&root.span, "the side that is matched must start with an operator"),
        }
    }
}
