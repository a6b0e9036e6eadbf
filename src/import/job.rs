//! What PyTorch's graphs do not record: the ranks, their groups and which inputs they share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use serde::Deserialize;

use super::torch::schema::Schema;
use crate::diagnostic::{Diagnostic, Error, Result, Source};
use crate::ir::{Group, MAX_WORLD_SIZE};

const VERSION: u32 = 1;

/// The name that PyTorch gives the default group.
pub(crate) const WORLD: &str = "0";

#[derive(Clone)]
pub(crate) struct Job {
    /// What errors call the job's description, unless the graphs came without one.
    pub file: Option<String>,
    pub world_size: usize,
    /// The ranks that have a graph, in order, with its path.
    pub graphs: Vec<(usize, PathBuf)>,
    /// The ranks of each group, in group order.
    pub groups: BTreeMap<String, Vec<usize>>,
    /// The groups of an inferred mesh that no graph names.
    pub unnamed_groups: Vec<Vec<usize>>,
    pub replicated: BTreeMap<String, Group>,
    pub guesses: Vec<String>,
    /// The schemas of custom operators.
    pub schemas: Vec<Schema>,
    pub assumptions: Vec<String>,
    /// Whether the PyTorch backend wrote the graphs.
    pub is_live: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `world_size` and `graphs`")]
struct Fields {
    version: Option<u32>,
    world_size: usize,
    graphs: BTreeMap<String, PathBuf>,
    #[serde(default)]
    groups: BTreeMap<String, Vec<usize>>,
    #[serde(default)]
    replicated: BTreeMap<String, Vec<Vec<usize>>>,
    #[serde(default)]
    schemas: Vec<String>,
    #[serde(default)]
    assumptions: Vec<String>,
}

impl Job {
    /// Reads a `job.json`, whose paths are relative to `folder`.
    pub fn parse(source: &Arc<Source>, folder: &Path) -> Result<Self> {
        let fields = serde_json::from_str(&source.text).map_err(|why| malformed(source, &why))?;
        let job = Self::new(fields, folder).map_err(|why| format!("{}: {why}", source.name));
        Ok(Self { file: Some(source.name.clone()), ..job.map_err(Error::new)? })
    }

    /// The job of graphs that come with nothing but their ranks, in order.
    pub fn bare(graphs: Vec<(usize, PathBuf)>, world_size: Option<usize>) -> Result<Self> {
        let files = graphs.len();
        let Some(world_size) = world_size else {
            let error =
                Diagnostic::error("PyTorch's graphs do not record how many ranks there are");
            return Err(error.help("pass `--world-size N`, or give a job.json").into());
        };
        if files > world_size && world_size > 0 {
            return Err(Error::new(format!(
                "{files} graphs are too many for a world of {world_size}"
            )));
        }
        if let Some((rank, path)) = graphs.last().filter(|g| g.0 >= world_size && world_size > 0) {
            let why = format!("has rank {rank}, which is outside a world of {world_size}");
            let help = "give a larger `--world-size`, or number the graphs in a job.json";
            return Err(Diagnostic::error(format!("{} {why}", path.display())).help(help).into());
        }
        let graphs = graphs.into_iter().map(|(rank, path)| (rank.to_string(), path));
        let fields = Fields { world_size, graphs: graphs.collect(), ..Fields::default() };
        Self::new(fields, Path::new("")).map_err(Error::new)
    }

    /// A running job, in which every rank has a graph. The graphs are named after their ranks.
    pub fn live(
        world_size: usize,
        groups: BTreeMap<String, Vec<usize>>,
        replicated: BTreeMap<String, Vec<Vec<usize>>>,
    ) -> Result<Self> {
        let graphs = (0..world_size).map(|rank| (rank.to_string(), format!("rank {rank}").into()));
        let fields = Fields {
            world_size,
            graphs: graphs.collect(),
            groups,
            replicated,
            ..Fields::default()
        };
        let job = Self::new(fields, Path::new("")).map_err(Error::new)?;
        Ok(Self { file: Some("the job".to_owned()), is_live: true, ..job })
    }

    pub fn has_all_graphs(&self) -> bool {
        self.graphs.len() == self.world_size
    }

    /// How many ranks the group `name`, which `rank` calls, has.
    pub fn group_size(&self, name: &str, rank: usize) -> Result<usize, String> {
        let place = self.file.as_deref().unwrap_or("a job.json");
        let members = self.groups.get(name);
        let members =
            members.ok_or_else(|| format!("list the ranks of group '{name}' in {place}"))?;
        if members.get(rank) != Some(&rank) && !members.contains(&rank) {
            return Err(format!("rank {rank} calls group '{name}', but {place} leaves it out"));
        }
        Ok(members.len())
    }

    fn new(fields: Fields, folder: &Path) -> Result<Self, String> {
        let Fields { version, world_size, graphs, mut groups, replicated, schemas, assumptions } =
            fields;
        if let Some(other) = version.filter(|&version| version != VERSION) {
            return Err(format!("this is version {other} of job.json; only {VERSION} is known"));
        }
        if !(1..=MAX_WORLD_SIZE).contains(&world_size) {
            return Err(format!("the world size must be from 1 to {MAX_WORLD_SIZE}"));
        }
        let graphs = graphs.into_iter().map(|(key, path)| {
            let rank = key.parse().ok().filter(|r: &usize| *r < world_size && r.to_string() == key);
            let stray = || format!("`graphs`: \"{key}\" is no rank in a world of {world_size}");
            rank.map(|rank| (rank, folder.join(path))).ok_or_else(stray)
        });
        let mut graphs: Vec<_> = graphs.try_collect()?;
        graphs.sort();
        if graphs.is_empty() {
            return Err("`graphs` must name the graph of at least one rank".to_owned());
        }
        for (name, members) in &groups {
            if let Some(rank) = members.iter().find(|&&rank| rank >= world_size) {
                return Err(format!(
                    "group '{name}': rank {rank} is outside a world of {world_size}"
                ));
            }
            if let Some(rank) = members.iter().duplicates().next() {
                return Err(format!("group '{name}': rank {rank} is listed twice"));
            }
            if members.is_empty() {
                return Err(format!("group '{name}' has no ranks"));
            }
        }
        groups.entry(WORLD.to_owned()).or_insert_with(|| (0..world_size).collect());
        let replicated = replicated.into_iter().map(|(name, sets)| {
            let sets = Group::new(world_size, sets);
            sets.map_err(|why| format!("`replicated`: `{name}`: {why}")).map(|sets| (name, sets))
        });
        let replicated = replicated.try_collect()?;
        let schemas = schemas.iter().map(|text| {
            Schema::parse(text).ok_or_else(|| format!("`schemas`: `{text}` is no schema"))
        });
        let (schemas, unnamed_groups) = (schemas.try_collect()?, vec![]);
        Ok(Self {
            file: None,
            is_live: false,
            world_size,
            graphs,
            groups,
            unnamed_groups,
            replicated,
            schemas,
            assumptions,
            guesses: vec![],
        })
    }
}

fn malformed(source: &Arc<Source>, error: &serde_json::Error) -> Diagnostic {
    let lines = source.text.split_inclusive('\n').take(error.line().saturating_sub(1));
    let end = lines.map(str::len).sum::<usize>() + error.column();
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    Diagnostic::error(message).at(source, end.saturating_sub(1)..end)
}
