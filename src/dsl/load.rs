//! Gathers packs, with those that they use, into one rule set.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;

use super::syntax::{File, ItemKind, Use};
use super::{Declaration, Pack, Rule, Stage, check, parse};
use crate::diagnostic::{Diagnostic, Error, Result, Severity, Source};

macro_rules! embedded {
    (in $folder:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../rules/", $folder, $name, ".rules")))),*]
    };
    ($($name:literal),*) => { embedded!(in "": $($name),*) };
}

/// These describe other libraries' operators, so they are loaded only by name.
static OPTIONAL: &[(&str, &str)] = embedded!(in "optional/": "vllm", "flashinfer");

static BUILT_IN: &[(&str, &str)] = embedded!(
    "gather",
    "gram",
    "products",
    "views",
    "collectives",
    "linearity",
    "shards",
    "sharing",
    "indexing",
    "flat",
    "folded",
    "joined",
    "sequence",
    "context",
    "quantizing",
    "payloads",
    "offsets",
    "norms",
    "recovery",
    "owners",
    "levels",
    "gram_space",
    "fusion"
);

/// Gives the text of the rule file at a path, named by that path.
type ReadSource<'a> = &'a dyn Fn(&Path) -> Result<Arc<Source>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct RuleSet {
    /// Each after those that it uses.
    pub packs: Vec<Pack>,
    /// The packs that were asked for by path, as indices.
    pub given: Vec<usize>,
    pub warnings: Vec<Diagnostic>,
}

impl RuleSet {
    #[cfg(test)]
    pub fn built_in() -> Self {
        let no_files = |path: &Path| Err(Error::new(format!("{} is not built in", path.display())));
        Self::load(&no_files, &[], true).expect("the tests check the built-in packs")
    }

    /// The packs at `paths`, and the built-in ones if `built_in`, or every mistake in them. A path
    /// can also be the name of an optional pack.
    pub fn load(read: ReadSource, paths: &[PathBuf], built_in: bool) -> Result<Self> {
        let (set, problems) = Self::analyze(read, paths, built_in);
        if problems.iter().any(|problem| problem.severity == Severity::Error) {
            return Err(Error(problems));
        }
        Ok(Self { warnings: problems, ..set })
    }

    /// As [`Self::load`], but also returns all that is right in a faulty file.
    pub fn analyze(read: ReadSource, paths: &[PathBuf], built_in: bool) -> (Self, Vec<Diagnostic>) {
        let mut loader =
            Loader { read, set: Self::default(), problems: vec![], open: vec![], faulty: vec![] };
        for (name, _) in BUILT_IN.iter().filter(|_| built_in) {
            let _ = loader.built_in(name);
        }
        for path in paths {
            let loaded = match Self::is_optional(path) {
                true => loader.built_in(&path.to_string_lossy()),
                false => loader.file(path),
            };
            match loaded {
                Ok(index) if !loader.set.given.contains(&index) => loader.set.given.push(index),
                Ok(_) => {}
                Err(problem) => loader.problems.push(problem),
            }
        }
        (loader.set, loader.problems)
    }

    /// The name and the text of each built-in pack, the optional ones too.
    pub fn built_in_sources() -> impl Iterator<Item = (&'static str, Arc<Source>)> {
        [("", BUILT_IN), ("optional/", OPTIONAL)].into_iter().flat_map(|(folder, packs)| {
            let path = move |name| format!("rules/{folder}{name}.rules");
            packs.iter().map(move |&(name, text)| (name, Source::new(path(name), text)))
        })
    }

    pub fn is_optional(path: &Path) -> bool {
        OPTIONAL.iter().any(|(name, _)| path.as_os_str() == *name)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.packs.iter().flat_map(|pack| &pack.rules)
    }

    pub fn of_stage(&self, stage: Stage) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules().filter(move |rule| rule.stages.contains(&stage))
    }

    pub fn operators(&self) -> impl Iterator<Item = &Arc<Declaration>> {
        self.packs.iter().flat_map(|pack| &pack.operators)
    }

    /// Removes each rule that has one of `names`, or whose pack has. Classes and operators stay.
    pub fn leave_out(&mut self, names: &[String]) -> Result<()> {
        let packs = self.packs.iter().map(|pack| pack.name.as_str());
        let known = packs.chain(self.rules().map(|rule| rule.name.as_str())).collect_vec();
        if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
            let problem =
                Diagnostic::error(format!("there is no pack or rule `{name}` to leave out"));
            return Err(problem.suggest(name, known).into());
        }
        for Pack { name, rules, .. } in &mut self.packs {
            rules.retain(|rule| !names.contains(name) && !names.contains(&rule.name));
        }
        Ok(())
    }

    /// The pack at `index` with those that it uses, and no others.
    pub fn closure(&self, index: usize) -> Self {
        let members = self.packs[index].uses.iter().copied().chain([index]).collect_vec();
        let moved = |old: &usize| members.iter().position(|member| member == old);
        let packs = members.iter().map(|&member| {
            let pack = &self.packs[member];
            Pack { uses: pack.uses.iter().filter_map(moved).collect(), ..pack.clone() }
        });
        Self { packs: packs.collect(), given: vec![members.len() - 1], warnings: vec![] }
    }
}

