//! What a condition says, for any kind.

use std::fmt::Debug;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::api::stored_time;

pub const READY: &str = "Ready";
pub const BALANCED: &str = "Balanced";
pub const WORKLOADS_READY: &str = "WorkloadsReady";
pub const NODES_MATCHED: &str = "NodesMatched";

/// As much as an event takes.
pub(crate) const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_NAMES: usize = 5;

/// The reasons that one condition of one kind can have. [`reasons!`] declares them.
pub trait Reason: Copy + PartialEq + Debug + 'static {
    /// The type of the condition.
    const CONDITION: &'static str;
    const ALL: &'static [Self];

    /// The reason as it is written in a status.
    fn name(self) -> &'static str;

    /// What the reason means and what to do about it, as the docs list it.
    fn meaning(self) -> &'static str;

    /// The reason of a stored condition, if it is one of these.
    fn of(condition: &Condition) -> Option<Self> {
        let is_it = |reason: &Self| reason.name() == condition.reason;
        Self::ALL.iter().copied().find(is_it).filter(|_| condition.type_ == Self::CONDITION)
    }
}

/// Declares an enum of [`Reason`]s. Each variant's doc comment is its meaning in `docs/reference/reasons.md`.
macro_rules! reasons {
    (
        $(#[$attribute:meta])*
        $visibility:vis enum $name:ident for $condition:path {
            $($(#[doc = $meaning:literal])+ $variant:ident,)+
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
        $visibility enum $name {
            $($(#[doc = $meaning])+ $variant,)+
        }

        impl $crate::condition::Reason for $name {
            const CONDITION: &'static str = $condition;
            const ALL: &'static [Self] = &[$(Self::$variant),+];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($variant),)+
                }
            }

            fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => concat!($($meaning),+).trim(),)+
                }
            }
        }
    };
}
pub(crate) use reasons;

reasons! {
    /// Why an object of any of our own kinds is not being looked after.
    pub enum Unreconciled for READY {
        /// The spec is invalid, and was stored while the webhook could not check it. The message names
        /// the field to correct.
        InvalidSpec,
        /// The API server refused a request, or failed it repeatedly. The message quotes its answer. Check
        /// the controller's rights, and the API server.
        ReconcileFailed,
        /// The chart has this kind disabled, or was uninstalled, so nothing acts on the object. Enable the
        /// kind in the chart's values, or delete the object.
        KindNotServed,
    }
}

reasons! {
    /// Why the new pods of a namespace do not reach the webhook.
    pub enum Unreached for READY {
        /// The API server cannot call the webhook, or has no configuration for it. Check the webhook's
        /// pods, and the network between the API server and them.
        WebhookUnreachable,
        /// The webhook's configuration leaves this namespace out. The message names the setting. Change the
        /// chart's `skipNamespaces`.
        NamespaceSkipped,
    }
}

reasons! {
    /// Why the drain of a pod does not go on.
    pub enum DrainTrouble for READY {
        /// A step of the hook keeps failing. The message names the pod and the step.
        HookFailed,
        /// The drain has outlasted the hook's timeout. The pod is kept, and the hook is called again.
        DrainTimedOut,
    }
}

/// What a condition says, before it is written.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict<R> {
    pub holds: bool,
    pub reason: R,
    pub message: String,
}

/// A [`Verdict`] of any condition, for the code that writes them all alike.
#[derive(Clone, Debug, PartialEq)]
pub struct AnyVerdict {
    pub type_: &'static str,
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

impl<R: Reason> Verdict<R> {
    pub fn yes(reason: R, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { holds: true, reason, message }
    }

    pub fn no(reason: R, message: impl Into<String>) -> Self {
        Self { holds: false, ..Self::yes(reason, message) }
    }

    /// The same verdict among the reasons of another kind.
    pub fn convert<Other: From<R>>(self) -> Verdict<Other> {
        Verdict { holds: self.holds, reason: self.reason.into(), message: self.message }
    }

    pub fn any(&self) -> AnyVerdict {
        let (type_, reason) = (R::CONDITION, self.reason.name());
        AnyVerdict { type_, holds: self.holds, reason, message: self.message.clone() }
    }
}

impl AnyVerdict {
    /// The condition that follows on `previous`. Its time moves only when its status does.
    pub fn condition(&self, previous: &[Condition], generation: i64, now: Timestamp) -> Condition {
        let status = if self.holds { "True" } else { "False" };
        let unchanged = previous.iter().find(|old| old.type_ == self.type_ && old.status == status);
        Condition {
            type_: self.type_.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: self.message.clone(),
            observed_generation: Some(generation),
            last_transition_time: unchanged
                .map_or_else(|| stored_time(now), |old| old.last_transition_time.clone()),
        }
    }
}

/// Whether it is a `Ready` that does not hold.
pub fn is_unready(condition: &Condition) -> bool {
    condition.type_ == READY && condition.status != "True"
}

/// The first few names, and how many more there are.
pub fn name_list<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let shown = names.by_ref().take(MAX_NAMES).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
#[cfg(test)]
mod tests {
    use super::{Unreconciled::*, *};
    use crate::testing::at;

    #[test]
    fn a_conditions_time_moves_only_with_its_status() {
        let first = [Verdict::no(InvalidSpec, "").any().condition(&[], 1, at(10))];
        let time = |verdict: Verdict<Unreconciled>| {
            verdict.any().condition(&first, 2, at(20)).last_transition_time.0
        };
        assert_eq!(time(Verdict::no(ReconcileFailed, "")), at(10));
        assert_eq!(time(Verdict::yes(ReconcileFailed, "")), at(20));
        assert_eq!(Unreconciled::of(&first[0]), Some(InvalidSpec));
    }

    #[test]
    fn a_message_fits_an_event() {
        assert_eq!(
            name_list(["a", "b", "c", "d", "e", "f", "g"].into_iter()),
            "a, b, c, d, e and 2 more"
        );
        assert!(Verdict::no(InvalidSpec, "é".repeat(2000)).message.len() <= MAX_MESSAGE_BYTES);
    }
}
