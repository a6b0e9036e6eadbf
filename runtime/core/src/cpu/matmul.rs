//! Matrix products: widened to their compute type, and rounded once.

use std::num::Wrapping;

use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView3, ArrayViewMut3, LinalgScalar};

use super::memory::Memory;
use crate::dtype::Word;
use crate::plan::{Matmul, View};
use crate::{DType, Number};

pub(super) fn run(matmul: &Matmul, memory: &mut Memory) {
    let words = match matmul.out.dtype.compute() {
        _ if matmul.out.is_empty() => return,
        DType::F64 => product(matmul, memory, f64::from_bits, f64::to_bits),
        DType::F32 => {
            product(matmul, memory, |w| f64::from_bits(w) as f32, |x| f64::from(x).to_bits())
        }
        _ => product(matmul, memory, Wrapping, |x| x.0),
    };
    memory.write(&matmul.out, &words);
}

fn product<T: LinalgScalar>(
    Matmul { a, b, alpha, addend, out, .. }: &Matmul,
    memory: &Memory,
    from_word: impl Fn(Word) -> T,
    to_word: impl Fn(T) -> Word,
) -> Vec<Word> {
    let read = |view: &View| Vec::from_iter(memory.read(view).into_iter().map(&from_word));
    let scalar = |number: &Number| from_word(out.dtype.compute().word(*number));
    let ndim = out.shape.len();
    let (m, k, n) = (a.shape[ndim - 2], a.shape[ndim - 1], b.shape[ndim - 1]);
    let batch = out.len() / (m * n);

    let (a, b) = (read(a), read(b));
    let (beta, mut c) = match addend {
        Some((beta, c)) => (scalar(beta), read(c)),
        None => (T::zero(), vec![T::zero(); out.len()]),
    };
    if k == 0 {
        return c.into_iter().map(|c| to_word(beta * c)).collect();
    }
    const FITS: &str = "a valid plan's matrices fit";
    let a = ArrayView3::from_shape((batch, m, k), &a).expect(FITS);
    let b = ArrayView3::from_shape((batch, k, n), &b).expect(FITS);
    let mut sums = ArrayViewMut3::from_shape((batch, m, n), &mut c).expect(FITS);
    for ((a, b), mut sum) in a.outer_iter().zip(b.outer_iter()).zip(sums.outer_iter_mut()) {
        general_mat_mul(scalar(alpha), &a, &b, beta, &mut sum);
    }
    c.into_iter().map(to_word).collect()
}
