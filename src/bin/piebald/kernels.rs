//! `piebald kernels`: the speed of matrix products by themselves, on the shapes of an 8B model.

use std::time::Instant;

use piebald::{
    CompileOptions, Context, ContextOptions, DType, Error, Executable, Graph, Result, Role, TensorSet,
    TensorSpec, dtype,
};
use serde_json::json;

use crate::{
    console,
    loading::open_devices,
    values::{self, count_in},
};

/// Enough products in a run that its launch and its wait are about a hundredth of its time.
const PASSES: usize = 16;
/// The same goes for a large batch after far fewer, as it is bound by arithmetic.
const BATCHED_PRODUCTS: usize = 32;
const MAX_MATRICES: usize = 256;
/// The rows that are made up, and then repeated down a matrix.
const DISTINCT_ROWS: usize = 128;
const MAX_LEN: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// cuda:N, a card's UUID or bus id, or cpu [default: the first GPU, else the CPU]
    #[arg(long, visible_alias = "devices", value_name = "DEVICE")]
    device: Option<String>,
    /// The types of the weights
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',', value_parser = values::matrix_type)]
    #[arg(default_value = "q4_0,q8_0,q4_k,q5_k,q6_k,f16,fp8")]
    types: Vec<DType>,
    /// The matrices, each as its row length by its rows
    #[arg(long, value_name = "KxM,...", value_delimiter = ',', value_parser = shape)]
    #[arg(default_value = "4096x4096,4096x14336,14336x4096")]
    shapes: Vec<[usize; 2]>,
    /// The numbers of vectors to multiply at once
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,2,3,4,8,32,512", value_parser = count_in(1..=MAX_LEN))]
    batches: Vec<usize>,
    /// The MiB of matrices to take turns among, which should be several times the last cache
    #[arg(long, value_name = "MIB", default_value_t = 384, value_parser = count_in(0..=1 << 20))]
    working_set: usize,
    /// Timed runs, after one to warm up
    #[arg(short, long, value_name = "REPEATS", default_value_t = 5, value_parser = count_in(1..=1_000_000))]
    repetitions: usize,
    /// Time the kernels that --exact-prefill asks for
    #[arg(long)]
    exact_prefill: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn shape(text: &str) -> Result<[usize; 2], String> {
    let (len, rows) = text.split_once(['x', 'X']).ok_or("a shape is written like 4096x14336")?;
    let count = count_in(1..=MAX_LEN);
    Ok([count(len)?, count(rows)?])
}

impl Args {
    pub fn run(self) -> Result<()> {
        let context = open_devices(self.device.as_deref(), &ContextOptions::default())?;
        if self.device.is_some() && context.devices().len() != 1 {
            return Err(Error::Invalid("kernels are timed on one device at a time".into()));
        }
        let info = context.info(context.devices()[0])?;
        // Fusion would merge products that share their vectors.
        let mut options = CompileOptions::default();
        (options.fusion, options.exact_products) = (false, self.exact_prefill);
        let mut results = Vec::new();
        for (&dtype, &shape @ [len, rows]) in
            self.types.iter().flat_map(|dtype| self.shapes.iter().map(move |shape| (dtype, shape)))
        {
            let matrices = Matrices::new(&context, dtype, shape, self.working_set << 20)?;
            for &batch in &self.batches {
                let seconds = matrices.time(&context, batch, self.repetitions, &options)?;
                let gbs = matrices.bytes_each as f64 / seconds / 1e9;
                let tflops = 2.0 * (len * rows) as f64 * batch as f64 / seconds / 1e12;
                let microseconds = seconds * 1e6;
                let line = format!(
                    "{dtype:<9} {len:>6} x {rows:<6} batch {batch:<4} {microseconds:>10.1} µs {gbs:>8.1} GB/s {tflops:>8.2} TFLOP/s"
                );
                if self.json {
                    console::note(line)
                } else {
                    console::print_line(line)?
                }
                if console::is_closed() {
                    return Ok(());
                }
                results.push(json!({
                    "type": dtype.name(),
                    "shape": shape,
                    "batch": batch,
                    "microseconds": microseconds,
                    "weight_gbs": gbs,
                    "tflops": tflops,
                }));
            }
        }
        if !self.json {
            return Ok(());
        }
        console::print_line(json!({"device": info.id, "name": info.name, "results": results}))
    }
}

