//! Numbers that may differ between ranks or be known only at run time.

use itertools::Itertools;

use super::spelling::{float, tuple};
use super::{Writer, Written};
use crate::ir::{Attr, Int, NodeId, Type};

impl Writer<'_> {
    /// This rank's entry of a table with one for each rank, or with one for all.
    pub(super) fn table(&self, entries: Vec<String>) -> String {
        match self.only_rank {
            _ if entries.iter().all_equal() => entries[0].clone(),
            Some(rank) => entries[rank].clone(),
            None => format!("{}[rank]", tuple(&entries)),
        }
    }

    pub(super) fn int(&self, value: &Int) -> Written {
        match value {
            Int::Const(value) => Ok(value.to_string()),
            Int::PerRank(values) => Ok(self.table(values.iter().map(i64::to_string).collect())),
            Int::Symbolic(polynomial) => self.formula(&polynomial.to_string()),
            Int::Unknown => Err("it needs a size that the graph does not record".to_owned()),
        }
    }

    pub(super) fn ints(&self, values: &[Int]) -> Written {
        let values: Vec<_> = values.iter().map(|value| self.int(value)).try_collect()?;
        Ok(format!("[{}]", values.join(", ")))
    }

    pub(super) fn number(&self, value: &Attr) -> Written {
        match value {
            Attr::Int(value) => self.int(value),
            Attr::Real(value) => Ok(self.table(value.values().map(float).collect())),
            _ => Err(format!("{value} is no number")),
        }
    }

    /// A polynomial is printed as Python, but for the names of its symbols and functions.
    fn formula(&self, text: &str) -> Written {
        let runs = text.chars().chunk_by(|&c| !" +-*(),".contains(c));
        let tokens = runs.into_iter().map(|(is_word, run)| (is_word, String::from_iter(run)));
        let tokens = tokens.collect_vec();
        let spelled = tokens.iter().enumerate().map(|(index, (is_word, token))| {
            let is_called = tokens.get(index + 1).is_some_and(|(_, next)| next.starts_with('('));
            Ok(match token.as_str() {
                "div" if is_called => "_div",
                "mod" if is_called => "_mod",
                "min" if is_called => "torch.sym_min",
                "max" if is_called => "torch.sym_max",
                other if !is_word || other.parse::<u64>().is_ok() => other,
                symbol => self.symbols.get(symbol).ok_or_else(|| {
                    format!("no input or earlier node gives the size `{symbol}` its value")
                })?,
            })
        });
        let formula = spelled.collect::<Result<String, String>>()?;
        Ok(if tokens.len() > 1 { format!("({formula})") } else { formula })
    }

    /// Reads from the tensors of `id` each size that is a symbol with no value yet.
    pub(super) fn read_symbols(&mut self, id: NodeId) {
        self.read_symbols_of(&self.variables[id.0].clone(), &self.graph[id].ty);
    }

    fn read_symbols_of(&mut self, value: &str, ty: &Type) {
        if let Type::Tuple(items) = ty {
            for (index, item) in items.iter().enumerate() {
                self.read_symbols_of(&format!("{value}[{index}]"), item);
            }
        }
        for (dim, size) in ty.shape().iter().enumerate() {
            if let Some(symbol) = size.as_symbol().filter(|&x| !self.symbols.contains_key(x)) {
                let variable = self.names.claim(symbol);
                self.lines.push(format!("{variable} = {value}.shape[{dim}]"));
                self.symbols.insert(symbol.to_owned(), variable);
            }
        }
    }
}
