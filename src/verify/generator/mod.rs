//! Draws hostile groups, types and attributes. Knows the operators, but nothing of rules.
//!
//! One generator serves one small program. It holds few sizes, groups and dtypes, so that values
//! drawn apart often fit together, and so that mistaking one for another is often well typed.

mod attention;
mod attrs;
mod ranks;
mod recipe;

use fastrand::Rng;
use itertools::Itertools;

pub(crate) use self::recipe::{Probe, Recipe, Scale};
use crate::ir::{Attr, DType, Group, Int, Real, TensorType};

/// A probe's size of up to this may be that of several dimensions.
const SHORT: i64 = 20;
/// The most operands that a probe gives to a list of them.
const MOST_OPERANDS: i64 = 20;

pub(crate) struct Generator {
    pub random: Rng,
    pub groups: Vec<Group>,
    pub dtype: DType,
    /// How many nodes were typed for this program, also those that were thrown away.
    pub typed: usize,
    /// How many ranks a machine has.
    machine: usize,
    ndim: usize,
    sizes: Vec<Int>,
    /// The sizes that probes ask for.
    long: Vec<Int>,
    /// The number that a probe asks for.
    favourite: Option<i64>,
    /// Numbers, dtypes and strings to try besides the usual ones.
    mentioned: Vec<Attr>,
}

impl Generator {
    #[cfg(test)]
    pub fn new(mut random: Rng, scale: Scale, mentioned: Vec<Attr>) -> Self {
        Self::following(&Recipe::new(scale, &mut random), mentioned)
    }

    pub fn following(recipe: &Recipe, mentioned: Vec<Attr>) -> Self {
        let Recipe { mut scale, ref probes, seeds } = *recipe;
        let numbers = mentioned.iter().filter_map(|attr| attr.as_int()?.as_const());
        let (groups, machine) = ranks::layout(recipe, &numbers.collect_vec());
        let mut random = Rng::with_seed(seeds.ndim);
        let mut generator = Self {
            ndim: random.usize(0..=scale.ndim).max(random.usize(0..=scale.ndim)),
            random: Rng::with_seed(seeds.dtype),
            groups,
            dtype: DType::F32,
            typed: 0,
            machine,
            sizes: vec![],
            long: vec![],
            favourite: None,
            mentioned,
        };
        if generator.chance(0.6) {
            generator.dtype = generator.any_dtype();
        }
        generator.random.seed(seeds.sizes);
        for &probe in probes {
            match probe {
                Probe::Size(size) => generator.lengthen(size),
                Probe::Number(number) => {
                    generator.favourite = Some(number);
                    // A step or an offset needs a dimension that it fits into more than once.
                    if number <= SHORT && generator.chance(0.7) {
                        let size = generator.random.i64(number..=number * (number + 2));
                        generator.lengthen(size);
                    }
                }
                Probe::Dims(ndim) => (generator.ndim, scale.size) = (ndim, 2),
                Probe::DType(dtype) => generator.dtype = dtype,
                Probe::Ranks(_) | Probe::Mesh => {}
            }
        }
        generator.random.seed(!seeds.sizes);
        for _ in 0..generator.random.usize(1..=3) {
            let size = generator.new_size(scale.size);
            generator.sizes.push(size);
        }
        generator.random.seed(seeds.program);
        generator
    }

    /// The ranks of each machine.
    pub fn machines(&self) -> Group {
        Group::runs(self.world_size(), self.machine)
    }

    pub fn world_size(&self) -> usize {
        self.groups[0].world_size()
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.random.f64() < probability
    }

    /// One of `items`, which must not be empty.
    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    pub fn group(&mut self) -> Group {
        let first = if self.groups.len() > 2 { self.random.usize(..2) } else { 0 };
        let other = self.chance(0.35);
        self.groups[first + usize::from(other)].clone()
    }

