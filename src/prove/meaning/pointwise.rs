//! The types and the values of pointwise operators.
//!
//! Integers wrap, but an identity of polynomials also holds modulo a power of two. So a term is only
//! congruent to an integer element, and is wrapped where anything but a polynomial looks at it.

use itertools::Itertools;

use super::tensor::{Combiner, Form};
use super::typing::Call;
use super::{Case, DTypeId, Halt, List, Meant, Operand, TensorId};
use crate::dsl::Slot;
use crate::ir::{Attr, DType, Op, Operator, ReduceOp, TensorType, Type};
use crate::prove::term::{DTypeTag, Function, Kind, Monoid, ONE, Term, ZERO};

/// Higher powers are left to the unknown function `pow`.
const MAX_EXPONENT: i128 = 4;

fn compares(op: Op) -> bool {
    matches!(op, Op::Eq | Op::Ne | Op::Lt | Op::Le | Op::Gt | Op::Ge)
}

/// Whether the operator's own type rule lets it compute in `dtype`.
fn computes_in(op: Op, dtype: DType) -> bool {
    static ALLOWED: std::sync::LazyLock<Vec<Vec<DType>>> = std::sync::LazyLock::new(|| {
        let allowed = |op: Op| {
            let fits = |&dtype: &DType| {
                let scalar = Type::from(TensorType::new(dtype, []));
                (1..=2).any(|count| {
                    Operator::new(op, &[] as &[(&str, Attr)], &vec![&scalar; count]).is_ok()
                })
            };
            DType::ALL.into_iter().filter(fits).collect()
        };
        let is_plain =
            |op: Op| op.is(crate::ir::Class::Pointwise) && op != Op::Cast && op != Op::Where;
        Op::ALL
            .iter()
            .map(|&op| if is_plain(op) { allowed(op) } else { DType::ALL.into() })
            .collect()
    });
    ALLOWED[op as usize].contains(&dtype)
}

/// The number whose square root `root` is, if that is plainly never negative.
fn radicand(root: Term) -> Option<Term> {
    fn is_natural(term: Term) -> bool {
        match term.kind() {
            Kind::Fold(Monoid::Sum) => is_natural(term.arg(0).at(Term::variable())),
            Kind::Product => term.factors().into_iter().dedup_with_count().all(|(n, _)| n % 2 == 0),
            _ => false,
        }
    }
    let is_root = matches!(root.kind(), Kind::Apply(Function::Op(Op::Sqrt), _));
    Some(root.arg(0)).filter(|&square| is_root && is_natural(square))
}

