//! Checks the declaration of a user's operator.

use std::collections::HashMap;
use std::ops::Bound::Unbounded;
use std::sync::Arc;

use itertools::Itertools;

use super::template::property_rules;
use super::term::{Place, Scope};
use super::{Checker, all};
use crate::dsl::declared::full_target;
use crate::dsl::syntax::{self, Expr, ExprKind};
use crate::dsl::{
    Application, Basis, Declaration, Head, PARAMETER_KINDS, Parameter, Rule, Sort, Stage, Term,
    Variable,
};
use crate::ir::{Attr, AttrKind, Class, Purity};

impl Checker<'_> {
    pub(super) fn operator(&mut self, operator: &syntax::Operator, doc: &str) {
        self.define("operator", &operator.name);
        let Some((declaration, variables)) = self.declare(operator, doc) else {
            let name = &operator.name.text;
            return self.faulty.extend([name.clone(), format!("{name}_definition")]);
        };
        let declaration = Arc::new(declaration);
        let properties = declaration.properties.iter();
        let laws =
            properties.flat_map(|property| property_rules(&declaration, &variables, property));
        let laws = laws.sorted_by(|a, b| a.name.cmp(&b.name));
        for rule in definition_rules(&declaration, &variables).chain(laws) {
            self.defined.insert(("rule", rule.name.clone()), rule.span.clone());
            self.pack.rules.push(Arc::new(rule));
        }
        self.pack.operators.push(declaration);
    }

    fn declare(
        &mut self,
        operator: &syntax::Operator,
        doc: &str,
    ) -> Option<(Declaration, Vec<Variable>)> {
        let numerics = self.numerics(&operator.numerics);
        let purities = [Purity::Pure, Purity::Nondeterministic, Purity::Ordered, Purity::Effectful];
        let purity = self.choice("purity", &operator.purity, &purities.map(|p| (p.name(), p)));
        let target = self.target(operator);
        self.once("type", operator.types.iter().map(|exprs| &exprs[0].span));
        self.once("equals", operator.definition.iter().map(|exprs| &exprs[0].span));
        self.once("price", operator.price.iter().map(|expr| &expr.span));

        let mut scope = Scope::new(self, &operator.bindings);
        let parameters =
            all(operator.parameters.iter().map(|parameter| scope.parameter(parameter)))?;
        let equals = operator.definition.first().into_iter().flatten();
        let equals = all(equals.map(|expr| scope.tensors(expr, Place::Value)));
        let writes = scope.writes(operator, &parameters);
        let types = all(operator.types.first().into_iter().flatten().map(|x| scope.result_type(x)));
        let conditions = all(operator.guards.iter().map(|guard| scope.guard(guard, false)));
        let price = all(operator.price.iter().map(|x| scope.expect(x, Sort::Number, Place::Value)));
        let properties = all(operator.properties.iter().map(|property| scope.property(property)));
        let (variables, unused_bindings) = scope.finish();
        if purity.is_none() && !operator.purity.is_empty() {
            return None;
        }

        let (equals, types) = (equals?.concat(), types?);
        let returns = equals.len().max(types.len());
        let is_defined = !equals.is_empty() || !operator.writes.is_empty();
        let definition = Some([equals, writes?].concat()).filter(|_| is_defined);
        let terms = || definition.iter().flatten().flat_map(Term::subterms);
        let heads = || terms().filter_map(Term::application).map(|Application { head, .. }| head);
        let communicates = heads().any(|head| match head {
            Head::Declared(inner) => inner.communicates,
            _ => matches!(head, Head::Op(op) if op.is(Class::Collective)),
        });
        let knows_ranks = parameters.iter().any(|p| p.kind == Some(AttrKind::Group))
            || terms().contains(&Term::World)
            || heads().any(|head| matches!(head, Head::Declared(inner) if inner.knows_ranks));
        // An operator of which nothing but its type is known is assumed to have effects.
        let is_described = definition.is_some() || !operator.properties.is_empty();
        let declaration = Declaration {
            name: operator.name.text.clone(),
            doc: doc.to_owned(),
            source: self.pack.source.clone(),
            span: operator.name.span.clone(),
            target: target.clone().unwrap_or_default(),
            parameters,
            conditions: conditions?,
            purity: purity.unwrap_or(if is_described { Purity::Pure } else { Purity::Effectful }),
            numerics,
            returns,
            types,
            definition,
            communicates,
            knows_ranks,
            price: price?.pop(),
            properties: properties?.into_iter().flatten().collect(),
        };
        self.warn_of_unused(&unused_bindings);
        self.complete(operator, &declaration)?;
        self.consistent(operator, &declaration)?;
        target.map(|_| (declaration, variables))
    }

    /// Each result needs a type, and a definition must cover them all.
    fn complete(&mut self, operator: &syntax::Operator, declared: &Declaration) -> Option<()> {
        let Declaration { name, span, returns, types, definition, .. } = declared;
        if declared.results() == 0 {
            return self.refuse(span, format!("operator `{name}` needs a `type` or an `equals`"));
        }
        let written = || declared.written().map(|slot| &declared.parameters[slot]);
        if *returns == 1 && declared.results() > 1 && written().all(Parameter::is_optional) {
            let message = "an operator that returns one tensor cannot write only optional ones";
            let help = "make one of them required; calls that leave it out cannot be described";
            return self.report(self.error(span, message).help(help));
        }
        let Some(definition) = definition else { return Some(()) };
        let needed = declared.written().filter(|&slot| !declared.excludes(slot));
        let mut needed = needed.map(|slot| &declared.parameters[slot].name);
        if let Some(lacking) = needed.find(|&x| operator.writes.iter().all(|(y, _)| y.text != *x)) {
            let problem =
                self.error(span, format!("`{name}` does not say what it writes to `{lacking}`"));
            return self.report(problem.help(format!("add `writes {lacking} = ...`")));
        }
        let equals = definition.len() - written().count();
        if !types.is_empty() && types.len() != equals {
            let message = format!("`type` gives {} results, and `equals` {equals}", types.len());
            let help = "`equals` lists all that the operator returns, and then needs no `type`";
            return self.report(self.error(&operator.types[0][0].span, message).help(help));
        }
        Some(())
    }

    /// Refuses clauses that contradict each other.
    fn consistent(&mut self, operator: &syntax::Operator, declared: &Declaration) -> Option<()> {
        let Declaration { span, purity, definition, price, properties, .. } = declared;
        let conditions = declared.conditions.iter().map(|guard| &guard.condition);
        let terms =
            definition.iter().flatten().chain(&declared.types).chain(price).chain(conditions);
        // A call is described on import, before the cluster is known.
        if terms.flat_map(Term::subterms).contains(&Term::Nodes) {
            let place = operator.definition.first().map_or(span, |exprs| &exprs[0].span);
            return self.refuse(place, "a declaration cannot use `nodes`");
        }
        if purity.has_effect() && definition.is_some() {
            return self.refuse(span, "an effectful operator cannot equal an expression");
        }
        if let Some(Term::Constant(value)) = price
            && value.to_real().is_none_or(|time| !(time.at(0) > 0.0 && time.at(0).is_finite()))
        {
            return self.refuse(&operator.price[0].span, "a price is a positive number of µs");
        }
        if let Some(property) = properties.first() {
            if purity.has_effect() {
                let message = "no rule may move an effectful operator, so it can have no property";
                return self.refuse(&property.span, message);
            }
            if declared.knows_ranks {
                let message = "an operator that names a group can have no property";
                let note = "a property is a law of the work that each rank does alone";
                return self.report(self.error(&property.span, message).note(note));
            }
        }
        if declared.knows_ranks && definition.is_none() && !purity.has_effect() {
            let message = "an operator that takes a group may communicate, and does not say how";
            let help = "give it an `equals`, or leave out `purity` so that no rule moves it";
            return self.report(self.error(span, message).help(help));
        }
        Some(())
    }

    fn target(&mut self, operator: &syntax::Operator) -> Option<String> {
        self.once("torch", operator.torch.iter().map(|name| &name.span));
        let example = "write it as under `torch.ops`, such as `torch \"vllm.all_reduce\"`";
        let Some(name) = operator.torch.first() else {
            let problem = self.error(&operator.name.span, "an operator needs its PyTorch name");
            return self.report(problem.help(example));
        };
        let target = full_target(&name.text);
        if !target.contains('.') {
            let problem = self.error(&name.span, "this PyTorch name has no namespace");
            return self.report(problem.help(example));
        }
        let packs = self.loaded.iter().chain([&self.pack]);
        let earlier = packs.flat_map(|pack| &pack.operators).find(|other| other.target == target);
        let Some(other) = earlier.cloned() else { return Some(target) };
        let problem = self.error(&name.span, format!("`{target}` is declared twice"));
        self.report(problem.label(&other.source, other.span.clone(), "first declared here"))
    }
}

