//! Type rules of the operators that select, rearrange and join.

use super::{Inferred, broadcast_shapes, element, require, shapes_agree, tensor};
use crate::ir::{Int, Operator, TensorType, Type};

const ZERO: Int = Int::Const(0);
const ONE: Int = Int::Const(1);

pub(in crate::ir) fn first(_: &Operator, operands: &[&Type]) -> Inferred {
    Ok(tensor(operands[0])?.clone().into())
}

pub(in crate::ir) fn transpose(operator: &Operator, operands: &[&Type]) -> Inferred {
    let x = tensor(operands[0])?;
    Ok(TensorType::new(x.dtype, operator.perm().iter().map(|&d| x.shape[d].clone())).into())
}

pub(in crate::ir) fn reshape(operator: &Operator, operands: &[&Type]) -> Inferred {
    let x = tensor(operands[0])?;
    let result = TensorType::new(x.dtype, operator.shape());
    if result.numel().differs_from(&x.numel()) {
        return Err(format!("{result} has another number of elements"));
    }
    Ok(result.into())
}

pub(in crate::ir) fn expand(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (x, shape) = (tensor(operands[0])?, operator.shape());
    let grows = shapes_agree(&broadcast_shapes(&shape, &x.shape)?, &shape, None);
    require(grows, "only a dimension of size 1 can change")?;
    Ok(TensorType::new(x.dtype, shape).into())
}

pub(in crate::ir) fn slice(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (x, dim) = (tensor(operands[0])?, operator.dim());
    let (start, end, step) = (operator.start(), operator.end(), operator.step());
    require(step.is_static() && !step.somewhere_below(&ONE), "the step must be positive")?;
    let size = &x.shape[dim];
    if start.somewhere_below(&ZERO) || end.somewhere_below(start) || size.somewhere_below(end) {
        return Err(format!("{start}..{end} is not within a dimension of size {size}"));
    }
    Ok(x.with_size(dim, (&(end - start) + &(step - &ONE)).floor_div(step)).into())
}

pub(in crate::ir) fn by_rank(operator: &Operator, operands: &[&Type]) -> Inferred {
    let pick = operator.pick().values().ok_or("`pick` must be static")?;
    let count = operands.len() as i64;
    require(pick.iter().all(|index| (0..count).contains(index)), "`pick` names no operand")?;
    let model = tensor(operands[0])?;
    for operand in operands {
        let other = tensor(operand)?;
        let alike = (other.dtype, other.ndim()) == (model.dtype, model.ndim());
        require(alike, "the operands must share a dtype and a number of dimensions")?;
    }
    let size = |dim: usize| {
        let on = |index: i64| &operands[index as usize].shape()[dim];
        if pick.iter().all(|&index| on(index) == on(pick[0])) {
            return on(pick[0]).clone();
        }
        let sizes = pick.iter().enumerate().map(|(rank, &index)| on(index).at(rank));
        sizes.collect::<Option<Vec<_>>>().map_or(Int::Unknown, Int::per_rank)
    };
    Ok(TensorType::new(model.dtype, (0..model.ndim()).map(size)).into())
}

pub(in crate::ir) fn concat(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (model, dim) = (tensor(operands[0])?, operator.dim());
    for operand in operands {
        require(tensor(operand)?.dtype == model.dtype, "the dtypes differ; cast one")?;
        let fits = shapes_agree(operand.shape(), &model.shape, Some(dim));
        require(fits, "the shapes differ outside the joined dimension")?;
    }
    Ok(model.with_size(dim, Int::total(operands.iter().map(|ty| &ty.shape()[dim]))).into())
}

pub(in crate::ir) fn pad(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (x, dim) = (tensor(operands[0])?, operator.dim());
    let (before, after) = (operator.before(), operator.after());
    require(
        !before.somewhere_below(&ZERO) && !after.somewhere_below(&ZERO),
        "cannot pad by less than 0",
    )?;
    element(operator.value(), x.dtype)?;
    Ok(x.with_size(dim, Int::total([before, &x.shape[dim], after])).into())
}

fn indices(ty: &Type) -> Result<&TensorType, String> {
    let index = tensor(ty)?;
    require(index.dtype.is_integer(), "the indices must be integers")?;
    Ok(index)
}

pub(in crate::ir) fn take_along(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (x, index) = (tensor(operands[0])?, indices(operands[1])?);
    let fits = shapes_agree(&x.shape, &index.shape, Some(operator.dim()));
    require(fits, "the shapes differ outside the indexed dimension")?;
    Ok(index.with_dtype(x.dtype).into())
}

pub(in crate::ir) fn index_select(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (x, index) = (tensor(operands[0])?, indices(operands[1])?);
    let [count] = &*index.shape else { return Err("the indices must be a vector".to_owned()) };
    Ok(x.with_size(operator.dim(), count.clone()).into())
}

pub(in crate::ir) fn index_update(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (x, source) = (tensor(operands[0])?, tensor(operands[2])?);
    let selected = index_select(operator, operands)?;
    if source.dtype != x.dtype || !shapes_agree(&source.shape, selected.shape(), None) {
        return Err(format!("the source must be {selected}"));
    }
    Ok(x.clone().into())
}
