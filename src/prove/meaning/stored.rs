//! How a term relates to the number that a tensor stores.
//!
//! Integers wrap, but an identity of polynomials also holds modulo a power of two. So a term is
//! only congruent to an integer element, and is wrapped where anything but a polynomial sees it.

use super::tensor::{Combiner, Form};
use super::{Case, DTypeId, TensorId};
use crate::ir::{DType, Op, ReduceOp};
use crate::prove::term::{DTypeTag, Function, Kind, Term, ZERO};

impl Case<'_> {
    /// What an operator that computes in `dtype` makes of a plain number. Only u64 wraps it.
    pub(super) fn met(&self, number: Term, dtype: DTypeId) -> Term {
        let is_natural =
            number.as_number().is_some_and(|n| n >= 0) || matches!(number.kind(), Kind::Ranks(_));
        match is_natural || self.dtypes.all_are(dtype, |dtype| dtype != DType::U64) {
            true => number,
            false => Term::new(Kind::Apply(Function::Number, self.dtypes.tag(dtype)), [number]),
        }
    }

    /// The very number that `tensor` holds, given the term for its `element`.
    pub(super) fn stored(&self, tensor: TensorId, element: Term) -> Term {
        match self.is_stored(tensor) {
            true => element,
            false => self.wrapped(self.dtypes.tag(self.tensors[tensor].dtype), element),
        }
    }

    fn wrapped(&self, dtype: DTypeTag, value: Term) -> Term {
        let node = value.node();
        match (node.kind, &*node.args) {
            _ if value == ZERO || self.stored.contains(&(value, dtype)) => value,
            (Kind::If, &[condition, a, b]) if self.check_work().is_ok() => {
                condition.select(self.wrapped(dtype, a), self.wrapped(dtype, b))
            }
            _ => Term::new(Kind::Wrap(dtype), [value]),
        }
    }

    /// Whether the terms for a tensor's elements are those very numbers. A plain number is not
    /// wrapped before an operator looks at it.
    pub(super) fn is_stored(&self, id: TensorId) -> bool {
        let tensor = &self.tensors[id];
        let operands = || tensor.operands.iter().map(|operand| operand.tensor);
        let are_tensors = || operands().all(|x| self.is_number(x) == Some(false));
        self.dtypes.all_are(tensor.dtype, DType::is_float)
            || match &tensor.form {
                Form::Variable { .. } | Form::Literal(_) | Form::Iota => true,
                Form::Ranking { .. } | Form::Attention { .. } | Form::Unknown(..) => true,
                Form::Full(value) => *value == ZERO,
                Form::Pointwise(Function::Op(op), _) => match op {
                    Op::Neg | Op::Add | Op::Sub | Op::Mul | Op::Pow => false,
                    Op::Maximum | Op::Minimum | Op::And | Op::Or | Op::Xor => are_tensors(),
                    Op::Remainder => {
                        are_tensors() || self.dtypes.options(tensor.dtype) == [DType::I64]
                    }
                    Op::Where => are_tensors() && operands().all(|x| self.is_stored(x)),
                    _ => true,
                },
                Form::Pointwise(..) => true,
                Form::Reduction(op, _) => matches!(op, Op::Amax | Op::Amin),
                Form::Reduce(how, _) => {
                    !matches!(how, Combiner::Known(ReduceOp::Sum | ReduceOp::Prod))
                }
                Form::Cumsum { .. } | Form::Matmul | Form::Addmm { .. } => false,
                Form::Indexing { op: Op::IndexAdd, .. } => false,
                Form::Indexing { .. } => operands().step_by(2).all(|x| self.is_stored(x)),
                Form::Pad { value, .. } => *value == ZERO && operands().all(|x| self.is_stored(x)),
                Form::Transpose(_)
                | Form::Reshape
                | Form::Expand
                | Form::Window { .. }
                | Form::Same
                | Form::ByRank(_)
                | Form::Concat { .. }
                | Form::Gather { .. }
                | Form::Exchange { .. }
                | Form::Route { .. }
                | Form::Receive { .. } => operands().all(|x| self.is_stored(x)),
            }
    }

    /// Whether the cast `id` is to a dtype that holds every value that its operand can have.
    pub(super) fn keeps_value(&self, id: TensorId) -> bool {
        let (to, mut source) = (self.tensors[id].dtype, self.tensors[id].operands[0].tensor);
        loop {
            let tensor = &self.tensors[source];
            let passes_values_on = match tensor.form {
                _ if self.dtypes.holds(to, tensor.dtype) => return true,
                Form::Pointwise(Function::Op(Op::Cast), _) => self.keeps_value(source),
                Form::Transpose(_) | Form::Reshape | Form::Expand | Form::Window { .. } => true,
                Form::Same | Form::Gather { .. } | Form::Exchange { .. } => true,
                Form::Route { .. } | Form::Receive { .. } => true,
                _ => false,
            };
            if !passes_values_on {
                return false;
            }
            source = tensor.operands[0].tensor;
        }
    }
}
