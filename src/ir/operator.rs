//! An operator with its attributes, checked and in one canonical form.

use std::sync::Arc;

use itertools::Itertools;

use super::{Attr, AttrKind, CollectiveOp, Cost, Group, Int, Op, Purity, ReduceOp, Transfer, Type};

/// Only [`Operator::new`] makes one, so each attribute has the kind that the table declares and
/// the typed accessors cannot fail on an attribute that the operator has.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Operator {
    op: Op,
    attrs: Arc<[Attr]>,
}

impl Operator {
    /// Checks `op` against its operands' types and returns it with the type of its result.
    /// Attributes are given by name; those with a default may be left out.
    pub fn new(op: Op, given: &[(&str, Attr)], operands: &[&Type]) -> Result<(Self, Type), String> {
        let info = op.info();
        if !info.arity.allows(operands.len()) {
            return Err(format!("`{}` takes {}, not {}", info.name, info.arity, operands.len()));
        }
        if let Some((name, _)) = given.iter().find(|g| info.attrs.iter().all(|s| s.name != g.0)) {
            return Err(format!("`{}` has no attribute `{name}`", info.name));
        }
        let ndim = operands.first().map_or(0, |first| first.shape().len());
        let group = given.iter().find_map(|(_, attr)| attr.as_group());
        let attrs = info.attrs.iter().map(|spec| {
            let value = given.iter().find(|(name, _)| *name == spec.name).map(|(_, v)| v.clone());
            let value = value.or_else(|| spec.default.map(|default| default()));
            let value = value.ok_or_else(|| format!("`{}` needs `{}=`", info.name, spec.name))?;
            spec.kind
                .canonical(spec.name, value, ndim, group)
                .map_err(|why| format!("`{}`: {why}", info.name))
        });
        let operator = Self { op, attrs: attrs.try_collect()? };
        let ty = operator.result_type(operands)?;
        Ok((operator, ty))
    }

    /// The type of the result, or why the operands do not fit.
    pub fn result_type(&self, operands: &[&Type]) -> Result<Type, String> {
        let name = self.op.name();
        let ty = (self.op.info().type_rule)(self, operands).map_err(|why| match operands {
            [] => format!("`{name}`: {why}"),
            _ => format!("`{name}` of {}: {why}", operands.iter().format(", ")),
        })?;
        if ty.shape().iter().any(|size| size.somewhere_below(&Int::Const(0))) {
            return Err(format!("`{name}` gives {ty}, which has a negative size"));
        }
        if ty.shape().iter().all(Int::is_static) && !fits_in_memory(&ty) {
            return Err(format!("`{name}` gives {ty}, which has 2^57 elements or more"));
        }
        Ok(ty)
    }

    pub fn op(&self) -> Op {
        self.op
    }

    /// The attributes, in the order of the operator table.
    pub fn attrs(&self) -> &[Attr] {
        &self.attrs
    }

    /// The attributes that differ from their defaults, with their names.
    pub fn named_attrs(&self) -> impl Iterator<Item = (&'static str, &Attr)> {
        let all = self.op.info().attrs.iter().zip(self.attrs());
        all.filter(|(spec, value)| spec.default.is_none_or(|default| default() != **value))
            .map(|(spec, value)| (spec.name, value))
    }

    pub fn attr(&self, name: &str) -> &Attr {
        let index = self.op.info().attrs.iter().position(|spec| spec.name == name);
        &self.attrs[index.unwrap_or_else(|| self.misread(name))]
    }

    pub(super) fn read<'a, T>(&'a self, name: &str, typed: impl Fn(&'a Attr) -> Option<T>) -> T {
        typed(self.attr(name)).unwrap_or_else(|| self.misread(name))
    }

    pub fn input_name(&self) -> &str {
        self.read("name", Attr::as_text)
    }

    pub fn reduce_op(&self) -> ReduceOp {
        self.read("op", |name| ReduceOp::named(name.as_text()?))
    }

    /// In how many steps a peer kernel runs this collective, or 0 if a library runs it.
    pub fn shots(&self) -> usize {
        use CollectiveOp::*;
        match self.op.collective() {
            Some(AllReduce | AllToAll) => self.read("shots", Attr::as_index),
            Some(AllToAllVDev) => 1,
            Some(AllGather | ReduceScatter | AllToAllV | Broadcast | Permute) | None => 0,
        }
    }

    /// The rank whose tensor a `permute` gives to `rank`, if any.
    pub fn sender_to(&self, rank: usize) -> Option<usize> {
        let position = usize::try_from(self.source().at(rank)?).ok()?;
        self.group().peers(rank).get(position).copied()
    }

    /// The value of a literal.
    pub fn literal(&self) -> Option<&Attr> {
        (self.op == Op::Literal).then(|| &self.attrs[0])
    }

    /// Every operator but a `call` is pure.
    pub fn purity(&self) -> Purity {
        let declared =
            (self.op == Op::Call).then(|| Purity::named(self.read("purity", Attr::as_text)));
        declared.flatten().unwrap_or(Purity::Pure)
    }

    /// The number of a `call` that only the PyTorch backend can make. Its `args` are not complete.
    pub fn kept(&self) -> Option<&Int> {
        let number = (self.op == Op::Call).then(|| self.read("kept", Attr::as_int));
        number.filter(|&number| *number != Int::Const(0))
    }

