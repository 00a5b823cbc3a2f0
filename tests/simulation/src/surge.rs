//! A Rebalancer that surges and evacuates, through crashes, edits, drains and notices in mid-move.
//!
//! No extra pod stays, none stays marked or drained, no cap is exceeded, no eviction is held past the
//! timeout, and the moves end. While nothing else removes pods, the number of ready ones never drops.
//! Nor does it in a drain of all the pods, once the faults have ended.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use spread_core::objects::{Kind, Pod, UNVERSIONED, Workload};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    Run,
    app::{spec, subset},
    application::Application,
    deployment::APP,
    drain::{edit, hooked, until},
    evictions::give_notice,
    owners::Kubernetes,
    pools::{Pools, schedule},
    world::{Guard, World},
};

const STEPS: usize = 40;
const ROOMY: u64 = 100;

struct Case {
    kubernetes: Kubernetes,
    rng: Rng,
    size: u64,
    /// The cap of `n0`. All pods start on `n1`.
    home: u64,
    revision: u64,
    is_adaptive: bool,
    /// Whether only the Rebalancer removes pods.
    is_gentle: bool,
    timeout: Duration,
    /// The drains and the notices.
    tools: JoinSet<()>,
}

pub async fn run(seed: u64, guard: Guard) -> Run {
    run_case(seed, guard, false).await
}

/// The same moves without a Rebalancer, for a Deployment that came before its spread.
pub async fn run_first_pods(seed: u64, guard: Guard) -> Run {
    run_case(seed, guard, true).await
}

async fn run_case(seed: u64, guard: Guard, is_late: bool) -> Run {
    let world = World::new(seed, guard);
    let mut rng = world.lock().rng.fork();
    let has_no_hook = rng.bool() || is_late;
    world.lock().enabled = if is_late { "" } else { "rebalancer" };
    world.lock().replaces_first_pods = is_late;
    world.lock().application =
        Some(Application { has_no_hook, is_parallel: true, ..Application::default() });
    world.lock().pools = Some(Pools {
        room: ["n0", "n1"].map(|node| (node.into(), ROOMY)).into(),
        cores: ["1", "2", UNVERSIONED].map(|revision| (revision.into(), 1)).into(),
        confined: Default::default(),
        releases: Default::default(),
        start: Duration::from_millis(rng.u64(..5_000)),
        stop: Duration::from_millis(rng.u64(..5_000)),
    });
    tokio::spawn(schedule(world.clone()));
    let kubernetes = Kubernetes::start(&world, 1, rng.usize(1..=2));
    let (size, is_adaptive, is_gentle) = (rng.u64(1..=8), rng.bool(), rng.bool());
    world.lock().api = Some(kubernetes.clone());
    let (timeout, tools) = (Duration::from_secs(rng.u64(5..=90)), JoinSet::new());
    let case = Case {
        kubernetes,
        rng,
        size,
        home: 0,
        revision: 1,
        is_adaptive,
        is_gentle,
        timeout,
        tools,
    };
    let result = if is_late { case.play_first_pods().await } else { case.play().await };
    let api = world.lock().api.take();
    drop(api);
    world.lock().conclude(result)
}

impl Case {
    async fn play(mut self) -> Result<(), String> {
        let world = self.kubernetes.world.clone();
        self.apply();
        self.scale();
        until(&world, "the pods do not start", |world| self.is_whole(world)).await?;
        self.home = self.rng.u64(1..=self.size);
        self.apply();
        {
            let mut world = world.lock();
            let spec = json!({"workloadSpread": APP, "maxMoves": self.rng.u8(1..5), "minReadySeconds": self.rng.u8(..4),
                "evacuate": {"timeoutSeconds": self.timeout.as_secs()}});
            let object = hooked(spec, !world.application().has_no_hook);
            world.apply("rebalancers", object);
            world.promises.least_available = if self.is_gentle { self.size } else { 0 };
            world.faults = true;
        }
        for _ in 0..STEPS {
            let longest = self.rng.choice([100, 500, 2_000, 2_000, 5_000, 30_000]).unwrap();
            sleep(Duration::from_millis(self.rng.u64(..longest))).await;
            if self.is_gentle || self.rng.u8(..4) > 0 { self.disturb() } else { self.upset() }
        }
        {
            let mut world = world.lock();
            world.log("calm");
            world.faults = false;
            (world.application().is_failing, world.application().is_budget_spent) = (false, false);
            set_room(&mut world, ROOMY);
            edit(&mut world, |object| {
                (object["spec"]["paused"], object["spec"]["strategy"]) =
                    (json!(false), json!("Surge"))
            });
        }
        self.apply();
        self.kubernetes.scale_revision(APP, self.revision % 2 + 1, 0, false);
        self.kubernetes.processes.revive();
        // Requests that were on their way land first.
        sleep(Duration::from_secs(30)).await;
        until(&world, "the moves do not end", |world| self.is_done(world)).await?;
        while self.tools.join_next().await.is_some() {}
        until(&world, "the moves do not end", |world| self.is_done(world)).await?;
        let is_marked = |pod: &Pod| pod.retiring || pod.replacement.is_some();
        until(&world, "a pod stays marked", |world| !world.active().any(is_marked)).await?;
        world.lock().check_none_drained()?;
        self.drain_everything().await
    }

