//! Reads what `print_readable` prints. Knows nothing of what the operators mean, and runs nothing.

mod expression;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use itertools::Itertools;
use pest::Parser;

pub(super) use expression::parse_size;
use expression::{Expression, Grammar, Pair, Rule, check_nesting, parse_annotation};

use super::program::{Argument, Body, Program, Recorded, Statement, source_line};
use crate::diagnostic::{Diagnostic, Result, Source, Span, syntax_error};
use crate::ir::DType;

const MAX_CLASS_DEPTH: usize = 32;

pub(super) fn is_dump(text: &str) -> bool {
    let code = |line: &str| line.starts_with("class ") || line.starts_with("def forward(");
    text.lines().any(|line| code(line.trim_start()))
}

pub(super) fn read(source: &Arc<Source>) -> Result<Program> {
    let lines = lines(&source.text);
    let mut reader = Reader { source, annotations: HashMap::new(), assumptions: vec![] };
    let start = lines.iter().position(|line| line.is_class() || line.text.starts_with("def "));
    let body = reader.class(&lines[start.unwrap_or(0)..], 0)?;
    let (file, assumptions) = (source.name.as_str().into(), reader.assumptions);
    Ok(Program { file, body, stored: BTreeMap::new(), assumptions })
}

/// A line that is not blank, without its indentation.
#[derive(Clone, Copy)]
struct Line<'a> {
    text: &'a str,
    number: usize,
    offset: usize,
    indent: usize,
}

impl Line<'_> {
    fn is_class(&self) -> bool {
        self.text.starts_with("class ")
    }

    fn span(&self) -> Span {
        self.offset..self.offset + self.text.len()
    }
}

fn lines(text: &str) -> Vec<Line<'_>> {
    let mut end = 0;
    let lines = text.split_inclusive('\n').enumerate().map(|(index, whole)| {
        let indent = whole.len() - whole.trim_start().len();
        end += whole.len();
        Line { text: whole.trim(), number: index + 1, offset: end - whole.len() + indent, indent }
    });
    lines.filter(|line| !line.text.is_empty()).collect()
}

/// The subgraphs in scope, by the names of their classes and of the variables that hold them.
type Subgraphs = HashMap<String, Arc<Body>>;

struct Reader<'a> {
    source: &'a Arc<Source>,
    /// A large graph has few distinct types.
    annotations: HashMap<&'a str, Recorded>,
    assumptions: Vec<String>,
}

