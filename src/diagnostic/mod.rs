//! Errors and warnings that name a place and a cause. Knows nothing of graphs or rules.

mod render;
mod syntax;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use syntax::{alternatives, check_nesting, syntax_error};

/// A range of bytes in a [`Source`].
pub(crate) type Span = Range<usize>;

/// A named text that diagnostics point into.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
}

impl Source {
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Arc<Self> {
        let mut text = text.into();
        if text.starts_with('\u{feff}') {
            text.remove(0);
        }
        Arc::new(Self { name: name.into(), text })
    }

    /// Resolves a path that this file mentions, relative to this file's folder.
    pub fn beside(&self, name: &str) -> PathBuf {
        Path::new(&self.name).with_file_name(name)
    }

    /// The line, counted from 1, that holds the byte at `offset`.
    pub fn line_of(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    Error,
    Warning,
}

/// A remark attached to a place. The first label of a diagnostic is the primary one.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub source: Arc<Source>,
    pub span: Span,
    pub text: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Diagnostic {
    pub severity: Severity,
    pub message: String,
    pub labels: Vec<Label>,
    pub notes: Vec<String>,
    pub help: Option<String>,
}

impl Diagnostic {
    pub fn error(message: impl Into<String>) -> Self {
        let message = message.into();
        Self { severity: Severity::Error, message, labels: vec![], notes: vec![], help: None }
    }

    pub fn warning(message: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(message) }
    }

    pub fn at(self, source: &Arc<Source>, span: Span) -> Self {
        self.label(source, span, "")
    }

    pub fn label(mut self, source: &Arc<Source>, span: Span, text: impl Into<String>) -> Self {
        self.labels.push(Label { source: source.clone(), span, text: text.into() });
        self
    }

    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Suggests the candidate nearest to `name`, if it is near enough for `name` to be a typo.
    pub fn suggest<'a>(self, name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        let near = 1..=name.len().div_ceil(3);
        let scored = candidates.into_iter().map(|c| (strsim::damerau_levenshtein(name, c), c));
        match scored.filter(|(distance, _)| near.contains(distance)).min() {
            Some((_, nearest)) if name.len() > 1 => self.help(format!("did you mean `{nearest}`?")),
            _ => self,
        }
    }
}

/// Why an input was refused. Displays every mistake found, each with its place.
#[derive(Clone)]
pub struct Error(pub(crate) Vec<Diagnostic>);

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Diagnostic::error(message).into()
    }
}

impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", itertools::join(&self.0, "\n\n"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
