//! How the ranks of a job reach each other on the host. Must not know what they say.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use crate::{Error, Result};

/// A message is what one rank sends to all others in one exchange.
pub type Message = Arc<Vec<u8>>;

/// One rank's connection to all ranks of its job.
pub trait Peers {
    /// Which rank this is.
    fn rank(&self) -> usize;

    /// Waits until every rank has called, and returns their messages in rank order.
    ///
    /// If a rank fails or exits instead, this returns its error, so it never hangs.
    fn share(&mut self, message: Vec<u8>) -> Result<Vec<Message>>;

    /// Tells the other ranks of this one's failure, ahead of a teardown that may wait for them.
    fn report(&mut self, _failure: &Error) {}
}

/// Runs `work` once for each rank, each on a thread of its own. The first error ends them all.
pub fn on_threads<T: Send>(
    world_size: usize,
    work: impl Fn(&mut dyn Peers) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let room = Room::default();
    let run = |rank| {
        let mut seat = Seat { room: &room, rank, world_size };
        let result = catch_unwind(AssertUnwindSafe(|| work(&mut seat)))
            .unwrap_or_else(|_| Err(Error::Failed("internal error".into())));
        room.leave(rank, result)
    };
    let results: Vec<_> = thread::scope(|scope| {
        let start = |rank| {
            let started = thread::Builder::new().spawn_scoped(scope, move || run(rank));
            room.keep_error(rank, started.map_err(|e| Error::Failed(format!("no thread: {e}"))))
        };
        let others: Vec<_> = (1..world_size).filter_map(start).collect();
        let first = run(0);
        first.into_iter().chain(others.into_iter().filter_map(|t| t.join().ok()?)).collect()
    });
    room.lock().failure.take().map_or(Ok(results), Err)
}

#[derive(Default)]
struct Room {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    round: usize,
    arrived: Vec<(usize, Message)>,
    last_round: Vec<Message>,
    finished: Option<usize>,
    failure: Option<Error>,
}

impl Room {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep_error<T>(&self, rank: usize, result: Result<T>) -> Option<T> {
        let keep = |error: Error| {
            self.lock().failure.get_or_insert(error.on_rank(rank));
            self.changed.notify_all();
        };
        result.map_err(keep).ok()
    }

    fn leave<T>(&self, rank: usize, result: Result<T>) -> Option<T> {
        let value = self.keep_error(rank, result)?;
        self.lock().finished = Some(rank);
        self.changed.notify_all();
        Some(value)
    }
}

struct Seat<'a> {
    room: &'a Room,
    rank: usize,
    world_size: usize,
}

impl Peers for Seat<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn share(&mut self, message: Vec<u8>) -> Result<Vec<Message>> {
        let mut state = self.room.lock();
        let round = state.round;
        state.arrived.push((self.rank, Arc::new(message)));
        if state.arrived.len() == self.world_size {
            state.arrived.sort_by_key(|&(rank, _)| rank);
            state.last_round = state.arrived.drain(..).map(|(_, message)| message).collect();
            state.round += 1;
            self.room.changed.notify_all();
        }
        while state.round == round {
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            if let Some(rank) = state.finished {
                return Err(Error::Failed("ended while other ranks waited".into()).on_rank(rank));
            }
            state = self.room.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        Ok(state.last_round.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_do_not_mix() {
        let sums = on_threads(3, |peers| {
            (0..100).try_fold(0, |sum, round| {
                let all = peers.share(vec![round, peers.rank() as u8])?;
                assert!(all.iter().zip(0..).all(|(message, rank)| **message == [round, rank]));
                Ok(sum + all.len())
            })
        });
        assert_eq!(sums, Ok(vec![300; 3]));
    }

    #[test]
    fn a_rank_that_fails_or_ends_early_ends_the_job() {
        let with_rank_2 = |fate: Result<()>| {
            let work = |peers: &mut dyn Peers| match peers.rank() {
                2 => fate.clone(),
                _ => peers.share(vec![]).map(drop),
            };
            on_threads(4, work).unwrap_err().to_string()
        };
        assert_eq!(with_rank_2(Err(Error::Failed("no luck".into()))), "rank 2: no luck");
        assert_eq!(with_rank_2(Ok(())), "rank 2: ended while other ranks waited");
    }
}
