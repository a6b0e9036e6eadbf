//! Infers the groups of a job that has no `job.json`, from who calls them and the sizes that the calls
//! tell. Where that leaves a doubt, guesses that they lie as PyTorch's `DeviceMesh` lays them out.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;

use super::job::{Job, WORLD};
use crate::diagnostic::{Diagnostic, Result};

/// More axes than any mesh has. Every order of so many is tried.
const MAX_AXES: usize = 6;

/// The groups that a rank calls, in the order of their first calls, each with its size if it is told.
pub(crate) type Calls = Vec<(Arc<str>, Option<usize>)>;

/// Every `stride`-th rank, `size` times.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: usize,
}

impl Axis {
    fn members(self, rank: usize) -> Vec<usize> {
        let first = rank - rank / self.stride % self.size * self.stride;
        (0..self.size).map(|position| first + position * self.stride).collect()
    }
}

/// Lists in `job` the groups of `calls`, which has an entry for each of its graphs.
pub(crate) fn infer(job: &mut Job, calls: &[Calls]) -> Result<()> {
    let Some(groups) = job.has_all_graphs().then(|| callers(calls)).flatten() else {
        return guess_mesh(job, calls);
    };
    // Several groups can share a name, so callers are one group only if there are as many as it has.
    for (name, members) in &groups {
        if members.len() > 1 && !is_told(calls, name) {
            job.guesses.push(guess(name, &format!("has the {} ranks that call it", members.len())));
        }
    }
    job.groups.extend(groups);
    Ok(())
}

/// The ranks that call each group, unless a call tells another size. All ranks have `calls`.
fn callers(calls: &[Calls]) -> Option<BTreeMap<String, Vec<usize>>> {
    let world = calls.len();
    let all = calls.iter().enumerate().flat_map(|(rank, own)| own.iter().map(move |c| (rank, c)));
    let mut groups = BTreeMap::<String, Vec<usize>>::new();
    all.clone()
        .for_each(|(rank, (name, _))| groups.entry(name.to_string()).or_default().push(rank));
    for (_, (name, size)) in all {
        let members = groups.get_mut(&**name)?;
        match size.or((&**name == WORLD).then_some(world)) {
            // A rank that leaves out a call on the world is at fault, as merging will say.
            Some(size) if size == world && members.len() < world => *members = (0..world).collect(),
            Some(size) if size != members.len() => return None,
            _ => {}
        }
    }
    Some(groups)
}

/// Whether the size of the group `name` is known.
fn is_told(calls: &[Calls], name: &str) -> bool {
    name == WORLD || calls.iter().flatten().any(|(own, size)| &**own == name && size.is_some())
}

fn guess(group: &str, claim: &str) -> String {
    format!("group '{group}' {claim}; `groups` in a job.json can list its ranks")
}

fn guess_mesh(job: &mut Job, calls: &[Calls]) -> Result<()> {
    let world = job.world_size;
    let sized: Vec<_> = calls.iter().map(|own| sized(own, calls, world)).try_collect()?;
    let (whole, parts): (Vec<Vec<_>>, Vec<Vec<_>>) =
        sized.into_iter().map(|all| all.into_iter().partition(|&(_, size)| size == world)).unzip();
    for name in whole.into_iter().flatten().map(|(name, _)| name).unique() {
        job.groups.insert(name.to_owned(), (0..world).collect());
        if !is_told(calls, name) {
            job.guesses.push(guess(name, "is the world"));
        }
    }
    let sizes = |groups: &[(&str, usize)]| groups.iter().map(|&(_, size)| size).collect_vec();
    if !parts.iter().map(|groups| sizes(groups)).all_equal() || parts[0].len() > MAX_AXES {
        return Err(unknown("cannot tell from their sizes which ranks the groups have").into());
    }
    // A mesh makes its groups from the outermost axis inwards, and names them by a counter.
    let age = |&axis: &usize| (parts[0][axis].0.len(), parts[0][axis].0);
    let innermost_first = (0..parts[0].len()).sorted_by_key(age).rev();
    let ranks = job.graphs.iter().map(|(rank, _)| *rank).collect_vec();
    let mut layouts = innermost_first.permutations(parts[0].len()).filter_map(|order| {
        let axes = lay_out(&sizes(&parts[0]), &order, world);
        Some((members(&axes, &parts, &ranks)?, axes))
    });
    let (groups, axes) = layouts.next().ok_or_else(|| {
        unknown("the groups that the ranks call are not the axes of a mesh in rank order")
    })?;
    for (&(name, size), axis) in parts[0].iter().zip(axes) {
        if size == 1 {
            job.guesses.extend((!is_told(calls, name)).then(|| guess(name, "has one rank")));
            continue;
        }
        let spacing = match axis.stride {
            1 => "next to one another".to_owned(),
            stride => format!("{stride} apart"),
        };
        job.guesses.push(guess(name, &format!("has {size} ranks that are {spacing}")));
        job.unnamed_groups.extend(
            (0..world)
                .step_by(size * axis.stride)
                .flat_map(|block| (block..block + axis.stride).map(move |rank| axis.members(rank))),
        );
    }
    job.groups.extend(groups);
    Ok(())
}

