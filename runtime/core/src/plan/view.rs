//! Strided windows on buffers.

use std::ops::Range;

use super::BufferId;
use crate::DType;

/// A tensor inside a buffer. Offset and strides count elements; strides may be zero or negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct View {
    pub buffer: BufferId,
    pub dtype: DType,
    pub offset: isize,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
}

impl View {
    /// A view that fills `buffer` in row-major order.
    pub fn row_major(buffer: BufferId, dtype: DType, shape: &[usize]) -> Self {
        Self::dense(buffer, dtype, shape, &Vec::from_iter(0..shape.len()))
    }

    /// A view that fills `buffer` with its dimensions nested in `order`, outermost first.
    pub fn dense(buffer: BufferId, dtype: DType, shape: &[usize], order: &[usize]) -> Self {
        let mut strides = vec![0; shape.len()];
        let mut stride = 1_isize;
        for &dim in order.iter().rev() {
            strides[dim] = stride;
            stride = stride.saturating_mul(shape[dim].max(1) as isize);
        }
        Self { buffer, dtype, offset: 0, shape: shape.to_vec(), strides }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().fold(1, |len, &size| len.saturating_mul(size))
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.reshape(&[self.len()]).is_some_and(|flat| flat.len() <= 1 || flat.strides == [1])
    }

    /// Dimension `i` of the result is dimension `dims[i]` of this view.
    pub fn permute(&self, dims: &[usize]) -> Self {
        let shape = dims.iter().map(|&dim| self.shape[dim]).collect();
        let strides = dims.iter().map(|&dim| self.strides[dim]).collect();
        Self { shape, strides, ..*self }
    }

    /// Swaps the last two dimensions.
    pub fn transposed(&self) -> Self {
        let mut dims = Vec::from_iter(0..self.shape.len());
        dims.swap(self.shape.len() - 2, self.shape.len() - 1);
        self.permute(&dims)
    }

    /// Keeps `len` positions along `dim`, from `start` and `step` apart.
    pub fn slice(&self, dim: usize, start: usize, len: usize, step: isize) -> Self {
        let mut view = self.clone();
        view.offset += start as isize * view.strides[dim];
        view.shape[dim] = len;
        view.strides[dim] *= if len > 1 { step } else { 1 };
        view
    }

    /// Inserts a dimension along which the elements repeat.
    pub fn repeat(&self, dim: usize, size: usize) -> Self {
        let mut view = self.clone();
        view.shape.insert(dim, size);
        view.strides.insert(dim, 0);
        view
    }

    /// Repeats the elements to fill `shape`, by NumPy's rules.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides = vec![0; shape.len()];
        let own = self.shape.iter().zip(&self.strides).rev();
        for (stride, (&size, &own_stride)) in strides.iter_mut().rev().zip(own) {
            *stride = if size == 1 { 0 } else { own_stride };
        }
        Self { shape: shape.to_vec(), strides, ..*self }
    }

    /// The same elements in the same row-major order under another shape, if strides can say so.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        if self.is_empty() {
            return Some(Self::row_major(self.buffer, self.dtype, shape));
        }
        let old = self.shape.iter().copied().zip(self.strides.iter().copied());
        let mut old = old.filter(|&(size, _)| size != 1).rev();
        let mut strides = vec![0; shape.len()];
        // These track the unused part of a run of old dimensions that can be merged into one.
        let (mut remaining, mut stride) = (1, 1);
        for (dim, &size) in shape.iter().enumerate().rev() {
            while remaining % size.max(1) != 0 {
                let (outer_size, outer_stride) = old.next()?;
                if remaining == 1 {
                    stride = outer_stride;
                } else if outer_stride != stride * remaining as isize {
                    return None;
                }
                remaining *= outer_size;
            }
            strides[dim] = stride;
            stride *= size as isize;
            remaining /= size.max(1);
        }
        Some(Self { shape: shape.to_vec(), strides, ..*self })
    }

    /// The lowest element reached and one past the highest, in a view that is not empty.
    pub(crate) fn reach(&self) -> Range<i128> {
        let mut reach = self.offset as i128..self.offset as i128 + 1;
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            let extent = (size as i128 - 1) * stride as i128;
            reach.start = reach.start.saturating_add(extent.min(0));
            reach.end = reach.end.saturating_add(extent.max(0));
        }
        reach
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strides_after(view: &View, shape: &[usize]) -> Option<Vec<isize>> {
        view.reshape(shape).map(|view| view.strides)
    }

    #[test]
    fn reshape_is_a_view_exactly_when_strides_allow() {
        let matrix = View::row_major(BufferId(0), DType::F32, &[4, 6]);
        assert_eq!(strides_after(&matrix, &[3, 8]), Some(vec![8, 1]));
        assert_eq!(strides_after(&matrix.transposed(), &[2, 3, 4]), Some(vec![3, 1, 6]));
        assert_eq!(strides_after(&matrix.transposed(), &[24]), None);
        assert_eq!(strides_after(&matrix.slice(1, 0, 3, 2), &[12]), Some(vec![2]));
        assert_eq!(strides_after(&matrix.slice(1, 0, 3, 1), &[12]), None);
        assert_eq!(strides_after(&matrix.repeat(0, 2), &[2, 24]), Some(vec![0, 1]));
    }
}
