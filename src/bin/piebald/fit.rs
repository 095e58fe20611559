//! The options that steer the planner and the quantisers, for every command that loads a model.

use std::{path::PathBuf, sync::Arc};

use piebald::{
    Context, Error, Result, SplitMode,
    io::Importance,
    model::SessionOptions,
    plan::{Plan, PlanOptions, Rig},
};

use crate::{profiles, values};

#[derive(clap::Args, Clone, Default)]
pub struct FitOptions {
    /// The memory to leave free, for all devices or for each [default: 2% of a card, at most 256]
    #[arg(long, value_name = "MIB,...", allow_hyphen_values = true)]
    reserve: Option<String>,
    /// The types that the planner may convert the layers' matrices to, or `none`
    /// [default: f16,q8_0,q6_k,q5_k,q4_k,iq4_xs,q3_k]
    #[arg(long, value_name = "LIST")]
    allow_types: Option<String>,
    /// Give up as little quality as it takes to decode X tokens per second
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = values::positive)]
    target_tps: Option<f64>,
    /// Keep the experts of N layers in main memory, also -ncmoe [default: planned]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = values::count_in(0..=usize::MAX >> 1))]
    n_cpu_moe: Option<usize>,
    /// Keep all experts there, also -cmoe
    #[arg(long, conflicts_with = "n_cpu_moe")]
    cpu_moe: bool,
    /// Which experts those are
    #[arg(long, value_name = "MODE", value_enum, ignore_case = true, default_value = "auto")]
    cpu_moe_mode: ExpertMode,
    /// Widen FP8 matrices to bf16 if that fits
    #[arg(long)]
    upcast: bool,
    /// An importance file, for quantising, for choosing types, and for giving the important neurons to the finer slice
    #[arg(long, value_name = "FILE")]
    pub imatrix: Option<PathBuf>,
    /// Leave the neurons in their order, whatever --imatrix says of them
    #[arg(long)]
    pub no_reorder: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum ExpertMode {
    /// All those of the first layers
    Layers,
    /// A share of every layer's, so that the CPU works while the cards do
    Shared,
    /// Whichever is predicted to be faster
    #[default]
    Auto,
}

impl FitOptions {
    /// Stops the planner from converting anything of its own accord.
    pub fn keep_types(&mut self) {
        (self.allow_types, self.upcast) = (Some("none".into()), false);
    }

    /// The same use of memory, with nothing that changes a weight.
    pub fn unconverted(&self) -> Self {
        let mut plain = Self { target_tps: None, imatrix: None, ..self.clone() };
        plain.keep_types();
        plain
    }

    /// Adds these options to the pins for `count` devices.
    pub fn steer(&self, options: &mut PlanOptions, count: usize) -> Result<()> {
        (options.target_tps, options.upcast) = (self.target_tps, self.upcast);
        options.host_experts = self.n_cpu_moe.or(self.cpu_moe.then_some(usize::MAX));
        options.spreads_experts =
            (self.cpu_moe_mode != ExpertMode::Auto).then_some(self.cpu_moe_mode == ExpertMode::Shared);
        if let Some(list) = &self.reserve {
            let is_for_all = values::items(list).count() == 1;
            let list = if is_for_all { format!("{list},").repeat(count) } else { list.clone() };
            options.reserve = values::per_device("--reserve", &list, count, values::mebibytes)?;
        }
        if let Some(list) = &self.allow_types {
            options.allowed_types = values::allowed_types(list)?;
        }
        // Only tensor mode can give the important neurons to the finer of two types that the user has chosen.
        let types_differ = options.slice_types.windows(2).any(|pair| pair[0] != pair[1]);
        if self.imatrix.is_some() && types_differ {
            options.mode.get_or_insert(SplitMode::Tensor);
        }
        Ok(())
    }

    /// Reads the importance file, if there is one.
    pub fn calibrate(&self, options: &mut SessionOptions) -> Result<()> {
        options.importance = self.imatrix.as_ref().map(Importance::open).transpose()?.map(Arc::new);
        options.reorder = !self.no_reorder;
        Ok(())
    }

    /// Refuses a plan that misses `--target-tps`.
    pub fn check_target(&self, plan: &Plan) -> Result<()> {
        let Some(target) = self.target_tps.filter(|_| !plan.reaches_target) else { return Ok(()) };
        Err(Error::Invalid(format!(
            "no-go: no plan reaches {target} tokens/s; the best is a predicted {:.1}, in split mode {}",
            plan.prediction.decode_tps, plan.mode
        )))
    }
}

/// Describes open devices. They are probed if the plan depends on their speed, or if its speed `is_shown`.
pub fn survey(context: &Context, options: &PlanOptions, is_shown: bool) -> Result<Rig> {
    let usable = options.usable(context.devices().len());
    let devices = usable.iter().map(|&device| context.info(device).cloned()).collect::<Result<Vec<_>>>()?;
    // Listings of one device are equally fast, whatever that is.
    let are_alike = devices.iter().all(|device| device.id == devices[0].id) && options.target_tps.is_none();
    let needs_speeds = options.needs_speeds(context.devices().len()) && !are_alike;
    let measured = if needs_speeds || is_shown { profiles::covering(&devices) } else { profiles::load() };
    Rig::survey(context, &measured)
}
