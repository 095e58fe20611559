//! Jobs that share an engine each get the answer that they would get alone, for no more reading than it takes.

use std::{cell::RefCell, ops::ControlFlow, rc::Rc};

use piebald::engine::{Engine, GenerateOptions, Job, Report, Sampler, SamplerOptions, Scheduler};
use piebald::model::{Cache, Model, Readout};
use piebald::{Error, Result, SplitMode};

use super::{cache_for, engine, model};
use crate::support::Random;

const BATCH: usize = 16;

#[derive(Default)]
struct State {
    tokens: Vec<u32>,
    is_cancelled: bool,
    ending: Option<(Report, Option<String>)>,
}

/// A greedy answer.
#[derive(Clone)]
struct Greedy {
    prompt: Vec<u32>,
    marks: Vec<usize>,
    limit: usize,
    state: Rc<RefCell<State>>,
}

impl Greedy {
    fn new(prompt: &[u32], limit: usize) -> Self {
        Self { prompt: prompt.to_vec(), marks: Vec::new(), limit, state: Rc::default() }
    }

    fn tokens(&self) -> Vec<u32> {
        self.state.borrow().tokens.clone()
    }

    fn cached(&self) -> usize {
        self.state.borrow().ending.as_ref().unwrap().0.cached
    }
}

impl Job for Greedy {
    fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    fn marks(&self) -> Vec<usize> {
        self.marks.clone()
    }

    fn readout(&self) -> Readout {
        Readout::Likeliest(1 + self.limit % 3)
    }

    fn pick(&mut self, row: &[f32], _: Readout) -> Result<ControlFlow<u32, u32>> {
        let (token, tokens) = (row[1] as u32, &mut self.state.borrow_mut().tokens);
        tokens.push(token);
        Ok(if tokens.len() == self.limit { ControlFlow::Break(token) } else { ControlFlow::Continue(token) })
    }

    fn is_cancelled(&self) -> bool {
        self.state.borrow().is_cancelled
    }

    fn finish(self, report: Report, error: Option<&Error>) {
        self.state.borrow_mut().ending = Some((report, error.map(Error::to_string)));
    }
}

fn scheduler(model: &Model, devices: &str, [parallel, sequences, context]: [usize; 3]) -> Scheduler<Greedy> {
    let mut cache = cache_for(sequences, context);
    (cache.rollback, cache.checkpoints, cache.window_batch) = (2, parallel + 3, 8);
    Scheduler::new(engine(model, devices, SplitMode::None, cache, BATCH), parallel).unwrap()
}

fn run(scheduler: &mut Scheduler<Greedy>, jobs: &[&Greedy]) {
    jobs.iter().for_each(|&job| scheduler.submit(job.clone()));
    while !scheduler.is_idle() {
        scheduler.step(&|| false).unwrap();
    }
}

fn alone(engine: &mut Engine, job: &Greedy) -> Vec<u32> {
    let (sequence, mut options) = (engine.add().unwrap(), GenerateOptions::default());
    options.limit = Some(job.limit);
    let mut sampler = Sampler::new(SamplerOptions::default()).unwrap();
    let answer =
        engine.generate(sequence, &job.prompt, &mut sampler, &options, &mut |_| ControlFlow::Continue(()));
    engine.remove(sequence).unwrap();
    answer.unwrap().tokens
}

fn tokens(random: &mut Random, count: usize) -> Vec<u32> {
    (0..count).map(|_| random.below(256) as u32).collect()
}

#[test]
fn jobs_that_come_go_and_overfill_the_context_get_their_own_answers() {
    const CONTEXT: usize = 100;
    for (kind, sequences) in [("llama", 6), ("qwen35", 3), ("mistral", 3)] {
        let (model, mut random) = (model(kind), Random::new(1));
        let (mut scheduler, mut jobs) =
            (scheduler(&model, "ref", [3, sequences, CONTEXT]), Vec::<Greedy>::new());
        while jobs.len() < 30 {
            let earlier = jobs.get(random.below(jobs.len() + 1)).cloned();
            match random.below(12) {
                0 => earlier.iter().for_each(|job| job.state.borrow_mut().is_cancelled = true),
                1 | 2 => {
                    let mut prompt =
                        earlier.map_or(Vec::new(), |job| [job.prompt.clone(), job.tokens()].concat());
                    prompt.truncate(random.below(60));
                    let (count, limit) = (1 + random.below(25), 1 + random.below(40));
                    prompt.extend(tokens(&mut random, count));
                    jobs.push(Greedy {
                        marks: vec![random.below(prompt.len())],
                        ..Greedy::new(&prompt, limit)
                    });
                    scheduler.submit(jobs[jobs.len() - 1].clone());
                }
                action => scheduler.step(&|| action == 3).unwrap(),
            }
        }
        run(&mut scheduler, &[]);
        assert!(
            scheduler.load().pauses > 0 && jobs.iter().any(|job| job.cached() > 0),
            "{kind}: {scheduler:?}"
        );

        let mut plain = engine(&model, "ref", SplitMode::None, Cache::new(CONTEXT), BATCH);
        for job in &jobs {
            let (expected, state) = (alone(&mut plain, job), job.state.borrow());
            assert_eq!(state.ending.as_ref().unwrap().1, None, "{kind}");
            let len = if state.is_cancelled { state.tokens.len() } else { expected.len() };
            assert_eq!(state.tokens, expected[..len], "{kind}");
        }
    }
}

