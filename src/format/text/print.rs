//! Writes a graph as text that parses back to the same graph.

use itertools::Itertools;

use super::{Scope, version_of};
use crate::ir::{Attr, Graph, Group, Node, NodeId, Op};

/// A name for each group that a graph uses, the world aside.
pub(crate) struct GroupNames(pub Vec<(String, Group)>);

impl GroupNames {
    pub fn of(graph: &Graph) -> Self {
        let mut used = vec![];
        for attr in graph.nodes().flat_map(|(_, node)| node.operator.attrs()) {
            attr.walk(&mut |attr| used.extend(attr.as_group().filter(|group| !group.is_world())));
        }
        let mut scope = Scope::new(graph.world_size());
        let named = used.into_iter().unique().filter_map(|group| {
            let given =
                graph.group_names.iter().filter(|(_, g)| g == group).map(|(name, _)| name.clone());
            let mut names = given.chain((0..).map(|n| format!("g{n}")));
            Some((names.find(|name| scope.declare(name, group.clone()).is_ok())?, group.clone()))
        });
        Self(named.collect())
    }

    pub fn name(&self, group: &Group) -> String {
        self.0.iter().find(|(_, g)| g == group).map_or("world", |(name, _)| name).to_owned()
    }

    pub fn spell(&self, attr: &Attr) -> String {
        attr.spell(&|group| self.name(group))
    }

    /// The right side of a node's definition.
    pub fn expression(&self, graph: &Graph, node: &Node) -> String {
        let operands = node.operands.iter().map(|&id| reference(graph, id));
        let attrs = node
            .operator
            .named_attrs()
            .map(|(name, value)| format!("{name}={}", self.spell(value)));
        format!("{}({})", node.op().name(), operands.chain(attrs).format(", "))
    }
}

/// The text of a `.graph` file, whose stored inputs are in `weights_file`.
pub(crate) fn print(graph: &Graph, weights_file: Option<&str>) -> String {
    format!("commsat graph {}\n{}", version_of(graph), print_body(graph, weights_file))
}

/// The text after the version line.
pub(crate) fn print_body(graph: &Graph, weights_file: Option<&str>) -> String {
    let (groups, quoted) = (GroupNames::of(graph), |text: &str| Attr::from(text).to_string());
    let mut head = vec![format!("world {}", graph.world_size())];
    head.extend(groups.0.iter().map(|(name, group)| format!("group {name} = {group}")));
    head.extend(weights_file.map(|file| format!("weights {}", quoted(file))));
    head.extend(graph.guesses.iter().map(|text| format!("guess {}", quoted(text))));
    head.extend(graph.assumptions.iter().map(|text| format!("assume {}", quoted(text))));

    let inputs = graph.inputs().map(|(_, node)| {
        let stored = weights_file.is_some() && graph.stored.contains_key(&*node.name);
        let replicated = match node.operator.replicated() {
            None => String::new(),
            Some(sets) if sets.is_world() => " replicated".to_owned(),
            Some(sets) => format!(" replicated({})", groups.name(sets)),
        };
        format!(
            "{} {}: {}{replicated}",
            if stored { "stored" } else { "input" },
            node.name,
            node.ty
        )
    });

    let computed = graph.nodes().filter(|(_, node)| !matches!(node.op(), Op::Input | Op::Literal));
    let definitions = computed.map(|(_, node)| {
        let source =
            node.source.as_ref().map(|line| format!(" @ {}", quoted(line))).unwrap_or_default();
        let original = node.original.as_ref().map_or(String::new(), |call| {
            format!(" from {} {}", quoted(&call.target), Attr::List(call.args.clone()))
        });
        format!("{}: {} = {}{source}{original}", node.name, node.ty, groups.expression(graph, node))
    });

    let names = |pin: Vec<NodeId>| pin.iter().map(|&id| &graph[id].name).join(", ");
    let pins = graph.pins().into_iter().map(|pin| format!("pin {}", names(pin)));

    let updates = graph.updates.iter();
    let updates =
        updates.map(|u| format!("update {} = {}", graph[u.input].name, reference(graph, u.value)));
    let outputs = graph.outputs.iter().map(|&id| format!("output {}", reference(graph, id)));

    let sections = [
        head,
        inputs.collect(),
        definitions.collect(),
        pins.chain(updates).chain(outputs).collect(),
    ];
    sections
        .iter()
        .filter(|lines| !lines.is_empty())
        .map(|lines| lines.join("\n") + "\n")
        .join("\n")
}

fn reference(graph: &Graph, id: NodeId) -> String {
    let node = &graph[id];
    if node.op() == Op::Literal { node.operator.value().to_string() } else { node.name.to_string() }
}
