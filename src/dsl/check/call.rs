//! Checks a call of an operator, a function or a `let`.

use itertools::Itertools;

use super::all;
use super::term::{Checked, Place, Scope};
use crate::diagnostic::Span;
use crate::dsl::class::{nameable, shared_attrs};
use crate::dsl::syntax::{Argument, ExprKind, Name};
use crate::dsl::{Application, BUILT_IN_CLASSES, Function, Head, Sort, Term, Variable};
use crate::ir::{Arity, Attr, AttrKind, ReduceOp};

/// The operands and attributes that an operator takes.
struct Signature {
    /// A call must fit one of these.
    arities: Vec<Arity>,
    attrs: Vec<Named>,
}

/// An attribute, or an optional tensor, which is also given by name.
struct Named {
    name: String,
    /// `None` for a tensor.
    kind: Option<AttrKind>,
    is_required: bool,
    /// Whether it is a declared operator's, and can be `none`.
    is_optional: bool,
}

impl Signature {
    /// Whether a call can have `fixed` operands, beside any that it unpacks with `...`.
    fn takes(&self, fixed: usize, unpacks: bool) -> bool {
        self.arities.iter().any(|arity| match *arity {
            Arity::Exactly(count) if unpacks => fixed <= count,
            _ => unpacks || arity.allows(fixed),
        })
    }

    /// The attributes that must be given and are not.
    fn lacking(&self, given: &[(String, Term)]) -> impl Iterator<Item = &String> {
        let required = self.attrs.iter().filter(|attr| attr.is_required).map(|attr| &attr.name);
        required.filter(|name| given.iter().all(|(other, _)| other != *name))
    }
}

