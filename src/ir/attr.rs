//! Attributes: what an operator is told besides its operands.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use super::{DType, Group, Int, Type};

/// A float, held as bits so that it can be hashed and ordered.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Real {
    Const(u64),
    /// One value for each rank of the world, not all equal.
    PerRank(Arc<[u64]>),
}

impl Real {
    pub fn per_rank(values: impl IntoIterator<Item = f64>) -> Self {
        let bits = |value: f64| if value.is_nan() { f64::NAN } else { value }.to_bits();
        let all: Arc<[u64]> = values.into_iter().map(bits).collect();
        all.iter().all_equal_value().map_or(Self::PerRank(all.clone()), |&one| Self::Const(one))
    }

    pub fn at(&self, rank: usize) -> f64 {
        f64::from_bits(match self {
            Self::Const(bits) => *bits,
            Self::PerRank(bits) => bits[rank],
        })
    }

    /// The values that occur on some rank.
    pub fn values(&self) -> impl ExactSizeIterator<Item = f64> + Clone {
        let bits = match self {
            Self::Const(bits) => std::slice::from_ref(bits),
            Self::PerRank(bits) => bits,
        };
        bits.iter().map(|&bits| f64::from_bits(bits))
    }

    /// The same number as an integer, so that `2.0` and `2` are one attribute.
    pub(super) fn to_int(&self) -> Option<Int> {
        let whole = |x: f64| x.abs() < 9e15 && (x as i64 as f64).to_bits() == x.to_bits();
        self.values().all(whole).then(|| Int::per_rank(self.values().map(|x| x as i64)))
    }
}

impl fmt::Display for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values = self.values().map(|x| format!("{x:?}").to_lowercase()).format(", ");
        match self {
            Self::Const(_) => write!(f, "{values}"),
            Self::PerRank(_) => write!(f, "{{{values}}}"),
        }
    }
}

/// Declares an enum whose variants are written as strings in graphs and rules.
macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name { $($(#[$about])* $variant,)* }

        impl $name {
            pub const NAMES: &[&str] = &[$($text),*];

            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }

            pub fn named(name: &str) -> Option<Self> {
                match name { $($text => Some(Self::$variant),)* _ => None }
            }
        }

        impl From<$name> for Attr {
            fn from(value: $name) -> Self {
                value.name().into()
            }
        }
    };
}

keywords! {
    /// How a collective combines the ranks' values. `max` and `min` propagate NaN.
    ReduceOp {
        Sum = "sum",
        Avg = "avg",
        Max = "max",
        Min = "min",
        Prod = "prod",
        And = "band",
        Or = "bor",
        Xor = "bxor",
    }
}

impl ReduceOp {
    pub fn is_bitwise(self) -> bool {
        matches!(self, Self::And | Self::Or | Self::Xor)
    }
}

keywords! {
    /// What is known of an opaque operator.
    Purity {
        /// Equal operands give equal bits.
        Pure = "pure",
        /// Has no effect, but its rounding may vary from call to call.
        Nondeterministic = "nondeterministic",
        /// Has an effect within its rank, as a random call has. It is never merged or dropped, and
        /// keeps its order among the other effects.
        Ordered = "ordered",
        /// Has an effect that may be a collective, so it also keeps its order among those.
        Effectful = "effectful",
    }
}

