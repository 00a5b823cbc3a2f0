//! What a WorkloadSpread tells people and pipelines: its conditions, its summary and its events.

pub mod conditions;
pub mod health;
pub mod refusal;
pub mod shortage;
