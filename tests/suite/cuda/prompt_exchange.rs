//! A prompt's sums between cards: rounded to half the bytes, and hidden behind the work on other tokens.

use piebald::{BufferType, CompileOptions, Context, DType, Graph, Slice, Split, SplitAxis, TensorSpec};

use crate::plan::REFERENCE;
use crate::support::{
    Random,
    command::{THREE_CARDS, TWO_CARDS, simulated},
    on_rig::OnRig,
    scratch,
    tiny::Tiny,
};

/// Each card's share of a matrix's columns.
const COLUMNS: usize = 32;
const WIDTH: usize = 1028;
const TOKENS: usize = 35;

/// Each card's copy of `w · x`, where `w` is cut by columns.
fn sums(context: &Context, w: &[f32], x: &[f32], options: &CompileOptions) -> Vec<Vec<f32>> {
    let (cards, mut graph) = (context.devices(), Graph::new());
    let slices =
        cards.iter().map(|&card| Slice::new(card, card.0 * COLUMNS..(card.0 + 1) * COLUMNS, DType::F32));
    let split = BufferType::Split(Split::new(SplitAxis::Columns, slices).tensor_parallel());
    let len = cards.len() * COLUMNS;
    let matrix = graph.tensor(TensorSpec::new("w", DType::F32, [len, WIDTH]).with_buffer(split)).unwrap();
    let input = graph.input("x", DType::F32, [len, TOKENS]).unwrap();
    let sum = graph.mul_mat(matrix, input).unwrap();
    let copy_on = |card| {
        let copy = graph.scale(sum, 1.0, 0.0).unwrap();
        graph.pin(copy, BufferType::Device(card)).and_then(|()| graph.output(copy)).map(|()| copy).unwrap()
    };
    let copies: Vec<_> = cards.into_iter().map(copy_on).collect();

    let tensors = context.allocate(graph.tensors()).unwrap();
    tensors.get("w").unwrap().write_values(w).unwrap();
    let mut executable = context.compile(&graph, &tensors, options).unwrap();
    executable.set_input(input, x).unwrap();
    executable.run().unwrap();
    copies.into_iter().map(|copy| executable.output(copy).unwrap().to_vec()).collect()
}

#[test]
fn rounded_sums_of_any_size_keep_eleven_bits_and_are_the_same_on_every_card() {
    let body = OnRig::new(|_| {
        let (context, mut random) = (Context::open("auto").unwrap(), Random::new(1));
        let len = context.devices().len() * COLUMNS;
        // One value of each sum dwarfs the rest, as at a sequence's first position.
        let w: Vec<_> =
            (0..len * WIDTH).map(|at| random.normal() * if at / len == 7 { 1e4 } else { 1.0 }).collect();
        let sizes = [70_000.0, 1.0, 0.0, 1e-20, 1e32];
        let x: Vec<_> = (0..len * TOKENS).map(|at| random.normal() * sizes[at / len % sizes.len()]).collect();
        let [exact, rounded] = [true, false].map(|is_exact| {
            let mut options = CompileOptions::default();
            options.exact_exchange = is_exact;
            sums(&context, &w, &x, &options)
        });
        assert!(rounded.iter().all(|copy| *copy == rounded[0]) && rounded != exact);
        for (at, (ours, exact)) in rounded[0].iter().zip(&exact[0]).enumerate() {
            let (w, x) = (&w[at % WIDTH * len..][..len], &x[at / WIDTH * len..][..len]);
            let part = |(w, x): (&[f32], &[f32])| w.iter().zip(x).map(|(w, x)| w * x).sum::<f32>().abs();
            let parts: f32 = w.chunks(COLUMNS).zip(x.chunks(COLUMNS)).map(part).sum();
            assert!(
                ours.is_finite() && (ours - exact).abs() <= 1.01 * parts / 2048.0,
                "{ours} for {exact} at {at}"
            );
        }
    });
    body.run(THREE_CARDS, "", &[]).passed();
}

/// The least whose sums are worth halving.
fn wide(architecture: &'static str) -> Tiny {
    Tiny {
        width: 1024,
        feed_forward: 256,
        head_size: 32,
        context: 512,
        dtype: DType::Q8_0,
        ..Tiny::new(architecture)
    }
}

#[test]
fn half_the_bytes_cross_the_link_and_kernels_run_meanwhile() {
    let folder = scratch();
    let (model, rig) = (wide("llama").write(&folder), folder.path().join("rig.toml"));
    // With slower memory, so small a model's kernels outlast its copies, as a large one's do.
    std::fs::write(&rig, REFERENCE.replace("427.0", "15.0").replace("345.0", "12.0")).unwrap();
    let [plain, hidden] = ["--exact-exchange --no-overlap", ""].map(|flags| {
        let line = "run --raw -n 1 --split-mode tensor --tensor-split 1,1 --exchange kernel";
        simulated(&rig, line).words(flags).option("-p", "~".repeat(256)).model(&model).succeeds()
    });
    let bytes = hidden.count("/peer_bytes") as f64 / plain.count("/peer_bytes") as f64;
    assert!((0.5..0.505).contains(&bytes), "{bytes}");
    let [plain, hidden] = [plain, hidden].map(|run| {
        let copying = run.count("/peer_bytes") as f64 / 2.0 / 8e9;
        run.stats["devices"][1]["link_hidden_seconds"].as_f64().unwrap() / copying
    });
    assert!(plain < 0.05 && hidden > 0.8, "the slower card works during {plain} and {hidden} of its copies");
}

#[test]
fn halves_give_the_logits_of_a_whole_batch_in_any_stream_order() {
    let folder = scratch();
    for (rig, tiny, flags, tokens) in [
        (TWO_CARDS, wide("qwen35"), "", 260),
        (THREE_CARDS, Tiny { layers: 1, ..wide("qwen2") }, "--exact-exchange --no-fusion", 256),
    ] {
        let (model, tokens) = (tiny.write(&folder), tiny.tokens(tokens));
        let logits = |more, seed| {
            let command = simulated(rig, "logits --split-mode tensor").words(flags).words(more);
            command.env("CUDA_SIM_SEED", seed).model(&model).logits(&tokens)
        };
        let (whole, halved) = (logits("--no-overlap", "0"), logits("", "1"));
        assert!(halved == logits("", "2") && halved.mean_kl(&whole) < 1e-3, "{tiny:?}");
    }
}
