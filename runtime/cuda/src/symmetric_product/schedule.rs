//! Shares out a product's tiles among the GPU's clusters of two processors.
//!
//! A tile on the diagonal takes less time than one below it, so each kind has its own team of
//! clusters. The members of a team then stay in step, and find each other's loads in the L2 cache.

use itertools::iproduct;

/// The side of a cluster's tile, and of the boxes that it is made of, as in `work.cu`.
const TILE: usize = 256;
pub(super) const BOX: usize = 64;

// Microseconds, which rank schedules as times on an H200 do. They leave out the kernel's start and
// end, which take about as long as cuBLAS's.
/// One box of depth, for a tile below the diagonal and for one on it.
const STEP_US: [f64; 2] = [0.66, 0.44];
/// These are the times to finish a whole tile, and to save the partial sums of a split one.
const TILE_US: f64 = 0.5;
const SAVE_US: f64 = 2.0;
/// What the kernel that adds up the parts costs, once and for each part.
const SUM_US: f64 = 2.0;
const PART_US: f64 = 0.08;
const CUBLAS_FLOPS_PER_US: f64 = 790e6;
/// A result in f32 is stored between the tiles' products, and not during them.
const F32_STORES_PER_US: f64 = 1e6;

/// The most parts of tiles that one cluster computes, which bounds the workspace.
const MAX_PARTS_EACH: usize = 2;

/// A batch of products of `side × depth` by `depth × side`. No size is 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub batch: usize,
    pub side: usize,
    pub depth: usize,
}

impl Shape {
    pub(super) fn steps(self) -> usize {
        self.depth.div_ceil(BOX)
    }
}

/// The clusters that compute one kind of tile. They take the first `whole` tiles in turn, and then
/// the `parts` into which the depth of each remaining one is split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Team {
    pub clusters: usize,
    pub tiles: usize,
    pub whole: usize,
    pub parts: usize,
}

impl Team {
    /// The best ways to use at most `clusters`: with whole tiles, and with the last round's split.
    fn candidates(tiles: usize, clusters: usize, steps: usize, step_us: f64) -> Vec<Self> {
        let unsplit = Self { clusters: clusters.min(tiles), tiles, whole: tiles, parts: 1 };
        let left = tiles % clusters;
        let most_parts = (MAX_PARTS_EACH * clusters).checked_div(left).unwrap_or(0).min(steps);
        let split = (2..=most_parts).map(|parts| {
            let whole = tiles - left;
            Self { clusters: clusters.min(whole + left * parts), tiles, whole, parts }
        });
        let price = |team: &Self| team.busy_us(steps, step_us) + PART_US * team.saved() as f64;
        [unsplit].into_iter().chain(split.min_by(|a, b| price(a).total_cmp(&price(b)))).collect()
    }

    fn split(self) -> usize {
        self.tiles - self.whole
    }

    /// Counts the partial tiles that are saved to the workspace.
    fn saved(self) -> usize {
        self.split() * self.parts
    }

    fn busy_us(self, steps: usize, step_us: f64) -> f64 {
        let rounds = |count: usize| count.div_ceil(self.clusters.max(1)) as f64;
        rounds(self.whole) * (steps as f64 * step_us + TILE_US)
            + rounds(self.saved()) * (steps.div_ceil(self.parts) as f64 * step_us + SAVE_US)
    }
}

/// It depends only on the shape and the number of processors, and so do the bits of the result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub(super) shape: Shape,
    /// For the tiles below the diagonal, and for those on it.
    pub(super) teams: [Team; 2],
}

impl Schedule {
    /// The fastest by the model. `None` if the GPU has too few processors for two teams.
    pub(crate) fn new(shape: Shape, processors: usize) -> Option<Self> {
        let (rows, clusters) = (shape.side.div_ceil(TILE), processors / 2);
        let tiles = [shape.batch * rows * (rows - 1) / 2, shape.batch * rows];
        let teams = |kind: usize, clusters| {
            Team::candidates(tiles[kind], clusters, shape.steps(), STEP_US[kind])
        };
        let schedules = (1..clusters).flat_map(|below| {
            iproduct!(teams(0, below), teams(1, clusters - below))
                .map(|teams| Self { shape, teams: teams.into() })
        });
        schedules.min_by(|a, b| a.predicted_us().total_cmp(&b.predicted_us()))
    }

    /// Whether this should take less time than cuBLAS does for the whole product.
    pub(crate) fn beats_cublas(&self, f32_result: bool) -> bool {
        let Shape { batch, side, depth } = self.shape;
        let elements = (batch * side * side) as f64;
        let stores = if f32_result { elements / F32_STORES_PER_US } else { 0.0 };
        let cublas = 2.0 * elements * depth as f64 / CUBLAS_FLOPS_PER_US;
        self.predicted_us() + stores < cublas
    }

    fn predicted_us(&self) -> f64 {
        let busy = |kind: usize| self.teams[kind].busy_us(self.shape.steps(), STEP_US[kind]);
        let sum = if self.saved() > 0 { SUM_US + PART_US * self.saved() as f64 } else { 0.0 };
        busy(0).max(busy(1)) + sum
    }

    pub(crate) fn workspace_floats(&self) -> usize {
        self.saved() * TILE * TILE
    }

    /// The blocks of the kernel that multiplies, and of the one that adds up the parts.
    pub(super) fn blocks(&self) -> [usize; 2] {
        let [below, diagonal] = self.teams;
        let boxes = (TILE / BOX).pow(2);
        [2 * (below.clusters + diagonal.clusters), boxes * (below.split() + diagonal.split())]
    }

    fn saved(&self) -> usize {
        self.teams.iter().map(|team| team.saved()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(batch: usize, side: usize, depth: usize, processors: usize) -> Schedule {
        Schedule::new(Shape { batch, side, depth }, processors).unwrap()
    }

    #[test]
    fn every_tile_has_a_cluster_and_every_part_has_a_step() {
        let shapes = iproduct!([1, 3, 70], [1, 256, 257, 1024, 5000], [1, 65, 4096, 1 << 20]);
        for ((batch, side, depth), processors) in iproduct!(shapes, [4, 17, 114, 132]) {
            let schedule = schedule(batch, side, depth, processors);
            assert!(schedule.blocks()[0] <= processors, "{schedule:?}");
            assert!(schedule.saved() <= MAX_PARTS_EACH * processors / 2, "{schedule:?}");
            for team in schedule.teams {
                assert_eq!(team.clusters == 0, team.tiles == 0, "{schedule:?}");
                assert_eq!(team.parts == 1, team.split() == 0, "{schedule:?}");
                assert!(team.parts <= schedule.shape.steps(), "{schedule:?}");
            }
        }
    }

    #[test]
    fn tiles_that_fill_whole_rounds_are_not_split() {
        let schedule = schedule(1, 4096, 4096, 132);
        assert_eq!(schedule.teams.map(|team| (team.clusters, team.whole)), [(60, 120), (6, 16)]);
        assert_eq!(schedule.workspace_floats(), 0);
    }

    #[test]
    fn a_few_deep_tiles_are_split_to_fill_the_gpu() {
        assert!(schedule(1, 1024, 32768, 132).blocks()[0] >= 120);
    }

    #[test]
    fn small_products_stay_with_cublas() {
        let beats = |batch, side, depth| schedule(batch, side, depth, 132).beats_cublas(false);
        assert!(beats(1, 4096, 4096) && beats(1, 1024, 32768) && beats(32, 1024, 1024));
        assert!(!beats(1, 1024, 1024) && !beats(3, 768, 3072) && !beats(1, 8, 1 << 20));
    }
}
