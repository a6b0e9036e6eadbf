//! Floats that show up a rewrite's rounding and range: they cancel, or are of an extreme scale.

use std::sync::Arc;

use fastrand::Rng;
use itertools::{Itertools, izip};

use super::rounding::{epsilon, largest, least_normal, round};
use super::{Data, Inputs, Precision, Tensor, evaluate};
use crate::ir::{DType, Graph, Group};

/// What the elements of one input have in common.
pub(super) struct Pattern {
    data: Data,
    /// The ranks across which terms cancel.
    group: Group,
    /// The magnitude of all terms that cancel. The larger one takes an f16 product out of range.
    magnitude: f64,
    signs: Signs,
    /// An index into [`levels`].
    level: usize,
}

#[derive(Clone, Copy)]
enum Signs {
    Plus,
    Minus,
    ByRank,
    ByElement,
}

impl Pattern {
    /// `None` for data whose elements are drawn apart.
    pub fn new(graph: &Graph, data: Data, random: &mut Rng) -> Option<Self> {
        if !matches!(data, Data::Cancelling | Data::Levels | Data::Huge | Data::Tiny) {
            return None;
        }
        let groups = graph.collectives().map(|(_, node)| node.operator.group()).collect_vec();
        let group = random.choice(groups).cloned();
        Some(Self {
            data,
            group: group.unwrap_or_else(|| Group::world(graph.world_size())),
            magnitude: if random.u8(..4) == 0 { 512.0 } else { 1.0 },
            signs: Signs::Plus,
            level: 0,
        })
    }

    pub fn next_input(&mut self, random: &mut Rng) {
        use Signs::*;
        self.signs = [Plus, Minus, ByRank, ByRank, ByElement][random.usize(..5)];
        self.level = match self.data {
            Data::Huge => 0,
            Data::Tiny => 1,
            _ => random.usize(..LEVELS),
        };
    }

    pub fn element(&self, dtype: DType, rank: usize, index: usize, random: &mut Rng) -> f64 {
        if self.data != Data::Cancelling {
            return round(dtype, levels(dtype)[self.level] * (1.0 + random.f64() / 8.0));
        }
        let (position, ranks) = (self.group.position(rank), self.group.peers(rank).len());
        let sign = match self.signs {
            Signs::Plus => 1.0,
            Signs::Minus => -1.0,
            // The odd rank out has no partner to cancel.
            Signs::ByRank if ranks % 2 == 1 && position == ranks / 2 => 0.0,
            Signs::ByRank => [1.0, -1.0][usize::from(position >= ranks / 2)],
            Signs::ByElement => [1.0, -1.0][index % 2],
        };
        round(dtype, sign * self.magnitude * (1.0 + f64::from(random.u8(..4)) * epsilon(dtype)))
    }
}

/// `inputs` with one of them chosen to cancel all else in the first result, by one secant step.
pub(super) fn with_result_near_zero(
    graph: &Graph,
    mut inputs: Inputs,
    random: &mut Rng,
) -> Option<Inputs> {
    let result = &graph[*graph.outputs.first()?].ty;
    let (_, input) =
        random.choice(graph.inputs().filter(|(_, x)| x.ty == *result).collect_vec())?;
    let dtype = result.tensor().map(|x| x.dtype).filter(|dtype| dtype.is_float())?;
    let start = inputs[&input.name].clone();
    let with_cells = |x: &Tensor, cells| Arc::new(Tensor { cells, ..x.clone() });
    let mut result_at = |step: f64| {
        let moved = |x: &Arc<Tensor>| {
            with_cells(x, x.cells.iter().map(|cell| (cell.real() + step).into()).collect())
        };
        inputs.insert(input.name.clone(), start.iter().map(moved).collect());
        Some(evaluate(graph, &inputs, Precision::Wide).ok()?.swap_remove(0))
    };
    let (here, there) = (result_at(0.0)?, result_at(1.0)?);
    let solved = (0..start.len()).map(|rank| input.replication.leader(rank)).map(|rank| {
        let cells = izip!(&start[rank].cells, &here[rank].cells, &there[rank].cells);
        let roots = cells.map(|(&x, here, there)| {
            let root = x.real() - here.real() / (there.real() - here.real());
            if root.abs() < 100.0 { round(dtype, root).into() } else { x }
        });
        with_cells(&start[rank], roots.collect())
    });
    inputs.insert(input.name.clone(), solved.collect());
    Some(inputs)
}

const LEVELS: usize = 6;

/// Numbers whose squares overflow and underflow, whose sums overflow, that can barely be divided,
/// whose squares just fit, and 1.
fn levels(dtype: DType) -> [f64; LEVELS] {
    // The true results must fit in f64.
    let dtype = if dtype == DType::F64 { DType::F32 } else { dtype };
    let (top, bottom) = (largest(dtype), least_normal(dtype));
    [8.0 * top.sqrt(), bottom.sqrt() / 64.0, 0.6 * top, 64.0 * bottom, top.sqrt() / 16.0, 1.0]
}
