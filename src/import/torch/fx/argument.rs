//! Converts parsed Python expressions to calls and their arguments.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use super::expression::Expression;
use crate::import::torch::program::{Argument, Body, GETITEM, Recorded, Statement};
use crate::ir::DType;

/// Maps the module's non-tensor attributes, and the variables that alias them, to their values.
pub(super) type Attributes = HashMap<String, Argument>;

/// A call of `a.b` is a method call on a variable, unless `a` is one of these modules.
const MODULES: &[&str] = &["torch", "math", "operator", "_operator", "self", "aten", "prims"];

/// The statement `name = value`.
pub(super) fn statement(
    name: Arc<str>,
    value: Expression,
    attributes: &Attributes,
) -> Result<Statement, String> {
    let variable = |name: &str| Argument::Variable(name.into());
    let (target, arguments) = match value {
        Expression::Call(target, arguments) => (target, arguments),
        Expression::Path(path) => {
            let (target, arguments) = match path.split_once('.') {
                None => (GETITEM, vec![Argument::List(vec![variable(path)]), Argument::Int(0)]),
                Some((x, "T")) => ("aten.numpy_T", vec![variable(x)]),
                Some((x, "mT")) => ("aten.mT", vec![variable(x)]),
                Some((x, "data")) => ("aten.detach", vec![variable(x)]),
                _ => return Err("expected a call of an operator".to_owned()),
            };
            return Ok(Statement::new(name, target, arguments));
        }
        _ => return Err("expected a call of an operator".to_owned()),
    };
    let mut statement = match target.split_once('.') {
        Some((x, method)) if !MODULES.contains(&x) && !method.contains('.') => {
            Statement::new(name, &format!("torch.Tensor.{method}"), vec![variable(x)])
        }
        _ => Statement::new(name, target, Vec::with_capacity(arguments.len())),
    };
    for (keyword, value) in arguments {
        let value = argument(value, attributes)?;
        match keyword {
            Some(keyword) => statement.keywords.push((keyword.into(), value)),
            None => statement.arguments.push(value),
        }
    }
    Ok(statement)
}

pub(super) fn argument(
    expression: Expression,
    attributes: &Attributes,
) -> Result<Argument, String> {
    let inner = |item| argument(item, attributes);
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
        Expression::Path(path) => match (attributes.get(path), dtype(path)) {
            (Some(attribute), _) => attribute.clone(),
            (_, Some(dtype)) => Argument::DType(dtype),
            _ if path.contains('.') || path == "Ellipsis" => Argument::Global(path.into()),
            _ => Argument::Variable(path.into()),
        },
        Expression::Call("slice", bounds) => {
            Argument::Slice(bounds.into_iter().map(|(_, bound)| inner(bound)).try_collect()?)
        }
        Expression::Call(function, arguments) => match (function, arguments.into_iter().next()) {
            ("device" | "torch.device", Some((_, Expression::Text(device)))) => {
                Argument::Device(device.split(':').next().unwrap_or_default().into())
            }
            ("_operator.neg", Some((_, Expression::Path("inf")))) => {
                Argument::Float(f64::NEG_INFINITY)
            }
            ("torch.Size" | "pytree.tree_unflatten", Some((_, items))) => inner(items)?,
            _ => return Err(format!("a call of `{function}` cannot be an argument")),
        },
    })
}

pub(super) fn dtype(path: &str) -> Option<DType> {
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

/// Older dumps give no type for a constant, only for the copy that follows its fetch.
pub(super) fn type_constants(body: &mut Body) {
    let copies = body.statements.iter().tuple_windows().filter_map(|(fetch, copy)| {
        let ([Argument::Variable(input)], [Argument::Variable(copied)]) =
            (&*fetch.arguments, &*copy.arguments)
        else {
            return None;
        };
        let is_copy = copy.target.starts_with("aten.lift_fresh") && *copied == fetch.name;
        (is_copy && &*fetch.target == "aten.alias").then_some((input, copy.recorded.layout()?))
    });
    let layouts: HashMap<_, _> = copies.collect();
    for (name, recorded) in &mut body.inputs {
        if let (Recorded::Foreign, Some(&layout)) = (&recorded, layouts.get(name)) {
            *recorded = Recorded::Tensor(layout.clone());
        }
    }
}
