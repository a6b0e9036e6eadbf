//! Finds a library wherever its user is likely to have it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use commsat_runtime::{Error, Result, folders};
use libloading::Library;

/// Folders to search first, separated as in `PATH`.
const OVERRIDE: &str = "COMMSAT_CUDA_PATH";

/// A library that the back end needs.
pub(super) struct Wanted {
    pub name: &'static str,
    /// The names of its file, best first.
    pub files: Vec<String>,
    /// The package on PyPI that holds it.
    pub wheel: String,
}

/// A library that stays loaded until the process ends.
pub(super) struct Opened {
    pub path: PathBuf,
    library: &'static Library,
}

impl Wanted {
    /// A part of the CUDA toolkit, in a version that the installed driver can run.
    pub(super) fn toolkit(name: &'static str, stem: &str, wheel: &str) -> Self {
        let (majors, suffix): (&[_], _) = match super::driver::version() {
            Ok((12, _)) => (&[12], "-cu12"),
            _ => (&[13, 12], ""),
        };
        let files = majors.iter().map(|major| format!("lib{stem}.so.{major}")).collect();
        Self { name, files, wheel: format!("{wheel}{suffix}") }
    }

    /// Returns the result of `bind` for the first library file that loads and that it accepts.
    pub(super) fn find<T>(&self, bind: impl Fn(Opened) -> Result<T>) -> Result<T> {
        let mut rejected = String::new();
        for path in search_path().flat_map(|folder| self.files.iter().map(move |f| folder.join(f)))
        {
            // SAFETY: NVIDIA's libraries ask nothing of the process that loads them.
            match unsafe { Library::new(&path) } {
                Ok(library) => match bind(Opened { path, library: Box::leak(Box::new(library)) }) {
                    Ok(bound) => return Ok(bound),
                    Err(why) => rejected = format!(" that will do ({why})"),
                },
                Err(error) if path.is_file() => {
                    let cause = std::error::Error::source(&error).unwrap_or(&error);
                    rejected = format!(" that loads ({cause})");
                }
                Err(_) => {}
            }
        }
        Err(Error::Input(format!(
            "{} is not installed: found no {}{rejected}. Run `pip install {}`, or name its folder \
             in {OVERRIDE}",
            self.name,
            self.files.join(" or "),
            self.wheel
        )))
    }
}

impl Opened {
    /// # Safety
    /// `F` must be the type of a pointer to the C function `name`.
    pub(super) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<F>(name) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| Error::Input(format!("{} lacks `{name}`", self.path.display())))
    }
}

/// The version that cuBLASLt and NCCL give as one number, such as 22809 for 2.28.9.
pub(super) fn dotted(code: usize) -> String {
    format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)
}

/// The empty path stands for the system loader's own search. Python is asked only as a last resort.
fn search_path() -> impl Iterator<Item = PathBuf> {
    static WHEELS: LazyLock<Vec<PathBuf>> = LazyLock::new(wheel_folders);
    let chosen = env::var_os(OVERRIDE).map(|paths| Vec::from_iter(env::split_paths(&paths)));
    let roots = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(folders::named);
    let roots = roots.chain(["/usr/local/cuda".into()]);
    (chosen.into_iter().flatten())
        .chain([PathBuf::new()])
        .chain(roots.flat_map(|root| [root.join("lib64"), root.join("lib")]))
        .chain(std::iter::once(()).flat_map(|()| WHEELS.clone()))
}

fn wheel_folders() -> Vec<PathBuf> {
    let ask = |python| {
        Command::new(python).args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output().ok()
    };
    let Some(answer) = ["python3", "python"].into_iter().find_map(ask) else { return vec![] };
    let sites = String::from_utf8_lossy(&answer.stdout);
    let packages = |site| {
        let names = ["cu13", "nccl", "cublas", "cuda_nvrtc"];
        names.map(|package| Path::new(site).join("nvidia").join(package).join("lib"))
    };
    sites.lines().flat_map(packages).filter(|path| path.is_absolute() && path.is_dir()).collect()
}
