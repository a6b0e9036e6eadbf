//! Answers the editor's requests. All but formatting start from the names valid at the cursor.

use gen_lsp_types::{
    CompletionItem, CompletionItemKind, Contents, DocumentFormattingParams, Documentation, Hover,
    Location, MarkupContent, MarkupKind, TextDocumentPositionParams as Cursor, TextEdit,
};
use itertools::Itertools;

use super::context::Context;
use super::names::{Entry, entries};
use super::position;
use super::verdicts::on_rule;
use super::workspace::Workspace;
use crate::diagnostic::Span;
use crate::dsl;

type Answer<T> = Result<T, String>;

pub(super) fn completion(workspace: &Workspace, at: Cursor) -> Answer<Vec<CompletionItem>> {
    let (_, offered) = names_at(workspace, &at)?;
    let items = offered.into_iter().enumerate().map(|(rank, entry)| CompletionItem {
        label: entry.label,
        kind: Some(entry.kind),
        detail: entry.code.lines().next().map(|line| line.trim_end_matches(" {").to_owned()),
        documentation: Some(Documentation::MarkupContent(markdown(entry.about))),
        sort_text: Some(format!("{rank:04}")),
        ..Default::default()
    });
    Ok(items.collect())
}

pub(super) fn hover(workspace: &Workspace, at: Cursor) -> Answer<Option<Hover>> {
    let buffer = workspace.buffer(&at.text_document.uri)?;
    let Some((Entry { label, kind, code, about, definition }, span)) = entry_at(workspace, &at)?
    else {
        return Ok(None);
    };
    let rule = definition.filter(|_| kind == CompletionItemKind::Reference);
    let verdict =
        rule.and_then(|(source, _)| on_rule(&workspace.analyze(buffer).0, &source, &label));
    let paragraphs = [format!("```rules\n{code}\n```"), about].into_iter().chain(verdict);
    Ok(Some(Hover {
        contents: Contents::MarkupContent(markdown(
            paragraphs.filter(|x| !x.is_empty()).join("\n\n"),
        )),
        range: Some(position::range(&buffer.source.text, &span)),
    }))
}

pub(super) fn definition(workspace: &Workspace, at: Cursor) -> Answer<Option<Location>> {
    let place = entry_at(workspace, &at)?.and_then(|(entry, _)| entry.definition);
    Ok(place.and_then(|(source, span)| workspace.location(&source, &span)))
}

/// A file with a syntax error is left alone; its diagnostics say why.
pub(super) fn formatting(
    workspace: &Workspace,
    params: DocumentFormattingParams,
) -> Answer<Vec<TextEdit>> {
    let source = &workspace.buffer(&params.text_document.uri)?.source;
    let changed = dsl::format(source).ok().filter(|formatted| *formatted != source.text);
    let range = position::range(&source.text, &(0..source.text.len()));
    Ok(changed.map(|new_text| TextEdit { range, new_text }).into_iter().collect())
}

/// What the word under the cursor stands for, and where the word is.
fn entry_at(workspace: &Workspace, at: &Cursor) -> Answer<Option<(Entry, Span)>> {
    let (context, known) = names_at(workspace, at)?;
    let Some(word) = &context.word else { return Ok(None) };
    // `size` can be a variable, an attribute and a function in one call.
    let named = known.into_iter().filter(|entry| entry.name() == word.text.trim_matches('"'));
    let best = named.min_by_key(|entry| entry.followed_by() != context.follower);
    Ok(best.map(|entry| (entry, word.span.clone())))
}

fn names_at<'a>(workspace: &'a Workspace, at: &Cursor) -> Answer<(Context<'a>, Vec<Entry>)> {
    let buffer = workspace.buffer(&at.text_document.uri)?;
    let text = &buffer.source.text;
    let context = Context::at(text, position::offset(text, at.position));
    let names = entries(workspace, &workspace.analyze(buffer).0, &context);
    Ok((context, names))
}

fn markdown(value: String) -> MarkupContent {
    MarkupContent { kind: MarkupKind::Markdown, value: value.trim_end().to_owned() }
}
