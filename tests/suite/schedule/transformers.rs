//! Every split mode gives one device's answer, with the crossings that it promises.

use piebald::{CompileOptions, Context, DType, DeviceId, PlaceOptions, Role, Schedule, SplitMode, place};

use super::nmse;
use super::transformer::{SMALL, Transformer};
use crate::support::on_rig::OnRig;

const SPLITS: [SplitMode; 3] = [SplitMode::Layer, SplitMode::Row, SplitMode::Tensor];

/// Runs a placement, and the same weights, read back, on one `ref` device.
pub fn error_against_one_device(
    model: Transformer,
    context: &Context,
    options: &PlaceOptions,
    batch: usize,
) -> f64 {
    let (tensors, reference) = (model.load(context, options), Context::open("ref").unwrap());
    let baseline = reference.allocate(model.build(1).unwrap().graph.tensors()).unwrap();
    for (tensor, twin) in
        tensors.iter().zip(&baseline).filter(|(tensor, _)| tensor.spec().role != Role::State)
    {
        twin.write_values(&tensor.read_values::<f32>().unwrap()).unwrap();
    }
    let compile = CompileOptions::default();
    nmse(
        &model.logits(context, &tensors, &compile, batch, 2),
        &model.logits(&reference, &baseline, &compile, batch, 2),
    )
}

pub fn mixed(context: &Context, mode: SplitMode, shares: &[f64]) -> PlaceOptions {
    let mut options = PlaceOptions::new(mode, context.devices());
    options.shares = shares.to_vec();
    options.slice_types =
        [DType::Q6_K, DType::Q4_K, DType::Q8_0][..shares.len()].iter().copied().map(Some).collect();
    options
}

#[test]
fn all_modes_and_shares_agree_with_one_device() {
    let context = Context::open("ref,ref,ref").unwrap();
    let models = [
        SMALL,
        Transformer { joined: true, ..SMALL },
        Transformer { kv_heads: 2, neurons: 512, ..SMALL },
        Transformer { kv_heads: 1, ..SMALL },
        Transformer { joined: true, kv_heads: 6, ..SMALL },
    ];
    for (model, mode) in models.into_iter().flat_map(|model| SPLITS.map(|mode| (model, mode))) {
        for (main, shares) in
            [(0, [1.0, 1.0, 1.0]), (2, [38.0, 0.0, 27.0]), (0, [0.0, 1.0, 0.0]), (1, [1.0, 5.0, 2.0])]
        {
            let mut options = mixed(&context, mode, &shares);
            options.main = main;
            // A sum in another order can tip an f16 rounding in the cache.
            let error = error_against_one_device(model, &context, &options, 3);
            assert!(error < 1e-7, "{error:e} with {options:?}");
        }
    }
}

#[test]
fn all_modes_agree_on_cards_with_and_without_layers_on_the_cpu() {
    let body = OnRig::new(|_| {
        let context = Context::open("cuda:0,cuda:1").unwrap();
        for (mode, host_layers) in SPLITS.into_iter().flat_map(|mode| [(mode, 0), (mode, 1)]) {
            let mut options = mixed(&context, mode, &[38.0, 27.0]);
            options.host_layers = host_layers;
            let model = Transformer { layers: 2 + host_layers, joined: host_layers == 1, ..SMALL };
            // Twelve or more matmuls on quantised activations.
            let error = error_against_one_device(model, &context, &options, 9);
            assert!(error < 2e-3, "{error:e} with {options:?}");
        }
    });
    body.run("5060ti-3060", "", &[]).passed();
}

pub fn decode_schedule(model: Transformer, context: &Context, options: &PlaceOptions) -> Schedule {
    let graph = model.build(1).unwrap().graph;
    context.schedule(&graph, place(&graph, options).unwrap().tensors(), &CompileOptions::default()).unwrap()
}

#[test]
fn each_mode_crosses_as_often_as_it_promises() {
    let context = Context::open("cpu,cpu").unwrap();
    for joined in [false, true] {
        let model = Transformer { layers: 5, joined, ..SMALL };
        let counts = |mode| decode_schedule(model, &context, &mixed(&context, mode, &[38.0, 27.0])).counts();
        // The tied table is on the last device, so the embedding crosses too.
        assert_eq!(counts(SplitMode::Layer).peer_copies, 2);
        assert_eq!(counts(SplitMode::Row).peer_copies, 8 * model.layers + 3);
        assert_eq!(counts(SplitMode::Tensor).peer_copies, 4 * model.layers + 3);
        assert_eq!(counts(SplitMode::Tensor).split_tasks, 0);
        for mode in SPLITS {
            assert!(counts(mode).host_copies <= 3);
            // Nothing larger than a row of activations travels, so no weight does.
            assert!(counts(mode).peer_bytes <= counts(mode).peer_copies * 4 * model.neurons);
        }
    }
}

#[test]
fn a_device_with_no_share_gets_no_work() {
    let context = Context::open("cpu,cpu,cpu").unwrap();
    for mode in SPLITS {
        for shares in [[0.0, 1.0, 0.0], [1.0, 0.0, 1.0], [0.0, 2.0, 1.0]] {
            let schedule = decode_schedule(SMALL, &context, &mixed(&context, mode, &shares));
            for (device, share) in shares.into_iter().enumerate() {
                assert_eq!(
                    schedule.scratch_bytes(DeviceId(device)) > 0,
                    share > 0.0,
                    "{mode} {shares:?}\n{schedule}"
                );
            }
        }
    }
}

#[test]
fn scratch_does_not_grow_with_depth() {
    let context = Context::open("cpu,cpu").unwrap();
    for mode in SPLITS {
        let scratch = |layers| {
            let schedule = decode_schedule(
                Transformer { layers, ..SMALL },
                &context,
                &mixed(&context, mode, &[1.0, 1.0]),
            );
            schedule.scratch_bytes(DeviceId(0)) + schedule.scratch_bytes(DeviceId(1))
        };
        assert!(scratch(80) <= scratch(8) * 5 / 4, "{mode}: {} and {}", scratch(8), scratch(80));
    }
}

#[test]
fn large_gathers_travel_in_chunks_beside_the_matmul() {
    let body = OnRig::new(|_| {
        let context = Context::open("cuda:0,cuda:1").unwrap();
        let model = Transformer {
            layers: 1,
            width: 4096,
            heads: 2,
            kv_heads: 2,
            neurons: 64,
            vocabulary: 8,
            context: 140,
            joined: false,
            experts: 0,
        };
        let mut options = PlaceOptions::new(SplitMode::Row, context.devices());
        options.quant = Some(DType::Q8_0);
        let graph = model.build(130).unwrap().graph;
        let schedule =
            context.schedule(&graph, place(&graph, &options).unwrap().tensors(), &CompileOptions::default());
        let text = schedule.unwrap().to_string();
        // The results of the output and down matrices, in two chunks each.
        assert_eq!(
            text.lines().filter(|line| line.contains(" side ") && line.contains("transfer")).count(),
            4,
            "{text}"
        );
        assert!(error_against_one_device(model, &context, &options, 130) < 2e-3);
    });
    body.run("5060ti-3060", "", &[]).passed();
}
