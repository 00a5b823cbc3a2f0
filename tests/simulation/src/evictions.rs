//! The tools that take pods off a node: one that evicts, and a cloud that gives notice.

use std::time::Duration;

use k8s_openapi::api::core::v1::Taint;
use serde_json::json;
use spread_core::objects::{Node, Pod, TERMINATION_TAINTS};
use spread_webhook::{Request, Route};
use tokio::time::{Instant, sleep};

use crate::{owners::Kubernetes, processes::ALLOWANCE, world::Shared};

/// As `kubectl drain` waits.
const RETRY: Duration = Duration::from_secs(5);
/// After this long without word of an evacuation, the next eviction begins another.
const MEMORY: Duration = Duration::from_secs(300);

impl Kubernetes {
    /// Evicts a pod until it is gone, or `tries` are used up. None may be held past the `timeout`.
    pub async fn evict(self, pod: Pod, tries: usize, timeout: Duration) {
        let mut held_since = None::<Instant>;
        for _ in 0..tries {
            if !self.world.lock().latest(&pod).is_some_and(|pod| pod.is_active()) {
                return;
            }
            let asked = Instant::now();
            if self.is_held(&pod).await {
                let held = asked - *held_since.get_or_insert(Instant::now());
                if (timeout..MEMORY).contains(&held) {
                    self.world.lock().violate(format!("{} is held past the timeout", pod.id.name));
                }
            } else if !self.world.lock().application().is_budget_spent {
                self.world.lock().log(format!("the eviction of {} passes", pod.id.name));
                self.delete(pod.clone()).await;
            }
            sleep(RETRY).await;
        }
    }

    async fn is_held(&self, pod: &Pod) -> bool {
        let request = json!({"uid": "", "kind": {"kind": "Eviction"}, "operation": "CREATE", "subResource": "eviction",
            "namespace": "ns", "name": pod.id.name, "object": {}})
        .to_string();
        let request: Request<'_> = serde_json::from_str(&request).unwrap();
        let review = |webhook: std::sync::Arc<crate::processes::Webhook>| async move {
            webhook.admission.review(Route::ValidatePod, &request, Instant::now() + ALLOWANCE).await
        };
        self.processes.call(review).await.is_some_and(|outcome| outcome.is_err())
    }
}

/// Taints a node, stops its pods once the notice has run out, and then brings it back empty.
pub async fn give_notice(shared: Shared, name: &str, notice: Duration) {
    let set_taints = |taints| {
        let mut world = shared.lock();
        let node = world.stored.nodes[name].clone();
        world.put_node(Node { taints, ..node });
    };
    let (key, effect) = (TERMINATION_TAINTS[0].into(), "NoSchedule".into());
    set_taints(vec![Taint { key, effect, ..Taint::default() }]);
    sleep(notice).await;
    {
        let mut world = shared.lock();
        for pod in Vec::from_iter(world.pods_on(name).cloned()) {
            world.remove_pod(&pod);
        }
    }
    set_taints(Vec::new());
}
