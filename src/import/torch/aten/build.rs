//! Appends canonical operators to a trace, leaving out those that change nothing. Knows nothing
//! of ATen or of aliasing.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;

use super::value::{Stop, Translated};
use crate::format::limits::check_nodes;
use crate::import::trace::{Event, Step};
use crate::ir::{Attr, DType, Int, NodeId, Op, Operator, TensorType, Type};

pub(super) const ZERO: Int = Int::Const(0);
pub(super) const ONE: Int = Int::Const(1);

#[derive(Default)]
pub(super) struct Builder {
    pub steps: Vec<Step>,
    pub events: Vec<Event>,
    /// As [`crate::import::trace::Trace::waits`].
    pub waits: Vec<(NodeId, usize)>,
    /// The collectives that have been launched and not awaited.
    in_flight: HashSet<NodeId>,
}

impl Builder {
    pub fn add(
        &mut self,
        op: Op,
        operands: &[NodeId],
        attrs: &[(&str, Attr)],
    ) -> Translated<NodeId> {
        check_nodes(self.steps.len() + 1)?;
        let types = operands.iter().map(|id| &self.steps[id.0].ty).collect_vec();
        let (operator, ty) = Operator::new(op, attrs, &types)?;
        let id = self.push(op, operator.attrs().to_vec(), operands, ty);
        if operator.has_effect() {
            self.events.extend([Event::Launch(id), Event::Wait(id)]);
        }
        Ok(id)
    }

    /// Appends a step that the caller has checked. It is named once its statement is complete.
    pub fn push(&mut self, op: Op, attrs: Vec<Attr>, operands: &[NodeId], ty: Type) -> NodeId {
        operands.iter().for_each(|&operand| self.wait(operand));
        let (name, operands) = (Arc::default(), operands.to_vec());
        self.steps.push(Step {
            name,
            op,
            attrs,
            operands,
            ty,
            source: None,
            line: None,
            original: None,
        });
        NodeId(self.steps.len() - 1)
    }

    pub fn launch(&mut self, collective: NodeId) {
        self.in_flight.insert(collective);
        self.events.push(Event::Launch(collective));
    }

    pub fn wait(&mut self, value: NodeId) {
        if self.in_flight.remove(&value) {
            self.events.push(Event::Wait(value));
            self.waits.push((value, self.steps.len()));
        }
    }

    pub fn ty(&self, x: NodeId) -> Translated<TensorType> {
        self.steps[x.0].ty.tensor().cloned().ok_or(Stop::Unsupported)
    }

    pub fn shape(&self, x: NodeId) -> Vec<Int> {
        self.steps[x.0].ty.shape().to_vec()
    }

    pub fn ndim(&self, x: NodeId) -> usize {
        self.steps[x.0].ty.shape().len()
    }

    pub fn size(&self, x: NodeId, dim: usize) -> Translated<Int> {
        self.steps[x.0].ty.shape().get(dim).cloned().ok_or(Stop::Unsupported)
    }

    pub fn dtype(&self, x: NodeId) -> Translated<DType> {
        Ok(self.ty(x)?.dtype)
    }

    pub fn unary(&mut self, op: Op, x: NodeId) -> Translated<NodeId> {
        self.add(op, &[x], &[])
    }

    pub fn binary(&mut self, op: Op, a: NodeId, b: NodeId) -> Translated<NodeId> {
        self.add(op, &[a, b], &[])
    }

    pub fn literal(&mut self, value: impl Into<Attr>) -> Translated<NodeId> {
        self.add(Op::Literal, &[], &[("value", value.into())])
    }

    /// `op(x, number)`.
    pub fn with(&mut self, op: Op, x: NodeId, number: impl Into<Attr>) -> Translated<NodeId> {
        let number = self.literal(number)?;
        self.binary(op, x, number)
    }

    /// `x` where `condition` holds, and `number` elsewhere.
    pub fn keep(
        &mut self,
        condition: NodeId,
        x: NodeId,
        number: impl Into<Attr>,
    ) -> Translated<NodeId> {
        let number = self.literal(number)?;
        self.add(Op::Where, &[condition, x, number], &[])
    }

    pub fn full(
        &mut self,
        value: impl Into<Attr>,
        shape: &[Int],
        dtype: DType,
    ) -> Translated<NodeId> {
        let shape = Attr::list(shape.to_vec());
        self.add(
            Op::Full,
            &[],
            &[("value", value.into()), ("shape", shape), ("dtype", dtype.into())],
        )
    }

    /// 0, 1, ..., `size` - 1, followed by `trailing` dimensions of size 1.
    pub fn iota(&mut self, size: &Int, trailing: usize) -> Translated<NodeId> {
        let iota = self.add(Op::Iota, &[], &[("size", size.clone().into())])?;
        self.reshape(iota, &[vec![size.clone()], vec![ONE; trailing]].concat())
    }

    pub fn cast(&mut self, x: NodeId, dtype: DType) -> Translated<NodeId> {
        if self.dtype(x)? == dtype {
            return Ok(x);
        }
        self.add(Op::Cast, &[x], &[("dtype", dtype.into())])
    }

    /// `as_complex` or `as_real`, each of which undoes the other.
    pub fn converted(&mut self, op: Op, x: NodeId) -> Translated<NodeId> {
        match self.steps[x.0].op {
            other @ (Op::AsComplex | Op::AsReal) if other != op => Ok(self.steps[x.0].operands[0]),
            _ => self.unary(op, x),
        }
    }

