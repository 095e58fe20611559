//! Decides where each stored tensor lives and in which types, from the graph and the user's options.

mod experts;
mod options;
mod report;
mod shares;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use options::{PlaceOptions, SplitMode};
pub use report::{DeviceLoad, Placement};

use super::experts::{ExpertUse, expert_uses};
use super::tensor::{Pair, Segment, find_pairs};
use crate::{BufferType, DType, DeviceId, Error, Graph, Result, Role, Slice, Split, SplitAxis, TensorSpec};

/// Feed-forward cuts fall at multiples of this, so that any type fits any slice.
const WIDEST_BLOCK: usize = 256;
/// Heads that don't divide evenly may leave a device this much of the matrices from its share. Every block ends in
/// an exchange, so making up for them in the next block wins back none of the time that a card waited, and unbalances
/// that block too. It is done only to keep the memory near what was asked for.
const UNEVEN_HEADS: f64 = 0.005;

/// Places a graph's stored tensors. It reads no weights and needs no device.
///
/// Tensors that already have a buffer type keep it. The result serves every graph of the same
/// structure, whatever its batch size.
pub fn place(graph: &Graph, options: &PlaceOptions) -> Result<Placement> {
    options.check()?;
    let mut placer = Placer::new(graph, options);
    placer.check_own_types()?;
    let cuts_all = placer.mode == SplitMode::Tensor;
    if cuts_all || placer.host_share() > 0.0 {
        let is_free = |tensor: usize| {
            let is_cut = cuts_all || placer.experts[tensor].is_some();
            is_cut && graph.tensors[tensor].buffer.is_none() && !placer.is_on_host(tensor)
        };
        let count = options.devices.len();
        let (mut dealt, mut owed) = (vec![Dealt::default(); count], vec![0.0; count + 1]);
        for pair in find_pairs(graph, is_free) {
            match placer.experts[pair.segments[0].tensor] {
                Some(_) => placer.cut_experts(&pair, &mut owed),
                None => placer.cut_pair(&pair, &mut dealt),
            }
        }
    }
    for index in 0..placer.specs.len() {
        if placer.specs[index].buffer.is_none() {
            placer.place_alone(index);
        }
    }
    let warnings = placer.warnings();
    Ok(Placement::new(placer.specs, &options.devices, warnings))
}

/// The matrix elements of the pairs so far, for one device.
#[derive(Clone, Copy, Default)]
struct Dealt {
    has: f64,
    /// How many more it would have if heads divided evenly.
    missed: f64,
}

struct Placer<'a> {
    options: &'a PlaceOptions,
    /// `None` if only one device has a share.
    mode: SplitMode,
    /// By position in the options' devices, adding up to 1.
    shares: Vec<f64>,
    main: usize,
    specs: Vec<TensorSpec>,
    /// The layers that aren't on the host, in order.
    layers: Vec<usize>,
    /// In `layer` mode, for each of those: the position of its device.
    layer_holders: Vec<usize>,
    /// By tensor.
    experts: Vec<Option<ExpertUse>>,
    /// By tensor: its entry in the options' `matrix_types`.
    own_types: Vec<&'a [DType]>,
    /// By the type asked for, the row length and the type used instead: the tensors concerned.
    fallbacks: BTreeMap<(DType, usize, DType), BTreeSet<usize>>,
    /// Types that were asked for, with source types that have fewer bits.
    widenings: BTreeSet<(DType, DType)>,
    unpaired: usize,
}

impl<'a> Placer<'a> {
    fn new(graph: &Graph, options: &'a PlaceOptions) -> Self {
        let count = options.devices.len();
        let shares: Vec<f64> = match options.mode {
            SplitMode::None => (0..count).map(|at| f64::from(at == options.main)).collect(),
            _ if options.shares.is_empty() => vec![1.0 / count as f64; count],
            _ => options.shares.iter().map(|share| share / options.shares.iter().sum::<f64>()).collect(),
        };
        let active: Vec<_> = (0..count).filter(|&at| shares[at] > 0.0).collect();
        let layers: BTreeSet<_> = graph.tensors.iter().filter_map(|spec| spec.layer).collect();
        let own_types = |spec: &TensorSpec| {
            let types = options.matrix_types.get(&spec.name).filter(|_| spec.role == Role::Matrix);
            types.map_or(&[][..], Vec::as_slice)
        };
        let mut placer = Self {
            own_types: graph.tensors.iter().map(own_types).collect(),
            options,
            mode: if active.len() > 1 { options.mode } else { SplitMode::None },
            main: if active.contains(&options.main) { options.main } else { active[0] },
            shares,
            specs: graph.tensors.clone(),
            layers: layers.into_iter().skip(options.host_layers).collect(),
            layer_holders: Vec::new(),
            experts: expert_uses(graph),
            fallbacks: BTreeMap::new(),
            widenings: BTreeSet::new(),
            unpaired: 0,
        };
        if placer.mode == SplitMode::Layer {
            placer.layer_holders = shares::deal(&placer.layer_sizes(), &placer.shares);
        }
        placer
    }

