//! GGUF: files from an independent writer, hand-made faults, and our own writer.

use std::fs;

use piebald::{
    DType, MappedBytes,
    io::{Access, Format, GgufWriter, Metadata, TensorFile, TensorHeader, limits},
};

use super::{Scratch, assert_refused, fixture, pattern, within_100_mb};

/// A GGUF file put together field by field, so that it can be wrong.
#[derive(Clone)]
struct Raw(Vec<u8>);

impl Raw {
    fn new(tensors: u64, keys: u64) -> Self {
        Self(b"GGUF".to_vec()).u32(3).u64(tensors).u64(keys)
    }

    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn u32(self, value: u32) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u64(self, value: u64) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    fn text(self, text: &str) -> Self {
        self.u64(text.len() as u64).bytes(text.as_bytes())
    }

    fn number(self, key: &str, value: u32) -> Self {
        self.text(key).u32(4).u32(value)
    }

    fn tensor(self, name: &str, shape: &[u64], ggml_type: u32, offset: u64) -> Self {
        let named = self.text(name).u32(shape.len() as u32);
        shape.iter().fold(named, |raw, &size| raw.u64(size)).u32(ggml_type).u64(offset)
    }

    fn data(mut self, alignment: usize, data: &[u8]) -> Self {
        self.0.resize(self.0.len().next_multiple_of(alignment), 0);
        self.bytes(data)
    }
}

#[track_caller]
fn assert_odd_tensors(file: &TensorFile) {
    assert_eq!(file.format(), Format::Gguf);
    assert_eq!(file.tensors().len(), 3);
    for (index, row_len) in [3, 17, 5].into_iter().enumerate() {
        let tensor = file.tensor(&format!("t{index}")).unwrap();
        assert_eq!((tensor.dtype().unwrap(), tensor.shape()), (DType::F32, &[row_len, 3][..]));
        assert_eq!(*tensor.data().unwrap(), pattern(12 * row_len, index));
    }
}

fn open(name: &str) -> TensorFile {
    TensorFile::open(fixture(name), Access::Map).unwrap()
}

#[test]
fn a_window_is_checked_and_outlives_its_file() {
    let scratch = Scratch::new();
    let path = scratch.write("bytes", pattern(100, 0));
    for whole in [MappedBytes::open(&path).unwrap(), MappedBytes::read(&path).unwrap()] {
        let _ = fs::remove_file(&path);
        let window = whole.window(10, 20).unwrap();
        drop(whole);
        assert_eq!(*window.window(5, 15).unwrap(), pattern(100, 0)[15..30]);
        assert_refused(window.window(5, 16), &["16 bytes at offset 5", "20"]);
        assert_refused(window.window(usize::MAX, 2), &["doesn't fit"]);
    }
    assert_refused(MappedBytes::open(scratch.root()), &["folder"]);
}

#[test]
fn every_kind_of_value_is_read() {
    let file = open("values.gguf");
    let metadata = file.metadata();
    let signed =
        ["u8", "i8", "u16", "i16", "u32", "i32", "i64"].map(|key| metadata.required::<i64>(key).unwrap());
    assert_eq!(signed, [255, -128, 65535, -32768, u32::MAX.into(), i32::MIN.into(), i64::MIN]);
    assert_eq!(metadata.required::<u64>("u64").unwrap(), u64::MAX);
    assert_eq!(metadata.required::<f32>("f32").unwrap(), 0.25);
    assert_eq!(metadata.required::<f64>("f64").unwrap(), 0.1);
    assert!(metadata.required::<bool>("bool").unwrap());
    assert_eq!(metadata.required::<&str>("string").unwrap(), "grüß\n");
    assert_eq!(metadata.required::<Vec<&str>>("strings").unwrap(), ["a", "", "▁b"]);
    assert_eq!(metadata.required::<Vec<f32>>("floats").unwrap(), [0.5, -1.0]);
    assert_eq!(metadata.required::<Vec<Vec<u32>>>("nested").unwrap(), [vec![1, 2], vec![3]]);
    assert_eq!(metadata.optional::<u32>("absent").unwrap(), None);

    assert_refused(metadata.required::<u32>("absent"), &["values.gguf", "\"absent\" is missing"]);
    assert_refused(metadata.optional::<usize>("i8"), &["\"i8\"", "isn't negative", "-128"]);
    assert_refused(metadata.required::<Vec<f32>>("strings"), &["a number", "[string; 3]"]);
}

