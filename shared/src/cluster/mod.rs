//! The one way to the API server: a [`Client`] gets, lists, writes and watches what a [`Query`] names.
//!
//! The client speaks HTTP through any `kube::Client`. The simulation and the webhook's offline mode
//! put a service of their own under it, so the code above it has no other implementation.

mod candidates;
mod client;
mod connection;
mod error;
mod kinds;
mod page;
mod query;
mod reads;
mod watch;
mod write;

pub use self::{
    client::Client,
    error::{Error, Result},
    kinds::Served,
    page::Page,
    query::Query,
    watch::Event,
    write::Write,
};
