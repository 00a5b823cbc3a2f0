//! Pods that find no node: when their subset closes, and when they are deleted to be made again.

pub mod adaptive;
mod pace;
pub mod renewal;
pub mod reopening;
pub(crate) mod rollout;
mod waiting;

pub use self::{pace::*, renewal::Outdated, reopening::Reopening, waiting::*};