#[test]
fn any_alignment_and_access_gives_exact_bytes() {
    for name in ["values.gguf", "aligned_16.gguf", "aligned_64.gguf"] {
        for access in [Access::Map, Access::Read, Access::Stream] {
            assert_odd_tensors(&TensorFile::open(fixture(name), access).unwrap());
        }
    }
    let scratch = Scratch::new();
    let aligned = |alignment| Raw::new(1, 1).number("general.alignment", alignment).tensor("t", &[2], 0, 0);
    for alignment in [1, 24] {
        let file = scratch.open(aligned(alignment).data(alignment as usize, &pattern(8, 1)).0).unwrap();
        let data = file.tensors()[0].data().unwrap();
        assert_eq!(*data, pattern(8, 1));
        assert!(data.as_ptr().cast::<f32>().is_aligned());
    }
    assert_refused(scratch.open(aligned(0).data(32, &[0; 8]).0), &["general.alignment is 0"]);
}

#[test]
fn versions_2_and_3_are_read_in_little_endian_only() {
    let scratch = Scratch::new();
    let mut bytes = fs::read(fixture("values.gguf")).unwrap();
    bytes[4] = 2;
    assert_odd_tensors(&scratch.open(&bytes).unwrap());
    for version in [1, 4] {
        bytes[4] = version;
        assert_refused(scratch.open(&bytes), &[&format!("version {version}"), "2 and 3"]);
    }
    assert_refused(TensorFile::open(fixture("big_endian.gguf"), Access::Map), &["big-endian byte order"]);
}

#[test]
fn every_ggml_type_is_known_by_name_and_size() {
    let file = open("types.gguf");
    assert!(file.tensors().len() > 30);
    for tensor in file.tensors() {
        assert_eq!(tensor.type_name(), tensor.name());
        assert_eq!(tensor.byte_len(), file.metadata().required::<usize>(tensor.name()).unwrap());
        assert_eq!(tensor.dtype().ok().filter(|_| !tensor.is_converted()), tensor.name().parse().ok());
    }
    file.check_types(|_| true).unwrap();

    for (id, words) in
        [(31, "q4_0_4_4 in \"w\""), (43, "ggml_type_43 (f8_e4m3"), (140, "ggml_type_140 in \"w\"")]
    {
        let file =
            Scratch::new().open(Raw::new(1, 0).tensor("w", &[32], id, 0).data(32, &[0; 18]).0).unwrap();
        file.check_types(|_| false).unwrap();
        assert_refused(file.check_types(|_| true), &[words, "supported types are f32"]);
    }
}

#[test]
fn factors_that_do_not_suit_an_nvfp4_weight_are_refused() {
    let joined = |count: u64, factor: f32| {
        let raw = Raw::new(2, 0).tensor("w.weight", &[64, 1, 2], 40, 0).tensor("w.scale", &[count], 0, 96);
        let mut file =
            Scratch::new().open(raw.data(32, &[0; 96]).bytes(&factor.to_le_bytes().repeat(3)).0)?;
        file.join_nvfp4_scales()?;
        file.tensor("w.weight")?.data().map(drop)
    };
    joined(1, 2.0).unwrap();
    assert_refused(joined(3, 2.0), &["w.scale", "each of 2 matrices"]);
    assert_refused(joined(2, f32::NAN), &["w.scale", "NaN"]);
}

#[test]
fn any_shard_opens_the_whole_model() {
    let shard = |number| format!("sharded-0000{number}-of-00003.gguf");
    for number in 1..=3 {
        let file = open(&shard(number));
        assert_odd_tensors(&file);
        assert_eq!(file.metadata().required::<&str>("general.architecture").unwrap(), "test");
        assert_eq!(file.fingerprint().unwrap(), open("aligned_64.gguf").fingerprint().unwrap());
    }

    let scratch = Scratch::new();
    let copy = |from, to: &str| scratch.write(to, fs::read(fixture(&shard(from))).unwrap());
    let first = copy(1, &shard(1));
    copy(2, &shard(2));
    assert_refused(TensorFile::open(&first, Access::Map), &[&shard(3), "missing"]);
    copy(2, &shard(3));
    assert_refused(TensorFile::open(&first, Access::Map), &[&shard(3), "holds shard 2 of 3"]);
    copy(3, &shard(3));
    assert_odd_tensors(&TensorFile::open(scratch.root(), Access::Map).unwrap());
    assert_refused(TensorFile::open(copy(2, "renamed.gguf"), Access::Map), &["one of 3 shards"]);
    assert_refused(TensorFile::open(scratch.root(), Access::Map), &["several models", "renamed.gguf"]);
}

