//! Decides which like collectives share one launch. `pack` writes that launch.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;

use super::Goal;
use super::pack::{Kind, Member, pack};
use super::together::{Unit, arrange};
use super::work::{TaskId, Work};
use crate::cost::{Cluster, Objective, kernel_us};
use crate::ir::{Graph, Op, Rebuild};

/// How full a bucket may get. A small one starts sooner and holds less memory.
#[derive(Clone, Copy)]
struct Size {
    /// Its time, in multiples of the time of an empty one.
    latencies: f64,
    members: usize,
}

const SIZES: [Size; 3] = [
    Size { latencies: f64::INFINITY, members: usize::MAX },
    Size { latencies: 16.0, members: 64 },
    Size { latencies: 4.0, members: 8 },
];

/// `graph` bucketed in each of the ways worth trying, and whether that may change its rounding.
pub(super) fn bucketings<'a>(
    graph: &'a Graph,
    work: &'a Work,
    goal: &Goal,
) -> impl Iterator<Item = (Graph, bool)> + use<'a> {
    let members = work.ids().map(|id| {
        Member::of(graph, work.node(id)).filter(|member| goal.may_round || !member.kind.rounds())
    });
    let members = members.collect_vec();
    let waves = waves(work, &members);
    let whole = (goal.objective == Objective::Bytes).then(|| waves.clone());
    let sized = SIZES.map(|size| {
        waves.iter().flat_map(|wave| cut(wave, &members, size, goal.cluster)).collect_vec()
    });
    let choices = whole.into_iter().chain(sized).map(|mut buckets| {
        buckets.retain(|bucket| bucket.len() > 1);
        buckets
    });
    let choices = choices.filter(|buckets| !buckets.is_empty()).unique();
    choices.map(move |buckets| build(graph, work, &members, buckets))
}

fn member(members: &[Option<Member>], id: TaskId) -> &Member {
    members[id].as_ref().expect("a wave holds only collectives that can be bucketed")
}

/// Sets of like collectives, each in order, that need only the sets before them. So buckets that
/// are cut from them cannot form a cycle, nor cross a barrier.
///
/// Collectives are held back until nothing else can run. Then the kind with the longest chain of
/// collectives still behind it goes, while the other kinds gather more.
fn waves(work: &Work, members: &[Option<Member>]) -> Vec<Vec<TaskId>> {
    let mut chain = vec![0; work.tasks.len()];
    for (id, task) in work.tasks.iter().enumerate().rev() {
        let behind = task.users.iter().map(|&user| chain[user]).max().unwrap_or(0);
        chain[id] = behind + usize::from(task.is_collective());
    }
    let mut missing = work.tasks.iter().map(|task| task.needs.len()).collect_vec();
    let mut ready = missing.iter().positions(|&count| count == 0).collect_vec();
    let mut finish = |id: TaskId, ready: &mut Vec<TaskId>| {
        for &user in &work.tasks[id].users {
            missing[user] -= 1;
            ready.extend((missing[user] == 0).then_some(user));
        }
    };
    let (mut held, mut waves) = (BTreeMap::<&Kind, Vec<TaskId>>::new(), vec![]);
    loop {
        while let Some(id) = ready.pop() {
            match &members[id] {
                Some(member) => held.entry(&member.kind).or_default().push(id),
                None => finish(id, &mut ready),
            }
        }
        let first = held.values().flatten().max_by_key(|&&id| (chain[id], Reverse(id))).copied();
        let Some(wave) = first.and_then(|id| held.remove(&member(members, id).kind)) else {
            return waves;
        };
        wave.iter().for_each(|&id| finish(id, &mut ready));
        waves.push(wave.into_iter().sorted().collect());
    }
}

/// Runs of neighbours, leaving out those that take longer to copy than their own launch does.
fn cut(
    wave: &[TaskId],
    members: &[Option<Member>],
    size: Size,
    cluster: &Cluster,
) -> Vec<Vec<TaskId>> {
    let kind = &member(members, wave[0]).kind;
    let time_us = |width: i64| kind.time_us(width, cluster);
    let latency_us = time_us(1);
    let (mut buckets, mut filled) = (Vec::<Vec<TaskId>>::new(), 0);
    for &id in wave {
        let width = member(members, id).width;
        let saved_us = latency_us.max(2.0 * time_us(width) - time_us(2 * width));
        if kernel_us(cluster, kind.copy_traffic(width)) >= saved_us {
            continue;
        }
        filled += width;
        let has_room = |bucket: &&mut Vec<TaskId>| {
            bucket.len() < size.members && time_us(filled) <= size.latencies * latency_us
        };
        if let Some(bucket) = buckets.last_mut().filter(has_room) {
            bucket.push(id);
        } else {
            buckets.push(vec![id]);
            filled = width;
        }
    }
    buckets
}

fn build(
    graph: &Graph,
    work: &Work,
    members: &[Option<Member>],
    buckets: Vec<Vec<TaskId>>,
) -> (Graph, bool) {
    let rounds = buckets.iter().any(|bucket| member(members, bucket[0]).kind.rounds());
    // A gather's operand is as a rule at hand, while that of a reduction is still to be computed.
    let is_gather = |id: TaskId| graph[work.node(id)].op() == Op::AllGather;
    let buckets = buckets.into_iter().map(|tasks| Unit { is_early: is_gather(tasks[0]), tasks });
    let heads = work.ids().filter(|&id| !work.tasks[id].follows);
    let pins = heads.map(|id| work.with_followers(id)).filter(|tasks| tasks.len() > 1);
    let pins = pins.map(|tasks| Unit { tasks: tasks.collect(), is_early: false });

    let mut rebuild = Rebuild::with_inputs(graph);
    for tasks in arrange(work, &buckets.chain(pins).collect_vec()).expect("waves form no cycle") {
        match tasks.iter().map(|&id| members[id].as_ref()).collect::<Option<Vec<_>>>() {
            Some(bucket) if bucket.len() > 1 => pack(&mut rebuild, &bucket),
            _ => tasks.iter().for_each(|&id| rebuild.launch(&work.tasks[id].launch)),
        }
    }
    (rebuild.finish(), rounds)
}