/// `calls` with a size for each group. One that tells none is the axis that the others leave over,
/// or else the world. `others` are the calls of all given ranks.
fn sized<'a>(calls: &'a Calls, others: &[Calls], world: usize) -> Result<Vec<(&'a str, usize)>> {
    let told = calls.iter().filter_map(|(name, size)| Some((name, (*size)?)));
    if let Some((name, size)) = told.clone().find(|&(_, size)| !world.is_multiple_of(size)) {
        let why =
            format!("group '{name}' has {size} ranks, which do not divide a world of {world}");
        return Err(unknown(&why).into());
    }
    let untold = calls.iter().filter(|(name, size)| size.is_none() && &**name != WORLD);
    if let (Some(((a, _), (b, _))), 2..) = (untold.clone().next_tuple(), world) {
        return Err(unknown(&format!("no call tells the size of group '{a}' or '{b}'")).into());
    }
    let parts = told.clone().map(|(_, size)| size).filter(|&size| size < world);
    let covered = parts.fold(1, usize::saturating_mul);
    let is_shared = |name| others.iter().all(|calls| calls.iter().any(|(own, _)| own == name));
    let left_over = match untold.map(|(name, _)| name).next() {
        _ if 1 < covered && covered < world && world.is_multiple_of(covered) => world / covered,
        // The world has one name on all ranks.
        Some(name) if !is_shared(name) => {
            if covered != world && told.clone().all(|(_, size)| size != world) {
                return Err(unknown(&format!("no call tells the size of group '{name}'")).into());
            }
            1
        }
        _ => world,
    };
    let size = |name: &str| if name == WORLD { world } else { left_over };
    let all = calls.iter().map(|(name, told)| (&**name, told.unwrap_or(size(name)))).collect_vec();
    // The default group is the world, unless a tracer's stand-in for a mesh has taken its name.
    match all.iter().find(|&&(name, size)| name == WORLD && size < world) {
        Some((_, size)) if covered != world => {
            let error = format!("the default group, '{WORLD}', has {size} ranks, not {world}");
            Err(Diagnostic::error(error).help(format!("pass `--world-size {size}`")).into())
        }
        _ => Ok(all),
    }
}

/// An axis of each size, nested in `order` from the inside. One that does not fit starts a new mesh.
fn lay_out(sizes: &[usize], order: &[usize], world: usize) -> Vec<Axis> {
    let (mut axes, mut stride) =
        (sizes.iter().map(|&size| Axis { size, stride: 1 }).collect_vec(), 1);
    for &index in order {
        axes[index].stride = if world.is_multiple_of(stride * sizes[index]) { stride } else { 1 };
        stride = axes[index].stride * sizes[index];
    }
    axes
}

/// The ranks of each group, if the ranks that share a name on these axes share the group.
fn members(
    axes: &[Axis],
    called: &[Vec<(&str, usize)>],
    ranks: &[usize],
) -> Option<BTreeMap<String, Vec<usize>>> {
    let (mut by_name, mut by_members) = (BTreeMap::new(), BTreeMap::new());
    for (groups, &rank) in called.iter().zip(ranks) {
        for (index, (&(name, _), axis)) in groups.iter().zip(axes).enumerate() {
            let members = axis.members(rank);
            if *by_members.entry((index, members[0])).or_insert(name) != name
                || *by_name.entry(name.to_owned()).or_insert_with(|| members.clone()) != members
            {
                return None;
            }
        }
    }
    Some(by_name)
}

fn unknown(why: &str) -> Diagnostic {
    Diagnostic::error(why).help("check `--world-size`, or list the groups' ranks in a job.json")
}
