//! Translates a rule into terms: an element of each side, and what its types and guards say.
//!
//! Sizes, dimensions, numbers of dimensions and groups stay symbolic. What has few values, such as
//! a member of a class or the branch of an `if`, is chosen, and each series of choices is a case.

mod attention;
mod choices;
mod claims;
mod collective;
mod condition;
mod declared;
mod dtype;
mod element;
mod expression;
mod fold;
mod function;
mod index;
mod layout;
mod list;
#[cfg(test)]
mod model;
mod pattern;
mod pointwise;
mod stored;
mod tensor;
#[cfg(test)]
mod tests;
mod typing;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

pub(super) use self::choices::Choices;
pub(super) use self::claims::{Claims, Style};
use self::condition::Claim;
use self::dtype::{DTypeId, DTypes};
use self::index::Index;
use self::list::List;
use self::pattern::Member;
pub(super) use self::pattern::can_merge_members;
use self::tensor::Tensor;
pub(super) use self::tensor::TensorId;
use super::Obstacle;
use super::term::{AXIS, DTypeTag, GroupId, HOME, Kind, MEMBER, ONE, RANK, SymbolId, Term, ZERO};
use super::theory::{Fact, Symbol, Theory};
use crate::dsl::Rule;
use crate::ir::Op;

/// Why a case is not translated to its end.
pub(super) enum Halt {
    /// The rule never applies in it.
    Impossible,
    Obstacle(Obstacle),
}

type Meant<T> = Result<T, Halt>;

/// What an expression of a rule stands for.
#[derive(Clone, PartialEq)]
enum Value {
    None,
    Bool(bool),
    /// Can mention `RANK`.
    Number(Term),
    Text(Arc<str>),
    /// Any string, such as the `op` of a collective. Equal numbers are equal strings.
    AnyText(usize),
    DType(DTypeId),
    Group(GroupId),
    List(List),
    /// A list of other things than numbers.
    Items(Vec<Value>),
    Tensor(TensorId),
    Tensors(Vec<Operand>),
    Results(Vec<TensorId>),
    /// The dtype and the shape.
    Type(DTypeId, List),
    Operator(Member),
}

/// One tensor, or any positive number of them that `MEMBER` tells apart.
#[derive(Clone, Copy, PartialEq)]
struct Operand {
    tensor: TensorId,
    count: Option<Term>,
}

pub(super) struct Case<'a> {
    pub theory: Theory,
    rule: &'a Rule,
    choices: Choices,
    /// Whether one unknown function stands for many pointwise operators, or for every reduction.
    merges_members: bool,
    /// The members of classes to try first.
    suspects: &'a [Op],
    dtypes: DTypes,
    tensors: Vec<Tensor>,
    /// The tensors that the matched graph computes, and those that only the right side does.
    old: Vec<TensorId>,
    new: Vec<TensorId>,
    /// What each variable stands for.
    bound: Vec<Option<Value>>,
    /// The variadic variables whose `...` is being translated, with all their tensors.
    unpacking: Vec<(usize, Vec<Operand>)>,
    /// Whether terms are being translated for any one of a variadic variable's tensors.
    is_in_family: bool,
    /// The conditions that were chosen to hold or not.
    branches: Vec<(Claim, bool)>,
    /// The calls of functions that brought in a symbol, with their results.
    calls: Vec<(&'static str, Vec<Value>, Value)>,
    /// The declared operators that have no definition, by their PyTorch names.
    unknown: Vec<String>,
    elements: FxHashMap<(TensorId, Term, Index), Term>,
    /// Elements that need no wrapping, with their dtypes.
    stored: FxHashSet<(Term, DTypeTag)>,
    style: Style,
    /// What tells this case from the others, in words.
    marks: Vec<String>,
}

impl<'a> Case<'a> {
    pub fn new(rule: &'a Rule, choices: Choices, merges_members: bool, suspects: &'a [Op]) -> Self {
        Self {
            theory: Theory::default(),
            rule,
            choices,
            merges_members,
            suspects,
            dtypes: DTypes::default(),
            tensors: vec![],
            old: vec![],
            new: vec![],
            bound: vec![None; rule.variables.len()],
            unpacking: vec![],
            is_in_family: false,
            branches: vec![],
            calls: vec![],
            unknown: vec![],
            elements: Default::default(),
            stored: Default::default(),
            style: Default::default(),
            marks: vec![],
        }
    }

