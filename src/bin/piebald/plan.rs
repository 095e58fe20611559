//! `piebald plan`: how one or more models would be split, from their headers alone.

use std::path::{Path, PathBuf};

use piebald::{
    DType, Error, Result,
    engine::{Setup, SpeculativeSpeed},
    io::{self, Access},
    model::{Model, Output, mark_shared},
    plan::{self, DeviceBudget, ModelPlan, Plan, PlanOptions, Prediction, Rig, RoleTypes},
};
use serde_json::{Value, json};

use crate::{
    console, fit,
    loading::{locate, warn_of},
    options::{DEFAULT_MODEL, LoadOptions},
    speculation::SpeculationOptions,
    values,
};

#[derive(clap::Args)]
pub struct Args {
    /// Plan for the cards that this file describes, instead of this machine's
    #[arg(long, value_name = "FILE")]
    rig: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// A model, as for `run`; its tensor data may be missing. Several are planned to be resident together
    #[arg(short, long = "model", value_name = "MODEL", default_value = DEFAULT_MODEL, help_heading = "Model")]
    models: Vec<PathBuf>,
    /// As for `run`; it changes nothing in a plan
    #[arg(long, hide = true)]
    no_mmap: bool,
    /// The chance that a draft is accepted, for the speed with speculation
    #[arg(long, value_name = "P", default_value_t = 0.7, allow_negative_numbers = true, value_parser = values::probability)]
    acceptance: f64,
    #[command(flatten)]
    speculation: SpeculationOptions,
    #[command(flatten, next_help_heading = "Model")]
    loading: LoadOptions,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if self.models.len() > 1 && self.speculation.is_asked() {
            return Err(Error::Invalid(
                "speculation is planned for one -m; give its draft model with -md".into(),
            ));
        }
        let (plan, speculative) = self.plan()?;
        if self.json {
            let mut object = as_json(&plan);
            object["predicted_speculative_tps"] = speculative.map(|speed| speed.tps).into();
            object["speculation"] = speculative.map(speculation_json).into();
            console::print_line(object)?;
        } else {
            console::print(&plan)?;
            speculative.iter().try_for_each(|speed| console::print(format_args!("\n{speed}")))?;
        }
        warn_of(&plan);
        self.loading.fit.check_target(&plan)
    }

    fn plan(&self) -> Result<(Plan, Option<SpeculativeSpeed>)> {
        let mut group = Vec::new();
        for name in &self.models {
            let model = Model::open(locate(name)?, Access::HeadersOnly)?;
            let options = self.loading.session_options(&model, 1, model.config().default_context())?;
            group.push((name.to_string_lossy(), model, options));
        }
        let (rig, mut pins) = self.rig()?;
        pins.alternatives = true;
        if let [(name, model, options)] = &mut group[..] {
            let drafting = self.speculation.open(Access::HeadersOnly)?;
            options.speculation = drafting.speculation;
            let setup = Setup::plan(
                name,
                model,
                drafting.draft.as_ref(),
                options,
                Output::LastLogits,
                (&rig, &pins),
            )?;
            return setup.predict(&rig, self.acceptance).map(|speed| (setup.plan, speed));
        }
        let workloads =
            group.iter().map(|(name, model, options)| model.workload(name, options, Output::LastLogits));
        let mut workloads = workloads.collect::<Result<Vec<_>>>()?;
        mark_shared(&mut group.iter().map(|(_, model, _)| model).zip(&mut workloads).collect::<Vec<_>>());
        Ok((plan::plan(&workloads, &rig, &pins)?, None))
    }

    fn rig(&self) -> Result<(Rig, PlanOptions)> {
        if let Some(path) = &self.rig {
            let rig = read_rig(path, &self.loading.device_list())?;
            let options = self.loading.plan_options(rig.devices().len())?;
            return Ok((rig, options));
        }
        let context = self.loading.open_devices()?;
        let options = self.loading.plan_options(context.devices().len())?;
        Ok((fit::survey(&context, &options, true)?, options))
    }
}

