//! The layout of ggml's structures. Two of them differ between its releases, as [`Layout`](crate::layout::Layout) says.
//!
//! Pointers that ggml promises to be valid are declared as references, which have the same layout. Its
//! `void *` contexts are `usize`, as this library keeps numbers in them.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicUsize;

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const FAILED: Status = -1;
pub const ALLOC_FAILED: Status = -2;

pub const DEVICE_TYPE_GPU: c_int = 1;
pub const USAGE_COMPUTE: c_int = 2;
pub const FLAG_OUTPUT: i32 = 2;
pub const FLAG_COMPUTE: i32 = 16;
/// The one op whose number never shifts: that of a leaf.
pub const OP_NONE: c_int = 0;

/// An optional callback that this library leaves out.
pub type Absent = Option<extern "C" fn()>;

#[repr(C)]
pub struct Tensor {
    pub type_id: u32,
    buffer: Option<&'static Buffer>,
    pub ne: [i64; 4],
    pub nb: [usize; 4],
    pub op: c_int,
    pub op_params: [i32; 16],
    pub flags: i32,
    src: [Option<&'static Tensor>; 10],
    view_src: Option<&'static Tensor>,
    pub view_offs: usize,
    /// An address that this library made up, or null before allocation.
    pub data: usize,
    name: [u8; 64],
    extra: usize,
    padding: [u8; 8],
}

impl Tensor {
    pub fn sources(&self) -> &[Option<&Self>] {
        &self.src[..self.src.iter().rposition(Option::is_some).map_or(0, |last| last + 1)]
    }

    pub fn is_view(&self) -> bool {
        self.view_src.is_some()
    }

    /// The tensor that owns its storage.
    pub fn root(&self) -> &Self {
        self.view_src.unwrap_or(self)
    }

    pub fn buffer(&self) -> Option<&'static Buffer> {
        self.root().buffer
    }

    pub fn shape(&self) -> [usize; 4] {
        self.ne.map(|len| usize::try_from(len).unwrap_or(0))
    }

    pub fn name(&self) -> Cow<'_, str> {
        CStr::from_bytes_until_nul(&self.name).unwrap_or_default().to_string_lossy()
    }
}

#[repr(C)]
pub struct Graph {
    size: c_int,
    n_nodes: c_int,
    n_leafs: c_int,
    nodes: *const &'static Tensor,
    grads: usize,
    grad_accs: usize,
    leafs: usize,
    use_counts: *const i32,
    /// The three fields of a hash set of tensors, whose slots index `use_counts`.
    slots: usize,
    slot_bits: *const u32,
    slot_keys: *const *const Tensor,
    order: c_int,
    /// Equal for equal graphs, or 0 if unknown.
    pub uid: u64,
}

impl Graph {
    /// Whether a new graph has its array of nodes straight after these fields, as it does if none has been added.
    pub fn ends_at_its_nodes(&self) -> bool {
        self.nodes.addr() == std::ptr::from_ref(self).addr() + size_of::<Self>()
    }

    pub fn nodes(&self) -> &[&Tensor] {
        match usize::try_from(self.n_nodes) {
            Ok(0) | Err(_) => &[],
            // SAFETY: ggml keeps that many pointers to live tensors there.
            Ok(count) => unsafe { std::slice::from_raw_parts(self.nodes, count) },
        }
    }

    /// How often a node is a source in the whole graph that this one was cut from, if that is recorded.
    pub fn use_count(&self, node: &Tensor) -> Option<i32> {
        if self.slots == 0 || self.use_counts.is_null() {
            return None;
        }
        let first = (std::ptr::from_ref(node).addr() >> 4) % self.slots;
        // SAFETY: the set has a bit for each slot, and a key and a count for each slot whose bit is set.
        unsafe {
            (first..self.slots)
                .chain(0..first)
                .take_while(|&slot| *self.slot_bits.add(slot / 32) >> (slot % 32) & 1 == 1)
                .find(|&slot| std::ptr::eq(*self.slot_keys.add(slot), node))
                .map(|slot| *self.use_counts.add(slot))
        }
    }
}

