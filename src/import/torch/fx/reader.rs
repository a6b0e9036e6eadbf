//! Turns the lines of one graph into a program. Knows nothing of the file around them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use pest::Parser;

use super::argument::{self, Attributes};
use super::expression::{
    Expression, Grammar, Pair, Rule, check_nesting, describe, parse_annotation, text_of,
};
use super::line::{Line, traced_from};
use super::log::Printed;
use super::script::{self, Loader};
use crate::diagnostic::{Diagnostic, Error, Result, Source, syntax_error};
use crate::import::sizes::Sizes;
use crate::import::torch::program::{Argument, Body, Recorded, Selection, Statement, TorchGraph};
use crate::ir::Int;

const MAX_CLASS_DEPTH: usize = 32;

/// Tracing stores constant tensors in module attributes with these prefixes.
const CONSTANTS: &[&str] = &["_tensor_constant", "_param_constant", "_frozen_param"];

pub(super) fn read(
    source: &Arc<Source>,
    graph: &Printed,
    selection: &Selection,
) -> Result<TorchGraph> {
    let head = graph.lines.iter().take_while(|line| !line.text.contains(" = torch."));
    let inputs = head.chain(&graph.loader).flat_map(|line| line.text.split('"'));
    let (shapes, integers): (Vec<_>, Vec<_>) =
        inputs.partition(|text| text.contains('[') || text.contains("reader.tensor("));
    let sizes = Sizes::new(selection, &graph.hints, &shapes, &integers);
    let mut reader = Reader {
        source,
        sizes: sizes.map_err(|why| Error::new(format!("{}: {why}", source.name)))?,
        parsed: HashMap::new(),
        annotations: HashMap::new(),
        assumptions: vec![],
    };
    let body =
        if graph.is_script { reader.script(graph)? } else { reader.class(&graph.lines, 0)? };
    let assumptions = [reader.sizes.assumptions, reader.assumptions].concat();
    let (file, guesses) = (source.name.as_str().into(), reader.sizes.guesses);
    Ok(TorchGraph { file, body, stored: BTreeMap::new(), assumptions, guesses })
}

struct Reader<'a> {
    source: &'a Arc<Source>,
    sizes: Sizes,
    /// Most lines of a large graph differ from an earlier one only in digits, which the grammar does
    /// not tell apart. The keys are lines with each digit as `0`.
    parsed: HashMap<Vec<u8>, Pair<'a>>,
    /// A large graph has few distinct types.
    annotations: HashMap<&'a str, Recorded>,
    assumptions: Vec<String>,
}

/// Holds the attributes of the traced module, which the dump calls `self`.
#[derive(Default)]
struct Module {
    attributes: Attributes,
    /// Holds the tensors whose types are declared before their first use.
    buffers: HashMap<String, Recorded>,
    /// The tensors that have become inputs.
    fetched: HashSet<Arc<str>>,
}

impl<'a> Reader<'a> {
    /// Reads a `forward` method and the classes after it, which hold its subgraphs.
    fn class(&mut self, lines: &'a [Line], depth: usize) -> Result<Body> {
        let Some(head) = lines.first() else { return Ok(Body::default()) };
        if depth > MAX_CLASS_DEPTH {
            let why = format!("subgraphs nest more than {MAX_CLASS_DEPTH} deep");
            return Err(self.error(head, &why));
        }
        let lines = &lines[usize::from(head.is_class())..];
        let (method, mut rest) =
            lines.split_at(lines.iter().position(Line::is_class).unwrap_or(lines.len()));
        let mut module = Module::default();
        while let [class, after @ ..] = rest {
            let is_sibling = |line: &Line| line.is_class() && line.indent <= class.indent;
            let length = after.iter().position(is_sibling).unwrap_or(after.len());
            let body = Argument::Subgraph(Arc::new(self.class(&rest[..=length], depth + 1)?));
            module.attributes.insert(format!("self.{}", self.class_name(class)?), body);
            rest = &after[length..];
        }
        self.method(head, method, module)
    }

