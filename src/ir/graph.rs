//! A graph, well typed by construction.

use std::collections::{BTreeMap, HashSet};
use std::ops::Index;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{Attr, Class, Group, Op, Operator, Original, Replication, Symmetry, Type};

/// A node's place in its graph's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub usize);

#[derive(Clone, Debug)]
pub(crate) struct Node {
    /// Unique in the graph. Empty for a literal, which is written where it is used.
    pub name: Arc<str>,
    pub operator: Operator,
    pub operands: Vec<NodeId>,
    pub ty: Type,
    pub replication: Replication,
    pub symmetry: Symmetry<NodeId>,
    /// The line of the user's program that this came from, as `file.py:12`.
    pub source: Option<Arc<str>>,
    /// The PyTorch call whose translation ended in this node, or in one that this was made for.
    pub original: Option<Arc<Original>>,
    /// The pinned group that it is in. Its members run together and fuse only with each other.
    pub pin: Option<usize>,
}

impl Node {
    pub fn op(&self) -> Op {
        self.operator.op()
    }
}

/// An input that the program overwrites, and its value afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Update {
    pub input: NodeId,
    pub value: NodeId,
}

/// One program for all ranks. Nodes come after their operands, in the order in which they run.
#[derive(Clone, Debug)]
pub(crate) struct Graph {
    world_size: usize,
    nodes: Vec<Node>,
    /// Every name in use, with the last suffix that was tried to make it unique.
    names: FxHashMap<Arc<str>, usize>,
    pub outputs: Vec<NodeId>,
    pub updates: Vec<Update>,
    /// Names for groups. The text format makes up those that are missing.
    pub group_names: Vec<(String, Group)>,
    /// The inputs whose values come with the graph: for each rank, row-major little-endian bytes.
    pub stored: BTreeMap<String, Vec<Arc<[u8]>>>,
    /// What import had to take on trust, in words for the user.
    pub assumptions: Vec<String>,
    /// What import made up, and the results depend on. Each may end in `; ` and what would settle it.
    pub guesses: Vec<String>,
}

impl Graph {
    pub fn new(world_size: usize) -> Self {
        Self {
            world_size,
            nodes: vec![],
            names: FxHashMap::default(),
            outputs: vec![],
            updates: vec![],
            group_names: vec![],
            stored: BTreeMap::new(),
            assumptions: vec![],
            guesses: vec![],
        }
    }

    /// A graph for the same job, with no nodes yet.
    pub(super) fn emptied(&self) -> Self {
        Self {
            group_names: self.group_names.clone(),
            stored: self.stored.clone(),
            assumptions: self.assumptions.clone(),
            guesses: self.guesses.clone(),
            ..Self::new(self.world_size)
        }
    }

