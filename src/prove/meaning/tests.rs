//! Compares what the prover takes each operator to mean with the reference evaluator.
//!
//! A random graph is translated as a rule is, with a symbol for each size and attribute. Under the
//! graph's own values, every fact must then hold, and every element must be the evaluator's.

use std::collections::BTreeSet;
use std::path::Path;

use fastrand::Rng;
use itertools::{Itertools, iproduct};

use super::model::{MAX_AXES, Model, Number, Table};
use super::typing::Call;
use super::{Case, Choices, Claim, Halt, Index, Meant, Operand, TensorId, Value};
use crate::diagnostic::Source;
use crate::dsl::{Rule, RuleSet, nameable};
use crate::ir::{Arity, Attr, AttrKind, Class, Graph, NodeId, Op};
use crate::prove::term::{self, AXIS, Kind, MEMBER, RANK, Term};
use crate::prove::theory::Fact;
use crate::verify::{self, Data, Precision, evaluate, left_sides, random_inputs};

/// The prover gives these no meaning.
const UNCOVERED: [Op; 2] = [Op::AttentionBackward, Op::AllToAllVDev];

/// They make the index of the operator at `$` flat, loose or moved. Each `?` is a new variable.
const SURROUNDINGS: [&str; 5] = [
    "$",
    "reshape($, shape=?)",
    "maximum($, ?)",
    "transpose(expand($, shape=?), perm=?)",
    "all_gather(neg($), dim=?, group=?, sizes=?)",
];

struct Translation<'a> {
    case: Case<'a>,
    model: Model,
    graph: &'a Graph,
    values: &'a [verify::Value],
    random: Rng,
}

