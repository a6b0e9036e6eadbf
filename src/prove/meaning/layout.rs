//! The elements of the operators that cut or join tensors along one axis.
//!
//! For such an operator a tensor is some rows, one for each index of the axes further out. So the
//! same formula serves a coordinate and a position within a row.

use super::function::across;
use super::{Case, Index, List, Meant, Operand, TensorId};
use crate::prove::term::{GroupId, MEMBER, ONE, RANK, Term, ZERO};

/// An element's place along one axis.
#[derive(Clone, Copy)]
pub(super) struct Place {
    index: Index,
    axis: Term,
    /// The row that it is in, if the index is flat.
    row: Option<Term>,
    /// Its coordinate, or its position within the row.
    pub at: Term,
}

impl Case<'_> {
    /// What one step along `axis` of `shape` adds to a place in a tensor, if the index is `index`.
    /// `shape` and the result mention `RANK`.
    fn unit(&mut self, shape: &List, axis: Term, index: Index) -> Meant<Term> {
        if index.flat.is_some() { self.stride(shape, axis) } else { Ok(ONE) }
    }

    /// How many places there are along `axis`.
    fn span(&mut self, shape: &List, axis: Term, index: Index) -> Meant<Term> {
        Ok(self.unit(shape, axis, index)? * shape.at_axis(axis))
    }

    fn place(index: Index, shape: &List, axis: Term, span: Term) -> Place {
        let (row, at) = match index.flat.map(|flat| flat.in_blocks_of(span)) {
            Some((row, at)) => (Some(row), at),
            None => (None, index.at(axis, shape)),
        };
        Place { index, axis, row, at }
    }

    /// The index into `shape` on `rank` that is `at` where `place` is.
    fn moved(&mut self, place: Place, at: Term, shape: &List, rank: Term) -> Meant<Index> {
        let Some(row) = place.row else { return Ok(place.index.with(place.axis, at)) };
        let span = self.span(shape, place.axis, place.index)?.with(RANK, rank);
        Ok(Index::from_flat(row * span + at, &shape.on(rank)))
    }

    /// From an index into `part`, which starts at `start` of `whole`, the one into that.
    pub(super) fn within_whole(
        &mut self,
        [part, whole]: [&List; 2],
        axis: Term,
        start: Term,
        rank: Term,
        index: Index,
    ) -> Meant<Index> {
        let span = self.span(part, axis, index)?.with(RANK, rank);
        let place = Self::place(index, &part.on(rank), axis, span);
        let unit = self.unit(whole, axis, index)?.with(RANK, rank);
        self.moved(place, start * unit + place.at, whole, rank)
    }

    /// For an index into a gather of each rank's `part`, the sender and the index there.
    pub(super) fn within_part(
        &mut self,
        [part, whole]: [&List; 2],
        axis: Term,
        (group, sizes): (GroupId, Option<Term>),
        rank: Term,
        index: Index,
    ) -> Meant<(Term, Index)> {
        let (span, unit) = (self.span(part, axis, index)?, self.unit(part, axis, index)?);
        let spans = match sizes {
            None => Term::series(Term::ranks(group, rank), |_| span.with(RANK, rank)),
            Some(sizes) => across(sizes * unit.with(RANK, rank), group, rank),
        };
        self.span(whole, axis, index)?;
        let place = Self::place(index, &whole.on(rank), axis, spans.total());
        let (position, at) = spans.locate(place.at);
        let peer = Term::peer(group, rank, position);
        Ok((peer, self.moved(place, at, part, peer)?))
    }

    /// The size along `axis` of all the tensors of `operand` together.
    pub(super) fn extent(&self, operand: Operand, rank: Term, axis: Term) -> Term {
        self.pieces(operand, rank, axis).total()
    }

    fn pieces(&self, operand: Operand, rank: Term, axis: Term) -> Term {
        let size = self.tensors[operand.tensor].size(rank, axis);
        match operand.count {
            Some(count) => Term::series(count, |member| size.with(MEMBER, member)),
            None => Term::series(ONE, |_| size),
        }
    }

    pub(super) fn concatenated(
        &mut self,
        operands: &[Operand],
        axis: Term,
        at: Term,
        rank: Term,
        index: Index,
    ) -> Meant<Term> {
        let [first, rest @ ..] = operands else { return Ok(ZERO) };
        let pieces = self.pieces(*first, rank, axis);
        let own = match first.count {
            None => self.element(first.tensor, rank, index.with(axis, at))?,
            Some(_) => {
                let (member, at) = pieces.locate(at);
                self.element(first.tensor, rank, index.with(axis, at))?.with(MEMBER, member)
            }
        };
        if rest.is_empty() {
            return Ok(own);
        }
        let later = self.concatenated(rest, axis, at - pieces.total(), rank, index)?;
        Ok(at.below(pieces.total()).select(own, later))
    }

    /// What `of` gives for the tensor with the index `pick` among `operands`.
    pub(super) fn picked(
        &mut self,
        operands: &[Operand],
        pick: Term,
        of: &mut dyn FnMut(&mut Self, TensorId) -> Meant<Term>,
    ) -> Meant<Term> {
        let [first, rest @ ..] = operands else { return Ok(ZERO) };
        let own = of(self, first.tensor)?.with(MEMBER, first.count.map_or(MEMBER, |_| pick));
        if rest.is_empty() {
            return Ok(own);
        }
        let count = first.count.unwrap_or(ONE);
        Ok(pick.below(count).select(own, self.picked(rest, pick - count, of)?))
    }
}