    /// A matrix may keep any type, but not be converted to any.
    fn check_own_types(&self) -> Result<()> {
        for (spec, types) in self.specs.iter().zip(&self.own_types) {
            for dtype in types.iter().filter(|&&dtype| dtype != spec.dtype) {
                if dtype.is_integer() || spec.dtype.is_integer() {
                    return Err(Error::Invalid(format!("{:?} can't be converted to {dtype}", spec.name)));
                }
                dtype.check_quantizer()?;
            }
        }
        Ok(())
    }

    /// Each layer counts as 1, less what it has in main memory.
    fn layer_sizes(&self) -> Vec<f64> {
        let mut sums = vec![[0.0; 2]; self.layers.len()];
        for (tensor, spec) in self.specs.iter().enumerate().filter(|(_, spec)| spec.role == Role::Matrix) {
            let Some(position) = self.layer_position(tensor) else { continue };
            sums[position][usize::from(self.is_host_expert(tensor))] += spec.shape.elements() as f64;
        }
        sums.into_iter().map(|[own, gone]| if gone > 0.0 { own / (own + gone) } else { 1.0 }).collect()
    }

    fn layer_position(&self, tensor: usize) -> Option<usize> {
        self.layers.binary_search(&self.specs[tensor].layer?).ok()
    }

    /// In `layer` mode: the position of the device that has a tensor's layer.
    fn layer_holder(&self, tensor: usize) -> Option<usize> {
        self.layer_holders.get(self.layer_position(tensor)?).copied()
    }

    /// A holder's position among the options' devices. The one after them is the CPU with its share of the experts.
    fn listed(&self, at: usize) -> Option<usize> {
        (at < self.shares.len()).then_some(at)
    }

    fn device(&self, at: usize) -> DeviceId {
        self.options.devices.get(at).copied().or(self.options.expert_host).unwrap_or_default()
    }

