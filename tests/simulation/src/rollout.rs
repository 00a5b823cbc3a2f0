//! One rollout on pools that are nearly full, played with the spread and without it.

use std::{fmt, time::Duration};

use fastrand::Rng;
use serde_json::{Value, json};
use spread_core::{objects::Kind, spread::Layout};
use tokio::time::{sleep, timeout};

use crate::{
    app::{self, spec},
    deployment::{APP, Direction, Strategy},
    owners::Kubernetes,
    pools::{Pools, Release, schedule},
    processes::NODES,
    world::{Guard, World},
};

/// A rollout that has not ended by then never will.
const HORIZON: Duration = Duration::from_secs(3600);
const FORWARD: Direction = Direction { new: 2, old: 1 };
const BACK: Direction = Direction { new: 1, old: 2 };

pub struct Case {
    seed: u64,
    spec: Value,
    /// The spec that the old pods were placed by, and their shape.
    before: (Value, Vec<u64>),
    /// What an old pod takes, and a new one.
    cores: [u64; 2],
    strategy: Strategy,
    shape: Vec<u64>,
    /// By subset, beyond the shape.
    spare: Vec<u64>,
    start: Duration,
    stop: Duration,
    release: Release,
    rollback: Option<Duration>,
}

pub struct Outcome {
    /// `None` if it did not end.
    took: Option<Duration>,
    /// By subset.
    pods: Vec<u64>,
    violation: Option<String>,
    pub trace: Vec<String>,
}

fn parse(spec: &Value) -> Layout {
    Layout::new(serde_json::from_value(spec.clone()).unwrap()).unwrap()
}

impl Case {
    pub fn draw(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut subsets = app::subsets(&mut rng, 1);
        let (is_adaptive, has_fallbacks) = (rng.bool(), rng.u8(..3) == 0);
        if is_adaptive && has_fallbacks {
            for i in 0..subsets.len() {
                subsets[i]["fallback"] = json!([NODES[(i + 1) % subsets.len()]]);
            }
        }
        let mut spec = spec(&Kind::Deployment, APP, &subsets);
        if is_adaptive {
            let adaptive = json!({"rescheduleCriticalSeconds": rng.choice([2, 30])});
            spec["scheduleStrategy"] = json!({"type": "Adaptive", "adaptive": adaptive});
        }
        let layout = parse(&spec);
        let shape = layout.sequence.shape(rng.u64(1..=12));
        let size = shape.iter().sum::<u64>();
        let (surge, unavailable) = match rng.u8(..6) {
            0 | 1 => (size.div_ceil(4), size / 4),
            2 => (1, 0),
            3 => (0, 1),
            4 => (size, 0),
            _ => (rng.u64(1..=3), rng.u64(..=2)),
        };
        // Room in a subset that may never have a pod is none of the spread's.
        let spare =
            |i| rng.choice([0, 0, 1, 2, 20]).filter(|_| layout.sequence.slot(i, 1).is_some());
        let spare = (0..shape.len()).map(spare).map(Option::unwrap_or_default).collect();
        let release =
            rng.choice([Release::NeverReady, Release::TooLarge]).filter(|_| rng.u8(..5) == 0);
        let is_rolled_back = release.is_some() || rng.u8(..5) == 0;
        let (mut before, mut cores) = ((spec.clone(), shape.clone()), [1, 1]);
        match rng.u8(..8) {
            _ if is_rolled_back => {}
            0 => cores = [1, 2],
            1 => cores = [2, 1],
            2 | 3 => {
                let cap = &mut before.0["subsets"][0]["maxReplicas"];
                if let Some(count) = cap.as_u64() {
                    *cap = json!((count + rng.u64(..4) - 1).max(1));
                }
                let earlier = parse(&before.0).sequence.shape(size);
                before = if earlier.iter().sum::<u64>() == size {
                    (before.0, earlier)
                } else {
                    (spec.clone(), shape.clone())
                };
            }
            _ => {}
        }
        Self {
            seed,
            before,
            cores,
            spec,
            strategy: Strategy { size, surge, unavailable },
            shape,
            spare,
            start: Duration::from_millis(rng.choice([20, 1_000, 5_000, 60_000]).unwrap()),
            stop: Duration::from_millis(rng.choice([20, 2_000, 45_000]).unwrap()),
            release: release.unwrap_or(Release::Good),
            rollback: is_rolled_back.then(|| Duration::from_millis(rng.u64(..90_000))),
        }
    }

