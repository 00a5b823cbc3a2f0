//! A Rebalancer that surges, through crashes and edits in mid-move.
//!
//! No pod stays released, retired or drained, and the moves end. While nothing else removes pods,
//! the number of ready ones never drops.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use spread_core::objects::{Kind, Pod, UNVERSIONED, Workload};
use tokio::time::{Instant, sleep};

use crate::{
    Run,
    app::{spec, subset},
    deployment::APP,
    drain::{edit, hooked, until},
    owners::Kubernetes,
    pools::{Pools, schedule},
    resources::Application,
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
}

pub async fn run(seed: u64, guard: Guard) -> Run {
    let world = World::new(seed, guard);
    let mut rng = world.lock().rng.fork();
    let has_no_hook = rng.bool();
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
    let result =
        Case { kubernetes, rng, size, home: 0, revision: 1, is_adaptive, is_gentle }.play().await;
    let mut world = world.lock();
    (world.promises.violation.take().map_or(result, Err), std::mem::take(&mut world.trace))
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
            let spec = json!({"workloadSpread": APP, "strategy": "Surge", "maxMoves": self.rng.u8(1..5), "minReadySeconds": self.rng.u8(..4)});
            let object = hooked(spec, !world.application().has_no_hook);
            world.put_rebalancer(object);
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
        let is_in = |world: &World| world.active().all(|pod| pod.released.is_none());
        until(&world, "a pod stays released", is_in).await?;
        until(&world, "the moves do not end", |world| self.is_done(world)).await?;
        let world = world.lock();
        let left = world.drained().chain(world.active().filter(|pod| pod.retiring)).next();
        left.map_or(Ok(()), |pod| Err(format!("{} stays drained or retired", pod.id.name)))
    }

    fn apply(&self) {
        let subsets = [subset("n0", json!(self.home)), subset("n1", Value::Null)];
        let mut spec = spec(&Kind::Deployment, APP, &subsets);
        if self.is_adaptive {
            spec["scheduleStrategy"] =
                json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 10}});
        }
        self.kubernetes.world.lock().apply_spread(APP, &spec);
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
        let (choice, world) = (self.rng.u8(..12), self.kubernetes.world.clone());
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
        world.active().all(Pod::is_ready) && world.active().count() as u64 == self.size
    }

    fn is_done(&self, world: &World) -> bool {
        let is_idle = world.stored.rebalancers.rows.get("mover").is_none_or(|object| {
            let (status, metadata) = (&object["status"], &object["metadata"]);
            let at_home = world.active().filter(|pod| pod.node.as_deref() == Some("n0")).count();
            let left = [
                &status["drain"],
                &status["surge"],
                &metadata["finalizers"][0],
                &metadata["deletionTimestamp"],
            ];
            status["phase"] == "Idle"
                && at_home as u64 == self.home.min(self.size)
                && left == [&Value::Null; 4]
        });
        is_idle && self.is_whole(world)
    }
}

fn set_room(world: &mut World, room: u64) {
    world.log(format!("n0 has room for {room}"));
    world.pools.as_mut().unwrap().room.insert("n0".into(), room);
    world.changed.notify_waiters();
}
