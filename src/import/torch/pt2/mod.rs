//! Reads the archives that `torch.export.save` writes. Knows nothing of what the operators mean.

mod archive;
mod schema;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use itertools::Itertools;

use self::archive::Archive;
use super::fx::parse_size;
use super::program::{
    Argument, Body, GETITEM, Layout, Recorded, Selection, Statement, Stored, TorchGraph,
    source_line,
};
use crate::diagnostic::{Error, Result};
use crate::format::limits::check_nodes;
use crate::format::text::is_name;
use crate::import::sizes::{Sizes, Values};
use crate::ir::{Int, TensorType};

pub(crate) fn read(file: &str, bytes: &[u8], selection: &Selection) -> Result<TorchGraph> {
    program(file, bytes, selection).map_err(|why| Error::new(format!("{file}: {why}")))
}

fn program(file: &str, bytes: &[u8], selection: &Selection) -> Result<TorchGraph, String> {
    let (mut archive, json) = Archive::open(bytes)?;
    check_nodes(String::from_utf8_lossy(&json).matches("\"target\":").count())?;
    let major = archive::parse::<schema::Versioned>("model.json", &json)?.schema_version.major;
    if major != schema::MAJOR_VERSION {
        let known = schema::MAJOR_VERSION;
        return Err(format!("the archive has version {major} of the export schema, not {known}"));
    }
    let module = archive::parse::<schema::Model>("model.json", &json)?.graph_module;
    let sizes = &input_sizes(&module.graph, selection)?;
    let mut program = TorchGraph {
        file: file.into(),
        body: body(&module.graph, sizes)?,
        stored: BTreeMap::new(),
        assumptions: sizes.assumptions.clone(),
        guesses: sizes.guesses.clone(),
    };
    let mut inputs = HashMap::new();
    for (input, spec) in module.graph.inputs.iter().zip(&module.signature.input_specs) {
        let Argument::Variable(name) = argument(input, sizes)? else { continue };
        let Some((kind, spec)) = spec.iter().next() else { continue };
        inputs.insert(spec.owner.clone().unwrap_or(name.clone()), name.clone());
        let Some(owner) = &spec.owner else { continue };
        let Recorded::Tensor(layout) = recorded(&module.graph, &name, sizes) else { continue };
        if let Some(bytes) = archive.tensor(owner, &layout.ty)? {
            program.stored.insert(name, Stored { bytes, is_constant: kind == "tensor_constant" });
        } else {
            let assumption = "tensors that an archive holds without plain data are inputs";
            program.assumptions.push(assumption.to_owned());
        }
    }
    write_back(&mut program.body, &module.signature, &inputs)?;
    Ok(program)
}

/// An archive gives, with each symbolic size, the value that it had in the example inputs.
fn input_sizes(graph: &schema::Graph, selection: &Selection) -> Result<Sizes, String> {
    let none = Sizes::default();
    let names = graph.inputs.iter().filter_map(|input| match argument(input, &none) {
        Ok(Argument::Variable(name)) => Some(name),
        _ => None,
    });
    let shapes = names.clone().filter_map(|name| graph.tensor_values.get(&name));
    let shapes = shapes.flat_map(|meta| &meta.sizes).collect_vec();
    let integers = names.filter_map(|name| graph.sym_int_values.get(&name)).collect_vec();
    let mut hints = Values::new();
    let [shapes, integers] = [shapes, integers].map(|sizes| {
        let texts = sizes.into_iter().filter_map(|size| {
            let schema::SymInt::Expression { expr_str, hint } = size else { return None };
            let name = expr_str.strip_prefix("Symbol('").and_then(|rest| rest.split('\'').next());
            hints.extend(name.map(str::to_owned).zip(hint.as_ref().and_then(|hint| hint.as_int)));
            Some(expr_str.as_str())
        });
        texts.collect_vec()
    });
    Sizes::new(selection, &hints, &shapes, &integers)
}

