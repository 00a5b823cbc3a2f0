//! Spells of faults on roomy nodes, and what must be true when each has passed.

use std::time::Duration;

use fastrand::Rng;
use spread_core::objects::{Phase, Pod};
use tokio::time::{Instant, sleep};

use crate::{
    Run,
    app::App,
    etcd::Etcd,
    owners::Kubernetes,
    requests::STRAY,
    world::{Guard, World, app_of},
};

const SPELLS: usize = 2;
const STEPS: usize = 14;
/// Longer than a record lives.
const QUIET: Duration = Duration::from_secs(40);
/// Longer than the slowest create, a change of leader and a record's lifetime together.
const RECOVERY: Duration = Duration::from_secs(180);

struct Scenario {
    kubernetes: Kubernetes,
    rng: Rng,
    apps: Vec<App>,
    backup: Option<(Etcd, Vec<App>)>,
}

pub async fn run(seed: u64, guard: Guard) -> Run {
    let world = World::new(seed, guard);
    let mut rng = world.lock().rng.fork();
    let names = &["web", "api"][..rng.usize(1..=2)];
    let apps: Vec<_> = names.iter().map(|name| App::draw(name, &mut rng)).collect();
    world.lock().faults = true;
    world.lock().has_stale_owners = true;
    let kubernetes = Kubernetes::start(&world, rng.usize(1..=3), rng.usize(1..=2));
    let result = Scenario { kubernetes, rng, apps, backup: None }.play(guard).await;
    world.lock().conclude(result)
}

impl Scenario {
    /// Where a safeguard is taken out, the run begins with the circumstances that it is for. Random
    /// steps come upon them only once in hundreds of seeds.
    async fn play(mut self, guard: Guard) -> Result<(), String> {
        let world = self.kubernetes.world.clone();
        if guard == Guard::TrustedWatches {
            self.apps.iter_mut().for_each(|app| app.scale(&self.kubernetes, 1, false));
            sleep(Duration::from_secs(5)).await;
            world.lock().silenced = Some(Instant::now());
        }
        self.apps.iter().for_each(|app| app.apply(&mut world.lock()));
        match guard {
            Guard::TrustedWatches => sleep(Duration::from_secs(20)).await,
            Guard::ShortRecords => world.lock().neighbour = Duration::from_secs(7),
            _ => {}
        }
        for app in &mut self.apps {
            app.scale(&self.kubernetes, app.any_size(&mut self.rng), false);
        }
        if guard == Guard::EagerDeletions {
            self.apps.iter_mut().for_each(|app| app.scale(&self.kubernetes, 60, false));
            self.calm().await?;
            return self.drain(Duration::from_millis(300)).await;
        }
        for _ in 0..SPELLS {
            self.kubernetes.world.lock().faults = true;
            let shrinks = self.rng.bool();
            for _ in 0..STEPS {
                let longest = self.rng.choice([20, 200, 200, 2_000, 8_000, 30_000]).unwrap();
                sleep(Duration::from_millis(self.rng.u64(..longest))).await;
                if self.rng.u8(..3) == 0 { self.disturb() } else { self.operate(shrinks) }
            }
            self.calm().await?;
            self.resize().await?;
        }
        let round_trip = self.rng.choice([0, 20, 100, 300]).unwrap();
        self.drain(Duration::from_millis(round_trip)).await
    }

    /// Does something to an app, as its owner, a kubelet or an autoscaler would.
    fn operate(&mut self, shrinks: bool) {
        let (kubernetes, rng) = (&self.kubernetes, &mut self.rng);
        let app = rng.choice(&mut self.apps).unwrap();
        let mut world = kubernetes.world.lock();
        if !world.is_up_since(Instant::now()) {
            return;
        }
        let pods: Vec<_> = world.active().filter(|pod| app_of(pod) == app.name).collect();
        match (rng.u8(..16), rng.choice(pods).cloned()) {
            (0..3, Some(pod)) => self.evict(pod),
            (3, Some(pod)) => {
                world.log(format!("{} failed", pod.uid));
                world.put_pod(Pod { phase: Phase::Finished, ..pod });
            }
            (4, Some(pod)) => {
                world.log(format!("{} vanished", pod.uid));
                world.remove_pod(&pod);
            }
            (5, _) => {
                app.edit(rng);
                app.apply(&mut world);
            }
            // The ledger goes with the spread, so creates in flight would be beyond anyone's help.
            (6, _) if !world.promises.is_creating(app.name) => world.delete_spread(app.name),
            (6..9, _) if world.spread(app.name).is_none() => app.apply(&mut world),
            (9, _) if shrinks => {
                drop(world);
                app.roll(kubernetes);
            }
            _ => {
                drop(world);
                let size = app.any_size(rng);
                app.scale(kubernetes, if shrinks { size } else { size.max(app.size) }, false);
            }
        }
    }

