//! The secret that only a job's ranks hold, and how they come by it.
//!
//! No launcher gives a job one: its ids are constant or easy to guess. So unless the user sets one,
//! rank 0 makes it, and leaves it for the others in a file that only its user can read.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use commsat_runtime::{Error, Result, folders};
use hmac::{Hmac, KeyInit, Mac};
use rustix::fs::{Mode, OFlags};
use sha2::Sha256;
use tempfile::TempPath;

pub(super) const SECRET: &str = "COMMSAT_SECRET";
const SHORTEST: usize = 32;

/// Shows that its author holds the secret, and reveals nothing of it.
pub(super) type Proof = [u8; 32];

#[derive(Clone, PartialEq, Eq)]
#[cfg_attr(test, derive(Debug))]
pub(super) struct Secret(String);

impl Secret {
    pub(super) fn fresh() -> Result<Self> {
        Ok(Self(format!("{:032x}", nonce()?)))
    }

    /// The value of [`SECRET`].
    pub(super) fn given(text: String) -> Result<Self> {
        if text.len() < SHORTEST {
            return Err(Error::Input(format!(
                "{SECRET} must have at least {SHORTEST} characters: `openssl rand -hex 16` makes one"
            )));
        }
        Ok(Self(text))
    }

    pub(super) fn text(&self) -> &str {
        &self.0
    }

    pub(super) fn sign(&self, message: &[u8]) -> Proof {
        self.mac(message).finalize().into_bytes().into()
    }

    /// Takes the same time wherever a proof is wrong.
    pub(super) fn has_signed(&self, message: &[u8], proof: &[u8]) -> bool {
        self.mac(message).verify_slice(proof).is_ok()
    }

    fn mac(&self, message: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(self.0.as_bytes()).expect("a key may have any length");
        mac.chain_update(message)
    }

    /// Writes the file for [`Self::fetch`], which lasts as long as the result.
    pub(super) fn leave(&self, name: u128, one_machine: bool) -> Result<TempPath> {
        let folder = if one_machine { Some(folders::temporary()) } else { folders::cache() };
        let folder = folder.ok_or_else(|| unshared("HOME is not set"))?;
        let write = || {
            fs::create_dir_all(&folder)?;
            let (name, mut builder) = (file_name(name), tempfile::Builder::new());
            let mut file = builder.prefix(&name).rand_bytes(0).tempfile_in(&folder)?;
            require_private(file.as_file())?;
            file.write_all(self.0.as_bytes())?;
            // A network file system shows a file's content to other machines once it is closed.
            io::Result::Ok(file.into_temp_path())
        };
        write().map_err(|why| {
            unshared(&format!("cannot keep the job's secret in {}: {why}", folder.display()))
        })
    }

    /// Reads the file that rank 0 wrote. Its name is random, so NFS cannot have cached it as missing.
    pub(super) fn fetch(name: u128) -> Result<Self> {
        let folders = [folders::temporary()].into_iter().chain(folders::cache());
        let paths: Vec<PathBuf> = folders.map(|folder| folder.join(file_name(name))).collect();
        let path = paths.iter().find(|path| path.exists()).unwrap_or(&paths[paths.len() - 1]);
        read_private(path).map(Self).map_err(|why| {
            unshared(&format!("cannot read the job's secret from {}: {why}", path.display()))
        })
    }
}

/// A number that nobody can predict.
pub(super) fn nonce() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|why| Error::Failed(format!("no random numbers: {why}")))?;
    Ok(u128::from_le_bytes(bytes))
}

fn file_name(name: u128) -> String {
    format!("commsat-{name:032x}.secret")
}

fn read_private(path: &Path) -> io::Result<String> {
    // Another user may have put a link or a pipe there.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    require_private(&file)?;
    let mut text = String::new();
    file.read_to_string(&mut text)?;
    if text.len() < SHORTEST { Err(io::ErrorKind::InvalidData.into()) } else { Ok(text) }
}

fn require_private(file: &File) -> io::Result<()> {
    let facts = file.metadata()?;
    let is_own = facts.uid() == rustix::process::geteuid().as_raw() && facts.nlink() == 1;
    if is_own && facts.mode() & 0o077 == 0 {
        return Ok(());
    }
    Err(io::Error::other("the file is not private to this user"))
}

fn unshared(cause: &str) -> Error {
    Error::Input(format!(
        "{cause}. Give all ranks the same {SECRET}, a new `openssl rand -hex 16` for each job, or \
         set COMMSAT_CACHE to a folder that their machines share"
    ))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_serves_only_while_it_is_private() {
        let (secret, name) = (Secret::fresh().unwrap(), nonce().unwrap());
        let file = secret.leave(name, true).unwrap();
        assert_eq!(Secret::fetch(name), Ok(secret));

        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        assert!(Secret::fetch(name).unwrap_err().to_string().contains("not private to this user"));
    }
}
