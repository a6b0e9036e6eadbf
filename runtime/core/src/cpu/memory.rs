//! A rank's arena on the host, read and written through views.

use crate::dtype::{Word, specialized};
use crate::plan::{Plan, View};
use crate::{Error, Result};

pub(super) struct Memory<'a> {
    plan: &'a Plan,
    pub arena: Vec<u8>,
}

impl<'a> Memory<'a> {
    pub(super) fn new(plan: &'a Plan) -> Result<Self> {
        let bytes = plan.arena_bytes();
        let mut arena = Vec::new();
        arena
            .try_reserve_exact(bytes)
            .map_err(|_| Error::Failed(format!("the plan needs {bytes} bytes of memory")))?;
        arena.resize(bytes, 0);
        Ok(Self { plan, arena })
    }

    /// The bytes of a contiguous view.
    pub(super) fn bytes(&self, view: &View) -> &[u8] {
        &self.arena[self.plan.bytes_of(view)]
    }

    pub(super) fn bytes_mut(&mut self, view: &View) -> &mut [u8] {
        &mut self.arena[self.plan.bytes_of(view)]
    }

    /// Fills `words` from the view's buffer, with the elements `start + i * stride`.
    pub(super) fn load(&self, view: &View, start: isize, stride: isize, words: &mut [Word]) {
        let (dtype, bytes) = (view.dtype, &self.arena[self.plan.buffers[view.buffer.0].clone()]);
        specialized!(dtype, {
            for (i, word) in words.iter_mut().enumerate() {
                *word = dtype.load(bytes, (start + i as isize * stride) as usize);
            }
        })
    }

    /// The inverse of [`Memory::load`], which rounds to the view's dtype.
    pub(super) fn store(&mut self, view: &View, start: isize, stride: isize, words: &[Word]) {
        let bytes = &mut self.arena[self.plan.buffers[view.buffer.0].clone()];
        let dtype = view.dtype;
        specialized!(dtype, {
            for (i, &word) in words.iter().enumerate() {
                dtype.store(bytes, (start + i as isize * stride) as usize, word);
            }
        })
    }

    /// All elements of the view, in row-major order.
    pub(super) fn read(&self, view: &View) -> Vec<Word> {
        let mut words = vec![0; view.len()];
        let (len, stride) = last_dim(view);
        for (line, words) in words.chunks_mut(len).enumerate() {
            self.load(view, view.offset + offset(&view.shape, &view.strides, line), stride, words);
        }
        words
    }

    /// The inverse of [`Memory::read`].
    pub(super) fn write(&mut self, view: &View, words: &[Word]) {
        let (len, stride) = last_dim(view);
        for (line, words) in words.chunks(len).enumerate() {
            self.store(view, view.offset + offset(&view.shape, &view.strides, line), stride, words);
        }
    }
}

/// The size, at least 1, and the stride of the last dimension.
pub(super) fn last_dim(view: &View) -> (usize, isize) {
    (view.shape.last().map_or(1, |&size| size.max(1)), view.strides.last().copied().unwrap_or(0))
}

/// Where a line along the last dimension starts, counting lines in row-major order.
pub(super) fn offset(shape: &[usize], strides: &[isize], mut line: usize) -> isize {
    let mut offset = 0;
    for (&size, &stride) in shape.iter().zip(strides).rev().skip(1) {
        offset += (line % size) as isize * stride;
        line /= size;
    }
    offset
}
