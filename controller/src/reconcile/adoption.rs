//! Bringing pods that are in no subset into one, without restarting them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::future::join_all;
use spread_core::{
    api::marks::ADOPTED,
    objects::{Node, Pod},
    placement::{
        adopt::{self, Orphan},
        cost,
    },
};

use super::{
    Next,
    pass::Pass,
    pods::{CONCURRENT_WRITES, WRITES_PER_PASS, Writer},
    report::Reporter,
};
use crate::{Actions, Note, PodChange, store::View};

#[derive(Default)]
pub struct Adoption {
    /// The pods that no subset would take, by UID, so that they are not fetched on every pass.
    declined: HashMap<String, Circumstances>,
}

/// What a refusal depends on, besides the pod.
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
    fn orphan<'a, C>(&'a self, pass: &'a Pass<'_, C>) -> Orphan<'a> {
        Orphan { spread: pass.spread, policy: pass.policy, pod: &self.pod, node: &self.node }
    }

    fn circumstances<C>(&self, pass: &Pass<'_, C>) -> Circumstances {
        Circumstances { generation: pass.spread.generation, node: self.node.clone() }
    }
}

impl Adoption {
    pub async fn run<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        reporter: &Reporter,
        writer: &mut Writer,
        next: &mut Next,
    ) {
        let view = pass.view();
        if !self.declined.is_empty() {
            let uids: HashSet<_> = view.pods.iter().map(|pod| &pod.uid).collect();
            self.declined.retain(|uid, _| uids.contains(uid));
        }
        let mut candidates = self.candidates(pass, &view, writer);
        candidates.truncate(WRITES_PER_PASS);
        if candidates.is_empty() {
            return;
        }

        let size = reporter.size(&view);
        let mut held = HashMap::<_, u64>::new();
        for pod in view.pods.iter().filter(|pod| pod.is_active()) {
            *held.entry((pod.revision(), pass.subset_of(pod))).or_default() += 1;
        }
        let (mut changes, mut beyond_cap) = (Vec::new(), HashSet::new());
        for chunk in candidates.chunks(CONCURRENT_WRITES) {
            let cluster = &pass.context.ledger.cluster;
            let manifests =
                join_all(chunk.iter().map(|candidate| cluster.pod_manifest(&candidate.pod))).await;
            for (candidate, manifest) in chunk.iter().zip(manifests) {
                let (pod, orphan) = (&*candidate.pod, candidate.orphan(pass));
                let has_room = |subset| {
                    let held = held.get(&(pod.revision(), Some(subset))).copied().unwrap_or(0);
                    pass.policy.sequence.cap(subset, size).is_none_or(|cap| held < cap)
                };
                match manifest.map(|manifest| orphan.choose(&manifest?, has_room)) {
                    Ok(Some(subset)) => {
                        beyond_cap.extend((!has_room(subset)).then_some(&pod.uid));
                        *held.entry((pod.revision(), Some(subset))).or_default() += 1;
                        let reason = format!("{ADOPTED} on node {}", candidate.node.id.name);
                        changes.push((
                            pod,
                            PodChange::Adopt(adopt::patch(
                                pass.spread,
                                pass.policy,
                                pod,
                                subset,
                                &reason,
                            )),
                        ));
                    }
                    Ok(None) => {
                        drop(self.declined.insert(pod.uid.clone(), candidate.circumstances(pass)))
                    }
                    Err(error) => writer.failed(pass, "AdoptPodFailed", pod, &error, next),
                }
            }
        }
        let adopted = writer.change(pass, "AdoptPodFailed", changes, next).await;
        let costed = adopted.iter().filter(|pod| cost::is_anothers(pass.policy, pod));
        writer.costed.extend(costed.map(|pod| pod.uid.clone()));
        if !adopted.is_empty() {
            pass.publish(Note::adopted(
                &adopted,
                adopted.iter().filter(|pod| beyond_cap.contains(&pod.uid)).count(),
            ));
        }
    }

    /// The UIDs of the pods that a later pass will try.
    pub fn awaiting<C: Actions>(
        &self,
        pass: &Pass<'_, C>,
        view: &View,
        writer: &Writer,
    ) -> HashSet<String> {
        self.candidates(pass, view, writer)
            .iter()
            .map(|candidate| candidate.pod.uid.clone())
            .collect()
    }

    fn candidates<C: Actions>(
        &self,
        pass: &Pass<'_, C>,
        view: &View,
        writer: &Writer,
    ) -> Vec<Candidate> {
        let store = pass.context.store.read();
        let node = |pod: &Pod| store.node(pod.node.as_ref()?).cloned();
        view.pods
            .iter()
            .filter(|pod| {
                pod.is_active() && pass.subset_of(pod).is_none() && !writer.is_resting(pod)
            })
            .filter_map(|pod| Some(Candidate { node: node(pod)?, pod: pod.clone() }))
            .filter(|candidate| candidate.orphan(pass).is_candidate())
            .filter(|candidate| {
                self.declined.get(&candidate.pod.uid) != Some(&candidate.circumstances(pass))
            })
            .collect()
    }
}
