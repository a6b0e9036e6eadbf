//! Keeps the sizes of an uneven exchange on the device, given a bound on the rows that arrive.
//!
//! What arrives is padded to that bound, and stays so through every operator that treats each row
//! apart. Any other gets the rows trimmed, for which the host must still read the sizes. No rule can
//! say this: a size is tied to its `item` by a name, and not by an operand.

use std::collections::{HashMap, HashSet};
use std::str::FromStr;

use itertools::Itertools;

use crate::ir::{Attr, Class, DType, Graph, Int, Node, NodeId, Op, Operator, Rebuild, Type};

/// The most rows that a rank may receive in one exchange.
#[derive(Clone, Copy, Debug, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase", expecting = "expected a number of rows, or `proved`")]
pub enum Capacity {
    /// All the rows of all its peers, which no data can exceed.
    Proved,
    /// A run fails if more rows than this arrive.
    #[serde(untagged)]
    Rows(u32),
}

impl FromStr for Capacity {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rows =
            text.parse().map(Self::Rows).map_err(|_| "expected a number of rows, or `proved`");
        if text == "proved" { Ok(Self::Proved) } else { rows }
    }
}

/// `graph` with its exchanges on the device, or as it is if the host would wait no less often.
pub(super) fn on_device(graph: &Graph, capacity: Capacity) -> Graph {
    let whole = graph.without_waits();
    let mut padder = Padder { rebuild: Rebuild::new(&whole), bounds: HashMap::new(), capacity };
    for (id, node) in whole.nodes() {
        let padded = match node.op() {
            _ if node.pin.is_some() => None,
            Op::AllToAllV => padder.exchange(node),
            _ => padder.row_by_row(node),
        };
        let added = padded.unwrap_or_else(|| padder.as_it_is(id));
        padder.rebuild.new.set_source(added, node.source.clone());
        padder.rebuild.replace(id, added);
    }
    let padded = whole.results().filter(|&id| padder.is_padded(id)).collect_vec();
    let trimmed = padded.into_iter().map(|id| (id, padder.trimmed(id))).collect_vec();
    trimmed.into_iter().for_each(|(id, value)| padder.rebuild.replace(id, value));

    let mut padded = without_unread_items(&padder.rebuild.finish().pruned());
    if padded.host_syncs().len() >= graph.host_syncs().len() {
        padded = graph.clone();
        let note = "the capacity is not used, since it would spare the host no wait";
        padded.assumptions.push(note.to_owned());
    } else if let Capacity::Rows(rows) = capacity {
        let note =
            format!("no rank receives more than {rows} rows at once; if one does, the run fails");
        padded.assumptions.push(note);
    }
    padded
}

struct Padder<'a> {
    rebuild: Rebuild<'a>,
    /// For each number of rows that depends on data, the rows that stand for it.
    bounds: HashMap<Int, Bound>,
    capacity: Capacity,
}

#[derive(Clone)]
struct Bound {
    rows: Int,
    /// Whether they are the number itself, so that no row is padding.
    is_exact: bool,
}

