//! `commsat rules check`, and the same check for the commands that take `--rules`.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use commsat_runtime::folders;
use itertools::{Either, Itertools};

use crate::cli::files::{self, Staged};
use crate::cli::{Failure, Outcome};
use crate::diagnostic::{Diagnostic, Error};
use crate::dsl::{Floats, Pack, Rule, RuleSet, Validity};
use crate::optimize::{Judgement, check_packs};

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Rule files, or folders of them; the built-in packs if there are none
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Draws other instances
    #[arg(long, value_name = "N", default_value_t)]
    seed: u64,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let built_in = arguments.paths.is_empty();
    let set = super::load(&arguments.paths, built_in)?;
    let packs = set.packs.iter().filter(|pack| pack.built_in == built_in).collect_vec();
    let mut judged = check_packs(&set, &packs, arguments.seed)?;
    for (_, _, judgement) in &mut judged {
        if let Judgement::Sound(held) = judgement
            && let Some(why) = held.overstated.take()
        {
            *judgement = Judgement::Unsound(why);
        }
    }
    let mut passed = 0;
    for (pack, rule, judgement) in &judged {
        let verdict = match judgement {
            Judgement::Sound(held) if held.validity.floats < Floats::All => {
                let lacking = held.validity.floats.lacking();
                format!("ok, {} instances; aggressive in {lacking}", held.instances)
            }
            Judgement::Sound(held) => format!("ok, {} instances", held.instances),
            _ => "FAILED".to_owned(),
        };
        passed += usize::from(matches!(judgement, Judgement::Sound(_)));
        let direction = if rule.reversed { " (reversed)" } else { "" };
        files::print(&format!("rule {}::{}{direction} ... {verdict}\n", pack.name, rule.name))?;
    }
    files::print(&format!("{passed} passed, {} failed\n", judged.len() - passed))?;
    outcome(judged.into_iter().map(|(_, _, judgement)| judgement))
}

/// Checks the user's packs in `set`, but for those that have passed before. A rule becomes
/// aggressive in the dtypes in which it rounds worse than its class allows.
pub(in crate::cli) fn vet(set: &mut RuleSet) -> Outcome {
    let own = set.packs.iter().positions(|pack| !pack.built_in && !pack.rules.is_empty());
    let entries = own.map(|index| (index, CacheEntry::of(set, &set.packs[index])));
    let (mut verdicts, unchecked): (Vec<_>, Vec<_>) =
        entries.partition_map(|(index, entry)| match entry.read() {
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
    outcome(judged.into_iter().map(|(_, _, judgement)| judgement))?;
    for ((index, entry), pack) in unchecked.iter().zip(packs) {
        let rules = held.by_ref().take(pack.rules.len());
        let kept = rules.inspect(warn_if_confined).map(|(_, validity)| validity).collect_vec();
        entry.keep(&kept);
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

fn outcome(judgements: impl Iterator<Item = Judgement>) -> Outcome {
    let (mut problems, mut unsound) = (vec![], false);
    for judgement in judgements {
        unsound |= matches!(judgement, Judgement::Unsound(_));
        if let Judgement::Unsound(why) | Judgement::Endless(why) = judgement {
            problems.extend(why.0);
        }
    }
    match (problems.is_empty(), unsound) {
        (true, _) => Ok(()),
        (false, true) => Err(Failure::Check(Error(problems))),
        (false, false) => Err(Failure::Input(Error(problems))),
    }
}

/// Records that a pack has passed, and how far each of its rules holds. It repeats all that the
/// verdict depends on, so that no hash collision passes another pack. A cache that is missing or
/// unwritable only costs time.
struct CacheEntry {
    path: Option<PathBuf>,
    text: String,
    rules: usize,
}

impl CacheEntry {
    fn of(set: &RuleSet, pack: &Pack) -> Self {
        let packs = pack.uses.iter().map(|&used| &set.packs[used]).chain([pack]);
        let texts = packs.map(|pack| pack.source.text.as_str());
        let text = format!("commsat {}\n{:?}\n", env!("CARGO_PKG_VERSION"), texts.collect_vec());
        let folder = folders::cache().map(|cache| cache.join("rules"));
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&text);
        Self {
            path: folder.map(|folder| folder.join(format!("{hash:016x}"))),
            text,
            rules: pack.rules.len(),
        }
    }

    fn read(&self) -> Option<Vec<Validity>> {
        let kept = fs::read_to_string(self.path.as_ref()?).ok()?;
        let kept: Vec<_> = serde_json::from_str(kept.strip_prefix(&self.text)?).ok()?;
        (kept.len() == self.rules).then_some(kept)
    }

    fn keep(&self, kept: &[Validity]) {
        let text = format!("{}{}\n", self.text, serde_json::json!(kept));
        let (Some(path), mut staged) = (&self.path, Staged::default()) else { return };
        if path.parent().is_some_and(|folder| fs::create_dir_all(folder).is_ok()) {
            _ = staged.add(path, text.as_bytes()).and_then(|()| staged.commit());
        }
    }
}
