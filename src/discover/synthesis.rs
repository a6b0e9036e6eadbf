//! Finds right sides: enumerates terms on one example, and then fits their attributes to all.
//!
//! A right side uses each tensor of the left once. It may use the left's local operators, in any
//! arrangement, and may add any collective and shards.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::examples::{Example, Traffic};
use super::terms::{applications, apply, call, communicates, is_local, named_op, variables};
use super::vocabulary::{Vocabulary, distinct, kind};
use crate::cost::Cluster;
use crate::dsl::{Application, Bound, Head, Rule, Sort, Term, nameable};
use crate::ir::{Attr, Class, Graph, NodeId, Op, Operator, Rebuild};

/// Bounds the work on one example.
const MAX_TERMS: usize = 4000;

/// A term that is well typed on the example.
#[derive(Clone)]
struct Form {
    term: Term,
    node: NodeId,
    uses: Uses,
}

/// What a term has spent of what a right side may use.
#[derive(Clone, Copy, Default)]
struct Uses {
    /// A bit for each tensor variable, and one for each local operator of the left side.
    tensors: u8,
    locals: u8,
    collectives: usize,
    shards: usize,
    /// Whether it holds a collective of the left side as it stands.
    keeps: bool,
}

impl Uses {
    /// Tensors keep their order, so that no commuted copy of a term is made.
    fn and(self, later: Self) -> Option<Self> {
        let is_in_order = self.tensors.trailing_zeros() < later.tensors.trailing_zeros();
        let is_apart = self.tensors & later.tensors == 0 && self.locals & later.locals == 0;
        (is_in_order && is_apart).then_some(Self {
            tensors: self.tensors | later.tensors,
            locals: self.locals | later.locals,
            collectives: self.collectives + later.collectives,
            shards: self.shards + later.shards,
            keeps: self.keeps || later.keeps,
        })
    }
}

struct Enumeration<'a> {
    example: &'a Example,
    vocabulary: &'a Vocabulary<'a>,
    /// The example's graph, with a node for each form.
    graph: Graph,
    forms: Vec<Form>,
    /// For each attribute, the terms that have a value on the example.
    values: FxHashMap<Arc<str>, Vec<(Term, Attr)>>,
}

/// The terms that equal the left side of `pattern` on `example`, the most promising first.
pub(super) fn right_sides(
    pattern: &Rule,
    vocabulary: &Vocabulary,
    example: &Example,
    cluster: &Cluster,
) -> Vec<Term> {
    let left = &example.instance.graph;
    let (forms, values) = Default::default();
    let mut search = Enumeration { example, vocabulary, graph: left.clone(), forms, values };
    search.enumerate(pattern);

    let Enumeration { graph, forms, .. } = search;
    let (wanted, before) = (&left[left.outputs[0]].ty, Traffic::of(left, cluster));
    let count = variables(pattern, Sort::Tensor).len();
    // An operator that can be left out does nothing on this example, unless a constant cancels it.
    let needed = applications(&pattern.left[0]).into_iter().filter(|call| {
        is_local(call) && !call.operands.iter().any(|x| matches!(x, Term::Function(..)))
    });
    let (needed, mut found) = (needed.collect_vec(), vec![]);
    for Form { term, node, uses } in forms {
        if uses.tensors.count_ones() as usize != count || graph[node].ty != *wanted {
            continue;
        }
        let calls = applications(&term);
        if !needed.iter().all(|local| calls.iter().any(|call| call.head == local.head)) {
            continue;
        }
        let mut alone = Rebuild::new(&graph);
        alone.new.outputs = vec![alone.value(node)];
        let (right, after) = (&alone.new, Traffic::of(&alone.new, cluster));
        let is_other = !is_same(&graph, node, left.outputs[0]);
        let is_lean = after.collectives <= before.collectives || after.sent < before.sent;
        if is_other && is_lean && (!uses.keeps || after < before) && example.is_computed_by(right) {
            // A step that leaves the collectives alone holds whatever they compute.
            found.push(((!uses.keeps, after), term));
        }
    }
    found.into_iter().sorted_by_key(|(order, _)| *order).map(|(_, term)| term).collect()
}

fn is_same(graph: &Graph, a: NodeId, b: NodeId) -> bool {
    let (a, b) = (&graph[a], &graph[b]);
    let mut operands = a.operands.iter().zip(&b.operands);
    a.operator == b.operator && operands.all(|(&a, &b)| is_same(graph, a, b))
}

