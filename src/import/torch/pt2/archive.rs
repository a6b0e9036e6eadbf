//! The zip file around an exported program, and the tensors stored in it. Never unpickles.

use std::io::{Cursor, Read};
use std::sync::Arc;

use itertools::Itertools;
use serde::de::DeserializeOwned;
use zip::ZipArchive;

use super::schema::{Payloads, SymInt, TensorMeta};
use crate::format::limits::{TEXT_BYTES, more_than};
use crate::ir::{Int, TensorType};

const MODEL: &str = "models/model.json";

/// Tensors may outgrow the archive, because tied weights are unpacked once for each name.
const MAX_GROWTH: usize = 4;

pub(super) struct Archive<'a> {
    zip: ZipArchive<Cursor<&'a [u8]>>,
    /// The folder that holds everything, with its slash.
    root: String,
    indexes: Vec<(&'static str, Payloads)>,
    /// These are the most bytes that the unpacked tensors may take, and the bytes taken so far.
    limit: usize,
    unpacked: usize,
}

impl<'a> Archive<'a> {
    /// The archive and the JSON of its program.
    pub fn open(bytes: &'a [u8]) -> Result<(Self, Vec<u8>), String> {
        let zip = ZipArchive::new(Cursor::new(bytes))
            .map_err(|why| format!("the archive is damaged or cut off: {why}"))?;
        let names = (0..zip.len()).filter_map(|index| zip.name_for_index(index)?.ok());
        let root = names.filter_map(|name| name.strip_suffix(MODEL).map(str::to_owned)).next();
        let root = root.ok_or(format!("there is no `{MODEL}`; `torch.export.save` writes one"))?;
        let limit = TEXT_BYTES + MAX_GROWTH * bytes.len();
        let mut archive = Self { zip, root, indexes: vec![], limit, unpacked: 0 };
        if archive.has("byteorder") && archive.read("byteorder", TEXT_BYTES)? != b"little" {
            return Err("the archive was written on a big-endian machine".to_owned());
        }
        for folder in ["weights", "constants"] {
            let name = format!("data/{folder}/model_{folder}_config.json");
            if archive.has(&name) {
                let index = parse(&name, &archive.read(&name, TEXT_BYTES)?)?;
                archive.indexes.push((folder, index));
            }
        }
        let model = archive.read(MODEL, TEXT_BYTES)?;
        Ok((archive, model))
    }

    /// The row-major bytes of the tensor called `owner`, or `None` if it is stored as a pickle or
    /// without data.
    pub fn tensor(&mut self, owner: &str, ty: &TensorType) -> Result<Option<Arc<[u8]>>, String> {
        let mut entries = self.indexes.iter();
        let entry = entries.find_map(|(folder, index)| Some((folder, index.config.get(owner)?)));
        let Some((folder, payload)) = entry.filter(|(_, payload)| !payload.use_pickle) else {
            return Ok(None);
        };
        let Some(meta) = payload.tensor_meta.as_ref().filter(|meta| &*meta.device.kind != "meta")
        else {
            return Ok(None);
        };
        let name = format!("data/{folder}/{}", payload.path_name);
        let layout = Strided::new(meta).filter(|layout| {
            let shape = layout.sizes.iter().map(|&size| Int::from(size));
            super::schema::dtype(meta.dtype).is_some_and(|d| TensorType::new(d, shape) == *ty)
        });
        let layout = layout.ok_or_else(|| format!("`{owner}` is not stored as {ty}"))?;
        let storage = self.read(&name, self.limit)?;
        // A fake tensor names a real device but has no storage.
        if storage.is_empty() && !layout.sizes.contains(&0) {
            return Ok(None);
        }
        let total = layout.sizes.iter().fold(ty.dtype.bytes(), |n, &size| n.saturating_mul(size));
        self.unpacked = self.unpacked.saturating_add(total);
        if self.unpacked > self.limit {
            return Err(format!("its tensors unpack to {}", more_than(self.limit as u64)));
        }
        let bytes = layout.gather(&storage, ty.dtype.bytes(), total);
        bytes.map(|bytes| Some(bytes.into())).ok_or(format!("`{name}` is too short for `{owner}`"))
    }

    fn has(&self, name: &str) -> bool {
        self.zip.index_for_name(&format!("{}{name}", self.root)).is_some()
    }

    fn read(&mut self, name: &str, limit: usize) -> Result<Vec<u8>, String> {
        let failed = |why: &dyn std::fmt::Display| format!("cannot unpack `{name}`: {why}");
        let file = self.zip.by_name(&format!("{}{name}", self.root)).map_err(|e| failed(&e))?;
        let (size, mut bytes) = (file.size(), vec![]);
        if size > limit as u64 {
            return Err(format!("`{name}` unpacks to {}", more_than(limit as u64)));
        }
        file.take(size + 1).read_to_end(&mut bytes).map_err(|why| failed(&why))?;
        if bytes.len() as u64 != size {
            return Err(failed(&"it has not the size that the archive says"));
        }
        Ok(bytes)
    }
}

pub(super) fn parse<T: DeserializeOwned>(name: &str, json: &[u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|why| format!("`{name}` is malformed: {why}"))
}

/// Where a tensor's elements lie in its storage.
struct Strided {
    sizes: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

impl Strided {
    fn new(meta: &TensorMeta) -> Option<Self> {
        let whole = |value: &SymInt| match value {
            SymInt::Int(value) => usize::try_from(*value).ok(),
            SymInt::Expression { .. } => None,
        };
        let sizes: Vec<_> = meta.sizes.iter().map(whole).collect::<Option<_>>()?;
        let strides: Vec<_> = meta.strides.iter().map(whole).collect::<Option<_>>()?;
        let offset = whole(&meta.storage_offset)?;
        (sizes.len() == strides.len()).then_some(Self { sizes, strides, offset })
    }

    fn gather(&self, storage: &[u8], width: usize, total: usize) -> Option<Vec<u8>> {
        if total == 0 {
            return Some(vec![]);
        }
        // The dimensions that are already in order are copied as one run.
        let mut outer = self.sizes.iter().copied().zip(self.strides.iter().copied()).collect_vec();
        let mut run = 1;
        while let Some((size, _)) = outer.pop_if(|(size, stride)| *size == 1 || *stride == run) {
            run *= size;
        }
        let mut bytes = vec![];
        for mut index in 0..total / (run * width) {
            let mut element = self.offset;
            for &(size, stride) in outer.iter().rev() {
                element = element.checked_add((index % size).checked_mul(stride)?)?;
                index /= size;
            }
            bytes.extend(storage.get(element.checked_mul(width)?..)?.get(..run * width)?);
        }
        Some(bytes)
    }
}
