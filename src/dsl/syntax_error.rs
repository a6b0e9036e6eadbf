//! Says what is missing where the grammar gave up. Knows nothing of what names mean.

use std::sync::Arc;

use itertools::Itertools;
use pest::error::{Error, ErrorVariant, InputLocation};

use super::grammar::{ITEM_KEYWORDS, Rule, Token, TokenKind, keyword, starts_line, tokens};
use crate::diagnostic::{Diagnostic, Source, alternatives};

const EXPRESSION: &str = "an expression";

/// Habits from other languages: how the text at the error starts, and what to write instead.
const HABITS: [(&str, &str); 11] = [
    ("&&", "write `and`, or separate guards with `,`"),
    ("||", "write `or`"),
    ("!", "write `not`"),
    (";", "a clause ends with no `;`"),
    ("#", "a comment starts with `//`"),
    ("/*", "a comment starts with `//`"),
    ("'", "a string stands in double quotes"),
    ("@", "write `matmul(a, b)`"),
    ("///", "`///` describes the item below it; any other comment starts with `//`"),
    ("//!", "`//!` describes the file, and stands outside every item"),
    ("->", "a rewrite is written `left => right`"),
];

/// `error` arose in the item that starts `start` bytes into `source`.
pub(super) fn explain(source: &Arc<Source>, start: usize, error: &Error<Rule>) -> Diagnostic {
    let text = &source.text;
    let (InputLocation::Pos(at) | InputLocation::Span((at, _))) = error.location;
    let at = start + at;
    let ErrorVariant::ParsingError { positives, .. } = &error.variant else {
        return Diagnostic::error("this item is nested too deeply").at(source, at..at);
    };
    // The first character of `->` and of `/*` was taken for an operator.
    let split = |pair: &str| text[..at].ends_with(&pair[..1]) && text[at..].starts_with(&pair[1..]);
    if let Some((pair, help)) = HABITS.iter().find(|(pair, _)| pair.len() == 2 && split(pair)) {
        let problem = Diagnostic::error(format!("did not expect `{pair}`"));
        return problem.at(source, at - 1..at + 1).help(*help);
    }
    let line_end = text[at..].find('\n').map_or(text.len(), |length| at + length);
    let found = tokens(text, at..line_end).next();
    let before = tokens(text, start..at).filter(|t| t.kind != TokenKind::Comment).collect_vec();
    let expected = expectations(positives);
    let (span, name) = match &found {
        None => (text.trim_end().len()..text.trim_end().len(), "the end of the file".to_owned()),
        Some(Token { text: "\"", span, .. }) => {
            return Diagnostic::error("this string is not closed").at(source, span.clone());
        }
        Some(Token { kind: TokenKind::Comment, span, .. }) => {
            (span.clone(), "a doc comment".into())
        }
        Some(Token { span, text, .. }) => (span.clone(), format!("`{}`", visible(text))),
    };
    let wanted = alternatives(&expected).unwrap_or_else(|| "something else".to_owned());
    let problem = Diagnostic::error(format!("expected {wanted}, found {name}")).at(source, span);

    let found_text = found.as_ref().map_or("", |token| token.text);
    let awaits = |wanted| positives.contains(&wanted);
    let moved_on = starts_line(text, at) || matches!(found_text, "" | "=>" | "<=>" | "}");
    let next_item = found.as_ref().is_none_or(|token| {
        token.kind == TokenKind::Comment && !text[..at].ends_with([' ', '\t'])
            || ITEM_KEYWORDS.contains(&token.text)
    });
    if let Some(open) = unclosed(&before).filter(|_| {
        (awaits(Rule::close) || awaits(Rule::close_list)) && moved_on
            || awaits(Rule::end) && next_item
    }) {
        return problem.label(source, open.span.clone(), "this is never closed");
    }
    if found_text == "=" && awaits(Rule::comparison) {
        let arrow = awaits(Rule::arrow);
        return problem.help(if arrow { "a rewrite is written `=>`" } else { "`==` compares" });
    }
    if let Some((_, help)) = HABITS.iter().find(|(habit, _)| text[at..].starts_with(habit)) {
        return problem.help(*help);
    }
    let words = expected.iter().map(|word| word.trim_matches('`'));
    problem.suggest(found_text, words.filter(|word| word.chars().all(char::is_alphabetic)))
}

/// What would have been accepted, without the many ways in which any expression can go on.
fn expectations(positives: &[Rule]) -> Vec<String> {
    use Rule::*;
    let has = |rules: &[Rule]| rules.iter().any(|wanted| positives.contains(wanted));
    let starts_expression = has(&[negate, expr, argument, side, rewrite]);
    let continues_expression = has(&[comparison]);
    let word = |wanted: Rule| {
        let words = match wanted {
            negate | expr | argument | side | rewrite => EXPRESSION,
            not | label | kw_if | kw_let | name | number | string | paren | open_list
                if starts_expression =>
            {
                return None;
            }
            paren | open_list if continues_expression => return None,
            comma if has(&[arrow, kw_numerics]) => return None,
            kw_commsat if has(&[kw_use]) => return None,
            name | generic | members | parameter => "a name",
            number => "a number",
            string => "a string",
            class | operator | rule | test => return Some(format!("`{wanted:?}`")),
            shared | binding => "`let`",
            arrow => "`=>`",
            bar => "`|`",
            colon => "`:`",
            comma => "`,`",
            equals => "`=`",
            paren => "`(`",
            close => "`)`",
            close_list => "`]`",
            open => "`{`",
            end => "`}`",
            _ => return keyword(wanted).map(|word| format!("`{word}`")),
        };
        Some(words.to_owned())
    };
    let words = positives.iter().copied().filter_map(word).unique();
    words.sorted_by_key(|word| word.contains([')', ']', '}'])).collect()
}

/// Names a character that would not show, such as a no-break space.
fn visible(token: &str) -> String {
    let show = |c: char| if c.is_ascii_graphic() { c.into() } else { c.escape_debug().to_string() };
    token.chars().map(show).collect()
}

/// The innermost bracket that is still open after `tokens`.
fn unclosed<'t, 'a>(tokens: &'t [Token<'a>]) -> Option<&'t Token<'a>> {
    let mut open = vec![];
    for token in tokens {
        match token.text {
            "(" | "[" | "{" => open.push(token),
            ")" | "]" | "}" => drop(open.pop()),
            _ => {}
        }
    }
    open.pop()
}
