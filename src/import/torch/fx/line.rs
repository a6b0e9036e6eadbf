//! The logical lines of Python text.

use std::borrow::Cow;
use std::sync::Arc;

use crate::diagnostic::Span;
use crate::import::torch::program::source_line;

const TAB_WIDTH: usize = 8;

/// A line that is not blank, without its prefix and its indentation.
#[derive(Clone)]
pub(super) struct Line<'a> {
    /// Owned if it was joined from several lines of the file.
    pub text: Cow<'a, str>,
    pub number: usize,
    /// Where its first line is in the file.
    pub span: Span,
    pub indent: usize,
}

impl<'a> Line<'a> {
    /// `text` ends at the byte `end` of the file.
    pub fn new(text: &'a str, number: usize, end: usize) -> Self {
        let (blank, text) = text.split_at(text.len() - text.trim_start().len());
        let widen = |width: usize, c| match c {
            '\t' => (width + 1).next_multiple_of(TAB_WIDTH),
            _ => width + 1,
        };
        let (start, text) = (end - text.len(), text.trim_end());
        let indent = blank.chars().fold(0, widen);
        Self { text: text.into(), number, span: start..start + text.len(), indent }
    }

    pub fn is_class(&self) -> bool {
        self.text.starts_with("class ")
    }

    pub fn is_comment(&self) -> bool {
        self.text.starts_with('#')
    }

    pub fn is_forward(&self) -> bool {
        self.text.starts_with("def forward(")
    }

    pub fn is_return(&self) -> bool {
        self.text.strip_prefix("return").is_some_and(|rest| rest.starts_with([' ', '(', '[']))
    }

    /// How many brackets the line leaves open for the next.
    pub fn open_brackets(&self) -> usize {
        let breaks_off = !self.is_comment() && self.text.ends_with(['(', '[', '{', ',']);
        if breaks_off { code(&self.text, 0).1 } else { 0 }
    }

    /// Appends `next` to a line that has `open` brackets, and returns how many are open then.
    pub fn join(&mut self, next: &Self, open: usize) -> usize {
        let (code, open) = code(&next.text, open);
        self.text.to_mut().extend([" ", code]);
        open
    }
}

/// `text` without its comment, and how many brackets are open after it.
fn code(text: &str, mut open: usize) -> (&str, usize) {
    let (mut quote, mut bytes) = (None, text.bytes().enumerate());
    while let Some((index, byte)) = bytes.next() {
        match (quote, byte) {
            (Some(_), b'\\') => drop(bytes.next()),
            (Some(mark), _) => quote = quote.filter(|_| byte != mark),
            (_, b'"' | b'\'') => quote = Some(byte),
            (_, b'#') => return (&text[..index], open),
            (_, b'(' | b'[' | b'{') => open += 1,
            (_, b')' | b']' | b'}') => open = open.saturating_sub(1),
            _ => {}
        }
    }
    (text, open)
}

/// The place in a comment such as `File: step.py:12 in forward, code: ...`.
pub(super) fn traced_from(comment: &str) -> Option<Arc<str>> {
    let place = comment.split_once("File: ")?.1.split(", code: ").next()?;
    let (path, line) =
        place.rsplit_once(" in ").map_or(place, |(place, _)| place).rsplit_once(':')?;
    source_line(path, line)
}
