//! Writes `src/backend/cuda/params.rs` from `kernels/params.h`. The result is committed, so that only those
//! who change the header need libclang, which `tools/setup python` installs.
//!
//! It is a test and not a program, because `cargo install --git` refuses a repository with two of those.

#![cfg(test)]

use std::{error::Error, fs, path::PathBuf};

const HEADER: &str = "kernels/params.h";
const BINDINGS: &str = "src/backend/cuda/params.rs";

fn in_repository(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../..", path].iter().collect()
}

#[derive(Debug)]
struct PlainData;

impl bindgen::callbacks::ParseCallbacks for PlainData {
    /// `Pod` also proves that no struct has padding.
    fn add_derives(&self, _: &bindgen::callbacks::DeriveInfo<'_>) -> Vec<String> {
        vec!["bytemuck::Pod".into(), "bytemuck::Zeroable".into()]
    }
}

fn generate() -> Result<String, Box<dyn Error>> {
    let bindings = bindgen::builder()
        .header(in_repository(HEADER).to_string_lossy())
        .clang_args(["-target", "x86_64-unknown-linux-gnu", "-nostdinc"])
        .detect_include_paths(false)
        .disable_header_comment()
        .raw_line(format!("//! Generated from `{HEADER}` by `cargo test -p cuda-params`. Do not edit."))
        .prepend_enum_name(false)
        .derive_default(true)
        // Their long arrays would need an unsafe one, and they are `Zeroable` already.
        .no_default("Post|Receipts|SumRoundedParams")
        .layout_tests(false)
        .parse_callbacks(Box::new(PlainData))
        .rustfmt_configuration_file(Some(in_repository("rustfmt.toml")))
        .generate()?;
    Ok(bindings.to_string())
}

#[test]
fn the_committed_bindings_match_the_header() {
    let (path, fresh) = (in_repository(BINDINGS), generate().unwrap());
    if fs::read_to_string(&path).ok().as_ref() != Some(&fresh) {
        fs::write(path, fresh).unwrap();
        panic!("{BINDINGS} was stale, and has been rewritten: commit it");
    }
}