    /// Reads a runnable script: the classes of the subgraphs, the graph's own, and its inputs.
    fn script(&mut self, graph: &'a Printed) -> Result<Body> {
        let (mut classes, mut last) = (HashMap::<_, Arc<Body>>::new(), None);
        for lines in graph.lines.chunk_by(|_, next| !next.is_class()) {
            classes.extend(last.take().map(|(name, body)| (name, Arc::new(body))));
            let (init, method) =
                lines.split_at(lines.iter().position(Line::is_forward).unwrap_or(0));
            let mut module = Module::default();
            for line in init {
                module.buffers.extend(script::buffer(&line.text));
                let Some((path, value)) = line.text.split_once(" = ") else { continue };
                let attribute = match classes.get(value.trim_end_matches("()")) {
                    Some(body) => Argument::Subgraph(body.clone()),
                    None => Argument::Global(path.into()),
                };
                module.attributes.insert(path.to_owned(), attribute);
            }
            last = Some((self.class_name(&lines[0])?, self.method(&lines[0], method, module)?));
        }
        let (mut body, mut loader) = (last.unwrap_or_default().1, Loader::default());
        for line in &graph.loader {
            loader.take(&line.text, &self.sizes).map_err(|why| self.error(line, &why))?;
        }
        let forward = graph.lines.iter().rfind(|line| line.is_forward()).unwrap_or(&graph.lines[0]);
        let (described, count) = (loader.inputs.len(), forward.text.matches(',').count());
        if described != count {
            let why = format!("`load_args` describes {described} of {count} inputs");
            let line = graph.loader.last().unwrap_or(forward);
            return Err(self.error(line, &format!("{why}; is the file cut off?")));
        }
        if loader.shares_memory() {
            self.assumptions.push("inputs that lie in one storage do not overlap".to_owned());
        }
        body.inputs.iter_mut().zip(loader.inputs).for_each(|(input, given)| input.1 = given);
        let counts = loader.examples.iter().map(|&(_, value)| value).counts();
        for (index, value) in loader.examples {
            let Some((name, recorded)) = body.inputs.get_mut(index) else { continue };
            *recorded = Recorded::Integer(self.integer(name, value, counts[&value] == 1));
        }
        Ok(body)
    }

    /// Reads an integer input for which the script gives only the traced value. Every size symbol
    /// is such an input, so a value that only one input has identifies the symbol.
    fn integer(&mut self, name: &str, traced: i64, is_unique: bool) -> Int {
        match self.sizes.traced_with(traced).filter(|_| is_unique) {
            Some(size) => size,
            None if self.sizes.is_as_traced => {
                let remedy = "`--dynamic` lets it vary";
                self.sizes.guesses.push(format!("`{name}` is {traced}, as when traced; {remedy}"));
                traced.into()
            }
            None => Int::symbol(name),
        }
    }

