//! Complex tensors, as real ones with the two parts in a last dimension.

use super::Translator;
use super::build::ONE;
use super::formula::formula;
use super::memory::{Tensor, View};
use super::value::{Call, Stop, Translated, Value, is_listed, supported};
use crate::import::torch::program::{Argument, Recorded};
use crate::ir::{DType, Int, NodeId, Op};

const TWO: Int = Int::Const(2);

/// These treat each real number alike, and name no dimension.
const PARTWISE: &str = "alias clone contiguous copy detach embedding index lift_fresh neg \
    resolve_conj resolve_neg zeros_like _assert_tensor_metadata _wrap_tensor_autograd \
    all_gather_into_tensor all_to_all_single broadcast wait_tensor wait_tensors";

/// These do too, but for the dimensions at these positions of their arguments.
const ALONG: [(&str, &[usize]); 3] = [
    (
        "cat flip index_select mean narrow select slice squeeze stack sum sym_size unbind unsqueeze",
        &[1],
    ),
    ("chunk split split_with_sizes", &[2]),
    ("transpose", &[1, 2]),
];

/// Whether `call` takes a complex tensor, or makes one from real ones.
pub(super) fn is_involved(call: &Call) -> bool {
    is_listed("complex polar view_as_complex", call.name)
        || call.values().any(|value| value.has_complex() || part_dtype(value).is_some())
}

/// An opaque call gets its purity from its name, so nothing here is only unsupported.
pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    let outcome = match (call.name, &*call.arguments) {
        ("view_as_complex", [x @ Value::Tensor(_)]) => of_pairs(t, x),
        ("view_as_real", [x @ Value::Complex(_)]) => t.view(&pairs(x)?, View::Same),
        ("real" | "imag", [x]) => {
            t.aten("select", [pairs(x)?, (-1).into(), i64::from(call.name == "imag").into()])
        }
        ("view", [x, dtype @ Value::Constant(_)]) => reinterpreted(t, x, dtype),
        ("complex" | "polar" | "_conj" | "conj" | "conj_physical" | "abs", _) => unary(t, call),
        ("add" | "sub" | "mul" | "div" | "_to_copy" | "to", _) => arithmetic(t, call),
        _ => rearranged(t, call),
    };
    outcome.map_err(|stop| if let Stop::Unsupported = stop { Stop::Unknown } else { stop })
}

impl Translator<'_> {
    /// The value of a tensor that PyTorch holds as a complex one.
    pub(super) fn as_pairs(&mut self, tensor: Tensor) -> Translated<Value> {
        self.memory.view(&mut self.b, tensor, View::AsReal).map(Value::Complex)
    }

    /// `value` as an opaque call or the caller takes it.
    pub(super) fn for_pytorch(&mut self, value: &Value) -> Translated<Value> {
        let Value::Complex(pairs) = value else { return Ok(value.clone()) };
        self.view(&Value::Tensor(*pairs), View::AsComplex)
    }

    /// The result of `call`, which may be a complex tensor from an opaque call. Where the file
    /// records no type, an opaque call's is inferred only from its first argument.
    pub(super) fn received(
        &mut self,
        value: Value,
        call: &Call,
        is_opaque: bool,
    ) -> Translated<Value> {
        let is_like_first = is_opaque && call.values().next().is_some_and(Value::has_complex);
        value.map(&mut |x| {
            let Ok(ty) = self.type_of(x) else { return Ok(x.clone()) };
            let is_complex = match call.recorded {
                Recorded::Complex(_) => true,
                Recorded::Nothing if matches!(value, Value::Tensor(_)) => {
                    is_like_first && ty.shape.last() == Some(&TWO)
                }
                _ => false,
            };
            if is_complex { self.as_pairs(x.tensor()?) } else { Ok(x.clone()) }
        })
    }
}

/// The real tensor behind a complex one.
fn pairs(value: &Value) -> Translated<Value> {
    let Value::Complex(tensor) = value else { return Err(Stop::Unknown) };
    Ok(Value::Tensor(*tensor))
}

/// The dtype of the parts, if `value` is a complex dtype.
fn part_dtype(value: &Value) -> Option<DType> {
    let Value::Constant(Argument::Global(name)) = value else { return None };
    let Recorded::Complex(ty) = Recorded::unusual(name.strip_prefix("torch.")?, vec![]) else {
        return None;
    };
    Some(ty.dtype)
}

/// The complex view of the real tensor `x`.
fn of_pairs(t: &mut Translator, x: &Value) -> Translated<Value> {
    let ty = t.type_of(x)?;
    supported(matches!(ty.dtype, DType::F32 | DType::F64) && ty.shape.last() == Some(&TWO))?;
    t.view(x, View::Same)?.tensor().map(Value::Complex)
}