impl Enumeration<'_> {
    fn enumerate(&mut self, pattern: &Rule) {
        let calls = applications(&pattern.left[0]);
        let locals = calls.iter().copied().filter(|call| is_local(call)).collect_vec();
        let (tensors, groups) = (variables(pattern, Sort::Tensor), variables(pattern, Sort::Group));
        self.add_leaves(&tensors, &calls);
        let movers = nameable().filter(|&op| op.is(Class::Collective) || op == Op::Shard);
        let movers = movers.filter(|op| op.info().arity.allows(1)).map(mover).collect_vec();

        // Each form is combined with itself and the earlier ones, so each new term is made once.
        let mut next = 0;
        while let Some(form) = self.forms.get(next).cloned().filter(|_| next < MAX_TERMS) {
            next += 1;
            for mover in movers.iter().filter(|_| !form.uses.keeps) {
                let mut uses = form.uses;
                *(if communicates(mover) { &mut uses.collectives } else { &mut uses.shards }) += 1;
                // A shard cuts an operand to fit the others, or else gives the result.
                let is_placed = match locals.is_empty() {
                    true => uses.collectives + uses.shards <= calls.len(),
                    false => communicates(mover) || form.term.application().is_none(),
                };
                if is_placed && uses.collectives <= groups.len() {
                    self.add(mover, &[next - 1], uses);
                }
            }
            for (index, local) in locals.iter().enumerate() {
                let is_free = |uses: Uses, index: usize| uses.locals & 1 << index == 0;
                let is_open = |uses: Uses| is_free(uses, index) && uses.collectives <= groups.len();
                for (operands, uses) in self.tuples(next - 1, local.operands.len(), is_open) {
                    // Of two equal operators, the first is used first.
                    let mut twins = (0..index).filter(|&other| locals[other].head == local.head);
                    if !twins.any(|twin| is_free(uses, twin)) {
                        self.add(
                            local,
                            &operands,
                            Uses { locals: uses.locals | 1 << index, ..uses },
                        );
                    }
                }
            }
            if locals.is_empty() && form.uses.collectives + form.uses.locals as usize == 0 {
                self.add_multiples(&form, &groups[0]);
            }
        }
    }

    fn add_leaves(&mut self, tensors: &[Term], calls: &[&Application]) {
        let (example, mut kept) = (&self.example.instance, vec![]);
        for (index, term) in tensors.iter().enumerate() {
            let Some(Bound::Tensor(node)) = example.found.bound[term.slots()[0]] else { continue };
            let uses = Uses { tensors: 1 << index, ..Uses::default() };
            self.forms.push(Form { term: term.clone(), node, uses });
            let sender = calls.iter().find(|x| communicates(x) && x.operands[0] == *term);
            let sent = example.graph.collectives().find(|(_, x)| x.operands[0] == node);
            if let Some((&sender, (node, _))) = sender.zip(sent).filter(|_| calls.len() > 3) {
                let uses = Uses { keeps: true, ..uses };
                kept.push(Form { term: Term::Apply(sender.clone()), node, uses });
            }
        }
        self.forms.extend(kept);
    }

    /// What a reduction makes of equal values.
    fn add_multiples(&mut self, form: &Form, group: &Term) {
        let ranks = call("ranks", [group]);
        let value = self.example.instance.value(&ranks);
        let Some(count) = value.and_then(|count| self.graph.add_literal(count).ok()) else {
            return;
        };
        for op in [Op::Mul, Op::Pow] {
            if let Ok(node) = self.graph.add("", op, &[form.node, count], &[]) {
                let (term, uses) = (apply(op, &[&form.term, &ranks], &[]), form.uses);
                self.forms.push(Form { term, node, uses: Uses { locals: 1, ..uses } });
            }
        }
    }

    /// The lists of `arity` forms, up to the `last` and with it, whose joint uses `are_open`.
    fn tuples(
        &self,
        last: usize,
        arity: usize,
        are_open: impl Fn(Uses) -> bool,
    ) -> Vec<(Vec<usize>, Uses)> {
        if !are_open(self.forms[last].uses) {
            return vec![];
        }
        let earlier = (0..last).filter(|&index| are_open(self.forms[index].uses)).collect_vec();
        let (last, mut all) = ([last], vec![]);
        for place in 0..arity {
            let choices = |at| if at == place { last.iter() } else { earlier.iter() };
            let mut lists = choices(0).map(|&i| (vec![i], self.forms[i].uses)).collect_vec();
            for at in 1..arity {
                let longer =
                    lists.iter().cartesian_product(choices(at)).filter_map(|(list, &i)| {
                        let uses = list.1.and(self.forms[i].uses).filter(|&uses| are_open(uses))?;
                        Some(([&list.0[..], &[i]].concat(), uses))
                    });
                lists = longer.collect();
            }
            all.extend(lists);
        }
        all
    }

    /// Adds the operator of `model` on `operands`, with each choice of attributes that fits.
    fn add(&mut self, model: &Application, operands: &[usize], uses: Uses) {
        let (op, implicit) = match (&model.head, &self.example.instance.found.bound) {
            (Head::Variable(slot), bound) if let Some(Bound::Operator(matched)) = &bound[*slot] => {
                (matched.op(), matched.named_attrs().map(|(n, x)| (n, x.clone())).collect())
            }
            (Head::Op(op), _) => (*op, vec![]),
            (Head::Variable(_) | Head::Declared(_), _) => return,
        };
        let nodes = operands.iter().map(|&index| self.forms[index].node).collect_vec();
        let (ndim, mut made) = (self.graph[nodes[0]].ty.shape().len(), vec![]);
        let choices = model.attrs.iter().map(|(name, _)| self.choices(name, ndim)).collect_vec();
        for choice in choices.iter().multi_cartesian_product() {
            let names = model.attrs.iter().map(|(name, _)| name);
            let attrs = names.clone().zip(&choice).map(|(name, (_, x))| (&**name, x.clone()));
            let attrs = attrs.chain(implicit.iter().cloned()).collect_vec();
            let types = nodes.iter().map(|&id| &self.graph[id].ty).collect_vec();
            let Ok((operator, ty)) = Operator::new(op, &attrs, &types) else { continue };
            if made.contains(&operator) {
                continue;
            }
            made.push(operator.clone());
            let term = Term::Apply(Application {
                head: model.head.clone(),
                operands: operands.iter().map(|&index| self.forms[index].term.clone()).collect(),
                attrs: names.cloned().zip(choice.iter().map(|(term, _)| term.clone())).collect(),
            });
            let node = self.graph.add_typed("", operator, nodes.clone(), ty);
            self.forms.push(Form { term, node, uses });
        }
    }

    /// The plainest term for each value that the attribute can have, on an operand of `ndim`.
    fn choices(&mut self, name: &Arc<str>, ndim: usize) -> Vec<(Term, Attr)> {
        let values = self.values.entry(name.clone()).or_insert_with(|| {
            let with_value = |term| self.example.instance.value(&term).map(|value| (term, value));
            let values = self.vocabulary.values(name).into_iter().filter_map(with_value);
            distinct(values, |(_, value)| value.clone())
        });
        let (kind, values) = (kind(name), values.iter().cloned());
        distinct(values, |(_, value)| kind.canonical(name, value.clone(), ndim, None).ok())
    }
}

