//! Writes a rule as text.

use itertools::Itertools;

use super::terms::replaced;
use crate::dsl::{Application, BUILT_IN_CLASSES, Head, Numerics, Rule, Slot, Sort, Term, Variable};
use crate::ir::Op;

/// An expression that occurs twice gets a name if it has this many parts.
const WORTH_A_NAME: usize = 4;

/// The text of `rule`, without its doc comment and in no particular layout.
pub(super) fn spell(rule: &Rule) -> String {
    let uses = roots(rule).flat_map(Term::slots).counts();
    let classes = rule.variables.iter().enumerate();
    let classes = classes.filter(|(slot, x)| x.sort == Sort::Operator && uses.contains_key(slot));
    let classes = classes.map(|(_, x)| format!("{}: {}", x.name, class(&x.members))).join(", ");
    let classes = if classes.is_empty() { classes } else { format!("({classes})") };

    let (rule, lets) = with_lets(rule);
    let name = |slot: Slot| {
        let Variable { name, sort, .. } = &rule.variables[slot];
        match uses.get(&slot) == Some(&1) && *sort != Sort::Operator {
            true => "_".to_owned(),
            false => name.clone(),
        }
    };
    let text = |term: &Term| expression(term, &name);
    let clause = |keyword: &str, only_limits: bool| {
        let guards = rule.guards.iter().filter(|guard| guard.only_limits == only_limits);
        let listed = guards.map(|guard| text(&guard.condition)).join(", ");
        (!listed.is_empty()).then(|| format!("{keyword} {listed}"))
    };
    let lets =
        lets.iter().rev().map(|(slot, term)| format!("let {} = {}", name(*slot), text(term)));
    let numerics = format!("numerics {}", rule.numerics.name());
    let clauses = [
        Some(format!("{} => {}", text(&rule.left[0]), text(&rule.right[0]))),
        clause("where", false),
        clause("limit", true),
        (rule.numerics != Numerics::default()).then_some(numerics),
        rule.is_irreversible.then(|| "irreversible".to_owned()),
    ];
    let body = lets.chain(clauses.into_iter().flatten()).join("\n");
    format!("rule {}{classes} {{\n{body}\n}}\n", rule.name)
}

fn roots(rule: &Rule) -> impl Iterator<Item = &Term> {
    let guards = rule.guards.iter().map(|guard| &guard.condition);
    rule.left.iter().chain(&rule.right).chain(guards)
}

/// `rule` with a new variable for each long expression that it repeats, and what each stands for.
/// The longest comes first.
fn with_lets(rule: &Rule) -> (Rule, Vec<(Slot, Term)>) {
    let (mut rule, mut lets) = (rule.clone(), Vec::<(Slot, Term)>::new());
    let mut tensors = ["inner", "other", "third"].into_iter();
    let mut attrs = ["k", "m", "n"].into_iter();
    loop {
        let all = roots(&rule).chain(lets.iter().map(|(_, term)| term)).flat_map(Term::subterms);
        let long = all.filter(|term| term.subterms().count() >= WORTH_A_NAME).collect_vec();
        let repeated = long.iter().filter(|term| long.iter().filter(|x| x == term).count() > 1);
        let Some(term) = repeated.max_by_key(|term| term.subterms().count()).copied().cloned()
        else {
            return (rule, lets);
        };
        let Some(name) =
            (if term.application().is_some() { &mut tensors } else { &mut attrs }).next()
        else {
            return (rule, lets);
        };
        let slot = rule.variables.len();
        let named = |other: &Term| (*other == term).then_some(Term::Variable(slot));
        rule = replaced(&rule, &named);
        rule.variables.push(Variable { name: name.to_owned(), ..rule.variables[0].clone() });
        lets.iter_mut().for_each(|(_, value)| *value = value.replaced(&named));
        lets.push((slot, term));
    }
}

/// The name of the class that has these members, or else their union.
pub(super) fn class(members: &[Op]) -> String {
    match BUILT_IN_CLASSES.iter().find(|class| class.members() == members) {
        Some(class) => class.name.to_owned(),
        None => members.iter().map(|op| op.name()).join(" | "),
    }
}

fn expression(term: &Term, name: &dyn Fn(Slot) -> String) -> String {
    let all = |terms: &[Term]| terms.iter().map(|term| expression(term, name)).collect_vec();
    match term {
        Term::Variable(slot) => name(*slot),
        Term::Constant(value) => value.to_string(),
        Term::World => "world".to_owned(),
        Term::Nodes => "nodes".to_owned(),
        Term::List(items) => format!("[{}]", all(items).join(", ")),
        Term::Each(_, term) => format!("{}...", expression(term, name)),
        Term::If(parts) => {
            let [condition, then, otherwise] = parts.each_ref().map(|x| expression(x, name));
            format!("if {condition} then {then} else {otherwise}")
        }
        Term::Apply(Application { head, operands, attrs }) => {
            let (head, specs) = match head {
                Head::Op(op) => (op.name().to_owned(), op.info().attrs),
                Head::Variable(slot) => (name(*slot), &[][..]),
                Head::Declared(declaration) => (declaration.name.clone(), &[][..]),
            };
            let place = |attr: &str| specs.iter().position(|spec| spec.name == attr);
            let attrs = attrs.iter().sorted_by_key(|(attr, _)| place(attr));
            let attrs = attrs.map(|(attr, x)| format!("{attr}={}", expression(x, name)));
            format!("{head}({})", all(operands).into_iter().chain(attrs).format(", "))
        }
        Term::Function(function, arguments) => {
            // Operations group from the left, so only the first operand may be of equal strength.
            let operand = |index: usize| {
                let (inner, text) = (&arguments[index], expression(&arguments[index], name));
                if strength(inner) >= strength(term) + index { text } else { format!("({text})") }
            };
            match function.name {
                "not" => format!("not {}", operand(0)),
                "[]" => format!("{}[{}]", operand(0), expression(&arguments[1], name)),
                _ if function.usage.contains('(') => {
                    format!("{}({})", function.name, all(arguments).join(", "))
                }
                infix => format!("{} {infix} {}", operand(0), operand(1)),
            }
        }
    }
}

/// How tightly the outermost operation of `term` binds.
fn strength(term: &Term) -> usize {
    match term {
        Term::If(_) => 0,
        Term::Function(function, _) => match function.name {
            "not" => 1,
            "==" | "!=" | "<" | "<=" | ">" | ">=" | "in" => 2,
            "+" | "-" => 3,
            "*" | "/" | "%" => 4,
            _ => 5,
        },
        _ => 5,
    }
}
