//! Drivers, cards and compilers that can't be used are named with the cure, and don't hide those that can.

#[path = "../../../build/release.rs"]
mod release;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use piebald::Context;
use tempfile::TempDir;

use super::exchange::smallest;
use crate::support::{
    command::{TWO_CARDS, piebald, simulated},
    on_rig::OnRig,
    scratch,
};

/// A folder with a library whose only function is this body of `cuDriverGetVersion(int* version)`.
fn driver(name: &str, body: Option<&str>) -> TempDir {
    let folder = scratch();
    let source = body.map(|body| format!("extern \"C\" int cuDriverGetVersion(int* version) {{ {body} }}"));
    fs::write(folder.path().join("driver.cpp"), source.unwrap_or_default()).unwrap();
    let arguments = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.cpp", "-o", name];
    assert!(Command::new("c++").args(arguments).current_dir(&folder).status().unwrap().success());
    folder
}

/// What a toolkit's stub answers to everything.
const STUB: &str = "return 34;";

#[test]
fn an_old_or_incomplete_driver_is_named_with_the_cure() {
    let models = scratch();
    let model = smallest("llama").write(&models);
    for (body, complaint) in [
        (Some("*version = 11040; return 0;"), "the driver is for CUDA 11.4"),
        (Some("*version = 99000; return 0;"), "the driver has no cuCtxCreate_v4"),
        (None, "the driver has no cuDriverGetVersion"),
        (Some(STUB), "a toolkit's stub"),
    ] {
        let folder = driver("libcuda.so.1", body);
        fs::copy(folder.path().join("libcuda.so.1"), folder.path().join("libcuda.so")).unwrap();
        let with_driver = |line| piebald(line).env("LD_LIBRARY_PATH", folder.path());
        with_driver("check --devices cuda:0").refuses(&[complaint, "install an NVIDIA driver"]);
        let listing = with_driver("devices").succeeds();
        assert!(listing.stdout.contains("cpu") && listing.stderr.contains(complaint), "{}", listing.stderr);
        for line in ["run -p a -n 1 --raw", "run -p a -n 1 --raw --devices AUTO"] {
            let stderr = with_driver(line).model(&model).succeeds().stderr;
            let notes: Vec<_> = stderr.lines().filter(|line| line.contains("running on the CPU")).collect();
            assert!(matches!(notes[..], [note] if note.contains(complaint)), "{stderr}");
        }
    }
}

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let stubs = driver("libcuda.so", Some(STUB));
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tools/sim"))
        .args([TWO_CARDS, "sh", "-c", r#"LD_LIBRARY_PATH="$0:$LD_LIBRARY_PATH" exec "$1" devices"#])
        .args([stubs.path(), env!("CARGO_BIN_EXE_piebald").as_ref()])
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("RTX 3060"), "{output:?}");
}

fn rig(folder: &TempDir, cards: &[(&str, &str)]) -> PathBuf {
    let mut text =
        "peer_access = false\nlink_gbs = 8.0\nlink_latency_us = 15.0\nlaunch_latency_us = 5.0\n".to_owned();
    for (name, capability) in cards {
        text += &format!("[[device]]\nname = \"{name}\"\ncompute_capability = \"{capability}\"\n");
        text += "memory_mib = 8000\nbandwidth_gbs = 300.0\nmultiprocessors = 4\n";
    }
    let path = folder.path().join("rig.toml");
    fs::write(&path, text).unwrap();
    path
}

const OLD: (&str, &str) = ("GTX 1080", "6.1");
const NEW: (&str, &str) = ("RTX 3060", "8.6");

#[test]
fn the_library_leaves_an_old_card_out_and_the_others_keep_their_ids() {
    let body = OnRig::new(|_| {
        let (cards, context) = (piebald::cuda_devices().unwrap(), Context::open("auto").unwrap());
        assert_eq!(cards.iter().map(|card| &card.id).collect::<Vec<_>>(), ["cuda:0", "cuda:2"]);
        assert!(context.devices().into_iter().map(|device| context.info(device).unwrap()).eq(&cards));
        let named = Context::open("CUDA2").unwrap();
        assert_eq!(named.info(named.devices()[0]).unwrap(), &cards[1]);
    });
    let folder = scratch();
    let stats = body.run(rig(&folder, &[NEW, OLD, NEW]).to_str().unwrap(), "", &[]).passed();
    assert_eq!([0, 1, 2].map(|card| &stats["devices"][card]["context_created"]), [true, false, true]);
}