#[test]
fn one_changed_byte_changes_the_fingerprint() {
    let mut bytes = fs::read(fixture("values.gguf")).unwrap();
    let at = bytes.len() - 100;
    bytes[at] ^= 1;
    assert_ne!(
        Scratch::new().open(bytes).unwrap().fingerprint().unwrap(),
        open("values.gguf").fingerprint().unwrap()
    );
}

#[test]
fn a_header_can_be_read_without_its_data() {
    let scratch = Scratch::new();
    let path = scratch.write("big.gguf", Raw::new(1, 0).tensor("w", &[1 << 20, 1 << 16], 12, 0).0);
    let file = TensorFile::open(&path, Access::HeadersOnly).unwrap();
    assert_eq!(file.tensors()[0].byte_len(), 144 << 28);
    assert_refused(file.tensors()[0].data(), &["\"w\" has no data"]);
    assert_refused(TensorFile::open(&path, Access::Map), &["interrupted download"]);
}

#[test]
fn what_is_not_a_model_is_named() {
    let scratch = Scratch::new();
    let whole = fs::read(fixture("values.gguf")).unwrap();
    // The last four bytes only pad the last tensor.
    for len in 0..whole.len() - 4 {
        assert_refused(scratch.open(&whole[..len]), &["interrupted download"]);
    }
    let cases: [(&[u8], &str); 7] = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html>", "HTML page"),
        (b"Entry not found", "text that starts \"Entry not found\""),
        (b"PK\x03\x04\0\0\0\0\0\0", "PyTorch"),
        (b"tjgg\x03\0\0\0", "before GGUF"),
        (&[0; 100], "starts with zeros"),
        (b"\x1b[2J\xff", "\\x1b[2J\\xff"),
    ];
    for (bytes, words) in cases {
        assert_refused(scratch.open(bytes), &[words]);
    }
}

#[test]
fn faults_and_excesses_are_refused_in_little_memory() {
    within_100_mb(|| {
        let array = |raw: Raw, kind, len| raw.u32(kind).u64(len);
        let key = || Raw::new(0, 1).text("k").u32(9);
        let nested = (0..1000).fold(key(), |raw, _| array(raw, 9, 1));
        let one = |shape: &[u64], ggml_type, offset| Raw::new(1, 0).tensor("w", shape, ggml_type, offset);
        let two = |name, offset| Raw::new(2, 0).tensor("w", &[16], 0, 0).tensor(name, &[16], 0, offset);
        let cases = [
            (Raw::new(1 << 40, 0), "tensors are declared, and the limit is 65536"),
            (Raw::new(0, u64::MAX), "metadata keys are declared"),
            (Raw::new(0, 1).u64(1 << 33), "bytes in a name"),
            (Raw::new(0, 1).text("k").u32(8).u64(1 << 33), "limit of 64 MiB"),
            (Raw::new(0, 1).text("k").u32(13), "unknown value type 13"),
            (Raw::new(0, 2).number("k", 1).number("k", 2), "\"k\" appears twice"),
            (array(key(), 8, 1 << 40), "array elements"),
            (nested, "nested"),
            (one(&[1; 5], 0, 0), "5 dimensions"),
            (one(&[1 << 40, 1 << 40], 0, 0), "impossibly large"),
            (one(&[0, 1 << 40, 1 << 40], 0, 0), "impossibly large"),
            (one(&[576, 2], 12, 0), "rows of 576 values aren't whole q4_k blocks"),
            (one(&[1], 0, 4), "multiple of the alignment"),
            (two("w", 64), "two tensors are named \"w\""),
            (two("v", 32), "\"v\" overlaps"),
        ];
        let scratch = Scratch::new();
        for (raw, words) in cases {
            assert_refused(scratch.open(raw.data(32, &[0; 256]).0), &[words]);
        }

        // Zeros read as empty strings, so this header goes on for as long as the file does.
        let endless = array(array(key(), 9, 2), 8, limits::ARRAY_LEN as u64);
        let path = scratch.write("endless", &endless.0);
        let file = fs::File::options().write(true).open(&path).unwrap();
        file.set_len(1 << 30).unwrap();
        let second = array(Raw(Vec::new()), 8, limits::ARRAY_LEN as u64);
        std::os::unix::fs::FileExt::write_at(
            &file,
            &second.0,
            (endless.0.len() + 8 * limits::ARRAY_LEN) as u64,
        )
        .unwrap();
        for access in [Access::Map, Access::Read, Access::Stream] {
            assert_refused(TensorFile::open(&path, access), &["limit of 64 MiB"]);
        }
    });
}

