//! What `commsat rules discover` found, in words.

use super::table::{bytes, microseconds, table};
use crate::discover::{Discovery, Gain, Tally};
use crate::schedule::Estimate;

/// The rules, with their gains if there was a graph, and what became of the other candidates.
pub(crate) fn discovery(Discovery { rules, tally }: &Discovery) -> String {
    let rows = rules.iter().map(|(own, gain)| {
        let names = [own.rule.name.clone(), own.rule.numerics.name().to_owned()];
        let prices = gain.iter().flat_map(|gain| [price(&gain.without), price(&gain.with)]);
        names.into_iter().chain(prices).collect::<Vec<_>>()
    });
    let listed = rules.first().map_or(String::new(), |(_, gain)| {
        let head = ["rule", "numerics", "without it", "with it"].map(str::to_owned);
        let head = head[..if gain.is_some() { 4 } else { 2 }].to_vec();
        table([head].into_iter().chain(rows), usize::MAX) + "\n"
    });
    let Tally { examined, unexamined, derived, unproved, too_loose } = *tally;
    let counts = [
        (examined, "left sides examined"),
        (unexamined, "left sides beyond the --budget"),
        (derived, "identities that add nothing"),
        (unproved, "identities without a proof"),
        (too_loose, "identities that need looser --numerics"),
    ];
    let counts = counts.iter().filter(|(count, _)| *count > 0);
    let counts = String::from_iter(counts.map(|(count, what)| format!("{what}: {count}\n")));
    format!("{listed}{counts}new proved rules: {}\n", rules.len())
}

/// A sentence for the doc comment of the rule that brings `gain`.
pub(crate) fn gain(Gain { without, with }: &Gain) -> String {
    format!("It takes the graph that it was found for from {} to {}.", price(without), price(with))
}

fn price(estimate: &Estimate) -> String {
    format!("{} and {}", microseconds(estimate.time_us), bytes(estimate.wire_bytes))
}
