//! GGUF files that end after their header. A model of any size takes a few kilobytes.

use std::path::Path;

use piebald::DType;

#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// `llama`, `qwen35` or `qwen35moe`.
    pub architecture: &'static str,
    pub layers: usize,
    pub width: usize,
    pub feed_forward: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    /// The type of the matrices and embeddings.
    pub dtype: DType,
    /// Whether a `qwen35` has an MTP block after its layers.
    pub mtp: bool,
    /// Each has `feed_forward` neurons.
    pub experts: Option<Experts>,
}

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
}

/// The reference rig's model, as a plain transformer.
pub const LARGE: Header = Header {
    architecture: "llama",
    layers: 64,
    width: 5120,
    feed_forward: 17408,
    heads: 24,
    kv_heads: 4,
    head_size: 256,
    vocabulary: 248_320,
    dtype: DType::Q5_K,
    mtp: false,
    experts: None,
};

/// Qwen3.5-35B-A3B.
pub const LARGE_MIXTURE: Header = Header {
    architecture: "qwen35moe",
    layers: 40,
    width: 2048,
    feed_forward: 512,
    heads: 16,
    kv_heads: 2,
    dtype: DType::Q6_K,
    experts: Some(Experts { count: 256, chosen: 8 }),
    ..LARGE
};

/// The delta nets of the 27B `qwen35` and of the 35B `qwen35moe`, which have two value heads for each query head.
const ATTENTION_INTERVAL: usize = 4;
const TAPS: usize = 4;
const DELTA_HEAD: usize = 128;
const KEY_HEADS: usize = 16;

impl Header {
    pub fn write(&self, path: &Path) {
        let (settings, tensors) = (self.settings(), self.tensors());
        let mut bytes = [*b"GGUF", 3u32.to_le_bytes()].concat();
        let long = |bytes: &mut Vec<u8>, number: usize| bytes.extend((number as u64).to_le_bytes());
        let text = |bytes: &mut Vec<u8>, text: &str| {
            long(bytes, text.len());
            bytes.extend(text.as_bytes());
        };
        long(&mut bytes, tensors.len());
        long(&mut bytes, settings.len() + 1);
        text(&mut bytes, "general.architecture");
        bytes.extend(STRING.to_le_bytes());
        text(&mut bytes, self.architecture);
        for (key, words) in settings {
            text(&mut bytes, &format!("{}.{key}", self.architecture));
            bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        }
        let mut offset = 0;
        for (name, dtype, shape) in tensors {
            text(&mut bytes, &name);
            bytes.extend((shape.len() as u32).to_le_bytes());
            shape.iter().for_each(|&len| long(&mut bytes, len));
            bytes.extend(dtype.ggml_id().unwrap().to_le_bytes());
            long(&mut bytes, offset);
            offset += (dtype.row_bytes(shape[0]).unwrap() * shape[1..].iter().product::<usize>())
                .next_multiple_of(32);
        }
        std::fs::write(path, bytes).unwrap();
    }

    /// Each setting's key, and its type and value as 32-bit words.
    fn settings(&self) -> Vec<(&'static str, Vec<u32>)> {
        let mut counts = vec![
            ("context_length", 1 << 18),
            ("embedding_length", self.width),
            ("block_count", self.layers + usize::from(self.mtp)),
            ("feed_forward_length", self.feed_forward),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
        ];
        let mut settings = vec![("attention.layer_norm_rms_epsilon", vec![FLOAT32, 1e-5f32.to_bits()])];
        if let Some(Experts { count, chosen }) = self.experts {
            counts.extend([("expert_count", count), ("expert_used_count", chosen)]);
        }
        if self.architecture == "qwen35moe" {
            counts.extend(
                ["expert_feed_forward_length", "expert_shared_feed_forward_length"]
                    .map(|key| (key, self.feed_forward)),
            );
        }
        if self.architecture.starts_with("qwen35") {
            counts.extend([
                ("nextn_predict_layers", usize::from(self.mtp)),
                ("rope.dimension_count", 64),
                ("full_attention_interval", ATTENTION_INTERVAL),
                ("ssm.conv_kernel", TAPS),
                ("ssm.state_size", DELTA_HEAD),
                ("ssm.group_count", KEY_HEADS),
                ("ssm.time_step_rank", 2 * self.heads),
                ("ssm.inner_size", DELTA_HEAD * 2 * self.heads),
            ]);
            // The array's length takes two words.
            settings.push(("rope.dimension_sections", vec![ARRAY, UINT32, 4, 0, 11, 11, 10, 0]));
        }
        settings.extend(counts.into_iter().map(|(key, count)| (key, vec![UINT32, count as u32])));
        settings
    }

