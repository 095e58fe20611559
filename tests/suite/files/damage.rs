//! Seeded truncations and corruptions. Each test runs where more than 100 MB can't be allocated, and
//! `PIEBALD_DAMAGE_ROUNDS` turns it into a longer hunt.

use std::{cell::Cell, fs, path::Path};

use piebald::{
    Error, Result,
    io::{Access, Importance, TensorFile},
    model::Model,
};
use safetensors::Dtype;

use super::{Scratch, fixture, importance, pattern, safetensors::serialize, within_100_mb};
use crate::support::{Random, tiny::Tiny};

/// Makes one change of a kind that disks, downloads and buggy writers make.
fn damage(bytes: &mut Vec<u8>, random: &mut Random) {
    const EXTREMES: [u64; 8] = [0, 1, 1 << 16, 1 << 31, u32::MAX as u64, 1 << 40, i64::MAX as u64, u64::MAX];
    if bytes.is_empty() {
        return;
    }
    let at = random.below(bytes.len());
    let span = at..bytes.len().min(at + 1 + random.below(16));
    match random.below(8) {
        0 => bytes.truncate(at),
        1 => bytes[at] ^= 1 << random.below(8),
        2 => bytes[at] = random.below(256) as u8,
        3 => bytes[at] = b"0123456789,\"[]{}"[random.below(16)],
        4 => bytes[span].fill(0),
        5 => drop(bytes.drain(span)),
        6 => drop(bytes.splice(at..at, bytes[span].to_vec())),
        _ => {
            let extreme = EXTREMES[random.below(EXTREMES.len())].to_le_bytes();
            bytes[at..].iter_mut().zip(&extreme[..4 << random.below(2)]).for_each(|(byte, new)| *byte = *new);
        }
    }
}

/// Gives `read` ten thousand damaged copies of the originals, and counts those that it accepts.
pub(super) fn count_accepted(originals: &[Vec<u8>], read: impl Fn(&Path) -> Result<()>) -> usize {
    let rounds = std::env::var("PIEBALD_DAMAGE_ROUNDS").map_or(10_000, |rounds| rounds.parse().unwrap());
    let scratch = Scratch::new();
    originals.iter().for_each(|original| read(&scratch.write("file", original)).unwrap());
    let is_accepted = |&seed: &usize| {
        let (original, mut random) = (&originals[seed % originals.len()], Random::new(seed as u64));
        let mut bytes = original.clone();
        while bytes == *original || random.below(3) == 0 {
            damage(&mut bytes, &mut random);
        }
        let outcome = read(&scratch.write("file", &bytes));
        assert!(!matches!(outcome, Err(Error::OutOfMemory { .. })), "seed {seed}: {outcome:?}");
        outcome.is_ok()
    };
    (0..rounds).filter(is_accepted).count()
}

/// Uses everything that a file offers.
fn read_tensors(path: &Path) -> Result<()> {
    TensorFile::open(path, Access::HeadersOnly)?;
    let mut file = TensorFile::open(path, Access::Map)?;
    file.join_fp8_scales([128, 128])?;
    serde_json::to_string(file.metadata()).unwrap();
    for (_, value) in file.metadata().iter() {
        assert!(!value.to_string().contains(char::is_control));
    }
    for tensor in file.tensors() {
        let len = match tensor.is_converted() {
            true => {
                tensor.shape().iter().product::<usize>() / tensor.dtype()?.block_len()
                    * tensor.dtype()?.block_bytes()
            }
            false => tensor.byte_len(),
        };
        assert_eq!(tensor.data()?.len(), len);
    }
    Ok(())
}

#[test]
fn damaged_gguf_files_are_read_or_refused() {
    within_100_mb(|| {
        let originals =
            ["values.gguf", "types.gguf", "aligned_16.gguf"].map(|name| fs::read(fixture(name)).unwrap());
        // The format has no checksum, so damage to values alone must pass.
        assert!(count_accepted(&originals, read_tensors) > 0);
    });
}

#[test]
fn damaged_models_are_opened_or_refused() {
    within_100_mb(|| {
        let scratch = Scratch::new();
        // Only headers are kept, so that the damage falls on settings, shapes and the vocabulary.
        let headers = ["llama", "qwen3", "gpt2"].map(|architecture| {
            let tiny =
                Tiny { layers: 1, width: 32, head_size: 8, vocabulary: 262, ..Tiny::new(architecture) };
            let path = tiny.write(scratch.root());
            let file = TensorFile::open(&path, Access::Map).unwrap();
            let bytes = fs::read(path).unwrap();
            bytes[..bytes.len() - file.tensors().iter().map(|tensor| tensor.byte_len()).sum::<usize>()]
                .to_vec()
        });
        let opened = Cell::new(0usize);
        let accepted = count_accepted(&headers, |path| {
            let model = Model::open(path, Access::HeadersOnly)?;
            // Building a tokenizer takes far longer than the rest.
            if opened.replace(opened.get() + 1).is_multiple_of(4) {
                let tokenizer = model.tokenizer()?;
                tokenizer.decode(&tokenizer.encode_raw("abc <|im_end|> é")?);
            }
            Ok(())
        });
        assert!(accepted > 0);
    });
}

#[test]
fn damaged_safetensors_files_are_read_or_refused() {
    within_100_mb(|| {
        let original = serialize(&[
            ("norm", Dtype::BF16, &[6], &pattern(12, 0)),
            ("up.weight", Dtype::F8_E4M3, &[2, 5], &pattern(10, 0)),
            ("up.scale", Dtype::F32, &[1, 1], &2f32.to_le_bytes()),
        ]);
        assert!(count_accepted(&[original], read_tensors) > 0);
    });
}

#[test]
fn damaged_importance_files_never_give_bad_weights() {
    within_100_mb(|| {
        let scratch = Scratch::new();
        let older = importance::legacy(&[1.0, 2.0, 3.0, 4.0], true);
        Importance::open(scratch.write("older", &older)).unwrap().save(scratch.path("newer")).unwrap();
        let accepted = count_accepted(&[older, fs::read(scratch.path("newer")).unwrap()], |path| {
            let importance = Importance::open(path)?;
            assert!(
                importance.iter().flat_map(|(_, means)| means).all(|mean| mean.is_finite() && *mean >= 0.0)
            );
            Ok(())
        });
        assert!(accepted > 0);
    });
}
