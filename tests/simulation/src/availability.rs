//! A workload's life in a cloud, played with the spread and without it.
//!
//! It checks the promise of `docs/guarantees.md`: a pod that runs without the spread runs with it, at
//! most one wait later, and at most one pod waits in a closed subset.

use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use serde_json::{Value, json};
use spread_core::objects::{Kind, Node, Pod, Version};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    cloud::{self, BACKOFF, LAUNCH, PRIVILEGED, Pool, START, STOP},
    deployment::{APP, Direction, Strategy},
    etcd::{Change, SPREADS},
    manifests::{own, with},
    owners::Kubernetes,
    world::{Guard, World},
};

/// An event that has not been got over by then never will be.
const HORIZON: Duration = Duration::from_secs(3600);
/// For noticing a refusal, and for passing through the subsets whose nodes are full.
const SLACK: Duration = Duration::from_secs(20);
const SPOT: [&str; 2] = ["spot", "spot-2"];

#[derive(Clone, Copy, Debug)]
enum Event {
    Scale(u64),
    Rollout,
    /// Every pod is deleted at once.
    Restart,
    /// The autoscaler empties this many nodes at once, to pack their pods anew.
    Consolidate(usize),
    /// The spot pools get no further node. They may also lose those that they have.
    Drought {
        loses_nodes: bool,
    },
    Rain,
    /// A spot node joins that holds one pod.
    Windfall,
    /// Long enough for the clock to allow a probe.
    Calm,
    /// One of our processes loses its memory.
    Crash,
}

#[derive(Debug)]
pub struct Case {
    seed: u64,
    pools: Vec<Pool>,
    /// A WorkloadSpread's spec without its target.
    template: Value,
    is_policy: bool,
    /// Whether the workload runs before it gets its spread.
    is_running: bool,
    wait: Duration,
    events: Vec<Event>,
}

pub struct Outcome {
    /// By event, how long it took until every pod was ready. It ends with the first that never got there.
    took: Vec<Option<Duration>>,
    violation: Option<String>,
    pub trace: Vec<String>,
}

impl Case {
    pub fn draw(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (is_policy, has_two) = (rng.u8(..3) > 0, rng.u8(..3) == 0);
        let pool = |name, rng: &mut Rng| Pool {
            name,
            is_tainted: false,
            permanent: None,
            largest: rng.u64(1..=6),
            is_sold_out: false,
            is_useless: false,
        };
        let mut pools: Vec<_> =
            SPOT[..1 + usize::from(has_two)].iter().map(|name| pool(*name, &mut rng)).collect();
        for spot in &mut pools {
            (spot.is_tainted, spot.is_useless, spot.is_sold_out) =
                (rng.bool(), rng.u8(..6) == 0, rng.u8(..4) == 0);
            spot.permanent = (rng.u8(..4) == 0).then(|| rng.u64(1..=3));
        }
        // One pool always has room or gets it. A team's own spread must have that one among its subsets.
        let mut reliable =
            pool(if is_policy && rng.bool() { "general" } else { "on-demand" }, &mut rng);
        if rng.bool() || (has_two && !is_policy) {
            (reliable.permanent, reliable.largest) = (Some(40), 0);
        }
        if reliable.name == "general" {
            let (permanent, largest) = (rng.bool().then(|| rng.u64(1..=4)), rng.u64(..=3));
            let (is_tainted, is_useless) = (rng.u8(..4) == 0, rng.u8(..4) == 0);
            pools.push(Pool {
                permanent,
                largest,
                is_tainted,
                is_useless,
                ..pool("on-demand", &mut rng)
            });
        }
        pools.push(reliable);

        let (template, wait) = template(&mut rng, &pools, is_policy);
        let events = (0..8).map(|_| match rng.u8(..13) {
            0..=2 => Event::Scale(rng.u64(1..=12)),
            3 => Event::Rollout,
            4 => Event::Restart,
            5 | 6 => Event::Consolidate(rng.usize(1..=3)),
            7 | 8 => Event::Drought { loses_nodes: rng.bool() },
            9 => rng.choice([Event::Rain, Event::Windfall]).unwrap(),
            10 | 11 => Event::Calm,
            _ => Event::Crash,
        });
        let events = Vec::from_iter(events);
        let events = [Event::Scale(rng.u64(1..=12))].into_iter().chain(events).collect();
        Self { seed, pools, template, is_policy, is_running: rng.bool(), wait, events }
    }

