//! Measures which inputs of a model's matrices matter, and uses that when its weights are converted.

use std::collections::HashMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::{EngineOptions, Session};
use crate::io::Importance;
use crate::model::{Model, PassShape, Readout, Weight};
use crate::plan::{NeuronGroup, neuron_groups};
use crate::{Error, Result, Role, TensorSpec, WriteOptions, dtype};

/// The rows that one thread sums at a time. A fixed number keeps the sums the same on any machine.
const BAND_ROWS: usize = 64;

impl Session {
    /// Reads each chunk into an empty context, and gives the mean squared input of each column of each of the
    /// layers' matrices. An expert's is over the tokens that chose it. `progress` is called after each chunk.
    pub fn measure_importance(
        &mut self,
        chunks: &[Vec<u32>],
        progress: &mut dyn FnMut(),
    ) -> Result<Importance> {
        let graph =
            self.model().pass_graph(self.options().cache, PassShape::new(1, 1, Readout::InputSquares))?.graph;
        let matrices = || graph.tensors().iter().filter(|spec| spec.role == Role::Matrix);
        let columns = |spec: &TensorSpec| spec.shape[0] * spec.shape[2];
        let experts = |spec: &TensorSpec| if spec.shape[2] > 1 { spec.shape[2] } else { 0 };
        let mut sums = vec![0f64; matrices().map(|spec| columns(spec) + experts(spec)).sum()];
        for chunk in chunks {
            self.clear()?;
            for squares in self.read(chunk, 0..0, Readout::InputSquares)?.all().chunks(sums.len().max(1)) {
                sums.iter_mut().zip(squares).for_each(|(sum, &square)| *sum += f64::from(square));
            }
            progress();
        }

        let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
        let mut importance = Importance::new();
        importance.chunk_count = count(chunks.len());
        importance.chunk_size = count(chunks.iter().map(Vec::len).max().unwrap_or(0));
        let (tokens, mut sums) = (chunks.iter().map(Vec::len).sum::<usize>(), sums.into_iter());
        let mut unchosen = Vec::new();
        for spec in matrices() {
            let own = sums.by_ref().take(columns(spec)).map(|sum| sum as f32).collect();
            let counts: Vec<_> = match experts(spec) {
                0 => vec![tokens as u64],
                experts => sums.by_ref().take(experts).map(|count| count.round() as u64).collect(),
            };
            unchosen.extend((0..experts(spec)).filter(|&at| counts[at] == 0).map(|at| (at, &spec.name)));
            importance.insert_experts(&spec.name, own, &counts)?;
        }
        if let Some((expert, name)) = unchosen.first() {
            tracing::warn!(
                "no token reached {} of the experts' matrices, such as number {expert} of {name:?}, so their columns \
                 count alike; a longer or more varied text reaches more",
                unchosen.len()
            );
        }
        Ok(importance)
    }
}

/// How each weight is to be written, given an importance file or none.
#[derive(Default)]
pub(super) struct Calibration<'a> {
    entries: HashMap<String, &'a [f32]>,
    row_orders: HashMap<String, Arc<[usize]>>,
    column_orders: HashMap<String, Arc<[usize]>>,
}

