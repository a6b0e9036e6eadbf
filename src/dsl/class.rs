//! The classes of operators that every rule file knows.

use crate::ir::{AttrSpec, Class, Op};

pub(crate) struct BuiltInClass {
    pub name: &'static str,
    pub about: &'static str,
    class: Class,
}

impl BuiltInClass {
    pub fn members(&self) -> Vec<Op> {
        Op::ALL.iter().copied().filter(|op| op.is(self.class)).collect()
    }
}

pub(crate) static BUILT_IN_CLASSES: [BuiltInClass; 3] = [
    BuiltInClass {
        name: "pointwise",
        about: "Each element of the result depends on the same element of each operand.",
        class: Class::Pointwise,
    },
    BuiltInClass {
        name: "reduction",
        about: "Folds `dims` to size 1; `combiner(f)` joins partial results.",
        class: Class::Reduction,
    },
    BuiltInClass {
        name: "lanewise",
        about: "Works along `dim` and is independent along every other dimension.",
        class: Class::Lanewise,
    },
];

/// The attributes that all of `ops` have.
pub(crate) fn shared_attrs(ops: &[Op]) -> impl Iterator<Item = &'static AttrSpec> {
    let has = |op: &Op, name| op.info().attrs.iter().any(|spec| spec.name == name);
    let of_first = ops.iter().take(1).flat_map(|op| op.info().attrs);
    of_first.filter(move |spec| ops.iter().all(|op| has(op, spec.name)))
}

/// The operators that rules may name. The others are reached as variables, numbers or declared
/// operators.
pub(crate) fn nameable() -> impl Iterator<Item = Op> {
    let unnamed =
        [Op::Input, Op::Literal, Op::Wait, Op::Item, Op::Call, Op::Get, Op::AsComplex, Op::AsReal];
    Op::ALL.iter().copied().filter(move |op| !unnamed.contains(op))
}
