//! The ConfigSync: pushing a ConfigMap's changes to running pods.

mod api;
mod config;
mod file;
mod restart;
mod tally;
mod validation;
mod wave;

pub use self::{
    api::*,
    config::{Config, Parameters, Push, ready},
    restart::Restart,
    tally::{restart_required, tally},
    wave::{Calls, Wave},
};
