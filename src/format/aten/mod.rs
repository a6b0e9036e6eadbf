//! Translates one rank's ATen program to the canonical operators. Knows nothing of file formats or
//! of the other ranks, and only respells: every algebraic identity is a rule.
//!
//! Each family of operators has a module with one `match` on the operator's name. What no family
//! understands becomes an opaque `call`.

mod activation;
mod build;
mod collective;
mod composite;
mod factory;
mod host;
mod index;
mod layout;
mod memory;
mod network;
mod opaque;
mod pointwise;
mod product;
mod promote;
mod purity;
mod python;
mod reduction;
mod shape;
mod symmetric;
mod unsynchronised;
mod untyped;
mod value;
mod view;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;

use self::build::Builder;
pub(super) use self::collective::groups_called;
use self::memory::{Memory, View};
use self::untyped::Hidden;
use self::value::{Call, Outcome, Stop, Value, out_of_place, split_target, supported};
use super::job::Job;
use super::limits::check_nodes;
use super::program::{Argument, Body, Program, Recorded, Statement};
use super::trace::Trace;
use crate::diagnostic::{Error, Result};
use crate::ir::{Attr, Group, NodeId, Op, TensorType, Type};

type Family = fn(&mut Translator, &Call) -> Outcome<Value>;

const ATEN_FAMILIES: &[Family] = &[
    view::translate,
    pointwise::translate,
    product::translate,
    reduction::translate,
    layout::translate,
    activation::translate,
    factory::translate,
    index::translate,
    network::translate,
    host::translate,
    composite::translate,
];

pub(super) fn translate(program: &Program, rank: usize, job: &Job) -> Result<Trace> {
    let mut translator = Translator {
        job,
        rank,
        file: &program.file,
        b: Builder::default(),
        memory: Memory::default(),
        worlds: HashMap::new(),
        provisional: HashSet::new(),
        symbols: HashSet::new(),
        hidden: HashMap::new(),
        statements: 0,
        assumptions: [&program.assumptions[..], &unsynchronised::warnings(&program.body)].concat(),
    };
    let refuse = |place: &str, stop: Stop| {
        let why = if let Stop::Invalid(why) = stop { why } else { "it is no tensor".to_owned() };
        Error::new(format!("{}: {place}: {why}", program.file))
    };
    let (mut inputs, mut arguments) = (vec![], vec![]);
    for (name, recorded) in &program.body.inputs {
        let input = translator.input(name, recorded);
        let (id, whole, value) = input.map_err(|stop| refuse(&format!("input `{name}`"), stop))?;
        inputs.push((name, id, whole));
        arguments.push(value);
    }
    let results = translator.run(&program.body, arguments)?;
    let mut outputs = vec![];
    for (index, result) in results.iter().enumerate() {
        translator
            .output(result, &mut outputs)
            .map_err(|s| refuse(&format!("output {index}"), s))?;
    }
    let inputs = inputs.into_iter().map(|(name, id, whole)| {
        let last = translator.memory.read(&mut translator.b, whole);
        last.map(|last| (id, last)).map_err(|stop| refuse(&format!("input `{name}`"), stop))
    });
    let inputs = inputs.try_collect()?;
    let Translator { b: Builder { steps, events, .. }, assumptions, .. } = translator;
    let (file, stored) = (program.file.clone(), program.stored.clone());
    Ok(Trace { rank, file, steps, inputs, outputs, events, stored, assumptions })
}

struct Translator<'a> {
    job: &'a Job,
    rank: usize,
    file: &'a str,
    b: Builder,
    memory: Memory,
    /// A group of each size that occurs, which stands in for a named one while types are checked.
    worlds: HashMap<usize, Group>,
    /// The steps whose names were made up, and give way to one of PyTorch's.
    provisional: HashSet<NodeId>,
    /// The symbols that `item` steps define.
    symbols: HashSet<String>,
    hidden: HashMap<NodeId, Hidden>,
    /// How many have been translated, those of a subgraph each time that it is called.
    statements: usize,
    assumptions: Vec<String>,
}

type Variables<'a> = HashMap<&'a str, Value>;

