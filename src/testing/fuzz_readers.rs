//! Feeds each reader mutants of real files.

use std::fs;
use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::mutants::{mutant, try_each};
use crate::diagnostic::{Error, Result};
use crate::format::{json, saved, text};
use crate::import::{Files, Options, Selection, import};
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
    ("logged_subscripts/dynamo/rank0.log.gz", Some(1)),
    ("mlp_stored_weights/export/rank0.pt2", Some(2)),
    ("muon_mesh/fx/job.json", None),
    ("operators_aliasing/export/rank0.pt2", Some(1)),
    ("operators_composite/export/rank0.pt2", Some(1)),
    ("operators_layout/export/rank0.pt2", Some(1)),
    ("operators_network/export/rank0.pt2", Some(1)),
    ("operators_reductions/export/rank0.pt2", Some(1)),
    ("../../cases/frozen/v1.graph", None),
    ("../../cases/frozen/v1.graph.json", None),
    ("../../cases/graphs/opaque.graph", None),
    ("../../cases/run/collectives.graph", None),
    ("../../cases/run/layouts.graph", None),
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

    fn exists(&self, _: &Path) -> bool {
        true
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

fn change_a_byte(bytes: &mut [u8], rng: &mut Rng) {
    bytes[rng.usize(..bytes.len())] = rng.u8(..);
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
        change_a_byte(&mut bytes, &mut rng);
    }
    let number = (name.contains("/log/") || name.contains("/trace/")).then(|| rng.usize(1..4));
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
    try_each(0..400, try_mutant);
}

#[test]
fn mutants_of_tensor_files_are_refused_or_read() {
    try_each(0..400, |seed| {
        let (path, bytes) = sample("../../cases/frozen/v1.graph.safetensors");
        let (length, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let mut rng = Rng::with_seed(seed);
        let mut bytes = bytes.clone();
        if rng.bool() {
            let header = mutant(str::from_utf8(header).unwrap(), &mut rng);
            bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
        } else {
            change_a_byte(&mut bytes, &mut rng);
        }
        let are_tensors = commsat_runtime::from_safetensors(&bytes).is_ok();
        let graph = [path.with_extension("")];
        import(&Mutated(path, bytes), &graph, &Options::default()).is_ok() && are_tensors
    });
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
