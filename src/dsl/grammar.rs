//! The parser that `grammar/rules.pest` defines, and its tokens. Knows nothing of what they mean.

use pest::Parser;

use crate::diagnostic::Span;

#[derive(pest_derive::Parser)]
#[grammar = "../grammar/rules.pest"]
pub(super) struct Grammar;

pub(super) type Pair<'a> = pest::iterators::Pair<'a, Rule>;

/// The keywords that open an item with a name.
pub(crate) const ITEM_KEYWORDS: [&str; 6] = ["rule", "test", "operator", "class", "let", "use"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TokenKind {
    /// Doc comments too.
    Comment,
    /// Keywords too.
    Name,
    Number,
    String,
    Symbol,
}

#[derive(Clone, Debug)]
pub(crate) struct Token<'a> {
    pub kind: TokenKind,
    pub text: &'a str,
    pub span: Span,
}

/// The tokens at `span` in `text`, which need not be well formed.
pub(crate) fn tokens(text: &str, span: Span) -> impl Iterator<Item = Token<'_>> {
    let all = Grammar::parse(Rule::tokens, &text[span.clone()]).into_iter().flatten();
    all.flat_map(Pair::into_inner).map(move |pair| Token {
        kind: match pair.as_rule() {
            Rule::comment => TokenKind::Comment,
            Rule::name => TokenKind::Name,
            Rule::number => TokenKind::Number,
            Rule::string => TokenKind::String,
            _ => TokenKind::Symbol,
        },
        text: pair.as_str(),
        span: span.start + pair.as_span().start()..span.start + pair.as_span().end(),
    })
}

/// Whether only indentation stands before `offset` on its line.
pub(crate) fn starts_line(text: &str, offset: usize) -> bool {
    let before = text[..offset].trim_end_matches([' ', '\t']);
    before.is_empty() || before.ends_with('\n')
}

/// The word that `kind` matches, if it is a keyword.
pub(super) fn keyword(kind: Rule) -> Option<String> {
    format!("{kind:?}").strip_prefix("kw_").map(str::to_owned)
}
