//! Extrapolates from the ranks that have a graph to all ranks. Knows nothing of operators.

use std::collections::HashMap;

use itertools::Itertools;

use crate::import::job::Job;
use crate::ir::{Attr, Group, Int, Real, TensorType, Type};

pub(super) struct World<'a> {
    pub job: &'a Job,
    /// The ranks that have a graph, in order.
    pub traced: Vec<usize>,
    /// Maps each rank to the trace that it copies: that of the nearest rank at or below it.
    pub model: Vec<usize>,
    /// For each rank, the job's groups that hold it.
    groups_of: Vec<Vec<&'a [usize]>>,
    partitions: HashMap<Vec<Option<&'a str>>, Group>,
}

/// Says how values were extrapolated to untraced ranks, from the safest way to the least safe.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Guess {
    None,
    Nearest,
    Linear,
}

impl<'a> World<'a> {
    pub fn new(job: &'a Job) -> Self {
        let traced = job.graphs.iter().map(|(rank, _)| *rank).collect_vec();
        let model =
            (0..job.world_size).map(|rank| traced.partition_point(|&t| t <= rank).max(1) - 1);
        let mut groups_of = vec![vec![]; job.world_size];
        for members in job.groups.values().chain(&job.unnamed_groups).unique() {
            members.iter().for_each(|&rank| groups_of[rank].push(members.as_slice()));
        }
        Self { job, model: model.collect(), traced, groups_of, partitions: HashMap::new() }
    }

    pub fn size(&self) -> usize {
        self.job.world_size
    }

    pub fn is_complete(&self) -> bool {
        self.job.has_all_graphs()
    }

    /// Builds a group from the process group that each trace names. Other ranks are singletons.
    pub fn partition(&mut self, names: Vec<Option<&'a str>>) -> Result<Group, String> {
        if let Some(known) = self.partitions.get(&names) {
            return Ok(known.clone());
        }
        let part = |trace: usize| names[trace].map(|name| self.job.groups[name].as_slice());
        let mut parts = Parts::new(self.size());
        for members in (0..names.len()).filter_map(part).unique() {
            parts.add(members.to_vec());
        }
        let is_traced = |rank: usize| self.traced[self.model[rank]] == rank;
        for rank in 0..self.size() {
            let Some(pattern) = part(self.model[rank]).filter(|_| !parts.covered[rank]) else {
                continue;
            };
            let usable =
                |members: &[usize]| parts.fits(members) && !members.iter().any(|&r| is_traced(r));
            let least = pattern.iter().min().unwrap_or(&0);
            let shifted = pattern.iter().map(|member| member - least + rank).collect_vec();
            let members = self.like(pattern, rank, usable).or(usable(&shifted).then_some(&shifted));
            let unknown = || format!("cannot tell which group rank {rank} calls; give its graph");
            let members = members.ok_or_else(unknown)?.to_vec();
            parts.add(members);
        }
        let group = Group::new(self.size(), parts.parts)?;
        self.partitions.insert(names, group.clone());
        Ok(group)
    }

    /// The ways in which the job's groups of one shape divide the world.
    pub fn mesh_axes(&self) -> Vec<Group> {
        let axis = |first: &&[usize]| {
            let mut parts = Parts::new(self.size());
            parts.add(first.to_vec());
            for rank in 0..self.size() {
                if !parts.covered[rank] {
                    let members = self.like(first, rank, |members| parts.fits(members))?;
                    parts.add(members.to_vec());
                }
            }
            Group::new(self.size(), parts.parts).ok()
        };
        self.groups_of[0].iter().filter_map(axis).collect()
    }

    /// Finds the group of `rank` with the stride of `pattern`, or else its only one of that size.
    fn like(
        &self,
        pattern: &[usize],
        rank: usize,
        usable: impl Fn(&[usize]) -> bool,
    ) -> Option<&[usize]> {
        let gaps = |ranks: &[usize]| ranks.iter().map(|r| r.wrapping_sub(ranks[0])).collect_vec();
        let groups = self.groups_of[rank].iter().copied();
        let groups = groups
            .filter(|members| members.len() == pattern.len() && usable(members))
            .collect_vec();
        let spaced_alike = groups.iter().find(|members| gaps(members) == gaps(pattern));
        spaced_alike.or(groups.iter().exactly_one().ok()).copied()
    }

