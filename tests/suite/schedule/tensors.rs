//! Writing and reading stored tensors in every buffer type.

use piebald::{
    BufferType, CompileOptions, Context, DType, DeviceId, Graph, MappedBytes, Slice, Split, SplitAxis,
    Tensor, TensorSet, TensorSpec, WriteOptions, dtype,
};

use super::refused;
use crate::support::{Random, on_rig::OnRig, scratch};

fn gaussian(len: usize) -> Vec<f32> {
    let mut random = Random::new(len as u64);
    (0..len).map(|_| random.normal()).collect()
}

fn encoded(dtype: DType, values: &[f32], row_len: usize) -> Vec<u8> {
    let mut bytes = vec![0; values.len() / row_len * dtype.row_bytes(row_len).unwrap()];
    dtype::encode(dtype, values, row_len, None, &mut bytes).unwrap();
    bytes
}

fn halves(context: &Context, shape: [usize; 3], axis: SplitAxis, cut: usize, types: [DType; 2]) -> Tensor {
    let slices = [
        Slice::new(DeviceId(0), 0..cut, types[0]),
        Slice::new(DeviceId(1), cut..shape[axis.index()], types[1]),
    ];
    let spec =
        TensorSpec::new("w", DType::F32, shape).with_buffer(BufferType::Split(Split::new(axis, slices)));
    context.allocate(&[spec]).unwrap().get("w").unwrap().clone()
}

fn slices_hold_their_own_part_in_their_own_type(context: &Context) {
    let values = gaussian(768 * 5 * 2);
    for &dtype in
        DType::ALL.iter().filter(|dtype| !dtype.is_integer() && !dtype.is_fp8() && dtype.has_quantizer())
    {
        for (axis, cut) in [(SplitAxis::Rows, 2), (SplitAxis::Columns, 256)] {
            let tensor = halves(context, [768, 5, 2], axis, cut, [DType::F32, dtype]);
            tensor.write_values(&values).unwrap();
            let is_second = |at: usize| [at % 768, at / 768 % 5][axis.index()] >= cut;
            let second = |all: &[f32]| {
                (0..all.len()).filter(|&at| is_second(at)).map(|at| all[at]).collect::<Vec<_>>()
            };
            let row_len = tensor.parts()[1].shape[0];
            let bytes = encoded(dtype, &second(&values), row_len);
            assert!(tensor.read_part(1).unwrap() == bytes, "{dtype} by {axis:?}");
            assert!((bytes.len()..=bytes.len() + 15 * 10).contains(&tensor.parts()[1].bytes()), "{dtype}");

            let (logical, mut decoded) = (tensor.read_values::<f32>().unwrap(), second(&values));
            dtype::decode(dtype, &bytes, row_len, &mut decoded).unwrap();
            assert!(
                second(&logical) == decoded
                    && (0..values.len()).all(|at| is_second(at) || logical[at] == values[at])
            );
        }
    }
}

#[test]
fn slices_hold_their_own_part_on_the_cpu() {
    slices_hold_their_own_part_in_their_own_type(&Context::open("cpu,cpu").unwrap());
}

#[test]
fn slices_hold_their_own_part_on_cards() {
    let body = OnRig::new(|_| {
        slices_hold_their_own_part_in_their_own_type(&Context::open("cuda:0,cuda:1").unwrap())
    });
    body.run("5060ti-3060", "", &[]).passed();
}

#[test]
fn equal_types_are_copied_not_converted() {
    let (context, bytes) = (Context::open("cpu,cpu").unwrap(), encoded(DType::Q4_K, &gaussian(512 * 6), 512));
    for (axis, cut) in [(SplitAxis::Rows, 1), (SplitAxis::Columns, 256)] {
        let tensor = halves(&context, [512, 6, 1], axis, cut, [DType::Q4_K; 2]);
        tensor.write(DType::Q4_K, &bytes).unwrap();
        assert!(tensor.read(DType::Q4_K).unwrap() == bytes);
    }
}

