//! Moves work on a normalized bf16 matrix into f16, whose three more bits let aggressive rewrites
//! build further on each other. It changes dtypes only, and only where no value can overflow.
//!
//! If X = UΣVᵀ has a norm of at most 1, then sums and products of X and Xᵀ keep U and V, and apply a
//! polynomial to each singular value. Its range on [0, 1] bounds every element of the result.

use std::collections::HashSet;

use itertools::Itertools;

use crate::ir::{Attr, Class, DType, Graph, Node, NodeId, Op, Rebuild};

const SAMPLES: usize = 1024;
/// Rounding may leave a singular value of the normalized matrix a little above 1.
const LARGEST_SINGULAR_VALUE: f64 = 1.01;
/// The peak of every polynomial, and every factor, must lie in this range. A product of three
/// such is still finite in f16.
const MODERATE: std::ops::RangeInclusive<f64> = 1.0 / 32.0..=32.0;

/// What a node is, in terms of the matrix `x`.
#[derive(Clone)]
enum Known {
    Squares {
        x: NodeId,
    },
    SumOfSquares {
        x: NodeId,
    },
    /// At least its Frobenius norm.
    Norm {
        x: NodeId,
    },
    /// At most the reciprocal of that.
    InverseNorm {
        x: NodeId,
    },
    Spectrum(Spectrum),
}

#[derive(Clone)]
struct Spectrum {
    /// The node that normalizes.
    source: NodeId,
    /// For the rows and for the columns, whether they run along the source's rows.
    sides: [bool; 2],
    /// The polynomial at evenly spaced singular values.
    values: Vec<f64>,
}

/// Which nodes of a graph run in f16.
pub(super) struct Halves {
    known: Vec<Option<Known>>,
    is_half: Vec<bool>,
    /// For each node, its value in the new dtype: f16, or f32 for a norm.
    twins: Vec<Option<NodeId>>,
}

impl Halves {
    pub fn find(graph: &Graph) -> Self {
        let mut known = Vec::<Option<Known>>::with_capacity(graph.len());
        for (id, _) in graph.nodes() {
            known.push(norm(graph, id, &known).or_else(|| spectrum(graph, id, &known)));
        }
        let spectra = || known.iter().map(as_spectrum);
        let peak = |x: &Spectrum| x.values.iter().fold(0.0, |peak: f64, y| peak.max(y.abs()));
        let unsafe_ = spectra().flatten().filter(|x| !MODERATE.contains(&peak(x)));
        let abandoned: HashSet<_> = unsafe_.map(|x| x.source).collect();
        let is_half = spectra().zip(graph.nodes()).map(|(x, (_, node))| {
            x.is_some_and(|x| !abandoned.contains(&x.source)) && dtype(node) == Some(DType::BF16)
        });
        Self { is_half: is_half.collect(), known, twins: vec![None; graph.len()] }
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.is_half[id.0]
    }

    /// Copies the node `id`, in f16 if it is to run so, and passes the copy through `finish`.
    pub fn copy(
        &mut self,
        rebuild: &mut Rebuild,
        id: NodeId,
        finish: impl FnOnce(&mut Graph, NodeId) -> NodeId,
    ) {
        if !self.contains(id) {
            let copy = rebuild.value(id);
            let finished = finish(&mut rebuild.new, copy);
            return rebuild.replace(id, finished);
        }
        let node = &rebuild.old[id];
        let is_source = as_spectrum(&self.known[id.0]).is_some_and(|x| x.source == id);
        let wanted = if is_source { DType::F32 } else { DType::F16 };
        let operands = node.operands.iter().map(|&x| self.twin(rebuild, x, wanted)).collect_vec();
        let value = retyped(&mut rebuild.new, node, &operands);
        let value = cast(&mut rebuild.new, value, DType::F16);
        let twin = *self.twins[id.0].insert(finish(&mut rebuild.new, value));
        let narrowed = cast(&mut rebuild.new, twin, DType::BF16);
        rebuild.replace(id, narrowed);
    }

    /// A norm is computed again without its roundings to bf16, which would outweigh those of f16.
    fn twin(&mut self, rebuild: &mut Rebuild, id: NodeId, wanted: DType) -> NodeId {
        let node = &rebuild.old[id];
        let is_norm =
            matches!(self.known[id.0], Some(Known::Norm { .. } | Known::InverseNorm { .. }));
        if is_norm && self.twins[id.0].is_none() {
            let operands =
                node.operands.iter().map(|&x| self.twin(rebuild, x, wanted)).collect_vec();
            self.twins[id.0] = Some(retyped(&mut rebuild.new, node, &operands));
        }
        let value = self.twins[id.0].unwrap_or_else(|| rebuild.value(id));
        cast(&mut rebuild.new, value, wanted)
    }
}

/// `node` on operands of another dtype. A cast is left out.
fn retyped(graph: &mut Graph, node: &Node, operands: &[NodeId]) -> NodeId {
    if node.op() == Op::Cast {
        return operands[0];
    }
    let attrs = node.operator.named_attrs().map(|(name, value)| (name, value.clone()));
    let added = graph.add("", node.op(), operands, &attrs.collect_vec());
    added.expect("its operands still share a float dtype")
}

fn cast(graph: &mut Graph, id: NodeId, wanted: DType) -> NodeId {
    if dtype(&graph[id]).is_none_or(|own| own == wanted) {
        return id;
    }
    graph.add("", Op::Cast, &[id], &[("dtype", wanted.into())]).expect("any tensor can be cast")
}

