//! Values for the symbols in the sizes of a program's inputs.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::ir::Int;

/// Values by the name of their symbol.
pub(crate) type Values = BTreeMap<String, i64>;

#[derive(Default)]
pub(super) struct Sizes {
    values: Values,
    pub assumptions: Vec<String>,
}

impl Sizes {
    /// `given` is the user's and `hints` the file's. `inputs` is text that spells the inputs' sizes;
    /// any other symbol is read from a tensor while the program runs.
    pub fn new<'a>(
        given: &Values,
        hints: &Values,
        inputs: impl Iterator<Item = &'a str>,
    ) -> Result<Self, String> {
        if given.is_empty() && hints.is_empty() {
            return Ok(Self::default());
        }
        let words = inputs.flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'));
        let symbols = words.filter(|word| is_torch_symbol(word)).unique().collect_vec();
        if let Some(stray) = given.keys().find(|name| !symbols.contains(&name.as_str())) {
            let known = if symbols.is_empty() { "none".to_owned() } else { symbols.join(", ") };
            return Err(format!("`--size {stray}`: the symbols in the inputs' sizes are {known}"));
        }
        let hinted = hints.iter().filter(|(name, _)| symbols.contains(&name.as_str()));
        let values: Values = hinted.chain(given).map(|(name, n)| (name.clone(), *n)).collect();
        let assumptions = values.iter().map(|(name, value)| match given.contains_key(name) {
            true => format!("the size `{name}` is {value}"),
            false => format!("the size `{name}` is {value}, as when traced; `--size` changes it"),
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
