//! HTTP requests to a pod, by which our own kinds drain and configure it. The controller sends them.

mod address;
mod api;
mod request;
mod template;
pub(crate) mod validation;

pub use self::{
    address::address,
    api::*,
    request::{Flaw, HookContext, Request, uses_peers},
    template::Variables,
};
