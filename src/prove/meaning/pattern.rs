//! Gives each variable of a left side the most general value that the matcher could bind it to.

use itertools::Itertools;

use super::{Case, Claim, Halt, List, Meant, Operand, Value, unsupported};
use crate::dsl::{Application, Head, Rule, Slot, Sort, Term as Expression};
use crate::ir::{Arity, Attr, AttrKind, Class, DType, Op, ReduceOp};
use crate::prove::term::{AXIS, HOME, Kind, ONE, RANK, Term, ZERO};
use crate::prove::theory::{Group, Symbol};

/// The least and the greatest number of operands.
type Counts = (usize, Option<usize>);

/// What an operator variable stands for.
#[derive(Clone, PartialEq)]
pub(super) struct Member {
    /// Several only if they are pointwise, and have as many operands.
    pub ops: Vec<Op>,
    /// The attributes of the call that the matcher meets first, which other calls inherit. One that
    /// is computed is not there until that call has been translated.
    pub attrs: Vec<Option<Value>>,
    pub first_call: *const Application,
}

/// A class of at most this many is not worth an attempt with an unknown function.
const FEW: usize = 3;

/// Whether one unknown function can stand for several operators or reductions.
pub(in crate::prove) fn can_merge_members(rule: &Rule) -> bool {
    let has_op = |op: &Op| op.info().attrs.iter().any(|spec| spec.kind == AttrKind::ReduceOp);
    rule.variables.iter().enumerate().any(|(slot, variable)| {
        merged(&variable.members).len() < variable.members.len()
            || variable.members.iter().any(has_op)
            || (variable.sort == Sort::Text && !is_asked_about(rule, slot))
    })
}

/// Whether a function of the rule looks at the variable in `slot`.
fn is_asked_about(rule: &Rule, slot: Slot) -> bool {
    let guards =
        rule.guards.iter().filter(|guard| !guard.only_limits).map(|guard| &guard.condition);
    let mut terms = rule.right.iter().chain(guards).flat_map(Expression::subterms);
    let variable = Expression::Variable(slot);
    terms.any(|term| matches!(term, Expression::Function(_, given) if given.contains(&variable)))
}

fn merged(members: &[Op]) -> Vec<Vec<Op>> {
    let is_alike = |a: Op, b: Op| {
        members.len() > FEW
            && a.is(Class::Pointwise)
            && b.is(Class::Pointwise)
            && a.info().arity == b.info().arity
    };
    let mut groups: Vec<Vec<Op>> = vec![];
    for &op in members {
        match groups.iter_mut().find(|group| is_alike(group[0], op)) {
            Some(group) => group.push(op),
            None => groups.push(vec![op]),
        }
    }
    // A call takes its attributes from the first of a group, and an unknown function has none.
    groups.iter_mut().for_each(|group| group.sort_by_key(|op| op.info().attrs.len()));
    groups
}

