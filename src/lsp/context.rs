//! What kind of thing can stand at the cursor. Reads only tokens, so the file may be half written.

use itertools::Itertools;

use crate::dsl::{ITEM_KEYWORDS, Token, TokenKind, starts_line, tokens};

/// Within an expression, each of these words is followed by an operand.
pub(super) const CONNECTIVES: [&str; 8] = ["and", "or", "not", "in", "if", "then", "else", "along"];

/// Each of these keywords is followed by one of a few fixed words.
pub(super) const CHOICES: [&str; 4] = ["numerics", "stage", "purity", "objective"];

/// The keywords that open the clauses of an item.
pub(super) fn clauses(item: &str) -> &'static [&'static str] {
    match item {
        "rule" => {
            &["where", "limit", "let", "numerics", "irreversible", "stage", "trusted", "tolerance"]
        }
        "operator" => &[
            "torch",
            "type",
            "equals",
            "writes",
            "where",
            "let",
            "purity",
            "numerics",
            "price",
            "pointwise",
            "independent",
            "linear",
        ],
        "test" => &["fires", "silent", "numerics", "objective", "graph"],
        _ => &[],
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Expected<'a> {
    Nothing,
    Item,
    /// The name that the item is being given.
    OwnName,
    Pack,
    /// A class or a built-in operator.
    Member,
    /// The kind of an operator's parameter.
    Kind,
    Clause,
    /// One of the words that this keyword takes.
    Choice(&'a str),
    Rule,
    Expression(Option<Argument<'a>>),
    /// An expression in a test's graph.
    Node(Option<Argument<'a>>),
}

/// The start of an argument of a call, or of its value.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Argument<'a> {
    pub callee: &'a str,
    /// The attribute whose value is expected.
    pub label: Option<&'a str>,
    /// The attributes that the call has named so far.
    pub given: Vec<&'a str>,
}

pub(super) struct Context<'a> {
    /// The name or string that the cursor touches.
    pub word: Option<Token<'a>>,
    /// Holds the `(` or `=` that follows the word at the cursor.
    pub follower: Option<&'a str>,
    /// Whether the cursor is past the opening quote of a string.
    pub in_string: bool,
    /// The tokens of the item around the cursor, from its keyword on, without comments.
    pub item: Vec<Token<'a>>,
    pub expected: Expected<'a>,
}

impl<'a> Context<'a> {
    pub fn at(text: &'a str, offset: usize) -> Self {
        let (comments, code): (Vec<_>, Vec<_>) =
            tokens(text, 0..text.len()).partition(|token| token.kind == TokenKind::Comment);
        let touches = |token: &&Token| token.span.start <= offset && offset <= token.span.end;
        let is_word = |token: &&Token| matches!(token.kind, TokenKind::Name | TokenKind::String);
        let word = code.iter().filter(is_word).find(touches);
        let cursor = code.partition_point(|t| t.span.start < word.map_or(offset, |w| w.span.start));

        let starts = item_starts(text, &code);
        let start = starts.iter().rfind(|&&start| start < cursor).map_or(cursor, |&start| start);
        let end = starts.iter().find(|&&end| end >= cursor).map_or(code.len(), |&end| end);
        let in_comment = comments.iter().filter(touches).any(|comment| comment.span.start < offset);
        let follower = code.get(cursor + 1).map(|token| token.text);
        // A string that is being typed has only its first quote.
        let quote = code[start..cursor].split_last().filter(|(last, _)| last.text == "\"");
        let before = quote.map_or(&code[start..cursor], |(_, rest)| rest);
        Self {
            in_string: quote.is_some() || word.is_some_and(|word| word.kind == TokenKind::String),
            word: word.cloned(),
            follower: follower.filter(|next| matches!(*next, "(" | "=")),
            item: code[start..end].to_vec(),
            expected: if in_comment { Expected::Nothing } else { expected(before) },
        }
    }

    /// The keyword of the item around the cursor.
    pub fn keyword(&self) -> &'a str {
        self.item.first().map_or("", |token| token.text)
    }
}

/// Finds the keywords that start items, using indentation to recover from unclosed brackets.
fn item_starts(text: &str, code: &[Token]) -> Vec<usize> {
    let (mut starts, mut depth) = (vec![], 0usize);
    for (index, token) in code.iter().enumerate() {
        let opens_line = || {
            // Within an item, a `let` is a clause.
            token.text != "let"
                && starts_line(text, token.span.start)
                && code.get(index + 1).is_none_or(|next| next.kind != TokenKind::Symbol)
        };
        match token.text {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" => depth = depth.saturating_sub(1),
            word if ITEM_KEYWORDS.contains(&word) && (depth == 0 || opens_line()) => {
                starts.push(index);
                depth = 0;
            }
            _ => {}
        }
    }
    starts
}

/// What can follow `before`, the tokens of an item up to the cursor.
fn expected<'a>(before: &[Token<'a>]) -> Expected<'a> {
    let words = before.iter().map(|token| token.text).collect_vec();
    let open = open_brackets(&words);
    let braces = open.iter().filter(|&&bracket| words[bracket] == "{").count();
    let (item, last) = match words[..] {
        [] | ["use", _, ..] => return Expected::Item,
        ["use"] => return Expected::Pack,
        [_] => return Expected::OwnName,
        [item, .., last] => (item, last),
    };
    let is_clause = |word: &&str| clauses(item).contains(word);
    let wants_operand = match before[before.len() - 1].kind {
        TokenKind::Symbol => !matches!(last, ")" | "]" | "}" | "..."),
        _ => is_clause(&last) || CONNECTIVES.contains(&last),
    };
    let in_body = braces == 1 && open.len() == 1;
    match (item, last) {
        ("class", "=" | "|") | ("rule", ":" | "|") => Expected::Member,
        ("operator", ":") => Expected::Kind,
        ("let", _) if !words.contains(&"=") => Expected::Nothing,
        ("let", _) if wants_operand => Expected::Expression(argument(&words, &open)),
        ("let", _) if open.is_empty() => Expected::Item,
        ("class", _) | (_, "}") if braces == 0 => Expected::Item,
        ("operator" | "rule", "(" | ",") if braces == 0 => Expected::Expression(None),
        _ if braces == 0 => Expected::Nothing,
        ("test", _) if braces > 1 => Expected::Node(argument(&words, &open)),
        _ if in_body && is_clause(&last) && CHOICES.contains(&last) => Expected::Choice(last),
        ("test", "fires" | "silent" | ",") => Expected::Rule,
        ("test", "graph") | ("operator", "torch") => Expected::Nothing,
        ("test" | "operator", "{") | ("operator", "pointwise") | ("rule", "trusted") => {
            Expected::Clause
        }
        _ if wants_operand => Expected::Expression(argument(&words, &open)),
        _ if in_body => Expected::Clause,
        _ => Expected::Nothing,
    }
}

/// The indices of the brackets that are open after `words`, from the outermost.
fn open_brackets(words: &[&str]) -> Vec<usize> {
    let mut open = vec![];
    for (index, word) in words.iter().enumerate() {
        match *word {
            "(" | "[" | "{" => open.push(index),
            ")" | "]" => drop(open.pop_if(|&mut bracket| words[bracket] != "{")),
            "}" => open.truncate(open.iter().rposition(|&at| words[at] == "{").unwrap_or(0)),
            _ => {}
        }
    }
    open
}

fn argument<'a>(words: &[&'a str], open: &[usize]) -> Option<Argument<'a>> {
    let &paren = open.last().filter(|&&bracket| words[bracket] == "(")?;
    let label = match words[paren..] {
        [.., "(" | ","] => None,
        [.., label, "="] => Some(label),
        _ => return None,
    };
    let inner = &words[paren + 1..];
    let labels =
        (1..inner.len()).filter(|&i| inner[i] == "=" && open_brackets(&inner[..i]).is_empty());
    let given = labels.map(|i| inner[i - 1]).collect();
    Some(Argument { callee: words[paren - 1], label, given })
}
