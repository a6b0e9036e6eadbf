//! Finds and expands `let`s, those of one item and those of a whole pack.
//!
//! An item's `let` sees the item's variables. A pack's sees only its own parameters, and means the
//! same wherever it is used.

use std::sync::Arc;

use itertools::Itertools;

use super::Checker;
use super::term::{Checked, Place, Scope, constant};
use crate::diagnostic::{Label, Severity, Span};
use crate::dsl::class::nameable;
use crate::dsl::syntax::{Binding, Expr, ExprKind, ItemKind, Name};
use crate::dsl::{Function, Let, Sort, Term};

/// What a parameter of a `let` stands for.
#[derive(Clone)]
pub(super) enum Value {
    Known(Term, Sort),
    /// A new variable of the pattern, which takes the sort of the place where the `let` puts it.
    Unbound(Name),
}

#[derive(Clone, Copy)]
enum Owner {
    /// The item, with the index of this `let` among its own.
    Item(usize),
    /// A loaded pack, or else the one that is being checked.
    Pack(Option<usize>),
}

pub(super) struct Found(Arc<Binding>, Owner);

pub(super) struct Expansion {
    binding: Arc<Binding>,
    values: Vec<Value>,
}

impl Checker<'_> {
    /// Adds the `let`s of the pack, each of which all its items can use.
    pub(super) fn lets(&mut self) {
        let lets = self.file.items.iter().filter_map(|item| match &item.kind {
            ItemKind::Let(binding) => Some(Let { doc: item.doc.clone(), binding: binding.clone() }),
            _ => None,
        });
        self.pack.lets = lets.collect();
        let mut faulty = vec![];
        for Let { binding, .. } in self.pack.lets.clone() {
            let (name, known) = (&binding.name, self.problems.len());
            self.define("`let`", name);
            self.distinct(binding.parameters.iter());
            if constant(&name.text).is_some() {
                self.refuse::<()>(&name.span, format!("`{}` is a constant", name.text));
            }
            if !self.is_closed(&binding, &binding.value) || self.problems.len() > known {
                faulty.push(name.text.clone());
            }
        }
        self.pack.lets.retain(|shared| !faulty.contains(&shared.binding.name.text));
        self.faulty.extend(faulty);
    }

    /// Reports each name in `expr` that `binding` cannot know, and says whether there was none.
    fn is_closed(&mut self, binding: &Binding, expr: &Expr) -> bool {
        let (name, parts): (_, Vec<&Expr>) = match &expr.kind {
            ExprKind::Name(name) => (Some((name, &expr.span, false)), vec![]),
            ExprKind::Constant(_) => (None, vec![]),
            ExprKind::List(items) => (None, items.iter().map(|item| &item.value).collect()),
            ExprKind::Call(Name { text, span }, arguments) => {
                (Some((text, span, true)), arguments.iter().map(|x| &x.value).collect())
            }
            ExprKind::Operation(_, operands) => (None, operands.iter().collect()),
            ExprKind::If(parts) => (None, parts.iter().collect()),
        };
        let is_known = name.is_none_or(|(name, span, is_called)| {
            let known = self.names_in(binding, is_called);
            if known.contains(&name.as_str()) || !is_called && constant(name).is_some() {
                return true;
            }
            let problem = match is_called {
                true => self.error(span, format!("unknown operator or function `{name}`")),
                false => self
                    .error(span, format!("`{name}` is not a parameter of `{}`", binding.name.text))
                    .note("a pack's `let` sees no variable of the rules that use it"),
            };
            self.report_unknown::<()>(name, problem.suggest(name, known));
            false
        });
        parts.into_iter().fold(is_known, |all, part| self.is_closed(binding, part) && all)
    }

    /// What the value of a pack's `let` can call, or else what it can name besides constants.
    fn names_in<'n>(&'n self, binding: &'n Binding, is_called: bool) -> Vec<&'n str> {
        let lets = self.visible().flat_map(|pack| &pack.lets).map(|shared| &shared.binding);
        let lets = lets.filter(|other| other.parameters.is_empty() != is_called);
        let lets = lets.map(|other| other.name.text.as_str());
        if !is_called {
            return lets.chain(binding.parameters.iter().map(|p| &*p.text)).chain(["_"]).collect();
        }
        let own = self.file.items.iter().filter_map(|item| match &item.kind {
            ItemKind::Operator(operator) => Some(operator.name.text.as_str()),
            _ => None,
        });
        let used = self.visible().flat_map(|pack| &pack.operators).map(|used| used.name.as_str());
        let mut known = lets.chain(own).chain(used).collect_vec();
        nameable().for_each(|op| known.push(op.name()));
        known.extend(Function::all().iter().map(|function| function.name));
        known
    }

    pub(super) fn is_faulty_let(&self, name: &str) -> bool {
        self.faulty.iter().any(|faulty| faulty == name)
            && self.defined.contains_key(&("`let`", name.to_owned()))
    }

    pub(super) fn warn_of_unused(&mut self, lets: &[Name]) {
        for name in lets {
            self.warn(&name.span, format!("`{}` is never used", name.text), None);
        }
    }
}