    async fn play_first_pods(mut self) -> Result<(), String> {
        let world = self.kubernetes.world.clone();
        set_room(&mut world.lock(), 0);
        self.scale();
        {
            let mut world = world.lock();
            let (created, deployment) =
                (world.now(), world.workload(&Kind::Deployment, APP).unwrap());
            let deployment = Workload { created, ..deployment.clone() };
            world.put_workload(&Kind::Deployment, deployment);
        }
        until(&world, "the pods do not start", |world| self.is_whole(world)).await?;
        set_room(&mut world.lock(), ROOMY);
        self.home = self.rng.u64(1..=self.size);
        self.apply();
        world.lock().promises.least_available = self.size;
        world.lock().faults = true;
        for _ in 0..STEPS {
            sleep(Duration::from_millis(self.rng.u64(..3_000))).await;
            match self.rng.u8(..6) {
                0 => self.kubernetes.processes.kill_one(),
                _ => self.kubernetes.processes.revive(),
            }
        }
        world.lock().faults = false;
        self.kubernetes.processes.revive();
        sleep(Duration::from_secs(30)).await;
        until(&world, "the first pods stay out of shape, or marked", |world| {
            let at_home = world.active().filter(|pod| pod.node.as_deref() == Some("n0")).count();
            let is_marked = |pod: &Pod| pod.retiring || pod.replacement.is_some();
            self.is_whole(world) && at_home as u64 == self.home && !world.active().any(is_marked)
        })
        .await
    }

    async fn drain_everything(&mut self) -> Result<(), String> {
        let (world, timeout) = (self.kubernetes.world.clone(), Duration::from_secs(90));
        {
            let mut world = world.lock();
            if world.stored.get("rebalancers", "mover").is_none() {
                return Ok(());
            }
            edit(&mut world, |one| one["spec"]["evacuate"] = json!({}));
            world.promises.least_available = self.size;
            for pod in world.active() {
                self.tools.spawn(self.kubernetes.clone().evict(pod.clone(), usize::MAX, timeout));
            }
        }
        while self.tools.join_next().await.is_some() {}
        until(&world, "the evacuations do not end", |world| self.is_done(world)).await
    }

