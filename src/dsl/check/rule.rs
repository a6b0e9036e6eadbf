//! Checks a rule.

use std::ops::Bound::Unbounded;

use itertools::Itertools;

use super::growth::growing_variable;
use super::term::{Place, Scope};
use super::{Checker, all};
use crate::diagnostic::Span;
use crate::dsl::syntax::{self, Expr};
use crate::dsl::{Basis, Head, Numerics, Rule, Sort, Stage, Term};

impl Checker<'_> {
    pub(super) fn rule(&mut self, rule: &syntax::Rule, doc: &str) {
        self.define("rule", &rule.name);
        let numerics = self.promise(rule);
        let known = Stage::ALL.map(|stage| (stage.name(), stage));
        let named = rule.stage.chunks(1).filter_map(|name| self.choice("stage", name, &known));
        let stages = Vec::from_iter(named.chain(rule.stage.is_empty().then_some(Stage::Algebra)));
        self.once("trusted", rule.trust.iter().map(|(span, _)| span));
        for reversed in [false, true].into_iter().take(if rule.two_way { 2 } else { 1 }) {
            let known = self.problems.len();
            let checked = self.direction(rule, doc, numerics, &stages, reversed);
            for problem in self.problems[known..].iter_mut().filter(|_| reversed) {
                problem.notes.push("`<=>` also rewrites from right to left".to_owned());
            }
            // A mistake in one direction would be reported again, in other words, for the other.
            let Some(checked) = checked else { return };
            checked.into_iter().for_each(|part| self.add_rule(part));
        }
    }

    /// The rule's numerics class, which a `tolerance` makes `aggressive`.
    fn promise(&mut self, rule: &syntax::Rule) -> Numerics {
        let numerics = self.numerics(&rule.numerics);
        self.once("tolerance", rule.tolerance.iter().map(|expr| &expr.span));
        let Some(tolerance) = rule.tolerance.first() else { return numerics };
        if let Some(stated) = rule.numerics.first().filter(|_| numerics != Numerics::Aggressive) {
            let problem = self
                .error(&stated.span, "a rule with a `tolerance` is lossy, and so `aggressive`")
                .label(&self.pack.source, tolerance.span.clone(), "its tolerance")
                .help("leave out `numerics`");
            self.problems.push(problem);
        }
        Numerics::Aggressive
    }

    fn direction(
        &mut self,
        rule: &syntax::Rule,
        doc: &str,
        numerics: Numerics,
        stages: &[Stage],
        reversed: bool,
    ) -> Option<Vec<Rule>> {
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
        from.iter().for_each(|root| drop(scope.tensors(root, Place::Pattern)));
        scope.checker.problems.truncate(known);
        scope.start_again();

        let left = all(from.iter().map(|root| scope.roots(root))).map(|roots| roots.concat());
        // A faulty left side binds too little, which would make every other variable look unbound.
        scope.lenient = left.is_none();
        let right = all(to.iter().map(|root| scope.tensors(root, Place::Value)));
        let conditions =
            rule.guards.iter().map(|g| (g, false)).chain(rule.limits.iter().map(|g| (g, true)));
        let guards = all(conditions.map(|(guard, only_limits)| scope.guard(guard, only_limits)));
        let tolerance = all(rule.tolerance.iter().map(|expr| scope.tolerance(expr)));
        let branches = std::mem::take(&mut scope.branches);
        let (variables, unused_bindings) = scope.finish();

        let ((left, spans), right): ((Vec<_>, Vec<_>), _) =
            (left?.into_iter().unzip(), right?.concat());
        if left.len() != right.len() {
            let (left, right) = (left.len(), right.len());
            let message = format!("the sides must have as many roots, but have {left} and {right}");
            let mut problem = self.error(&rule.name.span, message);
            if (left, right) != (from.len(), to.len()) {
                problem = problem.help("a call is a root for each result; `f(x)[0]` is only one");
            }
            return self.report(problem);
        }
        let tolerance = tolerance?.first().copied();
        let checked = Rule {
            name: rule.name.text.clone(),
            doc: doc.to_owned(),
            source: self.pack.source.clone(),
            span: rule.name.span.clone(),
            variables,
            left,
            right,
            guards: guards?,
            branches,
            numerics,
            floats: (Unbounded, Unbounded),
            is_irreversible: rule.is_irreversible,
            stages: stages.to_vec(),
            reversed,
            basis: if rule.trust.is_empty() { Basis::Checked } else { Basis::Trusted },
            assumption: assumption(rule, tolerance),
            tolerance,
        };
        self.warn_of_unused(&unused_bindings);
        self.warn_of_lossy_calls(&checked);
        self.variables(&checked)?;
        self.connected(&checked, &spans)?;
        if checked.left == checked.right {
            return self.refuse(&rule.name.span, "the two sides are the same");
        }
        // Each result of one call is rewritten alone, since a graph may use only some of them.
        let parts = match from.len() {
            1 => (checked.left.iter().zip(&checked.right))
                .map(|(a, b)| Rule {
                    left: vec![a.clone()],
                    right: vec![b.clone()],
                    ..checked.clone()
                })
                .collect(),
            _ => vec![checked.clone()],
        };
        if let Some(slot) = parts.iter().find_map(growing_variable) {
            let name = &checked.variables[slot].name;
            let problem = self
                .error(&to[0].span, "this side grows without bound")
                .note(format!("the rule matches it again, with a larger `{name}` each time"))
                .help(format!("match more around `{name}`, or add a `limit` that it will fail"));
            return self.report(problem);
        }
        Some(parts)
    }

    /// The checker runs an operator as its definition, so it cannot see what the operator loses.
    fn warn_of_lossy_calls(&mut self, rule: &Rule) {
        let lossy = |side: &[Term]| {
            let calls = side.iter().flat_map(Term::subterms).filter_map(Term::application);
            let names = calls.filter_map(|call| match &call.head {
                Head::Declared(x) if x.numerics == Numerics::Aggressive => Some(x.name.clone()),
                _ => None,
            });
            names.collect_vec()
        };
        let (old, new) = (lossy(&rule.left), lossy(&rule.right));
        let brought = new.iter().find(|name| !old.contains(name));
        if let Some(name) = brought.filter(|_| rule.numerics < Numerics::Aggressive) {
            let message = format!("this rule brings in `{name}`, which is `aggressive`");
            self.warn(&rule.span, message, Some("give the rule `numerics aggressive`".to_owned()));
        }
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
    fn connected(&mut self, rule: &Rule, written: &[Span]) -> Option<()> {
        let tensors = |root: &Term| {
            let slots = root.bound_slots().into_iter();
            slots.filter(|&slot| rule.variables[slot].sort == Sort::Tensor).collect_vec()
        };
        let mut seen = tensors(rule.left.first()?);
        for (root, span) in rule.left.iter().zip(written).skip(1) {
            if !tensors(root).iter().any(|slot| seen.contains(slot)) {
                return self.refuse(span, "this root shares no tensor with those before it");
            }
            seen.extend(tensors(root));
        }
        Some(())
    }
}

