//! The mistakes of an open file, as the protocol carries them.

use std::path::Path;
use std::sync::Arc;

use gen_lsp_types::{
    self as protocol, Code, DiagnosticRelatedInformation, DiagnosticSeverity, Message,
    PublishDiagnosticsParams,
};
use itertools::Itertools;

use super::position;
use super::verdicts::Remark;
use super::workspace::{Buffer, Workspace};
use crate::diagnostic::{Diagnostic, Severity, Source};
use crate::dsl::parse;
use crate::dsl::syntax::{ItemKind, Use};
use crate::format::text::parse_within;
use crate::optimize::RuleVerdict;

pub(super) fn of(workspace: &Workspace, buffer: &Buffer) -> PublishDiagnosticsParams {
    let ((set, problems), source) = (workspace.analyze(buffer), &buffer.source);
    let tests = &set.packs[set.given[0]].tests;
    let graphs = tests.iter().map(|test| parse_within(source, test.graph.clone()));
    let in_graphs = graphs.filter_map(Result::err).flat_map(|error| error.0).collect_vec();
    let (own, foreign): (Vec<_>, Vec<_>) = problems.into_iter().partition(|problem| {
        problem.labels.first().is_some_and(|label| Arc::ptr_eq(&label.source, source))
    });
    let all = used_packs(workspace, source, &foreign).into_iter().chain(own).chain(in_graphs);
    let mistakes = all.map(|problem| translate(workspace, &problem));
    let remarks = buffer.remarks.iter().map(|remark| translate_remark(workspace, remark));
    PublishDiagnosticsParams {
        uri: buffer.uri.clone(),
        version: Some(buffer.version),
        diagnostics: mistakes.chain(remarks).collect(),
    }
}

/// Reports each imported file that has errors at its `use`, or at the first `use` if indirect.
fn used_packs(
    workspace: &Workspace,
    source: &Arc<Source>,
    problems: &[Diagnostic],
) -> Vec<Diagnostic> {
    let (file, _) = parse(source);
    let uses = file.items.iter().filter_map(|item| match &item.kind {
        ItemKind::Use(Use::Path(name)) => {
            let used = workspace.read(&source.beside(&name.text));
            Some((used.ok()?, name.span.clone()))
        }
        _ => None,
    });
    let uses = uses.collect_vec();
    let errors = problems.iter().filter(|problem| problem.severity == Severity::Error);
    let places = errors.filter_map(|problem| Some((problem.labels.first()?, &problem.message)));
    let summaries = places.unique_by(|(place, _)| &place.source.name).filter_map(|(place, why)| {
        let (_, span) = uses.iter().find_or_first(|(used, _)| *used == place.source)?;
        let name = Path::new(&place.source.name).file_name()?.display();
        let problem = Diagnostic::error(format!("{name} has mistakes")).at(source, span.clone());
        Some(problem.label(&place.source, place.span.clone(), why))
    });
    summaries.collect()
}

fn translate_remark(workspace: &Workspace, (verdict, problem): &Remark) -> protocol::Diagnostic {
    let mut problem = problem.clone();
    // The editor has no place for the text of the first label, which says how the sides differ.
    if let Some(label) = problem.labels.first().filter(|label| !label.text.is_empty()) {
        problem.message = format!("{}: {}", problem.message, label.text);
    }
    let severity = match verdict {
        RuleVerdict::Refuted(_) => DiagnosticSeverity::Error,
        _ => DiagnosticSeverity::Information,
    };
    let code = Some(Code::String(verdict.name().to_owned()));
    protocol::Diagnostic { code, severity: Some(severity), ..translate(workspace, &problem) }
}

fn translate(workspace: &Workspace, problem: &Diagnostic) -> protocol::Diagnostic {
    let notes = problem.notes.iter().map(|note| format!("\nnote: {note}"));
    let help = problem.help.iter().map(|help| format!("\nhelp: {help}"));
    let related = problem.labels.iter().skip(1).filter_map(|label| {
        let location = workspace.location(&label.source, &label.span)?;
        Some(DiagnosticRelatedInformation { location, message: label.text.clone() })
    });
    let place = problem.labels.first().map(|at| position::range(&at.source.text, &at.span));
    protocol::Diagnostic {
        range: place.unwrap_or_default(),
        severity: Some(match problem.severity {
            Severity::Error => DiagnosticSeverity::Error,
            Severity::Warning => DiagnosticSeverity::Warning,
        }),
        source: Some("commsat".to_owned()),
        message: Message::String(problem.message.clone() + &notes.chain(help).join("")),
        related_information: Some(related.collect()),
        ..Default::default()
    }
}