#[test]
fn rows_and_columns_can_be_reordered_on_the_way_in() {
    let tensor = halves(
        &Context::open("cpu,cpu").unwrap(),
        [3, 2, 1],
        SplitAxis::Columns,
        1,
        [DType::F32, DType::F16],
    );
    let source = bytemuck::cast_slice(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let mut options = WriteOptions::default();
    options.row_order = Some(&[1, 0]);
    options.column_order = Some(&[2, 0, 1]);
    tensor.write_with(DType::F32, source, options).unwrap();
    assert_eq!(tensor.read_values::<f32>().unwrap(), [6.0, 4.0, 5.0, 3.0, 1.0, 2.0]);
    options.row_order = Some(&[1, 1]);
    refused(tensor.write_with(DType::F32, source, options), &["each of 0..2 once"]);
    refused(tensor.write_values(&[1.0f32]), &["24 bytes of f32, not 4"]);
}

#[test]
fn a_mapped_tensor_is_read_only_and_computes_what_its_copy_does() {
    let (folder, bytes) = (scratch(), encoded(DType::Q8_0, &gaussian(64 * 9), 64));
    std::fs::write(folder.path().join("w"), [&[0; 3], &bytes[..]].concat()).unwrap();
    let file = MappedBytes::open(folder.path().join("w")).unwrap();
    let (context, spec) = (Context::open("cpu").unwrap(), TensorSpec::new("w", DType::Q8_0, [64, 9]));
    refused(context.map(spec.clone(), file.clone()), &["takes 612 bytes, not 615"]);
    refused(
        context.map(TensorSpec::new("f", DType::F32, [4]), file.window(3, 16).unwrap()),
        &["aligned to 4"],
    );

    let mut mapped = TensorSet::default();
    mapped.insert(context.map(spec.clone(), file.window(3, bytes.len()).unwrap()).unwrap()).unwrap();
    drop(file);
    refused(mapped.get("w").unwrap().write(DType::Q8_0, &bytes), &["read-only"]);
    assert!(mapped.get("w").unwrap().read(DType::Q8_0).unwrap() == bytes);
    let copied = context.allocate(std::slice::from_ref(&spec)).unwrap();
    copied.get("w").unwrap().write(DType::Q8_0, &bytes).unwrap();

    let mut g = Graph::new();
    let (w, x) = (g.tensor(spec).unwrap(), g.input("x", DType::F32, [64, 3]).unwrap());
    let y = g.mul_mat(w, x).unwrap();
    g.output(y).unwrap();
    let [from_map, from_copy] = [mapped, copied].map(|tensors| {
        let mut executable = context.compile(&g, &tensors, &CompileOptions::default()).unwrap();
        executable.set_input(x, &gaussian(64 * 3)).unwrap();
        executable.run().unwrap();
        executable.output::<f32>(y).unwrap().to_vec()
    });
    assert!(from_map == from_copy && from_map.iter().all(|&value| value != 0.0));
}

#[test]
fn a_type_without_a_quantiser_is_cut_by_blocks_and_never_written() {
    let (context, dtype) = (Context::open("cpu,cpu").unwrap(), DType::IQ3_S);
    let mut bytes = vec![0; 12 * dtype.block_bytes()];
    dtype::encode_or_imitate(dtype, &gaussian(768 * 4), 768, &mut bytes).unwrap();
    for (axis, cut) in [(SplitAxis::Rows, 1), (SplitAxis::Columns, 256)] {
        let tensor = halves(&context, [768, 4, 1], axis, cut, [dtype; 2]);
        tensor.write(dtype, &bytes).unwrap();
        assert!(tensor.read(dtype).unwrap() == bytes, "{axis:?}");
        let refusal = tensor.write_values(&gaussian(768 * 4)).unwrap_err().to_string();
        assert!(refusal.contains("iq3_s has no quantiser"), "{refusal}");
    }

    let is_mixed = |first| {
        let down = halves(&context, [768, 4, 1], SplitAxis::Columns, 256, [first, DType::Q4_K]);
        piebald::plan::NeuronGroup::is_mixed(down.spec())
    };
    assert!(is_mixed(DType::Q3_K) && !is_mixed(dtype), "reordering neurons would take new blocks");

    let table = TensorSpec::new("table", dtype, [256, 4]).with_role(piebald::Role::State);
    let tensors = context.allocate(std::slice::from_ref(&table)).unwrap();
    for is_cast in [true, false] {
        let mut graph = Graph::new();
        let (x, at) =
            (graph.input("x", DType::F32, [256]).unwrap(), graph.input("at", DType::I32, [1]).unwrap());
        let rows = graph.tensor(table.clone()).unwrap();
        let written = if is_cast { graph.cast(x, dtype) } else { graph.set_rows(rows, x, at) };
        graph.output(written.unwrap()).unwrap();
        let refusal =
            context.compile(&graph, &tensors, &CompileOptions::default()).err().unwrap().to_string();
        assert!(refusal.contains("iq3_s has no quantiser"), "{refusal}");
    }
}