impl<'a> Reader<'a> {
    /// Reads a `forward` method and the classes after it, which hold its subgraphs.
    fn class(&mut self, lines: &[Line<'a>], depth: usize) -> Result<Body> {
        let Some(head) = lines.first() else { return Ok(Body::default()) };
        if depth > MAX_CLASS_DEPTH {
            return Err(self.error(head, "the subgraphs are nested too deeply"));
        }
        let lines = &lines[usize::from(head.is_class())..];
        let (method, mut rest) =
            lines.split_at(lines.iter().position(Line::is_class).unwrap_or(lines.len()));
        let mut subgraphs = Subgraphs::new();
        while let [class, after @ ..] = rest {
            if class.indent <= head.indent {
                return Err(self.error(class, "a second graph starts here; give one to a file"));
            }
            let length = after.iter().take_while(|line| line.indent > class.indent).count();
            let name = self.parse(class)?.into_inner().next().map_or("", |name| name.as_str());
            let body = self.class(&rest[..=length], depth + 1)?;
            subgraphs.insert(format!("self.{name}"), Arc::new(body));
            rest = &after[length..];
        }
        let unfinished = "the graph ends here without a `return`; is the file cut off?";
        let body = self.method(method, subgraphs)?;
        body.ok_or_else(|| self.error(method.last().unwrap_or(head), unfinished))
    }

    fn method(&mut self, lines: &[Line<'a>], mut subgraphs: Subgraphs) -> Result<Option<Body>> {
        let (mut body, mut origin) = (Body::default(), None);
        let (mut begun, mut returned) = (false, false);
        for line in lines {
            if let Some(comment) = line.text.strip_prefix('#') {
                origin = traced_from(comment);
                continue;
            }
            let pair = self.parse(line)?;
            let read = match pair.as_rule() {
                _ if returned => Err("this follows the graph's `return`".to_owned()),
                Rule::forward if !begun => {
                    let inputs = pair.into_inner().filter(|pair| pair.as_rule() == Rule::variable);
                    begun = true;
                    inputs.map(|input| self.variable(input)).try_collect().map(|v| body.inputs = v)
                }
                _ if !begun => Err("expected `def forward(self, ...):`".to_owned()),
                Rule::assignment => self.assignment(pair, &mut body, &mut subgraphs).map(|found| {
                    let (source, line) = (origin.clone(), Some(line.number));
                    body.statements.extend(found.map(|found| Statement { source, line, ..found }));
                }),
                Rule::result => {
                    returned = true;
                    let outputs = Expression::read(pair.into_inner().skip(1));
                    outputs.and_then(|e| argument(e, &subgraphs)).map(|o| body.outputs = vec![o])
                }
                _ => Err("expected an assignment or a `return`".to_owned()),
            };
            read.map_err(|why| self.error(line, &why))?;
        }
        if let [Argument::List(outputs)] = body.outputs.as_slice() {
            body.outputs = outputs.clone();
        }
        Ok(returned.then_some(body))
    }

    /// The statement that an assignment makes, unless it only fetches an attribute of the module.
    fn assignment(
        &mut self,
        pair: Pair<'a>,
        body: &mut Body,
        subgraphs: &mut Subgraphs,
    ) -> Result<Option<Statement>, String> {
        let mut tokens = pair.into_inner();
        let (name, recorded) = self.variable(tokens.next().ok_or("expected a name")?)?;
        match Expression::read(tokens.skip(1))? {
            Expression::Call(target, arguments) => {
                let mut statement = Statement { recorded, ..Statement::new(name, target, vec![]) };
                for (keyword, value) in arguments {
                    let value = argument(value, subgraphs)?;
                    match keyword {
                        Some(keyword) => statement.keywords.push((keyword.into(), value)),
                        None => statement.arguments.push(value),
                    }
                }
                Ok(Some(statement))
            }
            Expression::Path(path) if subgraphs.contains_key(path) => {
                subgraphs.insert(name.to_string(), subgraphs[path].clone());
                Ok(None)
            }
            Expression::Path(path) if path.starts_with("self.") => {
                if recorded.layout().is_none() {
                    return Err(format!("`{path}` is not in the file; is it cut off?"));
                }
                // Each use of an attribute fetches it anew, under another name.
                let input: Arc<str> = path["self.".len()..].replace('.', "_").into();
                if body.inputs.iter().all(|(known, _)| *known != input) {
                    body.inputs.push((input.clone(), recorded.clone()));
                    self.assumptions
                        .push(format!("a dump does not hold `{path}`, so `{input}` is an input"));
                }
                let alias = Statement::new(name, "aten.alias", vec![Argument::Variable(input)]);
                Ok(Some(Statement { recorded, ..alias }))
            }
            _ => Err("expected a call of an operator".to_owned()),
        }
    }

    fn variable(&mut self, pair: Pair<'a>) -> Result<(Arc<str>, Recorded), String> {
        let mut parts = pair.into_inner().map(|part| part.as_str());
        let name = parts.next().unwrap_or_default().into();
        let Some(quoted) = parts.next() else { return Ok((name, Recorded::Nothing)) };
        if let Some(known) = self.annotations.get(quoted) {
            return Ok((name, known.clone()));
        }
        let recorded = parse_annotation(&quoted[1..quoted.len() - 1]);
        let recorded = recorded.ok_or_else(|| format!("cannot read the type {quoted}"))?;
        self.annotations.insert(quoted, recorded.clone());
        Ok((name, recorded))
    }

    fn parse(&self, line: &Line<'a>) -> Result<Pair<'a>> {
        check_nesting(line.text).map_err(|why| self.error(line, &why))?;
        let mut pairs = Grammar::parse(Rule::line, line.text)
            .map_err(|error| syntax_error(self.source, line.offset, &error, describe))?;
        pairs.next().ok_or_else(|| self.error(line, "expected a statement"))
    }

    fn error(&self, line: &Line, why: &str) -> crate::diagnostic::Error {
        Diagnostic::error(why).at(self.source, line.span()).into()
    }
}

fn argument(expression: Expression, subgraphs: &Subgraphs) -> Result<Argument, String> {
    let inner = |item| argument(item, subgraphs);
    Ok(match expression {
        Expression::Int(value) => Argument::Int(value),
        Expression::Float(value) => Argument::Float(value),
        Expression::Text(text) => Argument::Text(text.into()),
        Expression::List(items) => Argument::List(items.into_iter().map(inner).try_collect()?),
        Expression::Dict(entries) => {
            let entries = entries.into_iter().map(|(k, v)| Ok::<_, String>((inner(k)?, inner(v)?)));
            Argument::Dict(entries.try_collect()?)
        }
        Expression::Path("None") => Argument::None,
        Expression::Path(truth @ ("True" | "False")) => Argument::Bool(truth == "True"),
        Expression::Path("inf" | "math.inf" | "torch.inf") => Argument::Float(f64::INFINITY),
        Expression::Path("nan" | "math.nan" | "torch.nan") => Argument::Float(f64::NAN),
        Expression::Path(path) => match (subgraphs.get(path), dtype(path)) {
            (Some(body), _) => Argument::Subgraph(body.clone()),
            (_, Some(dtype)) => Argument::DType(dtype),
            _ if path.contains('.') => Argument::Global(path.into()),
            _ => Argument::Variable(path.into()),
        },
        Expression::Call(function, arguments) => match (function, arguments.first()) {
            ("device" | "torch.device", Some((_, Expression::Text(device)))) => {
                Argument::Device(device.split(':').next().unwrap_or_default().into())
            }
            ("_operator.neg", Some((_, Expression::Path("inf")))) => {
                Argument::Float(f64::NEG_INFINITY)
            }
            _ => return Err(format!("a call of `{function}` cannot be an argument")),
        },
    })
}

fn dtype(path: &str) -> Option<DType> {
    Some(match path.strip_prefix("torch.")? {
        "bool" => DType::Bool,
        "uint8" => DType::U8,
        "uint16" => DType::U16,
        "uint32" => DType::U32,
        "uint64" => DType::U64,
        "int8" => DType::I8,
        "int16" => DType::I16,
        "int32" => DType::I32,
        "int64" => DType::I64,
        "float8_e4m3fn" => DType::F8E4M3,
        "float8_e5m2" => DType::F8E5M2,
        "bfloat16" => DType::BF16,
        "float16" => DType::F16,
        "float32" => DType::F32,
        "float64" => DType::F64,
        _ => return None,
    })
}

/// The place in a comment such as `File: step.py:12 in forward, code: ...`.
fn traced_from(comment: &str) -> Option<Arc<str>> {
    let (place, _) = comment.split_once("File: ")?.1.split_once(" in ")?;
    let (path, line) = place.rsplit_once(':')?;
    source_line(path, line)
}

fn describe(rule: Rule) -> String {
    let words = match rule {
        Rule::equals => "`=`",
        Rule::comma => "`,`",
        Rule::colon => "`:`",
        Rule::close => "`)`",
        Rule::close_list => "`]`",
        Rule::EOI => "the end of the line",
        Rule::class | Rule::forward | Rule::returns | Rule::name | Rule::variable => "a name",
        Rule::power | Rule::product | Rule::sum | Rule::comparison | Rule::logic => "an operator",
        Rule::call | Rule::index => "an operator",
        _ => "a value",
    };
    words.to_owned()
}
