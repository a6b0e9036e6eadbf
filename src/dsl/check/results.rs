//! Checks the uses of a call that has several results: `f(x)[i]`, and a list of roots.

use super::operation::applied;
use super::term::{Checked, Place, Scope};
use crate::dsl::syntax::{Expr, ExprKind};
use crate::dsl::{Application, Declaration, Function, Head, Sort, Term};
use crate::ir::{Attr, Op};

/// The operator of a term of the sort [`Sort::Results`], if it is built in.
fn built_in(term: &Term) -> Option<Op> {
    if let Head::Op(op) = term.application()?.head { Some(op) } else { None }
}

fn picked(results: &Term, index: Term) -> Term {
    let (operands, attrs) = (vec![results.clone()], vec![("index".into(), index)]);
    Term::Apply(Application { head: Head::Op(Op::Get), operands, attrs })
}

/// The declaration and the application of any other term of that sort.
fn call_in(term: &Term) -> (&Declaration, &Application) {
    match term {
        Term::Apply(call @ Application { head: Head::Declared(declaration), .. }) => {
            (declaration, call)
        }
        _ => unreachable!("any other term with several results calls a declared operator"),
    }
}

impl Scope<'_, '_, '_> {
    /// A tensor, or each result of a call but for the written tensors that it leaves out.
    pub fn tensors(&mut self, expr: &Expr, place: Place) -> Option<Vec<Term>> {
        let (term, sort) = self.term(expr, Some(Sort::Tensor), place)?;
        if sort != Sort::Results {
            return self.of_sort(expr, (term, sort), Sort::Tensor).map(|term| vec![term]);
        }
        if let Some(op) = built_in(&term) {
            let indices = (0..op.results()).map(|index| Term::Constant(index.into()));
            return Some(indices.map(|index| picked(&term, index)).collect());
        }
        let (declaration, call) = call_in(&term);
        let given =
            (0..declaration.results()).filter(|&i| left_out(declaration, call, i).is_none());
        let results = Vec::from_iter(given.map(|index| declaration.result(call, index)));
        if results.is_empty() {
            return self.refuse(&expr.span, "this call has no result, since it writes nothing");
        }
        Some(results)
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
        // A built-in operator's results are alike enough that one rule may be about any of them.
        let is_results = |(_, sort): &&(Term, Sort)| *sort == Sort::Results;
        let op = found.as_ref().filter(is_results).and_then(|(term, _)| built_in(term));
        let position = self.expect(index, Sort::Number, op.map_or(Place::Value, |_| place));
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
        if let Some(op) = op {
            let position = position?;
            let is_within = |n: i64| (0..op.results() as i64).contains(&n);
            if matches!(&position, Term::Constant(Attr::Int(n)) if !n.as_const().is_some_and(is_within))
            {
                let message = format!("`{}` has results 0 to {}", op.name(), op.results() - 1);
                return self.refuse(&index.span, message);
            }
            return Some((picked(&term, position), Sort::Tensor));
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
