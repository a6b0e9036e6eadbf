//! Translates one rank's ATen program to the canonical operators. Knows nothing of file formats or
//! of the other ranks, and only respells: every algebraic identity is a rule.
//!
//! Each family of operators has a module with one `match` on the operator's name. What no family
//! understands becomes an opaque `call`.

mod activation;
mod attention;
mod body;
mod build;
mod channel_norm;
mod checked;
mod collective;
mod complex;
mod composite;
mod dispatch;
mod einsum;
mod factory;
mod formula;
mod gradient;
mod host;
mod index;
mod layout;
mod loss;
mod memory;
mod messages;
mod network;
mod opaque;
mod original;
mod pointwise;
mod product;
mod promote;
mod purity;
mod python;
mod reduction;
mod shape;
mod signs;
mod subscript;
mod symmetric;
mod unsynchronised;
mod untyped;
mod value;
mod view;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use self::build::Builder;
pub(crate) use self::collective::groups_called;
use self::memory::{Memory, View};
use self::messages::Underway;
pub(crate) use self::opaque::with_calls_recognized;
pub(crate) use self::original::{Translation, without_reshapes};
use self::signs::Signs;
use self::untyped::Hidden;
use self::value::{Stop, Translated, Value, supported};
use super::messages::Round;
use super::program::{Recorded, TorchGraph};
use crate::diagnostic::{Error, Result};
use crate::import::job::Job;
use crate::import::trace::Trace;
use crate::ir::{Attr, Group, NodeId, Op, TensorType, Type};

/// `rounds` says which of the program's sends and receives make up each permute.
pub(crate) fn translate(
    program: &TorchGraph,
    rank: usize,
    job: &Job,
    rounds: &[Round],
) -> Result<Trace> {
    let mut translator = Translator::new(job, rank, &program.file);
    translator.rounds = rounds.iter().map(Underway::new).collect();
    translator.assumptions.clone_from(&program.assumptions);
    translator.assumptions.extend(unsynchronised::warning(&program.body));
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
    let Translator { b: Builder { mut steps, events, waits, .. }, assumptions, .. } = translator;
    original::forget_weaker_sorts(&mut steps);
    let (file, stored) = (program.file.clone(), program.stored.clone());
    Ok(Trace { rank, file, steps, inputs, outputs, events, waits, stored, assumptions })
}

struct Translator<'a> {
    job: &'a Job,
    rank: usize,
    file: &'a str,
    b: Builder,
    memory: Memory,
    signs: Signs,
    /// A group of each size that occurs, which stands in for a named one while types are checked.
    worlds: HashMap<usize, Group>,
    /// The steps whose names were made up, and give way to one of PyTorch's.
    provisional: FxHashSet<NodeId>,
    /// The symbols that `item` steps define.
    symbols: HashSet<String>,
    hidden: HashMap<NodeId, Hidden>,
    /// The variables that some statement or output reads.
    read: HashSet<Arc<str>>,
    rounds: Vec<Underway<'a>>,
    assumptions: Vec<String>,
}

impl<'a> Translator<'a> {
    fn new(job: &'a Job, rank: usize, file: &'a str) -> Self {
        Self {
            job,
            rank,
            file,
            b: Builder::default(),
            memory: Memory::default(),
            signs: Signs::default(),
            worlds: HashMap::new(),
            provisional: FxHashSet::default(),
            symbols: HashSet::new(),
            hidden: HashMap::new(),
            read: HashSet::new(),
            rounds: vec![],
            assumptions: vec![],
        }
    }

    /// The input's step, the tensor that covers its storage, and its value in the program.
    fn input(
        &mut self,
        name: &str,
        recorded: &Recorded,
    ) -> Translated<(NodeId, memory::Tensor, Value)> {
        if let Recorded::Nothing = recorded {
            return Err("the file does not give its type".to_owned().into());
        }
        let attrs = [("name", name.into()), ("result", Attr::Type(recorded_type(recorded)))];
        let id = self.b.add(Op::Input, &[], &attrs)?;
        self.b.steps[id.0].name = name.into();
        let whole = self.memory.allocate(id);
        let value = match recorded {
            Recorded::Integer(size) if size.same_as(size) => Value::Int(size.clone()),
            Recorded::Complex(_) => self.as_pairs(whole)?,
            _ => self.view(&Value::Tensor(whole), View::Same)?,
        };
        self.check(&value, recorded)?;
        Ok((id, whole, value))
    }

    fn output(&mut self, value: &Value, outputs: &mut Vec<NodeId>) -> Translated<()> {
        match value {
            Value::None => {}
            Value::List(items) => items.iter().try_for_each(|item| self.output(item, outputs))?,
            Value::Tensor(tensor) => outputs.push(self.memory.read(&mut self.b, *tensor)?),
            Value::Complex(_) => self.for_pytorch(value).and_then(|x| self.output(&x, outputs))?,
            Value::Int(value) => outputs.push(self.b.literal(value.clone())?),
            _ => outputs.push(self.b.literal(value.float()?)?),
        }
        Ok(())
    }

    /// Writes `value` to `target`, converted to its dtype, and returns `target`.
    fn store(&mut self, target: &Value, value: &Value) -> Translated<Value> {
        if let (Value::List(targets), Value::List(values)) = (target, value) {
            targets
                .iter()
                .zip(&**values)
                .try_for_each(|(t, value)| self.store(t, value).map(drop))?;
            return Ok(target.clone());
        }
        if let (Value::Complex(pairs), Value::Complex(value)) = (target, value) {
            return self
                .store(&Value::Tensor(*pairs), &Value::Tensor(*value))
                .map(|_| target.clone());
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
    fn check(&mut self, value: &Value, recorded: &Recorded) -> Translated<()> {
        self.note_hidden(value, recorded);
        if let (Value::Complex(pairs), Recorded::Complex(ty)) = (value, recorded) {
            let own = self.type_of(&Value::Tensor(*pairs))?;
            return supported(own.dtype == ty.dtype && !contradicts(&own, ty));
        }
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

    fn type_of(&self, value: &Value) -> Translated<TensorType> {
        self.b.ty(self.memory.model(value.tensor()?))
    }

    /// The present value of a tensor whose type is known.
    fn read(&mut self, value: &Value) -> Translated<NodeId> {
        self.type_of(value)?;
        self.memory.read(&mut self.b, value.tensor()?)
    }

    /// A tensor with memory of its own.
    fn fresh(&mut self, value: NodeId) -> Value {
        Value::Tensor(self.memory.allocate(value))
    }

    fn view(&mut self, of: &Value, view: View) -> Translated<Value> {
        self.memory.view(&mut self.b, of.tensor()?, view).map(Value::Tensor)
    }
}

fn contradicts(a: &TensorType, b: &TensorType) -> bool {
    a.ndim() != b.ndim() || a.shape.iter().zip(&*b.shape).any(|(a, b)| a.differs_from(b))
}

fn recorded_type(recorded: &Recorded) -> Type {
    match recorded {
        Recorded::Tensor(layout) => layout.ty.clone().into(),
        Recorded::Complex(pairs) => pairs.clone().into(),
        Recorded::Integer(size) if size.same_as(size) => Type::Integer,
        _ => Type::Unknown,
    }
}
