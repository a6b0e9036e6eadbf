//! Finds the nodes that no back end can run.

use std::collections::HashSet;

use itertools::Itertools;

use super::named_results;
use crate::diagnostic::{Diagnostic, Result};
use crate::ir::{Graph, Int, Node, Op};
use crate::schedule::verify;

/// Whether `graph` can be lowered whole, or else only [in stages](crate::ir::Stages). Refuses one
/// that cannot run at all.
pub(crate) fn is_static(graph: &Graph) -> Result<bool> {
    let shapes = graph.inputs().flat_map(|(_, node)| node.ty.shape());
    let items = graph.nodes().filter(|(_, node)| node.op() == Op::Item);
    let read = items.map(|(_, node)| node.operator.symbol());
    let symbols = shapes.filter_map(Int::as_symbol).chain(read).collect();
    graph.nodes().try_for_each(|(_, node)| check(node, &symbols))?;
    verify(graph)?;
    if let Some((name, id)) = named_results(graph).find(|(_, id)| graph[*id].op().attends()) {
        let why = format!("`{name}` is all the results of `{}`", graph[id].name);
        return Err(Diagnostic::error(why).help("pick one with `get`").into());
    }
    if let Some(name) = named_results(graph).map(|(name, _)| name).duplicates().next() {
        return Err(Diagnostic::error(format!("two results are called `{name}`")).into());
    }
    Ok(symbols.is_empty())
}

/// `symbols` are those that a run will learn.
fn check(node: &Node, symbols: &HashSet<&str>) -> Result<()> {
    let mut is_known = node.symbols().iter().all(|symbol| symbols.contains(symbol));
    for attr in node.operator.attrs() {
        attr.walk(&mut |attr| is_known &= attr.as_int() != Some(&Int::Unknown));
    }
    // The sizes that an operator derives from symbols are known once those are.
    is_known &=
        !node.ty.shape().contains(&Int::Unknown) || (node.op() != Op::Input && !symbols.is_empty());
    let why = match node.op() {
        Op::Call => format!("commsat has no kernel for `{}`", node.operator.target()),
        Op::Input if node.ty.tensor().is_none() => {
            format!("it is of type {}, not a tensor", node.ty)
        }
        _ if !is_known => "it depends on a size that no input and no `item` gives".into(),
        _ => return Ok(()),
    };
    let name = if node.name.is_empty() { node.op().name() } else { &node.name };
    let origin = node.source.as_ref().map(|source| format!(" ({source})")).unwrap_or_default();
    Err(Diagnostic::error(format!("cannot run `{name}`{origin}: {why}")).into())
}
