//! Steps in which an element depends on others of its row or column: scans, sorts and scatters.

use super::memory::{Memory, last_dim};
use super::{BadIndex, arithmetic, position};
use crate::dtype::Word;
use crate::plan::{Binary, Scatter, View};

pub(super) fn cumsum(input: &View, out: &View, memory: &mut Memory) {
    let mut words = memory.read(input);
    for line in words.chunks_mut(last_dim(input).0) {
        for i in 1..line.len() {
            let (before, rest) = line.split_at_mut(i);
            arithmetic::binary(Binary::Add, input.dtype, rest, &before[i - 1..]);
        }
    }
    memory.write(out, &words);
}

pub(super) fn argsort(input: &View, descending: bool, out: &View, memory: &mut Memory) {
    let ascending = |x: Word, y: Word| {
        let is_nan = |word| f64::from_bits(word).is_nan();
        arithmetic::order(input.dtype, x, y).unwrap_or_else(|| is_nan(x).cmp(&is_nan(y)))
    };
    let mut words = memory.read(input);
    for line in words.chunks_mut(last_dim(input).0) {
        let mut pairs: Vec<_> = line.iter().copied().zip(0..).collect();
        pairs.sort_by(|x, y| if descending { ascending(y.0, x.0) } else { ascending(x.0, y.0) });
        line.iter_mut().zip(pairs).for_each(|(word, (_, position))| *word = position);
    }
    memory.write(out, &words);
}

pub(super) fn scatter(scatter: &Scatter, memory: &mut Memory) -> Result<(), BadIndex> {
    let Scatter { base, index, source, accumulate, out } = scatter;
    let width: usize = out.shape[1..].iter().product();
    let (mut words, source) = (memory.read(base), memory.read(source));
    for (i, row) in memory.read(index).into_iter().enumerate() {
        let to = &mut words[position(index.dtype, row, out.shape[0])? * width..][..width];
        let from = &source[i * width..][..width];
        match accumulate {
            true => arithmetic::binary(Binary::Add, out.dtype, to, from),
            false => to.copy_from_slice(from),
        }
    }
    memory.write(out, &words);
    Ok(())
}