impl Padder<'_> {
    fn exchange(&mut self, node: &Node) -> Option<NodeId> {
        let (operator, x) = (&node.operator, node.operands[0]);
        let (send, receive) = (operator.send(), operator.receive());
        let (sent, arriving) = (Int::total(&send), Int::total(&receive));
        let rows = self.padded_type(x).shape().first().filter(|n| n.is_static())?.clone();
        if send.iter().chain(&receive).all(Int::is_static) {
            return None;
        }
        let padded = self.is_padded(x);
        let proved = &rows * operator.group().size();
        let bound = match (self.bounds.get(&arriving), self.capacity) {
            _ if arriving.is_static() => Bound { rows: arriving.clone(), is_exact: true },
            (Some(known), _) => known.clone(),
            (None, Capacity::Proved) => Bound { rows: proved, is_exact: false },
            (None, Capacity::Rows(most)) => {
                Bound { rows: proved.smaller(&i64::from(most).into()), is_exact: false }
            }
        };
        let operands = [self.rebuild[x], self.table(&send)?, self.table(&receive)?];
        let (capacity, group) = (bound.rows.clone().into(), operator.group().clone().into());
        let attrs = [("capacity", capacity), ("group", group), ("padded", padded.into())];
        let added = self.rebuild.new.add(&node.name, Op::AllToAllVDev, &operands, &attrs).ok()?;
        // What returns by the same tables is as long as what left.
        if !sent.is_static() {
            self.bounds.entry(sent).or_insert(Bound { rows, is_exact: !padded });
        }
        self.bounds.insert(arriving, bound);
        Some(added)
    }

    /// The vector on the device whose elements the host would read as `splits`.
    fn table(&mut self, splits: &[Int]) -> Option<NodeId> {
        let whole = self.rebuild.old;
        let read = |size: &Int| {
            let symbol = size.as_symbol()?;
            let mut items = whole.nodes().filter(|(_, node)| node.op() == Op::Item);
            items
                .find(|(_, item)| item.operator.symbol() == symbol)
                .map(|(_, item)| on_the_device(whole, item.operands[0]))
        };
        let elements: Vec<NodeId> = splits.iter().map(read).collect::<Option<_>>()?;
        let mut vectors =
            elements.iter().enumerate().map(|(index, &id)| vector_of(whole, id, index));
        let vector = vectors.all_equal_value().ok().flatten();
        let table = match vector.filter(|&id| whole[id].ty.shape() == [splits.len().into()]) {
            Some(vector) => self.trimmed(vector),
            None => {
                let one = [("shape", Attr::list([1i64]))];
                let part = |&id: &NodeId| {
                    let element = (!is_host_read(&whole[id])).then(|| self.trimmed(id))?;
                    self.rebuild.new.add("", Op::Reshape, &[element], &one).ok()
                };
                let parts: Vec<_> = elements.iter().map(part).collect::<Option<_>>()?;
                self.rebuild.new.add("splits", Op::Concat, &parts, &[("dim", 0i64.into())]).ok()?
            }
        };
        match self.rebuild.new[table].ty.tensor()?.dtype {
            DType::I64 => Some(table),
            _ => self.rebuild.new.add("", Op::Cast, &[table], &[("dtype", DType::I64.into())]).ok(),
        }
    }

    /// The node on its operands as they are now, if padding cannot reach a row that counts.
    fn row_by_row(&mut self, node: &Node) -> Option<NodeId> {
        let is_bounded = |&id: &NodeId| *self.padded_type(id) != self.rebuild.old[id].ty;
        let is_safe =
            !node.operands.iter().any(|&id| self.is_padded(id)) || self.keeps_rows_apart(node);
        if node.operator.has_effect() || !is_safe || !node.operands.iter().any(is_bounded) {
            return None;
        }
        // A padded size may stand only as the result's first; anywhere else its value would count.
        let rows =
            node.ty.shape().first().filter(|_| matches!(node.op(), Op::Reshape | Op::Expand));
        let attrs = node.operator.attrs_with(|size| match self.bounds.get(size) {
            Some(bound) if bound.is_exact || Some(size) == rows => bound.rows.clone(),
            _ => size.clone(),
        });
        let operands = node.operands.iter().map(|&id| self.rebuild[id]).collect_vec();
        let types = operands.iter().map(|&id| &self.rebuild.new[id].ty).collect_vec();
        let (operator, ty) = Operator::new(node.op(), &attrs, &types).ok()?;
        let is_static = types.iter().chain([&&ty]).flat_map(|ty| ty.shape()).all(Int::is_static);
        is_static.then(|| self.rebuild.new.add_typed(&node.name, operator, operands, ty))
    }

    /// Whether each row of the result depends only on the same row of each padded operand.
    fn keeps_rows_apart(&self, node: &Node) -> bool {
        let (op, operator, shape) = (node.op(), &node.operator, node.ty.shape());
        let padded = node.operands.iter().positions(|&id| self.is_padded(id)).collect_vec();
        let own = |index: usize| self.rebuild.old[node.operands[index]].ty.shape();
        let lines_up = |&index: &usize| {
            own(index).first() == shape.first()
                && (op == Op::Reshape || own(index).len() == shape.len())
        };
        let mut others = (0..node.operands.len()).filter(|index| !padded.contains(index));
        let others_repeat =
            others.all(|i| own(i).len() < shape.len() || own(i)[0] == Int::Const(1));
        padded.iter().all(lines_up)
            && shape.iter().skip(1).all(Int::is_static)
            && match op {
                _ if op.is(Class::Pointwise) => others_repeat,
                _ if op.is(Class::Reduction) => !operator.dims().contains(&0),
                _ if op.is(Class::Lanewise) => operator.dim() > 0,
                Op::Slice | Op::Flip | Op::Pad => operator.dim() > 0,
                Op::Concat => operator.dim() > 0 && padded.len() == node.operands.len(),
                Op::Transpose => operator.perm()[0] == 0,
                Op::Reshape | Op::Expand => true,
                Op::Matmul | Op::Addmm => {
                    let right = node.operands.len() - 1;
                    own(right).len() == 2
                        && !padded.contains(&right)
                        && padded.contains(&(right - 1))
                }
                _ => false,
            }
    }

    fn padded_type(&self, id: NodeId) -> &Type {
        &self.rebuild.new[self.rebuild[id]].ty
    }

    fn is_padded(&self, id: NodeId) -> bool {
        let (old, new) = (self.rebuild.old[id].ty.shape(), self.padded_type(id).shape());
        old.first() != new.first() && self.bounds.get(&old[0]).is_some_and(|bound| !bound.is_exact)
    }

    fn as_it_is(&mut self, id: NodeId) -> NodeId {
        let node = &self.rebuild.old[id];
        let operands = node.operands.iter().map(|&operand| self.trimmed(operand)).collect();
        self.rebuild.new.add_copy(node, operands)
    }

    /// The value with the very type that it had. Slicing a size that is exact only renames it.
    fn trimmed(&mut self, id: NodeId) -> NodeId {
        let (node, mut value) = (&self.rebuild.old[id], self.rebuild[id]);
        for (dim, size) in node.ty.shape().iter().enumerate() {
            if self.rebuild.new[value].ty.shape()[dim] != *size {
                let attrs =
                    [("dim", dim.into()), ("start", 0i64.into()), ("end", size.clone().into())];
                let slice = self.rebuild.new.add(
                    &format!("{}_rows", node.name),
                    Op::Slice,
                    &[value],
                    &attrs,
                );
                value = slice.expect("any size that is not static may end a slice");
            }
        }
        value
    }
}

