//! A schedule: the plain data that the passes make and the executor runs.

use std::ops::Range;

use smallvec::SmallVec;

use super::{BufferId, ExchangeForm, Handover, Kernel, Operand, Task};
use crate::graph::Layout;
use crate::{DType, DeviceId, NodeId};

/// Everything that one run of a graph does, in the order that the host issues it.
///
/// It prints as text, and as DOT with [`to_dot`](Self::to_dot).
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    pub(crate) device_names: Vec<String>,
    pub(crate) origins: Vec<Origin>,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) steps: Vec<Step>,
    /// Every compute step is in exactly one region.
    pub(crate) regions: Vec<Region>,
    /// By device.
    pub(crate) arenas: Vec<Arena>,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    pub(crate) index_limits: Vec<IndexLimit>,
    pub(crate) exchanges: Exchanges,
    /// The lane that finishes last: waiting for it waits for everything.
    pub(crate) last_lane: Option<Lane>,
    /// What keeps order between two runs, if it is worth starting one before the other has ended.
    pub(crate) handovers: Option<Vec<Handover>>,
    pub(crate) warnings: Vec<String>,
}

/// What the schedule remembers of a graph node.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub label: String,
    pub is_named: bool,
    pub has_split_source: bool,
    /// Its rows, if it is a sum of the devices' parts.
    pub summed_rows: Option<usize>,
}

/// One of a device's two ordered queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane(pub usize);

impl Lane {
    pub fn compute(device: DeviceId) -> Self {
        Self(2 * device.0)
    }

    /// Carries the transfers that are large enough to be worth running beside kernels.
    pub fn side(device: DeviceId) -> Self {
        Self(2 * device.0 + 1)
    }

    pub fn device(self) -> DeviceId {
        DeviceId(self.0 / 2)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    /// A part of a stored tensor.
    Stored { name: String, part: usize },
    /// The device's scratch arena, which is shared out by lifetime.
    Scratch,
    /// Host memory that the device's inputs and outputs pass through.
    Staging,
    /// The part of a card's scratch arena that lasts from run to run, for its exchanges with other cards.
    Post,
}

#[derive(Clone, Debug)]
pub(crate) struct Buffer {
    pub device: DeviceId,
    pub home: Home,
    pub bytes: usize,
    /// Where it starts in its scratch or staging arena. A post lies further on in a scratch that is shared.
    pub offset: usize,
}

/// The memory that a schedule needs for one device.
#[derive(Clone, Debug, Default)]
pub(crate) struct Arena {
    /// The start of scratch, which kernels use as they please.
    pub workspace_bytes: usize,
    /// The workspace and the buffers after it: all of scratch but the post.
    pub work_bytes: usize,
    pub scratch_bytes: usize,
    pub staging_bytes: usize,
}

/// The exchanges that run inside kernels. The same cards take part in all of them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Exchanges {
    /// Each card's [`Home::Post`], in the order that their parts are combined in.
    pub posts: Vec<BufferId>,
    /// How many there are in a run.
    pub count: usize,
    /// The values in the largest part.
    pub values: usize,
}

/// A range of a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Bytes {
    pub buffer: BufferId,
    pub range: Range<usize>,
}

impl Bytes {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

impl From<&Operand> for Bytes {
    fn from(operand: &Operand) -> Self {
        Self { buffer: operand.buffer, range: operand.bytes() }
    }
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "most steps are tasks")]
pub(crate) enum Action {
    Compute(Task),
    /// A copy between memories. Between devices, the receiving one queues it.
    Transfer {
        to: Bytes,
        from: Bytes,
    },
    Record(usize),
    Wait(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub lane: Lane,
    pub action: Action,
    /// The nodes that it does work for, as indices of [`Schedule::origins`].
    pub nodes: SmallVec<[NodeId; 2]>,
    /// Why it wasn't fused with its neighbours, if a pattern matched.
    pub unfused: Option<&'static str>,
}

impl Step {
    pub fn new(lane: Lane, action: Action, nodes: &[NodeId]) -> Self {
        Self { lane, action, nodes: nodes.into(), unfused: None }
    }

    pub fn task(&self) -> Option<&Task> {
        match &self.action {
            Action::Compute(task) => Some(task),
            _ => None,
        }
    }

    /// What it is, if it is a card's side of an exchange.
    pub fn exchange(&self) -> Option<ExchangeForm> {
        if let Kernel::Exchange(form) = self.task()?.kernel { Some(form) } else { None }
    }

