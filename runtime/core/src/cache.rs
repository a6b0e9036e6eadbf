//! Results that are kept on disk between runs, such as compiled kernels, plans and checks of rules.
//!
//! A cache that is missing, unwritable or damaged only costs time.

use std::cmp::Reverse;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::folders;

/// The most bytes that one folder of the cache takes.
const FOLDER_LIMIT: u64 = 256 << 20;
/// A file takes at least this many bytes of a disk.
const BLOCK: u64 = 4096;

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
        let path = self.path.as_ref()?;
        let entry = fs::read(path).ok()?;
        // Eviction goes by this time, since many file systems do not record reads.
        _ = fs::File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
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
            file.persist(path)?;
            evict(folder, FOLDER_LIMIT)
        };
        _ = self.path.as_deref().map(write);
    }

    /// Reads the content, or else makes and writes it.
    pub fn read_or_make<E>(&self, make: impl FnOnce() -> Result<Vec<u8>, E>) -> Result<Vec<u8>, E> {
        self.read().map_or_else(|| make().inspect(|content| self.write(content)), Ok)
    }
}

/// Removes the entries that were used longest ago, until the rest take at most `limit` bytes.
fn evict(folder: &Path, limit: u64) -> io::Result<()> {
    let entries = fs::read_dir(folder)?.filter_map(|entry| {
        let entry = entry.ok()?;
        let (name, facts) = (entry.file_name().into_string().ok()?, entry.metadata().ok()?);
        // The user chooses the cache's place, so it may hold files that are not entries.
        let is_entry = name.len() == 16 && name.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_entry.then_some((Reverse(facts.modified().ok()?), facts.len(), entry.path()))
    });
    let (mut entries, mut total) = (Vec::from_iter(entries), 0);
    entries.sort();
    for (_, bytes, path) in entries {
        total += bytes.next_multiple_of(BLOCK);
        if total > limit {
            _ = fs::remove_file(path);
        }
    }
    Ok(())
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

    #[test]
    fn eviction_spares_the_entries_that_were_used_last_and_other_files() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["000000000000000a", "000000000000000b", "000000000000000c", "notes"];
        let paths = names.map(|name| folder.path().join(name));
        let entries = paths.clone().map(|path| CacheEntry { path: Some(path), key: String::new() });
        for (second, (entry, path)) in (1..).zip(entries.iter().zip(&paths)) {
            entry.write(b"content");
            let written = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(second);
            fs::File::open(path).unwrap().set_modified(written).unwrap();
        }
        entries[0].read().unwrap();
        evict(folder.path(), 2 * BLOCK).unwrap();
        assert_eq!(paths.map(|path| path.exists()), [true, false, true, true]);
    }
}