/// A functionalized program returns the new values of what it mutates; this makes them writes.
fn write_back(
    body: &mut Body,
    signature: &schema::Signature,
    inputs: &HashMap<Arc<str>, Arc<str>>,
) -> Result<(), String> {
    if signature.output_specs.len() != body.outputs.len() {
        return Err("the signature does not list the graph's outputs".to_owned());
    }
    let mut writes = vec![];
    let specs = signature.output_specs.iter().flatten();
    for (output, (kind, spec)) in std::mem::take(&mut body.outputs).into_iter().zip(specs) {
        if kind.ends_with("_mutation") {
            let input = spec.owner.as_ref().and_then(|owner| inputs.get(owner));
            let input = input.ok_or("the signature says that an unknown input is mutated")?;
            // The new value may be another input, which an earlier write would change.
            let value: Arc<str> = format!("{input}_updated").into();
            body.statements.push(Statement::new(value.clone(), "aten.clone", vec![output]));
            let arguments = [input.clone(), value].map(Argument::Variable).to_vec();
            writes.push(Statement::new(format!("{input}_copy").into(), "aten.copy_", arguments));
        } else if kind != "token" {
            body.outputs.push(output);
        }
    }
    body.statements.extend(writes);
    Ok(())
}

fn body(graph: &schema::Graph, sizes: &Sizes) -> Result<Body, String> {
    let mut body = Body::default();
    for input in &graph.inputs {
        // An input that export specialized to a constant has no uses.
        if let Argument::Variable(name) = argument(input, sizes)? {
            body.inputs.push((name.clone(), recorded(graph, &name, sizes)));
        }
    }
    for (index, node) in graph.nodes.iter().enumerate() {
        let name = node.name.clone().unwrap_or_else(|| format!("node{index}").into());
        let (call, result) =
            call(node, &name, sizes).map_err(|why| format!("node `{name}`: {why}"))?;
        bind(graph, call, &result, sizes, &mut body.statements);
    }
    body.outputs = graph.outputs.iter().map(|given| argument(given, sizes)).try_collect()?;
    body.measured()
}

/// The statement of a node, and the variables that its results are assigned to.
fn call(node: &schema::Node, name: &str, sizes: &Sizes) -> Result<(Statement, Argument), String> {
    let mut call = Statement::new(name.into(), &node.target, vec![]);
    call.source = node.metadata.stack_trace.as_deref().and_then(traced_from);
    for input in &node.inputs {
        match argument(&input.arg, sizes)? {
            value if input.is_positional() => call.arguments.push(value),
            value if is_name(&input.name) => call.keywords.push((input.name.clone(), value)),
            _ => return Err(format!("`{}` is no name for an argument", input.name)),
        }
    }
    let outputs: Vec<Argument> =
        node.outputs.iter().map(|given| argument(given, sizes)).try_collect()?;
    let result = match outputs.into_iter().exactly_one() {
        Ok(only @ Argument::Variable(_)) if node.is_hop_single_tensor_return == Some(false) => {
            Argument::List(vec![only])
        }
        Ok(only) => only,
        Err(all) => Argument::List(all.collect()),
    };
    Ok((call, result))
}

/// Appends the call, and a `getitem` for each result if it has several.
fn bind(
    graph: &schema::Graph,
    mut call: Statement,
    result: &Argument,
    sizes: &Sizes,
    to: &mut Vec<Statement>,
) {
    if let Argument::Variable(name) = result {
        (call.name, call.recorded) = (name.clone(), recorded(graph, name, sizes));
    }
    let (whole, source) = (call.name.clone(), call.source.clone());
    to.push(call);
    let Argument::List(items) = result else { return };
    for (index, item) in items.iter().enumerate() {
        let arguments = vec![Argument::Variable(whole.clone()), Argument::Int(index as i64)];
        let getitem = Statement::new(format!("{whole}_item{index}").into(), GETITEM, arguments);
        bind(graph, Statement { source: source.clone(), ..getitem }, item, sizes, to);
    }
}