impl<'a> Calibration<'a> {
    /// Checks the options' importance against the model, and orders the neurons for the placement in `specs`.
    pub fn new(model: &Model, specs: &[TensorSpec], options: &'a EngineOptions) -> Result<Self> {
        let Some(importance) = options.importance.as_deref() else { return Ok(Self::default()) };
        let mut calibration = Self { entries: entries(importance, model, specs)?, ..Self::default() };
        if !options.reorder {
            return Ok(calibration);
        }
        for group in
            neuron_groups(&model.pass_graph(options.cache, PassShape::new(1, 1, Readout::Logits))?.graph)
        {
            let mut members = group.matrices.iter().chain(&group.vectors).chain(std::iter::once(&group.down));
            // Another model relies on the order that its tensors are in.
            if members.any(|name| options.shared.contains_key(name)) {
                continue;
            }
            let matrices: Vec<_> = specs.iter().filter(|spec| group.matrices.contains(&spec.name)).collect();
            let placed = specs.iter().find(|spec| spec.name == group.down);
            let placed = placed.filter(|down| NeuronGroup::is_mixed_with(down, &matrices));
            let (Some(placed), Some(weight), Some(inputs)) =
                (placed, model.weight(&group.down), importance.get(&group.down))
            else {
                continue;
            };
            // A neuron matters by how strongly it fires, times how far its column moves the result.
            let scores: Vec<f32> = column_squares(weight)?.iter().zip(inputs).map(|(a, b)| a * b).collect();
            let Some(order) = NeuronGroup::order_with(placed, &matrices, &scores).map(Arc::<[usize]>::from)
            else {
                continue;
            };
            let by_column = group.vectors.into_iter().chain([group.down]);
            calibration.column_orders.extend(by_column.map(|name| (name, order.clone())));
            calibration.row_orders.extend(group.matrices.into_iter().map(|name| (name, order.clone())));
        }
        Ok(calibration)
    }

    /// Whether the weight is stored in another order than the file has it in.
    pub fn reorders(&self, name: &str) -> bool {
        self.row_orders.contains_key(name) || self.column_orders.contains_key(name)
    }

    pub fn write_options(&self, name: &str) -> WriteOptions<'_> {
        let [rows, columns] =
            [&self.row_orders, &self.column_orders].map(|orders| orders.get(name).map(Arc::as_ref));
        let importance = self.entries.get(name).copied();
        let mut options = WriteOptions::default();
        (options.importance, options.row_order, options.column_order) = (importance, rows, columns);
        options
    }
}

/// By tensor: its entry. It refuses a file that is for another model, and warns of matrices that it leaves out.
fn entries<'a>(
    importance: &'a Importance,
    model: &Model,
    specs: &[TensorSpec],
) -> Result<HashMap<String, &'a [f32]>> {
    let (mut entries, mut missing) = (HashMap::new(), Vec::new());
    for spec in specs {
        match model.weight(&spec.name).map(|weight| weight.importance(importance)).transpose()?.flatten() {
            Some(means) => drop(entries.insert(spec.name.clone(), means)),
            None => missing.extend((spec.role == Role::Matrix).then_some(&spec.name)),
        }
    }
    let matrices = specs.iter().filter(|spec| spec.role == Role::Matrix).count();
    match missing.first() {
        Some(first) if missing.len() == matrices => Err(Error::Invalid(format!(
            "the importance file has none of this model's matrices, such as {first:?}; it is for another model"
        ))),
        Some(first) => {
            let count = missing.len();
            tracing::warn!("the importance file lacks {count} of the {matrices} matrices, such as {first:?}");
            Ok(entries)
        }
        None => Ok(entries),
    }
}

/// The sum of the squares in each column.
fn column_squares(weight: &Weight) -> Result<Vec<f32>> {
    let (dtype, row_len, bytes) = (weight.dtype()?, weight.shape()[0], weight.data()?);
    let row_bytes = dtype.row_bytes(row_len).unwrap_or(0).max(1);
    let bands = bytes.par_chunks(BAND_ROWS * row_bytes).map(|band| {
        let (mut row, mut sums) = (vec![0.0; row_len], vec![0f32; row_len]);
        for stored in band.chunks(row_bytes) {
            dtype::decode(dtype, stored, row_len, &mut row)?;
            sums.iter_mut().zip(&row).for_each(|(sum, value)| *sum += value * value);
        }
        Ok(sums)
    });
    let mut sums = vec![0.0; row_len];
    for band in bands.collect::<Result<Vec<_>>>()? {
        sums.iter_mut().zip(band).for_each(|(sum, part)| *sum += part);
    }
    Ok(sums)
}
