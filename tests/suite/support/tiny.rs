//! Small GGUF models with random weights, which llama.cpp loads too.
//!
//! `Tiny { layers: 3, ..Tiny::new("llama") }.write(folder)` makes one. To change a key or a tensor first, go
//! through [`Tiny::build`].

use std::path::{Path, PathBuf};

use piebald::{
    DType, dtype,
    io::{GgufWriter, Metadata, TensorHeader, Value},
};

use super::{Random, vocabulary};

#[derive(Clone, Debug)]
pub struct Tiny {
    /// `llama`, `qwen2`, `qwen3`, `qwen35`, `gpt2`, or one of the [mixtures](Tiny::mixture).
    pub architecture: &'static str,
    pub layers: usize,
    pub width: usize,
    pub feed_forward: usize,
    /// 0 in a dense model.
    pub experts: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// That of a delta net.
    pub delta_head_size: usize,
    /// At least 260.
    pub vocabulary: usize,
    pub context: usize,
    /// The type of the matrices and embeddings.
    pub dtype: DType,
    /// Whether the embeddings are the output head too.
    pub tied: bool,
    pub seed: u64,
}

impl Tiny {
    /// Two layers whose rows all hold K-quants, in f16: about 3 MB.
    pub fn new(architecture: &'static str) -> Self {
        let is_gpt2 = architecture == "gpt2";
        Self {
            architecture,
            layers: 2,
            width: 256,
            feed_forward: 512,
            experts: 0,
            heads: 4,
            kv_heads: if is_gpt2 { 4 } else { 2 },
            head_size: 64,
            delta_head_size: 64,
            vocabulary: 384,
            context: 256,
            dtype: DType::F16,
            tied: is_gpt2,
            seed: 1,
        }
    }

    /// Writes `ARCHITECTURE.gguf` in `folder`.
    pub fn write(&self, folder: impl AsRef<Path>) -> PathBuf {
        self.build().write(folder.as_ref().join(format!("{}.gguf", self.architecture)))
    }

    /// `count` random token ids.
    pub fn tokens(&self, count: usize) -> Vec<u32> {
        let mut random = Random::new(self.seed + 1000);
        (0..count).map(|_| random.below(self.vocabulary) as u32).collect()
    }

    pub fn build(&self) -> Contents {
        let mut model = Contents::new(self.architecture, self.seed);
        for (setting, count) in [
            ("context_length", self.context),
            ("embedding_length", self.width),
            ("block_count", self.layers),
            ("feed_forward_length", self.feed_forward),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
            ("attention.value_length", self.head_size),
        ] {
            model.set(setting, count as u32);
        }
        vocabulary::letter_pairs(&mut model.metadata, self.vocabulary);

        model.matrix("token_embd", self.dtype, [self.width, self.vocabulary], 2.0);
        if !self.tied {
            model.matrix("output", self.dtype, [self.width, self.vocabulary], 2.0);
        }
        model.gain("output_norm", self.width);
        match self.architecture {
            "gpt2" => self.add_gpt2(&mut model),
            "qwen35" | "qwen35moe" => self.add_qwen35(&mut model),
            _ => self.add_llama(&mut model),
        }
        if self.experts > 0 {
            self.add_experts(&mut model);
        }
        model
    }

    fn add_llama(&self, model: &mut Contents) {
        let Self { width, feed_forward, head_size, dtype, .. } = *self;
        let (q_len, kv_len) = (self.heads * head_size, self.kv_heads * head_size);
        model.set("attention.layer_norm_rms_epsilon", 1e-5f32);
        model.set("rope.dimension_count", head_size as u32);
        model.set("rope.freq_base", 10_000f32);
        for layer in 0..self.layers {
            let name = |module: &str| format!("blk.{layer}.{module}");
            model.gain(&name("attn_norm"), width);
            for (module, outputs) in [("attn_q", q_len), ("attn_k", kv_len), ("attn_v", kv_len)] {
                model.matrix(&name(module), dtype, [width, outputs], 1.2);
                if self.architecture == "qwen2" {
                    model.bias(&name(module), outputs);
                }
            }
            if self.architecture.starts_with("qwen3") {
                model.gain(&name("attn_q_norm"), head_size);
                model.gain(&name("attn_k_norm"), head_size);
            }
            model.matrix(&name("attn_output"), dtype, [q_len, width], 0.1);
            model.gain(&name("ffn_norm"), width);
            model.matrix(&name("ffn_gate"), dtype, [width, feed_forward], 1.0);
            model.matrix(&name("ffn_up"), dtype, [width, feed_forward], 1.0);
            model.matrix(&name("ffn_down"), dtype, [feed_forward, width], 0.1);
        }
    }

