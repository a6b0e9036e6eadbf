//! The operator table: each operator's name, operands, attributes, classes, type rule and meaning.
//!
//! Pointwise operators broadcast as NumPy does and take operands of one dtype. Floats narrower
//! than f32 are computed in f32, and every result is rounded to its dtype. Integers wrap.

use super::infer::{self, TypeRule};
use super::{Attr, AttrKind, ReduceOp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arity {
    Exactly(usize),
    AtLeast(usize),
}

impl Arity {
    pub fn allows(self, count: usize) -> bool {
        match self {
            Self::Exactly(n) => count == n,
            Self::AtLeast(n) => count >= n,
        }
    }
}

impl std::fmt::Display for Arity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (prefix, n) = match *self {
            Self::Exactly(n) => ("", n),
            Self::AtLeast(n) => ("at least ", n),
        };
        write!(f, "{prefix}{n} operand{}", if n == 1 { "" } else { "s" })
    }
}

/// A family of operators that share a property.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Each element of the result depends on the same element of each operand.
    Pointwise,
    /// Folds `dims` to size 1 with an associative combiner.
    Reduction,
    /// Works along `dim` and is independent along every other dimension.
    Lanewise,
    /// Selects or rearranges elements without computing or, as a rule, copying.
    View,
    /// Makes a value from its attributes alone.
    Generator,
    /// Communicates.
    Collective,
}

#[derive(Debug)]
pub(crate) struct AttrSpec {
    pub name: &'static str,
    pub kind: AttrKind,
    /// `None` if the attribute must be given.
    pub default: Option<fn() -> Attr>,
}

pub(crate) struct OpInfo {
    pub name: &'static str,
    pub about: &'static str,
    pub arity: Arity,
    pub attrs: &'static [AttrSpec],
    pub class: Option<Class>,
    pub(super) type_rule: TypeRule,
}

macro_rules! optional {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}