/// The vector of which `element` is the one at `index`.
fn vector_of(graph: &Graph, mut element: NodeId, index: usize) -> Option<NodeId> {
    while graph[element].op() == Op::Reshape {
        element = graph[element].operands[0];
    }
    let node = &graph[element];
    let is_at_index = match node.op() {
        Op::Slice => *node.operator.start() == index.into(),
        _ => is_host_read(node) && node.operator.args().contains(&index.into()),
    };
    is_at_index.then(|| on_the_device(graph, node.operands[0]))
}

/// Whether `node` is one of the calls by which the PyTorch backend brings a number to the host.
fn is_host_read(node: &Node) -> bool {
    const TARGETS: [&str; 3] =
        ["aten._local_scalar_dense.default", "aten.select.int", "prims.device_put.default"];
    node.op() == Op::Call
        && node.operator.kept().is_some()
        && TARGETS.contains(&node.operator.target())
}

/// The tensor that `id` is, before it was copied to the host.
fn on_the_device(graph: &Graph, id: NodeId) -> NodeId {
    let node = &graph[id];
    let is_copy = is_host_read(node) && node.operator.target() != "aten.select.int";
    if is_copy { on_the_device(graph, node.operands[0]) } else { id }
}

fn without_unread_items(graph: &Graph) -> Graph {
    let symbols: HashSet<_> = graph.nodes().flat_map(|(_, node)| node.symbols()).collect();
    let mut used: HashSet<_> = graph.results().collect();
    for (id, node) in graph.nodes().rev() {
        let is_unread = match node.op() {
            Op::Item => !symbols.contains(node.operator.symbol()),
            _ => is_host_read(node),
        };
        if used.contains(&id) || !is_unread {
            used.extend(node.operands.iter().copied().chain([id]));
        }
    }
    graph.keeping(|id| used.contains(&id)).pruned()
}
