//! One rank's program in the canonical operators. Knows nothing of ATen or of the other ranks.

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use super::torch::program::Stored;
use crate::ir::{Attr, Class, NodeId, Op, Original, Type};

pub(crate) struct Trace {
    pub rank: usize,
    pub file: Arc<str>,
    pub steps: Vec<Step>,
    /// Each input, with its value when the program ends.
    pub inputs: Vec<(NodeId, NodeId)>,
    pub outputs: Vec<NodeId>,
    /// When the rank starts and awaits its collectives and effects, in order.
    pub events: Vec<Event>,
    /// Each collective that is awaited, with the number of steps before its wait.
    pub waits: Vec<(NodeId, usize)>,
    pub stored: BTreeMap<Arc<str>, Stored>,
    pub assumptions: Vec<String>,
}

/// A node of a graph, except that its group is only a name.
pub(crate) struct Step {
    pub name: Arc<str>,
    pub op: Op,
    /// In the order of the operator table.
    pub attrs: Vec<Attr>,
    pub operands: Vec<NodeId>,
    pub ty: Type,
    pub source: Option<Arc<str>>,
    /// The line of the rank's file, if it is text.
    pub line: Option<usize>,
    /// The call whose translation ends in this step.
    pub original: Option<Arc<Original>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Launch(NodeId),
    Wait(NodeId),
}

impl Step {
    pub fn named_attrs(&self) -> impl Iterator<Item = (&'static str, &Attr)> {
        self.op.info().attrs.iter().map(|spec| spec.name).zip(&self.attrs)
    }

    pub fn attr(&self, name: &str) -> Option<&Attr> {
        self.named_attrs().find(|(known, _)| *known == name).map(|(_, attr)| attr)
    }

    pub fn set_attr(&mut self, name: &str, value: Attr) {
        let index = self.named_attrs().position(|(known, _)| known == name);
        self.attrs[index.expect("the operator table has the attribute")] = value;
    }

    /// The name of a collective's group.
    pub fn group(&self) -> Option<&str> {
        self.op.is(Class::Collective).then(|| self.attr("group")?.as_text())?
    }

    /// The names of the groups that an opaque call holds, in the order of its attributes.
    pub fn inner_groups(&self) -> Vec<&str> {
        let mut names = vec![];
        for attr in self.attrs.iter().filter(|_| self.op == Op::Call) {
            attr.walk(&mut |attr| names.extend(group_name(attr)));
        }
        names
    }
}

/// Stands for the group `name` in the attributes of an opaque call.
pub(crate) fn named_group(name: &str) -> Attr {
    Attr::Form("group".into(), [name.into()].into())
}

/// The name in a [`named_group`].
pub(crate) fn group_name(attr: &Attr) -> Option<&str> {
    let Attr::Form(form, items) = attr else { return None };
    items.first().filter(|_| &**form == "group")?.as_text()
}

impl Trace {
    /// Where a step is written, as an error names it.
    pub fn place(&self, id: NodeId) -> String {
        let Step { name, line, source, .. } = &self[id];
        let line = line.map_or(String::new(), |line| format!(":{line}"));
        let source = source.as_ref().map_or(String::new(), |source| format!(", from {source}"));
        format!("`{name}` in {}{line}{source}", self.file)
    }
}

impl Index<NodeId> for Trace {
    type Output = Step;

    fn index(&self, id: NodeId) -> &Step {
        &self.steps[id.0]
    }
}
