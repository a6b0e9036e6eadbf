//! The one layout of a rule file. Knows the grammar, and nothing of what a rule means.
//!
//! Tokens are copied and only the gaps between them are chosen, so no meaning can change.

use std::sync::Arc;

use itertools::Itertools;
use pest::Parser;
use pretty::{DocAllocator, RcAllocator, RcDoc as Doc};

use super::grammar::{Grammar, Pair, Rule, TokenKind, tokens};
use super::parse;
use crate::diagnostic::{Error, Result, Source, Span};

const WIDTH: usize = 100;
const INDENT: isize = 4;

/// The text of `source` in the canonical layout, or its syntax errors.
pub(crate) fn format(source: &Arc<Source>) -> Result<String> {
    let (_, problems) = parse(source);
    if !problems.is_empty() {
        return Err(Error(problems));
    }
    let pairs = Grammar::parse(Rule::file, &source.text).expect("each item has been parsed");
    let (layout, items) = (Layout { text: &source.text }, pairs.collect_vec());
    let header = layout.gap(0..extent(&items[0]).start, Gap::Newline);
    let printed = header.append(layout.sequence(Rule::file, &items)).pretty(WIDTH).to_string();
    Ok(printed.trim().lines().flat_map(|line| [line.trim_end(), "\n"]).collect())
}

/// What separates two tokens when no comment does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gap {
    Nothing,
    Space,
    /// A space, or a new line if what follows would not fit.
    Wrap,
    /// A space, or a new line if the whole construct would not fit.
    Break,
    Newline,
    BlankLine,
}

/// The gap between two neighbouring parts of a `parent`.
fn between(parent: Rule, before: &Pair, after: &Pair) -> Gap {
    use Rule::*;
    match (parent, before.as_rule(), after.as_rule()) {
        (file, pack_doc, pack_doc | version) | (file, import, import) => Gap::Newline,
        (file, ..) => Gap::BlankLine,
        (_, doc, _) => Gap::Newline,
        // `1....` would be another number.
        (_, _, spread) if before.as_str().trim_end().ends_with('.') => Gap::Space,
        (_, _, comma | colon | spread | paren | subscript) => Gap::Nothing,
        (argument, ..) | (_, negate, _) => Gap::Nothing,
        (fires | silent | independent | linear, comma, _) | (_, _, bar) => Gap::Wrap,
        (_, comma, _) | (_, _, arrow | kw_then | kw_else) => Gap::Break,
        _ => Gap::Space,
    }
}

/// How far the later lines of a construct are indented.
fn hanging_indent(kind: Rule) -> isize {
    match kind {
        Rule::rewrite | Rule::conditional | Rule::members => INDENT,
        Rule::guards | Rule::limits | Rule::fires => "where ".len() as isize,
        Rule::silent | Rule::definition => "silent ".len() as isize,
        Rule::result => "type ".len() as isize,
        _ => 0,
    }
}

/// From the first token of `pair` to its last. Pest's own span can run on over blank space.
fn extent(pair: &Pair) -> Span {
    let last = std::iter::successors(Some(pair.clone()), |p| p.clone().into_inner().next_back());
    pair.as_span().start()..last.last().map_or(0, |token| token.as_span().end())
}

fn span_between(before: &Pair, after: &Pair) -> Span {
    extent(before).end..after.as_span().start()
}

struct Layout<'a> {
    text: &'a str,
}

