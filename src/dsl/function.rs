//! The functions that guards and attributes can use.
//!
//! A function has no value where its answer is not proved, or a condition's where it is not the
//! same on every rank. A rule that needs such a value does not apply.

use std::cmp::Ordering;

use itertools::Itertools;

use super::Sort;
use crate::ir::{
    Attr, Class, DType, Group, Int, NodeId, Op, Operator, Real, Replication, Symmetry, TensorType,
    Type,
};

/// On a ring this long, a bf16 Gram matrix has about four times the error of one rounding.
const SHORT_RING: usize = 64;

/// What is known of a tensor: facts of the value, never of one way to compute it.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub ty: &'a Type,
    pub replication: &'a Replication,
    pub symmetry: Symmetry<NodeId>,
    /// The value of a plain number.
    pub literal: Option<&'a Attr>,
    /// How many collectives in a row it waits for. Only a search keeps count.
    pub rounds: usize,
    /// The bytes of an element of the narrowest tensor that it is a cast, view or multiple of. Only
    /// a search keeps track.
    pub least_width: usize,
}

impl Facts<'_> {
    /// The `rounds` of an `op`, from those of its operands.
    pub fn rounds_after(op: Op, operands: impl Iterator<Item = usize>) -> usize {
        operands.max().unwrap_or(0) + usize::from(op.is(Class::Collective))
    }

    /// The `least_width` of an `op` whose result has the type `ty`.
    pub fn least_width_after(op: Op, ty: &Type, operands: &[Facts]) -> usize {
        let own = ty.tensor().map_or(0, |tensor| tensor.dtype.bytes());
        let is_whole = |x: &&Facts| x.ty.tensor().is_some() && x.ty.shape() == ty.shape();
        let source = match operands {
            [only] if op.is(Class::View) => Some(only),
            _ if op.is(Class::Pointwise) => operands.iter().filter(is_whole).exactly_one().ok(),
            _ => None,
        };
        source.map_or(own, |x| own.min(x.least_width))
    }
}

