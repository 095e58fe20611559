//! `llama-server` with MTP and four slots, under a mixed load. The first round's requests take turns, and the
//! others' come at once.
//!
//! | Variable | Replaces |
//! |---|---|
//! | `PIEBALD_TEST_SERVER` | The program |
//! | `PIEBALD_TEST_RIG` | The two CPU devices, by a simulated rig |
//! | `PIEBALD_TEST_ROUNDS` | The two rounds of 100 requests |

use std::{env, io::Read, path::Path, process::Command, thread};

use serde_json::{Value, json};

use super::{Llama, under_simulator};
use crate::support::{
    Random, llama_cpp,
    llama_server::Server,
    mtp::{OFTEN_RIGHT, with_mtp},
    scratch,
    tiny::Tiny,
    vocabulary::TURN_END,
};

const SLOTS: usize = 4;
const REQUESTS_OF_A_ROUND: usize = 100;
const LONGEST_CHAT: usize = 120;
/// The tokens that are pairs of letters. Others may not be UTF-8, which the server can't answer with.
const WORDS: std::ops::Range<u32> = TURN_END + 1..384;

/// One user, who has a slot.
struct Client {
    slot: usize,
    random: Random,
    chat: Vec<u32>,
    saved: Option<Vec<u32>>,
    /// Each prompt with its answer after it, and the length of the prompt.
    answers: Vec<(Vec<u32>, usize)>,
    accepted_drafts: u64,
}

impl Client {
    fn request(&self, count: usize) -> Value {
        let unspeakable: Vec<_> = (0..WORDS.start).map(|token| json!([token, false])).collect();
        json!({
            "prompt": self.chat, "n_predict": count, "id_slot": self.slot, "temperature": 0, "return_tokens": true,
            "logit_bias": unspeakable,
        })
    }

    fn add_words(&mut self) {
        let words =
            (0..4 << self.random.below(3)).map(|_| WORDS.start + self.random.below(WORDS.len()) as u32);
        self.chat.extend(words.collect::<Vec<_>>());
    }

    fn act(&mut self, server: &Server) {
        let (slots, file) =
            (format!("slots/{}?action=", self.slot), json!({"filename": format!("{}.bin", self.slot)}));
        match self.random.below(10) {
            0 if !self.chat.is_empty() => {
                assert!(server.post(&format!("{slots}save"), &file)["n_saved"].as_u64() > Some(0));
                self.saved = Some(self.chat.clone());
            }
            1 if self.saved.is_some() => {
                assert!(server.post(&format!("{slots}restore"), &file)["n_restored"].as_u64() > Some(0));
                self.chat = self.saved.clone().unwrap();
            }
            2 => {
                self.add_words();
                let mut request = self.request(64);
                request["stream"] = true.into();
                server.stream("completion", &request).read_exact(&mut [0; 5]).unwrap();
            }
            kind => {
                if kind == 3 || self.chat.len() > LONGEST_CHAT {
                    self.chat.clear();
                }
                self.add_words();
                let (reply, prompt_len) = (server.post("completion", &self.request(9)), self.chat.len());
                self.chat.extend(serde_json::from_value::<Vec<u32>>(reply["tokens"].clone()).unwrap());
                assert_eq!(self.chat.len(), prompt_len + 9, "{reply}");
                self.answers.push((self.chat.clone(), prompt_len));
                self.accepted_drafts += reply["timings"]["draft_n_accepted"].as_u64().unwrap_or(0);
            }
        }
    }
}

/// Checks that each token of an answer is the one that llama.cpp's CPU finds likeliest, or as good as ties with it.
/// Gives how many are ties.
fn check_greedy(model: &Path, (chat, prompt_len): &(Vec<u32>, usize)) -> usize {
    let logits = llama_cpp::logits(model, chat).0;
    let gaps = logits[prompt_len - 1..].iter().zip(&chat[*prompt_len..]).map(|(row, &token)| {
        let gap = WORDS.map(|word| row[word as usize]).fold(f32::MIN, f32::max) - row[token as usize];
        assert!(gap < 0.02, "{token} is {gap} from the best in {chat:?}");
        gap
    });
    gaps.filter(|&gap| gap > 0.0).count()
}

#[test]
fn mixed_requests_in_tensor_mode_get_llama_cpps_answers() {
    let folder = scratch();
    let tiny = Tiny { width: 128, feed_forward: 256, context: 1024, ..Tiny::new("qwen35") };
    let model = with_mtp(&tiny, OFTEN_RIGHT).write(folder.path().join("mtp.gguf"));
    let other_server = env::var_os("PIEBALD_TEST_SERVER");
    let program = other_server.as_ref().map_or(Llama::path("server"), Into::into);
    let llama = match env::var_os("PIEBALD_TEST_RIG") {
        Some(rig) => Llama::new(under_simulator(rig, &program), &model),
        None => Llama::new(Command::new(program), &model).env("PIEBALD_DEVICES", "cpu,cpu"),
    };
    let llama = llama.plugged_in(2).option("--slot-save-path", folder.path());
    // The server's own caches of prompts would hide whether memory grows.
    let mut llama = llama.words("-sm tensor -c 2048 -np 4 --no-kv-unified --cache-ram 0 --spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0");
    let server = Server::start(&mut llama.command);

    let client = |slot| Client {
        slot,
        random: Random::new(slot as u64 + 1),
        chat: Vec::new(),
        saved: None,
        answers: Vec::new(),
        accepted_drafts: 0,
    };
    let mut clients: [_; SLOTS] = std::array::from_fn(client);
    let mut answers = Vec::new();
    for round in 1..=env::var("PIEBALD_TEST_ROUNDS").map_or(2, |rounds| rounds.parse().unwrap()) {
        let acts = 0..REQUESTS_OF_A_ROUND / SLOTS;
        if round == 1 {
            acts.for_each(|_| clients.iter_mut().for_each(|client| client.act(&server)));
        } else {
            thread::scope(|scope| {
                for client in &mut clients {
                    scope.spawn(|| acts.clone().for_each(|_| client.act(&server)));
                }
            });
        }
        // Where drafts share a batch with other requests, build 9222 takes back the wrong states, on its own CPU too.
        if round == 1 || other_server.is_some() {
            answers.extend(clients.iter_mut().flat_map(|client| client.answers.drain(..)));
        }
        println!("{} requests: {} KiB", round * REQUESTS_OF_A_ROUND, server.resident_kib());
    }

    // Several answers to one prompt start from copies of its slot.
    let mut request = clients[0].request(4);
    (request["n_cmpl"], request["id_slot"], request["prompt"]) =
        (2.into(), (-1).into(), json!([300, 301, 302]));
    let replies = server.post("completion", &request);
    assert!(replies[0]["tokens"].is_array() && replies[0]["tokens"] == replies[1]["tokens"], "{replies}");

    let log = server.log();
    let faults: Vec<_> =
        log.lines().filter(|line| line.contains("error:") || line.contains("left to ggml")).collect();
    assert!(log.contains("piebald: compiled") && faults.is_empty(), "{faults:?}");
    let ties: usize = answers.iter().map(|answer| check_greedy(&model, answer)).sum();
    let accepted: u64 = clients.iter().map(|client| client.accepted_drafts).sum();
    println!("{} answers of 9 tokens, with {ties} ties and {accepted} drafts accepted", answers.len());
    assert!(accepted as usize > answers.len());
}
