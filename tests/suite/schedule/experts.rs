//! Mixtures of experts in every split mode, with and without experts in main memory.

use piebald::{
    BufferType, CompileOptions, Context, DType, DeviceId, Graph, PlaceOptions, Role, Slice, Split, SplitAxis,
    SplitMode, TensorSpec,
    io::{Snapshot, SnapshotWriter},
    place,
};

use super::refused;
use super::transformer::{SMALL, Transformer};
use super::transformers::{decode_schedule, error_against_one_device, mixed};
use crate::support::{on_rig::OnRig, scratch};

/// Two devices can cut these by neuron in any type.
const WIDE: Transformer = Transformer { experts: 6, neurons: 512, kv_heads: 2, ..SMALL };
const NARROW: Transformer = Transformer { neurons: 256, ..WIDE };

/// With no experts in main memory, with the first layer's, and with as many as a share of each layer's.
fn hostings(context: &Context, options: &PlaceOptions) -> [PlaceOptions; 3] {
    [(0, None), (1, None), (1, Some(context.host()))].map(|hosting| {
        let mut options = options.clone();
        (options.host_experts, options.expert_host) = hosting;
        options
    })
}

fn down_slices(model: Transformer, options: &PlaceOptions) -> Vec<Split> {
    let placement = place(&model.build(1).unwrap().graph, options).unwrap();
    let banks = placement.tensors().iter().filter(|spec| spec.name.ends_with("experts down"));
    let split = |spec: &TensorSpec| match &spec.buffer {
        Some(BufferType::Split(split)) => split.clone(),
        other => panic!("{other:?}"),
    };
    banks.map(split).collect()
}

#[test]
fn all_modes_agree_with_one_device_wherever_the_experts_are() {
    // The first device stands for the CPU.
    let context = Context::open("ref,ref,ref").unwrap();
    for model in [Transformer { neurons: 192, experts: 3, ..WIDE }, Transformer { neurons: 32, ..WIDE }] {
        for &mode in SplitMode::ALL {
            let mut options = PlaceOptions::new(mode, context.devices());
            (options.shares, options.main) = (vec![0.0, 38.0, 27.0], 2);
            options.slice_types = vec![None, Some(DType::Q8_0), Some(DType::Q4_0)];
            for options in hostings(&context, &options) {
                let error = error_against_one_device(model, &context, &options, 3);
                assert!(error < 1e-7, "{error:e} with {options:?}");
            }
        }
    }
}

#[test]
fn all_modes_agree_on_cards_in_short_prompts_and_in_those_that_upload() {
    let body = OnRig::new(|_| {
        let context = Context::open("cuda:0,cuda:1").unwrap();
        for (&mode, neurons) in
            SplitMode::ALL.iter().zip([32, 192, 32, 192]).chain([(&SplitMode::Tensor, 32)])
        {
            // With every expert chosen, no rounding can change the route.
            let model = Transformer { width: 64, neurons, experts: 2, ..WIDE };
            let mut options = PlaceOptions::new(mode, context.devices());
            (options.shares, options.quant) = (vec![38.0, 27.0], Some(DType::Q4_0));
            options.slice_types = vec![Some(DType::Q8_0), None];
            for (options, batch) in hostings(&context, &options).iter().zip([4, 15, 15]) {
                let error = error_against_one_device(model, &context, options, batch);
                assert!(error < 2e-3, "{error:e} with {options:?}");
            }
        }
    });
    body.run("5060ti-3060", "", &[]).passed();
}

#[test]
fn experts_are_cut_by_neuron_or_else_dealt_out_and_a_layer_has_two_exchanges() {
    let context = Context::open("cpu,cpu").unwrap();
    let options = mixed(&context, SplitMode::Tensor, &[2.0, 1.0]);
    for (model, axis, len) in [(WIDE, SplitAxis::Columns, 512), (NARROW, SplitAxis::Matrices, 6)] {
        let model = Transformer { layers: 6, ..model };
        let splits = down_slices(model, &options);
        assert!(splits.iter().all(|split| split.axis() == axis));
        let held = |device, dtype| {
            let slices =
                splits.iter().flat_map(Split::slices).filter(|slice| slice.device == DeviceId(device));
            slices
                .inspect(|slice| assert_eq!(slice.dtype, dtype))
                .map(|slice| slice.range.len())
                .sum::<usize>()
        };
        assert_eq!([held(0, DType::Q6_K), held(1, DType::Q4_K)], [4 * len, 2 * len]);

        let schedule = decode_schedule(model, &context, &options);
        assert!(schedule.counts().peer_copies <= 4 * model.layers + 3, "{schedule}");
        assert_eq!(schedule.counts().split_tasks, 0);
    }
}

#[test]
fn in_layer_mode_a_layer_without_its_experts_counts_for_less() {
    let context = Context::open("cpu,cpu").unwrap();
    let mut options = PlaceOptions::new(SplitMode::Layer, context.devices());
    options.host_experts = 4;
    let placement =
        place(&Transformer { layers: 8, experts: 32, ..WIDE }.build(1).unwrap().graph, &options).unwrap();
    let [first, second] = [0, 1].map(|device| placement.loads()[device].share);
    assert!((first / second - 1.0).abs() < 0.2, "{first} against {second}");
    assert_eq!(
        placement.warnings(),
        ["the experts of the first 4 layers are in main memory, and run on the CPU"]
    );
}

