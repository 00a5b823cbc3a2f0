//! HTTP requests to a pod and commands in it, by which our own kinds drain and configure it. The
//! controller sends them.

mod address;
mod api;
mod command;
mod context;
mod expectation;
mod request;
mod template;
pub(crate) mod validation;

pub use self::{
    address::address,
    api::*,
    command::Command,
    context::{
        Captures, HookContext, Round, passes_on_removals, uses_file, uses_peers, uses_secret,
    },
    expectation::{Expectation, Judgement},
    request::Request,
    template::Variables,
};

/// A field of a step, and what is wrong with it. It never quotes a variable's value.
pub type Flaw = (String, String);
