//! The kinds of term. A condition is a term that is 1 or 0.

use crate::ir::{DType, Op};

/// An index into the symbols of a theory.
pub(in crate::prove) type SymbolId = usize;

/// An index into the groups of a theory.
pub(in crate::prove) type GroupId = usize;

/// Each comment names the arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::prove) enum Kind {
    /// Monomials, each with a weight.
    Sum,
    /// Atoms.
    Product,
    Variable(u32),
    /// The variable of the nearest `Lambda` of this level.
    Bound(u32),
    /// `body`: a function of one variable.
    Lambda(u32),
    /// `count, function`: a number for each integer in `0..count`.
    Series,
    /// `extents, function`: a number for each index vector within the extents, which go by axis.
    Array,
    /// `vector, axis`.
    Coordinate,

    /// `rank, axis, member`: a size or an attribute that the rule leaves open.
    Symbol(SymbolId),
    /// `i`: item `i` of a permutation, or of its inverse. Beyond the permutation it is `i`.
    Image {
        of: SymbolId,
        is_inverse: bool,
    },
    /// `rank`: how many ranks its part has.
    Ranks(GroupId),
    /// `rank`: where it stands in its part.
    Position(GroupId),
    /// `rank, position`: the rank at that position of its part.
    Peer(GroupId),

    /// `x`.
    IsZero,
    /// `x`.
    NotNegative,
    /// Conditions. Each must be defined whatever the others are.
    All,
    /// `condition, then, otherwise`. Only the branch that is taken need be defined.
    If,
    /// `condition, x`: `x`, where the condition is known to hold.
    Assuming,
    /// `i, count`: `i`, where it is known to be in `0..count`.
    Within,

    /// `a, b`, which are integers.
    Greater,
    /// `a, b`: their quotient, rounded down.
    Quotient,
    /// `a, b`: what a rule writes as `a / b`, before it is known which kind of number that is.
    Ratio,
    /// `x`: 1 / x.
    Inverse {
        may_be_zero: bool,
    },
    /// The bits of a float that is no integer.
    Real(u64),
    /// `series, i`: the sum of the items before the i-th.
    Offset,
    /// `series, i`: which piece holds element `i`, if the series has the pieces' sizes.
    Owner,
    /// `count, series`: the product of its items.
    Volume,
    /// `sizes, coordinates`, two series by axis: the position in row-major order.
    Flat,
    /// `conditions`, a series: the index of the last that holds, or -1.
    Last,

    /// `rank, member, sizes, position, coordinates`: an element of a tensor that the rule leaves
    /// open. The sizes are a series and the coordinates a function, both by axis. A coordinate is
    /// ignored where the size is 1. The position, in row-major order, is there only if `is_flat`.
    Read {
        tensor: SymbolId,
        is_flat: bool,
    },
    /// A series or an array: all its items combined.
    Fold(Monoid),
    /// `a, b`: the two combined, by a monoid that polynomials lack.
    Join(Monoid),
    /// `x`: what an element of this dtype holds when it is given `x`. An integer wraps.
    Wrap(DTypeTag),
    /// Any arguments. Nothing is known of the function, but that it is one.
    Apply(Function, DTypeTag),
    /// `x`, which is known to be an integer.
    Whole,
    /// `x`, an opaque atom. It stands for all those that the solver has proved equal to it.
    Class,
}

/// An associative and commutative way to combine numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::prove) enum Monoid {
    Sum,
    Product,
    Max,
    Min,
    And,
    Or,
    Xor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::prove) enum DTypeTag {
    /// Any float, since all compute alike over the reals.
    Float,
    Known(DType),
    /// The dtype variable with this index.
    Open(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::prove) enum Function {
    Op(Op),
    /// Whichever pointwise operator the variable in this slot stands for.
    Variable(usize),
    /// Whichever reduction across ranks the attribute with this number names, of a series.
    Reduction(usize),
    /// What a plain number becomes as an operand.
    Number,
    /// A cast that may change a value, to this dtype.
    Cast(DTypeTag),
    /// What `amax` or `amin` gives for no elements.
    Extreme(Monoid),
    /// A result of a declared operator that has no definition.
    Declared {
        call: usize,
        result: usize,
    },
}

impl Monoid {
    pub fn ignores_repeats(self) -> bool {
        matches!(self, Self::Max | Self::Min | Self::And | Self::Or)
    }
}

impl Kind {
    /// Whether the solver leaves its arguments as they are, and compares it by a proof of its own.
    pub fn is_opaque(self) -> bool {
        self.is_data() || matches!(self, Self::Array | Self::Flat | Self::Class)
    }

    /// Atoms of a higher class are bounded by those of a lower one, and are solved for first.
    pub(super) fn class(self) -> u128 {
        match self {
            Self::Ranks(_) => 1,
            Self::Symbol(_) | Self::Greater | Self::Volume => 2,
            Self::Position(_) => 3,
            Self::Variable(_) | Self::Coordinate | Self::Class | Self::Whole => 5,
            _ => 4,
        }
    }

    pub(super) fn is_data(self) -> bool {
        use Kind::*;
        matches!(
            self,
            Read { .. } | Last | Fold(_) | Join(_) | Apply(..) | Inverse { may_be_zero: true }
        )
    }

    pub(super) fn is_partial(self) -> bool {
        use Op::*;
        match self {
            Self::Inverse { may_be_zero } => may_be_zero,
            Self::Apply(Function::Op(op), _) => !matches!(
                op,
                Abs | Sign
                    | Relu
                    | Exp
                    | Exp2
                    | Expm1
                    | Erf
                    | Sin
                    | Cos
                    | Tanh
                    | Sigmoid
                    | Round
                    | Floor
                    | Ceil
                    | Trunc
                    | Not
                    | Eq
                    | Ne
                    | Lt
                    | Le
                    | Gt
                    | Ge
            ),
            Self::Apply(function, _) => function != Function::Number,
            _ => false,
        }
    }
}
