//! `commsat rules check`.

use std::path::PathBuf;

use itertools::Itertools;

use crate::api::files;
use crate::api::rules::require_sound;
use crate::cli::Outcome;
use crate::dsl::Floats;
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
    require_sound(judged.into_iter().map(|(_, _, judgement)| judgement))
}
