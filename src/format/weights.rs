//! The safetensors file beside a graph that holds its stored inputs, as `rank<R>/<name>`.

use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::Files;
use crate::diagnostic::{Error, Result};
use crate::ir::{DType, Graph, Node, NodeId};

/// A parsed graph whose stored inputs are yet to be read.
pub(crate) struct Document {
    pub graph: Graph,
    /// This path is relative to the graph's own file.
    pub weights_file: Option<String>,
    pub stored: Vec<NodeId>,
}

/// Loads the stored inputs of `document`, which was read from `path`.
pub(crate) fn attach(document: Document, files: &dyn Files, path: &Path) -> Result<Graph> {
    let Document { mut graph, weights_file, stored } = document;
    let Some(&first) = stored.first() else { return Ok(graph) };
    let Some(name) = weights_file else {
        let (path, input) = (path.display(), &graph[first].name);
        return Err(Error::new(format!(
            "{path}: `{input}` is stored, but no weights file is named"
        )));
    };
    let path = path.with_file_name(name);
    let refuse = |why: String| Error::new(format!("{}: {why}", path.display()));
    let bytes = files.read(&path)?;
    let file = SafeTensors::deserialize(&bytes)
        .map_err(|why| refuse(format!("not a safetensors file: {why}")))?;
    for id in stored {
        let node = &graph[id];
        let ranks = (0..graph.world_size()).map(|rank| {
            let key = key(node, rank);
            let view = file.tensor(&key).map_err(|_| refuse(format!("`{key}` is missing")))?;
            let fits = layout(node, rank) == Some((view.dtype(), view.shape().to_vec()));
            let data = fits.then(|| Arc::from(view.data()));
            data.ok_or_else(|| refuse(format!("`{key}` is not {}", node.ty)))
        });
        let ranks: Vec<Arc<[u8]>> = ranks.try_collect()?;
        if let Some(r) = (0..ranks.len()).find(|&r| ranks[r] != ranks[node.replication.leader(r)]) {
            let (mine, leader) = (key(node, r), key(node, node.replication.leader(r)));
            return Err(refuse(format!(
                "`{mine}` differs from `{leader}`, but is declared replicated"
            )));
        }
        graph.stored.insert(node.name.to_string(), ranks);
    }
    Ok(graph)
}

/// The contents of the weights file of `graph`.
pub(crate) fn serialize(graph: &Graph) -> Result<Vec<u8>> {
    let mut views = vec![];
    for (_, node) in graph.inputs() {
        for (rank, data) in graph.stored.get(&*node.name).into_iter().flatten().enumerate() {
            let view = layout(node, rank)
                .and_then(|(dtype, shape)| TensorView::new(dtype, shape, data).ok());
            let unfit = || Error::new(format!("the data of `{}` is not {}", node.name, node.ty));
            views.push((key(node, rank), view.ok_or_else(unfit)?));
        }
    }
    safetensors::serialize(views, None)
        .map_err(|why| Error::new(format!("cannot store the weights: {why}")))
}

fn key(node: &Node, rank: usize) -> String {
    format!("rank{rank}/{}", node.name)
}

fn layout(node: &Node, rank: usize) -> Option<(Dtype, Vec<usize>)> {
    let tensor = node.ty.tensor()?;
    let dtype = match tensor.dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::BF16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    };
    Some((dtype, tensor.shape_at(rank)?))
}
