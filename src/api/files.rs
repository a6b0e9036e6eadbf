//! Reads files, within the limits on their size, and prints results.

use std::fs;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

pub(crate) use super::staged::Staged;
use crate::diagnostic::{Error, Result, Source};
use crate::execute::launch::streams;
use crate::format::{file_limit, more_than, saved};
use crate::import::Files;

pub(crate) struct Disk;

impl Files for Disk {
    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let bytes = streams::read(path, || match is_dash(path) {
            true => read_within_limit(io::stdin(), 0),
            false => fs::File::open(path)
                .and_then(|file| read_within_limit(&file, file.metadata()?.len())),
        });
        bytes.map_err(|why| failed("read", path, &why))
    }

    fn is_folder(&self, path: &Path) -> bool {
        path.is_dir()
    }

    fn exists(&self, path: &Path) -> bool {
        // Reading it will tell what is wrong.
        path.try_exists().unwrap_or(true)
    }
}

/// Whether `path` stands for standard input or output.
pub(crate) fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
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
pub(crate) fn read_text(path: &Path) -> Result<Arc<Source>> {
    let name = path.display().to_string();
    Ok(Source::new(&name, saved::text(&name, Disk.read(path)?)?))
}

/// The text of a file that may be written back, so that none of it may be left out.
pub(crate) fn read_verbatim(path: &Path) -> Result<Arc<Source>> {
    let text = String::from_utf8(Disk.read(path)?);
    let text = text.map_err(|_| Error::new(format!("{} is not UTF-8 text", path.display())))?;
    Ok(Source::new(path.display().to_string(), text))
}

pub(crate) fn failed(verb: &str, path: &Path, why: &io::Error) -> Error {
    Error::new(format!("cannot {verb} {}: {why}", path.display()))
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
pub(crate) fn print(text: &str) -> Result<()> {
    print_bytes(text.as_bytes())
}

pub(crate) fn print_bytes(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(why) if why.kind() != io::ErrorKind::BrokenPipe => {
            Err(failed("write", Path::new("the output"), &why))
        }
        _ => Ok(()),
    }
}
