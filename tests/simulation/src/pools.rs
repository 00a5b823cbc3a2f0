//! Nodes with limited room, the scheduler, and the kubelets. Each pool is one node.

use std::{collections::BTreeMap, time::Duration};

use spread_core::objects::{Phase, Pod};
use tokio::time::sleep;

use crate::world::{Shared, World};

/// What becomes of the pods of a revision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    Good,
    NeverReady,
    TooLarge,
}

#[derive(Debug)]
pub struct Pools {
    /// By node, how many cores it has. A terminating pod keeps its own.
    pub room: BTreeMap<String, u64>,
    /// By revision, how many cores a pod takes.
    pub cores: BTreeMap<String, u64>,
    /// By pod, the only node that its subset allows.
    pub confined: BTreeMap<String, String>,
    /// By revision. Any other is good.
    pub releases: BTreeMap<String, Release>,
    /// From a pod's binding until it is ready, at least. Some take half as long again.
    pub start: Duration,
    /// From its deletion until it is gone.
    pub stop: Duration,
}

impl Pools {
    fn release(&self, pod: &Pod) -> Release {
        self.releases.get(pod.revision()).copied().unwrap_or(Release::Good)
    }

    /// The nodes that a pod could be bound to now.
    fn feasible(&self, pod: &Pod, world: &World) -> Vec<String> {
        let taken = |node| {
            let there = world.pods().filter(|pod| pod.node.as_ref() == Some(node));
            there.chain([pod]).map(|pod| self.cores[pod.revision()]).sum::<u64>()
        };
        let allows = |node| self.confined.get(&pod.id.name).is_none_or(|only| only == node);
        let is_open =
            |node: &String| world.stored.nodes.get(node).is_none_or(|node| node.taints.is_empty());
        let found = self
            .room
            .iter()
            .filter(|(node, room)| allows(*node) && is_open(node) && taken(*node) <= **room);
        found
            .filter(|_| self.release(pod) != Release::TooLarge)
            .map(|(node, _)| node.clone())
            .collect()
    }
}

/// Tries every pod without a node, oldest first, whenever anything has changed.
pub async fn schedule(shared: Shared) {
    let changed = shared.lock().changed.clone();
    loop {
        let woken = changed.notified();
        let lag = shared.lock().delay(100);
        sleep(lag).await;
        {
            let mut world = shared.lock();
            let mut unbound: Vec<_> =
                world.active().filter(|pod| pod.node.is_none()).cloned().collect();
            unbound.sort_by_key(|pod| pod.created);
            for pod in unbound {
                let feasible = world.pools.as_ref().unwrap().feasible(&pod, &world);
                if let Some(node) = world.rng.choice(feasible) {
                    world.log(format!("bound {} to {node}", pod.id.name));
                    tokio::spawn(start(shared.clone(), pod.clone()));
                    world.put_pod(Pod { node: Some(node), unschedulable: None, ..pod });
                } else if pod.unschedulable.is_none() {
                    world.log(format!("no node for {}", pod.id.name));
                    let words = "0/5 nodes are available: 5 Insufficient cpu.".into();
                    world.put_pod(Pod { unschedulable: Some(words), ..pod });
                }
            }
        }
        woken.await;
    }
}

async fn start(shared: Shared, pod: Pod) {
    let (least, share) = {
        let mut world = shared.lock();
        (world.pools.as_ref().unwrap().start, world.rng.f64())
    };
    sleep(least.mul_f64(1.0 + share / 2.0)).await;
    let mut world = shared.lock();
    if let Some(pod) = world.latest(&pod).filter(Pod::is_active) {
        let is_good = world.pools.as_ref().unwrap().release(&pod) == Release::Good;
        let ready_since = is_good.then(|| world.now());
        world.log(format!("{} runs", pod.uid));
        world.put_pod(Pod { phase: Phase::Running, ready_since, ..pod });
    }
}
