//! Reads files, and writes them so that a failure leaves no partial one and harms no existing one.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::NamedTempFile;

use crate::diagnostic::{Error, Result, Source};
use crate::format::Files;

pub(super) struct Disk;

impl Files for Disk {
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        fs::read(path).map_err(|why| failed("read", path, &why))
    }

    fn is_folder(&self, path: &Path) -> bool {
        path.is_dir()
    }
}

pub(super) fn read_text(path: &Path) -> Result<Arc<Source>> {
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
