//! The files that the editor has open, which take the place of those on disk.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use commsat_runtime::folders;
use gen_lsp_types::{
    DidChangeTextDocumentParams, Location, TextDocumentContentChangeEvent as Change,
    TextDocumentItem, Uri,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tempfile::TempDir;

use super::position;
use super::verdicts::Remark;
use crate::diagnostic::{Diagnostic, Error, Result, Source, Span};
use crate::dsl::RuleSet;

const ESCAPED_IN_PATHS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

pub(super) struct Buffer {
    pub uri: Uri,
    pub version: i32,
    /// The source is named by its path, or by its URI if it has no path.
    pub source: Arc<Source>,
    /// What the check of this very text found.
    pub remarks: Vec<Remark>,
}

#[derive(Default)]
pub(super) struct Workspace {
    pub buffers: Vec<Buffer>,
    /// Holds copies of built-in packs, for the editor to show.
    copies: OnceCell<Option<TempDir>>,
}

impl Workspace {
    pub fn open(&mut self, TextDocumentItem { uri, version, text, .. }: TextDocumentItem) {
        self.close(&uri);
        let name = match uri.0.strip_prefix("file://") {
            Some(path) => percent_decode_str(path).decode_utf8_lossy().into_owned(),
            None => uri.0.clone(),
        };
        self.buffers.push(Buffer { uri, version, source: source(name, text), remarks: vec![] });
    }

    pub fn change(&mut self, params: DidChangeTextDocumentParams) {
        let uri = &params.text_document.text_document_identifier.uri;
        let Some(buffer) = self.buffers.iter_mut().find(|open| open.uri == *uri) else { return };
        let mut text = buffer.source.text.clone();
        for change in params.content_changes {
            match change {
                Change::TextDocumentContentChangeWholeDocument(whole) => text = whole.text,
                Change::TextDocumentContentChangePartial(part) => {
                    let start = position::offset(&text, part.range.start);
                    let end = position::offset(&text, part.range.end).max(start);
                    text.replace_range(start..end, &part.text);
                }
            }
        }
        buffer.source = source(buffer.source.name.clone(), text);
        buffer.remarks.clear();
        buffer.version = params.text_document.version;
    }

    pub fn close(&mut self, uri: &Uri) {
        self.buffers.retain(|buffer| buffer.uri != *uri);
    }

    pub fn buffer(&self, uri: &Uri) -> Result<&Buffer, String> {
        let found = self.buffers.iter().find(|open| open.uri == *uri);
        found.ok_or_else(|| format!("{} is not open", uri.0))
    }

    /// Checks an open file. Its own pack is the last of the set, after those that it uses.
    pub fn analyze(&self, buffer: &Buffer) -> (RuleSet, Vec<Diagnostic>) {
        let own = PathBuf::from(&buffer.source.name);
        let read =
            |path: &Path| if path == own { Ok(buffer.source.clone()) } else { self.read(path) };
        RuleSet::analyze(&read, std::slice::from_ref(&own), false)
    }

    pub fn read(&self, path: &Path) -> Result<Arc<Source>> {
        let real = |path: &Path| fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let is_this = |buffer: &&Buffer| real(buffer.source.name.as_ref()) == real(path);
        if let Some(buffer) = self.buffers.iter().find(is_this) {
            return Ok(buffer.source.clone());
        }
        match fs::read_to_string(path) {
            Ok(text) => Ok(Source::new(path.display().to_string(), text)),
            Err(why) => Err(Error::new(format!("cannot read {}: {why}", path.display()))),
        }
    }

    /// Where the editor can see `span` of `source`.
    pub fn location(&self, source: &Arc<Source>, span: &Span) -> Option<Location> {
        let range = position::range(&source.text, span);
        if let Some(buffer) = self.buffers.iter().find(|open| Arc::ptr_eq(&open.source, source)) {
            return Some(Location { uri: buffer.uri.clone(), range });
        }
        let mut path = PathBuf::from(&source.name);
        // Only a built-in pack has no absolute path.
        if path.is_relative() {
            let folder =
                self.copies.get_or_init(|| TempDir::new_in(folders::temporary()).ok()).as_ref()?;
            path = folder.path().join(path.file_name()?);
            fs::write(&path, &source.text).ok()?;
        }
        let path = fs::canonicalize(path).ok()?;
        let uri = format!("file://{}", utf8_percent_encode(path.to_str()?, ESCAPED_IN_PATHS));
        Some(Location { uri: Uri(uri), range })
    }
}

/// A byte order mark becomes a space, so that columns stay as the editor counts them.
fn source(name: String, text: String) -> Arc<Source> {
    Source::new(name, text.strip_prefix('\u{feff}').map(|rest| format!(" {rest}")).unwrap_or(text))
}
