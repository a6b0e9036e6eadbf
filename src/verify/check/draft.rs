//! Builds a random graph in the form of a rule's left side. Knows nothing of guards.
//!
//! Works from the leaves up, and draws a node again, with all below it, until it is well typed.

use itertools::Itertools;

use super::conditions::{required, required_shapes};
use crate::dsl::{Application, Bound, Declaration, Head, Rule, Slot, Sort, Term};
use crate::ir::{Arity, Attr, AttrSpec, Graph, NodeId, Op, TensorType};
use crate::verify::Generator;

const TRIES_PER_NODE: usize = 12;
const TRIES_IN_ALL: usize = 150;
const FEW_OPERANDS: usize = 3;

/// A graph whose outputs are the roots and whose inputs are named after the variables. It may hold
/// dead nodes, and declares no replication. Fails with the last type error.
pub(crate) fn draft(rule: &Rule, generator: &mut Generator) -> Result<Graph, String> {
    // Drawn once, or the members that are easiest to fit would crowd out the others.
    let members =
        rule.variables.iter().map(|v| generator.random.choice(&v.members).copied()).collect();
    let mut draft = Draft {
        rule,
        graph: Graph::new(generator.world_size()),
        generator,
        members,
        numbers: read_as_numbers(rule),
        shapes: required_shapes(rule),
        bound: vec![None; rule.variables.len()],
        seen: vec![],
        wanted: None,
        tries_left: TRIES_IN_ALL,
    };
    draft.graph.outputs = rule.left.iter().map(|root| draft.operand(root)).try_collect()?;
    Ok(draft.graph)
}

struct Draft<'a> {
    rule: &'a Rule,
    generator: &'a mut Generator,
    graph: Graph,
    /// The operator that was drawn for each variable that stands for a class.
    members: Vec<Option<Op>>,
    numbers: Vec<Slot>,
    shapes: Vec<(Slot, Term)>,
    bound: Vec<Option<Bound<NodeId>>>,
    /// The types of the values built so far.
    seen: Vec<TensorType>,
    /// The type for new variables, where an operator has asked for one.
    wanted: Option<TensorType>,
    tries_left: usize,
}

