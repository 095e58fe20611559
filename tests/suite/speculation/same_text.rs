//! Speculation changes the speed and not the text.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use piebald::SplitMode;
use piebald::engine::{
    Batch, DraftKind, Engine, Event, GenerateOptions, Sampler, SamplerOptions, SequenceId, Stop,
};
use piebald::model::Readout;

use super::{CONTEXT, CPU, answer, greedy, load, models, options, tiny};
use crate::support::{command::TWO_CARDS, on_rig::OnRig};

const DRAFTERS: [&str; 7] =
    ["mtp", "mtp coarse", "qwen35 draft", "llama draft", "llama draft coarse", "mistral draft", "gpt2 draft"];

/// A prompt of more than one batch. For n-grams it quotes an answer to its own last tokens, with two mistakes.
fn prompt(plain: &mut (Engine, SequenceId), case: &str) -> Vec<u32> {
    if case != "ngram" {
        return tiny("llama").tokens(35);
    }
    let opening = tiny("llama").tokens(8);
    let mut quoted = answer(plain, &opening, &mut greedy(), (Some(19), None)).tokens;
    (quoted[6], quoted[9]) = (0, 0);
    [&opening[..], &quoted, &opening].concat()
}

/// Writes to the context's end, to an end token inside a draft and to a limit, with and without drafts.
fn check(case: &str, place: (&str, SplitMode)) {
    let ([alone, drafting], what) = (models(case), format!("{case} on {place:?}"));
    let kind = match case {
        "ngram" => DraftKind::Ngram,
        _ if drafting.uses_mtp() => DraftKind::Mtp,
        _ => DraftKind::Model,
    };
    let (mut plain, mut quick) = (
        load(&alone, place, options(DraftKind::None, Some(0))),
        load(&drafting, place, options(kind, Some(3))),
    );
    let prompt = prompt(&mut plain, case);
    let expected = answer(&mut plain, &prompt, &mut greedy(), (None, None));
    let whole = answer(&mut quick, &prompt, &mut greedy(), (None, None));
    assert_eq!((whole.stop, &whole.tokens), (Stop::Context, &expected.tokens), "{what}");
    assert_eq!((expected.passes, expected.drafted), (CONTEXT - prompt.len(), 0), "{what}");
    assert_eq!(whole.passes + whole.accepted, expected.passes, "{what}");
    assert!(0 < whole.accepted && whole.accepted < whole.drafted, "{what}: {whole:?}");

    // An end token that is an accepted draft makes one more token accepted than the passes account for.
    let is_first = |&at: &usize| !expected.tokens[..at].contains(&expected.tokens[at]);
    let ends_in_a_draft = (1..expected.tokens.len()).filter(is_first).any(|at| {
        let end = expected.tokens[at];
        let ended = answer(&mut quick, &prompt, &mut greedy(), (None, Some(end)));
        assert_eq!((ended.stop, &ended.tokens[..]), (Stop::End(end), &expected.tokens[..at]), "{what}");
        // Carrying on from there shows that the drafts after it have left nothing behind.
        let (engine, sequence) = &mut quick;
        let mut limit = GenerateOptions::default();
        limit.limit = Some(2);
        let rest =
            engine.generate(*sequence, &[end], &mut greedy(), &limit, &mut |_| ControlFlow::Continue(()));
        assert!(expected.tokens[at + 1..].starts_with(&rest.unwrap().tokens), "{what}");
        ended.passes + ended.accepted > at
    });
    assert!(ends_in_a_draft, "{what}");
}

#[test]
fn greedy_tokens_are_the_same_on_the_cpu_in_every_mode() {
    for case in DRAFTERS.into_iter().chain(["mtp of experts", "ngram"]) {
        SplitMode::ALL.iter().for_each(|&mode| check(case, ("cpu,cpu", mode)));
    }
}

#[test]
fn greedy_tokens_are_the_same_on_cards_in_every_mode() {
    let body = OnRig::new(|mode| {
        for case in ["mtp coarse", "mtp of experts", "qwen35 draft", "ngram"] {
            check(case, ("auto", mode.parse().unwrap()));
        }
    });
    for mode in SplitMode::ALL {
        body.run(TWO_CARDS, mode.name(), &[]).passed();
    }
}

