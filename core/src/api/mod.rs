//! The `apps.kruise.io` WorkloadSpread resource, and the marks on pods.

mod crd;

pub mod marks;
mod spec;
mod status;

pub use crd::crd;
pub use spec::*;
pub use status::*;

/// The API group of our own kinds.
pub const GROUP: &str = "workloadspread.io";
