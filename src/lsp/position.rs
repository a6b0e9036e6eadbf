//! Converts between byte offsets and the protocol's lines and UTF-16 columns.

use gen_lsp_types::{Position, Range};

use crate::diagnostic::Span;

/// A line ends with `\n`, `\r\n` or `\r`.
fn line_starts(text: &str) -> impl Iterator<Item = usize> {
    let ends = text.match_indices(['\n', '\r']).filter(|(at, _)| !text[*at..].starts_with("\r\n"));
    std::iter::once(0).chain(ends.map(|(at, _)| at + 1))
}

pub(super) fn range(text: &str, span: &Span) -> Range {
    let position = |offset: usize| {
        let offset = text.floor_char_boundary(offset);
        let lines = line_starts(text).take_while(|&start| start <= offset);
        let (line, start) = lines.enumerate().last().unwrap_or_default();
        Position { line: line as u32, character: text[start..offset].encode_utf16().count() as u32 }
    };
    Range { start: position(span.start), end: position(span.end) }
}

/// A position past the end of its line, or of the text, means that end.
pub(super) fn offset(text: &str, position: Position) -> usize {
    let start = line_starts(text).nth(position.line as usize).unwrap_or(text.len());
    let mut column = 0;
    let length = text[start..].find(|c: char| {
        column += c.len_utf16();
        column > position.character as usize || matches!(c, '\n' | '\r')
    });
    length.map_or(text.len(), |length| start + length)
}
