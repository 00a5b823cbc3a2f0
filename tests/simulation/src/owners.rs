//! The controllers of ReplicaSets, Jobs and StatefulSets.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use spread_core::objects::{Kind, Labels, Owner, Phase, Pod, Target, Workload};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    processes::Processes,
    world::{Shared, id},
};

/// How long the controller manager is without a leader.
const ELECTION: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Kubernetes {
    pub world: Shared,
    pub processes: Arc<Processes>,
    /// The owners that have a controller.
    controlled: Arc<Mutex<BTreeSet<Target>>>,
}

/// What one sync of an owner sets out to do.
struct Plan {
    /// With the name, where the owner chooses it.
    creates: Vec<Option<String>>,
    deletes: Vec<Pod>,
}

impl Kubernetes {
    pub fn start(world: &Shared, webhooks: usize, controllers: usize) -> Self {
        let processes = Arc::new(Processes::start(world, webhooks, controllers));
        Self { world: world.clone(), processes, controlled: Arc::default() }
    }

    /// Sizes a target, which is made if need be. That does nothing to a Deployment's ReplicaSets.
    pub fn scale(&self, kind: &Kind, app: &str, size: u64) {
        let new = Workload {
            id: id(app),
            uid: app.into(),
            selector: [("app".to_owned(), app.to_owned())].into_iter().collect(),
            max_surge: 3,
            ..Workload::default()
        };
        self.resize(kind, new, size, None);
    }

    /// Sizes a Deployment's ReplicaSet. `is_newest` puts it first in the history.
    pub fn scale_revision(&self, app: &str, number: u64, size: u64, is_newest: bool) {
        let name = format!("{app}-{number}");
        let target = Target { kind: Kind::Deployment, name: app.into() };
        let new = Workload {
            id: id(&name),
            uid: name,
            owner: Some(Owner { target, uid: app.into() }),
            revision: number.to_string(),
            selector: [("app".to_owned(), app.to_owned())].into_iter().collect(),
            ..Workload::default()
        };
        let rollout = is_newest.then(|| self.world.lock().stored.version.0);
        self.resize(&Kind::ReplicaSet, new, size, rollout);
    }

    fn resize(&self, kind: &Kind, new: Workload, size: u64, rollout: Option<u64>) {
        let (mut world, name) = (self.world.lock(), new.id.name.clone());
        world.log(format!("scale {name} to {size}"));
        let old = world.workload(kind, &name).cloned().unwrap_or(new);
        let resized = Workload {
            size,
            wants: size,
            rollout: rollout.unwrap_or(old.rollout),
            settled: old.generation == 0,
            generation: old.generation + 1,
            ..old
        };
        world.put_workload(kind, resized);
        let target = Target { kind: kind.clone(), name };
        if *kind != Kind::Deployment && self.controlled.lock().insert(target.clone()) {
            tokio::spawn(self.clone().control(target, world.managers, Duration::ZERO));
        }
    }

    /// The controller manager's leader dies without a word, so the API server goes on with its creates.
    /// The next leader knows nothing of those.
    pub fn fail_over(&self) {
        let mut world = self.world.lock();
        world.log("the controller manager fails over");
        world.managers += 1;
        for target in self.controlled.lock().iter() {
            tokio::spawn(self.clone().control(target.clone(), world.managers, ELECTION));
        }
    }

    fn leads(&self, manager: u64) -> bool {
        self.world.lock().managers == manager
    }

    async fn control(self, target: Target, manager: u64, after: Duration) {
        sleep(after).await;
        let changed = self.world.lock().changed.clone();
        let mut backoff = Duration::from_millis(5);
        while self.leads(manager) {
            let woken = changed.notified();
            let owner = self.world.lock().workload(&target.kind, &target.name).cloned();
            if let Some(owner) = owner
                && !self.sync(&target, owner, manager).await
            {
                backoff = (backoff * 2).min(Duration::from_secs(10));
                let _ = timeout(backoff, woken).await;
            } else {
                backoff = Duration::from_millis(5);
                woken.await;
            }
        }
    }

