//! The types of opaque calls in a file that records none, as far as the operands tell them.

use std::sync::Arc;

use itertools::Itertools;

use super::Translator;
use super::value::{Call, Stop, Translated, Value, is_listed};
use crate::import::torch::program::Recorded;
use crate::ir::{DType, TensorType, Type};

/// These give the type of their first argument, if that is a float tensor.
const LIKE_FIRST: &str = "acos asin atan cosh cumprod digamma elu_backward erfc erfinv frac \
    gelu_backward hardsigmoid hardswish index_put _unsafe_index_put lgamma linalg_cholesky \
    _log_softmax_backward_data logcumsumexp logit mish scatter scatter_add scatter_reduce \
    sigmoid_backward silu_backward sinh _softmax_backward_data tan tanh_backward \
    threshold_backward _unsafe_masked_index_put_accumulate";

/// What is known of a value that graphs have no type for.
#[derive(Clone)]
pub(super) enum Hidden {
    /// As [`Recorded::Bits`].
    Bits(TensorType),
    Dict(Vec<(Arc<str>, Type)>),
}

impl Hidden {
    pub fn of(recorded: &Recorded) -> Option<Self> {
        match recorded {
            Recorded::Bits(ty) => Some(Self::Bits(ty.clone())),
            _ => None,
        }
    }

    /// A type with as many bytes.
    pub fn stand_in(&self) -> Type {
        match self {
            Self::Bits(ty) => ty.clone().into(),
            Self::Dict(_) => Type::Unknown,
        }
    }
}

impl Translator<'_> {
    pub(super) fn inferred_type(&self, call: &Call) -> Translated<Type> {
        let argument = |position: usize, name: &str| {
            call.arguments.get(position).or(call.keyword(name)).unwrap_or(&Value::None)
        };
        let tensor = |position: usize| self.type_of(argument(position, ""));
        let tuple = |items: Vec<TensorType>| Type::Tuple(items.into_iter().map_into().collect());
        let is_attention = call.name.trim_start_matches('_').starts_with("scaled_dot_product_");
        Ok(match (call.namespace, call.name, self.hidden(argument(0, ""))) {
            ("_c10d_functional", "all_reduce", _) => tensor(0)?.into(),
            ("_operator", "getitem", Some(Hidden::Dict(entries))) => {
                let key = argument(1, "").text()?;
                entries.iter().find(|(name, _)| **name == *key).ok_or(Stop::Unknown)?.1.clone()
            }
            ("aten", "scaled_dot_product_attention", _) => {
                attended(&tensor(0)?, &tensor(2)?)?.into()
            }
            ("aten", name, _) if is_attention && name.ends_with("_backward") => {
                tuple((1..=3).map(tensor).try_collect()?)
            }
            ("aten", ..) if is_attention => tuple(vec![attended(&tensor(0)?, &tensor(2)?)?]),
            ("higher_order", "flex_attention", _) => {
                let output = attended(&tensor(0)?, &tensor(2)?)?;
                let rows = output.shape[..output.ndim() - 1].to_vec();
                tuple(vec![output, TensorType::new(DType::F32, rows)])
            }
            ("higher_order", "flex_attention_backward", _) => {
                tuple((0..3).map(tensor).try_collect()?)
            }
            ("aten", "_grouped_mm" | "_scaled_mm", _) => {
                let (a, b, is_grouped) = (tensor(0)?, tensor(1)?, call.name == "_grouped_mm");
                let ([a_groups @ .., rows, _], [b_groups @ .., _, columns]) =
                    (&*a.shape, &*b.shape)
                else {
                    return Err(Stop::Unknown);
                };
                let groups = match (a_groups, b_groups) {
                    ([], []) if is_grouped => self.type_of(argument(2, "offs"))?.shape.to_vec(),
                    ([groups], [_]) => vec![groups.clone()],
                    _ => vec![],
                };
                let dtype = argument(if is_grouped { 4 } else { 6 }, "out_dtype").dtype()?;
                let shape = groups.into_iter().chain([rows.clone(), columns.clone()]);
                TensorType::new(dtype.unwrap_or(a.dtype), shape).into()
            }
            ("aten", "histc", _) => {
                TensorType::new(tensor(0)?.dtype, [argument(1, "bins").or(100).int()?]).into()
            }
            ("aten", "native_dropout", _) => {
                tuple(vec![tensor(0)?, tensor(0)?.with_dtype(DType::Bool)])
            }
            ("prims", "inductor_random", _) => {
                let dtype = argument(4, "dtype").dtype()?.unwrap_or(DType::F32);
                TensorType::new(dtype, argument(0, "size").ints()?).into()
            }
            ("aten", name, _) if is_listed(LIKE_FIRST, name) && tensor(0)?.dtype.is_float() => {
                tensor(0)?.into()
            }
            _ => return Err(Stop::Unknown),
        })
    }

    pub(super) fn hidden_result(&self, call: &Call) -> Translated<Hidden> {
        let first = call.arguments.first().unwrap_or(&Value::None);
        match (call.namespace, call.name) {
            ("_c10d_functional", "all_reduce" | "broadcast" | "wait_tensor") => {
                self.hidden(first).cloned().ok_or(Stop::Unknown)
            }
            // The result has a new version of each tensor that the kernel writes.
            ("higher_order", "triton_kernel_wrapper_functional") => {
                let Some(Value::Dict(entries)) = call.keyword("kwargs") else {
                    return Err(Stop::Unknown);
                };
                let typed = entries.iter().filter_map(|(name, value)| {
                    Some((name.text().ok()?.into(), self.type_of(value).ok()?.into()))
                });
                Ok(Hidden::Dict(typed.collect()))
            }
            _ => Err(Stop::Unknown),
        }
    }

    /// Keeps what the file records of a value that graphs have no type for.
    pub(super) fn note_hidden(&mut self, value: &Value, recorded: &Recorded) {
        if let (Value::Tensor(tensor), Some(hidden)) = (value, Hidden::of(recorded)) {
            self.hidden.insert(self.memory.model(*tensor), hidden);
        }
    }

    fn hidden(&self, value: &Value) -> Option<&Hidden> {
        self.hidden.get(&self.memory.model(value.tensor().ok()?))
    }
}

/// A row of values for each query.
fn attended(query: &TensorType, values: &TensorType) -> Translated<TensorType> {
    let (last, width) =
        query.ndim().checked_sub(1).zip(values.shape.last()).ok_or(Stop::Unknown)?;
    Ok(query.with_size(last, width.clone()))
}
