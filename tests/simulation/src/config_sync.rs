//! A ConfigSync whose ConfigMap is edited through spells of faults, while pods come, go and restart.
//!
//! Once the faults end, it must get Ready, and every pod must then have exactly the newest settings.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use spread_core::objects::Kind;
use tokio::time::sleep;

use crate::{
    Run,
    drain::{kubelet, until},
    grid::is_ready,
    manifests::own,
    owners::Kubernetes,
    world::{Guard, World},
};

const STEPS: usize = 30;

struct Case {
    kubernetes: Kubernetes,
    rng: Rng,
    size: u64,
    settings: Value,
}

pub async fn run(seed: u64, guard: Guard) -> Run {
    let world = World::new(seed, guard);
    world.lock().enabled = "config-sync";
    world.lock().application = Some(Default::default());
    let mut rng = world.lock().rng.fork();
    let kubernetes = Kubernetes::start(&world, 0, rng.usize(1..=2));
    tokio::spawn(kubelet(world.clone()));
    let size = rng.u64(1..=6);
    let result = Case { kubernetes, rng, size, settings: json!({"a": "0"}) }.play().await;
    world.lock().conclude(result)
}

impl Case {
    async fn play(mut self) -> Result<(), String> {
        let world = self.kubernetes.world.clone();
        self.kubernetes.scale(&Kind::StatefulSet, "web", self.size);
        self.apply();
        let step =
            json!({"method": "PATCH", "path": "/configure/${pod.name}", "body": "${changes}"});
        let spec = json!({
            "configMap": "web",
            "selector": {"matchLabels": {"app": "web"}},
            "canary": {"pods": self.rng.u8(..3), "holdSeconds": self.rng.u8(1..20)},
            "hook": {"port": 8080, "steps": [step]},
        });
        world.lock().apply("configsyncs", own("ConfigSync", "web", spec));
        self.await_synced().await?;
        world.lock().faults = true;
        for _ in 0..STEPS {
            let longest = self.rng.choice([100, 500, 2_000, 2_000, 20_000]).unwrap();
            sleep(Duration::from_millis(self.rng.u64(..longest))).await;
            self.disturb();
        }
        self.kubernetes.calm().await;
        // A canary that restarted halts its version, until a user writes another.
        self.settings["last"] = json!("true");
        self.apply();
        self.await_synced().await
    }

    fn apply(&self) {
        let mut world = self.kubernetes.world.lock();
        world.log(format!("the settings are {}", self.settings));
        world.apply("configmaps", json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "web"}, "data": self.settings}));
    }

    fn disturb(&mut self) {
        let key = self.rng.choice(["b", "c", "d"]).unwrap();
        match self.rng.u8(..12) {
            0..3 => self.settings[key] = json!(self.rng.u8(..3).to_string()),
            3 => drop(self.settings.as_object_mut().unwrap().remove(key)),
            4 => {
                self.size = self.rng.u64(1..=6);
                return self.kubernetes.scale(&Kind::StatefulSet, "web", self.size);
            }
            _ => return self.kubernetes.disturb_hooks(&mut self.rng),
        }
        self.apply();
    }

    async fn await_synced(&self) -> Result<(), String> {
        let is_synced = |world: &World| {
            let [sync, source] =
                ["configsyncs", "configmaps"].map(|all| world.stored.get(all, "web").unwrap());
            is_ready(sync)
                && sync["status"]["configMapVersion"] == source["metadata"]["resourceVersion"]
                && sync["status"]["updated"] == self.size
                && world.active().count() as u64 == self.size
        };
        until(&self.kubernetes.world, "the pods are not synced", is_synced).await?;
        let world = self.kubernetes.world.lock();
        let settings = &world.application.as_ref().unwrap().settings;
        match world.active().find(|pod| settings.get(&pod.uid) != Some(&self.settings)) {
            Some(pod) => {
                Err(format!("{} has other settings: {:?}", pod.uid, settings.get(&pod.uid)))
            }
            None => Ok(()),
        }
    }
}
