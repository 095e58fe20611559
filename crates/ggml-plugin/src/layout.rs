//! Finds out how the host lays out the structures that a backend fills in, and fills in those that vary.
//!
//! A version number doesn't settle that: backend API 3 has had two layouts, and forks add callbacks of their own.
//! So the host's getters are shown a structure whose every word holds its own index, and what they return is the
//! place of their field. For example, `ggml_backend_buft_get_device` gives 6 in ggml 0.12, and 8 in 1.0.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

use piebald::{Error, Result};

use crate::abi;
use crate::host::Symbols;

/// What `ggml_tensor_overhead` adds to the size of a tensor.
const OBJECT_HEADER_BYTES: usize = 32;
const WORD: usize = size_of::<usize>();
/// The callbacks that later buffers have after those of [`abi::BufferInterface`], all optional.
const BATCH_CALLBACKS: usize = 3;
const BUFFER_CALLBACKS: usize = size_of::<abi::BufferInterface>() / WORD;

#[derive(Clone, Copy)]
pub struct Layout {
    /// Version 3 gave buffer types two more callbacks.
    pub api_version: c_int,
    buffer_callbacks: usize,
}

/// The callbacks of a buffer type that this library has.
pub struct TypeCallbacks {
    pub get_name: extern "C" fn(&abi::BufferType) -> *const c_char,
    pub alloc_buffer: extern "C" fn(&abi::BufferType, usize) -> *mut abi::Buffer,
    pub get_alignment: extern "C" fn(&abi::BufferType) -> usize,
    pub get_alloc_size: extern "C" fn(&abi::BufferType, &abi::Tensor) -> usize,
    pub is_host: extern "C" fn(&abi::BufferType) -> bool,
}

impl Layout {
    pub fn measure(symbols: &Symbols) -> Result<Self> {
        let overhead: extern "C" fn() -> usize = symbols.get("ggml_tensor_overhead")?;
        let (theirs, ours) = (overhead().saturating_sub(OBJECT_HEADER_BYTES), size_of::<abi::Tensor>());
        if theirs != ours {
            return Err(Error::Unsupported(format!(
                "this ggml's tensors take {theirs} bytes, not {ours}; was it built with another GGML_MAX_NAME?"
            )));
        }
        let callbacks = |structure: &str, getter: &str, known: &[usize]| {
            let numbered: [usize; 64] = std::array::from_fn(|index| index);
            let count = symbols.get::<extern "C" fn(&[usize; 64]) -> usize>(getter)?(&numbered);
            known.contains(&count).then_some(count).ok_or_else(|| unknown(structure))
        };
        let type_callbacks = callbacks("buffer types", "ggml_backend_buft_get_device", &[6, 8])?;
        let known = [BUFFER_CALLBACKS, BUFFER_CALLBACKS + BATCH_CALLBACKS];
        let buffer_callbacks = callbacks("buffers", "ggml_backend_buffer_get_type", &known)?;
        callbacks("devices", "ggml_backend_dev_backend_reg", &[offset_of!(abi::Device, registry) / WORD])?;
        callbacks("backends", "ggml_backend_get_device", &[offset_of!(abi::Backend, device) / WORD])?;
        check_graphs(symbols)?;
        Ok(Self { api_version: if type_callbacks == 6 { 2 } else { 3 }, buffer_callbacks })
    }

    pub fn buffer_type(self, callbacks: &TypeCallbacks, device: &'static abi::Device) -> abi::BufferType {
        let (name, allocate) = (callbacks.get_name as usize, callbacks.alloc_buffer as usize);
        let (alignment, size) = (callbacks.get_alignment as usize, callbacks.get_alloc_size as usize);
        let (is_host, device) = (callbacks.is_host as usize, std::ptr::from_ref(device).expose_provenance());
        abi::BufferType(match self.api_version {
            2 => [name, allocate, alignment, 0, size, is_host, device, 0, 0, 0],
            _ => [name, allocate, 0, alignment, 0, size, 0, is_host, device, 0],
        })
    }

    /// Calls `ggml_backend_buffer_init`, which takes the callbacks by value.
    ///
    /// # Safety
    /// `init` must be that function.
    pub unsafe fn new_buffer(
        self,
        init: *const c_void,
        buffer_type: &abi::BufferType,
        interface: abi::BufferInterface,
        [context, size]: [usize; 2],
    ) -> *mut abi::Buffer {
        #[repr(C)]
        struct WithBatches(abi::BufferInterface, [abi::Absent; BATCH_CALLBACKS]);
        type Init<T> = extern "C" fn(&abi::BufferType, T, usize, usize) -> *mut abi::Buffer;
        if self.buffer_callbacks == BUFFER_CALLBACKS {
            // SAFETY: that is its type in this layout.
            let init = unsafe { std::mem::transmute::<*const c_void, Init<abi::BufferInterface>>(init) };
            return init(buffer_type, interface, context, size);
        }
        // SAFETY: as above.
        let init = unsafe { std::mem::transmute::<*const c_void, Init<WithBatches>>(init) };
        init(buffer_type, WithBatches(interface, [None; BATCH_CALLBACKS]), context, size)
    }

    pub fn fields(self, buffer: *const abi::Buffer) -> *mut abi::BufferFields {
        buffer.wrapping_byte_add(self.buffer_callbacks * WORD).cast_mut().cast()
    }
}

/// A graph has no getter for the fields that matter, so this goes by the size of a real one.
fn check_graphs(symbols: &Symbols) -> Result<()> {
    #[repr(C)]
    struct Arena(usize, *mut c_void, bool);
    let init: extern "C" fn(Arena) -> *mut c_void = symbols.get("ggml_init")?;
    let new_graph: extern "C" fn(*mut c_void, usize, bool) -> &'static abi::Graph =
        symbols.get("ggml_new_graph_custom")?;
    let free: extern "C" fn(*mut c_void) = symbols.get("ggml_free")?;
    let arena = init(Arena(4096, std::ptr::null_mut(), true));
    let is_known = new_graph(arena, 1, false).ends_at_its_nodes();
    free(arena);
    if is_known { Ok(()) } else { Err(unknown("graphs")) }
}

fn unknown(structure: &str) -> Error {
    Error::Unsupported(format!("this ggml's {structure} have a layout that the plug-in doesn't know"))
}