    fn class_name(&mut self, line: &'a Line) -> Result<&'a str> {
        Ok(self.parse(line)?.into_inner().next().map_or("", |name| text_of(&name, &line.text)))
    }

    fn method(&mut self, head: &Line, lines: &'a [Line], mut module: Module) -> Result<Body> {
        let (mut body, mut origin, mut begun) = (Body::default(), None, false);
        for line in lines {
            if let Some(comment) = line.text.strip_prefix('#') {
                origin = traced_from(comment);
                continue;
            }
            let (pair, text) = (self.parse(line)?, &*line.text);
            let placed =
                |found| Statement { source: origin.clone(), line: Some(line.number), ..found };
            let read = match pair.as_rule() {
                Rule::forward if !begun => {
                    begun = true;
                    self.variables(pair, text).map(|inputs| body.inputs = inputs)
                }
                _ if !begun => Err("expected `def forward(self, ...):`".to_owned()),
                Rule::assignment => self
                    .assignment(pair, text, &mut body, &mut module)
                    .map(|found| body.statements.extend(found.map(placed))),
                Rule::in_place => self
                    .in_place(pair, text, &module)
                    .map(|found| body.statements.push(placed(found))),
                // Nested arguments are flattened to inputs, whose types the lines before declare.
                Rule::declarations => self.variables(pair, text).map(|all| body.inputs.extend(all)),
                Rule::flattening => self.variables(pair, text).map(|leaves| {
                    let mut declared: HashMap<_, _> = body.inputs.drain(..).collect();
                    let typed = |(name, own)| declared.remove_entry(&name).unwrap_or((name, own));
                    body.inputs = leaves.into_iter().map(typed).collect();
                }),
                Rule::result => {
                    let outputs = Expression::read(pair.into_inner().skip(1), text);
                    let outputs = outputs.and_then(|e| argument::argument(e, &module.attributes));
                    body.outputs = match outputs.map_err(|why| self.error(line, &why))? {
                        Argument::List(outputs) => outputs,
                        only => vec![only],
                    };
                    if self.may_be_cut(line, &body) {
                        break;
                    }
                    argument::type_constants(&mut body);
                    return body.measured().map_err(|why| self.error(line, &why));
                }
                _ => Err("expected an assignment or a `return`".to_owned()),
            };
            read.map_err(|why| self.error(line, &why))?;
        }
        Err(self.error(lines.last().unwrap_or(head), super::UNFINISHED))
    }

    /// Detects a truncated last line, such as `return add` after a statement that defines `add_1`.
    fn may_be_cut(&self, line: &Line, body: &Body) -> bool {
        let (returned, last) = (line.text.trim_start_matches("return "), body.statements.last());
        line.span.end == self.source.text.len()
            && last.is_some_and(|last| last.name.starts_with(returned) && *last.name != *returned)
    }

    /// The statement that an assignment makes, unless it only fetches an attribute of the module.
    fn assignment(
        &mut self,
        pair: Pair<'a>,
        line: &'a str,
        body: &mut Body,
        module: &mut Module,
    ) -> Result<Option<Statement>, String> {
        let mut tokens = pair.into_inner();
        let (name, recorded) = self.variable(tokens.next().ok_or("expected a name")?, line)?;
        let path = match Expression::read(tokens.skip(1), line)? {
            Expression::Path(path) if path.starts_with("self.") => path,
            value => {
                let statement = argument::statement(name, value, &module.attributes)?;
                return Ok(Some(Statement { recorded, ..statement }));
            }
        };
        if let Some(attribute) = module.attributes.get(path) {
            module.attributes.insert(name.to_string(), attribute.clone());
            return Ok(None);
        }
        let attribute = &path["self.".len()..];
        let recorded = match (recorded, module.buffers.get(attribute)) {
            (Recorded::Nothing, Some(declared)) => declared.clone(),
            (Recorded::Nothing, _) if CONSTANTS.iter().any(|kind| attribute.starts_with(kind)) => {
                Recorded::Foreign
            }
            (Recorded::Nothing, _) if attribute.starts_with("_torchbind_obj") => {
                return Err(format!(
                    "`{path}` is an object that a dump does not record, such as the group or the \
                     reduction of `dist.all_reduce`; use functional collectives, `torch.export` or \
                     a post-grad graph"
                ));
            }
            (Recorded::Nothing, _) => {
                return Err(format!("`{path}` is not in the file; is it cut off?"));
            }
            (recorded, _) => recorded,
        };
        // Each use of an attribute fetches it anew, under another name.
        let input: Arc<str> = attribute.replace('.', "_").into();
        if module.fetched.insert(input.clone()) {
            body.inputs.push((input.clone(), recorded.clone()));
            self.assumptions
                .push(format!("a dump does not hold `{path}`, so `{input}` is an input"));
        }
        let alias = Statement::new(name, "aten.alias", vec![Argument::Variable(input)]);
        Ok(Some(Statement { recorded, ..alias }))
    }

    /// `x += y;  name = x`, or `x[i] = y;  name = x`.
    fn in_place(
        &mut self,
        pair: Pair<'a>,
        line: &'a str,
        module: &Module,
    ) -> Result<Statement, String> {
        let tokens = pair.into_inner().collect_vec();
        let [x, operator, y @ .., variable, _] = &*tokens else {
            unreachable!("the grammar has these")
        };
        let (x, y) =
            (Expression::Path(text_of(x, line)), Expression::read(y.iter().cloned(), line)?);
        let call = match operator.as_rule() {
            Rule::index => {
                let index = Expression::index(operator.clone(), line)?;
                Expression::apply("_operator.setitem", [x, index, y])
            }
            _ => Expression::apply(augmented(operator.as_str())?, [x, y]),
        };
        let (name, recorded) = self.variable(variable.clone(), line)?;
        Ok(Statement { recorded, ..argument::statement(name, call, &module.attributes)? })
    }

    fn variables(
        &mut self,
        pair: Pair<'a>,
        line: &'a str,
    ) -> Result<Vec<(Arc<str>, Recorded)>, String> {
        let variables = pair.into_inner().filter(|pair| pair.as_rule() == Rule::variable);
        variables.map(|variable| self.variable(variable, line)).collect()
    }

    fn variable(&mut self, pair: Pair<'a>, line: &'a str) -> Result<(Arc<str>, Recorded), String> {
        let mut parts = pair.into_inner();
        let name = parts.next().map_or("", |name| text_of(&name, line)).into();
        let Some(quoted) =
            parts.find(|part| part.as_rule() == Rule::string).map(|p| text_of(&p, line))
        else {
            return Ok((name, Recorded::Nothing));
        };
        if let Some(known) = self.annotations.get(quoted) {
            return Ok((name, known.clone()));
        }
        let recorded = parse_annotation(&quoted[1..quoted.len() - 1], &self.sizes);
        let recorded = recorded.ok_or_else(|| format!("cannot read the type {quoted}"))?;
        self.annotations.insert(quoted, recorded.clone());
        Ok((name, recorded))
    }

    fn parse(&mut self, line: &'a Line) -> Result<Pair<'a>> {
        let key = line.text.bytes().map(|b| if b.is_ascii_digit() { b'0' } else { b }).collect();
        if let Some(known) = self.parsed.get(&key) {
            return Ok(known.clone());
        }
        check_nesting(&line.text).map_err(|why| self.error(line, &why))?;
        let mut pairs = Grammar::parse(Rule::line, &line.text).map_err(|error| {
            match line.text.len() == line.span.len() {
                true => syntax_error(self.source, line.span.start, &error, describe).into(),
                false => self.error(line, "cannot read the statement that starts here"),
            }
        })?;
        let pair = pairs.next().ok_or_else(|| self.error(line, "expected a statement"))?;
        self.parsed.insert(key, pair.clone());
        Ok(pair)
    }

    fn error(&self, line: &Line, why: &str) -> Error {
        Diagnostic::error(why).at(self.source, line.span.clone()).into()
    }
}

/// Returns the function that an augmented assignment such as `x += y` calls.
fn augmented(operator: &str) -> Result<&'static str, String> {
    Ok(match operator {
        "+" => "torch.Tensor.add_",
        "-" => "torch.Tensor.sub_",
        "*" => "torch.Tensor.mul_",
        "/" => "torch.Tensor.div_",
        "//" => "torch.Tensor.floor_divide_",
        "%" => "torch.Tensor.remainder_",
        "**" => "torch.Tensor.pow_",
        "&" => "torch.Tensor.bitwise_and_",
        "|" => "torch.Tensor.bitwise_or_",
        "^" => "torch.Tensor.bitwise_xor_",
        other => return Err(format!("`{other}=` is not understood")),
    })
}
