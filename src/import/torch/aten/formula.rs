//! Lets a translation write nested operators as one expression.

use super::build::Builder;
use super::value::Translated;
use crate::ir::{Attr, NodeId};

/// `formula!(builder, Mul(x, Add(y, 0.5)))` appends those operators, innermost and leftmost first.
macro_rules! formula {
    ($builder:expr, $op:ident($($head:tt $(::$tail:ident)? $(($($inner:tt)*))?),+)) => {{
        let operands = [$(formula!($builder, $head $(::$tail)? $(($($inner)*))?)?),+];
        $builder.add($crate::ir::Op::$op, &operands, &[])
    }};
    ($builder:expr, $leaf:expr) => {
        super::formula::Leaf::node($leaf, &mut $builder)
    };
}
pub(super) use formula;

/// An operand in a formula is a node, or a number that becomes a literal.
pub(super) trait Leaf {
    fn node(self, builder: &mut Builder) -> Translated<NodeId>;
}

impl Leaf for NodeId {
    fn node(self, _: &mut Builder) -> Translated<NodeId> {
        Ok(self)
    }
}

impl<T: Into<Attr>> Leaf for T {
    fn node(self, builder: &mut Builder) -> Translated<NodeId> {
        builder.literal(self)
    }
}
