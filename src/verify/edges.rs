//! Data on which a graph changes its behaviour: its own numbers, and the limits of its dtypes.

use fastrand::Rng;
use itertools::Itertools;

use super::Cell;
use super::rounding::{epsilon, largest, least_normal, round};
use crate::ir::{Attr, DType, Graph, Op};

/// Where rounding ties, signs change and functions have their poles.
const PLAIN: [f64; 10] = [0.0, 0.0, -0.0, 1.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5];

/// Each input takes its elements from a few such numbers, so that many elements agree.
pub(super) struct Edges {
    /// The plain numbers of the graph.
    named: Vec<f64>,
    /// Its sizes and numbers of ranks.
    counts: Vec<f64>,
    dtypes: Vec<DType>,
    /// What the current input holds.
    chosen: Vec<Cell>,
    /// One element in this many is not the first of `chosen`.
    rarity: usize,
}

impl Edges {
    pub fn new(graph: &Graph) -> Self {
        let (mut named, mut counts) = (vec![], vec![]);
        for (_, node) in graph.nodes() {
            let numbers = node.operator.attrs().iter().filter_map(Attr::to_real);
            let is_data = matches!(node.op(), Op::Literal | Op::Full | Op::Pad);
            let list = if is_data { &mut named } else { &mut counts };
            numbers.for_each(|number| list.extend(number.values().take(2)));
            let groups = node.operator.attrs().iter().filter_map(Attr::as_group);
            let sizes = node.ty.shape().iter().chain(groups.map(|group| group.size()));
            counts.extend(sizes.filter_map(|size| size.at(0)).map(|size| size as f64));
        }
        let dtypes = graph.nodes().filter_map(|(_, node)| Some(node.ty.tensor()?.dtype));
        Self { named, counts, dtypes: dtypes.unique().collect(), chosen: vec![], rarity: 1 }
    }

    /// Chooses the numbers of an input of `len` elements.
    pub fn next_input(&mut self, dtype: DType, len: usize, random: &mut Rng) {
        self.chosen = (0..random.usize(1..=4)).map(|_| self.draw(dtype, random)).collect();
        self.rarity = if random.u8(..4) == 0 { len.max(1) } else { 1 };
    }

    pub fn element(&self, random: &mut Rng) -> Cell {
        let is_rare = random.usize(..self.rarity) == 0;
        self.chosen[if is_rare { random.usize(..self.chosen.len()) } else { 0 }]
    }

    fn draw(&self, dtype: DType, random: &mut Rng) -> Cell {
        let any = |random: &mut Rng| {
            let list = if self.named.is_empty() || random.u8(..4) == 0 {
                &self.counts
            } else {
                &self.named
            };
            random.choice(list).copied().unwrap_or(1.0)
        };
        let number = match random.u8(..10) {
            0..3 => any(random),
            // A bound on x + a, or on a * x, is a bound on x.
            3..5 => {
                let (a, b) = (any(random), any(random));
                [a + b, a - b, a - b, a * b, a / b, a.abs().sqrt()][random.usize(..6)]
            }
            5..8 => {
                let other = random.choice(&self.dtypes).filter(|_| random.bool());
                return limit(other.copied().unwrap_or(dtype), dtype, random);
            }
            _ => return element_of(dtype, PLAIN[random.usize(..PLAIN.len())]),
        };
        element_of(dtype, near(number, dtype, random))
    }
}

/// An element of `dtype` at or beside an end of the range, or of the whole numbers, of `other`.
fn limit(other: DType, dtype: DType, random: &mut Rng) -> Cell {
    let number = match (other.integer_range(), dtype.integer_range()) {
        (Some((least, most)), Some((low, high))) => {
            let end = if random.bool() { least } else { most };
            return (end + [0, 0, 1, -1][random.usize(..4)]).clamp(low, high).into();
        }
        (Some((least, most)), None) => (if random.bool() { least } else { most }) as f64,
        (None, _) => [largest(other), -largest(other), least_normal(other), 2.0 / epsilon(other)]
            [random.usize(..4)],
    };
    element_of(dtype, near(number, dtype, random))
}

/// `number`, or a number on either side of it.
fn near(number: f64, dtype: DType, random: &mut Rng) -> f64 {
    let sign = if random.bool() { 1.0 } else { -1.0 };
    match random.u8(..8) {
        0 => -number,
        1 => number + sign,
        2 if dtype.is_float() => number * (1.0 + sign * epsilon(dtype)),
        2 => number + sign,
        3 => {
            if random.bool() {
                number * 2.0
            } else {
                number / 2.0
            }
        }
        _ => number,
    }
}

/// The element of `dtype` that is nearest to `number`. A finite number stays finite.
pub(super) fn element_of(dtype: DType, number: f64) -> Cell {
    match dtype.integer_range() {
        Some((low, high)) => (number.round() as i128).clamp(low, high).into(),
        None if number.is_infinite() => round(dtype, number).into(),
        None => round(dtype, number.clamp(-largest(dtype), largest(dtype))).into(),
    }
}
