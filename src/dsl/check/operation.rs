//! Checks arithmetic, conditions and calls of functions, and folds those of constants.

use itertools::Itertools;

use super::all;
use super::term::{Checked, Place, Scope};
use crate::diagnostic::Span;
use crate::dsl::function::Given;
use crate::dsl::syntax::{Expr, ExprKind, Name};
use crate::dsl::{Function, Sort, Term};
use crate::ir::{Attr, AttrKind};

impl Scope<'_, '_, '_> {
    /// Where a tensor is wanted, `a + b` is most likely a slip for `add(a, b)`.
    pub fn refuse_arithmetic_on_tensors(
        &mut self,
        symbol: &Name,
        operands: &[Expr],
        place: Place,
    ) -> Option<()> {
        let meant = match (symbol.text.as_str(), operands.len()) {
            ("-", 1) => "neg(a)",
            ("+", _) => "add(a, b)",
            ("-", _) => "sub(a, b)",
            ("*", _) => "mul(a, b)",
            ("/", _) => "div(a, b)",
            _ => return Some(()),
        };
        let is_tensor = |operand: &Expr| match &operand.kind {
            ExprKind::Call(callee, _) => self.head(&callee.text).is_some(),
            ExprKind::Name(name) => self.names_tensor(name, place),
            _ => false,
        };
        if !operands.iter().any(is_tensor) {
            return Some(());
        }
        let message = format!("`{}` takes numbers, not tensors", symbol.text);
        let help = format!("write `{meant}`, or `value(a)` for the number that an operand is");
        self.checker.report(self.checker.error(&symbol.span, message).help(help))
    }

    pub fn operation(&mut self, symbol: &Name, operands: &[Expr]) -> Checked {
        match (symbol.text.as_str(), operands) {
            ("and" | "or", _) => {
                let side = |side| self.expect(side, Sort::Condition, Place::Value);
                let (a, b) = all(operands.iter().map(side))?.into_iter().collect_tuple()?;
                let is_or = symbol.text == "or";
                let settled = Term::Constant(is_or.into());
                let parts = if is_or { [a, settled, b] } else { [a, b, settled] };
                let choice = Term::If(Box::new(parts));
                // The first side settles an `or` where it holds, and an `and` where it fails.
                let order = if is_or { [0, 1] } else { [1, 0] };
                self.add_branches(&choice, order.into_iter().map(|side| &operands[side].span));
                Some((choice, Sort::Condition))
            }
            ("in", [_, list]) => {
                let found = self.function(Function::named("in")?, &symbol.span, operands.iter())?;
                if let ExprKind::List(items) = &list.kind {
                    self.add_branches(&found.0, items.iter().map(|item| &item.value.span));
                }
                Some(found)
            }
            ("-", [operand]) => {
                let operand = self.expect(operand, Sort::Number, Place::Value)?;
                Some(applied(Function::named("*")?, vec![Term::Constant((-1i64).into()), operand]))
            }
            ("==" | "!=", [first, second]) => {
                let (left, sort) = self.term(first, None, Place::Value)?;
                if matches!(sort, Sort::Tensor | Sort::Results | Sort::Operator) {
                    let message = format!("cannot compare {}", sort.describe());
                    let help = match &second.kind {
                        ExprKind::Name(name) if name == "none" => {
                            "`given(x)` says whether an optional tensor is there"
                        }
                        _ => "a variable that stands twice in the pattern matches equal values",
                    };
                    return self
                        .checker
                        .report(self.checker.error(&first.span, message).help(help));
                }
                let right = self.expect(second, sort, Place::Value)?;
                // A misspelt reduction would make the comparison silently false.
                if matches!(left, Term::Variable(slot) if self.reductions.contains(&self.variables[slot].name))
                {
                    self.fits(AttrKind::ReduceOp, "op", &right, &second.span)?;
                }
                Some(applied(Function::named(&symbol.text)?, vec![left, right]))
            }
            _ => self.function(Function::named(&symbol.text)?, &symbol.span, operands.iter()),
        }
    }

    pub fn function<'e>(
        &mut self,
        function: &'static Function,
        span: &Span,
        arguments: impl ExactSizeIterator<Item = &'e Expr>,
    ) -> Checked {
        if arguments.len() != function.parameters.len() {
            return self.refuse(span, format!("expected `{}`", function.usage));
        }
        let arguments = arguments.zip(function.parameters).map(|(argument, sort)| match sort {
            Some(sort) => self.expect(argument, *sort, Place::Value),
            None if function.name == "given" => match self.term(argument, None, Place::Value)? {
                (_, Sort::Results) => self.expect(argument, Sort::Tensor, Place::Value),
                (term, _) => Some(term),
            },
            None => self.attribute(argument, Place::Value),
        });
        Some(applied(function, all(arguments)?))
    }
}

/// A call of `function`, or its value if the arguments are constants.
pub(super) fn applied(function: &'static Function, arguments: Vec<Term>) -> (Term, Sort) {
    let given =
        constants(&arguments).map(|values| values.into_iter().map(Given::Attr).collect_vec());
    let folded = given.and_then(|given| (function.evaluate)(&given));
    (folded.map_or(Term::Function(function, arguments), Term::Constant), function.result)
}

pub(super) fn constants<'a>(terms: &'a [Term]) -> Option<Vec<&'a Attr>> {
    let constant =
        |term: &'a Term| if let Term::Constant(value) = term { Some(value) } else { None };
    terms.iter().map(constant).collect()
}
