//! Joins the row-wise kernels after an all_reduce to its launch, if a peer kernel runs it.
//!
//! That kernel holds a row of the sum in registers, so it can go on with any pointwise work and any
//! reduction along the row: a residual, a norm, a quantization. Like all fusion, this knows no
//! particular program.

use itertools::Itertools;

use super::{Class, Graph, Int, Launch, Node, NodeId, Op};

/// Keeps the kernel's parameters and registers within bounds.
const MAX_NODES: usize = 96;

impl Node {
    /// Whether the kernels that follow it may join its launch.
    pub fn takes_epilogue(&self) -> bool {
        self.op() == Op::AllReduce && self.operator.shots() > 0 && self.pin.is_none()
    }
}

/// `launches` with each epilogue moved into its collective, which then stands where its last kernel did.
pub(super) fn with_epilogues(graph: &Graph, launches: Vec<Launch>) -> Vec<Launch> {
    if !graph.nodes().any(|(_, node)| node.takes_epilogue()) {
        return launches;
    }
    let mut heads = heads(graph, &launches);
    adopt_column_work(graph, &launches, &mut heads);
    let mut escapes = vec![false; graph.len()];
    let mut head_of = vec![None; graph.len()];
    for (launch, &head) in launches.iter().zip(&heads) {
        launch.nodes.iter().for_each(|id| head_of[id.0] = Some(head));
    }
    let reads = launches
        .iter()
        .zip(&heads)
        .flat_map(|(l, &head)| l.reads.iter().map(move |&id| (id, Some(head))));
    for (read, reader) in reads.chain(graph.results().map(|id| (id, None))) {
        bases(graph, read).iter().for_each(|id| escapes[id.0] |= head_of[id.0] != reader);
    }
    let groups = launches.into_iter().enumerate().into_group_map_by(|(index, _)| heads[*index]);
    let in_order = groups.into_iter().sorted_by_key(|(_, members)| members[members.len() - 1].0);
    let is_uniform = graph.nodes().all(|(_, node)| {
        node.op() != Op::ByRank && node.ty.shape().iter().all(|size| size.as_const().is_some())
    });
    let joined = in_order.map(|(head, members)| {
        let members = members.into_iter().sorted_by_key(|(index, _)| *index != head);
        join(graph, members.map(|(_, launch)| launch).collect(), &escapes, is_uniform)
    });
    joined.collect()
}

/// For each launch, that of the collective that it joins, or else itself.
fn heads(graph: &Graph, launches: &[Launch]) -> Vec<usize> {
    let mut head_of = vec![None; graph.len()];
    // The collectives whose results nothing outside their launches has read yet, with their nodes' count.
    let mut open: Vec<(usize, usize)> = vec![];
    let heads = launches.iter().enumerate().map(|(index, launch)| {
        let sources =
            |read: &NodeId| bases(graph, *read).into_iter().filter_map(|id| head_of[id.0]);
        let read_from = launch.reads.iter().flat_map(sources).collect_vec();
        let joins = |&&mut (head, size): &&mut (usize, usize)| {
            let is_in_registers = |read: &NodeId| {
                !sources(read).contains(&head) || head_of[same_rows(graph, *read).0] == Some(head)
            };
            read_from.contains(&head)
                && size + launch.nodes.len() <= MAX_NODES
                && works_on_rows(graph, launch, graph[launches[head].nodes[0]].ty.shape())
                && launch.reads.iter().all(is_in_registers)
        };
        let head = open.iter_mut().rev().find(joins).map_or(index, |(head, size)| {
            *size += launch.nodes.len();
            *head
        });
        let first = &graph[launch.nodes[0]];
        let is_barrier = first.operator.is_barrier();
        open.retain(|(other, _)| *other == head || !(is_barrier || read_from.contains(other)));
        open.extend(first.takes_epilogue().then_some((index, 0)));
        launch.nodes.iter().for_each(|id| head_of[id.0] = Some(head));
        head
    });
    heads.collect()
}

