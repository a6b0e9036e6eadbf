//! Lists the left sides that discovery examines. They follow from the operator table.

use std::sync::Arc;

use itertools::{Itertools, iproduct};

use super::spell::class;
use super::terms::{self, applications};
use crate::dsl::{BUILT_IN_CLASSES, Rule, nameable, shared_attrs};
use crate::ir::{Arity, AttrKind, Class, Op};

const TENSORS: [&str; 3] = ["x", "y", "z"];

/// These choose a kernel or a precision, so a pattern leaves them at their defaults.
const TUNING: [&str; 3] = ["shots", "mirror", "wide"];

/// The pointwise operators that can do the work of a reduction across ranks.
const JOINING: [Op; 4] = [Op::Add, Op::Sub, Op::Maximum, Op::Minimum];

/// Rules whose right sides are yet to be found, those with the fewest operators first.
pub(super) fn patterns() -> Vec<Arc<Rule>> {
    let is_collective = |op: &Op| op.is(Class::Collective) && op.info().arity.allows(1);
    let collectives = nameable().filter(is_collective).collect_vec();
    let movers = collectives.iter().copied().chain([Op::Shard]).collect_vec();

    let mut texts = Vec::from_iter(collectives.iter().map(|&c| Writer::default().alone(c)));
    // Two uneven exchanges are related by their tables, which no guard here can compare.
    let even = movers.iter().copied().filter(|&op| op != Op::AllToAllV);
    for (outer, inner, shares_group) in iproduct!(even.clone(), even, [true, false]) {
        texts.push(Writer::default().nested(outer, inner, shares_group));
    }
    for &mover in &movers {
        for local in locals(combines(mover)) {
            texts.push(Writer::default().above(mover, &local));
            for positions in local.sent_positions().into_iter().filter(|_| mover != Op::Shard) {
                texts.push(Writer::default().below(mover, &local, &positions));
            }
        }
    }
    for &collective in collectives.iter().filter(|&&op| combines(op)) {
        texts
            .extend([Op::Mul, Op::Div].map(|op| Writer::default().scaled(collective, op)).concat());
        for join in JOINING.map(|op| Local::member(op, &[], 2)) {
            texts.extend(Writer::default().in_a_chain(collective, &join));
            let views = locals(false).into_iter().filter(Local::only_moves_elements);
            texts.extend(views.map(|view| Writer::default().behind(collective, &join, &view)));
        }
    }
    let patterns = texts.iter().map(|text| terms::parse(text).expect("a pattern is well formed"));
    patterns.sorted_by_key(|pattern| size(pattern)).collect()
}

/// How many operators the left side of `rule` has.
pub(super) fn size(rule: &Rule) -> usize {
    applications(&rule.left[0]).len()
}

fn combines(op: Op) -> bool {
    op.info().attrs.iter().any(|spec| spec.kind == AttrKind::ReduceOp)
}

/// An operator that needs no communication, or a class of them.
struct Local {
    members: Vec<Op>,
    /// Whether a variable stands for it. Rules that differ only in its members can become one.
    is_variable: bool,
    attrs: Vec<&'static str>,
    arity: usize,
}

impl Local {
    fn named(op: Op) -> Self {
        let arity = if let Arity::Exactly(count) = op.info().arity { count } else { 2 };
        let attrs = op.info().attrs.iter().map(|spec| spec.name).collect();
        Self { members: vec![op], is_variable: false, attrs, arity }
    }

    fn member(op: Op, attrs: &[&'static str], arity: usize) -> Self {
        Self { members: vec![op], is_variable: true, attrs: attrs.to_vec(), arity }
    }

    /// Each choice of one or two operands that can come from a collective. Indices never do.
    fn sent_positions(&self) -> Vec<Vec<usize>> {
        let op = self.members[0];
        let is_data = |&at: &usize| !(op.takes_indices() && at == 1 || op == Op::Addmm && at == 0);
        let data = (0..self.arity).filter(is_data);
        data.clone().combinations(1).chain(data.combinations(2)).collect()
    }

    fn only_moves_elements(&self) -> bool {
        let op = self.members[0];
        op.is(Class::View) || op == Op::Pad || op.takes_indices() && self.arity == 2
    }
}

/// A collective that only moves elements treats the members of a class alike. One that combines
/// them does not, so it meets them `one_by_one`.
fn locals(one_by_one: bool) -> Vec<Local> {
    let mut locals = vec![];
    for (class, arity) in iproduct!(&BUILT_IN_CLASSES, 1..=2) {
        let members = class.members();
        let attrs = shared_attrs(&members).map(|spec| spec.name).collect_vec();
        let fitting = members.iter().copied().filter(|op| op.info().arity.allows(arity));
        let (plain, special): (Vec<_>, Vec<_>) =
            fitting.partition(|op| op.info().attrs.len() == attrs.len());
        if one_by_one {
            locals.extend(plain.into_iter().map(|op| Local::member(op, &attrs, arity)));
        } else if !plain.is_empty() {
            locals.push(Local { members, is_variable: true, attrs, arity });
        }
        locals.extend(special.into_iter().map(Local::named));
    }
    let is_other = |op: &Op| match op.info().class {
        None => !op.attends(),
        Some(Class::View) => ![Op::Shard, Op::Fence, Op::ByRank].contains(op),
        Some(Class::Pointwise) => op.info().arity.allows(3),
        Some(Class::Reduction | Class::Lanewise | Class::Generator | Class::Collective) => false,
    };
    locals.extend(nameable().filter(is_other).map(Local::named));
    locals
}

/// An operator with a variable for each attribute. Its uses share those variables.
#[derive(Clone)]
struct Call {
    head: String,
    attrs: Vec<String>,
}

impl Call {
    fn of<T: AsRef<str>>(&self, operands: impl IntoIterator<Item = T>) -> String {
        let operands = operands.into_iter().map(|operand| operand.as_ref().to_owned());
        format!("{}({})", self.head, operands.chain(self.attrs.iter().cloned()).format(", "))
    }
}

/// Writes the text of one pattern.
#[derive(Default)]
struct Writer {
    class: String,
    taken: Vec<String>,
}

impl Writer {
    /// `c(x)`
    fn alone(mut self, collective: Op) -> String {
        let left = self.mover(collective, "g").of(["x"]);
        self.finish(left)
    }

