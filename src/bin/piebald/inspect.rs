//! `piebald inspect`: the metadata and tensors of a file, whether or not a model can be made of them.

use std::{collections::BTreeMap, path::PathBuf};

use indicatif::HumanBytes;
use piebald::{
    Result,
    io::{Access, FileTensor, Format, TensorFile, escape},
};
use serde_json::json;

use crate::{console, loading};

/// Names longer than this don't widen their column.
const WIDEST_NAME: usize = 60;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").required(true)))]
pub struct Args {
    /// A GGUF or safetensors file, a Hugging Face folder, owner/repo or owner/repo/file.gguf
    #[arg(group = "source")]
    file: Option<PathBuf>,
    /// The same, as other commands take it
    #[arg(short, long, group = "source")]
    model: Option<PathBuf>,
    /// Accept a file that ends after its header
    #[arg(long)]
    headers_only: bool,
    /// Print one JSON object, with every value in full
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let path = loading::locate(&self.file.or(self.model).unwrap_or_default())?;
        let file = TensorFile::open(path, if self.headers_only { Access::HeadersOnly } else { Access::Map })?;
        if self.json { console::print_line(as_json(&file)) } else { console::print(as_text(&file)) }
    }
}

fn format_name(file: &TensorFile) -> &'static str {
    if file.format() == Format::Gguf { "gguf" } else { "safetensors" }
}

fn as_json(file: &TensorFile) -> String {
    let describe = |tensor: &FileTensor| {
        json!({
            "name": tensor.name(),
            "type": tensor.type_name(),
            "shape": tensor.shape(),
            "bytes": tensor.byte_len(),
            "supported": tensor.dtype().is_ok(),
        })
    };
    let files = json!(file.paths().iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>());
    let tensors = json!(file.tensors().iter().map(describe).collect::<Vec<_>>());
    // Going straight to text keeps each f32 at its shortest spelling, and a vocabulary out of a tree.
    let metadata = serde_json::to_string(file.metadata()).unwrap_or_default();
    format!(
        r#"{{"format":"{}","files":{files},"metadata":{metadata},"tensors":{tensors}}}"#,
        format_name(file)
    )
}

fn as_text(file: &TensorFile) -> String {
    let mut lines: Vec<_> = file
        .paths()
        .iter()
        .map(|path| format!("{} ({})", escape(&path.to_string_lossy()), format_name(file)))
        .collect();

    lines.push(format!("\nmetadata: {}", file.metadata().iter().len()));
    let width = column_width(file.metadata().iter().map(|(key, _)| key));
    for (key, value) in file.metadata().iter() {
        lines.push(format!("  {:width$}  {:<16} {value}", escape(key), value.type_name()));
    }

    lines.push(format!("\ntensors: {}, with the row length first", file.tensors().len()));
    let width = column_width(file.tensors().iter().map(FileTensor::name));
    let mut by_type = BTreeMap::<_, Vec<_>>::new();
    for tensor in file.tensors() {
        let (shape, bytes) =
            (format!("{:?}", tensor.shape()), HumanBytes(tensor.byte_len() as u64).to_string());
        lines.push(format!(
            "  {:width$}  {:<8} {shape:<22} {bytes:>11}",
            escape(tensor.name()),
            tensor.type_name()
        ));
        by_type.entry(tensor.type_name()).or_default().push(tensor);
    }

    lines.push("\nby type".into());
    for (name, tensors) in &by_type {
        let remark = match (*name, tensors[0].dtype()) {
            (_, Ok(dtype)) if tensors[0].is_converted() => &format!("  (loaded as {dtype})"),
            (_, Ok(_)) => "",
            ("f8_e4m3" | "f8_e8m0", _) => "  (loaded with a checkpoint's config.json)",
            _ => "  (not supported as weights)",
        };
        lines.push(totals(name, tensors.iter().copied()) + remark);
    }
    lines.push(totals("all", file.tensors()));
    lines.join("\n") + "\n"
}

fn column_width<'a>(names: impl Iterator<Item = &'a str>) -> usize {
    names.map(|name| escape(name).chars().count()).filter(|&width| width <= WIDEST_NAME).max().unwrap_or(0)
}

fn totals<'a>(label: &str, tensors: impl IntoIterator<Item = &'a FileTensor>) -> String {
    let (mut count, mut values, mut bytes) = (0, 0u128, 0u64);
    for tensor in tensors {
        count += 1;
        values += tensor.shape().iter().product::<usize>() as u128;
        bytes = bytes.saturating_add(tensor.byte_len() as u64);
    }
    let (bits, size) = (8.0 * bytes as f64 / values.max(1) as f64, HumanBytes(bytes).to_string());
    format!("  {label:<8} {count:>5} tensors {values:>13} values {size:>11} {bits:>6.2} bits each")
}
