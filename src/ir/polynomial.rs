//! Sizes that are known only at run time, in a normal form so that equal sizes compare equal.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use super::{Int, Symbols};

/// Products of sums grow exponentially; past this many terms a size is simply unknown.
const MAX_TERMS: usize = 4096;

/// A polynomial in symbols.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Polynomial(BTreeMap<Vec<Symbol>, i64>);

/// A name such as `u0`, or a function that is not polynomial, such as `max(1, u0)`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Symbol {
    text: Arc<str>,
    call: Option<Arc<(&'static str, [Polynomial; 2])>>,
}

impl Polynomial {
    pub fn constant(value: i64) -> Self {
        Self((value != 0).then_some((vec![], value)).into_iter().collect())
    }

    pub fn symbol(name: &str) -> Self {
        Self([(vec![Symbol { text: name.into(), call: None }], 1)].into())
    }

    /// One of the functions that [`Int::call`] knows.
    pub(super) fn call(name: &'static str, a: &Self, b: &Self) -> Self {
        let text = format!("{name}({a}, {b})").into();
        let call = Some((name, [a.clone(), b.clone()]).into());
        Self([(vec![Symbol { text, call }], 1)].into())
    }

    /// Its name, if it is a single one.
    pub(super) fn as_symbol(&self) -> Option<&str> {
        let (symbols, &n) = self.0.iter().exactly_one().ok()?;
        let [Symbol { text, call: None }] = &symbols[..] else { return None };
        (n == 1).then_some(text)
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.0.keys().all(Vec::is_empty).then(|| self.0.values().sum())
    }

    pub fn checked_add(&self, other: &Self) -> Option<Self> {
        other.0.iter().try_fold(self.clone(), |sum, (symbols, &n)| sum.plus(symbols.clone(), n))
    }

    pub fn checked_mul(&self, other: &Self) -> Option<Self> {
        self.0.iter().cartesian_product(&other.0).try_fold(Self::default(), |sum, (a, b)| {
            sum.plus(a.0.iter().merge(b.0).cloned().collect(), a.1.checked_mul(*b.1)?)
        })
    }

    /// The quotient, if `divisor` is a single term that divides every term.
    pub fn exact_div(&self, divisor: &Self) -> Option<Self> {
        let (factors, &by) = divisor.0.iter().exactly_one().ok()?;
        self.0.iter().try_fold(Self::default(), |sum, (symbols, &n)| {
            let mut left = symbols.clone();
            for factor in factors {
                left.remove(left.iter().position(|symbol| symbol == factor)?);
            }
            (n.checked_rem(by)? == 0).then(|| sum.plus(left, n / by))?
        })
    }

    /// The names in it, also those inside a function.
    pub fn names(&self) -> Vec<&str> {
        let names = self.0.keys().flatten().flat_map(|symbol| match &symbol.call {
            Some(call) => call.1.iter().flat_map(Self::names).collect(),
            None => vec![&*symbol.text],
        });
        names.collect()
    }

    /// Its value, where a name that `known` lacks stays as it is.
    pub(super) fn substituted(&self, known: &Symbols) -> Int {
        let value = |Symbol { text, call }: &Symbol| match call.as_deref() {
            Some((name, [a, b])) => a.substituted(known).call(name, &b.substituted(known)),
            None => known.get(text).cloned().unwrap_or_else(|| Int::symbol(text)),
        };
        let terms = self.0.iter().map(|(symbols, &n)| {
            symbols.iter().fold(Int::Const(n), |product, symbol| &product * &value(symbol))
        });
        terms.fold(Int::Const(0), |total, term| &total + &term)
    }

    /// The value when every name is `guess`.
    pub fn estimate(&self, guess: f64) -> f64 {
        let value = |symbol: &Symbol| {
            let Some((name, arguments)) = symbol.call.as_deref() else { return guess };
            let [a, b] = arguments.each_ref().map(|argument| argument.estimate(guess));
            let quotient = if b == 0.0 { 0.0 } else { (a / b).floor() };
            match *name {
                "div" => quotient,
                "mod" => a - quotient * b,
                "min" => a.min(b),
                _ => a.max(b),
            }
        };
        let term = |symbols: &[Symbol], n: i64| symbols.iter().fold(n as f64, |x, s| x * value(s));
        self.0.iter().map(|(symbols, &n)| term(symbols, n)).sum()
    }

    /// Whether each term is a product of factors that are never negative.
    pub(super) fn is_never_negative(&self, is_size: &impl Fn(&Int) -> bool) -> bool {
        let holds = |part: &Self| Int::from(part.clone()).is_never_negative(is_size);
        let holds_of = |symbol: &Symbol| {
            is_size(&Self([(vec![symbol.clone()], 1)].into()).into())
                || symbol.call.as_deref().is_some_and(|(name, [a, b])| match *name {
                    "max" => holds(a) || holds(b),
                    "mod" => holds(b),
                    _ => holds(a) && holds(b),
                })
        };
        self.0.iter().all(|(symbols, &n)| n > 0 && symbols.iter().all(holds_of))
    }

    fn plus(mut self, symbols: Vec<Symbol>, n: i64) -> Option<Self> {
        match self.0.get(&symbols).unwrap_or(&0).checked_add(n)? {
            0 => self.0.remove(&symbols),
            // Its magnitude could not be written.
            i64::MIN => return None,
            total => self.0.insert(symbols, total),
        };
        (self.0.len() <= MAX_TERMS).then_some(self)
    }
}

impl fmt::Display for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("0");
        }
        let constant_last = self.0.iter().sorted_by_key(|(symbols, _)| symbols.is_empty());
        for (i, (symbols, &n)) in constant_last.enumerate() {
            f.write_str(match (i, n < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let size = n.unsigned_abs();
            let factor = (size != 1 || symbols.is_empty()).then(|| size.to_string().into());
            write!(f, "{}", factor.iter().chain(symbols.iter().map(|s| &s.text)).format("*"))?;
        }
        Ok(())
    }
}
