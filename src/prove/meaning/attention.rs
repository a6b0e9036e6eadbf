//! Attention, as an unknown function of all that one query sees.

use itertools::Itertools;

use super::tensor::{Form, Tensor};
use super::typing::Call;
use super::{Case, Halt, Index, List, Meant, Operand, TensorId, Value};
use crate::ir::{DType, Op};
use crate::prove::term::{DTypeTag, Function, Kind, ONE, RANK, Term, ZERO};

/// The axes of the width, the positions, the heads and the batch.
fn axes() -> [Term; 4] {
    [0, 1, 2, 3].map(Term::number)
}

impl Case<'_> {
    /// The output and the log-sum-exp.
    pub(super) fn attention(&mut self, call: Call, operands: &[Operand]) -> Meant<Vec<TensorId>> {
        let tensors = Vec::from_iter(operands.iter().map(|x| self.tensors[x.tensor].clone()));
        let ([q, k, v] | [q, k, v, _]) = &tensors[..] else { return Err(Halt::Impossible) };
        for (operand, tensor) in operands.iter().zip(&tensors) {
            self.know_is_number(operand.tensor, false)?;
            self.know(tensor.shape.len.equals(Term::number(4)))?;
        }
        [k, v].iter().try_for_each(|x| self.dtypes.unify(q.dtype, x.dtype))?;
        self.dtypes.restrict(q.dtype, |dtype| dtype.is_float() && dtype.bytes() > 1)?;
        let [width, positions, heads, batch] = axes();
        let shared = [(q, batch), (q, width), (v, batch), (v, heads), (v, positions)];
        for (x, axis) in shared {
            self.know(x.shape.at_axis(axis).equals(k.shape.at_axis(axis)))?;
        }
        if let Some(bias) = tensors.get(3) {
            self.dtypes.restrict(bias.dtype, DType::is_float)?;
            self.know_broadcasts(&bias.shape, &scores(q, k))?;
        }
        let wide =
            match self.dtypes.options(q.dtype).iter().map(|x| x.is_narrow()).all_equal_value() {
                Ok(false) => q.dtype,
                Ok(true) => self.dtypes.one_of(&[DType::F32]),
                Err(_) => self.dtypes.one_of(&[DType::F32, DType::F64]),
            };
        let is_causal = *call.attr("causal") == Value::Bool(true);
        let (scale, offset) =
            (call.number("scale")?, Some(call.number("offset")?).filter(|_| is_causal));
        let results = [(false, q.dtype, v.shape.at_axis(width)), (true, wide, ONE)];
        let results = results.map(|(is_log_sum, dtype, size)| {
            let form = Form::Attention { is_log_sum, scale, offset };
            self.add(form, operands, dtype, q.shape.with_axis(width, size))
        });
        Ok(results.into())
    }

    /// The function takes the query, the keys, the bias for each key, and the scale. Then come a
    /// column of the values and the last key that the query sees, each in a series of one or none.
    pub(super) fn attended(&mut self, result: &Tensor, rank: Term, index: Index) -> Meant<Term> {
        let Form::Attention { is_log_sum, scale, offset } = result.form else { return Ok(ZERO) };
        let ([q, k, v], bias) =
            ([0, 1, 2].map(|at| result.operands[at].tensor), result.operands.get(3));
        let [width, positions, heads, _] = axes();
        let (shape, keys) = (result.shape.on(rank), self.tensors[k].shape.on(rank));
        let sharing = shape.at_axis(heads).shared_among(keys.at_axis(heads));
        let head = index.at(heads, &shape).in_blocks_of(sharing).0.within(keys.at_axis(heads));
        let at_key = |key: Term| index.with(heads, head).with(positions, key);
        let (count, depth) = (keys.at_axis(positions), keys.at_axis(width));

        let query = self.series(depth, |case, at| case.element(q, rank, index.with(width, at)))?;
        let all_keys = self.series(count, |case, key| {
            case.series(depth, |case, at| case.element(k, rank, at_key(key).with(width, at)))
        })?;
        let scores = scores(&self.tensors[q], &self.tensors[k]).on(rank);
        let biases = self.series(count, |case, key| match bias {
            Some(bias) => {
                case.broadcast_element(bias.tensor, &scores, rank, index.with(width, key))
            }
            None => Ok(ZERO),
        })?;
        let values = self.series((!is_log_sum).into(), |case, _| match is_log_sum {
            true => Ok(ZERO),
            false => case.series(count, |case, key| case.element(v, rank, at_key(key))),
        })?;
        let last = offset.map(|offset| index.at(positions, &shape) + offset.with(RANK, rank));
        let last = Term::series(last.is_some().into(), |_| last.unwrap_or(ZERO));
        let kind = Kind::Apply(Function::Op(Op::Attention), DTypeTag::Float);
        Ok(Term::new(kind, [query, all_keys, biases, scale.with(RANK, rank), values, last]))
    }
}

/// The shape of the scores.
fn scores(queries: &Tensor, keys: &Tensor) -> List {
    queries.shape.with_axis(ZERO, keys.shape.at_axis(ONE))
}