    pub fn world_size(&self) -> usize {
        self.world_size
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> + Clone {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId(index), node))
    }

    /// The inputs in order, the stored ones included.
    pub fn inputs(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.nodes().filter(|(_, node)| node.op() == Op::Input)
    }

    /// The values that outlive the program: its outputs, then the new values of its inputs.
    pub fn results(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.iter().copied().chain(self.updates.iter().map(|update| update.value))
    }

    pub fn add_input(
        &mut self,
        name: &str,
        ty: Type,
        replicated: Option<Group>,
    ) -> Result<NodeId, String> {
        if self.names.contains_key(name) {
            return Err(format!("the name `{name}` is taken"));
        }
        if replicated.as_ref().is_some_and(|sets| !ty.shape().iter().all(|n| sets.agrees_on(n))) {
            return Err(format!(
                "`{name}` is said to be replicated on ranks where its shape differs"
            ));
        }
        let replicated = replicated.map_or(Attr::None, Attr::Group);
        let attrs = [("name", name.into()), ("result", ty.into()), ("replicated", replicated)];
        self.add(name, Op::Input, &[], &attrs)
    }

    pub fn add_literal(&mut self, value: impl Into<Attr>) -> Result<NodeId, String> {
        self.add("", Op::Literal, &[], &[("value", value.into())])
    }

    /// Appends a node, or says why it is ill typed. A suffix is added to `name` if it is taken,
    /// and the operator's name stands in if it is empty.
    pub fn add(
        &mut self,
        name: &str,
        op: Op,
        operands: &[NodeId],
        attrs: &[(&str, Attr)],
    ) -> Result<NodeId, String> {
        let types = operands.iter().map(|&id| &self[id].ty).collect_vec();
        let (operator, ty) = Operator::new(op, attrs, &types)?;
        Ok(self.add_typed(name, operator, operands.to_vec(), ty))
    }

    /// Appends a node whose type is already known to follow from its operands'.
    pub fn add_typed(
        &mut self,
        name: &str,
        operator: Operator,
        operands: Vec<NodeId>,
        ty: Type,
    ) -> NodeId {
        let name = match (operator.op(), name) {
            (Op::Literal, _) => "".into(),
            (op, "") => self.claim(op.name()),
            _ => self.claim(name),
        };
        let replication =
            Replication::of(&operator, operands.iter().map(|&id| &self[id].replication));
        let symmetry = self.symmetry(&operator, &operands, &ty);
        self.nodes.push(Node {
            symmetry,
            name,
            operator,
            operands,
            ty,
            replication,
            source: None,
            original: None,
            pin: None,
        });
        NodeId(self.nodes.len() - 1)
    }

    /// Appends a node of another graph, on operands of the same types as its own.
    pub fn add_copy(&mut self, node: &Node, operands: Vec<NodeId>) -> NodeId {
        let id = self.add_typed(&node.name, node.operator.clone(), operands, node.ty.clone());
        self.set_source(id, node.source.clone());
        self.set_original(id, node.original.clone());
        self.set_pin(id, node.pin);
        id
    }

    pub fn add_update(&mut self, update: Update) -> Result<(), String> {
        let (input, value) = (&self[update.input], &self[update.value]);
        if input.op() != Op::Input || self.updates.iter().any(|u| u.input == update.input) {
            return Err(format!("`{}` is not an input, or is updated twice", input.name));
        }
        if input.ty != value.ty {
            return Err(format!("`{}` is {}, not {}", input.name, input.ty, value.ty));
        }
        self.updates.push(update);
        Ok(())
    }

    pub fn set_source(&mut self, id: NodeId, source: Option<Arc<str>>) {
        self.nodes[id.0].source = source;
    }

    pub fn set_original(&mut self, id: NodeId, original: Option<Arc<Original>>) {
        self.nodes[id.0].original = original;
    }

    pub fn set_pin(&mut self, id: NodeId, pin: Option<usize>) {
        self.nodes[id.0].pin = pin;
    }

    /// Makes `members` a pinned group, unless they already are one.
    pub fn add_pin(&mut self, members: &[NodeId]) -> Result<(), String> {
        let members = members.iter().copied().sorted().dedup().collect_vec();
        if self.pins().contains(&members) {
            return Ok(());
        }
        let pin = self.nodes.iter().filter_map(|node| node.pin).max().map_or(0, |last| last + 1);
        for id in members {
            let node = &self[id];
            let why = match node.op() {
                Op::Input | Op::Literal => "it is not computed",
                _ if node.pin.is_some() => "it is in another pinned group",
                _ => {
                    self.set_pin(id, Some(pin));
                    continue;
                }
            };
            return Err(format!("cannot pin `{}`: {why}", node.name));
        }
        Ok(())
    }

    /// The members of each pinned group, all in order.
    pub fn pins(&self) -> Vec<Vec<NodeId>> {
        let pinned = self.nodes().filter_map(|(id, node)| Some((node.pin?, id)));
        pinned.into_group_map().into_values().sorted().collect()
    }

    /// For each node, whether it has an effect or something that lasts depends on it.
    pub fn liveness(&self) -> Vec<bool> {
        let mut live = self.nodes.iter().map(|node| node.operator.has_effect()).collect_vec();
        self.results().for_each(|id| live[id.0] = true);
        for (id, node) in self.nodes().rev() {
            if live[id.0] {
                node.operands.iter().for_each(|operand| live[operand.0] = true);
            }
        }
        live
    }

    /// The graph without its dead nodes. Inputs stay.
    pub fn pruned(&self) -> Self {
        let live = self.liveness();
        self.keeping(|id| live[id.0] || self[id].op() == Op::Input)
    }

    pub fn collectives(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.nodes().filter(|(_, node)| node.op().is(Class::Collective))
    }

    /// The nodes whose pairs of real numbers PyTorch holds as complex tensors.
    pub fn complex_values(&self) -> HashSet<NodeId> {
        let held = self.nodes().filter_map(|(id, node)| match node.op() {
            Op::AsComplex => Some(id),
            Op::AsReal => Some(node.operands[0]),
            _ => None,
        });
        held.collect()
    }

    fn claim(&mut self, wanted: &str) -> Arc<str> {
        let mut name: Arc<str> = wanted.into();
        while self.names.contains_key(&name) {
            let suffix = self.names.entry(wanted.into()).or_default();
            *suffix += 1;
            name = format!("{wanted}_{suffix}").into();
        }
        self.names.insert(name.clone(), 0);
        name
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}
