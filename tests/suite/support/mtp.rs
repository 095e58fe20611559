//! A small `qwen35` with an MTP block that is built to be often right.
//!
//! The block is a copy of the model's last layer, and `eh_proj` mostly passes the token's embedding on to it. It errs
//! because it lacks the first layer, which is a delta net, and because a part of the hidden row is mixed in.

use piebald::DType;

use super::tiny::{Contents, Tiny, Values};

/// With this `error`, about two drafts in three are right.
pub const OFTEN_RIGHT: f32 = 0.25;

/// `tiny` must be a `qwen35` or `qwen35moe` of two layers. `error` scales all that the block gets wrong.
pub fn with_mtp(tiny: &Tiny, error: f32) -> Contents {
    let (mut model, width) = (tiny.build(), tiny.width);
    model.set("block_count", 3u32);
    model.set("nextn_predict_layers", 1u32);
    let ends_a_branch = |name: &str| name.starts_with("blk.0.ssm_out") || name.starts_with("blk.0.ffn_down");
    for tensor in model.tensors.iter_mut().filter(|tensor| ends_a_branch(&tensor.name)) {
        tensor.values.iter_mut().for_each(|value| *value *= error);
    }
    let last_layer = model.tensors.iter().filter_map(|Values { name, dtype, shape, values }| {
        let name = format!("blk.2.{}", name.strip_prefix("blk.1.")?);
        Some(Values { name, dtype: *dtype, shape: shape.clone(), values: values.clone() })
    });
    model.tensors.extend(last_layer.collect::<Vec<_>>());

    // An embedding's values are this large, and the norms make them 1.
    let size = 2.0 / (width as f32).sqrt();
    model.matrix("blk.2.nextn.eh_proj", tiny.dtype, [2 * width, width], 0.7 * error * size);
    let rows = model.tensor("blk.2.nextn.eh_proj.weight").values.chunks_mut(2 * width);
    rows.enumerate().for_each(|(at, row)| row[at] += size);
    for norm in ["enorm", "hnorm"] {
        model.add(&format!("blk.2.nextn.{norm}.weight"), DType::F32, &[width], 1.0, 0.2 * error);
    }
    model.add("blk.2.nextn.shared_head_norm.weight", DType::F32, &[width], 0.0, 0.2 * error);
    let own = model.tensor("output_norm.weight").values.clone();
    let gains = &mut model.tensor("blk.2.nextn.shared_head_norm.weight").values;
    gains.iter_mut().zip(own).for_each(|(gain, own)| *gain += own);
    model
}

impl Contents {
    pub fn tensor(&mut self, name: &str) -> &mut Values {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap_or_else(|| panic!("no {name}"))
    }
}
