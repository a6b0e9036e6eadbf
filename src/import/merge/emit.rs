//! Makes the nodes of the merged graph, with tables where the ranks' numbers differ.

use std::sync::Arc;

use itertools::Itertools;

use super::Chunks;
use super::align::{Aligned, Form};
use super::likeness::{Tuple, members};
use super::world::{Guess, World};
use crate::diagnostic::{Diagnostic, Result};
use crate::import::trace::{Step, Trace, group_name};
use crate::ir::{Attr, Class, Graph, Group, Int, NodeId, Op, Type};

type Attrs = Vec<(&'static str, Attr)>;

pub(super) struct Emitter<'a> {
    pub traces: &'a [Trace],
    pub world: World<'a>,
    pub graph: Graph,
    /// The groups in which a rank may have picked its chunk, from the likeliest.
    axes: Vec<Group>,
    chunks: Chunks,
    /// Whether some node is as `chunks` says, and would otherwise be different.
    pub doubts_chunks: bool,
    guesses: Claims,
    pub assumptions: Claims,
}

/// What is said of nodes, and of which.
#[derive(Default)]
pub(super) struct Claims(Vec<(String, Vec<Arc<str>>)>);

impl Claims {
    pub fn add(&mut self, node: &Arc<str>, claim: String) {
        // A literal is no node of its own in the text.
        let node = node.strip_suffix("_literal").unwrap_or(node).into();
        match self.0.iter_mut().find(|(known, _)| *known == claim) {
            Some((_, nodes)) => nodes.push(node),
            None => self.0.push((claim, vec![node])),
        }
    }

    fn sentences(self) -> Vec<String> {
        let sentences = self.0.into_iter().map(|(claim, nodes)| {
            let others = match nodes.len() - 1 {
                0 => String::new(),
                1 => format!(" and `{}`", nodes[1]),
                count => format!(" and {count} other nodes"),
            };
            format!("in `{}`{others}, {claim}", nodes[0])
        });
        sentences.collect()
    }
}

impl<'a> Emitter<'a> {
    pub fn new(
        traces: &'a [Trace],
        mut world: World<'a>,
        matches: &[Tuple],
        chunks: Chunks,
    ) -> Self {
        let called =
            matches.iter().filter_map(|calls| world.partition(group_names(traces, calls)).ok());
        let called = called.collect_vec();
        let axes = called.into_iter().chain([Group::world(world.size())]).chain(world.mesh_axes());
        let axes = axes.unique().filter(|axis| axis.parts().len() < world.size()).collect();
        let graph = Graph::new(world.size());
        let (guesses, assumptions) = Default::default();
        Self { traces, graph, world, axes, chunks, doubts_chunks: false, guesses, assumptions }
    }

    /// The graph, with what was guessed and assumed of its nodes.
    pub fn finish(mut self) -> Graph {
        self.graph.guesses = self.guesses.sentences();
        self.graph.assumptions = self.assumptions.sentences();
        self.graph
    }

    /// `is_only_slice` says that the first operand is sliced just once.
    pub fn emit(
        &mut self,
        node: &Aligned,
        operands: &[NodeId],
        is_only_slice: bool,
    ) -> Result<NodeId> {
        let steps = if let Form::Operator(steps) = &node.form { steps } else { &node.values };
        let (index, id) = members(steps).next().expect("a node has a value on some rank");
        let (trace, step) = (&self.traces[index], &self.traces[index][id]);
        let added = match &node.form {
            Form::Operator(steps) => {
                self.operator(step, steps, &node.values, operands, is_only_slice)
            }
            Form::ByRank(picks) => self.by_rank(step, picks, operands),
        };
        let added = added.map_err(|why| {
            let error = Diagnostic::error(format!("the ranks do not fit together: {why}"));
            let error = error.note(format!("on rank {} this is {}", trace.rank, trace.place(id)));
            let help =
                "the ranks without a graph were inferred; give the graph of each that differs";
            if self.world.is_complete() { error } else { error.help(help) }
        })?;
        self.graph.set_source(added, step.source.clone());
        if let Form::Operator(steps) = &node.form {
            let original = self.original(steps);
            self.graph.set_original(added, original);
        }
        Ok(added)
    }

    fn by_rank(
        &mut self,
        step: &Step,
        picks: &[Option<usize>],
        operands: &[NodeId],
    ) -> Result<NodeId, String> {
        let pick =
            Int::per_rank(self.world.model.iter().map(|&trace| picks[trace].unwrap_or(0) as i64));
        let name: Arc<str> = format!("{}_by_rank", step.name).into();
        self.note(&name, Guess::Nearest, None);
        self.graph.add(&name, Op::ByRank, operands, &[("pick", pick.into())])
    }

