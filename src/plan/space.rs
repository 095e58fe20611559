//! The choices that the pins leave open, as strategies and the shares that each can have.

use super::problem::{Choice, Conversion, OnHost, Problem};
use crate::SplitMode;

/// The shares of `row` and `tensor` mode are whole numbers that add up to this.
const GRID: usize = 200;
/// With up to this many devices, every subset is tried.
pub(super) const FEW_DEVICES: usize = 3;

/// A mode, and the devices that have a share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    pub mode: SplitMode,
    pub devices: Vec<usize>,
    /// Whether the experts in main memory are a share of every layer, or else whole layers'.
    pub spreads_experts: bool,
}

/// What a strategy may move to main memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Offload {
    Nothing,
    Experts,
    /// Whole layers, when all the experts are there already.
    Layers,
}

/// A choice but for its shares, such as `tensor` mode on cards 0 and 1, narrowed to 5.2 bits a weight.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Strategy {
    pub layout: Layout,
    pub conversion: Conversion,
    pub offload: Offload,
}

impl Strategy {
    pub fn keeps_types(&self) -> bool {
        self.conversion == Conversion::Keep
    }
}

/// What a strategy leaves open.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Point {
    /// One for each of the layout's devices, above zero: its layers in `layer` mode, or else its part of the grid.
    pub units: Vec<usize>,
    /// How many layers have lost what the strategy offloads.
    pub offloaded: usize,
}

pub(super) struct Space<'a> {
    problem: &'a Problem<'a>,
    usable: Vec<usize>,
    /// The most layers of any model.
    pub layers: usize,
}

impl<'a> Space<'a> {
    pub fn new(problem: &'a Problem<'a>) -> Self {
        let usable = problem.options.usable(problem.rig.listed).iter().map(|device| device.0).collect();
        Self {
            problem,
            usable,
            layers: problem.members.iter().map(|member| member.layers).max().unwrap_or(0),
        }
    }

    /// Whether the user asks for a split, even where one device would be faster.
    pub fn must_split(&self) -> bool {
        let options = self.problem.options;
        let types_differ = options.slice_types.windows(2).any(|pair| pair[0] != pair[1]);
        let is_asked = options.mode.is_some() || !options.shares.is_empty() || types_differ;
        self.usable.len() > 1 && (is_asked || self.repeats_a_device())
    }

    /// Listing a device twice gains nothing, so it can only mean that a split is wanted.
    fn repeats_a_device(&self) -> bool {
        let rig = self.problem.rig;
        self.usable.iter().all(|&device| rig.pool(device) == rig.pool(self.usable[0]))
    }

    /// The layouts that the pins allow, the simplest first.
    pub fn layouts(&self) -> Vec<Layout> {
        let layouts = self.subsets().into_iter().flat_map(|devices| {
            let modes = match self.problem.options.mode {
                _ if devices.len() == 1 => vec![SplitMode::None],
                Some(mode) => vec![mode],
                None if self.repeats_a_device() => vec![SplitMode::Tensor],
                None => vec![SplitMode::Tensor, SplitMode::Layer, SplitMode::Row],
            };
            modes.into_iter().map(move |mode| Layout {
                mode,
                devices: devices.clone(),
                spreads_experts: false,
            })
        });
        layouts.collect()
    }

    /// What a point has in main memory.
    pub fn on_host(&self, offload: Offload, offloaded: usize) -> OnHost {
        let pinned = self.problem.options.host_experts;
        let (layers, experts) = match offload {
            Offload::Nothing => (0, pinned.unwrap_or(0)),
            Offload::Experts => (0, offloaded),
            Offload::Layers => {
                (offloaded, pinned.unwrap_or(if self.has_experts() { self.layers } else { 0 }))
            }
        };
        let layers = layers.max(self.problem.pinned_host_layers());
        OnHost { layers, experts: experts.saturating_sub(layers) }
    }

    pub fn has_experts(&self) -> bool {
        self.problem.members.iter().any(|member| member.workload.settled.is_none() && member.has_experts())
    }

    /// A layout in each way that the pins allow of having experts in main memory.
    fn spreadings(&self, layout: &Layout, offload: Offload) -> Vec<Layout> {
        let (options, host) = (self.problem.options, self.problem.rig.machine.host.0);
        let has_some =
            offload == Offload::Experts || (offload == Offload::Nothing && options.host_experts > Some(0));
        let ways = match options.spreads_experts {
            _ if !has_some || !self.has_experts() || layout.devices.contains(&host) => vec![false],
            Some(way) => vec![way],
            None => vec![false, true],
        };
        ways.into_iter().map(|spreads_experts| Layout { spreads_experts, ..layout.clone() }).collect()
    }

    fn subsets(&self) -> Vec<Vec<usize>> {
        let (all, problem) = (&self.usable, self.problem);
        if all.len() == 1 || self.must_split() {
            return vec![all.clone()];
        }
        let mut subsets: Vec<Vec<usize>> = all.iter().map(|&device| vec![device]).collect();
        if all.len() <= FEW_DEVICES {
            let members =
                |mask: usize| (0..all.len()).filter(move |at| mask >> at & 1 == 1).map(|at| all[at]);
            subsets.extend((1..1 << all.len()).map(|mask| members(mask).collect()));
        } else {
            let (mut fastest, largest) = (all.clone(), self.by_room(all));
            fastest.sort_by(|&a, &b| problem.rig.bandwidth(b).total_cmp(&problem.rig.bandwidth(a)));
            subsets
                .extend((2..=all.len()).flat_map(|len| [fastest[..len].to_vec(), largest[..len].to_vec()]));
        }
        for subset in &mut subsets {
            subset.extend(problem.options.main.filter(|main| !subset.contains(main)));
            subset.sort_unstable();
        }
        subsets.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        subsets.dedup();
        subsets
    }

