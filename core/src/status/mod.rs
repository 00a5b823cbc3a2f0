//! What a WorkloadSpread tells people and pipelines: its conditions, its summary and its events.

pub mod conditions;
pub mod health;
pub mod refusal;
mod shortage;

pub use self::shortage::Shortage;
