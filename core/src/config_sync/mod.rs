//! The ConfigSync: pushing a ConfigMap's changes to running pods.

mod api;
mod config;
mod tally;
mod validation;
mod wave;

pub use self::{
    api::*,
    config::{Config, Parameters, Push, ready},
    tally::{restart_required, tally},
    wave::{Calls, Wave},
};
