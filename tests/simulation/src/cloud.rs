//! Node pools in a cloud: the scheduler, and an autoscaler that sizes each node to the pods that wait.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, from_value, json};
use spread_core::{
    objects::{Node, Phase, Pod},
    placement::Needs,
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    processes::NODES,
    world::{Shared, World},
};

/// From the autoscaler's decision until its node is ready, at most. Its pauses are included.
pub const LAUNCH: Duration = Duration::from_secs(45);
/// The longest that the scheduler leaves a pod alone that it has turned down.
pub const BACKOFF: Duration = Duration::from_secs(10);
pub const START: Duration = Duration::from_secs(3);
pub const STOP: Duration = Duration::from_secs(2);
/// The label by which a subset's patch gets its pods refused.
pub const PRIVILEGED: &str = "privileged";

const DISRUPTED: &str = "karpenter.sh/disrupted";

#[derive(Clone, Debug)]
pub struct Pool {
    pub name: &'static str,
    pub is_tainted: bool,
    /// The pods that its one permanent node holds, if it has such a node.
    pub permanent: Option<u64>,
    /// The most pods that a new node holds. 0 without an autoscaler.
    pub largest: u64,
    pub is_sold_out: bool,
    /// Whether it takes none of the pods, for a reason that no object shows, such as a device claim.
    pub is_useless: bool,
}

#[derive(Default)]
pub struct Cloud {
    /// Cheapest first.
    pub pools: Vec<Pool>,
    /// By pod UID, what its manifest asks of a node.
    pub needs: BTreeMap<String, Needs>,
    /// By pod UID, when the scheduler may try it again.
    retries: BTreeMap<String, Instant>,
    /// The nodes that are on their way.
    launching: Vec<Node>,
}

impl Pool {
    pub fn node(&self, name: String, pods: u64) -> Node {
        let taints = Vec::from_iter(
            self.is_tainted.then(|| json!({"key": self.name, "effect": "NoSchedule"})),
        );
        let status = json!({"allocatable": {"cpu": pods}, "conditions": [{"type": "Ready", "status": "True"}]});
        let metadata = json!({"name": name, "labels": {"pool": self.name}});
        from_value(json!({"metadata": metadata, "spec": {"taints": taints}, "status": status}))
            .unwrap()
    }
}

impl Cloud {
    /// Whether the pod could run on the node, room permitting.
    fn takes(&self, pod: &Pod, node: &Node) -> bool {
        let pool = self.pools.iter().find(|pool| node.labels["pool"] == pool.name).unwrap();
        !pool.is_useless && self.needs[&pod.uid].admits(node)
    }
}

/// Each pod takes one processor.
fn size(node: &Node) -> u64 {
    node.allocatable[0].1 as u64
}

pub fn start(shared: &Shared, pools: Vec<Pool>) {
    let mut world = shared.lock();
    NODES.iter().for_each(|name| world.remove_node(name));
    for pool in &pools {
        pool.permanent.inspect(|pods| world.put_node(pool.node(pool.name.into(), *pods)));
    }
    world.cloud = Some(Cloud { pools, ..Cloud::default() });
    tokio::spawn(schedule(shared.clone()));
    tokio::spawn(autoscale(shared.clone()));
}

impl World {
    pub fn cloud(&mut self) -> &mut Cloud {
        self.cloud.as_mut().unwrap()
    }

    pub fn pods_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Pod> {
        self.pods().filter(move |pod| pod.node.as_deref() == Some(node))
    }

    /// The nodes that the autoscaler has made.
    pub fn launched(&self) -> impl Iterator<Item = &Node> {
        self.stored.nodes.values().filter(|node| node.id.name != node.labels["pool"])
    }

    /// Taints a node that the autoscaler means to remove. It goes once it is empty.
    pub fn disrupt(&mut self, mut node: Node) {
        self.log(format!("node {} is disrupted", node.id.name));
        node.taints.push(from_value(json!({"key": DISRUPTED, "effect": "NoSchedule"})).unwrap());
        self.put_node(node);
    }