impl<'a> Layout<'a> {
    fn node(&self, pair: &Pair<'a>) -> Doc<'a> {
        let parts = pair.clone().into_inner().collect_vec();
        match (pair.as_rule(), parts.as_slice()) {
            (_, []) => Doc::text(pair.as_str()),
            (Rule::graph_body, [_, text, _]) => graph(text.as_str()),
            (Rule::expr, _) => self.expression(&parts),
            (Rule::side, [_, _, ..]) => {
                let roots = RcAllocator.nil().append(self.sequence(Rule::side, &parts));
                roots.align().group().into_doc()
            }
            (kind, _) => self.sequence(kind, &parts).group(),
        }
    }

    /// Operands and operators, which break first at the operator that binds least.
    fn expression(&self, parts: &[Pair<'a>]) -> Doc<'a> {
        use Rule::{additive, comparison, conjunction, disjunction, multiplicative};
        let mut infixes =
            [disjunction, conjunction, comparison, additive, multiplicative].into_iter();
        let Some(loosest) = infixes.find(|&kind| parts.iter().any(|p| p.as_rule() == kind)) else {
            return self.sequence(Rule::expr, parts).group();
        };
        let is_loosest = |part: &Pair| part.as_rule() == loosest;
        let mut operands = parts.split(is_loosest).map(|operand| self.expression(operand));
        let first = operands.next();
        let joints = parts.iter().tuple_windows().filter(|(_, infix, _)| is_loosest(infix));
        let rest = joints.zip(operands).map(|((before, infix, after), operand)| {
            let line = self.gap(span_between(before, infix), Gap::Break).append(self.node(infix));
            line.append(self.gap(span_between(infix, after), Gap::Space)).append(operand)
        });
        Doc::nil().append(first).append(Doc::concat(rest).nest(INDENT)).group()
    }

    /// Some neighbouring parts of a `parent`.
    fn sequence(&self, parent: Rule, parts: &[Pair<'a>]) -> Doc<'a> {
        let (mut docs, mut index) = (vec![], 0);
        while let Some(part) = parts.get(index) {
            let closer = match part.as_rule() {
                Rule::paren => Some(Rule::close),
                Rule::open_list => Some(Rule::close_list),
                Rule::open => Some(Rule::end),
                _ => None,
            };
            let length = parts[index..].iter().position(|p| Some(p.as_rule()) == closer);
            let doc = match &parts[index..=index + length.unwrap_or(0)] {
                [open, inner @ .., close] if closer == Some(Rule::end) => {
                    self.body(open, inner, close)
                }
                [open, inner @ .., close] => self.brackets(parent, open, inner, close),
                _ => self.node(part),
            };
            docs.push(match index.checked_sub(1).map(|before| &parts[before]) {
                None => doc,
                Some(before) => {
                    let gap = self.gap(span_between(before, part), between(parent, before, part));
                    gap.append(doc).nest(hanging_indent(parent))
                }
            });
            index += 1 + length.unwrap_or(0);
        }
        Doc::concat(docs)
    }

    /// The braces of an item, with a clause on each line.
    fn body(&self, open: &Pair<'a>, clauses: &[Pair<'a>], close: &Pair<'a>) -> Doc<'a> {
        let lines = std::iter::once(open).chain(clauses).tuple_windows().map(|(before, clause)| {
            self.gap(span_between(before, clause), Gap::Newline).append(self.node(clause))
        });
        let last = span_between(clauses.last().unwrap_or(open), close);
        let inner = Doc::concat(lines).append(self.comments(last, Gap::Newline));
        Doc::text("{").append(inner.nest(INDENT)).append(Doc::hardline()).append("}")
    }

    /// Items on the line of their brackets, else on one line of their own, else on a line each.
    fn brackets(
        &self,
        parent: Rule,
        open: &Pair<'a>,
        items: &[Pair<'a>],
        close: &Pair<'a>,
    ) -> Doc<'a> {
        let items = match items {
            [items @ .., last] if last.as_rule() == Rule::comma => items,
            _ => items,
        };
        let edge = |span: Span| match self.comments(span, Gap::Nothing) {
            Some(comments) => (comments, Doc::hardline()),
            None => (Doc::nil(), Doc::line_()),
        };
        let inner = items.first().map(|first| {
            let (comments, line) = edge(span_between(open, first));
            comments.append(line).append(self.sequence(parent, items).group())
        });
        let (comments, line) = edge(span_between(items.last().unwrap_or(open), close));
        let inner = Doc::nil().append(inner).append(comments).nest(INDENT);
        self.node(open).append(inner).append(line).append(self.node(close)).group()
    }

    /// The comments at `span`, and what leads to the next token.
    fn gap(&self, span: Span, gap: Gap) -> Doc<'a> {
        let Some(comments) = self.comments(span.clone(), gap) else {
            return match gap {
                Gap::Nothing => Doc::nil(),
                Gap::Space => Doc::space(),
                Gap::Wrap => Doc::softline(),
                Gap::Break => Doc::line(),
                Gap::Newline | Gap::BlankLine => new_line(gap == Gap::BlankLine),
            };
        };
        let text = &self.text[span];
        let (commented, after) = text.split_at(text.trim_end().len());
        let only_trails = !commented.contains('\n');
        comments.append(new_line(has_blank_line(after) || only_trails && gap == Gap::BlankLine))
    }

    /// The comments at `span`, if it has any. Each keeps to the end of a line or a line of its own.
    fn comments(&self, span: Span, gap: Gap) -> Option<Doc<'a>> {
        let (mut docs, mut end, mut owes_blank_line) = (vec![], span.start, gap == Gap::BlankLine);
        for comment in tokens(self.text, span).filter(|token| token.kind == TokenKind::Comment) {
            let before = &self.text[end..comment.span.start];
            docs.push(if docs.is_empty() && !before.contains('\n') {
                Doc::space()
            } else {
                new_line(std::mem::take(&mut owes_blank_line) || has_blank_line(before))
            });
            // A comment counts as having no width, so that a long one never wraps the code before it.
            let text = Doc::new(pretty::Doc::BorrowedText(comment.text));
            docs.push(Doc::new(pretty::Doc::RenderLen(0, text)));
            end = comment.span.end;
        }
        (!docs.is_empty()).then(|| Doc::concat(docs))
    }
}

fn has_blank_line(space: &str) -> bool {
    space.matches('\n').nth(1).is_some()
}

fn new_line<'a>(after_blank_line: bool) -> Doc<'a> {
    Doc::hardline().append(after_blank_line.then(Doc::hardline))
}

/// The text of a test's graph in its braces, moved sideways as a whole.
fn graph(text: &str) -> Doc<'_> {
    let (first, rest) = text.split_once('\n').unwrap_or((text, ""));
    let indent = |line: &str| line.len() - line.trim_start_matches([' ', '\t']).len();
    let written = rest.lines().filter(|line| !line.trim().is_empty());
    let margin = written.map(indent).min().unwrap_or(0);
    let rest = rest.trim_end().lines().map(|line| line.get(margin..).unwrap_or(""));
    let lines = std::iter::once(first.trim()).chain(rest).skip_while(|line| line.trim().is_empty());
    let lines = Doc::concat(lines.map(|line| Doc::hardline().append(line)));
    Doc::text("{").append(lines.nest(INDENT)).append(Doc::hardline()).append("}")
}
