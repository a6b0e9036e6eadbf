//! Feeds the parser, the checker and the formatter mutants of real rule files.

use std::path::Path;

use fastrand::Rng;
use itertools::Itertools;

use crate::diagnostic::{Error, Severity, Source};
use crate::dsl::syntax::ItemKind;
use crate::dsl::{RuleSet, TokenKind, format, parse, tokens};

const SEEDS: [&str; 12] = [
    include_str!("../../tests/cases/language/kernels.rules"),
    include_str!("../../tests/cases/bad_rules/declarations.rules"),
    include_str!("../../tests/cases/bad_rules/results.rules"),
    include_str!("../../rules/optional/vllm.rules"),
    include_str!("../../tests/cases/layout/untidy.rules"),
    include_str!("../../tests/cases/language/features.rules"),
    include_str!("../../tests/cases/bad_rules/operators.rules"),
    include_str!("../../tests/cases/bad_rules/sorts.rules"),
    include_str!("../../tests/cases/bad_rules/growth.rules"),
    include_str!("../../tests/cases/bad_rules/syntax.rules"),
    include_str!("../../rules/gather.rules"),
    include_str!("../../rules/views.rules"),
];

const ODD_TEXT: [&str; 16] = [
    " // note\n",
    "\n\n// note\n\n",
    "\n",
    "\r\n",
    "\r",
    "/// doc\n",
    "𝕏",
    "\"",
    "...",
    "1.",
    "9223372036854775807",
    "(-9223372036854775807 - 1)",
    "1e999",
    "(1 % 0)",
    "range(-1)[0]",
    "_",
];

/// A few paragraphs of `seed`, with a few tokens dropped, replaced or added.
fn mutant(seed: &str, rng: &mut Rng) -> String {
    let paragraphs = seed.split_inclusive("\n\n").collect_vec();
    let mut text = paragraphs[rng.usize(..paragraphs.len())..].iter().take(3).join("");
    for _ in 0..rng.usize(1..4) {
        let all = tokens(&text, 0..text.len()).collect_vec();
        let Some(target) = rng.choice(&all) else { break };
        let alike = all.iter().filter(|token| token.kind == target.kind).collect_vec();
        let (span, odd) = (target.span.clone(), rng.choice(ODD_TEXT).unwrap());
        let (span, new) = match rng.u8(..8) {
            0 => (span, ""),
            1 => (span.start..text.len(), ""),
            2 => (span, odd),
            3 | 4 => (span.end..span.end, odd),
            _ => (span, rng.choice(alike).unwrap().text),
        };
        text = format!("{}{new}{}", &text[..span.start], &text[span.end..]);
    }
    text
}

fn analyze(text: &str) -> (RuleSet, bool) {
    let read = |path: &Path| match path.to_str() {
        Some("mutant") => Ok(Source::new("mutant", text)),
        _ => Err(Error::new("no such file")),
    };
    let (set, problems) = RuleSet::analyze(&read, &["mutant".into()], false);
    problems.iter().for_each(|problem| assert!(problem.to_string().contains("mutant:"), "{text}"));
    (set, problems.iter().any(|problem| problem.severity == Severity::Error))
}

/// What each rule does, without the places of its parts.
fn meaning(set: &RuleSet) -> Vec<impl PartialEq> {
    let rules = set.rules().map(|rule| {
        let guards = rule.guards.iter().map(|g| (g.condition.clone(), g.only_limits)).collect_vec();
        let sides = (rule.left.clone(), rule.right.clone());
        (rule.name.clone(), sides, guards, rule.numerics, rule.stages.clone())
    });
    rules.collect()
}

fn comments(text: &str) -> Vec<&str> {
    let comments = tokens(text, 0..text.len()).filter(|token| token.kind == TokenKind::Comment);
    comments.map(|comment| comment.text.trim_end()).collect()
}

#[test]
fn mutants_are_refused_or_keep_their_meaning_when_formatted() {
    let runs = crate::testing::mutants::seeds(1..1201);
    let (mut rng, mut formatted) = (Rng::with_seed(runs.start), 0);
    for seed in SEEDS.iter().cycle().take(runs.count()) {
        let text = mutant(seed, &mut rng);
        let (source, (set, faulty)) = (Source::new("mutant", &*text), analyze(&text));
        let names = parse(&source).0.items.into_iter().filter_map(|item| match item.kind {
            ItemKind::Rule(rule) => Some(rule.name.text),
            _ => None,
        });
        for name in names.filter(|_| !faulty) {
            assert!(
                set.rules().any(|rule| rule.name == name),
                "{name} is lost in silence:\n{text}"
            );
        }
        let Ok(tidy) = format(&source) else {
            assert!(faulty, "{text}");
            continue;
        };
        assert_eq!(format(&Source::new("tidy", &*tidy)).ok().as_ref(), Some(&tidy), "{text}");
        assert_eq!(comments(&tidy), comments(&text), "{text}");
        assert!(meaning(&analyze(&tidy).0) == meaning(&set), "{text}");
        formatted += 1;
    }
    assert!(formatted > 200, "only {formatted} mutants were well formed");
}
