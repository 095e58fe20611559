//! What is to be planned, and what the user insists on.

use std::collections::HashMap;

use super::{ModelPlan, Sensitivity, mix};
use crate::{CompileOptions, DType, DeviceId, Error, Graph, PlaceOptions, Result, SplitMode};

/// One model, as the graphs that will be compiled for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Workload {
    /// What to call it.
    pub name: String,
    /// The graph of one token. Its tensors are what gets placed.
    pub decode: Graph,
    /// The graph of the largest batch over the same tensors, with the batch's length.
    pub prefill: Option<(Graph, usize)>,
    /// Bytes to add to each graph's scratch on each device, to cover variants that may take its place.
    pub scratch_margin: usize,
    /// Whether its graphs take turns in one scratch. A device then needs the largest of their scratches, and
    /// otherwise their sum.
    pub shares_scratch: bool,
    /// By tensor name: any number that identifies its contents. Weights of several workloads that agree in
    /// this, in name and in description are one tensor, which is counted and stored once.
    pub origins: HashMap<String, u128>,
    /// By the name of a matrix: how much it matters. Those that are left out count alike.
    pub sensitivities: HashMap<String, Sensitivity>,
    /// This model's part of an earlier plan, such as its group's. Its placement and types then stay as they
    /// are, whatever room there seems to be and whatever the options allow.
    pub settled: Option<ModelPlan>,
}

impl Workload {
    /// A model that only decodes, and shares nothing.
    pub fn new(name: impl Into<String>, decode: Graph) -> Self {
        Self {
            name: name.into(),
            decode,
            prefill: None,
            scratch_margin: 0,
            shares_scratch: false,
            origins: HashMap::new(),
            sensitivities: HashMap::new(),
            settled: None,
        }
    }

    /// The scratch that it needs on a device, from that of each graph there. `prefill` is ignored without such
    /// a graph.
    pub(super) fn scratch(&self, decode: u64, prefill: u64) -> u64 {
        match self.prefill {
            None => decode,
            Some(_) if self.shares_scratch => decode.max(prefill),
            Some(_) => decode.saturating_add(prefill),
        }
    }
}

/// What the user pins, and what the planner may do with the rest. Lists are in the order of the rig's devices.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PlanOptions {
    /// The split mode. A split mode uses every device that has a share.
    pub mode: Option<SplitMode>,
    /// The shares, at any scale. Empty leaves them open.
    pub shares: Vec<f64>,
    /// The slice types, as in [`PlaceOptions`]. Empty leaves them open, unless `quant` is set.
    pub slice_types: Vec<Option<DType>>,
    /// The type of the layers' matrices where there is no slice type.
    pub quant: Option<DType>,
    /// The mean bits that a value of the layers' matrices may take, with their types left open. It goes with neither
    /// of the two above.
    pub bits: Option<f64>,
    /// The type of the output head, which the planner itself never changes.
    pub output_type: Option<DType>,
    /// The position of the main device, which is then always used.
    pub main: Option<usize>,
    /// The most layers that are on the devices. The first ones then run on the CPU, as do any others that don't fit.
    pub card_layers: Option<usize>,
    /// How many layers' experts are in main memory. `None` leaves that open.
    pub host_experts: Option<usize>,
    /// Whether the CPU takes those as a share of every layer, or else has whole layers'. `None` takes the faster.
    pub spreads_experts: Option<bool>,
    /// The bytes to leave free on each device. Empty means 2% of a card's memory, and at most 256 MiB.
    pub reserve: Vec<u64>,
    /// The types that the layers' matrices may be narrowed to. Empty means that they keep theirs.
    pub allowed_types: Vec<DType>,
    /// The decode speed to reach, in tokens per second, at the cost of quality if need be.
    pub target_tps: Option<f64>,
    /// Widen FP8 matrices to `bf16` if every model still fits then.
    pub upcast: bool,
    /// Also find the best plan in each other mode.
    pub alternatives: bool,
    /// How the graphs will be compiled.
    pub compile: CompileOptions,
}

impl Default for PlanOptions {
    fn default() -> Self {
        Self {
            mode: None,
            shares: Vec::new(),
            slice_types: Vec::new(),
            quant: None,
            bits: None,
            output_type: None,
            main: None,
            card_layers: None,
            host_experts: None,
            spreads_experts: None,
            reserve: Vec::new(),
            allowed_types: Self::DEFAULT_TYPES.to_vec(),
            target_tps: None,
            upcast: false,
            alternatives: false,
            compile: CompileOptions::default(),
        }
    }
}

impl PlanOptions {
    /// The default of [`allowed_types`](Self::allowed_types).
    pub const DEFAULT_TYPES: &[DType] =
        &[DType::F16, DType::Q8_0, DType::Q6_K, DType::Q5_K, DType::Q4_K, DType::IQ4_XS, DType::Q3_K];

    /// Those of `count` devices that a plan with these pins may use.
    pub fn usable(&self, count: usize) -> Vec<DeviceId> {
        let is_usable = |&at: &usize| match self.mode {
            Some(SplitMode::None) => at == self.main.unwrap_or(0),
            _ => self.shares.get(at).is_none_or(|&share| share > 0.0),
        };
        (0..count).filter(is_usable).map(DeviceId).collect()
    }

    /// Whether a plan for `count` devices depends on how fast they are, and so on a probe.
    pub fn needs_speeds(&self, count: usize) -> bool {
        let is_settled = self.mode.is_some() && !self.shares.is_empty();
        self.target_tps.is_some() || (self.usable(count).len() > 1 && !is_settled)
    }

    pub(super) fn pins_types(&self) -> bool {
        self.quant.is_some() || !self.slice_types.is_empty() || self.bits.is_some()
    }

    /// The pins alone, as options for `count` devices.
    pub(super) fn pinned(&self, count: usize) -> PlaceOptions {
        PlaceOptions {
            shares: self.shares.clone(),
            slice_types: self.slice_types.clone(),
            quant: self.quant,
            output_type: self.output_type,
            main: self.main.unwrap_or(0),
            ..PlaceOptions::new(self.mode.unwrap_or_default(), (0..count).map(DeviceId))
        }
    }

    /// Refuses lists that don't suit `count` devices, and figures or types that make no sense.
    pub fn check(&self, count: usize) -> Result<()> {
        self.pinned(count).check()?;
        let invalid = |reason: String| Err(Error::Invalid(reason));
        if ![0, count].contains(&self.reserve.len()) {
            let len = self.reserve.len();
            return invalid(format!("there are {len} reserves for {count} devices; give one per device"));
        }
        mix::check_allowed(&self.allowed_types)?;
        if self.bits.is_some() && (self.quant.is_some() || !self.slice_types.is_empty() || self.upcast) {
            return invalid("a mean size leaves the types open: name none, and don't upcast".into());
        }
        match self.target_tps {
            Some(target) if !(target.is_finite() && target > 0.0) => {
                invalid(format!("the target is {target} tokens per second; it must be a number above 0"))
            }
            _ => Ok(()),
        }
    }
}
