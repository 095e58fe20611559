//! The ggml that loaded this library: its functions, and whether it is a release that can be served.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;

use libloading::os::unix::{Library, RTLD_LAZY};
use piebald::{Error, Result};

use crate::abi;
use crate::layout::Layout;

/// As major and minor numbers. A release in this range is served if its layout is one that is known.
const RELEASES: Range<[u32; 2]> = [0, 10]..[2, 0];
const TESTED_RELEASES: [[u32; 2]; 2] = [[0, 12], [1, 0]];

pub type Log = unsafe extern "C" fn(c_int, *const c_char, ...);

pub struct Host {
    pub version: String,
    pub is_tested: bool,
    pub layout: Layout,
    pub log: Log,
    pub nbytes: extern "C" fn(&abi::Tensor) -> usize,
    pub cpu_buffer_type: extern "C" fn() -> *const abi::BufferType,
    pub cpu_buffer_over: extern "C" fn(*mut u8, usize) -> *mut abi::Buffer,
    pub alloc_buffer: extern "C" fn(*const abi::BufferType, usize) -> *mut abi::Buffer,
    /// Its true type depends on the layout.
    buffer_init: extern "C" fn(),
    op_desc: extern "C" fn(&abi::Tensor) -> *const c_char,
}

impl Host {
    pub fn find() -> Result<Self> {
        let symbols = Symbols::find()?;
        let version: extern "C" fn() -> *const c_char = symbols.get("ggml_version")?;
        // SAFETY: ggml returns a string literal.
        let version = unsafe { CStr::from_ptr(version()) }.to_string_lossy().into_owned();
        let host = Self {
            is_tested: TESTED_RELEASES.contains(&release(&version)?),
            version,
            layout: Layout::measure(&symbols)?,
            log: symbols.get("ggml_log_internal")?,
            nbytes: symbols.get("ggml_nbytes")?,
            cpu_buffer_type: symbols.get("ggml_backend_cpu_buffer_type")?,
            cpu_buffer_over: symbols.get("ggml_backend_cpu_buffer_from_ptr")?,
            alloc_buffer: symbols.get("ggml_backend_buft_alloc_buffer")?,
            buffer_init: symbols.get("ggml_backend_buffer_init")?,
            op_desc: symbols.get("ggml_op_desc")?,
        };
        // The functions are used until the process ends.
        symbols.0.into_raw();
        Ok(host)
    }

    /// The host's name for a node's op, or for its function if it is unary or gated.
    ///
    /// Ops are known by these names alone, as their numbers shift between releases.
    pub fn op_name(&self, node: &abi::Tensor) -> &'static str {
        // SAFETY: ggml returns a string literal.
        unsafe { CStr::from_ptr((self.op_desc)(node)) }.to_str().unwrap_or_default()
    }

    pub fn new_buffer(
        &self,
        buffer_type: &abi::BufferType,
        interface: abi::BufferInterface,
        context: usize,
        size: usize,
    ) -> *mut abi::Buffer {
        // SAFETY: it is that function.
        unsafe {
            self.layout.new_buffer(self.buffer_init as *const c_void, buffer_type, interface, [context, size])
        }
    }

    pub fn fields<'a>(&self, buffer: &'a abi::Buffer) -> &'a abi::BufferFields {
        // SAFETY: every buffer is the host's, and so has them there.
        unsafe { &*self.layout.fields(buffer) }
    }
}

fn release(version: &str) -> Result<[u32; 2]> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    let release = numbers.next().flatten().zip(numbers.next().flatten()).map(<[u32; 2]>::from);
    release.filter(|release| RELEASES.contains(release)).ok_or_else(|| {
        Error::Unsupported(format!(
            "ggml {version} isn't known; this plug-in serves 0.10 to 1.x, and is tested with 0.12 and 1.0"
        ))
    })
}

/// The library that holds ggml's base.
pub struct Symbols(Library);

impl Symbols {
    fn find() -> Result<Self> {
        let global = Self(Library::this());
        let Err(missing) = global.get::<usize>("ggml_tensor_overhead") else { return Ok(global) };
        // A host that loaded ggml privately, as Python does, hides it from the global scope.
        let loaded = ["libggml-base.so.1", "libggml-base.so.0"].into_iter().find_map(|name| {
            // SAFETY: this only finds a library that is already loaded, so nothing is initialised.
            unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
        });
        loaded.map(Self).ok_or(missing)
    }

    /// `T` must be the function's type as ggml declares it.
    pub fn get<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: each caller gives the type in ggml's headers.
        let found = unsafe { self.0.get::<T>(name) };
        found.map(|symbol| *symbol).map_err(|_| {
            Error::Unsupported(format!("the host has no {name}; the plug-in needs ggml as a shared library"))
        })
    }
}
