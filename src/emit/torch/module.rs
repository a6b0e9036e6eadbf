//! Puts a plan's `build` function into a module, with the helpers and imports that it uses.

use std::collections::HashSet;

use itertools::Itertools;

/// The source of what emitted plans call, besides attention.
pub const HELPERS: &str = include_str!("helpers.py");
const ATTENTION: &str = include_str!("attention.py");

/// Each import, with a name that shows it to be needed.
const IMPORTS: &[(&str, &str)] = &[
    ("import importlib.util", "importlib"),
    ("import json", "json"),
    ("import math", "math"),
    ("import operator", "operator"),
    ("from collections.abc import Callable, Mapping, Sequence", "Callable"),
    ("from pathlib import Path", "Path"),
    ("from typing import Any, NamedTuple", "Any"),
];

pub(super) fn assemble(world_size: usize, build: &str) -> String {
    let definitions = [HELPERS, ATTENTION].map(|file| file.split("\n\n\n").skip(1));
    let definitions = definitions.into_iter().flatten().map(str::trim_end).collect_vec();
    let (mut used, mut needed) = (HashSet::<&str>::from_iter(words(build)), HashSet::new());
    while let Some(&definition) =
        definitions.iter().find(|text| !needed.contains(*text) && used.contains(defined_by(text)))
    {
        used.extend(words(definition));
        needed.insert(definition);
    }
    let imports = IMPORTS.iter().filter(|(_, name)| used.contains(name));
    format!(
        "\"\"\"A plan for {world_size} ranks, written by commsat.\"\"\"\n\n\
         from __future__ import annotations\n\n{}\n\n\
         import torch\nimport torch.distributed as dist\nfrom torch import Tensor\n\n\
         _c10d = torch.ops._c10d_functional\n\n\n{build}\n\n\n{}\n",
        imports.map(|(line, _)| line).format("\n"),
        definitions.iter().filter(|text| needed.contains(*text)).format("\n\n\n"),
    )
}

pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
}

fn defined_by(definition: &str) -> &str {
    words(definition).find(|word| word.starts_with('_')).unwrap_or(definition)
}