fn rewrite(file: &TensorFile, path: &std::path::Path) {
    let headers = file.tensors().iter().map(|t| TensorHeader::new(t.name(), t.dtype().unwrap(), t.shape()));
    let mut writer = GgufWriter::create(path, file.metadata(), &headers.collect::<Vec<_>>()).unwrap();
    for tensor in file.tensors() {
        tensor.data().unwrap().chunks(7).for_each(|piece| writer.write(piece).unwrap());
    }
    writer.finish().unwrap();
}

#[test]
fn the_writer_gives_the_same_bytes_as_the_gguf_package() {
    let scratch = Scratch::new();
    for name in ["values.gguf", "aligned_16.gguf", "aligned_64.gguf"] {
        rewrite(&open(name), &scratch.path(name));
        assert_eq!(fs::read(scratch.path(name)).unwrap(), fs::read(fixture(name)).unwrap());
    }

    let mut metadata = Metadata::new();
    metadata.set("u16", u16::MAX);
    metadata.set("i64", i64::MIN);
    metadata.set("bool", true);
    metadata.set("strings", vec!["a", "", "▁b"]);
    metadata.set("floats", vec![0.5f32, -1.0]);
    let file = open("values.gguf");
    metadata.iter().for_each(|(key, value)| assert_eq!(file.metadata().get(key), Some(value)));
}

#[test]
fn writing_over_the_mapped_input_harms_neither() {
    let scratch = Scratch::new();
    let input = scratch.open(fs::read(fixture("values.gguf")).unwrap()).unwrap();
    rewrite(&input, input.path());
    assert_odd_tensors(&input);
    assert_odd_tensors(&TensorFile::open(input.path(), Access::Map).unwrap());
}

#[test]
fn the_writer_leaves_nothing_unless_the_file_is_whole() {
    let scratch = Scratch::new();
    let create = |dtype, row_len| {
        GgufWriter::create(
            scratch.path("out"),
            &Metadata::new(),
            &[TensorHeader::new("w", dtype, &[row_len])],
        )
    };
    assert_refused(create(DType::FP8, 128), &["ggml has no type fp8"]);
    assert_refused(create(DType::Q4_K, 576), &["q4_k", "576"]);
    let mut writer = create(DType::F32, 2).unwrap();
    assert_refused(writer.write(&[0; 9]), &["needs 8 more bytes"]);
    writer.write(&[0; 5]).unwrap();
    assert_refused(writer.finish(), &["still needs 3 bytes"]);
    assert!(scratch.names().is_empty());
}

#[test]
fn a_streamed_tensor_is_shared_while_it_is_held_and_never_read_from_a_changed_file() {
    let scratch = Scratch::new();
    let bytes = Raw::new(1, 0).tensor("t", &[2], 0, 0).data(32, &pattern(8, 1)).0;
    let path = scratch.write("streamed.gguf", &bytes);
    let file = TensorFile::open(&path, Access::Stream).unwrap();
    let data = || file.tensors()[0].data();
    let held = data().unwrap();
    fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    assert_eq!((data().unwrap().as_ptr(), &held[..]), (held.as_ptr(), &pattern(8, 1)[..]));
    drop(held);
    assert_refused(data(), &["streamed.gguf", "has been changed"]);
}
