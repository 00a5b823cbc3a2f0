//! A Rebalancer with a hook, through spells of faults, against the invariants of `docs/hooks.md`.
//!
//! No pod goes undrained, no two are drained at once, what was drained is removed or undone, and
//! once the faults end the work gets done.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use spread_core::objects::{Kind, Pod};
use tokio::time::{Instant, sleep};

use crate::{
    Run,
    app::{spec, subset},
    manifests::{own, with},
    owners::Kubernetes,
    world::{Guard, Shared, World},
};

const STEPS: usize = 30;
/// Longer than the backoff after several moves that did no good.
const PATIENCE: Duration = Duration::from_secs(3600);

struct Case {
    kubernetes: Kubernetes,
    rng: Rng,
    size: u64,
    /// From one StatefulSet to another, or else within a Deployment's spread.
    is_handover: bool,
}

pub async fn run(seed: u64, guard: Guard) -> Run {
    let world = World::new(seed, guard);
    world.lock().enabled = "rebalancer";
    world.lock().application = Some(Default::default());
    let mut rng = world.lock().rng.fork();
    let kubernetes = Kubernetes::start(&world, 1, rng.usize(1..=2));
    tokio::spawn(kubelet(world.clone()));
    let (size, is_handover) = (2 * rng.u64(1..=4), rng.bool());
    let result = Case { kubernetes, rng, size, is_handover }.play().await;
    world.lock().conclude(result)
}

/// Makes each pod ready a moment after it is stored.
pub async fn kubelet(world: Shared) {
    let changed = world.lock().changed.clone();
    loop {
        let woken = changed.notified();
        let starting = world.lock().active().find(|pod| !pod.is_ready()).cloned();
        let Some(pod) = starting else {
            woken.await;
            continue;
        };
        let delay = world.lock().delay(5_000);
        sleep(delay).await;
        let mut world = world.lock();
        if let Some(pod) = world.latest(&pod) {
            let ready_since = Some(world.now());
            world.put_pod(Pod { ready_since, ..pod });
        }
    }
}

impl Case {
    async fn play(mut self) -> Result<(), String> {
        let world = self.kubernetes.world.clone();
        let mut spec = self.start_workloads().await?;
        spec["minReadySeconds"] = json!(self.rng.u8(..8));
        world.lock().apply("rebalancers", hooked(with(spec, json!({"strategy": "Evict"})), true));

        world.lock().faults = true;
        for _ in 0..STEPS {
            let longest = self.rng.choice([100, 500, 500, 2_000, 2_000, 20_000]).unwrap();
            sleep(Duration::from_millis(self.rng.u64(..longest))).await;
            self.disturb();
        }
        edit(&mut world.lock(), |object| object["spec"]["paused"] = json!(false));
        self.kubernetes.calm().await;
        until(&world, "the work is not done", |world| self.is_done(world)).await?;
        world.lock().check_none_drained()
    }

    /// Returns the part of the Rebalancer's spec that names them.
    async fn start_workloads(&self) -> Result<Value, String> {
        let (kubernetes, size) = (&self.kubernetes, self.size);
        let are_ready = |count| {
            move |world: &World| world.active().filter(|pod| pod.is_ready()).count() as u64 == count
        };
        if self.is_handover {
            kubernetes.scale(&Kind::StatefulSet, "old", size);
            kubernetes.scale(&Kind::StatefulSet, "new", size);
            until(&kubernetes.world, "the pods do not start", are_ready(2 * size)).await?;
            let side = |name| json!({"kind": "StatefulSet", "name": name});
            return Ok(json!({"handover": {"from": side("old"), "to": side("new")}}));
        }
        let apply = |first: u64| {
            let subsets = [subset("n0", json!(first)), subset("n1", Value::Null)];
            kubernetes.world.lock().apply_spread("web", &spec(&Kind::Deployment, "web", &subsets));
        };
        apply(size);
        kubernetes.scale(&Kind::Deployment, "web", size);
        kubernetes.scale_revision("web", 1, size, true);
        until(&kubernetes.world, "the pods do not start", are_ready(size)).await?;
        apply(size / 2);
        Ok(json!({"workloadSpread": "web"}))
    }

