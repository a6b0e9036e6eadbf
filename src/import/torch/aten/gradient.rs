//! The backward operators of a transformer that are more than a pointwise formula.

use itertools::Itertools;

use super::Translator;
use super::build::computed_in;
use super::formula::formula;
use super::value::{Call, Stop, Translated, Value, supported};
use crate::ir::Op;

pub(super) fn translate(t: &mut Translator, call: &Call) -> Translated<Value> {
    match call.name {
        "_softmax_backward_data" | "_log_softmax_backward_data" => softmax(t, call),
        "_fused_rms_norm_backward" => rms_norm(t, call),
        "slice_backward" | "select_backward" => {
            let [gradient, Value::List(sizes), place @ ..] = &*call.arguments else {
                return Err(Stop::Unsupported);
            };
            let sizes: Vec<_> = sizes.iter().map(Value::int).try_collect()?;
            let zeros = t.b.full(0i64, &sizes, t.type_of(gradient)?.dtype)?;
            let (whole, name) = (t.fresh(zeros), call.name.trim_end_matches("_backward"));
            let arguments = [std::slice::from_ref(&whole), place].concat();
            let part = t.call(&Call { name, arguments, ..call.clone() })?;
            t.store(&part, gradient).map(|_| whole)
        }
        _ => Err(Stop::Unknown),
    }
}

fn softmax(t: &mut Translator, call: &Call) -> Translated<Value> {
    let [gradient, y, dim, dtype] = call.bind(["grad_output", "output", "dim", "input_dtype"])?;
    let ty = t.type_of(&y)?;
    let (wide, dims) = (computed_in(ty.dtype), dim.dims(ty.ndim())?);
    let (gradient, y) = (t.read_as(&gradient, wide)?, t.read_as(&y, wide)?);
    let result = if call.name.starts_with("_log") {
        let total = t.b.reduce(Op::Sum, gradient, &dims)?;
        formula!(t.b, Sub(gradient, Mul(Exp(y), total)))?
    } else {
        let weighted = t.b.binary(Op::Mul, gradient, y)?;
        let mean = t.b.reduce(Op::Sum, weighted, &dims)?;
        formula!(t.b, Mul(y, Sub(gradient, mean)))?
    };
    t.b.cast(result, dtype.dtype()?.unwrap_or(ty.dtype)).map(|result| t.fresh(result))
}

fn rms_norm(t: &mut Translator, call: &Call) -> Translated<Value> {
    let [gradient, x, shape, factor, weight, wanted] =
        call.bind(["grad_out", "input", "normalized_shape", "rstd", "weight", "output_mask"])?;
    let ty = t.type_of(&x)?;
    let (wide, split) = (computed_in(ty.dtype), ty.ndim().saturating_sub(shape.ints()?.len()));
    let (rows, dims) = ((0..split).collect_vec(), (split..ty.ndim()).collect_vec());
    supported(t.type_of(&factor)?.ndim() == ty.ndim())?;
    let (gradient, x) = (t.read_as(&gradient, wide)?, t.read_as(&x, wide)?);
    let factor = t.read_as(&factor, wide)?;
    let normed = t.b.binary(Op::Mul, x, factor)?;

    let (mut of_normed, mut of_weight) = (gradient, Value::None);
    if !weight.is_none() {
        let (dtype, weight) = (t.type_of(&weight)?.dtype, t.read_as(&weight, wide)?);
        of_normed = t.b.binary(Op::Mul, gradient, weight)?;
        if wanted.items()?.get(1).ok_or(Stop::Unsupported)?.flag()? {
            let terms = t.b.binary(Op::Mul, gradient, normed)?;
            let sum = t.b.reduce(Op::Sum, terms, &rows)?;
            let sum = t.b.squeeze(sum, &rows)?;
            of_weight = t.b.cast(sum, dtype).map(|sum| t.fresh(sum))?;
        }
    }
    let products = t.b.binary(Op::Mul, of_normed, normed)?;
    let mean = t.b.mean(products, &dims)?;
    let of_input = formula!(t.b, Mul(Sub(of_normed, Mul(normed, mean)), factor))?;
    let of_input = t.b.cast(of_input, ty.dtype)?;
    Ok(Value::list([t.fresh(of_input), of_weight]))
}