    /// With no guard, there is no spread.
    pub async fn play(&self, guard: Option<Guard>) -> Outcome {
        let shared = World::new(self.seed, guard.unwrap_or(Guard::Kept));
        shared.lock().enabled = if self.is_policy { "spread-policy" } else { "" };
        cloud::start(&shared, self.pools.clone());
        let processes = usize::from(guard.is_some());
        let kubernetes = Kubernetes::start(&shared, 2 * processes, processes);
        let mut life = Life { kubernetes, direction: Direction { new: 1, old: 2 }, size: 0 };
        sleep(Duration::from_secs(5)).await;

        let mut took = Vec::new();
        for (i, event) in self.events.iter().enumerate() {
            if i == usize::from(self.is_running) {
                guard.inspect(|_| self.apply(&mut shared.lock()));
                sleep(Duration::from_secs(5)).await;
            }
            shared.lock().log(format!("--- {event:?}"));
            took.push(timeout(HORIZON, life.live_through(*event)).await.ok());
            if took.last() == Some(&None) {
                break;
            }
            sleep(Duration::from_secs(20)).await;
        }
        let mut world = shared.lock();
        if guard.is_some() {
            check_cover(&mut world);
        }
        Outcome {
            took,
            violation: world.promises.violation.take(),
            trace: std::mem::take(&mut world.trace),
        }
    }

    pub fn judge(&self, with: &Outcome, without: &Outcome) -> Result<(), String> {
        if let Some(violation) = with.violation.as_ref().or(without.violation.as_ref()) {
            return Err(format!("{violation}: {self:?}"));
        }
        let mut size = 0;
        for ((event, with), without) in self.events.iter().zip(&with.took).zip(&without.took) {
            let usual =
                without.ok_or_else(|| format!("{event:?} hangs without the spread: {self:?}"))?;
            // Chance decides which run has a spare place, so either may need a new node where the other does not.
            let late = self.wait + LAUNCH + BACKOFF + SLACK;
            let late = match event {
                Event::Scale(to) => {
                    size = *to as u32;
                    late
                }
                // Each of its rounds makes pods of its own.
                Event::Rollout => late * size.min(4),
                _ => late,
            };
            if with.is_none_or(|with| with > usual + late) {
                return Err(format!(
                    "{event:?} takes {with:?}, and {usual:?} without the spread: {self:?}"
                ));
            }
        }
        Ok(())
    }

    fn apply(&self, world: &mut World) {
        if self.is_policy {
            world.apply("namespaces", json!({"metadata": {"name": "ns"}}));
            let spec = json!({"template": self.template});
            return world.apply("spreadpolicies", own("SpreadPolicy", "fleet", spec));
        }
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": APP});
        world.apply_spread(APP, &with(self.template.clone(), json!({"targetRef": target})));
    }
}

/// Whatever becomes of the nodes, a policy covers the workload, and never changes its mind.
fn check_cover(world: &mut World) {
    let history = world.stored.since(SPREADS, Version::default());
    let is_first = |change: &Change| {
        !change.is_deletion && change.object.manifest["metadata"]["generation"] == 1
    };
    if history.is_empty() || !history.iter().all(is_first) {
        world.violate("the policy skips or changes its spread".into());
    }
}

