//! A rule file as it was written, with the place of everything in it.

use std::sync::Arc;

use super::{TokenKind, tokens};
use crate::diagnostic::{Source, Span};
use crate::ir::Attr;

#[derive(Debug)]
pub(crate) struct File {
    pub source: Arc<Source>,
    /// In the order of the text. An item with a syntax error is left out.
    pub items: Vec<Item>,
    /// The names of the items left out.
    pub broken: Vec<String>,
}

impl File {
    /// The text of its `//!` lines.
    pub fn doc(&self) -> String {
        let lines = self.items.iter().filter(|item| matches!(item.kind, ItemKind::PackDoc));
        itertools::join(lines.map(|line| &line.doc), "\n")
    }

    pub fn item_at(&self, offset: usize) -> Option<&Item> {
        self.items.iter().find(|item| item.span.contains(&offset))
    }

    /// The text of the item at `offset`, without the comments around it.
    pub fn code_at(&self, offset: usize) -> &str {
        let text = &self.source.text;
        let all = self.item_at(offset).into_iter().flat_map(|item| tokens(text, item.span.clone()));
        let code = all.filter(|token| token.kind != TokenKind::Comment).map(|token| token.span);
        &text[code.reduce(|first, last| first.start..last.end).unwrap_or_default()]
    }
}

#[derive(Debug)]
pub(crate) struct Item {
    /// From its first doc comment to its end.
    pub span: Span,
    pub doc: String,
    pub kind: ItemKind,
}

#[derive(Debug)]
pub(crate) enum ItemKind {
    Version,
    /// One `//!` line, whose text is the item's doc.
    PackDoc,
    Use(Use),
    Class {
        name: Name,
        members: Vec<Name>,
    },
    Let(Arc<Binding>),
    Operator(Operator),
    Rule(Rule),
    Test(Test),
}

/// An identifier, or the contents of a string.
#[derive(Clone, Debug)]
pub(crate) struct Name {
    pub text: String,
    pub span: Span,
}

#[derive(Debug)]
pub(crate) enum Use {
    BuiltIn(Name),
    /// Relative to the file that uses it.
    Path(Name),
}

#[derive(Debug)]
pub(crate) struct Rule {
    pub name: Name,
    /// Variables that stand for any of several operators or classes.
    pub generics: Vec<(Name, Vec<Name>)>,
    pub left: Vec<Expr>,
    pub right: Vec<Expr>,
    pub two_way: bool,
    pub bindings: Vec<Arc<Binding>>,
    pub guards: Vec<Argument>,
    pub limits: Vec<Argument>,
    pub numerics: Vec<Name>,
    pub stage: Vec<Name>,
    pub is_irreversible: bool,
    /// The place of each `trusted`, and the reason that follows it.
    pub trust: Vec<(Span, Option<Name>)>,
    pub tolerance: Vec<Expr>,
}

#[derive(Debug)]
pub(crate) struct Binding {
    pub name: Name,
    pub parameters: Vec<Name>,
    pub value: Expr,
}

#[derive(Debug)]
pub(crate) struct Operator {
    pub name: Name,
    pub parameters: Vec<Parameter>,
    pub torch: Vec<Name>,
    /// The expressions of each `type`.
    pub types: Vec<Vec<Expr>>,
    /// The expressions of each `equals`.
    pub definition: Vec<Vec<Expr>>,
    pub writes: Vec<(Name, Expr)>,
    pub guards: Vec<Argument>,
    pub bindings: Vec<Arc<Binding>>,
    pub purity: Vec<Name>,
    pub numerics: Vec<Name>,
    pub price: Vec<Expr>,
    pub properties: Vec<Property>,
}

#[derive(Debug)]
pub(crate) struct Property {
    pub span: Span,
    pub kind: PropertyKind,
}

#[derive(Debug)]
pub(crate) enum PropertyKind {
    Pointwise,
    /// The operands, and the dimension or dimensions.
    Independent(Vec<Name>, Expr),
    Linear(Vec<Name>),
}

#[derive(Debug)]
pub(crate) struct Parameter {
    pub name: Name,
    /// `None` for a tensor that is only read.
    pub kind: Option<Name>,
    pub default: Option<Expr>,
}

#[derive(Debug)]
pub(crate) struct Test {
    pub name: Name,
    pub fires: Vec<Name>,
    pub silent: Vec<Name>,
    pub numerics: Vec<Name>,
    pub objective: Vec<Name>,
    /// The text between the braces of `graph { }`.
    pub graph: Span,
}

#[derive(Debug)]
pub(crate) struct Expr {
    pub span: Span,
    pub kind: ExprKind,
}

#[derive(Debug)]
pub(crate) enum ExprKind {
    Name(String),
    /// A number or a string.
    Constant(Attr),
    List(Vec<Argument>),
    Call(Name, Vec<Argument>),
    /// A prefix or infix operator, or `[]` for a subscript.
    Operation(Name, Vec<Expr>),
    /// The condition and the two branches.
    If(Box<[Expr; 3]>),
}

#[derive(Debug)]
pub(crate) struct Argument {
    pub label: Option<Name>,
    pub value: Expr,
    /// Followed by `...`.
    pub spread: bool,
}

impl Argument {
    pub fn is_plain(&self) -> bool {
        self.label.is_none() && !self.spread
    }
}
