//! Reads files, and writes them so that a failure leaves no partial one and harms no existing one.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::NamedTempFile;

use crate::diagnostic::{Error, Result, Source};
use crate::format::{Files, file_limit, more_than, saved};

pub(super) struct Disk;

impl Files for Disk {
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let bytes = match path == Path::new("-") {
            true => read_within_limit(io::stdin(), 0),
            false => fs::File::open(path)
                .and_then(|file| read_within_limit(&file, file.metadata()?.len())),
        };
        bytes.map_err(|why| failed("read", path, &why))
    }

    fn is_folder(&self, path: &Path) -> bool {
        path.is_dir()
    }
}

/// `length` is what the file is said to have, which for a pipe or a device is 0.
fn read_within_limit(mut file: impl Read, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![];
    file.by_ref().take(16).read_to_end(&mut bytes)?;
    let limit = file_limit(&bytes);
    if length <= limit {
        bytes.try_reserve_exact(length as usize)?;
        file.by_ref().take(limit - bytes.len() as u64).read_to_end(&mut bytes)?;
        if (bytes.len() as u64) < limit || file.read(&mut [0])? == 0 {
            return Ok(bytes);
        }
    }
    Err(io::Error::other(format!("it has {}", more_than(limit))))
}

/// The text in a file, however it was saved.
pub(super) fn read_text(path: &Path) -> Result<Arc<Source>> {
    let name = path.display().to_string();
    Ok(Source::new(&name, saved::text(&name, Disk.read(path)?)?))
}

/// The text of a file that may be written back, so that none of it may be left out.
pub(super) fn read_verbatim(path: &Path) -> Result<Arc<Source>> {
    let text = String::from_utf8(Disk.read(path)?);
    let text = text.map_err(|_| Error::new(format!("{} is not UTF-8 text", path.display())))?;
    Ok(Source::new(path.display().to_string(), text))
}

pub(super) fn failed(verb: &str, path: &Path, why: &io::Error) -> Error {
    Error::new(format!("cannot {verb} {}: {why}", path.display()))
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
pub(super) fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(why) if why.kind() != io::ErrorKind::BrokenPipe => {
            Err(failed("write", Path::new("the output"), &why))
        }
        _ => Ok(()),
    }
}

/// Files written beside their destinations, which they replace only when all are complete.
#[derive(Default)]
pub(super) struct Staged(Vec<(NamedTempFile, PathBuf)>);

impl Staged {
    pub fn add(&mut self, path: &Path, contents: &[u8]) -> Result<()> {
        self.stage(path, contents).map_err(|why| failed("write", path, &why))
    }

    pub fn commit(self) -> Result<()> {
        for (file, path) in self.0 {
            file.persist(&path).map_err(|why| failed("write", &path, &why.error))?;
        }
        Ok(())
    }

    fn stage(&mut self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let existing = fs::metadata(path).ok();
        // A device or a pipe must be written, not replaced; a folder fails here.
        if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            return fs::write(path, contents);
        }
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        if self.0.iter().any(|(_, staged)| *staged == path) {
            return Err(io::Error::other("two outputs have this name"));
        }
        let folder = path.parent().unwrap_or(&path);
        let mut file =
            tempfile::Builder::new().make_in(folder, |name| fs::File::create_new(name))?;
        file.as_file_mut().write_all(contents)?;
        if let Some(metadata) = existing {
            file.as_file().set_permissions(metadata.permissions())?;
        }
        self.0.push((file, path));
        Ok(())
    }
}
