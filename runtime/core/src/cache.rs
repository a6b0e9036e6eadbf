//! Results that are kept on disk between runs, such as compiled kernels and checks of rules.
//!
//! A cache that is missing, unwritable or damaged only costs time.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::folders;

/// One result. Its file holds the whole key, the content and a checksum, so that neither a hash
/// collision nor damage can return a wrong result.
pub struct CacheEntry {
    path: Option<PathBuf>,
    key: String,
}

impl CacheEntry {
    /// The entry in the cache's `folder` for `key`, which must hold all that the result depends on.
    pub fn new(folder: &str, key: String) -> Self {
        let name = format!("{:016x}", hash(key.as_bytes()));
        Self { path: folders::cache().map(|cache| cache.join(folder).join(name)), key }
    }

    /// The content that was last written, if it is intact.
    pub fn read(&self) -> Option<Vec<u8>> {
        let entry = fs::read(self.path.as_ref()?).ok()?;
        let (content, checksum) = entry.strip_prefix(self.key.as_bytes())?.split_last_chunk()?;
        (*checksum == hash(content).to_le_bytes()).then(|| content.to_vec())
    }

    /// Replaces the content in one step, since other ranks may be reading it.
    pub fn write(&self, content: &[u8]) {
        let write = |path: &Path| -> io::Result<()> {
            let folder = path.parent().unwrap_or(path);
            fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&[self.key.as_bytes(), content, &hash(content).to_le_bytes()].concat())?;
            Ok(file.persist(path).map(drop)?)
        };
        _ = self.path.as_deref().map(write);
    }

    /// Reads the content, or else makes and writes it.
    pub fn read_or_make<E>(&self, make: impl FnOnce() -> Result<Vec<u8>, E>) -> Result<Vec<u8>, E> {
        self.read().map_or_else(|| make().inspect(|content| self.write(content)), Ok)
    }
}

fn hash(bytes: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_reused_until_it_is_damaged_or_has_another_key() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("entry");
        let get = |key: &str, fresh: &[u8]| {
            let entry = CacheEntry { path: Some(path.clone()), key: key.to_owned() };
            entry.read_or_make(|| Ok::<_, ()>(fresh.to_vec())).unwrap()
        };
        assert_eq!(get("key", b"first"), b"first");
        assert_eq!(get("key", b"second"), b"first");

        let mut entry = fs::read(&path).unwrap();
        entry[4] ^= 1;
        fs::write(&path, entry).unwrap();
        assert_eq!(get("key", b"third"), b"third");
        assert_eq!(get("ke", b"fourth"), b"fourth");
    }
}
