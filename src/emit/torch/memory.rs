//! A graph has only values. This gives a plan's inputs and results their meaning as memory.

use itertools::Itertools;

use super::Writer;
use super::spelling::{self, string};
use crate::ir::{Attr, Node, Op};

impl Writer<'_> {
    /// Refuses, before any work is done, what the graph has wrongly taken for granted.
    pub(super) fn check_memory(&mut self) {
        let graph = self.graph;
        if !graph.updates.is_empty() {
            let inputs = graph.inputs().filter(|(_, input)| !input.ty.is_number());
            let mut inputs = inputs
                .map(|(id, input)| format!("{}: {}", string(&input.name), self.variables[id.0]));
            let updated = graph.updates.iter().map(|update| string(&graph[update.input].name));
            let (inputs, updated) = (inputs.join(", "), updated.format(", "));
            self.lines.push(format!("_check_overlap({{{inputs}}}, [{updated}])"));
        }
        let calls = graph.nodes().filter(|(_, node)| !self.functions.contains_key(&*node.name));
        self.lines.extend(calls.filter_map(|(_, node)| schema_check(node)).unique());
    }

    /// Writes the updates back and returns the outputs.
    pub(super) fn finish(&mut self) -> Result<(), String> {
        let graph = self.graph;
        let inputs = graph.inputs().filter(|(_, input)| !input.ty.is_number());
        let inputs = inputs.map(|(id, _)| &self.variables[id.0]).join(", ");
        let updates = graph.updates.iter().map(|update| {
            self.value(update.value).map(|x| format!("({}, {x})", self.variables[update.input.0]))
        });
        let updates: Vec<_> = updates.try_collect()?;
        let outputs: Vec<_> = graph.outputs.iter().map(|&id| self.value(id)).try_collect()?;
        let (updates, outputs) = (updates.join(", "), spelling::tuple(&outputs));
        self.lines.push(format!("return _finish([{inputs}], [{updates}], {outputs})"));
        Ok(())
    }
}

/// For a call of a custom operator, compares the arguments that it only reads with its schema.
fn schema_check(node: &Node) -> Option<String> {
    let is_emitted = node.op() == Op::Call && node.operator.kept().is_none();
    let target = is_emitted.then(|| node.operator.target())?;
    let target = target.strip_prefix("torch.ops.").unwrap_or(target);
    if ["aten", "prims", "higher_order", "_operator", "operator", "math", "torch"]
        .contains(&target.split('.').next()?)
    {
        return None;
    }
    let arguments = node.operator.args().iter().enumerate();
    let read = arguments.filter(|(_, argument)| is_only_read(argument));
    let mut read = read.map(|(position, argument)| match argument {
        Attr::Keyword(name, _) => string(name),
        _ => position.to_string(),
    });
    let operator = super::call::function(target).ok()?;
    Some(format!("_check_reads({operator}, [{}])", read.join(", ")))
}

fn is_only_read(argument: &Attr) -> bool {
    match argument {
        Attr::Operand(_) => true,
        Attr::Keyword(_, value) => is_only_read(value),
        Attr::List(items) => items.iter().any(is_only_read),
        _ => false,
    }
}
