//! Evaluates a fused kernel, one expression at a time over a block of points.

use super::memory::{Memory, offset};
use super::{BadIndex, arithmetic, position};
use crate::DType;
use crate::dtype::Word;
use crate::plan::{Expr, Kernel, Op, Reduce, View};

/// Small enough that a kernel's intermediate values stay in the cache.
const BLOCK: usize = 512;

/// Consecutive points along the kernel's last dimension.
#[derive(Clone, Copy)]
struct Block<'a> {
    shape: &'a [usize],
    line: usize,
    first: usize,
    len: usize,
}

impl Block<'_> {
    /// The offset of the first point under `strides`, and the distance between points.
    fn locate(self, strides: &[isize]) -> (isize, isize) {
        let stride = strides[strides.len() - 1];
        (offset(self.shape, strides, self.line) + self.first as isize * stride, stride)
    }
}

pub(super) fn run(kernel: &Kernel, memory: &mut Memory) -> Result<(), BadIndex> {
    let kernel = kernel.coalesced();
    let (shape, width) = (&kernel.shape[..], kernel.shape[kernel.shape.len() - 1]);
    let mut values = vec![Vec::new(); kernel.exprs.len()];
    let reductions = kernel
        .stores
        .iter()
        .filter_map(|store| Some((store.value, Totals::new(&kernel, store.reduce?, &store.to))));
    let mut reductions: Vec<_> = reductions.collect();

    for line in 0..shape[..shape.len() - 1].iter().product() {
        for first in (0..width).step_by(BLOCK) {
            let block = Block { shape, line, first, len: BLOCK.min(width - first) };
            for id in 0..values.len() {
                let (earlier, own) = values.split_at_mut(id);
                own[0].resize(block.len, 0);
                evaluate(&kernel.exprs, earlier, block, memory, &mut own[0])?;
            }
            for store in kernel.stores.iter().filter(|store| store.reduce.is_none()) {
                let (start, stride) = block.locate(&store.to.strides);
                memory.store(&store.to, store.to.offset + start, stride, &values[store.value]);
            }
            for (value, totals) in &mut reductions {
                totals.add(block, &values[*value]);
            }
        }
    }
    reductions.iter().for_each(|(_, totals)| memory.write(&totals.to, &totals.words));
    Ok(())
}

/// Computes the next expression, given the values of the `earlier` ones.
fn evaluate(
    exprs: &[Expr],
    earlier: &[Vec<Word>],
    block: Block,
    memory: &Memory,
    words: &mut [Word],
) -> Result<(), BadIndex> {
    let Expr { dtype, op } = &exprs[earlier.len()];
    match *op {
        Op::Load(ref view) => {
            let (start, stride) = block.locate(&view.strides);
            memory.load(view, view.offset + start, stride, words);
        }
        Op::Gather { ref base, index, size, stride } => {
            let (start, step) = block.locate(&base.strides);
            for (i, (word, &at)) in words.chunks_mut(1).zip(&earlier[index]).enumerate() {
                let row = position(exprs[index].dtype, at, size)? as isize;
                memory.load(base, base.offset + start + i as isize * step + row * stride, 0, word);
            }
        }
        Op::Constant(number) => words.fill(dtype.word(number)),
        Op::Coordinate(ref weights) => {
            let (start, step) = block.locate(weights);
            words.iter_mut().zip(0..).for_each(|(word, i)| *word = (start + i * step) as Word);
        }
        Op::Cast(x) => {
            let from = exprs[x].dtype;
            words.iter_mut().zip(&earlier[x]).for_each(|(word, &x)| *word = dtype.cast(from, x));
        }
        Op::Unary(op, x) => {
            words.copy_from_slice(&earlier[x]);
            arithmetic::unary(op, *dtype, words);
            arithmetic::round(*dtype, words);
        }
        Op::Binary(op, x, y) => {
            words.copy_from_slice(&earlier[x]);
            arithmetic::binary(op, exprs[x].dtype, words, &earlier[y]);
            arithmetic::round(*dtype, words);
        }
        Op::Select(condition, x, y) => {
            for (i, word) in words.iter_mut().enumerate() {
                *word = if earlier[condition][i] != 0 { earlier[x][i] } else { earlier[y][i] };
            }
            arithmetic::round(*dtype, words);
        }
    }
    Ok(())
}

/// The running results of one reduction, in 64 bits.
struct Totals {
    reduce: Reduce,
    to: View,
    words: Vec<Word>,
    /// These strides map a point of the kernel to its index in `words`.
    strides: Vec<isize>,
    scratch: Vec<Word>,
}

impl Totals {
    fn new(kernel: &Kernel, reduce: Reduce, to: &View) -> Self {
        let mut to = to.clone();
        to.shape.iter_mut().zip(&kernel.reduced).filter(|dim| *dim.1).for_each(|dim| *dim.0 = 1);
        let wide = if to.dtype.is_float() { DType::F64 } else { to.dtype.compute() };
        let words = vec![wide.word(reduce.identity(to.dtype)); to.len()];
        let strides = View::row_major(to.buffer, wide, &to.shape).broadcast(&kernel.shape).strides;
        Self { reduce, to, words, strides, scratch: Vec::new() }
    }

    fn add(&mut self, block: Block, values: &[Word]) {
        let (op, dtype) = (self.reduce.combiner(), self.to.dtype);
        let (start, stride) = block.locate(&self.strides);
        if stride == 0 {
            self.scratch.clear();
            self.scratch.extend_from_slice(values);
            while self.scratch.len() > 1 {
                let half = self.scratch.len().div_ceil(2);
                let (low, high) = self.scratch.split_at_mut(half);
                arithmetic::binary(op, dtype, low, high);
                self.scratch.truncate(half);
            }
        }
        let values = if stride == 0 { &self.scratch } else { values };
        arithmetic::binary(op, dtype, &mut self.words[start as usize..], values);
    }
}
