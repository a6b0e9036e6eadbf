//! Checks a parsed file and turns it into a pack. What is wrong is reported and left out.

mod binding;
mod branch;
mod call;
mod growth;
mod operation;
mod operator;
mod property;
mod results;
mod rule;
mod template;
mod term;

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use super::class::nameable;
use super::syntax::{self, File, ItemKind, Name};
use super::{BUILT_IN_CLASSES, Declaration, NamedClass, Numerics, OBJECTIVES, Pack, Rule, Test};
use crate::diagnostic::{Diagnostic, Span};
use crate::ir::Op;

/// Adds the items of `file` to `pack`. `loaded` holds the packs that it imports, and `complete` says
/// that none of them had a mistake.
pub(super) fn fill(
    pack: Pack,
    file: &File,
    loaded: &[Pack],
    complete: bool,
    problems: &mut Vec<Diagnostic>,
) -> Pack {
    let (defined, faulty) = (HashMap::new(), file.broken.clone());
    let mut checker =
        Checker { pack, file, loaded, complete, problems, defined, faulty, reading: None };
    checker.lets();
    // Classes and operators first, so that a rule may stand above them.
    for item in &file.items {
        match &item.kind {
            ItemKind::Class { name, members } => checker.class(name, &item.doc, members),
            ItemKind::Operator(operator) => checker.operator(operator, &item.doc),
            _ => {}
        }
    }
    for item in &file.items {
        if let ItemKind::Rule(rule) = &item.kind {
            checker.rule(rule, &item.doc);
        }
    }
    for item in &file.items {
        if let ItemKind::Test(test) = &item.kind {
            checker.test(test);
        }
    }
    Pack { doc: file.doc(), ..checker.pack }
}

struct Checker<'a> {
    pack: Pack,
    file: &'a File,
    loaded: &'a [Pack],
    complete: bool,
    problems: &'a mut Vec<Diagnostic>,
    /// The items of this file by kind and name, the faulty ones too.
    defined: HashMap<(&'static str, String), Span>,
    /// The names of the items that were left out for a mistake.
    faulty: Vec<String>,
    /// The loaded pack whose `let` is being expanded, if it is not this one.
    reading: Option<usize>,
}

