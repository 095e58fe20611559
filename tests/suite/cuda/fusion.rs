//! The fusions that only cards have, and the graphs that must not get them.

use piebald::{
    BufferType, CompileOptions, Context, DType, GluOp, Graph, NodeId, Result, Role, Rope, RopeMode, Routing,
    Shape, TensorSpec,
};

use crate::support::{Random, on_rig::OnRig};

const TOKENS: usize = 3;
const WIDTH: usize = 128;

/// A graph under construction, with an input `x` of `[WIDTH, TOKENS]` and the tokens' positions.
struct Net {
    graph: Graph,
    place: BufferType,
    x: NodeId,
    positions: NodeId,
}

impl Net {
    fn stored(&mut self, role: Role, dtype: DType, shape: impl Into<Shape>) -> Result<NodeId> {
        let spec = TensorSpec::new(format!("t{}", self.graph.tensors().len()), dtype, shape);
        self.graph.tensor(spec.with_role(role).with_buffer(self.place.clone()))
    }

    fn project(&mut self, x: NodeId, dtype: DType, rows: usize) -> Result<NodeId> {
        let w = self.stored(Role::Matrix, dtype, [WIDTH, rows])?;
        self.graph.mul_mat(w, x)
    }

    fn normed(&mut self) -> Result<NodeId> {
        let (gain, normed) =
            (self.stored(Role::Weight, DType::F32, [WIDTH])?, self.graph.rms_norm(self.x, 1e-5)?);
        self.graph.mul(normed, gain)
    }

    /// The shares of two experts out of nine.
    fn routed(&mut self, x: NodeId, dtype: DType) -> Result<NodeId> {
        let logits = self.project(x, dtype, 9)?;
        Ok(self.graph.route(logits, 2, Routing::AmongAll)?.shares)
    }

    fn rotated(&mut self, x: NodeId, mode: RopeMode) -> Result<NodeId> {
        let heads = self.graph.reshape(x, [WIDTH / 2, 2, TOKENS])?;
        let rotated = self.graph.rope(heads, self.positions, None, Rope::new(mode, 48, 1e4))?;
        self.graph.reshape(rotated, [WIDTH, TOKENS])
    }

    fn cached(&mut self, x: NodeId, dtype: DType) -> Result<NodeId> {
        let cache = self.stored(Role::State, dtype, [WIDTH, 8])?;
        self.graph.set_rows(cache, x, self.positions)
    }
}

type Build = fn(&mut Net) -> Result<Vec<NodeId>>;

