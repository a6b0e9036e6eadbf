//! Lists the collectives of an opaque call as it is translated, with their groups and their types.

use std::collections::HashMap;

use super::recognize::Finder;
use crate::import::torch::aten::untyped::Hidden;
use crate::import::torch::aten::value::{Call, Value};
use crate::import::torch::aten::{Translator, recorded_type};
use crate::import::torch::program::{Argument, Body};
use crate::import::torch::schema::Schema;
use crate::import::trace::named_group;
use crate::ir::{Attr, NodeId, Type};

impl Translator<'_> {
    /// The `collectives` of the opaque call that has these `arguments` and `operands`.
    pub(super) fn inner_collectives(
        &mut self,
        target: &str,
        call: &Call,
        arguments: &Attr,
        operands: &[NodeId],
        result: &Type,
    ) -> Vec<Attr> {
        let mut variables = HashMap::new();
        call.values().filter_map(Value::subgraph).for_each(|body| note_types(body, &mut variables));
        let type_of = &|attr: &Attr| match attr {
            Attr::Operand(index) => {
                let (id, steps) = (operands[*index], &self.b.steps);
                Some(self.hidden.get(&id).map_or_else(|| steps[id.0].ty.clone(), Hidden::stand_in))
            }
            Attr::Form(form, name) if &**form == "variable" => {
                variables.get(name.first()?.as_text()?).cloned()
            }
            _ => None,
        };
        let group =
            &|name: &str| Some((named_group(name), self.job.group_size(name, self.rank).ok()?));
        let (world_size, assumptions) = (self.job.world_size, &mut self.assumptions);
        let arguments = arguments.as_list().unwrap_or_default();
        Finder { world_size, group, type_of, assumptions }.in_call(target, arguments, result)
    }

    /// The `arguments` of an opaque call with its group as a group, since the same ranks may have
    /// another name where the plan runs. If the call is not known to communicate, the parameter's
    /// name must say that it takes a group.
    pub(super) fn with_named_group(
        &self,
        call: &Call,
        schema: Option<&Schema>,
        communicates: bool,
        arguments: Attr,
    ) -> Attr {
        let named = |attr: &Attr| {
            let is_shared = |name: &&str| self.job.group_size(name, self.rank).is_ok_and(|n| n > 1);
            attr.as_text().filter(is_shared).map_or_else(|| attr.clone(), named_group)
        };
        let is_functional = call.namespace.starts_with("_c10d") || call.namespace == "_dtensor";
        let takes_group =
            |name: &str| is_functional || communicates || name.contains("group") || name == "pg";
        let name_at = |at: usize| schema.and_then(|x| x.parameters.get(at)).map_or("", |p| &p.name);
        let Some(items) = arguments.as_list() else { return arguments };
        Attr::list(items.iter().enumerate().map(|(at, item)| match item {
            Attr::Keyword(name, value) if takes_group(name) => {
                Attr::Keyword(name.clone(), named(value).into())
            }
            _ if takes_group(name_at(at)) => named(item),
            _ => item.clone(),
        }))
    }
}

/// Notes the recorded types of the variables of `body` and of its subgraphs.
fn note_types<'a>(body: &'a Body, types: &mut HashMap<&'a str, Type>) {
    let results = body.statements.iter().map(|statement| (&statement.name, &statement.recorded));
    for (name, recorded) in body.inputs.iter().map(|(name, own)| (name, own)).chain(results) {
        let hidden = Hidden::of(recorded).map(|hidden| hidden.stand_in());
        types.insert(name, hidden.unwrap_or_else(|| recorded_type(recorded)));
    }
    for statement in &body.statements {
        statement.walk(&mut |argument| {
            if let Argument::Subgraph(inner) = argument {
                note_types(inner, types);
            }
        });
    }
}
