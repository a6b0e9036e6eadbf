//! The functions, methods and operators on tensors that Dynamo records before ATen is reached.

use super::value::{Call, Stop, Translated, Value, is_listed, out_of_place};
use super::{Translator, subscript};
use crate::import::torch::program::Argument;
use crate::ir::DType;

/// These take the arguments of the ATen operator of the same name.
const AS_IN_ATEN: &str = "abs add addmm amax amin bitwise_and bitwise_or bitwise_xor bmm cat chunk \
    clamp clone contiguous copy cos detach div eq exp flatten floor_divide ge gelu gt layer_norm \
    le lerp linear log log_softmax lt masked_fill matmul mean mm mul narrow ne neg pow relu \
    remainder rms_norm rsqrt sigmoid silu sin softmax split sqrt square squeeze stack sub sum t \
    tanh transpose type_as unsqueeze where";

/// These take a list, or its items one by one.
const TAKE_SIZES: &str = "expand permute repeat reshape view";

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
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
        ("xor", _) => ("bitwise_xor", "default"),
        ("invert", _) => ("bitwise_not", "default"),
        ("getitem", [x, index]) => return subscript::get(t, x, index).map_err(unknown),
        ("setitem", [x, index, value]) => return subscript::set(t, x, index, value),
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

/// An argument that ATen's operator does not take may ask for anything.
fn unknown(stop: Stop) -> Stop {
    if let Stop::Unsupported = stop { Stop::Unknown } else { stop }
}