/// Each graph, with the tasks that it takes once fused. Reading a cache back as `f32` is one.
const GRAPHS: &[(&str, usize, Build)] = &[
    ("a norm and four matmuls", 1, |net| {
        let x = net.normed()?;
        [33, 7, 130, 1].into_iter().map(|rows| net.project(x, DType::Q4_0, rows)).collect()
    }),
    ("a norm and eight matmuls of several types", 1, |net| {
        let x = net.normed()?;
        let types = [DType::Q4_0, DType::F32, DType::Q8_0, DType::BF16];
        types.repeat(2).into_iter().map(|dtype| net.project(x, dtype, 16)).collect()
    }),
    ("a ninth matmul keeps the norm apart", 3, |net| {
        let x = net.normed()?;
        (0..9).map(|_| net.project(x, DType::Q8_0, 16)).collect()
    }),
    ("a norm, and a gate and an up matrix of two types", 1, |net| {
        let x = net.normed()?;
        let (gate, up) = (net.project(x, DType::Q5_0, 33)?, net.project(x, DType::Q8_0, 33)?);
        Ok(vec![net.graph.glu(GluOp::SwiGlu, gate, up)?])
    }),
    ("a later matmul moves up to one whose result is already in use", 2, |net| {
        let first = net.project(net.x, DType::F16, 16)?;
        Ok(vec![net.graph.scale(first, 2.0, 1.0)?, net.project(net.x, DType::F16, 24)?])
    }),
    ("a router whose norm is wanted, after a shared expert's gate", 1, |net| {
        let x = net.normed()?;
        Ok(vec![net.project(x, DType::BF16, 1)?, net.routed(x, DType::F32)?, x])
    }),
    ("a router with a norm of its own", 1, |net| {
        let x = net.normed()?;
        Ok(vec![net.routed(x, DType::F16)?])
    }),
    ("a router with no norm", 1, |net| Ok(vec![net.routed(net.x, DType::F32)?])),
    ("a quantised router keeps its route apart", 2, |net| Ok(vec![net.routed(net.x, DType::Q8_0)?])),
    ("the ropes and cache writes of a layer", 3, |net| {
        let (q, k) = (net.rotated(net.x, RopeMode::Neox)?, net.rotated(net.x, RopeMode::Normal)?);
        Ok(vec![q, net.cached(k, DType::Q8_0)?, net.cached(net.x, DType::F16)?])
    }),
    ("a rope of a rope", 2, |net| {
        let once = net.rotated(net.x, RopeMode::Neox)?;
        Ok(vec![net.rotated(once, RopeMode::Normal)?])
    }),
    ("a rope that is both stored and wanted", 3, |net| {
        let k = net.rotated(net.x, RopeMode::Neox)?;
        Ok(vec![net.cached(k, DType::F16)?, k])
    }),
    ("two writes to one cache keep their order", 4, |net| {
        let doubled = net.graph.scale(net.x, 2.0, 0.0)?;
        let cache = net.cached(net.x, DType::F16)?;
        Ok(vec![net.graph.set_rows(cache, doubled, net.positions)?])
    }),
    ("five terms", 2, |net| {
        let mut sum = net.x;
        for _ in 0..4 {
            let term = net.stored(Role::Weight, DType::F32, [WIDTH, TOKENS])?;
            sum = net.graph.add(term, sum)?;
        }
        Ok(vec![sum])
    }),
];

/// The tasks of the graph, and all its results.
fn run(context: &Context, build: Build, fusion: bool) -> Result<(usize, Vec<f32>)> {
    let mut graph = Graph::new();
    let (x, positions) =
        (graph.input("x", DType::F32, [WIDTH, TOKENS])?, graph.input("at", DType::I32, [TOKENS])?);
    let place = BufferType::Device(context.devices()[0]);
    graph.pin(x, place.clone())?;
    let mut net = Net { graph, place, x, positions };
    let (results, mut outputs) = (build(&mut net)?, Vec::new());
    let mut graph = net.graph;
    for result in results {
        let output =
            if graph.dtype(result)? == DType::F32 { result } else { graph.cast(result, DType::F32)? };
        graph.output(output)?;
        outputs.push(output);
    }

    let mut random = Random::new(3);
    let mut values =
        |shape: Shape| (0..shape.dims().iter().product()).map(|_: usize| random.normal()).collect::<Vec<_>>();
    let tensors = context.allocate(graph.tensors())?;
    tensors.iter().try_for_each(|tensor| tensor.write_values(&values(tensor.spec().shape)))?;
    let mut options = CompileOptions::default();
    options.fusion = fusion;
    let mut executable = context.compile(&graph, &tensors, &options)?;
    executable.set_input(x, &values(graph.shape(x)?))?;
    executable.set_input(positions, &[5, 0, 7])?;
    executable.run()?;
    let results =
        outputs.iter().map(|&output| executable.output::<f32>(output)).collect::<Result<Vec<_>>>()?;
    // One task copies the input to where it is pinned.
    Ok((executable.schedule().counts().tasks - 1, results.concat()))
}

#[test]
fn wide_fusions_happen_where_they_are_safe_and_agree_with_the_reference() {
    let body = OnRig::new(|_| {
        let (card, reference) = (Context::open("cuda:1").unwrap(), Context::open("ref").unwrap());
        for &(name, expected_tasks, build) in GRAPHS {
            let (tasks, got) = run(&card, build, true).unwrap();
            let (_, expected) = run(&reference, build, false).unwrap();
            let error: f32 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            assert!(error < 1e-4 * expected.iter().map(|b| b * b).sum::<f32>(), "{name}: {error}");
            assert_eq!(tasks, expected_tasks, "{name}");
        }
    });
    body.run("5060ti-3060", "", &[]).passed();
}
