//! Several workloads under one SpreadPolicy, while their spot pool is sold out and after it returns.
//!
//! The fleet must pay one wait, have one probe at a time, and reopen the subset together.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use serde_json::json;
use spread_core::objects::{Kind, Pod};
use tokio::time::{Instant, sleep};

use crate::{
    Run,
    application::Application,
    cloud::{self, BACKOFF, LAUNCH, Pool},
    manifests::own,
    owners::Kubernetes,
    world::{Guard, World},
};

const APPS: [&str; 5] = ["a", "b", "c", "d", "e"];
const WAIT: Duration = Duration::from_secs(60);
const PERIOD: Duration = Duration::from_secs(40);
/// A pod that leaves the pool within this time has not waited there.
const REACTION: Duration = Duration::from_secs(5);
/// The time for which no controller leads after a crash.
const ELECTION: Duration = Duration::from_secs(20);

struct Case {
    kubernetes: Kubernetes,
    rng: Rng,
    /// By app, for those that exist.
    sizes: BTreeMap<&'static str, u64>,
    has_rebalancers: bool,
}

pub async fn run(seed: u64, guard: Guard) -> Run {
    let world = World::new(seed, guard);
    let mut rng = world.lock().rng.fork();
    world.lock().enabled = "spread-policy,rebalancer";
    world.lock().application =
        Some(Application { has_no_hook: true, is_parallel: true, ..Application::default() });
    let spot = Pool {
        name: "spot",
        is_tainted: false,
        permanent: None,
        largest: 3,
        is_sold_out: false,
        is_useless: false,
    };
    let on_demand = Pool { name: "on-demand", permanent: Some(100), largest: 0, ..spot.clone() };
    cloud::start(&world, vec![spot, on_demand]);
    let kubernetes = Kubernetes::start(&world, 2, 1);
    world.lock().api = Some(kubernetes.clone());
    let has_rebalancers = rng.bool();
    let result = Case { kubernetes, rng, sizes: BTreeMap::new(), has_rebalancers }.play().await;
    let api = world.lock().api.take();
    drop(api);
    world.lock().conclude(result)
}

impl Case {
    async fn play(mut self) -> Result<(), String> {
        self.apply_policy();
        sleep(REACTION).await;
        APPS[..3].iter().for_each(|app| self.grow(app));
        self.until(LAUNCH + BACKOFF + REACTION, "the fleet does not start", Self::is_whole).await?;

        self.set_sold_out(true);
        let first_loss = self.lose_nodes().await;
        let is_closed =
            |case: &Self| case.closed() == case.sizes.len() && case.waiting().is_empty();
        let left = WAIT + REACTION - first_loss.elapsed();
        self.until(left, "the fleet pays more than one wait", is_closed).await?;
        self.endure().await?;

        self.set_sold_out(false);
        let (began, longest) = (Instant::now(), WAIT + 3 * PERIOD + LAUNCH + ELECTION);
        let mut probes = Vec::new();
        while self.closed() == self.sizes.len() {
            probes = self.waiting();
            if began.elapsed() > longest {
                return Err("no probe gets a node".into());
            }
            if !self.has_rebalancers && began.elapsed().as_secs() % 20 == 0 {
                self.grow_any();
            }
            sleep(Duration::from_secs(1)).await;
        }
        // Another pod may have taken the node that a probe asked for. That probe then fails in a pool
        // that is merely full, and its own spread stays closed.
        let is_open = |case: &Self| {
            let node = |pod| case.kubernetes.world.lock().latest(pod)?.node;
            case.closed() <= probes.iter().filter(|pod| node(pod).is_none()).count()
        };
        self.until(REACTION, "a spread stays closed", is_open).await?;
        self.until(LAUNCH + BACKOFF + REACTION, "a pod stays pending", Self::is_whole).await
    }

