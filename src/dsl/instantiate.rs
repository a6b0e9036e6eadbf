//! Tries a match's guards and builds the right side, without touching the graph.

use std::ops::RangeBounds;

use itertools::Itertools;

use super::declared::can_name_groups;
use super::function::Given;
use super::{Application, Bound, Facts, Floats, Head, Match, Rule, Term, Values};
use crate::ir::{Attr, Class, Op, Operator, Replication, Type};

/// Through how many operators `computed_from` looks.
const LONGEST_DERIVATION: usize = 6;

const NOT_GIVEN: &str = "an optional tensor is needed, and is not given";

/// A value of the graph, or an index into [`Replacement::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand<Id> {
    Existing(Id),
    New(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct NewNode<Id> {
    pub operator: Operator,
    pub operands: Vec<Operand<Id>>,
    pub ty: Type,
    replication: Replication,
    rounds: usize,
    least_width: usize,
}

/// A right side that is well typed and has the types of the left.
#[derive(Clone, Debug)]
pub(crate) struct Replacement<Id> {
    /// Each after its operands.
    pub nodes: Vec<NewNode<Id>>,
    pub roots: Vec<Operand<Id>>,
}

impl<Id: Copy> Replacement<Id> {
    /// For each node, whether a root needs it. The others were built only to ask for their facts.
    pub fn liveness(nodes: &[NewNode<Id>], roots: &[Operand<Id>]) -> Vec<bool> {
        let (mut live, mut pending) = (vec![false; nodes.len()], roots.to_vec());
        while let Some(operand) = pending.pop() {
            if let Operand::New(index) = operand
                && !std::mem::replace(&mut live[index], true)
            {
                pending.extend(&nodes[index].operands);
            }
        }
        live
    }

    /// Hands each node to `add` with its operands, and returns the roots.
    pub fn commit<E>(
        &self,
        mut add: impl FnMut(&NewNode<Id>, Vec<Id>) -> Result<Id, E>,
    ) -> Result<Vec<Id>, E> {
        let resolve = |operands: &[Operand<Id>], added: &[Id]| {
            let id = |operand: &Operand<Id>| match *operand {
                Operand::Existing(id) => id,
                Operand::New(index) => added[index],
            };
            operands.iter().map(id).collect_vec()
        };
        let mut added = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            added.push(add(node, resolve(&node.operands, &added))?);
        }
        Ok(resolve(&self.roots, &added))
    }
}

/// Why a match is not rewritten.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The guard with this index is not proved.
    Guard(usize),
    /// The right side cannot be built here, or would have another type, for this reason.
    Unfit(String),
}

impl Rule {
    pub fn instantiate<V: Values>(
        &self,
        values: &V,
        found: &Match<V::Id>,
    ) -> Result<Replacement<V::Id>, Refusal> {
        let mut builder = Builder::new(values, &found.bound);
        if let Some(index) = self.guards.iter().position(|guard| !builder.holds(&guard.condition)) {
            return Err(Refusal::Guard(index));
        }
        builder.nodes.clear();
        let roots = self.right.iter().zip(&found.roots).map(|(term, &old)| {
            let new = builder.tensor(term)?;
            let (old_type, new_type) = (values.facts(old).ty, builder.facts(new).ty);
            if !new_type.same_as(old_type) {
                return Err(format!("the right side is {new_type} where the left is {old_type}"));
            }
            Ok(new)
        });
        let roots = roots.try_collect().map_err(Refusal::Unfit)?;
        let mut operators = builder.nodes.iter().map(|node| &node.operator);
        operators.try_for_each(can_name_groups).map_err(Refusal::Unfit)?;
        let matched = found.definitions.iter().flat_map(|matched| &matched.operands);
        let matched = matched.chain(&found.roots).map(|&id| values.facts(id).ty);
        let floats = Floats::among(matched.chain(builder.nodes.iter().map(|node| &node.ty)));
        if !self.floats.contains(&floats) {
            let class = self.numerics.name();
            return Err(Refusal::Unfit(format!("it is not `{class}` in these dtypes")));
        }
        Ok(Replacement { nodes: builder.nodes, roots })
    }
}

pub(super) type Built<T> = Result<T, String>;

/// Evaluates terms under the bindings of a match.
pub(super) struct Builder<'a, V: Values> {
    values: &'a V,
    matched: &'a [Option<Bound<V::Id>>],
    bound: Vec<Option<Bound<Operand<V::Id>>>>,
    pub nodes: Vec<NewNode<V::Id>>,
    /// A node that equals one from this index on is not added again.
    shares_from: Option<usize>,
}

