//! The classes of operators that every rule file knows.

use crate::ir::{Class, Op};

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

/// Whether rules may name `op`. The others are reached as variables, numbers or declared operators.
pub(crate) fn is_nameable(op: Op) -> bool {
    !matches!(op, Op::Input | Op::Literal | Op::Wait | Op::Item | Op::Call | Op::Get)
}
