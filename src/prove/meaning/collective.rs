//! The types of the operators that have a group, and the elements of an `all_reduce`.

use super::fold::monoid_of;
use super::function::across;
use super::tensor::{Combiner, Form, Tensor};
use super::typing::Call;
use super::{
    Case, Claim, DTypeId, Halt, Index, List, Meant, Operand, TensorId, Value, unsupported,
};
use crate::ir::{DType, Op, ReduceOp};
use crate::prove::term::{Function, GroupId, Kind, ONE, RANK, Term, ZERO};
use crate::prove::theory::Group;

impl Case<'_> {
    pub(super) fn collective(
        &mut self,
        call: Call,
        x: &Tensor,
        operands: &[Operand],
    ) -> Meant<TensorId> {
        let (op, group) = (call.op, call.attr("group").group()?);
        let axis_of = |name| call.number(name).map_or(ZERO, |dim| x.axis(dim));
        let (axis, ranks) = (axis_of("dim"), Term::ranks(group, RANK));
        let size = x.shape.at_axis(axis);
        let sizes = match *call.attr("sizes") {
            Value::Number(sizes) if op == Op::AllGather && sizes == size => Some(sizes),
            Value::Number(sizes) => self.uneven(sizes, group)?,
            _ => None,
        };
        let rows = x.shape.len - ONE;
        let except = if op == Op::AllToAllV { Some(rows) } else { sizes.map(|_| axis) };
        if op != Op::Shard {
            self.know_uniform(x.shape.by_axis, group, except);
        }
        let (form, shape) = match op {
            Op::Shard => return self.shard(operands[0].tensor, axis, group, sizes),
            Op::AllGather => {
                sizes.map(|sizes| self.know(sizes.equals(size))).transpose()?;
                let total = sizes.map_or(ranks * size, |sizes| across(sizes, group, RANK).total());
                (Form::Gather { axis, group, sizes }, x.shape.with_axis(axis, total))
            }
            Op::AllReduce | Op::ReduceScatter => {
                let how = self.combiner(call.attr("op"), x.dtype)?;
                let whole = self.add(Form::Reduce(how, group), operands, x.dtype, x.shape.clone());
                return if op == Op::AllReduce {
                    Ok(whole)
                } else {
                    self.shard(whole, axis, group, None)
                };
            }
            Op::AllToAll => {
                let (split, concat) = (axis_of("split_dim"), axis_of("concat_dim"));
                let piece = self.share(&x.shape, split, group)?;
                let shape = piece.with_axis(concat, ranks * piece.at_axis(concat));
                (Form::Exchange { split, concat, group, piece }, shape)
            }
            Op::AllToAllV => {
                let (send, receive) = (call.attr("send").list()?, call.attr("receive").list()?);
                self.know(Term::all([send.len.equals(ranks), receive.len.equals(ranks)]))?;
                self.know(rows.at_least(ZERO))?;
                let total = |list: &List| Term::series(ranks, |at| list.item(at)).total();
                self.know(total(&send).equals(x.shape.at_axis(rows)))?;
                let shape = x.shape.with_axis(rows, total(&receive));
                (Form::Route { send, receive, group }, shape)
            }
            Op::Broadcast => {
                let source = call.number("root")?;
                self.know_uniform(source, group, None);
                self.know(source.indexes(ranks))?;
                (Form::Receive { source, group, is_sure: true }, x.shape.clone())
            }
            Op::Permute => {
                let source = call.number("source")?;
                (Form::Receive { source, group, is_sure: false }, x.shape.clone())
            }
            _ => return unsupported(format!("`{}`", op.name())),
        };
        Ok(self.add(form, operands, x.dtype, shape))
    }

    fn combiner(&mut self, op: &Value, dtype: DTypeId) -> Meant<Combiner> {
        let how = match op {
            Value::AnyText(id) => return Ok(Combiner::Any(*id)),
            name => ReduceOp::named(&name.string()?).ok_or(Halt::Impossible)?,
        };
        self.dtypes.restrict(dtype, |dtype| match how {
            ReduceOp::Avg => dtype.is_float(),
            ReduceOp::Sum | ReduceOp::Prod => dtype != DType::Bool,
            ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => !dtype.is_float(),
            ReduceOp::Max | ReduceOp::Min => true,
        })?;
        Ok(Combiner::Known(how))
    }

    /// `sizes`, unless they are equal within each part. An operator then takes them for `none`.
    fn uneven(&mut self, sizes: Term, group: GroupId) -> Meant<Option<Term>> {
        let is_even = !sizes.mentions(RANK) || self.choose(Claim::Uniform(vec![sizes], group))?;
        Ok((!is_even).then_some(sizes))
    }

    /// `shape` with one rank's equal share of `axis`.
    fn share(&mut self, shape: &List, axis: Term, group: GroupId) -> Meant<List> {
        let (share, rest) = shape.at_axis(axis).in_blocks_of(Term::ranks(group, RANK));
        self.know(rest.is_zero())?;
        Ok(shape.with_axis(axis, share))
    }

    fn shard(
        &mut self,
        whole: TensorId,
        axis: Term,
        group: GroupId,
        sizes: Option<Term>,
    ) -> Meant<TensorId> {
        let (x, position) = (self.tensors[whole].clone(), Term::position(group, RANK));
        let (shape, start) = match sizes {
            None => {
                let shape = self.share(&x.shape, axis, group)?;
                (shape.clone(), position * shape.at_axis(axis))
            }
            Some(sizes) => {
                let all = across(sizes, group, RANK);
                self.know(Term::all([
                    sizes.at_least(ZERO),
                    all.total().equals(x.shape.at_axis(axis)),
                ]))?;
                (x.shape.with_axis(axis, sizes), all.offset(position))
            }
        };
        Ok(self.add(Form::Window { axis, start, step: ONE }, &[whole.into()], x.dtype, shape))
    }

    /// An `all_reduce`.
    pub(super) fn combined(
        &mut self,
        x: TensorId,
        (how, group): (Combiner, GroupId),
        rank: Term,
        index: Index,
    ) -> Meant<Term> {
        let mut levels = self.levels_of(group);
        if self.style.is_inner_level_first {
            levels.reverse();
        }
        let total = self.across_levels(how, x, &levels, rank, index)?;
        let is_mean = how == Combiner::Known(ReduceOp::Avg);
        Ok(if is_mean { total * Term::ranks(group, rank).inverse() } else { total })
    }

    /// Groups such that a step in each, in this order or its reverse, reaches each peer once.
    fn levels_of(&self, group: GroupId) -> Vec<GroupId> {
        match self.theory.groups.definition(group) {
            Group::Reordered(other) => self.levels_of(other),
            Group::Nested { inner, outer } => [outer, inner].map(|x| self.levels_of(x)).concat(),
            Group::Free | Group::Same(_) => vec![group],
        }
    }

    fn across_levels(
        &mut self,
        how: Combiner,
        x: TensorId,
        levels: &[GroupId],
        rank: Term,
        index: Index,
    ) -> Meant<Term> {
        let [group, rest @ ..] = levels else {
            return match how {
                Combiner::Known(how) => self.combinand(monoid_of(how), x, rank, index),
                Combiner::Any(_) => self.stored_element(x, rank, index),
            };
        };
        let peers = self.series(Term::ranks(*group, rank), |case, position| {
            case.across_levels(how, x, rest, Term::peer(*group, rank, position), index)
        })?;
        Ok(match how {
            Combiner::Known(how) => peers.fold(monoid_of(how)),
            Combiner::Any(id) => {
                let dtype = self.dtypes.arithmetic(self.tensors[x].dtype);
                Term::new(Kind::Apply(Function::Reduction(id), dtype), [peers])
            }
        })
    }
}
