//! Downloads, against a mock of the hub.

use std::{
    fs,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use piebald::io::hub::{HubOptions, locate};

use super::{
    Scratch, assert_refused,
    mock_hub::{COMMIT, MockHub, etag},
    pattern,
};
use crate::support::{
    command::{Piebald, piebald},
    tiny::Tiny,
};

struct Setup {
    hub: MockHub,
    options: HubOptions,
    cache: Scratch,
}

fn weights() -> Vec<u8> {
    pattern(10_000, 3)
}

impl Setup {
    fn new(files: &[(&str, &[u8])]) -> Self {
        let (hub, cache) = (MockHub::start(files), Scratch::new());
        let mut options = HubOptions::new(cache.root());
        options.endpoint = hub.endpoint();
        Self { hub, options, cache }
    }

    fn with_model() -> Self {
        let unneeded = b"another copy of the weights";
        Self::new(&[
            ("config.json", b"{}"),
            ("tokenizer.json", b"[]"),
            ("model.safetensors", &weights()),
            ("pytorch_model.bin", unneeded),
        ])
    }

    fn locate(&self, model: &str) -> piebald::Result<PathBuf> {
        locate(model.as_ref(), &self.options, &mut |_| {})
    }

    /// The command, with this hub and a home of its own, in which `login` is the saved token.
    fn command(&self, line: &str, login: &str) -> Piebald {
        self.cache.write("token", login);
        let mut line = piebald(line);
        line.command.env_clear().env("HF_ENDPOINT", self.hub.endpoint()).env("HF_HOME", self.cache.root());
        line
    }

    #[track_caller]
    fn assert_downloads_model(&self) {
        assert_eq!(
            fs::read(self.locate("owner/repo").unwrap().join("model.safetensors")).unwrap(),
            weights()
        );
    }

    /// Where each request to storage started.
    fn starts(&self) -> Vec<usize> {
        self.hub.state().requests.iter().filter(|r| r.path.starts_with("/storage")).map(|r| r.start).collect()
    }

    fn in_repo(&self, name: &str) -> PathBuf {
        self.cache.path("models--owner--repo").join(name)
    }

    fn partial(&self) -> PathBuf {
        self.in_repo(&format!("blobs/{}.incomplete", etag("model.safetensors", &weights())))
    }
}

#[test]
fn needed_files_land_in_the_standard_layout_and_are_fetched_once() {
    let setup = Setup::with_model();
    let mut reports = Vec::new();
    let mut record = |p: &piebald::io::hub::Progress| reports.push((p.file.to_owned(), p.done, p.total));
    let folder = locate("owner/repo".as_ref(), &setup.options, &mut record).unwrap();
    assert!(reports.contains(&("model.safetensors".into(), 0, 10_000)));
    assert!(reports.contains(&("model.safetensors".into(), 10_000, 10_000)));

    assert_eq!(folder, setup.in_repo("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(setup.in_repo("refs/main")).unwrap(), COMMIT);
    // This is what `git hash-object` gives for the text "{}".
    let blob = "../../blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b";
    assert_eq!(fs::read_link(folder.join("config.json")).unwrap(), PathBuf::from(blob));
    assert!(setup.in_repo(&format!(".no_exist/{COMMIT}/chat_template.jinja")).exists());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);

    setup.hub.state().requests.clear();
    setup.assert_downloads_model();
    assert!(setup.hub.state().requests.is_empty());
}

#[test]
fn offline_or_with_the_hub_refusing_the_cache_serves() {
    let mut setup = Setup::with_model();
    setup.options.offline = true;
    assert_refused(setup.locate("owner/repo"), &["owner/repo", "HF_HUB_OFFLINE"]);
    assert!(setup.hub.state().requests.is_empty());

    setup.options.offline = false;
    setup.assert_downloads_model();
    // Another client need not have noted which files don't exist.
    fs::remove_dir_all(setup.in_repo(".no_exist")).unwrap();
    setup.hub.state().token = Some("unknown");
    for offline in [false, true] {
        setup.options.offline = offline;
        setup.assert_downloads_model();
    }
}

#[test]
fn every_shard_is_fetched() {
    let index = br#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;
    let setup = Setup::new(&[
        ("config.json", b"{}"),
        ("model.safetensors.index.json", index),
        ("one.safetensors", b"1"),
        ("two.safetensors", b"2"),
        ("Q4 K/m-00001-of-00002.gguf", b"first"),
        ("Q4 K/m-00002-of-00002.gguf", b"second"),
    ]);
    let second = setup.locate("owner/repo/Q4 K/m-00002-of-00002.gguf").unwrap();
    assert_eq!(fs::read(&second).unwrap(), b"second");
    assert_eq!(fs::read(second.with_file_name("m-00001-of-00002.gguf")).unwrap(), b"first");
    assert_eq!(setup.starts().len(), 2);
    assert_eq!(fs::read(setup.locate("owner/repo").unwrap().join("two.safetensors")).unwrap(), b"2");
}

#[test]
fn wrong_names_get_the_valid_choices() {
    let setup = Setup::new(&[("m-q8_0.gguf", b"8"), ("m-00001-of-00002.gguf", b"1")]);
    assert_refused(setup.locate("owner/repo"), &["no config.json", "owner/repo/m-q8_0.gguf"]);
    assert_refused(setup.locate("owner/repo/m-q9.gguf"), &["no m-q9.gguf", "owner/repo/m-q8_0.gguf"]);
    assert_refused(setup.locate("owner/repo/m-00001-of-00002.gguf"), &["no m-00002-of-00002.gguf"]);
    assert_refused(setup.locate("owner/other"), &["owner/other", "not found"]);

    setup.hub.state().requests.clear();
    for path in
        ["m.gguf", "models/m.gguf", "./a/b", "/absent/b", "tests/suite/m.gguf", "owner/repo/../m.gguf", ""]
    {
        assert_refused(setup.locate(path), &["no file or folder", "owner/repo/file.gguf"]);
    }
    assert_eq!(setup.locate("tests/suite").unwrap(), PathBuf::from("tests/suite"));
    assert!(setup.hub.state().requests.is_empty());
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_its_storage() {
    let mut setup = Setup::with_model();
    setup.hub.state().token = Some("secret");
    assert_refused(setup.locate("owner/repo"), &["401", "set HF_TOKEN"]);
    setup.hub.state().requests.clear();

    setup.options.token = Some("secret".into());
    setup.assert_downloads_model();
    assert_eq!(setup.starts(), [0]);
    for request in &setup.hub.state().requests {
        assert_eq!(request.token.is_none(), request.path.starts_with("/storage"), "{request:?}");
    }
    assert!(!format!("{:?}", setup.options).contains("secret"));
}

#[test]
fn broken_connections_and_a_busy_hub_are_retried() {
    let setup = Setup::with_model();
    setup.hub.state().bytes_per_connection = Some(2000);
    setup.hub.state().busy_for = 1;
    setup.assert_downloads_model();
    assert_eq!(setup.starts(), [0, 2000, 4000, 6000, 8000]);
}

#[test]
fn a_later_run_resumes_or_starts_again_as_it_must() {
    for (ignores_ranges, spoils_partial, starts) in
        [(false, false, &[4000][..]), (true, false, &[4000]), (false, true, &[4000, 0])]
    {
        let setup = Setup::with_model();
        setup.hub.state().stops_at = Some(4000);
        assert_refused(setup.locate("owner/repo"), &["interrupted at 4000 of 10000 bytes", "resume"]);
        assert_eq!(fs::read(setup.partial()).unwrap(), weights()[..4000]);
        if spoils_partial {
            fs::write(setup.partial(), [0; 4000]).unwrap();
        }
        let mut state = setup.hub.state();
        (state.stops_at, state.ignores_ranges, state.requests) = (None, ignores_ranges, Vec::new());
        drop(state);
        setup.assert_downloads_model();
        assert_eq!(setup.starts(), starts);
    }
}

#[test]
fn a_download_with_the_wrong_hash_is_discarded() {
    let setup = Setup::with_model();
    setup.hub.state().corrupts = true;
    assert_refused(setup.locate("owner/repo"), &["model.safetensors", "hash"]);
    assert!(!setup.partial().exists());
    setup.hub.state().corrupts = false;
    setup.assert_downloads_model();
}

#[test]
fn concurrent_users_share_one_download() {
    let setup = Setup::with_model();
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| setup.assert_downloads_model()))));
    assert_eq!(setup.starts(), [0]);
}