    /// Creates in rounds of 1, 2, 4…, and gives up at the first failure. Returns whether none failed.
    async fn sync(&self, target: &Target, owner: Workload, manager: u64) -> bool {
        let (began, kind) = (Instant::now(), &target.kind);
        let (Plan { creates, deletes }, counted) = self.plan(kind, &owner);
        if !creates.is_empty() {
            self.world.lock().begin_sync(&owner, manager);
        }
        // Its caches may be stale, so it can act on a spec and on pods that have changed since.
        let lag = {
            let mut world = self.world.lock();
            let worst = if world.has_stale_owners { 10_000 } else { 100 };
            world.delay(worst)
        };
        sleep(lag).await;

        let (mut creates, mut round, mut failing) = (creates.into_iter(), 1, false);
        while creates.len() > 0 && !failing && self.leads(manager) {
            let pods = creates.by_ref().take(round).map(|name| self.new_pod(target, &owner, name));
            failing = join_all(pods.map(|pod| self.create(pod, began))).await.contains(&false);
            round *= 2;
        }
        self.world.lock().end_sync(&owner, manager);
        if !self.leads(manager) {
            return false;
        }
        failing |= join_all(deletes.into_iter().map(|pod| self.delete(pod))).await.contains(&false);

        let mut world = self.world.lock();
        let latest = world.workload(kind, &target.name).cloned();
        let Some(latest) = latest.filter(|_| world.is_up_since(began)) else { return false };
        let reported = Workload {
            counted,
            // A Job does not say which spec it has seen, and only a ReplicaSet that it is failing.
            settled: latest.generation == if *kind == Kind::Job { 1 } else { owner.generation },
            failing: failing && *kind == Kind::ReplicaSet,
            ..latest.clone()
        };
        if reported != latest {
            world.put_workload(kind, reported);
        }
        !failing
    }

    /// With how many active pods it counts.
    fn plan(&self, kind: &Kind, owner: &Workload) -> (Plan, u64) {
        let mut world = self.world.lock();
        let own =
            || world.pods().filter(|pod| pod.is_owned_by(&owner.uid) && pod.replaces().is_none());
        let active = own().filter(|pod| pod.is_active());
        let counted = active.clone().count() as u64;
        if *kind == Kind::StatefulSet {
            let names = (0..owner.wants).map(|ordinal| format!("{}-{ordinal}", owner.id.name));
            let missing = names.filter(|name| !world.stored.pods.contains_key(name));
            let is_unwanted =
                |pod: &&Pod| pod.phase == Phase::Finished || pod.ordinal() >= Some(owner.wants);
            let deletes = own().filter(|pod| !pod.terminating).filter(is_unwanted).cloned();
            return (
                Plan { creates: missing.map(Some).collect(), deletes: deletes.collect() },
                counted,
            );
        }
        let mut deletes: Vec<_> = active.filter(|_| counted > owner.wants).cloned().collect();
        world.rng.shuffle(&mut deletes);
        deletes.sort_by_key(|pod| {
            let cost = pod.cost.filter(|_| *kind != Kind::Job).unwrap_or(0);
            (pod.node.is_some(), pod.phase, pod.is_ready(), cost)
        });
        deletes.truncate(counted.saturating_sub(owner.wants) as usize);
        if world.application.is_some() && world.promises.least_available > 0 {
            world.check_emptied(|pod| pod.is_ready() && deletes.contains(pod));
        }
        (Plan { creates: (counted..owner.wants).map(|_| None).collect(), deletes }, counted)
    }

    fn new_pod(&self, target: &Target, owner: &Workload, name: Option<String>) -> Pod {
        let uid = self.world.lock().uid();
        let labels = [("app", &app_name(owner)), ("pod-template-hash", &owner.revision)];
        Pod {
            id: id(name.as_ref().unwrap_or(&uid)),
            uid,
            owned: true,
            owner: Some(Arc::new(Owner { target: target.clone(), uid: owner.uid.clone() })),
            labels: Labels::from(labels.map(|(key, value)| (key.into(), value.clone()))).into(),
            ..Pod::default()
        }
    }
}

/// The app that a workload's selector names.
pub fn app_name(workload: &Workload) -> String {
    workload.selector.to_string().split(',').next().unwrap().replace("app=", "")
}
