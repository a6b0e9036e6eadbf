//! What a call does to memory, where the job gives its operator's schema.

use crate::import::torch::aten::memory::Tensor;
use crate::import::torch::aten::value::{Call, Value};
use crate::import::torch::schema::{Parameter, Schema};

/// The tensors that the call overwrites.
pub(super) fn written(schema: &Schema, call: &Call) -> Vec<Tensor> {
    arguments(schema, call, |parameter| parameter.is_written).flat_map(Value::tensors).collect()
}

/// The argument that the call overwrites and returns as its only result.
pub(super) fn returned<'a>(schema: &'a Schema, call: &'a Call) -> Option<&'a Value> {
    let [result @ Parameter { is_written: true, .. }] = &*schema.results else { return None };
    arguments(schema, call, |parameter| parameter.alias_set == result.alias_set).next()
}

/// The tensors that a result may be a view of.
pub(super) fn viewed(schema: &Schema, call: &Call) -> Vec<Tensor> {
    let is_viewed = |parameter: &Parameter| {
        let mut results = schema.results.iter();
        parameter.alias_set.is_some() && results.any(|r| r.alias_set == parameter.alias_set)
    };
    arguments(schema, call, is_viewed).flat_map(Value::tensors).collect()
}

fn arguments<'a>(
    schema: &'a Schema,
    call: &'a Call,
    is_wanted: impl Fn(&Parameter) -> bool,
) -> impl Iterator<Item = &'a Value> {
    let wanted = schema.parameters.iter().enumerate().filter(move |(_, p)| is_wanted(p));
    wanted.filter_map(|(position, p)| call.keyword(&p.name).or(call.arguments.get(position)))
}
