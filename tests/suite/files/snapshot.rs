//! Snapshots through the library.

use std::{fs, os::unix::process::ExitStatusExt, path::Path};

use piebald::{
    BufferType, Context, DType, DeviceId, Element, MappedBytes, Role, Slice, Split, SplitAxis, Tensor,
    TensorSet, TensorSpec,
    io::{Snapshot, SnapshotWriter},
};
use safetensors::{Dtype, SafeTensors};

use super::{
    Scratch, assert_child_passed, assert_refused, child_folder, damage::count_accepted, fixture,
    rerun_in_child, within_100_mb,
};
use crate::support::Random;

const MODEL: &str = "a model";

fn split(axis: SplitAxis, cut: usize, len: usize, types: [DType; 2]) -> BufferType {
    BufferType::Split(Split::new(
        axis,
        [Slice::new(DeviceId(0), 0..cut, types[0]), Slice::new(DeviceId(1), cut..len, types[1])],
    ))
}

fn state(name: &str, dtype: DType, shape: [usize; 3]) -> TensorSpec {
    TensorSpec::new(name, dtype, shape).with_role(Role::State)
}

fn zeros(specs: &[TensorSpec]) -> TensorSet {
    Context::open("cpu,cpu").unwrap().allocate(specs).unwrap()
}

fn random(specs: &[TensorSpec]) -> TensorSet {
    let (tensors, mut random) = (zeros(specs), Random::new(7));
    for tensor in &tensors {
        let values: Vec<f32> = (0..tensor.spec().shape.elements()).map(|_| 20.0 * random.normal()).collect();
        tensor.write_values(&values).unwrap();
    }
    tensors
}

fn save(tensors: &TensorSet, path: &Path) -> Snapshot {
    let mut writer = SnapshotWriter::new(MODEL);
    for tensor in tensors {
        writer.add(tensor);
    }
    writer.save(path).unwrap();
    Snapshot::open(path, MODEL).unwrap()
}

fn parts(tensor: &Tensor) -> Vec<Vec<u8>> {
    (0..tensor.parts().len()).map(|index| tensor.read_part(index).unwrap()).collect()
}

fn floats(tensors: &TensorSet, name: &str) -> Vec<f32> {
    tensors.get(name).unwrap().read_values().unwrap()
}

#[test]
fn every_type_and_buffer_type_comes_back_byte_for_byte() {
    use SplitAxis::{Columns, Rows};
    let mut specs: Vec<_> = DType::ALL
        .iter()
        .filter(|dtype| dtype.has_quantizer())
        .map(|&dtype| state(dtype.name(), dtype, [256, 3, 2]))
        .collect();
    let buffers = [
        BufferType::Host,
        BufferType::Device(DeviceId(1)),
        BufferType::Mirrored(vec![DeviceId(0), DeviceId(1)]),
        split(Rows, 2, 5, [DType::Q6_K, DType::Q4_K]),
        split(Rows, 2, 5, [DType::Q8_0; 2]),
        split(Columns, 256, 512, [DType::FP8_UE8M0, DType::Q4_K]),
        split(Columns, 100, 512, [DType::FP8; 2]),
        split(Columns, 100, 512, [DType::F16; 2]),
    ];
    let placed = |(index, buffer)| {
        TensorSpec::new(format!("placed {index}"), DType::F16, [512, 5]).with_buffer(buffer)
    };
    specs.extend(buffers.into_iter().enumerate().map(placed));

    let (scratch, saved) = (Scratch::new(), random(&specs));
    let snapshot = save(&saved, &scratch.path("state"));
    assert_eq!(snapshot.names().len(), specs.len());
    for spec in specs.iter().filter(|spec| matches!(spec.buffer, Some(BufferType::Split(_)))) {
        assert_eq!(snapshot.spec(&spec.name).unwrap(), *spec);
    }
    let restored = zeros(&specs);
    snapshot.restore(&restored).unwrap();
    for (saved, restored) in saved.iter().zip(&restored) {
        assert!(parts(saved) == parts(restored), "{saved:?}");
    }

    let bytes = fs::read(scratch.path("state")).unwrap();
    let container = SafeTensors::deserialize(&bytes).unwrap();
    let view = container.tensor("bf16").unwrap();
    assert_eq!((view.dtype(), view.shape()), (Dtype::BF16, &[2, 3, 256][..]));
    assert_eq!(view.data(), parts(saved.get("bf16").unwrap())[0]);
}

