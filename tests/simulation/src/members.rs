//! The StatefulSet controller for a grid's units, which leaves the updating of pods to the grid.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::{
    objects::{Kind, Labels, Owner, Phase, Pod, Target},
    spread::stable_hash,
};
use tokio::time::{Instant, sleep};

use crate::{
    etcd::name_of,
    manifests,
    world::{Shared, World, id},
};

const REVISION: &str = "controller-revision-hash";

pub async fn control(shared: Shared) {
    let changed = shared.lock().changed.clone();
    loop {
        let woken = changed.notified();
        let lag = shared.lock().delay(3_000);
        sleep(lag).await;
        {
            let mut world = shared.lock();
            let sets = Vec::from_iter(world.stored.all("statefulsets").cloned());
            let is_wanted = |pod: &Pod| sets.iter().any(|set| wants(&set.manifest, pod));
            for pod in Vec::from_iter(world.pods().filter(|pod| !is_wanted(pod)).cloned()) {
                world.log(format!("its StatefulSet removed {} ({})", pod.id.name, pod.uid));
                world.remove_pod(&pod);
            }
            sets.iter().for_each(|set| sync(&mut world, &set.manifest));
        }
        woken.await;
    }
}

/// Whether a pod is of its StatefulSet's present template.
pub fn is_updated(set: &Value, pod: &Pod) -> bool {
    pod.labels.to_map()[REVISION] == revision(set)
}

fn revision(set: &Value) -> String {
    format!("{:x}", stable_hash(&set["spec"]["template"].to_string()))
}

fn wants(set: &Value, pod: &Pod) -> bool {
    pod.is_owned_by(set["metadata"]["uid"].as_str().unwrap())
        && pod.ordinal() < set["spec"]["replicas"].as_u64()
}

fn sync(world: &mut World, set: &Value) {
    for ordinal in 0..set["spec"]["replicas"].as_u64().unwrap() {
        let name = format!("{}-{ordinal}", name_of(set));
        if !world.stored.pods.contains_key(&name) {
            create(world, set, &name);
        }
    }
    let own = || world.pods().filter(|pod| wants(set, pod));
    let ready = own().filter(|pod| pod.is_ready()).count();
    let status = json!({
        "observedGeneration": set["metadata"]["generation"],
        "replicas": own().count(),
        "readyReplicas": ready,
        "availableReplicas": ready,
        "updatedReplicas": own().filter(|pod| is_updated(set, pod)).count(),
        "updateRevision": revision(set),
    });
    if set["status"] != status {
        world.put("statefulsets", manifests::with(set.clone(), json!({"status": status})));
    }
}

fn create(world: &mut World, set: &Value, name: &str) {
    let mut labels = Labels::deserialize(&set["spec"]["template"]["metadata"]["labels"]).unwrap();
    labels.insert(REVISION.into(), revision(set));
    let target = Target { kind: Kind::StatefulSet, name: name_of(set).into() };
    let owner = Owner { target, uid: set["metadata"]["uid"].as_str().unwrap().into() };
    let pod = Pod {
        id: id(name),
        uid: world.uid(),
        owner: Some(Arc::new(owner)),
        labels: labels.into(),
        node: Some("n0".into()),
        phase: Phase::Running,
        created: world.now(),
        ..Pod::default()
    };
    world.log(format!("pod {name} ({})", pod.uid));
    world.application().restarted.push((pod.uid.clone(), Instant::now()));
    world.put_pod_as(manifests::new_pod(&pod), &pod);
}
