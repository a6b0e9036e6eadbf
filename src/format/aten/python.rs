//! The functions, methods and operators on tensors that Dynamo records before ATen is reached.

use super::Translator;
use super::value::{Call, Outcome, Stop, Value, is_listed, out_of_place};
use crate::format::program::Argument;
use crate::ir::DType;

/// These take the arguments of the ATen operator of the same name.
const AS_IN_ATEN: &str = "abs add addmm amax amin bmm cat chunk clamp clone contiguous copy cos \
    detach div eq exp flatten ge gelu gt layer_norm le lerp linear log log_softmax lt masked_fill \
    matmul mean mm mul narrow ne neg pow relu rms_norm rsqrt sigmoid silu sin softmax split sqrt \
    square squeeze stack sub sum t tanh transpose type_as unsqueeze where";

/// These take a list, or its items one by one.
const TAKE_SIZES: &str = "expand permute repeat reshape view";

pub(super) fn translate(t: &mut Translator, call: &Call) -> Outcome<Value> {
    let mut call = Call { namespace: "aten", ..call.clone() };
    call.keywords
        .retain(|(name, value)| *name != "inplace" || !matches!(value, Value::Bool(false)));
    let is_function = call.overload == "function";
    let dtype = |dtype| Value::Constant(Argument::DType(dtype));
    let cast = match call.name {
        "float" => Some(DType::F32),
        "double" => Some(DType::F64),
        "half" => Some(DType::F16),
        "bfloat16" => Some(DType::BF16),
        "long" => Some(DType::I64),
        _ => None,
    };
    call.arguments.extend(cast.map(dtype));
    (call.name, call.overload) = match (call.name, &*call.arguments) {
        (name, [_, Value::Constant(Argument::DType(_))]) if name == "to" || cast.is_some() => {
            ("to", "dtype")
        }
        ("truediv", _) => ("div", "default"),
        ("floordiv", _) => ("floor_divide", "default"),
        ("mod", _) => ("remainder", "default"),
        ("and_", _) => ("bitwise_and", "default"),
        ("or_", _) => ("bitwise_or", "default"),
        ("getitem", [x, index]) => return indexed(t, x, index).map_err(unknown),
        (name, [x, sizes @ ..]) if is_listed(TAKE_SIZES, name) => {
            if let [Value::Int(_), ..] = sizes {
                call.arguments = vec![x.clone(), Value::list(sizes.to_vec())];
            }
            (name, "default")
        }
        // `x.where(condition, y)` has its operands in another order.
        ("where", _) if !is_function => return Err(Stop::Unknown),
        (name, _) if is_listed(AS_IN_ATEN, out_of_place(name).unwrap_or(name)) => (name, "default"),
        _ => return Err(Stop::Unknown),
    };
    t.call(&call).map_err(unknown)
}

/// `x[index]`, for integers, slices, `None` and `...`.
fn indexed(t: &mut Translator, x: &Value, index: &Value) -> Outcome<Value> {
    let items = index.items().unwrap_or(std::slice::from_ref(index));
    let named = items.iter().filter(|item| matches!(item, Value::Int(_) | Value::Slice(_))).count();
    let skipped = t.type_of(x)?.ndim().checked_sub(named).ok_or(Stop::Unknown)?;
    let (mut view, mut dim) = (t.aten("alias", [x.clone()])?, 0);
    for item in items {
        let at = Value::from(dim as i64);
        (view, dim) = match item {
            Value::Int(_) => (t.aten("select", [view, at, item.clone()])?, dim),
            Value::None => (t.aten("unsqueeze", [view, at])?, dim + 1),
            Value::Slice(bounds) => {
                let [start, stop, step] = bounds.to_vec().try_into().map_err(|_| Stop::Unknown)?;
                (t.aten("slice", [view, at, start, stop, step])?, dim + 1)
            }
            Value::Constant(Argument::Global(name)) if &**name == "Ellipsis" => {
                (view, dim + skipped)
            }
            _ => return Err(Stop::Unknown),
        };
    }
    Ok(view)
}

/// An argument that ATen's operator does not take may ask for anything.
fn unknown(stop: Stop) -> Stop {
    if let Stop::Unsupported = stop { Stop::Unknown } else { stop }
}
