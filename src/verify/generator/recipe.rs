//! All that a generator's choices depend on, in parts that can be varied one at a time.
//!
//! A recipe that once met a rule's guards is likely to meet them again with one part changed.

use fastrand::Rng;

use crate::ir::DType;

/// How large a program may be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale {
    pub ranks: usize,
    pub ndim: usize,
    pub size: i64,
}

/// One respect in which a program goes beyond its scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Probe {
    /// A group or a machine has this many ranks.
    Ranks(usize),
    /// The groups are the axes of a mesh with up to three.
    Mesh,
    /// Some dimension has this size.
    Size(i64),
    /// Tensors have this many dimensions.
    Dims(usize),
    /// Plain numbers, steps, paddings and counts of operands are often this number.
    Number(i64),
    /// Tensors have this dtype.
    DType(DType),
}

#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    pub scale: Scale,
    pub probes: Vec<Probe>,
    pub(super) seeds: Seeds,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Seeds {
    pub groups: u64,
    pub dtype: u64,
    pub ndim: u64,
    pub sizes: u64,
    pub program: u64,
}

impl Recipe {
    pub fn new(scale: Scale, random: &mut Rng) -> Self {
        let [groups, dtype, ndim, sizes, program] = [(); 5].map(|()| random.u64(..));
        Self { scale, probes: vec![], seeds: Seeds { groups, dtype, ndim, sizes, program } }
    }

    /// This recipe with one part drawn anew, or at another `scale`.
    pub fn varied(mut self, scale: Scale, random: &mut Rng) -> Self {
        match random.u8(..10) {
            0 => self.scale = scale,
            1 => self.seeds.ndim = random.u64(..),
            2..4 => self.seeds.groups = random.u64(..),
            4 => self.seeds.sizes = random.u64(..),
            5..7 => self.seeds.dtype = random.u64(..),
            _ => self.seeds.program = random.u64(..),
        }
        self
    }

    /// `probe` replaces those that it contradicts. A program can have two large sizes.
    pub fn with(mut self, probe: Probe) -> Self {
        let is_size = |probe: &Probe| matches!(probe, Probe::Size(_));
        let latest_size = self.probes.iter().copied().rfind(is_size);
        self.probes.retain(|&other| match (probe, other) {
            (Probe::Size(_), Probe::Size(_)) => Some(other) == latest_size && other != probe,
            (Probe::Ranks(_) | Probe::Mesh, Probe::Ranks(_) | Probe::Mesh) => false,
            _ => std::mem::discriminant(&probe) != std::mem::discriminant(&other),
        });
        self.probes.push(probe);
        self
    }
}
