//! The graph: one typed program for all ranks. Knows nothing of files, rules or costs.
//!
//! A value is a tuple of tensors, one per rank. Collectives are pure operators on such tuples,
//! and a `wait` only marks where one has ended.

mod attention;
mod attr;
mod dtype;
mod epilogue;
mod facts;
mod graph;
mod group;
mod hierarchy;
mod infer;
mod int;
mod launch;
mod op;
mod operator;
mod order;
mod original;
mod polynomial;
mod rebuild;
mod replication;
mod stages;
mod symmetry;
mod types;

pub(crate) use attention::{ATTENTION_KERNELS, Blocking};
pub(crate) use attr::{Attr, AttrKind, Purity, Real, ReduceOp};
pub(crate) use dtype::DType;
pub(crate) use facts::{Class, Cost, Exactness, Transfer};
pub(crate) use graph::{Graph, Node, NodeId, Update};
pub(crate) use group::Group;
pub(crate) use int::Int;
pub(crate) use launch::Launch;
pub(crate) use op::{Arity, AttrSpec, CollectiveOp, Op};
pub(crate) use operator::{Operator, inner_kinds};
pub(crate) use order::Order;
pub(crate) use original::Original;
pub(crate) use polynomial::Polynomial;
pub(crate) use rebuild::Rebuild;
pub(crate) use replication::Replication;
pub(crate) use stages::{Stage, Stages, Symbols};
pub(crate) use symmetry::Symmetry;
pub(crate) use types::{TensorType, Type};

/// The most ranks that a job may have.
pub(crate) const MAX_WORLD_SIZE: usize = 1 << 20;
