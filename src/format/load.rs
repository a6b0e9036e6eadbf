//! Tells an input's form from its content and reads it.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use itertools::Itertools;

use super::job::Job;
use super::program::Program;
use super::{aten, fx, json, merge, pt2, text, weights};
use crate::diagnostic::{Diagnostic, Error, Result, Source};
use crate::ir::Graph;

/// Where the files that an input names come from.
pub(crate) trait Files {
    /// The error names the path and the cause.
    fn read(&self, path: &Path) -> Result<Vec<u8>>;
    fn is_folder(&self, path: &Path) -> bool;
}

enum Content {
    /// One rank's program.
    Program(Program),
    Job(Job),
    /// A graph for all ranks.
    Graph(Box<weights::Document>),
}

/// Reads a job folder, a `job.json`, a graph, or the programs of the first ranks of `world_size`.
pub(crate) fn load(
    files: &dyn Files,
    paths: &[PathBuf],
    world_size: Option<usize>,
) -> Result<Graph> {
    let (path, others) = paths.split_first().ok_or_else(|| Error::new("no input was given"))?;
    let path = if files.is_folder(path) { path.join("job.json") } else { path.clone() };
    let graph = match read(files, &path)? {
        Content::Program(first) => {
            let others = others.iter().map(|path| read_program(files, path));
            let programs: Vec<_> = [Ok(first)].into_iter().chain(others).try_collect()?;
            let mut job = Job::bare(paths, world_size)?;
            job.adopt_groups(programs.iter().flat_map(|p| aten::recorded_group_sizes(&p.body)));
            import(&job, programs.into_iter().map(Ok))?
        }
        _ if !others.is_empty() => return Err(not_one_rank(&path)),
        Content::Job(job) => {
            import(&job, job.graphs.iter().map(|(_, path)| read_program(files, path)))?
        }
        Content::Graph(document) => weights::attach(*document, files, &path)?,
    };
    match world_size.filter(|&given| given != graph.world_size()) {
        Some(given) => {
            let (path, ranks) = (path.display(), graph.world_size());
            Err(Error::new(format!("{path} is for {ranks} ranks, but `--world-size` is {given}")))
        }
        None => Ok(graph),
    }
}

/// `programs` has one program for each graph of the job, in order.
fn import(job: &Job, programs: impl Iterator<Item = Result<Program>>) -> Result<Graph> {
    let traces = programs
        .zip(&job.graphs)
        .map(|(program, (rank, _))| aten::translate(&program?, *rank, job));
    merge::merge(job, &traces.collect::<Result<Vec<_>>>()?)
}

fn read_program(files: &dyn Files, path: &Path) -> Result<Program> {
    match read(files, path)? {
        Content::Program(program) => Ok(program),
        _ => Err(not_one_rank(path)),
    }
}

fn not_one_rank(path: &Path) -> Error {
    let error = format!("{} describes a whole job, not one rank of it", path.display());
    Diagnostic::error(error).help("a rank's graph is a .pt2 archive or an FX dump").into()
}

fn read(files: &dyn Files, path: &Path) -> Result<Content> {
    let name = path.display().to_string();
    let bytes = unpacked(&name, files.read(path)?)?;
    if pt2::is_archive(&bytes) {
        return pt2::read(&name, &bytes).map(Content::Program);
    }
    let source: Arc<Source> = Source::new(name, String::from_utf8_lossy(&bytes));
    let start = source.text.trim_start();
    Ok(if json::is_graph(start) {
        Content::Graph(json::parse(&source)?.into())
    } else if start.starts_with(['{', '[']) {
        Content::Job(Job::parse(&source, path.parent().unwrap_or(path))?)
    } else if fx::is_dump(start) {
        Content::Program(fx::read(&source)?)
    } else if start.is_empty() || start.contains('\0') {
        let what = if start.is_empty() { "is empty" } else { "is neither text nor a .pt2 archive" };
        return Err(Error::new(format!("{} {what}", source.name)));
    } else {
        Content::Graph(text::parse(&source)?.into())
    })
}

fn unpacked(name: &str, bytes: Vec<u8>) -> Result<Vec<u8>> {
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return Ok(bytes);
    }
    let mut unpacked = vec![];
    match MultiGzDecoder::new(&*bytes).read_to_end(&mut unpacked) {
        Ok(_) => Ok(unpacked),
        Err(why) => Err(Error::new(format!("{name}: the gzip file is damaged or cut off: {why}"))),
    }
}