impl Case<'_> {
    /// Binds the variables of `pattern`, in the matcher's order: the last operand first.
    pub(super) fn bind(&mut self, pattern: &Application) -> Meant<()> {
        let counts = match &pattern.head {
            Head::Declared(declaration) => return self.bind_declared(declaration, pattern),
            Head::Op(op) => self.bind_attrs(*op, pattern)?,
            Head::Variable(slot) => {
                let op = self.bind_member(*slot, pattern)?;
                self.bind_attrs(op, pattern)?
            }
        };
        self.bind_operands(pattern, counts)
    }

    fn bind_attrs(&mut self, op: Op, pattern: &Application) -> Meant<Counts> {
        for spec in op.info().attrs {
            pattern.attr(spec.name).map(|term| self.bind_attr(spec.kind, term)).transpose()?;
        }
        // A graph stores `sizes` only if they differ within some part of the group.
        if let (Some(sizes @ Expression::Variable(_)), Some(group @ Expression::Variable(_))) =
            (pattern.attr("sizes"), pattern.attr("group"))
            && let (Value::Number(sizes), Value::Group(group)) =
                (self.value(sizes)?, self.value(group)?)
        {
            self.assert(Claim::Uniform(vec![sizes], group), false)?;
        }
        Ok(match (op, op.info().arity) {
            (Op::AttentionBackward, _) => return unsupported(format!("`{}`", op.name())),
            // The one operand that can follow is the bias.
            (Op::Attention, Arity::AtLeast(least)) => (least, Some(least + 1)),
            (_, Arity::AtLeast(least)) => (least, None),
            (_, Arity::Exactly(count)) => (count, Some(count)),
        })
    }

    pub(super) fn bind_operands(
        &mut self,
        pattern: &Application,
        (least, most): Counts,
    ) -> Meant<()> {
        for operand in &pattern.operands {
            match operand {
                Expression::Variable(slot) | Expression::Each(slot, _)
                    if self.bound[*slot].is_some() => {}
                Expression::Variable(slot) if self.rule.variables[*slot].sort == Sort::Tensor => {
                    self.bound[*slot] = Some(Value::Tensor(self.variable(None)));
                }
                Expression::Each(slot, _) => {
                    self.bound[*slot] = Some(Value::Tensors(self.variadic(most)));
                }
                Expression::Apply(_) => {}
                number => self.bind_attr(AttrKind::Number, number)?,
            }
        }
        let counts = pattern.operands.iter().map(|operand| match operand {
            Expression::Each(slot, _) if let Some(Value::Tensors(all)) = &self.bound[*slot] => {
                all.iter().all(|operand| operand.count.is_none()).then_some(all.len())
            }
            _ => Some(1),
        });
        if counts
            .sum::<Option<usize>>()
            .is_some_and(|count| count < least || count > most.unwrap_or(count))
        {
            return Err(Halt::Impossible);
        }
        let calls = pattern.operands.iter().rev().filter_map(Expression::application);
        calls.into_iter().try_for_each(|call| self.bind(call))
    }

    /// Each number of operands that an operator can have is a case. If there is no end to those,
    /// the cases are none and some.
    fn variadic(&mut self, most: Option<usize>) -> Vec<Operand> {
        match most {
            Some(most) => {
                (0..self.choices.choose(most + 1)).map(|_| self.variable(None).into()).collect()
            }
            None if self.choices.either() => vec![],
            None => {
                let count = self.natural() + ONE;
                vec![Operand { tensor: self.variable(Some(count)), count: Some(count) }]
            }
        }
    }

    fn bind_member(&mut self, slot: Slot, pattern: &Application) -> Meant<Op> {
        if let Some(Value::Operator(member)) = &self.bound[slot] {
            return Ok(member.ops[0]);
        }
        let variable = &self.rule.variables[slot];
        let mut options = match self.merges_members {
            true => merged(&variable.members),
            false => variable.members.iter().map(|&op| vec![op]).collect(),
        };
        if options.is_empty() {
            return Err(Halt::Impossible);
        }
        options.sort_by_key(|ops| !self.suspects.contains(&ops[0]));
        let ops = options.swap_remove(self.choices.choose(options.len()));
        let op = ops[0];
        self.marks.push(format!("`{}` is `{}`", variable.name, op.name()));
        let attrs = op.info().attrs.iter().map(|spec| match pattern.attr(spec.name) {
            None => self.any_attr(spec.kind, spec.name).map(Some),
            Some(term @ Expression::Variable(slot)) => {
                self.bind_attr(spec.kind, term).map(|()| self.bound[*slot].clone())
            }
            Some(Expression::Constant(Attr::Text(text))) => Ok(Some(Value::Text(text.clone()))),
            Some(_) => Ok(None),
        });
        let member = Member { attrs: attrs.try_collect()?, ops, first_call: pattern };
        self.bound[slot] = Some(Value::Operator(member));
        Ok(op)
    }

    pub(super) fn bind_attr(&mut self, kind: AttrKind, pattern: &Expression) -> Meant<()> {
        match pattern {
            Expression::Variable(slot) if self.bound[*slot].is_none() => {
                let name = &self.rule.variables[*slot].name;
                self.bound[*slot] = Some(self.any_attr(kind, name)?);
            }
            Expression::List(items) if !items.iter().any(|x| matches!(x, Expression::Each(..))) => {
                let is_dims = matches!(kind, AttrKind::Dims | AttrKind::Permutation);
                let kind = if is_dims { AttrKind::Dim } else { AttrKind::Int };
                let mut variables = items.iter().filter(|x| matches!(x, Expression::Variable(_)));
                variables.try_for_each(|item| self.bind_attr(kind, item))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Any attribute of a built-in operator, in the form in which a graph stores it.
    pub(super) fn any_attr(&mut self, kind: AttrKind, name: &str) -> Meant<Value> {
        let mut number = |is_whole, is_natural| {
            let id = self.symbol(Symbol { is_whole, is_natural, ..Symbol::default() });
            Value::Number(Term::new(Kind::Symbol(id), [RANK, ZERO, ZERO]))
        };
        Ok(match kind {
            AttrKind::Int => number(true, false),
            AttrKind::Number => number(false, false),
            AttrKind::Sizes => match (number(true, true), self.choices.either()) {
                (_, true) => Value::None,
                (sizes, false) => {
                    self.marks.push("the shares are uneven".to_owned());
                    sizes
                }
            },
            AttrKind::Dim => Value::Number(self.natural()),
            AttrKind::Dims => Value::List(self.any_dims()),
            AttrKind::Permutation => Value::List(self.any_permutation()),
            AttrKind::Ints => Value::List(self.sizes(None)),
            AttrKind::Bool => Value::Bool(self.choices.either()),
            AttrKind::ReduceOp if self.merges_members && !self.is_asked_about(name) => {
                Value::AnyText(self.symbol(Symbol::default()))
            }
            AttrKind::ReduceOp => {
                let op = ReduceOp::NAMES[self.choices.choose(ReduceOp::NAMES.len())];
                self.marks.push(format!("`{name}` is \"{op}\""));
                Value::Text(op.into())
            }
            AttrKind::DType => Value::DType(self.dtypes.one_of(&DType::ALL)),
            AttrKind::Group => Value::Group(self.theory.groups.add(Group::Free)),
            AttrKind::Text => Value::AnyText(self.symbol(Symbol::default())),
            AttrKind::Purity | AttrKind::OptionalGroup | AttrKind::Type | AttrKind::Arguments => {
                return unsupported(format!("a variable for {}", kind.describe()));
            }
        })
    }

    fn is_asked_about(&self, name: &str) -> bool {
        let mut slots = self.rule.variables.iter().positions(|variable| variable.name == name);
        slots.any(|slot| is_asked_about(self.rule, slot))
    }

    fn any_dims(&mut self) -> List {
        let [has, items] = [(); 2].map(|()| {
            let (is_whole, is_natural, is_list) = (true, true, true);
            let id = self.symbol(Symbol { is_whole, is_natural, is_list, ..Symbol::default() });
            move |at: Term| Term::new(Kind::Symbol(id), [HOME, at, ZERO])
        });
        let list = List::from_fn(self.natural(), items);
        List { has: Some(!has(AXIS).is_zero()), is_natural: true, ..list }
    }

    fn any_permutation(&mut self) -> List {
        let len = self.natural();
        let of = self.symbol(Symbol { length: Some(len), ..Symbol::default() });
        let image = |is_inverse| move |index| Term::new(Kind::Image { of, is_inverse }, [index]);
        List::permutation(len, image(false), image(true))
    }
}
