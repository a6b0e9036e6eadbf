//! Values for the symbols in the sizes of a program's inputs.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;

use super::torch::program::Selection;
use crate::ir::{Graph, Int, NodeId, Op};

/// Values by the name of their symbol.
pub(crate) type Values = BTreeMap<String, i64>;

#[derive(Default)]
pub(crate) struct Sizes {
    values: Values,
    /// The values that the symbols in the inputs were traced with.
    hints: Values,
    /// Whether no symbol may take another value than it was traced with.
    pub is_as_traced: bool,
    pub assumptions: Vec<String>,
    pub guesses: Vec<String>,
}

impl Sizes {
    /// `hints` are the file's. `shapes` is text that spells the sizes of the tensors among the
    /// inputs, and `integers` the values of the others. Any other symbol is read from a tensor while
    /// the program runs.
    pub fn new(
        selection: &Selection,
        hints: &Values,
        shapes: &[&str],
        integers: &[&str],
    ) -> Result<Self, String> {
        let (given, in_shapes) = (&selection.sizes, symbols_in(shapes));
        let symbols = in_shapes.iter().copied().chain(symbols_in(integers)).unique().collect_vec();
        if let Some(stray) = given.keys().find(|name| !symbols.contains(&name.as_str())) {
            let known = if symbols.is_empty() { "none".to_owned() } else { symbols.join(", ") };
            return Err(format!("`--size {stray}`: the symbols in the inputs' sizes are {known}"));
        }
        let hints = symbols.iter().filter_map(|&name| Some((name.to_owned(), *hints.get(name)?)));
        let hints: Values = hints.collect();
        let taken = hints.iter().filter(|_| selection.uses_hints).chain(given);
        let values: Values = taken.map(|(name, n)| (name.clone(), *n)).collect();
        let (mut assumptions, mut guesses) = (vec![], vec![]);
        for (name, value) in &values {
            let claim = format!("the size `{name}` is {value}");
            if given.contains_key(name) {
                assumptions.push(claim);
            } else if in_shapes.contains(&name.as_str()) {
                assumptions.push(format!("{claim}, as when traced; see `--size` and `--dynamic`"));
            } else {
                // A run checks the shapes of its tensors, and so would not notice another value.
                guesses.push(format!("{claim}, as when traced; `--size` can give its value"));
            }
        }
        let is_as_traced = selection.uses_hints && values == hints && hints.len() == symbols.len();
        Ok(Self { values, hints, is_as_traced, assumptions, guesses })
    }

    pub fn symbol(&self, name: &str) -> Int {
        self.values.get(name).map_or_else(|| Int::symbol(name), |&value| value.into())
    }

    /// The symbol that was traced with `value`, if just one was.
    pub fn traced_with(&self, value: i64) -> Option<Int> {
        let (name, _) = self.hints.iter().filter(|(_, hint)| **hint == value).exactly_one().ok()?;
        Some(self.symbol(name))
    }
}

fn symbols_in<'a>(texts: &[&'a str]) -> Vec<&'a str> {
    let words =
        texts.iter().flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'));
    words.filter(|word| is_torch_symbol(word)).unique().collect()
}

/// PyTorch's symbols are `s0` for a size that it has seen and `u0` for one that depends on data.
pub(crate) fn is_torch_symbol(word: &str) -> bool {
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
