//! The language server for rule files. Knows their syntax and their checker, and nothing of
//! saturation, costs or soundness, which take too long to run at each keystroke.

mod context;
mod diagnostics;
mod features;
mod names;
mod position;
mod workspace;

use std::io::{self, BufRead, ErrorKind, Write};

use gen_lsp_types::{
    CompletionOptions, DefinitionProvider, DidChangeTextDocumentParams, DidCloseTextDocumentParams,
    DidOpenTextDocumentParams, DocumentFormattingProvider, HoverProvider, InitializeResult,
    PublishDiagnosticsParams, ServerCapabilities, ServerInfo, TextDocumentSync,
    TextDocumentSyncKind, TextDocumentSyncOptions,
};
use lsp_server::{ErrorCode, Message, Notification, Request, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use workspace::Workspace;

/// Why a request has no answer.
type Refusal = (ErrorCode, String);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Starting,
    Serving,
    ShutDown,
}

#[derive(Default)]
struct Server {
    phase: Phase,
    workspace: Workspace,
}

/// Serves one editor until it says `exit` or closes `input`.
pub(crate) fn serve(input: &mut impl BufRead, output: &mut impl Write) -> io::Result<()> {
    let mut server = Server::default();
    loop {
        match Message::read(input) {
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
                for update in updates {
                    let method = "textDocument/publishDiagnostics".to_owned();
                    Message::from(Notification::new(method, update)).write(output)?;
                }
            }
            Ok(Some(Message::Response(_))) => {}
            Err(why) if why.kind() == ErrorKind::InvalidData => refuse_unreadable(output, &why)?,
            Err(why) => return Err(why),
        }
    }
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
                self.workspace.open(from_value::<DidOpenTextDocumentParams>(params)?.text_document);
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
}

fn introduction() -> InitializeResult {
    let capabilities = ServerCapabilities {
        text_document_sync: Some(TextDocumentSync::Options(TextDocumentSyncOptions {
            open_close: Some(true),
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
