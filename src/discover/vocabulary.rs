//! The attributes and the guards that a candidate can have. They are the language's functions,
//! applied to the variables of its left side by their sorts.

use itertools::{Itertools, iproduct};

use super::terms::{applications, call, communicates, constant, is_local, named_op, variables};
use crate::dsl::{Application, Head, Rule, Sort, Term};
use crate::ir::{Attr, AttrKind, Class, Op, ReduceOp};

/// A condition that a guard can ask for.
pub(super) struct Condition {
    pub term: Term,
    /// Whether the right side may be another where it holds. Others only allow or forbid one.
    pub splits_cases: bool,
}

impl Condition {
    pub fn asks_ranks_to_agree(&self) -> bool {
        matches!(&self.term, Term::Function(f, _) if ["replicated", "uniform"].contains(&f.name))
    }
}

/// An attribute of a left side.
struct Written<'a> {
    name: &'a str,
    kind: AttrKind,
    term: &'a Term,
    owner: &'a Application,
}

impl Written<'_> {
    /// This dimension, counted from the end. That survives broadcasting.
    fn counted_back(&self) -> Term {
        let operand = &self.owner.operands[0];
        call("-", [self.term, &call("ndim", [operand])])
    }
}

pub(super) struct Vocabulary<'a> {
    pattern: &'a Rule,
    written: Vec<Written<'a>>,
    groups: Vec<Term>,
}

impl<'a> Vocabulary<'a> {
    pub fn of(pattern: &'a Rule) -> Self {
        let calls = applications(&pattern.left[0]);
        let written = calls.iter().rev().flat_map(|&owner| {
            owner.attrs.iter().map(move |(name, term)| Written {
                name,
                kind: kind(name),
                term,
                owner,
            })
        });
        Self {
            pattern,
            written: distinct(written, |x| x.term),
            groups: variables(pattern, Sort::Group),
        }
    }

    fn has(&self, is_wanted: fn(Op) -> bool) -> bool {
        applications(&self.pattern.left[0]).into_iter().filter_map(named_op).any(is_wanted)
    }

