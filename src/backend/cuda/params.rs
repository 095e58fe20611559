//! Generated from `kernels/params.h` by `cargo test -p cuda-params`. Do not edit.

pub const TYPE_F32: Type = 0;
pub const TYPE_F16: Type = 1;
pub const TYPE_BF16: Type = 2;
pub const TYPE_I8: Type = 3;
pub const TYPE_I16: Type = 4;
pub const TYPE_I32: Type = 5;
pub const TYPE_I64: Type = 6;
pub const TYPE_FP8: Type = 7;
pub const TYPE_FP8_UE8M0: Type = 8;
pub const TYPE_FIRST_BLOCK: Type = 9;
pub type Type = ::std::os::raw::c_uint;
pub const BYTES_FP8: BlockBytes = 132;
pub const BYTES_FP8_UE8M0: BlockBytes = 129;
pub type BlockBytes = ::std::os::raw::c_uint;
pub const FUNCTION_NONE: Function = 0;
pub const FUNCTION_ADD: Function = 1;
pub const FUNCTION_SUB: Function = 2;
pub const FUNCTION_MUL: Function = 3;
pub const FUNCTION_DIV: Function = 4;
pub const FUNCTION_SCALE: Function = 5;
pub const FUNCTION_SILU: Function = 6;
pub const FUNCTION_GELU: Function = 7;
pub const FUNCTION_RELU: Function = 8;
pub const FUNCTION_SIGMOID: Function = 9;
pub const FUNCTION_TANH: Function = 10;
pub const FUNCTION_SOFTPLUS: Function = 11;
pub const FUNCTION_EXP: Function = 12;
pub const FUNCTION_LOG: Function = 13;
pub const FUNCTION_SQRT: Function = 14;
pub const FUNCTION_GELU_ERF: Function = 15;
pub const FUNCTION_CLAMP: Function = 16;
pub const FUNCTION_CLAMPED_SWIGLU: Function = 17;
pub type Function = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Rows {
    pub data: u64,
    pub stride: [u64; 3usize],
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Tensor {
    pub rows: Rows,
    pub shape: [u32; 4usize],
    pub type_: u32,
    pub packed: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Extent {
    pub len: u32,
    pub n1: u32,
    pub n2: u32,
    pub rows: u32,
}
pub const ATTENTION_THREADS: AttentionGeometry = 256;
pub const ATTENTION_KEYS: AttentionGeometry = 64;
pub const ATTENTION_DECODE_ROWS: AttentionGeometry = 16;
pub const ATTENTION_PREFILL_ROWS: AttentionGeometry = 128;
pub const ATTENTION_FEW_ROWS: AttentionGeometry = 32;
pub const ATTENTION_LEN_OF_16_ROWS: AttentionGeometry = 256;
pub const ATTENTION_LEN_OF_16_ROWS_ON_75: AttentionGeometry = 128;
pub const ATTENTION_SHARED_PER_VALUE: AttentionGeometry = 384;
pub const ATTENTION_SHARED_LIMIT: AttentionGeometry = 98304;
pub const ATTENTION_SHARED_LIMIT_ON_75: AttentionGeometry = 63488;
pub const ATTENTION_PLAIN_VALUES: AttentionGeometry = 256;
pub const ATTENTION_MAX_SPLITS: AttentionGeometry = 64;
pub type AttentionGeometry = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct AttentionParams {
    pub q: Rows,
    pub out: Rows,
    pub gate: Rows,
    pub rows: Rows,
    pub k: Tensor,
    pub v: Tensor,
    pub mask: Tensor,
    pub positions: u64,
    pub ranges: u64,
    pub range_stride: u64,
    pub sinks: u64,
    pub partial_values: u64,
    pub partial_totals: u64,
    pub counters: u64,
    pub scale: f32,
    pub soft_cap: f32,
    pub window: u32,
    pub ring: u32,
    pub hadamard: u32,
    pub queries: u32,
    pub heads: u32,
    pub parts: u32,
    pub splits: u32,
    pub filling_splits: u32,
    pub block_rows: u32,
    pub keys: u32,
}
pub const EXCHANGE_THREADS: ExchangeGeometry = 256;
pub const EXCHANGE_MAX_BLOCKS: ExchangeGeometry = 64;
pub const EXCHANGE_MAX_CARDS: ExchangeGeometry = 64;
pub const EXCHANGE_MAX_ADDENDS: ExchangeGeometry = 2;
pub type ExchangeGeometry = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Receipts {
    pub failure: u64,
    pub numbers: [u32; 64usize],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Post {
    pub patience_ns: u64,
    pub receipts: u64,
    pub inbox: u64,
    pub mailbox_bytes: u64,
    pub destinations: [u64; 64usize],
    pub numbers: [u32; 64usize],
    pub has_failed: u32,
    pub padding: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct ExchangeParams {
    pub extent: Extent,
    pub part: Rows,
    pub out: Rows,
    pub addends: [Rows; 2usize],
    pub post: u64,
    pub senders: u64,
    pub card: u32,
    pub cards: u32,
    pub is_last: u32,
    pub joins: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct RoundPartParams {
    pub extent: Extent,
    pub part: Rows,
    pub out: Rows,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct SumRoundedParams {
    pub extent: Extent,
    pub parts: [u64; 64usize],
    pub part_stride: u64,
    pub addends: [Rows; 2usize],
    pub out: Rows,
    pub part_count: u32,
    pub unused: u32,
}
pub const MAX_TERMS: RowsGeometry = 4;
pub type RowsGeometry = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct ElementwiseParams {
    pub extent: Extent,
    pub a: Rows,
    pub b: Tensor,
    pub out: Rows,
    pub function: u32,
    pub scale: f32,
    pub bias: f32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct SumParams {
    pub extent: Extent,
    pub terms: [Rows; 4usize],
    pub out: Rows,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct ReduceParams {
    pub extent: Extent,
    pub x: Rows,
    pub out: Rows,
    pub mask: Tensor,
    pub weight: u64,
    pub bias: u64,
    pub scale: f32,
    pub eps: f32,
    pub centred: u32,
    pub by_length: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct CopyParams {
    pub extent: Extent,
    pub from: Tensor,
    pub to: Tensor,
    pub indices: Tensor,
    pub from_step: u64,
    pub to_step: u64,
    pub first_row: u64,
    pub table_rows: u32,
    pub gather: u32,
    pub scatter: u32,
    pub width: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct TopParams {
    pub extent: Extent,
    pub x: Rows,
    pub out: Rows,
    pub count: u32,
    pub first: u32,
    pub of_pairs: u32,
    pub indices_only: u32,
}
pub const MAX_MIX_ADDENDS: ExpertsGeometry = 4;
pub const EXPERTS_THREADS: ExpertsGeometry = 512;
pub const ROUTE_THREADS: ExpertsGeometry = 128;
pub type ExpertsGeometry = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct RouteParams {
    pub top: TopParams,
    pub shares: Rows,
    pub is_chosen: u32,
    pub among_all: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Choices {
    pub indices: Rows,
    pub shares: Rows,
    pub first: u64,
    pub held: u32,
    pub chosen: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct MixParams {
    pub extent: Extent,
    pub products: Rows,
    pub out: Rows,
    pub addends: [Rows; 4usize],
    pub chosen: u32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Bank {
    pub weights: Rows,
    pub bias: Rows,
    pub type_: u32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct ExpertsParams {
    pub choices: Choices,
    pub banks: [Bank; 2usize],
    pub x: Rows,
    pub out: Rows,
    pub mix: MixParams,
    pub counters: u64,
    pub len: u32,
    pub rows: u32,
    pub block_rows: u32,
    pub lanes_log2: u32,
    pub activation: u32,
    pub int8_bytes: u32,
    pub float_bytes: u32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Column {
    pub vector: u32,
    pub i1: u32,
    pub i2: u32,
    pub share: f32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct ExpertTile {
    pub expert: u32,
    pub first: u32,
    pub count: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct GroupParams {
    pub choices: Choices,
    pub columns: u64,
    pub tiles: u64,
    pub pairs: u32,
    pub tile_count: u32,
    pub width_log2: u32,
    pub vectors: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Groups {
    pub columns: u64,
    pub tiles: u64,
    pub biases: [Rows; 2usize],
    pub late_activation: u32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Router {
    pub route: RouteParams,
    pub normed: Rows,
    pub counters: u64,
}
pub const MAX_JOBS: MatmulGeometry = 8;
pub const MATVEC_THREADS: MatmulGeometry = 640;
pub const VECTORS_THREADS: MatmulGeometry = 512;
pub const MATVEC_VECTORS: MatmulGeometry = 4;
pub const STRIP_LEN: MatmulGeometry = 256;
pub const STRIP_BYTES: MatmulGeometry = 320;
pub const STRIP_PADDING: MatmulGeometry = 64;
pub const FLOAT_STRIP_BYTES: MatmulGeometry = 1152;
pub const BATCH_THREADS: MatmulGeometry = 256;
pub const BATCH_COLUMNS: MatmulGeometry = 8;
pub const TILE_ROWS: MatmulGeometry = 128;
pub const STEP_LEN: MatmulGeometry = 128;
pub const INT8_TILE_COLUMNS: MatmulGeometry = 64;
pub const INT8_TILE_THREADS: MatmulGeometry = 128;
pub const WIDE_TILE_COLUMNS: MatmulGeometry = 256;
pub const WIDE_TILE_THREADS: MatmulGeometry = 256;
pub const WIDE_TILE_BYTES: MatmulGeometry = 81952;
pub const FLOAT_TILE_COLUMNS: MatmulGeometry = 128;
pub const FLOAT_TILE_THREADS: MatmulGeometry = 256;
pub const PLAIN_TILE: MatmulGeometry = 64;
pub const PLAIN_TILE_THREADS: MatmulGeometry = 256;
pub type MatmulGeometry = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct StepScales {
    pub scales: [f32; 4usize],
    pub corrections: [f32; 2usize],
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct ActivationParams {
    pub extent: Extent,
    pub x: Rows,
    pub norm_weight: u64,
    pub codes: u64,
    pub scales: u64,
    pub eps: f32,
    pub span: u32,
    pub ue8m0: u32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct MatmulJob {
    pub weights: Rows,
    pub up: Rows,
    pub out: Rows,
    pub addends: [Rows; 2usize],
    pub rows: u32,
    pub first: u32,
    pub first_warp: u32,
    pub warps: u32,
    pub lanes_log2: u32,
    pub type_: u32,
    pub up_type: u32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct MatmulParams {
    pub jobs: [MatmulJob; 8usize],
    pub groups: Groups,
    pub router: Router,
    pub x: Rows,
    pub norm_weight: u64,
    pub codes: u64,
    pub scales: u64,
    pub partials: u64,
    pub counters: u64,
    pub splits: u32,
    pub vectors: u32,
    pub eps: f32,
    pub job_count: u32,
    pub len: u32,
    pub columns: u32,
    pub n2: u32,
    pub share2: u32,
    pub share3: u32,
    pub type_: u32,
    pub packed: u32,
    pub activation: u32,
    pub kept_bytes: u32,
    pub unused: u32,
}
pub const RECURRENT_THREADS: RecurrentGeometry = 128;
pub const CONVOLUTION_TOKENS: RecurrentGeometry = 16;
pub const DELTA_LANES: RecurrentGeometry = 8;
pub const DELTA_NET_LEN: RecurrentGeometry = 128;
pub const DELTA_NET_TOKENS: RecurrentGeometry = 8;
pub const DELTA_NET_TAPS: RecurrentGeometry = 4;
pub const DELTA_NET_THREADS: RecurrentGeometry = 512;
pub const DELTA_CHUNK_TOKENS: RecurrentGeometry = 16;
pub const DELTA_CHUNK_LEN: RecurrentGeometry = 128;
pub const DELTA_CHUNK_ROWS: RecurrentGeometry = 64;
pub const DELTA_CHUNK_VECTORS_BYTES: RecurrentGeometry = 8192;
pub const DELTA_CHUNK_TERMS_BYTES: RecurrentGeometry = 1600;
pub type RecurrentGeometry = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct Slots {
    pub pairs: u64,
    pub stride: u64,
    pub count: u32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct ConvolutionParams {
    pub x: Rows,
    pub kernel: Rows,
    pub history: Rows,
    pub out: Rows,
    pub history_step: u64,
    pub slots: Slots,
    pub channels: u32,
    pub tokens: u32,
    pub kept: u32,
    pub activation: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct DeltaParams {
    pub q: Rows,
    pub k: Rows,
    pub v: Rows,
    pub gate: Rows,
    pub beta: Rows,
    pub state: Rows,
    pub out: Rows,
    pub slots: Slots,
    pub len: u32,
    pub value_len: u32,
    pub key_heads: u32,
    pub tokens: u32,
    pub scale: f32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct DeltaChunkParams {
    pub rule: DeltaParams,
    pub vectors: u64,
    pub terms: u64,
    pub heads: u32,
    pub chunks: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct DeltaNetParams {
    pub x: Rows,
    pub kernel: Rows,
    pub history: Rows,
    pub history_step: u64,
    pub step: Rows,
    pub beta: Rows,
    pub gate: Rows,
    pub state: Rows,
    pub out: Rows,
    pub slots: Slots,
    pub step_bias: u64,
    pub rate: u64,
    pub gain: u64,
    pub counters: u64,
    pub len: u32,
    pub key_heads: u32,
    pub tokens: u32,
    pub scale: f32,
    pub key_eps: f32,
    pub key_floor: f32,
    pub eps: f32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct DeltaNetChunkParams {
    pub net: DeltaNetParams,
    pub chunks: DeltaChunkParams,
}
pub const ROPE_JOBS: RopeGeometry = 4;
pub const ROPE_THREADS: RopeGeometry = 256;
pub type RopeGeometry = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct RopeJob {
    pub x: Rows,
    pub out: Rows,
    pub gain: u64,
    pub positions: u64,
    pub factors: u64,
    pub indices: u64,
    pub first_row: u64,
    pub first_turns: f64,
    pub ratio: f64,
    pub position_rows: [u64; 4usize],
    pub position_stride: u64,
    pub magnitude: f32,
    pub eps: f32,
    pub dims: u32,
    pub neox: u32,
    pub len: u32,
    pub heads: u32,
    pub tokens: u32,
    pub batch: u32,
    pub out_type: u32,
    pub index_type: u32,
    pub table_rows: u32,
    pub heads_per_block: u32,
    pub first_block: u32,
    pub hadamard: u32,
    pub hadamard_scale: f32,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, bytemuck :: Pod, bytemuck :: Zeroable)]
pub struct RopeParams {
    pub jobs: [RopeJob; 4usize],
    pub job_count: u32,
    pub unused: u32,
}