macro_rules! operators {
    ($(
        $(#[doc = $about:literal])+
        $op:ident $name:literal ($arity:expr $(, $attr:ident: $kind:ident $(= $default:expr)?)*)
            $(in $class:ident)? -> $rule:ident;
    )*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) enum Op { $($(#[doc = $about])+ $op,)* }

        impl Op {
            pub const ALL: &[Self] = &[$(Self::$op),*];
        }

        static TABLE: &[OpInfo] = &[$(OpInfo {
            name: $name,
            about: concat!($($about),+).trim_ascii(),
            arity: $arity,
            attrs: &[$(AttrSpec {
                name: stringify!($attr),
                kind: AttrKind::$kind,
                default: optional!($(|| Attr::from($default))?),
            }),*],
            class: optional!($(Class::$class)?),
            type_rule: infer::$rule,
        }),*];
    };
}

const LEAF: Arity = Arity::Exactly(0);
const ONE: Arity = Arity::Exactly(1);
const TWO: Arity = Arity::Exactly(2);
const THREE: Arity = Arity::Exactly(3);
const SOME: Arity = Arity::AtLeast(1);
const ANY: Arity = Arity::AtLeast(0);

operators! {
    /// An input of the graph, equal within each part of `replicated`.
    Input "input" (LEAF, name: Text, result: Type, replicated: OptionalGroup = Attr::None) -> declared;
    /// A plain number. It takes the type in which the operator that uses it computes.
    Literal "literal" (LEAF, value: Number) in Generator -> literal;
    /// A tensor with `value` in every element.
    Full "full" (LEAF, value: Number, shape: Ints, dtype: DType) in Generator -> full;
    /// The i64 vector 0, 1, ..., `size` - 1.
    Iota "iota" (LEAF, size: Int) in Generator -> iota;

    /// -x.
    Neg "neg" (ONE) in Pointwise -> numeric;
    /// |x|.
    Abs "abs" (ONE) in Pointwise -> numeric;
    /// -1, 0 or 1; 0 for NaN.
    Sign "sign" (ONE) in Pointwise -> numeric;
    /// 0 where x is negative, else x.
    Relu "relu" (ONE) in Pointwise -> numeric;
    /// The square root.
    Sqrt "sqrt" (ONE) in Pointwise -> float;
    /// 1 / sqrt(x).
    Rsqrt "rsqrt" (ONE) in Pointwise -> float;
    /// 1 / x.
    Reciprocal "reciprocal" (ONE) in Pointwise -> float;
    /// The exponential.
    Exp "exp" (ONE) in Pointwise -> float;
    /// 2 to the power x.
    Exp2 "exp2" (ONE) in Pointwise -> float;
    /// exp(x) - 1, accurate near 0.
    Expm1 "expm1" (ONE) in Pointwise -> float;
    /// The natural logarithm.
    Log "log" (ONE) in Pointwise -> float;
    /// The logarithm to base 2.
    Log2 "log2" (ONE) in Pointwise -> float;
    /// The logarithm to base 10.
    Log10 "log10" (ONE) in Pointwise -> float;
    /// log(1 + x), accurate near 0.
    Log1p "log1p" (ONE) in Pointwise -> float;
    /// The error function.
    Erf "erf" (ONE) in Pointwise -> float;
    /// The sine.
    Sin "sin" (ONE) in Pointwise -> float;
    /// The cosine.
    Cos "cos" (ONE) in Pointwise -> float;
    /// The hyperbolic tangent.
    Tanh "tanh" (ONE) in Pointwise -> float;
    /// 1 / (1 + exp(-x)).
    Sigmoid "sigmoid" (ONE) in Pointwise -> float;
    /// The nearest whole number, ties to even.
    Round "round" (ONE) in Pointwise -> float;
    /// Rounds down.
    Floor "floor" (ONE) in Pointwise -> float;
    /// Rounds up.
    Ceil "ceil" (ONE) in Pointwise -> float;
    /// Rounds toward zero.
    Trunc "trunc" (ONE) in Pointwise -> float;
    /// Flips a bool, or every bit of an integer.
    Not "not" (ONE) in Pointwise -> bitwise;
    /// Converts to `dtype`: to a float by rounding, to an integer toward zero, to bool as x != 0.
    Cast "cast" (ONE, dtype: DType) in Pointwise -> cast;
    /// a + b.
    Add "add" (TWO) in Pointwise -> numeric;
    /// a - b.
    Sub "sub" (TWO) in Pointwise -> numeric;
    /// a * b.
    Mul "mul" (TWO) in Pointwise -> numeric;
    /// a / b, for floats.
    Div "div" (TWO) in Pointwise -> float;
    /// a / b rounded down, as Python's `//`.
    FloorDiv "floor_div" (TWO) in Pointwise -> numeric;
    /// a / b rounded toward zero.
    TruncDiv "trunc_div" (TWO) in Pointwise -> numeric;
    /// The remainder of `floor_div`, which has the sign of b.
    Remainder "remainder" (TWO) in Pointwise -> numeric;
    /// The remainder of `trunc_div`, which has the sign of a.
    Fmod "fmod" (TWO) in Pointwise -> numeric;
    /// a to the power b.
    Pow "pow" (TWO) in Pointwise -> numeric;
    /// The greater of two, or NaN if either is.
    Maximum "maximum" (TWO) in Pointwise -> uniform;
    /// The lesser of two, or NaN if either is.
    Minimum "minimum" (TWO) in Pointwise -> uniform;
    /// a == b.
    Eq "eq" (TWO) in Pointwise -> comparison;
    /// a != b.
    Ne "ne" (TWO) in Pointwise -> comparison;
    /// a < b.
    Lt "lt" (TWO) in Pointwise -> comparison;
    /// a <= b.
    Le "le" (TWO) in Pointwise -> comparison;
    /// a > b.
    Gt "gt" (TWO) in Pointwise -> comparison;
    /// a >= b.
    Ge "ge" (TWO) in Pointwise -> comparison;
    /// Conjunction of bools or of the bits of integers.
    And "and" (TWO) in Pointwise -> bitwise;
    /// Disjunction of bools or of the bits of integers.
    Or "or" (TWO) in Pointwise -> bitwise;
    /// Exclusive or of bools or of the bits of integers.
    Xor "xor" (TWO) in Pointwise -> bitwise;
    /// The second operand where the first is true, else the third.
    Where "where" (THREE) in Pointwise -> choice;

    /// The sum over `dims`, which stay with size 1.
    Sum "sum" (ONE, dims: Dims) in Reduction -> reduction;
    /// The product over `dims`, which stay with size 1.
    Prod "prod" (ONE, dims: Dims) in Reduction -> reduction;
    /// The maximum over `dims`, which stay with size 1. Of no elements, the least value.
    Amax "amax" (ONE, dims: Dims) in Reduction -> reduction;
    /// The minimum over `dims`, which stay with size 1. Of no elements, the greatest value.
    Amin "amin" (ONE, dims: Dims) in Reduction -> reduction;

    /// Running sums along `dim`.
    Cumsum "cumsum" (ONE, dim: Dim) in Lanewise -> numeric;
    /// The i64 indices that sort `dim`, stably. NaN is the greatest value.
    Argsort "argsort" (ONE, dim: Dim, descending: Bool = false) in Lanewise -> argsort;
    /// The i64 index of the first NaN, else the first maximum, along `dim`, which stays with size 1.
    Argmax "argmax" (ONE, dim: Dim) in Lanewise -> arg_extreme;
    /// The i64 index of the first NaN, else the first minimum, along `dim`, which stays with size 1.
    Argmin "argmin" (ONE, dim: Dim) in Lanewise -> arg_extreme;

    /// The product of the last two dimensions; the others broadcast. If `wide`, the factors are
    /// floats narrower than f32, and the result is left in f32.
    Matmul "matmul" (TWO, wide: Bool = false) -> matmul;
    /// `beta` * c + `alpha` * matmul(a, b) for floats c, a, b, rounded once. Neither factor is 0.
    Addmm "addmm" (THREE, alpha: Number = 1i64, beta: Number = 1i64) -> addmm;

    /// Dimension i of the result is dimension `perm[i]` of the operand.
    Transpose "transpose" (ONE, perm: Permutation) in View -> transpose;
    /// The same elements, in row-major order, in another shape.
    Reshape "reshape" (ONE, shape: Ints) in View -> reshape;
    /// Broadcasts to `shape`.
    Expand "expand" (ONE, shape: Ints) in View -> expand;
    /// Every `step`-th element of `dim` in `start..end`, where 0 <= `start` <= `end` <= its size.
    Slice "slice" (ONE, dim: Dim, start: Int, end: Int, step: Int = 1i64) in View -> slice;
    /// Reverses `dim`.
    Flip "flip" (ONE, dim: Dim) in View -> first;
    /// The operand itself. No algebra looks through it, so what follows starts afresh from it.
    Fence "fence" (ONE) in View -> first;
    /// This rank's chunk of `dim`: an equal share, or `sizes` elements after those of the ranks
    /// before it.
    Shard "shard" (ONE, dim: Dim, group: Group, sizes: Sizes = Attr::None) in View -> shard;
    /// On each rank, the operand whose index is that rank's `pick`.
    ByRank "by_rank" (SOME, pick: Int) in View -> by_rank;
    /// Joins the operands along `dim`.
    Concat "concat" (SOME, dim: Dim) -> concat;
    /// Lengthens `dim` with `before` and `after` elements of `value`.
    Pad "pad" (ONE, dim: Dim, before: Int = 0i64, after: Int = 0i64, value: Number = 0i64) -> pad;

    /// For x and an index tensor, which differ in size only along `dim`, as `torch.gather`.
    /// In all indexing a negative index counts from the end.
    TakeAlong "take_along" (TWO, dim: Dim) -> take_along;
    /// For x and an index vector, the slices of x along `dim` that it lists.
    IndexSelect "index_select" (TWO, dim: Dim) -> index_select;
    /// For x, an index vector and a source, x with the source's slices added at those indices.
    IndexAdd "index_add" (THREE, dim: Dim) -> index_update;
    /// As `index_add`, but the slices replace those of x, and the last one wins.
    IndexCopy "index_copy" (THREE, dim: Dim) -> index_update;

    /// Joins the ranks' tensors along `dim`, in group order. Their shapes are equal, unless
    /// `sizes` gives each rank's size along `dim`.
    AllGather "all_gather" (ONE, dim: Dim, group: Group, sizes: Sizes = Attr::None)
        in Collective -> all_gather;
    /// Combines the ranks' tensors element by element. With `shots` of 1 or 2, commsat's own
    /// kernel does so where it can, and goes on with the work on rows that follows.
    AllReduce "all_reduce" (ONE, op: ReduceOp, group: Group, shots: Int = 0i64)
        in Collective -> all_reduce;
    /// This rank's equal share, along `dim`, of an `all_reduce`.
    ReduceScatter "reduce_scatter" (ONE, op: ReduceOp, dim: Dim, group: Group)
        in Collective -> reduce_scatter;
    /// Sends each rank its equal share of `split_dim`, and joins what arrives along `concat_dim`.
    /// With `shots` of 1, commsat's own kernel does so where it can.
    AllToAll "all_to_all" (ONE, split_dim: Dim, concat_dim: Dim, group: Group, shots: Int = 0i64)
        in Collective -> all_to_all;
    /// Sends `send[i]` rows to the i-th rank of the group and receives `receive[i]` rows from it.
    AllToAllV "all_to_all_v" (ONE, send: Ints, receive: Ints, group: Group)
        in Collective -> all_to_all_v;
    /// As `all_to_all_v`, with `send` and `receive` as i64 vectors that stay on the device. Zeros
    /// follow what arrives, up to `capacity` rows. If `padded`, the last rows may stay unsent.
    AllToAllVDev "all_to_all_vdev" (THREE, capacity: Int, group: Group, padded: Bool = false)
        in Collective -> all_to_all_vdev;
    /// The tensor of the rank at position `root` in the group.
    Broadcast "broadcast" (ONE, root: Int, group: Group) in Collective -> broadcast;

    /// The result of a collective, of which this is the only user. The collective runs beside the
    /// work that stands between the two; one with no `wait` is awaited at once.
    Wait "wait" (ONE) -> first;
    /// Reads a tensor's one integer on the host. Later sizes may use it as `symbol`.
    Item "item" (ONE, symbol: Text) -> item;
    /// An operator that commsat does not know, called with `args`, where `$0` is the first operand.
    /// If it communicates, `collectives` has a `kind(type, group)` for each time that it does.
    Call "call" (ANY, target: Text, args: Arguments, result: Type, purity: Purity,
        collectives: Arguments = Attr::List([].into())) -> call;
    /// One of the several results of a `call`.
    Get "get" (ONE, index: Int) -> get;
}

impl Op {
    pub fn info(self) -> &'static OpInfo {
        &TABLE[self as usize]
    }

    pub fn name(self) -> &'static str {
        self.info().name
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|op| op.name() == name)
    }

    pub fn is(self, class: Class) -> bool {
        self.info().class == Some(class)
    }

    /// Whether its second operand holds indices into `dim` of its first.
    pub fn takes_indices(self) -> bool {
        matches!(self, Self::TakeAlong | Self::IndexSelect | Self::IndexAdd | Self::IndexCopy)
    }

    /// How the partial results of a reduction combine.
    pub fn combiner(self) -> Option<ReduceOp> {
        match self {
            Self::Sum => Some(ReduceOp::Sum),
            Self::Prod => Some(ReduceOp::Prod),
            Self::Amax => Some(ReduceOp::Max),
            Self::Amin => Some(ReduceOp::Min),
            _ => None,
        }
    }

    /// The name under which reports count a collective.
    pub fn collective_kind(self) -> Option<&'static str> {
        let is_uneven = matches!(self, Self::AllToAllV | Self::AllToAllVDev);
        let plain = if is_uneven { Self::AllToAll } else { self };
        self.is(Class::Collective).then(|| plain.name())
    }
}
