//! NVRTC: CUDA C++ in, machine code out. Needs no GPU.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, PoisonError};

use commsat_runtime::{Error, Result};
use cudarc::nvrtc::sys::nvrtcProgram;

use super::discover::Wanted;

super::bind! {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    fn nvrtcGetErrorString(c_int) -> *const c_char;
    fn nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
        *const *const c_char,
    ) -> c_int;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> c_int;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> c_int;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> c_int;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> c_int;
}

impl Api {
    fn check(&self, status: c_int) -> Result<()> {
        // SAFETY: NVRTC returns a static string for any status.
        let text = || unsafe { super::owned((self.nvrtcGetErrorString)(status)) };
        if status == 0 { Ok(()) } else { Err(Error::Failed(format!("NVRTC: {}", text()))) }
    }

    fn version(&self) -> Result<String> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the call writes two integers.
        self.check(unsafe { (self.nvrtcVersion)(&mut major, &mut minor) })?;
        Ok(format!("{major}.{minor}"))
    }

    fn require(&self, architecture: u32) -> Result<()> {
        let mut count = 0;
        // SAFETY: the call writes one integer.
        self.check(unsafe { (self.nvrtcGetNumSupportedArchs)(&mut count) })?;
        let mut supported = vec![0; count as usize];
        // SAFETY: the call writes that many integers.
        self.check(unsafe { (self.nvrtcGetSupportedArchs)(supported.as_mut_ptr()) })?;
        if supported.contains(&(architecture as c_int)) {
            return Ok(());
        }
        let (path, version) = (self.path.display(), self.version()?);
        Err(Error::Input(format!("{path} is {version}, and cannot compile for sm_{architecture}")))
    }
}

/// The first library that can compile for `architecture`. Old ones lack the newest GPUs, and new
/// ones the oldest.
fn api(architecture: Option<u32>) -> Result<&'static Api> {
    static FOUND: Mutex<BTreeMap<Option<u32>, Result<&Api>>> = Mutex::new(BTreeMap::new());
    let bind = |opened| {
        let api = Api::bind(opened)?;
        architecture.map_or(Ok(()), |architecture| api.require(architecture))?;
        Ok(&*Box::leak(Box::new(api)))
    };
    let find = || Wanted::toolkit("NVRTC", "nvrtc", "nvidia-cuda-nvrtc").find(bind);
    let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
    found.entry(architecture).or_insert_with(find).clone()
}

/// The file and version of the library for `architecture`, or of the first for any.
pub(crate) fn locate(architecture: Option<u32>) -> Result<(PathBuf, String)> {
    let api = api(architecture)?;
    Ok((api.path.clone(), api.version()?))
}

pub(crate) fn compile(source: &str, architecture: u32, options: &[String]) -> Result<Vec<u8>> {
    let api = api(Some(architecture))?;
    load_builtins(api)?;
    let text = |text: &str| CString::new(text).expect("generated text holds no zero byte");
    let (source, options) = (text(source), Vec::from_iter(options.iter().map(|o| text(o))));
    let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));

    let mut program = Program { api, handle: null_mut() };
    // SAFETY: the strings end in zero bytes and outlive the calls, and there are no headers.
    let compiled = unsafe {
        let (source, name) = (source.as_ptr(), c"plan.cu".as_ptr());
        api.check((api.nvrtcCreateProgram)(&mut program.handle, source, name, 0, null(), null()))?;
        (api.nvrtcCompileProgram)(program.handle, options.len() as c_int, options.as_ptr())
    };
    if let Err(error) = api.check(compiled) {
        let log = program.fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log);
        return Err(Error::Failed(format!("{error}\n{}", log.trim_end_matches('\0'))));
    }
    program.fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
}

/// NVRTC opens this file by its bare name, which the loader finds only if it is already loaded.
fn load_builtins(api: &Api) -> Result<()> {
    let version = api.version()?;
    let builtins = api.path.with_file_name(format!("libnvrtc-builtins.so.{version}"));
    // SAFETY: NVIDIA's libraries ask nothing of the process that loads them.
    std::mem::forget(unsafe { libloading::Library::new(&builtins) }.ok());
    Ok(())
}

struct Program {
    api: &'static Api,
    handle: nvrtcProgram,
}

impl Program {
    /// Reads a result through a pair of NVRTC's functions: its size, and then its content.
    fn fetch(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> c_int,
        content: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> c_int,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is alive, and the call writes one integer.
        self.api.check(unsafe { size(self.handle, &mut len) })?;
        let mut bytes = vec![0_u8; len];
        // SAFETY: the buffer has the size that NVRTC asked for.
        self.api.check(unsafe { content(self.handle, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is ours or null, which NVRTC refuses harmlessly.
        unsafe { (self.api.nvrtcDestroyProgram)(&mut self.handle) };
    }
}
