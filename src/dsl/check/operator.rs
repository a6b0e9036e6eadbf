//! Checks the declaration of a user's operator.

use std::ops::Bound::Unbounded;
use std::sync::Arc;

use super::term::{Place, Scope};
use super::{Checker, all};
use crate::dsl::declared::full_target;
use crate::dsl::syntax;
use crate::dsl::{
    Application, Declaration, Head, Numerics, PARAMETER_KINDS, Parameter, Rule, Sort, Stage, Term,
    Variable,
};
use crate::ir::Purity;

impl Checker<'_> {
    pub(super) fn operator(&mut self, operator: &syntax::Operator, doc: &str) {
        self.define("operator", &operator.name);
        let numerics = self.numerics(&operator.numerics);
        let Some((declaration, variables)) = self.declare(operator, doc) else {
            let name = &operator.name.text;
            return self.faulty.extend([name.clone(), format!("{name}_definition")]);
        };
        let declaration = Arc::new(declaration);
        if let Some(rule) = definition_rule(&declaration, variables, numerics) {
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
        let (name, span) = (&operator.name.text, &operator.name.span);
        let purities = [Purity::Pure, Purity::Nondeterministic, Purity::Ordered, Purity::Effectful];
        let purity = self.choice("purity", &operator.purity, &purities.map(|p| (p.name(), p)));
        let target = self.target(operator);
        self.once("type", operator.result.iter().map(|expr| &expr.span));
        self.once("equals", operator.definition.iter().map(|expr| &expr.span));
        let mut scope = Scope::new(self, &[]);
        let parameters =
            all(operator.parameters.iter().map(|parameter| scope.parameter(parameter)))?;
        let definition =
            operator.definition.first().map(|expr| scope.expect(expr, Sort::Tensor, Place::Value));
        let result = operator.result.first().map(|expr| scope.result_type(expr));
        let (variables, _) = scope.finish();
        let definition = definition.map_or(Some(None), |term| term.map(Some))?;
        let Some(result) = result.or(definition.clone().map(Some)) else {
            return self.refuse(span, format!("operator `{name}` needs a `type` or an `equals`"));
        };
        // A definition is expanded on import, before the cluster is known.
        if definition.iter().flat_map(Term::subterms).any(|term| *term == Term::Nodes) {
            return self.refuse(&operator.definition[0].span, "a declaration cannot use `nodes`");
        }
        if purity.is_none() && !operator.purity.is_empty() {
            return None;
        }
        // An operator with an `equals` is pure by default. Any other is assumed to have effects.
        let purity =
            purity.unwrap_or(if definition.is_some() { Purity::Pure } else { Purity::Effectful });
        if purity.has_effect() && definition.is_some() {
            return self.refuse(span, "an effectful operator cannot equal an expression");
        }
        let declaration = Declaration {
            name: name.clone(),
            doc: doc.to_owned(),
            source: self.pack.source.clone(),
            span: span.clone(),
            target: target?,
            parameters,
            purity,
            result: result?,
            definition,
        };
        Some((declaration, variables))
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

impl<'a> Scope<'a, '_, '_> {
    fn result_type(&mut self, expr: &'a syntax::Expr) -> Option<Term> {
        match self.term(expr, None, Place::Value)? {
            (term, Sort::Tensor | Sort::Type) => Some(term),
            _ => self.refuse(&expr.span, "expected a tensor, or `tensor(dtype, shape)`"),
        }
    }

    fn parameter(&mut self, parameter: &'a syntax::Parameter) -> Option<Parameter> {
        let kind = match &parameter.kind {
            Some(kind) => {
                Some(self.checker.choice("kind", std::slice::from_ref(kind), &PARAMETER_KINDS)?)
            }
            None => None,
        };
        let mut default = None;
        if let Some((expr, kind)) = parameter.default.as_ref().zip(kind) {
            let Term::Constant(value) = self.expect(expr, Sort::of(kind), Place::Value)? else {
                return self.refuse(&expr.span, "a default must be a constant");
            };
            let value = kind.canonical("the default", value, 0, None);
            default = Some(value.map_or_else(|why| self.refuse(&expr.span, why), Some)?);
        }
        self.declare(&parameter.name, kind.map_or(Sort::Tensor, Sort::of), vec![])?;
        Some(Parameter { name: parameter.name.text.clone(), kind, default })
    }
}

/// The rule that rewrites a call to its `equals`, so that other rules can match inside it.
fn definition_rule(
    declaration: &Arc<Declaration>,
    variables: Vec<Variable>,
    numerics: Numerics,
) -> Option<Rule> {
    let (mut operands, mut attrs) = (vec![], vec![]);
    for (slot, parameter) in declaration.parameters.iter().enumerate() {
        match parameter.kind {
            None => operands.push(Term::Variable(slot)),
            Some(_) => attrs.push((parameter.name.as_str().into(), Term::Variable(slot))),
        }
    }
    let head = Head::Declared(declaration.clone());
    Some(Rule {
        name: format!("{}_definition", declaration.name),
        doc: declaration.doc.clone(),
        source: declaration.source.clone(),
        span: declaration.span.clone(),
        variables,
        left: vec![Term::Apply(Application { head, operands, attrs })],
        right: vec![declaration.definition.clone()?],
        guards: vec![],
        numerics,
        floats: (Unbounded, Unbounded),
        is_irreversible: false,
        stages: vec![Stage::Algebra],
        reversed: false,
        is_definition: true,
    })
}
