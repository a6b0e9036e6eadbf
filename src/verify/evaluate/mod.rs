//! The reference evaluator: what a graph means, on all ranks at once.
//!
//! Must not know how a back end computes, and never trusts a replication fact, so that one mistake
//! cannot confirm itself.

mod collective;
mod fold;
mod layout;
mod opaque;
mod pointwise;
mod worst_case;

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;

use super::{Cell, Precision, Rounding, Tensor};
use crate::diagnostic::{Error, Result};
use crate::ir::{
    Attr, Blocking, Class, DType, Graph, Int, Node, Op, Operator, Purity, Stage, Stages, Type,
};

/// A tensor for each rank. Ranks that are known to hold the same one share it.
pub(crate) type Value = Vec<Arc<Tensor>>;

/// A graph's inputs, by name.
pub(crate) type Inputs = BTreeMap<Arc<str>, Value>;

/// An error says why a node cannot be evaluated.
type Computed<T> = Result<T, String>;

/// The values of [`Graph::results`]. Fails on a size that no `item` gives or an index out of range.
pub(crate) fn evaluate(
    graph: &Graph,
    inputs: &Inputs,
    rounding: impl Into<Rounding>,
) -> Result<Vec<Value>> {
    let rounding = rounding.into();
    if graph.host_syncs().is_empty() {
        return evaluate_static(graph, inputs, rounding);
    }
    let (mut stages, mut inputs, mut results) = (Stages::new(graph), inputs.clone(), vec![]);
    while let Some(stage) = stages.next() {
        let Stage { graph: part, reads, keeps, .. } = stage.map_err(Error::new)?;
        results = evaluate_static(&part, &inputs, rounding)?;
        if results.iter().any(Value::is_empty) {
            return Ok(vec![Value::new(); graph.results().count()]);
        }
        let numbers =
            |value: &Value| value.iter().map(|x| x.cells[0].whole(x.dtype) as i64).collect_vec();
        inputs.extend(keeps.into_iter().zip(results[reads.len()..].iter().cloned()));
        let sizes = results.iter().map(numbers).map(Int::per_rank);
        stages.symbols.extend(reads.into_iter().zip(sizes));
    }
    Ok(results)
}

fn evaluate_static(graph: &Graph, inputs: &Inputs, rounding: Rounding) -> Result<Vec<Value>> {
    // Whether a NaN among hidden keys shows must not depend on where a block ends.
    let blocking = Blocking { skips_hidden_keys: false, ..Blocking::FAST };
    let (graph, attentions) = graph.without_attention(blocking);
    let graph = &*graph;
    let mut uses_left = vec![0; graph.len()];
    let (live, operands) = (graph.liveness(), |(_, node): (_, &Node)| node.operands.clone());
    let nodes = graph.nodes().filter(|(id, _)| live[id.0]);
    nodes.clone().flat_map(operands).chain(graph.results()).for_each(|id| uses_left[id.0] += 1);

    let mut values = vec![Value::new(); graph.len()];
    for (id, node) in nodes.clone() {
        let operands = match node.op() {
            Op::Input => inputs.get(&node.name).into_iter().collect_vec(),
            _ => node.operands.iter().map(|operand| &values[operand.0]).collect(),
        };
        // An input that is only cast meets no rounding in its own dtype.
        let users = || nodes.clone().filter(|(_, user)| user.operands.contains(&id));
        let perturbed = rounding
            .perturbed
            .filter(|_| node.op() != Op::Input || users().any(|(_, user)| user.op() != Op::Cast));
        let precision = match rounding.precision {
            // The casts within attention stand for its rounding, and nobody asked for them.
            Precision::CastsOnly if attentions.iter().any(|x| x.contains(&id)) => Precision::Wide,
            precision => precision,
        };
        let rounding = Rounding { precision, perturbed, ..rounding };
        values[id.0] = on_all_ranks(graph, node, &operands, rounding)
            .map_err(|why| Error::new(format!("cannot evaluate `{}`: {why}", node.name)))?;
        for operand in &node.operands {
            uses_left[operand.0] -= 1;
            if uses_left[operand.0] == 0 {
                values[operand.0].clear();
            }
        }
    }
    Ok(graph.results().map(|id| values[id.0].clone()).collect())
}

fn on_all_ranks(
    graph: &Graph,
    node: &Node,
    operands: &[&Value],
    rounding: Rounding,
) -> Computed<Value> {
    let mut value = Value::with_capacity(graph.world_size());
    if operands.iter().any(|operand| operand.is_empty()) {
        return Ok(value);
    }
    for rank in 0..graph.world_size() {
        if let Some(twin) = (0..rank).find(|&other| compute_alike(node, operands, rank, other)) {
            value.push(value[twin].clone());
            continue;
        }
        let site = Site::new(graph, node, rank, rounding)?;
        let own = operands.iter().map(|operand| &*operand[rank]).collect_vec();
        let mut cells = compute(&site, operands, &own)?;
        let perturbed = rounding.perturbed.filter(|_| rounding.precision == Precision::Faithful);
        let reach = match site.accumulates() && (perturbed.is_some() || rounding.stays_in_range) {
            true => Some(compute(&Site { magnitudes: true, ..site.clone() }, operands, &own)?),
            false => None,
        };
        if let Some(seed) = perturbed {
            site.perturb(&own, &mut cells, reach.as_deref(), seed);
        }
        if rounding.stays_in_range && site.leaves_range(&own, &cells, reach.as_deref()) {
            return Ok(Value::new());
        }
        let mut result = Tensor { dtype: site.dtype, shape: site.shape, cells };
        rounding.finish(node.op(), own.first().map(|x| x.dtype), &mut result);
        value.push(result.into());
    }
    Ok(value)
}

