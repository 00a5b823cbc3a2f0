//! What a Rebalancer asks of the cluster, and the application that its hook calls.

use std::{collections::BTreeSet, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use spread_controller::{Peer, Resources, Write};
use spread_core::{
    event::Event,
    hook::Request,
    objects::{Kind, Object, Pod, Version, Workload},
    timers::REQUEST_TIMEOUT,
};
use spread_shared::cluster::{self, Error, Query};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    owners::app_name,
    port::Port,
    world::{Guard, World},
};

/// The pods, as their application knows them.
#[derive(Default)]
pub struct Application {
    /// The UIDs of those whose present process has given up its work.
    pub emptied: BTreeSet<String>,
    /// The names under which a drain is remembered on disk, until its undo.
    pub marked: BTreeSet<String>,
    /// The UIDs of those whose container restarted, and when.
    pub restarted: Vec<(String, Instant)>,
    pub is_failing: bool,
    /// Whether its disruption budget refuses every eviction.
    pub is_budget_spent: bool,
    /// Whether its pods may go without a call.
    pub has_no_hook: bool,
    /// Whether several may be drained at once.
    pub is_parallel: bool,
}

fn manifest(pod: &Pod) -> Value {
    let ready = json!({"type": "Ready", "status": if pod.ready_since.is_some() { "True" } else { "False" }});
    let deleted = pod.terminating.then_some(pod.created);
    let metadata = json!({"namespace": "ns", "name": pod.id.name, "uid": pod.uid, "deletionTimestamp": deleted,
        "resourceVersion": pod.version.to_string()});
    let containers = json!([{"restartCount": pod.restarts}]);
    let status = json!({"phase": "Running", "podIP": "192.0.2.1", "conditions": [ready], "containerStatuses": containers});
    json!({"metadata": metadata, "status": status})
}

pub fn workload_manifest(workload: &Workload) -> Value {
    let Workload { id, uid, version, generation, size, settled, .. } = workload;
    let metadata = json!({"namespace": "ns", "name": id.name, "uid": uid, "resourceVersion": version.to_string(), "generation": generation});
    let observed = generation - i64::from(!settled);
    let container =
        json!({"name": "main", "image": "app", "resources": {"requests": {"cpu": "1"}}});
    let mut spec = json!({"replicas": size, "template": {"spec": {"containers": [container]}}});
    if !workload.revision.is_empty() {
        let labels = json!({"app": app_name(workload), "pod-template-hash": workload.revision});
        spec["template"]["metadata"] = json!({"labels": labels});
    }
    let failure = json!({"type": "ReplicaFailure", "status": "True", "message": "refused"});
    let conditions = Vec::from_iter(workload.failing.then_some(failure));
    json!({"metadata": metadata, "spec": spec, "status": {"observedGeneration": observed, "conditions": conditions}})
}

impl Resources for Port {
    fn follow<T: Object>(&self, _: &Query) -> BoxStream<'static, cluster::Event<T>> {
        use cluster::Event::*;
        let typed = |event| match event {
            Applied(object) => Applied(serde_json::from_value(object).unwrap()),
            Deleted(object) => Deleted(serde_json::from_value(object).unwrap()),
            ListStarted => ListStarted,
            ListEnded => ListEnded,
        };
        Port::follow(self, |world| &mut world.stored.rebalancers).map(typed).boxed()
    }

    async fn get<T: DeserializeOwned>(&self, query: &Query) -> Result<Option<T>, Error> {
        assert_eq!(query.resource.kind, "Pod");
        let name = query.id.name.clone();
        let found = self.request(move |world| Ok(world.stored.pods.rows.get(&name).map(manifest)));
        Ok(found.await?.map(|pod| serde_json::from_value(pod).unwrap()))
    }

    async fn list<T: DeserializeOwned + Send>(&self, query: &Query) -> Result<Vec<T>, Error> {
        assert_eq!(query.resource.kind, "HorizontalPodAutoscaler");
        self.request(|_| Ok(())).await.map(|()| Vec::new())
    }

    async fn write(&self, query: &Query, write: Write) -> Result<Value, Error> {
        let name = query.id.name.clone();
        // A request may arrive long after its sender has changed its mind, so it is judged now.
        match &write {
            Write::Evict { uid, dry_run: false, .. } | Write::Delete(Some(uid)) => {
                self.world.lock().check_emptied(|pod| pod.uid == *uid && pod.replaces().is_none())
            }
            Write::Scale(size, _) => {
                self.world.lock().check_emptied(|pod| pod.id.name == format!("{name}-{size}"))
            }
            Write::Create(pod) => {
                let api = self.change(|world| Ok(world.api.clone().unwrap())).await?;
                let created =
                    timeout(self.patience, tokio::spawn(api.create_replacement(pod.clone())));
                return created.await.map_err(|_| Error::Unavailable("timed out".into()))?.unwrap();
            }
            _ => {}
        }
        self.change(move |world| world.write(&name, write)).await
    }

    async fn call(&self, _: &Peer, request: &Request) -> Result<(u16, String), String> {
        if self.term.as_ref().is_some_and(|term| !term.is_running()) {
            return Err("no longer the leader".into());
        }
        let (work, name) = request.path.path()[1..].split_once('/').unwrap();
        let delay = self.world.lock().delay(4_000);
        let callee = self.world.lock().stored.pods.rows.get(name).cloned();
        sleep(delay).await;
        let mut world = self.world.lock();
        let Some(pod) = callee.and_then(|pod| world.latest(&pod)) else {
            return Err("cannot connect".into());
        };
        if world.application().is_failing {
            return Ok((
                if world.guard == Guard::UnreadAnswers { 200 } else { 503 },
                String::new(),
            ));
        }
        world.log(format!("{work} {name} ({})", pod.uid));
        let Application { emptied, marked, .. } = world.application();
        if work == "drain" {
            emptied.insert(pod.uid);
            marked.insert(name.into());
        } else {
            emptied.remove(&pod.uid);
            marked.remove(name);
        }
        if world.drained().count() > 1 && !world.application().is_parallel {
            world.violate("two pods are drained at once".into());
        }
        if world.fault(5) { Err("the reply broke off".into()) } else { Ok((200, String::new())) }
    }

    fn record(&self, _: &Query, _: &str, event: Event) {
        self.world.lock().log(format!("event {}: {}", event.reason, event.message));
    }
}

