//! Cuts a graph whose sizes depend on data into graphs whose sizes are known.
//!
//! An `item` does not make the host wait until its number is needed. All the items up to there are
//! then read at once, and the next stage is typed with their values on every rank.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;

use super::{Attr, Class, Graph, Int, Node, NodeId, Op, Operator, Rebuild, TensorType, Type};

/// The value of each symbol that is known so far.
pub(crate) type Symbols = BTreeMap<Arc<str>, Int>;

/// Hands out the stages of a graph, in order.
pub(crate) struct Stages<'a> {
    whole: &'a Graph,
    /// Where each stage that is still to come ends, the last one first.
    ends: Vec<usize>,
    /// Of the nodes that are done, with their sizes filled in.
    types: Vec<Type>,
    last_uses: Vec<usize>,
    /// Must hold the symbols of the inputs' shapes, and the `reads` of each stage that has run.
    pub symbols: Symbols,
}

pub(crate) struct Stage {
    /// Its inputs are those of the whole and values that earlier stages kept, under their names.
    /// The last stage has the results of the whole. Another's outputs are its `reads` and `keeps`.
    pub graph: Graph,
    /// The symbols that the host reads.
    pub reads: Vec<Arc<str>>,
    /// The names of the values that later stages use.
    pub keeps: Vec<Arc<str>>,
    /// The names of the values that earlier stages kept for this one or a later one.
    pub inherits: Vec<Arc<str>>,
}

impl Node {
    pub fn symbols(&self) -> Vec<&str> {
        self.operator.symbols()
    }
}

impl Graph {
    /// The places in the graph's order before which the host must wait for the device.
    pub fn host_syncs(&self) -> Vec<usize> {
        let (mut syncs, mut unread) = (vec![], BTreeSet::new());
        let is_unread = |id: NodeId, unread: &BTreeSet<&str>| {
            self[id].op() == Op::Item && unread.contains(self[id].operator.symbol())
        };
        for (id, node) in self.nodes() {
            if !unread.is_empty()
                && (node.symbols().iter().any(|symbol| unread.contains(symbol))
                    || node.operands.iter().any(|&operand| is_unread(operand, &unread)))
            {
                syncs.push(id.0);
                unread.clear();
            }
            if node.op() == Op::Item {
                unread.insert(node.operator.symbol());
            }
        }
        syncs.extend(self.results().any(|id| is_unread(id, &unread)).then_some(self.len()));
        syncs
    }
}

impl<'a> Stages<'a> {
    pub fn new(whole: &'a Graph) -> Self {
        let mut last_uses = vec![0; whole.len()];
        for (id, node) in whole.nodes() {
            // A stage cannot keep attention's results as a whole, so the one that picks computes them.
            let picked = node.operands.iter().filter(|&&x| whole[x].op().attends());
            let used = node.operands.iter().chain(picked.flat_map(|&x| &whole[x].operands));
            used.for_each(|operand| last_uses[operand.0] = id.0);
        }
        whole.results().for_each(|id| last_uses[id.0] = usize::MAX);
        let ends = whole.host_syncs().into_iter().chain([whole.len()]).rev().collect();
        Self { whole, ends, types: vec![], last_uses, symbols: Symbols::new() }
    }

    fn stage(&mut self, end: usize) -> Result<Stage, String> {
        let (whole, start, is_last) = (self.whole, self.types.len(), self.ends.is_empty());
        let mut part = Rebuild::onto(whole, Graph::new(whole.world_size()));
        let mut reads = vec![];
        for (id, node) in whole.nodes().take(end).skip(start) {
            let ty = match node.op() {
                Op::Input => node.ty.substituted(&self.symbols),
                Op::Item => {
                    reads.push((node.operator.symbol(), node.operands[0]));
                    Type::Integer
                }
                _ => {
                    let added = self.copy(id, &mut part)?;
                    part.new[added].ty.clone()
                }
            };
            self.types.push(ty);
        }

        let outlives = |place: usize, ids: std::ops::Range<usize>| {
            let lasting = ids.map(NodeId).filter(|id| self.last_uses[id.0] >= place);
            lasting.filter(|&id| !is_at_hand(&whole[id])).collect_vec()
        };
        let (keeps, inherits) = (outlives(end, start..end), outlives(start, 0..start));
        let (keeps, reads) = if is_last { (vec![], vec![]) } else { (keeps, reads) };
        if is_last {
            for id in whole.results().chain(whole.updates.iter().map(|update| update.input)) {
                self.value(id, &mut part)?;
            }
        }
        for &id in reads.iter().map(|(_, operand)| operand).chain(&keeps) {
            let output = self.value(id, &mut part)?;
            part.new.outputs.push(output);
        }
        let names = |ids: Vec<NodeId>| ids.iter().map(|&id| whole[id].name.clone()).collect();
        Ok(Stage {
            graph: if is_last { part.finish() } else { part.new },
            reads: reads.into_iter().map(|(symbol, _)| symbol.into()).collect(),
            keeps: names(keeps),
            inherits: names(inherits),
        })
    }

