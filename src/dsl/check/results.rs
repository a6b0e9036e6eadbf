//! Checks the uses of a call that has several results: `f(x)[i]`, and a list of roots.

use super::operation::applied;
use super::term::{Checked, Place, Scope};
use crate::dsl::syntax::{Expr, ExprKind};
use crate::dsl::{Application, Declaration, Function, Head, Sort, Term};
use crate::ir::Attr;

/// The declaration and the application of a term of the sort [`Sort::Results`].
fn call_in(term: &Term) -> (&Declaration, &Application) {
    match term {
        Term::Apply(call @ Application { head: Head::Declared(declaration), .. }) => {
            (declaration, call)
        }
        _ => unreachable!("only a call of a declared operator has several results"),
    }
}

impl Scope<'_, '_, '_> {
    /// A tensor, or each result of a call but for the written tensors that it leaves out.
    pub fn tensors(&mut self, expr: &Expr, place: Place) -> Option<Vec<Term>> {
        let (term, sort) = self.term(expr, Some(Sort::Tensor), place)?;
        if sort != Sort::Results {
            return self.of_sort(expr, (term, sort), Sort::Tensor).map(|term| vec![term]);
        }
        let (declaration, call) = call_in(&term);
        let given =
            (0..declaration.results()).filter(|&i| left_out(declaration, call, i).is_none());
        Some(given.map(|index| declaration.result(call, index)).collect())
    }

    /// An item of a list, or a result of a call.
    pub fn subscript(&mut self, whole: &Expr, index: &Expr, place: Place) -> Checked {
        // Only a call can be matched. A list is computed once the variables are bound.
        let may_match = match &whole.kind {
            ExprKind::Call(..) => true,
            ExprKind::Name(name) => self.binding(name, false).is_some(),
            _ => false,
        };
        let found =
            self.term(whole, Some(Sort::List), if may_match { place } else { Place::Value });
        let position = self.expect(index, Sort::Number, Place::Value);
        let (term, sort) = found?;
        if sort == Sort::Tensor {
            let problem =
                self.checker.error(&whole.span, "this is one tensor, so it takes no index");
            let help = "`[i]` picks from a list or from several results; `slice` cuts a tensor";
            return self.checker.report(problem.help(help));
        }
        if sort != Sort::Results {
            let list = self.of_sort(whole, (term, sort), Sort::List)?;
            return Some(applied(Function::named("[]")?, vec![list, position?]));
        }
        let (declaration, call) = call_in(&term);
        let (name, count) = (&declaration.name, declaration.results());
        let constant =
            if let Term::Constant(Attr::Int(n)) = position? { n.as_const() } else { None };
        let Some(picked) = constant.and_then(|n| usize::try_from(n).ok()).filter(|&n| n < count)
        else {
            let message =
                format!("a result of `{name}` is picked by a constant from 0 to {}", count - 1);
            let note = "the tensors that an operator returns come first, then those that it writes";
            return self.checker.report(self.checker.error(&index.span, message).note(note));
        };
        if let Some(parameter) = left_out(declaration, call, picked) {
            let message = format!("this result is `{parameter}`, which the call leaves out");
            return self.refuse(&index.span, message);
        }
        Some((declaration.result(call, picked), Sort::Tensor))
    }
}

/// The name of the written parameter that is the result `index`, if `call` gives it no tensor.
fn left_out<'a>(declaration: &'a Declaration, call: &Application, index: usize) -> Option<&'a str> {
    let mut written = declaration.tensors().zip(&call.operands).filter(|((_, p), _)| p.is_written);
    let ((_, parameter), operand) = written.nth(index.checked_sub(declaration.returns)?)?;
    (*operand == Term::Constant(Attr::None)).then_some(&parameter.name)
}
