//! What other crates may call.

use std::sync::Arc;

use crate::cost::{Cluster, CostModel};
use crate::diagnostic::{Error, Source};
use crate::dsl::RuleSet;
use crate::format::text;
use crate::optimize::{Options, optimize};

/// An optimized graph, and what it is predicted to save.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// In the `.graph` text format.
    pub graph: String,
    /// The predicted time of the input, in microseconds.
    pub before_us: f64,
    /// The predicted time of the plan, in microseconds.
    pub after_us: f64,
}

/// Optimizes a `.graph` text by the built-in rules, with `costs` over the prices of `cluster`,
/// which is a preset's name or the text of a cluster file.
///
/// ```
/// struct FreeWire;
///
/// impl commsat::CostModel for FreeWire {
///     fn time_us(&self, operation: &commsat::Operation<'_>) -> Option<f64> {
///         (operation.ranks() > 1).then_some(0.0)
///     }
/// }
///
/// let graph = r#"commsat graph 1
/// world 8
/// input x: f32[1024]
/// total = all_reduce(x, op="sum", group=world)
/// output total"#;
/// assert_eq!(commsat::optimize_with_costs(graph, "h100-sxm", FreeWire)?.after_us, 0.0);
/// # Ok::<(), commsat::Error>(())
/// ```
pub fn optimize_with_costs(
    graph: &str,
    cluster: &str,
    costs: impl CostModel + 'static,
) -> Result<Plan, Error> {
    let cluster = match cluster.contains('=') {
        true => Cluster::parse(&Source::new("the cluster", cluster))?,
        false => Cluster::preset(cluster)?,
    };
    let options =
        Options { cluster: cluster.with_cost_model(Arc::new(costs)), ..Options::default() };
    let document = text::parse(&Source::new("the graph", graph))?;
    if !document.stored.is_empty() {
        return Err(Error::new("the graph has stored weights, which only the command reads"));
    }
    let optimized = optimize(&document.graph, &RuleSet::built_in(), &options)?;
    Ok(Plan {
        graph: text::print(&optimized.plan, None),
        before_us: optimized.before.time_us,
        after_us: optimized.after.time_us,
    })
}
