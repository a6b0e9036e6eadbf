//! Draws a diagnostic in the manner of rustc.

use std::fmt;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use itertools::Itertools;

use super::{Diagnostic, Severity};

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
        };
        let mut group = Group::with_title(level.primary_title(&self.message));
        for source in self.labels.iter().map(|label| &label.source).unique_by(|s| &s.name) {
            let clamp = |offset: usize| source.text.floor_char_boundary(offset);
            let labels = self.labels.iter().enumerate();
            let marks = labels.filter(|(_, at)| at.source.name == source.name).map(|(i, label)| {
                let kind = if i == 0 { AnnotationKind::Primary } else { AnnotationKind::Context };
                let text = (!label.text.is_empty()).then_some(&label.text);
                kind.span(clamp(label.span.start)..clamp(label.span.end)).label(text)
            });
            let snippet = Snippet::source(&source.text).path(&source.name);
            group = group.element(snippet.annotations(marks));
        }
        let notes = self.notes.iter().map(|note| Level::NOTE.message(note));
        let help = self.help.iter().map(|help| Level::HELP.message(help));
        f.write_str(Renderer::plain().render(&[group.elements(notes.chain(help))]).trim_end())
    }
}
