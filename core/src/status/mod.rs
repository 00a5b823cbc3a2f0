//! What a WorkloadSpread tells people and pipelines: its conditions, its summary and its events.

pub mod conditions;
pub mod health;
mod reach;
pub mod refusal;
mod shortage;

pub use self::{reach::Reach, shortage::Shortage};
