//! The normal form of each kind of atom, and the facts that come with it.

use super::facts::Site;
use super::{Solver, Step, Stop};
use crate::ir::DType;
use crate::prove::term::{DTypeTag, GroupId, HOME, Kind, ONE, SymbolId, Term, ZERO};
use crate::prove::theory::Group;

impl Solver<'_> {
    pub(super) fn atom(&mut self, atom: Term) -> Step<Term> {
        let node = atom.node();
        let (kind, args) = match node.kind {
            Kind::Class => return self.opaque(node.args[0]),
            Kind::Series => return self.series(atom),
            Kind::Volume => return self.volume(node.args[1]),
            kind if kind.is_opaque() => return self.opaque(atom),
            Kind::Symbol(id) => return self.symbol(id, &node.args),
            Kind::Quotient => return self.quotient(node.args[0], node.args[1]),
            Kind::Owner => return self.owner(node.args[0], node.args[1]),
            Kind::Peer(group) => return self.peer(group, node.args[0], node.args[1]),
            Kind::Ranks(group) | Kind::Position(group) => {
                return self.place(group, node.args[0], node.kind == Kind::Ranks(group));
            }
            Kind::Lambda(_) | Kind::Bound(_) | Kind::Ratio => return Err(Stop::GiveUp),
            kind => (kind, self.all_normal(&node.args)?),
        };
        let atom = Term::new(kind, &*args);
        let simpler = match (kind, &args[..]) {
            (Kind::Image { of, is_inverse }, &[index])
                if index.kind() == (Kind::Image { of, is_inverse: !is_inverse }) =>
            {
                index.arg(0)
            }
            (Kind::Offset, &[series, ONE]) => series.at(ZERO),
            (Kind::Inverse { .. }, &[product]) if product.kind() == Kind::Product => {
                product.factors().into_iter().map(|atom| Term::of(kind, &[atom])).product()
            }
            (Kind::Whole, &[value]) if self.is_whole(value) => value,
            (Kind::Wrap(_), &[value @ (ZERO | ONE)]) => value,
            (Kind::Wrap(DTypeTag::Known(dtype)), &[value]) if self.fits(value, dtype) => value,
            _ => Term::of(kind, &args),
        };
        if simpler == atom { self.introduce(atom) } else { self.normal(simpler) }
    }

    /// The normal form of an atom whose arguments are in normal form.
    pub(super) fn introduce(&mut self, atom: Term) -> Step<Term> {
        if self.seen.insert(atom) {
            self.learn_about(atom);
        }
        self.replaced(atom)
    }

    fn learn_about(&mut self, atom: Term) {
        let node = atom.node();
        match (node.kind, &*node.args) {
            (Kind::Symbol(id), &[rank, axis, member]) => {
                let symbol = &self.theory.symbols[id];
                if symbol.is_natural {
                    self.urgent.push(atom.at_least(ZERO));
                }
                let member = symbol.members.map(|_| member);
                if let Some(length) = symbol.length {
                    self.note(Term::any([axis.below(length), atom.equals(ONE)]));
                    self.visit(Site { rank, axis: Some(axis), member });
                }
                self.visit(Site { rank, axis: None, member });
            }
            (Kind::Coordinate, &[_, axis]) => {
                self.urgent.push(atom.at_least(ZERO));
                self.visit(Site { rank: HOME, axis: Some(axis), member: None });
            }
            (Kind::Image { of, is_inverse }, &[index]) => {
                let inverse = Term::new(Kind::Image { of, is_inverse: !is_inverse }, [atom]);
                self.rewrites.push((inverse, index));
                let length = self.theory.symbols[of].length.unwrap_or(ZERO);
                self.learn(index.indexes(length).implies(atom.indexes(length)));
            }
            (Kind::Ranks(_), _) => self.urgent.push(atom.at_least(ONE)),
            (Kind::Position(group), &[rank]) => {
                self.urgent.push(atom.indexes(Term::ranks(group, rank)));
            }
            (Kind::Peer(_), _) => self.visit(Site::of_rank(atom)),
            (Kind::Greater, &[a, b]) => {
                self.urgent.extend([atom.at_least(a), atom.at_least(b)]);
                self.learn(Term::any([atom.equals(a), atom.equals(b)]));
            }
            (Kind::Inverse { .. }, &[value]) => self.urgent.push((atom * value).equals(ONE)),
            (Kind::Volume, &[_, series]) => {
                self.urgent.push(atom.at_least(ZERO));
                self.relate_volumes(series);
            }
            (Kind::Offset, &[series, index]) => {
                self.offsets.push((series, index));
                self.urgent.push(atom.at_least(ZERO));
                let end = atom + series.at(index);
                if index != series.count() {
                    self.learn(index.indexes(series.count()).implies(series.total().at_least(end)));
                }
            }
            _ => {}
        }
    }

    fn symbol(&mut self, id: SymbolId, args: &[Term]) -> Step<Term> {
        let (axis, member) = (self.normal(args[1])?, self.normal(args[2])?);
        let rank = self.rank_for(id, args[0], axis)?;
        self.introduce(Term::new(Kind::Symbol(id), [rank, axis, member]))
    }

    /// The simplest rank on which a symbol has the value that it has on `rank`.
    pub(super) fn rank_for(&mut self, id: SymbolId, rank: Term, axis: Term) -> Step<Term> {
        let mut rank = self.normal(rank)?;
        loop {
            let before = rank;
            for &(group, except) in &self.theory.symbols[id].uniform {
                let simpler = self.before_steps_in(group, rank);
                if simpler != rank && !self.decide(except.map_or(ZERO, |x| x.equals(axis)))? {
                    rank = self.normal(simpler)?;
                }
            }
            if rank == before {
                return Ok(rank);
            }
            self.check_work()?;
        }
    }

    pub(super) fn before_steps_in(&self, group: GroupId, rank: Term) -> Term {
        let groups = &self.theory.groups;
        if groups.is_world(group) { HOME } else { groups.before_steps_in(group, rank) }
    }

    /// The number of ranks of a part if `counts`, and else a rank's position in it.
    fn place(&mut self, group: GroupId, rank: Term, counts: bool) -> Step<Term> {
        let groups = &self.theory.groups;
        let (group, rank) = (groups.resolve(group), self.normal(rank)?);
        let ranks = |group| Term::ranks(group, rank);
        let (atom, mut steady) = match counts {
            true => (Kind::Ranks(group), Vec::from_iter(groups.outside(group).chain([group]))),
            false => (Kind::Position(group), vec![]),
        };
        steady.extend(groups.inside(group));
        let mut simpler = steady.into_iter().map(|other| self.before_steps_in(other, rank));
        let atom = Term::new(atom, [rank]);
        let same = match groups.definition(group) {
            Group::Nested { inner, outer } if counts => ranks(inner) * ranks(outer),
            Group::Nested { inner, outer } => {
                Term::position(outer, rank) * ranks(inner) + Term::position(inner, rank)
            }
            Group::Reordered(other) if counts => ranks(other),
            _ => Term::of(atom.kind(), &[simpler.find(|&other| other != rank).unwrap_or(rank)]),
        };
        if same == atom { self.introduce(atom) } else { self.normal(same) }
    }

    fn peer(&mut self, group: GroupId, rank: Term, position: Term) -> Step<Term> {
        let groups = &self.theory.groups;
        let group = groups.resolve(group);
        if let Group::Nested { inner, outer } = groups.definition(group) {
            let (across, within) = position.in_blocks_of(Term::ranks(inner, rank));
            return self.normal(Term::peer(inner, Term::peer(outer, rank, across), within));
        }
        let (rank, position) = (self.normal(rank)?, self.normal(position)?);
        match rank.kind() {
            Kind::Peer(other) if other == group => return self.peer(group, rank.arg(0), position),
            Kind::Peer(other) if other > group && groups.commute(group, other) => {
                let first = Term::peer(group, rank.arg(0), position);
                return self.normal(Term::peer(other, first, rank.arg(1)));
            }
            _ => {}
        }
        // The rank's own position is kept in the atom, so that an equation for it reopens this.
        match self.normal(Term::position(group, rank))? {
            own if own == position => Ok(rank),
            own => self.introduce(Term::new(Kind::Peer(group), [rank, position, own])),
        }
    }

    /// Whether `value`, in normal form, is shown to be an integer that `dtype` holds.
    fn fits(&self, value: Term, dtype: DType) -> bool {
        let is_within = |value: Term, dtype: DType| {
            let (low, high) = dtype.integer_range().unwrap_or((1, 0));
            Term::all([value.at_least(Term::number(low)), Term::number(high).at_least(value)])
        };
        if self.is_settling || !self.is_whole(value) || value.as_number().is_some() {
            return is_within(value, dtype) == ONE;
        }
        // A graph keeps its sizes and attributes as i64.
        let symbols = self.seen.iter().filter(|atom| matches!(atom.kind(), Kind::Symbol(_)));
        let mut symbols = Vec::from_iter(symbols.copied().filter(|&atom| self.is_whole(atom)));
        symbols.sort_unstable();
        let solver = self.given(symbols.into_iter().map(|atom| is_within(atom, DType::I64)));
        solver.pursue(0, &|solver| solver.decide(is_within(value, dtype)))
    }
}
