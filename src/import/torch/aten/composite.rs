//! Operators that PyTorch itself defines by others.

use itertools::Itertools;

use super::Translator;
use super::build::ONE;
use super::layout::triangle;
use super::pointwise::raise;
use super::reduction::widened;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::{DType, Int, Op};

/// A `diff` of a higher order is better left as one call.
const MAX_DIFFERENCES: i64 = 64;

/// Other names of an operator. Conjugation does nothing to the real numbers that graphs hold.
const SYNONYMS: &[(&str, &str)] = &[
    ("absolute", "abs"),
    ("adjoint", "mT"),
    ("conj", "alias"),
    ("fix", "trunc"),
    ("ger", "outer"),
    ("greater", "gt"),
    ("greater_equal", "ge"),
    ("less", "lt"),
    ("less_equal", "le"),
    ("linalg_matmul", "matmul"),
    ("mH", "mT"),
    ("matrix_H", "t"),
    ("matrix_power", "linalg_matrix_power"),
    ("negative", "neg"),
    ("not_equal", "ne"),
    ("real", "alias"),
    ("row_stack", "vstack"),
    ("sgn", "sign"),
    ("special_expit", "sigmoid"),
    ("special_logsumexp", "logsumexp"),
];

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    if let Some(&(_, name)) = SYNONYMS.iter().find(|(synonym, _)| *synonym == call.name) {
        return t.call(&Call { name, ..call.clone() });
    }
    match call.name {
        "trace" => {
            let diagonal = t.aten("diagonal", call.bind(["self"])?)?;
            t.aten("sum", [diagonal])
        }
        "linalg_diagonal" => {
            let [x, offset, rows, columns] = call.bind(["A", "offset", "dim1", "dim2"])?;
            t.aten("diagonal", [x, offset, rows.or(-2), columns.or(-1)])
        }
        "diag" => match call.bind(["self", "diagonal"])? {
            [x, offset] if t.type_of(&x)?.ndim() == 1 => t.aten("diag_embed", [x, offset]),
            arguments => t.aten("diagonal_copy", arguments),
        },
        "diag_embed" => {
            let [x, offset] = call.bind(["self", "offset"])?;
            supported(offset.or(0).equals(0.0))?;
            let column = t.aten("unsqueeze", [x, (-1).into()]).and_then(|x| t.read(&x))?;
            let size = t.b.size(column, t.b.ndim(column).saturating_sub(2))?;
            let mask = triangle(&mut t.b, Op::Eq, &[size.clone(), size], Int::Const(0))?;
            t.b.keep(mask, column, 0i64).map(|matrix| t.fresh(matrix))
        }
        "linalg_matrix_power" => matrix_power(t, call.bind(["self", "n"])?),
        "frobenius_norm" => {
            let [x, dims, keep] = call.bind(["self", "dim", "keepdim"])?;
            t.aten("linalg_vector_norm", [x, 2.into(), dims, keep])
        }
        "dist" => {
            let [a, b, order] = call.bind(["self", "other", "p"])?;
            let difference = t.aten("sub", [a, b])?;
            t.aten("linalg_vector_norm", [difference, order])
        }
        // A norm before its root is taken, as gradient clipping sums it over shards.
        "linalg__powsum" | "powsum" => {
            let [x, order, dims, keep, dtype] =
                call.bind(["self", "ord", "dim", "keepdim", "dtype"])?;
            let (order, ty) = (order.or(2).float()?, t.type_of(&x)?);
            supported(order.is_normal() && ty.dtype.is_float())?;
            let x = t.read_as(&x, dtype.dtype()?.unwrap_or(ty.dtype))?;
            let sum = widened(t, x, |t, x| {
                let magnitude = if order % 2.0 == 0.0 { x } else { t.b.unary(Op::Abs, x)? };
                let powers = raise(t, magnitude, order).map(|powers| t.fresh(powers))?;
                t.aten("sum", [powers, dims, keep]).and_then(|sum| t.read(&sum))
            })?;
            Ok(t.fresh(sum))
        }
        "aminmax" => {
            let arguments = call.bind(["self", "dim", "keepdim"])?;
            Ok(Value::list([t.aten("amin", arguments.clone())?, t.aten("amax", arguments)?]))
        }
        "count_nonzero" => {
            let [x, dims] = call.bind(["self", "dim"])?;
            let nonzero = t.aten("ne", [x, 0.into()])?;
            t.aten("sum", [nonzero, dims])
        }
        "vdot" => t.aten("dot", call.bind(["self", "other"])?),
        "linalg_vecdot" => {
            let [a, b, dim] = call.bind(["x", "y", "dim"])?;
            let products = t.aten("mul", [a, b])?;
            t.aten("sum", [products, dim.or(-1)])
        }
        "inner" => {
            let [a, b] = call.bind(["self", "other"])?;
            tensordot(t, [a, b, (-1).into(), (-1).into()])
        }
        "tensordot" => tensordot(t, call.bind(["self", "other", "dims_self", "dims_other"])?),
        "addmv" => {
            let [c, a, b, beta, alpha] = call.bind(["self", "mat", "vec", "beta", "alpha"])?;
            let [c, b] = [c, b].map(|vector| t.aten("unsqueeze", [vector, (-1).into()]));
            let column = t.aten("addmm", [c?, a, b?, beta, alpha])?;
            t.aten("squeeze", [column, (-1).into()])
        }
        "tile" => {
            let [x, repeats] = call.bind(["self", "dims"])?;
            let repeats = repeats.ints()?;
            let missing = vec![ONE; t.type_of(&x)?.ndim().saturating_sub(repeats.len())];
            t.aten("repeat", [x, Value::list(missing.into_iter().chain(repeats).map(Value::Int))])
        }
        "vstack" | "hstack" => {
            let least: usize = if call.name == "vstack" { 2 } else { 1 };
            let [parts] = call.bind(["tensors"])?;
            let raised = parts.items()?.iter().map(|part| {
                let missing = least.saturating_sub(t.type_of(part)?.ndim());
                (0..missing).try_fold(part.clone(), |part, _| t.aten("unsqueeze", [part, 0.into()]))
            });
            let parts: Vec<Value> = raised.try_collect()?;
            let ndim = t.type_of(parts.first().ok_or(Stop::Unsupported)?)?.ndim();
            t.aten("cat", [Value::list(parts), i64::from(call.name == "hstack" && ndim > 1).into()])
        }
        "diff" => diff(t, call.bind(["self", "n", "dim", "prepend", "append"])?),
        _ => Err(Stop::Unknown),
    }
}