fn read_rig(path: &Path, devices: &str) -> Result<Rig> {
    Rig::parse(&io::read_text(path)?, devices).map_err(|error| Error::format(path, error.to_string()))
}

fn as_json(plan: &Plan) -> Value {
    let mut object = speeds(&plan.prediction);
    object["mode"] = plan.mode.name().into();
    object["exchange"] = plan.exchange.name().into();
    object["devices"] = plan.devices.iter().map(device_json).collect();
    object["models"] = plan.models.iter().map(model_json).collect();
    object["weight_error"] = plan.weight_error.into();
    object["reaches_target"] = plan.reaches_target.into();
    object["warnings"] = plan.warnings.clone().into();
    object["alternatives"] = plan.alternatives.iter().map(as_json).collect();
    object
}

fn speeds(prediction: &Prediction) -> Value {
    json!({
        "roofline_tps": prediction.roofline_tps,
        "predicted_tps": prediction.decode_tps,
        "predicted_prefill_tps": prediction.prefill_tps,
        "predicted_pipelined_prefill_tps": prediction.pipelined_prefill_tps,
        "prefill_link_seconds": prediction.prefill_link_seconds,
        "prefill_link_hidden_seconds": prediction.prefill_link_hidden_seconds,
        "kernels": prediction.kernels,
        "launches": prediction.launches,
        "exchanges": prediction.exchanges,
    })
}

fn speculation_json(speed: SpeculativeSpeed) -> Value {
    json!({
        "type": speed.kind.name(),
        "acceptance": speed.acceptance,
        "drafts": speed.drafts,
        "round_cost": speed.round_cost,
    })
}

fn names(types: &[DType]) -> Value {
    types.iter().map(|dtype| dtype.name()).collect()
}

fn device_json(device: &DeviceBudget) -> Value {
    json!({
        "id": device.id,
        "name": device.name,
        "share": device.share,
        "types": names(&device.types),
        "weight_bytes": device.weight_bytes,
        "state_bytes": device.state_bytes,
        "scratch_bytes": device.scratch_bytes,
        "overhead_bytes": device.overhead_bytes,
        "total_bytes": device.total_bytes,
        "reserve_bytes": device.reserve_bytes,
        "memory_bytes": device.memory_bytes,
        "read_bytes": device.read_bytes,
        "bandwidth_gbs": device.bandwidth_gbs,
        "basis": device.basis.name(),
    })
}

fn model_json(model: &ModelPlan) -> Value {
    let options = &model.options;
    let slice_types = options.slice_types.iter().map(|dtype| dtype.map_or("default", DType::name));
    let mut object = speeds(&model.prediction);
    object["model"] = model.name.clone().into();
    object["types"] = names(&model.types());
    object["reason"] = model.reason.name().into();
    object["tensor_split"] = options.shares.clone().into();
    object["slice_types"] = slice_types.collect();
    object["cpu_layers"] = options.host_layers.into();
    object["n_cpu_moe"] = options.host_experts.into();
    object["cpu_moe_mode"] = if options.expert_host.is_some() { "shared" } else { "layers" }.into();
    object["shared_tensors"] = model.shared_names().len().into();
    object["bits"] = model.bits.into();
    let role_json = |RoleTypes { role, device, types, .. }: &RoleTypes| {
        let types: Value = types.iter().map(|&(dtype, part)| (dtype.name(), part)).collect();
        json!({"role": role, "device": device, "types": types})
    };
    let mix = model.summary.as_ref().map(|summary| {
        json!({
            "roles": summary.roles.iter().map(role_json).collect::<Value>(),
            "measured": summary.is_measured,
            "cost": summary.cost,
            "uniform_type": summary.uniform.map(|(dtype, _)| dtype.name()),
            "uniform_cost": summary.uniform.map(|(_, cost)| cost),
        })
    });
    object["mix"] = mix.into();
    object
}
