//! The API server's handling of a pod's create and delete, with the webhook's part in them.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::{
    objects::{Id, Kind, Phase, Pod},
    placement::Needs,
    timers::{BEST_EFFORT_TIMEOUT, LONGEST_CREATE},
};
use spread_webhook::{Admitted, Request, Route};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::{
    api::{self, failure},
    cloud, manifests,
    owners::Kubernetes,
    processes::{ALLOWANCE, Webhook},
    world::{Guard, World, app_of},
};

/// The label of a pod that was made while its app had no spread, as far as the webhook knew.
pub const STRAY: &str = "stray";

/// Where a subset that is confined to one node has put that node's name.
const NODE: &str = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchFields/0/values/0";

enum Answer {
    /// With the patched manifest.
    Decided(Value),
    /// Marked as checked.
    Unrelated,
    /// Left to the admission policy.
    Unchecked,
    Refused,
}

async fn admit(webhook: Arc<Webhook>, mut manifest: Value) -> Answer {
    let request = json!({"uid": "", "kind": {"kind": "Pod"}, "operation": "CREATE", "namespace": "ns", "object": manifest}).to_string();
    let request: Request<'_> = serde_json::from_str(&request).unwrap();
    match webhook.admission.review(Route::MutatePod, &request, Instant::now() + ALLOWANCE).await {
        Ok(Admitted::Placed(patch) | Admitted::Unplaced(patch)) => {
            json_patch::patch(&mut manifest, &patch).unwrap();
            Answer::Decided(manifest)
        }
        Ok(Admitted::Unrelated(_)) => Answer::Unrelated,
        Ok(_) => Answer::Unchecked,
        Err(_) => Answer::Refused,
    }
}

impl Kubernetes {
    /// For an owner that last read the cluster at `began`. Returns whether the pod was stored.
    pub async fn create(&self, pod: Pod, began: Instant) -> bool {
        self.create_from(manifests::new_pod(&pod), pod, began).await
    }

    /// For the controller. The admission policy takes only a pod that the webhook has placed.
    pub async fn create_replacement(self, mut manifest: Value) -> api::Answer {
        let metadata = &mut manifest["metadata"];
        (metadata["namespace"], metadata["uid"]) = (json!("ns"), json!(self.world.lock().uid()));
        let pod = Pod::deserialize(&manifest).unwrap();
        match self.create_from(manifest, pod, Instant::now()).await {
            true => Ok("{}".into()),
            false => Err(failure(403, "the pod was refused")),
        }
    }

    async fn create_from(&self, manifest: Value, pod: Pod, began: Instant) -> bool {
        let asked = Instant::now();
        let answer = self.processes.call(|webhook| admit(webhook, manifest.clone())).await;
        let later_steps = {
            let mut world = self.world.lock();
            world.check_wait(&pod, asked, matches!(answer, Some(Answer::Decided(_))));
            let worst = if world.fault(3) { LONGEST_CREATE.as_millis() as u64 } else { 1500 };
            world.delay(worst) + world.neighbour
        };
        sleep_until((Instant::now() + later_steps).min(asked + LONGEST_CREATE)).await;

        let mut world = self.world.lock();
        let is_over_quota = world.quota.is_some_and(|quota| world.active().count() >= quota);
        let is_barred = world.stored.pods.contains_key(&pod.id.name)
            || (pod.replaces().is_some() && !matches!(answer, Some(Answer::Decided(_))));
        let is_refused = is_over_quota || is_barred || world.fault(15) || !world.is_up_since(began);
        match answer.unwrap_or(Answer::Unchecked) {
            Answer::Decided(placed) if !is_refused && cloud::refusal(&placed).is_none() => {
                world.store(placed);
            }
            Answer::Unrelated if !is_refused => {
                world.check_unrelated(&pod, asked);
                world.store_stray(manifest);
            }
            Answer::Unchecked if !is_refused && world.spread(app_of(&pod)).is_none() => {
                world.store_stray(manifest);
            }
            _ => {
                world.log(format!("refused {}", pod.uid));
                return false;
            }
        }
        true
    }

    /// A delete or an eviction, which may be refused after it was admitted.
    pub async fn delete(&self, pod: Pod) -> bool {
        let (asked, is_eager) = (Instant::now(), self.world.lock().guard == Guard::EagerDeletions);
        if let Some(matched) =
            pod.matched.as_ref().filter(|_| pod.owner_kind() != Some(&Kind::StatefulSet))
        {
            let (spread, going) = (Id::new("ns", &matched.name), pod.clone());
            let note = async move |webhook: Arc<Webhook>| match is_eager {
                true => drop(
                    timeout(
                        BEST_EFFORT_TIMEOUT,
                        webhook.admission.committer.record_deletion(&spread, going),
                    )
                    .await,
                ),
                false => drop(webhook.admission.committer.note_deletion(&spread, going)),
            };
            self.processes.call(note).await;
        }
        let mut world = self.world.lock();
        if world.fault(6) || !world.is_up_since(asked) {
            return false;
        }
        if let Some(pod) = world.latest(&pod) {
            world.log(format!("deleted {}", pod.uid));
            let stop = world
                .pools
                .as_ref()
                .map(|pools| pools.stop)
                .or(world.cloud.as_ref().map(|_| cloud::STOP));
            let stop = stop.filter(|_| pod.node.is_some());
            let (grace, shared) = (stop.unwrap_or_else(|| world.delay(3000)), self.world.clone());
            let gone_by = Some(world.now() + grace);
            world.put_pod(Pod { gone_by, ..pod.clone() });
            tokio::spawn(async move {
                sleep(grace).await;
                let mut world = shared.lock();
                if world.latest(&pod).is_some_and(|pod| pod.terminating) {
                    world.remove_pod(&pod);
                }
            });
        }
        true
    }
}

impl World {
    fn store_stray(&mut self, mut manifest: Value) {
        manifest["metadata"]["labels"][STRAY] = json!("true");
        self.store(manifest);
    }

    fn store(&mut self, manifest: Value) {
        let pod = Pod::deserialize(&manifest).unwrap();
        let node = manifest.pointer(NODE).and_then(Value::as_str).map(String::from);
        let subset = pod.matched.as_ref().map(|matched| &matched.subset);
        self.log(format!("pod {} ({}) of {} for {subset:?}", pod.uid, pod.id.name, pod.revision()));
        let mut pod = Pod { created: self.now(), ..pod };
        if let Some(cloud) = &mut self.cloud {
            cloud.needs.insert(pod.uid.clone(), Needs::of(&manifest, None));
        } else if let Some(pools) = &mut self.pools {
            pools.confined.extend(node.map(|node| (pod.id.name.clone(), node)));
            self.check_home(&pod);
        } else {
            (pod.node, pod.phase) = (node.or(Some("elsewhere".into())), Phase::Running);
            self.check_cap(&pod);
        }
        self.put_pod_as(manifest, &pod);
    }
}
