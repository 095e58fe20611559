//! SmolLM2 through the plug-in.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use serde_json::json;

use super::{Llama, Ran, SLICE_TYPES};
use crate::support::{
    SMOLLM2,
    command::{TWO_CARDS, piebald},
    downloaded,
    llama_server::Server,
    scratch,
};

/// Both sides round activations, which moves a token's log-probability by about 0.1. It takes these 2,000 scored
/// tokens to bring the noise in their mean well under half a percent.
const TEXTS: [&str; 2] = [
    include_str!("../../../tools/quality/calibration.txt"),
    include_str!("../../../tools/quality/evaluation.txt"),
];

/// In q8_0.
fn smollm2() -> &'static Path {
    static FILE: LazyLock<PathBuf> = LazyLock::new(|| {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugin-smollm2.gguf");
        piebald("quantize --quant q8_0").model(downloaded(SMOLLM2)).option("-o", &path).succeeds();
        path
    });
    &FILE
}

/// The matmul kernels that a simulated card ran on weights of a type.
fn matmuls(ran: &Ran, device: usize, dtype: &str) -> u64 {
    ran.kernels(device, |name| name.starts_with("mat") && name.contains(dtype))
}

#[test]
fn row_mode_answers_from_two_cards_in_two_types() {
    let llama = Llama::on_rig(TWO_CARDS, "completion", smollm2()).words("-sm row -ts 38,27");
    let ran = llama.env(SLICE_TYPES, "q6_k,q4_k").completing("The capital of France is", 2).succeeds();
    assert!(ran.stdout.starts_with("The capital of France is Paris"), "{}", ran.stdout);
    // Only the 30 down projections have rows that K-quants fit. The last gets one token of the prompt, and the
    // kernel for one token serves every type.
    assert!(matmuls(&ran, 0, "q6_k") >= 29 && matmuls(&ran, 1, "q4_k") >= 29, "{}", ran.stats);
    assert_eq!((matmuls(&ran, 0, "q4_k"), matmuls(&ran, 1, "q6_k")), (0, 0));
    ran.says("q4_k can't hold rows of 576, so it falls back to q5_0");
}

#[test]
fn perplexity_is_within_half_a_percent_of_llama_cpps() {
    let folder = scratch();
    let text = folder.path().join("text");
    fs::write(&text, TEXTS.concat()).unwrap();
    let perplexity =
        |llama: Llama| llama.words("-c 256 -b 256").option("-f", &text).succeeds().figure("PPL =");
    let theirs = perplexity(Llama::alone("perplexity", smollm2()));
    for mode in ["row", "tensor"] {
        let ours = perplexity(Llama::on("cpu,cpu", "perplexity", smollm2()).option("-sm", mode));
        assert!((ours / theirs - 1.0).abs() < 0.005, "{ours} in {mode} mode, against {theirs}");
    }
}

#[test]
fn the_server_answers_a_chat() {
    let mut llama = Llama::on("cpu,cpu", "server", smollm2())
        .words("-sm row -ts 38,27 -c 512")
        .env(SLICE_TYPES, "q6_k,q4_k");
    let server = Server::start(&mut llama.command);
    let question = json!({"role": "user", "content": "What is the capital of France?"});
    let reply = server
        .post("v1/chat/completions", &json!({"messages": [question], "temperature": 0, "max_tokens": 12}));
    assert!(reply["choices"][0]["message"]["content"].as_str().unwrap().contains("Paris"), "{reply}");
    assert!(server.log().contains("piebald: compiled"), "{}", server.log());
}
