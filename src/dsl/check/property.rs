//! Checks the properties in the declaration of an operator.

use itertools::Itertools;

use super::all;
use super::term::{Place, Scope};
use crate::dsl::syntax::{self, Expr, Name, PropertyKind};
use crate::dsl::{Property, Slot, Sort, Term};

impl Scope<'_, '_, '_> {
    /// The property once for each of its operands. The scope's variables are the parameters.
    pub fn property(&mut self, property: &syntax::Property) -> Option<Vec<Property>> {
        let (operands, dims) = match &property.kind {
            PropertyKind::Pointwise => {
                (self.variables.iter().positions(|v| v.sort == Sort::Tensor).collect(), None)
            }
            PropertyKind::Independent(names, dims) => {
                let (operands, dims) = (self.operands(names), self.dims(dims));
                (operands?, Some(dims?))
            }
            PropertyKind::Linear(names) => (self.operands(names)?, None),
        };
        if operands.is_empty() {
            return self.refuse(&property.span, "this operator has no tensor to be pointwise in");
        }
        let of_operand = |&operand: &Slot| {
            let others = operands.iter().copied().filter(|&other| other != operand).collect();
            let (partners, dims) = match property.kind {
                PropertyKind::Pointwise => (others, Some(every_dim_from_the_end(operand))),
                PropertyKind::Independent(..) => (others, dims.clone()),
                PropertyKind::Linear(_) => (vec![], None),
            };
            let (span, text) = (property.span.clone(), self.checker.one_line(&property.span));
            Property { span, text, operand, partners, dims }
        };
        Some(operands.iter().map(of_operand).collect())
    }

    fn operands(&mut self, names: &[Name]) -> Option<Vec<Slot>> {
        let slots = names.iter().map(|Name { text, span }| {
            let tensors = self.variables.iter().filter(|variable| variable.sort == Sort::Tensor);
            let tensors = tensors.map(|variable| variable.name.as_str()).collect_vec();
            if tensors.contains(&text.as_str()) {
                return self.slot(text);
            }
            let problem = self
                .checker
                .error(span, format!("`{text}` is not a tensor of this operator"))
                .note(format!("a property names some of `{}`", tensors.join("`, `")));
            self.checker.report(problem.suggest(text, tensors))
        });
        all(slots).map(|slots| slots.into_iter().unique().collect())
    }

    /// A list of dimensions, of which one can stand alone.
    fn dims(&mut self, expr: &Expr) -> Option<Term> {
        let dims = match self.term(expr, None, Place::Value)? {
            (term, Sort::Number) => Term::List(vec![term]),
            (term, Sort::List) => term,
            _ => return self.refuse(&expr.span, "`along` takes a dimension or a list of them"),
        };
        let mut is_whole = true;
        let items = if let Term::List(items) = &dims { items } else { std::slice::from_ref(&dims) };
        for item in items {
            if let Term::Constant(value) = item {
                value.walk(&mut |x| is_whole &= x.as_int().is_some() || x.as_list().is_some());
            }
        }
        if is_whole { Some(dims) } else { self.refuse(&expr.span, "a dimension is an integer") }
    }
}

/// Broadcasting aligns the last dimensions.
fn every_dim_from_the_end(operand: Slot) -> Term {
    let ndim = Term::function("ndim", [Term::Variable(operand)]);
    let back = Term::function("*", [Term::Constant((-1i64).into()), ndim.clone()]);
    Term::function("shifted", [Term::function("range", [ndim]), back])
}
