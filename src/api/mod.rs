//! The library, which the command line, the Python package and other crates all call.
//!
//! It reads and writes the files that it is given and prints warnings to standard error, so that the
//! parts below it do neither.

pub mod declared;
mod discover;
pub(crate) mod files;
pub mod live;
mod on_cuda;
mod operators;
mod optimizer;
mod options;
mod program;
mod progress;
pub(crate) mod rules;
mod staged;

pub use on_cuda::{OnCuda, RankPlan, TensorType};
pub use operators::{Matrices, Operators};
pub use optimizer::{Optimization, Optimizer};
pub(crate) use options::byte_size;
pub use options::{ImportOptions, Options, Prices};
pub use program::{Form, Program};

use crate::cost::{Cluster, CostModel, Target};
use crate::diagnostic::{Error, Source};

/// An error, and whether the input or a check is at fault.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// A check failed: a rule is unsound, results differ or a rank failed. The command exits with 1.
    #[error(transparent)]
    Check(Error),
    /// The options or the input are bad. The command exits with 2.
    #[error(transparent)]
    Input(#[from] Error),
}

impl From<Failure> for Error {
    fn from((Failure::Check(error) | Failure::Input(error)): Failure) -> Self {
        error
    }
}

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
    let mut optimizer = Optimizer::new(&Options::default(), Target::default())?;
    optimizer.options.cluster = match cluster.contains('=') {
        true => Cluster::parse(&Source::new("the cluster", cluster))?,
        false => Cluster::preset(cluster)?,
    };
    let found = optimizer.with_cost_model(costs).optimize(&Program::parse(graph)?, false)?;
    Ok(Plan {
        graph: found.plan().text(),
        before_us: found.optimized.before.time_us,
        after_us: found.optimized.after.time_us,
    })
}