/// A model of `op` that names the attributes which decide its result.
fn mover(op: Op) -> Application {
    let attrs = op.info().attrs.iter().filter(|spec| spec.name != "shots");
    let attrs = attrs.map(|spec| (spec.name.into(), Term::Constant(Attr::None)));
    Application { head: Head::Op(op), operands: vec![], attrs: attrs.collect() }
}

/// `rule`, which holds on `probe`, with the attributes that make it hold on the most `examples`.
pub(super) fn generalize(
    mut rule: Rule,
    vocabulary: &Vocabulary,
    probe: &Example,
    examples: &[Example],
) -> Rule {
    let score = |rule: &Rule| examples.iter().filter(|x| x.verdict(rule) == Some(true)).count();
    let mut best = score(&rule);
    loop {
        let others = neighbours(&rule.right[0], vocabulary).into_iter();
        let others = others.map(|right| Rule { right: vec![right], ..rule.clone() });
        let mut scored = others.filter(|x| probe.verdict(x) == Some(true)).map(|x| (score(&x), x));
        match scored.find(|(score, _)| *score > best) {
            Some(better) => (best, rule) = better,
            None => return rule,
        }
    }
}

/// The terms that differ from `term` in one attribute, or in sparing a broadcast operand its shard.
fn neighbours(term: &Term, vocabulary: &Vocabulary) -> Vec<Term> {
    let Term::Apply(own) = term else { return vec![] };
    let mut all = vec![];
    for (index, (name, old)) in own.attrs.iter().enumerate() {
        for value in vocabulary.values(name).into_iter().filter(|value| value != old) {
            let mut new = own.clone();
            new.attrs[index].1 = value;
            all.push(Term::Apply(new));
        }
    }
    for (index, operand) in own.operands.iter().enumerate() {
        let is_cut = |x: &&Application| named_op(x) == Some(Op::Shard);
        let shards = neighbours(operand, vocabulary).into_iter();
        let spared = |cut: &Term| {
            let shard = cut.application().filter(is_cut)?;
            let (whole, dim) = (&shard.operands[0], shard.attr("dim")?);
            Some(Term::If([call("broadcasts", [whole, dim]), whole.clone(), cut.clone()].into()))
        };
        let changed = match operand {
            Term::If(parts) => {
                neighbours(&parts[2], vocabulary).iter().filter_map(spared).collect()
            }
            _ => shards.chain(spared(operand)).collect_vec(),
        };
        for value in changed {
            let mut new = own.clone();
            new.operands[index] = value;
            all.push(Term::Apply(new));
        }
    }
    all
}
