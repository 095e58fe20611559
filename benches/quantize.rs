//! The error and speed of every quantiser and decoder on one thread, beside ggml's if it is given.
//!
//! `cargo bench --bench quantize -- [--ggml LIBGGML_BASE] [--weights FILE.safetensors] [--importance] [TYPE...]`

use std::{error::Error, ffi::c_void, fs::File, hint::black_box, time::Instant};

use libloading::Library;
use piebald::{
    DType,
    dtype::{decode, encode},
};
use safetensors::{Dtype, SafeTensors};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROW_LEN: usize = 1024;
const ROWS: usize = 4096;
/// The rows in one timed run: so few that some runs are never interrupted.
const TIMED_ROWS: usize = 32;
const TIMED_RUNS: usize = 40;

#[derive(Default)]
struct Options {
    ggml: Option<Ggml>,
    weights: Option<String>,
    importance: bool,
    types: Vec<DType>,
}

impl Options {
    fn parse() -> Result<Self> {
        let (mut options, mut args) = (Self::default(), std::env::args().skip(1));
        while let Some(arg) = args.next() {
            let mut path = || args.next().ok_or(format!("{arg} needs a path"));
            match arg.as_str() {
                "--bench" => {}
                "--ggml" => options.ggml = Some(Ggml::load(&path()?)?),
                "--weights" => options.weights = Some(path()?),
                "--importance" => options.importance = true,
                name => options.types.push(name.parse()?),
            }
        }
        if options.types.is_empty() {
            options
                .types
                .extend(DType::ALL.iter().filter(|dtype| dtype.is_quantized() && dtype.has_quantizer()));
        }
        Ok(options)
    }
}

/// Whole rows in, whole rows out.
trait Codec {
    fn encode(&self, dtype: DType, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]);
    fn decode(&self, dtype: DType, bytes: &[u8], out: &mut [f32]);
}

struct Piebald;

impl Codec for Piebald {
    fn encode(&self, dtype: DType, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
        encode(dtype, values, ROW_LEN, importance, out).expect("whole rows");
    }

    fn decode(&self, dtype: DType, bytes: &[u8], out: &mut [f32]) {
        decode(dtype, bytes, ROW_LEN, out).expect("whole rows");
    }
}

/// The start of `ggml_type_traits`.
#[repr(C)]
struct TypeTraits {
    name_and_sizes: [usize; 4],
    is_quantized: bool,
    to_float: unsafe extern "C" fn(*const c_void, *mut f32, i64),
}

struct Ggml {
    quantize_chunk: unsafe extern "C" fn(u32, *const f32, *mut c_void, i64, i64, i64, *const f32) -> usize,
    type_traits: unsafe extern "C" fn(u32) -> *const TypeTraits,
    _library: Library,
}

impl Ggml {
    fn load(path: &str) -> Result<Self> {
        // SAFETY: the signatures are those of ggml.h, and the library lives as long as the pointers.
        unsafe {
            let library = Library::new(path)?;
            let quantize_chunk = *library.get("ggml_quantize_chunk")?;
            let type_traits = *library.get("ggml_get_type_traits")?;
            Ok(Self { quantize_chunk, type_traits, _library: library })
        }
    }
}

impl Codec for Ggml {
    fn encode(&self, dtype: DType, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
        assert_eq!(dtype.row_bytes(values.len()), Some(out.len()));
        let (id, rows) = (dtype.ggml_id().expect("a ggml type"), (values.len() / ROW_LEN) as i64);
        let importance = importance.map_or(std::ptr::null(), |weights| weights[..ROW_LEN].as_ptr());
        // SAFETY: the three buffers have the sizes that the rows need, as checked above.
        unsafe {
            (self.quantize_chunk)(
                id,
                values.as_ptr(),
                out.as_mut_ptr().cast(),
                0,
                rows,
                ROW_LEN as i64,
                importance,
            )
        };
    }

    fn decode(&self, dtype: DType, bytes: &[u8], out: &mut [f32]) {
        assert!(dtype.is_quantized() && dtype.row_bytes(out.len()) == Some(bytes.len()));
        // SAFETY: every quantised type that we share with ggml has a decoder, and the sizes agree.
        unsafe {
            let traits = &*(self.type_traits)(dtype.ggml_id().expect("a ggml type"));
            (traits.to_float)(bytes.as_ptr().cast(), out.as_mut_ptr(), out.len() as i64);
        }
    }
}

/// Standard normal numbers, by Box and Muller's method.
fn gaussian(seed: u64, len: usize) -> Vec<f32> {
    let sample = |index: u64| {
        let bits = xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed);
        let [radius, angle] =
            [bits >> 32, bits & 0xffff_ffff].map(|part| (part as f64 + 0.5) / 2f64.powi(32));
        ((-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * angle).cos()) as f32
    };
    (0..len as u64).map(sample).collect()
}