    /// With no guard, there is no spread.
    pub async fn play(&self, guard: Option<Guard>) -> Outcome {
        let shared = World::new(self.seed, guard.unwrap_or(Guard::Kept));
        {
            let mut world = shared.lock();
            let room = (0..self.shape.len()).map(|i| self.room(i));
            world.pools = Some(Pools {
                room: NODES.into_iter().map(String::from).zip(room).collect(),
                cores: [FORWARD.old, FORWARD.new]
                    .map(|set| set.to_string())
                    .into_iter()
                    .zip(self.cores)
                    .collect(),
                confined: Default::default(),
                releases: [(FORWARD.new.to_string(), self.release)].into(),
                start: self.start,
                stop: self.stop,
            });
            guard.inspect(|_| world.apply_spread(APP, &self.before.0));
        }
        let kubernetes = Kubernetes::start(
            &shared,
            2 * usize::from(guard.is_some()),
            usize::from(guard.is_some()),
        );
        kubernetes.scale(&Kind::Deployment, APP, self.strategy.size);
        tokio::spawn(schedule(shared.clone()));
        self.strategy.roll(&kubernetes, BACK).await;
        if guard.is_some() && self.before.0 != self.spec {
            shared.lock().apply_spread(APP, &self.spec);
        }
        sleep(Duration::from_secs(60)).await;

        shared.lock().promises.least_available = self.strategy.least_available();
        let mut direction = FORWARD;
        if let Some(after) = self.rollback {
            let _ = timeout(after, self.strategy.roll(&kubernetes, FORWARD)).await;
            // Amid a scale-down Kubernetes counts a pod that is about to go, spread or no spread.
            while shared.lock().stored.workloads[&Kind::ReplicaSet].values().any(|set| !set.settled)
            {
                sleep(Duration::from_millis(10)).await;
            }
            shared.lock().log("rollback");
            direction = BACK;
        }
        let started = tokio::time::Instant::now();
        let ended = timeout(HORIZON, self.strategy.roll(&kubernetes, direction)).await;
        let mut world = shared.lock();
        let on = |node: &&str| {
            world.active().filter(|pod| pod.node.as_deref() == Some(node)).count() as u64
        };
        Outcome {
            took: ended.ok().map(|()| started.elapsed()),
            pods: NODES[..self.shape.len()].iter().map(on).collect(),
            violation: world.promises.violation.take(),
            trace: std::mem::take(&mut world.trace),
        }
    }

    pub fn judge(&self, with: &Outcome, without: &Outcome) -> Result<(), String> {
        if let Some(violation) = with.violation.as_ref().or(without.violation.as_ref()) {
            return Err(violation.clone());
        }
        let (Some(usual), pods) = (without.took, &with.pods) else { return Ok(()) };
        if with.took.is_none() && !self.may_wait_for_room() {
            return Err(format!(
                "it hangs at {pods:?}, and takes {usual:.1?} without the spread: {self}"
            ));
        }
        let outside = pods.iter().zip(&self.shape).map(|(pods, share)| pods.saturating_sub(*share));
        if outside.sum::<u64>() > self.most_outside() {
            return Err(format!("it ends at {pods:?}: {self}"));
        }
        Ok(())
    }

    /// The cores of a subset's node, which holds the old shape and the new.
    fn room(&self, subset: usize) -> u64 {
        let [old, new] = self.cores;
        (self.before.1[subset] * old).max(self.shape[subset] * new)
            + self.spare[subset] * old.max(new)
    }

    /// Whether the last old pod can be left where there is no room, while all room is under a count.
    fn may_wait_for_room(&self) -> bool {
        let is_counted = |i: usize| self.spec["subsets"][i]["maxReplicas"].is_u64();
        self.strategy.unavailable == 0
            && self.is_hard_to_steer()
            && (0..self.spare.len()).all(|i| self.spare[i] == 0 || is_counted(i))
    }

    /// Whether its pods outrun the controller, or prove no room for those that follow.
    fn is_hard_to_steer(&self) -> bool {
        self.start < Duration::from_secs(1) || self.cores[1] > self.cores[0]
    }

    /// How many pods may end outside the shape, by `docs/guarantees.md`.
    fn most_outside(&self) -> u64 {
        let Strategy { surge, unavailable, .. } = self.strategy;
        let has_room =
            self.shape.iter().zip(&self.spare).any(|(pods, spare)| *pods > 0 && *spare > 0);
        // A workload that has no available pod does not sit out a grace period that outlasts its wait.
        let wait = self.spec["scheduleStrategy"]["adaptive"]["rescheduleCriticalSeconds"].as_u64();
        if self.strategy.least_available() == 0
            && wait.is_some_and(|wait| wait < self.stop.as_secs())
        {
            return self.strategy.size;
        }
        if unavailable > 0 || (has_room && !self.is_hard_to_steer()) { 0 } else { surge }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { spec, strategy, shape, spare, start, stop, release, rollback, .. } = self;
        for subset in spec["subsets"].as_array().unwrap() {
            write!(f, "{}..{} ", subset["minReplicas"], subset["maxReplicas"])?;
        }
        let patience = &spec["scheduleStrategy"]["adaptive"]["rescheduleCriticalSeconds"];
        write!(f, "patience {patience}, fallback {}, ", spec["subsets"][0]["fallback"])?;
        write!(f, "cores {:?}, from {:?} to ", self.cores, self.before.1)?;
        write!(f, "shape {shape:?}, spare {spare:?}, {strategy:?}, ")?;
        write!(f, "start {start:?}, stop {stop:?}, {release:?}, rollback {rollback:?}")
    }
}
