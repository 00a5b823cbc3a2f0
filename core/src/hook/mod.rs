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

pub(crate) use self::context::{passes_on_removals, uses_file};
pub use self::{
    address::address,
    api::*,
    command::Command,
    context::{Captures, HookContext, Round, uses_peers, uses_secret},
    expectation::{Expectation, Judgement},
    request::Request,
    template::Variables,
};

/// What is wrong with one field of a step.
#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display("{field}: {why}")]
pub struct Flaw {
    pub field: String,
    /// Never quotes a variable's value.
    pub why: String,
}

impl Flaw {
    fn new(field: impl Into<String>, why: impl Into<String>) -> Self {
        Self { field: field.into(), why: why.into() }
    }
}