/// Not yet rounded. `own` has this rank's part of each of `operands`.
fn compute(site: &Site, operands: &[&Value], own: &[&Tensor]) -> Computed<Vec<Cell>> {
    Ok(match site.op() {
        op if let Some(op) = op.collective() => collective::apply(site, op, operands)?,
        op if op.is(Class::Pointwise) => pointwise::apply(site, own),
        op if op.is(Class::Reduction) => fold::reduce(site, own[0]),
        op if op.is(Class::Lanewise) => fold::along_lanes(site, own[0]),
        Op::Matmul | Op::Addmm => fold::multiply(site, own),
        op if op.attends() => return Err("only one of its results can be used".to_owned()),
        Op::Call | Op::Get => opaque::apply(site, own),
        _ => layout::apply(site, own)?,
    })
}

/// Whether two ranks apply the same function to the very same tensors.
fn compute_alike(node: &Node, operands: &[&Value], a: usize, b: usize) -> bool {
    let operator = &node.operator;
    match operator.op() {
        Op::AllGather | Op::AllReduce | Op::Broadcast => {
            operator.group().peers(a)[0] == operator.group().peers(b)[0]
        }
        op if op == Op::Shard || op.is(Class::Collective) => false,
        _ => {
            operator.purity() == Purity::Pure
                && operands.iter().all(|operand| Arc::ptr_eq(&operand[a], &operand[b]))
                && node.ty.shape().iter().all(|size| size.at(a) == size.at(b))
                && numbers_on(operator, a) == numbers_on(operator, b)
        }
    }
}

/// The bits of each number among the attributes, on one rank; `None` for one that is not static.
fn numbers_on(operator: &Operator, rank: usize) -> Vec<Option<u64>> {
    let mut numbers = vec![];
    for attr in operator.attrs() {
        attr.walk(&mut |attr| match attr {
            Attr::Int(value) => numbers.push(value.at(rank).map(|n| n as u64)),
            Attr::Real(value) => numbers.push(Some(value.at(rank).to_bits())),
            _ => {}
        });
    }
    numbers
}

/// One node on one rank. Its attributes and sizes are static.
#[derive(Clone)]
struct Site<'a> {
    graph: &'a Graph,
    node: &'a Node,
    rank: usize,
    rounding: Rounding,
    /// The result's dtype and its shape on this rank.
    dtype: DType,
    shape: Vec<usize>,
    /// Whether it accumulates the magnitudes of its terms, so that nothing cancels.
    magnitudes: bool,
}

impl<'a> Site<'a> {
    fn new(graph: &'a Graph, node: &'a Node, rank: usize, rounding: Rounding) -> Computed<Self> {
        let (dtype, shape) = match &node.ty {
            Type::Tensor(tensor) => (tensor.dtype, tensor.shape_at(rank)),
            Type::Integer => (DType::I64, Some(vec![])),
            Type::Real | Type::Tuple(_) | Type::Unknown => (DType::F64, Some(vec![])),
        };
        let shape = shape.filter(|_| !numbers_on(&node.operator, rank).contains(&None));
        let shape = shape.ok_or("its sizes are not known ahead of the run")?;
        let mut site = Self { graph, node, rank, rounding, dtype, shape, magnitudes: false };
        site.magnitudes = rounding.precision == Precision::Uncancelled
            && site.accumulates()
            && !dtype.has_short_range();
        Ok(site)
    }

    fn op(&self) -> Op {
        self.node.op()
    }

    fn dim(&self) -> usize {
        self.node.operator.dim()
    }

    /// An attribute that counts or places elements.
    fn count(&self, attr: fn(&Operator) -> &Int) -> usize {
        attr(&self.node.operator).at(self.rank).unwrap_or_default() as usize
    }

    /// A numeric attribute, as an element of the result.
    fn number(&self, attr: fn(&Operator) -> &Attr) -> Cell {
        let (from, cell) = match attr(&self.node.operator) {
            Attr::Real(value) => (DType::F64, value.at(self.rank).into()),
            whole => {
                let whole = whole.as_int().and_then(|n| n.at(self.rank));
                (DType::I64, i128::from(whole.unwrap_or_default()).into())
            }
        };
        pointwise::cast(from, self.dtype, cell)
    }

    /// A plain number, in the type in which `dtype` is computed.
    fn operand(&self, number: &Tensor, dtype: DType) -> Cell {
        let cell = number.cells[0];
        if !dtype.is_float() {
            return cell;
        }
        self.rounding.while_computing(dtype, cell.number(number.dtype)).into()
    }
}
