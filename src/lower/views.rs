//! Operators that only change how a value is looked at.

use super::builder::{Builder, Value};
use super::{operands_on, vocabulary};
use crate::ir::{NodeId, Op, Operator};

impl Builder<'_> {
    pub(super) fn view(&mut self, id: NodeId) -> Value {
        let node = &self.graph[id];
        let (operator, shape) = (&node.operator, self.shape(id));
        let operand = self.value(operands_on(node, self.rank)[0]);
        let along = |start: usize, step: isize| {
            let dim = operator.dim();
            operand.view.slice(dim, start, shape[dim], step)
        };
        let view = match node.op() {
            Op::ByRank | Op::Fence | Op::AsComplex | Op::AsReal => return operand,
            Op::Transpose => operand.view.permute(&operator.perm()),
            Op::Expand => operand.view.broadcast(&shape),
            Op::Slice => {
                along(self.size(id, Operator::start), self.size(id, Operator::step) as isize)
            }
            Op::Flip => along(shape[operator.dim()].saturating_sub(1), -1),
            Op::Shard => {
                let (group, sizes) = (operator.group(), &node.ty.shape()[operator.dim()]);
                let before = &group.peers(self.rank)[..group.position(self.rank)];
                // Equal shares are of this rank's own operand, which may be longer than a peer's.
                let uneven = operator.sizes().is_some();
                let share =
                    |&rank: &usize| vocabulary::size(sizes, if uneven { rank } else { self.rank });
                along(before.iter().map(share).sum(), 1)
            }
            Op::Reshape => match operand.view.reshape(&shape) {
                Some(view) => view,
                None => {
                    let copy = self.dense(&operand, &Vec::from_iter(0..operand.view.shape.len()));
                    return copy.reshape(&shape).expect("a contiguous view takes any shape").into();
                }
            },
            op => unreachable!("`{}` is not a view", op.name()),
        };
        Value { view, ..operand }
    }
}
