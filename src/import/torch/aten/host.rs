//! What runs on the host: integers, assertions and picking one of several results.

use super::Translator;
use super::build::ZERO;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::import::torch::program::Recorded;
use crate::ir::{Int, Op};

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    match call.name {
        "item" | "_local_scalar_dense" => {
            let x = t.read(&call.bind(["self"])?[0])?;
            supported(t.b.dtype(x)?.is_integer())?;
            let symbol = match call.recorded {
                Recorded::Integer(Int::Symbolic(recorded)) => recorded.to_string(),
                _ => String::new(),
            };
            // PyTorch replaces a symbol with what its assertions say that it equals.
            let usable = symbol.starts_with('u') && symbol.chars().all(char::is_alphanumeric);
            let symbol = if usable && t.symbols.insert(symbol.clone()) {
                symbol
            } else {
                format!("item{}", t.b.events.len())
            };
            t.b.add(Op::Item, &[x], &[("symbol", symbol.as_str().into())])?;
            Ok(Value::Int(Int::symbol(&symbol)))
        }
        "sym_size" => {
            let [x, dim] = call.bind(["self", "dim"])?;
            let shape = t.type_of(&x)?.shape;
            shape.get(dim.dim(shape.len())?).cloned().map(Value::Int).ok_or(Stop::Unsupported)
        }
        "sym_numel" => Ok(Value::Int(t.type_of(&call.bind(["self"])?[0])?.numel())),
        "_assert_scalar"
        | "_assert_tensor_metadata"
        | "_assert_async"
        | "sym_constrain_range"
        | "sym_constrain_range_for_size" => Ok(Value::None),
        _ => Err(Stop::Unknown),
    }
}

/// Functions of Python's `operator` and of `torch` itself.
pub(super) fn translate_python(call: &Call) -> Translated<Value> {
    if call.namespace == "profiler" || call.name == "_set_grad_enabled" {
        return Ok(Value::None);
    }
    if let ("getitem", [Value::List(items), index]) = (call.name, &*call.arguments) {
        let missing = || format!("there are only {} results", items.len());
        return Ok(index
            .dim(items.len())
            .ok()
            .and_then(|i| items.get(i))
            .ok_or_else(missing)?
            .clone());
    }
    let operands = call.values().map(|value| value.ints().map_err(|_| Stop::Unknown));
    let operands = operands.collect::<Translated<Vec<_>>>()?.concat();
    Ok(Value::Int(match (call.name, &*operands) {
        ("add" | "sym_sum", terms) => Int::total(terms),
        ("sub", [a, b]) => a - b,
        ("mul", [a, b]) => a * b,
        ("neg", [a]) => &ZERO - a,
        ("floordiv", [a, b]) => a.floor_div(b),
        ("mod", [a, b]) => a.modulo(b),
        ("sym_max", [a, b]) => a.larger(b),
        ("sym_min", [a, b]) => a.smaller(b),
        _ => return Err(Stop::Unknown),
    }))
}