/// An equal share of every matrix in a model, each scaled to unit variance so that all count alike.
fn model_weights(path: &str) -> Result<Vec<f32>> {
    // SAFETY: nothing is expected to write to the model during the run.
    let map = unsafe { memmap2::Mmap::map(&File::open(path)?)? };
    let mut matrices = SafeTensors::deserialize(&map)?.tensors();
    matrices.retain(|(_, tensor)| matches!(tensor.shape(), [rows, columns] if rows * columns >= 1 << 16));
    matrices.sort_by(|a, b| a.0.cmp(&b.0));
    let share = (ROWS / matrices.len().max(1)).clamp(1, 64) * ROW_LEN;
    let mut weights = Vec::new();
    for (name, tensor) in matrices {
        let dtype = match tensor.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => return Err(format!("{name} is {other}, not a float").into()),
        };
        let mut values = vec![0.0; share];
        decode(dtype, &tensor.data()[..share * dtype.block_bytes()], share, &mut values)?;
        let rms = (values.iter().map(|value| value * value).sum::<f32>() / share as f32).sqrt();
        weights.extend(values.iter().map(|value| value / rms));
    }
    if weights.len() < TIMED_ROWS * ROW_LEN {
        return Err(format!("{path} has too few matrices").into());
    }
    Ok(weights)
}

struct Figures {
    rms_error: f64,
    /// Millions of values per second.
    encode_speed: f64,
    decode_speed: f64,
}

fn best_speed(mut run: impl FnMut()) -> f64 {
    let seconds = (0..TIMED_RUNS).map(|_| {
        let start = Instant::now();
        run();
        start.elapsed().as_secs_f64()
    });
    (TIMED_ROWS * ROW_LEN) as f64 / seconds.fold(f64::INFINITY, f64::min) / 1e6
}

fn measure(codec: &dyn Codec, dtype: DType, values: &[f32], importance: Option<&[f32]>) -> Figures {
    let row_bytes = dtype.row_bytes(ROW_LEN).expect("rows of whole blocks");
    let (mut bytes, mut decoded) = (vec![0; values.len() / ROW_LEN * row_bytes], vec![0.0; values.len()]);
    codec.encode(dtype, values, importance, &mut bytes);
    codec.decode(dtype, &bytes, &mut decoded);
    let (mut error, mut total) = (0.0, 0.0);
    for (index, (value, decoded)) in values.iter().zip(&decoded).enumerate() {
        let weight = importance.map_or(1.0, |weights| f64::from(weights[index % ROW_LEN]));
        (error, total) = (error + weight * f64::from(value - decoded).powi(2), total + weight);
    }
    let (bytes, len) = (&mut bytes[..TIMED_ROWS * row_bytes], TIMED_ROWS * ROW_LEN);
    Figures {
        rms_error: (error / total).sqrt(),
        encode_speed: best_speed(|| codec.encode(dtype, black_box(&values[..len]), importance, bytes)),
        decode_speed: best_speed(|| codec.decode(dtype, black_box(bytes), &mut decoded[..len])),
    }
}

fn main() -> Result<()> {
    let options = Options::parse()?;
    let values = match &options.weights {
        Some(path) => model_weights(path)?,
        None => gaussian(1, ROWS * ROW_LEN),
    };
    let log_normal: Vec<_> = gaussian(2, ROW_LEN).into_iter().map(f32::exp).collect();
    let importance = options.importance.then_some(&log_normal[..]);
    println!("| Type | RMS error | × ggml's | Encode, M/s | × ggml's | Decode, M/s | × ggml's |");
    println!("|---|---|---|---|---|---|---|");
    for &dtype in &options.types {
        let ours = measure(&Piebald, dtype, &values, importance);
        let peer = options.ggml.as_ref().filter(|_| dtype.is_quantized() && dtype.ggml_id().is_some());
        let theirs = peer.map(|ggml| measure(ggml, dtype, &values, importance));
        let ratio = |figure: fn(&Figures) -> f64, digits: usize| {
            theirs
                .as_ref()
                .map_or(String::new(), |theirs| format!("{:.digits$}", figure(&ours) / figure(theirs)))
        };
        println!(
            "| {dtype} | {:.5} | {} | {:.0} | {} | {:.0} | {} |",
            ours.rms_error,
            ratio(|figures| figures.rms_error, 3),
            ours.encode_speed,
            ratio(|figures| figures.encode_speed, 1),
            ours.decode_speed,
            ratio(|figures| figures.decode_speed, 1),
        );
    }
    Ok(())
}