impl Checker<'_> {
    /// The pack that the expression at hand is written in.
    fn home(&self) -> &Pack {
        self.reading.map_or(&self.pack, |index| &self.loaded[index])
    }

    fn one_line(&self, span: &Span) -> String {
        self.home().source.text[span.clone()].split_whitespace().join(" ")
    }

    fn error(&self, span: &Span, message: impl Into<String>) -> Diagnostic {
        Diagnostic::error(message).at(&self.home().source, span.clone())
    }

    /// Records `problem`. Returns `None` so that a check can end on it.
    fn report<T>(&mut self, problem: Diagnostic) -> Option<T> {
        self.problems.push(problem);
        None
    }

    fn refuse<T>(&mut self, span: &Span, message: impl Into<String>) -> Option<T> {
        self.report(self.error(span, message))
    }

    fn warn(&mut self, span: &Span, message: String, help: Option<String>) {
        let warning = Diagnostic::warning(message).at(&self.pack.source, span.clone());
        self.problems.push(Diagnostic { help, ..warning });
    }

    /// Records `problem` of the unknown `name`, unless an earlier mistake may be why it is unknown.
    fn report_unknown<T>(&mut self, name: &str, problem: Diagnostic) -> Option<T> {
        if !self.complete || self.faulty.iter().any(|faulty| faulty == name) {
            return None;
        }
        let later = self.file.items.iter().find_map(|item| match &item.kind {
            ItemKind::Class { name: later, .. }
            | ItemKind::Operator(syntax::Operator { name: later, .. }) => {
                Some(later).filter(|later| later.text == name)
            }
            _ => None,
        });
        let is_defined = self.pack.classes.iter().any(|class| class.name == name)
            || self.declaration(name).is_some();
        self.report(match later.filter(|_| !is_defined) {
            None => problem,
            Some(later) => Diagnostic { help: None, ..problem }
                .label(&self.pack.source, later.span.clone(), "defined here")
                .note("a class or an operator can use only those that end above it"),
        })
    }

    /// Reports a duplicate, and points at both occurrences.
    fn repeated<T>(&mut self, first: &Span, second: &Span, message: String) -> Option<T> {
        let problem = self.error(second, message);
        self.report(problem.label(&self.home().source, first.clone(), "first here"))
    }

    /// Refuses each name that repeats an earlier one.
    fn distinct<'n>(&mut self, names: impl Iterator<Item = &'n Name> + Clone) {
        for again in names.clone().duplicates_by(|name| &name.text) {
            let first = names.clone().find(|name| name.text == again.text).unwrap_or(again);
            let message = format!("`{}` is defined twice", again.text);
            self.repeated::<()>(&first.span, &again.span, message);
        }
    }

    /// Refuses all but the first of the clauses `keyword` at `spans`.
    fn once<'s>(&mut self, keyword: &str, mut spans: impl Iterator<Item = &'s Span>) {
        let Some(first) = spans.next() else { return };
        for again in spans {
            self.repeated::<()>(first, again, format!("`{keyword}` is given twice"));
        }
    }

    /// This pack, then those that it uses.
    fn visible(&self) -> impl Iterator<Item = &Pack> + Clone {
        std::iter::once(self.home())
            .chain(self.home().uses.iter().map(|&index| &self.loaded[index]))
    }

    fn declaration(&self, name: &str) -> Option<Arc<Declaration>> {
        let mut operators = self.visible().flat_map(|pack| &pack.operators);
        operators.find(|operator| operator.name == name).cloned()
    }

    fn define(&mut self, kind: &'static str, name: &Name) {
        if let Some(first) = self.defined.insert((kind, name.text.clone()), name.span.clone()) {
            let message = format!("{kind} `{}` is defined twice", name.text);
            self.repeated::<()>(&first, &name.span, message);
        }
    }

    /// Looks up the word after a clause such as `stage`. A clause that is given twice is reported.
    fn choice<T: Copy>(
        &mut self,
        keyword: &str,
        given: &[Name],
        options: &[(&str, T)],
    ) -> Option<T> {
        self.once(keyword, given.iter().map(|name| &name.span));
        let name = given.first()?;
        if let Some((_, value)) = options.iter().find(|(option, _)| *option == name.text) {
            return Some(*value);
        }
        let known = options.iter().map(|(option, _)| *option);
        let problem = self.error(&name.span, format!("unknown {keyword} `{}`", name.text));
        let problem = problem.note(format!("it can be {}", known.clone().join(", ")));
        self.report(problem.suggest(&name.text, known))
    }

    fn numerics(&mut self, given: &[Name]) -> Numerics {
        self.choice("numerics", given, &Numerics::ALL.map(|class| (class.name(), class)))
            .unwrap_or_default()
    }

    /// The operators that a union of classes and operators stands for.
    fn members(&mut self, names: &[Name]) -> Option<Vec<Op>> {
        let classes = self.visible().flat_map(|pack| &pack.classes);
        let own = classes.map(|class| (class.name.clone(), class.members.clone()));
        let built_in = BUILT_IN_CLASSES.iter().map(|class| (class.name.into(), class.members()));
        let single = nameable().map(|op| (op.name().into(), vec![op]));
        let known = own.chain(built_in).chain(single).collect_vec();
        let resolved = names.iter().map(|Name { text, span }| {
            if let Some((_, members)) = known.iter().find(|(name, _)| name == text) {
                return Some(members.clone());
            }
            let problem = self.error(span, format!("unknown class or built-in operator `{text}`"));
            let names = known.iter().map(|(name, _)| name.as_str());
            self.report_unknown(text, problem.suggest(text, names))
        });
        let members: Vec<Vec<Op>> = all(resolved)?;
        Some(members.into_iter().flatten().sorted().dedup().collect())
    }

    fn class(&mut self, name: &Name, doc: &str, members: &[Name]) {
        self.define("class", name);
        let Some(members) = self.members(members) else {
            return self.faulty.push(name.text.clone());
        };
        let (span, doc) = (name.span.clone(), doc.to_owned());
        self.pack.classes.push(NamedClass { name: name.text.clone(), doc, span, members });
    }

    fn add_rule(&mut self, rule: Rule) {
        match self.pack.rules.iter().find(|earlier| is_same_rewrite(earlier, &rule)) {
            // A symmetric rule is its own reverse.
            Some(earlier) if earlier.name == rule.name => {}
            Some(earlier) => {
                let message = format!("rule `{}` repeats `{}`", rule.name, earlier.name);
                let (problem, first) = (self.error(&rule.span, message), earlier.span.clone());
                self.problems.push(problem.label(&earlier.source, first, "the same rewrite"));
            }
            None => self.pack.rules.push(Arc::new(rule)),
        }
    }

    fn test(&mut self, test: &syntax::Test) {
        self.define("test", &test.name);
        let checked = self.visible().flat_map(|pack| &pack.rules).map(|rule| rule.name.clone());
        let written =
            self.defined.keys().filter(|(kind, _)| *kind == "rule").map(|(_, name)| name.clone());
        let known = checked.chain(written).collect_vec();
        for Name { text, span } in test.fires.iter().chain(&test.silent) {
            if !known.contains(text) {
                let note = "a test sees the rules of its own file and of the packs that it uses";
                let problem = self.error(span, format!("unknown rule `{text}`")).note(note);
                self.report_unknown::<()>(text, problem.suggest(text, known.iter().map(|k| &**k)));
            }
        }
        for (fires, silent) in test.fires.iter().cartesian_product(&test.silent) {
            if fires.text == silent.text {
                let message = format!("`{}` cannot both fire and stay silent", fires.text);
                let problem = self.error(&silent.span, message);
                self.problems.push(problem.label(&self.pack.source, fires.span.clone(), "fires"));
            }
        }
        let texts = |names: &[Name]| names.iter().map(|name| name.text.clone()).collect();
        let checked = Test {
            name: test.name.text.clone(),
            span: test.name.span.clone(),
            fires: texts(&test.fires),
            silent: texts(&test.silent),
            numerics: self.numerics(&test.numerics),
            for_time: self.choice("objective", &test.objective, &OBJECTIVES) == Some(true),
            graph: test.graph.clone(),
        };
        self.pack.tests.push(checked);
    }
}

/// Whether two rules differ only in their names, those of their variables, and their numerics.
fn is_same_rewrite(a: &Rule, b: &Rule) -> bool {
    a.stages.iter().any(|stage| b.stages.contains(stage))
        && (&a.left, &a.right) == (&b.left, &b.right)
        && a.guards.iter().map(|g| &g.condition).eq(b.guards.iter().map(|g| &g.condition))
        && a.variables.iter().map(|v| &v.members).eq(b.variables.iter().map(|v| &v.members))
}

/// Like collecting into an `Option`, but goes on past a `None` so that every mistake is reported.
fn all<T>(items: impl Iterator<Item = Option<T>>) -> Option<Vec<T>> {
    items.collect_vec().into_iter().collect()
}
