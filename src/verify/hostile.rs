//! Floats that show up a rewrite's rounding and range: they cancel, or are of an extreme scale.

use std::sync::Arc;

use fastrand::Rng;
use itertools::{Itertools, iproduct, izip};

use super::rounding::{epsilon, largest, least_normal, round};
use super::{Data, Inputs, Precision, Tensor, Value, evaluate};
use crate::ir::{DType, Graph, Group, Node};

/// What the elements of one input have in common.
pub(super) struct Pattern {
    data: Data,
    /// The ranks across which terms cancel.
    group: Group,
    /// The magnitude of all terms that cancel. The larger one takes an f16 product out of range.
    magnitude: f64,
    signs: Signs,
    /// An index into [`scales`] or [`LOGITS`].
    scale: usize,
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
        use Data::*;
        if !matches!(data, Cancelling | Scales | Huge | Tiny | Logits) {
            return None;
        }
        let groups = graph.collectives().map(|(_, node)| node.operator.group()).collect_vec();
        let group = random.choice(groups).cloned();
        Some(Self {
            data,
            group: group.unwrap_or_else(|| Group::world(graph.world_size())),
            magnitude: if random.u8(..4) == 0 { 512.0 } else { 1.0 },
            signs: Signs::Plus,
            scale: 0,
        })
    }

    pub fn next_input(&mut self, random: &mut Rng) {
        use Signs::*;
        self.signs = [Plus, Minus, ByRank, ByRank, ByElement][random.usize(..5)];
        self.scale = match self.data {
            Data::Huge => 0,
            Data::Tiny => 1,
            _ => random.usize(..SCALES),
        };
    }

    pub fn element(&self, dtype: DType, rank: usize, index: usize, random: &mut Rng) -> f64 {
        if self.data == Data::Logits {
            return round(dtype, LOGITS[self.scale] * (1.0 + random.f64() / 8.0));
        }
        if self.data != Data::Cancelling {
            return round(dtype, scales(dtype)[self.scale] * (1.0 + random.f64() / 8.0));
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

/// `inputs` at unlike scales, with one of them chosen to cancel all else in some node of `graph`.
pub(super) fn with_a_node_near_zero(
    graph: &Graph,
    mut inputs: Inputs,
    random: &mut Rng,
) -> Option<Inputs> {
    let mut graph = graph.pruned();
    let is_float = |node: &Node| node.ty.tensor().is_some_and(|x| x.dtype.is_float());
    let floats = graph.inputs().map(|(_, input)| input.clone()).filter(is_float).collect_vec();
    for input in &floats {
        let (scale, value) = ([1.0, 1.0, 64.0][random.usize(..3)], &inputs[&input.name]);
        inputs.insert(input.name.clone(), mapped(value, |_, _, x| x * scale));
    }
    let pairs = iproduct!(graph.nodes(), &floats)
        .filter(|((_, node), input)| !node.operands.is_empty() && node.ty == input.ty);
    let ((target, _), input) = random.choice(pairs.collect_vec())?;
    graph.outputs = vec![target];

    // One secant step finds the root wherever the node is linear in the input.
    let start = inputs[&input.name].clone();
    let here = evaluate(&graph, &inputs, Precision::Wide).ok()?.swap_remove(0);
    inputs.insert(input.name.clone(), mapped(&start, |_, _, x| x + 1.0));
    let there = evaluate(&graph, &inputs, Precision::Wide).ok()?.swap_remove(0);
    let solved = mapped(&start, |rank, index, x| {
        let leader = input.replication.leader(rank);
        let [here, there] = [&here, &there].map(|value| value[leader].cells[index].real());
        let root = round(start[rank].dtype, x - here / (there - here));
        if root.abs() < 1e4 { root } else { x }
    });
    inputs.insert(input.name.clone(), solved);
    Some(inputs)
}

/// `inputs`, with some of them scaled up until a value of `graph` is near the top of its range.
pub(super) fn with_a_node_near_overflow(
    graph: &Graph,
    inputs: &Inputs,
    random: &mut Rng,
) -> Option<Inputs> {
    /// By how many powers of two the inputs are scaled on trial, and a value stays below the top.
    const STEP: i32 = 4;
    const MARGIN: f64 = 4.0;
    let mut graph = graph.pruned();
    let dtype = |node: &Node| node.ty.tensor().map(|x| x.dtype).filter(|dtype| dtype.is_float());
    let floats = graph.nodes().filter_map(|(id, node)| Some((id, dtype(node)?))).collect_vec();
    graph.outputs = floats.iter().map(|&(id, _)| id).collect();
    let chosen = graph.inputs().filter(|(_, input)| dtype(input).is_some() && random.u8(..3) > 0);
    let chosen = chosen.map(|(_, input)| input.name.clone()).collect_vec();
    let scaled = |exponent: i32| {
        let mut inputs = inputs.clone();
        for name in &chosen {
            let dtype = inputs[name][0].dtype;
            let value = mapped(&inputs[name], |_, _, x| round(dtype, libm::ldexp(x, exponent)));
            inputs.insert(name.clone(), value);
        }
        inputs
    };
    let peaks = |inputs: &Inputs| {
        let peak =
            |value: &Value| value.iter().flat_map(|x| x.numbers()).fold(0.0, |a, b| b.abs().max(a));
        let values = evaluate(&graph, inputs, Precision::Wide).ok()?;
        Some(values.iter().map(|value| libm::log2(peak(value))).collect_vec())
    };

    // Each value is taken to grow as a power of the scale.
    let room = izip!(&floats, peaks(inputs)?, peaks(&scaled(STEP))?).filter_map(
        |(&(_, dtype), here, there)| {
            let degree = (there - here) / f64::from(STEP);
            (degree > 0.25)
                .then(|| (libm::log2(largest(at_most_f32(dtype))) - MARGIN - here) / degree)
        },
    );
    Some(scaled(room.reduce(f64::min)?.floor() as i32))
}

/// The true results of extreme data must fit in f64.
fn at_most_f32(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F32 } else { dtype }
}

/// `change` is given an element's rank, index and value.
fn mapped(value: &Value, change: impl Fn(usize, usize, f64) -> f64) -> Value {
    let tensors = value.iter().enumerate().map(|(rank, x)| {
        let cells = x.cells.iter().enumerate();
        let cells = cells.map(|(index, cell)| change(rank, index, cell.real()).into());
        Arc::new(Tensor { dtype: x.dtype, shape: x.shape.clone(), cells: cells.collect() })
    });
    tensors.collect()
}

const SCALES: usize = 6;

/// Their exponentials, or the product of two, leave the range of f16 or of f32.
const LOGITS: [f64; SCALES] = [-100.0, -50.0, -8.0, 8.0, 50.0, 100.0];

/// Numbers whose squares overflow and underflow, whose sums overflow, that can barely be divided,
/// whose squares just fit, and 1.
fn scales(dtype: DType) -> [f64; SCALES] {
    let dtype = at_most_f32(dtype);
    let (top, bottom) = (largest(dtype), least_normal(dtype));
    [8.0 * top.sqrt(), bottom.sqrt() / 64.0, 0.6 * top, 64.0 * bottom, top.sqrt() / 16.0, 1.0]
}