    /// The collectives inside a `call`: the kind of each, what a rank puts in, and the group.
    pub fn inner_collectives(&self) -> impl Iterator<Item = (&'static str, &Type, &Group)> {
        let listed = (self.op == Op::Call).then(|| self.collectives());
        listed.unwrap_or_default().iter().filter_map(inner_collective)
    }

    /// The same operator with these attributes changed.
    pub fn with(&self, changed: &[(&str, Attr)], operands: &[&Type]) -> Result<Self, String> {
        let others = self.named_attrs().map(|(name, attr)| (name, attr.clone()));
        let attrs = changed.iter().cloned().chain(others).collect_vec();
        Ok(Self::new(self.op, &attrs, operands)?.0)
    }

    /// The names under which reports count the collectives that this is or holds.
    pub fn collective_kinds(&self) -> impl Iterator<Item = &'static str> {
        self.op.collective_kind().into_iter().chain(self.inner_collectives().map(|inner| inner.0))
    }

    pub fn communicates(&self) -> bool {
        self.collective_kinds().next().is_some()
    }

    /// Whether this must run exactly once, and in [order](super::order) with others of its kind.
    pub fn has_effect(&self) -> bool {
        self.op == Op::Item || self.purity().has_effect()
    }

    /// Whether it has an effect that no collective may pass.
    pub fn is_barrier(&self) -> bool {
        self.purity() == Purity::Effectful
    }

    fn misread(&self, name: &str) -> ! {
        unreachable!("the table gives `{}` no such attribute as `{name}`", self.op.name())
    }
}

/// The kinds of collective that a `call` can hold, and what each is priced as. Some come twice.
pub(crate) fn inner_kinds() -> impl Iterator<Item = (&'static str, Transfer)> {
    let own = Op::ALL.iter().filter_map(|op| {
        let Cost::Network(transfer) = op.info().cost else { return None };
        Some((op.collective_kind()?, transfer))
    });
    let rooted = ["recv", "reduce", "scatter", "send"].map(|name| (name, Transfer::Broadcast));
    own.chain(rooted).chain([("barrier", Transfer::AllReduce), ("gather", Transfer::AllGather)])
}

/// Reads `kind(type, group)`.
fn inner_collective(attr: &Attr) -> Option<(&'static str, &Type, &Group)> {
    let Attr::Form(kind, items) = attr else { return None };
    let [Attr::Type(sent), Attr::Group(group)] = &**items else { return None };
    Some((inner_kinds().find(|(known, _)| *known == &**kind)?.0, sent, group))
}

/// Also without its empty dimensions, so that no product of some of the sizes overflows.
fn fits_in_memory(ty: &Type) -> bool {
    let largest = |size: &Int| size.values().into_iter().flatten().fold(1, |a, &b| b.max(a));
    ty.shape().iter().map(largest).try_fold(64i64, i64::checked_mul).is_some()
}

impl AttrKind {
    /// `value` in the one form that operators store, for a first operand of `ndim` dimensions.
    pub fn canonical(
        self,
        name: &str,
        value: Attr,
        ndim: usize,
        group: Option<&Group>,
    ) -> Result<Attr, String> {
        let wrong = || format!("`{name}` must be {}, not {value}", self.describe());
        let dim = |attr: &Attr| {
            let given = attr.as_int().and_then(Int::as_const).ok_or_else(wrong)?;
            let dim = if given < 0 { given + ndim as i64 } else { given };
            let outside = || format!("a tensor of {ndim} dimensions has no dimension {given}");
            (0..ndim as i64).contains(&dim).then_some(dim).ok_or_else(outside)
        };
        let fits = match (self, &value) {
            (Self::Dim, _) => return dim(&value).map(Attr::from),
            (Self::Dims, Attr::List(items)) => {
                let dims: Vec<i64> = items.iter().map(dim).try_collect()?;
                return Ok(Attr::list(dims.into_iter().sorted().dedup()));
            }
            (Self::Permutation, Attr::List(items)) => {
                let dims: Vec<i64> = items.iter().map(dim).try_collect()?;
                if dims.len() != ndim || !dims.iter().all_unique() {
                    return Err(format!("{value} is no order of {ndim} dimensions"));
                }
                return Ok(Attr::list(dims));
            }
            (Self::Sizes, Attr::Int(sizes)) if group.is_none_or(|g| g.agrees_on(sizes)) => {
                return Ok(Attr::None);
            }
            (Self::Number, Attr::Real(real)) => {
                return Ok(real.to_int().map_or_else(|| value.clone(), Attr::Int));
            }
            (Self::Number, Attr::Bool(flag)) => return Ok(i64::from(*flag).into()),
            (Self::Ints, Attr::List(items)) => items.iter().all(|item| item.as_int().is_some()),
            (Self::ReduceOp, Attr::Text(name)) => ReduceOp::named(name).is_some(),
            (Self::Purity, Attr::Text(name)) => Purity::named(name).is_some(),
            (Self::Int | Self::Sizes | Self::Number, Attr::Int(_))
            | (Self::Sizes | Self::OptionalGroup, Attr::None)
            | (Self::Group | Self::OptionalGroup, Attr::Group(_))
            | (Self::Bool, Attr::Bool(_))
            | (Self::Text, Attr::Text(_))
            | (Self::DType, Attr::DType(_))
            | (Self::Type, Attr::Type(_))
            | (Self::Arguments, Attr::List(_)) => true,
            _ => false,
        };
        if fits { Ok(value) } else { Err(wrong()) }
    }
}
