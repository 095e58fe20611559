//! Plans a model together with what speculation adds to it: a drafter, its cache, and states to go back to.

use std::fmt;

use super::{DraftKind, EngineOptions, Speculation, pacing::DRAFTER_CHANCE};
use crate::model::{DraftHead, Model, Output, PassShape, Readout};
use crate::plan::{self, Plan, PlanOptions, Rig};
use crate::{Error, Graph, Result, TensorSpec};

/// How many times the error a model may get to make room for speculation, if it is narrowed anyway. That is one bit, which a
/// drafter more than pays for in speed.
const ERROR_FOR_DRAFTS: f64 = 4.0;

/// All that an engine is loaded from.
#[derive(Clone)]
#[non_exhaustive]
pub struct Setup {
    /// The model, with its drafter if it has one.
    pub model: Model,
    /// The options, with the rollback that the drafts need and the plan's way to exchange.
    pub options: EngineOptions,
    /// The plan. A draft model is the second of its models, and its prediction is that of a plain token of the first.
    pub plan: Plan,
}

/// What drafts are predicted to gain, with the context half full. None of it is measured.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SpeculativeSpeed {
    /// Where the drafts come from.
    pub kind: DraftKind,
    /// The assumed chance that a draft is accepted if those before it were.
    pub acceptance: f64,
    /// The drafts of a round: the pinned number, or else the best one.
    pub drafts: usize,
    /// The time of a round, in plain tokens.
    pub round_cost: f64,
    /// Tokens per second.
    pub tps: f64,
}

impl Setup {
    /// Plans `model`, with the drafter that the options' [`Speculation`] asks for. With `auto` that is `draft` if there
    /// is one, and otherwise the model's MTP block.
    ///
    /// The model keeps the split and the types that it would have without speculation, and so its very logits. If the
    /// drafter has room only with another split, it takes that, with a warning. A drafter that would change the
    /// model's types, or put more layers on the CPU, or lose more time than it wins by moving experts there, is left out with a warning.
    /// But a model that the planner narrows fills its devices, so it gives up to a bit a weight for a drafter, with a warning.
    pub fn plan(
        name: &str,
        model: &Model,
        draft: Option<&Model>,
        options: &EngineOptions,
        output: Output,
        (rig, pins): (&Rig, &PlanOptions),
    ) -> Result<Self> {
        let (mut asked, mut warnings) = (options.speculation, Vec::new());
        asked.check()?;
        let checked = options.longest_run(model).saturating_sub(1);
        if asked.most_drafts() > checked
            && (asked.drafts.is_some() || asked.kind != DraftKind::Auto || draft.is_some())
        {
            warnings.push(format!("the batch and the context leave a pass room for only {checked} drafts"));
        }
        asked.drafts = if checked == 0 { Some(0) } else { asked.drafts.map(|drafts| drafts.min(checked)) };
        let choices = choices(model, draft, asked, &mut warnings)?;
        let without = EngineOptions { speculation: Speculation::NONE, ..options.clone() };
        let plan = plan::plan(&[model.workload(name, &without, output)?], rig, pins)?;
        let mut setup = Self { model: model.clone(), options: without, plan };

        let mut left_out = Vec::new();
        for model in choices {
            let mut options = EngineOptions { speculation: asked, ..options.clone() };
            if model.needs_rollback() {
                options.cache.rollback =
                    options.cache.rollback.saturating_add(asked.most_drafts().min(checked));
            }
            if let Some(found) = setup.beside(name, &model, &options, output, (rig, pins))? {
                setup = found;
                break;
            }
            left_out.push(what_it_adds(&model)?);
        }
        let has_drafter = setup.model.has_drafter();
        // Of a drafter that is left out, its coarse head goes without saying.
        left_out.retain(|&what| what != COARSE_HEAD || has_drafter);
        left_out.dedup();
        warnings.extend((!left_out.is_empty()).then(|| {
            let what = left_out.join(", nor for ");
            let remedy = "narrower types or a shorter context would make room";
            format!("there is no room for {what}, so {name} runs without; {remedy}")
        }));
        if setup.options.most_drafts(&setup.model) > Speculation::EXACT_DRAFTS {
            warnings.push(format!(
                "a pass with over {} drafts rounds differently from a plain one, so a near tie may change the text",
                Speculation::EXACT_DRAFTS
            ));
        }
        setup.plan.warnings.extend(warnings);
        setup.options.compile.exchange = setup.plan.exchange;
        Ok(setup)
    }