    fn tensors(&self) -> Vec<(String, DType, Vec<usize>)> {
        let table = vec![self.width, self.vocabulary];
        let outer = [("token_embd", table.clone()), ("output", table), ("output_norm", vec![self.width])];
        let mut all = outer.map(|(name, shape)| (name.to_owned(), shape)).to_vec();
        for at in 0..self.layers + usize::from(self.mtp) {
            all.extend(self.layer(at).into_iter().map(|(name, shape)| (format!("blk.{at}.{name}"), shape)));
        }
        let described = all.into_iter().map(|(name, shape)| {
            let is_plain = shape.len() == 1 || name.ends_with("conv1d") || name.ends_with("gate_inp");
            let name =
                if name.ends_with(".bias") || name.ends_with("ssm_a") { name } else { name + ".weight" };
            (name, if is_plain { DType::F32 } else { self.dtype.fitting(shape[0]) }, shape)
        });
        described.collect()
    }

    fn layer(&self, at: usize) -> Vec<(&'static str, Vec<usize>)> {
        let Self { width, feed_forward, head_size, .. } = *self;
        let (q_len, kv_len) = (self.heads * head_size, self.kv_heads * head_size);
        let is_hybrid = self.architecture.starts_with("qwen35");
        let mut tensors = vec![
            ("attn_norm", vec![width]),
            (if is_hybrid { "post_attention_norm" } else { "ffn_norm" }, vec![width]),
        ];
        let shapes = [[width, feed_forward], [width, feed_forward], [feed_forward, width]];
        let block = |names: [&'static str; 3], count: Option<usize>| {
            names.into_iter().zip(shapes.map(|shape| shape.into_iter().chain(count).collect::<Vec<_>>()))
        };
        match self.experts {
            None => tensors.extend(block(["ffn_gate", "ffn_up", "ffn_down"], None)),
            Some(Experts { count, .. }) => {
                tensors.push(("ffn_gate_inp", vec![width, count]));
                tensors.extend(block(["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"], Some(count)));
            }
        }
        if self.architecture == "qwen35moe" {
            tensors.push(("ffn_gate_inp_shexp", vec![width]));
            tensors.extend(block(["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"], None));
        }
        if at == self.layers {
            tensors.push(("nextn.eh_proj", vec![2 * width, width]));
            tensors.extend(
                ["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"].map(|name| (name, vec![width])),
            );
        } else if is_hybrid && !(at + 1).is_multiple_of(ATTENTION_INTERVAL) {
            let (channels, inner) =
                (DELTA_HEAD * (2 * KEY_HEADS + 2 * self.heads), DELTA_HEAD * 2 * self.heads);
            tensors.extend([
                ("attn_qkv", vec![width, channels]),
                ("attn_gate", vec![width, inner]),
                ("ssm_alpha", vec![width, 2 * self.heads]),
                ("ssm_beta", vec![width, 2 * self.heads]),
                ("ssm_conv1d", vec![TAPS, channels]),
                ("ssm_dt.bias", vec![2 * self.heads]),
                ("ssm_a", vec![2 * self.heads]),
                ("ssm_norm", vec![DELTA_HEAD]),
                ("ssm_out", vec![inner, width]),
            ]);
            return tensors;
        }
        tensors.extend([
            ("attn_q", vec![width, if is_hybrid { 2 * q_len } else { q_len }]),
            ("attn_k", vec![width, kv_len]),
            ("attn_v", vec![width, kv_len]),
            ("attn_output", vec![q_len, width]),
        ]);
        if is_hybrid {
            tensors.extend([("attn_q_norm", vec![head_size]), ("attn_k_norm", vec![head_size])]);
        }
        tensors
    }
}

/// GGUF's numbers for the types of values.
const UINT32: u32 = 4;
const FLOAT32: u32 = 6;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