pub(super) enum Given<'a> {
    Tensor(Facts<'a>),
    Attr(&'a Attr),
    Operator(&'a Operator),
}

pub(crate) struct Function {
    pub name: &'static str,
    /// A call, as the reference shows it.
    pub usage: &'static str,
    pub about: &'static str,
    /// `None` takes any attribute.
    pub parameters: &'static [Option<Sort>],
    pub result: Sort,
    pub(super) evaluate: fn(&[Given]) -> Option<Attr>,
}

impl Function {
    pub fn all() -> &'static [Self] {
        FUNCTIONS
    }

    /// Whether it is `computed_from`, which facts alone cannot answer.
    pub fn follows_definitions(&self) -> bool {
        self.name == "computed_from"
    }

    /// Whether its value depends on how far a search has come.
    pub fn is_estimate(&self) -> bool {
        matches!(self.name, "rounds" | "widened")
    }

    pub fn asks_for_symmetry(&self) -> bool {
        matches!(self.name, "symmetric" | "commute")
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        FUNCTIONS.iter().find(|function| function.name == name)
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl std::fmt::Debug for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

/// The Rust type that a function takes an argument of some sort as.
trait Parameter<'a>: Sized {
    const SORT: Option<Sort>;
    fn take(given: &Given<'a>) -> Option<Self>;
}

/// A number of either kind.
struct Number<'a>(&'a Attr);

/// Whether a tensor or an attribute is anything but `none`.
struct IsGiven(bool);

impl Parameter<'_> for IsGiven {
    const SORT: Option<Sort> = None;
    fn take(given: &Given) -> Option<Self> {
        Some(Self(!matches!(given, Given::Attr(Attr::None))))
    }
}

macro_rules! parameters {
    ($($ty:ty: $sort:expr, $pattern:pat => $value:expr;)*) => {$(
        impl<'a> Parameter<'a> for $ty {
            const SORT: Option<Sort> = $sort;
            fn take(given: &Given<'a>) -> Option<Self> {
                if let $pattern = *given { Some($value) } else { None }
            }
        }
    )*};
}

parameters! {
    Facts<'a>: Some(Sort::Tensor), Given::Tensor(facts) => facts;
    &'a Operator: Some(Sort::Operator), Given::Operator(operator) => operator;
    &'a Attr: None, Given::Attr(attr) => attr;
    Number<'a>: Some(Sort::Number), Given::Attr(attr) => Number(attr);
    &'a Int: Some(Sort::Number), Given::Attr(Attr::Int(int)) => int;
    i64: Some(Sort::Number), Given::Attr(&Attr::Int(Int::Const(n))) => n;
    bool: Some(Sort::Condition), Given::Attr(&Attr::Bool(flag)) => flag;
    DType: Some(Sort::DType), Given::Attr(&Attr::DType(dtype)) => dtype;
    &'a Group: Some(Sort::Group), Given::Attr(Attr::Group(group)) => group;
    &'a [Attr]: Some(Sort::List), Given::Attr(Attr::List(items)) => &**items;
}

macro_rules! functions {
    ($(
        $(#[doc = $about:literal])+
        $name:literal $usage:literal ($($parameter:ident: $ty:ty),*) -> $result:ident = $body:expr;
    )*) => {
        static FUNCTIONS: &[Function] = &[$(Function {
            name: $name,
            usage: $usage,
            about: concat!($($about),+).trim_ascii(),
            parameters: &[$(<$ty>::SORT),*],
            result: Sort::$result,
            evaluate: |given| {
                let [$($parameter),*] = given else { return None };
                $(let $parameter = <$ty>::take($parameter)?;)*
                Some(Attr::from($body))
            },
        }),*];
    };
}

functions! {
    /// Whether `x` is proved equal on the ranks of each part of `g`.
    "replicated" "replicated(x, g)" (x: Facts, g: &Group) -> Condition = x.replication.covers(g);
    /// Whether each matrix of the variable `x` is proved equal to its transpose, apart from the order of its sums.
    "symmetric" "symmetric(x)" (x: Facts) -> Condition = x.symmetry.mirrors();
    /// Whether the variables `a` and `b` are proved, over the reals, to be polynomials in one symmetric matrix.
    "commute" "commute(a, b)" (a: Facts, b: Facts) -> Condition = a.symmetry.commutes_with(b.symmetry);
    /// The number of dimensions of `x`.
    "ndim" "ndim(x)" (x: Facts) -> Number = shape(x)?.len();
    /// The size of dimension `d`, which counts from the end if it is negative.
    "size" "size(x, d)" (x: Facts, d: i64) -> Number = item(shape(x)?, d)?.clone();
    /// The sizes of `x`, as a list.
    "shape" "shape(x)" (x: Facts) -> List = Attr::list(shape(x)?.iter().cloned());
    /// The number of elements of `x`.
    "numel" "numel(x)" (x: Facts) -> Number = Int::product(shape(x)?);
    /// Whether `x` has size 1, or no dimension at all, at the negative dimension `d`.
    "broadcasts" "broadcasts(x, d)" (x: Facts, d: i64) -> Condition = match item(shape(x)?, d) {
        Some(size) => equal(&size.clone().into(), &1i64.into())?,
        None => (d < 0).then_some(true)?,
    };
    /// The element type of `x`.
    "dtype" "dtype(x)" (x: Facts) -> DType = x.ty.tensor()?.dtype;
    /// Whether the operand `x` is a plain number.
    "is_number" "is_number(x)" (x: Facts) -> Condition = x.literal.is_some();
    /// The plain number that the operand `x` is.
    "value" "value(x)" (x: Facts) -> Number = x.literal?.clone();
    /// Whether the optional tensor or attribute `x` is there, and so is not `none`.
    "given" "given(x)" (x: IsGiven) -> Condition = x.0;
    /// The last dimension of `shape` that starts where dimension `d` of `x` does, in row-major order.
    "aligned_dim" "aligned_dim(x, d, shape)" (x: Facts, d: i64, sizes: &[Attr]) -> Number = {
        let (outer, sizes) = (Int::product(shape(x)?.get(..usize::try_from(d).ok()?)?), ints(sizes)?);
        (0..sizes.len()).rfind(|&dim| Int::product(&sizes[..dim]).same_as(&outer))?
    };
    /// The first dimension of `x` that divides among `n` ranks, and leaves each something.
    "divisible_dim" "divisible_dim(x, n)" (x: Facts, n: &Int) -> Number =
        shape(x)?.iter().position(|size| size.modulo(n) == Int::Const(0) && *size != Int::Const(0))?;
    /// Whether transposing `x` by `perm` moves only dimensions of size 1, and so no element.
    "keeps_order" "keeps_order(x, perm)" (x: Facts, perm: &[Attr]) -> Condition = {
        let (sizes, dims) = (shape(x)?, ints(perm)?);
        let dims = dims.iter().map(Int::as_const).collect::<Option<Vec<_>>>()?;
        dims.into_iter().filter(|&dim| item(sizes, dim) != Some(&Int::Const(1))).is_sorted()
    };
    /// Whether no size of `x` is symbolic.
    "is_static" "is_static(x)" (x: Facts) -> Condition = shape(x)?.iter().all(Int::is_static);
    /// How many collectives in a row `x` waits for. An estimate, allowed only under `limit`.
    "rounds" "rounds(x)" (x: Facts) -> Number = x.rounds;
    /// Whether `x` comes from a narrower tensor by a cast, views and scales. An estimate, allowed only under `limit`.
    "widened" "widened(x)" (x: Facts) -> Condition = x.least_width < x.ty.tensor()?.dtype.bytes();
    /// Whether `x` is proved to be `y`, or to come from it by a few pointwise operators, views, reductions and collectives.
    "computed_from" "computed_from(x, y)" (_x: Facts, _y: Facts) -> Condition = None::<bool>?;
    /// The type of a tensor, for an operator's `type`.
    "tensor" "tensor(t, shape)" (t: DType, sizes: &[Attr]) -> Type = Type::from(TensorType::new(t, ints(sizes)?));

    /// Whether `t` is a floating-point dtype.
    "is_float" "is_float(t)" (t: DType) -> Condition = t.is_float();
    /// Whether every value of dtype `narrow` is also a value of `wide`.
    "holds" "holds(wide, narrow)" (wide: DType, narrow: DType) -> Condition = wide.holds(narrow);
    /// Whether `t` overflows long before f32 does, as f16 and the 8-bit floats do.
    "short_range" "short_range(t)" (t: DType) -> Condition = t.has_short_range();
    /// Whether `t` is a float of fewer bits than f32.
    "is_narrow" "is_narrow(t)" (t: DType) -> Condition = t.is_narrow();
    /// The bytes that one element of dtype `t` takes.
    "width" "width(t)" (t: DType) -> Number = t.bytes();
    /// The `op` that joins the partial results of the reduction `f`.
    "combiner" "combiner(f)" (f: &Operator) -> Text = f.op().combiner()?;

    /// How many ranks this rank's part of `g` has.
    "ranks" "ranks(g)" (g: &Group) -> Number = g.size().clone();
    /// Whether a sum across `g` may round to 16 bits at each hop: no part has more than 64 ranks.
    "short_ring" "short_ring(g)" (g: &Group) -> Condition = g.parts().iter().all(|part| part.len() <= SHORT_RING);
    /// This rank's position in its part of `g`.
    "position" "position(g)" (g: &Group) -> Number = g.positions();
    /// The sum of `n` over the ranks before this one in its part of `g`.
    "offset" "offset(n, g)" (n: &Int, g: &Group) -> Number = n.is_static().then(|| g.offsets(n))?;
    /// The value of `n` on the rank at position `i` in this rank's part of `g`.
    "at_position" "at_position(n, i, g)" (n: &Int, i: i64, g: &Group) -> Number = {
        let values = (0..g.world_size()).map(|rank| n.at(*item(g.peers(rank), i)?));
        Int::per_rank(values.collect::<Option<Vec<_>>>()?)
    };
    /// The group that a gather on `inner` and then on `outer` spans, in the order of its result.
    "nested" "nested(inner, outer)" (inner: &Group, outer: &Group) -> Group = inner.nested_in(outer)?;
    /// `g` with each part in the order of its ranks.
    "ascending" "ascending(g)" (g: &Group) -> Group = g.ascending();
    /// The inner level of `g`: the runs of its ranks that share a part of `h`, if all are as long.
    "within" "within(g, h)" (g: &Group, h: &Group) -> Group = g.split_by(h)?.0;
    /// The outer level of `g`, such that `nested(within(g, h), across(g, h))` is `g`.
    "across" "across(g, h)" (g: &Group, h: &Group) -> Group = g.split_by(h)?.1;
    /// Whether the number or list `a` is proved equal on the ranks of each part of `g`.
    "uniform" "uniform(a, g)" (a: &Attr, g: &Group) -> Condition = Replication::of_attr(a).covers(g);
    /// Whether every attribute of the operator `f` is proved equal on the ranks of each part of `g`.
    "uniform_operator" "uniform_operator(f, g)" (f: &Operator, g: &Group) -> Condition =
        f.attrs().iter().all(|attr| Replication::of_attr(attr).covers(g));

    /// The length of a list.
    "len" "len(list)" (list: &[Attr]) -> Number = list.len();
    /// The list 0, 1, ..., `n` - 1, for at most 64 dimensions.
    "range" "range(n)" (n: i64) -> List = (n <= 64).then(|| Attr::list(0..n))?;
    /// `range(n)` with its last two items exchanged: the `perm` that transposes matrices.
    "swapped" "swapped(n)" (n: i64) -> List =
        (2..=64).contains(&n).then(|| Attr::list((0..n - 2).chain([n - 1, n - 2])))?;
    /// Where `item` first stands in `list`.
    "index" "index(list, item)" (list: &[Attr], wanted: &Attr) -> Number =
        list.iter().position(|item| equal(item, wanted) == Some(true))?;
    /// `list` with `item` at index `i`.
    "replaced" "replaced(list, i, item)" (list: &[Attr], i: i64, new: &Attr) -> List = {
        let at = index_in(list.len(), i)?;
        Attr::list(list.iter().enumerate().map(|(i, old)| if i == at { new } else { old }.clone()))
    };
    /// `list` with `item` put in before index `i`.
    "inserted" "inserted(list, i, item)" (list: &[Attr], i: i64, new: &Attr) -> List = {
        let (before, after) = list.split_at(index_in(list.len(), i)?);
        Attr::list(before.iter().chain([new]).chain(after).cloned())
    };
    /// `list` with the item at index `i` moved to index `j`.
    "moved" "moved(list, i, j)" (list: &[Attr], i: i64, j: i64) -> List = {
        let mut items = list.to_vec();
        let moving = items.remove(index_in(list.len(), i)?);
        items.insert(index_in(list.len(), j)?, moving);
        Attr::list(items)
    };
    /// The items of `list` at `indices`.
    "permuted" "permuted(list, indices)" (list: &[Attr], indices: &[Attr]) -> List = {
        let items = indices.iter().map(|i| item(list, i.as_int()?.as_const()?).cloned());
        Attr::List(items.collect::<Option<_>>()?)
    };
    /// `list` without the item at index `i`.
    "removed" "removed(list, i)" (list: &[Attr], i: i64) -> List = {
        let at = index_in(list.len(), i)?;
        Attr::list(list[..at].iter().chain(&list[at + 1..]).cloned())
    };
    /// The items of `a`, and then those of `b`.
    "joined" "joined(a, b)" (a: &[Attr], b: &[Attr]) -> List = Attr::list(a.iter().chain(b).cloned());
    /// The items of `list` from index `start` up to `end`, where 0 <= `start` <= `end` <= its length.
    "sliced" "sliced(list, start, end)" (list: &[Attr], start: i64, end: i64) -> List =
        Attr::list(list.get(usize::try_from(start).ok()?..usize::try_from(end).ok()?)?.iter().cloned());
    /// `item`, `n` times over, for at most 64 dimensions.
    "repeated" "repeated(item, n)" (item: &Attr, n: i64) -> List =
        (0..=64).contains(&n).then(|| Attr::list(vec![item.clone(); n as usize]))?;
    /// The items of `list`, from the last to the first.
    "reversed" "reversed(list)" (list: &[Attr]) -> List = Attr::list(list.iter().rev().cloned());
    /// A list of integers that are the same on every rank, in rising order.
    "sorted" "sorted(list)" (list: &[Attr]) -> List =
        Attr::list(ints(list)?.iter().map(Int::as_const).collect::<Option<Vec<_>>>()?.into_iter().sorted());
    /// A list of integers with `n` added to each.
    "shifted" "shifted(list, n)" (list: &[Attr], n: &Int) -> List =
        Attr::list(ints(list)?.iter().map(|item| item + n));
    /// The items of `a` that are also in `b`.
    "common" "common(a, b)" (a: &[Attr], b: &[Attr]) -> List = selected(a, b, true)?;
    /// The items of `a` that are not in `b`.
    "without" "without(a, b)" (a: &[Attr], b: &[Attr]) -> List = selected(a, b, false)?;
    /// The sum of a list of integers.
    "sum_of" "sum_of(list)" (list: &[Attr]) -> Number =
        ints(list)?.iter().fold(Int::Const(0), |total, item| &total + item);
    /// The product of a list of integers.
    "product_of" "product_of(list)" (list: &[Attr]) -> Number = Int::product(&ints(list)?);
    /// An item of a list of numbers; a negative index counts from the end.
    "[]" "list[i]" (list: &[Attr], i: i64) -> Number = item(list, i)?.clone();
    /// Whether a list holds an item.
    "in" "item in list" (wanted: &Attr, list: &[Attr]) -> Condition = contains(list, wanted)?;

    /// The lesser of two integers, rank by rank.
    "min" "min(a, b)" (a: &Int, b: &Int) -> Number = a.smaller(b);
    /// The greater of two integers, rank by rank.
    "max" "max(a, b)" (a: &Int, b: &Int) -> Number = a.larger(b);
    /// A sum.
    "+" "a + b" (a: Number, b: Number) -> Number = arithmetic(&a, &b, |a, b| Some(a + b), |a, b| a + b)?;
    /// A difference.
    "-" "a - b" (a: Number, b: Number) -> Number = arithmetic(&a, &b, |a, b| Some(a - b), |a, b| a - b)?;
    /// A product.
    "*" "a * b" (a: Number, b: Number) -> Number = arithmetic(&a, &b, |a, b| Some(a * b), |a, b| a * b)?;
    /// A quotient, which is an integer only where it is exact.
    "/" "a / b" (a: Number, b: Number) -> Number = {
        let exact = |a: &Int, b: &Int| (a.modulo(b) == Int::Const(0)).then(|| a.floor_div(b));
        arithmetic(&a, &b, exact, |a, b| a / b)?
    };
    /// The remainder of integers, with the sign of `b`.
    "%" "a % b" (a: &Int, b: &Int) -> Number = a.modulo(b);

    /// Equality of any two attributes.
    "==" "a == b" (a: &Attr, b: &Attr) -> Condition = equal(a, b)?;
    /// Inequality of any two attributes.
    "!=" "a != b" (a: &Attr, b: &Attr) -> Condition = !equal(a, b)?;
    /// Less than.
    "<" "a < b" (a: Number, b: Number) -> Condition = compare(a.0, b.0, Ordering::is_lt)?;
    /// At most.
    "<=" "a <= b" (a: Number, b: Number) -> Condition = compare(a.0, b.0, Ordering::is_le)?;
    /// Greater than.
    ">" "a > b" (a: Number, b: Number) -> Condition = compare(a.0, b.0, Ordering::is_gt)?;
    /// At least.
    ">=" "a >= b" (a: Number, b: Number) -> Condition = compare(a.0, b.0, Ordering::is_ge)?;
    /// Negation. Of `replicated` it says only that replication is not proved.
    "not" "not c" (c: bool) -> Condition = !c;
}

fn shape(x: Facts<'_>) -> Option<&[Int]> {
    (x.ty.is_number() || x.ty.tensor().is_some()).then(|| x.ty.shape())
}

fn ints(list: &[Attr]) -> Option<Vec<Int>> {
    list.iter().map(|item| item.as_int().cloned()).collect()
}

fn contains(list: &[Attr], wanted: &Attr) -> Option<bool> {
    list.iter().try_fold(false, |found, item| Some(found || equal(item, wanted)?))
}

/// The items of `list` that are in `other`, or else those that are not.
fn selected(list: &[Attr], other: &[Attr], inside: bool) -> Option<Attr> {
    let verdicts = list.iter().map(|item| contains(other, item)).collect::<Option<Vec<_>>>()?;
    let kept = list.iter().zip(verdicts).filter(|&(_, is_in)| is_in == inside);
    Some(Attr::list(kept.map(|(item, _)| item.clone())))
}

fn index_in(len: usize, index: i64) -> Option<usize> {
    usize::try_from(if index < 0 { index + len as i64 } else { index }).ok().filter(|&i| i < len)
}

fn item<T>(list: &[T], index: i64) -> Option<&T> {
    list.get(index_in(list.len(), index)?)
}

/// Two static numbers as floats, rank by rank.
fn paired(a: &Attr, b: &Attr) -> Option<impl Iterator<Item = (f64, f64)>> {
    let (a, b) = (a.to_real()?, b.to_real()?);
    let ranks = a.values().len().max(b.values().len());
    Some((0..ranks).map(move |rank| (a.at(rank), b.at(rank))))
}

fn arithmetic(
    a: &Number,
    b: &Number,
    whole: fn(&Int, &Int) -> Option<Int>,
    real: fn(f64, f64) -> f64,
) -> Option<Attr> {
    match a.0.as_int().zip(b.0.as_int()).and_then(|(a, b)| whole(a, b)) {
        Some(result) => (result != Int::Unknown).then_some(result.into()),
        None => Some(Attr::Real(Real::per_rank(paired(a.0, b.0)?.map(|(a, b)| real(a, b))))),
    }
}

fn compare(a: &Attr, b: &Attr, holds: fn(Ordering) -> bool) -> Option<bool> {
    let verdicts: Vec<bool> = match (a, b) {
        (Attr::Int(a), Attr::Int(b)) => {
            (a - b).values()?.iter().map(|gap| holds(gap.cmp(&0))).collect()
        }
        _ => paired(a, b)?.map(|(a, b)| a.partial_cmp(&b).is_some_and(holds)).collect(),
    };
    verdicts.iter().all(|&verdict| verdict == verdicts[0]).then(|| verdicts[0])
}

fn equal(a: &Attr, b: &Attr) -> Option<bool> {
    match (a, b) {
        (Attr::Int(_) | Attr::Real(_), Attr::Int(_) | Attr::Real(_)) => {
            compare(a, b, Ordering::is_eq)
        }
        (Attr::List(a), Attr::List(b)) if a.len() == b.len() => {
            let verdicts: Vec<_> = a.iter().zip(b.iter()).map(|(a, b)| equal(a, b)).collect();
            if verdicts.contains(&Some(false)) {
                Some(false)
            } else {
                verdicts.into_iter().try_fold(true, |_, v| v)
            }
        }
        _ => Some(a == b),
    }
}
