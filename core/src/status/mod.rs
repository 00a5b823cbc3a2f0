//! What a WorkloadSpread tells people and pipelines: its conditions, its summary and its events.

pub mod conditions;
pub mod descheduler;
pub(crate) mod evenness;
pub mod health;
mod reach;
mod reasons;
pub mod refusal;
mod shortage;

pub use self::{
    reach::Reach,
    reasons::{BalanceReason, NodesReason, SpreadReason},
    shortage::Shortage,
};
