//! What goes into a step of the protocol, and what comes out.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use kube_core::Selector;
use serde_json::Value;

use super::PodVolumes;
use crate::{
    api::WorkloadSpreadStatus,
    objects::{Pod, Target, Workload},
    placement::Placement,
    spread::{Layout, Spread},
};

/// What the caller can tell without a request. It must be taken anew for each step.
#[derive(Clone, Copy)]
pub struct Observed<'a> {
    /// The spread in the replica's cache, which also learns from the protocol's reads and writes.
    pub cached: Option<&'a Arc<Spread>>,
    /// The monotonic time. Read it after `cached`, or a record could seem older than it is.
    pub instant: Instant,
    /// The wall clock, which is only used to stamp records and conditions.
    pub now: Timestamp,
    pub has_queued_jobs: bool,
    /// Whether the API server still waits for the admission with this key.
    pub is_awaited: &'a dyn Fn(&str) -> bool,
}

/// An entry of a spread's queue.
#[derive(Clone, Debug, PartialEq)]
pub enum Job {
    Create(Box<Admission>),
    /// A deletion that has been admitted. It is written at once if its caller waits for that.
    Delete {
        pod: Box<Pod>,
        is_awaited: bool,
    },
}

/// A create that waits for its [`Answer`].
#[derive(Clone, Debug, PartialEq)]
pub struct Admission {
    pub new: NewPod,
    pub volumes: PodVolumes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NewPod {
    /// The key of its creating record. No other request has it, so it also identifies the admission.
    pub key: String,
    pub pod: Pod,
    pub dry_run: bool,
}

/// `Ok(None)` means that no spread places the pod, as when the spread has just been deleted.
pub type Answer = Result<Option<Decision>, Error>;

#[derive(Clone, Debug)]
pub struct Decision {
    /// The spec that the placement was decided by.
    pub layout: Arc<Layout>,
    pub placement: Placement,
    /// The selector of the pod's owner.
    pub selector: Arc<Selector>,
    /// The template that the pod's owner makes its pods from, if it is known.
    pub template: Option<Arc<Value>>,
}

/// Why a job was not done.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("too many admissions are waiting")]
    Overloaded,
    #[error("the webhook is stopping")]
    Stopping,
    #[error("the pod's owner, {0}, does not exist")]
    NoOwner(Target),
    #[error("the pod's owner does not belong to the target")]
    Moved,
    #[error("the pod's owner was resized while it was making pods")]
    OwnerResized,
    #[error("the API server refused: {0}")]
    RequestRefused(String),
}

/// What the caller must do next. Unless a variant names its response, that is [`Response::Done`].
/// Each request to the API server can also get [`Response::Failed`].
#[derive(Clone, Debug)]
pub enum Request {
    /// No admission is waiting. Wait for a [`Response::Job`] or [`Response::QueueEnded`], until then.
    Idle {
        until: Instant,
    },
    /// The same, while a batch is being gathered.
    Gather {
        until: Instant,
    },
    /// Respond with a [`Response::Job`] if one is queued, without waiting.
    TakeQueuedJob,
    /// Read a workload and its pod template, for a [`Response::Workload`].
    ReadOwner(Target),
    /// The same, without the template.
    ReadWorkload(Target),
    /// Read the spread from the API server, for a [`Response::Spread`].
    ReadSpread,
    /// List the pods that a workload selects, for a [`Response::Pods`].
    ListPods {
        of: Box<Workload>,
        purpose: ListPurpose,
    },
    /// Replace the status, unless the spread has changed since `base`.
    WriteStatus {
        base: Arc<Spread>,
        status: Box<WorkloadSpreadStatus>,
    },
    Wait(Duration),
    /// The batch is about to be attempted again.
    Retry(Retry),
    /// Answer the admissions with these keys.
    Answer(Vec<(String, Answer)>),
    /// Take no more jobs into the queue. Those that are already in it are still served.
    CloseQueue,
    /// The queue has ended, and no step follows.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ListPurpose {
    /// To check the ledger for a batch. The pods' metadata is enough.
    CheckLedger,
    /// The same for a CloneSet, where it also matters which pods have been ready longest.
    CheckLedgerWithWholePods,
    /// To learn whether a new pod would be its workload's only one. Metadata is enough.
    FindSiblings,
    /// To find dead records between batches. Metadata is enough.
    Trim,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    /// The spread changed during the attempt. Go on at once.
    AfterConflict,
    /// Only time can help. Pause, for longer each time until the next [`Request::Idle`].
    AfterPause,
}

#[derive(Clone, Debug)]
pub enum Response {
    /// The request was carried out, or no job came.
    Done,
    Job(Job),
    /// The queue is closed and empty.
    QueueEnded,
    Workload(Option<Box<FoundWorkload>>),
    Spread(Option<Arc<Spread>>),
    Pods(Vec<Pod>),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct FoundWorkload {
    pub workload: Workload,
    /// The template that it makes its pods from, if that was asked for and is known.
    pub template: Option<Arc<Value>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// The spread has changed since the version that was decided by. Nothing was written.
    Conflict,
    /// The request may succeed later. If it was a write, it may have landed.
    Transient,
    /// The API server refused the request with this message, and would do so again.
    Refused(String),
}

impl Response {
    pub(super) fn done(self) -> Result<(), Failure> {
        match self {
            Self::Done => Ok(()),
            other => Err(other.failure()),
        }
    }

    pub(super) fn workload(self) -> Result<Option<Box<FoundWorkload>>, Failure> {
        match self {
            Self::Workload(found) => Ok(found),
            other => Err(other.failure()),
        }
    }

    pub(super) fn spread(self) -> Result<Option<Arc<Spread>>, Failure> {
        match self {
            Self::Spread(spread) => Ok(spread),
            other => Err(other.failure()),
        }
    }

    pub(super) fn pods(self) -> Result<Vec<Pod>, Failure> {
        match self {
            Self::Pods(pods) => Ok(pods),
            other => Err(other.failure()),
        }
    }

    /// A response of the wrong kind counts as a request whose outcome is unknown.
    fn failure(self) -> Failure {
        match self {
            Self::Failed(failure) => failure,
            _ => Failure::Transient,
        }
    }
}
