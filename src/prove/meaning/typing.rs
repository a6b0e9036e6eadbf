//! The type of each operator's result, and the facts that hold because its call is well typed.

use itertools::Itertools;

use super::tensor::{Axes, Form, Tensor};
use super::{Case, DTypeId, Halt, List, Meant, Operand, TensorId, Value, unsupported};
use crate::dsl::Slot;
use crate::ir::{Arity, Class, DType, Op};
use crate::prove::term::{AXIS, Kind, MEMBER, ONE, RANK, Term, ZERO};

/// An operator with its attributes in canonical form.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub op: Op,
    pub attrs: &'a [Value],
}

impl<'a> Call<'a> {
    pub fn attr(self, name: &str) -> &'a Value {
        let index = self.op.info().attrs.iter().position(|spec| spec.name == name);
        index.map_or(&Value::None, |index| &self.attrs[index])
    }

    pub fn number(self, name: &str) -> Meant<Term> {
        self.attr(name).number()
    }
}

impl Case<'_> {
    /// Adds a call of one of `ops`, for which the variable in `slot` stands if they are several.
    pub(super) fn apply(
        &mut self,
        ops: &[Op],
        slot: Option<Slot>,
        attrs: &[Value],
        operands: &[Operand],
    ) -> Meant<TensorId> {
        let (call, arity) = (Call { op: ops[0], attrs }, ops[0].info().arity);
        if operands.iter().any(|operand| operand.count.is_some()) {
            if !matches!(call.op, Op::Concat | Op::ByRank) {
                return unsupported(format!("any number of operands of `{}`", call.op.name()));
            }
        } else if !arity.allows(operands.len()) {
            return Err(Halt::Impossible);
        }
        if call.op.is(Class::Pointwise) {
            return self.pointwise(ops, slot, call, operands);
        }
        operands.iter().try_for_each(|operand| self.know_is_number(operand.tensor, false))?;
        if arity == Arity::Exactly(0) {
            return self.generator(call);
        }
        let mut x = self.tensors[operands[0].tensor].clone();
        x.shape.by_axis = x.shape.by_axis.with(MEMBER, operands[0].count.map_or(MEMBER, |_| ZERO));
        for dim in ["dim", "split_dim", "concat_dim"].iter().flat_map(|name| call.number(name)) {
            let axis = x.axis(dim);
            if !self.theory.axes.contains(&axis) && !axis.mentions(RANK) && !axis.mentions(MEMBER) {
                self.theory.axes.push(axis);
            }
        }
        match call.op {
            Op::Matmul | Op::Addmm => self.product(call, operands),
            Op::Concat | Op::ByRank => self.joined(call, &x, operands),
            op if op.takes_indices() => self.indexing(call, &x, operands),
            op if op.is(Class::Collective) || op == Op::Shard => {
                self.collective(call, &x, operands)
            }
            _ => self.local(call, &x, operands),
        }
    }

    fn generator(&mut self, call: Call) -> Meant<TensorId> {
        let (form, dtype, shape) = match call.op {
            Op::Full => {
                let (dtype, shape) = (call.attr("dtype").dtype()?, call.attr("shape").list()?);
                (Form::Full(self.element_of(dtype, call.number("value")?)), dtype, shape)
            }
            Op::Iota => {
                let shape = List::written(vec![call.number("size")?]);
                (Form::Iota, self.dtypes.one_of(&[DType::I64]), shape)
            }
            op => return unsupported(format!("`{}`", op.name())),
        };
        self.know_sizes(&shape)?;
        Ok(self.add(form, &[], dtype, shape))
    }

    /// A number that is given to a tensor of `dtype`, and so is whole unless that is a float.
    pub(super) fn element_of(&mut self, dtype: DTypeId, number: Term) -> Term {
        if self.dtypes.all_are(dtype, |dtype| !dtype.is_float())
            && let Kind::Symbol(_) = number.kind()
        {
            self.whole(number);
        }
        number
    }

    fn know_sizes(&mut self, shape: &List) -> Meant<()> {
        match &shape.items {
            _ if shape.is_natural => Ok(()),
            Some(sizes) => sizes.iter().try_for_each(|size| self.know(size.at_least(ZERO))),
            None => self.know(shape.by_axis.at_least(ZERO)),
        }
    }

    /// The operators of one operand that stay on their rank.
    fn local(&mut self, call: Call, x: &Tensor, operands: &[Operand]) -> Meant<TensorId> {
        let (mut dtype, op) = (x.dtype, call.op);
        let axis = call.number("dim").map_or(ZERO, |dim| x.axis(dim));
        let size = x.shape.at_axis(axis);
        let (form, shape) = match op {
            Op::Sum | Op::Prod | Op::Amax | Op::Amin => {
                let dims = call.attr("dims").list()?;
                let axes = match (&dims.items, dims.has) {
                    (Some(dims), _) => Axes::Listed(dims.iter().map(|&dim| x.axis(dim)).collect()),
                    (_, Some(has)) => Axes::Set(has.with(AXIS, x.axis(AXIS))),
                    _ => return unsupported("these `dims`"),
                };
                let shape =
                    List::of_sizes(x.shape.len, axes.has(AXIS).select(ONE, x.shape.by_axis));
                (Form::Reduction(op, axes), shape)
            }
            Op::Cumsum => (Form::Cumsum { axis }, x.shape.clone()),
            Op::Argsort | Op::TopK | Op::Argmax | Op::Argmin => {
                let count = match op {
                    Op::Argsort => size,
                    Op::TopK => call.number("count")?,
                    _ => ONE,
                };
                self.know(count.indexes(size + ONE))?;
                dtype = self.dtypes.one_of(&[DType::I64]);
                let descending = *call.attr("descending") == Value::Bool(true);
                let op = if op == Op::TopK { Op::Argsort } else { op };
                (Form::Ranking { op, axis, descending }, x.shape.with_axis(axis, count))
            }
            Op::Transpose => {
                let perm = call.attr("perm").list()?;
                if perm.index_of(ZERO).is_none() {
                    return unsupported("this `perm`");
                }
                let items = perm.items.iter().flatten();
                for (a, b) in items.tuple_combinations() {
                    self.know(!a.equals(*b))?;
                }
                (Form::Transpose(perm.clone()), x.shape.permuted(&perm))
            }
            Op::Reshape | Op::Expand => {
                let shape = call.attr("shape").list()?;
                self.know_sizes(&shape)?;
                if op == Op::Reshape {
                    self.know(shape.product().equals(x.shape.product()))?;
                } else {
                    self.know_broadcasts(&x.shape, &shape)?;
                }
                (if op == Op::Reshape { Form::Reshape } else { Form::Expand }, shape)
            }
            Op::Slice => {
                let (start, end, step) =
                    (call.number("start")?, call.number("end")?, call.number("step")?);
                self.know(Term::all([
                    start.at_least(ZERO),
                    end.at_least(start),
                    size.at_least(end),
                ]))?;
                self.know(step.at_least(ONE))?;
                let count = (end - start + step - ONE).in_blocks_of(step).0;
                (Form::Window { axis, start, step }, x.shape.with_axis(axis, count))
            }
            Op::Flip => (Form::Window { axis, start: size - ONE, step: -ONE }, x.shape.clone()),
            Op::Fence => (Form::Same, x.shape.clone()),
            Op::Pad => {
                let (before, after) = (call.number("before")?, call.number("after")?);
                self.know(Term::all([before.at_least(ZERO), after.at_least(ZERO)]))?;
                let value = self.element_of(dtype, call.number("value")?);
                (Form::Pad { axis, before, value }, x.shape.with_axis(axis, before + size + after))
            }
            _ => return unsupported(format!("`{}`", op.name())),
        };
        if matches!(op, Op::Sum | Op::Prod | Op::Cumsum) {
            self.dtypes.restrict(dtype, |dtype| dtype != DType::Bool)?;
        }
        Ok(self.add(form, operands, dtype, shape))
    }

    pub(super) fn know_broadcasts(&mut self, small: &List, large: &List) -> Meant<()> {
        self.know(large.len.at_least(small.len))?;
        self.know(Term::any([small.by_axis.equals(ONE), small.by_axis.equals(large.by_axis)]))
    }

    /// The shape to which two broadcast, at the axes for which `applies` holds.
    pub(super) fn broadcast(&mut self, a: &List, b: &List, applies: Term) -> Meant<List> {
        let (own, other) = (a.by_axis, b.by_axis);
        if (a.len, own) == (b.len, other) || b.len == ZERO {
            return Ok(a.clone());
        } else if a.len == ZERO {
            return Ok(b.clone());
        }
        self.know(Term::any([!applies, own.equals(ONE), other.equals(ONE), own.equals(other)]))?;
        Ok(List::of_sizes(a.len.greater(b.len), own.equals(ONE).select(other, own)))
    }

    fn product(&mut self, call: Call, operands: &[Operand]) -> Meant<TensorId> {
        let tensors = Vec::from_iter(operands.iter().map(|x| self.tensors[x.tensor].clone()));
        let [addend @ .., a, b] = &tensors[..] else { return Err(Halt::Impossible) };
        tensors.iter().try_for_each(|x| self.dtypes.unify(a.dtype, x.dtype))?;
        let two = Term::number(2);
        self.know(Term::all([a.shape.len.at_least(two), b.shape.len.at_least(two)]))?;
        self.know(a.shape.at_axis(ZERO).equals(b.shape.at_axis(ONE)))?;
        let batch = self.broadcast(&a.shape, &b.shape, AXIS.at_least(two))?;
        let shape =
            batch.with_axis(ONE, a.shape.at_axis(ONE)).with_axis(ZERO, b.shape.at_axis(ZERO));
        let is_wide = *call.attr("wide") == Value::Bool(true);
        let allows: fn(DType) -> bool = match addend {
            [_] => DType::is_float,
            _ if is_wide => DType::is_narrow,
            _ => |dtype| dtype != DType::Bool,
        };
        self.dtypes.restrict(a.dtype, allows)?;
        let dtype = if is_wide { self.dtypes.one_of(&[DType::F32]) } else { a.dtype };
        let [c] = addend else { return Ok(self.add(Form::Matmul, operands, dtype, shape)) };
        self.know_broadcasts(&c.shape, &shape)?;
        let (alpha, beta) = (call.number("alpha")?, call.number("beta")?);
        Ok(self.add(Form::Addmm { alpha, beta }, operands, dtype, shape))
    }

    fn know_alike(&mut self, a: &List, b: &List, except: Term) -> Meant<()> {
        self.know(a.len.equals(b.len))?;
        self.know(Term::any([AXIS.equals(except), a.by_axis.equals(b.by_axis)]))
    }

    /// `concat` and `by_rank`, whose first tensor is `x`.
    fn joined(&mut self, call: Call, x: &Tensor, operands: &[Operand]) -> Meant<TensorId> {
        let axis = call.number("dim").map_or(ZERO, |dim| x.axis(dim));
        for operand in operands {
            let Tensor { dtype, shape, .. } = self.tensors[operand.tensor].clone();
            self.dtypes.unify(x.dtype, dtype)?;
            match call.op {
                Op::Concat => self.know_alike(&x.shape, &shape, axis)?,
                _ => self.know(x.shape.len.equals(shape.len))?,
            }
        }
        if call.op == Op::Concat {
            let size = operands.iter().map(|&operand| self.extent(operand, RANK, axis)).sum();
            return Ok(self.add(
                Form::Concat { axis },
                operands,
                x.dtype,
                x.shape.with_axis(axis, size),
            ));
        }
        let pick = call.number("pick")?;
        self.know(pick.indexes(operands.iter().map(|x| x.count.unwrap_or(ONE)).sum()))?;
        let size = self.picked(operands, pick, &mut |case, x| Ok(case.tensors[x].shape.by_axis))?;
        Ok(self.add(Form::ByRank(pick), operands, x.dtype, List::of_sizes(x.shape.len, size)))
    }

    fn indexing(&mut self, call: Call, x: &Tensor, operands: &[Operand]) -> Meant<TensorId> {
        let (op, axis) = (call.op, x.axis(call.number("dim")?));
        let index = self.tensors[operands[1].tensor].clone();
        self.dtypes.restrict(index.dtype, DType::is_integer)?;
        let mut shape = x.shape.with_axis(axis, index.shape.at_axis(ZERO));
        if op == Op::TakeAlong {
            self.know_alike(&x.shape, &index.shape, axis)?;
            shape = index.shape;
        } else {
            self.know(index.shape.len.equals(ONE))?;
        }
        if let Some(source) = operands.get(2).map(|source| self.tensors[source.tensor].clone()) {
            self.dtypes.unify(x.dtype, source.dtype)?;
            self.know_same(&source.shape, &shape)?;
            self.know(source.shape.at_axis(axis).equals(shape.at_axis(axis)))?;
            shape = x.shape.clone();
        }
        if op == Op::IndexAdd && !self.dtypes.all_are(x.dtype, |dtype| dtype != DType::Bool) {
            // Bools are not added as a ring is.
            if self.dtypes.choose(&mut self.choices, x.dtype, |dtype| dtype == DType::Bool)? {
                return unsupported("an `index_add` that may be of bools");
            }
        }
        Ok(self.add(Form::Indexing { op, axis }, operands, x.dtype, shape))
    }
}
