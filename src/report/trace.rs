//! The predicted timelines in Chrome's trace format, which Perfetto opens.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::cost::Cluster;
use crate::ir::{Graph, NodeId};
use crate::optimize::{Optimized, Options};
use crate::schedule::{Stream, timeline};

const COMPUTE: usize = 1;
const COMMUNICATION: usize = 2;
const EXPOSED: usize = 3;

/// The input and the plan each get a process, with tracks for streams, exposed time and memory.
pub(crate) fn trace(optimized: &Optimized, options: &Options) -> Value {
    let sides =
        [(1, "before (predicted)", &optimized.given), (2, "after (predicted)", &optimized.plan)];
    let events = sides
        .into_iter()
        .flat_map(|(process, title, graph)| events(process, title, graph, &options.cluster));
    json!({"displayTimeUnit": "ns", "traceEvents": events.collect_vec()})
}

fn events(process: usize, title: &str, graph: &Graph, cluster: &Cluster) -> Vec<Value> {
    let named = |what: &str, track: usize, name: &str| {
        json!({
            "ph": "M", "name": what, "pid": process, "tid": track,
            "args": {"name": name},
        })
    };
    let memory = |(time_us, bytes)| {
        json!({
            "ph": "C", "name": "memory", "pid": process, "ts": time_us,
            "args": {"bytes": bytes},
        })
    };
    let slice = |track: usize, nodes: &[NodeId], start_us: f64, end_us: f64| {
        let nodes = nodes.iter().map(|&id| &graph[id]).collect_vec();
        let details = json!({
            "nodes": nodes.iter().map(|node| &*node.name).join(", "),
            "source": nodes.iter().filter_map(|node| node.source.as_deref()).unique().join(", "),
            "type": nodes.last().map(|node| node.ty.to_string()),
        });
        // Times are whole nanoseconds, since rounding could make events on a track overlap.
        let (start, end) = ((start_us * 1e3).round(), (end_us * 1e3).round());
        let name = nodes.iter().map(|node| node.op().name()).unique().join(" + ");
        json!({
            "ph": "X", "name": name, "pid": process, "tid": track,
            "ts": start / 1e3, "dur": (end - start) / 1e3, "args": details,
        })
    };
    let timeline = timeline(graph, cluster);
    let tracks = [(COMPUTE, "compute"), (COMMUNICATION, "communication"), (EXPOSED, "exposed")];
    let mut events = vec![named("process_name", 0, title)];
    events.extend(tracks.map(|(track, name)| named("thread_name", track, name)));
    events.extend(timeline.spans.iter().map(|span| {
        let track = if span.stream == Stream::Compute { COMPUTE } else { COMMUNICATION };
        slice(track, &span.nodes, span.start_us, span.end_us)
    }));
    for stall in &timeline.stalls {
        events.push(slice(EXPOSED, &[stall.collective], stall.start_us, stall.end_us));
    }
    events.extend(timeline.memory.into_iter().map(memory));
    events
}
