//! What must be shown in one case of a rule.

use itertools::Itertools;

use super::tensor::{Combiner, Form};
use super::{Case, Halt, Index, Meant, TensorId};
use crate::dsl::Term as Expression;
use crate::ir::{DType, Exactness, Op, ReduceOp};
use crate::prove::Obstacle;
use crate::prove::term::{self, AXIS, Function, HOME, Kind, Term, ZERO};

/// One of several ways to write the same elements. A proof in any one is a proof.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::prove) struct Style {
    /// Whether an element is named by its position in row-major order, and not by coordinates.
    is_flat: bool,
    /// In which order a reduction takes the levels of a nested group.
    pub(super) is_inner_level_first: bool,
    /// Whether an element that the left side uses as an index says that it is in range.
    trusts_indices: bool,
}

/// Terms about any element, whose index is `vector` within `extents`, or is bounded by `given`.
pub(in crate::prove) struct Claims<T> {
    pub vector: Term,
    pub extents: Term,
    pub given: Option<Term>,
    pub terms: T,
}

impl Case<'_> {
    /// Translates both sides of `root`, with all that is known if the roots `matched` match.
    pub fn sides(&mut self, root: usize, matched: &[usize]) -> Meant<[TensorId; 2]> {
        let rule = self.rule;
        let patterns = matched.iter().map(|&index| &rule.left[index]);
        patterns.filter_map(Expression::application).try_for_each(|call| self.bind(call))?;
        let roots = matched.iter().map(|&index| self.value(&rule.left[index])?.tensor());
        let roots: Vec<_> = roots.try_collect()?;
        let left = roots[matched.iter().position(|&index| index == root).unwrap_or(0)];
        let guards = rule.guards.iter().filter(|guard| !guard.only_limits);
        guards.into_iter().try_for_each(|guard| self.guard(&guard.condition))?;
        let right = self.value(&rule.right[root])?;
        let right = self.operand(&right)?;
        self.know_is_number(right, false)?;
        self.old = self.needed_by(roots);
        self.new = self.needed_by(vec![right]);
        self.new.retain(|id| !self.old.contains(id));
        let [old, new] = [left, right].map(|side| self.tensors[side].clone());
        self.dtypes.unify(old.dtype, new.dtype)?;
        self.know_same(&old.shape, &new.shape)?;
        for tensor in &self.tensors {
            if let Form::Variable { elements, is_number, has_dtype } = tensor.form {
                let is_typed = has_dtype || is_number == Some(false);
                let is_whole =
                    is_typed && self.dtypes.all_are(tensor.dtype, |dtype| !dtype.is_float());
                self.theory.symbols[elements].is_whole |= is_whole;
            }
        }
        Ok([left, self.before_rounding(left, right)])
    }

    fn needed_by(&self, mut tensors: Vec<TensorId>) -> Vec<TensorId> {
        for id in (0..self.tensors.len()).rev() {
            if tensors.contains(&id) {
                tensors.extend(self.tensors[id].operands.iter().map(|operand| operand.tensor));
            }
        }
        tensors.into_iter().sorted().dedup().collect()
    }

    /// `right` without a last cast that stands for the rounding of the left side's last operator.
    fn before_rounding(&self, left: TensorId, right: TensorId) -> TensorId {
        let rounds = match self.tensors[left].form {
            Form::Pointwise(Function::Op(op), _) | Form::Reduction(op, _) => {
                matches!(op.info().exactness, Exactness::Rounds | Exactness::Accumulates)
            }
            Form::Reduce(Combiner::Known(how), _) => {
                matches!(how, ReduceOp::Sum | ReduceOp::Avg | ReduceOp::Prod)
            }
            Form::Matmul | Form::Addmm { .. } | Form::Cumsum { .. } => true,
            _ => false,
        };
        let is_float = |id: TensorId| self.dtypes.all_are(self.tensors[id].dtype, DType::is_float);
        match (&self.tensors[right].form, &self.tensors[right].operands[..]) {
            (Form::Pointwise(Function::Op(Op::Cast), _), [x])
                if rounds && self.new.contains(&right) && is_float(right) && is_float(x.tensor) =>
            {
                x.tensor
            }
            _ => right,
        }
    }

    pub fn styles(&self) -> Vec<Style> {
        let reshapes = self.tensors.iter().any(|x| {
            x.form == Form::Reshape && self.tensors[x.operands[0].tensor].form != Form::Iota
        });
        let layouts = [true, false].into_iter().skip(usize::from(!reshapes));
        let orders =
            [false, true].into_iter().take(1 + usize::from(self.theory.groups.has_nesting()));
        let style = |(is_flat, is_inner_level_first)| Style {
            is_flat,
            is_inner_level_first,
            ..Style::default()
        };
        layouts.cartesian_product(orders.collect_vec()).map(style).collect()
    }

    /// One element of each side.
    pub fn elements(
        &mut self,
        sides: [TensorId; 2],
        style: Style,
    ) -> Result<Claims<[Term; 2]>, Obstacle> {
        self.about(sides[0], style, |case, index| {
            Ok([case.element(sides[0], HOME, index)?, case.element(sides[1], HOME, index)?])
        })
    }

    /// For each new operator that takes indices, that any of those is in range.
    pub fn index_claims(&mut self) -> Result<Vec<(&'static str, Claims<Term>)>, Obstacle> {
        let mut claims = vec![];
        for id in self.new.clone() {
            let Form::Indexing { op, .. } = self.tensors[id].form else { continue };
            let indices = self.tensors[id].operands[1].tensor;
            let claim = self.about(
                indices,
                Style { trusts_indices: true, ..Style::default() },
                |case, index| {
                    let element = case.stored_element(indices, HOME, index)?;
                    Ok(case.is_in_range(id, HOME, element))
                },
            );
            claims.push((op.name(), claim?));
        }
        Ok(claims)
    }

    fn about<T>(
        &mut self,
        tensor: TensorId,
        style: Style,
        terms: impl FnOnce(&mut Self, Index) -> Meant<T>,
    ) -> Result<Claims<T>, Obstacle> {
        self.style = style;
        self.elements.clear();
        let (shape, vector) = (self.tensors[tensor].shape.on(HOME), Term::variable());
        let (index, given) = match style.is_flat {
            true => (Index::from_flat(vector, &shape), Some(vector.indexes(shape.product()))),
            false => (Index::of_vector(vector), None),
        };
        let terms = terms(self, index).map_err(|halt| match halt {
            Halt::Impossible => Obstacle::NeverApplies,
            Halt::Obstacle(obstacle) => obstacle,
        })?;
        Ok(Claims { vector, extents: shape.by_axis.function_of(AXIS), given, terms })
    }

    /// Whether `value` is an index that the tensor `user` can take on `rank`.
    fn is_in_range(&self, user: TensorId, rank: Term, value: Term) -> Term {
        let tensor = &self.tensors[user];
        let Form::Indexing { axis, .. } = tensor.form else { return ZERO };
        let size = self.tensors[tensor.operands[0].tensor].size(rank, axis);
        (Term::new(Kind::Whole, [value]) + size).indexes(size.times(2))
    }

    /// An `element` of the tensor `id`, with what follows if the left side uses it as an index.
    pub(super) fn with_index_facts(&self, id: TensorId, rank: Term, element: Term) -> Term {
        let uses = |user: &TensorId| {
            let user = &self.tensors[*user];
            matches!(user.form, Form::Indexing { .. })
                && self.has_all_of(user.operands[1].tensor, id)
        };
        let users = self.old.iter().copied().filter(|user| self.style.trusts_indices && uses(user));
        element.assuming(Term::all(
            users.map(|user| self.is_in_range(user, rank, self.stored(id, element))),
        ))
    }

    /// Whether `whole` has every element that `part` has on the same rank.
    fn has_all_of(&self, whole: TensorId, part: TensorId) -> bool {
        let tensor = &self.tensors[whole];
        let keeps_all = matches!(
            tensor.form,
            Form::Gather { .. } | Form::Transpose(_) | Form::Reshape | Form::Same
        );
        whole == part || (keeps_all && self.has_all_of(tensor.operands[0].tensor, part))
    }

    pub(super) fn check_work(&self) -> Meant<()> {
        term::spend(4);
        term::fault().map_or(Ok(()), |fault| Err(Halt::Obstacle(fault.into())))
    }

    /// The obstacle for a case that has no proof.
    pub fn unequal(&self) -> Obstacle {
        let has_laws = |op| {
            use Op::*;
            matches!(
                op,
                Neg | Add
                    | Sub
                    | Mul
                    | Div
                    | Reciprocal
                    | Where
                    | Maximum
                    | Minimum
                    | And
                    | Or
                    | Xor
            )
        };
        let lawless =
            self.tensors.iter().enumerate().filter_map(|(id, tensor)| match tensor.form {
                Form::Pointwise(Function::Op(Op::Cast), _) => {
                    (!self.keeps_value(id)).then(|| "a cast that may change a value".to_owned())
                }
                Form::Pointwise(Function::Op(op), _) | Form::Ranking { op, .. }
                    if !has_laws(op) =>
                {
                    Some(format!("`{}`", op.name()))
                }
                Form::Attention { .. } => Some("`attention`".to_owned()),
                Form::Unknown(Function::Declared { call, .. }, _) => {
                    self.unknown[call].split(' ').next().map(|name| format!("`{name}`"))
                }
                _ => None,
            });
        let case = self.marks.iter().unique().cloned().collect();
        Obstacle::Unequal { case, lawless: lawless.unique().collect() }
    }
}