/// A view as another dtype, which doubles or halves the last dimension.
fn reinterpreted(t: &mut Translator, x: &Value, dtype: &Value) -> Translated<Value> {
    if let Some(part) = part_dtype(dtype) {
        let ty = t.type_of(x)?;
        let (last, others) = ty.shape.split_last().ok_or(Stop::Unknown)?;
        supported(ty.dtype == part)?;
        let view = t.view(x, View::Reshape([others, &[last.floor_div(&TWO), TWO]].concat()))?;
        return of_pairs(t, &view);
    }
    let (x, ty) = pairs(x).and_then(|x| t.type_of(&x).map(|ty| (x, ty)))?;
    let [others @ .., last, _] = &*ty.shape else { return Err(Stop::Unknown) };
    supported(dtype.dtype()? == Some(ty.dtype))?;
    t.view(&x, View::Reshape([others, &[last * &TWO]].concat()))
}

/// Runs the real operator on the pairs, with its dimensions and shapes adjusted to them.
fn rearranged(t: &mut Translator, call: &Call) -> Translated<Value> {
    let first = call.arguments.first().ok_or(Stop::Unknown)?;
    let ndim = t.type_of(&Value::Tensor(*first.tensors().first().ok_or(Stop::Unknown)?))?.ndim();
    let data = call.arguments.iter().take(1 + usize::from(call.name == "copy"));
    let mut data = data.flat_map(|x| x.items().unwrap_or(std::slice::from_ref(x)));
    supported(data.all(Value::has_complex) && call.values().all(|x| part_dtype(x).is_none()))?;
    // A scalar has a dimension 0 in PyTorch's eyes, but here that would be the pair.
    let takes_scalar = is_listed("stack unsqueeze view reshape expand all_reduce", call.name);
    supported(ndim > 1 || takes_scalar || is_listed(PARTWISE, call.name))?;
    supported(ndim > 1 || !call.name.starts_with("all_") || call.name == "all_reduce")?;
    supported(call.keyword("dim").is_none())?;

    let mut real = call.map(|value| Ok(pairs(value).unwrap_or(value.clone())))?;
    real.recorded = &Recorded::Nothing;
    let earlier = &mut |dim: &Value| dim.constant().map(|d| Value::from(d - i64::from(d < 0)));
    let along = ALONG.iter().find(|(names, _)| is_listed(names, call.name));
    match (call.name, &mut *real.arguments) {
        ("view" | "_unsafe_view" | "reshape" | "expand", [_, shape, ..]) => {
            *shape = Value::list(shape.items()?.iter().cloned().chain([2.into()]));
        }
        ("permute", [_, order]) => {
            *order = Value::list(order.map(earlier)?.items()?.iter().cloned().chain([(-1).into()]));
        }
        ("all_reduce" | "reduce_scatter_tensor", [_, op, ..]) => {
            supported(matches!(op.text()?, "sum" | "avg"))?
        }
        // With no dimension, these would take the pair too.
        ("sum" | "mean" | "squeeze", [_] | [_, Value::None, ..]) => return Err(Stop::Unknown),
        ("sum" | "mean", [_, Value::List(dims), ..]) if dims.is_empty() => {
            return Err(Stop::Unknown);
        }
        (_, arguments) if let Some((_, positions)) = along => {
            for (_, dim) in (0..).zip(arguments).filter(|(at, _)| positions.contains(at)) {
                *dim = dim.map(earlier)?;
            }
        }
        (name, _) => supported(is_listed(PARTWISE, name))?,
    }
    t.call(&real)?.map(&mut |x| Ok(x.tensor().map_or(x.clone(), Value::Complex)))
}

fn unary(t: &mut Translator, call: &Call) -> Translated<Value> {
    let result = match (call.name, &*call.arguments) {
        ("complex" | "polar", [a, b]) => {
            let dtype = t.type_of(a)?.dtype;
            supported(matches!(dtype, DType::F32 | DType::F64))?;
            let (a, b) = (per_pair(t, a, dtype)?, per_pair(t, b, dtype)?);
            let is_real = is_real_part(t)?;
            match call.name {
                "complex" => formula!(t.b, Where(is_real, a, b))?,
                _ => formula!(t.b, Mul(a, Where(is_real, Cos(b), Sin(b))))?,
            }
        }
        ("abs", [z]) => return magnitude(t, z),
        (_, [z]) => {
            let (x, is_real) = (t.read(&pairs(z)?)?, is_real_part(t)?);
            let conjugate = formula!(t.b, Where(is_real, x, Neg(x)))?;
            let result = t.memory.allocate(conjugate);
            if call.name != "conj_physical" {
                t.memory.suspect(result, pairs(z)?.tensor()?, &call.name.into());
            }
            return Ok(Value::Complex(result));
        }
        _ => return Err(Stop::Unknown),
    };
    Ok(Value::Complex(t.memory.allocate(result)))
}