impl Draft<'_> {
    fn operand(&mut self, term: &Term) -> Result<NodeId, String> {
        match term {
            Term::Apply(application) => self.retry(application),
            Term::Variable(slot) if self.rule.variables[*slot].sort == Sort::Tensor => {
                if let Some(Bound::Tensor(id)) = self.bound[*slot] {
                    return Ok(id);
                }
                let mut id = self.fresh(*slot)?;
                id = self.made_symmetric(*slot, id)?;
                if let Some(source) = source_of(self.rule, *slot) {
                    let (source, op) =
                        (self.operand(source)?, self.generator.pick(&[Op::Add, Op::Mul]));
                    id = self.graph.add("", op, &[source, id], &[])?;
                }
                self.bound[*slot] = Some(Bound::Tensor(id));
                Ok(id)
            }
            _ => {
                let drawn = self.generator.number();
                let value = self.attr(term, drawn);
                let id = self.graph.add_literal(value)?;
                self.bind(term, &self.graph[id].operator.attrs()[0].clone());
                Ok(id)
            }
        }
    }

    /// The type that a call of a user's operator asks of a variable, if that is known by now.
    fn required_type(&self, slot: Slot) -> Option<TensorType> {
        self.shapes.iter().filter(|(own, _)| *own == slot).find_map(|(_, wanted)| {
            let shape = wanted.attr_in(&self.graph, &self.bound).ok()?;
            let shape = shape.as_list()?.iter().map(|size| size.as_int().cloned());
            let model = wanted.slots().into_iter().find_map(|slot| match self.bound[slot] {
                Some(Bound::Tensor(id)) => self.graph[id].ty.tensor(),
                _ => None,
            });
            let dtype = model.map_or(self.generator.dtype, |model| model.dtype);
            Some(TensorType::new(dtype, shape.collect::<Option<Vec<_>>>()?))
        })
    }

    fn fresh(&mut self, slot: Slot) -> Result<NodeId, String> {
        // The `where` may allow other types too.
        let required = self.required_type(slot).filter(|_| self.generator.chance(0.85));
        let required = required.or(self.wanted.clone());
        let as_number = if self.numbers.contains(&slot) { 0.7 } else { 0.15 };
        if required.is_none() && self.generator.chance(as_number) {
            return self.graph.add_literal(self.generator.number());
        }
        let ty = required.unwrap_or_else(|| self.generator.tensor(&self.seen));
        let name = self.rule.variables[slot].name.as_str();
        self.seen.push(ty.clone());
        let attrs = [("name", name.into()), ("result", Attr::Type(ty.into()))];
        self.graph.add(name, Op::Input, &[], &attrs)
    }

    /// Gives a variable the symmetry that a guard asks about: it becomes a Gram matrix, or a
    /// polynomial in the matrix that it is to commute with.
    fn made_symmetric(&mut self, slot: Slot, id: NodeId) -> Result<NodeId, String> {
        let asks = |terms: &&[Term]| terms.contains(&Term::Variable(slot));
        let Some(terms) = self.rule.symmetric_terms().find(asks) else { return Ok(id) };
        if self.generator.chance(0.2) {
            return Ok(id);
        }
        let partner = terms.iter().flat_map(Term::slots).find_map(|slot| match self.bound[slot] {
            Some(Bound::Tensor(partner)) => Some(partner),
            _ => None,
        });
        if let Some(partner) = partner {
            let square = self.graph.add("", Op::Matmul, &[partner; 2], &[])?;
            return self.graph.add("", Op::Add, &[partner, square], &[]);
        }
        let batch = self.graph[id].ty.shape().len().checked_sub(2).ok_or("needs a matrix")?;
        let perm = Attr::list((0..batch).chain([batch + 1, batch]));
        let transposed = self.graph.add("", Op::Transpose, &[id], &[("perm", perm)])?;
        let gram = self.graph.add("", Op::Matmul, &[id, transposed], &[])?;
        self.seen.extend(self.graph[gram].ty.tensor().cloned());
        Ok(gram)
    }

    fn retry(&mut self, application: &Application) -> Result<NodeId, String> {
        let (bound, seen) = (self.bound.clone(), self.seen.len());
        for tries in 1.. {
            match self.apply(application) {
                Ok(id) => {
                    self.seen.extend(self.graph[id].ty.tensor().cloned());
                    return Ok(id);
                }
                Err(why) if tries == TRIES_PER_NODE || self.tries_left == 0 => return Err(why),
                Err(_) => self.tries_left -= 1,
            }
            self.bound.clone_from(&bound);
            self.seen.truncate(seen);
        }
        unreachable!("the tries run out")
    }

    fn apply(&mut self, application: &Application) -> Result<NodeId, String> {
        self.generator.typed += 1 + application.operands.len();
        let (op, slot) = match &application.head {
            Head::Op(op) => (*op, None),
            Head::Variable(slot) => (self.members[*slot].ok_or("the class is empty")?, Some(*slot)),
            Head::Declared(declaration) => return self.call(declaration, application),
        };
        let operands = match op.attends() {
            true => self.attended(op, &application.operands)?,
            false => self.operands(&application.operands, op.info().arity)?,
        };
        let mut attrs = vec![];
        for &AttrSpec { name, kind, .. } in op.info().attrs {
            let types = operands.iter().map(|&id| &self.graph[id].ty).collect_vec();
            let drawn = self.generator.attr(op, (name, kind), &types, &attrs);
            let value = match (application.attr(name), slot.map(|slot| &self.bound[slot])) {
                (Some(term), _) => self.attr(term, drawn),
                // What another call of the variable writes out need not bind this one.
                (None, Some(_)) if self.is_written(slot, name) && self.generator.chance(0.5) => {
                    drawn
                }
                (None, Some(Some(Bound::Operator(earlier)))) => earlier.attr(name).clone(),
                (None, Some(_)) => drawn,
                (None, None) => continue,
            };
            attrs.push((name, value));
        }

        let id = self.graph.add("", op, &operands, &attrs)?;
        let operator = self.graph[id].operator.clone();
        for (name, _) in &attrs {
            if let Some(term) = application.attr(name) {
                self.bind(term, operator.attr(name));
            }
        }
        if let Some(slot) = slot {
            self.bound[slot].get_or_insert(Bound::Operator(operator));
        }
        Ok(id)
    }

    /// Whether the pattern gives the attribute `name` to some call of the variable in `slot`.
    fn is_written(&self, slot: Option<Slot>, name: &str) -> bool {
        let calls = self.rule.left.iter().flat_map(Term::subterms).filter_map(Term::application);
        calls.filter(|call| call.attr(name).is_some()).any(|call| match call.head {
            Head::Variable(own) => Some(own) == slot,
            Head::Op(_) | Head::Declared(_) => false,
        })
    }

    /// The operands of attention, each drawn to fit those before it.
    fn attended(&mut self, op: Op, terms: &[Term]) -> Result<Vec<NodeId>, String> {
        let (Arity::AtLeast(least) | Arity::Exactly(least)) = op.info().arity;
        let (count, mut operands) = (least + usize::from(self.generator.chance(0.3)), vec![]);
        let (mut types, mut previous) = (vec![], None);
        for term in terms {
            let (first, is_list) = (operands.len(), matches!(term, Term::Each(..)));
            if let Term::Each(slot, _) = term
                && let Some(Bound::Tensors(ids)) = &self.bound[*slot]
            {
                operands.extend(ids);
                continue;
            }
            for _ in first..if is_list { count } else { first + 1 } {
                let wanted = self.generator.attended(op, &types);
                // Values are most likely gathered or cut as their keys are.
                let keys =
                    previous.take().filter(|_| types.len() == 2 && term.application().is_some());
                self.wanted = Some(keys.unwrap_or(wanted));
                previous.clone_from(&self.wanted);
                let id = if let Term::Each(slot, _) = term {
                    self.fresh(*slot)
                } else {
                    self.operand(term)
                };
                self.wanted = None;
                operands.push(id?);
                types.extend(self.graph[operands[operands.len() - 1]].ty.tensor().cloned());
            }
            if let Term::Each(slot, _) = term {
                self.bound[*slot] = Some(Bound::Tensors(operands[first..].to_vec()));
            }
        }
        Ok(operands)
    }

    /// A call of a user's operator, with the arguments that its `where` plainly asks for.
    fn call(&mut self, declaration: &Declaration, call: &Application) -> Result<NodeId, String> {
        let tensors = self.tensors(declaration, &call.operands)?;
        let mut bound = vec![None; declaration.parameters.len()];
        for ((slot, _), tensor) in declaration.tensors().zip(&tensors) {
            bound[slot] = Some(tensor.map_or(Bound::Attr(Attr::None), Bound::Tensor));
        }
        let mut attrs = vec![];
        for (slot, parameter) in declaration.parameters.iter().enumerate() {
            let name = parameter.name.as_str();
            let (Some(kind), Some(term)) = (parameter.kind, call.attr(name)) else { continue };
            let types = tensors.iter().flatten().map(|&id| &self.graph[id].ty).collect_vec();
            let mut drawn = self.generator.attr(Op::Call, (name, kind), &types, &attrs);
            if parameter.is_optional() && !self.is_given(declaration, slot) {
                drawn = Attr::None;
            }
            let required =
                required(declaration, slot).and_then(|x| x.attr_in(&self.graph, &bound).ok());
            let value = self.attr(term, required.unwrap_or(drawn));
            self.bind(term, &value);
            bound[slot] = Some(Bound::Attr(value.clone()));
            attrs.push((name, value));
        }
        declaration.add_call(&mut self.graph, &tensors, &attrs)
    }

    /// An entry for each parameter that takes a tensor.
    fn tensors(
        &mut self,
        declaration: &Declaration,
        terms: &[Term],
    ) -> Result<Vec<Option<NodeId>>, String> {
        let mut is_there = vec![true; terms.len()];
        for (index, (slot, _)) in declaration.tensors().enumerate().filter(|x| x.1.1.is_optional())
        {
            if let Term::Variable(own) = terms[index]
                && self.bound[own].is_none()
                && !self.is_given(declaration, slot)
            {
                self.bound[own] = Some(Bound::Attr(Attr::None));
            }
            is_there[index] = terms[index].attr_in(&self.graph, &self.bound) != Ok(Attr::None);
        }
        let given = terms.iter().zip(&is_there).filter(|x| *x.1).map(|x| x.0.clone()).collect_vec();
        let count = declaration.tensors().count() - (terms.len() - given.len());
        let mut tensors =
            self.operands(&given, Arity::Exactly(count))?.into_iter().map(Some).collect_vec();
        is_there.iter().positions(|there| !there).for_each(|index| tensors.insert(index, None));
        Ok(tensors)
    }

    /// Draws whether the optional parameter in `slot` gets an argument.
    fn is_given(&mut self, declaration: &Declaration, slot: Slot) -> bool {
        !declaration.excludes(slot) && self.generator.chance(0.6)
    }

    /// Applications come first, so that the variables beside them can take after their types.
    fn operands(&mut self, terms: &[Term], arity: Arity) -> Result<Vec<NodeId>, String> {
        let mut lists = terms.iter().filter(|term| matches!(term, Term::Each(..))).count();
        let mut spare = match arity {
            Arity::Exactly(count) => count.saturating_sub(terms.len() - lists),
            Arity::AtLeast(_) => self.generator.spare_operands(),
        };
        let mut operands = vec![vec![]; terms.len()];
        for index in (0..terms.len()).sorted_by_key(|&i| !matches!(terms[i], Term::Apply(_))) {
            let Term::Each(slot, _) = terms[index] else {
                operands[index] = vec![self.operand(&terms[index])?];
                continue;
            };
            lists -= 1;
            let count = if lists == 0 { spare } else { self.generator.random.usize(..=spare) };
            operands[index] = match &self.bound[slot] {
                Some(Bound::Tensors(ids)) => ids.clone(),
                _ => self.list(slot, count)?,
            };
            spare = spare.saturating_sub(operands[index].len());
            self.bound[slot] = Some(Bound::Tensors(operands[index].clone()));
        }
        Ok(operands.concat())
    }

    /// New tensors for a variadic variable. Many that are drawn apart would never fit together.
    fn list(&mut self, slot: Slot, count: usize) -> Result<Vec<NodeId>, String> {
        let outer = self.wanted.clone();
        if count > FEW_OPERANDS {
            self.wanted.get_or_insert_with(|| self.generator.tensor(&self.seen));
        }
        let tensors = (0..count).map(|_| self.fresh(slot)).collect();
        self.wanted = outer;
        tensors
    }

    /// The value of `term` as far as the variables bound so far fix it, and else as `drawn`.
    fn attr(&mut self, term: &Term, drawn: Attr) -> Attr {
        match (term.attr_in(&self.graph, &self.bound), term) {
            (Ok(value), _) => value,
            (Err(_), Term::List(items)) => Attr::list(items.iter().enumerate().map(|(i, item)| {
                let drawn = drawn.as_list().and_then(|list| list.get(i)).cloned();
                let drawn = drawn.unwrap_or_else(|| self.generator.size().into());
                self.attr(item, drawn)
            })),
            (Err(_), _) => drawn,
        }
    }

    fn bind(&mut self, term: &Term, value: &Attr) {
        match (term, value.as_list()) {
            (Term::Variable(slot), _) => {
                _ = self.bound[*slot].get_or_insert(Bound::Attr(value.clone()))
            }
            (Term::List(items), Some(values)) => {
                items.iter().zip(values).for_each(|(item, value)| self.bind(item, value));
            }
            _ => {}
        }
    }
}

/// What a guard asks the variable at `slot` to be computed from.
fn source_of(rule: &Rule, slot: Slot) -> Option<&Term> {
    rule.guards.iter().find_map(|guard| match &guard.condition {
        Term::Function(function, arguments) if function.follows_definitions() => {
            let source = &arguments[1];
            (arguments[0] == Term::Variable(slot) && !source.slots().contains(&slot))
                .then_some(source)
        }
        _ => None,
    })
}

/// The operands of which the rule asks for the `value`, or whether they have one.
fn read_as_numbers(rule: &Rule) -> Vec<Slot> {
    let read = rule.subterms().into_iter().filter_map(|term| match term {
        Term::Function(function, arguments) if matches!(function.name, "value" | "is_number") => {
            arguments.first()
        }
        _ => None,
    });
    read.flat_map(Term::slots).collect()
}
