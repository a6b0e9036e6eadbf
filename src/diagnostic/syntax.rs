//! Turns pest's errors into diagnostics.

use std::sync::Arc;

use itertools::Itertools;
use pest::RuleType;
use pest::error::{ErrorVariant, InputLocation};

use super::{Diagnostic, Source};

/// `error` arose in the text that starts `offset` bytes into `source`. `describe` gives the words
/// for a grammar rule that was expected.
pub(crate) fn syntax_error<R: RuleType>(
    source: &Arc<Source>,
    offset: usize,
    error: &pest::error::Error<R>,
    describe: impl Fn(R) -> String,
) -> Diagnostic {
    let (InputLocation::Pos(start) | InputLocation::Span((start, _))) = error.location;
    let start = offset + start;
    let rest = &source.text[start..];
    let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
    let token = &rest[..rest.ceil_char_boundary(word.max(1))];
    let found = match token {
        "" => "the end of the file".to_owned(),
        "\n" | "\r" => "the end of the line".to_owned(),
        _ => format!("`{}`", token.escape_debug()),
    };
    let message = match &error.variant {
        ErrorVariant::CustomError { message } => message.clone(),
        ErrorVariant::ParsingError { positives, .. } => {
            let expected = positives.iter().map(|&rule| describe(rule)).unique().collect_vec();
            match alternatives(&expected) {
                None => format!("did not expect {found}"),
                Some(expected) => format!("expected {expected}, found {found}"),
            }
        }
    };
    Diagnostic::error(message).at(source, start..start + token.trim_end().len())
}

/// `words` as "a, b or c", if there are any.
pub(crate) fn alternatives(words: &[String]) -> Option<String> {
    let (last, rest) = words.split_last()?;
    Some(if rest.is_empty() { last.clone() } else { format!("{} or {last}", rest.join(", ")) })
}

/// This is deeper than real input nests, and keeps the parsers from overflowing the stack.
const MAX_NESTING: usize = 64;

/// Refuses brackets nested past [`MAX_NESTING`], with the offset of the first that is too deep.
pub(crate) fn check_nesting(text: &str) -> Result<(), (usize, String)> {
    let (mut depth, mut line_start) = (0usize, 0);
    for line in text.split_inclusive('\n') {
        let (mut quoted, mut bytes) = (false, line.bytes().enumerate());
        while let Some((column, byte)) = bytes.next() {
            match byte {
                b'"' => quoted = !quoted,
                b'\\' if quoted => drop(bytes.next()),
                _ if quoted => {}
                b'/' if line[column..].starts_with("//") => break,
                b'(' | b'[' | b'{' => depth += 1,
                b')' | b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth > MAX_NESTING {
                let why = format!("brackets nest more than {MAX_NESTING} deep");
                return Err((line_start + column, why));
            }
        }
        line_start += line.len();
    }
    Ok(())
}