    /// Returns whether any pod is still waiting to be tried again.
    fn bind_all(&mut self, shared: &Shared) -> bool {
        let mut unbound: Vec<_> = self.active().filter(|pod| pod.node.is_none()).cloned().collect();
        unbound.sort_by_key(|pod| pod.created);
        let mut is_behind = false;
        for pod in unbound {
            let cloud = self.cloud.as_ref().unwrap();
            let has_room = |node: &&Node| (self.pods_on(&node.id.name).count() as u64) < size(node);
            let feasible =
                self.stored.nodes.values().filter(has_room).filter(|node| cloud.takes(&pod, node));
            let feasible: Vec<_> = feasible.cloned().collect();
            let backoff = BACKOFF.mul_f64(self.rng.f64());
            match self.rng.choice(feasible) {
                // Its old verdict stands meanwhile.
                Some(_)
                    if pod.unschedulable.is_some()
                        && Instant::now()
                            < *self
                                .cloud()
                                .retries
                                .entry(pod.uid.clone())
                                .or_insert(Instant::now() + backoff) =>
                {
                    is_behind = true
                }
                Some(node) => {
                    self.log(format!("bound {} to {}", pod.uid, node.id.name));
                    self.promises.closed.remove(&node.labels["pool"]);
                    tokio::spawn(run(shared.clone(), pod.clone()));
                    self.put_pod(Pod { node: Some(node.id.name), unschedulable: None, ..pod });
                }
                None if pod.unschedulable.is_none() => {
                    self.log(format!("no node for {}", pod.uid));
                    let words = "0/5 nodes are available: 5 Insufficient cpu.".into();
                    self.put_pod(Pod { unschedulable: Some(words), ..pod });
                    self.check_probes();
                }
                None => drop(self.cloud().retries.remove(&pod.uid)),
            }
        }
        is_behind
    }

    /// Orders a node from the cheapest pool for the pods that no node on its way will take.
    fn order_node(&mut self) -> Option<Node> {
        let (name, cloud) = (self.uid(), self.cloud.as_ref().unwrap());
        let mut waiting: Vec<_> = self
            .active()
            .filter(|pod| pod.is_unschedulable() && !cloud.retries.contains_key(&pod.uid))
            .collect();
        for node in &cloud.launching {
            let served = waiting.extract_if(.., |pod| cloud.takes(pod, node));
            served.take(size(node) as usize).count();
        }
        let node = cloud.pools.iter().filter(|pool| !pool.is_sold_out).find_map(|pool| {
            let name = format!("{}-{name}", pool.name);
            let pods =
                waiting.iter().filter(|pod| cloud.takes(pod, &pool.node(name.clone(), 1))).count();
            let pods = pool.largest.min(pods as u64);
            (pods > 0).then(|| pool.node(name, pods))
        })?;
        self.cloud().launching.push(node.clone());
        Some(node)
    }
}

async fn schedule(shared: Shared) {
    let changed = shared.lock().changed.clone();
    loop {
        let woken = changed.notified();
        let lag = shared.lock().delay(100);
        sleep(lag).await;
        let is_behind = shared.lock().bind_all(&shared);
        match is_behind {
            true => drop(timeout(Duration::from_millis(250), woken).await),
            false => woken.await,
        }
    }
}

async fn run(shared: Shared, pod: Pod) {
    sleep(START).await;
    let mut world = shared.lock();
    if let Some(pod) = world.latest(&pod).filter(Pod::is_active) {
        let ready_since = Some(world.now());
        world.put_pod(Pod { phase: Phase::Running, ready_since, ..pod });
    }
}

/// Adds nodes for the pods that wait, and removes those that were empty twice in a row.
async fn autoscale(shared: Shared) {
    const PAUSE: Duration = Duration::from_secs(15);
    let mut was_empty = Vec::new();
    loop {
        sleep(PAUSE).await;
        let mut world = shared.lock();
        while let Some(node) = world.order_node() {
            let (shared, delay) = (shared.clone(), (LAUNCH - PAUSE).mul_f64(world.rng.f64()));
            tokio::spawn(async move {
                sleep(delay).await;
                let mut world = shared.lock();
                world.cloud().launching.retain(|other| other.id != node.id);
                world.put_node(node);
            });
        }
        let empty = world.launched().filter(|node| world.pods_on(&node.id.name).next().is_none());
        let empty: Vec<_> = empty.map(|node| node.id.name.clone()).collect();
        empty
            .iter()
            .filter(|name| was_empty.contains(*name))
            .for_each(|name| world.remove_node(name));
        was_empty = empty;
    }
}

/// Why the API server refuses a pod, as Pod Security would. Nothing that the product reads foretells it.
pub fn refusal(pod: &Value) -> Option<String> {
    pod["metadata"]["labels"].get(PRIVILEGED).map(|_| "violates PodSecurity".into())
}
