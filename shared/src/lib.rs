//! What the processes of workload-spread share at run time. The decisions are in [`spread_core`].
//!
//! - [`cluster`]: the API client, watches and the status cache.
//! - [`manifests`], [`process`], [`backoff`]: reading YAML files; logging, probes and signals; retries.

pub mod backoff;
pub mod cluster;
pub mod manifests;
pub mod process;