#[test]
fn a_mapped_tensor_can_be_saved_but_not_restored() {
    let scratch = Scratch::new();
    let bytes = MappedBytes::open(scratch.write("weights", bytemuck::cast_slice(&[1f32, 2.0]))).unwrap();
    let mapped = Context::open("cpu").unwrap().map(TensorSpec::new("w", DType::F32, [2]), bytes).unwrap();
    SnapshotWriter::new(MODEL).add(&mapped).save(scratch.path("state")).unwrap();
    let snapshot = Snapshot::open(scratch.path("state"), MODEL).unwrap();
    assert_eq!(snapshot.values::<f32>("w").unwrap(), [1.0, 2.0]);
    assert_refused(snapshot.restore([&mapped]), &["\"w\"", "read-only"]);
}

#[test]
fn a_split_comes_back_on_one_device_or_cut_another_way() {
    let spec = |dtype, buffer| [state("t", dtype, [64, 6, 2]).with_buffer(buffer)];
    let (scratch, one) = (Scratch::new(), BufferType::Device(DeviceId(0)));
    let by_head = split(SplitAxis::Columns, 32, 64, [DType::Q8_0; 2]);
    let saved = random(&spec(DType::Q8_0, by_head));
    let snapshot = save(&saved, &scratch.path("state"));
    for buffer in [one.clone(), split(SplitAxis::Rows, 1, 6, [DType::Q8_0; 2])] {
        let restored = zeros(&spec(DType::Q8_0, buffer));
        snapshot.restore(&restored).unwrap();
        assert_eq!(floats(&restored, "t"), floats(&saved, "t"));
    }

    for (axis, cut, len) in [(SplitAxis::Columns, 32, 64), (SplitAxis::Rows, 2, 6)] {
        let saved = random(&spec(DType::F16, split(axis, cut, len, [DType::Q8_0, DType::Q4_0])));
        let snapshot = save(&saved, &scratch.path("state"));
        let restored = zeros(&spec(DType::F32, one.clone()));
        snapshot.restore(&restored).unwrap();
        assert_eq!(floats(&restored, "t"), floats(&saved, "t"));
        assert_refused(snapshot.restore(&zeros(&spec(DType::F16, one.clone()))), &["in q8_0 and", "is f16"]);
    }
}

#[test]
fn first_rows_come_back_in_a_matrix_of_any_height() {
    let scratch = Scratch::new();
    let cache = |rows| random(&[state("cache", DType::F16, [4, rows, 1])]);
    let saved = cache(100);
    let save_rows = |rows| {
        SnapshotWriter::new(MODEL).add_rows(saved.get("cache").unwrap(), rows).save(scratch.path("state"))
    };
    assert_refused(save_rows(101), &["\"cache\"", "first rows"]);
    save_rows(3).unwrap();
    let snapshot = Snapshot::open(scratch.path("state"), MODEL).unwrap();
    for rows in [3, 200] {
        let restored = cache(rows);
        snapshot.restore(&restored).unwrap();
        let mut expected = floats(&saved, "cache")[..12].to_vec();
        expected.resize(4 * rows, 0.0);
        assert_eq!(floats(&restored, "cache"), expected);
    }
    assert_refused(snapshot.restore(&cache(2)), &["3 rows were saved", "only 2"]);
}

#[test]
fn nothing_is_installed_unless_everything_fits() {
    let scratch = Scratch::new();
    let first = state("first", DType::F32, [4, 1, 1]);
    let snapshot =
        save(&random(&[first.clone(), state("last", DType::F16, [4, 2, 1])]), &scratch.path("state"));
    let misfits = [
        (state("last", DType::F16, [4, 3, 1]), "shape"),
        (state("last", DType::BF16, [4, 2, 1]), "saved as f16, but the tensor is bf16"),
        (state("other", DType::F16, [4, 2, 1]), "no field \"other\""),
    ];
    for (misfit, words) in misfits {
        let live = zeros(&[first.clone(), misfit]);
        assert_refused(snapshot.restore(&live), &[words]);
        assert_eq!(floats(&live, "first"), [0.0; 4]);
    }
    assert_refused(
        Snapshot::open(scratch.path("state"), "its cousin"),
        &["another model", MODEL, "its cousin"],
    );
    assert_refused(Snapshot::open(fixture("values.gguf"), MODEL), &["not a snapshot"]);
    assert_refused(snapshot.values::<i32>("first"), &["saved as f32, not i32"]);
    let mut twice = SnapshotWriter::new(MODEL);
    assert_refused(twice.add_values("a", &[1]).add_values("a", &[2]).save(scratch.path("state")), &["taken"]);
}

