//! Lists of numbers of any length: shapes, permutations and sets of dimensions.

use crate::prove::term::{AXIS, ONE, RANK, Term, ZERO};

#[derive(Clone, PartialEq)]
pub(super) struct List {
    pub len: Term,
    /// The item at `AXIS`, which counts from the end. It is 1 beyond the list, as a size is.
    pub by_axis: Term,
    /// The items, if they are written out.
    pub items: Option<Vec<Term>>,
    /// Whether `AXIS` is an item.
    pub has: Option<Term>,
    /// If the list is a permutation of `0..len`, the index at which it has `AXIS`.
    pub inverse: Option<Term>,
    /// Whether no item is negative.
    pub is_natural: bool,
}

impl List {
    /// `by_axis` must be 1 beyond `len`.
    pub fn of_sizes(len: Term, by_axis: Term) -> Self {
        Self { len, by_axis, items: None, has: None, inverse: None, is_natural: true }
    }

    pub fn from_fn(len: Term, item: impl FnOnce(Term) -> Term) -> Self {
        let index = Term::variable();
        let by_axis = AXIS.below(len).select(item(index).with(index, len - ONE - AXIS), ONE);
        Self { is_natural: false, ..Self::of_sizes(len, by_axis) }
    }

    pub fn written(items: Vec<Term>) -> Self {
        let from_end = items.iter().rev().zip(0..);
        let by_axis = from_end
            .fold(ONE, |rest, (&item, at)| AXIS.equals(Term::number(at)).select(item, rest));
        Self {
            has: Some(Term::any(items.iter().map(|&item| AXIS.equals(item)))),
            is_natural: items.iter().all(|item| item.as_number().is_some_and(|n| n >= 0)),
            items: Some(items.clone()),
            ..Self::of_sizes(Term::number(items.len() as i128), by_axis)
        }
    }

    /// The permutation of `0..len` that has these items, and has each value at that index.
    pub fn permutation(
        len: Term,
        item: impl FnOnce(Term) -> Term,
        index: impl FnOnce(Term) -> Term,
    ) -> Self {
        let (has, inverse) = (Some(AXIS.indexes(len)), Some(index(AXIS)));
        Self { has, inverse, is_natural: true, ..Self::from_fn(len, item) }
    }

    pub fn range(len: Term) -> Self {
        Self::permutation(len, |index| index, |value| value)
    }

    /// The permutation that takes the item at `from` out and puts it in at `to`.
    pub fn moving(len: Term, from: Term, to: Term) -> Self {
        let source = |from: Term, to: Term, index: Term| {
            let others = to.below(index).select(index - ONE, index);
            index.equals(to).select(from, others.at_least(from).select(others + ONE, others))
        };
        Self::permutation(len, |index| source(from, to, index), |value| source(to, from, value))
    }

    /// The sizes on `rank`.
    pub fn on(&self, rank: Term) -> Self {
        Self::of_sizes(self.len, self.by_axis.with(RANK, rank))
    }

    /// `index` must be in `0..len`.
    pub fn item(&self, index: Term) -> Term {
        self.at_axis(self.len - ONE - index)
    }

    pub fn at_axis(&self, axis: Term) -> Term {
        self.by_axis.with(AXIS, axis)
    }

    /// Where it first has `value`, if it has it.
    pub fn index_of(&self, value: Term) -> Option<Term> {
        let search = |items: &Vec<Term>| {
            let numbered = items.iter().enumerate().rev();
            numbered.fold(ZERO, |later, (at, &item)| {
                item.equals(value).select(Term::number(at as i128), later)
            })
        };
        self.inverse.map(|inverse| inverse.with(AXIS, value)).or(self.items.as_ref().map(search))
    }

    /// The items at `indices`, which are not negative.
    pub fn permuted(&self, indices: &Self) -> Self {
        let list = Self::from_fn(indices.len, |index| self.item(indices.item(index)));
        Self { is_natural: self.is_natural, ..list }
    }

    pub fn with_axis(&self, axis: Term, item: Term) -> Self {
        let by_axis = AXIS.equals(axis).select(item, self.by_axis);
        Self { is_natural: false, ..Self::of_sizes(self.len, by_axis) }
    }

    /// With `item` at `axis`, and the items from there on one axis further out.
    pub fn with_new_axis(&self, axis: Term, item: Term) -> Self {
        let others = AXIS.below(axis).select(self.by_axis, self.at_axis(AXIS - ONE));
        let by_axis = AXIS.equals(axis).select(item, others);
        Self { is_natural: false, ..Self::of_sizes(self.len + ONE, by_axis) }
    }

    pub fn without_axis(&self, axis: Term) -> Self {
        let by_axis = AXIS.below(axis).select(self.by_axis, self.at_axis(AXIS + ONE));
        Self { is_natural: self.is_natural, ..Self::of_sizes(self.len - ONE, by_axis) }
    }

    pub fn joined(&self, other: &Self) -> Self {
        if let Some((own, others)) = self.items.as_ref().zip(other.items.as_ref()) {
            return Self::written([&own[..], others].concat());
        }
        let by_axis = AXIS.below(other.len).select(other.by_axis, self.at_axis(AXIS - other.len));
        Self {
            has: self.has.zip(other.has).map(|(own, other)| Term::any([own, other])),
            is_natural: self.is_natural && other.is_natural,
            ..Self::of_sizes(self.len + other.len, by_axis)
        }
    }

    /// The product of the items at the `count` axes from `first` on.
    pub fn volume(&self, first: Term, count: Term) -> Term {
        Term::series(count, |axis| self.at_axis(first + axis)).volume()
    }

    /// The product of the items after `axis` in the list: the stride of a dimension.
    pub fn inner(&self, axis: Term) -> Term {
        self.volume(ZERO, axis)
    }

    /// The product of the items before `axis` in the list.
    pub fn outer(&self, axis: Term) -> Term {
        self.volume(axis + ONE, self.len - ONE - axis)
    }

    pub fn product(&self) -> Term {
        self.volume(ZERO, self.len)
    }

    /// With each term of an item changed by `new`, which must keep 1 as it is.
    pub fn map(&self, new: impl Fn(Term) -> Term) -> Self {
        match &self.items {
            Some(items) => Self::written(items.iter().map(|&item| new(item)).collect()),
            None => Self { by_axis: new(self.by_axis), ..self.clone() },
        }
    }
}

/// An index into `len` items, counted from 0 even if `index` counts from the end.
pub(super) fn from_start(index: Term, len: Term) -> Term {
    index.below(ZERO).select(index + len, index)
}
