//! Decides equalities of terms under a theory, by normal forms and by splitting into cases.
//!
//! Every step is sound and none is complete, so `false` means only that no proof was found. Knows
//! nothing of rules or operators.

mod atoms;
mod bounds;
mod compare;
mod division;
mod equations;
mod facts;
mod normal;
mod opaque;
mod series;
mod summands;

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use self::bounds::Bounds;
use self::facts::{Pending, Site};
use self::series::Run;
use super::term::{self, Fault, HOME, Term};
use super::theory::Theory;

/// How many times a proof that fails may split on a fact that its goal does not ask about.
const GUESSES: usize = 6;

/// How deeply normal forms, cases and inner proofs may nest, so that the stack holds them.
const MAX_NESTING: usize = 160;

/// Why a step has no result.
#[derive(Clone, Copy, Debug)]
pub(super) enum Stop {
    /// It depends on this condition, which the facts do not decide.
    Split(Term),
    /// The facts contradict each other, so there is nothing to prove.
    Contradiction,
    /// It should wait until the other facts have been taken in.
    Later,
    GiveUp,
}

pub(super) type Step<T> = Result<T, Stop>;

/// Something to show. It is tried again in each case, with that case's facts.
pub(super) type Goal<'g> = &'g dyn Fn(&mut Solver) -> Step<bool>;

/// The facts of one branch of a proof. They only grow, so what follows from them stays true.
#[derive(Clone)]
pub(super) struct Solver<'a> {
    theory: &'a Theory,
    /// Each monomial that an equation replaces, and what by.
    rewrites: Vec<(Term, Term)>,
    bounds: Bounds,
    /// Conditions in normal form that neither of those can express, with their truth.
    decided: Vec<(Term, bool)>,
    /// Facts not yet taken in: plain comparisons, the rest, and those that need inner proofs.
    urgent: Vec<Term>,
    agenda: VecDeque<Term>,
    late: VecDeque<Term>,
    /// Facts that wait for a condition to be decided.
    pending: Vec<Pending>,
    /// A Bloom filter of the atoms of which something was learnt since `pending` was tried.
    touched: u128,
    /// Pending facts that are to be tried again.
    woken: Vec<Pending>,
    /// Whether a fact is being taken in.
    is_settling: bool,
    /// Whether the goal only asks which class an atom is in. Most such goals fail, so they get
    /// less effort.
    is_sorting: bool,
    /// Whether it only serves to put one term in normal form, and so looks for no further facts.
    is_lean: bool,

    /// Normal forms, each with the number of equations that were known when it was made.
    normal_forms: FxHashMap<Term, (Term, usize)>,
    equations: usize,
    /// The atoms whose own facts are known, and the facts that have been queued.
    seen: FxHashSet<Term>,
    /// Where the theory's facts have been instantiated, and where they may yet be, with the levels.
    sites: Vec<(Site, usize)>,
    dormant: Vec<(Site, usize)>,
    /// One opaque atom of each class, with the level at which it came up.
    representatives: Vec<(Term, usize)>,
    /// The series whose items are in normal form, and the runs of sizes whose product has been met.
    plain_series: Vec<Term>,
    runs: Vec<Run>,
    /// Each value that was cut into digits, with the divisor and the quotient.
    quotients: Vec<[Term; 3]>,
    /// Each series with an index whose offset has been met.
    offsets: Vec<(Term, Term)>,
    /// Each index vector with its extents.
    vectors: Vec<(Term, Term)>,
    nesting: usize,
    /// How many proofs are around this one. When it fails, it only takes up what came up within it,
    /// and leaves the rest to those.
    level: usize,
    /// Whether a goal is being tried on it, so that a copy is for an inner proof.
    has_goal: bool,
    /// Whether guesses have been seen to help that goal.
    is_promising: bool,
}

