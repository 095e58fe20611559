//! A small transformer built straight on the graph API, as any frontend would.

use piebald::{
    AttentionOptions, CompileOptions, Context, DType, Executable, GluOp, Graph, NodeId, PlaceOptions, Result,
    Role, Rope, RopeMode, Routing, TensorSet, TensorSpec, place,
};

use crate::support::Random;

#[derive(Clone, Copy)]
pub struct Transformer {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub neurons: usize,
    pub vocabulary: usize,
    pub context: usize,
    /// One QKV matrix with a bias, as GPT-2 has.
    pub joined: bool,
    /// Routed experts with biases, of which a token chooses two. The dense block is their shared expert.
    pub experts: usize,
}

pub const HEAD: usize = 32;
pub const SMALL: Transformer = Transformer {
    layers: 2,
    width: 256,
    heads: 6,
    kv_heads: 3,
    neurons: 768,
    vocabulary: 101,
    context: 24,
    joined: false,
    experts: 0,
};

pub struct Built {
    pub graph: Graph,
    pub tokens: NodeId,
    pub positions: NodeId,
    pub logits: NodeId,
}

impl Transformer {
    pub fn build(self, batch: usize) -> Result<Built> {
        let mut g = Graph::new();
        let (tokens, positions) =
            (g.input("tokens", DType::I32, [batch])?, g.input("positions", DType::I32, [batch])?);
        let table =
            TensorSpec::new("table", DType::F32, [self.width, self.vocabulary]).with_role(Role::Output);
        let table = g.tensor(table)?;
        let mut x = g.get_rows(table, tokens)?;
        for layer in 0..self.layers {
            x = self.layer(&mut g, layer, x, positions)?;
        }
        let (normed, gain) =
            (g.rms_norm(x, 1e-5)?, g.tensor(TensorSpec::new("gain", DType::F32, [self.width]))?);
        let normed = g.mul(normed, gain)?;
        let logits = g.mul_mat(table, normed)?;
        g.output(logits)?;
        Ok(Built { graph: g, tokens, positions, logits })
    }