    /// Merges the traces' attributes, which differ only in their numbers, into one for all ranks.
    /// With an `axis`, numbers that are linear in a rank's position on it are extrapolated.
    pub fn spread(&self, attrs: &[&Attr], axis: Option<&Group>, guess: &mut Guess) -> Attr {
        let mut each = |parts: Vec<Vec<Attr>>| -> Vec<Attr> {
            let column = |i: usize| parts.iter().map(|items| &items[i]).collect_vec();
            (0..parts[0].len()).map(|i| self.spread(&column(i), axis, guess)).collect()
        };
        if attrs.iter().all_equal() {
            return attrs[0].clone();
        }
        let parts = attrs.iter().map(|attr| inner(attr)).collect();
        match attrs[0] {
            Attr::List(_) => Attr::list(each(parts)),
            Attr::Form(name, _) => Attr::Form(name.clone(), each(parts).into()),
            Attr::Keyword(name, _) => Attr::Keyword(name.clone(), each(parts).remove(0).into()),
            Attr::Type(Type::Tensor(tensor)) => {
                let shape = each(parts).into_iter().filter_map(|size| size.as_int().cloned());
                Type::from(TensorType::new(tensor.dtype, shape)).into()
            }
            Attr::Type(_) => {
                let items = each(parts).into_iter();
                let types = items
                    .filter_map(|item| if let Attr::Type(ty) = item { Some(ty) } else { None });
                Type::Tuple(types.collect()).into()
            }
            _ => self.spread_numbers(attrs, axis, guess),
        }
    }

    fn spread_numbers(&self, numbers: &[&Attr], axis: Option<&Group>, guess: &mut Guess) -> Attr {
        let reals = numbers.iter().filter_map(|number| Some(number.to_real()?.at(0))).collect_vec();
        let whole: Option<Vec<i64>> = numbers.iter().map(|n| n.as_int()?.as_const()).collect();
        let line = axis.filter(|_| !self.is_complete()).and_then(|axis| self.line(&reals, axis));
        let line = line.filter(|line| {
            whole.is_none() || line.iter().all(|x| x.fract() == 0.0 && x.abs() < 9e15)
        });
        if !self.is_complete() {
            *guess = (*guess).max(if line.is_some() { Guess::Linear } else { Guess::Nearest });
        }
        match (line, whole) {
            (Some(line), Some(_)) => Int::per_rank(line.into_iter().map(|x| x as i64)).into(),
            (Some(line), None) => Attr::Real(Real::per_rank(line)),
            (None, Some(whole)) => Int::per_rank(self.model.iter().map(|&t| whole[t])).into(),
            (None, None) => Attr::Real(Real::per_rank(self.model.iter().map(|&t| reals[t]))),
        }
    }

    /// Extrapolates `values` to every rank, if they are linear in the position along `axis`.
    fn line(&self, values: &[f64], axis: &Group) -> Option<Vec<f64>> {
        let position = |rank: usize| axis.position(rank) as f64;
        let points = self
            .traced
            .iter()
            .map(|&rank| position(rank))
            .zip(values.iter().copied())
            .collect_vec();
        let (x0, y0) = points[0];
        let (x1, y1) = points.iter().find(|(x, _)| *x != x0)?;
        let at = |x: f64| y0 + (y1 - y0) / (x1 - x0) * (x - x0);
        let fits = points.iter().all(|&(x, y)| (at(x) - y).abs() <= 1e-12 * y.abs().max(y0.abs()));
        let mut line = (0..self.size()).map(|rank| at(position(rank))).collect_vec();
        self.traced.iter().zip(values).for_each(|(&rank, &value)| line[rank] = value);
        fits.then_some(line)
    }
}

/// The attributes directly inside `attr`.
fn inner(attr: &Attr) -> Vec<Attr> {
    match attr {
        Attr::List(items) | Attr::Form(_, items) => items.to_vec(),
        Attr::Keyword(_, value) => vec![(**value).clone()],
        Attr::Type(Type::Tuple(items)) => items.iter().cloned().map(Attr::Type).collect(),
        Attr::Type(ty) => ty.shape().iter().cloned().map(Attr::Int).collect(),
        _ => vec![],
    }
}

/// Collects the parts of a group while it is being built.
struct Parts {
    parts: Vec<Vec<usize>>,
    covered: Vec<bool>,
}

impl Parts {
    fn new(world_size: usize) -> Self {
        Self { parts: vec![], covered: vec![false; world_size] }
    }

    fn fits(&self, members: &[usize]) -> bool {
        members.iter().all(|&rank| self.covered.get(rank) == Some(&false))
    }

    fn add(&mut self, members: Vec<usize>) {
        members.iter().for_each(|&rank| self.covered[rank] = true);
        self.parts.push(members);
    }
}
