//! The tensors of the reference evaluator. Knows nothing of operators or ranks.

use std::borrow::Cow;
use std::fmt;

use itertools::Itertools;

use crate::ir::DType;

/// One element: any float as an f64, any integer or bool as its low 64 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cell(u64);

impl Cell {
    pub fn real(self) -> f64 {
        f64::from_bits(self.0)
    }

    pub fn whole(self, dtype: DType) -> i128 {
        if dtype == DType::U64 { self.0.into() } else { (self.0 as i64).into() }
    }

    /// The nearest f64 to an element of any dtype.
    pub fn number(self, dtype: DType) -> f64 {
        if dtype.is_float() { self.real() } else { self.whole(dtype) as f64 }
    }

    /// Whether the bits are equal, counting all NaNs as one.
    pub fn is_identical(self, other: Self, dtype: DType) -> bool {
        self == other || (dtype.is_float() && self.real().is_nan() && other.real().is_nan())
    }
}

impl From<f64> for Cell {
    fn from(value: f64) -> Self {
        Self(value.to_bits())
    }
}

impl From<i128> for Cell {
    fn from(value: i128) -> Self {
        Self(value as u64)
    }
}

impl From<bool> for Cell {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

/// Dense and row-major. A plain number is a scalar of f64 or i64.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub cells: Vec<Cell>,
}

impl Tensor {
    pub fn filled(dtype: DType, shape: Vec<usize>, cell: Cell) -> Self {
        Self { dtype, cells: vec![cell; shape.iter().product()], shape }
    }

    pub fn numbers(&self) -> impl Iterator<Item = f64> {
        self.cells.iter().map(|cell| cell.number(self.dtype))
    }

    pub fn is_identical(&self, other: &Self) -> bool {
        let mut pairs = self.cells.iter().zip(&other.cells);
        self.shape == other.shape && pairs.all(|(a, &b)| a.is_identical(b, self.dtype))
    }

    /// The numbers of elements before `dim`, along it and after it.
    pub fn around(&self, dim: usize) -> (usize, usize, usize) {
        let (before, after) = (&self.shape[..dim], &self.shape[dim + 1..]);
        (before.iter().product(), self.shape[dim], after.iter().product())
    }

    /// The slices along `dim` at `positions`.
    pub fn select(&self, dim: usize, positions: impl IntoIterator<Item = usize>) -> Self {
        let (positions, (outer, size, inner)) = (Vec::from_iter(positions), self.around(dim));
        let mut cells = Vec::with_capacity(outer * positions.len() * inner);
        for (block, position) in (0..outer).cartesian_product(&positions) {
            cells.extend_from_slice(&self.cells[(block * size + position) * inner..][..inner]);
        }
        Self { dtype: self.dtype, shape: self.shape_with(dim, positions.len()), cells }
    }

    /// Joins one or more tensors along `dim`.
    pub fn concat(parts: &[&Self], dim: usize) -> Self {
        let shape = parts[0].shape_with(dim, parts.iter().map(|part| part.shape[dim]).sum());
        let (outer, _, inner) = parts[0].around(dim);
        let mut cells = Vec::with_capacity(shape.iter().product());
        for (block, part) in (0..outer).cartesian_product(parts) {
            let len = part.shape[dim] * inner;
            cells.extend_from_slice(&part.cells[block * len..][..len]);
        }
        Self { dtype: parts[0].dtype, shape, cells }
    }

    pub fn transpose(&self, perm: &[usize]) -> Self {
        let strides = self.strides();
        self.restride(perm.iter().map(|&dim| (self.shape[dim], strides[dim])).collect())
    }

    pub fn broadcast(&self, shape: &[usize]) -> Cow<'_, Self> {
        if self.shape == shape {
            return Cow::Borrowed(self);
        }
        let own = self.shape.iter().zip(self.strides());
        let strides = own.map(|(&size, stride)| if size == 1 { 0 } else { stride });
        let strides = std::iter::repeat_n(0, shape.len() - self.shape.len()).chain(strides);
        Cow::Owned(self.restride(shape.iter().copied().zip(strides).collect()))
    }

    pub fn shape_with(&self, dim: usize, size: usize) -> Vec<usize> {
        let mut shape = self.shape.clone();
        shape[dim] = size;
        shape
    }

    fn strides(&self) -> Vec<usize> {
        (0..self.shape.len()).map(|dim| self.around(dim).2).collect()
    }

    /// The tensor with these dimensions, each a size and the step that it takes through `self`.
    fn restride(&self, dims: Vec<(usize, usize)>) -> Self {
        fn copy(from: &[Cell], start: usize, dims: &[(usize, usize)], to: &mut Vec<Cell>) {
            match *dims {
                [] => to.push(from[start]),
                [(size, step)] => to.extend((0..size).map(|i| from[start + i * step])),
                [(size, step), ..] => {
                    (0..size).for_each(|i| copy(from, start + i * step, &dims[1..], to));
                }
            }
        }
        let shape = dims.iter().map(|&(size, _)| size).collect_vec();
        let mut cells = Vec::with_capacity(shape.iter().product());
        copy(&self.cells, 0, &dims, &mut cells);
        Self { dtype: self.dtype, shape, cells }
    }

    fn spell(&self, shape: &[usize], cells: &[Cell]) -> String {
        if let [size, rest @ ..] = shape {
            let len = rest.iter().product::<usize>();
            let mut rows = (0..*size).map(|row| self.spell(rest, &cells[row * len..][..len]));
            return format!("[{}]", rows.join(", "));
        }
        let (cell, real) = (cells[0], cells[0].real());
        let text = match self.dtype {
            DType::Bool => (cell != Cell::default()).to_string(),
            dtype if dtype.is_integer() => cell.whole(dtype).to_string(),
            // Nine digits tell any two f32 apart, but two f64 may need all of theirs.
            DType::F64 => format!("{real:?}"),
            _ => format!("{:?}", real as f32),
        };
        text.trim_end_matches(".0").to_lowercase()
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spell(&self.shape, &self.cells))
    }
}
