//! `commsat rules check`, and the same check for the commands that take `--rules`.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use commsat_runtime::folders;
use itertools::Itertools;

use crate::cli::files::{self, Staged};
use crate::cli::{Failure, Outcome};
use crate::diagnostic::Error;
use crate::dsl::{Pack, RuleSet};
use crate::pipeline::{Judgement, check_packs};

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
    let judged = check_packs(&set, &packs, arguments.seed)?;
    let mut passed = 0;
    for (pack, rule, judgement) in &judged {
        let verdict = match judgement {
            Judgement::Sound(held) => {
                let caveat = if held.may_overflow { "; it can overflow sooner in f16" } else { "" };
                format!("ok, {} instances{caveat}", held.instances)
            }
            _ => "FAILED".to_owned(),
        };
        passed += usize::from(matches!(judgement, Judgement::Sound(_)));
        let direction = if rule.reversed { " (reversed)" } else { "" };
        files::print(&format!("rule {}::{}{direction} ... {verdict}\n", pack.name, rule.name))?;
    }
    files::print(&format!("{passed} passed, {} failed\n", judged.len() - passed))?;
    outcome(judged.into_iter().map(|(_, _, judgement)| judgement))
}

/// Checks the user's packs in `set`, but for those that have passed before.
pub(in crate::cli) fn vet(set: &RuleSet) -> Outcome {
    let own = set.packs.iter().filter(|pack| !pack.built_in && !pack.rules.is_empty());
    let (packs, receipts): (Vec<_>, Vec<_>) = own
        .map(|pack| (pack, Receipt::of(set, pack)))
        .filter(|(_, receipt)| !receipt.is_kept())
        .unzip();
    if !packs.is_empty() {
        eprintln!(
            "checking the rules in {}",
            packs.iter().map(|pack| &pack.source.name).format(", ")
        );
    }
    outcome(check_packs(set, &packs, 0)?.into_iter().map(|(_, _, judgement)| judgement))?;
    receipts.iter().for_each(Receipt::keep);
    Ok(())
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

/// Says that a pack has passed. It holds all that the verdict depends on, so that no accident of
/// hashing passes another pack; a cache that is missing or unwritable only costs time.
struct Receipt {
    path: Option<PathBuf>,
    text: String,
}

impl Receipt {
    fn of(set: &RuleSet, pack: &Pack) -> Self {
        let packs = pack.uses.iter().map(|&used| &set.packs[used]).chain([pack]);
        let texts = packs.map(|pack| pack.source.text.as_str());
        let text = format!("commsat {}\n{:?}\n", env!("CARGO_PKG_VERSION"), texts.collect_vec());
        let folder = folders::cache().map(|cache| cache.join("rules"));
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&text);
        Self { path: folder.map(|folder| folder.join(format!("{hash:016x}"))), text }
    }

    fn is_kept(&self) -> bool {
        self.path
            .as_ref()
            .is_some_and(|path| fs::read_to_string(path).is_ok_and(|kept| kept == self.text))
    }

    fn keep(&self) {
        let (Some(path), mut staged) = (&self.path, Staged::default()) else { return };
        if path.parent().is_some_and(|folder| fs::create_dir_all(folder).is_ok()) {
            _ = staged.add(path, self.text.as_bytes()).and_then(|()| staged.commit());
        }
    }
}