impl Scope<'_, '_, '_> {
    /// The `let` that `name` means here. An item's own names hide those of the pack.
    pub fn binding(&self, name: &str, is_called: bool) -> Option<Found> {
        if self.site.is_none() {
            if let Some(index) = self.bindings.iter().position(|own| own.name.text == name) {
                return Some(Found(self.bindings[index].clone(), Owner::Item(index)));
            }
            let hides = |slot: usize| !is_called || self.variables[slot].sort == Sort::Operator;
            if self.slot(name).is_some_and(hides) {
                return None;
            }
        }
        let home = self.checker.home();
        let owners =
            std::iter::once(self.checker.reading).chain(home.uses.iter().copied().map(Some));
        self.checker.visible().zip(owners).find_map(|(pack, owner)| {
            let mut lets = pack.lets.iter().map(|shared| &shared.binding);
            let found =
                lets.find(|x| x.name.text == name && x.parameters.is_empty() != is_called)?;
            Some(Found(found.clone(), Owner::Pack(owner)))
        })
    }

    /// The value of `name`, if it is a parameter of the `let` that is being expanded.
    pub fn let_parameter(&self, name: &str) -> Option<Value> {
        let Expansion { binding, values } = self.expanding.last()?;
        Some(values[binding.parameters.iter().position(|p| p.text == name)?].clone())
    }

    pub fn let_argument(&mut self, expr: &Expr, place: Place) -> Option<Value> {
        if let ExprKind::Name(text) = &expr.kind {
            if let Some(value) = self.let_parameter(text) {
                return Some(value);
            }
            let is_new = self.slot(text).is_none()
                && self.binding(text, false).is_none()
                && constant(text).is_none();
            if is_new && place == Place::Pattern && text != "_" && self.site.is_none() {
                return Some(Value::Unbound(Name { text: text.clone(), span: expr.span.clone() }));
            }
        }
        self.term(expr, Some(Sort::Tensor), place).map(|(term, sort)| Value::Known(term, sort))
    }

    /// The value of a `let` that is used at `span`.
    pub fn expand(
        &mut self,
        Found(binding, owner): Found,
        span: &Span,
        values: Vec<Value>,
        hint: Option<Sort>,
        place: Place,
    ) -> Checked {
        let Binding { name, parameters, value } = &*binding;
        if let Owner::Item(index) = owner {
            self.used_bindings[index] = true;
        }
        if self.expanding.iter().any(|open| Arc::ptr_eq(&open.binding, &binding)) {
            return self.refuse(span, format!("`{}` is defined by itself", name.text));
        }
        if values.len() != parameters.len() {
            let parameters = parameters.iter().map(|p| &p.text).join(", ");
            let usage = format!("{}({parameters})", name.text);
            return self.refuse(span, format!("expected `{}`", usage.trim_end_matches("()")));
        }
        for value in &values {
            if let Value::Known(term, _) = value {
                self.terms += term.subterms().count();
            }
        }
        let (site, reading, known) =
            (self.site.clone(), self.checker.reading, self.checker.problems.len());
        if let Owner::Pack(pack) = owner {
            (self.site, self.checker.reading) = (site.clone().or(Some(span.clone())), pack);
        }
        self.expanding.push(Expansion { binding: binding.clone(), values });
        let expanded = self.term(value, hint, place);
        self.expanding.pop();
        if site.is_none() && self.site.is_some() {
            self.blame_use(span, known);
        }
        (self.site, self.checker.reading) = (site, reading);
        expanded
    }

    /// Moves the mistakes from index `first` on to the `site` that uses a pack's `let`, since it is
    /// the arguments there that do not fit.
    fn blame_use(&mut self, site: &Span, first: usize) {
        let source = self.checker.pack.source.clone();
        let errors = self.checker.problems[first..].iter_mut();
        for problem in errors.filter(|problem| problem.severity == Severity::Error) {
            let place = &mut problem.labels[0];
            if !(Arc::ptr_eq(&place.source, &source) && site.contains(&place.span.start)) {
                place.text = "in this part of the `let`".to_owned();
                let (source, span, text) = (source.clone(), site.clone(), String::new());
                problem.labels.insert(0, Label { source, span, text });
            }
        }
    }
}