impl Scope<'_, '_, '_> {
    fn result_type(&mut self, expr: &Expr) -> Option<Term> {
        match self.term(expr, None, Place::Value)? {
            (term, Sort::Tensor | Sort::Type) => Some(term),
            _ => self.refuse(&expr.span, "expected a tensor, or `tensor(dtype, shape)`"),
        }
    }

    /// The values of the `writes` clauses, one for each written parameter. One with none keeps its value.
    fn writes(
        &mut self,
        operator: &syntax::Operator,
        parameters: &[Parameter],
    ) -> Option<Vec<Term>> {
        let known = self.checker.problems.len();
        self.checker.distinct(operator.writes.iter().map(|(name, _)| name));
        let values = operator.writes.iter().map(|(name, expr)| {
            let (text, value) = (&name.text, self.expect(expr, Sort::Tensor, Place::Value));
            let problem =
                self.checker.error(&name.span, format!("`{text}` is not a written parameter"));
            let problem = match self.slot(text) {
                Some(slot) if parameters[slot].is_written => return Some((slot, value?)),
                Some(slot) if parameters[slot].kind.is_none() => {
                    problem.help(format!("declare it as `{text}: written`"))
                }
                _ => problem
                    .suggest(text, parameters.iter().filter(|p| p.is_written).map(|p| &*p.name)),
            };
            self.checker.report(problem)
        });
        let values = all(values).filter(|_| self.checker.problems.len() == known)?;
        let mut values: HashMap<_, _> = values.into_iter().collect();
        let written = parameters.iter().positions(|parameter| parameter.is_written);
        Some(written.map(|slot| values.remove(&slot).unwrap_or(Term::Variable(slot))).collect())
    }

    fn parameter(&mut self, parameter: &syntax::Parameter) -> Option<Parameter> {
        let kind = match &parameter.kind {
            Some(kind) => {
                self.checker.choice("kind", std::slice::from_ref(kind), &PARAMETER_KINDS)?
            }
            None => None,
        };
        let default = match &parameter.default {
            Some(expr) => Some(self.default(expr, kind)?),
            None => None,
        };
        let is_written = parameter.kind.is_some() && kind.is_none();
        let checked = Parameter { name: parameter.name.text.clone(), kind, is_written, default };
        self.declare(&parameter.name, checked.sort(), vec![]).map(|_| checked)
    }

    fn default(&mut self, expr: &Expr, kind: Option<AttrKind>) -> Option<Attr> {
        if matches!(&expr.kind, ExprKind::Name(word) if word == "none") {
            return Some(Attr::None);
        }
        let Some(kind) = kind else {
            let problem = self.checker.error(&expr.span, "a tensor's default can only be `none`");
            let help =
                "a parameter with no kind is a tensor; write `name: number = 1` for a number";
            return self.checker.report(problem.help(help));
        };
        let Term::Constant(value) = self.expect(expr, Sort::of(kind), Place::Value)? else {
            return self.refuse(&expr.span, "a default must be a constant");
        };
        let value = kind.canonical("the default", value, 0, None);
        value.map_or_else(|why| self.refuse(&expr.span, why), Some)
    }
}

/// The rules that rewrite each result of a call to its definition, so that others can match inside.
fn definition_rules(
    declaration: &Arc<Declaration>,
    variables: &[Variable],
) -> impl Iterator<Item = Rule> {
    let call = declaration.call(Term::Variable);
    let is_given = (0..declaration.returns).map(|_| true);
    let is_given = is_given.chain(declaration.written().map(|slot| !declaration.excludes(slot)));
    let results = declaration.definition.iter().flatten().enumerate().zip(is_given);
    results.filter(|(_, is_given)| *is_given).map(move |((index, value), _)| Rule {
        name: format!("{}_definition", declaration.name),
        doc: declaration.doc.clone(),
        source: declaration.source.clone(),
        span: declaration.span.clone(),
        variables: variables.to_vec(),
        left: vec![declaration.result(&call, index)],
        right: vec![value.clone()],
        guards: vec![],
        branches: vec![],
        numerics: declaration.numerics,
        floats: (Unbounded, Unbounded),
        is_irreversible: false,
        stages: vec![Stage::Algebra],
        reversed: false,
        basis: Basis::Definition,
        assumption: None,
        tolerance: None,
    })
}