    /// `c(c(x))`
    fn nested(mut self, outer: Op, inner: Op, shares_group: bool) -> String {
        let inner = self.mover(inner, "g").of(["x"]);
        let left = self.mover(outer, if shares_group { "g" } else { "h" }).of([inner]);
        self.finish(left)
    }

    /// `c(f(x, y))`
    fn above(mut self, mover: Op, local: &Local) -> String {
        let left = self.mover(mover, "g").of([self.local(local).of(&TENSORS[..local.arity])]);
        self.finish(left)
    }

    /// `f(c(x), y)`, with the collective at each of `positions`.
    fn below(mut self, collective: Op, local: &Local, positions: &[usize]) -> String {
        let mut sent = self.mover(collective, "g");
        let mut operands = TENSORS[..local.arity].iter().map(|&x| x.to_owned()).collect_vec();
        for &position in positions {
            // The factors of a product meet along unlike dimensions.
            if position != positions[0] && local.members[0].multiplies_matrices() {
                sent = self.mover(collective, "g");
            }
            operands[position] = sent.of([&operands[position]]);
        }
        let left = self.local(local).of(operands);
        self.finish(left)
    }

    /// `f(c(x), ranks(g))` and `c(f(x, ranks(g)))`
    fn scaled(mut self, collective: Op, op: Op) -> Vec<String> {
        let (sent, scale) = (self.mover(collective, "g"), self.local(&Local::named(op)));
        let sides =
            [scale.of([&sent.of(["x"]), "ranks(g)"]), sent.of([scale.of(["x", "ranks(g)"])])];
        sides.map(|left| self.finish(left)).into()
    }

    /// `f(f(x, c(y)), c(z))`, in each order.
    fn in_a_chain(mut self, collective: Op, join: &Local) -> Vec<String> {
        let (sent, join) = (self.mover(collective, "g"), self.local(join));
        let [x, y, z] = TENSORS.map(|x| sent.of([x]));
        let sides = [
            join.of([&join.of(["x", &y]), &z]),
            join.of([&join.of([&x, "y"]), &z]),
            join.of([&x, &join.of(["y", &z])]),
            join.of([&x, &join.of([&y, "z"])]),
        ];
        sides.map(|left| self.finish(left)).into()
    }

    /// `f(view(c(x)), view(c(y)))`
    fn behind(mut self, collective: Op, join: &Local, view: &Local) -> String {
        let (sent, join) = (self.mover(collective, "g"), self.local(join));
        let (count, view) = (view.arity, self.local(view));
        let term = |x| view.of(&[&sent.of([x]), "z"][..count]);
        self.finish(join.of([term("x"), term("y")]))
    }

    fn finish(&self, left: String) -> String {
        format!("rule pattern{} {{ {left} => x }}", self.class)
    }

    fn mover(&mut self, op: Op, group: &str) -> Call {
        let attrs = op.info().attrs.iter().filter(|spec| !TUNING.contains(&spec.name));
        let attrs = attrs.map(|spec| match spec.kind {
            AttrKind::Group => format!("group={group}"),
            _ => self.attr(spec.name),
        });
        Call { head: op.name().to_owned(), attrs: attrs.collect() }
    }

    fn local(&mut self, local: &Local) -> Call {
        let mut head = class(&local.members);
        if local.is_variable {
            self.class = format!("(f: {})", std::mem::replace(&mut head, "f".to_owned()));
        }
        let attrs = local.attrs.iter().filter(|name| !TUNING.contains(name));
        Call { head, attrs: attrs.map(|name| self.attr(name)).collect() }
    }

    /// Gives the attribute a new variable, named as the packs would name it.
    fn attr(&mut self, name: &str) -> String {
        let usual: &[&str] = match name {
            "dim" | "split_dim" | "concat_dim" => &["d", "e", "i", "j"],
            "dims" => &["ds"],
            "dtype" => &["t"],
            "op" => &["o"],
            "perm" => &["p"],
            "shape" => &["new"],
            "sizes" => &["s"],
            "value" => &["v"],
            _ => &[name],
        };
        let mut names = usual.iter().map(|&name| name.to_owned());
        let free = names.find(|name| !self.taken.contains(name));
        let variable = free.unwrap_or_else(|| format!("{}2", usual[0]));
        self.taken.push(variable.clone());
        format!("{name}={variable}")
    }
}
