//! Judges when steps of different ranks can be one node.

use std::collections::HashMap;

use itertools::Itertools;

use crate::import::trace::{Step, Trace, group_name, named_group};
use crate::ir::{Attr, AttrKind, DType, Int, NodeId, Op, Type};

/// Steps merge into one node only if their outlines match. Sizes and constants are left out.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Outline {
    op: Op,
    attrs: Vec<Attr>,
    operands: Vec<Kind>,
}

/// Values of different ranks can be merged only if they agree in this.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Literal,
    Tensor(DType, usize),
    Other(Attr),
}

impl Kind {
    pub fn of(step: &Step) -> Self {
        match &step.ty {
            _ if step.op == Op::Literal => Self::Literal,
            Type::Tensor(tensor) => Self::Tensor(tensor.dtype, tensor.ndim()),
            _ => Self::Other(without_numbers(&Attr::list(step.attrs.clone()))),
        }
    }
}

impl Outline {
    pub fn of(trace: &Trace, id: NodeId) -> Self {
        let step = &trace[id];
        let attrs =
            step.op.info().attrs.iter().zip(&step.attrs).map(|(spec, attr)| match spec.kind {
                AttrKind::Dim | AttrKind::Dims | AttrKind::Permutation => attr.clone(),
                AttrKind::Group => Attr::None,
                _ => without_numbers(attr),
            });
        let operands = step.operands.iter().map(|&operand| Kind::of(&trace[operand])).collect();
        Self { op: step.op, attrs: attrs.collect(), operands }
    }
}

pub(super) fn without_numbers(attr: &Attr) -> Attr {
    match attr {
        // Each rank may call its process group by a different name.
        _ if group_name(attr).is_some() => named_group(""),
        Attr::Int(Int::Const(_)) | Attr::Real(_) => Attr::Int(Int::Const(0)),
        Attr::List(items) => Attr::list(items.iter().map(without_numbers)),
        Attr::Form(name, items) => {
            Attr::Form(name.clone(), items.iter().map(without_numbers).collect())
        }
        Attr::Keyword(name, value) => Attr::Keyword(name.clone(), without_numbers(value).into()),
        Attr::Type(Type::Tensor(tensor)) => {
            let sizes = tensor.shape.iter().map(|size| without_numbers(&size.clone().into()));
            Attr::Form(tensor.dtype.name().into(), sizes.collect())
        }
        Attr::Type(Type::Tuple(items)) => {
            Attr::list(items.iter().map(|item| without_numbers(&item.clone().into())))
        }
        _ => attr.clone(),
    }
}

/// Holds one step of each traced rank, or `None` for a rank that takes no part.
pub(super) type Tuple = Vec<Option<NodeId>>;

/// The steps of a tuple, each with the index of its trace.
pub(super) fn members(tuple: &[Option<NodeId>]) -> impl Iterator<Item = (usize, NodeId)> + Clone {
    tuple.iter().enumerate().filter_map(|(trace, id)| Some((trace, (*id)?)))
}

/// Sorts the live steps of all ranks into families: steps with one outline whose operands are of
/// the same families. A family has at most one step of each rank.
pub(super) struct Families {
    /// Maps each trace's steps to their families. Literals are inlined, so they have none.
    family_of: Vec<Vec<Option<usize>>>,
    tuples: Vec<Tuple>,
    /// For each family, whether it depends on no anchor, as an identity matrix does.
    is_constant: Vec<bool>,
}

impl Families {
    /// Each of `anchors` is already known to be a family. They are numbered first.
    pub fn new(traces: &[Trace], anchors: &[Tuple]) -> Self {
        let mut family_of = traces.iter().map(|trace| vec![None; trace.steps.len()]).collect_vec();
        let (mut tuples, mut is_constant) = (anchors.to_vec(), vec![false; anchors.len()]);
        for (family, anchor) in anchors.iter().enumerate() {
            members(anchor).for_each(|(trace, id)| family_of[trace][id.0] = Some(family));
        }
        // A rank may repeat a step. Its n-th repeat is matched with the other ranks' n-th.
        let mut known = HashMap::<_, Vec<usize>>::new();
        for (index, (trace, family_of)) in traces.iter().zip(&mut family_of).enumerate() {
            for id in live_steps(trace, family_of) {
                if family_of[id.0].is_some() || trace[id].op == Op::Literal {
                    continue;
                }
                let operands = trace[id].operands.iter().map(|o| family_of[o.0]).collect_vec();
                let of_constants = operands.iter().flatten().all(|&family| is_constant[family]);
                let repeats = known.entry((Outline::of(trace, id), operands)).or_default();
                let taken = repeats.partition_point(|&family| tuples[family][index].is_some());
                if taken == repeats.len() {
                    repeats.push(tuples.len());
                    tuples.push(vec![None; traces.len()]);
                    is_constant.push(of_constants);
                }
                tuples[repeats[taken]][index] = Some(id);
                family_of[id.0] = Some(repeats[taken]);
            }
        }
        Self { family_of, tuples, is_constant }
    }

    pub fn of(&self, trace: usize, id: NodeId) -> Option<usize> {
        self.family_of[trace][id.0]
    }

    pub fn is_constant(&self, family: usize) -> bool {
        self.is_constant[family]
    }

    pub fn tuple(&self, family: usize) -> &Tuple {
        &self.tuples[family]
    }
}

/// Finds the steps that are needed by the results or by a step that already has a family.
fn live_steps(trace: &Trace, family_of: &[Option<usize>]) -> Vec<NodeId> {
    let mut live = family_of.iter().map(Option::is_some).collect_vec();
    let updates = trace.inputs.iter().map(|(_, last)| last);
    trace.outputs.iter().chain(updates).for_each(|id| live[id.0] = true);
    for (index, step) in trace.steps.iter().enumerate().rev() {
        if live[index] {
            step.operands.iter().for_each(|operand| live[operand.0] = true);
        }
    }
    live.iter().positions(|&live| live).map(NodeId).collect()
}
