//! Builds a graph from its text.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use pest::Parser;

use super::value::{Mistake, Read, Scope, mistake, split_first, string, unknown_name, whole};
use super::{Grammar, Pair, Rule, VERSION, check_version, check_world_size, children, describe};
use crate::diagnostic::{Diagnostic, Error, Result, Source, Span, check_nesting, syntax_error};
use crate::format::guess;
use crate::format::limits::check_nodes;
use crate::format::weights::Document;
use crate::ir::{Attr, Graph, Group, NodeId, Op, Original, Update};

/// Errors are capped because each unknown name is compared with every known one, which is slow.
const MAX_MISTAKES: usize = 50;

pub(crate) fn parse(source: &Arc<Source>) -> Result<Document> {
    // A statement may hold many calls, or none.
    let nodes = |line: &str| line.matches('(').count().max(line.contains(['=', ':']).into());
    check_nodes(source.text.lines().map(nodes).sum())
        .map_err(|why| Error::new(format!("{}: {why}", source.name)))?;
    read(source, 0..source.text.len(), Rule::file)
}

/// Parses a graph, with no version line, that stands at `span` in another file.
pub(crate) fn parse_within(source: &Arc<Source>, span: Span) -> Result<Graph> {
    Ok(read(source, span, Rule::embedded)?.graph)
}

fn read(source: &Arc<Source>, span: Span, rule: Rule) -> Result<Document> {
    let (offset, text) = (span.start, &source.text[span]);
    let located = |Mistake { span, message, known }| {
        let span = offset + span.start..offset + span.end;
        let name = &source.text[span.clone()];
        Diagnostic::error(message).at(source, span).suggest(name, known.iter().map(|k| &**k))
    };
    let mut version = VERSION;
    // The version is checked first, because a later version may have a different syntax.
    if let Some(line) = Grammar::parse(Rule::header, text).ok().and_then(|mut pairs| pairs.next()) {
        let number = split_first(line).0;
        version = whole(&number).map_err(located)?;
        check_version(version).map_err(|why| located(mistake(&number, why)))?;
    }
    check_nesting(text)
        .map_err(|(at, why)| Diagnostic::error(why).at(source, offset + at..offset + at + 1))?;
    let pairs =
        Grammar::parse(rule, text).map_err(|e| syntax_error(source, offset, &e, describe))?;
    let mut statements = pairs.skip_while(|pair| pair.as_rule() != Rule::world);
    let size = split_first(statements.next().expect("the grammar requires a world")).0;
    let world_size = whole(&size).map_err(located)?;
    check_world_size(world_size).map_err(|why| located(mistake(&size, why)))?;

    let document = Document { graph: Graph::new(world_size), weights_file: None, stored: vec![] };
    let mut reader =
        Reader { document, scope: Scope::new(world_size), values: HashMap::new(), tainted: false };
    let mut mistakes = vec![];
    for statement in statements {
        reader.tainted = false;
        if let Err(mistake) = reader.statement(statement)
            && !reader.tainted
        {
            mistakes.push(located(mistake));
        }
        if mistakes.len() == MAX_MISTAKES {
            break;
        }
    }
    if mistakes.is_empty() && reader.document.graph.liveness().iter().all(|live| !live) {
        let end = offset + text.trim_end().len();
        mistakes.push(
            Diagnostic::error("the graph has no `output`; is the file cut off?")
                .at(source, end..end),
        );
    }
    if version == 1 {
        guess::find_in_version_1(&mut reader.document.graph);
    }
    if mistakes.is_empty() { Ok(reader.document) } else { Err(Error(mistakes)) }
}

struct Reader<'a> {
    document: Document,
    scope: Scope,
    /// A name maps to `None` if its definition had an error.
    values: HashMap<&'a str, Option<NodeId>>,
    /// Is set if this statement uses a name whose definition failed, so its error is a duplicate.
    tainted: bool,
}

