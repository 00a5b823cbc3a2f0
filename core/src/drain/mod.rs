//! Emptying a pod before it is removed, which the Rebalancer and the StatefulGrid share.

mod api;
mod phases;
mod used_hooks;
pub(crate) mod validation;

pub use self::{
    api::*,
    phases::{Facts, Next, Work},
    used_hooks::UsedHooks,
};
