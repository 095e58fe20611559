//! A loaded model on a thread of its own, which takes requests. `serve` and `chat` both talk to one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use parking_lot::Mutex;
use piebald::engine::{Batch, Scheduler};
use piebald::model::{Output, Readout};
use piebald::{Error, Result};
use serde_json::Value;

use super::answer::{Answer, Events};
use super::failure::Failure;
use super::metrics::Metrics;
use super::picker::Sampling;
use super::request::{Manner, Request};
use super::vocabulary::Vocabulary;
use crate::{console, options::ModelOptions, speculation::SpeculationOptions};

/// The context without `-c`, unless the model takes less.
const DEFAULT_CONTEXT: usize = 16_384;
/// The conversations that the cache keeps beyond the running ones, where one costs only its tokens.
const SPARE_SEQUENCES: usize = 12;
/// The recurrent states that are kept, beyond one for each conversation.
const SPARE_CHECKPOINTS: usize = 3;
/// How far a layer with a window can go back. The next turn drops an answer's thinking, so it goes back that far.
const WINDOW_REACH: usize = 4096;

#[derive(clap::Args)]
pub struct ServiceOptions {
    #[command(flatten)]
    speculation: SpeculationOptions,
    #[command(flatten)]
    pub model: ModelOptions,
}

pub struct Service {
    pub vocabulary: Vocabulary,
    pub sampling: Sampling,
    /// The most tokens of one prompt and its answer.
    pub context: usize,
    pub metrics: Mutex<Metrics>,
    /// How a device failed, until a step succeeds again.
    pub fault: Mutex<Option<String>>,
    /// `None` only wakes the thread.
    queue: Sender<Option<Answer>>,
    queued: AtomicUsize,
    is_stopping: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Service {
    /// Loads the model, for `parallel` answers at once. The service lasts as long as the process.
    pub fn start(options: &ServiceOptions, parallel: usize, needs_template: bool) -> Result<&'static Self> {
        let (model, drafting) = (options.model.open()?, options.speculation.open(options.model.access())?);
        let (vocabulary, sampling) = (Vocabulary::new(&model)?, Sampling::of(&model)?);
        match (vocabulary.tokenizer.has_chat_template(), needs_template) {
            (true, _) => {}
            (false, true) => {
                return Err(Error::Invalid("the model has no chat template; `run` continues text".into()));
            }
            (false, false) => {
                console::warn("the model has no chat template, so only /v1/completions will work")
            }
        }

        let (config, mut loading) = (model.config(), options.model.loading.clone());
        let has_own_memory = model.is_recurrent() || model.window().is_some();
        loading.sequences = Some(parallel + if has_own_memory { 0 } else { SPARE_SEQUENCES });
        loading.checkpoints = if model.is_recurrent() { parallel + SPARE_CHECKPOINTS } else { 0 };
        loading.window_reach = WINDOW_REACH;
        let preferred =
            config.trained_context.saturating_mul(parallel).min(config.max_context).min(DEFAULT_CONTEXT);
        let placed =
            loading.place(loading.open_devices()?, Output::LastLogits, &model, &drafting, [1, preferred])?;
        let mut engine = placed.load_engine()?;
        // The first pass allocates the scratch, so a lack of memory shows now.
        let sequence = engine.add()?;
        engine.step(Batch::new(Readout::Likeliest(1)).push(sequence, &[0]))?;
        engine.remove(sequence)?;

        let pool = engine.options().cache.context;
        let context = pool.min(config.trained_context.max(pool / parallel));
        let (scheduler, (queue, answers)) = (Scheduler::new(engine, parallel)?, mpsc::channel());
        let (metrics, fault, queued, is_stopping, thread) = Default::default();
        let service =
            Self { vocabulary, sampling, context, metrics, fault, queue, queued, is_stopping, thread };
        let service: &Self = Box::leak(Box::new(service));
        let thread = thread::Builder::new().name("engine".into()).stack_size(super::STACK_BYTES);
        let thread = thread.spawn(move || service.work(scheduler, &answers));
        *service.thread.lock() = Some(thread.map_err(|cause| Error::io("the engine's thread", cause))?);
        Ok(service)
    }

    /// Checks a request and queues its answer. Tokenizing a long prompt may take a second.
    pub fn ask(&'static self, body: Value, is_chat: bool) -> Result<(Events, Manner), Failure> {
        let asked = Instant::now();
        let request = Request::read(self, body, is_chat)?;
        let manner = request.manner;
        let (answer, events) = Answer::new(self, request, asked);
        self.queued.fetch_add(1, Relaxed);
        // If the thread has gone, the events say so.
        self.queue.send(Some(answer)).ok();
        Ok((events, manner))
    }

    /// Why it can't answer, if it can't.
    pub fn check(&self) -> Result<(), String> {
        match (&*self.fault.lock(), &*self.thread.lock()) {
            (Some(fault), _) => Err(fault.clone()),
            (None, Some(thread)) if !thread.is_finished() => Ok(()),
            _ => Err("the engine has stopped".into()),
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    /// Fails the answers that are left, waits for the pass that is under way, and frees the devices.
    pub fn stop(&self) -> Result<()> {
        let health = self.check();
        self.is_stopping.store(true, Relaxed);
        self.queue.send(None).ok();
        let thread = self.thread.lock().take();
        thread.map(JoinHandle::join);
        health.map_err(Error::Invalid)
    }

    fn work(&self, mut scheduler: Scheduler<Answer>, answers: &Receiver<Option<Answer>>) {
        while !(scheduler.is_idle() && self.is_stopping()) {
            let first = if scheduler.is_idle() { answers.recv().ok() } else { None };
            for answer in first.into_iter().chain(answers.try_iter()).flatten() {
                self.queued.fetch_sub(1, Relaxed);
                scheduler.submit(answer);
            }
            let before = scheduler.load().steps;
            match scheduler.step(&|| self.queued.load(Relaxed) > 0) {
                Err(error) => console::warn(format_args!("a pass failed: {error}")),
                Ok(()) if scheduler.load().steps > before => *self.fault.lock() = None,
                Ok(()) => {}
            }
            self.metrics.lock().load = scheduler.load();
        }
    }
}
