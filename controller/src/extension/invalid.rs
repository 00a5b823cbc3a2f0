//! An object whose spec is invalid. Its kind does not reconcile it, but its drains are still undone
//! when it is deleted.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::{
    api::marks,
    condition::{Unreconciled, Verdict},
    drain::Drain,
    hook::uses_peers,
    objects::Pod,
};
use spread_shared::cluster::{Query, Result};

use super::{
    Scope,
    drain::{DrainRequest, Drainer, Peers, Progress},
};

/// The state of an invalid object's drains, by the names of their pods.
#[derive(Default)]
pub struct Undoing {
    drainers: HashMap<String, Drainer>,
    finished: HashSet<String>,
}

impl Undoing {
    /// Reports `why` the spec is invalid. The drains wait until the spec is corrected, or are undone if
    /// the object is deleted.
    pub async fn reconcile(&mut self, scope: &Scope<'_>, why: &Verdict<Unreconciled>) -> Result {
        if !scope.is_deleting() {
            return scope.fail(why).await;
        }
        let (mut status, mut needs_finalizer) = (scope.status().clone(), false);
        for stored in drains_in(&mut status) {
            let Ok(mut drain) = Drain::deserialize(&*stored) else { continue };
            if !self.finished.contains(&drain.pod) && self.advance(scope, &mut drain).await? {
                self.finished.insert(drain.pod.clone());
            }
            needs_finalizer |= !self.finished.contains(&drain.pod);
            *stored = json!(drain);
        }
        scope.commit(&status, &[why.any()], needs_finalizer).await
    }

    /// Takes one step with the hook that drained the pod, and returns whether the drain is over.
    async fn advance(&mut self, scope: &Scope<'_>, drain: &mut Drain) -> Result<bool> {
        let pod: Option<Pod> = scope.cluster().get(&Query::pod(&scope.sibling(&drain.pod))).await?;
        let mut peers = Peers::default();
        if let Some(pod) = &pod
            && scope.used_hooks.of(&drain.pod).is_some_and(|hook| uses_peers(&hook.undo))
        {
            let all: Vec<Pod> = scope.cluster().list(&Query::pods(&scope.id.namespace)).await?;
            let siblings = all.into_iter().filter(|other| other.owner == pod.owner);
            peers.uids = siblings.map(|sibling| sibling.uid).collect();
        }
        let label = |key| pod.as_ref()?.labels.get(key);
        let request = DrainRequest {
            hook: None,
            stand_in: None,
            unit: label(marks::UNIT).or(label(marks::SUBSET)).unwrap_or_default(),
            peers,
            is_wanted: false,
            is_replaced: true,
        };
        let drainer = self.drainers.entry(drain.pod.clone()).or_default();
        Ok(matches!(drainer.advance(scope, drain, request).await?, Progress::Finished))
    }
}

/// The drains in the status of a Rebalancer or of a grid.
fn drains_in(status: &mut Value) -> Vec<&mut Value> {
    let mut drains = Vec::new();
    for (field, value) in status.as_object_mut().into_iter().flatten() {
        match (field.as_str(), value) {
            ("drain", drain) => drains.push(drain),
            ("moreDrains", Value::Array(more)) => drains.extend(more),
            ("units", Value::Array(units)) => drains.extend(units.iter_mut().flat_map(drains_in)),
            _ => {}
        }
    }
    drains
}
