//! Writes like regions as one, whose replicated work runs on a stack of their tensors. The stack
//! has as many layers for each rank, so the rules can hand each rank whole layers.
//!
//! What each rank does on its own data stays apart, since stacking it would only add copies.

use std::collections::HashMap;

use itertools::Itertools;

use super::Region;
use crate::cost::bytes;
use crate::ir::{Attr, AttrKind, Class, CollectiveOp, Graph, Int, Node, NodeId, Op, Replication};

/// A rank's layers of one value hold at most this many bytes, unless it has only one. Larger
/// products fill a GPU alone, so a deeper stack would only take more memory.
const DEEP_BYTES: f64 = (16 << 20) as f64;
/// Each region in a batch makes its search longer.
const DEEP_REGIONS: usize = 64;

pub(crate) struct Batch {
    /// The indices of the regions that it stands for.
    pub members: Vec<usize>,
    pub region: Region,
    /// Whether each rank has several layers. Its members are then in shallow batches too.
    pub is_deep: bool,
}

/// Every batch worth pricing. Its regions may differ in the order of their nodes, and in plain
/// numbers, such as a learning rate, that only the work outside the stack uses.
pub(crate) fn batches(regions: &[Region]) -> Vec<Batch> {
    let places = regions.iter().map(Region::dataflow_places).collect_vec();
    let alike = (0..regions.len()).into_group_map_by(|&index| {
        let (mut nodes, outputs) = regions[index].reordered(|id| places[index][id.0]).structure();
        let numbers = nodes.iter().positions(|node| node.0.op() == Op::Literal).collect_vec();
        nodes.retain(|node| node.0.op() != Op::Literal);
        (regions[index].depth, nodes, numbers, outputs)
    });
    let mut batches = vec![];
    for mut alike in alike.into_values().filter(|alike| alike.len() > 1).sorted() {
        alike.sort_by_key(|&index| regions[index].members[0]);
        let model = &regions[alike[0]].graph;
        let stacked = stacked(model);
        let Some(layers) = layers(model, &stacked) else { continue };
        let in_model = model.nodes().map(|(id, _)| id).sorted_by_key(|id| places[alike[0]][id.0]);
        let in_model = in_model.collect_vec();
        let like_model =
            |&index: &usize| regions[index].reordered(|id| in_model[places[index][id.0].0]);
        let largest = model.nodes().filter(|(id, _)| stacked[id.0]).map(|(_, x)| bytes(&x.ty));
        let depth =
            ((DEEP_BYTES / largest.fold(1.0, f64::max)) as usize).min(DEEP_REGIONS / layers);
        let shallow = alike.chunks(layers).filter(|members| members.len() > 1);
        let deep = alike[..alike.len() / layers * layers].chunks(depth.max(1) * layers);
        for members in shallow.chain(deep.filter(|members| members.len() > layers)) {
            let parts = members.iter().map(like_model).collect_vec();
            let region = Stacker::run(&parts, &stacked, layers.max(members.len())).ok();
            let (members, is_deep) = (members.to_vec(), members.len() > layers);
            batches.extend(region.map(|region| Batch { members, region, is_deep }));
        }
    }
    batches
}

/// For each node, whether it runs on the stack: the collectives that replicate, the replicated
/// work that follows from them, and the shards that end it.
fn stacked(model: &Graph) -> Vec<bool> {
    let mut stacked = Vec::with_capacity(model.len());
    for (_, node) in model.nodes() {
        let follows = node.operands.iter().any(|operand| stacked[operand.0]);
        let is_replicated = node.replication != Replication::Nowhere;
        let wanted = match node.op() {
            Op::AllGather | Op::AllReduce => true,
            Op::Shard => follows,
            _ => follows && is_replicated,
        };
        stacked.push(wanted && can_stack(node));
    }
    stacked
}