    /// Does something to the cluster or to our processes.
    fn disturb(&mut self) {
        let (world, rng) = (&self.kubernetes.world, &mut self.rng);
        match rng.u8(..7) {
            6 => self.kubernetes.fail_over(),
            0 => self.kubernetes.processes.kill_one(),
            1 => self.kubernetes.processes.revive(),
            2 => self.back_up_or_restore(),
            3 => {
                let mut world = world.lock();
                let quota = world.quota.xor(Some(world.active().count() + rng.usize(..3)));
                world.log(format!("the quota is {quota:?}"));
                world.quota = quota;
            }
            4 => {
                let delay = Duration::from_secs(rng.choice([0, 7, 7, 25]).unwrap());
                world.lock().log(format!("another webhook takes {delay:?}"));
                world.lock().neighbour = delay;
            }
            _ => {
                world.lock().log("the open watches fall silent");
                world.lock().silenced = Some(Instant::now());
            }
        }
    }

    fn back_up_or_restore(&mut self) {
        let mut world = self.kubernetes.world.lock();
        if let Some((stored, apps)) = self.backup.take() {
            world.restore(stored, Duration::from_secs(self.rng.u64(15..40)));
            self.apps = apps;
        } else {
            world.log("etcd is backed up");
            self.backup = Some((world.stored.clone(), self.apps.clone()));
            // Much else happens in a cluster, so a restored one does not repeat these versions.
            world.stored.version.0 += self.rng.u64(1 << 20..1 << 40);
        }
    }

    fn evict(&self, pod: Pod) {
        let kubernetes = self.kubernetes.clone();
        tokio::spawn(async move { kubernetes.delete(pod).await });
    }

    /// Ends the faults, and has the pods replaced that were made without a spread.
    async fn calm(&mut self) -> Result<(), String> {
        let world = self.kubernetes.world.clone();
        let up_since = world.lock().up_since;
        tokio::time::sleep_until(up_since).await;
        {
            let mut world = world.lock();
            (world.faults, world.quota, world.neighbour) = (false, None, Duration::ZERO);
            world.log("calm");
            for app in &self.apps {
                if world.spread(app.name).is_none() {
                    app.apply(&mut world);
                }
            }
        }
        self.kubernetes.processes.revive();
        self.apps.iter().for_each(|app| app.end_rollout(&self.kubernetes));
        self.await_quiet().await?;
        let is_stray = |pod: &&Pod| pod.labels.contains_key(STRAY);
        let strays: Vec<_> = world.lock().active().filter(is_stray).cloned().collect();
        if strays.is_empty() {
            return self.check();
        }
        strays.into_iter().for_each(|pod| self.evict(pod));
        self.settle().await
    }

    /// Brings each app to a size whose shape is known, and from there to any other.
    async fn resize(&mut self) -> Result<(), String> {
        if self.apps.iter().any(|app| app.reach != Some(app.size)) {
            for app in &mut self.apps {
                app.scale(&self.kubernetes, app.reach.unwrap_or(0), true);
            }
            self.settle().await?;
        }
        for app in &mut self.apps {
            app.scale(&self.kubernetes, app.any_size(&mut self.rng), true);
        }
        self.settle().await
    }

    /// Evicts 15 pods a second, with the API server near or far. No replacement may starve.
    async fn drain(&mut self, round_trip: Duration) -> Result<(), String> {
        let world = self.kubernetes.world.clone();
        world.lock().log(format!("drain at {round_trip:?}"));
        world.lock().round_trip = round_trip;
        world.lock().promises.longest_wait = Some(Duration::from_secs(1) + 20 * round_trip);
        for _ in 0..self.rng.u8(15..=90) {
            let victim = self.rng.choice(world.lock().active().collect::<Vec<_>>()).cloned();
            victim.into_iter().for_each(|pod| self.evict(pod));
            sleep(Duration::from_secs(1) / 15).await;
        }
        self.settle().await
    }

    async fn settle(&mut self) -> Result<(), String> {
        self.await_quiet().await?;
        self.check()
    }

    async fn await_quiet(&self) -> Result<(), String> {
        let began = Instant::now();
        loop {
            let last = self.kubernetes.world.lock().last_work.max(began);
            if last.elapsed() >= QUIET {
                return Ok(());
            }
            if last > began + RECOVERY {
                return Err(format!("it still writes or lists after {RECOVERY:?}"));
            }
            tokio::time::sleep_until(last + QUIET).await;
        }
    }

    fn check(&mut self) -> Result<(), String> {
        let mut world = self.kubernetes.world.lock();
        world.log("settled");
        let overlapped = std::mem::take(&mut world.promises.overlapped);
        for app in self.apps.iter_mut().filter(|app| overlapped.contains(app.name)) {
            app.reach = None;
        }
        self.apps.iter_mut().try_for_each(|app| app.check(&world))
    }
}
