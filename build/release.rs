//! Which releases of CUDA can compile the kernels.

use std::path::{Path, PathBuf};

/// The first whose PTX has FP8 tensor-core products. `tools/run` has the same number.
const OLDEST: (i32, i32) = (12, 4);

/// The major and minor version in what `nvcc --version` prints.
pub fn parse(version: &str) -> Option<(i32, i32)> {
    let (major, minor) = version.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// The first of `compilers` that is new enough, with what `ask_version` gives for it. An old one is passed over, as a
/// distribution's often comes before a newer toolkit.
pub fn first_usable(
    compilers: &[PathBuf],
    ask_version: impl Fn(&Path) -> Result<String, String>,
) -> Result<(PathBuf, String), String> {
    let mut old = Vec::new();
    for path in compilers {
        let version = ask_version(path)?;
        match parse(&version) {
            Some(release @ (major, minor)) if release < OLDEST => {
                old.push(format!("{} is from CUDA {major}.{minor}", path.display()));
            }
            _ => return Ok((path.clone(), version)),
        }
    }
    Err(format!(
        "{}, and the kernels need {}.{} or later. `tools/setup cuda` installs one without root, which is used unless \
         PIEBALD_NVCC names another. Or get the toolkit from https://developer.nvidia.com/cuda-downloads.",
        old.join(", "),
        OLDEST.0,
        OLDEST.1
    ))
}
