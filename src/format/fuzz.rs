//! Feeds each reader mutants of real files. `COMMSAT_MUTANTS=0..100000` tries those seeds.

use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};
use std::{env, fs, panic};

use fastrand::Rng;
use itertools::Itertools;

use super::{Files, Options, Selection, import, json, nccl_tests, saved, text};
use crate::diagnostic::{Error, Result};
use crate::ir::Graph;

const CASES: &str = "tests/fixtures/cases";

/// Each sample, with the size of its world if it does not tell it.
const SAMPLES: &[(&str, Option<usize>)] = &[
    ("collective_spellings/fx/rank1.txt", Some(4)),
    ("host_integers/fx/rank0.txt", Some(2)),
    ("host_integers/export/rank0.pt2", Some(2)),
    ("logged_dynamic/trace/rank0.log.gz", Some(2)),
    ("logged_opaque/log/rank0.log.gz", Some(2)),
    ("logged_opaque/script/rank0.py.gz", Some(2)),
    ("logged_step/log/rank1.log.gz", Some(2)),
    ("mlp_stored_weights/export/rank0.pt2", Some(2)),
    ("muon_mesh/fx/job.json", None),
    ("operators_aliasing/export/rank0.pt2", Some(1)),
    ("operators_composite/export/rank0.pt2", Some(1)),
    ("operators_layout/export/rank0.pt2", Some(1)),
    ("operators_network/export/rank0.pt2", Some(1)),
    ("operators_reductions/export/rank0.pt2", Some(1)),
    ("../../cases/costs/pasted.txt", None),
    ("../../cases/frozen/v1.graph", None),
    ("../../cases/frozen/v1.graph.json", None),
    ("../../cases/graphs/opaque.graph", None),
    ("../../cases/run/collectives.graph", None),
    ("../../cases/run/layouts.graph", None),
];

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
    "", "\n", "[]", "()", "(", "]", ",", "\"", "'", "#", "é", "None", "1e999", "0.5", "s0", "?",
    "\t",
];

/// The files of the repository, but for one.
struct Mutated(PathBuf, Vec<u8>);

impl Files for Mutated {
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        if path == self.0 {
            return Ok(self.1.clone());
        }
        fs::read(path).map_err(|why| Error::new(why.to_string()))
    }

    fn is_folder(&self, _: &Path) -> bool {
        false
    }
}

fn read(
    path: &Path,
    bytes: Vec<u8>,
    world_size: Option<usize>,
    graph: Option<usize>,
) -> Result<Graph> {
    let selection = Selection { graph, ..Selection::default() };
    let options = Options { world_size, selection, own_chunks: true };
    Ok(import(&Mutated(path.to_owned(), bytes), &[path.to_owned()], &options)?.graph)
}

fn sample(name: &str) -> (PathBuf, Vec<u8>) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(CASES).join(name);
    let bytes = saved::unpacked(name, fs::read(&path).unwrap()).unwrap();
    (path, bytes)
}

/// `text` with a few words, numbers or lines replaced. Most changes leave its syntax whole.
fn mutant(text: &str, rng: &mut Rng) -> String {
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

fn mutant_archive(bytes: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes)).unwrap();
    let mut copy = zip::ZipWriter::new(Cursor::new(vec![]));
    let options =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for index in 0..archive.len() {
        let (mut file, mut bytes) = (archive.by_index(index).unwrap(), vec![]);
        file.read_to_end(&mut bytes).unwrap();
        let name = file.name().unwrap().into_owned();
        if name.ends_with("model.json") || name.ends_with("weights_config.json") && rng.bool() {
            bytes = mutant(str::from_utf8(&bytes).unwrap(), rng).into();
        }
        copy.start_file(name, options).unwrap();
        copy.write_all(&bytes).unwrap();
    }
    copy.finish().unwrap().into_inner()
}

/// Whether the mutant of this seed was read.
fn try_mutant(seed: u64) -> bool {
    let (name, world_size) = SAMPLES[seed as usize % SAMPLES.len()];
    let ((path, bytes), mut rng) = (sample(name), Rng::with_seed(seed));
    let mut bytes = match str::from_utf8(&bytes) {
        Ok(text) => mutant(text, &mut rng).into(),
        Err(_) => mutant_archive(&bytes, &mut rng),
    };
    if rng.u8(..16) == 0 {
        let at = rng.usize(..bytes.len());
        bytes[at] = rng.u8(..);
    }
    nccl_tests::parse(&String::from_utf8_lossy(&bytes));
    let number = name.contains(".log").then(|| rng.usize(1..4));
    let graph = match read(&path, bytes, world_size, number) {
        Ok(graph) => graph,
        Err(error) => return error.to_string().is_empty(),
    };
    let printed = text::print(&graph, None);
    for form in [printed.clone(), json::print(&graph, None)] {
        let again = read(&path, form.into(), None, None).unwrap_or_else(|why| panic!("{why}"));
        assert_eq!(text::print(&again, None), printed);
    }
    true
}

#[test]
fn mutants_are_refused_or_print_and_parse_back() {
    let seeds = env::var("COMMSAT_MUTANTS").unwrap_or("0..400".to_owned());
    let (start, end) = seeds.split_once("..").unwrap();
    let seeds = start.parse().unwrap()..end.parse().unwrap();
    let outcomes = seeds.map(|seed| panic::catch_unwind(|| try_mutant(seed)).map_err(|_| seed));
    let (were_read, failed): (Vec<bool>, Vec<u64>) = outcomes.partition_result();
    assert!(failed.is_empty(), "the mutants of these seeds failed: {failed:?}");
    let count = were_read.iter().filter(|&&was_read| was_read).count();
    println!("{count} of {} mutants were read", were_read.len());
    assert!(count * 10 >= were_read.len(), "only {count} mutants were well formed");
}

#[test]
fn a_file_that_is_cut_off_is_never_a_smaller_graph() {
    for name in [
        "host_integers/fx/rank0.txt",
        "logged_opaque/script/rank0.py.gz",
        "host_integers/export/rank0.pt2",
    ] {
        let (path, bytes) = sample(name);
        let shown = |end: usize| {
            read(&path, bytes[..end].to_vec(), Some(2), None).map(|graph| text::print(&graph, None))
        };
        let whole = shown(bytes.len()).unwrap();
        for end in (0..bytes.len()).step_by(7) {
            assert!(shown(end).ok().is_none_or(|graph| graph == whole), "{name} up to byte {end}");
        }
    }
}