/// As in a template, the start of an answer's turn isn't kept. Every other answer comes back changed in its middle too.
#[test]
fn the_twentieth_turn_reads_only_what_is_new_and_on_a_delta_net_at_most_a_batch_more() {
    for (kind, most_again) in [("llama", 0), ("qwen35", BATCH)] {
        let (mut scheduler, mut random) = (scheduler(&model(kind), "cpu", [2, 2, 2000]), Random::new(2));
        let (mut history, mut held) = (Vec::new(), Vec::new());
        for turn in 0..20 {
            history.extend(tokens(&mut random, 7));
            let prompt = [&history[..], &[256, 257, 258]].concat();
            let job = Greedy { marks: vec![history.len()], ..Greedy::new(&prompt, 40) };
            // Something else is asked in between, as chat pages do for a title.
            run(&mut scheduler, &[&Greedy::new(&tokens(&mut random, 5), 2)]);
            let before = scheduler.load().read_tokens as usize;
            run(&mut scheduler, &[&job]);

            let new = prompt.len() - prompt.iter().zip(&held).take_while(|(a, b)| a == b).count();
            let read = prompt.len() - job.cached();
            assert!((new..=new + most_again).contains(&read), "{kind}, turn {turn}: {read} for {new}");
            assert!(scheduler.load().read_tokens as usize - before < read + 40);
            held = [prompt, job.tokens()[..39].to_vec()].concat();
            history.extend(if turn % 2 == 0 {
                [&held[history.len()..][..35], &[259]].concat()
            } else {
                job.tokens()
            });
        }
    }
}

#[test]
fn prompts_that_come_together_read_their_common_start_once() {
    for kind in ["llama", "qwen35"] {
        let (mut scheduler, mut random) = (scheduler(&model(kind), "cpu", [3, 3, 400]), Random::new(3));
        let start = tokens(&mut random, 70);
        let jobs = [256, 257, 258].map(|own| Greedy::new(&[&start[..], &[own; 9]].concat(), 1));
        run(&mut scheduler, &jobs.each_ref());
        assert_eq!(
            (jobs.map(|job| job.cached()), scheduler.load().read_tokens),
            ([0, 70, 70], 70 + 3 * 9),
            "{kind}"
        );
    }
}

#[test]
fn a_long_prompt_holds_up_neither_a_writer_nor_a_short_prompt_and_can_be_cancelled() {
    let (mut scheduler, mut random) = (scheduler(&model("llama"), "cpu", [3, 3, 1000]), Random::new(4));
    let [long, writer, short] =
        [(600, 1), (1, 100), (5, 100)].map(|(len, limit)| Greedy::new(&tokens(&mut random, len), limit));
    scheduler.submit(long.clone());
    scheduler.step(&|| true).unwrap();
    assert_eq!(scheduler.load().read_tokens, BATCH as u64);

    scheduler.submit(writer.clone());
    for step in 1..=10 {
        let before = scheduler.load().read_tokens;
        scheduler.step(&|| false).unwrap();
        assert_eq!((writer.tokens().len(), scheduler.load().read_tokens - before), (step, BATCH as u64 / 2));
    }
    scheduler.submit(short.clone());
    long.state.borrow_mut().is_cancelled = true;
    scheduler.step(&|| false).unwrap();
    assert_eq!((short.tokens().len(), long.tokens().len(), scheduler.load().running), (1, 0, 2));

    for (prompt, words) in [(&[][..], "not 0"), (&[0; 1001], "1 to 1000 tokens"), (&[260], "no token 260")] {
        let job = Greedy::new(prompt, 1);
        scheduler.submit(job.clone());
        assert!(job.state.take().ending.unwrap().1.unwrap().contains(words));
    }
}
