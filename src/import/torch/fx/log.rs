//! Finds the graphs in a text that may hold several, of several ranks, among other lines. Knows
//! nothing of what their statements say.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::line::Line;
use super::prefix::Prefix;
use crate::diagnostic::{Error, Result, Source};
use crate::format::limits::{LINE_BYTES, LOG_LINES, check_nodes, more_than};
use crate::import::sizes::{Values, is_torch_symbol};

pub(super) const MODULE: &str = "(torch.nn.Module):";
pub(super) const FORWARD: &str = "def forward(";

/// The lines of one graph and its subgraphs.
#[derive(Default)]
pub(super) struct Printed<'a> {
    pub rank: Option<usize>,
    /// What the log calls it, such as `AFTER POST GRAD`.
    pub stage: &'a str,
    pub lines: Vec<Line<'a>>,
    /// In a runnable script, the lines of `load_args`.
    pub loader: Vec<Line<'a>>,
    /// The values that the symbols had when the graph was traced.
    pub hints: Arc<Values>,
    pub is_script: bool,
    part: Part,
    /// The indentation of the `def` that is being read.
    indent: usize,
    open_brackets: usize,
    statements: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Part {
    #[default]
    Class,
    Body,
    Returned,
    /// The last class was an empty stub, which the next class replaces.
    Stub,
    Loader,
    /// The reader is inside a string with which `load_args` comments out list items.
    Quoted,
}

/// Tracks the lines that one process printed from one logging call.
#[derive(Default)]
struct Stream<'a> {
    /// The graph that its next lines may belong to.
    open: Option<usize>,
    /// Holds the prefix of each line of the open graph, if an unknown logger printed it.
    margin: &'a str,
    /// What the latest heading says of the next graph.
    stage: &'a str,
    rank: Option<usize>,
    /// Holds the line number and end offset of the stream's latest line.
    last: (usize, usize),
    /// Whether its lines are the JSON of a record, whose strings may quote a graph.
    is_data: bool,
}

/// Tracks one rank's progress through a complete `TORCH_TRACE` log.
struct Progress {
    /// Whether it has begun to compile a graph, and has neither logged the result nor given up.
    is_compiling: bool,
    /// Holds the line number and end offset of the rank's latest record.
    last: (usize, usize),
}

#[derive(Default)]
struct Scanner<'a> {
    graphs: Vec<Printed<'a>>,
    hints: FxHashMap<Option<usize>, Arc<Values>>,
    progress: FxHashMap<Option<usize>, Progress>,
    kept_lines: usize,
}

pub(super) fn scan(source: &Source) -> Result<Vec<Printed<'_>>> {
    let (mut scanner, mut end) = (Scanner::default(), 0);
    let (mut streams, mut plain) = (FxHashMap::<_, Stream>::default(), Stream::default());
    for (index, whole) in source.text.split_inclusive('\n').enumerate() {
        end += whole.len();
        let (mut prefix, text) = Prefix::split(whole);
        if text.trim_start().is_empty() {
            continue;
        }
        let failed = |why| Error::new(format!("{}:{}: {why}", source.name, index + 1));
        if is_torn(&prefix, text) {
            let why =
                "two processes wrote into this line, as happens in a pipe; log with `2> FILE`";
            return Err(failed(why.to_owned()));
        }
        // A record of `TORCH_TRACE` is a heading for the lines below it, which have no prefix.
        let is_record = !prefix.logger.is_empty() && text.starts_with(" {\"");
        if is_record {
            (prefix.logger, prefix.artifact) = ("", "");
        }
        let is_plain = prefix == Prefix::default();
        let stream = if is_plain { &mut plain } else { streams.entry(prefix).or_default() };
        let place = (index + 1, end - (whole.len() - whole.trim_end().len()));
        if is_record {
            scanner.record(stream, text, place);
        } else if !(stream.is_data && whole.starts_with('\t')) {
            scanner.take(stream, &prefix, text, index + 1, end).map_err(failed)?;
        }
        stream.last = place;
    }
    // Logs quote the user's own `forward` too.
    let is_printed = |line: &Line| line.is_class() || line.text.contains("torch.ops.");
    scanner.graphs.retain(|graph| graph.is_complete() || graph.lines.iter().any(is_printed));
    streams.insert(Prefix::default(), plain);
    let announced = streams.iter().filter_map(|(prefix, stream)| stream.announced(prefix));
    let compiling = scanner.progress.iter().filter(|(_, progress)| progress.is_compiling);
    let missing = announced.chain(compiling.map(|(&rank, at)| Printed::missing(rank, "", at.last)));
    let missing = missing.sorted_by_key(|graph| graph.lines[0].number);
    let has_cut = |rank| scanner.graphs.iter().any(|g| g.rank == rank && !g.is_complete());
    let missing = missing.filter(|graph| !has_cut(graph.rank)).unique_by(|graph| graph.rank);
    scanner.graphs.extend(missing.collect_vec());
    Ok(scanner.graphs)
}