    /// The setup for `model`, which is this setup's plain one with a drafter or with more states, if that fits.
    fn beside(
        &self,
        name: &str,
        model: &Model,
        options: &EngineOptions,
        output: Output,
        (rig, pins): (&Rig, &PlanOptions),
    ) -> Result<Option<Self>> {
        let (plain, own) = (&self.plan, &self.plan.models[0]);
        if !model.has_drafter() && options.cache == self.options.cache {
            return Ok(Some(Self { model: model.clone(), options: options.clone(), plan: plain.clone() }));
        }
        let mut workloads = vec![model.workload(name, options, output)?];
        if let Some(draft) = model.draft_model() {
            let workload = draft.workload("the draft model", &options.for_draft_model(), Output::Token);
            workloads.push(workload.map_err(|error| Error::format(draft.file().path(), error.to_string()))?);
        }
        let (mut anew, mut alike) = (pins.clone(), pins.clone());
        (anew.alternatives, alike.alternatives, alike.target_tps) = (false, false, None);
        (alike.mode, alike.main) = (Some(plain.mode), Some(own.options.main));
        alike.shares.clone_from(&own.options.shares);
        alike.allowed_types.retain(|_| pins.bits.is_some());
        // N-grams match too seldom to be worth any quality, unless they were asked for.
        let is_wanted = model.has_drafter() || options.speculation.kind != DraftKind::Auto;
        let error = if is_wanted { ERROR_FOR_DRAFTS } else { 1.0 };
        // The model's own layers are settled, and a draft model's all go on the cards.
        alike.card_layers = None;

        for (pins, settled) in [(alike, Some(own.clone())), (anew, None)] {
            let is_alike = settled.is_some();
            workloads[0].settled = settled;
            let mut plan = match plan::plan(&workloads, rig, &pins) {
                Err(Error::DoesNotFit { .. }) => continue,
                plan => plan?,
            };
            let (target, draft) = (&plan.models[0], plan.models.get(1));
            let keeps_up = plan.reaches_target || !plain.reaches_target;
            if !keeps_up
                || !(is_alike || target.is_within(error, own))
                || draft.is_some_and(|draft| draft.options.host_layers > 0)
            {
                continue;
            }
            if is_alike {
                (plan.reaches_target, plan.warnings) = (plain.reaches_target, plain.warnings.clone());
            } else if !target.is_as_fine_as(own) {
                plan.warnings.push(format!(
                    "to make room for speculation {name} has {:.2} bits a weight, where --spec-type none gives {:.2}",
                    target.bits, own.bits
                ));
            } else {
                plan.warnings.push(format!(
                    "to make room for speculation {name} is split differently, so it rounds differently"
                ));
            }
            let token = self.model.pass_graph(options.cache, PassShape::new(1, 1, Readout::Likeliest(1)))?;
            plan.models[0].prediction.decode_tps = seconds(&plan, &token.graph, options, rig)?.recip();
            plan.prediction = plan.models[0].prediction;
            plan.alternatives.clone_from(&plain.alternatives);
            let setup = Self { model: model.clone(), options: options.clone(), plan };
            return Ok(setup.is_worth_its_room(plain, rig)?.then_some(setup));
        }
        Ok(None)
    }

    /// Speculation that wasn't asked for may send more experts to main memory only if its drafter wins that time back.
    /// N-grams match too seldom to count on.
    fn is_worth_its_room(&self, plain: &Plan, rig: &Rig) -> Result<bool> {
        let is_asked = self.options.speculation.kind != DraftKind::Auto || self.model.draft_model().is_some();
        if is_asked || self.plan.models[0].options.host_experts <= plain.models[0].options.host_experts {
            return Ok(true);
        }
        let speed = self.predict(rig, DRAFTER_CHANCE)?.filter(|_| self.model.has_drafter());
        Ok(speed.is_some_and(|speed| speed.tps > plain.prediction.decode_tps))
    }

    /// Where the tensors go, for [`Engine::load`](super::Engine::load).
    pub fn tensors(&self) -> Vec<TensorSpec> {
        tensors(&self.plan)
    }