fn can_stack(node: &Node) -> bool {
    use CollectiveOp::*;
    use Op::{AsComplex, AsReal, Call, Get, IndexAdd, IndexCopy, IndexSelect};
    let takes_leading_dim = match node.op().collective() {
        Some(AllGather | AllReduce | ReduceScatter | AllToAll | Broadcast | Permute) => true,
        Some(AllToAllV | AllToAllVDev) => false,
        None => !matches!(
            node.op(),
            AsComplex | AsReal | Call | Get | IndexSelect | IndexAdd | IndexCopy
        ),
    };
    takes_leading_dim
        && node.ty.tensor().is_some_and(|tensor| tensor.shape.iter().all(Int::is_static))
}

/// The size of the largest group or mesh that does the same work, if that work has a product in it.
/// Anything lighter is shared out as well by rows, with no stack.
fn layers(model: &Graph, stacked: &[bool]) -> Option<usize> {
    let nodes = || model.nodes().filter(|(id, _)| stacked[id.0]).map(|(_, node)| node);
    nodes().find(|node| matches!(node.op(), Op::Matmul | Op::Addmm))?;
    let size = |op: Op| {
        let groups = nodes().filter(|node| node.op() == op).map(|node| node.operator.group());
        let groups = groups.unique().collect_vec();
        let meshes = groups.iter().tuple_combinations().filter_map(|(a, b)| a.nested_in(b));
        let all = groups.iter().copied().cloned().chain(meshes);
        all.filter_map(|group| group.size().as_const()).max()
    };
    size(Op::AllGather).or_else(|| size(Op::AllReduce)).map(|size| size as usize)
}

type Built<T> = Result<T, String>;

struct Stacker<'a> {
    parts: &'a [Region],
    model: &'a Graph,
    layers: usize,
    batch: Region,
    /// For each node of the model, its value in each part, and all of those as a stack.
    apart: Vec<Vec<NodeId>>,
    stacks: Vec<Option<NodeId>>,
}

