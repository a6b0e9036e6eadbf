//! Finds the collectives in an opaque call, so that they are counted and priced. Goes by the call's
//! name and its arguments as a graph spells them.

use itertools::Itertools;

use crate::import::job::WORLD;
use crate::import::torch::aten::purity::of_unlisted;
use crate::import::torch::aten::value::split_target;
use crate::ir::{Attr, Graph, Group, Int, Op, Purity, Rebuild, TensorType, Type};

/// PyTorch's own operators for communication.
const LIBRARIES: &[&str] = &[
    "c10d",
    "c10d_functional",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
    "symm_mem",
];

/// What an operator of any library does if it has these words in its name.
const KINDS: &[(&str, &str)] = &[
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("reducescatter", "reduce_scatter"),
    ("alltoall", "all_to_all"),
];

/// Outside [`LIBRARIES`] these words more often mean something else.
const OTHER_KINDS: &[&str] =
    &["broadcast", "reduce", "gather", "scatter", "send", "recv", "barrier"];

pub(super) struct Finder<'a> {
    pub world_size: usize,
    /// The attribute that stands for the group of a name, and the group's size.
    pub group: &'a dyn Fn(&str) -> Option<(Attr, usize)>,
    /// The type of an operand or of a subgraph's variable. Any other attribute has none.
    pub type_of: &'a dyn Fn(&Attr) -> Option<Type>,
    pub assumptions: &'a mut Vec<String>,
}

impl Finder<'_> {
    /// The call's `collectives`.
    pub fn in_call(&mut self, target: &str, arguments: &[Attr], result: &Type) -> Vec<Attr> {
        let (namespace, name, _) = split_target(target);
        if namespace == "higher_order" {
            return self.in_wrapper(name, arguments);
        }
        let sent = match (name, arguments) {
            ("batch_p2p_ops", [Attr::List(names), _, _, Attr::List(tensors), ..]) => {
                let kinds = names.iter().filter_map(|name| kind(namespace, name.as_text()?));
                kinds.zip(tensors.iter().map(|tensor| self.tensors(tensor))).collect()
            }
            _ => Vec::from_iter(kind(namespace, name).map(|kind| {
                // These take the tensors that they fill first.
                let fills = ["gather", "scatter", "to_all"].iter().any(|end| kind.ends_with(end));
                let mut rest = arguments.iter().skip(usize::from(namespace == "c10d" && fills));
                (kind, rest.find_map(|argument| self.tensors(argument)))
            })),
        };
        let forms = sent.into_iter().map(|(kind, sent)| {
            let mut names = arguments.iter().rev().filter_map(|x| unnamed(x).as_text());
            let (group, size) = names.find_map(self.group).unwrap_or_else(|| {
                self.assumptions.push(format!("`{target}` is priced on all ranks, as `{kind}`"));
                (Group::world(self.world_size).into(), self.world_size)
            });
            let sent = match result.tensor().filter(|_| name.ends_with("matmul_reduce_scatter")) {
                Some(share) => Some(stacked(share, size)),
                None => sent,
            };
            let sent = sent.unwrap_or(Type::Unknown);
            if sent == Type::Unknown {
                self.assumptions.push(format!("`{target}` is priced without its unrecorded size"));
            }
            Attr::Form(kind.into(), [sent.into(), group].into())
        });
        forms.collect()
    }

    /// The collectives in the operator or the subgraphs that a higher-order operator is given.
    fn in_wrapper(&mut self, name: &str, arguments: &[Attr]) -> Vec<Attr> {
        let each = arguments.iter().enumerate().map(|(index, argument)| match form(argument) {
            Some(("global", [Attr::Text(inner)])) if inner.starts_with("torch.ops.") => {
                self.in_call(&inner["torch.ops.".len()..], &arguments[index + 1..], &Type::Unknown)
            }
            Some(("subgraph", [_, Attr::List(statements), _])) => {
                let calls = statements.iter().filter_map(|statement| match form(statement)? {
                    ("let", [_, Attr::Text(target), rest @ ..]) => Some((target, rest)),
                    _ => None,
                });
                calls.flat_map(|(to, rest)| self.in_call(to, rest, &Type::Unknown)).collect()
            }
            _ => vec![],
        });
        // Only one branch runs.
        if name == "cond" { each.max_by_key(Vec::len).unwrap_or_default() } else { each.concat() }
    }

    /// The type of the tensor or the tensors in `argument`.
    fn tensors(&self, argument: &Attr) -> Option<Type> {
        let mut types = vec![];
        argument.walk(&mut |attr| types.extend((self.type_of)(attr).filter(|ty| !ty.is_number())));
        if types.len() > 1 { Some(Type::Tuple(types.into())) } else { types.pop() }
    }
}

/// `graph` with the `collectives` of each call that communicates and does not say so. An effectful
/// call that cannot communicate becomes ordered, a purity that version 1 of the format lacks.
pub(crate) fn with_calls_recognized(graph: Graph) -> Result<Graph, String> {
    let is_unlisted = |id| graph[id].op() == Op::Call && !graph[id].operator.communicates();
    if !graph.nodes().any(|(id, _)| is_unlisted(id)) {
        return Ok(graph);
    }
    let (world_size, mut rebuild) = (graph.world_size(), Rebuild::new(&graph));
    let world = (Attr::from(Group::world(world_size)), world_size);
    let group = &|name: &str| (name == WORLD).then(|| world.clone());
    for (id, node) in graph.nodes() {
        let mut node = node.clone();
        if is_unlisted(id) {
            let types = node.operands.iter().map(|&operand| &graph[operand].ty).collect_vec();
            let type_of = &|attr: &Attr| match attr {
                Attr::Operand(index) => Some(types[*index].clone()),
                _ => None,
            };
            let (call, assumptions) = (&node.operator, &mut rebuild.new.assumptions);
            let arguments = call.args();
            let mut finder = Finder { world_size, group, type_of, assumptions };
            let found = finder.in_call(call.target(), arguments, &node.ty);
            let purity = match call.purity() {
                Purity::Effectful if found.is_empty() => of_unlisted(split_target(call.target()).0),
                declared => declared,
            };
            let attrs = [("collectives", Attr::list(found)), ("purity", purity.into())];
            node.operator = call.with(&attrs, &types)?;
        }
        let operands = rebuild.operands(id);
        let copy = rebuild.new.add_copy(&node, operands);
        rebuild.replace(id, copy);
    }
    let mut new = rebuild.finish();
    new.assumptions = new.assumptions.into_iter().unique().collect();
    Ok(new)
}

fn kind(namespace: &str, name: &str) -> Option<&'static str> {
    let letters = name.to_lowercase().replace('_', "");
    let common = KINDS.iter().find(|(word, _)| letters.contains(word)).map(|(_, kind)| *kind);
    let other =
        OTHER_KINDS.iter().find(|kind| LIBRARIES.contains(&namespace) && name.contains(*kind));
    common.or(other.copied())
}

fn stacked(share: &TensorType, count: usize) -> Type {
    TensorType::new(share.dtype, [Int::from(count)].into_iter().chain(share.shape.to_vec())).into()
}

fn form(attr: &Attr) -> Option<(&str, &[Attr])> {
    if let Attr::Form(name, items) = attr { Some((name, items)) } else { None }
}

fn unnamed(argument: &Attr) -> &Attr {
    if let Attr::Keyword(_, value) = argument { value } else { argument }
}
