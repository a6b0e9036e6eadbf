//! Tells an input's form from its content and reads it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;

use super::job::Job;
use super::merge::{self, Chunks};
use super::mesh;
use super::torch::messages::{self, Round};
use super::torch::program::{Recording, Selection, TorchGraph};
use super::torch::{aten, fx, pt2};
use crate::diagnostic::{Diagnostic, Error, Result, Source};
use crate::format::updates::lasting_replication;
use crate::format::{Files, json, limits, saved, text, weights};
use crate::ir::Graph;
use crate::threads::{try_map, with_deep_stacks};

/// What the user says of an input.
#[derive(Clone, Default)]
pub(crate) struct Options {
    pub world_size: Option<usize>,
    pub selection: Selection,
    /// Whether the one chunk that a rank picks at its position is its own, where no other rank's
    /// graph shows it.
    pub own_chunks: bool,
}

pub(crate) struct Imported {
    pub graph: Graph,
    /// What the graph would be with [`Options::own_chunks`], if that is not what it is.
    pub with_own_chunks: Option<Graph>,
    /// The graphs that a file offered, if there were several.
    pub listing: Option<String>,
}

enum Content {
    /// The programs of one rank or more.
    Ranks(Unread),
    Job(Job),
    /// A graph for all ranks.
    Graph(Box<weights::Document>),
}

enum Unread {
    Archive(String, Vec<u8>),
    Dump(Arc<Source>),
}

/// Reads a job folder, a `job.json`, a graph, or the programs of the first ranks of `world_size`.
pub(crate) fn load(
    files: &dyn Files,
    paths: &[PathBuf],
    world_size: Option<usize>,
) -> Result<Graph> {
    Ok(import(files, paths, &Options { world_size, ..Options::default() })?.graph)
}

/// As [`load`], with all that the user may say and be told.
pub(crate) fn import(files: &dyn Files, paths: &[PathBuf], options: &Options) -> Result<Imported> {
    let (path, others) = paths.split_first().ok_or_else(|| Error::new("no input was given"))?;
    let path = if files.is_folder(path) { job_in(files, path)? } else { path.clone() };
    let mut imported = match read(files, &path)? {
        Content::Ranks(first) => with_deep_stacks(|| import_bare(files, paths, &first, options))??,
        _ if !others.is_empty() => return Err(not_one_rank(&path)),
        Content::Job(job) => import_job(&job, options, |_, path| read_ranks(files, path))?,
        Content::Graph(_)
            if options.selection.graph.is_some() || !options.selection.sizes.is_empty() =>
        {
            let why = "is commsat's own graph, to which `--graph` and `--size` do not apply";
            return Err(Error::new(format!("{} {why}", path.display())));
        }
        Content::Graph(document) => {
            let graph = weights::attach(*document, files, &path)?;
            let graph = aten::with_calls_recognized(graph).map_err(Error::new)?;
            Imported { graph, with_own_chunks: None, listing: None }
        }
    };
    imported.graph = lasting_replication(imported.graph)?;
    imported.with_own_chunks = imported.with_own_chunks.map(lasting_replication).transpose()?;
    let (path, ranks) = (path.display(), imported.graph.world_size());
    match options.world_size.filter(|&given| given != ranks) {
        Some(given) => {
            Err(Error::new(format!("{path} is for {ranks} ranks, but `--world-size` is {given}")))
        }
        None => Ok(imported),
    }
}

/// Reads `.graph` text that comes with no other file.
pub(crate) fn from_text(source: &Arc<Source>) -> Result<Graph> {
    let document = text::parse(source)?;
    if !document.stored.is_empty() {
        return Err(Error::new("the graph has stored weights, so it must be read from its file"));
    }
    lasting_replication(aten::with_calls_recognized(document.graph).map_err(Error::new)?)
}

/// Merges the FX dumps of all ranks of a running job.
pub(crate) fn from_dumps(
    dumps: &[String],
    groups: BTreeMap<String, Vec<usize>>,
    replicated: BTreeMap<String, Vec<Vec<usize>>>,
) -> Result<Graph> {
    let job = Job::live(dumps.len(), groups, replicated)?;
    let open = |rank: usize, name: &Path| {
        Ok(Unread::Dump(Source::new(name.display().to_string(), &dumps[rank])))
    };
    lasting_replication(import_job(&job, &Options::default(), open)?.graph)
}

fn job_in(files: &dyn Files, folder: &Path) -> Result<PathBuf> {
    let path = folder.join("job.json");
    files.exists(&path).then_some(path).ok_or_else(|| {
        let help = format!("to read the ranks' files in it, give `{}`", folder.join("*").display());
        Diagnostic::error(format!("{} has no job.json", folder.display())).help(help).into()
    })
}

fn import_job(
    job: &Job,
    options: &Options,
    open: impl Fn(usize, &Path) -> Result<Unread> + Sync,
) -> Result<Imported> {
    let read = |(rank, path): &(usize, PathBuf)| {
        let mut recording = open(*rank, path)?.read(&options.selection, Some(*rank))?;
        Ok(((*rank, recording.programs.swap_remove(0).1), recording.listing))
    };
    with_deep_stacks(|| {
        let (programs, listings): (Vec<_>, Vec<_>) =
            try_map(&job.graphs, read)?.into_iter().unzip();
        merged(job, &programs, options, listings.into_iter().flatten().next())
    })?
}

