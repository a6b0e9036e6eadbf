//! Rules after checking: names resolved, `let`s expanded, every term of the right sort.

use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::syntax::Binding;
use super::{Declaration, Function};
use crate::diagnostic::{Source, Span};
use crate::ir::{Attr, AttrKind, Op, Type};

keywords! {
    /// What a rule promises of the numbers, from the strictest class to the loosest.
    #[derive(Default, PartialOrd, Ord)]
    pub enum Numerics {
        /// The same bits
        Exact = "exact",
        /// Equal over the reals, with about the same bound on rounding error and the same range
        #[default]
        Reassociate = "reassociate",
        /// Equal over the reals but worse conditioned, or lossy
        Aggressive = "aggressive",
    }
}

/// How far the checker found a rule to keep its bound on rounding error and range.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Validity {
    pub floats: Floats,
    pub is_irreversible: bool,
}

/// Nested sets of dtypes, from no floats to all. A rule's numerics class can depend on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Floats {
    /// Only integers and bools.
    None,
    /// Also f32 and f64.
    Wide,
    /// Also bf16.
    LongRange,
    All,
}

impl Floats {
    const ALL: [Self; 4] = [Self::None, Self::Wide, Self::LongRange, Self::All];

    /// The least set that holds the dtypes of `types`.
    pub fn among<'a>(types: impl IntoIterator<Item = &'a Type>) -> Self {
        let least = types.into_iter().filter_map(Type::tensor).map(|x| match x.dtype {
            dtype if dtype.has_short_range() => Self::All,
            dtype if dtype.is_narrow() => Self::LongRange,
            dtype if dtype.is_float() => Self::Wide,
            _ => Self::None,
        });
        least.max().unwrap_or(Self::None)
    }

    /// The next smaller set, if there is one.
    pub fn fewer(self) -> Self {
        Self::ALL[(self as usize).saturating_sub(1)]
    }

    /// The dtypes that it lacks, in words.
    pub fn lacking(self) -> &'static str {
        ["floats", "floats of 16 bits or fewer", "f16 and 8-bit floats", "no dtype"][self as usize]
    }
}

/// When a rule runs. Each stage starts from the plan of the one before, with only its own rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// What sharded code computes, written on whole tensors.
    Recovery,
    /// What is computed, and on which ranks.
    Algebra,
    /// How a collective crosses machines. Among the algebra, such rules would multiply the forms of
    /// all that follows the collective.
    Routing,
    /// Which kernel runs an operator.
    Kernels,
}

impl Stage {
    pub const ALL: [Self; 4] = [Self::Recovery, Self::Algebra, Self::Routing, Self::Kernels];

    pub fn name(self) -> &'static str {
        ["recovery", "algebra", "routing", "kernels"][self as usize]
    }
}

/// What kind of thing an expression stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sort {
    /// A value of the graph: a tensor, or a plain number in an operand's place.
    Tensor,
    /// Any number of operands, which only `...` can unpack.
    Tensors,
    /// A call of a declared operator that has more than one result.
    Results,
    Operator,
    Number,
    Condition,
    Text,
    DType,
    Group,
    List,
    Type,
}

impl Sort {
    pub fn of(kind: AttrKind) -> Self {
        match kind {
            AttrKind::Dim | AttrKind::Int | AttrKind::Sizes | AttrKind::Number => Self::Number,
            AttrKind::Dims | AttrKind::Permutation | AttrKind::Ints | AttrKind::Arguments => {
                Self::List
            }
            AttrKind::Bool => Self::Condition,
            AttrKind::Text | AttrKind::ReduceOp | AttrKind::Purity => Self::Text,
            AttrKind::DType => Self::DType,
            AttrKind::Group | AttrKind::OptionalGroup => Self::Group,
            AttrKind::Type => Self::Type,
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Tensor => "a tensor",
            Self::Tensors => "several tensors",
            Self::Results => "several results",
            Self::Operator => "an operator",
            Self::Number => "a number",
            Self::Condition => "a condition",
            Self::Text => "a string",
            Self::DType => "a dtype",
            Self::Group => "a group",
            Self::List => "a list",
            Self::Type => "a type",
        }
    }
}