impl<'a, V: Values> Builder<'a, V> {
    pub fn new(values: &'a V, bound: &'a [Option<Bound<V::Id>>]) -> Self {
        let lift = |bound: &Bound<V::Id>| match bound {
            Bound::Tensor(id) => Bound::Tensor(Operand::Existing(*id)),
            Bound::Tensors(ids) => {
                Bound::Tensors(ids.iter().copied().map(Operand::Existing).collect())
            }
            Bound::Operator(operator) => Bound::Operator(operator.clone()),
            Bound::Attr(attr) => Bound::Attr(attr.clone()),
        };
        let lifted = bound.iter().map(|slot| slot.as_ref().map(lift)).collect();
        Self { values, matched: bound, bound: lifted, nodes: vec![], shares_from: None }
    }

    pub fn facts(&self, operand: Operand<V::Id>) -> Facts<'_> {
        match operand {
            Operand::Existing(id) => self.values.facts(id),
            Operand::New(index) => {
                let NewNode { operator, ty, replication, rounds, least_width, .. } =
                    &self.nodes[index];
                Facts {
                    ty,
                    replication,
                    symmetry: Default::default(),
                    literal: operator.literal(),
                    rounds: *rounds,
                    least_width: *least_width,
                }
            }
        }
    }

    pub fn attr(&mut self, term: &Term) -> Built<Attr> {
        match self.evaluate(term)? {
            Bound::Attr(attr) => Ok(attr),
            _ => Err("expected an attribute".to_owned()),
        }
    }

    /// A number in an operand's place becomes a literal.
    pub fn tensor(&mut self, term: &Term) -> Built<Operand<V::Id>> {
        Ok(self.optional(term)?.ok_or(NOT_GIVEN)?)
    }

    fn optional(&mut self, term: &Term) -> Built<Option<Operand<V::Id>>> {
        match self.evaluate(term)? {
            Bound::Tensor(operand) => Ok(Some(operand)),
            Bound::Attr(Attr::None) => Ok(None),
            Bound::Attr(number) => self.add(Op::Literal, &[("value", number)], vec![]).map(Some),
            _ => Err("expected a tensor".to_owned()),
        }
    }

    /// The type that `term` is or has.
    pub fn ty(&mut self, term: &Term) -> Built<Type> {
        match self.evaluate(term)? {
            Bound::Tensor(operand) => Ok(self.facts(operand).ty.clone()),
            Bound::Attr(Attr::Type(ty)) => Ok(ty),
            _ => Err("expected a type".to_owned()),
        }
    }

    pub fn holds(&mut self, condition: &Term) -> bool {
        let verdicts = self.unpacked(std::slice::from_ref(condition), Self::attr);
        verdicts.is_ok_and(|verdicts| verdicts.iter().all(|verdict| *verdict == Attr::Bool(true)))
    }

    fn evaluate(&mut self, term: &Term) -> Built<Bound<Operand<V::Id>>> {
        Ok(match term {
            Term::Variable(slot) => self.bound[*slot].clone().ok_or("a variable is not bound")?,
            Term::Constant(attr) => Bound::Attr(attr.clone()),
            Term::World => Bound::Attr(self.values.world().into()),
            Term::Nodes => Bound::Attr(self.values.nodes().into()),
            Term::List(items) => Bound::Attr(Attr::list(self.unpacked(items, Self::attr)?)),
            Term::Apply(application) => Bound::Tensor(self.apply(application)?),
            Term::If(parts) => {
                let holds = self.attr(&parts[0])? == Attr::Bool(true);
                self.evaluate(&parts[if holds { 1 } else { 2 }])?
            }
            Term::Function(function, arguments) if function.follows_definitions() => {
                let (x, source) = (self.tensor(&arguments[0])?, self.tensor(&arguments[1])?);
                Bound::Attr(matches!(x, Operand::Existing(x) if self.comes_from(x, source)).into())
            }
            Term::Function(function, arguments) => {
                let arguments: Vec<_> =
                    arguments.iter().map(|term| self.evaluate(term)).try_collect()?;
                let given = arguments.iter().filter_map(|argument| match argument {
                    Bound::Tensor(operand) => Some(Given::Tensor(self.facts(*operand))),
                    Bound::Operator(operator) => Some(Given::Operator(operator)),
                    Bound::Attr(attr) => Some(Given::Attr(attr)),
                    Bound::Tensors(_) => None,
                });
                let value = (function.evaluate)(&given.collect_vec());
                Bound::Attr(value.ok_or_else(|| format!("`{}` has no value here", function.usage))?)
            }
            Term::Each(..) => return Err("`...` stands where one value is needed".to_owned()),
        })
    }

    fn comes_from(&self, x: V::Id, source: Operand<V::Id>) -> bool {
        let mut level = vec![x];
        for _ in 0..=LONGEST_DERIVATION {
            if level.iter().any(|&value| self.is(value, source)) {
                return true;
            }
            let definitions = level.iter().flat_map(|&value| self.values.definitions(value));
            let steps = definitions.filter(|(operator, _)| {
                let passes_on =
                    [Class::Pointwise, Class::View, Class::Reduction, Class::Collective];
                passes_on.iter().any(|&class| operator.op().is(class))
            });
            let mut below = vec![];
            for &operand in steps.flat_map(|(_, operands)| operands) {
                if !below.iter().any(|&known| self.values.same(known, operand)) {
                    below.push(operand);
                }
            }
            level = below;
        }
        false
    }

    /// Whether some definition of `value` is the expression `wanted`.
    fn is(&self, value: V::Id, wanted: Operand<V::Id>) -> bool {
        let new = match wanted {
            Operand::Existing(id) => return self.values.same(value, id),
            Operand::New(index) => &self.nodes[index],
        };
        self.values.definitions(value).any(|(operator, operands)| {
            *operator == new.operator
                && operands.len() == new.operands.len()
                && operands.iter().zip(&new.operands).all(|(&a, &b)| self.is(a, b))
        })
    }

    /// Evaluates `terms`, each `...` once for every tensor of its variable.
    fn unpacked<T>(
        &mut self,
        terms: &[Term],
        evaluate: fn(&mut Self, &Term) -> Built<T>,
    ) -> Built<Vec<T>> {
        let mut results = Vec::with_capacity(terms.len());
        for term in terms {
            let Term::Each(slot, term) = term else {
                results.push(evaluate(self, term)?);
                continue;
            };
            let Some(Some(Bound::Tensors(tensors))) = self.matched.get(*slot) else {
                return Err("`...` needs a variadic variable".to_owned());
            };
            for &tensor in tensors {
                // An enclosing `...` over the same variable needs its own tensor back afterwards.
                let outer = self.bound[*slot].replace(Bound::Tensor(Operand::Existing(tensor)));
                let result = evaluate(self, term);
                self.bound[*slot] = outer;
                results.push(result?);
            }
        }
        Ok(results)
    }

    fn apply(&mut self, application: &Application) -> Built<Operand<V::Id>> {
        let mut attrs = vec![];
        let tensors = self.unpacked(&application.operands, Self::optional)?;
        for (name, term) in &application.attrs {
            attrs.push((&**name, self.attr(term)?));
        }
        let operands = || tensors.iter().copied().collect::<Option<Vec<_>>>().ok_or(NOT_GIVEN);
        match &application.head {
            Head::Op(op) => self.add(*op, &attrs, operands()?),
            Head::Variable(slot) => {
                let Some(Bound::Operator(matched)) = self.bound[*slot].clone() else {
                    return Err("an operator variable is not bound".to_owned());
                };
                // The first of two attributes of one name counts, so those written here win.
                let names = matched.op().info().attrs.iter().map(|spec| spec.name);
                attrs.extend(names.zip(matched.attrs().iter().cloned()));
                self.add(matched.op(), &attrs, operands()?)
            }
            Head::Declared(declaration) => self.call(declaration, &tensors, &attrs),
        }
    }

    /// Does `work` with the variables of a declaration in the place of the rule's.
    pub fn with_bound<T>(
        &mut self,
        bound: Vec<Option<Bound<Operand<V::Id>>>>,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let outer = std::mem::replace(&mut self.bound, bound);
        let result = work(self);
        self.bound = outer;
        result
    }

    /// Builds `terms` with one node for all the copies that a `let` makes of an expression.
    pub fn shared(&mut self, terms: &[&Term]) -> Built<Vec<Operand<V::Id>>> {
        let outer = self.shares_from.replace(self.nodes.len());
        let roots = terms.iter().map(|term| self.tensor(term)).collect();
        self.shares_from = outer;
        roots
    }

    pub fn add(
        &mut self,
        op: Op,
        attrs: &[(&str, Attr)],
        operands: Vec<Operand<V::Id>>,
    ) -> Built<Operand<V::Id>> {
        let facts = operands.iter().map(|&operand| self.facts(operand)).collect_vec();
        let (operator, ty) = Operator::new(op, attrs, &facts.iter().map(|f| f.ty).collect_vec())?;
        let mut earlier = self.shares_from.into_iter().flat_map(|first| first..self.nodes.len());
        let is_twin = |node: &NewNode<_>| node.operator == operator && node.operands == operands;
        if let Some(twin) = earlier.find(|&index| is_twin(&self.nodes[index])) {
            return Ok(Operand::New(twin));
        }
        let replication = Replication::of(&operator, facts.iter().map(|f| f.replication));
        let rounds = Facts::rounds_after(op, facts.iter().map(|f| f.rounds));
        let least_width = Facts::least_width_after(op, &ty, &facts);
        self.nodes.push(NewNode { operator, operands, ty, replication, rounds, least_width });
        Ok(Operand::New(self.nodes.len() - 1))
    }
}