    fn operator(
        &mut self,
        model: &'a Step,
        steps: &Tuple,
        values: &Tuple,
        operands: &[NodeId],
        is_only_slice: bool,
    ) -> Result<NodeId, String> {
        let each = self.traces.iter().zip(steps.iter().zip(values)).map(|(trace, ids)| match ids {
            (Some(step), _) => trace[*step].attrs.clone(),
            (None, Some(value)) => identity(model, &trace[*value].ty),
            (None, None) => model.attrs.clone(),
        });
        let mut each = each.collect_vec();
        if !model.inner_groups().is_empty() {
            self.resolve_inner_groups(model, steps, &mut each)?;
        }
        let group = match model.op.is(Class::Collective) {
            true => Some(self.world.partition(group_names(self.traces, steps))?),
            false => None,
        };
        let everywhere = values.iter().all(Option::is_some);
        if model.op == Op::Slice
            && everywhere
            && (is_only_slice || !each.iter().all_equal())
            && let Some(shard) = self.shard(model, &each, operands[0])
        {
            return Ok(shard);
        }
        let added = self.add(model, &each, group.as_ref(), operands).or_else(|why| {
            if everywhere {
                return Err(why);
            }
            let operands = self.padded_out(steps, values, operands)?;
            self.add(model, &each, group.as_ref(), &operands)
        })?;
        // A rank most often cuts along the group that it last used.
        if let Some(latest) = self.axes.iter().position(|axis| Some(axis) == group.as_ref()) {
            self.axes[..=latest].rotate_right(1);
        }
        Ok(added)
    }

    /// Puts the groups of an opaque call in the place of their names, in each trace's attributes.
    fn resolve_inner_groups(
        &mut self,
        model: &Step,
        steps: &Tuple,
        each: &mut [Vec<Attr>],
    ) -> Result<(), String> {
        let names =
            self.traces.iter().zip(steps).map(|(trace, id)| Some(trace[(*id)?].inner_groups()));
        let names = names.collect_vec();
        let groups = (0..model.inner_groups().len()).map(|index| {
            self.world.partition(names.iter().map(|own| Some(own.as_ref()?[index])).collect())
        });
        let groups: Vec<Group> = groups.try_collect()?;
        for attrs in each {
            let mut groups = groups.iter().cloned();
            attrs.iter_mut().for_each(|attr| *attr = with_groups(attr, &mut groups));
        }
        Ok(())
    }

    /// Adds the operator with each trace's attributes, continued along the first axis that fits.
    fn add(
        &mut self,
        model: &Step,
        each: &[Vec<Attr>],
        group: Option<&Group>,
        operands: &[NodeId],
    ) -> Result<NodeId, String> {
        if model.op == Op::AllToAllV
            && let Some(group) = group
            && each.iter().all(|attrs| splits_evenly(attrs))
        {
            let attrs = [
                ("split_dim", 0i64.into()),
                ("concat_dim", 0i64.into()),
                ("group", group.clone().into()),
            ];
            return self.graph.add(&model.name, Op::AllToAll, operands, &attrs);
        }
        let must_guess = !self.world.is_complete() && !each.iter().all_equal();
        for axis in if must_guess { self.axes.clone() } else { vec![] } {
            let (attrs, guess) = self.spread(model, each, group, Some(&axis));
            if guess == Guess::Linear
                && let Ok(id) = self.graph.add(&model.name, model.op, operands, &attrs)
            {
                self.note(&model.name, guess, Some(&axis));
                return Ok(id);
            }
        }
        let (attrs, guess) = self.spread(model, each, group, None);
        self.note(&model.name, guess, None);
        self.graph.add(&model.name, model.op, operands, &attrs)
    }

    fn spread(
        &self,
        model: &Step,
        each: &[Vec<Attr>],
        group: Option<&Group>,
        axis: Option<&Group>,
    ) -> (Attrs, Guess) {
        let mut guess = Guess::None;
        let attrs = model.op.info().attrs.iter().enumerate().map(|(index, spec)| {
            let column = each.iter().map(|attrs| &attrs[index]).collect_vec();
            let value = match group.filter(|_| spec.name == "group") {
                Some(group) => group.clone().into(),
                None => self.world.spread(&column, axis.filter(|_| !spec.is_size), &mut guess),
            };
            (spec.name, value)
        });
        (attrs.collect(), guess)
    }

    pub fn note(&mut self, node: &Arc<str>, guess: Guess, axis: Option<&Group>) {
        let guess = match (guess, axis) {
            _ if self.world.is_complete() => return,
            (Guess::None, _) => return,
            (Guess::Linear, Some(axis)) => {
                format!("each rank has a constant that is linear in {}", position_in(axis))
            }
            _ => "a rank without a graph is like the nearest lower rank that has one".to_owned(),
        };
        self.guesses.add(node, guess);
    }

