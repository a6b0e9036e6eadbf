//! The language server for rule files. Knows their syntax and their verdicts, and nothing of plans
//! or costs.

mod context;
mod diagnostics;
mod features;
mod names;
mod position;
mod verdicts;
mod workspace;

use std::io::{self, BufRead, ErrorKind, Write};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use gen_lsp_types::{
    CompletionOptions, DefinitionProvider, DidChangeTextDocumentParams, DidCloseTextDocumentParams,
    DidOpenTextDocumentParams, DidSaveTextDocumentParams, DocumentFormattingProvider,
    HoverProvider, InitializeResult, PublishDiagnosticsParams, Save, ServerCapabilities,
    ServerInfo, TextDocumentSync, TextDocumentSyncKind, TextDocumentSyncOptions, Uri,
};
use lsp_server::{ErrorCode, Message, Notification, Request, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use self::verdicts::Remark;
use self::workspace::Workspace;
use crate::diagnostic::{Severity, Source};
use crate::dsl::RuleSet;

/// Why a request has no answer.
type Refusal = (ErrorCode, String);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Starting,
    Serving,
    ShutDown,
}

struct Server {
    phase: Phase,
    workspace: Workspace,
    /// Takes the files whose rules are to be proved and tested.
    checker: Sender<RuleSet>,
}

enum Event {
    Read(io::Result<Option<Message>>),
    Checked(Arc<Source>, Vec<Remark>),
}

/// Serves one editor until it says `exit` or closes `input`.
pub(crate) fn serve(
    input: impl BufRead + Send + 'static,
    output: &mut impl Write,
) -> io::Result<()> {
    let (sender, events) = channel();
    listen(input, sender.clone())?;
    let checker =
        verdicts::start(move |source, remarks| drop(sender.send(Event::Checked(source, remarks))))?;
    let mut server = Server { phase: Phase::Starting, workspace: Workspace::default(), checker };
    loop {
        let message = match events.recv().map_err(io::Error::other)? {
            Event::Read(message) => message,
            Event::Checked(source, remarks) => {
                publish(output, server.take_remarks(&source, remarks))?;
                continue;
            }
        };
        match message {
            Ok(None) => return Ok(()),
            Ok(Some(Message::Request(Request { id, method, params }))) => {
                let response = match server.answer(&method, params) {
                    Ok(result) => Response::new_ok(id, result),
                    Err((code, why)) => Response::new_err(id, code as i32, why),
                };
                Message::from(response).write(output)?;
            }
            Ok(Some(Message::Notification(notice))) if notice.method == "exit" => {
                let early = || io::Error::other("`exit` came before `shutdown`");
                return (server.phase == Phase::ShutDown).then_some(()).ok_or_else(early);
            }
            Ok(Some(Message::Notification(Notification { method, params }))) => {
                let updates = server.note(&method, params).unwrap_or_else(|why| {
                    eprintln!("ignored a malformed `{method}`: {why}");
                    vec![]
                });
                publish(output, updates)?;
            }
            Ok(Some(Message::Response(_))) => {}
            Err(why) if why.kind() == ErrorKind::InvalidData => refuse_unreadable(output, &why)?,
            Err(why) => return Err(why),
        }
    }
}

/// Reads on a thread of its own, so that a verdict can be sent while the editor is silent.
fn listen(mut input: impl BufRead + Send + 'static, events: Sender<Event>) -> io::Result<()> {
    let read = move || {
        loop {
            let message = Message::read(&mut input);
            let goes_on = message
                .as_ref()
                .map_or_else(|why| why.kind() == ErrorKind::InvalidData, Option::is_some);
            if events.send(Event::Read(message)).is_err() || !goes_on {
                return;
            }
        }
    };
    thread::Builder::new().spawn(read).map(drop)
}

fn publish(
    output: &mut impl Write,
    updates: impl IntoIterator<Item = PublishDiagnosticsParams>,
) -> io::Result<()> {
    updates.into_iter().try_for_each(|update| {
        let method = "textDocument/publishDiagnostics".to_owned();
        Message::from(Notification::new(method, update)).write(output)
    })
}

/// Writes the error reply by hand, because its id is null, which [`Response`] cannot hold.
fn refuse_unreadable(output: &mut impl Write, why: &io::Error) -> io::Result<()> {
    let error = json!({"code": ErrorCode::ParseError as i32, "message": why.to_string()});
    let reply = json!({"jsonrpc": "2.0", "id": null, "error": error}).to_string();
    write!(output, "Content-Length: {}\r\n\r\n{reply}", reply.len())?;
    output.flush()
}

