//! NVIDIA's libraries in three layers: raw functions, `Result`s, and types that own a handle.
//! Must not know what a plan is.
//!
//! The driver is called through cudarc. The others borrow cudarc's types but are opened here,
//! because cudarc cannot be given a path and panics when a library or symbol is missing.

pub(crate) mod blas;
pub(crate) mod discover;
pub(crate) mod driver;
pub(crate) mod ipc;
pub(crate) mod nccl;
pub(crate) mod nvrtc;

/// Declares `Api`, a table of a library's C functions. Given the library, and perhaps a check that
/// a file must pass, it also declares `api()`, which loads the table once.
macro_rules! bind {
    ($(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Api {
            path: std::path::PathBuf,
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            fn bind(opened: super::discover::Opened) -> commsat_runtime::Result<Self> {
                Ok(Self {
                    // SAFETY: each signature is the one in the library's header.
                    $($name: unsafe { opened.function(stringify!($name)) }?,)*
                    path: opened.path,
                })
            }
        }
    };
    ($wanted:expr $(, $check:expr)?; $($functions:tt)*) => {
        super::bind! { $($functions)* }

        fn api() -> commsat_runtime::Result<&'static Api> {
            static API: std::sync::OnceLock<commsat_runtime::Result<Api>> = std::sync::OnceLock::new();
            let load = || $wanted.find(|opened| Api::bind(opened)$(.and_then($check))?);
            API.get_or_init(load).as_ref().map_err(Clone::clone)
        }
    };
}
use bind;

/// Sets a variable that one of the libraries reads as it starts.
pub(crate) fn configure(variable: &str, value: &str) {
    // SAFETY: this can race only with C code that reads the environment on another thread. NCCL
    // itself calls `setenv` as it starts, so a process that uses it already has to rule that out.
    unsafe { std::env::set_var(variable, value) };
}

/// Copies a string that a library owns.
///
/// # Safety
/// `text` must be null, or point to a string that ends in a zero byte.
unsafe fn owned(text: *const std::ffi::c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: by the caller's promise.
    unsafe { std::ffi::CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