    /// The devices, the one with the most room first.
    fn by_room(&self, devices: &[usize]) -> Vec<usize> {
        let mut sorted = devices.to_vec();
        sorted.sort_by_key(|&device| std::cmp::Reverse(self.problem.rooms[device].unwrap_or(u64::MAX)));
        sorted
    }

    /// Keeping the types, then each level that narrows some model, the most bits first.
    pub fn allowed_conversions(&self) -> Vec<Conversion> {
        let levels = (0..self.problem.levels.len()).map(Conversion::Narrow);
        [Conversion::Keep]
            .into_iter()
            .chain(levels.filter(|&level| self.problem.changes_a_model(level)))
            .collect()
    }

    /// Each layout with each of `conversions`.
    pub fn strategies(
        &self,
        layouts: &[Layout],
        conversions: &[Conversion],
        offload: Offload,
    ) -> Vec<Strategy> {
        let layouts = layouts.iter().flat_map(|layout| self.spreadings(layout, offload));
        let strategies = layouts.flat_map(|layout| {
            conversions.iter().map(move |&conversion| Strategy {
                layout: layout.clone(),
                conversion,
                offload,
            })
        });
        strategies.collect()
    }

    /// The shares of a layout's devices, adding up to 1, if the user has pinned them.
    pub fn pinned_shares(&self, layout: &Layout) -> Option<Vec<f64>> {
        let shares = &self.problem.options.shares;
        let own = || layout.devices.iter().map(|&device| shares[device]);
        (!shares.is_empty() && layout.mode != SplitMode::None).then(|| normalized(own()))
    }

    /// A point's shares, adding up to 1.
    pub fn shares(&self, layout: &Layout, point: &Point) -> Vec<f64> {
        self.pinned_shares(layout)
            .unwrap_or_else(|| normalized(point.units.iter().map(|&units| units as f64)))
    }

    /// The point nearest to `shares`, which add up to 1.
    pub fn nearest(&self, strategy: &Strategy, shares: &[f64], offloaded: usize) -> Point {
        let host_layers = self.on_host(strategy.offload, offloaded).layers;
        let total = match strategy.layout.mode {
            SplitMode::None => 1,
            SplitMode::Layer => (self.layers - host_layers).max(shares.len()),
            SplitMode::Row | SplitMode::Tensor => GRID,
        };
        let (mut covered, mut start) = (0.0, 0);
        let units = shares.iter().enumerate().map(|(at, share)| {
            covered += share;
            let later = shares.len() - 1 - at;
            let nearest = if later == 0 { total } else { (covered * total as f64).round() as usize };
            let end = nearest.clamp(start + 1, total - later);
            end - std::mem::replace(&mut start, end)
        });
        Point { units: units.collect(), offloaded }
    }

    /// The points that moving `step` units or layers from one holder to another leads to.
    pub fn neighbours(&self, strategy: &Strategy, point: &Point, step: usize) -> Vec<Point> {
        let count = point.units.len();
        let free = if self.pinned_shares(&strategy.layout).is_some() { 0..0 } else { 0..count };
        let givers = || free.clone().filter(|&at| point.units[at] > step);
        let moved = |from: Option<usize>, to: Option<usize>, offloaded| {
            let mut units = point.units.clone();
            from.into_iter().for_each(|at| units[at] -= step);
            to.into_iter().for_each(|at| units[at] += step);
            Point { units, offloaded }
        };
        let pairs =
            givers().flat_map(|from| free.clone().filter(move |&to| to != from).map(move |to| (from, to)));
        let mut points: Vec<_> =
            pairs.map(|(from, to)| moved(Some(from), Some(to), point.offloaded)).collect();
        if strategy.offload == Offload::Nothing {
            return points;
        }
        let fewer = point.offloaded.checked_sub(step);
        let more = Some(point.offloaded + step).filter(|&more| more <= self.layers);
        if strategy.layout.mode == SplitMode::Layer && strategy.offload == Offload::Layers && !free.is_empty()
        {
            points.extend(free.clone().filter_map(|to| Some(moved(None, Some(to), fewer?))));
            points.extend(givers().filter_map(|from| Some(moved(Some(from), None, more?))));
        } else {
            points.extend(fewer.into_iter().chain(more).map(|offloaded| moved(None, None, offloaded)));
        }
        points
    }

    /// The longest move that can stay within a strategy.
    pub fn longest_step(&self, strategy: &Strategy) -> usize {
        if matches!(strategy.layout.mode, SplitMode::Row | SplitMode::Tensor) { GRID } else { self.layers }
    }

    pub fn choice(&self, strategy: &Strategy, point: &Point) -> Choice {
        let (listed, layout) = (self.problem.rig.listed, &strategy.layout);
        let (mut shares, conversion) = (vec![0.0; listed], strategy.conversion);
        let is_pinned = self.pinned_shares(layout).is_some();
        for (at, &device) in layout.devices.iter().enumerate() {
            shares[device] =
                if is_pinned { self.problem.options.shares[device] } else { point.units[at] as f64 };
        }
        let on_host = self.on_host(strategy.offload, point.offloaded);
        Choice { mode: layout.mode, shares, conversion, on_host, spreads_experts: layout.spreads_experts }
    }
}

pub(super) fn normalized(values: impl Iterator<Item = f64> + Clone) -> Vec<f64> {
    let total: f64 = values.clone().sum();
    values.map(|value| value / total).collect()
}