    /// The node of `part` for a value of the whole that is done.
    fn value(&self, id: NodeId, part: &mut Rebuild) -> Result<NodeId, String> {
        if let Some(moved) = part.get(id) {
            return Ok(moved);
        }
        let node = &self.whole[id];
        let added = match node.op() {
            Op::Item => part.new.add_literal(self.symbols[node.operator.symbol()].clone()),
            op if op.is(Class::Generator) || op.attends() => self.copy(id, part),
            _ => part.new.add_input(&node.name, self.types[id.0].clone(), None),
        }?;
        part.replace(id, added);
        Ok(added)
    }

    /// Copies a node with its sizes filled in, which checks what could not be checked before.
    fn copy(&self, id: NodeId, part: &mut Rebuild) -> Result<NodeId, String> {
        let node = &self.whole[id];
        let operands: Vec<_> = node.operands.iter().map(|&o| self.value(o, part)).try_collect()?;
        let added = if node.op() == Op::Wait && part.new[operands[0]].op() == Op::Input {
            // The stage that launched the collective has waited for it.
            operands[0]
        } else {
            let attrs = node.operator.attrs_with(|size| size.substituted(&self.symbols));
            let added = part.new.add(&node.name, node.op(), &operands, &attrs);
            added.map_err(|why| {
                format!("with the sizes of this run, `{}` fails: {why}", node.name)
            })?
        };
        part.replace(id, added);
        Ok(added)
    }
}

impl Iterator for Stages<'_> {
    /// An error says which node does not fit the sizes that were read.
    type Item = Result<Stage, String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.ends.pop().map(|end| self.stage(end))
    }
}

/// Whether any stage can have the node's value without its being kept.
fn is_at_hand(node: &Node) -> bool {
    let op = node.op();
    matches!(op, Op::Input | Op::Item) || op.is(Class::Generator) || op.attends()
}

impl Type {
    /// The sizes of the tensor, or of all the tensors in a tuple.
    pub fn sizes(&self) -> Vec<&Int> {
        match self {
            Self::Tuple(items) => items.iter().flat_map(Self::sizes).collect(),
            _ => self.shape().iter().collect(),
        }
    }

    fn substituted(&self, symbols: &Symbols) -> Self {
        let sizes = self.shape().iter().map(|size| size.substituted(symbols));
        self.tensor().map_or_else(|| self.clone(), |x| TensorType::new(x.dtype, sizes).into())
    }
}

impl Operator {
    /// The names in the sizes among its attributes.
    pub fn symbols(&self) -> Vec<&str> {
        let mut sizes = vec![];
        for attr in self.attrs() {
            attr.walk(&mut |attr| match attr {
                Attr::Int(size) => sizes.push(size),
                Attr::Type(ty) => sizes.extend(ty.sizes()),
                _ => {}
            });
        }
        sizes.into_iter().flat_map(Int::symbols).collect()
    }

    /// Its attributes by name, with `change` applied to each integer among them.
    pub fn attrs_with(&self, change: impl Fn(&Int) -> Int) -> Vec<(&'static str, Attr)> {
        fn changed(attr: &Attr, change: &impl Fn(&Int) -> Int) -> Attr {
            match attr {
                Attr::Int(size) => change(size).into(),
                Attr::List(items) => Attr::list(items.iter().map(|item| changed(item, change))),
                _ => attr.clone(),
            }
        }
        self.named_attrs().map(|(name, attr)| (name, changed(attr, &change))).collect()
    }
}
