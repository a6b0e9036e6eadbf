//! The types and the values of pointwise operators.

use std::sync::LazyLock;

use itertools::Itertools;

use super::tensor::Form;
use super::typing::Call;
use super::{Case, DTypeId, Halt, List, Meant, Operand, TensorId};
use crate::dsl::Slot;
use crate::ir::{Class, DType, Op, Operator, TensorType, Type};
use crate::prove::term::{Function, Kind, Monoid, ONE, Term, ZERO};

/// Higher powers are left to the unknown function `pow`.
const MAX_EXPONENT: i128 = 4;

fn compares(op: Op) -> bool {
    matches!(op, Op::Eq | Op::Ne | Op::Lt | Op::Le | Op::Gt | Op::Ge)
}

/// Whether the operator's own type rule lets it compute in `dtype`.
fn computes_in(op: Op, dtype: DType) -> bool {
    static ALLOWED: LazyLock<Vec<[bool; DType::ALL.len()]>> = LazyLock::new(|| {
        let fits = |op: Op, dtype: DType| {
            let scalar = Type::from(TensorType::new(dtype, []));
            let is_plain = op.is(Class::Pointwise) && op != Op::Cast && op != Op::Where;
            !is_plain || (1..=2).any(|count| Operator::new(op, &[], &vec![&scalar; count]).is_ok())
        };
        Op::ALL.iter().map(|&op| DType::ALL.map(|dtype| fits(op, dtype))).collect()
    });
    ALLOWED[op as usize][dtype as usize]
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
}