    /// A tensor's type, often much like one of those `seen`.
    pub fn tensor(&mut self, seen: &[TensorType]) -> TensorType {
        let model = (!seen.is_empty() && self.chance(0.7)).then(|| self.pick(seen));
        let dtype = match self.random.u8(..16) {
            0 => DType::Bool,
            1 => DType::I64,
            2 => self.any_dtype(),
            _ => model.as_ref().map_or(self.dtype, |model| model.dtype),
        };
        let mut shape = match model {
            // A scale, which goes with a tensor of any shape.
            Some(_) if self.chance(0.12) => vec![],
            Some(model) => model.shape.to_vec(),
            None => self.shape(),
        };
        while self.chance(0.4) {
            let (len, size) = (shape.len(), self.size());
            match self.random.u8(..5) {
                0 if len <= self.ndim => shape.insert(0, size),
                1 if len > 0 => drop(shape.remove(0)),
                2 if len > 1 => shape.swap(len - 1, len - 2),
                3 if len > 0 => shape[self.random.usize(..len)] = Int::Const(1),
                4 if len > 0 => shape[self.random.usize(..len)] = size,
                _ => {}
            }
        }
        if seen.is_empty() && !shape.is_empty() && self.chance(0.08) {
            let dim = self.random.usize(..shape.len());
            shape[dim] = Int::Const(0);
        }
        TensorType::new(dtype, shape)
    }

    /// A plain number, which may differ between ranks.
    pub fn number(&mut self) -> Attr {
        const USUAL: [f64; 10] = [-3.0, -1.0, 0.0, 1.0, 2.0, 2.0, 3.0, 0.5, -1.5, 0.1];
        if self.chance(0.15) {
            return Attr::Real(Real::per_rank((0..self.world_size()).map(|_| self.pick(&USUAL))));
        }
        if self.chance(0.2) {
            return self.pick(&[1e-4, 1e4]).into();
        }
        if let Some(number) = self.favourite() {
            return if self.chance(0.2) { -number } else { number }.into();
        }
        match self.mentioned(Attr::to_real).filter(|_| self.chance(0.4)) {
            Some(number) => (number.at(0) * self.pick(&[1.0, 1.0, 1.0, 1.0, 0.5, 1.25])).into(),
            None => self.pick(&USUAL).into(),
        }
    }

    /// How many operands a list of them has beyond those that it needs.
    pub fn spare_operands(&mut self) -> usize {
        let many = self.favourite().filter(|&count| count <= MOST_OPERANDS);
        many.map_or_else(|| self.random.usize(..=2), |count| count as usize)
    }

    pub fn size(&mut self) -> Int {
        self.long_size(0.4).unwrap_or_else(|| self.short_size())
    }

    fn short_size(&mut self) -> Int {
        self.sizes[self.random.usize(..self.sizes.len())].clone()
    }

    fn long_size(&mut self, probability: f64) -> Option<Int> {
        let is_long = !self.long.is_empty() && self.chance(probability);
        is_long.then(|| self.long[self.random.usize(..self.long.len())].clone())
    }

    /// Each long size is that of one dimension at most, which keeps the tensor small.
    fn shape(&mut self) -> Vec<Int> {
        let mut shape = (0..self.ndim).map(|_| self.short_size()).collect_vec();
        for size in self.long.clone() {
            if self.chance(0.9) {
                shape[self.random.usize(..self.ndim)] = size;
            }
        }
        shape
    }

    /// Adds a long size: `size` itself, or one that gives each rank a share of that or less.
    fn lengthen(&mut self, size: i64) {
        let long = match self.random.u8(..10) {
            0..2 => &Int::Const(size) * self.groups[0].size(),
            2 => Int::per_rank((0..self.world_size()).map(|_| self.pick(&[size, size / 2, 1]))),
            _ => Int::Const(size),
        };
        self.sizes.extend((size <= SHORT).then(|| long.clone()));
        self.long.push(long);
        self.ndim = self.ndim.max(self.long.len());
    }

    fn favourite(&mut self) -> Option<i64> {
        self.favourite.filter(|_| self.chance(0.6))
    }

    fn mentioned<T: Clone>(&mut self, select: impl Fn(&Attr) -> Option<T>) -> Option<T> {
        self.random.choice(self.mentioned.iter().filter_map(select).collect_vec())
    }

    fn any_dtype(&mut self) -> DType {
        use DType::*;
        match self.mentioned(|attr| if let Attr::DType(dtype) = attr { Some(*dtype) } else { None })
        {
            Some(dtype) if self.chance(0.5) => dtype,
            _ if self.chance(0.5) => self.pick(&[BF16, F16, F32, F64, I32]),
            _ => self.pick(&DType::ALL),
        }
    }

    fn new_size(&mut self, largest: i64) -> Int {
        let (plain, group) = (Int::Const(self.random.i64(1..=largest)), self.group());
        match self.random.u8(..16) {
            0 => Int::Const(0),
            1..4 => Int::per_rank((0..self.world_size()).map(|_| self.random.i64(0..=largest))),
            4..7 => &plain.smaller(&Int::Const(2)) * group.size(),
            _ => plain,
        }
    }
}
