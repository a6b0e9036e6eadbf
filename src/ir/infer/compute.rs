//! Type rules of pointwise operators, reductions and products.

use itertools::Itertools;

use super::{Inferred, broadcast_shapes, require, shapes_agree, tensor};
use crate::ir::{DType, Int, Op, Operator, TensorType, Type};

/// The one dtype and the broadcast shape of `operands`.
fn common(operands: &[&Type]) -> Result<TensorType, String> {
    require(operands.iter().all(|ty| ty.is_number() || ty.tensor().is_some()), "needs tensors")?;
    let dtypes = operands.iter().filter_map(|ty| ty.tensor()).map(|tensor| tensor.dtype);
    let dtype = dtypes.dedup().exactly_one().map_err(|mut rest| match rest.next() {
        Some(_) => "the dtypes differ; cast one",
        None => "needs a tensor",
    })?;
    let fraction = operands.contains(&&Type::Real);
    require(dtype.is_float() || !fraction, "only a float can meet a number with a fraction")?;
    let shape =
        operands.iter().try_fold(vec![], |shape, ty| broadcast_shapes(&shape, ty.shape()))?;
    Ok(TensorType::new(dtype, shape))
}

fn restricted(operands: &[&Type], allowed: fn(DType) -> bool, otherwise: &str) -> Inferred {
    let result = common(operands)?;
    require(allowed(result.dtype), otherwise)?;
    Ok(result.into())
}

pub(in crate::ir) fn uniform(_: &Operator, operands: &[&Type]) -> Inferred {
    Ok(common(operands)?.into())
}

pub(in crate::ir) fn numeric(_: &Operator, operands: &[&Type]) -> Inferred {
    restricted(operands, |dtype| dtype != DType::Bool, "needs numbers, not bools")
}

pub(in crate::ir) fn float(_: &Operator, operands: &[&Type]) -> Inferred {
    restricted(operands, DType::is_float, "needs floats")
}

pub(in crate::ir) fn bitwise(_: &Operator, operands: &[&Type]) -> Inferred {
    restricted(operands, |dtype| !dtype.is_float(), "needs bools or integers")
}

pub(in crate::ir) fn comparison(_: &Operator, operands: &[&Type]) -> Inferred {
    Ok(common(operands)?.with_dtype(DType::Bool).into())
}

pub(in crate::ir) fn cast(operator: &Operator, operands: &[&Type]) -> Inferred {
    Ok(tensor(operands[0])?.with_dtype(operator.dtype()).into())
}

pub(in crate::ir) fn choice(_: &Operator, operands: &[&Type]) -> Inferred {
    let (condition, chosen) = (tensor(operands[0])?, common(&operands[1..])?);
    require(condition.dtype == DType::Bool, "the condition must be a bool")?;
    Ok(TensorType::new(chosen.dtype, broadcast_shapes(&condition.shape, &chosen.shape)?).into())
}

pub(in crate::ir) fn reduction(operator: &Operator, operands: &[&Type]) -> Inferred {
    let x = tensor(operands[0])?;
    let orders = matches!(operator.op(), Op::Amax | Op::Amin);
    require(orders || x.dtype != DType::Bool, "needs numbers, not bools")?;
    Ok(operator.dims().iter().fold(x.clone(), |x, &d| x.with_size(d, Int::Const(1))).into())
}

pub(in crate::ir) fn argsort(_: &Operator, operands: &[&Type]) -> Inferred {
    Ok(tensor(operands[0])?.with_dtype(DType::I64).into())
}

pub(in crate::ir) fn topk(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (x, dim, count) = (tensor(operands[0])?, operator.dim(), operator.count());
    require(count.as_const().is_some(), "`count` must be the same on all ranks, and known")?;
    require(!x.shape[dim].somewhere_below(count), "the dimension is shorter than `count`")?;
    Ok(x.with_size(dim, count.clone()).with_dtype(DType::I64).into())
}

pub(in crate::ir) fn pairs(_: &Operator, operands: &[&Type]) -> Inferred {
    let x = tensor(operands[0])?;
    let fits = matches!(x.dtype, DType::F32 | DType::F64) && x.shape.last() == Some(&Int::Const(2));
    require(fits, "needs f32 or f64, with a last dimension of 2")?;
    Ok(x.clone().into())
}

pub(in crate::ir) fn arg_extreme(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (x, dim, one) = (tensor(operands[0])?, operator.dim(), Int::Const(1));
    require(!x.shape[dim].somewhere_below(&one), "the dimension is empty")?;
    Ok(x.with_size(dim, one).with_dtype(DType::I64).into())
}

pub(in crate::ir) fn matmul(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (product, wide) = (product(operands)?, operator.wide());
    require(!wide || product.dtype.is_narrow(), "`wide` needs floats narrower than f32")?;
    Ok(if wide { product.with_dtype(DType::F32) } else { product }.into())
}

fn product(operands: &[&Type]) -> Result<TensorType, String> {
    let (a, b) = (tensor(operands[0])?, tensor(operands[1])?);
    require(a.dtype == b.dtype, "the dtypes differ; cast one")?;
    require(a.dtype != DType::Bool, "needs numbers, not bools")?;
    let ([a_batch @ .., rows, a_inner], [b_batch @ .., b_inner, columns]) = (&*a.shape, &*b.shape)
    else {
        return Err("needs at least two dimensions".to_owned());
    };
    if a_inner.differs_from(b_inner) {
        return Err(format!("the inner sizes {a_inner} and {b_inner} differ"));
    }
    let batch = broadcast_shapes(a_batch, b_batch)?;
    Ok(TensorType::new(a.dtype, batch.into_iter().chain([rows.clone(), columns.clone()])))
}

pub(in crate::ir) fn addmm(operator: &Operator, operands: &[&Type]) -> Inferred {
    let product = Type::from(product(&operands[1..])?);
    tensor(operands[0])?;
    let sum = float(operator, &[&product, operands[0]])?;
    require(shapes_agree(sum.shape(), product.shape(), None), "the addend is the larger")?;
    // Libraries skip a term whose factor is 0 in single precision, and so lose its NaNs.
    let usable = |x: f64| (x as f32).is_normal();
    let factors = [operator.alpha(), operator.beta()].map(|factor| factor.to_real());
    let usable = factors.into_iter().all(|factor| factor.is_some_and(|f| f.values().all(usable)));
    require(usable, "`alpha` and `beta` must be finite and not 0")?;
    Ok(product)
}
