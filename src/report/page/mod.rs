//! One self-contained web page with the graphs and timelines before and after.
//!
//! The page gets its contents as JSON and only ever shows them as text, so that a name in the
//! user's graph cannot become markup.

use serde_json::{Value, json};

use super::summary;
use crate::cost::Cluster;
use crate::ir::{Class, Graph, NodeId, Op};
use crate::optimize::{Optimized, Options, RuleVerdicts};
use crate::schedule::{Stream, timeline};

pub(crate) fn html(optimized: &Optimized, options: &Options, verdicts: &RuleVerdicts) -> String {
    let sides = [("Before", &optimized.given), ("After", &optimized.plan)];
    let contents = json!({
        "summary": summary(optimized, options, verdicts, None),
        "sides": sides.map(|(title, graph)| side(title, graph, &options.cluster)),
    });
    // The contents go in last, so that nothing in them is taken for a placeholder.
    include_str!("page.html")
        .replace("/* style */", include_str!("page.css"))
        .replace("/* script */", include_str!("page.js"))
        .replace("/* contents */", &contents.to_string().replace('<', "\\u003c"))
}

fn side(title: &str, graph: &Graph, cluster: &Cluster) -> Value {
    let indices = |ids: &[NodeId]| Vec::from_iter(ids.iter().map(|id| id.0));
    let nodes = graph.nodes().map(|(_, node)| {
        let kind = match node.op() {
            Op::Literal => "number",
            Op::Input => "input",
            _ if node.operator.communicates() => "collective",
            op if op.is(Class::View) || op == Op::Wait => "view",
            _ => "compute",
        };
        json!({
            "name": *node.name,
            "op": node.op().name(),
            "type": node.ty.to_string(),
            "source": node.source.as_deref(),
            "kind": kind,
            "operands": indices(&node.operands),
        })
    });
    let timeline = timeline(graph, cluster);
    let spans = timeline.spans.iter().map(|span| {
        let lane = if span.stream == Stream::Compute { "compute" } else { "collective" };
        json!({"lane": lane, "start": span.start_us, "end": span.end_us, "nodes": indices(&span.nodes)})
    });
    let stalls = timeline.stalls.iter().map(|stall| {
        json!({"lane": "exposed", "start": stall.start_us, "end": stall.end_us, "nodes": [stall.collective.0]})
    });
    json!({
        "title": title,
        "nodes": Vec::from_iter(nodes),
        "spans": Vec::from_iter(spans.chain(stalls)),
        "memory": timeline.memory,
        "end": timeline.end_us,
    })
}
