//! The rule language: its syntax, its checker, and what a rule does to a match.
//! Knows nothing of egg or of costs, and opens no file itself.

mod check;
mod class;
mod declared;
mod function;
mod grammar;
mod instantiate;
mod layout;
mod load;
mod matching;
mod on_graph;
mod parse;
mod rule;
pub(crate) mod syntax;
mod syntax_error;
mod vocabulary;

pub(crate) use class::{BUILT_IN_CLASSES, nameable, shared_attrs};
pub(crate) use declared::{Declaration, Parameter, Property};
pub(crate) use function::{Facts, Function};
pub(crate) use grammar::{ITEM_KEYWORDS, Token, TokenKind, starts_line, tokens};
pub(crate) use instantiate::{Refusal, Replacement};
pub(crate) use layout::format;
pub(crate) use load::RuleSet;
pub(crate) use matching::{Bound, Match, Values};
pub(crate) use parse::parse;
pub use rule::Numerics;
pub(crate) use rule::{
    Application, Basis, Branch, Floats, Guard, Head, Let, NamedClass, Pack, Rule, Slot, Sort,
    Stage, Term, Test, Validity, Variable,
};
pub(crate) use vocabulary::{CONSTANTS, OBJECTIVES, PARAMETER_KINDS, signature};
