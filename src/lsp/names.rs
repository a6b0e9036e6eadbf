//! The names that can stand at the cursor, each with what it means and where it is defined.

use std::sync::Arc;

use gen_lsp_types::CompletionItemKind as Kind;
use itertools::Itertools;

use super::context::{Argument, CHOICES, CONNECTIVES, Context, Expected, clauses};
use super::workspace::Workspace;
use crate::diagnostic::{Source, Span};
use crate::dsl::syntax::ItemKind;
use crate::dsl::{
    BUILT_IN_CLASSES, CONSTANTS, Function, ITEM_KEYWORDS, Numerics, OBJECTIVES, PARAMETER_KINDS,
    Pack, RuleSet, Sort, Stage, Token, TokenKind, Variable, nameable, parse, shared_attrs,
    signature,
};
use crate::ir::{AttrKind, DType, Op, Purity, ReduceOp};

pub(super) struct Entry {
    /// What completion writes.
    pub label: String,
    pub kind: Kind,
    /// Its declaration, or a typical use.
    pub code: String,
    /// In Markdown.
    pub about: String,
    pub definition: Option<(Arc<Source>, Span)>,
}

impl Entry {
    fn new(kind: Kind, label: &str, code: impl Into<String>, about: impl Into<String>) -> Self {
        let (label, code, about) = (label.to_owned(), code.into(), about.into());
        Self { label, kind, code, about, definition: None }
    }

    fn word(kind: Kind, word: &str) -> Self {
        Self::new(kind, word, word, "")
    }

    fn at(self, source: &Arc<Source>, span: Span) -> Self {
        Self { definition: Some((source.clone(), span)), ..self }
    }

    pub fn name(&self) -> &str {
        self.label.trim_matches(['=', '"'])
    }

    /// The token that tells this name from others spelt alike.
    pub fn followed_by(&self) -> Option<&'static str> {
        match self.kind {
            Kind::Field => Some("="),
            Kind::Function | Kind::Operator => Some("("),
            _ => None,
        }
    }
}

/// The names that fit at the cursor, with the likeliest first.
pub(super) fn entries(workspace: &Workspace, set: &RuleSet, context: &Context) -> Vec<Entry> {
    let names = Names { set, pack: &set.packs[set.given[0]], context };
    let words = |kind, words: &[&str]| words.iter().map(|word| Entry::word(kind, word)).collect();
    match &context.expected {
        Expected::Nothing => vec![],
        Expected::Item => words(Kind::Keyword, &ITEM_KEYWORDS),
        Expected::Clause => words(Kind::Keyword, clauses(context.keyword())),
        Expected::Kind => words(Kind::EnumMember, &PARAMETER_KINDS.map(|(name, _)| name)),
        Expected::Choice("purity") => words(Kind::EnumMember, Purity::NAMES),
        Expected::Choice("stage") => words(Kind::EnumMember, &Stage::ALL.map(Stage::name)),
        Expected::Choice("objective") => words(Kind::EnumMember, &OBJECTIVES.map(|(name, _)| name)),
        Expected::Choice(_) => Numerics::ALL.map(numerics).into(),
        Expected::OwnName => {
            let own = context.word.as_ref().map(|word| &word.span);
            let mut items = items(names.pack);
            items.retain(|item| item.definition.as_ref().map(|(_, span)| span) == own);
            items
        }
        Expected::Pack => names.packs(workspace),
        Expected::Rule => names.defined(Kind::Reference).collect(),
        Expected::Member => {
            let built_in = BUILT_IN_CLASSES.iter().map(|class| {
                let members = class.members().into_iter().map(Op::name).join(" | ");
                let code = format!("class {} = {members}", class.name);
                Entry::new(Kind::Class, class.name, code, class.about)
            });
            names.defined(Kind::Class).chain(built_in).chain(nameable().map(operator)).collect()
        }
        Expected::Node(argument) => {
            let in_call = argument.iter().flat_map(|argument| names.in_call(argument));
            let ops = Op::ALL.iter().copied().filter(|&op| op != Op::Input);
            in_call.chain(ops.map(operator)).collect()
        }
        Expected::Expression(argument) => {
            let in_call = argument.iter().flat_map(|argument| names.in_call(argument));
            let functions = Function::all().iter().filter(|f| f.usage.ends_with(')'));
            let constants = CONSTANTS.into_iter().chain(DType::ALL.map(DType::name));
            let locals = names.locals();
            let lets = names.defined(Kind::Function).chain(names.defined(Kind::Constant));
            let lets = lets.filter(|x| locals.iter().all(|own| own.label != x.label)).collect_vec();
            in_call
                .chain(locals)
                .chain(lets)
                .chain(names.defined(Kind::Operator))
                .chain(nameable().map(operator))
                .chain(functions.map(|f| Entry::new(Kind::Function, f.name, f.usage, f.about)))
                .chain(constants.map(|name| Entry::word(Kind::Constant, name)))
                .collect()
        }
    }
}

