//! Turns expressions into terms: resolves names, expands `let`s and checks sorts.

use itertools::Itertools;

use super::operation::constants;
use super::{Checker, all};
use crate::diagnostic::Span;
use crate::dsl::syntax::{Argument, Binding, Expr, ExprKind, Name};
use crate::dsl::{CONSTANTS, Slot, Sort, Term, Variable};
use crate::ir::{Attr, DType, Op, ReduceOp};

/// A rule is refused beyond this size, since nested `let`s can expand exponentially.
const MAX_TERMS: usize = 10_000;
const MAX_DEPTH: usize = 200;

/// A term with its sort, or `None` once the mistake in it has been reported.
pub(super) type Checked = Option<(Term, Sort)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// The expression is matched, so a new name in it declares a variable.
    Pattern,
    /// The expression is computed from variables that are already bound.
    Value,
}

/// The names of one rule or operator.
pub(super) struct Scope<'a, 'c, 'p> {
    pub checker: &'c mut Checker<'p>,
    pub variables: Vec<Variable>,
    /// Whether to keep quiet about unknown names.
    pub lenient: bool,
    /// The variables that stand for a collective's `op`.
    pub reductions: Vec<String>,
    bindings: &'a [Binding],
    used_bindings: Vec<bool>,
    /// The `let`s being expanded, each with the values of its parameters.
    expanding: Vec<(usize, Vec<(Term, Sort)>)>,
    /// Inside a `...`: the variadic variables met so far.
    unpacking: Option<Vec<Slot>>,
    terms: usize,
    depth: usize,
    too_large: bool,
}

impl<'a, 'c, 'p> Scope<'a, 'c, 'p> {
    pub fn new(checker: &'c mut Checker<'p>, bindings: &'a [Binding]) -> Self {
        let names = bindings.iter().map(|binding| &binding.name);
        let parameters = bindings.iter().map(|binding| binding.parameters.iter().collect_vec());
        for names in parameters.chain([names.collect()]) {
            for again in names.iter().duplicates_by(|name| &name.text) {
                let first = names.iter().find(|name| name.text == again.text).unwrap_or(again);
                let message = format!("`{}` is defined twice", again.text);
                checker.repeated::<()>(&first.span, &again.span, message);
            }
        }
        Self {
            checker,
            variables: vec![],
            lenient: false,
            reductions: vec![],
            bindings,
            used_bindings: vec![false; bindings.len()],
            expanding: vec![],
            unpacking: None,
            terms: 0,
            depth: 0,
            too_large: false,
        }
    }

    /// The variables, and the names of the `let`s that nothing used.
    pub fn finish(self) -> (Vec<Variable>, Vec<Name>) {
        let bindings = self.bindings.iter().zip(self.used_bindings);
        let unused =
            bindings.unique_by(|(binding, _)| &binding.name.text).filter(|(_, used)| !used);
        (self.variables, unused.map(|(binding, _)| binding.name.clone()).collect())
    }

    /// Prepares to check the same text again, with its named variables already declared.
    pub fn start_again(&mut self) {
        self.variables.retain(|variable| variable.name != "_");
        (self.terms, self.too_large) = (0, false);
    }

    pub fn declare(&mut self, name: &Name, sort: Sort, members: Vec<Op>) -> Option<Slot> {
        if let Some(slot) = self.slot(&name.text) {
            let message = format!("`{}` is defined twice", name.text);
            return self.checker.repeated(&self.variables[slot].span, &name.span, message);
        }
        if constant(&name.text).is_some() {
            return self.refuse(&name.span, format!("`{}` is a constant", name.text));
        }
        let Name { text, span } = name.clone();
        self.variables.push(Variable { name: text, span, sort, members });
        Some(self.variables.len() - 1)
    }

    pub fn refuse<T>(&mut self, span: &Span, message: impl Into<String>) -> Option<T> {
        self.checker.refuse(span, message)
    }

    pub fn slot(&self, name: &str) -> Option<Slot> {
        self.variables.iter().position(|variable| variable.name == name && name != "_")
    }

    pub fn binding(&self, name: &str) -> Option<usize> {
        self.bindings.iter().position(|binding| binding.name.text == name)
    }

    /// Whether `name` is a tensor variable, or would become one as an operand at `place`.
    pub fn names_tensor(&self, name: &str, place: Place) -> bool {
        let is_free = self.binding(name).is_none() && constant(name).is_none();
        let is_tensor = |slot: Slot| self.variables[slot].sort == Sort::Tensor;
        is_free
            && self.expanding.is_empty()
            && self.slot(name).map_or(place == Place::Pattern, is_tensor)
    }