/// Runs rounds by hand. It gives how many drafts each accepted.
fn rounds_have_the_bits_of_plain_steps(case: &str, place: (&str, SplitMode)) -> BTreeSet<usize> {
    let [(mut plain, own), (mut quick, sequence)] =
        models(case).map(|model| load(&model, place, options(DraftKind::Auto, Some(3))));
    let step = |engine: &mut Engine, sequence, tokens: &[u32]| {
        engine.step(Batch::new(Readout::Logits).push(sequence, tokens)).unwrap().all()
    };
    let (prompt, mut seen) = (tiny("llama").tokens(11), BTreeSet::new());
    let mut logits = step(&mut plain, own, &prompt);
    assert!(step(&mut quick, sequence, &prompt) == logits, "{case}");
    while quick.room() >= 4 {
        let (len, mut token) = (quick.tokens(sequence).unwrap().len(), greedy().sample(&logits).unwrap());
        let round = quick.round(sequence, token, 3, Readout::Logits).unwrap();
        let accepted = (0..).find(|&row| {
            logits = step(&mut plain, own, &[token]);
            assert!(round.row(row) == logits, "{case}: row {row} after {len} tokens");
            token = greedy().sample(&logits).unwrap();
            round.drafts.get(row) != Some(&token)
        });
        quick.truncate(sequence, len + 1 + accepted.unwrap()).unwrap();
        assert_eq!(quick.unread(sequence).unwrap(), 0);
        seen.extend(accepted);
    }
    seen
}

#[test]
fn a_round_has_the_bits_of_plain_steps_through_full_partial_and_no_acceptance() {
    let check = |case: &str, place| {
        let seen = rounds_have_the_bits_of_plain_steps(case, place);
        assert!(seen.contains(&0) && seen.contains(&3) && seen.len() > 2, "{case} on {place:?}: {seen:?}");
    };
    let body = OnRig::new(|_| {
        for &mode in SplitMode::ALL {
            ["mtp", "llama draft"].into_iter().for_each(|case| check(case, ("auto", mode)));
        }
    });
    DRAFTERS.into_iter().for_each(|case| check(case, CPU));
    body.run(TWO_CARDS, "", &[]).passed();
}

#[test]
fn every_sampler_makes_the_same_draws_at_any_length_of_draft() {
    let [alone, drafting] = models("mtp");
    let (mut plain, prompt) = (load(&alone, CPU, options(DraftKind::None, None)), tiny("llama").tokens(5));
    for drafts in [None, Some(1), Some(2)] {
        let mut quick = load(&drafting, CPU, options(DraftKind::Auto, drafts));
        for (temperature, top_k, top_p) in [(0.3, 40, 0.95), (0.5, 0, 1.0), (1.5, 2, 1.0), (0.8, 280, 0.3)] {
            let mut settings = SamplerOptions::default();
            (settings.temperature, settings.top_k, settings.top_p, settings.seed) =
                (temperature, top_k, top_p, 5);
            let [mut own, mut theirs] = [(); 2].map(|()| Sampler::new(settings).unwrap());
            let sampled = answer(&mut quick, &prompt, &mut own, (Some(41), None));
            assert_eq!(sampled.tokens, answer(&mut plain, &prompt, &mut theirs, (Some(41), None)).tokens);
            assert!(own == theirs && (drafts.is_none() || sampled.accepted > 0), "{settings:?}: {sampled:?}");
        }
    }
}

#[test]
fn an_answer_that_is_cancelled_at_any_token_carries_on() {
    let [alone, drafting] = models("mtp");
    let prompt = tiny("llama").tokens(40);
    let expected =
        answer(&mut load(&alone, CPU, options(DraftKind::None, None)), &prompt, &mut greedy(), (None, None));
    let (mut engine, sequence) = load(&drafting, CPU, options(DraftKind::Mtp, Some(3)));
    let (mut tokens, options) = (Vec::new(), GenerateOptions::default());
    while tokens.len() < expected.tokens.len() {
        let (unread, mut left) =
            (tokens.last().map_or(&prompt[..], std::slice::from_ref), 2 + tokens.len() % 3);
        let mut observe = |event| {
            left -= usize::from(matches!(event, Event::Token(_)));
            if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let part = engine.generate(sequence, unread, &mut greedy(), &options, &mut observe).unwrap();
        tokens.extend(part.tokens);
    }
    assert_eq!(tokens, expected.tokens);
}
