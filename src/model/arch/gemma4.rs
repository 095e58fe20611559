//! Gemma 4's text model: Gemma 3's layers, with wider heads in the full ones. The small models also have an embedding
//! for each layer, and last layers that read earlier ones' caches. One model has experts beside each feed-forward block.

use std::sync::Arc;

use super::{Architecture, attention::Attention, gemma3::Gemma, windows::Windows};
use crate::model::{
    Config, Memory,
    checkpoint::Checkpoint,
    net::{Head, Net},
};
use crate::{GluOp, NodeId, Result, Role, Route};

struct Gemma4 {
    gemma: Gemma,
    layers: Vec<Layer>,
    /// The length of a token's embedding for one layer, if it has those.
    layer_width: Option<usize>,
}

struct Layer {
    head_size: usize,
    kv_heads: usize,
    neurons: usize,
    /// The layer whose keys and values it reads, unless it has its own.
    borrows: Option<usize>,
}

pub(super) fn read(checkpoint: &Checkpoint, config: &mut Config) -> Result<Arc<dyn Architecture>> {
    checkpoint.count("attention.sliding_window")?;
    checkpoint.weight("rope_freqs.weight")?;
    let windows = Windows::take(checkpoint, config, None)?;
    let window_head = checkpoint.count("attention.key_length_swa")?;
    let value_size = checkpoint.count("attention.value_length_swa")?;
    if value_size != window_head {
        return Err(
            checkpoint.fault(format!("keys of {window_head} with values of {value_size} are not supported"))
        );
    }
    let kv_heads = checkpoint.layer_counts("attention.head_count_kv")?;
    let neurons = checkpoint.layer_counts("feed_forward_length")?;
    let shared = checkpoint.optional_count("attention.shared_kv_layers")?.unwrap_or(0);
    let owners = config.layers.saturating_sub(shared);
    let last_owner = |is_full| (0..owners).rfind(|&layer| windows.is_full(layer) == is_full);
    let lenders = [false, true].map(last_owner);

    let layer = |layer: usize| {
        let is_full = windows.is_full(layer);
        let lender = lenders[usize::from(is_full)].ok_or_else(|| {
            checkpoint
                .fault(format!("its last {shared} layers share caches, which leaves none for layer {layer}"))
        })?;
        Ok(Layer {
            head_size: if is_full { config.head_size } else { window_head },
            kv_heads: kv_heads.as_ref().map_or(config.kv_heads, |counts| counts[layer]),
            neurons: neurons.as_ref().map_or(config.feed_forward, |counts| counts[layer]),
            borrows: (layer >= owners).then_some(lender),
        })
    };
    Ok(Arc::new(Gemma4 {
        layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
        layer_width: checkpoint.optional_count("embedding_length_per_layer_input")?,
        gemma: Gemma::read(checkpoint, config, windows)?,
    }))
}

impl Architecture for Gemma4 {
    fn forward(&self, net: &mut Net, config: &Config) -> Result<Head> {
        let gemma = &self.gemma;
        let x = gemma.embed(net, config)?;
        let embeddings = self.layer_width.map(|len| self.layer_embeddings(net, len, x)).transpose()?;
        let x = net.whole_layers(
            x,
            |net, layer, x| {
                let Layer { head_size, kv_heads, borrows, .. } = self.layers[layer];
                let (scale, plain) = (Some(1.0), gemma.attention(config, layer));
                gemma.attend(
                    net,
                    Attention { head_size, kv_heads, borrows, scale, value_norm: true, ..plain },
                    x,
                )
            },
            |net, layer, x| {
                let transformed = self.feed_forward(net, layer, x)?;
                let x = net.graph.add(transformed, x)?;
                let x = embeddings.map_or(Ok(x), |all| self.add_embedding(net, layer, all, x))?;
                if !net.has("layer_output_scale.weight") {
                    return Ok(x);
                }
                let scale = net.weight("layer_output_scale.weight", Role::Weight, &[1])?;
                net.graph.mul(x, scale)
            },
        )?;
        gemma.head(net, x)
    }

    fn memory(&self, layer: usize) -> Memory {
        self.gemma.windows.memory(layer)
    }

    fn first_needed(&self, layer: usize) -> usize {
        let lender = self.layers.iter().skip(layer).filter_map(|own| own.borrows).min();
        lender.filter(|&lender| lender < layer).map_or(layer, |lender| self.first_needed(lender))
    }