    /// Every second layer is attention. The others have twice as many key heads as it has KV heads, each
    /// shared by three value heads.
    fn add_qwen35(&self, model: &mut Contents) {
        let Self { width, feed_forward, head_size, dtype, .. } = *self;
        let (size, key_heads, taps) = (self.delta_head_size, 2 * self.kv_heads, 4);
        let (value_heads, q_len, kv_len) = (3 * key_heads, self.heads * head_size, self.kv_heads * head_size);
        model.set("attention.layer_norm_rms_epsilon", 1e-6f32);
        model.set("rope.freq_base", 10_000f32);
        model.set("rope.dimension_sections", vec![11i32, 11, 10, 0]);
        for (setting, count) in [
            ("rope.dimension_count", head_size / 4),
            ("full_attention_interval", 2),
            ("ssm.conv_kernel", taps),
            ("ssm.state_size", size),
            ("ssm.group_count", key_heads),
            ("ssm.time_step_rank", value_heads),
            ("ssm.inner_size", size * value_heads),
        ] {
            model.set(setting, count as u32);
        }
        for layer in 0..self.layers {
            let name = |module: &str| format!("blk.{layer}.{module}");
            let mut matrices = vec![("ffn_gate", feed_forward), ("ffn_up", feed_forward)];
            if layer % 2 == 1 {
                matrices.extend([("attn_q", 2 * q_len), ("attn_k", kv_len), ("attn_v", kv_len)]);
                model.gain(&name("attn_q_norm"), head_size);
                model.gain(&name("attn_k_norm"), head_size);
                model.matrix(&name("attn_output"), dtype, [q_len, width], 0.3);
            } else {
                let (channels, inner) = (size * (2 * key_heads + value_heads), size * value_heads);
                matrices.extend([("attn_qkv", channels), ("attn_gate", inner)]);
                matrices.extend([("ssm_alpha", value_heads), ("ssm_beta", value_heads)]);
                model.matrix(&name("ssm_conv1d"), DType::F32, [taps, channels], 1.0);
                model.bias(&name("ssm_dt"), value_heads);
                model.add(&name("ssm_a"), DType::F32, &[value_heads], -0.2, 0.05);
                model.gain(&name("ssm_norm"), size);
                model.matrix(&name("ssm_out"), dtype, [inner, width], 0.2);
            }
            matrices
                .iter()
                .for_each(|&(module, outputs)| model.matrix(&name(module), dtype, [width, outputs], 1.0));
            model.gain(&name("attn_norm"), width);
            model.gain(&name("post_attention_norm"), width);
            model.matrix(&name("ffn_down"), dtype, [feed_forward, width], 0.1);
        }
    }

    fn add_gpt2(&self, model: &mut Contents) {
        let Self { width, feed_forward, dtype, .. } = *self;
        model.set("attention.layer_norm_epsilon", 1e-5f32);
        model.matrix("position_embd", DType::F32, [width, self.context], 2.0);
        model.bias("output_norm", width);
        for layer in 0..self.layers {
            let name = |module: &str| format!("blk.{layer}.{module}");
            for norm in ["attn_norm", "ffn_norm"] {
                model.gain(&name(norm), width);
                model.bias(&name(norm), width);
            }
            for (module, shape, gain) in [
                ("attn_qkv", [width, 3 * width], 1.2),
                ("attn_output", [width, width], 0.5),
                ("ffn_up", [width, feed_forward], 1.0),
                ("ffn_down", [feed_forward, width], 0.5),
            ] {
                model.matrix(&name(module), dtype, shape, gain);
                model.bias(&name(module), shape[1]);
            }
        }
    }
}

/// A model before it is written.
pub struct Contents {
    pub metadata: Metadata,
    pub tensors: Vec<Values>,
    architecture: &'static str,
    random: Random,
}

/// A tensor, and the type that it will be written in.
pub struct Values {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Values {
    pub fn bytes(&self) -> Vec<u8> {
        let row_len = self.shape[0];
        let mut bytes = vec![0; self.dtype.row_bytes(row_len).unwrap() * (self.values.len() / row_len)];
        dtype::encode_or_imitate(self.dtype, &self.values, row_len, &mut bytes).unwrap();
        bytes
    }
}

impl Contents {
    pub fn new(architecture: &'static str, seed: u64) -> Self {
        let mut metadata = Metadata::new();
        metadata.set("general.architecture", architecture);
        Self { metadata, tensors: Vec::new(), architecture, random: Random::new(seed) }
    }

    /// Sets one of the architecture's keys.
    pub fn set(&mut self, setting: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{setting}", self.architecture), value);
    }

    /// Adds a tensor of random values.
    pub fn add(&mut self, name: &str, dtype: DType, shape: &[usize], mean: f32, deviation: f32) {
        let values =
            (0..shape.iter().product()).map(|_: usize| mean + deviation * self.random.normal()).collect();
        self.tensors.push(Values {
            name: name.into(),
            dtype: dtype.fitting(shape[0]),
            shape: shape.into(),
            values,
        });
    }

    /// Adds `MODULE.weight`, whose outputs are `gain` times as large as its inputs.
    pub fn matrix(&mut self, module: &str, dtype: DType, shape: [usize; 2], gain: f32) {
        self.add(&format!("{module}.weight"), dtype, &shape, 0.0, gain / (shape[0] as f32).sqrt());
    }

    /// Adds the weight of a norm.
    pub fn gain(&mut self, module: &str, len: usize) {
        self.add(&format!("{module}.weight"), DType::F32, &[len], 1.0, 0.2);
    }

    pub fn bias(&mut self, module: &str, len: usize) {
        self.add(&format!("{module}.bias"), DType::F32, &[len], 0.0, 0.1);
    }

    pub fn write(&self, path: PathBuf) -> PathBuf {
        let headers: Vec<_> = self
            .tensors
            .iter()
            .map(|tensor| TensorHeader::new(&tensor.name, tensor.dtype, &tensor.shape))
            .collect();
        let mut writer = GgufWriter::create(&path, &self.metadata, &headers).unwrap();
        self.tensors.iter().for_each(|tensor| writer.write(&tensor.bytes()).unwrap());
        writer.finish().unwrap();
        path
    }
}