    /// The speed if each draft has this chance of being accepted, or `None` without speculation. With no drafter, that
    /// is the speed while n-grams match.
    pub fn predict(&self, rig: &Rig, acceptance: f64) -> Result<Option<SpeculativeSpeed>> {
        if !(0.0..=1.0).contains(&acceptance) {
            return Err(Error::Invalid(format!("the acceptance must be from 0 to 1, not {acceptance}")));
        }
        let Self { model, options, plan } = self;
        let (most, readout) = (options.most_drafts(model), Readout::Likeliest(1));
        let kind = match model.draft_model() {
            _ if most == 0 => return Ok(None),
            Some(_) => DraftKind::Model,
            None if model.uses_mtp() => DraftKind::Mtp,
            None => DraftKind::Ngram,
        };
        let least = if options.speculation.drafts.is_some() { most } else { 0 };
        let speeds = (least..=most).map(|drafts| {
            let mut shape = PassShape::round(drafts, readout);
            shape.drafts = if model.has_drafter() { drafts } else { 0 };
            let seconds = seconds(plan, &model.pass_graph(options.cache, shape)?.graph, options, rig)?;
            let tokens: f64 = (0..=drafts).map(|accepted| acceptance.powi(accepted as i32)).sum();
            let round_cost = seconds * plan.prediction.decode_tps;
            Ok(SpeculativeSpeed { kind, acceptance, drafts, round_cost, tps: tokens / seconds })
        });
        Ok(speeds.collect::<Result<Vec<_>>>()?.into_iter().max_by(|a, b| a.tps.total_cmp(&b.tps)))
    }
}

/// The model with each drafter that may be had, best first. Without one, it stands for n-grams.
fn choices(
    model: &Model,
    draft: Option<&Model>,
    asked: Speculation,
    warnings: &mut Vec<String>,
) -> Result<Vec<Model>> {
    let kind = asked.kind;
    if draft.is_some() && !matches!(kind, DraftKind::Auto | DraftKind::Model) {
        warnings.push(format!("the draft model is not used, as the kind of draft is {kind}"));
    }
    let mut choices = Vec::new();
    let mut add = |with: &dyn Fn(DraftHead) -> Result<Model>| {
        let best = with(DraftHead::Auto)?;
        let exact = best.has_coarse_head()?.then(|| with(DraftHead::Exact)).transpose()?;
        choices.extend([best].into_iter().chain(exact));
        Ok(())
    };
    match (kind, draft) {
        (DraftKind::Auto | DraftKind::Model, Some(draft)) => add(&|head| model.with_draft(draft, head))?,
        (DraftKind::Model, None) => {
            return Err(Error::Invalid(format!("the kind of draft {kind} needs a draft model")));
        }
        (DraftKind::Mtp, _) => add(&|head| model.with_mtp(head))?,
        _ => {}
    }
    if kind == DraftKind::Auto
        && model.has_mtp_block()
        && let Err(error) = add(&|head| model.with_mtp(head))
    {
        warnings.push(format!("the MTP block can't be used: {error}"));
    }
    choices.extend(asked.uses_ngrams().then(|| model.clone()));
    Ok(if asked.most_drafts() == 0 { Vec::new() } else { choices })
}

const COARSE_HEAD: &str = "a coarse head for drafts";

/// What a choice needs beyond the next.
fn what_it_adds(model: &Model) -> Result<&'static str> {
    Ok(match model.draft_model() {
        _ if model.has_coarse_head()? => COARSE_HEAD,
        Some(_) => "the draft model",
        None if model.uses_mtp() => "the MTP block",
        None => "the states that n-gram drafts need",
    })
}

fn tensors(plan: &Plan) -> Vec<TensorSpec> {
    plan.models.iter().flat_map(|model| model.placement.tensors()).cloned().collect()
}

fn seconds(plan: &Plan, graph: &Graph, options: &EngineOptions, rig: &Rig) -> Result<f64> {
    let mut compile = options.compile.clone();
    compile.exchange = plan.exchange;
    plan::predict_seconds(graph, &tensors(plan), rig, &compile)
}

impl fmt::Display for SpeculativeSpeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, acceptance, drafts, round_cost, tps } = self;
        writeln!(
            f,
            "speculation: {kind}{}",
            if *kind == DraftKind::Ngram { ", while they match" } else { "" }
        )?;
        writeln!(f, "  decode   {tps:>9.1} tokens/s predicted at an acceptance of {acceptance}")?;
        writeln!(f, "  per round: drafts {drafts}, the time of {round_cost:.2} plain tokens")
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Setup").field("options", &self.options).field("plan", &self.plan).finish()
    }
}