/// The parts are divided by the greater one, so that their squares stay in range.
fn magnitude(t: &mut Translator, z: &Value) -> Translated<Value> {
    let z = t.read(&pairs(z)?)?;
    let last = [t.b.ndim(z) - 1];
    let sizes = t.b.unary(Op::Abs, z)?;
    let peak = t.b.reduce(Op::Amax, sizes, &last)?;
    let unit = formula!(t.b, Where(And(Gt(peak, 0i64), Lt(peak, f64::INFINITY)), peak, 1i64))?;
    let shares = t.b.binary(Op::Div, sizes, unit)?;
    let squares = t.b.binary(Op::Mul, shares, shares)?;
    let sum = t.b.reduce(Op::Sum, squares, &last)?;
    let result = formula!(t.b, Mul(Sqrt(sum), unit))?;
    t.b.squeeze(result, &last).map(|result| t.fresh(result))
}

fn arithmetic(t: &mut Translator, call: &Call) -> Translated<Value> {
    if let ("_to_copy" | "to", [x, rest @ ..]) = (call.name, &*call.arguments) {
        let dtype = rest.iter().chain(call.keyword("dtype")).find_map(part_dtype);
        let dtype = dtype.ok_or(Stop::Unknown)?;
        let (converted, own) = (as_complex(t, x, dtype)?, pairs(x).and_then(|x| t.read(&x)));
        return match own.ok() == Some(converted) && call.name == "to" {
            true if rest.len() <= 1 && call.keyword("copy").is_none() => Ok(x.clone()),
            _ => Ok(Value::Complex(t.memory.allocate(converted))),
        };
    }
    let [a, b, alpha] = call.bind(["self", "other", "alpha"])?;
    let dtype = common_dtype(t, [&a, &b])?;
    let result = match (call.name, a.has_complex(), b.has_complex()) {
        ("add" | "sub", ..) => {
            let (a, mut b) = (as_complex(t, &a, dtype)?, as_complex(t, &b, dtype)?);
            if !alpha.or(1).equals(1.0) {
                b = t.b.with(Op::Mul, b, alpha.float()?)?;
            }
            t.b.binary(if call.name == "add" { Op::Add } else { Op::Sub }, a, b)?
        }
        ("mul", true, true) => {
            let (a, b) = (as_complex(t, &a, dtype)?, as_complex(t, &b, dtype)?);
            let (last, is_real) = (t.b.ndim(b) - 1, is_real_part(t)?);
            let real = t.b.slice(b, last, &Int::Const(0), &ONE)?;
            let imaginary = t.b.slice(b, last, &ONE, &TWO)?;
            let swapped = t.b.along(Op::Flip, &[a], t.b.ndim(a) - 1)?;
            let signed = formula!(t.b, Where(is_real, Neg(imaginary), imaginary))?;
            formula!(t.b, Add(Mul(a, real), Mul(swapped, signed)))?
        }
        ("mul", false, true) => {
            let (a, b) = (per_pair(t, &a, dtype)?, as_complex(t, &b, dtype)?);
            t.b.binary(Op::Mul, a, b)?
        }
        (_, true, false) if alpha.is_none() => {
            let (a, b) = (as_complex(t, &a, dtype)?, per_pair(t, &b, dtype)?);
            t.b.binary(if call.name == "mul" { Op::Mul } else { Op::Div }, a, b)?
        }
        _ => return Err(Stop::Unknown),
    };
    Ok(Value::Complex(t.memory.allocate(result)))
}

/// The dtype of the parts of a result, where no rule of promotion is needed to tell it.
fn common_dtype(t: &Translator, values: [&Value; 2]) -> Translated<DType> {
    let dtype = |value: &Value| Some(t.type_of(&pairs(value).unwrap_or(value.clone())).ok()?.dtype);
    let own = values.iter().find(|value| value.has_complex()).and_then(|value| dtype(value));
    let own = own.ok_or(Stop::Unknown)?;
    let is_f64 = |dtype| dtype == DType::F64;
    let floats = values.into_iter().filter_map(dtype).filter(|dtype| dtype.is_float());
    supported(floats.map(is_f64).all(|wide| wide == is_f64(own))).map(|()| own)
}

/// A real tensor or number, in a form that applies to both parts of each complex number.
fn per_pair(t: &mut Translator, value: &Value, dtype: DType) -> Translated<NodeId> {
    let x = t.operand(value, dtype)?;
    if value.tensor().is_err() {
        return Ok(x);
    }
    t.b.reshape(x, &[t.b.shape(x), vec![ONE]].concat())
}

/// The pairs of a complex or a real value. Both parts of 0 are that number.
fn as_complex(t: &mut Translator, value: &Value, dtype: DType) -> Translated<NodeId> {
    if let Ok(pairs) = pairs(value) {
        return t.read_as(&pairs, dtype);
    }
    if value.equals(0.0) {
        return t.operand(value, dtype);
    }
    let real = t.materialize(value, dtype)?;
    let (real, is_real) =
        (t.b.reshape(real, &[t.b.shape(real), vec![ONE]].concat())?, is_real_part(t)?);
    t.b.keep(is_real, real, 0i64)
}

/// The vector that is true for the first part of a pair.
fn is_real_part(t: &mut Translator) -> Translated<NodeId> {
    let places = t.b.iota(&TWO, 0)?;
    t.b.with(Op::Eq, places, 0i64)
}