    fn layer(self, g: &mut Graph, layer: usize, x: NodeId, positions: NodeId) -> Result<NodeId> {
        let stored = |g: &mut Graph, name: &str, role, shape: [usize; 2]| {
            let dtype = if role == Role::State { DType::F16 } else { DType::F32 };
            g.tensor(
                TensorSpec::new(format!("{layer}.{name}"), dtype, shape).with_role(role).with_layer(layer),
            )
        };
        let norm = |g: &mut Graph, name, x| {
            let (normed, gain) = (g.rms_norm(x, 1e-5)?, stored(g, name, Role::Weight, [self.width, 1])?);
            g.mul(normed, gain)
        };
        let project = |g: &mut Graph, name, x, rows| {
            let w = stored(g, name, Role::Matrix, [g.shape(x)?[0], rows])?;
            g.mul_mat(w, x)
        };
        let (batch, q_len, kv_len) = (g.shape(x)?[1], HEAD * self.heads, HEAD * self.kv_heads);

        let h = norm(g, "attention gain", x)?;
        let [q, k, v] = if self.joined {
            let (all, bias) = (
                project(g, "qkv", h, q_len + 2 * kv_len)?,
                stored(g, "bias", Role::Weight, [q_len + 2 * kv_len, 1])?,
            );
            let all = g.add(all, bias)?;
            [
                g.narrow(all, 0, 0..q_len)?,
                g.narrow(all, 0, q_len..q_len + kv_len)?,
                g.narrow(all, 0, q_len + kv_len..q_len + 2 * kv_len)?,
            ]
        } else {
            [project(g, "q", h, q_len)?, project(g, "k", h, kv_len)?, project(g, "v", h, kv_len)?]
        };
        let turn = |g: &mut Graph, x, heads| {
            let heads = g.reshape(x, [HEAD, heads, batch])?;
            g.rope(heads, positions, None, Rope::new(RopeMode::Normal, HEAD, 1e4))
        };
        let cached = |g: &mut Graph, name, rows| {
            let (cache, rows) =
                (stored(g, name, Role::State, [kv_len, self.context])?, g.reshape(rows, [kv_len, batch])?);
            g.set_rows(cache, rows, positions)?;
            let heads = g.reshape(cache, [HEAD, self.kv_heads, self.context])?;
            g.permute(heads, [0, 2, 1, 3])
        };
        let (q, k) = (turn(g, q, self.heads)?, turn(g, k, self.kv_heads)?);
        let (q, k, v) = (g.permute(q, [0, 2, 1, 3])?, cached(g, "keys", k)?, cached(g, "values", v)?);
        let mixed = g.attention(q, k, v, AttentionOptions::causal(positions))?;
        let mixed = g.reshape(mixed, [q_len, batch])?;
        let attended = project(g, "o", mixed, self.width)?;
        let x = g.add(x, attended)?;

        let h = norm(g, "feed-forward gain", x)?;
        let route = (self.experts > 0).then(|| {
            let router = stored(g, "router", Role::Weight, [self.width, self.experts])?;
            let logits = g.mul_mat(router, h)?;
            g.route(logits, 2, Routing::AmongChosen)
        });
        let (gate, up) = (project(g, "gate", h, self.neurons)?, project(g, "up", h, self.neurons)?);
        let active = g.glu(GluOp::SwiGlu, gate, up)?;
        let fed = project(g, "down", active, self.width)?;
        let Some(route) = route.transpose()? else { return g.add(x, fed) };

        let bank = |g: &mut Graph, name: &str, [columns, rows]: [usize; 2]| {
            let spec =
                TensorSpec::new(format!("{layer}.experts {name}"), DType::F32, [columns, rows, self.experts]);
            let bias = stored(g, &format!("bias of experts' {name}"), Role::Weight, [rows, self.experts])?;
            Result::Ok((g.tensor(spec.with_role(Role::Matrix).with_layer(layer))?, Some(bias)))
        };
        let h = g.reshape(h, [self.width, 1, batch])?;
        let mut inward = |name| {
            let (w, bias) = bank(g, name, [self.width, self.neurons])?;
            g.mul_mat_id(w, h, route.experts, bias)
        };
        let (gate, up) = (inward("gate")?, inward("up")?);
        let active = g.glu(GluOp::SwiGlu, gate, up)?;
        let (down, bias) = bank(g, "down", [self.neurons, self.width])?;
        let mix = g.mix_experts(down, active, route, bias)?;
        let fed = g.add(mix, fed)?;
        g.add(x, fed)
    }

    /// Seeded weights, placed as `options` say.
    pub fn load(self, context: &Context, options: &PlaceOptions) -> TensorSet {
        let placement = place(&self.build(1).unwrap().graph, options).unwrap();
        let tensors = context.allocate(placement.tensors()).unwrap();
        let mut random = Random::new(7);
        for tensor in tensors.iter().filter(|tensor| tensor.spec().role != Role::State) {
            let shape = tensor.spec().shape;
            let scale = if shape[1] > 1 { (shape[0] as f32).sqrt().recip() } else { 1.0 };
            tensor
                .write_values(&(0..shape.elements()).map(|_| random.normal() * scale).collect::<Vec<_>>())
                .unwrap();
        }
        tensors
    }

    /// The logits of a prompt of `batch` tokens and then of `decoded` single ones.
    pub fn logits(
        self,
        context: &Context,
        tensors: &TensorSet,
        options: &CompileOptions,
        batch: usize,
        decoded: usize,
    ) -> Vec<f32> {
        let mut logits = Vec::new();
        for (len, starts) in [(batch, 0..1), (1, batch..batch + decoded)] {
            let built = self.build(len).unwrap();
            let mut executable = context.compile(&built.graph, tensors, options).unwrap();
            assert_eq!(executable.schedule().warnings(), [""; 0]);
            starts.for_each(|start| {
                logits.extend(self.run(&built, &mut executable, start..start + len).unwrap())
            });
        }
        logits
    }

    pub fn run(
        self,
        built: &Built,
        executable: &mut Executable,
        positions: std::ops::Range<usize>,
    ) -> Result<Vec<f32>> {
        let tokens: Vec<_> = positions.clone().map(|at| (at * 37 % self.vocabulary) as i32).collect();
        executable.set_input(built.tokens, &tokens)?;
        executable.set_input(built.positions, &positions.map(|at| at as i32).collect::<Vec<_>>())?;
        executable.run()?;
        Ok(executable.output(built.logits)?.to_vec())
    }
}