/// Also moves in the work on a single row that only an epilogue uses, such as the cast of a weight.
fn adopt_column_work(graph: &Graph, launches: &[Launch], heads: &mut [usize]) {
    let reads = launches.iter().enumerate().flat_map(|(index, launch)| {
        let behind = |&read: &NodeId| bases(graph, read).into_iter().map(move |id| (id, read));
        launch.reads.iter().flat_map(behind).map(move |(id, read)| (id, (index, read)))
    });
    let readers = reads.into_group_map();
    for (index, launch) in launches.iter().enumerate().rev() {
        let first = &graph[launch.nodes[0]];
        let uses = launch.writes.iter().flat_map(|id| {
            let uses = readers.get(id).into_iter().flatten();
            uses.map(|&(reader, read)| (heads[reader], reader, same_rows(graph, read) == *id))
        });
        let mut into =
            uses.map(|(head, reader, direct)| (direct && head != reader).then_some(head));
        if let Ok(Some(head)) = into.all_equal_value()
            && heads[index] == index
            && first.pin.is_none()
            && launch.nodes.iter().all(|id| graph[*id].op().is(Class::Pointwise))
            && let Some((rows, width)) = matrix(first.ty.shape())
            && (rows, Some(width))
                == (Int::Const(1), graph[launches[head].nodes[0]].ty.shape().last())
        {
            heads[index] = head;
        }
    }
}

/// Whether `launch` is a kernel over the elements of a tensor of `shape`, or over its rows.
fn works_on_rows(graph: &Graph, launch: &Launch, shape: &[Int]) -> bool {
    let Some((rows, width)) = matrix(shape) else { return false };
    launch.nodes.iter().map(|&id| &graph[id]).all(|node| {
        let reduces = node.op().is(Class::Reduction);
        let domain = if reduces { graph[node.operands[0]].ty.shape() } else { node.ty.shape() };
        let fits = |(own_rows, own): (Int, &Int)| {
            own_rows == rows && (own == width || (*own == Int::Const(1) && !reduces))
        };
        node.pin.is_none()
            && matrix(domain).is_some_and(fits)
            && (node.op().is(Class::Pointwise)
                || (reduces && node.operator.dims() == [domain.len() - 1]))
    })
}

/// The number of rows of a static shape, and their length.
fn matrix(shape: &[Int]) -> Option<(Int, &Int)> {
    let (width, leading) = shape.split_last().filter(|_| shape.iter().all(Int::is_static))?;
    Some((Int::product(leading), width))
}

/// The value that `id` is, but for reshapes that leave its rows whole.
fn same_rows(graph: &Graph, mut id: NodeId) -> NodeId {
    while let (Op::Reshape, &[operand]) = (graph[id].op(), &graph[id].operands[..])
        && graph[operand].ty.shape().last() == graph[id].ty.shape().last()
    {
        id = operand;
    }
    id
}

/// The values that `id` is a view of, or else itself.
fn bases(graph: &Graph, id: NodeId) -> Vec<NodeId> {
    let (mut bases, mut pending) = (vec![], vec![id]);
    while let Some(id) = pending.pop() {
        match graph[id].op().is(Class::View) {
            true => pending.extend(graph[id].operands.iter().unique()),
            false => bases.push(id),
        }
    }
    bases
}

/// `escapes` says which values another launch reads, or are results. If `is_uniform`, all ranks
/// have the same kernels and buffers.
fn join(graph: &Graph, mut members: Vec<Launch>, escapes: &[bool], is_uniform: bool) -> Launch {
    if members.len() == 1 {
        return members.remove(0);
    }
    let all = |part: fn(&Launch) -> &Vec<NodeId>| members.iter().flat_map(part).copied();
    let nodes = all(|member| &member.nodes).collect_vec();
    let reads = all(|member| &member.reads).filter(|&id| !nodes.contains(&same_rows(graph, id)));
    let (reads, writes) =
        (reads.unique().collect_vec(), all(|member| &member.writes).collect_vec());
    let results = writes.iter().copied().filter(|id| escapes[id.0]).collect_vec();
    let shares_rows = is_uniform && gains_by_rows(graph, &graph[nodes[0]], &results);
    let epilogue_traffic = [&reads[1..], &results].concat();
    Launch { nodes, reads, writes, parts: members, epilogue_traffic, shares_rows }
}

/// Whether the epilogue's `results` are equal on all ranks, and no more to send than the sum.
fn gains_by_rows(graph: &Graph, sum: &Node, results: &[NodeId]) -> bool {
    let group = sum.operator.group();
    let size = |node: &Node| {
        let (rows, width) = matrix(node.ty.shape())?;
        Some((rows.as_const()?, width.as_const()? * node.ty.tensor()?.dtype.bytes() as i64))
    };
    let Some((rows, row_bytes)) = size(sum) else { return false };
    let results = results.iter().map(|&id| &graph[id]);
    let sent =
        results.map(|x| size(x).filter(|size| size.0 == rows && x.replication.covers(group)));
    sum.operator.shots() == 2
        && group.size().as_const().is_some_and(|ranks| rows >= ranks)
        && sent.map(|size| Some(size?.1)).sum::<Option<i64>>().is_some_and(|sent| sent <= row_bytes)
}
