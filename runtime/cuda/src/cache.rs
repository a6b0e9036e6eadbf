//! Compiled and chosen kernels on disk. A cache that is missing, unwritable or damaged only costs time.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::Path;

use commsat_runtime::{Result, folders};

use crate::api::nvrtc;
use crate::symmetric_product;

/// How kernels are compiled. Contracting to FMA would let fusion change a result's bits.
pub(crate) fn options(architecture: u32) -> Vec<String> {
    let fixed = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space"];
    // Hopper's matrix instructions exist only in code that no later GPU runs.
    let suffix = if architecture == symmetric_product::ARCHITECTURE { "a" } else { "" };
    let target = format!("-arch=sm_{architecture}{suffix}");
    fixed.map(String::from).into_iter().chain([target]).collect()
}

/// The machine code of `source`, compiled now or on an earlier run.
pub(crate) fn cubin(source: &str, architecture: u32) -> Result<Vec<u8>> {
    let (options, (_, version)) = (options(architecture), nvrtc::locate(Some(architecture))?);
    let key = format!("// NVRTC {version} {}\n{source}", options.join(" "));
    kept(&key, || nvrtc::compile(source, architecture, &options))
}

/// What `make` returns for `key`, now or on an earlier run.
pub(crate) fn kept(key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    cached(folders::cache().map(|cache| cache.join("kernels")).as_deref(), key, make)
}

/// An entry holds its whole key, the content and a checksum, so that no accident runs wrong code.
fn cached(
    folder: Option<&Path>,
    key: &str,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let Some(folder) = folder else { return make() };
    let path = folder.join(format!("{:016x}", hash(key.as_bytes())));
    let entry = fs::read(&path).unwrap_or_default();
    if let Some((content, checksum)) =
        entry.strip_prefix(key.as_bytes()).and_then(<[u8]>::split_last_chunk)
        && *checksum == hash(content).to_le_bytes()
    {
        return Ok(content.to_vec());
    }
    let content = make()?;
    let keep = || -> std::io::Result<()> {
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[key.as_bytes(), &content, &hash(&content).to_le_bytes()].concat())?;
        Ok(file.persist(path).map(drop)?)
    };
    keep().ok();
    Ok(content)
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_reused_until_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let get = |fresh: &[u8]| cached(Some(folder.path()), "key", || Ok(fresh.to_vec())).unwrap();
        assert_eq!(get(b"first"), b"first");
        assert_eq!(get(b"second"), b"first");

        let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        let mut entry = fs::read(&path).unwrap();
        entry[4] ^= 1;
        fs::write(path, entry).unwrap();
        assert_eq!(get(b"third"), b"third");
    }
}
