//! The operator table, which holds every fact of each operator and of each attribute.
//!
//! Pointwise operators broadcast as NumPy does and take operands of one dtype. Floats narrower
//! than f32 are computed in f32, and every result is rounded to its dtype. Integers wrap.

use super::facts::{Class, Cost, Exactness, Replicas, Transfer};
use super::infer::{self, TypeRule};
use super::{Attr, AttrKind, DType, Group, Int, Operator, ReduceOp, Type};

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

#[derive(Debug)]
pub(crate) struct AttrSpec {
    pub name: &'static str,
    pub kind: AttrKind,
    /// Whether it is a size. Import never extrapolates a size to the ranks that it has no graph of,
    /// because the last shard can be short without the others shrinking.
    pub is_size: bool,
    /// `None` if the attribute must be given.
    pub default: Option<fn() -> Attr>,
}

pub(crate) struct OpInfo {
    pub name: &'static str,
    pub about: &'static str,
    pub arity: Arity,
    pub attrs: &'static [AttrSpec],
    pub class: Option<Class>,
    /// How the partial results of a reduction combine.
    combiner: Option<ReduceOp>,
    pub(super) type_rule: TypeRule,
    pub exactness: Exactness,
    pub cost: Cost,
    pub(super) replicas: Replicas,
}

macro_rules! optional {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}

/// Gives `Operator` a typed method for each of these attributes.
macro_rules! readers {
    ($($attr:ident)+) => {};
    ($($attr:ident)+ -> $ty:ty = $read:expr) => {
        impl Operator {
            $(pub fn $attr(&self) -> $ty { self.read(stringify!($attr), $read) })+
        }
    };
}

macro_rules! attributes {
    ($($($attr:ident),+: $kind:ident, size = $is_size:literal $(-> $ty:ty = $read:expr)?;)*) => {
        #[allow(non_upper_case_globals)]
        impl AttrSpec {$($(
            const $attr: Self = Self {
                name: stringify!($attr), kind: AttrKind::$kind, is_size: $is_size, default: None
            };
        )+)*}
        $(readers!($($attr)+ $(-> $ty = $read)?);)*
    };
}

// An attribute has the same kind in every operator that has it.
attributes! {
    dim, split_dim, concat_dim: Dim, size = false -> usize = Attr::as_index;
    dims: Dims, size = false -> Vec<usize> = |x| x.as_list_of(Attr::as_index);
    perm: Permutation, size = false -> Vec<usize> = |x| x.as_list_of(Attr::as_index);
    start, end, step, pick, root, index, capacity, source, count, offset: Int,
        size = false -> &Int = Attr::as_int;
    size, before, after: Int, size = true -> &Int = Attr::as_int;
    shape, send, receive: Ints, size = true -> Vec<Int> = |x| x.as_list_of(|n| n.as_int().cloned());
    sizes: Sizes, size = false -> Option<&Int> = |x| Some(x.as_int());
    value, alpha, beta, scale, price: Number, size = false -> &Attr = Some;
    descending, wide, padded, mirror, causal: Bool, size = false
        -> bool = |x| Some(*x == Attr::Bool(true));
    symbol, target, kernel: Text, size = false -> &str = Attr::as_text;
    dtype: DType, size = false -> DType = Attr::as_dtype;
    group: Group, size = false -> &Group = Attr::as_group;
    replicated: OptionalGroup, size = false -> Option<&Group> = |x| Some(x.as_group());
    result: Type, size = true -> &Type = Attr::as_type;
    args, collectives: Arguments, size = false -> &[Attr] = Attr::as_list;
    // The methods that read these are written by hand.
    name: Text, size = false;
    op: ReduceOp, size = false;
    shots, kept: Int, size = false;
    purity: Purity, size = false;
}

