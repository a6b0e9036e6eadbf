//! What the Python package asks about declared operators.

use serde_json::{Value, json};

use super::{Optimizer, Program};
use crate::diagnostic::{Error, Result};
use crate::dsl::{Declaration, PARAMETER_KINDS, Parameter};
use crate::ir::{Attr, Type};

/// Each declared operator by its PyTorch name, as JSON.
pub fn declarations(optimizer: &Optimizer) -> String {
    let all = optimizer.rules.operators().map(|declaration| {
        let Declaration { name, target, returns, purity, numerics, .. } = &**declaration;
        let described = json!({
            "name": name,
            "parameters": Vec::from_iter(declaration.parameters.iter().map(parameter)),
            "returns": returns,
            "purity": purity.name(),
            "numerics": numerics.name(),
            "is_defined": declaration.definition.is_some(),
            "communicates": declaration.communicates,
            "knows_ranks": declaration.knows_ranks,
        });
        (target.clone(), described)
    });
    Value::Object(all.collect()).to_string()
}

fn parameter(parameter: &Parameter) -> Value {
    let kind = PARAMETER_KINDS.iter().find(|(_, kind)| *kind == parameter.kind);
    let kind = kind.filter(|_| parameter.kind.is_some() || parameter.is_written);
    json!({ "name": parameter.name, "kind": kind.map_or("tensor", |(name, _)| name) })
}

/// What the declaration says of the call that is the last node of `program`. The JSON has the type
/// of each result on `rank`, and each property with its dimensions. The program computes the
/// results by the definition, if there is one.
pub fn claims(
    optimizer: &Optimizer,
    program: &Program,
    rank: usize,
) -> Result<(String, Option<Program>)> {
    let (rules, graph) = (&optimizer.rules, &program.graph);
    let call = graph.nodes().next_back().map(|(_, node)| node);
    let found = call.and_then(|call| rules.declaration_of(call).zip(Some(call)));
    let (declaration, call) =
        found.ok_or_else(|| Error::new("the graph ends in no declared call"))?;
    let (alone, dims) = declaration.alone(graph, call).map_err(|why| {
        Error::new(format!("the example does not fit operator `{}`: {why}", declaration.name))
    })?;
    let types = alone.outputs.iter().map(|&id| match &alone[id].ty {
        Type::Tensor(ty) => json!([ty.dtype.name(), ty.shape_at(rank)]),
        _ => Value::Null,
    });
    let properties = declaration.properties.iter().zip(dims).map(|(property, dims)| {
        let name = |&slot: &usize| &declaration.parameters[slot].name;
        let dims = dims.as_ref().and_then(Attr::as_list).unwrap_or_default().iter();
        json!({
            "text": property.text,
            "is_linear": property.dims.is_none(),
            "operand": name(&property.operand),
            "partners": Vec::from_iter(property.partners.iter().map(name)),
            "dims": Vec::from_iter(dims.filter_map(|dim| dim.as_int()?.as_const())),
        })
    });
    let claims =
        json!({ "types": Vec::from_iter(types), "properties": Vec::from_iter(properties) });
    let defined = declaration.definition.as_ref().map(|_| rules.expand_operators(&alone));
    Ok((claims.to_string(), defined.transpose()?.map(Program::new)))
}
