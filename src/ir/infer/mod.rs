//! The type rules that the operator table names.
//!
//! Sizes that are not static get the benefit of the doubt: a rule refuses only what is proved wrong.

mod attention;
mod collective;
mod compute;
mod layout;

pub(super) use attention::*;
pub(super) use collective::*;
pub(super) use compute::*;
pub(super) use layout::*;

use itertools::Itertools;

use super::{Attr, DType, Int, Operator, TensorType, Type};

type Inferred = Result<Type, String>;

/// Is called only with as many operands as the operator's arity allows.
pub(super) type TypeRule = fn(&Operator, &[&Type]) -> Inferred;

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}

fn tensor(ty: &Type) -> Result<&TensorType, String> {
    ty.tensor().ok_or_else(|| "needs a tensor".to_owned())
}

/// Whether nothing proves that the shapes differ, outside the dimension `except`.
fn shapes_agree(a: &[Int], b: &[Int], except: Option<usize>) -> bool {
    let agree = |dim: usize| Some(dim) == except || !a[dim].differs_from(&b[dim]);
    a.len() == b.len() && (0..a.len()).all(agree)
}

fn broadcast_shapes(a: &[Int], b: &[Int]) -> Result<Vec<Int>, String> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (size, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        let one = Int::Const(1);
        if *size == one || (!size.is_static() && other.is_static() && *other != one) {
            *size = other.clone();
        } else if size.is_static() && other.is_static() {
            let widen = |a, b| if a == 1 { Some(b) } else { (b == 1 || a == b).then_some(a) };
            let clash = || format!("sizes {size} and {other} do not broadcast");
            *size = size.zip(other, widen).ok_or_else(clash)?;
        }
    }
    Ok(shape)
}

/// Checks that `value` can be an element of a tensor of `dtype`.
fn element(value: &Attr, dtype: DType) -> Result<(), String> {
    require(dtype.is_float() || value.as_int().is_some(), "the value must be a whole number")
}

pub(super) fn call(operator: &Operator, operands: &[&Type]) -> Inferred {
    let listed = operator.collectives();
    if operator.inner_collectives().count() < listed.len() {
        let kinds = super::inner_kinds().map(|(name, _)| name).sorted().dedup().join(", ");
        return Err(format!(
            "each of its `collectives` must be `KIND(TYPE, GROUP)`; the kinds are {kinds}"
        ));
    }
    declared(operator, operands)
}

pub(super) fn declared(operator: &Operator, operands: &[&Type]) -> Inferred {
    let mut known = true;
    for attr in operator.attrs() {
        attr.walk(&mut |attr| known &= !matches!(attr, Attr::Operand(i) if *i >= operands.len()));
    }
    require(known, "its arguments name an operand that it does not have")?;
    Ok(operator.result().clone())
}

pub(super) fn literal(operator: &Operator, _: &[&Type]) -> Inferred {
    Ok(if operator.value().as_int().is_some() { Type::Integer } else { Type::Real })
}

pub(super) fn full(operator: &Operator, _: &[&Type]) -> Inferred {
    element(operator.value(), operator.dtype())?;
    Ok(TensorType::new(operator.dtype(), operator.shape()).into())
}

pub(super) fn iota(operator: &Operator, _: &[&Type]) -> Inferred {
    Ok(TensorType::new(DType::I64, [operator.size().clone()]).into())
}

pub(super) fn item(_: &Operator, operands: &[&Type]) -> Inferred {
    let x = tensor(operands[0])?;
    require(!x.dtype.is_float() && x.numel() == Int::Const(1), "needs a single integer")?;
    Ok(Type::Integer)
}

pub(super) fn get(operator: &Operator, operands: &[&Type]) -> Inferred {
    let Type::Tuple(items) = operands[0] else { return Err("needs a tuple".to_owned()) };
    let index = operator.index().as_const().and_then(|index| usize::try_from(index).ok());
    index.and_then(|index| items.get(index)).cloned().ok_or_else(|| "no such result".to_owned())
}