/// Checks that `values` come back, and that each takes `size` bytes in the file.
#[track_caller]
fn assert_narrowed_to<T: Element + PartialEq + std::fmt::Debug>(values: &[T], size: usize) {
    let scratch = Scratch::new();
    let specs = [TensorSpec::new("named", T::DTYPE, [values.len()]).with_role(Role::State)];
    let (live, restored) = (zeros(&specs), zeros(&specs));
    let live = live.get("named").unwrap();
    live.write_values(values).unwrap();
    let mut writer = SnapshotWriter::new(MODEL);
    writer.add(live).add_values("other", values).save(scratch.path("plain")).unwrap();
    writer.narrow("named").unwrap().save(scratch.path("narrowed")).unwrap();
    assert_eq!(live.read_values::<T>().unwrap(), values);

    let snapshot = Snapshot::open(scratch.path("narrowed"), MODEL).unwrap();
    snapshot.restore(&restored).unwrap();
    assert_eq!(restored.get("named").unwrap().read_values::<T>().unwrap(), values);
    assert_eq!(snapshot.values::<T>("named").unwrap(), values);

    let (plain, narrowed) =
        (fs::read(scratch.path("plain")).unwrap(), fs::read(scratch.path("narrowed")).unwrap());
    let stored = |name| SafeTensors::deserialize(&narrowed).unwrap().tensor(name).unwrap().data().len();
    assert_eq!((stored("named"), stored("other")), (size * values.len(), size_of_val(values)));
    assert_eq!(version(&plain), "1");
    if size < size_of::<T>() { assert_eq!(version(&narrowed), "2") } else { assert_eq!(narrowed, plain) }
}

fn version(bytes: &[u8]) -> String {
    SafeTensors::read_metadata(bytes).unwrap().1.metadata().as_ref().unwrap()["version"].clone()
}

#[test]
fn narrowing_is_exact_and_touches_only_what_fits() {
    assert_narrowed_to::<i16>(&[0, 255, 7], 1);
    assert_narrowed_to::<i16>(&[0, 256], 2);
    assert_narrowed_to::<i16>(&[1, -1], 2);
    assert_narrowed_to::<i16>(&[], 2);
    assert_narrowed_to::<i32>(&[0, 255], 1);
    assert_narrowed_to::<i32>(&[0, 256, 65535], 2);
    assert_narrowed_to::<i32>(&[65536], 4);
    assert_narrowed_to::<i32>(&[-1], 4);
    assert_narrowed_to::<i64>(&[1], 8);
    assert_narrowed_to::<f32>(&[0.0], 4);

    let mut writer = SnapshotWriter::new(MODEL);
    assert_refused(
        writer.add_values("tokens", &[1]).narrow("token"),
        &["\"token\"", "the fields are tokens"],
    );
}

/// The contents of the fixtures, which `tools/fixtures/snapshots.py` writes from the documented format.
fn sample(narrowed: bool) -> (SnapshotWriter, TensorSet) {
    let mixed = split(SplitAxis::Rows, 1, 2, [DType::F32, DType::Q8_0]);
    let tensors = zeros(&[
        state("cache", DType::F16, [2, 8, 1]),
        state("mixed", DType::F32, [32, 2, 1]).with_buffer(mixed),
    ]);
    let (cache, mixed) = (tensors.get("cache").unwrap(), tensors.get("mixed").unwrap());
    cache.write_values(&(0..16).map(|at| if at < 6 { at as f32 } else { 0.0 }).collect::<Vec<_>>()).unwrap();
    mixed.write_values(&(0..64).map(|at| (127 - at % 32) as f32).collect::<Vec<_>>()).unwrap();
    let mut writer = SnapshotWriter::new(MODEL);
    writer.add_rows(cache, 3).add(mixed).add_values("tokens", &[0, 256, 65535]).set_property("note", "é");
    if narrowed {
        writer.narrow("tokens").unwrap();
    }
    (writer, tensors)
}

#[test]
fn the_fixture_of_each_version_opens_and_is_what_we_write() {
    let scratch = Scratch::new();
    for (name, narrowed) in [("snapshot_v1.safetensors", false), ("snapshot_v2.safetensors", true)] {
        let (writer, expected) = sample(narrowed);
        let snapshot = Snapshot::open(fixture(name), MODEL).unwrap();
        let restored = zeros(&["cache", "mixed"].map(|name| snapshot.spec(name).unwrap()));
        snapshot.restore(&restored).unwrap();
        assert!(restored.iter().map(parts).eq(expected.iter().map(parts)));
        assert_eq!(snapshot.values::<i32>("tokens").unwrap(), [0, 256, 65535]);
        assert_eq!(snapshot.property("note").unwrap(), "é");

        writer.save(scratch.path(name)).unwrap();
        assert_eq!(fs::read(scratch.path(name)).unwrap(), fs::read(fixture(name)).unwrap());
    }
}