impl World {
    pub fn application(&mut self) -> &mut Application {
        self.application.as_mut().unwrap()
    }

    /// The active pods that take no work.
    pub fn drained(&self) -> impl Iterator<Item = &Pod> {
        self.active().filter(|pod| self.application.as_ref().unwrap().marked.contains(&pod.id.name))
    }

    /// Stores a change to the Rebalancer, or removes one that is deleted and has no finalizer.
    pub fn put_rebalancer(&mut self, mut object: Value) -> Value {
        let (version, metadata) = (self.next_version(), &mut object["metadata"]);
        metadata["resourceVersion"] = json!(version.to_string());
        if metadata["deletionTimestamp"].is_string() && metadata["finalizers"][0].is_null() {
            self.stored.rebalancers.remove("mover", version, object.clone());
        } else {
            self.stored.rebalancers.put("mover", version, object.clone());
        }
        object
    }

    fn write(&mut self, name: &str, write: Write) -> Result<Value, Error> {
        match write {
            Write::Evict { .. } if self.application().is_budget_spent => {
                return Err(Error::Unavailable("429 the budget is spent".into()));
            }
            Write::Evict { dry_run: true, .. } => {}
            Write::Evict { uid, .. } | Write::Delete(Some(uid)) => {
                let pod = self.pods().find(|pod| pod.uid == uid).cloned().ok_or(Error::NotFound)?;
                self.log(format!("the controller removed {name} ({uid})"));
                self.remove_pod(&pod);
                self.check_availability();
            }
            Write::Scale(size, version) => {
                let set = self.workload(&Kind::StatefulSet, name).unwrap().clone();
                if set.version != version {
                    return Err(Error::Conflict);
                }
                self.log(format!("the controller scaled {name} to {size}"));
                let generation = set.generation + 1;
                let scaled = Workload { size, wants: size, generation, settled: false, ..set };
                self.put_workload(&Kind::StatefulSet, scaled);
            }
            Write::Status(status, version) => {
                let mut object = self.rebalancer(version)?;
                self.log(format!(
                    "status {} {} {} {}",
                    status["drain"],
                    status["surge"]["moves"],
                    status["evacuations"],
                    status["conditions"][0]["reason"]
                ));
                object["status"] = status;
                return Ok(self.put_rebalancer(object));
            }
            Write::Patch(patch) => {
                let mut object = self.rebalancer(patch.version())?;
                json_patch::merge(&mut object, &patch);
                return Ok(self.put_rebalancer(object));
            }
            other => panic!("the simulation has no {other:?}"),
        }
        Ok(Value::Null)
    }

    fn rebalancer(&self, version: Version) -> Result<Value, Error> {
        let object = self.stored.rebalancers.rows.get("mover").ok_or(Error::NotFound)?;
        if object.version() == version { Ok(object.clone()) } else { Err(Error::Conflict) }
    }

    /// Of the pod that the controller sets out to remove. It cannot know of a restart that came
    /// after its last read of the pod.
    pub fn check_emptied(&mut self, is_removed: impl Fn(&Pod) -> bool) {
        let Some(pod) = self.active().find(|pod| is_removed(pod)).cloned() else { return };
        let Application { emptied, restarted, has_no_hook, .. } = self.application();
        let unseen = REQUEST_TIMEOUT + Duration::from_millis(100);
        let is_excused = restarted.iter().any(|(uid, at)| *uid == pod.uid && at.elapsed() < unseen);
        if !emptied.contains(&pod.uid) && !is_excused && !*has_no_hook {
            self.violate(format!("{} ({}) goes undrained", pod.id.name, pod.uid));
        }
    }
}
