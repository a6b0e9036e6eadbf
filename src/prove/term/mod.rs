//! The terms that the prover reasons about: polynomials with integer weights over atoms.
//!
//! Equal terms are stored once, in a table that belongs to the thread, so a term is a small handle
//! and arithmetic on terms reads as arithmetic. Knows nothing of rules or operators.

mod binding;
mod build;
mod kind;
mod polynomial;

use std::cell::{Cell, RefCell};
use std::hash::BuildHasher;
use std::rc::Rc;

use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

pub(super) use self::kind::{DTypeTag, Function, GroupId, Kind, Monoid, SymbolId};

/// No term is nested more deeply, so that recursion on terms cannot exhaust the stack.
const MAX_DEPTH: u32 = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Term(u32);

pub(super) const ZERO: Term = Term(0);
pub(super) const ONE: Term = Term(1);
/// Stands for any rank in a size, an attribute or a fact.
pub(super) const RANK: Term = Term(2);
/// Stands for any axis. Axes count from the last dimension, which is 0, as broadcasting does.
pub(super) const AXIS: Term = Term(3);
/// Stands for any tensor of a variadic operand.
pub(super) const MEMBER: Term = Term(4);
/// The rank on which the two sides are compared.
pub(super) const HOME: Term = Term(5);

pub(super) struct Node {
    pub kind: Kind,
    pub args: Box<[Term]>,
    /// Of a sum, the weight of each argument.
    pub weights: Box<[i128]>,
    /// Whether it depends on the elements of a tensor, or on a function that has no laws.
    pub has_data: bool,
    /// Whether it can be undefined, as a logarithm can.
    pub is_partial: bool,
    /// The number of its newest variable.
    pub newest: u32,
    /// A Bloom filter of its atoms, but for those inside an opaque one.
    pub atoms: u128,
    pub depth: u32,
    /// Orders monomials so that an atom is above those that bound it, as an index is above a size.
    pub precedence: u128,
    /// Its greatest monomial but for the constant, with its weight.
    pub lead: Option<(Term, i128)>,
    has_ratio: bool,
    /// A Bloom filter of its variables.
    variables: u64,
    /// A bit for the level of each bound variable whose binder is outside it.
    loose: u64,
    /// The highest level of a binder inside it.
    level: u32,
}

#[derive(Default)]
struct Table {
    nodes: Vec<Rc<Node>>,
    /// By their hashes. Of two terms with one hash, the later is under the next free number.
    known: FxHashMap<u64, Term>,
    variables: u32,
}

/// Why the terms made since some point cannot be trusted. Whoever concludes from terms must ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// The work ran out, or a term or a weight grew too large.
    TooLarge,
    /// Arithmetic dropped a term that can be undefined, as in `0 * log(x)`.
    DroppedPartial,
}

thread_local! {
    static TABLE: RefCell<Table> = RefCell::default();
    static WORK_LEFT: Cell<u64> = const { Cell::new(0) };
    static FAULT: Cell<Option<Fault>> = const { Cell::new(None) };
}

/// Forgets all terms and any fault.
pub(super) fn start_afresh() {
    TABLE.with_borrow_mut(|table| {
        table.nodes.clear();
        table.known.clear();
        table.variables = 0;
    });
    let constants = [Kind::Sum, Kind::Product].map(|kind| Term::new(kind, []));
    let variables = [(); 4].map(|()| Term::variable());
    debug_assert_eq!((constants, variables), ([ZERO, ONE], [RANK, AXIS, MEMBER, HOME]));
    FAULT.set(None);
}

/// Allows this many steps from now on. Making or finding a term is one.
pub(super) fn allow_work(steps: u64) {
    WORK_LEFT.set(steps);
}

pub(super) fn work_left() -> u64 {
    WORK_LEFT.get()
}

pub(super) fn spend(steps: u64) {
    match WORK_LEFT.get().checked_sub(steps) {
        Some(left) => WORK_LEFT.set(left),
        None => {
            WORK_LEFT.set(0);
            report(Fault::TooLarge);
        }
    }
}

pub(super) fn report(fault: Fault) {
    FAULT.set(FAULT.get().or(Some(fault)));
}

pub(super) fn fault() -> Option<Fault> {
    FAULT.get()
}

impl Term {
    /// A variable that no term has yet. It stands for an integer, a rank or an index vector.
    pub fn variable() -> Self {
        let number = TABLE.with_borrow_mut(|table| {
            table.variables += 1;
            table.variables
        });
        Self::new(Kind::Variable(number), [])
    }

    /// Exactly this node, with nothing simplified.
    pub fn new(kind: Kind, args: impl AsRef<[Self]>) -> Self {
        Self::stored(kind, args.as_ref(), &[])
    }

