//! The elements of products and reductions on one rank.

use super::tensor::{Axes, Tensor};
use super::{Case, Index, Meant, TensorId};
use crate::ir::{Op, ReduceOp};
use crate::prove::term::{AXIS, Function, Kind, Monoid, ONE, RANK, Term, ZERO};

impl Case<'_> {
    pub(super) fn multiplied(&mut self, product: &Tensor, rank: Term, index: Index) -> Meant<Term> {
        let [a, b] = [2, 1].map(|back| product.operands[product.operands.len() - back].tensor);
        let (shape, [left, right]) =
            (product.shape.on(rank), [a, b].map(|x| self.tensors[x].shape.on(rank)));
        let (depth, two) = (left.at_axis(ZERO), Term::number(2));
        let terms = self.series(depth, |case, at| {
            let own = index.narrowed(&left, &shape, two).with(ZERO, at);
            let other = index.narrowed(&right, &shape, two).with(ONE, at);
            Ok(case.element(a, rank, own)? * case.element(b, rank, other)?)
        })?;
        let Some(flat) = index.flat else { return Ok(terms.fold(Monoid::Sum)) };
        // With one matrix on the right, all the rows on the left are alike.
        let (row, column) = flat.in_blocks_of(shape.at_axis(ZERO));
        let by_rows = self.series(depth, |case, at| {
            let own = case.element(a, rank, Index::from_flat(row * depth + at, &left))?;
            Ok(own * case.element(b, rank, Index::single(column).with(ONE, at))?)
        })?;
        let is_matrix = right.len.equals(two);
        Ok(is_matrix.select(by_rows.fold(Monoid::Sum), terms.fold(Monoid::Sum)))
    }

    pub(super) fn reduced(
        &mut self,
        id: TensorId,
        (op, axes): (Op, &Axes),
        rank: Term,
        index: Index,
    ) -> Meant<Term> {
        let x = self.tensors[id].operands[0].tensor;
        let (monoid, shape) =
            (monoid_of(op.combiner().unwrap_or(ReduceOp::Sum)), self.tensors[x].shape.on(rank));
        let mut folded = match (axes, index.flat) {
            (Axes::Listed(axes), Some(flat)) if let [axis] = axes[..] => {
                let stride = self.stride(&self.tensors[x].shape.clone(), axis)?.with(RANK, rank);
                let ((outer, inner), size) = (flat.in_blocks_of(stride), shape.at_axis(axis));
                let index =
                    |at: Term| Index::from_flat((outer * size + at) * stride + inner, &shape);
                self.series(size, |case, at| case.combinand(monoid, x, rank, index(at)))?
                    .fold(monoid)
            }
            (Axes::Listed(axes), _) => self.folded(monoid, x, axes, rank, index)?,
            (Axes::Set(has), _) => {
                let has = has.with(RANK, rank);
                let items = self.array(has.select(shape.by_axis, ONE), |case, own| {
                    case.combinand(monoid, x, rank, index.with_some(has, own.loosely_at(AXIS)))
                });
                items?.fold(monoid)
            }
        };
        if let (Axes::Set(_), Some(_)) = (axes, index.flat) {
            let item =
                |case: &mut Self, at| case.combinand(monoid, x, rank, Index::from_flat(at, &shape));
            let is_total = self.tensors[id].shape.on(rank).product().equals(ONE);
            folded = is_total.select(self.series(shape.product(), item)?.fold(monoid), folded);
        }
        let extreme =
            Kind::Apply(Function::Extreme(monoid), self.dtypes.tag(self.tensors[x].dtype));
        Ok(match monoid.ignores_repeats() {
            true => Term::new(Kind::Join(monoid), [Term::new(extreme, []), folded]),
            false => folded,
        })
    }

    fn folded(
        &mut self,
        monoid: Monoid,
        x: TensorId,
        axes: &[Term],
        rank: Term,
        index: Index,
    ) -> Meant<Term> {
        let [axis, rest @ ..] = axes else { return self.combinand(monoid, x, rank, index) };
        // An axis that is listed again is left to that later binder.
        let is_repeated = Term::any(rest.iter().map(|other| other.equals(*axis)));
        let count = is_repeated.select(ONE, self.tensors[x].size(rank, *axis));
        let items = self
            .series(count, |case, at| case.folded(monoid, x, rest, rank, index.with(*axis, at)));
        Ok(items?.fold(monoid))
    }

    /// An element that is combined with others by `monoid`.
    pub(super) fn combinand(
        &mut self,
        monoid: Monoid,
        x: TensorId,
        rank: Term,
        index: Index,
    ) -> Meant<Term> {
        match monoid {
            Monoid::Sum | Monoid::Product => self.element(x, rank, index),
            _ => self.stored_element(x, rank, index),
        }
    }
}

pub(super) fn monoid_of(how: ReduceOp) -> Monoid {
    match how {
        ReduceOp::Sum | ReduceOp::Avg => Monoid::Sum,
        ReduceOp::Prod => Monoid::Product,
        ReduceOp::Max => Monoid::Max,
        ReduceOp::Min => Monoid::Min,
        ReduceOp::And => Monoid::And,
        ReduceOp::Or => Monoid::Or,
        ReduceOp::Xor => Monoid::Xor,
    }
}
