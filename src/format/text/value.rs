//! Reads attributes and types.

use std::collections::BTreeMap;
use std::str::FromStr;

use itertools::Itertools;
use pest::Parser;

use super::{Grammar, Pair, Rule, children};
use crate::diagnostic::{Span, check_nesting};
use crate::ir::{Attr, DType, Group, Int, Real, TensorType, Type};

/// A mistake at a place in the parsed text.
pub(super) struct Mistake {
    pub span: Span,
    pub message: String,
    /// The names that would have been right, if the mistake is an unknown name.
    pub known: Vec<String>,
}

pub(super) type Read<T> = Result<T, Mistake>;

pub(super) fn mistake(pair: &Pair, message: impl Into<String>) -> Mistake {
    let start = pair.as_span().start();
    Mistake {
        span: start..start + pair.as_str().trim_end().len(),
        message: message.into(),
        known: vec![],
    }
}

pub(super) fn unknown_name<'a>(
    pair: &Pair,
    what: &str,
    known: impl Iterator<Item = &'a str>,
) -> Mistake {
    let known = known.map(str::to_owned).collect();
    Mistake { known, ..mistake(pair, format!("unknown {what} `{}`", pair.as_str())) }
}

/// The first child of a pair whose grammar rule guarantees one, and the rest.
pub(super) fn split_first(pair: Pair<'_>) -> (Pair<'_>, impl Iterator<Item = Pair<'_>>) {
    let mut rest = children(pair);
    (rest.next().expect("the grammar requires a child"), rest)
}

pub(super) fn whole<T: FromStr>(pair: &Pair) -> Read<T> {
    pair.as_str().parse().map_err(|_| mistake(pair, "expected a whole number of at most 18 digits"))
}

pub(super) fn string(pair: &Pair) -> Read<String> {
    serde_json::from_str(pair.as_str()).map_err(|_| mistake(pair, "strings are escaped as in JSON"))
}

/// Whether `text` can name a value in a graph.
pub(crate) fn is_name(text: &str) -> bool {
    let parsed = Grammar::parse(Rule::name, text);
    parsed.is_ok_and(|pairs| pairs.as_str() == text) && !["inf", "nan"].contains(&text)
}

/// Reads one attribute that stands alone.
pub(crate) fn parse_attr(scope: &Scope, text: &str) -> Result<Attr, String> {
    check_nesting(text).map_err(|(_, why)| why)?;
    let pair = Grammar::parse(Rule::lone_value, text).ok().and_then(|mut pairs| pairs.next());
    scope.attr(pair.ok_or_else(|| format!("cannot read `{text}`"))?).map_err(|m| m.message)
}

/// Holds the context that is needed to interpret an attribute.
pub(crate) struct Scope {
    world_size: usize,
    groups: BTreeMap<String, Group>,
}

impl Scope {
    pub fn new(world_size: usize) -> Self {
        Self { world_size, groups: [("world".to_owned(), Group::world(world_size))].into() }
    }

    pub fn declare(&mut self, name: &str, group: Group) -> Result<(), String> {
        if !is_name(name) || self.word(name).is_some() {
            return Err(format!(
                "a group cannot be called `{name}`: the name is taken or not a name"
            ));
        }
        self.groups.insert(name.to_owned(), group);
        Ok(())
    }

    /// What a bare name means as an attribute.
    pub fn word(&self, name: &str) -> Option<Attr> {
        match name {
            "none" => Some(Attr::None),
            "true" | "false" => Some(Attr::Bool(name == "true")),
            "integer" => Some(Type::Integer.into()),
            "real" => Some(Type::Real.into()),
            "unknown" => Some(Type::Unknown.into()),
            _ => DType::named(name).map(Attr::from).or(self
                .groups
                .get(name)
                .cloned()
                .map(Attr::from)),
        }
    }