#[test]
fn commands_warn_once_of_an_old_card_and_use_the_rest() {
    let folder = scratch();
    let (model, mixed) = (smallest("llama").write(&folder), rig(&folder, &[OLD, NEW]));
    let run = simulated(&mixed, "run -p a -n 1 --raw").model(&model).succeeds();
    assert!(run.count("/devices/1/kernels") > 0);
    let probe = simulated(&mixed, "devices --probe --quick --json").succeeds();
    let plan = piebald("plan --json").option("--rig", &mixed).model(&model).succeeds();
    for finished in [&probe, &plan] {
        assert_eq!(finished.json()["devices"][0]["id"], "cuda:1");
    }
    let complaint = "cuda:0: GTX 1080 has compute capability 6.1";
    for stderr in [run.stderr, probe.stderr, plan.stderr] {
        assert_eq!(stderr.matches(&format!("warning: skipping {complaint}")).count(), 1, "{stderr}");
    }

    let stderr = simulated(rig(&folder, &[OLD]), "run -p a -n 1 --raw").model(&model).succeeds().stderr;
    assert!(stderr.contains(&format!("warning: running on the CPU: {complaint}")), "{stderr}");
    let stderr = simulated(rig(&folder, &[]), "run -p a -n 1 --raw").model(&model).succeeds().stderr;
    assert!(stderr.contains("running on the CPU: the driver lists no card"), "{stderr}");
}

#[test]
fn the_manuals_rig_file_serves_the_planner_and_the_simulator() {
    let section = include_str!("../../../docs/planning.md").split_once("## Rig files").unwrap().1;
    let text = section.split("```").nth(1).unwrap().strip_prefix("toml").unwrap();
    let folder = scratch();
    let (model, path) = (smallest("llama").write(&folder), folder.path().join("rig.toml"));
    // As it stands, without what it calls optional, and as Windows saves it.
    let least = text.lines().filter(|line| !line.contains("# optional")).collect::<Vec<_>>().join("\n");
    assert!(!least.contains("peer_access"));
    for text in [text.to_owned(), least, format!("\u{FEFF}{}", text.replace('\n', "\r\n"))] {
        fs::write(&path, text).unwrap();
        for command in
            [simulated(&path, "devices --json"), piebald("plan --json").option("--rig", &path).model(&model)]
        {
            assert_eq!(command.succeeds().json()["devices"][0]["name"], "GeForce RTX 3060");
        }
    }
}

fn nvcc_version(release: &str) -> String {
    format!(
        "nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release {release}, V{release}.1\n"
    )
}

#[test]
fn the_build_passes_over_an_old_nvcc_or_says_how_to_get_another() {
    let choose = |releases: &[&str]| {
        let paths: Vec<_> = releases.iter().map(PathBuf::from).collect();
        release::first_usable(&paths, |path| Ok(nvcc_version(path.to_str().unwrap())))
    };
    for (releases, chosen) in [(&["12.0", "13.0"][..], "13.0"), (&["11.8", "12.3", "12.4", "13.0"], "12.4")] {
        assert_eq!(choose(releases).unwrap().0, Path::new(chosen));
    }
    let refusal = choose(&["12.0"]).unwrap_err();
    assert!(["CUDA 12.0", "12.4 or later", "tools/setup cuda"].iter().all(|words| refusal.contains(words)));
}

#[test]
fn tools_run_installs_a_compiler_beside_an_old_one() {
    // The script is kept from seeing this machine's own toolkit.
    let run = include_str!("../../../tools/run").replace(" /usr/local/cuda /opt/cuda", "");
    for (release, installs) in [("12.3", true), ("12.4", false)] {
        let folder = scratch();
        let tools = folder.path().join("tools");
        fs::create_dir(&tools).unwrap();
        let nvcc = format!("echo '{}'", nvcc_version(release));
        for (name, text) in
            [("run", &run[..]), ("nvcc", &nvcc), ("setup", "echo installing $1"), ("cargo", "exit 3")]
        {
            fs::write(tools.join(name), text).unwrap();
            fs::set_permissions(tools.join(name), fs::Permissions::from_mode(0o755)).unwrap();
        }
        let path = format!("{}:/usr/bin:/bin", tools.display());
        let output =
            Command::new("bash").arg(tools.join("run")).env_clear().env("PATH", path).output().unwrap();
        assert_eq!(
            (output.status.code(), output.stdout == b"installing cuda\n"),
            (Some(3), installs),
            "{output:?}"
        );
    }
}