impl Stacker<'_> {
    fn run(parts: &[Region], stacked: &[bool], layers: usize) -> Built<Region> {
        let Region { graph: model, depth, .. } = &parts[0];
        let members = parts.iter().flat_map(|part| &part.members).copied().collect();
        let graph = Graph::new(model.world_size());
        let mut stacker = Stacker {
            parts,
            model,
            layers,
            batch: Region { graph, nodes: vec![], members, depth: *depth },
            apart: vec![vec![]; model.len()],
            stacks: vec![None; model.len()],
        };
        let mut inputs = HashMap::new();
        for (id, common) in model.nodes() {
            if stacked[id.0] {
                stacker.stacks[id.0] = Some(stacker.on_stack(id)?);
                continue;
            }
            for (index, part) in parts.iter().enumerate() {
                let (node, original) = (&part.graph[id], part.nodes[id.0]);
                let value = if node.op() == Op::Input {
                    *inputs
                        .entry(original)
                        .or_insert_with(|| stacker.batch.add_input(node, original))
                } else if node.op().is(Class::Generator)
                    && index > 0
                    && node.operator == common.operator
                {
                    stacker.apart[id.0][0]
                } else {
                    let operands = node.operands.iter().map(|&id| stacker.layer(id, index));
                    let operands = operands.try_collect()?;
                    stacker.batch.add_like(node, operands, original)
                };
                stacker.apart[id.0].push(value);
            }
        }
        for (index, &output) in (0..parts.len()).cartesian_product(&model.outputs) {
            let value = stacker.layer(output, index)?;
            stacker.batch.graph.outputs.push(value);
        }
        Ok(stacker.batch)
    }

    /// Adds the model's node `id` with one more dimension in front.
    fn on_stack(&mut self, id: NodeId) -> Built<NodeId> {
        let node = &self.model[id];
        let broadcasts =
            node.op().is(Class::Pointwise) || matches!(node.op(), Op::Matmul | Op::Addmm);
        let mut operands = vec![];
        for &operand in &node.operands {
            let is_shared = self.stacks[operand.0].is_none() && self.is_shared(operand);
            operands.push(match (broadcasts, is_shared) {
                (true, true) => self.apart[operand.0][0],
                (false, _) if node.op() != Op::Expand => self.stack(operand)?,
                _ => self.aligned(operand, node.ty.shape().len())?,
            });
        }
        let next = |dim: &Attr| Attr::from(dim.as_int().map_or(Int::Unknown, |d| d + &1i64.into()));
        let specs = node.op().info().attrs.iter().zip(node.operator.attrs());
        let attrs = specs.map(|(spec, value)| {
            let items = value.as_list().unwrap_or_default().iter();
            let value = match spec.kind {
                AttrKind::Dim => next(value),
                AttrKind::Dims => Attr::list(items.map(next)),
                AttrKind::Permutation => {
                    Attr::list([0i64.into()].into_iter().chain(items.map(next)))
                }
                AttrKind::Ints => shape_of(self.layers, node.ty.shape()),
                _ => value.clone(),
            };
            (spec.name, value)
        });
        self.add((id, 0), node.op(), &operands, &attrs.collect_vec())
    }

    fn is_shared(&self, id: NodeId) -> bool {
        self.apart[id.0].iter().all_equal()
    }

    /// The stack of `id`, with layers of `ndim` dimensions so that it broadcasts as they do.
    fn aligned(&mut self, id: NodeId, ndim: usize) -> Built<NodeId> {
        let (stack, shape) = (self.stack(id)?, self.model[id].ty.shape());
        if shape.len() == ndim {
            return Ok(stack);
        }
        let padded = [vec![Int::Const(1); ndim - shape.len()], shape.to_vec()].concat();
        self.add((id, 0), Op::Reshape, &[stack], &[("shape", shape_of(self.layers, &padded))])
    }

    /// Spare layers repeat the last part, so that they hold nothing that the work could choke on.
    fn stack(&mut self, id: NodeId) -> Built<NodeId> {
        if let Some(stack) = self.stacks[id.0] {
            return Ok(stack);
        }
        let (shape, mut layers) = (self.model[id].ty.shape(), vec![]);
        for (index, value) in self.apart[id.0].clone().into_iter().enumerate() {
            let attrs = [("shape", shape_of(1, shape))];
            layers.push(self.add((id, index), Op::Reshape, &[value], &attrs)?);
        }
        if let Some(last) = layers.pop_if(|_| self.parts.len() < self.layers) {
            let attrs = [("shape", shape_of(self.layers - layers.len(), shape))];
            layers.push(self.add((id, layers.len()), Op::Expand, &[last], &attrs)?);
        }
        let stack = self.add((id, 0), Op::Concat, &layers, &[("dim", 0i64.into())])?;
        Ok(*self.stacks[id.0].insert(stack))
    }

    /// The value of `id` in one part.
    fn layer(&mut self, id: NodeId, part: usize) -> Built<NodeId> {
        for index in self.apart[id.0].len()..=part {
            let stack = self.stacks[id.0].expect("a value is apart or stacked");
            let range = [("dim", 0usize), ("start", index), ("end", index + 1)];
            let layer = self.add((id, index), Op::Slice, &[stack], &range.map(as_attr))?;
            let shape = Attr::list(self.model[id].ty.shape().iter().cloned());
            let value = self.add((id, index), Op::Reshape, &[layer], &[("shape", shape)])?;
            self.apart[id.0].push(value);
        }
        Ok(self.apart[id.0][part])
    }

    fn add(
        &mut self,
        (id, part): (NodeId, usize),
        op: Op,
        operands: &[NodeId],
        attrs: &[(&str, Attr)],
    ) -> Built<NodeId> {
        self.batch.nodes.push(self.parts[part].nodes[id.0]);
        self.batch.graph.add("", op, operands, attrs)
    }
}

fn as_attr((name, value): (&str, usize)) -> (&str, Attr) {
    (name, value.into())
}

fn shape_of(layers: usize, layer: &[Int]) -> Attr {
    Attr::list([Int::from(layers)].into_iter().chain(layer.iter().cloned()))
}