/// Its callbacks, its device and its context, in as many of the words as the layout takes.
#[repr(C)]
pub struct BufferType(pub [usize; 10]);

/// The callbacks that a buffer has in every layout.
#[repr(C)]
pub struct BufferInterface {
    pub free_buffer: extern "C" fn(&Buffer),
    pub get_base: extern "C" fn(&Buffer) -> usize,
    pub init_tensor: extern "C" fn(&Buffer, &Tensor) -> Status,
    pub memset_tensor: extern "C" fn(&Buffer, &Tensor, u8, usize, usize),
    pub set_tensor: unsafe extern "C" fn(&Buffer, &Tensor, *const u8, usize, usize),
    pub get_tensor: unsafe extern "C" fn(&Buffer, &Tensor, *mut u8, usize, usize),
    pub set_tensor_2d: unsafe extern "C" fn(&Buffer, &Tensor, *const u8, usize, usize, usize, usize, usize),
    pub get_tensor_2d: unsafe extern "C" fn(&Buffer, &Tensor, *mut u8, usize, usize, usize, usize, usize),
    pub cpy_tensor: extern "C" fn(&Buffer, &Tensor, &Tensor) -> bool,
    pub clear: extern "C" fn(&Buffer, u8),
    pub reset: Absent,
}

/// Any backend's buffer. Its other callbacks and then its [`BufferFields`] follow.
#[repr(C)]
pub struct Buffer {
    pub free_buffer: Option<extern "C" fn(&Self)>,
}

#[repr(C)]
pub struct BufferFields {
    pub buffer_type: *const BufferType,
    pub context: usize,
    pub size: usize,
    pub usage: c_int,
}

#[repr(C)]
pub struct Backend {
    pub guid: &'static [u8; 16],
    pub get_name: extern "C" fn(&Self) -> *const c_char,
    pub free: extern "C" fn(Box<Self>),
    /// Four for reading and writing, and one for copying.
    pub asynchronous_access: [Absent; 5],
    pub synchronize: extern "C" fn(&Self),
    pub graph_plans: [Absent; 4],
    pub graph_compute: extern "C" fn(&Self, &Graph) -> Status,
    pub events: [Absent; 2],
    pub graph_optimize: Absent,
    pub device: &'static Device,
    pub context: AtomicUsize,
}

#[repr(C)]
pub struct DeviceProperties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory_free: usize,
    pub memory_total: usize,
    pub device_type: c_int,
    pub device_id: *const c_char,
    /// Asynchronous work, pinned host buffers, buffers over host memory, events, and loading from a mapped file.
    /// Before ggml 0.20 the last is padding.
    pub capabilities: [bool; 5],
}

#[repr(C)]
pub struct Device {
    pub get_name: extern "C" fn(&Self) -> *const c_char,
    pub get_description: extern "C" fn(&Self) -> *const c_char,
    pub get_memory: unsafe extern "C" fn(&Self, *mut usize, *mut usize),
    pub get_type: extern "C" fn(&Self) -> c_int,
    pub get_props: unsafe extern "C" fn(&Self, *mut DeviceProperties),
    pub init_backend: extern "C" fn(&'static Self, *const c_char) -> Box<Backend>,
    pub get_buffer_type: extern "C" fn(&Self) -> Option<&'static BufferType>,
    pub get_host_buffer_type: extern "C" fn(&Self) -> Option<&'static BufferType>,
    pub buffer_from_host_ptr: Absent,
    pub supports_op: extern "C" fn(&Self, &Tensor) -> bool,
    pub supports_buft: extern "C" fn(&Self, *const BufferType) -> bool,
    pub offload_op: extern "C" fn(&Self, &Tensor) -> bool,
    pub events: [Absent; 3],
    pub registry: &'static Registry,
    pub context: usize,
}

#[repr(C)]
pub struct Registry {
    pub api_version: c_int,
    pub get_name: extern "C" fn(&Self) -> *const c_char,
    pub get_device_count: extern "C" fn(&Self) -> usize,
    pub get_device: extern "C" fn(&Self, usize) -> Option<&'static Device>,
    pub get_proc_address: unsafe extern "C" fn(&Self, *const c_char) -> *const c_void,
    pub context: usize,
}