    pub fn local_names(&self) -> impl Iterator<Item = &str> {
        let bindings = self.bindings.iter().map(|binding| binding.name.text.as_str());
        self.variables.iter().map(|variable| variable.name.as_str()).chain(bindings)
    }

    pub fn expect(&mut self, expr: &'a Expr, wanted: Sort, place: Place) -> Option<Term> {
        let (term, found) = self.term(expr, Some(wanted), place)?;
        if found == wanted {
            return Some(term);
        }
        let message = format!("expected {}, found {}", wanted.describe(), found.describe());
        let problem = self.checker.error(&expr.span, message);
        let problem = match (&term, wanted, found) {
            (_, Sort::Number, Sort::Tensor) => {
                problem.help("`value(x)` is the number that the operand `x` is")
            }
            (Term::Variable(slot), ..) if self.variables[*slot].span != expr.span => {
                let (first, sort) = (self.variables[*slot].span.clone(), found.describe());
                problem.label(&self.checker.pack.source, first, format!("{sort} here"))
            }
            _ => problem,
        };
        self.checker.report(problem)
    }

    /// An operand, which may also be a plain number.
    pub fn operand(&mut self, expr: &'a Expr, place: Place) -> Option<Term> {
        match self.term(expr, Some(Sort::Tensor), place)? {
            (term, Sort::Tensor | Sort::Number) => Some(term),
            _ => self.expect(expr, Sort::Tensor, place),
        }
    }

    /// An item of a list, a guard or an operand: it has no name, and may be unpacked with `...`.
    pub fn unnamed(
        &mut self,
        argument: &'a Argument,
        wanted: Option<Sort>,
        place: Place,
    ) -> Option<Term> {
        let Argument { label, value: value @ Expr { span, .. }, spread } = argument;
        if let Some(label) = label {
            return self.refuse(&label.span, "no attribute can stand here; `==` compares");
        }
        let single = |scope: &mut Self| match wanted {
            Some(Sort::Tensor) => scope.operand(value, place),
            Some(sort) => scope.expect(value, sort, place),
            None => scope.attribute(value, place),
        };
        if !spread {
            return single(self);
        }
        let outer = self.unpacking.replace(vec![]);
        let term = single(self);
        let slots = std::mem::replace(&mut self.unpacking, outer).unwrap_or_default();
        match (term?, slots.into_iter().unique().exactly_one()) {
            (term, Ok(slot)) if place == Place::Value || term == Term::Variable(slot) => {
                Some(Term::Each(slot, term.into()))
            }
            (_, Ok(_)) => self.refuse(span, "in a pattern only a variable can stand before `...`"),
            (_, Err(_)) => self.refuse(span, "`...` needs exactly one variadic variable before it"),
        }
    }

    /// An attribute of any sort.
    pub fn attribute(&mut self, expr: &'a Expr, place: Place) -> Option<Term> {
        match self.term(expr, Some(Sort::Number), place)? {
            (_, sort @ (Sort::Tensor | Sort::Operator)) => {
                self.refuse(&expr.span, format!("expected an attribute, found {}", sort.describe()))
            }
            (term, _) => Some(term),
        }
    }

    /// `hint` is the sort that a new variable gets.
    pub fn term(&mut self, expr: &'a Expr, hint: Option<Sort>, place: Place) -> Checked {
        self.terms += 1;
        if self.too_large {
            return None;
        }
        if self.terms > MAX_TERMS || self.depth > MAX_DEPTH {
            self.too_large = true;
            return self.refuse(&expr.span, "this rule is too large once its `let`s are expanded");
        }
        self.depth += 1;
        let result = self.term_within_limits(expr, hint, place);
        self.depth -= 1;
        result
    }

