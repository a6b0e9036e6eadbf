//! The runtime's words for the graph's dtypes, numbers and operators.

use commsat_runtime::plan::{Binary, Combine, Reduce, Unary};
use commsat_runtime::{self as runtime, Number};

use crate::ir::{Attr, DType, Int, Node, Op, ReduceOp, Type};

/// Translates the listed variants of one enum to those of the same names in another.
macro_rules! same_name {
    ($value:expr, $from:ident => $to:ty: $($variant:ident)*) => {{
        #[allow(unreachable_patterns)]
        match $value {
            $($from::$variant => Some(<$to>::$variant),)*
            _ => None,
        }
    }};
}

/// The dtype in which a value of a runnable graph is stored.
pub(crate) fn dtype(ty: &Type) -> runtime::DType {
    let dtype = match ty {
        Type::Tensor(tensor) => tensor.dtype,
        Type::Real => DType::F64,
        _ => DType::I64,
    };
    same_name!(dtype, DType => runtime::DType: Bool U8 U16 U32 U64 I8 I16 I32 I64 F8E4M3 F8E5M2 BF16 F16 F32 F64)
        .expect("the runtime has every dtype")
}

pub(super) fn unary(op: Op) -> Option<Unary> {
    same_name!(op, Op => Unary: Neg Abs Sign Relu Round Floor Ceil Trunc Not
        Sqrt Rsqrt Reciprocal Exp Exp2 Expm1 Log Log2 Log10 Log1p Erf Sin Cos Tanh Sigmoid)
}

pub(super) fn binary(op: Op) -> Option<Binary> {
    same_name!(op, Op => Binary: Add Sub Mul Div FloorDiv TruncDiv Remainder Fmod Pow
        Maximum Minimum Eq Ne Lt Le Gt Ge And Or Xor)
}

pub(super) fn reduce(op: ReduceOp) -> Option<Reduce> {
    same_name!(op, ReduceOp => Reduce: Sum Prod Max Min And Or Xor)
}

pub(super) fn combine(op: ReduceOp) -> Combine {
    reduce(op).map_or(Combine::Average, Combine::Reduce)
}

/// A static integer that the type rules keep from being negative.
pub(super) fn size(int: &Int, rank: usize) -> usize {
    int.at(rank).expect("a runnable graph is static") as usize
}

pub(super) fn shape(node: &Node, rank: usize) -> Vec<usize> {
    node.ty.shape().iter().map(|int| size(int, rank)).collect()
}

pub(super) fn number(attr: &Attr, rank: usize) -> Number {
    match attr {
        Attr::Real(real) => Number::Float(real.at(rank)),
        _ => Number::Int(attr.as_int().and_then(|int| int.at(rank)).expect("a static number")),
    }
}
