//! Text files from any editor, text for terminals, and `.npy` output.

use std::fs;

use piebald::io::{TextFile, escape, limits, read_json, read_text, write_npy};

use super::{Scratch, assert_refused, fixture};

#[test]
fn marks_and_line_ends_make_no_difference() {
    let scratch = Scratch::new();
    let text = "{\"é\":\n \"{{ 😀 }}\"}\n";
    for spelling in [text.to_owned(), text.replace('\n', "\r\n")] {
        let marked = format!("\u{FEFF}{spelling}");
        let little: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [spelling.as_bytes(), marked.as_bytes(), &little, &big] {
            let path = scratch.write("text", bytes);
            assert_eq!(read_text(&path).unwrap(), text);
            assert_eq!(read_json::<serde_json::Value>(&path).unwrap()["é"], "{{ 😀 }}");
        }
    }
}

#[test]
fn other_encodings_are_refused_and_never_guessed() {
    let scratch = Scratch::new();
    let read = |bytes: &[u8]| read_text(scratch.write("text", bytes));
    assert_refused(read(b"one\ncaf\xE9"), &["line 2 is not UTF-8"]);
    assert_refused(read(b"h\0i\0"), &["without a byte-order mark"]);
    assert_refused(read(b"\xFF\xFEh\0i"), &["not valid UTF-16"]);
    assert_refused(read_text(scratch.path("absent")), &["absent"]);

    fs::File::create(scratch.path("long")).unwrap().set_len(limits::TEXT_BYTES as u64 + 1).unwrap();
    assert_refused(read_text(scratch.path("long")), &["limited to 64 MiB"]);

    let json = |text: &str| read_json::<serde_json::Value>(scratch.write("config.json", text));
    assert_refused(json("version https://git-lfs.github.com/spec/v1\n"), &["config.json", "Git LFS"]);
    assert_refused(json("{\n\"a\": }"), &["not valid JSON", "line 2"]);
}

#[test]
fn escaping_disarms_control_characters_only() {
    assert_eq!(escape("blk.0 \"é\\"), "blk.0 \"é\\");
    assert_eq!(escape("a\x1b[2J\n\u{9b}\u{202e}"), "a\\u{1b}[2J\\n\\u{9b}\\u{202e}");
}

#[test]
fn npy_files_are_those_that_numpy_writes() {
    let scratch = Scratch::new();
    let values = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
    write_npy(scratch.path("out.npy"), &[2, 3], &values).unwrap();
    assert_eq!(fs::read(scratch.path("out.npy")).unwrap(), fs::read(fixture("matrix.npy")).unwrap());
    assert_refused(write_npy(scratch.path("out.npy"), &[2, 2], &values), &["6 values", "[2, 2]"]);
}

#[test]
fn the_start_of_a_text_may_end_at_any_byte() {
    let scratch = Scratch::new();
    let text = "aé\n😀\n日本\n";
    let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
    for bytes in [windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into_bytes()] {
        let mut file = TextFile::open(scratch.write("text", &bytes)).unwrap();
        for len in 2..bytes.len() - 1 {
            let (start, is_whole) = file.start(len).unwrap();
            assert!(
                !is_whole && text.starts_with(&start) && start.len() < text.len(),
                "{start:?} in {len} bytes"
            );
        }
        assert_eq!(file.start(bytes.len()).unwrap(), (text.to_owned(), true));
    }
}
