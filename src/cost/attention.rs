//! Counts the arithmetic of PyTorch's fused attention operators. Knows nothing of any GPU.

use itertools::Itertools;

use super::{elements, largest};
use crate::ir::{Attr, DType, Operator, Type};

/// A backward pass has five products where the forward pass has two.
const BACKWARD_WORK: f64 = 2.5;

/// The floating-point operations of `call` and the dtype they are in, if it is attention.
pub(super) fn flops(call: &Operator, operands: &[&Type]) -> Option<(f64, DType)> {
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
    let (query, key, values) = tensors.skip(backward.into()).next_tuple()?;
    let ([queries @ .., width], [.., keys, _], [.., value_width]) =
        (&*query.shape, &*key.shape, &*values.shape)
    else {
        return None;
    };
    let scores = elements(queries) * largest(keys) * if is_causal(arguments) { 0.5 } else { 1.0 };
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