#[test]
fn the_cards_have_their_experts_queued_before_the_cpu_starts_on_its_share() {
    let body = OnRig::new(|_| {
        let context = Context::open("cuda:0,cuda:1").unwrap();
        let model = Transformer { neurons: 1536, ..WIDE };
        for mode in [SplitMode::None, SplitMode::Layer, SplitMode::Tensor] {
            let [.., shared] = hostings(&context, &mixed(&context, mode, &[1.0, 1.0]));
            let schedule = decode_schedule(model, &context, &shared).to_string();
            for layer in 0..model.layers {
                let steps = |name| {
                    let name = format!("{layer}.experts {name} ");
                    schedule.lines().enumerate().filter(move |(_, line)| line.contains(&name))
                };
                let cpu_starts = steps("gate").find(|(_, line)| line.contains(" cpu ")).unwrap().0;
                let cards_end = steps("down").filter(|(_, line)| line.contains(" cuda:")).last().unwrap().0;
                assert!(cards_end < cpu_starts, "{schedule}");
            }
        }
    });
    body.run("5060ti-3060", "", &[]).passed();
}

#[test]
fn a_long_prompt_uploads_experts_beside_the_kernels_through_one_layers_room() {
    let body = OnRig::new(|_| {
        let context = Context::open("cuda:0").unwrap();
        let model = Transformer { layers: 5, experts: 16, context: 128, ..WIDE };
        let mut options = PlaceOptions::new(SplitMode::None, context.devices());
        (options.quant, options.host_experts) = (Some(DType::Q4_K), model.layers);
        let schedule = |batch, is_allowed| {
            let (graph, mut compile) = (model.build(batch).unwrap().graph, CompileOptions::default());
            compile.upload_experts = is_allowed;
            context.schedule(&graph, place(&graph, &options).unwrap().tensors(), &compile).unwrap()
        };
        // 4.5 bits a weight pay from 13.5 tokens for each expert, and a token chooses an eighth of them.
        let (long, kept) = (schedule(109, true), schedule(109, false));
        assert_eq!(long.counts_on(context.host()).tasks, 0);
        for on_the_cpu in [&kept, &schedule(108, true)] {
            assert_eq!(on_the_cpu.counts_on(context.host()).tasks, 2 * model.layers);
        }
        let layer_bytes = 3 * model.experts * model.neurons * DType::Q4_K.row_bytes(model.width).unwrap();
        let bias_bytes = 4 * model.experts * (2 * model.neurons + model.width);
        assert_eq!(long.counts().peer_bytes, model.layers * (layer_bytes + bias_bytes));
        assert!(long.scratch_bytes(DeviceId(0)) < kept.scratch_bytes(DeviceId(0)) + 3 * layer_bytes / 2);

        // The second layer's gate waits for nothing later than the first layer's.
        let text = long.to_string();
        let lines: Vec<_> = text.lines().filter(|line| !line.contains("region")).collect();
        let upload = lines.iter().position(|line| line.contains("transfer(1.experts gate ")).unwrap();
        assert!(lines[upload].contains("cuda:0 side"), "{text}");
        let (_, event) = lines[upload - 1].split_once("wait ").unwrap();
        let record = lines.iter().position(|line| line.ends_with(&format!("record {event}"))).unwrap();
        assert!(record < lines.iter().position(|line| line.contains("mix_experts")).unwrap(), "{text}");
    });
    body.run("5060ti-3060", "", &[]).passed();
}

#[test]
fn a_tensor_cut_between_its_matrices_is_a_weight_that_can_be_read_and_saved() {
    let context = Context::open("cpu,cpu").unwrap();
    let slices = [Slice::new(DeviceId(1), 0..2, DType::F16), Slice::new(DeviceId(0), 2..3, DType::F32)];
    let buffer = BufferType::Split(Split::new(SplitAxis::Matrices, slices));
    let spec = TensorSpec::new("bank", DType::F32, [4, 2, 3]).with_buffer(buffer.clone());
    let tensors = context.allocate(std::slice::from_ref(&spec)).unwrap();
    let (bank, values) = (tensors.get("bank").unwrap(), (0..24).map(|at| at as f32).collect::<Vec<_>>());
    bank.write_values(&values).unwrap();
    assert_eq!(bank.read_values::<f32>().unwrap(), values);
    assert_eq!(bytemuck::cast_slice::<_, f32>(&bank.read_part(1).unwrap()), &values[16..]);

    let folder = scratch();
    let path = folder.path().join("bank.safetensors");
    SnapshotWriter::new("a model").add(bank).save(&path).unwrap();
    let snapshot = Snapshot::open(&path, "a model").unwrap();
    let restored = context.allocate(&[snapshot.spec("bank").unwrap()]).unwrap();
    snapshot.restore(&restored).unwrap();
    assert_eq!(restored.get("bank").unwrap().spec().buffer.as_ref(), Some(&buffer));
    assert_eq!(restored.get("bank").unwrap().read_values::<f32>().unwrap(), values);

    refused(
        context.allocate(&[spec.with_role(Role::State)]),
        &["only a weight can be cut between its matrices"],
    );
    let deep = TensorSpec::new("deep", DType::F32, [4, 2, 3, 2]).with_buffer(buffer);
    refused(Graph::new().tensor(deep), &["needs three axes"]);
}
