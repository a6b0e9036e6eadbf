//! The work that a rank does alone.

use std::collections::HashMap;

use commsat_runtime::plan::{
    Binary, ExprId, Kernel, Matmul, Op as Expr, Reduce, Scatter, View, Work,
};
use commsat_runtime::{DType, Number};

use super::builder::Builder;
use super::layout::outermost;
use super::vocabulary;
use crate::ir::{Class, Node, NodeId, Op, Operator};

impl Builder<'_> {
    /// One kernel for pointwise nodes of one shape, and reductions of that shape.
    pub(super) fn fused(&mut self, nodes: &[NodeId], writes: &[NodeId]) {
        let graph = self.graph;
        let first = &graph[nodes[0]];
        let reduces = first.op().is(Class::Reduction);
        let mut kernel =
            Kernel::new(&self.shape(if reduces { first.operands[0] } else { nodes[0] }));
        let mut computed = HashMap::new();
        for &id in nodes {
            let node = &graph[id];
            let operands = self.operands(node, &mut kernel, &mut computed);
            if let Some(reduce) = node.op().combiner().and_then(vocabulary::reduce) {
                node.operator.dims().into_iter().for_each(|dim| kernel.reduced[dim] = true);
                let to = self.allocate(id);
                kernel.reduce(reduce, operands[0], &to);
                self.define(id, to);
                continue;
            }
            let value = kernel.push(vocabulary::dtype(&node.ty), pointwise(node.op(), &operands));
            computed.insert(id, value);
            if writes.contains(&id) {
                let to = self.allocate_part(id);
                kernel.store(value, &to);
                self.define(id, to);
            }
        }
        self.step(Work::Kernel(kernel));
    }

    /// A plain number is taken in the type in which the tensors beside it are computed.
    fn operands(
        &self,
        node: &Node,
        kernel: &mut Kernel,
        computed: &mut HashMap<NodeId, ExprId>,
    ) -> Vec<ExprId> {
        let types = node.operands.iter().map(|&id| &self.graph[id].ty);
        let beside = types.rev().find(|ty| !ty.is_number()).unwrap_or(&node.ty);
        let operand = |&id: &NodeId| match self.graph[id].op() {
            Op::Literal => {
                let number = vocabulary::number(self.graph[id].operator.value(), self.rank);
                kernel.constant(vocabulary::dtype(beside).compute(), number)
            }
            _ => *computed.entry(id).or_insert_with(|| self.value(id).read(kernel)),
        };
        node.operands.iter().map(operand).collect()
    }

    /// A node that is a launch of its own.
    pub(super) fn single(&mut self, id: NodeId) -> View {
        let (node, out) = (&self.graph[id], self.allocate(id));
        match node.op() {
            Op::Matmul | Op::Addmm => self.matmul(node, &out),
            Op::Cumsum | Op::Argsort => self.along_lines(node, &out),
            Op::TopK => {
                let (x, dim) = (node.operands[0], node.operator.dim());
                let all = self.buffer(out.dtype, &self.shape(x), &self.layouts[x]);
                self.along_lines(node, &all);
                self.copy(&all.slice(dim, 0, out.shape[dim], 1).into(), &out);
            }
            Op::Argmax => self.arg_extreme(id, Reduce::Max, &out),
            Op::Argmin => self.arg_extreme(id, Reduce::Min, &out),
            Op::TakeAlong | Op::IndexSelect => self.gather(node, &out),
            Op::IndexAdd | Op::IndexCopy => self.scatter(node, &out),
            Op::Concat => {
                let parts = Vec::from_iter(node.operands.iter().map(|&part| self.value(part)));
                self.join(&parts, node.operator.dim(), &out);
            }
            Op::Pad => {
                let dim = node.operator.dim();
                let margin =
                    |side| self.filled(id, &out.slice(dim, 0, self.size(id, side), 1).shape);
                let (before, after) = (margin(Operator::before), margin(Operator::after));
                self.join(&[before, self.value(node.operands[0]), after], dim, &out);
            }
            op => unreachable!("`{}` is not launched alone", op.name()),
        }
        out
    }

    fn matmul(&mut self, node: &Node, out: &View) {
        let batch = &out.shape[..out.shape.len() - 2];
        let (addend, factors) = node.operands.split_at(node.operands.len() - 2);
        let [a, b] = [factors[0], factors[1]].map(|factor| {
            let view = self.stored(factor);
            view.broadcast(&[batch, &view.shape[view.shape.len() - 2..]].concat())
        });
        let rank = self.rank;
        let scale = |factor| vocabulary::number(factor, rank);
        let scaled = |&c| (scale(node.operator.beta()), self.stored(c).broadcast(&out.shape));
        let addend = addend.first().map(scaled);
        let alpha = if addend.is_some() { scale(node.operator.alpha()) } else { Number::Int(1) };
        let (out, symmetric) = (out.clone(), node.symmetry.mirrors());
        self.step(Work::Matmul(Box::new(Matmul { a, b, alpha, addend, out, symmetric })));
    }

    fn along_lines(&mut self, node: &Node, out: &View) {
        let mut dims = outermost(node.operator.dim(), &self.layouts[node.operands[0]]);
        dims.rotate_left(1);
        let (input, out) = (self.stored(node.operands[0]).permute(&dims), out.permute(&dims));
        self.step(match node.op() {
            Op::Cumsum => Work::Cumsum { input, out },
            _ => Work::Argsort { input, descending: node.operator.descending(), out },
        });
    }

    /// Finds the extreme, and then the first position that holds it. A NaN is both, if any is there.
    fn arg_extreme(&mut self, id: NodeId, reduce: Reduce, out: &View) {
        let node = &self.graph[id];
        let (x, dim) = (self.value(node.operands[0]), node.operator.dim());
        let extreme = self.buffer(x.view.dtype, &out.shape, &self.layouts[id]);
        let mut kernel = Kernel::new(&x.view.shape);
        kernel.reduced[dim] = true;
        let element = x.read(&mut kernel);

        let mut find = kernel.clone();
        find.reduce(reduce, element, &extreme);
        self.step(Work::Kernel(find));

        let extreme = kernel.load(&extreme);
        let is_extreme = kernel.binary(Binary::Eq, element, extreme);
        let is_nan = kernel.binary(Binary::Ne, element, element);
        let wins = kernel.binary(Binary::Or, is_extreme, is_nan);
        let (here, never) =
            (kernel.coordinate(dim), kernel.constant(DType::I64, Number::Int(i64::MAX)));
        let position = kernel.select(wins, here, never);
        kernel.reduce(Reduce::Min, position, out);
        self.step(Work::Kernel(kernel));
    }

    fn gather(&mut self, node: &Node, out: &View) {
        let (x, dim) = (self.stored(node.operands[0]), node.operator.dim());
        let mut index = self.value(node.operands[1]);
        if node.op() == Op::IndexSelect {
            (dim + 1..out.shape.len()).for_each(|_| index.view = index.view.repeat(1, 1));
        }
        let mut kernel = Kernel::new(&out.shape);
        let (base, index) = (x.slice(dim, 0, 1, 1).broadcast(&out.shape), index.read(&mut kernel));
        let (size, stride) = (x.shape[dim], x.strides[dim]);
        let element = kernel.push(x.dtype, Expr::Gather { base, index, size, stride });
        kernel.store(element, out);
        self.step(Work::Kernel(kernel));
    }

    fn scatter(&mut self, node: &Node, out: &View) {
        let dims = outermost(node.operator.dim(), &self.layouts[node.operands[0]]);
        let [base, index, source] = [0, 1, 2].map(|operand| self.stored(node.operands[operand]));
        let [base, source, out] = [&base, &source, out].map(|view| view.permute(&dims));
        let accumulate = node.op() == Op::IndexAdd;
        self.step(Work::Scatter(Box::new(Scatter { base, index, source, accumulate, out })));
    }
}

fn pointwise(op: Op, operands: &[ExprId]) -> Expr {
    match (op, vocabulary::unary(op), vocabulary::binary(op), operands) {
        (Op::Cast, .., &[x]) => Expr::Cast(x),
        (Op::Where, .., &[condition, x, y]) => Expr::Select(condition, x, y),
        (_, Some(unary), _, &[x]) => Expr::Unary(unary, x),
        (_, _, Some(binary), &[x, y]) => Expr::Binary(binary, x, y),
        _ => unreachable!("`{}` is not pointwise", op.name()),
    }
}
