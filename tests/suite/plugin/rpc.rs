//! Simulated cards behind ggml's RPC server, on loopback.

use piebald::DType;

use super::driver::{Drive, Release};
use super::{Llama, SLICE_TYPES, library, under_simulator};
use crate::support::{command::TWO_CARDS, llama_server::Server, scratch, tiny::Tiny};

#[test]
fn a_model_spans_another_processes_cards_and_this_ones_cpus() {
    let folder = scratch();
    let model = &Tiny { layers: 6, width: 128, dtype: DType::Q8_0, ..Tiny::new("qwen35") }.write(&folder);
    let release = Release::Current;
    let server =
        Llama::bare(under_simulator(TWO_CARDS, release.program())).env("GGML_BACKEND_PATH", library());
    let server = Server::start_until(&mut server.env(SLICE_TYPES, "default,f16").command, "transport");

    let drive =
        Drive { release, model, settings: "sequences=2", script: "d 2 0 9 1 3 s 0 1 d 2 0 1 1 1 d 1 0 1" };
    let (base, address) = (drive.alone().logits().0, format!("rpc={}", server.address()));
    for client in [drive.alone(), drive.on_cpus("layer")] {
        drive.agrees(client.words(&address), &base, 0.01);
    }
    let log = server.log();
    // The weights are repacked and converted as they come, and ops are fused as they are without the server.
    for phrase in ["(GeForce RTX 5060 Ti) holds matrices as q8_0", "(GeForce RTX 3060) holds matrices as f16"]
    {
        assert!(log.contains(phrase), "{log}");
    }
    assert!(log.lines().any(|line| line.contains("compiled") && !line.contains("(0 fused")), "{log}");
    assert!(!log.contains("error") && !log.contains("isn't a weight"), "{log}");
}