/// An index into [`Rule::variables`].
pub(crate) type Slot = usize;

#[derive(Clone, Debug)]
pub(crate) struct Variable {
    /// Each `_` is a variable of its own.
    pub name: String,
    pub span: Span,
    pub sort: Sort,
    /// What an operator variable can stand for.
    pub members: Vec<Op>,
}

/// Both a pattern and a recipe. As a pattern, variables bind, applications match, and anything
/// else is computed once the variables are bound and must equal what stands in its place.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Term {
    Variable(Slot),
    Constant(Attr),
    /// The group of all ranks.
    World,
    /// The ranks of each node of the cluster.
    Nodes,
    List(Vec<Term>),
    Apply(Application),
    Function(&'static Function, Vec<Term>),
    If(Box<[Term; 3]>),
    /// The term once for each tensor of a variadic variable. In a pattern, the term is the variable.
    Each(Slot, Box<Term>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Application {
    pub head: Head,
    /// A declared operator's optional tensors are among them, as `none` if they are left out.
    pub operands: Vec<Term>,
    /// An attribute that is left out has its default, or under an operator variable whatever
    /// value it had in the match.
    pub attrs: Vec<(Arc<str>, Term)>,
}

impl Application {
    /// The operands, and then the values of the attributes.
    pub fn arguments(&self) -> impl DoubleEndedIterator<Item = &Term> {
        self.operands.iter().chain(self.attrs.iter().map(|(_, term)| term))
    }

    /// The term that is written for the attribute `name`, if there is one.
    pub fn attr(&self, name: &str) -> Option<&Term> {
        self.attrs.iter().find(|(written, _)| **written == *name).map(|(_, term)| term)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Head {
    Op(Op),
    Variable(Slot),
    Declared(Arc<Declaration>),
}

impl Term {
    /// This term and every term inside it, each before its own parts.
    pub fn subterms(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            let term = pending.pop()?;
            match term {
                Self::Variable(_) | Self::Constant(_) | Self::World | Self::Nodes => {}
                Self::List(items) | Self::Function(_, items) => pending.extend(items.iter().rev()),
                Self::If(parts) => pending.extend(parts.iter().rev()),
                Self::Each(_, term) => pending.push(term),
                Self::Apply(application) => pending.extend(application.arguments().rev()),
            }
            Some(term)
        })
    }

    /// This term with each outermost part for which `new` gives a term replaced by that.
    pub fn replaced(&self, new: &dyn Fn(&Self) -> Option<Self>) -> Self {
        let all = |terms: &[Self]| terms.iter().map(|term| term.replaced(new)).collect();
        new(self).unwrap_or_else(|| match self {
            Self::Variable(_) | Self::Constant(_) | Self::World | Self::Nodes => self.clone(),
            Self::List(items) => Self::List(all(items)),
            Self::Function(function, arguments) => Self::Function(function, all(arguments)),
            Self::If(parts) => Self::If(parts.each_ref().map(|part| part.replaced(new)).into()),
            Self::Each(slot, term) => Self::Each(*slot, term.replaced(new).into()),
            Self::Apply(Application { head, operands, attrs }) => {
                let attrs = attrs.iter().map(|(name, term)| (name.clone(), term.replaced(new)));
                let (head, operands) = (head.clone(), all(operands));
                Self::Apply(Application { head, operands, attrs: attrs.collect() })
            }
        })
    }

    /// A call of the built-in function `name`.
    pub fn function(name: &str, arguments: impl Into<Vec<Self>>) -> Self {
        let function = Function::named(name).expect("the language has this function");
        Self::Function(function, arguments.into())
    }

    /// `self` if the optional `argument` is given, and else the constant `otherwise`.
    pub fn if_given(self, argument: Self, otherwise: Attr) -> Self {
        Self::If([Self::function("given", [argument]), self, Self::Constant(otherwise)].into())
    }

    pub fn application(&self) -> Option<&Application> {
        if let Self::Apply(application) = self { Some(application) } else { None }
    }

    /// Every occurrence of a variable.
    pub fn slots(&self) -> Vec<Slot> {
        self.subterms().filter_map(Self::slot).collect()
    }

    /// The variable that this term is, or that stands for its operator.
    fn slot(&self) -> Option<Slot> {
        match (self, self.application().map(|call| &call.head)) {
            (Self::Variable(slot), _) | (_, Some(Head::Variable(slot))) => Some(*slot),
            _ => None,
        }
    }

    /// The variables that matching this term binds.
    pub fn bound_slots(&self) -> Vec<Slot> {
        match self {
            Self::Variable(slot) | Self::Each(slot, _) => vec![*slot],
            Self::List(items) => {
                let variables = items.iter().filter(|item| matches!(item, Self::Variable(_)));
                variables.flat_map(Self::bound_slots).collect()
            }
            Self::Apply(call) => {
                call.arguments().flat_map(Self::bound_slots).chain(self.slot()).collect()
            }
            _ => vec![],
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Guard {
    pub condition: Term,
    pub span: Span,
    /// As it was written, on one line.
    pub text: String,
    /// Written under `limit`: the rule is true without it, but would flood the search.
    pub only_limits: bool,
}

/// A branch of an `if`, a side of an `or` or an `and`, or an item of the list after `in`.
#[derive(Clone, Debug)]
pub(crate) struct Branch {
    /// The term that chooses, and which of its branches or items this is.
    pub choice: Term,
    pub arm: usize,
    /// Where it is written, or where the rule uses the pack's `let` that holds it.
    pub span: Span,
    /// Where it is written, in whichever file.
    pub written: Span,
    /// Whether the checker must reach it.
    pub is_required: bool,
}

impl Branch {
    /// Each use of a `let` makes a copy of the branches in it.
    pub fn is_same_text(&self, other: &Self) -> bool {
        (&self.written, self.arm) == (&other.written, other.arm)
    }
}

/// Why a rule is held to be true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Basis {
    /// The checker finds no counterexample.
    Checked,
    /// Its author says so.
    Trusted,
    /// It is an operator's `equals`.
    Definition,
    /// It follows from an operator's property, which can be checked only against an `equals`.
    Property { is_checked: bool },
}

/// One direction of a rule. A two-way rule is two of these with one name, and a rule whose left side
/// is a call with several results is one for each.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub name: String,
    pub doc: String,
    pub source: Arc<Source>,
    /// Where its name is written.
    pub span: Span,
    pub variables: Vec<Variable>,
    /// Applications, as many as `right` has terms.
    pub left: Vec<Term>,
    pub right: Vec<Term>,
    pub guards: Vec<Guard>,
    pub branches: Vec<Branch>,
    pub numerics: Numerics,
    /// The range of float precisions in which it applies, judged by the narrowest in a match.
    pub floats: (Bound<Floats>, Bound<Floats>),
    /// Whether computing the right side as the left one would break the promise of `reassociate`.
    pub is_irreversible: bool,
    pub stages: Vec<Stage>,
    /// The right-to-left direction of a two-way rule.
    pub reversed: bool,
    pub basis: Basis,
    /// What a plan that uses it takes on trust, in words for the user.
    pub assumption: Option<String>,
    /// The relative error that a lossy rule may add.
    pub tolerance: Option<f64>,
}

impl Rule {
    /// Names the rule, and its direction if reversed, at the start of a message.
    pub fn title(&self) -> String {
        format!("rule `{}`{}", self.name, if self.reversed { ", from right to left," } else { "" })
    }

    /// Whether it is made from an operator's declaration.
    pub fn is_derived(&self) -> bool {
        matches!(self.basis, Basis::Definition | Basis::Property { .. })
    }

    /// Whether the checker leaves it alone.
    pub fn is_trusted(&self) -> bool {
        matches!(self.basis, Basis::Trusted | Basis::Property { is_checked: false })
    }

    /// Every term of its sides and guards, at any depth.
    pub fn subterms(&self) -> Vec<&Term> {
        let guards = self.guards.iter().map(|guard| &guard.condition);
        self.left.iter().chain(&self.right).chain(guards).flat_map(Term::subterms).collect()
    }

    /// The arguments of each function that asks whether matrices are symmetric.
    pub fn symmetric_terms(&self) -> impl Iterator<Item = &[Term]> {
        self.subterms().into_iter().filter_map(|term| match term {
            Term::Function(function, arguments) if function.asks_for_symmetry() => {
                Some(&**arguments)
            }
            _ => None,
        })
    }

    /// Whether it replaces a reduction across ranks with other collectives. Those may depend on a
    /// size that the reduction does not, such as the length of a local sum.
    pub fn undoes_reduction(&self) -> bool {
        let reduces = |side: &[Term]| {
            let mut calls = side.iter().flat_map(Term::subterms).filter_map(Term::application);
            calls.any(|call| matches!(call.head, Head::Op(Op::AllReduce | Op::ReduceScatter)))
        };
        reduces(&self.left) && !reduces(&self.right)
    }

    /// Whether the root with this index is written within the first.
    pub fn is_in_first_root(&self, root: usize) -> bool {
        self.left[0].subterms().any(|part| *part == self.left[root])
    }
}

/// A graph beside the rules, with the rules that must and must not apply to it.
#[derive(Clone, Debug)]
pub(crate) struct Test {
    pub name: String,
    /// Where its name is written.
    pub span: Span,
    pub fires: Vec<String>,
    pub silent: Vec<String>,
    pub numerics: Numerics,
    /// Whether the plan is chosen for time and not for bytes.
    pub for_time: bool,
    pub graph: Span,
}

/// One rule file.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pack {
    /// The file's name without its folder and extension.
    pub name: String,
    pub doc: String,
    pub source: Arc<Source>,
    pub built_in: bool,
    /// The packs that it uses, directly or not, as indices into the rule set.
    pub uses: Vec<usize>,
    pub classes: Vec<NamedClass>,
    pub lets: Vec<Let>,
    pub operators: Vec<Arc<Declaration>>,
    pub rules: Vec<Arc<Rule>>,
    pub tests: Vec<Test>,
}

impl Pack {
    /// Makes each rule aggressive beyond the dtypes in which it keeps its promise.
    pub fn confine(&mut self, kept: &[Validity]) {
        let parts = |(rule, &Validity { floats, is_irreversible }): (&Arc<Rule>, &Validity)| {
            let part = |numerics, floats| {
                Arc::new(Rule { numerics, floats, is_irreversible, ..Rule::clone(rule) })
            };
            let beyond = (Bound::Excluded(floats), Bound::Unbounded);
            let within = part(rule.numerics, (Bound::Unbounded, Bound::Included(floats)));
            let beyond = (floats < Floats::All).then(|| part(Numerics::Aggressive, beyond));
            std::iter::once(within).chain(beyond)
        };
        self.rules = self.rules.iter().zip(kept).flat_map(parts).collect();
    }
}

/// A `let` of a whole pack. Its sorts are checked where it is used.
#[derive(Clone, Debug)]
pub(crate) struct Let {
    pub doc: String,
    pub binding: Arc<Binding>,
}

#[derive(Clone, Debug)]
pub(crate) struct NamedClass {
    pub name: String,
    pub doc: String,
    /// Where its name is written.
    pub span: Span,
    pub members: Vec<Op>,
}
