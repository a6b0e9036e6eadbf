//! Proves that a matrix equals its transpose, so that a product needs only one triangle computed.
//!
//! XXᵀ is symmetric whatever X holds. A product of two polynomials in one symmetric matrix is so
//! only over the reals, because the rounded factors no longer commute. Mirroring such a product can
//! unsettle an iteration, so it needs the permission `mirror=true`.

use super::{Class, DType, Graph, Int, Node, NodeId, Op, Operator, Rebuild, Type};

/// What is proved of the last two dimensions of a value. A `Base` names a symmetric matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Symmetry<Base> {
    #[default]
    Unknown,
    /// Each element is its own column's index, or its row's.
    Index { is_row: bool },
    /// A multiple of the identity matrix.
    Identity,
    /// A polynomial in `base`, over the reals. If `mirrors`, one triangle may stand for both.
    Polynomial { base: Base, mirrors: bool },
}

/// An operand's type and symmetry.
pub(crate) type Operand<'a, Base> = (&'a Type, Symmetry<Base>);

impl<Base: Copy + Eq> Symmetry<Base> {
    /// Of `operator`'s result, which has the type `ty` and the name `own`. `is_gram` says whether
    /// the last two operands are each other's transposes.
    pub fn of(
        operator: &Operator,
        operands: &[Operand<Base>],
        ty: &Type,
        own: Base,
        is_gram: bool,
    ) -> Self {
        let is_square = matches!(ty.shape(), [.., rows, columns] if rows.same_as(columns));
        match (operator.op(), operands) {
            (Op::Iota, _) => Self::Index { is_row: false },
            (Op::Reshape, [(x, Self::Index { is_row: false })]) if x.shape().len() == 1 => {
                match ty.shape() {
                    [_, Int::Const(1)] => Self::Index { is_row: true },
                    [Int::Const(1), _] => Self::Index { is_row: false },
                    _ => Self::Unknown,
                }
            }
            _ if !is_square => Self::Unknown,
            (Op::Eq, [(_, Self::Index { is_row: a }), (_, Self::Index { is_row: b })])
                if a != b =>
            {
                Self::Identity
            }
            (Op::Cast, [(_, Self::Identity)]) => Self::Identity,
            (Op::Neg | Op::Wait | Op::Fence, [(_, x)]) => x.if_symmetric(),
            (Op::Transpose, [(_, x)]) if operator.transposes_each_matrix() => x.if_symmetric(),
            (Op::AllReduce, [(_, x)]) => Self::renamed([*x], own),
            (Op::Matmul | Op::Addmm, [addend @ .., (_, a), (_, b)]) => {
                let product = match a.with(*b) {
                    Some(Self::Polynomial { base, .. }) => {
                        Self::Polynomial { base, mirrors: is_gram }
                    }
                    None if is_gram => Self::Polynomial { base: own, mirrors: true },
                    both => both.unwrap_or_default(),
                };
                let terms = addend.iter().copied().chain([(ty, product)]);
                match Self::pointwise(Op::Add, &terms.collect::<Vec<_>>(), ty, own) {
                    Self::Polynomial { base, mirrors } => {
                        Self::Polynomial { base, mirrors: mirrors || operator.mirror() }
                    }
                    other => other,
                }
            }
            (op, _) if op.is(Class::Pointwise) => Self::pointwise(op, operands, ty, own),
            _ => Self::Unknown,
        }
    }

    /// Whether one triangle of each matrix may stand for both.
    pub fn mirrors(self) -> bool {
        matches!(self, Self::Identity | Self::Polynomial { mirrors: true, .. })
    }

    /// Whether both are polynomials in one symmetric matrix.
    pub fn commutes_with(self, other: Self) -> bool {
        self.with(other).is_some()
    }

    fn pointwise(op: Op, operands: &[Operand<Base>], ty: &Type, own: Base) -> Self {
        // Each matrix of a batch may have a scalar of its own.
        let is_scalar = |x: &Type| x.shape().iter().rev().take(2).all(|n| *n == Int::Const(1));
        let is_matrix = |x: &Type| x.shape().last() == ty.shape().last() && x.shape().len() > 1;
        let kept = match (op, operands) {
            (Op::Mul | Op::Div, &[(x, known), (k, _)]) | (Op::Mul, &[(k, _), (x, known)])
                if is_matrix(x) && is_scalar(k) =>
            {
                Some(known.if_symmetric())
            }
            (Op::Add | Op::Sub, _) if operands.iter().all(|(x, _)| is_matrix(x)) => {
                operands.iter().try_fold(Self::Identity, |all, (_, x)| all.with(*x))
            }
            _ => None,
        };
        let matrices = operands.iter().filter(|(x, _)| !is_scalar(x));
        kept.unwrap_or_else(|| Self::renamed(matrices.map(|(_, known)| *known), own))
    }

    /// Of a matrix that is symmetric if all `parts` are, but is no polynomial in them.
    fn renamed(parts: impl IntoIterator<Item = Self>, base: Base) -> Self {
        let parts: Vec<Self> = parts.into_iter().map(Self::if_symmetric).collect();
        match parts.is_empty() || parts.contains(&Self::Unknown) {
            true => Self::Unknown,
            false => Self::Polynomial { base, mirrors: parts.iter().all(|part| part.mirrors()) },
        }
    }

    fn if_symmetric(self) -> Self {
        if matches!(self, Self::Index { .. }) { Self::Unknown } else { self }
    }

