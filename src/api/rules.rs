//! Finds and loads rule files, and checks the user's rules.

use std::fs;
use std::path::PathBuf;

use commsat_runtime::CacheEntry;
use itertools::{Either, Itertools};

use super::{Failure, files};
use crate::diagnostic::{Diagnostic, Error, Result};
use crate::dsl::{Floats, Pack, Rule, RuleSet, Validity};
use crate::format::text;
use crate::optimize::{Judgement, check_packs};

/// The packs at `paths`, and the built-in ones if `built_in`. Prints their warnings.
pub(crate) fn load(paths: &[PathBuf], built_in: bool) -> Result<RuleSet> {
    let set = RuleSet::load(&files::read_text, &rule_files(paths)?, built_in)?;
    set.warnings.iter().for_each(|warning| eprintln!("{warning}\n"));
    let own = set.packs.iter().filter(|pack| !pack.built_in);
    let graphs = own.flat_map(|pack| {
        pack.tests.iter().map(|test| text::parse_within(&pack.source, test.graph.clone()))
    });
    let mistakes = graphs.filter_map(Result::err).flat_map(|error| error.0).collect_vec();
    if mistakes.is_empty() { Ok(set) } else { Err(Error(mistakes)) }
}

/// `paths`, with each folder replaced by the `.rules` files in it.
pub(crate) fn rule_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let within = |path: &PathBuf| {
        // A folder may have the name of an optional pack, as a checkout of that library has.
        if !path.is_dir() || RuleSet::is_optional(path) {
            return Ok(vec![path.clone()]);
        }
        let entries =
            fs::read_dir(path).and_then(|entries| entries.map_ok(|entry| entry.path()).collect());
        let mut found: Vec<PathBuf> = entries.map_err(|why| files::failed("read", path, &why))?;
        found.retain(|file| file.extension().is_some_and(|extension| extension == "rules"));
        found.sort();
        if found.is_empty() {
            Err(Error::new(format!("{} holds no .rules file", path.display())))
        } else {
            Ok(found)
        }
    };
    paths.iter().map(within).flatten_ok().collect()
}

/// Checks the user's packs in `set`, except those that have passed before. A rule becomes
/// aggressive in the dtypes in which it rounds worse than its class allows.
pub(super) fn vet(set: &mut RuleSet) -> Result<(), Failure> {
    let own = set.packs.iter().positions(|pack| !pack.built_in && !pack.rules.is_empty());
    let entries = own.map(|index| (index, cache_entry(set, &set.packs[index])));
    let read = |entry: &CacheEntry, pack: &Pack| {
        let kept: Vec<Validity> = serde_json::from_slice(&entry.read()?).ok()?;
        (kept.len() == pack.rules.len()).then_some(kept)
    };
    let (mut verdicts, unchecked): (Vec<_>, Vec<_>) =
        entries.partition_map(|(index, entry)| match read(&entry, &set.packs[index]) {
            Some(kept) => Either::Left((index, kept)),
            None => Either::Right((index, entry)),
        });
    let packs = unchecked.iter().map(|(index, _)| &set.packs[*index]).collect_vec();
    if !packs.is_empty() {
        eprintln!(
            "checking the rules in {}",
            packs.iter().map(|pack| &pack.source.name).format(", ")
        );
    }
    let judged = check_packs(set, &packs, 0)?;
    let held = judged.iter().filter_map(|(_, rule, judgement)| match judgement {
        Judgement::Sound(held) => Some((*rule, held.validity)),
        Judgement::Unsound(_) | Judgement::Endless(_) => None,
    });
    let mut held = held.collect_vec().into_iter();
    require_sound(judged.into_iter().map(|(_, _, judgement)| judgement))?;
    for ((index, entry), pack) in unchecked.iter().zip(packs) {
        let rules = held.by_ref().take(pack.rules.len());
        let rules = rules.collect_vec();
        let distinct =
            rules.iter().unique_by(|(rule, x)| (&rule.name, rule.reversed, x.floats as u8));
        distinct.for_each(warn_if_confined);
        let kept = rules.into_iter().map(|(_, validity)| validity).collect_vec();
        entry.write(serde_json::json!(kept).to_string().as_bytes());
        verdicts.push((*index, kept));
    }
    verdicts.iter().for_each(|(index, kept)| set.packs[*index].confine(kept));
    Ok(())
}

fn warn_if_confined(&(rule, Validity { floats, .. }): &(&Rule, Validity)) {
    if floats < Floats::All {
        let warning =
            Diagnostic::warning(format!("{} is aggressive in {}", rule.title(), floats.lacking()))
                .label(&rule.source, rule.span.clone(), "it can lose digits or overflow there")
                .note("in those dtypes it is used only under `--numerics aggressive`");
        eprintln!("{warning}");
    }
}

/// Fails with the errors of all `judgements` that are not sound.
pub(crate) fn require_sound(judgements: impl Iterator<Item = Judgement>) -> Result<(), Failure> {
    let (mut problems, mut unsound) = (vec![], false);
    for judgement in judgements {
        unsound |= matches!(judgement, Judgement::Unsound(_));
        if let Judgement::Unsound(why) | Judgement::Endless(why) = judgement {
            problems.extend(why.0);
        }
    }
    // A false property refutes many of its rules, and one counterexample is enough.
    let place =
        |x: &Diagnostic| x.labels.first().map(|at| (at.source.name.clone(), at.span.clone()));
    let problems = problems.into_iter().unique_by(|x| (place(x), x.message.clone())).collect_vec();
    match (problems.is_empty(), unsound) {
        (true, _) => Ok(()),
        (false, true) => Err(Failure::Check(Error(problems))),
        (false, false) => Err(Failure::Input(Error(problems))),
    }
}

/// Once `pack` has passed the check, this entry holds the validity of each of its rules.
fn cache_entry(set: &RuleSet, pack: &Pack) -> CacheEntry {
    let packs = pack.uses.iter().map(|&used| &set.packs[used]).chain([pack]);
    let texts = packs.map(|pack| pack.source.text.as_str()).collect_vec();
    CacheEntry::new("rules", format!("commsat {}\n{texts:?}\n", env!("CARGO_PKG_VERSION")))
}