impl Translation<'_> {
    /// The symbols from `first` on get these tables.
    fn define(&mut self, first: usize, tables: Vec<Table>) {
        self.model.symbols.extend((first..).zip(tables));
    }

    /// A variable that stands for `nodes`, or for the one node if `count` is `None`.
    fn variable(&mut self, nodes: &[NodeId], count: Option<Term>) -> Meant<TensorId> {
        let (first, id) = (self.case.theory.symbols.len(), self.case.variable(count));
        let values = nodes.iter().map(|node| self.values[node.0].clone()).collect_vec();
        let (ndim, dtype, shapes) = (values[0][0].shape.len(), values[0][0].dtype, values.clone());
        let size = move |rank: usize, axis: i128, member: usize| {
            let mut sizes = shapes[member % shapes.len()][rank].shape.iter().rev();
            Number::Whole(*sizes.nth(axis.try_into().unwrap()).unwrap_or(&1) as i128)
        };
        self.define(
            first,
            vec![Box::new(move |_, _, _| Number::Whole(ndim as i128)), Box::new(size)],
        );
        self.model.tensors.insert(first + 2, values);
        self.case.know_is_number(id, false)?;
        self.case.dtypes.restrict(self.case.tensors[id].dtype, |own| own == dtype).map(|()| id)
    }

    fn attr(&mut self, kind: AttrKind, attr: &Attr) -> Meant<Value> {
        let first = self.case.theory.symbols.len();
        let items = attr.as_list().unwrap_or_default().to_vec();
        let (len, own, listed) = (items.len() as i128, attr.clone(), items.clone());
        let length = Box::new(move |_, _, _| Number::Whole(len));
        let item = move |rank, at: i128| Number::of(&listed[at as usize], rank);
        match (kind, attr) {
            (AttrKind::Group, Attr::Group(group)) => {
                let value = self.case.any_attr(kind, "")?;
                self.model.groups.insert(value.group()?, group.clone());
                return Ok(value);
            }
            (_, Attr::Int(_) | Attr::Real(_) | Attr::List(_)) if self.random.bool() => {
                if let Ok(constant) = self.case.constant(attr) {
                    return Ok(constant);
                }
            }
            (_, Attr::Int(_) | Attr::Real(_) | Attr::List(_)) => {}
            _ => return self.case.constant(attr),
        }
        let kind = if kind == AttrKind::Sizes { AttrKind::Int } else { kind };
        let value = self.case.any_attr(kind, "")?;
        match kind {
            AttrKind::Dims => {
                let has = move |_, dim: i128, _| {
                    Number::Whole(items.contains(&(dim as i64).into()).into())
                };
                self.define(
                    first,
                    vec![Box::new(has), Box::new(move |rank, at, _| item(rank, at)), length],
                );
            }
            AttrKind::Permutation => {
                let perm = (0..len).map(|at| item(0, at).real() as usize).collect();
                self.model.permutations.insert(first + 1, perm);
                self.define(first, vec![length]);
            }
            AttrKind::Ints => {
                let size = move |rank, axis, _| {
                    if axis < len { item(rank, len - 1 - axis) } else { Number::Whole(1) }
                };
                self.define(first, vec![length, Box::new(size)]);
            }
            _ => self.define(first, vec![Box::new(move |rank, _, _| Number::of(&own, rank))]),
        }
        Ok(value)
    }

    fn tensor(&mut self, id: NodeId) -> Meant<TensorId> {
        let (node, result) = match &self.graph[id] {
            get if get.op() == Op::Get => {
                (&self.graph[get.operands[0]], get.operator.index().as_const().unwrap() as usize)
            }
            node => (node, 0),
        };
        let operands = match node.op() {
            Op::Input => return self.variable(&[id], None),
            Op::Literal => {
                let value = self.attr(AttrKind::Number, node.operator.value())?;
                return self.case.operand(&value);
            }
            Op::Concat | Op::ByRank if self.random.bool() => {
                let (first, count) = (self.case.theory.symbols.len(), node.operands.len() as i128);
                self.define(first, vec![Box::new(move |_, _, _| Number::Whole(count))]);
                let count = Some(self.case.natural());
                vec![Operand { tensor: self.variable(&node.operands, count)?, count }]
            }
            _ => node.operands.iter().map(|&x| self.tensor(x).map(Operand::from)).try_collect()?,
        };
        let ndim = operands.first().map_or(term::ZERO, |x| self.case.tensors[x.tensor].shape.len);
        let mut attrs = vec![];
        for (spec, attr) in node.op().info().attrs.iter().zip(node.operator.attrs()) {
            let value = self.attr(spec.kind, attr)?;
            attrs.push(self.case.canonical(spec.kind, value, ndim)?);
        }
        if let [.., Value::Group(group), Value::Number(sizes)] = attrs[..]
            && node.operator.attrs().len() == 3
            && matches!(node.op(), Op::Shard | Op::AllGather)
        {
            self.case.assert(Claim::Uniform(vec![sizes], group), false)?;
        }
        if node.op() == Op::Attention {
            let call = Call { op: node.op(), attrs: &attrs };
            return Ok(self.case.attention(call, &operands)?[result]);
        }
        self.case.apply(&[node.op()], None, &attrs, &operands)
    }

    fn check_elements(&mut self, tensor: TensorId, expected: &verify::Value) -> Meant<()> {
        for (rank, x) in expected.iter().enumerate() {
            let (rank, own) = (Term::number(rank as i128), self.case.tensors[tensor].clone());
            let (shape, ndim) = (own.shape.on(rank), self.model.whole(own.shape.len));
            let sizes =
                (0..MAX_AXES).map(|axis| self.model.whole(shape.at_axis(Term::number(axis))));
            let expected_sizes = x.shape.iter().rev().map(|&size| size as i128);
            let expected_sizes = expected_sizes.pad_using(MAX_AXES as usize, |_| 1).collect_vec();
            assert_eq!(
                (ndim, sizes.collect_vec()),
                (x.shape.len() as i128, expected_sizes.clone())
            );
            assert_eq!(self.case.dtypes.options(own.dtype), [x.dtype]);
            for position in
                (0..3).filter_map(|_| self.random.choice(0..x.cells.len())).collect_vec()
            {
                let (vector, mut rest) = (Term::variable(), position as i128);
                let digits = expected_sizes.iter().map(|size| (rest % size, rest /= size).0);
                self.model.vectors.insert(vector, digits.collect());
                let flat = Index::from_flat(Term::number(position as i128), &shape);
                for index in [Index::of_vector(vector), flat] {
                    let element = self.case.stored_element(tensor, rank, index)?;
                    let (got, wanted) =
                        (self.model.value(element), Number::in_cell(x.cells[position], x.dtype));
                    let is_near =
                        (got.real() - wanted.real()).abs() <= 1e-9 * (1.0 + wanted.real().abs());
                    assert!(
                        got == wanted || (x.dtype.is_float() && is_near),
                        "{got:?} is not {wanted:?}"
                    );
                }
            }
        }
        Ok(())
    }

    fn check_facts(&mut self) {
        let symbols = self.case.theory.symbols.iter().enumerate();
        let uniform = symbols.flat_map(|(id, symbol)| {
            symbol.uniform.iter().map(move |&(group, except)| {
                let member = symbol.members.map_or(term::ZERO, |_| MEMBER);
                let value = Term::new(Kind::Symbol(id), [RANK, AXIS, member]);
                Fact::Uniform(
                    except.map_or(term::ZERO, |x| AXIS.equals(x)).select(term::ZERO, value),
                    group,
                )
            })
        });
        let members = self.model.tensors.values().map(Vec::len).max().unwrap_or(1) as i128;
        for fact in uniform.chain(self.case.theory.facts.iter().copied()) {
            let fact = match fact {
                Fact::Holds(fact) => fact,
                Fact::Uniform(x, group) => {
                    x.equals(x.with(RANK, Term::peer(group, RANK, term::ZERO)))
                }
            };
            let count = |variable, count| if fact.mentions(variable) { count } else { 1 };
            let world = self.graph.world_size() as i128;
            for site in iproduct!(
                0..count(RANK, world),
                0..count(AXIS, MAX_AXES),
                0..count(MEMBER, members)
            ) {
                let [rank, axis, member] = <[_; 3]>::from(site).map(Term::number);
                let instance = fact.with_all(&[(RANK, rank), (AXIS, axis), (MEMBER, member)]);
                assert!(self.model.holds(instance), "a fact fails");
            }
        }
    }
}

