//! The ConfigSync: pushing a ConfigMap's changes to running pods.

mod api;
mod config;
mod contents;
mod file;
mod history;
mod proven;
mod restart;
mod tally;
mod validation;
mod wave;

pub use self::{
    api::*,
    config::{Config, Parameters, Push},
    contents::Contents,
    proven::proven_name,
    restart::Restart,
    tally::{ready, restart_required, tally, unpushed},
    wave::{Calls, Wave},
};
