//! Recognising the things that get saved under a model's name by mistake.

use super::cursor::INTERRUPTED;

/// Says what a file is if it is a Git LFS pointer or a web page, which can stand in for any download.
pub fn placeholder(bytes: &[u8]) -> Option<&'static str> {
    let head = &bytes[..bytes.len().min(256)];
    let head = head.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(head).trim_ascii_start().to_ascii_lowercase();
    if head.starts_with(b"version https://git-lfs") {
        Some("this is a Git LFS pointer, not the file that it stands for; run `git lfs pull` to fetch that")
    } else if [&b"<!doctype html"[..], b"<html", b"<head", b"<!--"].iter().any(|tag| head.starts_with(tag)) {
        Some(
            "this is an HTML page; download the file itself (on Hugging Face, its address has /resolve/ \
             where the page's has /blob/)",
        )
    } else {
        None
    }
}

/// Says what a file is, given that it is neither GGUF nor safetensors.
pub(super) fn describe(bytes: &[u8]) -> String {
    if let Some(reason) = placeholder(bytes) {
        return reason.into();
    }
    let head = &bytes[..bytes.len().min(64)];
    let kind = match head {
        [] => return format!("the file is empty; {INTERRUPTED}"),
        _ if b"GGUF".starts_with(head) => {
            return format!("the file has only {} bytes; {INTERRUPTED}", head.len());
        }
        _ if head.iter().all(|&byte| byte == 0) => {
            return format!("the file starts with zeros; {INTERRUPTED}");
        }
        [b'l', b'm', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => {
            "a model in one of the GGML formats that came before GGUF".into()
        }
        [b'P', b'K', 3, 4, ..] => "a zip archive or a PyTorch checkpoint".into(),
        [0x80, 2..=5, ..] => "a Python pickle, such as an old PyTorch checkpoint".into(),
        [0x1F, 0x8B, ..] => "a gzip archive".into(),
        _ if head.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) => {
            format!("text that starts {:?}", String::from_utf8_lossy(head))
        }
        _ => format!("data that starts \"{}\"", head[..head.len().min(8)].escape_ascii()),
    };
    format!("this is {kind}, not a GGUF or safetensors file")
}