    /// `x` in the dtype in which PyTorch's kernels compute with it.
    pub fn widen(&mut self, x: NodeId) -> Translated<NodeId> {
        self.cast(x, computed_in(self.dtype(x)?))
    }

    pub fn reshape(&mut self, x: NodeId, shape: &[Int]) -> Translated<NodeId> {
        let step = &self.steps[x.0];
        if same_shape(&self.ty(x)?.shape, shape) {
            Ok(x)
        } else if step.op == Op::Reshape {
            self.reshape(step.operands[0], shape)
        } else {
            self.add(Op::Reshape, &[x], &[("shape", Attr::list(shape.to_vec()))])
        }
    }

    pub fn flatten(&mut self, x: NodeId) -> Translated<NodeId> {
        self.reshape(x, &[self.ty(x)?.numel()])
    }

    pub fn expand(&mut self, x: NodeId, shape: &[Int]) -> Translated<NodeId> {
        let own = self.ty(x)?.shape;
        let (leading, rest) = shape.split_at(shape.len().saturating_sub(own.len()));
        if same_shape(&own, rest) && leading.iter().all(|size| *size == ONE) {
            return self.reshape(x, shape);
        }
        self.add(Op::Expand, &[x], &[("shape", Attr::list(shape.to_vec()))])
    }

    pub fn transpose(&mut self, x: NodeId, perm: &[usize]) -> Translated<NodeId> {
        if perm.iter().copied().eq(0..self.ty(x)?.ndim()) {
            return Ok(x);
        }
        self.add(Op::Transpose, &[x], &[("perm", Attr::list(perm.to_vec()))])
    }

    /// Swaps the last two dimensions.
    pub fn transpose_matrix(&mut self, x: NodeId) -> Translated<NodeId> {
        let ndim = self.ndim(x);
        self.transpose(x, &swapped(ndim, ndim.saturating_sub(2), ndim.saturating_sub(1)))
    }

    pub fn slice(&mut self, x: NodeId, dim: usize, start: &Int, end: &Int) -> Translated<NodeId> {
        self.stride(x, dim, start, end, 1)
    }

    pub fn stride(
        &mut self,
        x: NodeId,
        dim: usize,
        start: &Int,
        end: &Int,
        step: i64,
    ) -> Translated<NodeId> {
        if *start == ZERO && end.same_as(&self.size(x, dim)?) && step == 1 {
            return Ok(x);
        }
        let (start, end) = (start.clone().into(), end.clone().into());
        let attrs = [("dim", dim.into()), ("start", start), ("end", end), ("step", step.into())];
        self.add(Op::Slice, &[x], &attrs)
    }

    pub fn concat(&mut self, parts: &[NodeId], dim: usize) -> Translated<NodeId> {
        let filled = parts.iter().filter(|&&part| self.shape(part).get(dim) != Some(&ZERO));
        match (filled.copied().collect_vec().as_slice(), parts) {
            ([only], _) | ([], [only, ..]) => Ok(*only),
            (filled, _) => self.add(Op::Concat, filled, &[("dim", dim.into())]),
        }
    }

    pub fn along(&mut self, op: Op, operands: &[NodeId], dim: usize) -> Translated<NodeId> {
        self.add(op, operands, &[("dim", dim.into())])
    }

    pub fn reduce(&mut self, op: Op, x: NodeId, dims: &[usize]) -> Translated<NodeId> {
        if dims.is_empty() {
            return Ok(x);
        }
        self.add(op, &[x], &[("dims", Attr::list(dims.to_vec()))])
    }

    /// How many elements a reduction of `dims` folds.
    pub fn count(&self, x: NodeId, dims: &[usize]) -> Int {
        let shape = self.shape(x);
        Int::product(dims.iter().filter_map(|&dim| shape.get(dim)))
    }

    pub fn mean(&mut self, x: NodeId, dims: &[usize]) -> Translated<NodeId> {
        let sum = self.reduce(Op::Sum, x, dims)?;
        self.with(Op::Div, sum, self.count(x, dims))
    }

    /// Drops `dims`, which have size 1.
    pub fn squeeze(&mut self, x: NodeId, dims: &[usize]) -> Translated<NodeId> {
        self.reshape(x, &without(&self.shape(x), dims))
    }
}

pub(super) fn computed_in(dtype: DType) -> DType {
    if dtype.is_float() && dtype.bytes() < 4 { DType::F32 } else { dtype }
}

pub(super) fn same_shape(a: &[Int], b: &[Int]) -> bool {
    a == b && !a.contains(&Int::Unknown)
}

pub(super) fn without(shape: &[Int], dims: &[usize]) -> Vec<Int> {
    let kept = shape.iter().enumerate().filter(|(dim, _)| !dims.contains(dim));
    kept.map(|(_, size)| size.clone()).collect()
}

/// The order of `ndim` dimensions in which `a` and `b` have changed places.
pub(super) fn swapped(ndim: usize, a: usize, b: usize) -> Vec<usize> {
    (0..ndim).map(|dim| [(a, b), (b, a)].iter().find(|s| s.0 == dim).map_or(dim, |s| s.1)).collect()
}

pub(super) fn inverse(perm: &[usize]) -> Vec<usize> {
    (0..perm.len()).sorted_by_key(|&dim| perm[dim]).collect()
}
