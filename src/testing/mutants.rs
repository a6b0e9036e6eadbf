//! What the fuzz tests share. `COMMSAT_MUTANTS=0..100000 cargo test mutants` tries those seeds.

use std::ops::Range;
use std::{env, panic};

use fastrand::Rng;
use itertools::Itertools;

const ODD_NUMBERS: &[&str] = &[
    "0",
    "1",
    "-1",
    "2",
    "3",
    "-7",
    "64",
    "4294967296",
    "9223372036854775807",
    "-9223372036854775808",
];
const ODD_TEXT: &[&str] = &[
    "", "\n", "[]", "()", "(", "]", ",", "\"", "'", "#", "é", "None", "1e999", "1e300", "1e-300",
    "nan", "0.5", "s0", "?", "\t",
];

pub fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(given) = env::var("COMMSAT_MUTANTS") else { return default };
    let (start, end) = given.split_once("..").unwrap();
    start.parse().unwrap()..end.parse().unwrap()
}

/// Tries each seed. `was_read` says whether its mutant was well formed, as one in twenty must be.
pub fn try_each(default: Range<u64>, was_read: fn(u64) -> bool) {
    let outcomes =
        seeds(default).map(|seed| panic::catch_unwind(|| was_read(seed)).map_err(|_| seed));
    let (were_read, failed): (Vec<bool>, Vec<u64>) = outcomes.partition_result();
    assert!(failed.is_empty(), "the mutants of these seeds failed: {failed:?}");
    let count = were_read.iter().filter(|&&was_read| was_read).count();
    println!("{count} of {} mutants were read", were_read.len());
    assert!(count * 20 >= were_read.len(), "only {count} mutants were well formed");
}

/// `text` with a few words, numbers or lines replaced. Most changes leave its syntax whole.
pub fn mutant(text: &str, rng: &mut Rng) -> String {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let spans =
        text.as_bytes().chunk_by(|&a, &b| [a, b].iter().all(|&c| c > 127 || is_word(c.into())));
    let mut tokens = spans.map(|span| str::from_utf8(span).unwrap()).collect_vec();
    let is_number = |token: &&str| token.parse::<u64>().is_ok();
    let numbers = tokens.iter().positions(is_number).collect_vec();
    // What follows `aten.` or the like names an operator.
    let operators =
        (2..tokens.len()).filter(|&at| tokens[at - 2..at] == ["aten", "."]).collect_vec();
    for _ in 0..rng.usize(1..4) {
        let (anywhere, other) = (rng.usize(..tokens.len()), rng.usize(..tokens.len()));
        let operators = rng.choice(&operators).zip(rng.choice(&operators));
        match (rng.u8(..10), rng.choice(&numbers), operators) {
            (0..5, Some(&at), _) => tokens[at] = rng.choice(ODD_NUMBERS).unwrap(),
            (5..7, _, Some((&at, &other))) => tokens[at] = tokens[other],
            (7, ..) => tokens[anywhere] = rng.choice(ODD_TEXT).unwrap(),
            (8, ..) => tokens[anywhere..]
                .iter_mut()
                .take_while(|t| **t != "\n")
                .take(60)
                .for_each(|t| *t = ""),
            _ => tokens[anywhere] = tokens[other],
        }
    }
    tokens.concat()
}
