//! Scaling, edits and faults on roomy nodes, and what must be true afterwards.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use spread_shared::objects::{Phase, Pod};
use tokio::time::sleep;

use crate::{
    processes::{NODES, Processes},
    replica_set::Kubernetes,
    world::{Guard, World, node_of},
};

const MAX_SIZE: u64 = 14;
const STEPS: usize = 20;
/// Longer than the latest watch event, a record's lifetime and the longest backoff together.
const CALM: Duration = Duration::from_secs(180);

struct Scenario {
    kubernetes: Kubernetes,
    rng: Rng,
    subsets: Vec<Value>,
    /// Whether the order or the caps may change, after which no one shape is the right one.
    reshapes: bool,
    /// The number of the newest ReplicaSet.
    newest: u64,
}

pub async fn run(seed: u64, guard: Guard) -> (Result<(), String>, Vec<String>) {
    let world = World::new(seed, guard);
    let mut rng = world.lock().rng.fork();
    let subsets = subsets(&mut rng);
    world.lock().apply_spread(&subsets, true);
    let processes = Processes::start(&world, rng.usize(1..=3));
    let kubernetes = Kubernetes { world: world.clone(), processes };
    let result =
        Scenario { kubernetes, reshapes: rng.u8(..4) == 0, rng, subsets, newest: 1 }.play().await;
    let mut world = world.lock();
    (world.violation.take().map_or(result, Err), std::mem::take(&mut world.trace))
}

pub fn subsets(rng: &mut Rng) -> Vec<Value> {
    let caps = match rng.u8(..6) {
        0 => vec![json!("50%"), json!("50%")],
        1 => vec![json!("34%"), json!("33%"), json!("33%")],
        2 => vec![
            json!(format!("{}%", rng.u8(..50))),
            json!(format!("{}%", rng.u8(..50))),
            Value::Null,
        ],
        3 => vec![json!(rng.u8(1..4)), json!(rng.u8(1..6))],
        _ => vec![json!(rng.u8(1..5)), json!(rng.u8(1..5)), Value::Null],
    };
    let subset = |(cap, node): (Value, &str)| {
        let term =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        json!({"name": node, "minReplicas": u8::from(rng.u8(..6) == 0), "maxReplicas": cap, "requiredNodeSelectorTerm": term})
    };
    caps.into_iter().zip(NODES).map(subset).collect()
}

impl Scenario {
    async fn play(mut self) -> Result<(), String> {
        let size = self.rng.u64(1..=MAX_SIZE);
        self.scale(self.newest, size);
        for _ in 0..STEPS {
            let longest = self.rng.choice([20, 200, 200, 2_000, 8_000]).unwrap();
            sleep(Duration::from_millis(self.rng.u64(..longest))).await;
            self.step();
        }

        let peak = {
            let mut world = self.kubernetes.world.lock();
            (world.faults, world.quota) = (false, None);
            world.log("calm");
            world.peak
        };
        self.kubernetes.processes.revive();
        self.scale(self.newest % 2 + 1, 0);
        // A scale-down amid faults is best effort, but every pod holds one of the first `peak` slots.
        self.scale(self.newest, peak);
        self.settle(peak).await?;
        let size = self.rng.u64(..=peak);
        self.scale(self.newest, size);
        self.settle(size).await
    }

    fn step(&mut self) {
        let (world, size) = (self.kubernetes.world.clone(), self.rng.u64(..=MAX_SIZE));
        let victim = self.rng.choice(world.lock().active().cloned().collect::<Vec<_>>());
        match (self.rng.u8(..20), victim) {
            (0..4, _) => self.scale(self.newest, size),
            (4..8, Some(pod)) => {
                let kubernetes = self.kubernetes.clone();
                tokio::spawn(async move { kubernetes.delete(pod).await });
            }
            (8..10, Some(pod)) => {
                world.lock().log(format!("{} failed", pod.id.name));
                world.lock().put_pod(Pod { phase: Phase::Finished, ..pod });
            }
            (10, Some(pod)) => {
                world.lock().log(format!("{} vanished", pod.id.name));
                world.lock().remove_pod(&pod.id.name);
            }
            (11..13, _) => self.kubernetes.processes.kill_one(),
            (13, _) => world.lock().quota = self.rng.bool().then_some(size as usize),
            // A rollout, or the rollback of one.
            (14, _) => {
                self.scale(self.newest, size / 2);
                self.newest = self.newest % 2 + 1;
                self.scale(self.newest, size);
            }
            (15, _) => self.edit(),
            // The ledger goes with the spread, so creates in flight would be beyond anyone's help.
            (16, _) if world.lock().in_flight == 0 => {
                world.lock().apply_spread(&self.subsets, true)
            }
            _ => self.kubernetes.processes.revive(),
        }
    }

    fn edit(&mut self) {
        let subset = self.rng.usize(..self.subsets.len());
        match self.rng.u8(..3) {
            0 if self.reshapes => self.subsets.swap(0, 1),
            1 if self.reshapes && self.subsets[subset]["maxReplicas"].is_u64() => {
                self.subsets[subset]["maxReplicas"] = json!(self.rng.u8(1..6));
            }
            // A rename is recognised by its position, so it does not mix with a new order.
            _ if self.reshapes => {}
            _ => self.subsets[subset]["name"] = json!(format!("s{}", self.rng.u32(..))),
        }
        self.kubernetes.world.lock().apply_spread(&self.subsets, false);
    }

    fn scale(&self, number: u64, wants: u64) {
        if number == self.newest {
            self.kubernetes.world.lock().put_deployment(wants);
        }
        self.kubernetes.scale(number, wants, number == self.newest);
    }

    async fn settle(&self, size: u64) -> Result<(), String> {
        sleep(CALM).await;
        let writes = self.kubernetes.world.lock().writes;
        sleep(CALM).await;
        let world = self.kubernetes.world.lock();
        let expect = |holds: bool, what: String| if holds { Ok(()) } else { Err(what) };
        expect(
            world.writes == writes,
            format!("{} writes after things had settled", world.writes - writes),
        )?;

        let spread = world.spread();
        let policy = spread.in_force().unwrap();
        let revision = self.newest.to_string();
        let pods: Vec<_> = world.active().filter(|pod| pod.revision() == revision).collect();
        expect(pods.len() as u64 == size, format!("{} pods instead of {size}", pods.len()))?;
        let on_node = |subset| {
            pods.iter().filter(|pod| pod.node == Some(node_of(policy, subset))).count() as u64
        };
        let shape: Vec<_> = (0..policy.subsets.len()).map(on_node).collect();
        let declared = policy.sequence.shape(size);
        expect(
            self.reshapes || shape == declared,
            format!("the shape is {shape:?} instead of {declared:?}"),
        )?;

        let entries =
            spread.status.versioned_subset_statuses.get(&revision).map_or(&[][..], Vec::as_slice);
        let counted: Vec<_> = entries
            .iter()
            .map(|entry| (entry.counted(), entry.creating_pods.len() + entry.deleting_pods.len()))
            .collect();
        let expected: Vec<_> = shape.iter().filter(|_| size > 0).map(|pods| (*pods, 0)).collect();
        expect(
            spread.is_counted() && counted == expected,
            format!("the ledger has {counted:?} for {shape:?}"),
        )
    }
}