impl<'a> Solver<'a> {
    pub fn new(theory: &'a Theory) -> Self {
        let mut solver = Self {
            theory,
            rewrites: vec![],
            bounds: Bounds::default(),
            decided: vec![],
            urgent: vec![],
            agenda: VecDeque::new(),
            late: VecDeque::new(),
            pending: vec![],
            touched: 0,
            is_settling: false,
            is_sorting: false,
            is_lean: false,
            woken: vec![],
            normal_forms: FxHashMap::default(),
            equations: 0,
            seen: FxHashSet::default(),
            sites: vec![],
            dormant: vec![],
            representatives: vec![],
            plain_series: vec![],
            runs: vec![],
            quotients: vec![],
            offsets: vec![],
            vectors: vec![],
            nesting: 0,
            level: 0,
            has_goal: false,
            is_promising: false,
        };
        solver.instantiate(Site::of_rank(HOME));
        let named =
            theory.axes.iter().map(|&axis| Site { axis: Some(axis), ..Site::of_rank(HOME) });
        solver.dormant.extend(named.map(|site| (site, 0)));
        solver
    }

    /// A copy that also knows `facts`.
    pub fn given(&self, facts: impl IntoIterator<Item = Term>) -> Self {
        term::spend(self.normal_forms.len() as u64 / 32 + 8);
        let (nesting, level) = (self.nesting + 1, self.level + usize::from(self.has_goal));
        let mut copy = Self { is_settling: false, has_goal: false, nesting, level, ..self.clone() };
        copy.is_promising &= !self.has_goal;
        // These are waiting for inner proofs, such as this one.
        if self.is_settling {
            copy.late.clear();
        }
        copy.agenda.extend(facts);
        copy
    }

    /// A copy that knows `vector` to lie within `extents`, a function of the axis.
    pub fn within(&self, vector: Term, extents: Term) -> Self {
        let mut copy = self.given([]);
        copy.add_vector(vector, extents);
        copy
    }

    /// Whether `goal` is shown in every case.
    pub fn proves(self, goal: Goal) -> bool {
        let guesses = if self.is_sorting { 2 } else { GUESSES };
        self.pursue(guesses, goal) && term::fault().is_none()
    }

    fn pursue(mut self, guesses: usize, goal: Goal) -> bool {
        let condition = match self.attempt(goal) {
            Ok(true) | Err(Stop::Contradiction) => return true,
            Err(Stop::Split(condition)) => return self.split(condition, guesses, goal),
            Ok(false) if guesses > 0 && self.reconsider() => {
                return self.given([]).pursue(guesses - 1, goal);
            }
            Ok(false) => self.guess().filter(|_| guesses > 0),
            Err(Stop::Later | Stop::GiveUp) => None,
        };
        condition.is_some_and(|condition| {
            self.may_succeed(guesses, goal) && self.split(condition, guesses - 1, goal)
        })
    }

    fn attempt(&mut self, goal: Goal) -> Step<bool> {
        self.check_work()?;
        self.has_goal = true;
        let outcome = self.settle().and_then(|()| goal(self));
        self.has_goal = false;
        outcome
    }

    fn split(&self, condition: Term, guesses: usize, goal: Goal) -> bool {
        // Most conditions are equations, and a false claim tends to fail where they do not hold.
        [!condition, condition].into_iter().all(|case| self.given([case]).pursue(guesses, goal))
    }

    /// Whether `goal` holds in the first case that all the guesses lead to. If it does not, trying
    /// it after each of them would be in vain.
    fn may_succeed(&mut self, guesses: usize, goal: Goal) -> bool {
        if std::mem::replace(&mut self.is_promising, true) {
            return true;
        }
        let mut solver = self.given([]);
        for _ in 0..guesses {
            let Some(condition) = solver.guess() else { break };
            let mut cases = [!condition, condition].into_iter().map(|case| solver.given([case]));
            match cases.find_map(|mut case| case.settle().is_ok().then_some(case)) {
                Some(case) => solver = case,
                None => return true,
            }
        }
        solver.pursue(1, goal)
    }

    fn check_work(&self) -> Step<()> {
        if self.nesting > MAX_NESTING {
            term::report(Fault::TooLarge);
        }
        term::fault().map_or(Ok(()), |_| Err(Stop::GiveUp))
    }
}