/// With its wait. The owner never chooses to wait for ever, and a team's own spread always has somewhere to go.
fn template(rng: &mut Rng, pools: &[Pool], is_policy: bool) -> (Value, Duration) {
    let subset = |pool: &Pool| {
        let term =
            json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool.name]}]});
        let tolerations = pool.is_tainted.then(|| json!([{"key": pool.name}]));
        json!({"name": pool.name, "requiredNodeSelectorTerm": term, "tolerations": tolerations})
    };
    let on_demand = pools.iter().filter(|pool| pool.name == "on-demand");
    let spot = pools.iter().filter(|pool| SPOT.contains(&pool.name));
    let mut subsets: Vec<_> = on_demand.chain(spot).map(subset).collect();
    let (has_percentages, has_two) = (rng.bool(), subsets.len() > 2);
    subsets[0]["maxReplicas"] = if has_percentages { json!("30%") } else { json!(rng.u64(1..=3)) };
    subsets[0]["minReplicas"] = json!(rng.bool().then_some(1));
    if has_two && rng.bool() {
        subsets[1]["maxReplicas"] = if has_percentages { json!("30%") } else { json!(3) };
    }
    let has_fallbacks = rng.bool() || !(is_policy || has_percentages);
    if has_fallbacks {
        subsets[1..].iter_mut().for_each(|subset| subset["fallback"] = json!(["on-demand"]));
        if has_two {
            subsets[1]["fallback"] = json!([SPOT[1], "on-demand"]);
        }
    }
    if rng.u8(..6) == 0 {
        subsets[1]["patch"] = json!({"metadata": {"labels": {PRIVILEGED: "true"}}});
    }
    let (strategy, wait) = match rng.u8(..3) {
        0 if is_policy || has_fallbacks => (Value::Null, 180),
        0 | 1 => (json!({"type": "Adaptive"}), 180),
        _ => (json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 100}}), 100),
    };
    (json!({"subsets": subsets, "scheduleStrategy": strategy}), Duration::from_secs(wait))
}

struct Life {
    kubernetes: Kubernetes,
    direction: Direction,
    size: u64,
}

impl Life {
    /// Returns how long it took until every pod was ready.
    async fn live_through(&mut self, event: Event) -> Duration {
        let (began, kubernetes) = (Instant::now(), self.kubernetes.clone());
        let shared = &kubernetes.world;
        let mut victims: Vec<Pod> = Vec::new();
        match event {
            Event::Scale(size) => {
                self.size = size;
                kubernetes.scale(&Kind::Deployment, APP, size);
                kubernetes.scale_revision(APP, self.direction.new, size, true);
            }
            Event::Rollout => {
                self.direction = Direction { new: self.direction.new + 2, old: self.direction.new };
                let (size, surge) = (self.size, self.size.div_ceil(4));
                Strategy { size, surge, unavailable: size / 4 }
                    .roll(&kubernetes, self.direction)
                    .await;
            }
            Event::Restart => victims.extend(shared.lock().active().cloned()),
            Event::Consolidate(count) => {
                let mut world = shared.lock();
                let nodes: Vec<Node> = world.launched().cloned().collect();
                for node in world.rng.choose_multiple(nodes, count) {
                    victims.extend(world.pods_on(&node.id.name).cloned());
                    world.disrupt(node);
                }
            }
            Event::Drought { loses_nodes } => {
                let mut world = shared.lock();
                let pools = world.cloud().pools.iter_mut();
                pools
                    .filter(|pool| SPOT.contains(&pool.name))
                    .for_each(|pool| pool.is_sold_out = true);
                let lost = world
                    .launched()
                    .filter(|node| loses_nodes && SPOT.contains(&&*node.labels["pool"]));
                for name in Vec::from_iter(lost.map(|node| node.id.name.clone())) {
                    world.remove_node(&name);
                }
            }
            Event::Rain => {
                shared.lock().cloud().pools.iter_mut().for_each(|pool| pool.is_sold_out = false)
            }
            Event::Windfall => {
                let mut world = shared.lock();
                let (name, spot) = (world.uid(), world.cloud().pools[0].clone());
                world.put_node(spot.node(name, 1));
            }
            Event::Calm => sleep(Duration::from_secs(300)).await,
            Event::Crash => {
                kubernetes.processes.restart_all();
                sleep(Duration::from_secs(20)).await;
            }
        }
        join_all(victims.into_iter().map(|pod| kubernetes.delete(pod))).await;
        while shared.lock().active().filter(|pod| pod.is_ready()).count() as u64 != self.size {
            sleep(START.min(STOP)).await;
        }
        began.elapsed()
    }
}