fn import_bare(
    files: &dyn Files,
    paths: &[PathBuf],
    first: &Unread,
    options: &Options,
) -> Result<Imported> {
    let numbered = paths.iter().enumerate().collect_vec();
    let recordings = try_map(&numbered, |&(index, path)| match index {
        0 => first.read(&options.selection, None),
        _ => read_ranks(files, path)?.read(&options.selection, None),
    })?;
    let listing = recordings.iter().find_map(|recording| recording.listing.clone());
    let programs = ranked(recordings.into_iter().flat_map(|recording| recording.programs))?;
    let graphs = programs.iter().map(|(rank, program)| (*rank, (*program.file).into()));
    let mut job = Job::bare(graphs.collect(), options.world_size)?;
    let calls = programs.iter().map(|(_, program)| aten::groups_called(&program.body));
    mesh::infer(&mut job, &calls.collect_vec())?;
    merged(&job, &programs, options, listing)
}

/// The programs in rank order. Each is of the rank that its log names, or else of its place.
fn ranked(
    programs: impl Iterator<Item = (Option<usize>, TorchGraph)>,
) -> Result<Vec<(usize, TorchGraph)>> {
    let ranked = programs.enumerate().map(|(place, (rank, p))| (rank.unwrap_or(place), p));
    let ranked = ranked.sorted_by_key(|(rank, _)| *rank).collect_vec();
    if let Some(((rank, a), (_, b))) = ranked.iter().tuple_windows().find(|(a, b)| a.0 == b.0) {
        let error = format!("{} and {} both hold a graph of rank {rank}", a.file, b.file);
        return Err(Diagnostic::error(error).help("a job.json can say whose each is").into());
    }
    Ok(ranked)
}

/// Sends and receives become permutes if the ranks then fit together, and otherwise stay opaque.
fn merged(
    job: &Job,
    programs: &[(usize, TorchGraph)],
    options: &Options,
    listing: Option<String>,
) -> Result<Imported> {
    let bodies = programs.iter().map(|(_, program)| &program.body).collect_vec();
    let with_permutes = messages::permutes(job, &bodies).into_iter().find_map(|permutes| {
        let mut job = job.clone();
        job.groups.extend(permutes.groups);
        merged_with(&job, programs, &permutes.rounds, options).ok()
    });
    let imported = with_permutes.map_or_else(|| merged_with(job, programs, &[], options), Ok)?;
    Ok(Imported { listing, ..imported })
}

/// `rounds` has an entry for each rank, or none at all.
fn merged_with(
    job: &Job,
    programs: &[(usize, TorchGraph)],
    rounds: &[Vec<Round>],
    options: &Options,
) -> Result<Imported> {
    let traces = &try_map(programs, |(rank, program)| {
        aten::translate(program, *rank, job, rounds.get(*rank).map_or(&[], Vec::as_slice))
    })?;
    let chunks = if options.own_chunks { Chunks::Own } else { Chunks::Same };
    let (mut graph, is_in_doubt) = merge::merge(job, traces, chunks)?;
    graph.guesses.extend(programs.iter().flat_map(|(_, x)| &x.guesses).unique().cloned());
    graph.assumptions.extend(job.assumptions.iter().cloned());
    let other =
        (is_in_doubt && !options.own_chunks).then(|| merge::merge(job, traces, Chunks::Own));
    let with_own_chunks = other.and_then(Result::ok).map(|other| other.0);
    Ok(Imported { graph, with_own_chunks, listing: None })
}

impl Unread {
    fn read(&self, selection: &Selection, rank: Option<usize>) -> Result<Recording> {
        match self {
            Self::Dump(source) => fx::read(source, selection, rank),
            Self::Archive(name, _) if selection.graph.is_some_and(|number| number != 1) => {
                Err(Error::new(format!("{name} has only one graph")))
            }
            Self::Archive(name, bytes) => {
                let program = pt2::read(name, bytes, selection)?;
                Ok(Recording { programs: vec![(None, program)], listing: None })
            }
        }
    }
}

fn read_ranks(files: &dyn Files, path: &Path) -> Result<Unread> {
    match read(files, path)? {
        Content::Ranks(unread) => Ok(unread),
        _ => Err(not_one_rank(path)),
    }
}

fn not_one_rank(path: &Path) -> Error {
    let error = format!("{} describes a whole job, not one rank of it", path.display());
    Diagnostic::error(error).help("a rank's graph is a .pt2 archive or an FX dump").into()
}

fn read(files: &dyn Files, path: &Path) -> Result<Content> {
    let name = path.display().to_string();
    let bytes = saved::unpacked(&name, files.read(path)?)?;
    if limits::is_archive(&bytes) {
        return Ok(Content::Ranks(Unread::Archive(name, bytes)));
    }
    let text = saved::decoded(&bytes);
    drop(bytes);
    let text = text
        .map_err(|why| Error::new(format!("{name} is neither text nor a .pt2 archive: {why}")))?;
    if fx::is_dump(&text) && !text::is_graph(&text) && !json::is_graph(&text) {
        return Ok(Content::Ranks(Unread::Dump(Source::new(name, text))));
    }
    let source = Source::new(&name, saved::unfenced(&name, text)?);
    json::refuse_comments(&source)?;
    Ok(match source.text.trim_start() {
        "" => return Err(Error::new(format!("{name} is empty"))),
        start if json::is_graph(start) => Content::Graph(json::parse(&source)?.into()),
        start if start.starts_with('{') => {
            Content::Job(Job::parse(&source, path.parent().unwrap_or(path))?)
        }
        start if text::resembles_graph(start) => Content::Graph(text::parse(&source)?.into()),
        _ => return Err(fx::no_graph(&name)),
    })
}