impl Scope<'_, '_, '_> {
    pub fn call(
        &mut self,
        span: &Span,
        callee: &Name,
        arguments: &[Argument],
        hint: Option<Sort>,
        place: Place,
    ) -> Checked {
        let name = callee.text.as_str();
        let head = self.head(name);
        let (binding, function) = (self.binding(name, true), Function::named(name));
        // `not` is both, and its operand says which is meant.
        let function =
            function.filter(|_| head.is_none() || (name == "not" && hint == Some(Sort::Condition)));
        if binding.is_some() || function.is_some() {
            if let Some(odd) = arguments.iter().find(|given| !given.is_plain()) {
                let message = format!("`{name}` takes plain arguments, with no name or `...`");
                return self.refuse(&odd.value.span, message);
            }
            let values = arguments.iter().map(|argument| &argument.value);
            let Some(binding) = binding else { return self.function(function?, span, values) };
            let values = all(values.map(|value| self.let_argument(value, place)))?;
            return self.expand(binding, span, values, hint, place);
        }
        let Some(head) = head else { return self.unknown(callee, arguments, place) };
        if matches!(&head, Head::Declared(declaration) if declaration.purity.has_effect()) {
            let message = format!("`{name}` is effectful, so no rule may move it");
            let help = "declare it `purity pure` if it has no effect";
            return self.checker.report(self.checker.error(&callee.span, message).help(help));
        }
        let application = self.application(span, name, head, arguments, place)?;
        Some(match &application.head {
            Head::Declared(declaration) if declaration.results() == 1 => {
                (declaration.result(&application, 0), Sort::Tensor)
            }
            Head::Declared(_) => (Term::Apply(application), Sort::Results),
            Head::Op(op) if op.results() > 1 => (Term::Apply(application), Sort::Results),
            Head::Op(_) | Head::Variable(_) => (Term::Apply(application), Sort::Tensor),
        })
    }

    fn application(
        &mut self,
        span: &Span,
        name: &str,
        head: Head,
        arguments: &[Argument],
        place: Place,
    ) -> Option<Application> {
        let signature = self.signature(&head);
        let (named, unnamed): (Vec<_>, Vec<_>) =
            arguments.iter().partition(|argument| argument.label.is_some());
        let operands =
            all(unnamed.iter().map(|argument| self.unnamed(argument, Some(Sort::Tensor), place)));
        let attrs = all(named.iter().map(|argument| self.named(name, &signature, argument, place)));

        let fixed = unnamed.iter().filter(|argument| !argument.spread).count();
        if !signature.takes(fixed, fixed < unnamed.len()) {
            let takes = signature.arities.iter().map(Arity::to_string).unique().join(" or ");
            let problem = self.checker.error(span, format!("`{name}` takes {takes}, not {fixed}"));
            let labels = signature.attrs.iter().map(|attr| format!("`{}=`", attr.name)).join(", ");
            let has_unnamed_attrs = named.len() < signature.attrs.len() && fixed > 1;
            let what = match signature.attrs.iter().any(|attr| attr.kind.is_none()) {
                true => "attributes and optional tensors",
                false => "attributes",
            };
            return self.checker.report(match has_unnamed_attrs {
                true => problem.help(format!("{what} are given by name: {labels}")),
                false => problem,
            });
        }
        let labels = named.iter().filter_map(|argument| argument.label.as_ref());
        if let Some(twice) = labels.clone().duplicates_by(|label| &label.text).next() {
            let same = labels.filter(|label| label.text == twice.text);
            self.checker.once(&twice.text, same.map(|label| &label.span));
            return None;
        }
        let mut attrs = attrs?;
        let lacking = signature.lacking(&attrs).map(|name| format!("`{name}=`")).join(" and ");
        if !lacking.is_empty() {
            return self.refuse(span, format!("`{name}` needs {lacking}"));
        }
        let mut operands = operands?;
        if let Head::Declared(declaration) = &head {
            let optional = declaration.tensors().enumerate().filter(|(_, (_, p))| p.is_optional());
            for (position, (_, parameter)) in optional {
                if fixed < unnamed.len() {
                    let message = format!("`{name}` has optional tensors, so it takes no `...`");
                    return self.refuse(span, message);
                }
                let given = attrs.iter().position(|(name, _)| *name == parameter.name);
                let given = given.map_or(Term::Constant(Attr::None), |at| attrs.remove(at).1);
                operands.insert(position, given);
            }
        }
        let attrs = attrs.into_iter().sorted_by(|a, b| a.0.cmp(&b.0));
        let attrs = attrs.map(|(name, term)| (name.into(), term)).collect();
        Some(Application { head, operands, attrs })
    }

    /// A user's names come first, so that a later release's operators cannot break a pack.
    pub fn head(&self, name: &str) -> Option<Head> {
        let variable = self.slot(name).filter(|_| self.site.is_none());
        let variable = variable.filter(|&slot| self.variables[slot].sort == Sort::Operator);
        let declared = || self.checker.declaration(name).map(Head::Declared);
        let built_in = || nameable().find(|op| op.name() == name).map(Head::Op);
        variable.map(Head::Variable).or_else(declared).or_else(built_in)
    }

    fn signature(&self, head: &Head) -> Signature {
        let ops = match head {
            Head::Op(op) => std::slice::from_ref(op),
            Head::Variable(slot) => &self.variables[*slot].members,
            Head::Declared(declaration) => {
                let all = &declaration.parameters;
                let attrs =
                    all.iter().filter(|p| p.kind.is_some() || p.is_optional()).map(|p| Named {
                        name: p.name.clone(),
                        kind: p.kind,
                        is_required: p.default.is_none(),
                        is_optional: p.is_optional(),
                    });
                let attrs = attrs.collect_vec();
                return Signature { arities: vec![Arity::Exactly(all.len() - attrs.len())], attrs };
            }
        };
        let attrs = shared_attrs(ops).map(|spec| Named {
            name: spec.name.to_owned(),
            kind: Some(spec.kind),
            is_required: matches!(head, Head::Op(_)) && spec.default.is_none(),
            is_optional: false,
        });
        Signature {
            arities: ops.iter().map(|op| op.info().arity).collect(),
            attrs: attrs.collect(),
        }
    }

    fn named(
        &mut self,
        callee: &str,
        signature: &Signature,
        argument: &Argument,
        place: Place,
    ) -> Option<(String, Term)> {
        let (label, value) = (argument.label.as_ref()?, &argument.value);
        let Some(Named { name, kind, is_optional, .. }) =
            signature.attrs.iter().find(|attr| attr.name == label.text)
        else {
            let known = signature.attrs.iter().map(|attr| attr.name.as_str());
            let message = format!("`{callee}` has no attribute `{}`", label.text);
            let problem = self.checker.error(&label.span, message);
            let problem = match known.clone().join("`, `") {
                none if none.is_empty() => problem,
                some => problem.note(format!("it has `{some}`")),
            };
            return self.checker.report(problem.suggest(&label.text, known));
        };
        if argument.spread {
            return self.refuse(&value.span, "`...` cannot follow an attribute");
        }
        if *is_optional && matches!(&value.kind, ExprKind::Name(word) if word == "none") {
            return Some((name.clone(), Term::Constant(Attr::None)));
        }
        let term = self.expect(value, kind.map_or(Sort::Tensor, Sort::of), place)?;
        let Some(kind) = kind else { return Some((name.clone(), term)) };
        self.fits(*kind, name, &term, &value.span)?;
        if let (AttrKind::ReduceOp, Term::Variable(slot)) = (kind, &term) {
            let Variable { name, span, .. } = &self.variables[*slot];
            if ReduceOp::named(name).is_some() {
                let message = format!("`{name}` is a variable here, and matches every reduction");
                let help = format!("write `\"{name}\"` to match one");
                self.checker.warn(span, message, Some(help));
            }
            self.reductions.push(name.clone());
        }
        Some((name.clone(), term))
    }

    /// Refuses a constant that can be no attribute of `kind`, whatever the operands.
    pub fn fits(&mut self, kind: AttrKind, name: &str, term: &Term, span: &Span) -> Option<()> {
        let Term::Constant(value) = term else { return Some(()) };
        let loose = match kind {
            AttrKind::Dim => AttrKind::Int,
            AttrKind::Dims | AttrKind::Permutation => AttrKind::Ints,
            _ => kind,
        };
        if loose.canonical("", value.clone(), 0, None).is_ok() {
            return Some(());
        }
        let problem = self.checker.error(span, format!("`{name}` must be {}", kind.describe()));
        let problem = match value {
            Attr::Text(text) => problem.suggest(text, ReduceOp::NAMES.iter().copied()),
            _ => problem,
        };
        self.checker.report(problem)
    }

    fn unknown(&mut self, callee: &Name, arguments: &[Argument], place: Place) -> Checked {
        for argument in arguments.iter().filter(|argument| argument.is_plain()) {
            self.term(&argument.value, Some(Sort::Tensor), place);
        }
        let Name { text: name, span } = callee;
        let built_in = nameable().map(|op| op.name()).chain(Function::all().iter().map(|f| f.name));
        let declared = self.checker.visible().flat_map(|pack| &pack.operators);
        let known = built_in.chain(declared.map(|d| d.name.as_str())).chain(self.local_names());
        let problem = self.checker.error(span, format!("unknown operator or function `{name}`"));
        let problem = problem.suggest(name, known);
        let is_class = BUILT_IN_CLASSES.iter().any(|class| class.name == name)
            || self.checker.defined.contains_key(&("class", name.clone()));
        let help = format!("declare `(f: {name})` after the name of the rule, and call `f`");
        self.checker.report_unknown(name, if is_class { problem.help(help) } else { problem })
    }
}
