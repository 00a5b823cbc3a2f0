//! The ConfigSync: pushing a ConfigMap's changes to running pods.
//!
//! A [`Config`] is one version of what the ConfigMap says. Each reconcile takes one [`Step`], which
//! decides the [`Wave`] of pods to call, what the proven copy gets, and the [`Report`] to write.

mod api;
mod config;
mod contents;
mod file;
mod history;
mod proven;
mod push;
mod reasons;
mod restart;
mod status;
mod step;
mod validation;
mod wave;

pub use self::{
    api::*,
    config::{Config, Parameters},
    contents::{Contents, StoredConfigMap},
    proven::{CopyPlan, CopyState, proven_name},
    push::Push,
    reasons::{RestartReason, SyncReason},
    restart::{Obstacle, Restart, RolloutProgress, Siblings},
    step::{Observed, Report, Step, read_source},
    wave::{Calls, Wave},
};
