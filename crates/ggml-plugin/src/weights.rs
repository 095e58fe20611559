//! Chooses how the tensors in a buffer of weights are stored: which are repacked, converted and cut.
//!
//! ggml doesn't always say what a buffer is for, so weights are known by llama.cpp's names.

use std::collections::HashSet;

use piebald::{
    BufferType, Context, DType, DeviceId, Graph, PlaceOptions, Result, Role, SplitMode, TensorSpec, place,
};

/// Weights of a layer that have rows but that llama.cpp never quantises either.
const NOT_MATRICES: [&str; 3] = ["norm", "conv", "ffn_gate_inp"];

/// A tensor that ggml has put in a buffer.
pub struct Tenant {
    pub name: String,
    pub dtype: Option<DType>,
    pub shape: [usize; 4],
    pub address: usize,
    pub len: usize,
}

impl Tenant {
    /// Its role and type, if it gains from being a tensor of its own and not just bytes.
    fn as_matrix(&self, options: &PlaceOptions) -> Option<(Role, DType)> {
        let dtype = self.dtype.filter(|dtype| !dtype.is_integer())?;
        let (is_weight, is_layer_matrix) =
            (has_rows(&self.name, self.shape), is_layer_matrix(&self.name, self.shape));
        let is_converted = is_layer_matrix && options.slice_types.iter().any(Option::is_some);
        let gains = options.mode == SplitMode::Row || is_converted || (is_weight && dtype.is_quantized());
        gains.then_some((if is_layer_matrix { Role::Matrix } else { Role::Output }, dtype))
    }

    pub fn is_matrix(&self, options: &PlaceOptions) -> bool {
        self.as_matrix(options).is_some()
    }

    /// Whether it is named as a model's tensors are.
    pub fn is_weight(&self) -> bool {
        self.name.starts_with("blk.") || self.name.ends_with(".weight") || self.name.ends_with(".bias")
    }
}

fn has_rows(name: &str, shape: [usize; 4]) -> bool {
    name.ends_with(".weight") && shape[1] > 1
}

/// Whether slice types apply to a tensor.
pub fn is_layer_matrix(name: &str, shape: [usize; 4]) -> bool {
    has_rows(name, shape) && name.starts_with("blk.") && !NOT_MATRICES.iter().any(|word| name.contains(word))
}

/// Describes raw bytes at an address, which makes their name unique.
pub fn bytes_spec(name: &str, address: usize, len: usize, device: DeviceId) -> TensorSpec {
    TensorSpec::new(format!("{name}@{address:x}"), DType::I8, [len])
        .with_role(Role::State)
        .with_buffer(BufferType::Device(device))
}

/// Describes how each tenant is stored, and reports the outcome. Those that stay bytes go on `main`.
pub fn plan(
    context: &Context,
    tenants: &[Tenant],
    options: &PlaceOptions,
    main: DeviceId,
) -> Result<Vec<TensorSpec>> {
    let (mut matrices, mut names) = (Graph::new(), HashSet::new());
    for tenant in tenants {
        if let Some((role, dtype)) = tenant.as_matrix(options) {
            let name = match names.insert(&tenant.name) {
                true => tenant.name.clone(),
                false => format!("{}@{:x}", tenant.name, tenant.address),
            };
            matrices.tensor(TensorSpec::new(name, dtype, tenant.shape).with_role(role))?;
        }
    }
    let placement = place(&matrices, options)?;
    placement.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    for load in placement.loads().iter().filter(|load| !load.types.is_empty()) {
        let types: Vec<_> = load.types.iter().map(|dtype| dtype.name()).collect();
        let part = match options.mode {
            SplitMode::Row => format!("{:.0}% of the rows of PIEBALD{}'s layers", 100.0 * load.share, main.0),
            _ => "matrices".into(),
        };
        tracing::info!(
            "PIEBALD{} ({}) holds {part} as {}: {:.1} MiB",
            load.device.0,
            context.info(load.device)?.name,
            types.join(" and "),
            load.weight_bytes as f64 / f64::from(1 << 20)
        );
    }

    let mut placed = placement.tensors().iter().cloned();
    let spec = |tenant: &Tenant| {
        let bytes = bytes_spec(&tenant.name, tenant.address, tenant.len, main);
        let Some(mut matrix) = tenant.as_matrix(options).and_then(|_| placed.next()) else { return bytes };
        matrix.name = bytes.name;
        matrix
    };
    Ok(tenants.iter().map(spec).collect())
}

/// The devices and shares of `-sm row`.
///
/// llama.cpp asks for a split type once for each device in `-dev`, in order, and `-ts` is in that order
/// too. So the calls together tell which devices take part, and which share is whose.
#[derive(Default)]
pub struct RowSplit {
    devices: Vec<DeviceId>,
    shares: Vec<f32>,
    is_used: bool,
}

impl RowSplit {
    /// Notes one call. `shares` has an entry for each device that there is.
    pub fn add(&mut self, device: DeviceId, shares: Vec<f32>) {
        if self.is_used || self.devices.contains(&device) || self.shares != shares {
            *self = Self { shares, ..Self::default() };
        }
        self.devices.push(device);
    }

    /// With no shares given, they follow the devices' memory.
    pub fn options(&mut self, context: &Context, slice_types: &[Option<DType>]) -> Result<PlaceOptions> {
        self.is_used = true;
        let mut options = PlaceOptions::new(SplitMode::Row, self.devices.iter().copied());
        options.slice_types = self.devices.iter().map(|device| slice_types[device.0]).collect();
        options.shares = self.shares.iter().take(self.devices.len()).map(|&share| share.into()).collect();
        if options.shares.iter().all(|&share| share == 0.0) {
            let memory = |&device: &DeviceId| Ok(context.info(device)?.memory_bytes.max(1) as f64);
            options.shares = self.devices.iter().map(memory).collect::<Result<_>>()?;
        }
        options.check()?;
        Ok(options)
    }
}
