//! Which subset one pod goes to, and how the pod is changed as a result.
//!
//! A [`Sequence`](crate::spread::Sequence) says which subset each slot belongs to. [`openings`] says
//! which subsets take pods at present, and [`fit`] whether this pod can run in them at all. Then
//! [`inject`] changes the pod, and [`cost`] ranks it for a scale-down.

pub mod adopt;
pub mod balance;
mod change;
pub mod clone_set;
pub mod cost;
pub(crate) mod explain;
pub mod fit;
pub mod follow;
pub mod forecast;
pub mod inject;
pub mod membership;
pub mod openings;
pub mod ordinal;
pub mod ownership;
pub mod survey;

pub use self::{
    adopt::Orphan,
    change::PodChange,
    fit::{
        Barriers, Fit, KnownBarriers, Needs, NodeChange, NodeInterest, Requests, TemplateFit,
        UnplacedPod,
    },
    membership::TargetView,
    openings::Openings,
    survey::{Revision, Subject, Survey, strays},
};

/// Where a new pod goes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// `None` when no subset has room.
    pub subset: Option<usize>,
    /// The key of the pod's creating record in the ledger.
    pub record: Option<String>,
    pub cost: Option<i32>,
    /// Whether this unplaced pod must stay off the nodes of subsets that were closed by hand.
    pub keeps_off: bool,
    /// The explanation that is written to the pod's placement annotation.
    pub reason: String,
}

impl Placement {
    /// The placement of a paused spread's pods. The exception is a pod that can reach its volumes
    /// only in a subset, which is placed as usual.
    pub(crate) fn paused(cost: Option<i32>) -> Self {
        Self { cost, reason: "its WorkloadSpread was paused".into(), ..Self::default() }
    }
}

/// What admission needs before it can place a pod. The status has not been changed.
#[derive(Clone, Debug, PartialEq)]
pub enum Need {
    /// A list of the owner's pods.
    PodList,
    /// Another list of the owner's pods, taken after each of these records has either got its pod
    /// or become old enough.
    Time(Vec<String>),
}
