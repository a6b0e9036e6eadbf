//! Hopper's kernel for products whose result is symmetric. Must not know what a plan is.
//!
//! It computes one triangle of the result and stores it on both sides of the diagonal. A launch
//! needs no host wait and no memory but its caller's, and that need not be cleared.

#[allow(unsafe_code)]
mod launch;
mod schedule;

use commsat_runtime::DType;

pub(crate) use self::launch::Kernels;
pub(crate) use self::schedule::{Schedule, Shape};

/// Only this architecture, Hopper, has the kernel's instructions.
pub(crate) const ARCHITECTURE: u32 = 90;
/// Each row and each matrix must start at a multiple of this many elements.
pub(crate) const ALIGNMENT: usize = 8;

const SOURCES: [&str; 4] = [
    include_str!("hopper.cu"),
    include_str!("work.cu"),
    include_str!("store.cu"),
    include_str!("kernels.cu"),
];

/// What is fixed when the kernel is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    /// The factors' dtype, which is `BF16` or `F16`.
    pub dtype: DType,
    /// Whether the result is `F32`, and not like the factors. It then has no addend.
    pub f32_result: bool,
    /// For each factor, whether it is stored as `depth × side`, and not as `side × depth`.
    pub transposed: [bool; 2],
}

impl Variant {
    pub(crate) fn source(self) -> String {
        let (dtype, [a, b]) = (self.dtype, self.transposed.map(u8::from));
        format!(
            "#define ELEMENT {dtype}\n#define A_TRANSPOSED {a}\n#define B_TRANSPOSED {b}\n\
             #define F32_RESULT {}\n{}",
            u8::from(self.f32_result),
            SOURCES.join("\n"),
        )
    }
}

/// A batch of row-major matrices. The start is in bytes, and the strides are in elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Matrix {
    pub start: usize,
    pub row_stride: usize,
    pub batch_stride: usize,
}

/// Describes `out = alpha * a @ bᵀ + beta * c`, whose lower triangle is computed and mirrored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SymmetricProduct {
    pub variant: Variant,
    pub schedule: Schedule,
    pub factors: [Matrix; 2],
    pub alpha: f32,
    /// `beta` and `c`, which is not read if `beta` is 0.
    pub addend: Option<(f32, Matrix)>,
    /// Its rows are overwritten up to the next multiple of [`ALIGNMENT`].
    pub out: Matrix,
    /// The start of [`Schedule::workspace_floats`] floats, which is a multiple of 16 bytes.
    pub workspace: usize,
}
