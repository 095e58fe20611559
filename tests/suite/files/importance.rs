//! Importance files, in both of llama.cpp's forms.

use piebald::DType;
use piebald::io::{Access, Importance, TensorFile};

use super::{Scratch, assert_refused, fixture};

/// A `.dat` file with one weight, whose values were summed over four calls.
pub(super) fn legacy(sums: &[f32], with_trailer: bool) -> Vec<u8> {
    let number = |value: usize| (value as u32).to_le_bytes();
    let entry = [
        &number(1)[..],
        &number(8),
        b"w.weight",
        &number(4),
        &number(sums.len()),
        bytemuck::cast_slice(sums),
    ];
    let trailer = [&number(9)[..], &number(5), b"a.txt"];
    [entry.concat(), if with_trailer { trailer.concat() } else { Vec::new() }].concat()
}

#[test]
fn the_older_form_is_read_with_or_without_its_trailer() {
    let scratch = Scratch::new();
    for with_trailer in [false, true] {
        let importance =
            Importance::open(scratch.write("a.dat", legacy(&[2.0, 0.0, 8.0], with_trailer))).unwrap();
        assert_eq!(importance.get("w.weight").unwrap(), [0.5, 0.0, 2.0]);
        assert_eq!(importance.chunk_count, if with_trailer { 9 } else { 0 });
        assert_eq!(importance.datasets.concat(), if with_trailer { "a.txt" } else { "" });
        assert_eq!(importance.for_weight("v.weight", 3).unwrap(), None);
        assert_refused(importance.for_weight("w.weight", 4), &["w.weight", "another model"]);
    }
}

#[test]
fn the_gguf_form_holds_sums_counts_and_costs() {
    let scratch = Scratch::new();
    let mut importance = Importance::new();
    (importance.datasets, importance.chunk_count, importance.chunk_size) = (vec!["a.txt".into()], 2, 4);
    importance.insert("w.weight", vec![4.0, 16.0], 8).unwrap();
    importance.set_costs("w.weight", vec![(DType::Q4_K, 0.5), (DType::Q8_0, 0.0)]).unwrap();
    assert_refused(importance.set_costs("w.weight", vec![(DType::Q4_K, f32::NAN)]), &["w.weight", "NaN"]);
    assert_refused(importance.set_costs("v.weight", Vec::new()), &["v.weight", "no importance"]);
    importance.save(scratch.path("out")).unwrap();
    assert_eq!(Importance::open(scratch.path("out")).unwrap(), importance);
    assert_eq!(importance.get("w.weight").unwrap(), [0.5, 2.0]);

    let file = TensorFile::open(scratch.path("out"), Access::Map).unwrap();
    let floats = |name| bytemuck::cast_slice::<_, f32>(&file.tensor(name).unwrap().data().unwrap()).to_vec();
    assert_eq!((floats("w.weight.in_sum2"), floats("w.weight.counts")), (vec![4.0, 16.0], vec![8.0]));
}

#[test]
fn other_files_and_bad_values_are_refused() {
    let scratch = Scratch::new();
    let open = |bytes: &[u8]| Importance::open(scratch.write("a.dat", bytes));
    assert_refused(open(&legacy(&[1.0, f32::NAN], true)), &["w.weight", "NaN"]);
    assert_refused(open(&legacy(&[-1.0], true)), &["w.weight", "-1"]);
    assert_refused(open(&legacy(&[1.0; 8], true)[..30]), &["ends too soon"]);
    assert_refused(open(b"Some calibration text."), &["not a whole importance file"]);
    assert_refused(open(b"version https://git-lfs.github.com/spec/v1\n"), &["Git LFS"]);
    assert_refused(Importance::open(fixture("values.gguf")), &["not an importance file"]);
}