/// Detects two log records that were written into each other, if one may be part of a graph.
fn is_torn(prefix: &Prefix, text: &str) -> bool {
    if prefix.logger.is_empty() {
        return false;
    }
    let (inner, _) = Prefix::split(text);
    !inner.logger.is_empty() && [prefix, &inner].iter().any(|each| !each.artifact.is_empty())
}

pub(super) fn is_post_grad(stage: &str) -> bool {
    let stage = stage.to_lowercase().replace('_', " ");
    stage.contains("post grad") && !stage.contains("before")
}

impl<'a> Stream<'a> {
    /// Returns an empty, truncated graph if the stream ended right after a graph's heading.
    fn announced(&self, prefix: &Prefix) -> Option<Printed<'a>> {
        let rank = self.rank.or(prefix.rank);
        is_post_grad(self.stage).then(|| Printed::missing(rank, self.stage, self.last))
    }
}

impl<'a> Scanner<'a> {
    fn record(&mut self, stream: &mut Stream<'a>, json: &'a str, place: (usize, usize)) {
        let field = |name: &str| {
            let value = json.split_once(&format!("\"{name}\": "))?.1;
            value.trim_start_matches('"').split(['"', ',', '}']).next()
        };
        let kind = json.split('"').nth(1).unwrap_or_default();
        let stage = if kind == "artifact" { field("name").unwrap_or(kind) } else { kind };
        let rank = field("rank").and_then(|rank| rank.parse().ok());
        let is_data = kind == "chromium_event" || field("encoding") == Some("json");
        *stream = Stream { stage, rank, is_data, ..Stream::default() };
        if kind == "dynamo_start" {
            self.progress.insert(rank, Progress { is_compiling: true, last: place });
        } else if let Some(progress) = self.progress.get_mut(&rank) {
            // A backward graph is compiled later, without Dynamo.
            progress.is_compiling |= stage == "fx_graph_runnable";
            progress.is_compiling &= !is_post_grad(stage) && !kind.ends_with("compilation_metrics");
            progress.last = place;
        }
        if let ("create_symbol", Some(name), Some(value)) = (kind, field("symbol"), field("val")) {
            self.hint(rank, name, value);
        }
    }

    fn take(
        &mut self,
        stream: &mut Stream<'a>,
        prefix: &Prefix<'a>,
        text: &'a str,
        number: usize,
        end: usize,
    ) -> Result<(), String> {
        let own = after_margin(text, stream.margin);
        if let (Some(index), Some(text)) = (stream.open, own)
            && self.graphs[index].take(Line::new(text, number, end))
        {
            return self.check_limits(index);
        }
        let (rank, trimmed) = (stream.rank.or(prefix.rank), text.trim());
        let start = match trimmed.ends_with(MODULE) {
            _ if trimmed.starts_with('#') => None,
            true => text.rfind("class "),
            // A graph that is quoted inside a string is all on one line, and is ignored.
            false => text.find(FORWARD).filter(|&at| !text[at..].contains("\\n")),
        };
        let Some(start) = start else {
            self.note(stream, prefix, trimmed);
            return Ok(());
        };
        let margin = text[..start].trim_end();
        let mut line = Line::new(&text[margin.len()..], number, end);
        // A path may precede `class`, so the prefix is taken from the next line.
        stream.margin = if line.is_class() { "" } else { margin };
        line.indent = if line.is_class() && !margin.is_empty() { 0 } else { line.indent };
        let awaits_it =
            |&index: &usize| line.is_forward() && self.graphs[index].part == Part::Class;
        let index = stream.open.filter(awaits_it).unwrap_or_else(|| {
            let stage = Some(std::mem::take(&mut stream.stage)).filter(|stage| !stage.is_empty());
            let hints = self.hints.get(&rank).cloned().unwrap_or_default();
            let stage = stage.unwrap_or(prefix.artifact);
            self.graphs.push(Printed { rank, stage, hints, ..Printed::default() });
            self.graphs.len() - 1
        });
        stream.open = Some(index);
        self.graphs[index].push(line);
        // A graph costs about as much memory as this many lines.
        self.kept_lines += 8;
        self.check_limits(index)
    }

    /// Reads a line outside the graphs.
    fn note(&mut self, stream: &mut Stream<'a>, prefix: &Prefix<'a>, text: &'a str) {
        let rank = stream.rank.or(prefix.rank);
        if let Some(title) = text.strip_suffix(" =====").and_then(|t| t.rsplit_once("===== ")) {
            stream.stage = title.1;
        } else if text.ends_with("TRACED GRAPH") {
            stream.stage = prefix.artifact;
        } else if let Some((name, rest)) =
            text.trim_start_matches("create_symbol ").split_once(" = ")
        {
            self.hint(rank, name, rest.split(" for ").next().unwrap_or(rest));
        }
    }