/// Copies of one matrix. Taking turns among them keeps each out of the cache, as a model's weights are.
struct Matrices {
    tensors: TensorSet,
    bytes_each: usize,
}

impl Matrices {
    fn new(context: &Context, dtype: DType, [len, rows]: [usize; 2], working_set: usize) -> Result<Self> {
        let row_bytes = dtype
            .row_bytes(len)
            .ok_or_else(|| Error::Invalid(format!("{dtype} can't hold rows of {len}")))?;
        let bytes_each = row_bytes * rows;
        let count = working_set.div_ceil(bytes_each).clamp(1, MAX_MATRICES);
        let specs: Vec<_> =
            (0..count).map(|index| TensorSpec::new(format!("matrix {index}"), dtype, [len, rows])).collect();
        let tensors = context.allocate(&specs)?;

        let mut distinct = vec![0; row_bytes * rows.min(DISTINCT_ROWS)];
        dtype::encode_or_imitate(dtype, &noise(len * rows.min(DISTINCT_ROWS))?, len, &mut distinct)?;
        let mut bytes = with_room(bytes_each)?;
        distinct.chunks(row_bytes).cycle().take(rows).for_each(|row| bytes.extend_from_slice(row));
        tensors.iter().try_for_each(|tensor| tensor.write(dtype, &bytes))?;
        Ok(Self { tensors, bytes_each })
    }

    /// The median seconds for one product with `batch` vectors, rounding those vectors included.
    fn time(
        &self,
        context: &Context,
        batch: usize,
        repetitions: usize,
        options: &CompileOptions,
    ) -> Result<f64> {
        let all = self.tensors.iter().len() * PASSES;
        let products = if batch > 64 { all.min(BATCHED_PRODUCTS) } else { all };
        let mut executable = self.compile(context, batch, products, options)?;
        executable.run()?;
        let mut seconds = Vec::new();
        for _ in 0..repetitions {
            let start = Instant::now();
            executable.run()?;
            seconds.push(start.elapsed().as_secs_f64() / products as f64);
        }
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[repetitions / 2])
    }

    /// The vectors and the results stay on the device, so that a run copies nothing.
    fn compile(
        &self,
        context: &Context,
        batch: usize,
        products: usize,
        options: &CompileOptions,
    ) -> Result<Executable> {
        let matrices: Vec<_> = self.tensors.iter().map(|tensor| tensor.spec().clone()).collect();
        let shape = matrices[0].shape;
        let state = [("x", shape[0]), ("result", shape[1])]
            .map(|(name, len)| TensorSpec::new(name, DType::F32, [len, batch]).with_role(Role::State));
        let mut tensors = context.allocate(&state)?;
        tensors.get("x")?.write_values(&noise(shape[0] * batch)?)?;
        self.tensors.iter().try_for_each(|tensor| tensors.insert(tensor.clone()))?;

        let mut graph = Graph::new();
        let (x, result) = (graph.tensor(state[0].clone())?, graph.tensor(state[1].clone())?);
        for spec in matrices.iter().cycle().take(products) {
            let matrix = graph.tensor(spec.clone())?;
            let product = graph.mul_mat(matrix, x)?;
            graph.bind(product, result, 0)?;
        }
        context.compile(&graph, &tensors, options)
    }
}

fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    items
        .try_reserve_exact(len)
        .map_err(|_| Error::Invalid(format!("main memory can't hold {bytes} bytes")))?;
    Ok(items)
}

/// Numbers from -1 to 1 in no pattern. A card draws less power on zeros, and so runs faster than it would.
fn noise(len: usize) -> Result<Vec<f32>> {
    let hash = |index: usize| xxhash_rust::xxh3::xxh3_64(&index.to_le_bytes());
    let mut values = with_room(len)?;
    values.extend((0..len).map(|index| hash(index) as i32 as f32 / i32::MAX as f32));
    Ok(values)
}