impl Server {
    fn answer(&mut self, method: &str, params: Value) -> Result<Value, Refusal> {
        match (self.phase, method) {
            (Phase::Starting, "initialize") => {
                self.phase = Phase::Serving;
                Ok(json!(introduction()))
            }
            (Phase::Starting, _) => {
                Err((ErrorCode::ServerNotInitialized, "`initialize` comes first".to_owned()))
            }
            (Phase::ShutDown, _) | (_, "initialize") => {
                Err((ErrorCode::InvalidRequest, format!("it is too late for `{method}`")))
            }
            (_, "shutdown") => {
                self.phase = Phase::ShutDown;
                Ok(Value::Null)
            }
            (_, "textDocument/hover") => self.call(features::hover, params),
            (_, "textDocument/completion") => self.call(features::completion, params),
            (_, "textDocument/definition") => self.call(features::definition, params),
            (_, "textDocument/formatting") => self.call(features::formatting, params),
            _ => Err((ErrorCode::MethodNotFound, format!("unknown method `{method}`"))),
        }
    }

    fn call<P: DeserializeOwned, R: Serialize>(
        &self,
        feature: fn(&Workspace, P) -> Result<R, String>,
        params: Value,
    ) -> Result<Value, Refusal> {
        let params = from_value(params).map_err(|why| why.to_string());
        let result = params.and_then(|params| feature(&self.workspace, params));
        result.map(|result| json!(result)).map_err(|why| (ErrorCode::InvalidParams, why))
    }

    /// Handles a notification. Files can import each other, so all open files are rechecked.
    fn note(
        &mut self,
        method: &str,
        params: Value,
    ) -> serde_json::Result<Vec<PublishDiagnosticsParams>> {
        let mut updates = vec![];
        match method {
            _ if self.phase != Phase::Serving => return Ok(updates),
            "textDocument/didOpen" => {
                let document = from_value::<DidOpenTextDocumentParams>(params)?.text_document;
                let uri = document.uri.clone();
                self.workspace.open(document);
                self.ask_for_verdicts(&uri);
            }
            "textDocument/didSave" => {
                let uri = from_value::<DidSaveTextDocumentParams>(params)?.text_document.uri;
                self.ask_for_verdicts(&uri);
            }
            "textDocument/didChange" => {
                self.workspace.change(from_value::<DidChangeTextDocumentParams>(params)?);
            }
            "textDocument/didClose" => {
                let uri = from_value::<DidCloseTextDocumentParams>(params)?.text_document.uri;
                self.workspace.close(&uri);
                updates.push(PublishDiagnosticsParams { uri, version: None, diagnostics: vec![] });
            }
            "workspace/didChangeWatchedFiles" => {}
            _ => return Ok(updates),
        }
        let buffers = self.workspace.buffers.iter();
        updates.extend(buffers.map(|buffer| diagnostics::of(&self.workspace, buffer)));
        Ok(updates)
    }

    /// A file with a mistake gets no verdicts, as in `rules check`.
    fn ask_for_verdicts(&self, uri: &Uri) {
        let Ok(buffer) = self.workspace.buffer(uri) else { return };
        let (set, problems) = self.workspace.analyze(buffer);
        if problems.iter().all(|problem| problem.severity != Severity::Error) {
            // Without its thread the server still does all else.
            let _ = self.checker.send(set);
        }
    }

    /// Remarks on a text that has changed since are dropped.
    fn take_remarks(
        &mut self,
        source: &Arc<Source>,
        remarks: Vec<Remark>,
    ) -> Option<PublishDiagnosticsParams> {
        let buffers = &mut self.workspace.buffers;
        let index = buffers.iter().position(|open| Arc::ptr_eq(&open.source, source))?;
        let is_news = !(remarks.is_empty() && buffers[index].remarks.is_empty());
        buffers[index].remarks = remarks;
        let update = || diagnostics::of(&self.workspace, &self.workspace.buffers[index]);
        (is_news && self.phase == Phase::Serving).then(update)
    }
}

fn introduction() -> InitializeResult {
    let capabilities = ServerCapabilities {
        text_document_sync: Some(TextDocumentSync::Options(TextDocumentSyncOptions {
            open_close: Some(true),
            save: Some(Save::Bool(true)),
            change: Some(TextDocumentSyncKind::Incremental),
            ..Default::default()
        })),
        completion_provider: Some(CompletionOptions {
            trigger_characters: Some(["(", "=", "\""].map(str::to_owned).into()),
            ..Default::default()
        }),
        hover_provider: Some(HoverProvider::Bool(true)),
        definition_provider: Some(DefinitionProvider::Bool(true)),
        document_formatting_provider: Some(DocumentFormattingProvider::Bool(true)),
        ..Default::default()
    };
    let (name, version) = ("commsat".to_owned(), Some(env!("CARGO_PKG_VERSION").to_owned()));
    InitializeResult { capabilities, server_info: Some(ServerInfo { name, version }) }
}