fn numerics(class: Numerics) -> Entry {
    Entry { about: class.about().to_owned(), ..Entry::word(Kind::EnumMember, class.name()) }
}

fn operator(op: Op) -> Entry {
    Entry::new(Kind::Operator, op.name(), signature(op), op.info().about)
}

/// The classes, `let`s, operators and rules of `pack`, those that fail the checker too.
fn items(pack: &Pack) -> Vec<Entry> {
    let (file, _) = parse(&pack.source);
    let entry = |kind, name: &str, doc: &str, span: &Span| {
        Entry::new(kind, name, file.code_at(span.start), doc).at(&pack.source, span.clone())
    };
    let written = file.items.iter().filter_map(|item| {
        let (kind, name) = match &item.kind {
            ItemKind::Class { name, .. } => (Kind::Class, name),
            ItemKind::Let(shared) if shared.parameters.is_empty() => (Kind::Constant, &shared.name),
            ItemKind::Let(shared) => (Kind::Function, &shared.name),
            ItemKind::Operator(operator) => (Kind::Operator, &operator.name),
            ItemKind::Rule(rule) => (Kind::Reference, &rule.name),
            _ => return None,
        };
        Some(entry(kind, &name.text, &item.doc, &name.span))
    });
    let definitions =
        pack.rules.iter().filter(|rule| rule.is_derived()).unique_by(|rule| &rule.name);
    written.chain(definitions.map(|r| entry(Kind::Reference, &r.name, &r.doc, &r.span))).collect()
}

struct Names<'a> {
    set: &'a RuleSet,
    /// The file that is being edited.
    pack: &'a Pack,
    context: &'a Context<'a>,
}