impl<'a> Reader<'a> {
    fn statement(&mut self, statement: Pair<'a>) -> Read<()> {
        let (rule, whole) = (statement.as_rule(), statement.clone());
        let parts = children(statement).collect_vec();
        match (rule, parts.as_slice()) {
            (Rule::weights, [file]) => self.document.weights_file = Some(string(file)?),
            (Rule::assume, [text]) => self.document.graph.assumptions.push(string(text)?),
            (Rule::guess, [text]) => self.document.graph.guesses.push(string(text)?),
            (Rule::group, [name, parts]) => {
                let group = self.scope.group(parts.clone())?;
                self.scope
                    .declare(name.as_str(), group.clone())
                    .map_err(|why| mistake(name, why))?;
                self.document.graph.group_names.push((name.as_str().to_owned(), group));
            }
            (Rule::input, [stored, name, rest @ ..]) if stored.as_rule() == Rule::stored => {
                let id = self.define(name, |reader| reader.input(name, rest))?;
                self.document.stored.push(id);
            }
            (Rule::input, [name, rest @ ..]) => {
                self.define(name, |reader| reader.input(name, rest))?;
            }
            (Rule::definition, [name, rest @ ..]) => {
                self.define(name, |reader| reader.definition(name.as_str(), rest))?;
            }
            (Rule::pin, names) => {
                let members: Vec<_> =
                    names.iter().map(|name| self.operand(name, "")).try_collect()?;
                self.document.graph.add_pin(&members).map_err(|why| mistake(&whole, why))?;
            }
            (Rule::update, [input, value]) => {
                let update =
                    Update { input: self.operand(input, "")?, value: self.operand(value, "")? };
                self.document.graph.add_update(update).map_err(|why| mistake(&whole, why))?;
            }
            (Rule::output, values) => {
                for value in values {
                    let id = self.operand(value, "")?;
                    self.document.graph.outputs.push(id);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn define(
        &mut self,
        name: &Pair<'a>,
        make: impl FnOnce(&mut Self) -> Read<NodeId>,
    ) -> Read<NodeId> {
        if self.values.contains_key(name.as_str()) || !super::is_name(name.as_str()) {
            return Err(mistake(name, format!("the name `{}` is taken", name.as_str())));
        }
        let made = make(self);
        self.values.insert(name.as_str(), made.as_ref().ok().copied());
        made
    }

    fn input(&mut self, name: &Pair, rest: &[Pair]) -> Read<NodeId> {
        let graph = &mut self.document.graph;
        let replicated = rest.get(1).map(|clause| match children(clause.clone()).next() {
            Some(sets) => self.scope.group(sets),
            None => Ok(Group::world(graph.world_size())),
        });
        let (ty, replicated) = (self.scope.ty(rest[0].clone())?, replicated.transpose()?);
        graph.add_input(name.as_str(), ty, replicated).map_err(|why| mistake(name, why))
    }

    fn definition(&mut self, name: &str, rest: &[Pair<'a>]) -> Read<NodeId> {
        let (rest, original) = match rest {
            [rest @ .., call] if call.as_rule() == Rule::original => {
                (rest, Some(self.original(call)?))
            }
            _ => (rest, None),
        };
        let (rest, source) = match rest {
            [rest @ .., source] if source.as_rule() == Rule::source => {
                (rest, Some(string(&split_first(source.clone()).0)?.into()))
            }
            _ => (rest, None),
        };
        let (value, annotation) = rest.split_last().expect("the grammar requires a value");
        let first_new = self.document.graph.len();
        let id = self.operand(value, name)?;
        let graph = &mut self.document.graph;
        (first_new..graph.len()).for_each(|new| graph.set_source(NodeId(new), source.clone()));
        if id.0 >= first_new {
            graph.set_original(id, original);
        }
        match annotation.first() {
            Some(stated) if self.scope.ty(stated.clone())? != graph[id].ty => {
                Err(mistake(stated, format!("`{name}` is {}", graph[id].ty)))
            }
            _ => Ok(id),
        }
    }

    fn original(&self, call: &Pair) -> Read<Arc<Original>> {
        let (target, mut list) = split_first(call.clone());
        let items = list.next().into_iter().flat_map(children);
        let args = items.map(|item| self.scope.attr(item)).try_collect()?;
        Ok(Original { target: string(&target)?.into(), args }.into())
    }

    /// The node for `value`, which is called `name` if it is new.
    fn operand(&mut self, value: &Pair<'a>, name: &str) -> Read<NodeId> {
        match (value.as_rule(), self.values.get(value.as_str())) {
            (Rule::call, _) => self.call(value, name),
            (Rule::name, Some(Some(id))) => Ok(*id),
            (Rule::name, Some(None)) => {
                self.tainted = true;
                Err(mistake(value, "its definition was refused"))
            }
            (Rule::name, None) => Err(unknown_name(value, "value", self.values.keys().copied())),
            _ => {
                let number = self.scope.attr(value.clone())?;
                let refusal = |_| {
                    mistake(value, "expected a value or a number; attributes are named, as `dim=0`")
                };
                self.document.graph.add_literal(number).map_err(refusal)
            }
        }
    }

    fn call(&mut self, call: &Pair<'a>, name: &str) -> Read<NodeId> {
        let (callee, items) = split_first(call.clone());
        let unknown = || unknown_name(&callee, "operator", Op::ALL.iter().map(|op| op.name()));
        let op = Op::named(callee.as_str()).filter(|&op| op != Op::Input).ok_or_else(unknown)?;
        let (mut operands, mut attrs) = (vec![], Vec::<(&str, Attr)>::new());
        for item in items {
            if item.as_rule() != Rule::keyword {
                operands.push(self.operand(&item, "")?);
                continue;
            }
            let (key, known) =
                (split_first(item.clone()).0, op.info().attrs.iter().map(|spec| spec.name));
            if !known.clone().contains(&key.as_str()) {
                return Err(unknown_name(&key, "attribute", known));
            }
            if attrs.iter().any(|(given, _)| *given == key.as_str()) {
                return Err(mistake(&key, format!("`{}` is given twice", key.as_str())));
            }
            attrs.push(self.scope.keyword(item)?);
        }
        self.document.graph.add(name, op, &operands, &attrs).map_err(|why| mistake(call, why))
    }
}
