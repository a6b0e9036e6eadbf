//! The PyTorch call that a node was translated from. It is a note, and changes no node's meaning.

use std::sync::Arc;

use super::{Attr, Int, Real, TensorType, Type};

/// A call as PyTorch recorded it, with its type in the place of each tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Original {
    /// As in `aten.topk.default`.
    pub target: Arc<str>,
    pub args: Arc<[Attr]>,
}

impl Original {
    /// The types of its tensors, in order.
    pub fn operands(&self) -> Vec<&Type> {
        let mut types = vec![];
        for argument in self.args.iter() {
            argument.walk(&mut |attr| {
                if let Attr::Type(ty) = attr {
                    types.push(ty);
                }
            });
        }
        types
    }

    /// Its arguments, with what `replacement` gives for each tensor's index.
    pub fn args_with(&self, mut replacement: impl FnMut(usize) -> Attr) -> Arc<[Attr]> {
        let mut count = 0;
        let mut replace = |attr: &Attr| match attr {
            Attr::Type(_) => {
                count += 1;
                replacement(count - 1)
            }
            _ => attr.clone(),
        };
        self.args.iter().map(|argument| argument.map(&mut replace)).collect()
    }

    /// The call that `rank` makes.
    pub fn on_rank(&self, rank: usize) -> Self {
        let args = self.args.iter().map(|argument| argument.on_rank(rank)).collect();
        Self { target: self.target.clone(), args }
    }
}

impl Attr {
    /// This attribute with `replace` applied to all that holds no other attributes.
    fn map(&self, replace: &mut impl FnMut(&Self) -> Self) -> Self {
        let mut each = |items: &[Self]| items.iter().map(|item| item.map(replace)).collect();
        match self {
            Self::List(items) => Self::List(each(items)),
            Self::Form(name, items) => Self::Form(name.clone(), each(items)),
            Self::Keyword(name, value) => Self::Keyword(name.clone(), value.map(replace).into()),
            _ => replace(self),
        }
    }

    /// This attribute with the entry of `rank` in the place of each table.
    pub fn on_rank(&self, rank: usize) -> Self {
        let int = |int: &Int| int.at(rank).map_or_else(|| int.clone(), Int::Const);
        self.map(&mut |attr| match attr {
            Self::Int(value) => int(value).into(),
            Self::Real(value) => Self::Real(Real::per_rank([value.at(rank)])),
            Self::Type(Type::Tensor(ty)) => {
                Type::from(TensorType::new(ty.dtype, ty.shape.iter().map(int))).into()
            }
            _ => attr.clone(),
        })
    }
}
