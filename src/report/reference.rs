//! The rules of some packs, described by their own doc comments.

use itertools::Itertools;

use super::table;
use super::verdicts::totals;
use crate::dsl::{Let, Pack, Rule, parse};
use crate::optimize::{RuleVerdict, RuleVerdicts};

/// A line for each rule.
pub(crate) fn catalogue(packs: &[&Pack]) -> String {
    let header = ["rule", "pack", "numerics", "summary"].map(str::to_owned);
    let rows = packs.iter().flat_map(|pack| {
        rules(pack).map(|rule| {
            let numerics = rule.numerics.name().to_owned();
            [rule.name.clone(), pack.name.clone(), numerics, first_sentence(&rule.doc)]
        })
    });
    table(std::iter::once(header).chain(rows).map(Vec::from), usize::MAX)
}

/// A Markdown page with a section for each pack, which comes with the verdicts on its rules.
pub(crate) fn reference(packs: &[(&Pack, RuleVerdicts)]) -> String {
    let overview = packs.iter().map(|(pack, verdicts)| {
        let (name, about) = (&pack.name, first_sentence(&pack.doc).replace('|', "\\|"));
        let proved = verdicts.values().filter(|&verdict| *verdict == RuleVerdict::Proved).count();
        format!("| [{name}](#{name}) | {} | {proved} | {about} |", rules(pack).count())
    });
    let sections = packs.iter().flat_map(|(pack, verdicts)| paragraphs(pack, verdicts));
    format!(
        "# Rule reference\n\n\
         `commsat rules list --markdown` writes this page from the doc comments of the rule files.\n\
         Verdicts: {}.\n\n\
         | pack | rules | proved | subject |\n| --- | --- | --- | --- |\n{}\n\n{}\n",
        totals(packs.iter().flat_map(|(_, verdicts)| verdicts.values()), false),
        overview.format("\n"),
        sections.filter(|paragraph| !paragraph.is_empty()).format("\n\n"),
    )
}

fn paragraphs(pack: &Pack, verdicts: &RuleVerdicts) -> Vec<String> {
    let classes = pack.classes.iter().map(|c| (&c.span, &c.name, &c.doc, "Class".to_owned()));
    let operators = pack.operators.iter().map(|o| (&o.span, &o.name, &o.doc, "Operator".into()));
    let lets = pack.lets.iter().map(|Let { doc, binding }| {
        (&binding.name.span, &binding.name.text, doc, "Expression".to_owned())
    });
    let rules = rules(pack).filter(|rule| !rule.is_derived()).map(|rule| {
        let (class, verdict) = (rule.numerics.name(), verdicts[&rule.name].name());
        (&rule.span, &rule.name, &rule.doc, format!("Rule, `{class}`, {verdict}"))
    });
    let (file, _) = parse(&pack.source);
    let entries =
        classes.chain(lets).chain(operators).chain(rules).sorted_by_key(|(span, ..)| span.start);
    let entries = entries.flat_map(|(span, name, doc, kind)| {
        let code = format!("```rules\n{}\n```", file.code_at(span.start).lines().format("\n"));
        let reason = match verdicts.get(name).filter(|_| kind.starts_with("Rule")) {
            Some(RuleVerdict::Tested(obstacle)) => format!("Not proved: {obstacle}."),
            Some(RuleVerdict::Refuted(why)) => format!("Refuted: {why}."),
            Some(RuleVerdict::Proved | RuleVerdict::Trusted) | None => String::new(),
        };
        [format!("### `{name}`"), format!("*{kind}.* {doc}").trim_end().to_owned(), reason, code]
    });
    [format!("## {}", pack.name), pack.doc.clone()].into_iter().chain(entries).collect()
}

/// Each rule once, though it is stored for each direction and each result.
fn rules(pack: &Pack) -> impl Iterator<Item = &Rule> {
    pack.rules.iter().map(|rule| &**rule).unique_by(|rule| &rule.name)
}

fn first_sentence(doc: &str) -> String {
    let paragraph = doc.split("\n\n").next().unwrap_or(doc);
    paragraph.split_whitespace().take_while_inclusive(|word| !word.ends_with('.')).join(" ")
}
