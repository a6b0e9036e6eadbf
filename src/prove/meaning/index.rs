//! Which element of a tensor is meant.

use super::List;
use crate::prove::term::{AXIS, Kind, ONE, Term, ZERO};

/// An index within a shape that goes with it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Index {
    /// The coordinate along `AXIS`.
    coordinates: Term,
    /// Whether the coordinate along `AXIS` can be anything if the size there is 1. Broadcasting
    /// then changes no coordinate, and only an operator that computes with one asks for the size.
    is_loose: Term,
    /// The position in row-major order, if the coordinates were worked out from it. Operators then
    /// work on the position where they can, since a reshape keeps it.
    pub flat: Option<Term>,
}

impl Index {
    pub fn new(coordinates: Term) -> Self {
        Self { coordinates, is_loose: ZERO, flat: None }
    }

    pub fn of_vector(vector: Term) -> Self {
        Self::new(Term::new(Kind::Coordinate, [vector, AXIS]))
    }

    /// The index into a vector.
    pub fn single(coordinate: Term) -> Self {
        Self::new(ZERO).with(ZERO, coordinate)
    }

    pub fn from_flat(flat: Term, shape: &List) -> Self {
        let digit = flat.in_blocks_of(shape.inner(AXIS)).0.in_blocks_of(shape.by_axis).1;
        Self { flat: Some(flat), ..Self::new(AXIS.below(shape.len).select(digit, ZERO)) }
    }

    pub fn to_flat(self, shape: &List) -> Term {
        self.flat.unwrap_or_else(|| match shape.len.unrolled() {
            Some(axes) => axes
                .rev()
                .fold(ZERO, |outer, axis| outer * shape.at_axis(axis) + self.at(axis, shape)),
            None => {
                let sizes = Term::series(shape.len, |axis| shape.at_axis(axis));
                Term::new(Kind::Flat, [sizes, Term::series(shape.len, |axis| self.at(axis, shape))])
            }
        })
    }

    /// The coordinate along `axis` of `shape`.
    pub fn at(self, axis: Term, shape: &List) -> Term {
        let is_idle = Term::all([self.is_loose.with(AXIS, axis), shape.at_axis(axis).equals(ONE)]);
        is_idle.select(ZERO, self.loosely_at(axis))
    }

    /// The coordinate along `axis`, unless the size there is 1.
    pub fn loosely_at(self, axis: Term) -> Term {
        self.coordinates.with(AXIS, axis)
    }

    /// The index that has along `AXIS` what this one has along `source`, for `count` axes.
    pub fn permuted(self, source: Term, count: Term) -> Self {
        let moved = |term: Term| AXIS.below(count).select(term.with(AXIS, source), ZERO);
        Self { coordinates: moved(self.coordinates), is_loose: moved(self.is_loose), flat: None }
    }

    pub fn with(self, axis: Term, coordinate: Term) -> Self {
        self.with_some(AXIS.equals(axis), coordinate)
    }

    /// With `coordinates` along each `AXIS` for which `is_new` holds.
    pub fn with_some(self, is_new: Term, coordinates: Term) -> Self {
        Self {
            coordinates: is_new.select(coordinates, self.coordinates),
            is_loose: Term::all([!is_new, self.is_loose]),
            flat: None,
        }
    }

    /// The index into `small` whose element is broadcast to this one of `large`, along the axes
    /// from `first` on.
    pub fn narrowed(self, small: &List, large: &List, first: Term) -> Self {
        match small.by_axis == large.by_axis {
            true => self,
            false => {
                let is_broadcast = if first == ZERO { ONE } else { AXIS.at_least(first) };
                Self { is_loose: Term::any([is_broadcast, self.is_loose]), flat: None, ..self }
            }
        }
    }
}