/// Gives a snapshot the header checksum that a faulty or later writer would have given it.
fn resealed(mut bytes: Vec<u8>) -> Vec<u8> {
    let Ok((len, header)) = SafeTensors::read_metadata(&bytes) else { return bytes };
    let checksum = xxhash_rust::xxh3::xxh3_128(&bytes[..8 + len]).to_le_bytes();
    let start = header.info("__checksums__").map(|sums| 8 + len + sums.data_offsets.0);
    if let Some(place) = start.and_then(|start| bytes.get_mut(start..start + 16)) {
        place.copy_from_slice(&checksum);
    }
    bytes
}

#[test]
fn a_version_that_is_not_known_or_lacks_narrowing_is_refused() {
    let scratch = Scratch::new();
    let original = fs::read(fixture("snapshot_v2.safetensors")).unwrap();
    let at = original.windows(11).position(|window| window == br#""version":""#).unwrap() + 11;
    for (version, words) in [(b'3', "reads versions 1 to 2"), (b'1', "narrowed values in a plain snapshot")] {
        let mut bytes = original.clone();
        bytes[at] = version;
        assert_refused(Snapshot::open(scratch.write("state", resealed(bytes)), MODEL), &[words]);
    }
}

fn fixtures() -> [Vec<u8>; 2] {
    ["snapshot_v1.safetensors", "snapshot_v2.safetensors"].map(|name| fs::read(fixture(name)).unwrap())
}

#[test]
fn no_damaged_snapshot_is_accepted() {
    within_100_mb(|| {
        let open = |path: &Path| Snapshot::open(path, MODEL).map(drop);
        assert_eq!(count_accepted(&fixtures(), open), 0);

        let (scratch, [original, _]) = (Scratch::new(), fixtures());
        for at in 0..original.len() {
            let mut bytes = original.clone();
            bytes[at] ^= 1;
            assert!(open(&scratch.write("state", bytes)).is_err(), "byte {at}");
        }
    });
}

#[test]
fn a_wrong_header_with_a_right_checksum_is_restored_or_refused() {
    within_100_mb(|| {
        let scratch = Scratch::new();
        let whole = zeros(&[state("cache", DType::F16, [2, 8, 1]), state("mixed", DType::F32, [32, 2, 1])]);
        let (_, as_saved) = sample(false);
        let accepted = count_accepted(&fixtures(), |path| {
            let snapshot = Snapshot::open(scratch.write("state", resealed(fs::read(path).unwrap())), MODEL)?;
            snapshot.names().try_for_each(|name| snapshot.spec(name).map(drop))?;
            snapshot.values::<i32>("tokens")?;
            snapshot.restore(whole.iter().chain(&as_saved))
        });
        assert!(accepted > 0);
    });
}

/// Saves four megabytes over a small snapshot, in a process whose files may not pass one.
fn save_too_much(before: &str) -> Option<(Scratch, std::process::Output)> {
    if let Some(folder) = child_folder() {
        let outcome =
            SnapshotWriter::new(MODEL).add_values("new", &vec![1; 1 << 20]).save(folder.join("state"));
        assert_refused(outcome, &["state", "too large"]);
        return None;
    }
    let scratch = Scratch::new();
    SnapshotWriter::new(MODEL).add_values("old", &[7]).save(scratch.path("state")).unwrap();
    let output = rerun_in_child(&format!("{before} ulimit -f 1024"), scratch.root());
    assert_eq!(Snapshot::open(scratch.path("state"), MODEL).unwrap().values::<i32>("old").unwrap(), [7]);
    Some((scratch, output))
}

#[test]
fn running_out_of_room_leaves_the_previous_file_and_nothing_else() {
    let Some((scratch, output)) = save_too_much("trap '' XFSZ;") else { return };
    assert_child_passed(&output);
    assert_eq!(scratch.names(), ["state"]);
}

#[test]
fn a_kill_leaves_the_previous_file_and_the_next_save_tidies_up() {
    // The system kills the process at the moment that its file reaches the limit.
    let Some((scratch, output)) = save_too_much("") else { return };
    assert!(output.status.signal().is_some(), "{output:?}");
    assert_eq!(scratch.names().len(), 2);
    SnapshotWriter::new(MODEL).save(scratch.path("state")).unwrap();
    assert_eq!(scratch.names(), ["state"]);
}