    /// The operators that the variables stand for.
    pub fn members(&self) -> Vec<Op> {
        let members = self.bound.iter().flatten().filter_map(|value| match value {
            Value::Operator(member) => Some(&member.ops),
            _ => None,
        });
        members.flatten().copied().collect()
    }

    pub fn next_choices(self) -> Option<Choices> {
        self.choices.next()
    }

    /// Records that `condition` holds for every rank, axis and member.
    fn know(&mut self, condition: Term) -> Meant<()> {
        if condition == ZERO && !self.is_in_family {
            return Err(Halt::Impossible);
        }
        if condition.kind() == Kind::All {
            return condition.node().args.iter().try_for_each(|&part| self.know(part));
        }
        self.record(Fact::Holds(condition));
        Ok(())
    }

    fn record(&mut self, fact: Fact) {
        if !matches!(fact, Fact::Holds(ONE)) && !self.theory.facts.contains(&fact) {
            self.theory.facts.push(fact);
        }
    }

    /// Records that `term` is the same on the ranks of each part of `group`, but at one axis.
    fn know_uniform(&mut self, term: Term, group: GroupId, except: Option<Term>) {
        let node = term.node();
        let is_plain = except.is_none_or(|axis| !axis.mentions(RANK) && !axis.mentions(MEMBER));
        match (node.kind, &*node.args) {
            _ if !term.mentions(RANK) => {}
            (Kind::Symbol(id), &[RANK, axis, member])
                if is_plain && {
                    let symbol = &self.theory.symbols[id];
                    !symbol.is_list
                        && axis == symbol.length.map_or(ZERO, |_| AXIS)
                        && member == symbol.members.map_or(ZERO, |_| MEMBER)
                } =>
            {
                self.theory.symbols[id].uniform.push((group, except))
            }
            _ => {
                let is_excepted = except.map_or(ZERO, |axis| AXIS.equals(axis));
                self.record(Fact::Uniform(is_excepted.select(ZERO, term), group));
            }
        }
    }

    fn is_known(&self, condition: Term) -> bool {
        condition == ONE || self.theory.facts.contains(&Fact::Holds(condition))
    }

    fn are_known_equal(&self, a: Term, b: Term) -> bool {
        self.is_known(a.equals(b)) || self.is_known(b.equals(a))
    }

    fn symbol(&mut self, symbol: Symbol) -> SymbolId {
        self.theory.symbols.push(symbol);
        self.theory.symbols.len() - 1
    }

    /// A list of `len` new numbers, which are integers if `is_whole`.
    fn unknown_list(&mut self, len: Term, is_whole: bool) -> List {
        let id = self.symbol(Symbol { is_whole, is_list: true, ..Symbol::default() });
        List::from_fn(len, |index| Term::new(Kind::Symbol(id), [RANK, index, ZERO]))
    }

    /// A new integer that is not negative, and is the same on every rank.
    fn natural(&mut self) -> Term {
        let id = self.symbol(Symbol { is_whole: true, is_natural: true, ..Symbol::default() });
        Term::new(Kind::Symbol(id), [HOME, ZERO, ZERO])
    }
}

fn unsupported<T>(what: impl Into<String>) -> Meant<T> {
    Err(Halt::Obstacle(Obstacle::Unsupported(what.into())))
}

macro_rules! readers {
    ($($name:ident: $variant:ident -> $ty:ty,)*) => {
        /// Each fails on a value of another sort, which is `none` in a checked rule.
        impl Value {$(
            fn $name(&self) -> Meant<$ty> {
                match self {
                    Self::$variant(value) => Ok(value.clone()),
                    Self::None => Err(Halt::Impossible),
                    _ => unsupported(concat!("this value in the place of a ", stringify!($name))),
                }
            }
        )*}
    };
}

readers! {
    condition: Bool -> bool,
    number: Number -> Term,
    string: Text -> Arc<str>,
    dtype: DType -> DTypeId,
    group: Group -> GroupId,
    list: List -> List,
    tensor: Tensor -> TensorId,
}