    /// The positions of the devices that have a share.
    fn active(&self) -> impl DoubleEndedIterator<Item = usize> + '_ {
        (0..self.shares.len()).filter(|&at| self.shares[at] > 0.0)
    }

    fn is_in_host_layer(&self, tensor: usize) -> bool {
        self.specs[tensor].layer.is_some() && self.layer_position(tensor).is_none()
    }

    fn is_on_host(&self, tensor: usize) -> bool {
        self.is_in_host_layer(tensor) || self.is_host_expert(tensor)
    }

    /// The type wanted for a tensor on the device at position `at`, or on the host.
    fn wanted_type(&self, tensor: usize, at: Option<usize>) -> DType {
        let own = self.own_types[tensor].get(at.unwrap_or(self.shares.len()));
        own.copied().unwrap_or_else(|| self.usual_type(tensor, at))
    }

    /// The same, were it to have no type of its own. Cuts go by this, so that they stay put while such types change.
    fn usual_type(&self, tensor: usize, at: Option<usize>) -> DType {
        let spec = &self.specs[tensor];
        let asked = match spec.role {
            _ if spec.dtype.is_integer() => None,
            Role::Matrix => at.and_then(|at| *self.options.slice_types.get(at)?).or(self.options.quant),
            Role::Output => self.options.output_type,
            Role::Weight | Role::Embedding | Role::State | Role::CoarseOutput => None,
        };
        asked.unwrap_or(spec.dtype)
    }

    /// The wanted type, or its fallback if it can't hold rows of `row_len`.
    fn stored_type(&mut self, tensor: usize, at: Option<usize>, row_len: usize) -> DType {
        let (source, wanted) = (self.specs[tensor].dtype, self.wanted_type(tensor, at));
        if wanted.bits_per_value() > source.bits_per_value() {
            self.widenings.insert((wanted, source));
        }
        let dtype = wanted.fitting(row_len);
        if dtype != wanted {
            self.fallbacks.entry((wanted, row_len, dtype)).or_default().insert(tensor);
        }
        dtype
    }

    fn put_whole(&mut self, tensor: usize, at: Option<usize>) {
        self.specs[tensor].dtype = self.stored_type(tensor, at, self.specs[tensor].shape[0]);
        self.specs[tensor].buffer =
            Some(at.map_or(BufferType::Host, |at| BufferType::Device(self.options.devices[at])));
    }

    fn mirror(&mut self, tensor: usize) {
        self.mirror_on(tensor, self.active().collect());
    }

    /// The main device comes first.
    fn mirror_on(&mut self, tensor: usize, mut holders: Vec<usize>) {
        holders.sort_by_key(|&at| at != self.main);
        let mirrors = holders.into_iter().map(|at| self.device(at)).collect();
        self.specs[tensor].buffer = Some(BufferType::Mirrored(mirrors));
    }

    /// A slice for each non-empty range, which are by device position.
    fn slices(
        &mut self,
        tensor: usize,
        axis: SplitAxis,
        sections: usize,
        ranges: impl Iterator<Item = Range<usize>>,
    ) -> Vec<Slice> {
        let slices = ranges.enumerate().filter(|(_, range)| !range.is_empty()).map(|(at, range)| {
            let row_len =
                if axis == SplitAxis::Columns { range.len() * sections } else { self.specs[tensor].shape[0] };
            // Blocks that can't be made anew must be the source's own, so a cut through one rules the type out.
            let wanted = self.wanted_type(tensor, self.listed(at));
            let cuts_a_block = |&len: &usize| axis == SplitAxis::Columns && wanted.row_bytes(len).is_none();
            let runs = [range.len(), range.start, self.specs[tensor].shape[0] / sections];
            let row_len =
                runs.into_iter().find(cuts_a_block).filter(|_| !wanted.has_quantizer()).unwrap_or(row_len);
            Slice::new(self.device(at), range, self.stored_type(tensor, self.listed(at), row_len))
        });
        slices.collect()
    }

    fn place_alone(&mut self, tensor: usize) {
        let spec = &self.specs[tensor];
        let is_matrix = !matches!(spec.role, Role::Weight | Role::State) && spec.shape.elements() > 0;
        let (first, last) = (self.active().next(), self.active().next_back());
        match (self.mode, spec.role, spec.layer) {
            _ if self.is_on_host(tensor) => self.put_whole(tensor, None),
            _ if self.experts[tensor].is_some_and(|own| own.is_bias) => self.mirror_bias(tensor),
            (SplitMode::Layer, _, Some(_)) => self.put_whole(tensor, self.layer_holder(tensor)),
            (SplitMode::Layer, Role::Weight, None) | (SplitMode::Tensor, Role::Weight, _) => {
                self.mirror(tensor)
            }
            (SplitMode::Tensor, ..) if spec.is_common => self.mirror(tensor),
            (SplitMode::Layer, Role::Embedding, None) => self.put_whole(tensor, first),
            (SplitMode::Layer, Role::Output | Role::CoarseOutput, None) => self.put_whole(tensor, last),
            (SplitMode::Row | SplitMode::Tensor, ..) if is_matrix => self.cut_rows(tensor),
            _ => self.put_whole(tensor, Some(self.main)),
        }
    }

    fn cut_rows(&mut self, tensor: usize) {
        let (rows, role) = (self.specs[tensor].shape[1], self.specs[tensor].role);
        // Whole tiles for the kernels, as long as that leaves the shares within a few percent.
        let has_fp8 = self.active().any(|at| self.usual_type(tensor, Some(at)).is_fp8());
        let tiles = [(128, if has_fp8 { 4 } else { 32 }), (16, 4)];
        let grain = tiles.into_iter().find(|(tile, least)| rows >= tile * least).map_or(1, |(tile, _)| tile);
        let ranges = shares::cut(rows, grain, &self.shares);
        let mut split =
            Split::new(SplitAxis::Rows, self.slices(tensor, SplitAxis::Rows, 1, ranges.into_iter()));
        match (self.mode, role) {
            (SplitMode::Tensor, Role::Matrix) => self.unpaired += 1,
            (SplitMode::Tensor, _) => split = split.tensor_parallel(),
            _ => {}
        }
        self.specs[tensor].buffer = Some(BufferType::Split(split));
    }

    /// The elements of a pair's matrices.
    fn elements(&self, pair: &Pair) -> f64 {
        let matrices = pair.segments.iter().filter(|segment| self.specs[segment.tensor].role == Role::Matrix);
        let elements = matrices.map(|segment| {
            self.specs[segment.tensor].shape.with(segment.axis.index(), segment.range.len()).elements() as f64
        });
        elements.sum()
    }

    /// Cuts the tensors of a pair alike.
    fn cut_pair(&mut self, pair: &Pair, dealt: &mut [Dealt]) {
        let (elements, columns) = (self.elements(pair), &pair.segments[0]);
        let unit = columns.range.len() / pair.units;
        let block = self.active().map(|at| {
            self.usual_type(columns.tensor, Some(at)).fitting(self.specs[columns.tensor].shape[0]).block_len()
        });
        let block = block.max().unwrap_or(1);

        let units = if unit == 1 {
            // Neurons are fine-grained, so they make up for earlier rounding.
            let total = dealt.iter().map(|dealt| dealt.has).sum::<f64>() + elements;
            let owed = |(share, Dealt { has, missed }): (&f64, &Dealt)| {
                (share * total - has - missed.clamp(-UNEVEN_HEADS * total, UNEVEN_HEADS * total)).max(0.0)
            };
            let owed: Vec<_> = self.shares.iter().zip(&*dealt).map(owed).collect();
            let grain =
                if pair.units >= 2 * WIDEST_BLOCK { WIDEST_BLOCK } else { block.max(pair.units.min(64) / 2) };
            shares::cut(pair.units, grain, &owed)
        } else {
            // Keep blocks whole, unless that leaves a device idle which finer cuts would use.
            let whole_blocks = (1..=block).find(|count| (count * unit).is_multiple_of(block)).unwrap_or(1);
            let [coarse, fine] = [whole_blocks, 1].map(|grain| shares::cut(pair.units, grain, &self.shares));
            let busy = |ranges: &[Range<usize>]| ranges.iter().filter(|range| !range.is_empty()).count();
            if busy(&coarse) >= busy(&fine) { coarse } else { fine }
        };
        for ((dealt, own), share) in dealt.iter_mut().zip(&units).zip(&self.shares) {
            let gets = elements * own.len() as f64 / pair.units as f64;
            dealt.has += gets;
            dealt.missed += if unit == 1 { 0.0 } else { share * elements - gets };
        }
        self.cut_segments(pair, &units);
    }

    /// Gives each holder its range of a pair's `units`.
    fn cut_segments(&mut self, pair: &Pair, units: &[Range<usize>]) {
        let mut by_tensor: BTreeMap<usize, Vec<&Segment>> = BTreeMap::new();
        pair.segments.iter().for_each(|segment| by_tensor.entry(segment.tensor).or_default().push(segment));
        for (tensor, mut segments) in by_tensor {
            // Equal segments become sections, so that a device has one slice and one matmul for them all.
            let (axis, len) = (segments[0].axis, segments[0].range.len());
            let sections =
                if segments.iter().all(|segment| segment.range.len() == len) { segments.len() } else { 1 };
            segments.retain(|segment| sections == 1 || segment.range.start == 0);
            let mut slices = Vec::new();
            for segment in segments {
                let at = |unit: usize| segment.range.start + unit * (segment.range.len() / pair.units);
                slices.extend(self.slices(
                    tensor,
                    axis,
                    sections,
                    units.iter().map(|own| at(own.start)..at(own.end)),
                ));
            }
            let split = Split::new(axis, slices).in_sections(sections).tensor_parallel();
            self.specs[tensor].buffer = Some(BufferType::Split(split));
        }
    }

    fn warnings(&self) -> Vec<String> {
        let fallbacks = self.fallbacks.iter().map(|((wanted, row_len, used), tensors)| {
            let first = tensors.first().map_or("", |&tensor| &self.specs[tensor].name);
            let others =
                if tensors.len() > 1 { format!(" and {} more", tensors.len() - 1) } else { String::new() };
            format!("{wanted} can't hold rows of {row_len}, so it falls back to {used} for {first:?}{others}")
        });
        let widenings = self.widenings.iter().map(|(wanted, source)| {
            format!("{wanted} has more bits than the {source} that it is made from, so it gains nothing")
        });
        let unpaired = (self.unpaired > 0).then(|| {
            format!(
                "{} matrices are in no block that tensor mode can cut, so they run as in row mode",
                self.unpaired
            )
        });
        let on_host = (0..self.specs.len()).any(|tensor| self.is_in_host_layer(tensor));
        let on_host =
            on_host.then(|| format!("the first {} layers run on the CPU", self.options.host_layers));
        fallbacks.chain(widenings).chain(unpaired).chain(on_host).chain(self.experts_warning()).collect()
    }
}
