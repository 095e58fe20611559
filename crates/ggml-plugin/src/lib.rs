//! piebald as a ggml backend. docs/llama-cpp.md says how to use it.
//!
//! `interface` answers ggml's calls, in the structures of `abi`. It copies each graph into a `snapshot` and
//! hands that to the `engine`, which has `translate` turn it into one of piebald's graphs over the tensors
//! that `memory` keeps. `schedules` remembers what has been compiled.

mod abi;
mod engine;
mod host;
mod interface;
mod layout;
mod log;
mod memory;
mod region;
mod schedules;
mod settings;
mod snapshot;
mod support;
mod translate;
mod weights;

/// What ggml calls when it loads the library. It gives null, having said why, if it can't serve this host.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_init() -> *const std::ffi::c_void {
    interface::registry().map_or(std::ptr::null(), |registry| std::ptr::from_ref(registry).cast())
}
