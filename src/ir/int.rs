//! Integers that may differ between ranks or be known only at run time: sizes, offsets, indices.

use std::fmt;
use std::ops::{Add, Mul, Sub};
use std::sync::Arc;

use itertools::Itertools;

use super::{Polynomial, Symbols};

/// Arithmetic never fails: what overflows or cannot be expressed becomes [`Int::Unknown`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Int {
    Const(i64),
    /// One value for each rank of the world, not all equal.
    PerRank(Arc<[i64]>),
    /// Not constant. A symbol may have another value on each rank.
    Symbolic(Arc<Polynomial>),
    Unknown,
}

impl Int {
    pub fn per_rank(values: impl IntoIterator<Item = i64>) -> Self {
        let values: Arc<[i64]> = values.into_iter().collect();
        values.iter().all_equal_value().map_or(Self::PerRank(values.clone()), |&n| Self::Const(n))
    }

    pub fn symbol(name: &str) -> Self {
        Polynomial::symbol(name).into()
    }

    pub fn as_const(&self) -> Option<i64> {
        match self {
            Self::Const(value) => Some(*value),
            _ => None,
        }
    }

    /// Its name, if it is a single symbol.
    pub fn as_symbol(&self) -> Option<&str> {
        if let Self::Symbolic(polynomial) = self { polynomial.as_symbol() } else { None }
    }

    /// The names of the symbols in it.
    pub fn symbols(&self) -> Vec<&str> {
        if let Self::Symbolic(polynomial) = self { polynomial.names() } else { vec![] }
    }

    /// Its value, where a symbol that `known` lacks stays as it is.
    pub fn substituted(&self, known: &Symbols) -> Self {
        if let Self::Symbolic(size) = self { size.substituted(known) } else { self.clone() }
    }

    /// The value on `rank`, if it is known ahead of the run.
    pub fn at(&self, rank: usize) -> Option<i64> {
        match self {
            Self::PerRank(values) => values.get(rank).copied(),
            _ => self.as_const(),
        }
    }

    /// The values that occur on some rank, if they are known ahead of the run.
    pub fn values(&self) -> Option<&[i64]> {
        match self {
            Self::Const(value) => Some(std::slice::from_ref(value)),
            Self::PerRank(values) => Some(values),
            _ => None,
        }
    }

    pub fn is_static(&self) -> bool {
        self.values().is_some()
    }

    /// Whether the two are proved equal on every rank. `==` also holds between two unknowns.
    pub fn same_as(&self, other: &Self) -> bool {
        self == other && *self != Self::Unknown
    }

    /// Whether the two are proved to differ on some rank.
    pub fn differs_from(&self, other: &Self) -> bool {
        (self - other).values().is_some_and(|gaps| gaps.iter().any(|&gap| gap != 0))
    }

    /// Whether `self` is proved less than `other` on some rank.
    pub fn somewhere_below(&self, other: &Self) -> bool {
        (self - other).values().is_some_and(|gaps| gaps.iter().any(|&gap| gap < 0))
    }

    /// Whether it is proved to be 0 or more everywhere, if all that `is_size` accepts is.
    pub fn is_never_negative(&self, is_size: &impl Fn(&Self) -> bool) -> bool {
        match self {
            Self::Symbolic(polynomial) => is_size(self) || polynomial.is_never_negative(is_size),
            _ => self.values().is_some_and(|values| values.iter().all(|&value| value >= 0)),
        }
    }

    /// Applies `f` rank by rank. `None` if either is not static or `f` fails on some rank.
    pub fn zip(&self, other: &Self, f: impl Fn(i64, i64) -> Option<i64>) -> Option<Self> {
        if let (Self::Const(a), Self::Const(b)) = (self, other) {
            return f(*a, *b).map(Self::Const);
        }
        let ranks = self.values()?.len().max(other.values()?.len());
        let values: Option<Vec<_>> = (0..ranks).map(|r| f(self.at(r)?, other.at(r)?)).collect();
        values.map(Self::per_rank)
    }

    pub fn floor_div(&self, other: &Self) -> Self {
        let exact = self.polynomials(other, Polynomial::exact_div);
        exact.unwrap_or_else(|| self.function("div", other, floor_div))
    }

    /// The remainder of [`Self::floor_div`].
    pub fn modulo(&self, other: &Self) -> Self {
        if self.polynomials(other, Polynomial::exact_div).is_some() {
            return Self::Const(0);
        }
        self.function("mod", other, |a, b| a.checked_sub(floor_div(a, b)?.checked_mul(b)?))
    }

    pub fn smaller(&self, other: &Self) -> Self {
        if self == other {
            self.clone()
        } else {
            self.function("min", other, |a, b| Some(a.min(b)))
        }
    }