impl Purity {
    pub fn has_effect(self) -> bool {
        matches!(self, Self::Ordered | Self::Effectful)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Attr {
    None,
    Bool(bool),
    Int(Int),
    Real(Real),
    Text(Arc<str>),
    DType(DType),
    Group(Group),
    Type(Type),
    List(Arc<[Attr]>),
    /// In an opaque call's arguments: the operand with this index.
    Operand(usize),
    /// In an opaque call's arguments: `name=value`.
    Keyword(Arc<str>, Arc<Attr>),
    /// In an opaque call's arguments: anything else, as `name(items)`, such as a device.
    Form(Arc<str>, Arc<[Attr]>),
}

impl Attr {
    pub fn list<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }

    pub fn as_int(&self) -> Option<&Int> {
        if let Self::Int(value) = self { Some(value) } else { None }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn as_group(&self) -> Option<&Group> {
        if let Self::Group(group) = self { Some(group) } else { None }
    }

    pub fn as_list(&self) -> Option<&[Self]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    pub(super) fn as_list_of<T>(&self, item: impl Fn(&Self) -> Option<T>) -> Option<Vec<T>> {
        self.as_list()?.iter().map(item).collect()
    }

    pub(super) fn as_index(&self) -> Option<usize> {
        Some(self.as_int()?.as_const()? as usize)
    }

    pub(super) fn as_dtype(&self) -> Option<DType> {
        if let Self::DType(dtype) = self { Some(*dtype) } else { None }
    }

    pub(super) fn as_type(&self) -> Option<&Type> {
        if let Self::Type(ty) = self { Some(ty) } else { None }
    }

    /// A static number of either kind, as a float.
    pub fn to_real(&self) -> Option<Real> {
        match self {
            Self::Int(value) => Some(Real::per_rank(value.values()?.iter().map(|&n| n as f64))),
            Self::Real(value) => Some(value.clone()),
            _ => None,
        }
    }

    /// This attribute and all that it holds.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        visit(self);
        match self {
            Self::List(items) | Self::Form(_, items) => items.iter().for_each(|x| x.walk(visit)),
            Self::Keyword(_, value) => value.walk(visit),
            _ => {}
        }
    }

    /// Writes the attribute as graphs spell it, with `group` writing each group.
    pub fn spell(&self, group: &dyn Fn(&Group) -> String) -> String {
        let all = |items: &[Self]| items.iter().map(|item| item.spell(group)).join(", ");
        match self {
            Self::None => "none".to_owned(),
            Self::Bool(value) => value.to_string(),
            Self::Int(value) => value.to_string(),
            Self::Real(value) => value.to_string(),
            Self::Text(text) => serde_json::Value::from(&**text).to_string(),
            Self::DType(dtype) => dtype.to_string(),
            Self::Group(value) => group(value),
            Self::Type(ty) => ty.to_string(),
            Self::List(items) => format!("[{}]", all(items)),
            Self::Operand(index) => format!("${index}"),
            Self::Keyword(name, value) => format!("{name}={}", value.spell(group)),
            Self::Form(name, items) => format!("{name}({})", all(items)),
        }
    }
}

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spell(&Group::to_string))
    }
}

macro_rules! attr_from {
    ($($from:ty => $make:expr,)*) => {$(
        impl From<$from> for Attr {
            fn from(value: $from) -> Self {
                $make(value)
            }
        }
    )*};
}

attr_from! {
    bool => Attr::Bool,
    Int => Attr::Int,
    i64 => |n: i64| Attr::Int(n.into()),
    usize => |n: usize| Attr::Int(n.into()),
    f64 => |x| Attr::Real(Real::per_rank([x])),
    &str => |text: &str| Attr::Text(text.into()),
    DType => Attr::DType,
    Group => Attr::Group,
    Type => Attr::Type,
}

/// What an attribute of an operator must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AttrKind {
    /// A dimension of the first operand; a negative one counts from the end.
    Dim,
    /// A set of such dimensions.
    Dims,
    /// Each dimension of the first operand once, in some order.
    Permutation,
    Int,
    Ints,
    /// Each rank's share of a dimension, or `none` if the shares within each part are equal.
    Sizes,
    Number,
    Bool,
    Text,
    ReduceOp,
    Purity,
    DType,
    Group,
    /// A group, or `none`.
    OptionalGroup,
    Type,
    /// A list of any attributes.
    Arguments,
}

impl AttrKind {
    pub fn describe(self) -> String {
        let one_of = |names: &[&str]| format!("one of \"{}\"", names.join("\", \""));
        match self {
            Self::Dim => "a dimension".into(),
            Self::Dims | Self::Permutation => "a list of dimensions".into(),
            Self::Int | Self::Sizes => "an integer".into(),
            Self::Ints => "a list of integers".into(),
            Self::Number => "a number".into(),
            Self::Bool => "`true` or `false`".into(),
            Self::Text => "a string".into(),
            Self::ReduceOp => one_of(ReduceOp::NAMES),
            Self::Purity => one_of(Purity::NAMES),
            Self::DType => "a dtype".into(),
            Self::Group | Self::OptionalGroup => "a group".into(),
            Self::Type => "a type".into(),
            Self::Arguments => "a list".into(),
        }
    }
}
