//! Makes the rules for an operator's property from `rules/templates/properties.rules`, which says
//! how its stand-ins and their variables are read. Knows no rewrite itself.

use std::sync::{Arc, LazyLock};

use itertools::Itertools;

use crate::diagnostic::Source;
use crate::dsl::{
    Application, Basis, Declaration, Guard, Head, Pack, Property, Rule, Slot, Term, TokenKind,
    Variable, parse, tokens,
};
use crate::ir::Attr;

static TEMPLATES: LazyLock<Pack> = LazyLock::new(|| {
    let text = include_str!("../../../rules/templates/properties.rules");
    let source = Source::new("rules/templates/properties.rules", text);
    let (file, mut problems) = parse(&source);
    let pack = super::fill(Pack { source, ..Pack::default() }, &file, &[], true, &mut problems);
    assert!(problems.is_empty(), "{}", problems.iter().format("\n"));
    pack
});

/// `variables` has one for each parameter of the `declaration`.
pub(super) fn property_rules(
    declaration: &Arc<Declaration>,
    variables: &[Variable],
    property: &Property,
) -> Vec<Rule> {
    let stand_in = if property.dims.is_some() { "independent" } else { "linear" };
    let templates = TEMPLATES.rules.iter().filter_map(|template| {
        let (name, call) = template.left[0].subterms().find_map(stand_in_of)?;
        (name == stand_in).then_some((template, call))
    });
    let all = templates.cartesian_product(0..declaration.results());
    all.map(|((template, matched), result)| {
        Instance { template, matched, declaration, property, result }.rule(variables)
    })
    .collect()
}

fn stand_in_of(term: &Term) -> Option<(&str, &Application)> {
    let call = term.application()?;
    let Head::Declared(declaration) = &call.head else { return None };
    Some((&declaration.name, call))
}

/// One template, for one result of one operator.
struct Instance<'a> {
    template: &'a Rule,
    /// The call of the stand-in on the template's left side.
    matched: &'a Application,
    declaration: &'a Arc<Declaration>,
    property: &'a Property,
    result: usize,
}

impl Instance<'_> {
    fn rule(&self, parameters: &[Variable]) -> Rule {
        let Self { template, declaration, property, .. } = *self;
        let own = template.variables.iter().map(|variable| Variable {
            name: self.renamed(&variable.name, None).to_owned(),
            span: property.span.clone(),
            ..variable.clone()
        });
        let (target, name, text) = (&declaration.target, &declaration.name, &property.text);
        Rule {
            name: format!("{name}_{}", template.name),
            source: declaration.source.clone(),
            span: property.span.clone(),
            variables: own.chain(parameters.iter().cloned()).collect(),
            left: vec![self.term(&template.left[0])],
            right: vec![self.term(&template.right[0])],
            guards: template.guards.iter().flat_map(|guard| self.guards(guard)).collect(),
            branches: vec![],
            basis: Basis::Property { is_checked: declaration.definition.is_some() },
            assumption: Some(format!(
                "`{target}` is `{text}`, as the declaration of `{name}` says"
            )),
            ..template.clone()
        }
    }

    /// The variable of the template that stands for the parameter in this slot.
    fn role(&self, parameter: Slot) -> &'static str {
        match self.declaration.parameters[parameter].kind {
            Some(_) => "setting",
            None if parameter == self.property.operand => "x",
            None if self.property.partners.contains(&parameter) => "cut",
            None => "whole",
        }
    }

    fn is_named(&self, term: &Term, name: &str) -> bool {
        let Term::Variable(slot) = term else { return false };
        self.template.variables.get(*slot).is_some_and(|variable| variable.name == name)
    }

    /// The user's name for a variable of the template, as it stands for `parameter`.
    fn renamed<'n>(&'n self, name: &'n str, parameter: Option<Slot>) -> &'n str {
        let mut slots = parameter.into_iter().chain([self.property.operand]);
        slots
            .find(|&slot| self.role(slot) == name)
            .map_or(name, |x| &self.declaration.parameters[x].name)
    }

    fn variable(&self, parameter: Slot) -> Term {
        Term::Variable(self.template.variables.len() + parameter)
    }

    /// `term` with the parameter's own variable in the place of its role's, or else `absent` where
    /// the call leaves the parameter out.
    fn for_parameter(&self, term: &Term, parameter: Slot, absent: Attr) -> Term {
        let (role, own) = (self.role(parameter), self.variable(parameter));
        let term = term.replaced(&|part| self.is_named(part, role).then(|| own.clone()));
        match self.declaration.parameters[parameter].is_optional() && term != own {
            true => term.if_given(own, absent),
            false => term,
        }
    }

    /// What a `call` of the stand-in passes to the parameter in this slot.
    fn argument(&self, call: &Application, parameter: Slot) -> Term {
        let operand = match self.role(parameter) {
            "setting" => return self.variable(parameter),
            "x" => return self.term(&call.operands[0]),
            "cut" => &call.operands[1],
            _ => &call.operands[call.operands.len() - 1],
        };
        self.for_parameter(&self.term(operand), parameter, Attr::None)
    }

    fn term(&self, term: &Term) -> Term {
        term.replaced(&|part| {
            if let Some((_, call)) = stand_in_of(part) {
                let call = self.declaration.call(|parameter| self.argument(call, parameter));
                return Some(self.declaration.result(&call, self.result));
            }
            let dims = self.property.dims.as_ref().filter(|_| self.is_named(part, "dims"))?;
            Some(dims.replaced(&|part| match part {
                Term::Variable(parameter) => Some(self.argument(self.matched, *parameter)),
                _ => None,
            }))
        })
    }

    /// A guard on a role holds for each parameter that has it.
    fn guards(&self, guard: &Guard) -> Vec<Guard> {
        let condition = self.term(&guard.condition);
        let with = |condition: Term, parameter: Option<Slot>| {
            let mut text = guard.text.clone();
            let names = tokens(&guard.text, 0..text.len()).filter(|x| x.kind == TokenKind::Name);
            for name in names.collect_vec().into_iter().rev() {
                text.replace_range(name.span, self.renamed(name.text, parameter));
            }
            Guard { condition, text, span: self.property.span.clone(), ..*guard }
        };
        let mut roles = ["cut", "whole", "setting"].into_iter();
        let Some(role) = roles.find(|role| condition.subterms().any(|x| self.is_named(x, role)))
        else {
            return vec![with(condition, None)];
        };
        let parameters = (0..self.declaration.parameters.len()).filter(|&x| self.role(x) == role);
        parameters.map(|x| with(self.for_parameter(&condition, x, true.into()), Some(x))).collect()
    }
}