    fn apply_policy(&self) {
        let term = |pool| json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]});
        let subsets = json!([
            {"name": "on-demand", "maxReplicas": 1, "requiredNodeSelectorTerm": term("on-demand")},
            {"name": "spot", "fallback": ["on-demand"], "requiredNodeSelectorTerm": term("spot")},
        ]);
        let times = json!({"rescheduleCriticalSeconds": WAIT.as_secs(), "unschedulableSeconds": PERIOD.as_secs()});
        let template = json!({"subsets": subsets, "scheduleStrategy": {"type": "Adaptive", "adaptive": times}});
        let rebalance = self.has_rebalancers.then(|| json!({"minReadySeconds": 5}));
        let mut world = self.kubernetes.world.lock();
        world.apply("namespaces", json!({"metadata": {"name": "ns"}}));
        let spec = json!({"template": template, "rebalance": rebalance});
        world.apply("spreadpolicies", own("SpreadPolicy", "fleet", spec));
    }

    /// The spot nodes go one after another, all within half a wait. Returns when the first went.
    async fn lose_nodes(&mut self) -> Instant {
        let world = &self.kubernetes.world;
        let nodes = Vec::from_iter(world.lock().launched().map(|node| node.id.name.clone()));
        let began = Instant::now();
        for name in &nodes {
            world.lock().remove_node(name);
            sleep((WAIT / 2).mul_f64(self.rng.f64()) / nodes.len() as u32).await;
        }
        began
    }

    /// Lets the drought go on, while workloads grow or are created and our processes crash once.
    async fn endure(&mut self) -> Result<(), String> {
        let seconds = 2 * (WAIT + PERIOD).as_secs();
        let (crash, mut seen, mut probes) =
            (self.rng.u64(..2 * seconds), BTreeMap::new(), Vec::new());
        for second in 0..seconds {
            if second == crash {
                self.kubernetes.world.lock().log("--- crash");
                self.kubernetes.processes.restart_all();
                sleep(ELECTION).await;
                seen.values_mut().for_each(|since| *since += ELECTION);
            } else if self.rng.u8(..25) == 0 {
                // Two workloads that hold offers may each send a probe.
                (0..self.rng.u8(1..=2)).for_each(|_| self.grow_any());
            }
            sleep(Duration::from_secs(1)).await;
            for pod in self.waiting() {
                let since = *seen.entry(pod.uid.clone()).or_insert_with(Instant::now);
                if since.elapsed() < REACTION || probes.iter().any(|(uid, _)| *uid == pod.uid) {
                    continue;
                }
                if let Some((last, _)) = probes.last().filter(|(_, at)| since < *at + PERIOD) {
                    return Err(format!("{} waits in the same period as {last}", pod.uid));
                }
                probes.push((pod.uid, since));
            }
        }
        match probes.is_empty() && self.has_rebalancers {
            true => Err("no Rebalancer sends a probe".into()),
            false => Ok(()),
        }
    }

    fn grow_any(&mut self) {
        let app = self.rng.choice(APPS).unwrap();
        self.grow(app);
    }

    /// Gives an app another pod, or creates it with several.
    fn grow(&mut self, app: &'static str) {
        let size = self.sizes.get(app).map_or_else(|| self.rng.u64(2..=4), |size| size + 1);
        self.sizes.insert(app, size);
        self.kubernetes.scale(&Kind::Deployment, app, size);
        self.kubernetes.scale_revision(app, 1, size, true);
    }

    fn set_sold_out(&self, is_sold_out: bool) {
        let mut world = self.kubernetes.world.lock();
        world.log(format!("--- spot is sold out: {is_sold_out}"));
        world.cloud().pools[0].is_sold_out = is_sold_out;
    }

    /// How many spreads have closed the spot subset.
    fn closed(&self) -> usize {
        let world = self.kubernetes.world.lock();
        let entries =
            world.stored.spreads.values().filter_map(|one| one.status.subset_statuses.get(1));
        entries.filter(|entry| entry.is_closed_to_all()).count()
    }

    /// The pods that find no node. On-demand always has room, so they are all in the spot subset.
    fn waiting(&self) -> Vec<Pod> {
        let world = self.kubernetes.world.lock();
        world.active().filter(|pod| pod.is_unschedulable()).cloned().collect()
    }

    fn is_whole(&self) -> bool {
        let world = self.kubernetes.world.lock();
        let ready = world.active().filter(|pod| pod.is_ready() && pod.replaces().is_none());
        ready.count() as u64 == self.sizes.values().sum::<u64>()
    }

    async fn until(
        &self,
        longest: Duration,
        fault: &str,
        is_met: impl Fn(&Self) -> bool,
    ) -> Result<(), String> {
        let began = Instant::now();
        while !is_met(self) {
            if began.elapsed() > longest {
                return Err(fault.into());
            }
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }
}
