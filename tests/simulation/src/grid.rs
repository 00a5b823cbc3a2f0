//! A StatefulGrid with a hook, which is resized and updated through spells of faults.
//!
//! No member goes undrained. Once the faults end, every unit has its size and the newest template,
//! and no member is left drained.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use spread_core::api::marks;
use tokio::time::sleep;

use crate::{
    Run,
    application::Application,
    drain::{hook, kubelet, until},
    manifests::{own, pod_spec},
    members,
    owners::Kubernetes,
    world::{Guard, World},
};

const STEPS: usize = 30;
const GRIDS: &str = "statefulgrids";

struct Case {
    kubernetes: Kubernetes,
    rng: Rng,
    /// The sizes of the units `a` and `b`. The second may be left out of the grid.
    sizes: [Option<u64>; 2],
    image: u8,
}

pub async fn run(seed: u64, guard: Guard) -> Run {
    let world = World::new(seed, guard);
    world.lock().enabled = "stateful-grid";
    world.lock().application = Some(Application { is_parallel: true, ..Application::default() });
    let mut rng = world.lock().rng.fork();
    let kubernetes = Kubernetes::start(&world, 0, rng.usize(1..=2));
    tokio::spawn(kubelet(world.clone()));
    tokio::spawn(members::control(world.clone()));
    let sizes = [Some(rng.u64(2..=4)), Some(rng.u64(1..=3))];
    let result = Case { kubernetes, rng, sizes, image: 0 }.play().await;
    world.lock().conclude(result)
}

impl Case {
    async fn play(mut self) -> Result<(), String> {
        let world = self.kubernetes.world.clone();
        self.apply();
        until(&world, "the units do not start", |world| self.is_done(world)).await?;
        world.lock().faults = true;
        for _ in 0..STEPS {
            let longest = self.rng.choice([100, 500, 2_000, 2_000, 20_000]).unwrap();
            sleep(Duration::from_millis(self.rng.u64(..longest))).await;
            self.disturb();
        }
        self.kubernetes.calm().await;
        until(&world, "the grid does not settle", |world| self.is_done(world)).await?;
        world.lock().check_none_drained()
    }

    fn apply(&self) {
        let units = ["a", "b"].into_iter().zip(self.sizes);
        let units = units.filter_map(|(name, size)| Some(json!({"name": name, "replicas": size?})));
        let mut pod = json!({"metadata": {"labels": {"app": "db"}}, "spec": pod_spec()});
        pod["spec"]["containers"][0]["image"] = json!(format!("db:{}", self.image));
        let template = json!({"podManagementPolicy": "Parallel", "template": pod});
        let spec = json!({"units": Vec::from_iter(units), "template": template, "drain": hook()});
        let mut world = self.kubernetes.world.lock();
        world.log(format!("the grid has the sizes {:?} and the image {}", self.sizes, self.image));
        world.apply(GRIDS, own("StatefulGrid", "db", spec));
    }

    fn disturb(&mut self) {
        match self.rng.u8(..12) {
            0 => self.sizes[0] = Some(self.rng.u64(2..=4)),
            1 => self.sizes[1] = self.rng.choice([None, Some(1), Some(2), Some(3)]).unwrap(),
            2 => self.image = self.rng.u8(..3),
            _ => return self.kubernetes.disturb_hooks(&mut self.rng),
        }
        self.apply();
    }

    fn is_done(&self, world: &World) -> bool {
        let is_whole = |(unit, size): (&str, Option<u64>)| {
            let pods =
                Vec::from_iter(world.pods().filter(|pod| pod.labels.to_map()[marks::UNIT] == unit));
            let Some(set) = world.stored.get("statefulsets", &format!("db-{unit}")) else {
                return size.is_none() && pods.is_empty();
            };
            let image = &set["spec"]["template"]["spec"]["containers"][0]["image"];
            Some(pods.len() as u64) == size
                && *image == format!("db:{}", self.image)
                && pods.iter().all(|pod| pod.is_ready() && members::is_updated(set, pod))
        };
        let grid = world.stored.get(GRIDS, "db").unwrap();
        ["a", "b"].into_iter().zip(self.sizes).all(is_whole)
            && is_ready(grid)
            && grid["metadata"]["finalizers"][0].is_null()
    }
}

/// Whether an object of one of our own kinds is Ready under its present spec.
pub fn is_ready(object: &Value) -> bool {
    let status = &object["status"];
    status["observedGeneration"] == object["metadata"]["generation"]
        && status["conditions"][0]["status"] == "True"
}