    fn of_kind(&self, kind: AttrKind) -> impl Iterator<Item = &Written<'a>> + Clone {
        self.written.iter().filter(move |written| written.kind == kind)
    }

    fn named(&self, name: &str) -> Vec<&Written<'a>> {
        self.written.iter().filter(|written| written.name == name).collect()
    }

    /// What the attribute `name` of a right side can be, the plainest first.
    pub fn values(&self, name: &str) -> Vec<Term> {
        let own = self.named(name).into_iter().map(|written| written.term.clone());
        let computed = match kind(name) {
            AttrKind::Dim => self.dims(),
            AttrKind::Group => self.joint_groups(),
            AttrKind::ReduceOp if self.computes() => self.reductions(),
            AttrKind::Sizes => return self.sizes(),
            AttrKind::Ints if name == "shape" => self.shapes(),
            _ => vec![],
        };
        distinct(own.chain(computed), Term::clone)
    }

    fn dims(&self) -> Vec<Term> {
        let dims = self.of_kind(AttrKind::Dim);
        let mut all = dims.clone().map(|dim| dim.term.clone()).collect_vec();
        all.extend(dims.clone().map(Written::counted_back));
        all.extend(
            [-1i64, -2].map(constant).into_iter().filter(|_| self.has(Op::multiplies_matrices)),
        );
        all.extend(self.has(Op::takes_indices).then(|| constant(0i64)));
        for (dim, perm) in iproduct!(dims.clone(), self.named("perm")) {
            all.extend([call("index", [perm.term, dim.term]), call("[]", [perm.term, dim.term])]);
        }
        all.extend(dims.filter_map(|dim| self.aligned(dim)));
        all
    }

    /// The dimension that `dim` becomes on the other side of a reshape.
    fn aligned(&self, dim: &Written) -> Option<Term> {
        let reshape =
            self.named("shape").pop().filter(|x| named_op(x.owner) == Some(Op::Reshape))?;
        let (operand, root) = (&reshape.owner.operands[0], &self.pattern.left[0]);
        Some(match root.application() == Some(reshape.owner) {
            true => call("aligned_dim", [operand, dim.term, reshape.term]),
            false => {
                call("aligned_dim", [&dim.owner.operands[0], dim.term, &call("shape", [operand])])
            }
        })
    }

    /// The dimension of the new `shape` that the collective's `dim` ends up as, and the sizes that
    /// it can have before the collective.
    fn resized(&self, shape: &Written, dim: &Written) -> (Term, [Term; 4]) {
        let at = self.aligned(dim).unwrap_or_else(|| dim.counted_back());
        let (after, ranks) = (call("[]", [shape.term, &at]), call("ranks", [&self.groups[0]]));
        let before = call("size", [&dim.owner.operands[0], dim.term]);
        let whole = call("size", [&Term::Apply(dim.owner.clone()), dim.term]);
        let share = call("/", [&call("*", [&after, &before]), &whole]);
        (at, [before, call("/", [&after, &ranks]), call("*", [&after, &ranks]), share])
    }

    fn shapes(&self) -> Vec<Term> {
        let mut all = vec![call("shape", [&self.pattern.left[0]])];
        for shape in self.named("shape") {
            let start = vec![shape.term.clone()];
            all.extend(self.of_kind(AttrKind::Dim).fold(start, |shapes, dim| {
                let (at, sizes) = self.resized(shape, dim);
                iproduct!(&shapes, &sizes).map(|(old, n)| call("replaced", [old, &at, n])).collect()
            }));
        }
        all
    }

    fn sizes(&self) -> Vec<Term> {
        let own = self.named("sizes");
        let mut all = own.iter().map(|sizes| sizes.term.clone()).collect_vec();
        all.push(Term::Constant(Attr::None));
        for (shape, dim) in iproduct!(self.named("shape"), self.named("dim")) {
            let [.., share] = self.resized(shape, dim).1;
            all.extend((!own.is_empty()).then_some(share));
        }
        all
    }

    fn joint_groups(&self) -> Vec<Term> {
        let pairs = self.groups.iter().permutations(2).map(|pair| [pair[0], pair[1]]);
        let joint = |pair| {
            let nested = call("nested", pair);
            [call("ascending", [&nested]), nested, call("across", pair)]
        };
        pairs.flat_map(joint).collect()
    }

    fn reductions(&self) -> Vec<Term> {
        let is_reduction = |slot: &usize| {
            self.pattern.variables[*slot].members.iter().all(|op| op.is(Class::Reduction))
        };
        let heads = applications(&self.pattern.left[0]).into_iter().filter_map(|x| match x.head {
            Head::Variable(slot) => Some(slot),
            Head::Op(_) | Head::Declared(_) => None,
        });
        let combiners = heads.filter(is_reduction).map(|f| call("combiner", [&Term::Variable(f)]));
        ReduceOp::NAMES.iter().map(|&name| constant(name)).chain(combiners).collect()
    }

    /// Every condition that a guard can be.
    pub fn conditions(&self) -> Vec<Condition> {
        let (mut cases, mut others) = (self.of_attributes(), vec![]);
        let tensors = variables(self.pattern, Sort::Tensor);
        let (zero, dtype) = (constant(0i64), call("dtype", [&tensors[0]]));
        // Below a collective not all operands are replicated, and it matters which are.
        let is_sent = self.pattern.left[0].application().is_some_and(communicates);
        let replicated = iproduct!(&tensors, &self.groups).map(|(x, g)| call("replicated", [x, g]));
        let is_choice = is_sent && tensors.len() > 1;
        if is_choice { &mut cases } else { &mut others }.extend(replicated);
        for y in tensors.iter().filter(|x| tensors.len() > 1 && !self.is_sent(x)) {
            let value = call("value", [y]);
            cases.extend([call("==", [&call("ndim", [y]), &zero]), call("==", [&value, &zero])]);
            others.extend([call(">", [&value, &zero]), call("<", [&value, &zero])]);
            let dims = self.of_kind(AttrKind::Dim);
            others.extend(dims.map(|dim| call("broadcasts", [y, &dim.counted_back()])));
        }
        for (x, y) in tensors.iter().tuple_combinations() {
            let of_both = |relation, f| call(relation, [&call(f, [x]), &call(f, [y])]);
            others.extend([of_both("==", "shape"), of_both("==", "ndim")]);
        }
        let even = Term::Constant(Attr::None);
        others.extend(self.named("sizes").iter().map(|sizes| call("==", [sizes.term, &even])));
        let is_float = call("is_float", [&dtype]);
        others.extend([call("not", [&is_float]), is_float]);
        for target in self.of_kind(AttrKind::DType) {
            cases.push(call("holds", [target.term, &dtype]));
            others.push(call("is_float", [target.term]));
        }
        for written in &self.written {
            if matches!(written.kind, AttrKind::Int | AttrKind::Ints | AttrKind::Number) {
                others.extend(self.groups.iter().map(|g| call("uniform", [written.term, g])));
            }
        }
        let tagged = |terms: Vec<Term>, splits_cases| {
            terms.into_iter().map(move |term| Condition { term, splits_cases })
        };
        tagged(cases, true).chain(tagged(others, false)).collect()
    }

    /// The conditions that compare attributes with each other, or with constants.
    fn of_attributes(&self) -> Vec<Term> {
        let mut all = vec![];
        for (a, b) in self.written.iter().tuple_combinations() {
            let are_dims = a.kind == AttrKind::Dim && b.kind == AttrKind::Dim;
            if are_dims || a.name == b.name && a.kind != AttrKind::Group {
                all.push(call("==", [b.term, a.term]));
            }
            all.extend(are_dims.then(|| call("!=", [a.term, b.term])));
        }
        for dim in self.of_kind(AttrKind::Dim) {
            for list in self.of_kind(AttrKind::Dims) {
                let inside = call("in", [dim.term, list.term]);
                all.extend([call("not", [&inside]), inside]);
            }
            for axis in
                [-1i64, -2].map(constant).iter().filter(|_| self.has(Op::multiplies_matrices))
            {
                all.extend(
                    ["==", "!="].map(|relation| call(relation, [&dim.counted_back(), axis])),
                );
            }
        }
        // Some collectives work on rows without naming a dimension.
        if !self.named("send").is_empty() {
            let zero = constant(0i64);
            all.extend(self.of_kind(AttrKind::Dim).map(|dim| call("!=", [dim.term, &zero])));
            let lists = self.of_kind(AttrKind::Dims);
            all.extend(lists.map(|list| call("not", [&call("in", [&zero, list.term])])));
        }
        if let Some(op) = self.of_kind(AttrKind::ReduceOp).next() {
            all.extend(ReduceOp::NAMES.iter().map(|&name| call("==", [op.term, &constant(name)])));
        }
        all.extend(self.named("value").iter().map(|v| call("==", [v.term, &constant(0i64)])));
        for pair in self.groups.iter().permutations(2) {
            all.push(call("uniform", [&call("position", [pair[0]]), pair[1]]));
            all.push(call("==", [&call("within", [pair[0], pair[1]]), pair[1]]));
        }
        if let [g, h] = &self.groups[..] {
            let spanned = |pair| call("ascending", [&call("nested", pair)]);
            all.push(call("==", [&spanned([g, h]), &spanned([h, g])]));
        }
        all
    }

    /// Conditions under which a collective has less to send before the operator below it.
    pub fn limits(&self) -> Vec<Term> {
        let Some(root) = self.pattern.left[0].application() else { return vec![] };
        let numel = |x: &Term| call("numel", [x]);
        let width = |x: &Term| call("width", [&call("dtype", [x])]);
        let bytes = |x: &Term| call("*", [&numel(x), &width(x)]);
        let measures: [&dyn Fn(&Term) -> Term; 3] = [&numel, &width, &bytes];
        let tensors = variables(self.pattern, Sort::Tensor);
        let smaller = iproduct!(measures, &tensors);
        smaller.map(|(of, x)| call("<", [&of(x), &of(&root.operands[0])])).collect()
    }

    /// Whether the left side has an operator that neither communicates nor shards.
    fn computes(&self) -> bool {
        applications(&self.pattern.left[0]).into_iter().any(is_local)
    }

    fn is_sent(&self, x: &Term) -> bool {
        let calls = applications(&self.pattern.left[0]);
        calls.iter().any(|call| communicates(call) && call.operands.contains(x))
    }
}

/// An attribute has the same kind in every operator that has it.
pub(super) fn kind(name: &str) -> AttrKind {
    let mut specs = Op::ALL.iter().flat_map(|op| op.info().attrs);
    specs.find(|spec| spec.name == name).expect("some operator has this attribute").kind
}

/// The first item with each key. Terms cannot be hashed, and there are few.
pub(super) fn distinct<T, K: PartialEq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<T> {
    let (mut keys, mut kept) = (vec![], vec![]);
    for item in items {
        let own = key(&item);
        if !keys.contains(&own) {
            keys.push(own);
            kept.push(item);
        }
    }
    kept
}
