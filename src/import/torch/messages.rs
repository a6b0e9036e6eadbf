//! Matches the sends and receives of all ranks, and sorts them into permutes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use itertools::{Itertools, izip};
use petgraph::unionfind::UnionFind;

use super::program::{Argument, Body, Statement};
use crate::import::job::Job;

/// The statement that posts a send or a receive, and which of its batch that is.
pub(crate) type Place = (Arc<str>, usize);

/// One rank's part in a permute.
#[derive(Clone, Default)]
pub(crate) struct Round {
    pub group: String,
    /// The position in the group of the rank that it receives from, or -1.
    pub source: i64,
    pub send: Option<Place>,
    pub receive: Option<Place>,
}

/// The permutes of a job.
#[derive(Clone, Default)]
pub(crate) struct Permutes {
    /// For each rank.
    pub rounds: Vec<Vec<Round>>,
    /// Each permute runs on a group of only the ranks that take part.
    pub groups: Vec<(String, Vec<usize>)>,
}

/// A send or a receive.
struct Post<'a> {
    place: Place,
    rank: usize,
    /// The group, the sender and the receiver.
    route: (&'a str, usize, usize),
    tag: i64,
    /// Posts with the same number are in flight together on their rank.
    batch: usize,
}

type Message<'a> = [&'a Post<'a>; 2];

/// The ways to see the job's messages as permutes, from the best. There is none unless `bodies` has
/// every rank's, and each send has its receive.
pub(crate) fn permutes(job: &Job, bodies: &[&Body]) -> Vec<Permutes> {
    if !job.has_all_graphs() || job.is_live {
        return vec![];
    }
    let each = bodies.iter().enumerate().map(|(rank, body)| posts(job, rank, body));
    let Some(posts) = each.collect::<Option<Vec<_>>>() else { return vec![] };
    let messages = matched(posts.iter().flatten()).filter(|messages| !messages.is_empty());
    let Some(messages) = messages else { return vec![] };
    let alone = (0..messages.len()).map(|index| vec![index]).collect();
    [joined(&messages), alone].iter().map(|sets| as_rounds(job, &messages, sets)).collect()
}

/// `None` if one of them cannot be understood.
fn posts<'a>(job: &Job, rank: usize, body: &'a Body) -> Option<Vec<Post<'a>>> {
    let (mut posts, mut batch) = (vec![], 0);
    for statement in &body.statements {
        let mut is_nested = false;
        statement.walk(&mut |x| is_nested |= matches!(x, Argument::Subgraph(x) if has_posts(x)));
        let listed = listed(statement).filter(|_| !is_nested)?;
        batch += usize::from(listed.is_empty() && statement.target.contains("c10d"));
        for (index, (sends, peer, tag, group)) in listed.into_iter().enumerate() {
            let members = job.groups.get(group).filter(|members| members.contains(&rank))?;
            let peer = *members.get(usize::try_from(peer).ok()?).filter(|&&peer| peer != rank)?;
            let route = if sends { (group, rank, peer) } else { (group, peer, rank) };
            posts.push(Post { place: (statement.name.clone(), index), rank, route, tag, batch });
        }
    }
    Some(posts)
}

fn has_posts(body: &Body) -> bool {
    body.statements.iter().any(|statement| {
        let mut found = listed(statement).is_none_or(|posts| !posts.is_empty());
        statement.walk(&mut |x| found |= matches!(x, Argument::Subgraph(x) if has_posts(x)));
        found
    })
}

/// For each post of `statement`: whether it sends, the peer's position, the tag and the group.
fn listed(statement: &Statement) -> Option<Vec<(bool, i64, i64, &str)>> {
    use Argument::{Int, List, Text};
    let name = statement.target.strip_prefix("_c10d_functional.").unwrap_or_default();
    match (name.trim_end_matches(".default"), &*statement.arguments) {
        (name @ ("isend" | "irecv"), [_, Int(peer), Int(tag), Text(group)]) => {
            Some(vec![(name == "isend", *peer, *tag, group)])
        }
        ("batch_p2p_ops", [List(names), List(peers), List(tags), List(_), Text(group)]) => {
            let each = izip!(names, peers, tags).map(|post| match post {
                (Text(name), Int(peer), Int(tag)) => {
                    Some((&**name == "isend", *peer, *tag, &**group))
                }
                _ => None,
            });
            each.collect()
        }
        ("isend" | "irecv" | "batch_p2p_ops", _) => None,
        _ => Some(vec![]),
    }
}