    fn disturb(&mut self) {
        let (world, is_paused) = (&self.kubernetes.world, self.rng.u8(..3) == 0);
        let now = world.lock().now();
        match self.rng.u8(..60) {
            0..8 => edit(&mut world.lock(), |one| one["spec"]["paused"] = json!(is_paused)),
            // With it go the names of a StatefulSet's drained pods, so no undo is promised there.
            8 if !self.is_handover => {
                edit(&mut world.lock(), |one| one["metadata"]["deletionTimestamp"] = json!(now));
            }
            _ => self.kubernetes.disturb_hooks(&mut self.rng),
        }
    }

    fn is_done(&self, world: &World) -> bool {
        let Some(object) = world.stored.get("rebalancers", "mover") else { return true };
        let (status, metadata) = (&object["status"], &object["metadata"]);
        let count = |counts: &dyn Fn(&&Pod) -> bool| world.active().filter(counts).count() as u64;
        let is_in_shape = if self.is_handover {
            status["phase"] == "Completed" && count(&|pod| pod.id.name.starts_with("old")) == 0
        } else {
            let on = |node| count(&|pod| pod.node.as_deref() == Some(node));
            status["phase"] == "Idle" && [on("n0"), on("n1")] == [self.size / 2; 2]
        };
        is_in_shape
            && status["conditions"][0]["status"] == "True"
            && [&status["drain"], &metadata["finalizers"][0], &metadata["deletionTimestamp"]]
                == [&Value::Null; 3]
    }
}

pub async fn until(
    world: &Shared,
    failure: &str,
    holds: impl Fn(&World) -> bool,
) -> Result<(), String> {
    let began = Instant::now();
    while !holds(&world.lock()) {
        if began.elapsed() > PATIENCE {
            return Err(format!("{failure} after {PATIENCE:?}"));
        }
        sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

/// The Rebalancer, with the application's hook if it is to have one.
pub fn hooked(mut spec: Value, has_hook: bool) -> Value {
    if has_hook {
        spec["drain"] = hook();
    }
    own("Rebalancer", "mover", spec)
}

pub fn hook() -> Value {
    let step = |work: &str| json!([{"path": format!("/{work}/${{pod.name}}")}]);
    json!({"port": 8080, "steps": step("drain"), "undo": step("undo")})
}

impl Kubernetes {
    /// Does something to our processes, to the application or to a pod. A drained pod is hit first.
    pub fn disturb_hooks(&self, rng: &mut Rng) {
        let choice = rng.u8(..51);
        match choice {
            0..4 => return self.processes.kill_one(),
            4..20 => return self.processes.revive(),
            _ => {}
        }
        let mut world = self.world.lock();
        let pod = world.drained().next().or(rng.choice(Vec::from_iter(world.active()))).cloned();
        match (choice, pod) {
            (20..30, _) => world.application().is_failing = rng.bool(),
            (30..38, _) => world.application().is_budget_spent = rng.bool(),
            (38..46, Some(pod)) => world.restart(pod),
            (46..50, Some(pod)) => {
                world.log(format!("{} vanished", pod.uid));
                world.remove_pod(&pod);
            }
            (50, _) => world.silenced = Some(Instant::now()),
            _ => {}
        }
    }

    /// Ends the faults, and lets the requests land that were on their way.
    pub async fn calm(&self) {
        {
            let mut world = self.world.lock();
            world.log("calm");
            world.faults = false;
            (world.application().is_failing, world.application().is_budget_spent) = (false, false);
        }
        self.processes.revive();
        sleep(Duration::from_secs(30)).await;
    }
}

pub fn edit(world: &mut World, change: impl FnOnce(&mut Value)) {
    world.edit("rebalancers", "mover", change);
}