#[test]
fn bad_options_are_named() {
    let mut setup = Setup::with_model();
    setup.options.certificates = Some(setup.cache.write("roots.pem", "nothing"));
    assert_refused(setup.locate("owner/repo"), &["roots.pem", "no PEM certificate"]);
    setup.options.endpoint = "mirror".into();
    assert_refused(setup.locate("owner/repo"), &["\"mirror\"", "http(s)"]);
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_too_long() {
    let setup = Setup::with_model();
    for header in [r#"RateLimit: "api";r=9;t=5000, "resolvers";r=0;t=4000"#, "Retry-After: 4000"] {
        setup.hub.state().rate_limit = Some(header);
        assert_refused(setup.locate("owner/repo"), &["429", "try again in 4000 s"]);
    }
    setup.hub.state().rate_limit = Some(r#"RateLimit: "resolvers";r=0;t=1"#);
    let start = Instant::now();
    setup.assert_downloads_model();
    assert!(start.elapsed() >= Duration::from_secs(1));
}

fn with_gguf(name: &str) -> Setup {
    let tiny = Tiny { layers: 1, width: 32, feed_forward: 32, head_size: 8, ..Tiny::new("llama") };
    Setup::new(&[(name, &fs::read(tiny.write(Scratch::new().root())).unwrap())])
}

#[test]
fn a_token_that_is_refused_is_named_and_a_public_model_comes_without_it() {
    let setup = with_gguf("m.gguf");
    let inspect = |login| setup.command("inspect owner/repo/m.gguf", login);
    setup.hub.state().token = Some("secret");
    let message =
        inspect("expired").refuses(&["401", "the token has expired", "login saved in", "hf auth login"]);
    assert!(!message.contains("HF_TOKEN"), "{message}");
    inspect("secret").env("HF_TOKEN", "expired").refuses(&["401", "HF_TOKEN is still valid"]);

    setup.hub.state().requests.clear();
    let withheld = inspect("secret").env("HF_TOKEN", "secret").env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    withheld.refuses(&["401", "unset HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
    assert!(setup.hub.state().requests.iter().all(|request| request.token.is_none()));

    setup.hub.state().token = None;
    let stderr = inspect("expired").succeeds().stderr;
    assert_eq!(stderr.matches("warning: the hub refused the login saved in").count(), 1, "{stderr}");
}

#[test]
fn a_tag_picks_the_file_that_llama_cpp_would() {
    let names = [
        "m-BF16.gguf",
        "m-f16.gguf",
        "m-IQ4_XS.gguf",
        "m-Q4_0_4_4.gguf",
        "m-UD-Q4_K_M.gguf",
        "m.Q4_K_M.gguf",
        "mmproj-F32.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
    ];
    let mut setup = Setup::new(&names.map(|name| (name, name.as_bytes())));
    let cases = [("Q8_0", 7), ("latest", 5), ("q4_k_m", 5), ("UD-Q4_K_M", 4), ("F16", 1), ("bf16", 0)];
    let check = |setup: &Setup| {
        for (tag, at) in cases {
            assert_eq!(
                fs::read_to_string(setup.locate(&format!("owner/repo:{tag}")).unwrap()).unwrap(),
                names[at]
            );
        }
    };
    check(&setup);
    for tag in ["Q4_0", "Q4_XS", "F32"] {
        assert_refused(
            setup.locate(&format!("owner/repo:{tag}")),
            &[&format!("no {tag}"), "owner/repo/m-f16.gguf"],
        );
    }
    setup.hub.state().requests.clear();
    check(&setup);
    setup.options.offline = true;
    assert_refused(setup.locate("owner/repo:IQ4_XS"), &["owner/repo:IQ4_XS", "HF_HUB_OFFLINE"]);
    assert!(setup.hub.state().requests.is_empty());

    assert!(Setup::with_model().locate("owner/repo:latest").unwrap().join("config.json").exists());
}

#[test]
fn llama_cpps_flags_name_models_on_the_hub() {
    let setup = with_gguf("m-Q5_0.gguf");
    for flags in ["-hf owner/repo", "-hf owner/repo:q5_0", "-hff m-Q5_0.gguf --hf-repo=owner/repo"] {
        setup.command("logits --tokens 1", "").words(flags).succeeds();
    }
    setup.command("run -p a -hf owner/repo -hfd owner/repo:Q2_K", "").refuses(&["no Q2_K", "m-Q5_0.gguf"]);
}