/// Pairs each route's n-th send with its n-th receive. Only gloo heeds tags, so they must agree too.
fn matched<'a>(posts: impl Iterator<Item = &'a Post<'a>> + Clone) -> Option<Vec<Message<'a>>> {
    let mut receives = BTreeMap::<_, VecDeque<_>>::new();
    for post in posts.clone().filter(|post| post.rank == post.route.2) {
        receives.entry(post.route).or_default().push_back(post);
    }
    let sends = posts.filter(|post| post.rank == post.route.1);
    let messages = sends.map(|send| {
        let receive = receives.get_mut(&send.route)?.pop_front()?;
        (receive.tag == send.tag).then_some([send, receive])
    });
    let messages = messages.collect::<Option<_>>();
    messages.filter(|_| receives.values().all(VecDeque::is_empty))
}

/// The sets of messages that move together. A rank's send goes with a receive of the same batch that
/// has come equally far, as in a shift. Those that are then still alone go with any, as in a swap.
fn joined(messages: &[Message]) -> Vec<Vec<usize>> {
    let (mut sets, mut alone) = (UnionFind::new(messages.len()), (0..messages.len()).collect_vec());
    let batch = |index: usize, end: usize| {
        let Post { rank, batch, route, .. } = messages[index][end];
        (rank, batch, route.0)
    };
    let ranks = messages.iter().flatten().map(|post| post.rank + 1).max().unwrap_or(1);
    let distance = |[send, receive]: Message| (ranks + receive.rank - send.rank) % ranks;
    for is_shift in [true, false] {
        let mut receives = alone.iter().copied().into_group_map_by(|&index| batch(index, 1));
        for &index in &alone {
            let open = receives.entry(batch(index, 0)).or_default();
            let fits = |&other: &usize| {
                !is_shift || distance(messages[other]) == distance(messages[index])
            };
            if let Some(at) = open.iter().position(fits) {
                sets.union(index, open.remove(at));
            }
        }
        let sizes = (0..messages.len()).counts_by(|index| sets.find(index));
        alone.retain(|&index| sizes[&sets.find(index)] == 1);
    }
    let sets = (0..messages.len()).into_group_map_by(|&index| sets.find(index));
    let sets = sets.into_values().flat_map(|set| {
        let is_once = |end: usize| set.iter().map(|&index| messages[index][end].rank).all_unique();
        let batches = set.iter().flat_map(|&index| messages[index]).map(|x| (x.rank, x.batch));
        match is_once(0) && is_once(1) && batches.unique().map(|(rank, _)| rank).all_unique() {
            true => vec![set],
            false => set.into_iter().map(|index| vec![index]).collect(),
        }
    });
    sets.sorted().collect()
}

fn as_rounds(job: &Job, messages: &[Message], sets: &[Vec<usize>]) -> Permutes {
    let mut permutes = Permutes { rounds: vec![vec![]; job.world_size], groups: vec![] };
    for (number, set) in sets.iter().enumerate() {
        let (posts, name) = (set.iter().map(|&index| messages[index]), messages[set[0]][0].route.0);
        let takes_part = |rank: &usize| posts.clone().flatten().any(|post| post.rank == *rank);
        let members = job.groups[name].iter().copied().filter(takes_part).collect_vec();
        let group = format!("{name}, permute {number}");
        for &rank in &members {
            let own = |end: usize| posts.clone().find(|message| message[end].rank == rank);
            let source = own(1).and_then(|[send, _]| members.iter().position(|&x| x == send.rank));
            let [send, receive] = [0, 1].map(|end| own(end).map(|x| x[end].place.clone()));
            let source = source.map_or(-1, |position| position as i64);
            permutes.rounds[rank].push(Round { group: group.clone(), source, send, receive });
        }
        permutes.groups.push((group, members));
    }
    permutes
}