    /// Of a sum with `other`, if the two have a base in common.
    fn with(self, other: Self) -> Option<Self> {
        match (self.if_symmetric(), other.if_symmetric()) {
            (Self::Unknown, _) | (_, Self::Unknown) => None,
            (Self::Identity, either) | (either, Self::Identity) => Some(either),
            (Self::Polynomial { base, .. }, Self::Polynomial { base: theirs, .. })
                if base == theirs =>
            {
                Some(Self::Polynomial { base, mirrors: self.mirrors() && other.mirrors() })
            }
            _ => None,
        }
    }
}

impl Operator {
    /// Whether it exchanges the last two dimensions and no others.
    pub fn transposes_each_matrix(&self) -> bool {
        self.op() == Op::Transpose && {
            let perm = self.perm();
            let swapped = |batch| (0..batch).chain([batch + 1, batch]).eq(perm.iter().copied());
            perm.len().checked_sub(2).is_some_and(swapped)
        }
    }
}

impl Graph {
    /// The graph with `mirror=true` on its symmetric 16-bit products, if it has any.
    pub fn with_mirror_marks(&self) -> Option<Self> {
        let is_marked = |node: &Node| {
            node.op().multiplies_matrices()
                && node.symmetry.mirrors()
                && node.ty.tensor().is_some_and(|x| matches!(x.dtype, DType::BF16 | DType::F16))
        };
        self.nodes().find(|(_, node)| is_marked(node))?;
        let mut rebuild = Rebuild::new(self);
        for (id, node) in self.nodes() {
            let (mut copy, operands) = (node.clone(), rebuild.operands(id));
            if is_marked(node) {
                let others = node.operator.named_attrs().filter(|(name, _)| *name != "mirror");
                let attrs =
                    others.map(|(name, x)| (name, x.clone())).chain([("mirror", true.into())]);
                let types: Vec<_> = node.operands.iter().map(|&x| &self[x].ty).collect();
                copy.operator = Operator::new(node.op(), &Vec::from_iter(attrs), &types).ok()?.0;
                copy.original = None;
            }
            let value = rebuild.new.add_copy(&copy, operands);
            rebuild.replace(id, value);
        }
        Some(rebuild.finish())
    }

    /// Of the node that is about to be added.
    pub(super) fn symmetry(
        &self,
        operator: &Operator,
        operands: &[NodeId],
        ty: &Type,
    ) -> Symmetry<NodeId> {
        let transposes = |a: NodeId, b: NodeId| match self[a].operands[..] {
            _ if a == b => self[a].symmetry.mirrors(),
            [x] => x == b && self[a].operator.transposes_each_matrix(),
            _ => false,
        };
        let is_gram = matches!(*operands, [.., a, b] if transposes(a, b) || transposes(b, a));
        let known: Vec<_> = operands.iter().map(|&x| (&self[x].ty, self[x].symmetry)).collect();
        Symmetry::of(operator, &known, ty, NodeId(self.len()), is_gram)
    }
}

#[cfg(test)]
mod tests {
    use crate::diagnostic::Source;
    use crate::format::text;

    fn mirrored(nodes: &str) -> Vec<String> {
        let text = format!("commsat graph 1\nworld 2\ninput x: f32[4, 4]\n{nodes}\noutput x");
        let graph = text::parse(&Source::new("test", &text)).unwrap().graph;
        let found = graph.nodes().filter(|(_, node)| node.symmetry.mirrors());
        found.map(|(_, node)| node.name.to_string()).collect()
    }

    #[test]
    fn a_gram_matrix_and_its_square_are_symmetric() {
        let nodes = r#"input row: f32[1, 4]
            gram = matmul(transpose(x, perm=[1, 0]), x)
            total = all_reduce(gram, op="sum", group=world)
            step = addmm(total, total, total, alpha=2)
            scaled = mul(step, 3)
            square = matmul(x, x)
            shifted = add(gram, row)
            biased = addmm(x, gram, gram)
            mixed = matmul(gram, total)
            input xs: f32[4, 4, 4]
            input norms: f32[4, 1, 1]
            grams = matmul(xs, transpose(xs, perm=[0, 2, 1]))
            normed = div(grams, norms)
            turned = transpose(grams, perm=[1, 0, 2])
            shuffled = matmul(xs, transpose(xs, perm=[2, 1, 0]))"#;
        assert_eq!(mirrored(nodes), ["gram", "total", "step", "scaled", "grams", "normed"]);
    }

    #[test]
    fn polynomials_in_one_matrix_commute_where_that_is_permitted() {
        let nodes = r#"a = matmul(transpose(x, perm=[1, 0]), x)
            index = iota(size=4)
            diagonal = eq(reshape(index, shape=[4, 1]), index)
            eye = cast(diagonal, dtype=f32)
            q = add(a, eye)
            unpermitted = matmul(q, a)
            product = addmm(a, q, unpermitted, mirror=true)
            other = matmul(x, transpose(x, perm=[1, 0]))
            strangers = matmul(a, other, mirror=true)
            squares = mul(a, a)
            by_elements = matmul(a, squares, mirror=true)
            lifted = add(a, 1)
            with_ones = matmul(a, lifted, mirror=true)
            total = all_reduce(a, op="sum", group=world)
            with_a_part = matmul(a, total, mirror=true)
            lopsided = addmm(x, a, q, mirror=true)"#;
        let wanted =
            ["a", "diagonal", "eye", "q", "product", "other", "squares", "lifted", "total"];
        assert_eq!(mirrored(nodes), wanted);
    }
}
