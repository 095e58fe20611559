//! Tasks whose operands vary in number, taken apart into named fields and put together again.
//!
//! Each form also covers the plain ops that it generalises, so that fusing is adding to a value, and a
//! backend needs one path for all of them.

mod attention;
mod delta_net;
mod exchange;
mod experts;
mod heads;
mod products;
mod rounded;
mod router;

pub(crate) use attention::Attention;
pub(crate) use delta_net::{DeltaNet, DeltaNetForm};
pub(crate) use exchange::{ExchangeForm, ExchangeTask};
pub(crate) use experts::{Bank, Experts, ExpertsForm};
pub(crate) use heads::{HeadWrite, HeadWriteForm, MAX_HEAD_WRITES};
pub(crate) use products::*;
pub(crate) use rounded::RoundedSum;
pub(crate) use router::{Router, RouterForm};