impl Names<'_> {
    /// The items of one kind in this file and in the packs that it uses.
    fn defined(&self, kind: Kind) -> impl Iterator<Item = Entry> {
        self.set.packs.iter().rev().flat_map(items).filter(move |item| item.kind == kind)
    }

    /// The built-in packs, and the file that the cursor is on.
    fn packs(&self, workspace: &Workspace) -> Vec<Entry> {
        let entry = |label: &str, source: &Arc<Source>| {
            let about = parse(source).0.doc();
            Entry::new(Kind::Module, label, format!("use {label}"), about).at(source, 0..0)
        };
        let file = self.context.word.iter().filter_map(|word| {
            let name: String = serde_json::from_str(word.text).ok()?;
            let path = self.pack.source.beside(&name);
            Some(entry(word.text, &workspace.read(&path).ok()?))
        });
        file.chain(RuleSet::built_in_sources().map(|(name, source)| entry(name, &source))).collect()
    }

    /// The attributes that a call has yet to name, or the values of the one that it is naming.
    fn in_call(&self, Argument { callee, label, given }: &Argument) -> Vec<Entry> {
        let attrs = self.attributes(callee).into_iter();
        let Some(label) = label else {
            let left = attrs.filter(|(name, _)| !given.contains(name));
            let entry = |(name, kind): (&str, Option<AttrKind>)| {
                let about = match kind {
                    Some(kind) => format!("An attribute of `{callee}`: {}.", kind.describe()),
                    None => format!("An optional tensor of `{callee}`."),
                };
                Entry::new(Kind::Field, &format!("{name}="), format!("{name}="), about)
            };
            return left.map(entry).collect();
        };
        let is_reduction = attrs.into_iter().contains(&(*label, Some(AttrKind::ReduceOp)));
        let in_string = self.context.in_string;
        let spell = |name: &str| if in_string { name.to_owned() } else { format!("\"{name}\"") };
        let reductions = ReduceOp::NAMES.iter().filter(|_| is_reduction);
        reductions.map(|name| Entry::word(Kind::EnumMember, &spell(name))).collect()
    }

    /// What a call gives by name. An optional tensor has no kind.
    fn attributes(&self, callee: &str) -> Vec<(&str, Option<AttrKind>)> {
        if let Some(declared) = self.set.operators().find(|found| found.name == callee) {
            let named = declared.parameters.iter().filter(|p| p.kind.is_some() || p.is_optional());
            return named.map(|p| (p.name.as_str(), p.kind)).collect();
        }
        let members = self.generic_members(callee).or_else(|| Some(vec![Op::named(callee)?]));
        shared_attrs(&members.unwrap_or_default())
            .map(|spec| (spec.name, Some(spec.kind)))
            .collect()
    }

    /// The operators that `name` can stand for, if the rule's header declares it.
    fn generic_members(&self, name: &str) -> Option<Vec<Op>> {
        let header = self.context.item.iter().map(|token| token.text).take_while(|&t| t != "{");
        let mut rest = header.tuple_windows().skip_while(|&pair| pair != (name, ":")).peekable();
        rest.peek()?;
        let union = rest.map(|(_, next)| next).take_while(|word| !matches!(*word, "," | ")"));
        let classes = self.set.packs.iter().flat_map(|pack| &pack.classes);
        let members = union.flat_map(|word| {
            let own = classes.clone().filter(move |class| class.name == word);
            let built_in = BUILT_IN_CLASSES.iter().filter(move |class| class.name == word);
            let own = own.flat_map(|class| class.members.clone());
            own.chain(built_in.flat_map(|class| class.members())).chain(Op::named(word))
        });
        Some(members.collect())
    }

    /// The `let`s and variables of the item, with their sorts if it passes the checker.
    fn locals(&self) -> Vec<Entry> {
        let (pack, item) = (self.pack, &self.context.item);
        let mut found = vec![];
        for (index, (before, token)) in item.iter().tuple_windows().enumerate().skip(1) {
            let next = item.get(index + 2).map_or("", |next| next.text);
            let is_typed = self.context.word.as_ref().is_some_and(|word| word.span == token.span);
            let entry = match self.checked(token.text) {
                _ if token.kind != TokenKind::Name => continue,
                _ if before.text == "let" => {
                    let line = pack.source.text[before.span.start..].lines().next();
                    let kind = if next == "(" { Kind::Function } else { Kind::Variable };
                    let entry = Entry::new(kind, token.text, line.unwrap_or_default(), "");
                    found.insert(0, entry.at(&pack.source, token.span.clone()));
                    continue;
                }
                Some(variable) => variable_entry(&variable).at(&pack.source, variable.span),
                None if is_typed || !self.looks_like_variable(before, token, next) => continue,
                None => {
                    Entry::word(Kind::Variable, token.text).at(&pack.source, token.span.clone())
                }
            };
            found.push(entry);
        }
        found.into_iter().unique_by(|entry| entry.label.clone()).collect()
    }

    /// The variable of the rule, or the parameter of the operator, that the checker accepted.
    fn checked(&self, name: &str) -> Option<Variable> {
        let (pack, own) = (self.pack, &self.context.item.get(1)?.span);
        if let Some(operator) = pack.operators.iter().find(|operator| operator.span == *own) {
            let sort = operator.parameters.iter().find(|parameter| parameter.name == name)?.sort();
            let span = self.context.item[2..].iter().find(|token| token.text == name)?.span.clone();
            return Some(Variable { name: name.to_owned(), span, sort, members: vec![] });
        }
        let rule = pack.rules.iter().find(|rule| rule.span == *own)?;
        rule.variables.iter().find(|variable| variable.name == name && name != "_").cloned()
    }

    fn looks_like_variable(&self, before: &Token, token: &Token, next: &str) -> bool {
        let is_reserved = clauses(self.context.keyword()).contains(&token.text)
            || token.text == "_"
            || CONNECTIVES.contains(&token.text)
            || CONSTANTS.contains(&token.text)
            || DType::named(token.text).is_some();
        !is_reserved
            && !matches!(next, "(" | "=")
            && !matches!(before.text, ":" | "|")
            && !CHOICES.contains(&before.text)
    }
}

fn variable_entry(Variable { name, sort, members, .. }: &Variable) -> Entry {
    let kind = if *sort == Sort::Operator { Kind::Operator } else { Kind::Variable };
    let about = match members.iter().map(|op| format!("`{}`", op.name())).join(", ") {
        none if none.is_empty() => format!("Stands for {}.", sort.describe()),
        some => format!("Stands for one of {some}."),
    };
    Entry::new(kind, name, name, about)
}
