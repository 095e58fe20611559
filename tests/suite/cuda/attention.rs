//! What attention costs at long contexts, counted on the simulator.

use piebald::{
    AttentionOptions, BufferType, CompileOptions, Context, DType, Graph, Result, Role, TensorSpec, dtype,
};
use serde_json::Value;

use crate::support::{Random, command::TWO_CARDS, on_rig::OnRig};

/// A causal pass whose queries are the last of the keys.
#[derive(Clone, Copy, Debug)]
struct Pass {
    cache: DType,
    len: usize,
    /// Query heads and KV heads.
    heads: [usize; 2],
    queries: usize,
    keys: usize,
}

impl Pass {
    fn row_bytes(self) -> usize {
        self.cache.row_bytes(self.len * self.heads[1]).unwrap()
    }

    /// The keys are random. Every key has the same values, so those are the result, whatever the weights.
    fn run(self) -> Result<()> {
        let Self { cache, len, heads: [heads, kv_heads], queries, keys } = self;
        let context = Context::open("cuda:0")?;
        let mut graph = Graph::new();
        let q = graph.input("q", DType::F32, [len, queries, heads])?;
        let positions = graph.input("positions", DType::I32, [queries])?;
        let [k, v] = ["keys", "values"].map(|name| {
            let spec = TensorSpec::new(name, cache, [len, kv_heads, keys]).with_role(Role::State);
            let rows = graph.tensor(spec.with_buffer(BufferType::Device(context.devices()[0])))?;
            graph.permute(rows, [0, 2, 1, 3])
        });
        let out = graph.attention(q, k?, v?, AttentionOptions::causal(positions))?;
        graph.output(out)?;

        let mut random = Random::new(1);
        let mut normal = |count| (0..count).map(|_| random.normal()).collect::<Vec<_>>();
        let tensors = context.allocate(graph.tensors())?;
        let (width, mut bytes) = (len * kv_heads, Vec::new());
        for (tensor, distinct_rows) in tensors.iter().zip([512, 1]) {
            bytes.resize(distinct_rows * self.row_bytes(), 0);
            dtype::encode(cache, &normal(distinct_rows * width), width, None, &mut bytes)?;
            tensor.write(cache, &bytes.repeat(keys / distinct_rows))?;
        }
        let mut values = vec![0.0; width];
        dtype::decode(cache, &bytes, width, &mut values)?;

        let mut executable = context.compile(&graph, &tensors, &CompileOptions::default())?;
        executable.set_input(q, &normal(len * queries * heads))?;
        executable.set_input(positions, &((keys - queries) as i32..keys as i32).collect::<Vec<_>>())?;
        executable.run()?;
        for (row, found) in executable.output::<f32>(out)?.chunks(len).enumerate() {
            let wanted = &values[row % heads / (heads / kv_heads) * len..];
            assert!(found.iter().zip(wanted).all(|(a, b)| (a - b).abs() <= 2e-3 * b.abs()), "row {row}");
        }
        Ok(())
    }
}

/// The card's counters after each pass, which has a process to itself.
fn counters(passes: &[Pass]) -> Vec<Value> {
    let body = OnRig::new(|index| passes[index.parse::<usize>().unwrap()].run().unwrap());
    let run = |index: usize| body.run(TWO_CARDS, &index.to_string(), &[]).passed()["devices"][0].take();
    (0..passes.len()).map(run).collect()
}

#[test]
fn decoding_at_32k_reads_little_more_than_the_cache() {
    let mut passes = Vec::new();
    for cache in [DType::F16, DType::Q8_0, DType::Q4_0] {
        for (len, heads) in [(128, [8, 2]), (256, [12, 2])] {
            passes.push(Pass { cache, len, heads, queries: 1, keys: 32768 });
        }
    }
    // Half of the 27B `qwen35`'s heads, verifying three drafts.
    passes.push(Pass { cache: DType::F16, len: 256, heads: [12, 2], queries: 4, keys: 32768 });
    for (pass, card) in passes.iter().zip(counters(&passes)) {
        let share = card["global_bytes_read"].as_f64().unwrap() / (2 * pass.keys * pass.row_bytes()) as f64;
        println!("{pass:?} reads {share:.3} times its cache");
        assert!((1.0..=1.05).contains(&share), "{pass:?} reads {share} times its cache");
    }
}

#[test]
fn prefill_takes_at_most_half_the_instructions_of_the_first_release() {
    // Each count is of the kernel of commit aa25c51, which had no q4_0 cache, on the same pass and card.
    let (passes, counts): (Vec<_>, Vec<u64>) = [
        (DType::F16, 128, [8, 2], 13_860_340),
        (DType::Q8_0, 128, [8, 2], 21_670_536),
        (DType::F16, 256, [6, 1], 24_499_688),
        (DType::Q8_0, 256, [6, 1], 39_619_564),
    ]
    .into_iter()
    .map(|(cache, len, heads, count)| (Pass { cache, len, heads, queries: 512, keys: 2048 }, count))
    .unzip();
    for ((pass, before), card) in passes.iter().zip(counts).zip(counters(&passes)) {
        let kernel = &card["by_kernel"][format!("attention_prefill_{}", pass.len)];
        let now = kernel["warp_instructions"].as_u64().unwrap();
        println!("{pass:?} takes {now} warp instructions");
        assert!(2 * now <= before, "{pass:?} takes {now} warp instructions, against {before}");
    }
}

#[test]
fn one_key_too_large_for_f16_is_not_taken_for_a_hidden_one() {
    let attend = |cache: DType, peak: f32| -> Result<Vec<f32>> {
        let (context, mut graph) = (Context::open("cuda:0")?, Graph::new());
        let q = graph.input("q", DType::F32, [64])?;
        let spec = TensorSpec::new("cache", cache, [64, 8]).with_role(Role::State);
        let rows = graph.tensor(spec.with_buffer(BufferType::Device(context.devices()[0])))?;
        let values = graph.narrow(rows, 1, 4..8)?;
        let keys = graph.narrow(rows, 1, 0..4)?;
        let out = graph.attention(q, keys, values, AttentionOptions::default())?;
        graph.output(out)?;
        let tensors = context.allocate(graph.tensors())?;
        let stored: Vec<_> = (0..64 * 8).map(|at| if at == 70 { peak } else { 1.0 }).collect();
        tensors.get("cache")?.write_values(&stored)?;
        let mut executable = context.compile(&graph, &tensors, &CompileOptions::default())?;
        executable.set_input(q, &[-1.0_f32; 64])?;
        executable.run()?;
        Ok(executable.output(out)?.to_vec())
    };
    let body = OnRig::new(|_| {
        for cache in [DType::Q8_0, DType::Q4_0] {
            assert!(attend(cache, 5e4).unwrap().iter().all(|value| (value - 1.0).abs() < 0.01), "{cache}");
            assert!(attend(cache, 1e5).unwrap().iter().all(|value| value.is_nan()), "{cache}");
        }
    });
    body.run(TWO_CARDS, "", &[]).passed();
}