    /// The operands, with zeros of a shape that fits on the ranks that do not need the result.
    fn padded_out(
        &mut self,
        steps: &Tuple,
        values: &Tuple,
        operands: &[NodeId],
    ) -> Result<Vec<NodeId>, String> {
        let (index, id) = members(steps).next().expect("a node has a value on some rank");
        let (trace, idle) =
            (&self.traces[index], self.world.model.iter().map(|&t| i64::from(values[t].is_none())));
        let pick = [("pick", Attr::from(Int::per_rank(idle)))];
        let padded = operands.iter().zip(&trace[id].operands).map(|(&operand, &own)| {
            let Type::Tensor(ty) = &trace[own].ty else { return Ok(operand) };
            let shape = ("shape", Attr::list(ty.shape.to_vec()));
            let zeros = self.graph.add(
                "",
                Op::Full,
                &[],
                &[("value", 0i64.into()), shape, ("dtype", ty.dtype.into())],
            )?;
            self.graph.add("", Op::ByRank, &[operand, zeros], &pick)
        });
        padded.collect()
    }

    /// A `shard`, if each trace's slice is the chunk at its rank's position in some group.
    fn shard(&mut self, model: &Step, each: &[Vec<Attr>], x: NodeId) -> Option<NodeId> {
        let numbers = |attrs: &Vec<Attr>| {
            attrs.iter().map(|a| a.as_int()?.as_const()).collect::<Option<Vec<_>>>()
        };
        let bounds = each.iter().map(|attrs| match *numbers(attrs)? {
            [_, start, end, 1] => Some((start, end)),
            _ => None,
        });
        let bounds: Vec<(i64, i64)> = bounds.collect::<Option<_>>()?;
        let dim = model.attrs[0].clone();
        let total = self.graph[x].ty.shape()[dim.as_int()?.as_const()? as usize].clone();
        let mut fitting = self.axes.iter().filter_map(|axis| {
            let sizes = match self.world.is_complete() {
                true => Int::per_rank(bounds.iter().map(|(start, end)| end - start)),
                false => chunk_sizes(&total, axis),
            };
            let starts = axis.offsets(&sizes);
            let own = |&rank: &usize| Some((starts.at(rank)?, starts.at(rank)? + sizes.at(rank)?));
            let fits = self.world.traced.iter().map(own).eq(bounds.iter().copied().map(Some));
            (fits && axis.total(&sizes).same_as(&total)).then(|| (axis.clone(), sizes))
        });
        let (axis, sizes) = fitting.next()?;
        let position = position_in(&axis);
        if self.world.traced.iter().map(|&rank| axis.position(rank)).all_equal() {
            self.doubts_chunks = true;
            if self.chunks == Chunks::Same {
                let remedy = "a second rank's graph or `--own-chunks` could show that it follows";
                self.guesses.add(
                    &model.name,
                    format!("all ranks take the same chunk; {remedy} {position}"),
                );
                return None;
            }
        }
        if !self.world.is_complete() {
            self.guesses.add(&model.name, format!("every rank takes the chunk at {position}"));
        }
        let attrs = [("dim", dim), ("group", axis.into()), ("sizes", sizes.into())];
        self.graph.add(&model.name, Op::Shard, &[x], &attrs).ok()
    }
}

fn group_names<'a>(traces: &'a [Trace], calls: &Tuple) -> Vec<Option<&'a str>> {
    traces.iter().zip(calls).map(|(trace, call)| trace[(*call)?].group()).collect()
}

/// `attr` with the next of `groups` for each group that it names.
fn with_groups(attr: &Attr, groups: &mut dyn Iterator<Item = Group>) -> Attr {
    let mut each = |items: &[Attr]| items.iter().map(|item| with_groups(item, groups)).collect();
    match attr {
        _ if group_name(attr).is_some() => groups.next().map_or(Attr::None, Attr::Group),
        Attr::List(items) => Attr::List(each(items)),
        Attr::Form(name, items) => Attr::Form(name.clone(), each(items)),
        Attr::Keyword(name, value) => {
            Attr::Keyword(name.clone(), with_groups(value, groups).into())
        }
        _ => attr.clone(),
    }
}

/// The attributes with which the operator of `model` leaves a value of type `ty` as it is.
fn identity(model: &Step, ty: &Type) -> Vec<Attr> {
    let dim = model.attr("dim").and_then(|dim| dim.as_int()?.as_const()).unwrap_or(0) as usize;
    let attrs = model.named_attrs().map(|(name, attr)| match name {
        "start" | "before" | "after" => 0i64.into(),
        "step" => 1i64.into(),
        "end" => ty.shape()[dim].clone().into(),
        "shape" => Attr::list(ty.shape().to_vec()),
        _ => attr.clone(),
    });
    attrs.collect()
}

fn splits_evenly(all_to_all_v: &[Attr]) -> bool {
    all_to_all_v.iter().filter_map(Attr::as_list).flatten().all_equal()
}

/// How `torch.chunk` divides `total` among the ranks of `axis`.
fn chunk_sizes(total: &Int, axis: &Group) -> Int {
    let piece = (&(total + axis.size()) - &Int::Const(1)).floor_div(axis.size());
    (total - &(&piece * &axis.positions())).smaller(&piece).larger(&Int::Const(0))
}

fn position_in(axis: &Group) -> String {
    match axis.parts() {
        _ if axis.is_world() => "its rank".to_owned(),
        parts => format!("its position in groups like {:?}", parts[0]),
    }
}