    pub(super) fn attr(&self, pair: Pair) -> Read<Attr> {
        Ok(match pair.as_rule() {
            Rule::name => self.word(pair.as_str()).ok_or_else(|| {
                let dtypes = DType::ALL.map(DType::name);
                unknown_name(
                    &pair,
                    "group or dtype",
                    self.groups.keys().map(|k| &**k).chain(dtypes),
                )
            })?,
            Rule::string => string(&pair)?.as_str().into(),
            Rule::tensor | Rule::tuple => self.ty(pair)?.into(),
            Rule::operand => Attr::Operand(whole(&split_first(pair).0)?),
            Rule::list => Attr::List(children(pair).map(|item| self.attr(item)).try_collect()?),
            Rule::call => {
                let (name, items) = split_first(pair);
                Attr::Form(name.as_str().into(), items.map(|item| self.attr(item)).try_collect()?)
            }
            Rule::keyword => {
                let (name, value) = self.keyword(pair)?;
                Attr::Keyword(name.into(), value.into())
            }
            Rule::number | Rule::table if pair.as_str().contains(['.', 'e', 'E', 'n']) => {
                let values = self.entries(&pair)?.into_iter();
                Attr::Real(Real::per_rank(values.filter_map(|entry| entry.as_str().parse().ok())))
            }
            _ => self.int(pair)?.into(),
        })
    }

    pub(super) fn keyword<'a>(&self, pair: Pair<'a>) -> Read<(&'a str, Attr)> {
        let (name, mut value) = split_first(pair);
        Ok((name.as_str(), value.next().map_or(Ok(Attr::None), |value| self.attr(value))?))
    }

    pub(super) fn group(&self, pair: Pair) -> Read<Group> {
        if pair.as_rule() == Rule::name {
            let unknown = || unknown_name(&pair, "group", self.groups.keys().map(|name| &**name));
            return self.groups.get(pair.as_str()).cloned().ok_or_else(unknown);
        }
        let parts =
            children(pair.clone()).map(|part| children(part).map(|rank| whole(&rank)).collect());
        Group::new(self.world_size, parts.try_collect()?).map_err(|why| mistake(&pair, why))
    }

    pub(super) fn ty(&self, pair: Pair) -> Read<Type> {
        match pair.as_rule() {
            Rule::tuple => Ok(Type::Tuple(children(pair).map(|item| self.ty(item)).try_collect()?)),
            Rule::tensor => {
                let (name, sizes) = split_first(pair);
                let unknown =
                    || unknown_name(&name, "dtype", DType::ALL.map(DType::name).into_iter());
                let dtype = DType::named(name.as_str()).ok_or_else(unknown)?;
                Ok(TensorType { dtype, shape: sizes.map(|size| self.int(size)).try_collect()? }
                    .into())
            }
            _ => match self.word(pair.as_str()) {
                Some(Attr::Type(ty)) => Ok(ty),
                _ => Err(mistake(&pair, "expected a type, such as `f32[8, 4]` or `f32[]`")),
            },
        }
    }

    fn int(&self, pair: Pair) -> Read<Int> {
        match pair.as_rule() {
            Rule::unknown => Ok(Int::Unknown),
            Rule::name => Ok(Int::symbol(pair.as_str())),
            Rule::product => {
                children(pair).try_fold(Int::Const(1), |n, factor| Ok(&n * &self.int(factor)?))
            }
            Rule::sum => {
                let (mut total, mut negated) = (Int::Const(0), false);
                for term in children(pair) {
                    if term.as_rule() == Rule::minus {
                        negated = true;
                    } else {
                        let term = self.int(term)?;
                        total = if std::mem::take(&mut negated) {
                            &total - &term
                        } else {
                            &total + &term
                        };
                    }
                }
                Ok(total)
            }
            Rule::function => {
                let (name, arguments) = split_first(pair);
                let arguments: Vec<Int> =
                    arguments.map(|argument| self.int(argument)).try_collect()?;
                Ok(match (name.as_str(), arguments.as_slice()) {
                    ("div", [a, b]) => a.floor_div(b),
                    ("mod", [a, b]) => a.modulo(b),
                    ("min", [a, b]) => a.smaller(b),
                    ("max", [a, b]) => a.larger(b),
                    _ => {
                        return Err(mistake(
                            &name,
                            "sizes can use `div`, `mod`, `min` and `max` of two values",
                        ));
                    }
                })
            }
            _ => {
                Ok(Int::per_rank(self.entries(&pair)?.iter().map(whole).collect::<Read<Vec<_>>>()?))
            }
        }
    }

    /// Returns a plain number as one entry, and a per-rank table as one entry for each rank.
    fn entries<'a>(&self, pair: &Pair<'a>) -> Read<Vec<Pair<'a>>> {
        if pair.as_rule() != Rule::table {
            return Ok(vec![pair.clone()]);
        }
        let (entries, ranks) = (children(pair.clone()).collect_vec(), self.world_size);
        if entries.len() != ranks {
            return Err(mistake(
                pair,
                format!("a table needs a value for each of the {ranks} ranks"),
            ));
        }
        Ok(entries)
    }
}
