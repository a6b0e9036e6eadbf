//! Turns tensors that share memory and are overwritten into values. Knows nothing of ATen.
//!
//! A tensor is a chain of views that ends in a storage, and a storage holds one value at a time.
//! A write is carried down the chain to the storage; any other view is taken anew when next read.

use std::sync::Arc;

use super::build::{Builder, ZERO, inverse};
use super::value::{Stop, Translated};
use crate::import::torch::program::Layout;
use crate::ir::{Int, NodeId, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tensor(usize);

#[derive(Clone)]
pub(super) enum View {
    Same,
    Reshape(Vec<Int>),
    Expand(Vec<Int>),
    Transpose(Vec<usize>),
    Slice {
        dim: usize,
        start: Int,
        end: Int,
        step: i64,
    },
    /// Pairs of real numbers, as PyTorch's complex tensor.
    AsComplex,
    AsReal,
}

#[derive(Default)]
pub(super) struct Memory {
    tensors: Vec<Entry>,
    storages: Vec<Storage>,
}

#[derive(Clone)]
struct Entry {
    storage: usize,
    /// `None` for the whole of the storage.
    parent: Option<(Tensor, View)>,
    /// What the tensor held after this many writes to its storage.
    value: NodeId,
    writes: usize,
    layout: Option<Arc<Layout>>,
}

#[derive(Default)]
struct Storage {
    writes: usize,
    /// The storages that may be this one, each with the operator that raised the doubt.
    suspects: Vec<(usize, Arc<str>)>,
    /// Set once a suspect has been written.
    spoiled_by: Option<Arc<str>>,
}

impl Memory {
    pub fn allocate(&mut self, value: NodeId) -> Tensor {
        self.storages.push(Storage::default());
        let storage = self.storages.len() - 1;
        self.push(Entry { storage, parent: None, value, writes: 0, layout: None })
    }

    pub fn view(&mut self, builder: &mut Builder, of: Tensor, view: View) -> Translated<Tensor> {
        let whole = self.read(builder, of)?;
        let value = view.take(builder, whole)?;
        let Entry { storage, writes, .. } = self.tensors[of.0];
        Ok(self.push(Entry { storage, parent: Some((of, view)), value, writes, layout: None }))
    }

    /// Notes that `operator` may have made `a` a view of `b`, in a way that is not modelled.
    pub fn suspect(&mut self, a: Tensor, b: Tensor, operator: &Arc<str>) {
        let (a, b) = (self.tensors[a.0].storage, self.tensors[b.0].storage);
        self.storages[a].suspects.push((b, operator.clone()));
        self.storages[b].suspects.push((a, operator.clone()));
    }

    /// Makes `tensor` the view `view` of what it was, as `t_` and `squeeze_` do.
    pub fn redirect(&mut self, tensor: Tensor, view: Tensor) {
        let old = self.push(self.tensors[tensor.0].clone());
        for (parent, _) in self.tensors.iter_mut().filter_map(|entry| entry.parent.as_mut()) {
            if *parent == tensor {
                *parent = old;
            }
        }
        self.tensors[tensor.0] = self.tensors[view.0].clone();
    }

    /// The strides and the device that PyTorch recorded for `tensor`.
    pub fn layout(&self, tensor: Tensor) -> Option<&Layout> {
        self.tensors[tensor.0].layout.as_deref()
    }

    pub fn record(&mut self, tensor: Tensor, layout: &Arc<Layout>) {
        self.tensors[tensor.0].layout.get_or_insert_with(|| layout.clone());
    }

    /// A value of the type of `tensor`, which may be out of date.
    pub fn model(&self, tensor: Tensor) -> NodeId {
        self.tensors[tensor.0].value
    }

    pub fn read(&mut self, builder: &mut Builder, tensor: Tensor) -> Translated<NodeId> {
        let storage = &self.storages[self.tensors[tensor.0].storage];
        if let Some(operator) = &storage.spoiled_by {
            return Err(Stop::Invalid(format!(
                "a tensor is used after a write that may have reached it through `{operator}`, \
                 whose sharing of memory is not known; clone the result of `{operator}`"
            )));
        }
        let (mut stale, mut current) = (vec![], &self.tensors[tensor.0]);
        let mut id = tensor;
        while let Some((parent, view)) = &current.parent
            && current.writes != storage.writes
        {
            stale.push((id, view.clone()));
            (id, current) = (*parent, &self.tensors[parent.0]);
        }
        let mut value = current.value;
        for (id, view) in stale.into_iter().rev() {
            value = view.take(builder, value)?;
            let entry = &mut self.tensors[id.0];
            (entry.value, entry.writes) = (value, storage.writes);
        }
        Ok(value)
    }

    /// Stores `value`, which has the type of `tensor`.
    pub fn write(
        &mut self,
        builder: &mut Builder,
        tensor: Tensor,
        value: NodeId,
    ) -> Translated<()> {
        self.read(builder, tensor)?;
        let mut written = vec![(tensor, value)];
        let (mut current, mut value) = (tensor, value);
        while let Some((parent, view)) = self.tensors[current.0].parent.clone() {
            let whole = self.read(builder, parent)?;
            (current, value) = (parent, view.put(builder, whole, value)?);
            written.push((current, value));
        }
        let storage = self.tensors[tensor.0].storage;
        self.storages[storage].writes += 1;
        for (id, value) in written {
            let entry = &mut self.tensors[id.0];
            (entry.value, entry.writes) = (value, self.storages[storage].writes);
        }
        let mut suspects = self.storages[storage].suspects.clone();
        while let Some((other, operator)) = suspects.pop() {
            if other != storage && self.storages[other].spoiled_by.is_none() {
                self.storages[other].spoiled_by = Some(operator);
                suspects.extend(self.storages[other].suspects.iter().cloned());
            }
        }
        Ok(())
    }

    fn push(&mut self, entry: Entry) -> Tensor {
        self.tensors.push(entry);
        Tensor(self.tensors.len() - 1)
    }
}

impl View {
    fn take(&self, builder: &mut Builder, whole: NodeId) -> Translated<NodeId> {
        match self {
            Self::Same => Ok(whole),
            Self::AsComplex => builder.converted(Op::AsComplex, whole),
            Self::AsReal => builder.converted(Op::AsReal, whole),
            Self::Reshape(shape) => builder.reshape(whole, shape),
            Self::Expand(shape) => builder.expand(whole, shape),
            Self::Transpose(perm) => builder.transpose(whole, perm),
            Self::Slice { dim, start, end, step } => builder.stride(whole, *dim, start, end, *step),
        }
    }

    /// `whole` with `part` in the place of this view of it.
    fn put(&self, builder: &mut Builder, whole: NodeId, part: NodeId) -> Translated<NodeId> {
        match self {
            Self::Same => Ok(part),
            Self::AsComplex => builder.converted(Op::AsReal, part),
            Self::AsReal => builder.converted(Op::AsComplex, part),
            Self::Expand(shape) if Int::product(shape) != builder.ty(whole)?.numel() => {
                Err("this writes through `expand`, whose elements share memory".to_owned().into())
            }
            Self::Reshape(_) | Self::Expand(_) => builder.reshape(part, &builder.shape(whole)),
            Self::Transpose(perm) => builder.transpose(part, &inverse(perm)),
            &Self::Slice { dim, ref start, ref end, step: 1 } => {
                let before = builder.slice(whole, dim, &ZERO, start)?;
                let after = builder.slice(whole, dim, end, &builder.size(whole, dim)?)?;
                builder.concat(&[before, part, after], dim)
            }
            &Self::Slice { dim, ref start, ref end, step } => {
                let all = builder.iota(&builder.size(whole, dim)?, 0)?;
                let indices = builder.stride(all, 0, start, end, step)?;
                builder.along(Op::IndexCopy, &[whole, indices, part], dim)
            }
        }
    }
}
