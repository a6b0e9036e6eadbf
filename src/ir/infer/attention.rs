//! Type rules of attention. Its tensors are batch × heads × positions × width.

use itertools::Itertools;

use super::{Inferred, broadcast_shapes, require, shapes_agree, tensor};
use crate::ir::{ATTENTION_KERNELS, DType, Int, Operator, TensorType, Type};

pub(in crate::ir) fn attention(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (attended, bias) = operands.split_at(3);
    Ok(Type::Tuple(results(operator, attended, bias)?.map(Type::from).into()))
}

pub(in crate::ir) fn attention_backward(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (attended, bias) = (&operands[..3], &operands[6..]);
    let [output, log_sum] = results(operator, attended, bias)?;
    for (given, wanted) in operands[3..6].iter().zip([&output, &log_sum, &output]) {
        let given = tensor(given)?;
        if given.dtype != wanted.dtype || !shapes_agree(&given.shape, &wanted.shape, None) {
            return Err(format!("needs {wanted} in the place of {given}"));
        }
    }
    Ok(Type::Tuple(attended.iter().copied().cloned().collect()))
}

/// The types of the output and of the log-sum-exp.
fn results(
    operator: &Operator,
    attended: &[&Type],
    bias: &[&Type],
) -> Result<[TensorType; 2], String> {
    if !ATTENTION_KERNELS.contains(&operator.kernel()) {
        return Err(format!("`kernel` must be one of {:?}", ATTENTION_KERNELS.iter().format(", ")));
    }
    require(bias.len() <= 1, "takes at most one bias")?;
    let (q, k, v) = (tensor(attended[0])?, tensor(attended[1])?, tensor(attended[2])?);
    require(q.dtype.is_float() && q.dtype.bytes() > 1, "needs floats of at least 16 bits")?;
    require(q.dtype == k.dtype && q.dtype == v.dtype, "the dtypes differ; cast one")?;
    let ([batch, heads, queries, width], [key_batch, key_heads, keys, key_width]) =
        (&*q.shape, &*k.shape)
    else {
        return Err("needs four dimensions: batch, heads, positions and width".to_owned());
    };
    let fits = !batch.differs_from(key_batch) && !width.differs_from(key_width);
    require(fits, "queries and keys must agree in batch and width")?;
    require(shapes_agree(&k.shape, &v.shape, Some(3)), "keys and values may differ only in width")?;
    let shares = !key_heads.somewhere_below(&Int::Const(1))
        && !heads.modulo(key_heads).differs_from(&Int::Const(0));
    require(heads.same_as(key_heads) || shares, "the heads of the keys must divide the queries'")?;

    let wide = if q.dtype.is_narrow() { DType::F32 } else { q.dtype };
    if let [bias] = bias {
        let (bias, scores) = (tensor(bias)?, [batch, heads, queries, keys].map(Int::clone));
        require([q.dtype, wide].contains(&bias.dtype), "the bias must have the queries' dtype")?;
        let fits = shapes_agree(&broadcast_shapes(&scores, &bias.shape)?, &scores, None);
        require(bias.ndim() == 4 && fits, "the bias needs four dimensions, within the scores'")?;
    }
    Ok([q.with_size(3, v.shape[3].clone()), q.with_size(3, Int::Const(1)).with_dtype(wide)])
}
