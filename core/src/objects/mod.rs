//! The few fields that we keep of each kind of object.
//!
//! Each type deserialises from the API server's JSON and skips the rest without building it, so
//! a pod's containers and managed fields cost neither memory nor a chance to leak into a log.

mod admission;
mod allow_list;
mod companions;
mod detached;
mod endpoint;
mod interruption;
mod kind;
mod meta;
mod node;
mod pod;
mod protection;
mod references;
mod replacement;
mod runtime_class;
mod volume;
mod workload;

pub use admission::{Namespace, Registration};
pub use allow_list::{AllowList, Allowed};
pub use companions::Companions;
pub use detached::Detached;
pub use endpoint::Endpoint;
pub use interruption::Uninterruptible;
pub use kind::{CustomKind, Driver, Kind, Owner, Target};
pub(crate) use meta::Metadata;
pub use meta::{Id, Labels, Object, Version};
pub use node::{Node, Nodes, TERMINATION_TAINTS};
pub(crate) use node::{meets, tolerates};
pub use pod::{Phase, Pod, PodLabels, UNVERSIONED};
pub use protection::Protection;
pub use references::references;
pub use replacement::Replacement;
pub use runtime_class::RuntimeClass;
pub use volume::Claim;
pub(crate) use volume::requirement;
pub(crate) use workload::scaled;
pub use workload::{Workload, parse_selector};
