//! What the processes of workload-spread share at run time. The decisions are in [`spread_core`].
//!
//! - [`cluster`] has the one client through which every process reaches the API server.
//! - [`cache`] keeps what a watch has reported.
//! - [`manifests`] reads YAML files, [`process`] has logging, probes and signals, and [`backoff`]
//!   paces retries.

pub mod backoff;
pub mod cache;
pub mod cluster;
pub mod manifests;
pub mod process;