    pub fn larger(&self, other: &Self) -> Self {
        if self == other {
            self.clone()
        } else {
            self.function("max", other, |a, b| Some(a.max(b)))
        }
    }

    pub fn product<'a>(factors: impl IntoIterator<Item = &'a Self>) -> Self {
        factors.into_iter().fold(Self::Const(1), |product, factor| &product * factor)
    }

    pub fn total<'a>(terms: impl IntoIterator<Item = &'a Self>) -> Self {
        terms.into_iter().fold(Self::Const(0), |total, term| &total + term)
    }

    /// The function that sizes spell `name`.
    pub(super) fn call(&self, name: &str, other: &Self) -> Self {
        match name {
            "div" => self.floor_div(other),
            "mod" => self.modulo(other),
            "min" => self.smaller(other),
            "max" => self.larger(other),
            _ => Self::Unknown,
        }
    }

    /// A function that is not polynomial; on symbolic arguments it becomes a symbol.
    fn function(
        &self,
        name: &'static str,
        other: &Self,
        f: impl Fn(i64, i64) -> Option<i64>,
    ) -> Self {
        if self.is_static() && other.is_static() {
            return self.zip(other, f).unwrap_or(Self::Unknown);
        }
        self.polynomials(other, |a, b| Some(Polynomial::call(name, a, b))).unwrap_or(Self::Unknown)
    }

    /// Applies `f` if one of the two is symbolic and the other symbolic or constant.
    fn polynomials(
        &self,
        other: &Self,
        f: impl Fn(&Polynomial, &Polynomial) -> Option<Polynomial>,
    ) -> Option<Self> {
        match (self, other) {
            (Self::Symbolic(a), Self::Symbolic(b)) => f(a, b),
            (Self::Symbolic(a), Self::Const(b)) => f(a, &Polynomial::constant(*b)),
            (Self::Const(a), Self::Symbolic(b)) => f(&Polynomial::constant(*a), b),
            _ => None,
        }
        .map(Self::from)
    }
}

fn floor_div(a: i64, b: i64) -> Option<i64> {
    let rounded_up = a.checked_rem(b)? != 0 && (a < 0) != (b < 0);
    Some(a / b - i64::from(rounded_up))
}

impl Add for &Int {
    type Output = Int;

    fn add(self, other: Self) -> Int {
        let symbolic = || self.polynomials(other, Polynomial::checked_add);
        self.zip(other, i64::checked_add).or_else(symbolic).unwrap_or(Int::Unknown)
    }
}

impl Sub for &Int {
    type Output = Int;

    fn sub(self, other: Self) -> Int {
        self.zip(other, i64::checked_sub).unwrap_or_else(|| self.add(&other.mul(&Int::Const(-1))))
    }
}

impl Mul for &Int {
    type Output = Int;

    fn mul(self, other: Self) -> Int {
        let symbolic = || self.polynomials(other, Polynomial::checked_mul);
        self.zip(other, i64::checked_mul).or_else(symbolic).unwrap_or(Int::Unknown)
    }
}

impl From<i64> for Int {
    fn from(value: i64) -> Self {
        Self::Const(value)
    }
}

impl From<usize> for Int {
    fn from(value: usize) -> Self {
        i64::try_from(value).map_or(Self::Unknown, Self::Const)
    }
}

impl From<Polynomial> for Int {
    fn from(polynomial: Polynomial) -> Self {
        polynomial.as_constant().map_or_else(|| Self::Symbolic(polynomial.into()), Self::Const)
    }
}

impl fmt::Display for Int {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Const(value) => write!(f, "{value}"),
            Self::PerRank(values) => write!(f, "{{{}}}", values.iter().format(", ")),
            Self::Symbolic(polynomial) => write!(f, "<{polynomial}>"),
            Self::Unknown => f.write_str("?"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbolic_sizes_have_one_form() {
        let (a, b, two) = (Int::symbol("a"), Int::symbol("b"), Int::Const(2));
        let square = &(&a + &b) * &(&a - &b);
        assert_eq!(square.to_string(), "<a*a - b*b>");
        assert_eq!((&(&a * &two) * &b).floor_div(&(&b * &two)), a);
        assert_eq!(a.floor_div(&two).to_string(), "<div(a, 2)>");
    }

    #[test]
    fn tables_collapse_and_overflow_is_unknown() {
        assert_eq!(&Int::per_rank([1, 2]) + &Int::per_rank([2, 1]), Int::Const(3));
        assert_eq!(&Int::Const(i64::MAX) * &Int::Const(2), Int::Unknown);
        assert_eq!(Int::Const(-7).floor_div(&Int::Const(2)), Int::Const(-4));
        assert!(!Int::Unknown.same_as(&Int::Unknown));
    }
}
