//! Fused kernels: one list of expressions, evaluated at every point of a shape.

use std::cmp::Reverse;

use super::View;
use crate::{DType, Number};

/// Evaluates `exprs` at every point of `shape`, and stores or reduces some of them.
///
/// Every view in a kernel has the kernel's shape, so broadcasting is a stride of zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kernel {
    /// The points to visit.
    pub shape: Vec<usize>,
    /// For each dimension, whether the reductions run over it.
    pub reduced: Vec<bool>,
    /// Each may use only those before it.
    pub exprs: Vec<Expr>,
    /// What the kernel writes.
    pub stores: Vec<Store>,
}

/// The position of an expression in its kernel.
pub type ExprId = usize;

/// One operation. It is done in the operands' compute type and rounded to `dtype`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Expr {
    pub dtype: DType,
    pub op: Op,
}

/// What an expression computes.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// The view's element at this point.
    Load(View),
    /// The element `index` strides beyond the view's. A negative index counts back from `size`,
    /// and one that is still out of range fails the run.
    Gather {
        base: View,
        index: ExprId,
        size: usize,
        stride: isize,
    },
    Constant(Number),
    /// The sum of the point's coordinates, each times its weight.
    Coordinate(Vec<isize>),
    Cast(ExprId),
    Unary(Unary, ExprId),
    Binary(Binary, ExprId, ExprId),
    /// The second operand where the first is true, else the third.
    Select(ExprId, ExprId, ExprId),
}

/// Functions of one element, as PyTorch defines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[rustfmt::skip]
pub enum Unary {
    Neg, Abs, Sign, Relu, Round, Floor, Ceil, Trunc, Not,
    Sqrt, Rsqrt, Reciprocal, Exp, Exp2, Expm1, Log, Log2, Log10, Log1p,
    Erf, Sin, Cos, Tanh, Sigmoid,
}

/// Functions of two elements, as PyTorch defines them. An integer divided by zero gives zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[rustfmt::skip]
pub enum Binary {
    Add, Sub, Mul, Div, FloorDiv, TruncDiv, Remainder, Fmod, Pow, Maximum, Minimum,
    Eq, Ne, Lt, Le, Gt, Ge, And, Or, Xor,
}

/// How many elements become one. NaN propagates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Reduce {
    Sum,
    Prod,
    Max,
    Min,
    And,
    Or,
    Xor,
}

/// Writes an expression to memory, rounded to the view's dtype.
#[derive(Clone, Debug, PartialEq)]
pub struct Store {
    /// What is written.
    pub value: ExprId,
    /// How to combine the values along the reduced dimensions, where `to` then has stride zero.
    pub reduce: Option<Reduce>,
    /// Where it is written.
    pub to: View,
}

impl Unary {
    /// Whether the function is defined on elements of `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        use Unary::*;
        match self {
            Neg | Abs | Sign | Relu | Round | Floor | Ceil | Trunc => true,
            Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }
}

impl Binary {
    /// Whether the function is defined on elements of `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        !(dtype.is_float() && matches!(self, Self::And | Self::Or | Self::Xor))
    }

    /// Whether the result is a bool, whatever the operands are.
    pub fn compares(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Gt | Self::Ge)
    }
}

impl Reduce {
    /// The function that combines two elements.
    pub fn combiner(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Prod => Binary::Mul,
            Self::Max => Binary::Maximum,
            Self::Min => Binary::Minimum,
            Self::And => Binary::And,
            Self::Or => Binary::Or,
            Self::Xor => Binary::Xor,
        }
    }

    /// The result of reducing no elements of `dtype`.
    pub fn identity(self, dtype: DType) -> Number {
        use DType::*;
        let sign_bit = -1 << (8 * dtype.size() - 1);
        match (self, dtype) {
            (Self::Sum | Self::Or | Self::Xor, _) => Number::Int(0),
            (Self::And, Bool | U64 | U32 | U16 | U8) => Self::Min.identity(dtype),
            (Self::And, _) => Number::Int(-1),
            (Self::Prod, _) | (Self::Min, Bool) => Number::Int(1),
            (Self::Max, I64 | I32 | I16 | I8) => Number::Int(sign_bit),
            (Self::Min, I64 | I32 | I16 | I8) => Number::Int(!sign_bit),
            (Self::Max, U64 | U32 | U16 | U8 | Bool) => Number::Int(0),
            (Self::Min, U64 | U32 | U16 | U8) => Number::Int(!(sign_bit << 1)),
            (Self::Max, _) => Number::Float(f64::NEG_INFINITY),
            (Self::Min, _) => Number::Float(f64::INFINITY),
        }
    }
}

