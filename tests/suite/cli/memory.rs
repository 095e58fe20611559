//! Long texts and `--no-mmap` take little more main memory than the work needs.

use std::{fs, io::Write, process::Command};

use piebald::DType;

use crate::support::{
    command::{Piebald, TWO_CARDS, piebald, simulated},
    scratch,
    tiny::Tiny,
};

/// Runs a command that ends with `code`, and checks that it never holds more than `mib`. Gives all that it printed.
#[track_caller]
fn within(mib: usize, code: i32, line: Piebald) -> String {
    // A child's peak starts from its parent's size, so a small process stands between.
    const MEASURE: &str = "import resource, subprocess, sys\n\
        code = subprocess.run(sys.argv[1:], stderr=sys.stdout).returncode\n\
        print(code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10, file=sys.stderr)";
    let mut python = Command::new("python3");
    python
        .args(["-c", MEASURE])
        .arg(line.command.get_program())
        .args(line.command.get_args())
        .args(["-t", "1"]);
    for (name, value) in line.command.get_envs() {
        match value {
            Some(value) => python.env(name, value),
            None => python.env_remove(name),
        };
    }
    let output = python.env("RAYON_NUM_THREADS", "1").output().unwrap();
    let [printed, report] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let (ended, peak) = report.trim().split_once(' ').unwrap();
    assert!(
        ended == code.to_string() && peak.parse::<usize>().unwrap() <= mib,
        "code {ended}, {peak} MiB:\n{printed}"
    );
    printed
}

#[test]
fn a_long_text_takes_little_memory() {
    let folder = scratch();
    let model =
        Tiny { layers: 1, width: 32, feed_forward: 32, head_size: 8, ..Tiny::new("llama") }.write(&folder);
    let [short, long, huge] = ["short", "long", "huge"].map(|name| folder.path().join(name));
    let words: String = (0..100_000).map(|number| format!("word {number}.\n")).collect();
    fs::write(&short, &words[..5000]).unwrap();
    fs::write(&long, &words).unwrap();
    // Its end is a hole, which would be refused if it were read.
    let mut file = fs::File::create(&huge).unwrap();
    file.write_all(words.as_bytes()).and_then(|()| file.set_len(100_000_000)).unwrap();

    let with = |line: &str, text| piebald(line).model(&model).option("-f", text);
    assert_eq!(within(64, 0, with("eval --chunks 2", &huge)), within(64, 0, with("eval --chunks 2", &short)));
    let measure = with("imatrix --chunks 1", &huge).option("-o", folder.path().join("out"));
    assert!(within(64, 0, measure).contains("over 256 tokens"));
    assert!(within(64, 1, with("eval", &huge)).contains("limited to 64 MiB"));
    assert!(within(64, 1, with("run", &long)).contains("tokens don't fit"));
}

#[test]
fn without_mapping_a_model_on_a_card_is_not_held_in_main_memory_too() {
    let folder = scratch();
    let model = Tiny { layers: 24, dtype: DType::F32, ..Tiny::new("llama") }.write(&folder);
    let mib = fs::metadata(&model).unwrap().len() as usize >> 20;
    // The simulated card's memory counts.
    let run = simulated(TWO_CARDS, "run --raw -p a -n 0 -c 8 -b 1 --devices cuda:0 --no-mmap").model(&model);
    within(2 * mib + 10, 0, run);
    let quantize = piebald("quantize --no-mmap").model(&model).option("-o", folder.path().join("out.gguf"));
    within(mib, 0, quantize);
}
