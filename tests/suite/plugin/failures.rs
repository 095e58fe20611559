//! Wrong settings, unknown hosts, and what the plug-in has to decline.

use std::process::Command;

use super::{Llama, SLICE_TYPES, changed_rig, compile, library, under_simulator};
use crate::support::{llama_cpp, scratch, tiny::Tiny};

#[test]
fn a_wrong_setting_is_named_and_nothing_runs() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    for (name, value, phrase) in [
        ("PIEBALD_DEVICES", "cpu,gpu", "PIEBALD_DEVICES: there is no device \"gpu\"; the devices are"),
        ("PIEBALD_THREADS", "0", "PIEBALD_THREADS is \"0\", not a whole number above 0"),
        ("PIEBALD_EXCHANGE", "nccl", "PIEBALD_EXCHANGE: unknown exchange \"nccl\""),
        ("PIEBALD_EXACT_PREFILL", "yes", "PIEBALD_EXACT_PREFILL is \"yes\", not 0 or 1"),
        ("GGML_OP_OFFLOAD_MIN_BATCH", "-1", "GGML_OP_OFFLOAD_MIN_BATCH is \"-1\", not a whole number"),
        ("PIEBALD_SIMD", "sse", "PIEBALD_SIMD: unknown SIMD level \"sse\"; the levels are"),
        ("PIEBALD_CACHE_MIB", "lots", "PIEBALD_CACHE_MIB is \"lots\""),
        (SLICE_TYPES, "q6_k,q9", "LLAMA_ARG_SPLIT_ROW_QUANT: unknown type \"q9\"; the types are"),
        (SLICE_TYPES, "q6_k", "the number of slice types is 1, but of devices 2"),
        (SLICE_TYPES, "i32,default", "i32 can't hold weights"),
    ] {
        let ran = Llama::on("cpu,cpu", "completion", &model).env(name, value).completing("a", 1).run();
        assert_eq!(ran.status.code(), Some(1), "{}", ran.log);
        ran.says(phrase);
    }
}

#[test]
fn a_cache_type_that_cannot_be_written_is_named() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    let ran = Llama::on("cpu", "completion", &model).words("-ctk q5_1").completing("a", 1).run();
    assert!(!ran.status.success());
    ran.says(
        "SET_ROWS is refused: it can't write q5_1. ggml will abort: choose f16, bf16, q8_0 or q4_0 with -ctk",
    );
}

#[test]
fn an_op_that_tensor_mode_cannot_do_without_is_named_with_a_way_out() {
    let folder = scratch();
    let model = llama_cpp::quantize_layers(&Tiny::new("llama").write(&folder), "tq2_0");
    let ran = Llama::on("cpu,cpu", "completion", &model).words("-sm tensor").completing("a", 1).run();
    ran.says("MUL_MAT is refused: piebald has no kernels for one of its types; `piebald quantize` converts");
    ran.says("use -sm layer");
}

#[test]
fn an_old_card_is_left_out_and_the_other_serves() {
    let folder = scratch();
    let model = Tiny::new("llama").write(&folder);
    let rig = changed_rig(&folder, &[("RTX 5060 Ti", "GTX 1080"), ("12.0", "6.1")]);
    let llama = Llama::new(under_simulator(rig, &Llama::path("completion")), &model).plugged_in(1);
    let ran = llama.completing("a", 2).succeeds();
    ran.says("GTX 1080 has compute capability 6.1");
    assert!(ran.count("/devices/0/kernels") == 0 && ran.count("/devices/1/kernels") > 0);
}

#[test]
fn a_host_of_unknown_layout_is_refused() {
    let host = compile("unknown_host", "-rdynamic");
    // The figures are the size of a tensor with its header, the callbacks of four structures, and the size of a graph.
    for (version, figures, phrase) in [
        ("0.9.11", "368 6 11 15 17 96", "ggml 0.9.11 isn't known; this plug-in serves 0.10 to 1.x"),
        ("2.0.0", "368 8 14 15 17 96", "ggml 2.0.0 isn't known"),
        ("0.12.0", "432 6 11 15 17 96", "tensors take 400 bytes, not 336"),
        ("1.1.0", "368 9 14 15 17 96", "buffer types have a layout that the plug-in doesn't know"),
        ("1.1.0", "368 8 9 15 17 96", "buffers have a layout"),
        ("1.1.0", "368 8 14 16 17 96", "devices have a layout"),
        ("1.1.0", "368 8 14 15 18 96", "backends have a layout"),
        ("1.1.0", "368 8 14 15 17 104", "graphs have a layout"),
        // This is the earlier layout of backend API 3, so only what the stand-in lacks stops it.
        ("0.25.0", "368 8 11 15 17 96", "the host has no ggml_log_internal"),
    ] {
        let output =
            Command::new(&host).arg(library()).arg(version).args(figures.split(' ')).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(3) && stderr.contains(phrase), "{}: {stderr}", output.status);
    }
}
