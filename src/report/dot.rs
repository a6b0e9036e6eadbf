//! A graph in the language of Graphviz.

use crate::ir::{Graph, Op};

pub(crate) fn dot(graph: &Graph) -> String {
    let escaped =
        |text: String| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let mut lines =
        vec!["digraph plan {".to_owned(), "  node [shape=box, style=filled]".to_owned()];
    for (id, node) in graph.nodes() {
        let (label, colour) = match node.operator.literal() {
            Some(value) => (value.to_string(), "white"),
            None if node.op() == Op::Input => (format!("{}\n{}", node.name, node.ty), "lightblue"),
            None => {
                let colour = if node.operator.communicates() { "orange" } else { "whitesmoke" };
                (format!("{} = {}\n{}", node.name, node.op().name(), node.ty), colour)
            }
        };
        lines.push(format!("  n{} [label=\"{}\", fillcolor={colour}]", id.0, escaped(label)));
        lines.extend(node.operands.iter().map(|operand| format!("  n{} -> n{}", operand.0, id.0)));
    }
    let outputs = graph.outputs.iter().enumerate().map(|(index, &id)| (format!("out{index}"), id));
    let updates = graph
        .updates
        .iter()
        .map(|update| (format!("update {}", graph[update.input].name), update.value));
    for (index, (label, id)) in outputs.chain(updates).enumerate() {
        lines.push(format!(
            "  r{index} [label=\"{}\", fillcolor=palegreen]\n  n{} -> r{index}",
            escaped(label),
            id.0
        ));
    }
    lines.join("\n") + "\n}\n"
}
