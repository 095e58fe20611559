//! The counters that `CUDA_SIM_STATS` asks for.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::{Driver, print_finding};
use crate::exec::{Ledger, Products};
use crate::memory::Kind;
use crate::rig::Rig;

#[derive(Default, Serialize)]
pub struct Stats {
    pub peer_copies: u64,
    pub peer_bytes: u64,
    pub host_copies: u64,
    pub host_bytes: u64,
    pub event_waits: u64,
    pub host_syncs: u64,
    pub errors: u64,
    pub modelled_seconds: f64,
    pub pinned_allocations: u64,
    pub live_pinned_allocations: u64,
    pub devices: Vec<DeviceStats>,
}

#[derive(Default, Serialize)]
pub struct DeviceStats {
    pub name: String,
    pub context_created: bool,
    pub kernels: u64,
    pub kernel_launches: u64,
    pub graph_launches: u64,
    pub graph_instantiations: u64,
    pub device_copies: u64,
    pub memsets: u64,
    pub allocations: u64,
    pub live_allocations: u64,
    pub live_bytes: u64,
    pub peak_bytes: u64,
    pub peak_requested_bytes: u64,
    #[serde(flatten)]
    pub work: KernelWork,
    pub global_bytes_read: u64,
    pub mailbox_bytes_sent: u64,
    pub mailbox_bytes_received: u64,
    pub exchanges: u64,
    pub timeouts: u64,
    pub busy_seconds: f64,
    pub link_seconds: f64,
    pub link_hidden_seconds: f64,
    pub by_kernel: BTreeMap<String, KernelStats>,
}

#[derive(Default, Serialize)]
pub struct KernelStats {
    pub direct: u64,
    pub in_graphs: u64,
    #[serde(flatten)]
    pub work: KernelWork,
}

/// Sums over kernels.
#[derive(Default, Serialize)]
pub struct KernelWork {
    pub warp_instructions: u64,
    pub issued_instructions: u64,
    pub tensor_products: Products,
    pub unique_bytes: u64,
    pub arithmetic_seconds: f64,
}

impl Stats {
    pub fn new(rig: &Rig) -> Self {
        let devices =
            rig.cards.iter().map(|card| DeviceStats { name: card.name.clone(), ..Default::default() });
        Self { devices: devices.collect(), ..Default::default() }
    }
}

impl DeviceStats {
    pub fn count_kernel(
        &mut self,
        name: &Arc<str>,
        in_graph: bool,
        ledger: &Ledger,
        unique_bytes: u64,
        arithmetic_seconds: f64,
    ) {
        self.kernels += 1;
        let kernel = self.by_kernel.entry(name.to_string()).or_default();
        *(if in_graph { &mut kernel.in_graphs } else { &mut kernel.direct }) += 1;
        for work in [&mut self.work, &mut kernel.work] {
            work.warp_instructions += ledger.instructions;
            work.issued_instructions += ledger.efforts.total.issued;
            work.tensor_products += ledger.efforts.total.products;
            work.unique_bytes += unique_bytes;
            work.arithmetic_seconds += arithmetic_seconds;
        }
    }
}

impl Driver {
    pub(super) fn write_stats(&mut self) {
        let Some(path) = std::env::var_os("CUDA_SIM_STATS").filter(|path| !path.is_empty()) else { return };
        self.stats.modelled_seconds =
            self.timelines.iter().map(|timeline| timeline.time).fold(self.threads.latest(), f64::max);
        for (index, device) in self.stats.devices.iter_mut().enumerate() {
            [device.busy_seconds, device.link_seconds, device.link_hidden_seconds] =
                self.clock.busy_seconds(index);
        }
        for label in self.memory.labels() {
            if label.on_host() {
                self.stats.live_pinned_allocations += 1;
            } else if label.kind == Kind::Device {
                self.stats.devices[label.device].live_allocations += 1;
                self.stats.devices[label.device].live_bytes += label.len as u64;
            }
        }
        let json =
            serde_json::to_string_pretty(&self.stats).expect("the counters are plain numbers and strings");
        if let Err(error) = std::fs::write(&path, json + "\n") {
            print_finding(&format!("cannot write the counters to {}: {error}", path.display()));
        }
    }
}
