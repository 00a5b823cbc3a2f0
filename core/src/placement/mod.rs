//! Where one pod goes, and what that makes of it.
//!
//! A [`Sequence`](crate::spread::Sequence) says which subset each slot belongs to. [`openings`] says
//! which subsets take pods at present, and [`fit`] whether this pod can run in them at all. Then
//! [`inject`] changes the pod, and [`cost`] ranks it for a scale-down.

pub mod adopt;
pub mod balance;
mod change;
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
pub mod surge;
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
    /// The key of its creating record.
    pub record: Option<String>,
    pub cost: Option<i32>,
    /// Whether a pod that is in no subset must keep off the nodes of those that were closed by hand.
    pub keeps_off: bool,
    /// Why, for people.
    pub reason: String,
}

impl Placement {
    /// That of any pod of a paused spread, unless only a subset lets it reach its volumes.
    pub(crate) fn paused(cost: Option<i32>) -> Self {
        Self { cost, reason: "its WorkloadSpread was paused".into(), ..Self::default() }
    }
}

/// What a decision waits for. The status is unchanged.
#[derive(Clone, Debug, PartialEq)]
pub enum Need {
    /// A list of the owner's pods.
    PodList,
    /// Another list, once these records have got their pod or have aged.
    Time(Vec<String>),
}
