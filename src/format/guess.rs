//! Keeps what import guessed from running until the user confirms it.

use itertools::Itertools;

use crate::diagnostic::{Diagnostic, Result};
use crate::ir::Graph;

/// Version 1 stores guesses as `assume` lines, which these prefixes and substrings identify.
const GUESSES_OF_VERSION_1: [(&str, &str); 3] = [
    ("all ", " ranks run the program in the graph"),
    ("group '", " ranks that are "),
    // This text does not say whether the group's size was known, so it counts as a guess.
    ("group '", "' is the world, in rank order"),
];

/// Refuses a graph with guesses, since it may not compute what the original program does.
pub(crate) fn refuse_guesses(graph: &Graph) -> Result<()> {
    if graph.guesses.is_empty() {
        return Ok(());
    }
    let error = Diagnostic::error("the graph rests on a guess, so its results could be wrong");
    let help = "import the job again with what is missing, or confirm a guess that is right with \
        `--accept-guesses`, in Python `accept_guesses=True`";
    Err(graph.guesses.iter().fold(error, Diagnostic::note).help(help).into())
}

/// Turns the guesses into assumptions that the user has stated.
pub(crate) fn accept_guesses(graph: &mut Graph) {
    let claim = |guess: &str| guess.split("; ").next().unwrap_or(guess).to_owned();
    let confirmed = graph.guesses.drain(..).map(|guess| format!("as confirmed, {}", claim(&guess)));
    graph.assumptions.splice(..0, confirmed.collect_vec());
}

/// Finds the guesses among the assumptions of a file of version 1.
pub(crate) fn find_in_version_1(graph: &mut Graph) {
    let is_guess = |text: &mut String| {
        let mut known = GUESSES_OF_VERSION_1.iter();
        known.any(|(start, part)| text.starts_with(start) && text.contains(part))
    };
    let remedy = "a job.json can give every rank's graph in `graphs` and every group in `groups`";
    let found = graph.assumptions.extract_if(.., is_guess);
    graph.guesses.extend(found.map(|guess| format!("{guess}; {remedy}")));
}
