//! Turns expressions into terms: resolves names and checks sorts.

use std::sync::Arc;

use itertools::Itertools;

use super::binding::{Expansion, Value};
use super::operation::constants;
use super::{Checker, all};
use crate::diagnostic::Span;
use crate::dsl::syntax::{Argument, Binding, Expr, ExprKind, Name};
use crate::dsl::{Branch, CONSTANTS, Guard, Slot, Sort, Term, Variable};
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
    pub bindings: &'a [Arc<Binding>],
    pub used_bindings: Vec<bool>,
    /// The `let`s being expanded, from the outermost.
    pub expanding: Vec<Expansion>,
    /// While a pack's `let` is expanded: where the item uses it.
    pub site: Option<Span>,
    pub branches: Vec<Branch>,
    /// Inside a `...`: the variadic variables met so far.
    unpacking: Option<Vec<Slot>>,
    pub terms: usize,
    depth: usize,
    too_large: bool,
}

impl<'a, 'c, 'p> Scope<'a, 'c, 'p> {
    pub fn new(checker: &'c mut Checker<'p>, bindings: &'a [Arc<Binding>]) -> Self {
        checker.distinct(bindings.iter().map(|binding| &binding.name));
        bindings.iter().for_each(|binding| checker.distinct(binding.parameters.iter()));
        Self {
            checker,
            variables: vec![],
            lenient: false,
            reductions: vec![],
            bindings,
            used_bindings: vec![false; bindings.len()],
            expanding: vec![],
            site: None,
            branches: vec![],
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
        self.branches.clear();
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

    /// Whether `name` is a tensor variable, or would become one as an operand at `place`.
    pub fn names_tensor(&self, name: &str, place: Place) -> bool {
        let is_free = self.binding(name, false).is_none() && constant(name).is_none();
        let is_tensor = |slot: Slot| self.variables[slot].sort == Sort::Tensor;
        is_free
            && self.expanding.is_empty()
            && self.slot(name).map_or(place == Place::Pattern, is_tensor)
    }

    pub fn local_names(&self) -> impl Iterator<Item = &str> {
        let bindings = self.bindings.iter().map(|binding| binding.name.text.as_str());
        let shared = self.checker.visible().flat_map(|pack| &pack.lets);
        let bindings = bindings.chain(shared.map(|shared| shared.binding.name.text.as_str()));
        self.variables.iter().map(|variable| variable.name.as_str()).chain(bindings)
    }

    pub fn expect(&mut self, expr: &Expr, wanted: Sort, place: Place) -> Option<Term> {
        let found = self.term(expr, Some(wanted), place)?;
        self.of_sort(expr, found, wanted)
    }

    /// The term that was found for `expr`, unless it has another sort than `wanted`.
    pub fn of_sort(
        &mut self,
        expr: &Expr,
        (term, found): (Term, Sort),
        wanted: Sort,
    ) -> Option<Term> {
        if found == wanted {
            return Some(term);
        }
        let message = format!("expected {}, found {}", wanted.describe(), found.describe());
        let problem = self.checker.error(&expr.span, message);
        let problem = match (&term, wanted, found) {
            (_, Sort::Number, Sort::Tensor) => {
                problem.help("`value(x)` is the number that the operand `x` is")
            }
            (_, Sort::Number, Sort::List) => problem.help(
                "`list[i]` is one item; `joined(a, b)`, `shifted(list, n)` and others make lists",
            ),
            (_, _, Sort::Results) => problem.help("pick one by its index, as in `f(x)[0]`"),
            (Term::Variable(slot), ..) if self.variables[*slot].span != expr.span => {
                let (first, sort) = (self.variables[*slot].span.clone(), found.describe());
                problem.label(&self.checker.pack.source, first, format!("{sort} here"))
            }
            _ => problem,
        };
        self.checker.report(problem)
    }

    /// An operand, which may also be a plain number.
    pub fn operand(&mut self, expr: &Expr, place: Place) -> Option<Term> {
        match self.term(expr, Some(Sort::Tensor), place)? {
            (term, Sort::Tensor | Sort::Number) => Some(term),
            _ => self.expect(expr, Sort::Tensor, place),
        }
    }

    /// An item of a list, a guard or an operand: it has no name, and may be unpacked with `...`.
    pub fn unnamed(
        &mut self,
        argument: &Argument,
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

    pub fn guard(&mut self, argument: &Argument, only_limits: bool) -> Option<Guard> {
        let condition = self.unnamed(argument, Some(Sort::Condition), Place::Value)?;
        let span = argument.value.span.clone();
        Some(Guard { condition, text: self.checker.one_line(&span), span, only_limits })
    }

    /// An attribute of any sort.
    pub fn attribute(&mut self, expr: &Expr, place: Place) -> Option<Term> {
        match self.term(expr, Some(Sort::Number), place)? {
            (_, sort @ (Sort::Tensor | Sort::Results | Sort::Operator)) => {
                self.refuse(&expr.span, format!("expected an attribute, found {}", sort.describe()))
            }
            (term, _) => Some(term),
        }
    }

    /// `hint` is the sort that a new variable gets.
    pub fn term(&mut self, expr: &Expr, hint: Option<Sort>, place: Place) -> Checked {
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

    fn term_within_limits(&mut self, expr: &Expr, hint: Option<Sort>, place: Place) -> Checked {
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
            ExprKind::Operation(symbol, operands) if symbol.text == "[]" => {
                self.subscript(&operands[0], &operands[1], place)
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
                if sort == Sort::Results {
                    let message = "`if` chooses one tensor, so pick a result by its index";
                    return self.refuse(&parts[1].span, message);
                }
                if place == Place::Pattern && sort == Sort::Tensor {
                    return self.refuse(&expr.span, "a choice between tensors cannot be matched");
                }
                let otherwise = self.expect(&parts[2], sort, Place::Value)?;
                let choice = Term::If(Box::new([condition?, then, otherwise]));
                self.add_branches(&choice, parts[1..].iter().map(|part| &part.span));
                Some((choice, sort))
            }
        }
    }

    fn name(&mut self, name: &Name, hint: Option<Sort>, place: Place) -> Checked {
        let text = name.text.as_str();
        match self.let_parameter(text) {
            Some(Value::Known(term, sort)) => return Some((term, sort)),
            Some(Value::Unbound(name)) => return self.variable(&name, hint, place),
            None => {}
        }
        if let Some(binding) = self.binding(text, false) {
            return self.expand(binding, &name.span, vec![], hint, place);
        }
        if let Some(constant) = constant(text) {
            return Some(constant);
        }
        // In a pack's `let` only `_` gets here, and belongs to the item that uses it.
        let span = self.site.clone().unwrap_or(name.span.clone());
        self.variable(&Name { text: text.to_owned(), span }, hint, place)
    }

    /// `name` is written in the item that is being checked.
    fn variable(&mut self, name: &Name, hint: Option<Sort>, place: Place) -> Checked {
        let reading = self.checker.reading.take();
        let found = self.own_variable(name, hint, place);
        self.checker.reading = reading;
        found
    }

    fn own_variable(&mut self, name: &Name, hint: Option<Sort>, place: Place) -> Checked {
        let text = name.text.as_str();
        let slot = match (self.slot(text), hint) {
            (Some(slot), _) => slot,
            (None, Some(Sort::Tensor)) if place == Place::Pattern && self.unpacking.is_some() => {
                self.declare(name, Sort::Tensors, vec![])?
            }
            (None, Some(sort)) if place == Place::Pattern => self.declare(name, sort, vec![])?,
            _ if self.lenient || self.checker.is_faulty_let(text) => return None,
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
}

pub(super) fn constant(name: &str) -> Checked {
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
