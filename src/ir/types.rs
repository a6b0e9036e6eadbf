//! The types of values.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use super::{DType, Int};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TensorType {
    pub dtype: DType,
    pub shape: Arc<[Int]>,
}

impl TensorType {
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = Int>) -> Self {
        Self { dtype, shape: shape.into_iter().collect() }
    }

    pub fn ndim(&self) -> usize {
        self.shape.len()
    }

    pub fn numel(&self) -> Int {
        Int::product(self.shape.iter())
    }

    /// The shape on `rank`, if it is known ahead of the run.
    pub fn shape_at(&self, rank: usize) -> Option<Vec<usize>> {
        self.shape.iter().map(|size| usize::try_from(size.at(rank)?).ok()).collect()
    }

    pub fn with_size(&self, dim: usize, size: Int) -> Self {
        let mut shape = self.shape.to_vec();
        shape[dim] = size;
        Self::new(self.dtype, shape)
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, shape: self.shape.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Type {
    Tensor(TensorType),
    /// A plain whole number, which takes the dtype of the tensor that it meets.
    Integer,
    /// A plain number that may have a fraction, and so can only meet a float tensor.
    Real,
    /// The results of an operator that has several.
    Tuple(Arc<[Type]>),
    /// What an opaque operator returns when the input did not say.
    Unknown,
}

impl Type {
    pub fn tensor(&self) -> Option<&TensorType> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// A number has the shape of a scalar.
    pub fn shape(&self) -> &[Int] {
        self.tensor().map_or(&[], |tensor| &tensor.shape)
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Integer | Self::Real)
    }

    /// Whether the two are proved equal, which an unknown size never is.
    pub fn same_as(&self, other: &Self) -> bool {
        self == other && *self != Self::Unknown && !self.shape().contains(&Int::Unknown)
    }
}

impl From<TensorType> for Type {
    fn from(tensor: TensorType) -> Self {
        Self::Tensor(tensor)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, self.shape.iter().format(", "))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => write!(f, "{tensor}"),
            Self::Integer => f.write_str("integer"),
            Self::Real => f.write_str("real"),
            Self::Tuple(items) => write!(f, "({})", items.iter().format(", ")),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}