    fn hint(&mut self, rank: Option<usize>, name: &str, value: &str) {
        if let (true, Ok(value @ 0..)) = (is_torch_symbol(name), value.parse()) {
            let hints = self.hints.entry(rank).or_default();
            // An earlier graph keeps the values that it was traced with.
            self.kept_lines += if Arc::strong_count(hints) > 1 { hints.len() } else { 1 };
            Arc::make_mut(hints).insert(name.to_owned(), value);
        }
    }

    fn check_limits(&mut self, index: usize) -> Result<(), String> {
        let graph = &self.graphs[index];
        self.kept_lines += 1;
        let mut latest = graph.lines.last().into_iter().chain(graph.loader.last());
        if latest.any(|line| line.text.len() > LINE_BYTES) {
            return Err(format!("the statement has {}", more_than(LINE_BYTES as u64)));
        }
        if self.kept_lines > LOG_LINES {
            return Err(format!("the graphs have more than the limit of {LOG_LINES} lines"));
        }
        check_nodes(graph.statements)
    }
}

/// Strips `margin` from a line. Its digits may differ, since it may contain a timestamp.
fn after_margin<'a>(text: &'a str, margin: &str) -> Option<&'a str> {
    let (own, rest) = text.split_at_checked(margin.len())?;
    let alike = |(a, b): (u8, u8)| a == b || a.is_ascii_digit() && b.is_ascii_digit();
    own.bytes().zip(margin.bytes()).all(alike).then_some(rest)
}

impl<'a> Printed<'a> {
    /// Stands in for a graph that is missing because the file ends at `place`.
    fn missing(rank: Option<usize>, stage: &'a str, (number, end): (usize, usize)) -> Self {
        Self { rank, stage, lines: vec![Line::new("", number, end)], ..Self::default() }
    }

    pub fn is_complete(&self) -> bool {
        !matches!(self.part, Part::Class | Part::Body | Part::Stub) && self.open_brackets == 0
    }

    /// Adds `line` if it belongs to this graph.
    fn take(&mut self, line: Line<'a>) -> bool {
        if line.text.is_empty() {
            return true;
        }
        if let (1.., Some(last)) = (self.open_brackets, self.lines.last_mut()) {
            self.open_brackets = last.join(&line, self.open_brackets);
            return true;
        }
        let (head, is_inside) = (&self.lines[0], line.indent > self.indent);
        let belongs = match self.part {
            Part::Class if line.text.starts_with("def __init__(") => {
                (self.is_script, self.indent) = (true, line.indent);
                return true;
            }
            Part::Class => line.is_forward() || self.is_script && is_inside,
            // A script may have an empty class in the place of a subgraph that it cannot print.
            Part::Body if line.text == "pass" && self.is_script && self.ends_with_forward() => {
                self.part = Part::Stub;
                return true;
            }
            Part::Stub => line.is_class(),
            Part::Body if line.is_forward() || line.is_class() => false,
            // A less indented line is other output, unless it looks like part of a graph.
            Part::Body => {
                let is_flat = head.is_class() && head.indent == self.indent;
                is_inside || is_flat || line.text.contains(" = torch.ops.")
            }
            Part::Returned if self.is_script && line.text.starts_with("def load_args(") => {
                (self.part, self.indent) = (Part::Loader, line.indent);
                return true;
            }
            // A script has its subgraphs' classes before its own, and a dump has them inside it.
            Part::Returned if self.is_script => line.is_class(),
            Part::Returned => {
                line.is_class() && head.is_class() && line.indent >= self.outer_indent()
            }
            Part::Loader | Part::Quoted => return is_inside && self.load(line),
        };
        if belongs {
            self.push(line);
        }
        belongs
    }

    fn ends_with_forward(&self) -> bool {
        self.lines.last().is_some_and(Line::is_forward)
    }

    /// The indentation of the outermost `def`, which the classes of subgraphs share.
    fn outer_indent(&self) -> usize {
        let forward = self.lines.iter().find(|line| line.is_forward());
        forward.map_or(0, |line| line.indent).max(self.lines[0].indent + 1)
    }

    fn push(&mut self, line: Line<'a>) {
        if self.part == Part::Stub {
            self.lines.truncate(self.lines.iter().rposition(Line::is_class).unwrap_or(0));
        }
        if line.is_class() {
            self.part = Part::Class;
        } else if line.is_forward() {
            (self.part, self.indent) = (Part::Body, line.indent);
        } else if self.part == Part::Body && line.is_return() {
            self.part = Part::Returned;
        }
        self.statements += usize::from(!line.is_comment());
        self.open_brackets = line.open_brackets();
        self.lines.push(line);
    }

    fn load(&mut self, line: Line<'a>) -> bool {
        let is_ours = line.text.contains("reader.") || line.text == "\"\"\"";
        match (self.part, &*line.text) {
            (Part::Loader, "\"\"\"") => self.part = Part::Quoted,
            (_, "\"\"\"") => self.part = Part::Loader,
            (Part::Loader, _) if is_ours => self.loader.push(line),
            _ => {}
        }
        is_ours
    }
}
