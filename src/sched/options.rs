//! What the user asks of compiling.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// The optimisations that compiling may use. Results agree whichever are on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompileOptions {
    /// Merge neighbouring ops into one kernel. On by default.
    pub fusion: bool,
    /// Capture runs of kernels as CUDA graphs, and replay each with one call. On by default.
    pub graphs: bool,
    /// How cards exchange small results in `tensor` mode.
    pub exchange: Exchange,
    /// For a long prompt, upload the experts that are in main memory and multiply on a card. That takes scratch for
    /// one layer's. On by default.
    pub upload_experts: bool,
    /// Send a prompt's large sums between cards as `f32`. Off by default: their parts are rounded to 11 significant
    /// bits, which halves the bytes.
    pub exact_exchange: bool,
    /// Cut a prompt's work by tokens, so that some cross the link between cards while others are computed, and let
    /// cards that take turns work on [successive runs](crate::Executable::run_each) at once. On by default.
    pub overlap: bool,
    /// On a card, multiply a large batch by the weights as they are. Otherwise types of up to 6 bits are rounded to one
    /// scale for 64 or 128 values, which takes a third of the instructions. Off by default.
    pub exact_products: bool,
}

impl Default for CompileOptions {
    fn default() -> Self {
        Self {
            fusion: true,
            graphs: true,
            exchange: Exchange::Auto,
            upload_experts: true,
            exact_exchange: false,
            overlap: true,
            exact_products: false,
        }
    }
}

/// How cards exchange their parts of a result of up to [`MAX_VALUES`](Self::MAX_VALUES). Every way gives the same
/// bits. Larger results, and those that the CPU shares in, go by copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Exchange {
    /// Inside a kernel where the cards can. A [plan](crate::plan::Plan::exchange) takes copies if they are faster.
    #[default]
    Auto,
    /// Inside a kernel, so that a card's whole pass is one captured graph. It warns where the cards can't.
    Kernel,
    /// By peer copies, which the host issues between the cards' graphs.
    Copy,
}

impl Exchange {
    /// Every way.
    pub const ALL: &[Exchange] = &[Self::Auto, Self::Kernel, Self::Copy];

    /// The most values in a part that a kernel exchanges. It sends 8 bytes for each, where a copy sends 4, so at
    /// about this size the bytes cost more than a copy's latency.
    pub const MAX_VALUES: usize = 32768;

    /// The lower-case name, as flags and JSON spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Kernel => "kernel",
            Self::Copy => "copy",
        }
    }
}

impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Exchange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let way = Self::ALL.iter().find(|way| way.name().eq_ignore_ascii_case(text.trim()));
        way.copied().ok_or_else(|| {
            Error::Invalid(format!("unknown exchange {text:?}; the ways to exchange are auto, kernel, copy"))
        })
    }
}