impl Translator<'_> {
    /// The input's step, the tensor that covers its storage, and its value in the program.
    fn input(
        &mut self,
        name: &str,
        recorded: &Recorded,
    ) -> Outcome<(NodeId, memory::Tensor, Value)> {
        if let Recorded::Nothing = recorded {
            return Err("the file does not give its type".to_owned().into());
        }
        let attrs = [("name", name.into()), ("result", Attr::Type(recorded_type(recorded)))];
        let id = self.b.add(Op::Input, &[], &attrs)?;
        self.b.steps[id.0].name = name.into();
        if let Recorded::Complex(ty) = recorded {
            self.hidden.insert(id, Hidden::Complex(ty.clone()));
        }
        let whole = self.memory.allocate(id);
        let value = match recorded {
            Recorded::Integer(size) if size.same_as(size) => Value::Int(size.clone()),
            _ => self.view(&Value::Tensor(whole), View::Same)?,
        };
        self.check(&value, recorded)?;
        Ok((id, whole, value))
    }

    fn output(&mut self, value: &Value, outputs: &mut Vec<NodeId>) -> Outcome<()> {
        match value {
            Value::None => {}
            Value::List(items) => items.iter().try_for_each(|item| self.output(item, outputs))?,
            Value::Tensor(tensor) => outputs.push(self.memory.read(&mut self.b, *tensor)?),
            Value::Int(value) => outputs.push(self.b.literal(value.clone())?),
            _ => outputs.push(self.b.literal(value.float()?)?),
        }
        Ok(())
    }

    /// Translates the statements of `body` and returns its outputs.
    fn run(&mut self, body: &Body, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let mut variables: Variables = body.inputs.iter().map(|i| &*i.0).zip(arguments).collect();
        let uses = opaque::Uses::of(body);
        for statement in &body.statements {
            let (file, first) = (self.file, self.b.steps.len());
            let refuse = |stop| match stop {
                Stop::Invalid(why) => statement.error(file, &why),
                _ => statement.error(file, "its arguments are not understood"),
            };
            let call = resolve_call(statement, &variables, &uses).map_err(refuse)?;
            let value = match inlined(&call) {
                Some((subgraph, arguments)) => Value::list(self.run(subgraph, arguments.to_vec())?),
                None => self.statement(statement, &call, &uses).map_err(refuse)?,
            };
            self.statements += 1;
            check_nodes(self.b.steps.len().max(self.statements))
                .map_err(|why| statement.error(file, &why))?;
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
    ) -> Outcome<Value> {
        let translated = self.call(call).and_then(|value| {
            self.check(&value, call.recorded)?;
            Ok(value)
        });
        let value = match translated {
            Err(Stop::Unknown) => self.opaque(statement, call, uses, false)?,
            Err(Stop::Unsupported) => self.opaque(statement, call, uses, true)?,
            other => return other,
        };
        if let (Value::Tensor(tensor), Some(layout)) = (&value, call.recorded.layout()) {
            self.memory.record(*tensor, layout);
        }
        Ok(value)
    }

    fn call(&mut self, call: &Call) -> Outcome<Value> {
        let families: &[Family] = match call.namespace {
            "aten" | "prims" => ATEN_FAMILIES,
            namespace if collective::NAMESPACES.contains(&namespace) => &[collective::translate],
            "_operator" | "operator" | "torch" | "profiler" => {
                return match host::translate_python(call) {
                    Err(Stop::Unknown) if call.values().any(|v| !v.tensors().is_empty()) => {
                        python::translate(self, call)
                    }
                    outcome => outcome,
                };
            }
            _ => return Err(Stop::Unknown),
        };
        if let Some(name) = call.name.strip_prefix("_foreach_") {
            return self.for_each(&Call { name, ..call.clone() });
        }
        if let Some(target) = call.keyword("out") {
            let keywords =
                call.keywords.iter().filter(|(name, _)| *name != "out").cloned().collect();
            let value = self.call(&Call { keywords, ..call.clone() })?;
            return self.store(target, &value);
        }
        if let Some(name) = out_of_place(call.name) {
            let target = call.arguments.first().or(call.keyword("self")).ok_or(Stop::Unknown)?;
            let value = self.call(&Call { name, ..call.clone() })?;
            return match name {
                "detach" => Ok(target.clone()),
                _ if view::is_view(name) => {
                    self.memory.redirect(target.tensor()?, value.tensor()?);
                    Ok(target.clone())
                }
                _ => self.store(target, &value),
            };
        }
        let mut outcomes = families.iter().map(|family| family(self, call));
        outcomes
            .find(|outcome| !matches!(outcome, Err(Stop::Unknown)))
            .unwrap_or(Err(Stop::Unknown))
    }

    /// Translates `_foreach_NAME` as `NAME` on each tensor of its lists.
    fn for_each(&mut self, call: &Call) -> Outcome<Value> {
        let count = call.values().find_map(|value| value.items().ok()).ok_or(Stop::Unknown)?.len();
        // Here one tensor holds the numbers for all the others.
        supported(!(call.name.starts_with("addc") && call.overload == "Tensor"))?;
        let name = if call.name == "norm" { "linalg_vector_norm" } else { call.name };
        // These take a dtype where the operator on one tensor takes dimensions.
        supported(!matches!(call.name, "norm" | "powsum") || call.arguments.len() <= 2)?;
        let results = (0..count).map(|index| {
            let pick = |value: &Value| match value {
                Value::List(items) => items.get(index).cloned().unwrap_or(Value::None),
                _ => value.clone(),
            };
            let arguments = call.arguments.iter().map(pick).collect();
            let keywords = call.keywords.iter().map(|(name, value)| (*name, pick(value))).collect();
            let result = self.call(&Call { name, arguments, keywords, picked: None, ..*call });
            result.map_err(
                |stop| if out_of_place(name).is_some() { stop.midway(index) } else { stop },
            )
        });
        Ok(Value::List(results.try_collect()?))
    }

    /// Writes `value` to `target`, converted to its dtype, and returns `target`.
    fn store(&mut self, target: &Value, value: &Value) -> Outcome<Value> {
        if let (Value::List(targets), Value::List(values)) = (target, value) {
            targets
                .iter()
                .zip(&**values)
                .try_for_each(|(t, value)| self.store(t, value).map(drop))?;
            return Ok(target.clone());
        }
        let ty = self.type_of(target)?;
        let value = self.read_as(value, ty.dtype)?;
        if contradicts(&self.b.ty(value)?, &ty) {
            return Err(format!("cannot write {} to {ty}", self.b.ty(value)?).into());
        }
        self.memory.write(&mut self.b, target.tensor()?, value)?;
        Ok(target.clone())
    }

    /// Compares the type of `value` with what PyTorch recorded.
    fn check(&mut self, value: &Value, recorded: &Recorded) -> Outcome<()> {
        let (Ok(inferred), Some(layout)) = (self.type_of(value), recorded.layout()) else {
            return Ok(());
        };
        if contradicts(&inferred, &layout.ty) {
            return Err(format!("it gives {inferred}, but the file says {}", layout.ty).into());
        }
        supported(inferred.dtype == layout.ty.dtype)?;
        self.memory.record(value.tensor()?, layout);
        Ok(())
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
            Value::Tensor(tensor) => Some(self.memory.model(*tensor)),
            Value::Int(_) => (first..self.b.steps.len()).last().map(NodeId),
            _ => None,
        };
        if let Some(result) = result.filter(|result| self.provisional.remove(result)) {
            self.b.steps[result.0].name = statement.name.clone();
        }
    }

    fn type_of(&self, value: &Value) -> Outcome<TensorType> {
        self.b.ty(self.memory.model(value.tensor()?))
    }

    /// The present value of a tensor whose type is known.
    fn read(&mut self, value: &Value) -> Outcome<NodeId> {
        self.type_of(value)?;
        self.memory.read(&mut self.b, value.tensor()?)
    }

    /// A tensor with memory of its own.
    fn fresh(&mut self, value: NodeId) -> Value {
        Value::Tensor(self.memory.allocate(value))
    }

    fn view(&mut self, of: &Value, view: View) -> Outcome<Value> {
        self.memory.view(&mut self.b, of.tensor()?, view).map(Value::Tensor)
    }
}

fn contradicts(a: &TensorType, b: &TensorType) -> bool {
    a.ndim() != b.ndim() || a.shape.iter().zip(&*b.shape).any(|(a, b)| a.differs_from(b))
}

fn recorded_type(recorded: &Recorded) -> Type {
    match recorded {
        Recorded::Tensor(layout) => layout.ty.clone().into(),
        Recorded::Integer(size) if size.same_as(size) => Type::Integer,
        _ => Type::Unknown,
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
) -> Outcome<Call<'a>> {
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
