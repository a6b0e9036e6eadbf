//! Floats that show up a rewrite's rounding and range: they cancel, or are of an extreme scale.

use fastrand::Rng;
use itertools::Itertools;

use super::Data;
use super::rounding::{epsilon, largest, least_normal, round};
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

const LEVELS: usize = 6;

/// Numbers whose squares overflow and underflow, whose sums overflow, that can barely be divided,
/// whose squares just fit, and 1.
fn levels(dtype: DType) -> [f64; LEVELS] {
    // The true results must fit in f64.
    let dtype = if dtype == DType::F64 { DType::F32 } else { dtype };
    let (top, bottom) = (largest(dtype), least_normal(dtype));
    [8.0 * top.sqrt(), bottom.sqrt() / 64.0, 0.6 * top, 64.0 * bottom, top.sqrt() / 16.0, 1.0]
}