struct Loader<'a> {
    read: ReadSource<'a>,
    set: RuleSet,
    problems: Vec<Diagnostic>,
    /// The files whose `use` lines are being followed.
    open: Vec<Arc<Source>>,
    /// The packs that may lack an item because of a mistake, as indices.
    faulty: Vec<usize>,
}

impl Loader<'_> {
    fn built_in(&mut self, name: &str) -> Result<usize, Diagnostic> {
        let Some((_, source)) = RuleSet::built_in_sources().find(|(known, _)| *known == name)
        else {
            let names = BUILT_IN.iter().chain(OPTIONAL).map(|(name, _)| *name);
            let known = "`commsat rules list` shows the built-in packs; a file is named in quotes";
            let problem = Diagnostic::error(format!("unknown pack `{name}`"));
            return Err(problem.note(known).suggest(name, names));
        };
        self.pack(source, true)
    }

    fn file(&mut self, path: &Path) -> Result<usize, Diagnostic> {
        let source = (self.read)(path).map_err(|mut error| error.0.remove(0))?;
        self.pack(source, false)
    }

    fn pack(&mut self, source: Arc<Source>, built_in: bool) -> Result<usize, Diagnostic> {
        // One file can be reached by several paths, so it is known by its name and contents.
        let stem = |source: &Source| {
            Path::new(&source.name).file_stem().unwrap_or_default().display().to_string()
        };
        let is_this = |other: &Source| other.text == source.text && stem(other) == stem(&source);
        if let Some(index) = self.set.packs.iter().position(|pack| is_this(&pack.source)) {
            return Ok(index);
        }
        if let Some(first) = self.open.iter().position(|open| is_this(open)) {
            let chain = self.open[first..].iter().chain([&source]).map(|open| stem(open));
            return Err(Diagnostic::error(format!("pack `{}` uses itself", stem(&source)))
                .note(format!("the cycle is {}", chain.format(" -> "))));
        }
        let (file, mut problems) = parse(&source);
        let (uses, complete) = self.follow_uses(&file, &mut problems);
        let pack = Pack { name: stem(&source), source, built_in, uses, ..Pack::default() };
        let pack = check::fill(pack, &file, &self.set.packs, complete, &mut problems);
        if !complete || problems.iter().any(|problem| problem.severity == Severity::Error) {
            self.faulty.push(self.set.packs.len());
        }
        let place = |problem: &Diagnostic| problem.labels.first().map(|label| label.span.start);
        problems.sort_by_key(place);
        let identity = |problem: &Diagnostic| (place(problem), problem.message.clone());
        self.problems.extend(problems.into_iter().unique_by(identity));
        self.set.packs.push(pack);
        Ok(self.set.packs.len() - 1)
    }

    /// The packs that `file` uses, directly or not, and whether all of them loaded with no mistake.
    fn follow_uses(&mut self, file: &File, problems: &mut Vec<Diagnostic>) -> (Vec<usize>, bool) {
        let (source, mut uses, mut complete) = (&file.source, vec![], true);
        self.open.push(source.clone());
        for item in &file.items {
            let (loaded, name) = match &item.kind {
                ItemKind::Use(Use::BuiltIn(name)) => (self.built_in(&name.text), name),
                ItemKind::Use(Use::Path(name)) => (self.file(&source.beside(&name.text)), name),
                // The rules of a property need those that cancel a gather and a shard.
                ItemKind::Operator(operator) if !operator.properties.is_empty() => {
                    (self.built_in("gather"), &operator.name)
                }
                _ => continue,
            };
            complete &= loaded.as_ref().is_ok_and(|index| !self.faulty.contains(index));
            match loaded {
                Ok(index) => uses.extend(self.set.packs[index].uses.iter().copied().chain([index])),
                Err(problem) => problems.push(problem.at(source, name.span.clone())),
            }
        }
        self.open.pop();
        (uses.into_iter().sorted().dedup().collect(), complete)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_rule_has_a_doc_a_test_that_fires_and_if_guarded_one_that_does_not() {
        for pack in RuleSet::built_in().packs {
            for Rule { name, doc, guards, .. } in pack.rules.iter().map(|rule| &**rule) {
                assert!(!doc.is_empty(), "{name} has no doc comment");
                assert!(
                    pack.tests.iter().any(|test| test.fires.contains(name)),
                    "{name} never fires"
                );
                let refuses = pack.tests.iter().any(|test| test.silent.contains(name));
                assert!(refuses || guards.is_empty(), "{name} is never silent");
            }
        }
    }

    #[test]
    fn every_pack_in_the_folder_is_built_in_and_free_of_warnings() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/rules")).unwrap();
        let files = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let names = files.filter_map(|name| name.strip_suffix(".rules").map(str::to_owned));
        let set = RuleSet::built_in();
        assert_eq!(
            names.sorted().collect_vec(),
            set.packs.iter().map(|p| p.name.clone()).sorted().collect_vec()
        );
        assert_eq!(set.warnings.iter().join("\n"), "");
    }
}
