//! PyTorch's type promotion, which canonical operators leave to explicit casts.

use half::{bf16, f16};

use super::Translator;
use super::value::{Stop, Translated, Value, supported};
use crate::ir::{Attr, DType, NodeId};

impl Translator<'_> {
    /// `torch.result_type`: a scalar tensor, and then a number, counts only if it is of a higher
    /// kind (bool, integer, float) than all that outranks it.
    pub(super) fn promoted(&self, values: &[&Value]) -> Translated<DType> {
        let mut by_priority = [None; 3];
        for value in values {
            let (priority, dtype) = match value {
                Value::Bool(_) => (2, DType::Bool),
                Value::Int(_) => (2, DType::I64),
                Value::Float(_) => (2, DType::F32),
                _ => self.type_of(value).map(|ty| (usize::from(ty.ndim() == 0), ty.dtype))?,
            };
            let best = &mut by_priority[priority];
            *best = Some(best.map_or(Ok(dtype), |best| common(best, dtype))?);
        }
        let dtypes = by_priority.into_iter().flatten();
        dtypes.reduce(|a, b| if kind(b) > kind(a) { b } else { a }).ok_or(Stop::Unsupported)
    }

    /// The result type of an operator that gives floats even for integers.
    pub(super) fn promoted_float(&self, values: &[&Value]) -> Translated<DType> {
        self.promoted(values).map(|dtype| if dtype.is_float() { dtype } else { DType::F32 })
    }

    /// `value` as an operand of an operator on `dtype`.
    pub(super) fn operand(&mut self, value: &Value, dtype: DType) -> Translated<NodeId> {
        match value {
            Value::Tensor(_) => self.read_as(value, dtype),
            Value::Float(number) if dtype.is_float() => self.b.literal(*number),
            _ => self.b.literal(element(value, dtype)?),
        }
    }

    /// As [`Self::operand`], for an operator that rounds a number to `dtype` before it computes.
    pub(super) fn rounded_operand(&mut self, value: &Value, dtype: DType) -> Translated<NodeId> {
        match (value.float(), dtype) {
            (Ok(number), DType::BF16) => self.b.literal(bf16::from_f32(number as f32).to_f64()),
            (Ok(number), DType::F16) => self.b.literal(f16::from_f32(number as f32).to_f64()),
            (Ok(_), DType::F8E4M3 | DType::F8E5M2) if !value.equals(0.0) => Err(Stop::Unsupported),
            _ => self.operand(value, dtype),
        }
    }

    /// `value` as a tensor of `dtype`, even if it is a number.
    pub(super) fn materialize(&mut self, value: &Value, dtype: DType) -> Translated<NodeId> {
        match value {
            Value::Tensor(_) => self.read_as(value, dtype),
            _ => self.b.full(element(value, dtype)?, &[], dtype),
        }
    }

    pub(super) fn read_as(&mut self, value: &Value, dtype: DType) -> Translated<NodeId> {
        let x = self.read(value)?;
        self.b.cast(x, dtype)
    }
}

/// The number `value` as an element of a tensor of `dtype`.
pub(super) fn element(value: &Value, dtype: DType) -> Translated<Attr> {
    let whole = match (value, dtype.integer_range()) {
        (_, Some(_)) if dtype == DType::Bool => return Ok((value.float()? != 0.0).into()),
        (Value::Int(symbolic), _) if !symbolic.is_static() => return Ok(symbolic.clone().into()),
        (Value::Int(whole), None) => return Ok(whole.clone().into()),
        (_, None) => return Ok(value.float()?.into()),
        (Value::Int(_), _) => value.constant()?,
        _ => value.float()? as i64,
    };
    // A number that the dtype cannot hold wraps around.
    let wrap =
        |(low, high): (i128, i128)| (i128::from(whole) - low).rem_euclid(high - low + 1) + low;
    let wrapped = dtype.integer_range().map(wrap).and_then(|n| i64::try_from(n).ok());
    wrapped.map(Attr::from).ok_or(Stop::Unsupported)
}

fn kind(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

/// `torch.promote_types`.
fn common(a: DType, b: DType) -> Translated<DType> {
    if a == b {
        return Ok(a);
    }
    supported(![a, b].iter().any(|dtype| dtype.is_float() && dtype.bytes() == 1))?;
    if kind(a) != kind(b) {
        return Ok(if kind(a) > kind(b) { a } else { b });
    }
    let mut narrowest_first = [a, b, DType::I16, DType::F32].into_iter();
    let both = narrowest_first.find(|c| kind(*c) == kind(a) && c.holds(a) && c.holds(b));
    both.ok_or(Stop::Unsupported)
}
