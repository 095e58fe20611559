//! The block that sends each token to a few of many feed-forward networks.

use super::{checkpoint::Checkpoint, net::Net};
use crate::{GluOp, NodeId, Result, Role, Route, Routing, UnaryOp};

/// The sizes of a mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Experts {
    /// The experts in a layer.
    pub count: usize,
    /// How many of them a token goes to.
    pub chosen: usize,
    /// The neurons in each.
    pub neurons: usize,
    /// The neurons in one more expert, which every token goes to.
    pub shared_neurons: Option<usize>,
    /// How the chosen ones' shares are found.
    pub routing: Routing,
}

impl Experts {
    /// `None` for a dense model.
    pub(super) fn read(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let Some(count) = checkpoint.optional_count("expert_count")? else { return Ok(None) };
        let chosen = checkpoint.count("expert_used_count")?;
        if chosen > count {
            return Err(checkpoint.fault(format!("a token can't go to {chosen} of {count} experts")));
        }
        if let Some(groups @ 2..) = checkpoint.optional_count("expert_group_count")? {
            let key = checkpoint.key("expert_group_count");
            return Err(checkpoint.fault(format!("{key} is {groups}; routing by groups is not supported")));
        }
        let neurons = checkpoint.optional_count("expert_feed_forward_length")?;
        // In a GGUF file the architecture alone decides this, as it does in llama.cpp.
        let adds_up_to_one = checkpoint.folder().is_none()
            || checkpoint.metadata().optional(&checkpoint.key("expert_weights_norm"))?.unwrap_or(true);
        Ok(Some(Self {
            count,
            chosen,
            neurons: neurons.map_or_else(|| checkpoint.count("feed_forward_length"), Ok)?,
            shared_neurons: checkpoint.optional_count("expert_shared_feed_forward_length")?,
            routing: if adds_up_to_one { Routing::AmongChosen } else { Routing::AmongAll },
        }))
    }
}

/// What the shared expert's result is multiplied by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SharedGate {
    None,
    /// The sigmoid of the token's product with `ffn_gate_inp_shexp`.
    Sigmoid,
}

impl Net<'_> {
    /// What the layer's feed-forward block makes of the normed `x`, whether that is dense or a mixture.
    pub fn feed_forward(&mut self, x: NodeId, glu: GluOp, gate: SharedGate) -> Result<NodeId> {
        let config = self.parts.config;
        let Some(experts) = config.experts else {
            let neurons = self.gated_neurons(["ffn_gate", "ffn_up"], x, config.feed_forward, glu)?;
            return self.linear("ffn_down", neurons, config.width);
        };
        // In this order, the cards compute the shared expert while the route travels to the CPU's experts.
        let route = self.route(x)?;
        let shared =
            experts.shared_neurons.map(|neurons| self.shared_expert(x, neurons, glu, gate)).transpose()?;
        let mix = self.mix_experts(x, route, glu)?;
        shared.map_or(Ok(mix), |shared| self.graph.add(mix, shared))
    }

    /// The experts that the layer's router chooses for each token of `x`.
    pub fn route(&mut self, x: NodeId) -> Result<Route> {
        let Experts { count, chosen, routing, .. } = self.experts()?;
        let logits = self.small_product("ffn_gate_inp", x, count)?;
        let logits = self.add_bias("ffn_gate_inp", logits)?;
        self.graph.route(logits, chosen, routing)
    }

    /// What the experts on `route` make of `x`, added up by their shares.
    pub fn mix_experts(&mut self, x: NodeId, route: Route, glu: GluOp) -> Result<NodeId> {
        let ([width, tokens, ..], neurons) = (self.graph.shape(x)?.dims(), self.experts()?.neurons);
        let x = self.graph.reshape(x, [width, 1, tokens])?;
        let mut product = |module| {
            let (matrices, bias) = self.expert_weights(module, x, route, neurons)?;
            self.graph.mul_mat_id(matrices, x, route.experts, bias)
        };
        let (gate, up) = (product("ffn_gate_exps")?, product("ffn_up_exps")?);
        let neurons = self.graph.glu(glu, gate, up)?;
        let (matrices, bias) = self.expert_weights("ffn_down_exps", neurons, route, width)?;
        self.graph.mix_experts(matrices, neurons, route, bias)
    }

    /// Every expert's matrix of `module` for the input `x`, and their biases if the file has them.
    fn expert_weights(
        &mut self,
        module: &str,
        x: NodeId,
        route: Route,
        outputs: usize,
    ) -> Result<(NodeId, Option<NodeId>)> {
        let (inputs, count) = (self.graph.shape(x)?[0], self.experts()?.count);
        let name = format!("{module}.weight");
        let (matrices, name) =
            (self.weight(&name, Role::Matrix, &[inputs, outputs, count])?, self.full_name(&name));
        if let Some(excerpt) = &mut self.excerpt {
            excerpt.observe(self.layer, x, &name);
        }
        if let Some(squares) = &mut self.input_squares {
            squares.observe_experts(self.graph, name, [x, route.experts], count)?;
        }
        let name = format!("{module}.bias");
        let bias =
            self.has(&name).then(|| self.weight(&name, Role::Weight, &[outputs, count])).transpose()?;
        Ok((matrices, bias))
    }

    fn shared_expert(&mut self, x: NodeId, neurons: usize, glu: GluOp, gate: SharedGate) -> Result<NodeId> {
        let width = self.graph.shape(x)?[0];
        let mut neurons = self.gated_neurons(["ffn_gate_shexp", "ffn_up_shexp"], x, neurons, glu)?;
        // Gating the neurons leaves the result a plain partial sum, which shares an exchange with the mix.
        if gate == SharedGate::Sigmoid {
            let row = self.weight("ffn_gate_inp_shexp.weight", Role::Weight, &[width])?;
            let logit = self.graph.mul_mat(row, x)?;
            let share = self.graph.unary(UnaryOp::Sigmoid, logit)?;
            neurons = self.graph.mul(neurons, share)?;
        }
        self.linear("ffn_down_shexp", neurons, width)
    }

    /// The `count` neurons that the modules `gate` and `up` make of `x`.
    pub fn gated_neurons(
        &mut self,
        [gate, up]: [&str; 2],
        x: NodeId,
        count: usize,
        glu: GluOp,
    ) -> Result<NodeId> {
        let (gate, up) = (self.linear(gate, x, count)?, self.linear(up, x, count)?);
        self.graph.glu(glu, gate, up)
    }

    /// The model's experts, which it must have.
    pub fn experts(&self) -> Result<Experts> {
        let checkpoint = self.parts.checkpoint;
        let missing = || checkpoint.fault(format!("{} is missing or 0", checkpoint.key("expert_count")));
        self.parts.config.experts.ok_or_else(missing)
    }
}
