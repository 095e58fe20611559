//! What the user asks of placement.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use crate::{DType, DeviceId, Error, Result};

/// How a model is shared out among devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SplitMode {
    /// Everything on the main device.
    None,
    /// Whole layers on each device. Devices take turns, with one copy at each boundary.
    Layer,
    /// Each matrix cut by rows, with a broadcast and a gather around it. All else is on the main device.
    Row,
    /// Paired row and column cuts, with attention and its cache cut by head: two exchanges per layer.
    #[default]
    Tensor,
}

impl SplitMode {
    /// Every mode.
    pub const ALL: &[SplitMode] = &[Self::None, Self::Layer, Self::Row, Self::Tensor];

    /// The lower-case name, as flags and JSON spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Layer => "layer",
            Self::Row => "row",
            Self::Tensor => "tensor",
        }
    }
}

impl fmt::Display for SplitMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for SplitMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mode = Self::ALL.iter().find(|mode| mode.name().eq_ignore_ascii_case(text.trim()));
        mode.copied().ok_or_else(|| {
            Error::Invalid(format!("unknown split mode {text:?}; the modes are none, layer, row, tensor"))
        })
    }
}

/// The choices behind a [`Placement`](super::Placement).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PlaceOptions {
    /// How to share the model out.
    pub mode: SplitMode,
    /// The devices to use.
    pub devices: Vec<DeviceId>,
    /// Each device's share, at any scale. Empty means equal shares.
    pub shares: Vec<f64>,
    /// The type of the layers' matrices on each device. Empty, or `None` for a device, leaves it to `quant`.
    pub slice_types: Vec<Option<DType>>,
    /// The type of the layers' matrices where there is no slice type. `None` keeps each one's own.
    pub quant: Option<DType>,
    /// By the name of one of the layers' matrices: its own type on each device, and then in main memory. It goes before
    /// the two above, but only they decide where the cuts fall. A list may be short.
    pub matrix_types: Arc<BTreeMap<String, Vec<DType>>>,
    /// The type of the output head. `None` keeps its own.
    pub output_type: Option<DType>,
    /// The position in `devices` of the one that runs what isn't split. If its share is zero, the first
    /// device with a share does.
    pub main: usize,
    /// How many of the first layers stay in main memory and run on the CPU.
    pub host_layers: usize,
    /// How many of the next layers have their experts there, and all else on the devices.
    pub host_experts: usize,
    /// The [CPU](crate::Context::host), if it is to take those as a share of every layer's experts instead, and so
    /// work while the devices do. It must not have a share of its own.
    pub expert_host: Option<DeviceId>,
}

impl PlaceOptions {
    /// Equal shares of unconverted weights.
    pub fn new(mode: SplitMode, devices: impl IntoIterator<Item = DeviceId>) -> Self {
        Self { mode, devices: devices.into_iter().collect(), ..Self::default() }
    }

    /// Refuses counts that don't match, shares that aren't numbers, and types that can't hold weights.
    pub fn check(&self) -> Result<()> {
        let count = self.devices.len();
        let invalid = |message: String| Err(Error::Invalid(message));
        if count == 0 || (1..count).any(|at| self.devices[..at].contains(&self.devices[at])) {
            return invalid(format!("placement needs one or more different devices, not {:?}", self.devices));
        }
        for (what, len) in [("shares", self.shares.len()), ("slice types", self.slice_types.len())] {
            if len != 0 && len != count {
                return invalid(format!(
                    "the number of {what} is {len}, but of devices {count}; give one per device"
                ));
            }
        }
        let total: f64 = self.shares.iter().sum();
        if self.shares.iter().any(|&share| share < 0.0)
            || !total.is_finite()
            || (total == 0.0 && !self.shares.is_empty())
        {
            return invalid(format!(
                "the shares {:?} must be finite, none negative and one above zero",
                self.shares
            ));
        }
        let has_share =
            |host| (0..count).any(|at| self.devices[at] == host && self.shares.get(at) != Some(&0.0));
        if let Some(host) = self.expert_host.filter(|&host| has_share(host)) {
            return invalid(format!("{host} has a share of the model, so it can't take experts beside that"));
        }
        if self.main >= count {
            return invalid(format!(
                "the main device is {}, but the choices are 0 to {}",
                self.main,
                count - 1
            ));
        }
        let mut types = self.slice_types.iter().chain([&self.quant, &self.output_type]).flatten();
        types.clone().try_for_each(|dtype| dtype.check_quantizer())?;
        if let Some(dtype) = types.find(|dtype| dtype.is_integer()) {
            let valid: Vec<_> = DType::ALL
                .iter()
                .filter(|dtype| !dtype.is_integer() && dtype.has_quantizer())
                .map(|dtype| dtype.name())
                .collect();
            return invalid(format!("{dtype} can't hold weights; the choices are {}", valid.join(", ")));
        }
        Ok(())
    }
}