fn recorded(graph: &schema::Graph, name: &str, sizes: &Sizes) -> Recorded {
    let size = |value: &schema::SymInt| match value {
        schema::SymInt::Int(value) => Int::Const(*value),
        schema::SymInt::Expression { expr_str, .. } => parse_size(expr_str, sizes),
    };
    if let Some(value) = graph.sym_int_values.get(name) {
        return Recorded::Integer(size(value));
    }
    let Some(meta) = graph.tensor_values.get(name).filter(|meta| meta.layout == schema::STRIDED)
    else {
        return Recorded::Foreign;
    };
    let shape = meta.sizes.iter().map(size);
    let Some(dtype) = schema::dtype(meta.dtype) else {
        let name = schema::foreign_dtype(meta.dtype).unwrap_or_default();
        return Recorded::unusual(name.trim_start_matches("torch."), shape.collect());
    };
    let ty = TensorType::new(dtype, shape);
    let strides =
        (meta.strides.len() == ty.ndim()).then(|| meta.strides.iter().map(size).collect());
    Recorded::Tensor(Arc::new(Layout { ty, strides, device: Some(meta.device.kind.clone()) }))
}

fn argument(given: &schema::Argument, sizes: &Sizes) -> Result<Argument, String> {
    use schema::Argument::*;
    let global = |what: &str, number: &u8, name: Option<&str>| {
        name.map(|name| Argument::Global(name.into())).ok_or(format!("unknown {what} {number}"))
    };
    Ok(match given {
        AsNone(_) => Argument::None,
        AsBool(value) => Argument::Bool(*value),
        AsInt(value) => Argument::Int(*value),
        AsFloat(value) => float(value)?,
        AsString(text) => Argument::Text(text.clone()),
        AsName(name) | AsTensor(schema::Named { name }) => Argument::Variable(name.clone()),
        AsSymInt(inner) => argument(inner, sizes)?,
        AsSymInts(items) => {
            Argument::List(items.iter().map(|given| argument(given, sizes)).try_collect()?)
        }
        AsTensors(items) => Argument::List(items.iter().map(item).collect()),
        AsFloats(values) => Argument::List(values.iter().map(float).try_collect()?),
        AsFloatLists(lists) => {
            let list = |values: &Vec<_>| values.iter().map(float).try_collect().map(Argument::List);
            Argument::List(lists.iter().map(list).try_collect()?)
        }
        AsComplex(_) => return Err("graphs have no complex numbers".to_owned()),
        AsStringToArgument(entries) => {
            let entry = |(key, value): (&Arc<str>, _)| {
                argument(value, sizes).map(|value| (Argument::Text(key.clone()), value))
            };
            Argument::Dict(entries.iter().map(entry).try_collect()?)
        }
        AsScalarType(number) => match schema::dtype(*number) {
            Some(dtype) => Argument::DType(dtype),
            None => global("dtype", number, schema::foreign_dtype(*number))?,
        },
        AsMemoryFormat(n) => global("memory format", n, schema::memory_format(*n))?,
        AsLayout(number) => global("layout", number, schema::layout(*number))?,
        AsDevice(device) => Argument::Device(device.kind.clone()),
        AsOperator(name) => Argument::Global(name.clone()),
        AsGraph { graph } => Argument::Subgraph(Arc::new(body(graph, sizes)?)),
    })
}

fn item(given: &schema::Item) -> Argument {
    match given {
        schema::Item::Bool(value) => Argument::Bool(*value),
        schema::Item::Int(value) => Argument::Int(*value),
        schema::Item::Text(text) => Argument::Text(text.clone()),
        schema::Item::List(items) => Argument::List(items.iter().map(item).collect()),
        schema::Item::Named(named) => Argument::Variable(named.name.clone()),
    }
}

fn float(given: &schema::Float) -> Result<Argument, String> {
    match given {
        schema::Float::Finite(value) => Ok(Argument::Float(*value)),
        schema::Float::Word(word) => {
            word.parse().map(Argument::Float).map_err(|_| format!("`{word}` is no number"))
        }
    }
}

/// The innermost frame of a Python traceback that is not in a library.
fn traced_from(stack_trace: &str) -> Option<Arc<str>> {
    let frames = stack_trace.lines().rev().filter_map(|line| {
        let (path, rest) = line.trim_start().strip_prefix("File \"")?.split_once("\", line ")?;
        Some((path.contains("-packages/"), source_line(path, rest.split(',').next()?)?))
    });
    frames.min_by_key(|&(in_library, _)| in_library).map(|(_, place)| place)
}