    fn apply(&self) {
        let subsets = [subset("n0", json!(self.home)), subset("n1", Value::Null)];
        let mut spec = spec(&Kind::Deployment, APP, &subsets);
        if self.is_adaptive {
            spec["scheduleStrategy"] =
                json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 10}});
        }
        let mut world = self.kubernetes.world.lock();
        world.promises.home_caps.push((Instant::now(), self.home));
        world.apply_spread(APP, &spec);
    }

    fn scale(&self) {
        self.kubernetes.scale(&Kind::Deployment, APP, self.size);
        self.kubernetes.scale_revision(APP, self.revision, self.size, true);
        let mut world = self.kubernetes.world.lock();
        let deployment = world.workload(&Kind::Deployment, APP).unwrap().clone();
        world.put_workload(&Kind::Deployment, Workload { settled: true, ..deployment });
    }

    /// What gives nobody a reason to remove a pod.
    fn disturb(&mut self) {
        let (choice, world) = (self.rng.u8(..60), self.kubernetes.world.clone());
        match choice {
            0..5 => self.kubernetes.processes.kill_one(),
            5..25 => self.kubernetes.processes.revive(),
            25..29 => world.lock().application().is_failing = self.rng.u8(..3) == 0,
            29..33 => world.lock().application().is_budget_spent = self.rng.u8(..3) == 0,
            33..39 => {
                edit(&mut world.lock(), |one| one["spec"]["paused"] = json!(self.rng.u8(..3) == 0))
            }
            39..42 => {
                edit(&mut world.lock(), |one| one["spec"]["maxMoves"] = json!(self.rng.u8(1..5)))
            }
            42..46 => {
                set_room(&mut world.lock(), self.rng.choice([0, 1, 2, ROOMY, ROOMY]).unwrap())
            }
            46..49 => {
                self.home = self.rng.u64(..=self.size);
                self.apply();
            }
            49 => world.lock().silenced = Some(Instant::now()),
            50 if self.rng.bool() => {
                let now = world.lock().now();
                edit(&mut world.lock(), |one| one["metadata"]["deletionTimestamp"] = json!(now));
            }
            _ => {}
        }
    }

    fn upset(&mut self) {
        let (choice, world) = (self.rng.u8(..18), self.kubernetes.world.clone());
        match choice {
            0..3 => {
                self.size = self.rng.u64(..=8);
                self.scale();
            }
            3..5 => {
                self.kubernetes.scale_revision(APP, self.revision, self.size / 2, false);
                self.revision = self.revision % 2 + 1;
                self.scale();
            }
            5..7 => self.kubernetes.scale_revision(APP, self.revision % 2 + 1, 0, false),
            7..9 => {
                let mut world = world.lock();
                if let Some(pod) = self.rng.choice(Vec::from_iter(world.active())).cloned() {
                    world.log(format!("{} vanished", pod.uid));
                    world.remove_pod(&pod);
                }
            }
            9 => edit(&mut world.lock(), |one| {
                one["spec"]["strategy"] = json!(self.rng.choice(["Evict", "Surge"]))
            }),
            10 => world.lock().delete_spread(APP),
            11..15 => {
                // A descheduler tries once, and a drain until it is done.
                let (node, tries) = (
                    self.rng.choice(["n0", "n1"]).unwrap(),
                    self.rng.choice([1, 3, usize::MAX]).unwrap(),
                );
                for pod in world.lock().pods_on(node) {
                    self.tools.spawn(self.kubernetes.clone().evict(
                        pod.clone(),
                        tries,
                        self.timeout,
                    ));
                }
            }
            15..17 => {
                let (node, notice) =
                    (self.rng.choice(["n0", "n1"]).unwrap(), self.rng.u64(1..=120));
                self.tools.spawn(give_notice(world, node, Duration::from_secs(notice)));
            }
            // Someone removes its finalizer. No undo is promised then.
            _ if world.lock().application().has_no_hook => {
                let now = world.lock().now();
                edit(&mut world.lock(), |one| {
                    (one["metadata"]["deletionTimestamp"], one["metadata"]["finalizers"]) =
                        (json!(now), Value::Null)
                });
            }
            _ => {}
        }
    }

    fn is_whole(&self, world: &World) -> bool {
        world.active().all(|pod| pod.is_ready() && pod.replaces().is_none())
            && world.active().count() as u64 == self.size
    }

    fn is_done(&self, world: &World) -> bool {
        let is_idle = world.stored.get("rebalancers", "mover").is_none_or(|object| {
            let (status, metadata) = (&object["status"], &object["metadata"]);
            let at_home = world.active().filter(|pod| pod.node.as_deref() == Some("n0")).count();
            let left = [
                &status["drain"],
                &status["surge"],
                &status["evacuations"],
                &metadata["finalizers"][0],
                &metadata["deletionTimestamp"],
            ];
            status["phase"] == "Idle"
                && at_home as u64 == self.home.min(self.size)
                && left == [&Value::Null; 5]
        });
        is_idle && self.is_whole(world)
    }
}

fn set_room(world: &mut World, room: u64) {
    world.log(format!("n0 has room for {room}"));
    world.pools.as_mut().unwrap().room.insert("n0".into(), room);
    world.changed.notify_waiters();
}
