//! The ConfigSync: pushing a ConfigMap's changes to running pods.

mod api;
mod config;
mod validation;
mod wave;

pub use self::{
    api::*,
    config::{Config, Parameters, Push, ready},
    wave::{Calls, Wave},
};