/// Returns whether the graph could be compared.
fn compare(rule: &Rule, graph: &Graph, seed: u64) -> bool {
    let (mut graph, root, mut random) = (graph.clone(), graph.outputs[0], Rng::with_seed(seed));
    // A node with several results has no value of its own.
    graph.outputs =
        graph.nodes().map(|(id, node)| if node.op().results() > 1 { root } else { id }).collect();
    let data = [Data::Positive, Data::Whole, Data::Signed][seed as usize % 3];
    let inputs = random_inputs(&graph, data, &mut random);
    let Ok(values) = inputs.and_then(|inputs| evaluate(&graph, &inputs, Precision::Wide)) else {
        return false;
    };
    if !values.iter().flatten().flat_map(|x| x.numbers()).all(|x| x.abs() < 1e100) {
        return false;
    }
    term::allow_work(u64::MAX);
    term::start_afresh();
    let case = Case::new(rule, Choices::default(), false, &[]);
    let mut translation =
        Translation { case, model: Model::default(), graph: &graph, values: &values, random };
    let checked = translation
        .tensor(root)
        .and_then(|tensor| translation.check_elements(tensor, &values[root.0]));
    assert!(!matches!(checked, Err(Halt::Impossible)), "a graph is taken to be ill typed");
    checked.map(|()| translation.check_facts()).is_ok()
}

/// A rule for each operator in each of the surroundings, which applies wherever its left side fits.
fn sweep() -> String {
    let patterns = nameable().filter(|op| !UNCOVERED.contains(op)).flat_map(|op| {
        let operands = match op.info().arity {
            Arity::Exactly(count) => vec!["?".to_owned(); count],
            Arity::AtLeast(least) => {
                [vec!["?".to_owned(); least - 1], vec!["?...".to_owned()]].concat()
            }
        };
        let attrs = op.info().attrs.iter().map(|spec| format!("{}=?", spec.name));
        let call = format!("{}({})", op.name(), operands.into_iter().chain(attrs).join(", "));
        let call = if op.results() > 1 { format!("{call}[?]") } else { call };
        // All pointwise operators treat an index alike.
        let is_like_others = op.is(Class::Pointwise) && op != Op::Add && op != Op::Where;
        let count = if is_like_others { 1 } else { SURROUNDINGS.len() };
        SURROUNDINGS[..count].iter().map(move |around| around.replace('$', &call))
    });
    let rules = patterns.enumerate().map(|(index, pattern)| {
        let names = (0..).map(|n| format!("_v{n}"));
        let parts = pattern.split('?').map(str::to_owned);
        let pattern: String = parts.interleave(names.take(pattern.matches('?').count())).collect();
        format!("rule r{index} {{ {pattern} => fence({pattern}) limit ranks(world) > 0 }}\n")
    });
    rules.collect()
}

#[test]
fn each_operator_means_what_the_evaluator_computes() {
    let (text, seeds) = (sweep(), crate::testing::mutants::seeds(0..3));
    let read = |_: &Path| Ok(Source::new("sweep", &*text));
    let set = RuleSet::load(&read, &["sweep".into()], false).unwrap();
    let (mut compared, mut count) = (BTreeSet::new(), 0);
    for rule in set.rules() {
        let graphs = left_sides(&set, rule, seeds.clone().count(), seeds.start);
        for (graph, seed) in graphs.iter().zip(seeds.clone()) {
            let outcome = std::panic::catch_unwind(|| compare(rule, graph, seed));
            if outcome.unwrap_or_else(|_| panic!("in {}", crate::format::text::print(graph, None)))
            {
                compared.extend(graph.nodes().map(|(_, node)| node.op()));
                count += 1;
            }
        }
    }
    println!("{count} graphs were compared");
    assert_eq!(nameable().filter(|op| !compared.contains(op)).collect_vec(), UNCOVERED);
}
