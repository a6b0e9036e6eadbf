//! Counts the arithmetic of attention, as an operator or as an opaque call. Knows nothing of any GPU.

use itertools::Itertools;

use super::{elements, largest};
use crate::ir::{Attr, DType, Int, Op, Operator, TensorType, Type};

/// A backward pass has five products where the forward pass has two.
const BACKWARD_WORK: f64 = 2.5;

/// The floating-point operations of `operator` and the dtype they are in, if it is attention.
pub(super) fn flops(operator: &Operator, operands: &[&Type]) -> Option<(f64, DType)> {
    if !operator.op().attends() {
        return of_call(operator, operands);
    }
    let tensors = operands.iter().filter_map(|ty| ty.tensor()).next_tuple()?;
    let offset = operator.causal().then(|| operator.offset());
    of_tensors(tensors, offset, operator.op() == Op::AttentionBackward)
}

fn of_call(call: &Operator, operands: &[&Type]) -> Option<(f64, DType)> {
    let name = call.target().strip_prefix("aten.")?.trim_start_matches('_');
    if !name.starts_with("scaled_dot_product_") {
        return None;
    }
    let (arguments, backward) = (call.args(), name.contains("_backward"));
    let tensors = arguments.iter().filter_map(|argument| match value(argument) {
        Attr::Operand(index) => operands.get(*index)?.tensor(),
        _ => None,
    });
    // A backward pass is given the output's gradient first.
    let tensors = tensors.skip(backward.into()).next_tuple()?;
    of_tensors(tensors, is_causal(arguments).then_some(&Int::Const(0)), backward)
}

/// Only causal attention has an `offset`. The rank with the greatest one has the most work.
fn of_tensors(
    (query, key, values): (&TensorType, &TensorType, &TensorType),
    offset: Option<&Int>,
    backward: bool,
) -> Option<(f64, DType)> {
    let ([heads @ .., queries, width], [.., keys, _], [.., value_width]) =
        (&*query.shape, &*key.shape, &*values.shape)
    else {
        return None;
    };
    let (queries, keys) = (largest(queries), largest(keys));
    // The number of scores of all the queries that would come before the one at this key.
    let before = |key: f64| key.clamp(0.0, keys).powi(2) / 2.0 + (key - keys).max(0.0) * keys;
    let seen = |offset: f64| before(offset + queries) - before(offset);
    let scores = elements(heads) * offset.map_or(queries * keys, |offset| seen(largest(offset)));
    let forward = 2.0 * scores * (largest(width) + largest(value_width));
    Some((if backward { BACKWARD_WORK * forward } else { forward }, query.dtype))
}

/// Unless it is named, `is_causal` is in every variant the first flag after the dropout rate.
fn is_causal(arguments: &[Attr]) -> bool {
    let named = |argument: &&Attr| matches!(argument, Attr::Keyword(n, _) if &**n == "is_causal");
    let flag = arguments.iter().find(named).map(value).or_else(|| {
        let mut rest = arguments.iter().skip_while(|argument| argument.to_real().is_none());
        rest.find(|argument| matches!(argument, Attr::Bool(_)))
    });
    flag == Some(&Attr::Bool(true))
}

fn value(argument: &Attr) -> &Attr {
    if let Attr::Keyword(_, value) = argument { value } else { argument }
}