impl Kernel {
    /// A kernel over `shape` that does nothing yet.
    pub fn new(shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), reduced: vec![false; shape.len()], ..Self::default() }
    }

    /// A kernel that fills `to` with `from`, broadcast and cast as needed.
    pub fn copy(from: &View, to: &View) -> Self {
        let mut kernel = Self::new(&to.shape);
        let mut value = kernel.load(from);
        if from.dtype != to.dtype {
            value = kernel.push(to.dtype, Op::Cast(value));
        }
        kernel.store(value, to);
        kernel
    }

    /// Appends an expression.
    pub fn push(&mut self, dtype: DType, op: Op) -> ExprId {
        self.exprs.push(Expr { dtype, op });
        self.exprs.len() - 1
    }

    /// Appends a load of `view`, broadcast to the kernel's shape.
    pub fn load(&mut self, view: &View) -> ExprId {
        self.push(view.dtype, Op::Load(view.broadcast(&self.shape)))
    }

    /// Appends a constant.
    pub fn constant(&mut self, dtype: DType, number: Number) -> ExprId {
        self.push(dtype, Op::Constant(number))
    }

    /// Appends the point's coordinate along `dim`.
    pub fn coordinate(&mut self, dim: usize) -> ExprId {
        let weights = (0..self.shape.len()).map(|other| isize::from(other == dim)).collect();
        self.push(DType::I64, Op::Coordinate(weights))
    }

    /// Appends a comparison, or arithmetic in the dtype of `left`.
    pub fn binary(&mut self, op: Binary, left: ExprId, right: ExprId) -> ExprId {
        let dtype = if op.compares() { DType::Bool } else { self.exprs[left].dtype };
        self.push(dtype, Op::Binary(op, left, right))
    }

    /// Appends a choice between two values, in the dtype of `then`.
    pub fn select(&mut self, condition: ExprId, then: ExprId, otherwise: ExprId) -> ExprId {
        self.push(self.exprs[then].dtype, Op::Select(condition, then, otherwise))
    }

    /// Stores `value` at every point.
    pub fn store(&mut self, value: ExprId, to: &View) {
        self.stores.push(Store { value, reduce: None, to: to.broadcast(&self.shape) });
    }

    /// Stores the reduction of `value` in `to`, whose reduced dimensions have size 1.
    pub fn reduce(&mut self, reduce: Reduce, value: ExprId, to: &View) {
        self.stores.push(Store { value, reduce: Some(reduce), to: to.broadcast(&self.shape) });
    }

    /// The views that the kernel loads or gathers from.
    pub fn loads(&self) -> impl Iterator<Item = &View> {
        self.exprs.iter().filter_map(|expr| match &expr.op {
            Op::Load(view) | Op::Gather { base: view, .. } => Some(view),
            _ => None,
        })
    }

    /// The product of the sizes of the reduced dimensions, or of the others.
    pub fn extent(&self, reduced: bool) -> usize {
        let dims = self.shape.iter().zip(&self.reduced);
        dims.filter(|&(_, &is)| is == reduced).map(|(size, _)| size).product()
    }

    /// The same work over as few dimensions as possible, nested as they are in memory.
    /// The result has at least one dimension.
    pub fn coalesced(&self) -> Self {
        let views = self.stores.iter().map(|store| &store.to).chain(self.loads());
        let distinct = |view: &View| -> usize {
            let dims = self.shape.iter().zip(&view.strides);
            dims.filter(|&(_, &stride)| stride != 0).map(|(size, _)| size).product()
        };
        let guide = views.min_by_key(|view| Reverse(distinct(view)));
        let mut dims = Vec::from_iter((0..self.shape.len()).filter(|&dim| self.shape[dim] != 1));
        if let Some(guide) = guide {
            // A broadcast dimension wraps to the largest key, and so goes outermost.
            dims.sort_by_key(|&dim| Reverse(guide.strides[dim].unsigned_abs().wrapping_sub(1)));
        }

        let mut kernel = self.clone();
        // Each run is the size of some merged dimensions, and the innermost of them.
        let mut runs: Vec<(usize, usize)> = Vec::new();
        for dim in dims {
            let size = self.shape[dim];
            let mut nests_in = |outer: usize| {
                self.reduced[outer] == self.reduced[dim]
                    && kernel.strides_mut().all(|s| s[outer] == s[dim] * size as isize)
            };
            match runs.last_mut() {
                Some(run) if nests_in(run.1) => *run = (run.0 * size, dim),
                _ => runs.push((size, dim)),
            }
        }
        fn per_run<T: Copy>(runs: &[(usize, usize)], of_dim: &[T], none: T) -> Vec<T> {
            if runs.is_empty() { vec![none] } else { runs.iter().map(|r| of_dim[r.1]).collect() }
        }
        let shape = if runs.is_empty() { vec![1] } else { runs.iter().map(|r| r.0).collect() };
        kernel.strides_mut().for_each(|strides| *strides = per_run(&runs, strides, 0));
        kernel.views_mut().for_each(|view| view.shape.clone_from(&shape));
        Self { shape, reduced: per_run(&runs, &self.reduced, false), ..kernel }
    }

    fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        let loads = self.exprs.iter_mut().filter_map(|expr| match &mut expr.op {
            Op::Load(view) | Op::Gather { base: view, .. } => Some(view),
            _ => None,
        });
        loads.chain(self.stores.iter_mut().map(|store| &mut store.to))
    }

    fn strides_mut(&mut self) -> impl Iterator<Item = &mut Vec<isize>> {
        let read = self.exprs.iter_mut().filter_map(|expr| match &mut expr.op {
            Op::Load(view) | Op::Gather { base: view, .. } => Some(&mut view.strides),
            Op::Coordinate(weights) => Some(weights),
            _ => None,
        });
        read.chain(self.stores.iter_mut().map(|store| &mut store.to.strides))
    }
}