    fn stored(kind: Kind, args: &[Self], weights: &[i128]) -> Self {
        spend(1);
        let mut hash = FxBuildHasher.hash_one((kind, args, weights));
        TABLE.with_borrow_mut(|table| {
            while let Some(&known) = table.known.get(&hash) {
                let node = &table.nodes[known.0 as usize];
                if node.kind == kind && node.args.iter().eq(args) && node.weights.iter().eq(weights)
                {
                    return known;
                }
                hash = hash.wrapping_add(1);
            }
            let term = Self(table.nodes.len() as u32);
            let node = Node::of(kind, args, weights, term, &table.nodes);
            if node.depth > MAX_DEPTH {
                report(Fault::TooLarge);
                return ZERO;
            }
            table.nodes.push(node.into());
            table.known.insert(hash, term);
            term
        })
    }

    pub fn node(self) -> Rc<Node> {
        TABLE.with_borrow(|table| table.nodes[self.0 as usize].clone())
    }

    pub fn kind(self) -> Kind {
        self.node().kind
    }

    /// Only a fault leaves a term without an argument that its place calls for.
    pub fn arg(self, index: usize) -> Self {
        self.node().args.get(index).copied().unwrap_or(ZERO)
    }

    /// Each distinct part for which `enters` holds, as it does for all the parts around it.
    pub fn parts(self, enters: impl Fn(&Node) -> bool) -> impl Iterator<Item = Self> {
        let (mut pending, mut seen) = (vec![self], FxHashSet::default());
        std::iter::from_fn(move || {
            loop {
                let term = pending.pop()?;
                let node = term.node();
                if enters(&node) && seen.insert(term) {
                    spend(1);
                    pending.extend(node.args.iter().rev());
                    return Some(term);
                }
            }
        })
    }

    /// Whether `atom` occurs in it, outside any opaque atom.
    pub fn contains(self, atom: Self) -> bool {
        let node = self.node();
        let is_inside = || {
            spend(1);
            fault().is_none() && node.args.iter().any(|part| part.contains(atom))
        };
        self == atom || (node.atoms & atom.bit() != 0 && !node.kind.is_opaque() && is_inside())
    }

    fn bit(self) -> u128 {
        1 << (self.0.wrapping_mul(0x9e37_79b9) >> 25)
    }
}

impl Node {
    fn of(kind: Kind, args: &[Term], weights: &[i128], term: Term, nodes: &[Rc<Self>]) -> Self {
        let parts = || args.iter().map(|arg| &nodes[arg.0 as usize]);
        let greatest = |of: fn(&Rc<Self>) -> u32| parts().map(of).max().unwrap_or(0);
        let mut node = Self {
            kind,
            has_data: kind.is_data() || parts().any(|part| part.has_data),
            is_partial: kind.is_partial() || parts().any(|part| part.is_partial),
            has_ratio: kind == Kind::Ratio || parts().any(|part| part.has_ratio),
            newest: greatest(|part| part.newest),
            atoms: parts().fold(0, |all, part| all | part.atoms),
            depth: greatest(|part| part.depth + 1),
            variables: parts().fold(0, |all, part| all | part.variables),
            loose: parts().fold(0, |all, part| all | part.loose),
            level: greatest(|part| part.level),
            precedence: 0,
            lead: Some((term, 1)).filter(|_| term != ONE),
            args: args.into(),
            weights: weights.into(),
        };
        match kind {
            Kind::Sum => {
                let monomials = args.iter().copied().zip(weights.iter().copied());
                let monomials = monomials.filter(|&(monomial, _)| monomial != ONE);
                node.lead =
                    monomials.max_by_key(|(monomial, _)| nodes[monomial.0 as usize].precedence);
                return node;
            }
            Kind::Product => {
                // The three greatest atoms decide, in that order.
                let greatest = parts().map(|atom| atom.precedence).sorted().rev().take(3);
                node.precedence =
                    greatest.zip([0, 42, 84]).map(|(atom, shift)| atom >> shift).sum();
                return node;
            }
            Kind::Variable(number) => (node.newest, node.variables) = (number, 1 << (number % 64)),
            Kind::Class => (node.has_data, node.is_partial) = (false, false),
            Kind::Bound(level) => node.loose = 1 << level,
            Kind::Lambda(level) => {
                (node.level, node.loose) = (node.level.max(level), node.loose & !(1 << level));
            }
            _ => {}
        }
        let order = kind.class() << 38 | u128::from(node.depth) << 30 | u128::from(term.0);
        node.precedence = order << 84;
        node.atoms = term.bit() | if kind.is_opaque() { 0 } else { node.atoms };
        node
    }
}
