//! The simulated machine: the rig file, the faults asked for, and each architecture's limits.

use serde::Deserialize;

pub const MIB: u64 = 1 << 20;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rig {
    #[serde(default)]
    pub peer_access: bool,
    pub link_gbs: f64,
    pub link_latency_us: f64,
    pub launch_latency_us: f64,
    #[serde(default = "default_exchange_latency_us")]
    pub exchange_latency_us: f64,
    #[serde(default, rename = "device")]
    pub cards: Vec<Card>,
    #[serde(default)]
    pub faults: Faults,
    /// A hash of the file, so that the cards of different rigs have different UUIDs.
    #[serde(skip)]
    pub fingerprint: u64,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    pub name: String,
    pub compute_capability: Capability,
    pub memory_mib: u32,
    pub bandwidth_gbs: f64,
    pub multiprocessors: u32,
    #[serde(default = "default_context_mib")]
    pub context_mib: u32,
    /// A data sheet's boost clock and dense tensor-core rates, the second with f32 sums.
    pub clock_mhz: Option<f64>,
    pub int8_tops: Option<f64>,
    pub f16_tflops: Option<f64>,
}

fn default_exchange_latency_us() -> f64 {
    5.0
}

fn default_context_mib() -> u32 {
    128
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    /// Which device or pinned allocation of the process fails, counting from 1.
    pub fail_allocation: Option<u64>,
    /// Copies to a peer are lost, and kernels' stores too.
    pub drop_peer_writes: bool,
    pub drop_peer_stores: bool,
    drop_mapped_writes: bool,
    drop_mapped_writes_after_kernels: Option<u64>,
    pub lose_device: Option<usize>,
    /// How many kernels `lose_device` runs before it is lost.
    pub lose_after_kernels: u64,
    /// It becomes `None` once the device has stalled.
    pub stall_device: Option<usize>,
    pub stall_after_kernels: u64,
    pub stall_seconds: f64,
}

impl Faults {
    /// Whether stores to pinned memory are lost, on a card that has run so many kernels.
    pub fn drops_mapped_writes(&self, kernels: u64) -> bool {
        self.drop_mapped_writes_after_kernels.map_or(self.drop_mapped_writes, |after| kernels >= after)
    }
}

/// A compute capability as in `sm_86`: ten times the major number, plus the minor.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Capability(pub u32);

impl TryFrom<String> for Capability {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parts = text.split_once('.').map(|(major, minor)| (major.parse::<u8>(), minor.parse::<u8>()));
        match parts {
            Some((Ok(major), Ok(minor @ 0..10))) => Ok(Self(u32::from(major) * 10 + u32::from(minor))),
            _ => Err(format!("compute capability \"{text}\" is not of the form \"8.6\"")),
        }
    }
}

impl std::fmt::Display for Capability {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0 / 10, self.0 % 10)
    }
}

/// What one multiprocessor holds, from the programming guide's table of compute capabilities.
pub struct Limits {
    pub threads: u32,
    pub blocks: u32,
    pub shared: u32,
    /// The most shared memory that a block can opt in to.
    pub shared_per_block: u32,
    /// Shared memory that the system takes for each block.
    pub shared_reserved: u32,
}

impl Capability {
    pub fn limits(self) -> Limits {
        let (threads, blocks, shared_kib, block_kib) = match self.0 {
            ..70 => (2048, 32, 64, 48),
            70..75 => (2048, 32, 96, 96),
            75..80 => (1024, 16, 64, 64),
            80 => (2048, 32, 164, 163),
            87 => (1536, 16, 164, 163),
            81..89 => (1536, 16, 100, 99),
            90..110 => (2048, 32, 228, 227),
            110..120 => (1536, 24, 228, 227),
            89 | 120.. => (1536, 24, 100, 99),
        };
        let shared_reserved = if self.0 >= 80 { 1024 } else { 0 };
        Limits {
            threads,
            blocks,
            shared: shared_kib << 10,
            shared_per_block: block_kib << 10,
            shared_reserved,
        }
    }
}

impl Rig {
    /// Reads the file named by `CUDA_SIM_RIG`. `CUDA_SIM_FAULTS` replaces its `[faults]` table.
    pub fn from_environment() -> Result<Self, String> {
        let path = std::env::var_os("CUDA_SIM_RIG").ok_or("CUDA_SIM_RIG is not set: run under tools/sim")?;
        let in_file = |error: &dyn std::fmt::Display| format!("rig {}: {error}", path.display());
        let text = std::fs::read_to_string(&path).map_err(|error| in_file(&error))?;
        let mut rig: Self = toml::from_str(&text).map_err(|error| in_file(&error.message()))?;
        rig.fingerprint = crate::hash::bytes(0, text.as_bytes());
        if let Some(faults) = std::env::var_os("CUDA_SIM_FAULTS").filter(|faults| !faults.is_empty()) {
            rig.faults = toml::from_str(&faults.to_string_lossy().replace(',', "\n"))
                .map_err(|error| format!("CUDA_SIM_FAULTS: {}", error.message()))?;
        }
        rig.validate().map_err(|error| in_file(&error))?;
        Ok(rig)
    }

    fn validate(&self) -> Result<(), String> {
        let rates = self.cards.iter().flat_map(|card| {
            [
                ("bandwidth_gbs", Some(card.bandwidth_gbs)),
                ("multiprocessors", Some(card.multiprocessors.into())),
                ("clock_mhz", card.clock_mhz),
                ("int8_tops", card.int8_tops),
                ("f16_tflops", card.f16_tflops),
            ]
        });
        for (key, value) in rates.chain([("link_gbs", Some(self.link_gbs))]) {
            if let Some(value) = value.filter(|value| !(value.is_finite() && *value > 0.0)) {
                return Err(format!("{key} is {value}, but must be above 0"));
            }
        }
        for (key, value) in [
            ("link_latency_us", self.link_latency_us),
            ("launch_latency_us", self.launch_latency_us),
            ("exchange_latency_us", self.exchange_latency_us),
            ("stall_seconds", self.faults.stall_seconds),
        ] {
            if !(value.is_finite() && value >= 0.0) {
                return Err(format!("{key} is {value}, but must be 0 or more"));
            }
        }
        let faults = &self.faults;
        for (key, device) in [("lose_device", faults.lose_device), ("stall_device", faults.stall_device)] {
            if let Some(device) = device.filter(|&device| device >= self.cards.len()) {
                return Err(format!("{key} is {device}, but there are only {} devices", self.cards.len()));
            }
        }
        if faults.stall_device.is_some() != (faults.stall_seconds > 0.0) {
            return Err("stall_device and stall_seconds need each other".into());
        }
        if faults.fail_allocation == Some(0) {
            return Err("fail_allocation counts from 1".into());
        }
        Ok(())
    }
}