    /// The bytes that it touches, each with whether it writes them.
    pub fn accesses(&self) -> SmallVec<[(Bytes, bool); 6]> {
        match &self.action {
            Action::Compute(task) => {
                let reads = task.sources.iter().map(|source| (source.into(), false));
                reads.chain(task.outputs.iter().map(|output| (output.into(), true))).collect()
            }
            Action::Transfer { to, from } => {
                [(from.clone(), false), (to.clone(), true)].into_iter().collect()
            }
            Action::Record(_) | Action::Wait(_) => SmallVec::new(),
        }
    }

    /// Whether swapping the two steps could change a result.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let theirs = other.accesses();
        self.accesses()
            .iter()
            .any(|(a, a_writes)| theirs.iter().any(|(b, b_writes)| (*a_writes || *b_writes) && a.overlaps(b)))
    }
}

/// Consecutive compute steps of one lane, which the backend prepares and launches together.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub steps: Range<usize>,
    /// Why its kernels are launched one by one, or `None` if it is captured.
    pub direct: Option<&'static str>,
}

/// An input or output of the graph, with its places in staging memory.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub node: NodeId,
    pub label: String,
    pub dtype: DType,
    pub bytes: usize,
    pub places: Vec<Bytes>,
}

/// Elements of an input that index a table, and so must be below its row count.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct IndexLimit {
    pub input: NodeId,
    pub layout: Layout,
    pub rows: usize,
    /// Whether -1 is allowed too.
    pub skips: bool,
}

/// How much of each kind of work one run of a schedule does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScheduleCounts {
    /// Computing steps. A backend may need several kernels for one.
    pub tasks: usize,
    /// Those that are several ops fused.
    pub fused_tasks: usize,
    /// Those that serve a node with a split-backed source.
    pub split_tasks: usize,
    /// Those that are replayed as part of a captured graph.
    pub captured_tasks: usize,
    /// Those that are one card's side of an exchange.
    pub exchange_tasks: usize,
    /// Captured graphs.
    pub graph_launches: usize,
    /// Copies from one device to another.
    pub peer_copies: usize,
    /// The bytes in them.
    pub peer_bytes: usize,
    /// Copies of inputs and outputs.
    pub host_copies: usize,
    /// Waits for an event.
    pub waits: usize,
}

impl Schedule {
    /// Whether a step serves a node with a split-backed source, so that it must never be fused or
    /// captured. The passes and the executor all ask here.
    pub(crate) fn is_split_backed(&self, step: &Step) -> bool {
        step.nodes.iter().any(|node| self.origins[node.0].has_split_source)
    }

    pub(crate) fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }

    /// The cards that exchange inside kernels, in their order.
    pub(crate) fn exchanging_cards(&self) -> Vec<DeviceId> {
        self.exchanges.posts.iter().map(|&post| self.buffer(post).device).collect()
    }

    pub(crate) fn lane_count(&self) -> usize {
        2 * self.device_names.len()
    }

    /// The slow paths that this schedule takes, such as ops that fell back to the CPU.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The memory that it needs on a device, besides the stored tensors. A [`Scratch`](crate::Scratch) for several
    /// schedules takes the largest of theirs, and at most the exchange's mailboxes more.
    pub fn scratch_bytes(&self, device: DeviceId) -> usize {
        self.arenas.get(device.0).map_or(0, |arena| arena.scratch_bytes)
    }

    /// The work of one run, on all devices.
    pub fn counts(&self) -> ScheduleCounts {
        self.count(|_| true)
    }

    /// The work of one run that `device` queues.
    pub fn counts_on(&self, device: DeviceId) -> ScheduleCounts {
        self.count(|step| step.lane.device() == device)
    }

    fn count(&self, wanted: impl Fn(&Step) -> bool) -> ScheduleCounts {
        let mut counts = ScheduleCounts::default();
        for step in self.steps.iter().filter(|step| wanted(step)) {
            match &step.action {
                Action::Compute(task) => {
                    counts.tasks += 1;
                    counts.fused_tasks += usize::from(matches!(task.kernel, Kernel::Fused(_)));
                    counts.exchange_tasks += usize::from(step.exchange().is_some());
                    counts.split_tasks += usize::from(self.is_split_backed(step));
                }
                Action::Transfer { to, from } => {
                    if [to, from].iter().any(|end| self.buffer(end.buffer).home == Home::Staging) {
                        counts.host_copies += 1;
                    } else {
                        counts.peer_copies += 1;
                        counts.peer_bytes += to.range.len();
                    }
                }
                Action::Wait(_) => counts.waits += 1,
                Action::Record(_) => {}
            }
        }
        for region in &self.regions {
            if region.direct.is_none() && wanted(&self.steps[region.steps.start]) {
                counts.graph_launches += 1;
                counts.captured_tasks += region.steps.len();
            }
        }
        counts
    }
}
