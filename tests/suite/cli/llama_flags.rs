//! llama.cpp's spellings mean what they do there, or are named.

use serde_json::Value;

use crate::support::{
    command::{TWO_CARDS, piebald, simulated},
    scratch,
    tiny::Tiny,
};

fn small() -> Tiny {
    Tiny { layers: 3, width: 64, feed_forward: 64, head_size: 32, context: 5000, ..Tiny::new("llama") }
}

#[test]
fn each_spelling_plans_as_our_own_does() {
    let folder = scratch();
    let model = small().write(&folder);
    let plan = |flags: &str| {
        let rig = "plan --json --rig crates/cuda-sim/rigs/5060ti-3060.toml";
        // A pinned mode saves most of the search.
        piebald(rig)
            .words(if flags.contains("-sm") { "" } else { "-sm none" })
            .words(flags)
            .model(&model)
            .succeeds()
            .json()
    };
    let plain = plan("");
    for flags in
        ["-ngl 99 -fa on --jinja", "-fa --n-gpu-layers=all -t -1", "-ngl -1 -fa 1 -t 0", "-b 2048 -ub 512"]
    {
        assert_eq!(plan(flags), plain, "{flags}");
    }
    for (theirs, ours) in [
        ("-c 0", "-c 5000"),
        ("-ub 1024", "-b 1024"),
        ("-b 16 -ub=64", "-b 16"),
        ("-dev CUDA1", "--devices cuda:1"),
        ("-dev none", "--devices cpu"),
        ("-ngl 0", "--devices cpu"),
        ("-fitt 1000", "--reserve 1000"),
        ("--draft-max 2", "--spec-draft-n-max 2"),
    ] {
        let ours = plan(ours);
        assert!(plan(theirs) == ours && ours != plain, "{theirs}");
    }
    for (flags, on_cpu) in
        [("-ngl 2", 1), ("-ngl 1 -sm layer -ts 1,1", 2), ("-ngl 0 -dev CUDA0", 3), ("-ngl 3", 0)]
    {
        let plan = plan(flags);
        assert_eq!(plan["models"][0]["cpu_layers"], on_cpu, "{flags}");
        assert!(!plan["warnings"].to_string().contains("doesn't fit"), "{plan}");
    }
}

#[test]
fn a_line_copied_from_llama_cpp_runs() {
    let folder = scratch();
    let model = small().write(&folder);
    let run = |line: &str| piebald("run --json --ignore-eos").words(line).model(&model).succeeds();
    let ours = run("--raw -p ab -n -1 -c 8 --temp 1 --top-k 0 --seed 5").json();
    let theirs =
        run("-no-cnv -st -p ab -n -2 -c 8 --temperature 1 --top-k -1 -s 5 -fa off --no-display-prompt");
    assert!(theirs.json() == ours && theirs.stderr.contains("-fa off has no effect"), "{}", theirs.stderr);

    let seeds = [(); 2].map(|()| run("--raw -p a -n 1 --temp 1 --seed -1").json()["seed"].as_u64().unwrap());
    assert_ne!(seeds[0], seeds[1]);

    // A value stays text, and one letter may still have its value attached.
    let prompt = |line| -> Value { run(line).json()["prompt_tokens"].clone() };
    assert_eq!(prompt("-n1 -p -ngl -sys -hf"), prompt("-n 1 --prompt=-ngl --system-prompt=-hf"));
    assert_eq!(prompt("-n1 --raw -p -p -ngl 9"), prompt("-n 1 --raw --prompt=-p"));

    let on_cards =
        |flags| simulated(TWO_CARDS, "logits -dev CUDA1").words(flags).model(&model).logits(&[1, 2, 3]);
    assert!(on_cards("-ngl 1").mean_kl(&on_cards("")) < 1e-3);
}

#[test]
fn the_others_are_named() {
    for (line, phrases) in [
        ("run -p a -ot exps=CPU", &["llama.cpp's -ot", "--n-cpu-moe"][..]),
        ("logits --tokens 1 -ot exps=CPU", &["llama.cpp's -ot"]),
        ("run -p a --override-tensor=exps=CPU", &["llama.cpp's --override-tensor"]),
        ("run -p a -nkvo", &["llama.cpp's -nkvo", "`piebald run`"]),
        ("run -p a -np 2", &["llama.cpp's -np"]),
        ("quantize -o out -ngl 99", &["llama.cpp's -ngl", "`piebald quantize`"]),
        ("run -p a -ngl many", &["many", "number of layers"]),
        ("run -p a -fa maybe", &["maybe", "on, off or auto"]),
        ("run -p a --mirostat 2", &["--mirostat"]),
        ("run -p a -hf", &["-hf needs"]),
        ("run -p a -hff m.gguf", &["-hff", "-hf names"]),
    ] {
        piebald(line).env("HF_HUB_OFFLINE", "1").refuses(phrases);
    }
}
