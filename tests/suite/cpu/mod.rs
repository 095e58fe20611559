//! The CPU backend against `ref`, at every SIMD level that this processor has.

mod attention;
mod elementwise;
mod experts;
#[cfg(target_arch = "x86_64")]
mod inlining;
mod matmul;
mod threads;

use piebald::{
    CompileOptions, Context, ContextOptions, DType, Executable, Graph, NodeId, Shape, SimdLevel, TensorSet,
    dtype,
};

use crate::support::Random;

/// A graph with values for its inputs.
struct Case {
    graph: Graph,
    inputs: Vec<(NodeId, Vec<u8>)>,
    random: Random,
}

impl Case {
    fn new() -> Self {
        Self { graph: Graph::new(), inputs: Vec::new(), random: Random::new(7) }
    }

    /// An input whose element number `i` is `value(i)`, converted to `dtype`.
    fn input(&mut self, dtype: DType, shape: impl Into<Shape>, value: impl FnMut(usize) -> f32) -> NodeId {
        let shape = shape.into();
        let values: Vec<f32> = (0..shape.elements()).map(value).collect();
        let node = self.graph.input(&format!("input {}", self.inputs.len()), dtype, shape).unwrap();
        self.inputs.push((node, encoded(dtype, &values, shape[0])));
        node
    }

    fn normal(&mut self, dtype: DType, shape: impl Into<Shape>) -> NodeId {
        let mut random = Random::new(self.random.below(1 << 30) as u64);
        self.input(dtype, shape, |_| random.normal())
    }

    fn compile(&self, context: &Context, output: NodeId) -> Executable {
        let mut graph = self.graph.clone();
        graph.output(output).unwrap();
        let mut executable =
            context.compile(&graph, &TensorSet::default(), &CompileOptions::default()).unwrap();
        for (node, bytes) in &self.inputs {
            executable.set_input_bytes(*node, bytes).unwrap();
        }
        executable
    }

    fn run(&self, context: &Context, output: NodeId) -> Vec<f32> {
        let mut executable = self.compile(context, output);
        executable.run().unwrap();
        executable.output(output).unwrap().to_vec()
    }

    /// Calls `compare` with each level's name, its result, and the reference's.
    fn each_level(&self, output: NodeId, compare: impl Fn(SimdLevel, &[f32], &[f32])) {
        let wanted = self.run(&Context::open("ref").unwrap(), output);
        for level in SimdLevel::available() {
            compare(level, &self.run(&cpu(2, Some(level)), output), &wanted);
        }
    }

    /// Every element must be close to the reference's at every level.
    fn check_each(&self, output: NodeId, relative: f32, absolute: f32, what: &str) {
        self.each_level(output, |level, got, wanted| {
            for (index, (got, wanted)) in got.iter().zip(wanted).enumerate() {
                let same = got == wanted || got.is_nan() && wanted.is_nan();
                let close = (got - wanted).abs() <= relative * wanted.abs() + absolute;
                assert!(same || close, "{what} on {level}, element {index}: {got:e} for {wanted:e}");
            }
        });
    }

    /// Every level's normalised mean squared error must be at most `limit`.
    fn check(&self, output: NodeId, limit: f64, what: &str) {
        self.each_level(output, |level, got, wanted| {
            let squares =
                |values: &mut dyn Iterator<Item = f32>| values.map(|x| f64::from(x).powi(2)).sum::<f64>();
            let error = squares(&mut got.iter().zip(wanted).map(|(got, wanted)| got - wanted));
            let error = error / squares(&mut wanted.iter().copied());
            assert!(error <= limit, "{what} on {level}: error {error:e}, above {limit:e}");
        });
    }
}

fn encoded(dtype: DType, values: &[f32], row_len: usize) -> Vec<u8> {
    let mut bytes = vec![0; values.len() / row_len * dtype.row_bytes(row_len).unwrap()];
    dtype::encode_or_imitate(dtype, values, row_len, &mut bytes).unwrap();
    bytes
}

fn options(threads: usize, level: Option<SimdLevel>) -> ContextOptions {
    let mut options = ContextOptions::default();
    (options.threads, options.simd) = (Some(threads), level);
    options
}

fn cpu(threads: usize, level: Option<SimdLevel>) -> Context {
    Context::open_with("cpu", &options(threads, level)).unwrap()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn the_best_level_is_the_default() {
    let (context, best) = (cpu(1, None), *SimdLevel::available().last().unwrap());
    let name = &context.info(context.host()).unwrap().name;
    assert!(name.ends_with(&format!("({best})")), "{name}");
}

#[test]
fn a_wrong_level_or_thread_count_is_refused_with_the_choices() {
    let absent = if cfg!(target_arch = "aarch64") { SimdLevel::Avx2 } else { SimdLevel::Neon };
    let refusal =
        |threads, level| Context::open_with("cpu", &options(threads, level)).unwrap_err().to_string();
    assert!(refusal(1, Some(absent)).contains(&format!("lacks {absent}; it has portable")));
    assert!(refusal(0, None).contains("from 1 to 1024, not 0"));
    assert!(refusal(usize::MAX, None).contains("from 1 to 1024"));
    assert_eq!(" AVX-VNNI ".parse::<SimdLevel>().unwrap(), SimdLevel::AvxVnni);
    assert_eq!("avx512-bw".parse::<SimdLevel>().unwrap(), SimdLevel::Avx512Bw);
    assert!("sse".parse::<SimdLevel>().unwrap_err().to_string().contains("portable, avx2, avx-vnni"));
}
