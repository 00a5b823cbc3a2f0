//! The `apps.kruise.io` WorkloadSpread resource, and the marks on pods.

mod crd;

pub mod marks;
mod spec;
mod status;

pub(crate) use self::crd::crd_of;
pub use self::{crd::crd, marks::Matched, spec::*, status::*};

/// The API group of our own kinds.
pub const GROUP: &str = "workloadspread.io";
