//! Bringing pods that are in no subset into one, without restarting them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::future::join_all;
use spread_core::{
    api::marks::ADOPTED,
    clock::Clock,
    event::Event,
    objects::{Node, Pod},
    placement::{Orphan, PodChange, TargetView, adopt},
    reconcile::CheckedTarget,
};

use super::{
    pods::{CONCURRENT_WRITES, WRITES_PER_RECONCILE, Writer},
    scope::Scope,
};

#[derive(Default)]
pub struct Adoption {
    /// The pods that no subset would take, by UID, so that they are not fetched on every reconcile.
    declined: HashMap<String, Circumstances>,
}

/// A declined pod is tried again when the spread's spec or the pod's node has changed.
#[derive(PartialEq)]
struct Circumstances {
    generation: i64,
    node: Arc<Node>,
}

struct Candidate {
    pod: Arc<Pod>,
    node: Arc<Node>,
}

impl Candidate {
    fn orphan<'a>(&'a self, scope: &'a Scope<'_>) -> Orphan<'a> {
        Orphan { spread: scope.spread, layout: scope.layout, pod: &self.pod, node: &self.node }
    }

    fn circumstances(&self, scope: &Scope<'_>) -> Circumstances {
        Circumstances { generation: scope.spread.generation, node: self.node.clone() }
    }
}

impl Adoption {
    pub async fn run(&mut self, scope: &Scope<'_>, target: &CheckedTarget, writer: &mut Writer) {
        let view = scope.view();
        if !self.declined.is_empty() {
            let uids: HashSet<_> = view.pods.iter().map(|pod| &pod.uid).collect();
            self.declined.retain(|uid, _| uids.contains(uid));
        }
        let mut candidates = self.candidates(scope, &view, writer);
        let has_more = candidates.len() > WRITES_PER_RECONCILE;
        candidates.truncate(WRITES_PER_RECONCILE);
        if candidates.is_empty() {
            return;
        }

        let size = target.size(&view);
        let mut held = HashMap::<_, u64>::new();
        for pod in view.pods.iter().filter(|pod| pod.is_active()) {
            *held.entry((scope.layout.revision_of(pod), scope.subset_of(pod))).or_default() += 1;
        }
        let (mut changes, mut beyond_cap) = (Vec::new(), HashSet::new());
        for chunk in candidates.chunks(CONCURRENT_WRITES) {
            let cluster = scope.context.cluster();
            let manifests =
                join_all(chunk.iter().map(|candidate| cluster.pod_manifest(&candidate.pod))).await;
            for (candidate, manifest) in chunk.iter().zip(manifests) {
                let (pod, orphan) = (&*candidate.pod, candidate.orphan(scope));
                let has_room = |subset| {
                    let held = held
                        .get(&(scope.layout.revision_of(pod), Some(subset)))
                        .copied()
                        .unwrap_or(0);
                    scope.layout.has_room(pod, subset, held, size)
                };
                match manifest.map(|manifest| orphan.choose(&manifest?, has_room)) {
                    Ok(Some(subset)) => {
                        if !has_room(subset) {
                            beyond_cap.insert(&pod.uid);
                        }
                        *held.entry((scope.layout.revision_of(pod), Some(subset))).or_default() +=
                            1;
                        let reason = format!("{ADOPTED} on node {}", candidate.node.id.name);
                        let patch = adopt::patch(scope.spread, scope.layout, pod, subset, &reason);
                        changes.push((pod, PodChange::Adopt(patch)));
                    }
                    Ok(None) => {
                        self.declined.insert(pod.uid.clone(), candidate.circumstances(scope));
                        // A declined pod is not read again, so these requeues end.
                        if has_more {
                            scope.requeue_now();
                        }
                    }
                    Err(error) => writer.failed(scope, "AdoptPodFailed", pod, &error),
                }
            }
        }
        let adopted = writer.change(scope, "AdoptPodFailed", changes).await;
        if !adopted.is_empty() {
            let beyond_cap = adopted.iter().filter(|pod| beyond_cap.contains(&pod.uid)).count();
            scope.publish(Event::adopted(&adopted, beyond_cap));
        }
    }

    /// The UIDs of the pods that a later reconcile will try.
    pub fn awaiting(
        &self,
        scope: &Scope<'_>,
        view: &TargetView,
        writer: &Writer,
    ) -> HashSet<String> {
        let candidates = self.candidates(scope, view, writer);
        candidates.iter().map(|candidate| candidate.pod.uid.clone()).collect()
    }

    fn candidates(&self, scope: &Scope<'_>, view: &TargetView, writer: &Writer) -> Vec<Candidate> {
        if scope.layout.is_paused {
            return Vec::new();
        }
        let store = scope.context.store.read();
        let node = |pod: &Pod| store.node(pod.node.as_ref()?).cloned();
        let orphans =
            view.pods.iter().filter(|pod| pod.is_active() && scope.subset_of(pod).is_none());
        let candidate = |pod: &Arc<Pod>| {
            let one = Candidate { node: node(pod)?, pod: pod.clone() };
            let is_declined = self.declined.get(&pod.uid) == Some(&one.circumstances(scope));
            (one.orphan(scope).is_candidate() && !is_declined).then_some(one)
        };
        orphans.filter(|pod| !writer.is_backing_off(pod)).filter_map(candidate).collect()
    }
}
