//! Walks the statements of a body, and keeps its variables and their names. Knows nothing of what
//! an operator computes.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use super::value::{Call, Stop, Translated, Value, split_target};
use super::{Translator, attention, checked, opaque};
use crate::diagnostic::{Error, Result};
use crate::import::torch::program::{Argument, Body, Statement};
use crate::ir::NodeId;

type Variables<'a> = HashMap<&'a str, Value>;

impl Translator<'_> {
    /// Translates the statements of `body` and returns its outputs.
    pub(super) fn run(&mut self, body: &Body, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let mut variables: Variables = body.inputs.iter().map(|i| &*i.0).zip(arguments).collect();
        let uses = opaque::Uses::of(body);
        self.signs.learn(body);
        self.note_reads(body);
        let rejoined = checked::pairs(body, &uses);
        for (position, statement) in body.statements.iter().enumerate() {
            let (file, first) = (self.file, self.b.steps.len());
            let refuse = |stop| match stop {
                Stop::Invalid(why) => statement.error(file, &why),
                _ => statement.error(file, "its arguments are not understood"),
            };
            let mut call = resolve_call(statement, &variables, &uses).map_err(refuse)?;
            if rejoined.contains(&position) {
                if &*statement.target == checked::CHECK {
                    variables.insert(&statement.name, Value::None);
                    continue;
                }
                call.keywords.retain(|(name, _)| *name != "check_errors");
                call.keywords.push(("check_errors", Value::Bool(true)));
            }
            let value = match inlined(&call) {
                Some((subgraph, arguments)) => Value::list(self.run(subgraph, arguments.to_vec())?),
                None => self.statement(statement, &call, &uses).map_err(refuse)?,
            };
            self.name_steps(statement, first, &value);
            variables.insert(&statement.name, value);
        }
        let outputs = body.outputs.iter().map(|output| resolve(output, &variables));
        outputs.try_collect().map_err(|why| Error::new(format!("{}: an output: {why}", self.file)))
    }

    fn statement(
        &mut self,
        statement: &Statement,
        call: &Call,
        uses: &opaque::Uses,
    ) -> Translated<Value> {
        if self.job.is_live && call.namespace == "commsat_backend" {
            return self.of_backend(statement, call, uses);
        }
        if let Some(value) = self.message(statement, call)? {
            return Ok(value);
        }
        let first = self.b.steps.len();
        let translated = self.call(call).and_then(|value| {
            self.check(&value, call.recorded)?;
            self.note_original((statement, call), first, &value);
            Ok(value)
        });
        let value = match translated {
            Err(stop @ (Stop::Unknown | Stop::Unsupported)) => {
                let call = call.map(|value| self.for_pytorch(value))?;
                self.opaque(statement, &call, uses, matches!(stop, Stop::Unsupported))?
            }
            other => return self.received(other?, call, false),
        };
        let value = self.received(value, call, true)?;
        if let (Value::Tensor(tensor), Some(layout)) = (&value, call.recorded.layout()) {
            self.memory.record(*tensor, layout);
        }
        Ok(value)
    }

    fn note_reads(&mut self, body: &Body) {
        let mut counts = HashMap::<Arc<str>, isize>::new();
        let mut count = |argument: &Argument, step| {
            if let Argument::Variable(name) = argument {
                *counts.entry(name.clone()).or_default() += step;
            }
        };
        body.outputs.iter().for_each(|output| output.walk(&mut |x| count(x, 1)));
        for statement in &body.statements {
            statement.walk(&mut |x| count(x, 1));
            attention::unread(statement).for_each(|x| count(x, -1));
        }
        self.read.extend(counts.into_iter().filter(|(_, count)| *count > 0).map(|(name, _)| name));
    }

    pub(super) fn read_later(&self, variable: &str) -> bool {
        self.read.contains(variable)
    }

    /// Gives the statement's name to its result, and names after it the steps from `first` on.
    fn name_steps(&mut self, statement: &Statement, first: usize, value: &Value) {
        for (index, step) in self.b.steps.iter_mut().enumerate().skip(first) {
            if step.name.is_empty() {
                step.name =
                    format!("{}_{}", statement.name.trim_end_matches('_'), step.op.name()).into();
                (step.source, step.line) = (statement.source.clone(), statement.line);
                self.provisional.insert(NodeId(index));
            }
        }
        let result = match value {
            Value::Tensor(tensor) | Value::Complex(tensor) => Some(self.memory.model(*tensor)),
            Value::Int(_) => (first..self.b.steps.len()).last().map(NodeId),
            _ => None,
        };
        if let Some(result) = result.filter(|result| self.provisional.remove(result)) {
            self.b.steps[result.0].name = statement.name.clone();
        }
    }
}

/// The subgraph and its arguments, if the call only runs it in a mode that changes no value.
fn inlined<'a>(call: &'a Call) -> Option<(&'a Arc<Body>, &'a [Value])> {
    let (position, first_argument) = match (call.namespace, call.name) {
        ("higher_order", "wrap_with_set_grad_enabled") => (1, 2),
        ("higher_order", "wrap") => (0, 1),
        ("higher_order", "invoke_subgraph") => (0, 2),
        _ => return None,
    };
    let (subgraph, arguments) =
        (call.arguments.get(position)?, call.arguments.get(first_argument..)?);
    subgraph.subgraph().filter(|body| body.inputs.len() == arguments.len()).zip(Some(arguments))
}

fn resolve_call<'a>(
    statement: &'a Statement,
    variables: &Variables,
    uses: &'a opaque::Uses,
) -> Translated<Call<'a>> {
    let (namespace, name, overload) = split_target(&statement.target);
    let arguments = statement.arguments.iter().map(|argument| resolve(argument, variables));
    let keywords = statement.keywords.iter();
    let keywords = keywords.map(|(name, value)| resolve(value, variables).map(|v| (&**name, v)));
    let (arguments, keywords) = (arguments.try_collect()?, keywords.try_collect()?);
    let (recorded, picked) = (&statement.recorded, uses.only_picks(statement));
    Ok(Call { namespace, name, overload, arguments, keywords, recorded, picked })
}

fn resolve(argument: &Argument, variables: &Variables) -> Result<Value, String> {
    let inner = |item| resolve(item, variables);
    Ok(match argument {
        Argument::None => Value::None,
        Argument::Bool(value) => Value::Bool(*value),
        Argument::Int(value) => Value::from(*value),
        Argument::Float(value) => Value::Float(*value),
        Argument::Variable(name) => {
            variables.get(&**name).cloned().ok_or_else(|| format!("`{name}` is not defined"))?
        }
        Argument::List(items) => Value::List(items.iter().map(inner).try_collect()?),
        Argument::Slice(bounds) => Value::Slice(bounds.iter().map(inner).try_collect()?),
        Argument::Dict(entries) => {
            let entries = entries.iter().map(|(k, v)| Ok::<_, String>((inner(k)?, inner(v)?)));
            Value::Dict(entries.try_collect()?)
        }
        _ => Value::Constant(argument.clone()),
    })
}