    fn term_within_limits(&mut self, expr: &'a Expr, hint: Option<Sort>, place: Place) -> Checked {
        match &expr.kind {
            ExprKind::Name(text) => {
                self.name(&Name { text: text.clone(), span: expr.span.clone() }, hint, place)
            }
            ExprKind::Constant(value) => {
                let sort = if value.as_text().is_some() { Sort::Text } else { Sort::Number };
                Some((Term::Constant(value.clone()), sort))
            }
            ExprKind::Call(callee, arguments) => {
                self.call(&expr.span, callee, arguments, hint, place)
            }
            ExprKind::Operation(symbol, operands) => {
                if hint == Some(Sort::Tensor) {
                    self.refuse_arithmetic_on_tensors(symbol, operands, place)?;
                }
                self.operation(symbol, operands)
            }
            ExprKind::List(items) => {
                let items = all(items.iter().map(|item| self.unnamed(item, None, place)))?;
                let folded = constants(&items)
                    .map(|items| Term::Constant(Attr::list(items.into_iter().cloned())));
                Some((folded.unwrap_or(Term::List(items)), Sort::List))
            }
            ExprKind::If(parts) => {
                let condition = self.expect(&parts[0], Sort::Condition, Place::Value);
                let (then, sort) = self.term(&parts[1], hint, Place::Value)?;
                if place == Place::Pattern && sort == Sort::Tensor {
                    return self.refuse(&expr.span, "a choice between tensors cannot be matched");
                }
                let otherwise = self.expect(&parts[2], sort, Place::Value)?;
                Some((Term::If(Box::new([condition?, then, otherwise])), sort))
            }
        }
    }

    fn name(&mut self, name: &Name, hint: Option<Sort>, place: Place) -> Checked {
        let text = name.text.as_str();
        if let Some((binding, values)) = self.expanding.last()
            && let Some(index) =
                self.bindings[*binding].parameters.iter().position(|p| p.text == text)
        {
            return Some(values[index].clone());
        }
        if let Some(binding) = self.binding(text) {
            return self.expand(binding, &name.span, vec![], hint, place);
        }
        if let Some(constant) = constant(text) {
            return Some(constant);
        }
        let slot = match (self.slot(text), hint) {
            (Some(slot), _) => slot,
            (None, Some(Sort::Tensor)) if place == Place::Pattern && self.unpacking.is_some() => {
                self.declare(name, Sort::Tensors, vec![])?
            }
            (None, Some(sort)) if place == Place::Pattern => self.declare(name, sort, vec![])?,
            _ if self.lenient => return None,
            _ => {
                let problem = self.checker.error(&name.span, format!("`{text}` is not bound"));
                let problem =
                    problem.note("a variable is bound by standing on the side that is matched");
                let problem = match ReduceOp::named(text) {
                    Some(_) => problem.help(format!("the reduction is written `\"{text}\"`")),
                    None => problem,
                };
                let known = self.local_names().chain(DType::ALL.map(DType::name)).chain(CONSTANTS);
                return self.checker.report(problem.suggest(text, known.collect_vec()));
            }
        };
        match (self.variables[slot].sort, &mut self.unpacking) {
            (Sort::Tensors, Some(slots)) => slots.push(slot),
            (Sort::Tensors, None) => {
                return self
                    .refuse(&name.span, format!("`{text}` is variadic, so `...` must follow"));
            }
            (sort, _) => return Some((Term::Variable(slot), sort)),
        }
        Some((Term::Variable(slot), Sort::Tensor))
    }

    /// The value of the `let` with index `binding`, used at `span`.
    pub fn expand(
        &mut self,
        binding: usize,
        span: &Span,
        values: Vec<(Term, Sort)>,
        hint: Option<Sort>,
        place: Place,
    ) -> Checked {
        let Binding { name, parameters, value } = &self.bindings[binding];
        self.used_bindings[binding] = true;
        if self.expanding.iter().any(|(open, _)| *open == binding) {
            return self.refuse(span, format!("`{}` is defined by itself", name.text));
        }
        if values.len() != parameters.len() {
            let parameters = parameters.iter().map(|p| &p.text).join(", ");
            let usage = format!("{}({parameters})", name.text);
            return self.refuse(span, format!("expected `{}`", usage.trim_end_matches("()")));
        }
        self.terms += values.iter().flat_map(|(term, _)| term.subterms()).count();
        self.expanding.push((binding, values));
        let expanded = self.term(value, hint, place);
        self.expanding.pop();
        expanded
    }
}

fn constant(name: &str) -> Checked {
    let (value, sort) = match name {
        "world" => return Some((Term::World, Sort::Group)),
        "nodes" => return Some((Term::Nodes, Sort::Group)),
        "true" | "false" => (Attr::Bool(name == "true"), Sort::Condition),
        "none" => (Attr::None, Sort::Number),
        "inf" => (f64::INFINITY.into(), Sort::Number),
        _ => (DType::named(name)?.into(), Sort::DType),
    };
    Some((Term::Constant(value), sort))
}
