//! Reads a call of a declared operator in each of the ways in which PyTorch records one.

use itertools::Itertools;

use super::{Declaration, full_target, operand_in};
use crate::dsl::Slot;
use crate::ir::{Attr, Node, NodeId, Op, Type};

/// What stands at one place in the value of a recorded call.
#[derive(Clone)]
pub(super) enum Place {
    /// The result that the operator returns at this index.
    Returned(usize),
    /// The final value of the tensor that is given for this parameter.
    Final(Slot),
    Nothing,
    Tuple(Vec<Place>),
}

pub(super) struct Spelled<'a> {
    /// An entry for each parameter that takes a tensor.
    pub tensors: Vec<Option<NodeId>>,
    pub attrs: Vec<(&'a str, Attr)>,
    pub value: Place,
}

/// How a call reaches its operator.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wrapper {
    None,
    /// `auto_functionalized`, which returns the final value of each written parameter.
    Copies,
    /// `auto_functionalized_v2`, which is given the tensors that those are views of.
    Bases,
}

fn unwrapped(node: &Node) -> Option<(String, Wrapper, &[Attr])> {
    let call = Some(&node.operator).filter(|x| x.op() == Op::Call && x.kept().is_none())?;
    let target = full_target(call.target());
    let wrapper = match target.as_str() {
        "higher_order.auto_functionalized.default" => Wrapper::Copies,
        "higher_order.auto_functionalized_v2.default" => Wrapper::Bases,
        _ => return Some((target, Wrapper::None, call.args())),
    };
    let [Attr::Form(_, inner), rest @ ..] = call.args() else { return None };
    Some((full_target(inner.first()?.as_text()?), wrapper, rest))
}

/// The PyTorch operator that `node` calls, itself or through a wrapper.
pub(super) fn target_of(node: &Node) -> Option<String> {
    unwrapped(node).map(|(target, ..)| target)
}

impl Declaration {
    /// `None` if the call writes memory that is not just its own tensor, such as a slice of one.
    pub(super) fn read<'a>(&'a self, node: &'a Node) -> Result<Option<Spelled<'a>>, String> {
        let Some((_, wrapper, arguments)) = unwrapped(node) else { return Ok(None) };
        let (mut given, mut extra) = (vec![], vec![]);
        for (position, argument) in arguments.iter().enumerate() {
            let (slot, value) = match argument {
                Attr::Keyword(name, value) => {
                    (self.parameters.iter().position(|p| p.name == **name), &**value)
                }
                _ => (Some(position).filter(|&slot| slot < self.parameters.len()), argument),
            };
            match (slot, argument) {
                (Some(slot), _) => given.push((slot, value)),
                (None, Attr::Keyword(name, _))
                    if wrapper == Wrapper::Bases && name.starts_with('_') =>
                {
                    extra.push((&**name, value));
                }
                (None, _) => return Err(format!("no parameter takes `{argument}`")),
            }
        }
        let written = match wrapper {
            Wrapper::None => given.iter().filter(|(_, x)| is_marked(x)).map(|x| x.0).collect(),
            // Import marks the operands of a wrapper only if nothing uses its results.
            _ if given.iter().any(|(_, value)| is_marked(value)) => return Ok(None),
            Wrapper::Copies => self.written().collect(),
            Wrapper::Bases => {
                let Some(bases) = self.bases(&extra)? else { return Ok(None) };
                given.extend(&bases);
                bases.into_iter().map(|(slot, _)| slot).collect_vec()
            }
        };

        let (mut tensors, mut attrs) = (vec![None; self.parameters.len()], vec![]);
        for (slot, value) in given {
            let (parameter, name) = (&self.parameters[slot], &self.parameters[slot].name);
            match (parameter.kind, operand_in(value)) {
                (Some(_), _) => attrs.push((name.as_str(), value.clone())),
                (None, Some(_)) if parameter.is_written && !written.contains(&slot) => {
                    return Err(format!(
                        "the graph does not record that it writes `{name}`; use `commsat.capture`, \
                         or list the operator under `schemas` in job.json"
                    ));
                }
                (None, Some((index, _))) => tensors[slot] = Some(node.operands[index]),
                (None, None) if *value == Attr::None && parameter.is_optional() => {}
                (None, None) => return Err(format!("argument `{name}` is not a tensor")),
            }
        }
        let may_alias = !written.iter().filter_map(|&slot| tensors[slot]).all_unique();
        let finals =
            written.iter().map(|&x| tensors[x].map_or(Place::Nothing, |_| Place::Final(x)));
        let value = self.value(wrapper, finals.collect(), &node.ty, may_alias);
        let tensors = self.tensors().map(|(slot, _)| tensors[slot]).collect();
        Ok(value.map(|value| Spelled { tensors, attrs, value }))
    }

    /// For each of `_all_bases`, the one written parameter that is all of it.
    fn bases<'a>(
        &self,
        extra: &[(&str, &'a Attr)],
    ) -> Result<Option<Vec<(Slot, &'a Attr)>>, String> {
        let find = |wanted: &str| extra.iter().find(|(name, _)| *name == wanted).map(|x| x.1);
        let indexed = extra.iter().filter_map(|(name, value)| {
            Some((
                name.strip_prefix('_')?.strip_suffix("_base_index")?,
                value.as_int()?.as_const()?,
            ))
        });
        let is_view = |name: &str| name.ends_with("_stride") || name.ends_with("_slice_dim");
        let indexed = indexed.sorted_by_key(|&(_, index)| index).collect_vec();
        let bases = find("_all_bases").and_then(Attr::as_list).unwrap_or_default();
        if extra.iter().any(|(name, _)| is_view(name))
            || !indexed.iter().map(|&(_, index)| index).eq(0..bases.len() as i64)
            || bases.iter().any(is_marked)
        {
            return Ok(None);
        }
        let bases = indexed.iter().zip(bases).map(|((name, _), base)| {
            let slot = self.written().find(|&slot| self.parameters[slot].name == *name);
            Ok((slot.ok_or_else(|| format!("it writes `{name}`, which is not `written`"))?, base))
        });
        bases.collect::<Result<_, _>>().map(Some)
    }

    /// Lays out the value of a call that is `recorded` with these `finals` at its end. `may_alias`
    /// says that two of them may be one tensor, which import lists only once.
    fn value(
        &self,
        wrapper: Wrapper,
        finals: Vec<Place>,
        recorded: &Type,
        may_alias: bool,
    ) -> Option<Place> {
        let flat = (0..self.returns).map(Place::Returned).collect_vec();
        let returned = match &flat[..] {
            [] => Place::Nothing,
            [only] => only.clone(),
            _ => Place::Tuple(flat.clone()),
        };
        let length = if let Type::Tuple(items) = recorded { Some(items.len()) } else { None };
        let head = match (wrapper, length.and_then(|length| length.checked_sub(finals.len()))) {
            (Wrapper::None, _) if finals.is_empty() => return Some(returned),
            (Wrapper::None, Some(1)) if self.returns > 0 => vec![returned],
            (Wrapper::None, Some(count)) if count == self.returns => flat,
            (Wrapper::None, _) if may_alias => return None,
            // Import leaves out a result that has no type and no user.
            (Wrapper::None, Some(0)) => vec![],
            (Wrapper::Copies | Wrapper::Bases, _) if flat.is_empty() => vec![returned],
            _ => flat,
        };
        Some(Place::Tuple([head, finals].concat()))
    }
}

fn is_marked(argument: &Attr) -> bool {
    operand_in(argument).is_some_and(|(_, is_written)| is_written)
}
