//! Hands a call to the family of its operator. The in-place, `out=` and `_foreach_` forms are taken
//! apart here, so a family sees only the plain one.

use itertools::Itertools;

use super::value::{Call, Stop, Translated, Value, out_of_place, supported};
use super::{
    Translator, activation, attention, channel_norm, collective, complex, composite, einsum,
    factory, gradient, host, index, layout, loss, network, pointwise, product, python, reduction,
    view,
};
use crate::import::torch::program::Recorded;

type Family = fn(&mut Translator, &Call) -> Translated<Value>;

const ATEN_FAMILIES: &[Family] = &[
    view::translate,
    pointwise::translate,
    product::translate,
    reduction::translate,
    layout::translate,
    activation::translate,
    factory::translate,
    index::translate,
    network::translate,
    attention::translate,
    gradient::translate,
    channel_norm::translate,
    loss::translate,
    einsum::translate,
    host::translate,
    composite::translate,
];

impl Translator<'_> {
    pub(super) fn call(&mut self, call: &Call) -> Translated<Value> {
        let families: &[Family] = match call.namespace {
            "aten" | "prims" => ATEN_FAMILIES,
            namespace if collective::NAMESPACES.contains(&namespace) => &[collective::translate],
            "_operator" | "operator" | "torch" | "profiler" => {
                return match host::translate_python(call) {
                    Err(Stop::Unknown) if call.values().any(|v| !v.tensors().is_empty()) => {
                        python::translate(self, call)
                    }
                    outcome => outcome,
                };
            }
            _ => return Err(Stop::Unknown),
        };
        if let Some(name) = call.name.strip_prefix("_foreach_") {
            return self.for_each(&Call { name, ..call.clone() });
        }
        if let Some(target) = call.keyword("out") {
            let keywords =
                call.keywords.iter().filter(|(name, _)| *name != "out").cloned().collect();
            let value = self.call(&Call { keywords, ..call.clone() })?;
            return self.store(target, &value);
        }
        if let Some(name) = out_of_place(call.name) {
            let target = call.arguments.first().or(call.keyword("self")).ok_or(Stop::Unknown)?;
            let value = self.call(&Call { name, ..call.clone() })?;
            return match name {
                "detach" => Ok(target.clone()),
                _ if view::is_view(name) => {
                    self.memory.redirect(target.tensor()?, value.tensor()?);
                    Ok(target.clone())
                }
                _ => self.store(target, &value),
            };
        }
        if complex::is_involved(call) {
            return complex::translate(self, call);
        }
        let mut outcomes = families.iter().map(|family| family(self, call));
        outcomes
            .find(|outcome| !matches!(outcome, Err(Stop::Unknown)))
            .unwrap_or(Err(Stop::Unknown))
    }

    /// Translates a call of the ATen operator `name`.
    pub(super) fn aten<const N: usize>(
        &mut self,
        name: &str,
        arguments: [Value; N],
    ) -> Translated<Value> {
        self.call(&Call {
            namespace: "aten",
            name,
            overload: "default",
            arguments: arguments.into(),
            keywords: vec![],
            recorded: &Recorded::Nothing,
            picked: None,
        })
    }

    /// Translates `_foreach_NAME` as `NAME` on each tensor of its lists.
    fn for_each(&mut self, call: &Call) -> Translated<Value> {
        let count = call.values().find_map(|value| value.items().ok()).ok_or(Stop::Unknown)?.len();
        // Here one tensor holds the numbers for all the others.
        supported(!(call.name.starts_with("addc") && call.overload == "Tensor"))?;
        let name = if call.name == "norm" { "linalg_vector_norm" } else { call.name };
        // These take a dtype where the operator on one tensor takes dimensions.
        supported(!matches!(call.name, "norm" | "powsum") || call.arguments.len() <= 2)?;
        let results = (0..count).map(|index| {
            let pick = |value: &Value| match value {
                Value::List(items) => items.get(index).cloned().unwrap_or(Value::None),
                _ => value.clone(),
            };
            let arguments = call.arguments.iter().map(pick).collect();
            let keywords = call.keywords.iter().map(|(name, value)| (*name, pick(value))).collect();
            let result = self.call(&Call { name, arguments, keywords, picked: None, ..*call });
            result.map_err(
                |stop| if out_of_place(name).is_some() { stop.midway(index) } else { stop },
            )
        });
        Ok(Value::List(results.try_collect()?))
    }
}
