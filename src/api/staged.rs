//! Writes files so that a failure or an interrupt leaves no partial one and harms no existing one.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, mpsc};
use std::{fs, thread};

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use tempfile::NamedTempFile;

use super::files::{failed, is_dash, print_bytes};
use crate::diagnostic::Result;

/// Every temporary file that has been made. While this is locked, no signal ends the process.
static TEMPORARIES: Mutex<Vec<PathBuf>> = Mutex::new(vec![]);

/// Files written beside their destinations, which they replace only when all are complete.
#[derive(Default)]
pub(crate) struct Staged(Vec<(NamedTempFile, PathBuf)>);

impl Staged {
    pub fn add(&mut self, path: &Path, contents: &[u8]) -> Result<()> {
        if is_dash(path) {
            return print_bytes(contents);
        }
        self.stage(path, contents).map_err(|why| failed("write", path, &why))
    }

    pub fn commit(self) -> Result<()> {
        let _uninterrupted = temporaries();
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
        clean_up_on_signals();
        let mut file = tempfile::Builder::new().make_in(folder, |name| {
            let mut temporaries = temporaries();
            fs::File::create_new(name).inspect(|_| temporaries.push(name.to_owned()))
        })?;
        file.as_file_mut().write_all(contents)?;
        // A network file system may tell only now that it is full.
        file.as_file().sync_data()?;
        if let Some(metadata) = existing {
            file.as_file().set_permissions(metadata.permissions())?;
        }
        self.0.push((file, path));
        Ok(())
    }
}

fn temporaries() -> MutexGuard<'static, Vec<PathBuf>> {
    TEMPORARIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on, a signal that ends the process first removes the temporary files.
fn clean_up_on_signals() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let (sender, receiver) = mpsc::channel();
        let watch = move || {
            let signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ]);
            drop(sender);
            // A write past the limit on a file's size fails instead, as on a full disk.
            if let Some(signal) = signals.ok()?.forever().find(|&signal| signal != SIGXFSZ) {
                let temporaries = temporaries();
                temporaries.iter().for_each(|path| drop(fs::remove_file(path)));
                signal_hook::low_level::emulate_default_handler(signal).ok()?;
            }
            Some(())
        };
        if thread::Builder::new().spawn(watch).is_ok() {
            let _: Result<(), _> = receiver.recv();
        }
    });
}
