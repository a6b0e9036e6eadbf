//! The tensors of a case, each with its type and with how its elements come about.

use super::{Case, DTypeId, Halt, List, Meant, Operand};
use crate::ir::{DType, Op, ReduceOp};
use crate::prove::term::{AXIS, Function, GroupId, Kind, MEMBER, ONE, RANK, SymbolId, Term, ZERO};
use crate::prove::theory::Symbol;

pub(in crate::prove) type TensorId = usize;

#[derive(Clone, PartialEq)]
pub(super) struct Tensor {
    pub form: Form,
    pub operands: Vec<Operand>,
    pub dtype: DTypeId,
    /// Its sizes can mention `RANK`.
    pub shape: List,
}

/// What a tensor is, with the attributes that bear on its elements. Those can mention `RANK`.
#[derive(Clone, PartialEq)]
pub(super) enum Form {
    /// Any tensor. `is_number` says whether it is a plain number, if that is known.
    Variable {
        elements: SymbolId,
        is_number: Option<bool>,
        has_dtype: bool,
    },
    Literal(Term),
    Full(Term),
    Iota,
    /// The operator, if it is known, and the dtype that it computes in.
    Pointwise(Function, DTypeId),
    Reduction(Op, Axes),
    Cumsum {
        axis: Term,
    },
    /// `argsort`, `argmax` or `argmin`, with whether it sorts in descending order.
    Ranking {
        op: Op,
        axis: Term,
        descending: bool,
    },
    Matmul,
    Addmm {
        alpha: Term,
        beta: Term,
    },
    /// The offset is there if it is causal.
    Attention {
        is_log_sum: bool,
        scale: Term,
        offset: Option<Term>,
    },
    Transpose(List),
    Reshape,
    Expand,
    /// A slice, a shard or a flip.
    Window {
        axis: Term,
        start: Term,
        step: Term,
    },
    Same,
    ByRank(Term),
    Concat {
        axis: Term,
    },
    Pad {
        axis: Term,
        before: Term,
        value: Term,
    },
    /// One of the four operators that take indices.
    Indexing {
        op: Op,
        axis: Term,
    },
    Gather {
        axis: Term,
        group: GroupId,
        sizes: Option<Term>,
    },
    Reduce(Combiner, GroupId),
    /// `piece` is the shape of what one rank sends to another.
    Exchange {
        split: Term,
        concat: Term,
        group: GroupId,
        piece: List,
    },
    Route {
        send: List,
        receive: List,
        group: GroupId,
    },
    /// The operand of the rank at a position, or zeros if there is none.
    Receive {
        source: Term,
        group: GroupId,
        is_sure: bool,
    },
    /// A function of all the operands and of these numbers.
    Unknown(Function, Vec<Term>),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Combiner {
    Known(ReduceOp),
    /// Equal numbers are equal ones.
    Any(usize),
}

#[derive(Clone, PartialEq)]
pub(super) enum Axes {
    /// One can be there twice.
    Listed(Vec<Term>),
    /// Whether `AXIS` is one.
    Set(Term),
}

impl Axes {
    pub fn has(&self, axis: Term) -> Term {
        match self {
            Self::Listed(axes) => Term::any(axes.iter().map(|&own| axis.equals(own))),
            Self::Set(has) => has.with(AXIS, axis),
        }
    }
}

impl Tensor {
    pub fn size(&self, rank: Term, axis: Term) -> Term {
        self.shape.by_axis.with_all(&[(RANK, rank), (AXIS, axis)])
    }