    /// Some files keep the weights for keys and values in the layers that make none.
    fn skips(&self, name: &str) -> bool {
        let ["blk", layer, "attn_k" | "attn_v" | "attn_k_norm", _] = name.split('.').collect::<Vec<_>>()[..]
        else {
            return false;
        };
        layer
            .parse()
            .is_ok_and(|layer: usize| self.layers.get(layer).is_some_and(|own| own.borrows.is_some()))
    }
}

impl Gemma4 {
    fn feed_forward(&self, net: &mut Net, layer: usize, x: NodeId) -> Result<NodeId> {
        let (neurons, eps) = (self.layers[layer].neurons, self.gemma.eps);
        if !net.has("ffn_gate_inp.weight") {
            return self.gemma.feed_forward(net, neurons, "post_ffw_norm", x);
        }
        let route = self.route(net, x)?;
        let dense = self.gemma.feed_forward(net, neurons, "post_ffw_norm_1", x)?;
        let x = net.rms_norm("pre_ffw_norm_2", x, eps)?;
        let mix = net.mix_experts(x, route, GluOp::GeGlu)?;
        let mix = net.rms_norm("post_ffw_norm_2", mix, eps)?;
        let both = net.graph.add(mix, dense)?;
        net.rms_norm("post_ffw_norm", both, eps)
    }

    /// The router has its own norm, and each expert a factor for its share.
    fn route(&self, net: &mut Net, x: NodeId) -> Result<Route> {
        let (width, experts) = (net.parts.config.width, net.experts()?);
        let gain = net.weight("ffn_gate_inp.scale", Role::Weight, &[width])?;
        let x = net.graph.rms_norm(x, self.gemma.eps)?;
        let x = net.graph.mul(x, gain)?;
        let x = net.scale(x, 1.0 / (width as f32).sqrt())?;
        let route = net.route(x)?;
        if !net.has("ffn_down_exps.scale") {
            return Ok(route);
        }
        let factors = net.weight("ffn_down_exps.scale", Role::Weight, &[experts.count])?;
        let (shape, graph) = (net.graph.shape(route.shares)?, &mut *net.graph);
        let (factors, chosen) =
            (graph.reshape(factors, [1, experts.count])?, graph.reshape(route.experts, [shape.elements()])?);
        let factors = graph.get_rows(factors, chosen)?;
        let factors = graph.reshape(factors, shape)?;
        Ok(Route { shares: graph.mul(route.shares, factors)?, ..route })
    }

    /// `[len · layers, tokens]`: the scaled sum of a table's row and a projection of the ordinary embedding `x`.
    fn layer_embeddings(&self, net: &mut Net, len: usize, x: NodeId) -> Result<NodeId> {
        let &Config { width, layers, vocabulary, .. } = net.parts.config;
        let tokens = net.graph.shape(x)?[1];
        let table =
            net.weight("per_layer_token_embd.weight", Role::Embedding, &[len * layers, vocabulary])?;
        let rows = net.graph.get_rows(table, net.tokens)?;
        let rows = net.scale(rows, (len as f32).sqrt())?;
        let projected = net.small_product("per_layer_model_proj", x, len * layers)?;
        let projected = net.graph.reshape(projected, [len, layers, tokens])?;
        // The model divides by the square root of the width first, which a norm feels only through its epsilon.
        let projected = net.rms_norm("per_layer_proj_norm", projected, self.gemma.eps * width as f32)?;
        let projected = net.graph.reshape(projected, [len * layers, tokens])?;
        let sum = net.graph.add(projected, rows)?;
        net.scale(sum, 0.5f32.sqrt())
    }

    /// Adds to `x` its layer's part of `embeddings`, as far as `x` lets it through.
    fn add_embedding(&self, net: &mut Net, layer: usize, embeddings: NodeId, x: NodeId) -> Result<NodeId> {
        let ([width, rows, ..], [all, tokens, ..]) =
            (net.graph.shape(x)?.dims(), net.graph.shape(embeddings)?.dims());
        let len = all / self.layers.len();
        let own = net.graph.narrow(embeddings, 0, layer * len..(layer + 1) * len)?;
        let own = if rows < tokens { net.wanted_rows(own)? } else { own };
        let gate = net.small_product("inp_gate", x, len)?;
        let gated = net.graph.glu(GluOp::GeGlu, gate, own)?;
        let added = net.small_product("proj", gated, width)?;
        let added = net.rms_norm("post_norm", added, self.gemma.eps)?;
        net.graph.add(added, x)
    }
}