impl Case<'_> {
    pub(super) fn pointwise(
        &mut self,
        ops: &[Op],
        slot: Option<Slot>,
        call: Call,
        operands: &[Operand],
    ) -> Meant<TensorId> {
        let mut values = operands;
        if let (Op::Where, [condition, rest @ ..]) = (call.op, operands) {
            self.know_is_number(condition.tensor, false)?;
            self.dtypes.restrict(self.tensors[condition.tensor].dtype, |x| x == DType::Bool)?;
            values = rest;
        }
        let computed = self.common_dtype(values)?;
        self.dtypes.restrict(computed, |dtype| ops.iter().any(|&op| computes_in(op, dtype)))?;
        let is_unknown = ops.len() > 1 || (self.merges_members && call.op == Op::Where);
        let function =
            slot.filter(|_| is_unknown).map_or(Function::Op(call.op), Function::Variable);
        let dtype = match call.op {
            _ if ops.len() > 1 && ops.iter().any(|&op| compares(op) || op == Op::Cast) => {
                let earlier =
                    self.tensors.iter().find(|x| x.form == Form::Pointwise(function, computed));
                earlier.map(|x| x.dtype).unwrap_or_else(|| self.dtypes.one_of(&DType::ALL))
            }
            Op::Cast => call.attr("dtype").dtype()?,
            op if compares(op) => self.dtypes.one_of(&[DType::Bool]),
            _ => computed,
        };
        // A variable is the likelier to be the one that broadcasts, so it is tested last.
        let is_variable =
            |x: &&Operand| matches!(self.tensors[x.tensor].form, Form::Variable { .. });
        let shapes = operands
            .iter()
            .sorted_by_key(is_variable)
            .map(|x| self.tensors[x.tensor].shape.clone());
        let mut shapes = shapes.collect_vec().into_iter();
        let shape =
            shapes.try_fold(List::written(vec![]), |all, own| self.broadcast(&all, &own, ONE))?;
        Ok(self.add(Form::Pointwise(function, computed), operands, dtype, shape))
    }

    /// The dtype of those of `operands` that are tensors.
    ///
    /// A variable that may be a plain number is given the dtype that it meets first. That says
    /// nothing of the others, until it meets another dtype.
    fn common_dtype(&mut self, operands: &[Operand]) -> Meant<DTypeId> {
        let tensors = operands.iter().map(|operand| operand.tensor).unique();
        let tensors = tensors.filter(|&id| self.is_number(id) != Some(true));
        let mut tensors = tensors.sorted_by_key(|&id| self.is_number(id).is_none()).collect_vec();
        if let [only] = tensors[..] {
            self.know_is_number(only, false)?;
        }
        let has_dtype = |case: &Self, id: TensorId| {
            !matches!(
                case.tensors[id].form,
                Form::Variable { is_number: None, has_dtype: false, .. }
            )
        };
        tensors.sort_by_key(|&id| !has_dtype(self, id));
        let mut common: Option<DTypeId> = None;
        for id in tensors {
            let dtype = self.tensors[id].dtype;
            let agrees =
                common.is_some_and(|common| self.dtypes.tag(common) == self.dtypes.tag(dtype));
            if has_dtype(self, id) && !agrees && self.choose_is_number(id)? {
                continue;
            }
            self.dtypes.unify(*common.get_or_insert(dtype), dtype)?;
            if let Form::Variable { has_dtype, .. } = &mut self.tensors[id].form {
                *has_dtype = true;
            }
        }
        common.ok_or(Halt::Impossible)
    }

    /// The value of the pointwise tensor `id`, from the `elements` of its operands.
    pub(super) fn pointwise_value(&mut self, id: TensorId, elements: &[Term]) -> Term {
        let tensor = &self.tensors[id];
        let Form::Pointwise(function, computed) = tensor.form else { return ZERO };
        let stored = tensor.operands.iter().zip(elements).map(|(x, &value)| {
            match self.is_number(x.tensor) {
                Some(true) => self.met(value, computed),
                _ => self.stored(x.tensor, value),
            }
        });
        let stored = stored.collect_vec();
        let arithmetic = self.dtypes.arithmetic(computed);
        let unknown = |function| Term::new(Kind::Apply(function, arithmetic), &*stored);
        let Function::Op(op) = function else { return unknown(function) };
        // Comparisons of data stay unknown functions, so that no law hides a NaN.
        let is_plain = stored.iter().all(|value| !value.node().has_data);
        let truth = |condition: Term| condition.select(ONE, ZERO);
        match (op, elements, &stored[..]) {
            (Op::Neg, &[x], _) => -x,
            (Op::Add, &[a, b], _) => a + b,
            (Op::Sub, &[a, b], _) => a - b,
            (Op::Mul, &[a, b], _)
                if a == b
                    && let Some(square) = radicand(a) =>
            {
                square
            }
            (Op::Mul, &[a, b], _) => a * b,
            (Op::Div, &[a, b], _) => a * b.inverse(),
            (Op::Reciprocal, &[x], _) => x.inverse(),
            (Op::Pow, &[x, _], &[_, n]) if let Some(n @ 1..=MAX_EXPONENT) = n.as_number() => {
                (0..n).map(|_| x).product()
            }
            (Op::Pow, &[x, _], &[_, n]) if matches!(n.kind(), Kind::Ranks(_)) => {
                Term::series(n, |_| x).fold(Monoid::Product)
            }
            (Op::Where, &[_, a, b], &[condition, ..]) => condition.is_zero().select(b, a),
            (Op::Cast, _, &[x]) if self.keeps_value(id) => x,
            (Op::Cast, ..) => unknown(Function::Cast(self.dtypes.tag(tensor.dtype))),
            (Op::Eq, _, &[a, b]) if is_plain => truth(a.equals(b)),
            (Op::Ne, _, &[a, b]) if is_plain => truth(!a.equals(b)),
            (Op::Lt, _, &[a, b]) | (Op::Gt, _, &[b, a]) if is_plain => truth(a.below(b)),
            (Op::Ge, _, &[a, b]) | (Op::Le, _, &[b, a]) if is_plain => truth(a.at_least(b)),
            (Op::Maximum, _, &[a, b]) if is_plain => a.below(b).select(b, a),
            (Op::Minimum, _, &[a, b]) if is_plain => a.below(b).select(a, b),
            (Op::Remainder, _, &[a, b])
                if is_plain && self.dtypes.all_are(computed, DType::is_integer) =>
            {
                b.is_zero().select(ZERO, a.divided_by(b).1)
            }
            (Op::Maximum, ..) => Term::new(Kind::Join(Monoid::Max), stored),
            (Op::Minimum, ..) => Term::new(Kind::Join(Monoid::Min), stored),
            (Op::And, ..) => Term::new(Kind::Join(Monoid::And), stored),
            (Op::Or, ..) => Term::new(Kind::Join(Monoid::Or), stored),
            (Op::Xor, ..) => Term::new(Kind::Join(Monoid::Xor), stored),
            _ => unknown(function),
        }
    }

    /// What an operator that computes in `dtype` makes of a plain number. Only u64 wraps it.
    fn met(&self, number: Term, dtype: DTypeId) -> Term {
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
                Form::Ranking { .. } | Form::Unknown(..) => true,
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
