//! Values for the symbols in the sizes of a program's inputs.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;

use super::program::Selection;
use crate::ir::{Graph, Int, NodeId, Op};

/// Values by the name of their symbol.
pub(crate) type Values = BTreeMap<String, i64>;

#[derive(Default)]
pub(super) struct Sizes {
    values: Values,
    pub assumptions: Vec<String>,
}

impl Sizes {
    /// `hints` are the file's. `inputs` is text that spells the inputs' sizes; any other symbol is
    /// read from a tensor while the program runs.
    pub fn new<'a>(
        selection: &Selection,
        hints: &Values,
        inputs: impl Iterator<Item = &'a str>,
    ) -> Result<Self, String> {
        let given = &selection.sizes;
        if given.is_empty() && hints.is_empty() {
            return Ok(Self::default());
        }
        let words = inputs.flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'));
        let symbols = words.filter(|word| is_torch_symbol(word)).unique().collect_vec();
        if let Some(stray) = given.keys().find(|name| !symbols.contains(&name.as_str())) {
            let known = if symbols.is_empty() { "none".to_owned() } else { symbols.join(", ") };
            return Err(format!("`--size {stray}`: the symbols in the inputs' sizes are {known}"));
        }
        let hinted = hints
            .iter()
            .filter(|(name, _)| selection.uses_hints && symbols.contains(&name.as_str()));
        let values: Values = hinted.chain(given).map(|(name, n)| (name.clone(), *n)).collect();
        let assumptions = values.iter().map(|(name, value)| match given.contains_key(name) {
            true => format!("the size `{name}` is {value}"),
            false => format!(
                "the size `{name}` is {value}, as when traced; see `--size` and `--dynamic`"
            ),
        });
        Ok(Self { assumptions: assumptions.collect(), values })
    }

    pub fn symbol(&self, name: &str) -> Int {
        self.values.get(name).map_or_else(|| Int::symbol(name), |&value| value.into())
    }
}

/// PyTorch's symbols are `s0` for a size that it has seen and `u0` for one that depends on data.
pub(super) fn is_torch_symbol(word: &str) -> bool {
    word.strip_prefix(['s', 'u']).is_some_and(|number| number.parse::<u32>().is_ok())
}

/// PyTorch passes each symbolic size as an input of its own, which no node uses and no run needs.
pub(crate) fn without_size_inputs(graph: Graph) -> Graph {
    let used: HashSet<_> = graph
        .nodes()
        .flat_map(|(_, node)| node.operands.iter().copied())
        .chain(graph.results())
        .collect();
    let is_size =
        |id: NodeId| graph[id].op() == Op::Input && graph[id].ty.is_number() && !used.contains(&id);
    graph.keeping(|id| !is_size(id))
}