fn diff(t: &mut Translator, [x, order, dim, before, after]: [Value; 5]) -> Translated<Value> {
    let (order, dim) = (order.or(1).constant()?, dim.or(-1));
    supported((0..=MAX_DIFFERENCES).contains(&order))?;
    if order == 0 {
        return t.aten("clone", [x]);
    }
    let parts = Value::list([before, x, after].into_iter().filter(|part| !part.is_none()));
    let joined = t.aten("cat", [parts, dim.clone()])?;
    let subtract = if t.type_of(&joined)?.dtype == DType::Bool { "logical_xor" } else { "sub" };
    (0..order).try_fold(joined, |x, _| {
        let later = t.aten("slice", [x.clone(), dim.clone(), 1.into()])?;
        let earlier = t.aten("slice", [x, dim.clone(), 0.into(), (-1).into()])?;
        t.aten(subtract, [later, earlier])
    })
}

/// By repeated squaring, as PyTorch does.
fn matrix_power(t: &mut Translator, [x, exponent]: [Value; 2]) -> Translated<Value> {
    let (mut square, mut exponent) = (t.read(&x)?, exponent.constant()?);
    supported(exponent >= 0)?;
    let mut product = None;
    while exponent > 0 {
        if exponent % 2 == 1 {
            product = Some(product.map_or(Ok(square), |p| t.b.binary(Op::Matmul, p, square))?);
        }
        (square, exponent) = (t.b.binary(Op::Matmul, square, square)?, exponent / 2);
    }
    let ty = t.type_of(&x)?;
    let identity = |t: &mut Translator| {
        let diagonal = triangle(&mut t.b, Op::Eq, &ty.shape, Int::Const(0))?;
        let ones = t.b.cast(diagonal, ty.dtype)?;
        t.b.expand(ones, &ty.shape)
    };
    product.map_or_else(|| identity(t), Ok).map(|power| t.fresh(power))
}

fn tensordot(t: &mut Translator, [a, b, a_dims, b_dims]: [Value; 4]) -> Translated<Value> {
    let (a_ndim, b_ndim) = (t.type_of(&a)?.ndim(), t.type_of(&b)?.ndim());
    supported(a_ndim > 0 && b_ndim > 0 && a_ndim + b_ndim <= 26)?;
    let mut letters = ('a'..='z').take(a_ndim + b_ndim).collect_vec();
    for (left, right) in a_dims.ints()?.into_iter().zip(b_dims.ints()?) {
        letters[a_ndim + Value::Int(right).dim(b_ndim)?] = letters[Value::Int(left).dim(a_ndim)?];
    }
    let free = letters.iter().filter(|&l| letters.iter().filter(|&other| other == l).count() == 1);
    let [left, right] = [&letters[..a_ndim], &letters[a_ndim..]].map(String::from_iter);
    let equation = format!("{left},{right}->{}", String::from_iter(free));
    t.aten("einsum", [equation.as_str().into(), Value::list([a, b])])
}
