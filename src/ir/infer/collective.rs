//! Type rules of the operators that have a group. They refuse calls that could not meet.

use itertools::Itertools;

use super::{Inferred, require, tensor};
use crate::ir::{DType, Group, Int, Operator, ReduceOp, TensorType, Type};

/// The operand, whose shape must agree within each part of the group outside `except`.
fn exchanged<'a>(
    ty: &'a Type,
    group: &Group,
    except: Option<usize>,
) -> Result<&'a TensorType, String> {
    let x = tensor(ty)?;
    for (dim, size) in x.shape.iter().enumerate() {
        if Some(dim) == except || group.agrees_on(size) {
            continue;
        }
        let pairs = group.parts().iter().flat_map(|part| part.iter().tuple_windows());
        if let Some((a, b)) = pairs.into_iter().find(|&(&a, &b)| size.at(a) != size.at(b)) {
            return Err(format!("rank {a} and rank {b} differ in the size of dimension {dim}"));
        }
    }
    Ok(x)
}

fn share(x: &TensorType, dim: usize, group: &Group) -> Result<TensorType, String> {
    let (size, ranks) = (&x.shape[dim], group.size());
    if size.modulo(ranks).differs_from(&Int::Const(0)) {
        return Err(format!("size {size} does not divide among {ranks} ranks"));
    }
    Ok(x.with_size(dim, size.floor_div(ranks)))
}

pub(in crate::ir) fn shard(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (x, dim, group) = (tensor(operands[0])?, operator.dim(), operator.group());
    let Some(sizes) = operator.sizes() else {
        return Ok(share(x, dim, group)?.into());
    };
    require(group.total(sizes).same_as(&x.shape[dim]), "`sizes` must add up to the dimension")?;
    Ok(x.with_size(dim, sizes.clone()).into())
}

pub(in crate::ir) fn all_gather(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (dim, group, sizes) = (operator.dim(), operator.group(), operator.sizes());
    let x = exchanged(operands[0], group, sizes.map(|_| dim))?;
    require(sizes.is_none_or(|sizes| *sizes == x.shape[dim]), "`sizes` must be the operand's own")?;
    Ok(x.with_size(dim, group.total(&x.shape[dim])).into())
}

fn shots_at_most(operator: &Operator, most: i64) -> Result<(), String> {
    let shots = operator.attr("shots").as_int().and_then(Int::as_const);
    require(shots.is_some_and(|n| (0..=most).contains(&n)), &format!("`shots` must be 0 to {most}"))
}

pub(in crate::ir) fn all_reduce(operator: &Operator, operands: &[&Type]) -> Inferred {
    shots_at_most(operator, 2)?;
    combined(operator, operands)
}

fn combined(operator: &Operator, operands: &[&Type]) -> Inferred {
    let x = exchanged(operands[0], operator.group(), None)?;
    match operator.reduce_op() {
        ReduceOp::Avg => require(x.dtype.is_float(), "an average needs floats")?,
        ReduceOp::Sum | ReduceOp::Prod => {
            require(x.dtype != DType::Bool, "needs numbers, not bools")?
        }
        ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => {
            require(!x.dtype.is_float(), "a bitwise reduction needs bools or integers")?
        }
        ReduceOp::Max | ReduceOp::Min => {}
    }
    Ok(x.clone().into())
}

pub(in crate::ir) fn reduce_scatter(operator: &Operator, operands: &[&Type]) -> Inferred {
    let whole = combined(operator, operands)?;
    Ok(share(tensor(&whole)?, operator.dim(), operator.group())?.into())
}

pub(in crate::ir) fn all_to_all(operator: &Operator, operands: &[&Type]) -> Inferred {
    shots_at_most(operator, 1)?;
    let (group, joined) = (operator.group(), operator.concat_dim());
    let piece = share(exchanged(operands[0], group, None)?, operator.split_dim(), group)?;
    Ok(piece.with_size(joined, group.total(&piece.shape[joined])).into())
}

pub(in crate::ir) fn all_to_all_v(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (group, send, receive) = (operator.group(), operator.send(), operator.receive());
    let x = exchanged(operands[0], group, Some(0))?;
    let rows = x.shape.first().ok_or("needs at least one dimension")?;
    let complete = [&send, &receive].iter().all(|splits| Int::from(splits.len()) == *group.size());
    require(complete, "`send` and `receive` need one size for each rank of the group")?;
    let negative = send.iter().chain(&receive).any(|size| size.somewhere_below(&Int::Const(0)));
    require(!negative, "a split is negative")?;
    require(!Int::total(&send).differs_from(rows), "`send` must add up to the number of rows")?;
    for (&from, &to) in group.parts().iter().flat_map(|part| part.iter().cartesian_product(part)) {
        let (sent, expected) = (&send[group.position(to)], &receive[group.position(from)]);
        if let (Some(sent), Some(expected)) = (sent.at(from), expected.at(to))
            && sent != expected
        {
            return Err(format!(
                "rank {from} sends {sent} rows to rank {to}, which expects {expected}"
            ));
        }
    }
    Ok(x.with_size(0, Int::total(&receive)).into())
}

pub(in crate::ir) fn all_to_all_vdev(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (group, capacity) = (operator.group(), operator.capacity());
    let x = exchanged(operands[0], group, None)?;
    require(x.ndim() > 0, "needs at least one dimension")?;
    let table = Type::from(TensorType::new(DType::I64, [group.size().clone()]));
    let complete = operands[1..].iter().all(|splits| **splits == table);
    require(complete, "`send` and `receive` need one i64 for each rank of the group")?;
    require(
        capacity.is_static() && group.agrees_on(capacity),
        "the ranks must agree on the capacity",
    )?;
    Ok(x.with_size(0, capacity.clone()).into())
}

pub(in crate::ir) fn broadcast(operator: &Operator, operands: &[&Type]) -> Inferred {
    let (group, root) = (operator.group(), operator.root());
    require(root.is_static() && group.agrees_on(root), "the ranks must agree on the root")?;
    let inside = root.zip(group.size(), |root, size| (0..size).contains(&root).then_some(0));
    require(inside.is_some(), "the root must be a position in the group")?;
    Ok(exchanged(operands[0], group, None)?.clone().into())
}

pub(in crate::ir) fn permute(operator: &Operator, operands: &[&Type]) -> Inferred {
    let group = operator.group();
    require(operator.source().is_static(), "`source` must be known ahead of the run")?;
    let senders = (0..group.world_size()).filter_map(|rank| operator.sender_to(rank));
    if let Some(rank) = senders.duplicates().next() {
        return Err(format!("rank {rank} is the source of two ranks"));
    }
    Ok(exchanged(operands[0], group, None)?.clone().into())
}
