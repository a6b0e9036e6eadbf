//! `commsat rules check`.

use std::path::PathBuf;

use itertools::Itertools;

use crate::api::files;
use crate::api::rules::require_sound;
use crate::cli::Outcome;
use crate::dsl::{Floats, Pack};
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
    let is_asked = |(i, pack): &(usize, &Pack)| pack.built_in == built_in || set.given.contains(i);
    let packs = set.packs.iter().enumerate().filter(is_asked).map(|(_, pack)| pack).collect_vec();
    let mut judged = check_packs(&set, &packs, arguments.seed)?;
    for (_, _, judgement) in &mut judged {
        if let Judgement::Sound(held) = judgement
            && let Some(why) = held.overstated.take()
        {
            *judgement = Judgement::Unsound(why);
        }
    }
    // A rule that is stored once for each result or operand has one line.
    let rules = judged.chunk_by(|(p, a, _), (q, b, _)| {
        (&p.name, &a.name, a.reversed) == (&q.name, &b.name, b.reversed)
    });
    let (mut passed, mut trusted, mut failed) = (0, 0, 0);
    for parts in rules {
        let held = parts.iter().map(|(.., judgement)| match judgement {
            Judgement::Sound(held) => Some((held.instances, held.validity.floats)),
            Judgement::Unsound(_) | Judgement::Endless(_) => None,
        });
        let held = held.reduce(|a, b| Some((a?.0 + b?.0, a?.1.min(b?.1)))).flatten();
        let (count, verdict) = match held {
            None => (&mut failed, "FAILED".to_owned()),
            Some((0, _)) => (&mut trusted, "trusted".to_owned()),
            Some((instances, Floats::All)) => (&mut passed, format!("ok, {instances} instances")),
            Some((instances, floats)) => {
                let lacking = floats.lacking();
                (&mut passed, format!("ok, {instances} instances; aggressive in {lacking}"))
            }
        };
        *count += 1;
        let (pack, rule, _) = &parts[0];
        let direction = if rule.reversed { " (reversed)" } else { "" };
        files::print(&format!("rule {}::{}{direction} ... {verdict}\n", pack.name, rule.name))?;
    }
    let trusted = if trusted > 0 { format!(", {trusted} trusted") } else { String::new() };
    files::print(&format!("{passed} passed{trusted}, {failed} failed\n"))?;
    require_sound(judged.into_iter().map(|(_, _, judgement)| judgement))
}
