//! The hooks that drained a resource's pods, kept for as long as there may be something to undo.

use serde::{Deserialize, Serialize};

use super::{Drain, DrainHook, DrainPhase};

/// How many hooks before the latest are kept, since they must fit in an annotation. Pods that a still
/// older hook drained get the latest hook's undo.
const MAX_EARLIER: usize = 4;

#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default)]
pub struct UsedHooks {
    latest: Option<DrainHook>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<Earlier>,
}

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
struct Earlier {
    hook: DrainHook,
    pods: Vec<String>,
}

impl UsedHooks {
    pub fn is_empty(&self) -> bool {
        self.latest.is_none()
    }

    /// The hook that drained the pod of this name.
    pub fn of(&self, pod: &str) -> Option<&DrainHook> {
        let earlier = self.earlier.iter().find(|one| one.pods.iter().any(|name| name == pod));
        earlier.map(|one| &one.hook).or(self.latest.as_ref())
    }

    /// The hooks to keep for a resource that has these `drains`, and remembers these `drained` pods.
    ///
    /// `is_calling` says that a drain which is still wanted is about to run the `present` steps.
    pub fn next(
        &self,
        present: Option<&DrainHook>,
        drains: &[&Drain],
        drained: &[String],
        is_calling: bool,
    ) -> Self {
        if drains.is_empty() && drained.is_empty() {
            return Self::default();
        }
        let past = drains.iter().filter(|drain| drain.phase != DrainPhase::Draining);
        let mut owed: Vec<_> =
            drained.iter().chain(past.map(|drain| &drain.pod)).cloned().collect();
        let mut next = self.clone();
        for one in &mut next.earlier {
            one.pods = owed.extract_if(.., |name| one.pods.contains(name)).collect();
        }
        if let Some(present) = present
            && (is_calling || self.is_empty())
        {
            let replaced = next.latest.replace(present.clone()).filter(|hook| hook != present);
            next.earlier.extend(replaced.map(|hook| Earlier { hook, pods: owed }));
        }
        next.earlier.retain(|one| !one.pods.is_empty());
        next.earlier.drain(..next.earlier.len().saturating_sub(MAX_EARLIER));
        next
    }
}
