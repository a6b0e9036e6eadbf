//! Works out a call of a declared operator: its results' types, its collectives and its price.

use itertools::Itertools;

use super::Declaration;
use crate::dsl::instantiate::{Builder, Built, Operand};
use crate::dsl::{Replacement, Term, Values};
use crate::ir::{Attr, Op, Operator, Purity, Type};

/// A call in declared form that is not yet a node.
pub(super) struct Described {
    pub attrs: Vec<(&'static str, Attr)>,
    /// Those of the results that it has, in order.
    pub types: Vec<Type>,
}

impl<V: Values> Builder<'_, V> {
    /// Adds a call. `tensors` has an entry for each parameter that takes one.
    pub(in crate::dsl) fn call(
        &mut self,
        declaration: &Declaration,
        tensors: &[Option<Operand<V::Id>>],
        attrs: &[(&str, Attr)],
    ) -> Built<Operand<V::Id>> {
        let (arguments, operands) = declaration.positional(tensors, attrs)?;
        if operands.iter().any(|&operand| self.facts(operand).ty.is_number()) {
            return Err(format!("`{}` takes tensors, and no plain number", declaration.name));
        }
        let described = self.with_bound(declaration.bind(&arguments, &operands), |builder| {
            builder.require(declaration)?;
            builder.describe(declaration, &arguments)
        })?;
        self.add(Op::Call, &described.attrs, operands)
    }

    /// Fails unless the bound arguments pass the declaration's `where`.
    pub(in crate::dsl) fn require(&mut self, declaration: &Declaration) -> Built<()> {
        let known = self.nodes.len();
        let failed = declaration.conditions.iter().find(|guard| !self.holds(&guard.condition));
        self.nodes.truncate(known);
        failed.map_or(Ok(()), |guard| Err(format!("`{}` needs `{}`", declaration.name, guard.text)))
    }

    /// Builds the definition of each result that the call with the bound `arguments` has.
    pub(super) fn definition(
        &mut self,
        declaration: &Declaration,
        arguments: &[Attr],
    ) -> Built<Vec<Operand<V::Id>>> {
        let Some(terms) = &declaration.definition else { return Ok(vec![]) };
        let (returned, written) = terms.split_at(declaration.returns);
        let written = declaration.written().zip(written);
        let written = written.filter(|&(slot, _)| arguments[slot] != Attr::None).collect_vec();
        let terms = returned.iter().chain(written.iter().map(|&(_, term)| term));
        let values = self.shared(&terms.collect_vec())?;
        for (&(slot, _), &value) in written.iter().zip(&values[declaration.returns..]) {
            let (old, new) = (self.ty(&Term::Variable(slot))?, self.facts(value).ty);
            if old != *new {
                let name = &declaration.parameters[slot].name;
                return Err(format!("`{name}` is {old}, but `writes` gives it a value of {new}"));
            }
        }
        Ok(values)
    }

    /// The call with the bound `arguments`. Adds no node.
    pub(super) fn describe(
        &mut self,
        declaration: &Declaration,
        arguments: &[Attr],
    ) -> Built<Described> {
        let known = self.nodes.len();
        let defined = match declaration.types.is_empty() || declaration.communicates {
            true => self.definition(declaration, arguments)?,
            false => vec![],
        };
        let collectives = self.collectives(known, &defined);
        let mut types: Vec<Type> = declaration.types.iter().map(|x| self.ty(x)).try_collect()?;
        let undeclared = defined.iter().take(declaration.returns).skip(types.len());
        types.extend(undeclared.map(|&value| self.facts(value).ty.clone()));
        for slot in declaration.written().filter(|&slot| arguments[slot] != Attr::None) {
            types.push(self.ty(&Term::Variable(slot))?);
        }
        let price = self.price(declaration)?;
        self.nodes.truncate(known);

        let result = match &types[..] {
            [] => return Err(format!("this call of `{}` has no result", declaration.name)),
            [only] if !declaration.has_tuple() => only.clone(),
            _ => Type::Tuple(types.as_slice().into()),
        };
        let purity = match declaration.purity {
            Purity::Pure if declaration.knows_ranks => Purity::Nondeterministic,
            declared => declared,
        };
        let attrs = vec![
            ("target", declaration.target.as_str().into()),
            ("args", Attr::list(arguments.iter().cloned())),
            ("result", result.into()),
            ("purity", purity.into()),
            ("collectives", Attr::list(collectives)),
            ("price", price.into()),
        ];
        Ok(Described { attrs, types })
    }

    /// The `collectives` attribute for those that `roots` need among the nodes from `first` on.
    fn collectives(&self, first: usize, roots: &[Operand<V::Id>]) -> Vec<Attr> {
        let nodes = self.nodes.iter().zip(Replacement::liveness(&self.nodes, roots)).skip(first);
        let listed = nodes.filter(|(_, is_live)| *is_live).flat_map(|(node, _)| {
            match (node.operator.op(), node.operator.op().collective_kind()) {
                (Op::Call, _) => node.operator.collectives().to_vec(),
                (_, None) => vec![],
                (_, Some(kind)) => {
                    let (sent, group) = (self.facts(node.operands[0]).ty, node.operator.group());
                    vec![Attr::Form(
                        kind.into(),
                        [sent.clone().into(), group.clone().into()].into(),
                    )]
                }
            }
        });
        listed.collect()
    }

    /// The price on the slowest rank. It is 0, which leaves it to the cost model, if the declaration
    /// has none or needs a size that is not known ahead of the run.
    fn price(&mut self, declaration: &Declaration) -> Built<f64> {
        let price = declaration.price.as_ref().and_then(|term| self.attr(term).ok()?.to_real());
        price.iter().flat_map(|price| price.values()).try_fold(0.0, |most: f64, time_us| {
            match time_us.is_finite() && time_us >= 0.0 {
                true => Ok(most.max(time_us)),
                false => Err(format!("the price of `{}` comes to {time_us} µs", declaration.name)),
            }
        })
    }
}

/// Fails if a rule's new call has a group that no process group can stand for. The operator is only
/// given its name, and a plan makes its process groups with their ranks in rising order.
pub(in crate::dsl) fn can_name_groups(call: &Operator) -> Built<()> {
    let arguments = if call.op() == Op::Call { call.args() } else { &[] };
    let mut parts = arguments.iter().filter_map(Attr::as_group).flat_map(|group| group.parts());
    match parts.all(|part| part.len() > 1 && part.is_sorted()) {
        true => Ok(()),
        false => Err(format!("`{}` needs groups of several ranks in rising order", call.target())),
    }
}