    /// The axis of a dimension that counts from 0.
    pub fn axis(&self, dim: Term) -> Term {
        self.shape.len - ONE - dim
    }
}

impl Case<'_> {
    pub(super) fn add(
        &mut self,
        form: Form,
        operands: &[Operand],
        dtype: DTypeId,
        shape: List,
    ) -> TensorId {
        let shape = List::of_sizes(shape.len, shape.by_axis);
        let tensor = Tensor { form, operands: operands.to_vec(), dtype, shape };
        let is_same = |old: &Tensor| {
            (&old.form, &old.operands, &old.shape)
                == (&tensor.form, &tensor.operands, &tensor.shape)
                && (self.dtypes.tag(old.dtype) == self.dtypes.tag(dtype) || old.is_literal())
        };
        self.tensors.iter().position(is_same).unwrap_or_else(|| {
            self.tensors.push(tensor);
            self.tensors.len() - 1
        })
    }

    /// A new list of sizes, for each of `members` if there are several.
    pub(super) fn sizes(&mut self, members: Option<Term>) -> List {
        let len = self.natural();
        let (is_whole, is_natural) = (true, true);
        let symbol =
            Symbol { is_whole, is_natural, length: Some(len), members, ..Symbol::default() };
        let member = members.map_or(ZERO, |_| MEMBER);
        List::of_sizes(len, Term::new(Kind::Symbol(self.symbol(symbol)), [RANK, AXIS, member]))
    }

    /// A new variable. `members` of one variable share a dtype and a number of dimensions.
    pub(super) fn variable(&mut self, members: Option<Term>) -> TensorId {
        let (shape, dtype) = (self.sizes(members), self.dtypes.one_of(&DType::ALL));
        let elements = self.symbol(Symbol { members, ..Symbol::default() });
        let is_number = members.map(|_| false);
        self.add(Form::Variable { elements, is_number, has_dtype: false }, &[], dtype, shape)
    }

    pub(super) fn literal(&mut self, value: Term) -> TensorId {
        let dtype = self.dtypes.one_of(&DType::ALL);
        self.add(Form::Literal(value), &[], dtype, List::written(vec![]))
    }

    /// Whether a tensor is a plain number, if that is known.
    pub(super) fn is_number(&self, id: TensorId) -> Option<bool> {
        match self.tensors[id].form {
            Form::Variable { is_number, .. } => is_number,
            Form::Literal(_) => Some(true),
            _ => Some(false),
        }
    }

    pub(super) fn know_is_number(&mut self, id: TensorId, truth: bool) -> Meant<()> {
        if self.is_number(id) == Some(!truth) {
            return Err(Halt::Impossible);
        }
        if let Form::Variable { is_number, .. } = &mut self.tensors[id].form {
            *is_number = Some(truth);
        }
        if truth { self.know(self.tensors[id].shape.len.is_zero()) } else { Ok(()) }
    }

    /// The plain number that a tensor is.
    pub(super) fn number_in(&mut self, id: TensorId) -> Meant<Term> {
        self.know_is_number(id, true)?;
        match self.tensors[id].form {
            Form::Variable { elements, .. } => {
                Ok(Term::new(Kind::Symbol(elements), [RANK, ZERO, ZERO]))
            }
            Form::Literal(value) => Ok(value),
            _ => Err(Halt::Impossible),
        }
    }

    /// The number of elements of a shape, with what that says of its sizes.
    pub(super) fn numel(&mut self, shape: &List) -> Meant<Term> {
        let (numel, size) = (shape.product(), shape.by_axis);
        self.know(Term::any([numel.is_zero(), size.at_least(ONE)]))?;
        self.know(Term::any([!numel.equals(ONE), size.equals(ONE)]))?;
        Ok(numel)
    }

    /// The stride of `axis`, which divides the number of elements.
    pub(super) fn stride(&mut self, shape: &List, axis: Term) -> Meant<Term> {
        let inner = shape.inner(axis);
        self.know(shape.product().equals(shape.outer(axis) * shape.at_axis(axis) * inner))?;
        Ok(inner)
    }
}

impl Tensor {
    fn is_literal(&self) -> bool {
        matches!(self.form, Form::Literal(_))
    }
}

impl From<TensorId> for Operand {
    fn from(tensor: TensorId) -> Self {
        Self { tensor, count: None }
    }
}