macro_rules! operators {
    ($(
        $(#[doc = $about:literal])+
        $op:ident $name:literal ($arity:expr $(, $attr:ident $(= $default:expr)?)*)
            $(in $class:ident $(($combiner:ident))?)?
            -> $rule:ident, $exactness:ident, $cost:ident $(($transfer:ident))?, $replicas:ident;
    )*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) enum Op { $($(#[doc = $about])+ $op,)* }

        /// The operators that communicate. A match on this has no wildcard, so that the compiler
        /// lists the places that must handle a new collective.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum CollectiveOp {
            $($(#[doc = concat!("Priced as `", stringify!($transfer), "`.")] $op,)?)*
        }

        impl Op {
            pub const ALL: &[Self] = &[$(Self::$op),*];

            pub fn collective(self) -> Option<CollectiveOp> {
                match self {
                    $(Self::$op => optional!($((CollectiveOp::$op, Transfer::$transfer).0)?),)*
                }
            }
        }

        static TABLE: &[OpInfo] = &[$(OpInfo {
            name: $name,
            about: concat!($($about),+).trim_ascii(),
            arity: $arity,
            attrs: &[$(AttrSpec {
                default: optional!($(|| Attr::from($default))?),
                ..AttrSpec::$attr
            }),*],
            class: optional!($(Class::$class)?),
            combiner: optional!($($(ReduceOp::$combiner)?)?),
            type_rule: infer::$rule,
            exactness: Exactness::$exactness,
            cost: Cost::$cost $((Transfer::$transfer))?,
            replicas: Replicas::$replicas,
        }),*];
    };
}

const LEAF: Arity = Arity::Exactly(0);
const ONE: Arity = Arity::Exactly(1);
const TWO: Arity = Arity::Exactly(2);
const THREE: Arity = Arity::Exactly(3);
const SOME: Arity = Arity::AtLeast(1);
const ANY: Arity = Arity::AtLeast(0);

// A row has: variant, name, (operands, attributes), class -> type rule, exactness, cost, replicas.
operators! {
    /// An input of the graph, equal within each part of `replicated`.
    Input "input" (LEAF, name, result, replicated = Attr::None) -> declared, Exact, Free, Declared;
    /// A plain number. It takes the type in which the operator that uses it computes.
    Literal "literal" (LEAF, value) in Generator -> literal, Exact, Free, Local;
    /// A tensor with `value` in every element.
    Full "full" (LEAF, value, shape, dtype) in Generator -> full, Exact, Free, Local;
    /// The i64 vector 0, 1, ..., `size` - 1.
    Iota "iota" (LEAF, size) in Generator -> iota, Exact, Free, Local;

    /// -x.
    Neg "neg" (ONE) in Pointwise -> numeric, Exact, Streaming, Local;
    /// |x|.
    Abs "abs" (ONE) in Pointwise -> numeric, Exact, Streaming, Local;
    /// -1, 0 or 1; 0 for NaN.
    Sign "sign" (ONE) in Pointwise -> numeric, Exact, Streaming, Local;
    /// 0 where x is negative, else x.
    Relu "relu" (ONE) in Pointwise -> numeric, Exact, Streaming, Local;
    /// The square root.
    Sqrt "sqrt" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// 1 / sqrt(x).
    Rsqrt "rsqrt" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// 1 / x.
    Reciprocal "reciprocal" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// The exponential.
    Exp "exp" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// 2 to the power x.
    Exp2 "exp2" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// exp(x) - 1, accurate near 0.
    Expm1 "expm1" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// The natural logarithm.
    Log "log" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// The logarithm to base 2.
    Log2 "log2" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// The logarithm to base 10.
    Log10 "log10" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// log(1 + x), accurate near 0.
    Log1p "log1p" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// The error function.
    Erf "erf" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// The sine.
    Sin "sin" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// The cosine.
    Cos "cos" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// The hyperbolic tangent.
    Tanh "tanh" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// 1 / (1 + exp(-x)).
    Sigmoid "sigmoid" (ONE) in Pointwise -> float, Rounds, Streaming, Local;
    /// The nearest whole number, ties to even.
    Round "round" (ONE) in Pointwise -> float, Exact, Streaming, Local;
    /// Rounds down.
    Floor "floor" (ONE) in Pointwise -> float, Exact, Streaming, Local;
    /// Rounds up.
    Ceil "ceil" (ONE) in Pointwise -> float, Exact, Streaming, Local;
    /// Rounds toward zero.
    Trunc "trunc" (ONE) in Pointwise -> float, Exact, Streaming, Local;
    /// Flips a bool, or every bit of an integer.
    Not "not" (ONE) in Pointwise -> bitwise, Exact, Streaming, Local;
    /// Converts to `dtype`: to a float by rounding, to an integer toward zero, to bool as x != 0.
    Cast "cast" (ONE, dtype) in Pointwise -> cast, Converts, Streaming, Local;
    /// a + b.
    Add "add" (TWO) in Pointwise -> numeric, Rounds, Streaming, Local;
    /// a - b.
    Sub "sub" (TWO) in Pointwise -> numeric, Rounds, Streaming, Local;
    /// a * b.
    Mul "mul" (TWO) in Pointwise -> numeric, Rounds, Streaming, Local;
    /// a / b, for floats.
    Div "div" (TWO) in Pointwise -> float, Rounds, Streaming, Local;
    /// a / b rounded down, as Python's `//`.
    FloorDiv "floor_div" (TWO) in Pointwise -> numeric, Exact, Streaming, Local;
    /// a / b rounded toward zero.
    TruncDiv "trunc_div" (TWO) in Pointwise -> numeric, Exact, Streaming, Local;
    /// The remainder of `floor_div`, which has the sign of b.
    Remainder "remainder" (TWO) in Pointwise -> numeric, Exact, Streaming, Local;
    /// The remainder of `trunc_div`, which has the sign of a.
    Fmod "fmod" (TWO) in Pointwise -> numeric, Exact, Streaming, Local;
    /// a to the power b.
    Pow "pow" (TWO) in Pointwise -> numeric, Rounds, Streaming, Local;
    /// The greater of two, or NaN if either is.
    Maximum "maximum" (TWO) in Pointwise -> uniform, Exact, Streaming, Local;
    /// The lesser of two, or NaN if either is.
    Minimum "minimum" (TWO) in Pointwise -> uniform, Exact, Streaming, Local;
    /// a == b.
    Eq "eq" (TWO) in Pointwise -> comparison, Exact, Streaming, Local;
    /// a != b.
    Ne "ne" (TWO) in Pointwise -> comparison, Exact, Streaming, Local;
    /// a < b.
    Lt "lt" (TWO) in Pointwise -> comparison, Exact, Streaming, Local;
    /// a <= b.
    Le "le" (TWO) in Pointwise -> comparison, Exact, Streaming, Local;
    /// a > b.
    Gt "gt" (TWO) in Pointwise -> comparison, Exact, Streaming, Local;
    /// a >= b.
    Ge "ge" (TWO) in Pointwise -> comparison, Exact, Streaming, Local;
    /// Conjunction of bools or of the bits of integers.
    And "and" (TWO) in Pointwise -> bitwise, Exact, Streaming, Local;
    /// Disjunction of bools or of the bits of integers.
    Or "or" (TWO) in Pointwise -> bitwise, Exact, Streaming, Local;
    /// Exclusive or of bools or of the bits of integers.
    Xor "xor" (TWO) in Pointwise -> bitwise, Exact, Streaming, Local;
    /// The second operand where the first is true, else the third.
    Where "where" (THREE) in Pointwise -> choice, Exact, Streaming, Local;

    /// The sum over `dims`, which stay with size 1.
    Sum "sum" (ONE, dims) in Reduction(Sum) -> reduction, Accumulates, Streaming, Local;
    /// The product over `dims`, which stay with size 1.
    Prod "prod" (ONE, dims) in Reduction(Prod) -> reduction, Accumulates, Streaming, Local;
    /// The maximum over `dims`, which stay with size 1. Of no elements, the least value.
    Amax "amax" (ONE, dims) in Reduction(Max) -> reduction, Exact, Streaming, Local;
    /// The minimum over `dims`, which stay with size 1. Of no elements, the greatest value.
    Amin "amin" (ONE, dims) in Reduction(Min) -> reduction, Exact, Streaming, Local;

    /// Running sums along `dim`.
    Cumsum "cumsum" (ONE, dim) in Lanewise -> numeric, Accumulates, Streaming, Local;
    /// The i64 indices that sort `dim`, stably. NaN is the greatest value.
    Argsort "argsort" (ONE, dim, descending = false) in Lanewise
        -> argsort, Exact, Streaming, Local;
    /// The first `count` indices of an `argsort`, for a `count` that is a constant.
    TopK "topk" (ONE, dim, count, descending = true) in Lanewise -> topk, Exact, Streaming, Local;
    /// The i64 index of the first NaN, else the first maximum, along `dim`, which stays with size 1.
    Argmax "argmax" (ONE, dim) in Lanewise -> arg_extreme, Exact, Streaming, Local;
    /// The i64 index of the first NaN, else the first minimum, along `dim`, which stays with size 1.
    Argmin "argmin" (ONE, dim) in Lanewise -> arg_extreme, Exact, Streaming, Local;

    /// The product of the last two dimensions; the others broadcast. If `wide`, the factors are
    /// floats narrower than f32, and the result is left in f32. If `mirror`, and the result is
    /// proved symmetric over the reals, one triangle of it may stand for both.
    Matmul "matmul" (TWO, wide = false, mirror = false) -> matmul, Accumulates, Gemm, Local;
    /// `beta` * c + `alpha` * matmul(a, b) for floats c, a, b, rounded once. Neither factor is 0.
    Addmm "addmm" (THREE, alpha = 1i64, beta = 1i64, mirror = false)
        -> addmm, Accumulates, Gemm, Local;
    /// Of queries, keys, values and an optional bias: softmax(`scale` * q kᵀ + bias) v, and the
    /// log-sum-exp of each row. If `causal`, query i sees the keys up to i + `offset`.
    Attention "attention" (
        Arity::AtLeast(3), scale, causal = false, offset = 0i64, kernel = "any"
    ) -> attention, Accumulates, Attention, Local;
    /// Of queries, keys, values, both results of their `attention`, the first one's gradient and an
    /// optional bias: the gradients of the queries, the keys and the values.
    AttentionBackward "attention_backward" (
        Arity::AtLeast(6), scale, causal = false, offset = 0i64, kernel = "any"
    ) -> attention_backward, Accumulates, Attention, Local;

    /// Dimension i of the result is dimension `perm[i]` of the operand.
    Transpose "transpose" (ONE, perm) in View -> transpose, Exact, Free, Local;
    /// The same elements, in row-major order, in another shape.
    Reshape "reshape" (ONE, shape) in View -> reshape, Exact, Free, Local;
    /// Broadcasts to `shape`.
    Expand "expand" (ONE, shape) in View -> expand, Exact, Free, Local;
    /// Every `step`-th element of `dim` in `start..end`, where 0 <= `start` <= `end` <= its size.
    Slice "slice" (ONE, dim, start, end, step = 1i64) in View -> slice, Exact, Free, Local;
    /// Reverses `dim`.
    Flip "flip" (ONE, dim) in View -> first, Exact, Free, Local;
    /// The operand itself. No algebra looks through it, so what follows starts afresh from it.
    Fence "fence" (ONE) in View -> first, Exact, Free, Local;
    /// The operand itself, whose last dimension has real and imaginary parts. PyTorch gets it as a
    /// complex tensor.
    AsComplex "as_complex" (ONE) in View -> pairs, Exact, Free, Local;
    /// The operand itself, which PyTorch gives as a complex tensor.
    AsReal "as_real" (ONE) in View -> pairs, Exact, Free, Local;
    /// This rank's chunk of `dim`: an equal share, or `sizes` elements after those of the ranks
    /// before it.
    Shard "shard" (ONE, dim, group, sizes = Attr::None) in View -> shard, Exact, Free, ByPosition;
    /// On each rank, the operand whose index is that rank's `pick`.
    ByRank "by_rank" (SOME, pick) in View -> by_rank, Exact, Free, Local;
    /// Joins the operands along `dim`.
    Concat "concat" (SOME, dim) -> concat, Exact, Streaming, Local;
    /// Lengthens `dim` with `before` and `after` elements of `value`.
    Pad "pad" (ONE, dim, before = 0i64, after = 0i64, value = 0i64) -> pad, Exact, Streaming, Local;

    /// For x and an index tensor, which differ in size only along `dim`, as `torch.gather`.
    /// In all indexing a negative index counts from the end.
    TakeAlong "take_along" (TWO, dim) -> take_along, Exact, Gather, Local;
    /// For x and an index vector, the slices of x along `dim` that it lists.
    IndexSelect "index_select" (TWO, dim) -> index_select, Exact, Gather, Local;
    /// For x, an index vector and a source, x with the source's slices added at those indices.
    IndexAdd "index_add" (THREE, dim) -> index_update, Accumulates, Scatter, Local;
    /// As `index_add`, but the slices replace those of x, and the last one wins.
    IndexCopy "index_copy" (THREE, dim) -> index_update, Exact, Scatter, Local;

    /// Joins the ranks' tensors along `dim`, in group order. Their shapes are equal, unless
    /// `sizes` gives each rank's size along `dim`.
    AllGather "all_gather" (ONE, dim, group, sizes = Attr::None) in Collective
        -> all_gather, Exact, Network(AllGather), Copied;
    /// Combines the ranks' tensors element by element. With `shots` of 1 or 2, a peer
    /// kernel does so where it can, and goes on with the work on rows that follows.
    AllReduce "all_reduce" (ONE, op, group, shots = 0i64) in Collective
        -> all_reduce, Accumulates, Network(AllReduce), Reduced;
    /// This rank's equal share, along `dim`, of an `all_reduce`.
    ReduceScatter "reduce_scatter" (ONE, op, dim, group) in Collective
        -> reduce_scatter, Accumulates, Network(ReduceScatter), Scattered;
    /// Sends each rank its equal share of `split_dim`, and joins what arrives along `concat_dim`.
    /// With `shots` of 1, a peer kernel does so where it can.
    AllToAll "all_to_all" (ONE, split_dim, concat_dim, group, shots = 0i64) in Collective
        -> all_to_all, Exact, Network(AllToAll), Scattered;
    /// Sends `send[i]` rows to the i-th rank of the group and receives `receive[i]` rows from it.
    AllToAllV "all_to_all_v" (ONE, send, receive, group) in Collective
        -> all_to_all_v, Exact, Network(AllToAll), Scattered;
    /// As `all_to_all_v`, with `send` and `receive` as i64 vectors that stay on the device. Zeros
    /// follow what arrives, up to `capacity` rows. If `padded`, the last rows may stay unsent.
    AllToAllVDev "all_to_all_vdev" (THREE, capacity, group, padded = false) in Collective
        -> all_to_all_vdev, Exact, Network(AllToAll), Scattered;
    /// The tensor of the rank at position `root` in the group.
    Broadcast "broadcast" (ONE, root, group) in Collective
        -> broadcast, Exact, Network(Broadcast), Copied;
    /// The tensor of the rank at position `source` in the group, or zeros if there is no such
    /// position. No two ranks of a part have the same source.
    Permute "permute" (ONE, source, group) in Collective
        -> permute, Exact, Network(AllToAll), Scattered;

    /// The result of a collective, of which this is the only user. The collective runs beside the
    /// work that stands between the two; one with no `wait` is awaited at once.
    Wait "wait" (ONE) -> first, Exact, Free, Local;
    /// Reads a tensor's one integer on the host. Later sizes may use it as `symbol`.
    Item "item" (ONE, symbol) -> item, Exact, Streaming, Local;
    /// An operator that commsat does not know, called with `args`, where `$0` is the first operand.
    /// If it communicates, `collectives` has a `kind(type, group)` for each time that it does.
    /// A `kept` other than 0 is the number by which the PyTorch backend knows the call's own node.
    /// A `price` other than 0 is the time in µs that its declaration gives it.
    Call "call" (
        ANY, target, args, result, purity, collectives = Attr::List([].into()), kept = 0i64,
        price = 0i64
    ) -> call, Exact, Opaque, IfPure;
    /// One of the several results of a `call`, or of attention.
    Get "get" (ONE, index) -> get, Exact, Free, Local;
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
        matches!(self.info().cost, Cost::Gather | Cost::Scatter)
    }

    pub fn multiplies_matrices(self) -> bool {
        self.info().cost == Cost::Gemm
    }

    /// How many results it has. Those of a `call` are up to its type.
    pub fn results(self) -> usize {
        match self {
            Self::Attention => 2,
            Self::AttentionBackward => 3,
            _ => 1,
        }
    }

    pub fn attends(self) -> bool {
        self.info().cost == Cost::Attention
    }

    pub fn combiner(self) -> Option<ReduceOp> {
        self.info().combiner
    }

    /// The name under which reports count a collective. Every all-to-all has the same one.
    pub fn collective_kind(self) -> Option<&'static str> {
        let Cost::Network(transfer) = self.info().cost else { return None };
        Some(if transfer == Transfer::AllToAll { transfer.name() } else { self.name() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_facts_in_each_row_agree() {
        for (op, info) in Op::ALL.iter().map(|&op| (op, op.info())) {
            let has = |name| info.attrs.iter().any(|spec| spec.name == name);
            let check = |holds: bool, rule| assert!(holds, "`{}`: {rule}", info.name);
            let sends = op.is(Class::Collective);
            let crosses = [Replicas::Copied, Replicas::Reduced, Replicas::Scattered];
            check(sends == op.collective().is_some(), "exactly the collectives cost `Network`");
            check(
                sends == crosses.contains(&info.replicas),
                "exactly the collectives are `Copied`, `Reduced` or `Scattered`",
            );
            check(!sends || has("group"), "a collective has a `group`");
            check(
                !sends || has("op") == (info.exactness == Exactness::Accumulates),
                "a collective `Accumulates` exactly if it has an `op`",
            );
            check(!has("op") || info.replicas != Replicas::Copied, "a sum is not `Copied`");
            check(op.is(Class::Reduction) == op.combiner().is_some(), "a reduction has a combiner");
        }
    }
}