fn norm(graph: &Graph, id: NodeId, known: &[Option<Known>]) -> Option<Known> {
    let node = &graph[id];
    let (&first, rest) = node.operands.split_first()?;
    if node.op() == Op::Mul && rest == [first] {
        return Some(Known::Squares { x: matrix(graph, first) });
    }
    let (operand, number) = with_number(graph, node).unwrap_or((first, f64::NAN));
    let is_one_number = || node.ty.shape().iter().all(|n| n.as_const() == Some(1));
    let covers_matrices = || {
        let ndim = node.ty.shape().len();
        ndim >= 2 && [ndim - 2, ndim - 1].iter().all(|dim| node.operator.dims().contains(dim))
    };
    match (node.op(), known[operand.0].clone()?) {
        (_, Known::Spectrum(_)) => None,
        (Op::Cast, same) if has_full_range(node) => Some(same),
        (Op::Sum, Known::Squares { x }) if covers_matrices() => Some(Known::SumOfSquares { x }),
        (_, Known::Squares { .. }) => None,
        (Op::Reshape, same) if is_one_number() => Some(same),
        (Op::Sqrt, Known::SumOfSquares { x }) => Some(Known::Norm { x }),
        (Op::Rsqrt, Known::SumOfSquares { x }) | (Op::Reciprocal, Known::Norm { x }) => {
            Some(Known::InverseNorm { x })
        }
        (_, Known::InverseNorm { .. }) => None,
        (Op::Add | Op::Maximum, larger) if number >= 0.0 => Some(larger),
        (Op::Mul, larger) if (1.0..=2.0).contains(&number) => Some(larger),
        _ => None,
    }
}

fn spectrum(graph: &Graph, id: NodeId, known: &[Option<Known>]) -> Option<Known> {
    let node = &graph[id];
    let of = |id: NodeId| as_spectrum(&known[id.0]).cloned();
    let normalizes = |given: NodeId, scale: NodeId| match (node.op(), &known[scale.0]) {
        (Op::Div, Some(Known::Norm { x })) | (Op::Mul, Some(Known::InverseNorm { x })) => {
            *x == matrix(graph, given) && graph[given].ty == node.ty
        }
        _ => false,
    };
    let found = match (node.op(), &node.operands[..]) {
        (op, &[a, b]) if normalizes(a, b) || (op == Op::Mul && normalizes(b, a)) => {
            let sample = |i| LARGEST_SINGULAR_VALUE * i as f64 / SAMPLES as f64;
            Spectrum {
                source: id,
                sides: [true, false],
                values: (1..=SAMPLES).map(sample).collect(),
            }
        }
        (Op::Cast, &[x]) if has_full_range(node) => of(x)?,
        (Op::Transpose, &[x]) if node.operator.transposes_each_matrix() => {
            of(x).map(|x| Spectrum { sides: [x.sides[1], x.sides[0]], ..x })?
        }
        (Op::Mul, _) => with_number(graph, node).and_then(|(x, k)| of(x)?.scaled(k))?,
        (Op::Add, &[a, b]) => of(a)?.plus(&of(b)?)?,
        (Op::Sub, &[a, b]) => of(a)?.plus(&of(b)?.scaled(-1.0)?)?,
        (Op::Matmul, &[a, b]) if !node.operator.wide() => of(a)?.times(&of(b)?)?,
        (Op::Addmm, &[c, a, b]) => {
            let [alpha, beta] = [node.operator.alpha(), node.operator.beta()].map(number);
            of(a)?.times(&of(b)?)?.scaled(alpha?)?.plus(&of(c)?.scaled(beta?)?)?
        }
        _ => return None,
    };
    Some(Known::Spectrum(found))
}

impl Spectrum {
    fn scaled(self, factor: f64) -> Option<Self> {
        let values = self.values.iter().map(|y| y * factor).collect();
        MODERATE.contains(&factor.abs()).then_some(Self { values, ..self })
    }

    fn plus(self, other: &Self) -> Option<Self> {
        (self.sides == other.sides).then(|| self.zipped(other, |a, b| a + b))?
    }

    fn times(self, other: &Self) -> Option<Self> {
        let (meets, sides) = (self.sides[1] == other.sides[0], [self.sides[0], other.sides[1]]);
        meets.then(|| Self { sides, ..self }.zipped(other, |a, b| a * b))?
    }

    fn zipped(self, other: &Self, combine: fn(f64, f64) -> f64) -> Option<Self> {
        let values = self.values.iter().zip(&other.values).map(|(&a, &b)| combine(a, b)).collect();
        (self.source == other.source).then_some(Self { values, ..self })
    }
}

fn as_spectrum(known: &Option<Known>) -> Option<&Spectrum> {
    if let Some(Known::Spectrum(spectrum)) = known { Some(spectrum) } else { None }
}

/// The node that `id` is, but for casts and transposes, which keep its norm.
fn matrix(graph: &Graph, id: NodeId) -> NodeId {
    let node = &graph[id];
    match (node.op() == Op::Cast && has_full_range(node)) || node.operator.transposes_each_matrix()
    {
        true => matrix(graph, node.operands[0]),
        false => id,
    }
}

/// The operands of a pointwise operator on a tensor and a plain number, in either order.
fn with_number(graph: &Graph, node: &Node) -> Option<(NodeId, f64)> {
    let &[a, b] = &node.operands[..] else { return None };
    let split = |(x, k): (NodeId, NodeId)| Some((x, number(graph[k].operator.literal()?)?));
    [(a, b), (b, a)].into_iter().find_map(split).filter(|_| node.op().is(Class::Pointwise))
}

fn number(attr: &Attr) -> Option<f64> {
    attr.to_real()?.values().exactly_one().ok()
}

fn dtype(node: &Node) -> Option<DType> {
    node.ty.tensor().map(|tensor| tensor.dtype)
}

fn has_full_range(node: &Node) -> bool {
    dtype(node).is_some_and(|dtype| dtype.is_float() && !dtype.has_short_range())
}