/// What a plan that uses `rule` tells its reader.
fn assumption(rule: &syntax::Rule, tolerance: Option<f64>) -> Option<String> {
    let trust = rule.trust.first().map(|(_, reason)| match reason {
        Some(reason) => format!("is taken on trust ({})", reason.text),
        None => "is taken on trust".to_owned(),
    });
    let loss = tolerance.map(|error| format!("may add a relative error of {error} at each use"));
    let said = trust.into_iter().chain(loss).join(", and ");
    (!said.is_empty()).then(|| format!("rule `{}` {said}", rule.name.text))
}

impl Scope<'_, '_, '_> {
    /// The roots that one expression of the matched side stands for, each with its place.
    fn roots(&mut self, root: &Expr) -> Option<Vec<(Term, Span)>> {
        let terms = self.tensors(root, Place::Pattern)?;
        if terms.iter().any(|term| term.application().is_none()) {
            return self.refuse(&root.span, "the side that is matched must start with an operator");
        }
        Some(terms.into_iter().map(|term| (term, root.span.clone())).collect())
    }

    fn tolerance(&mut self, expr: &Expr) -> Option<f64> {
        let stated = match self.expect(expr, Sort::Number, Place::Value)? {
            Term::Constant(value) => value.to_real().map(|real| real.at(0)),
            _ => None,
        };
        stated.filter(|&error| 0.0 < error && error < 1.0).or_else(|| {
            let problem =
                self.checker.error(&expr.span, "a tolerance is a constant between 0 and 1");
            self.checker.report(problem.help("it is a relative error, such as `0.01` for 1%"))
        })
    }
}
