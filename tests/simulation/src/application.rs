//! The application in the pods, which hooks call.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use http::Method;
use serde_json::Value;
use spread_controller::{Network, Peer, Reply};
use spread_core::{
    hook::Request,
    objects::{Kind, Pod},
    timers::REQUEST_TIMEOUT,
};
use tokio::time::{Instant, sleep};

use crate::{
    api::Call,
    etcd::PODS,
    world::{Guard, Shared, World},
};

/// The pods, as their application knows them.
#[derive(Default)]
pub struct Application {
    /// The UIDs of those whose present process has given up its work.
    pub emptied: BTreeSet<String>,
    /// The names under which a drain is remembered on disk, until its undo.
    pub marked: BTreeSet<String>,
    /// The UIDs of those whose process started anew, and when.
    pub restarted: Vec<(String, Instant)>,
    pub is_failing: bool,
    /// Whether its disruption budget refuses every eviction.
    pub is_budget_spent: bool,
    /// Whether its pods may go without a call.
    pub has_no_hook: bool,
    /// Whether several may be drained at once.
    pub is_parallel: bool,
    /// By pod UID, the settings that its present process has.
    pub settings: BTreeMap<String, Value>,
}

/// The way from a controller to the pods. A call's path is `/WORK/POD`.
pub struct Pods(pub Shared);

impl Network for Pods {
    fn call<'a>(&'a self, _: &'a Peer, request: &'a Request) -> BoxFuture<'a, Reply> {
        async move {
            let (work, name) = request.path.path()[1..].split_once('/').unwrap();
            let delay = self.0.lock().delay(4_000);
            let callee = self.0.lock().stored.pods.get(name).cloned();
            sleep(delay).await;
            let mut world = self.0.lock();
            let pod = callee.and_then(|pod| world.latest(&pod)).ok_or("cannot connect")?;
            world.take_call(pod, work, request.body.as_ref().map_or("", |(_, body)| body))
        }
        .boxed()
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

    pub fn check_none_drained(&self) -> Result<(), String> {
        self.drained().next().map_or(Ok(()), |pod| Err(format!("{} stays drained", pod.id.name)))
    }

    /// Restarts a pod's container, which takes work again and forgets what it was sent.
    pub fn restart(&mut self, pod: Pod) {
        self.log(format!("{} restarted", pod.uid));
        self.application().emptied.remove(&pod.uid);
        self.application().settings.remove(&pod.uid);
        self.application().restarted.push((pod.uid.clone(), Instant::now()));
        self.put_pod(Pod { restarts: pod.restarts + 1, ..pod });
    }

    fn take_call(&mut self, pod: Pod, work: &str, body: &str) -> Reply {
        if self.application().is_failing {
            return Ok((if self.guard == Guard::UnreadAnswers { 200 } else { 503 }, String::new()));
        }
        self.log(format!("{work} {} ({}) {body}", pod.id.name, pod.uid));
        let Application { emptied, marked, settings, .. } = self.application();
        match work {
            "drain" => {
                emptied.insert(pod.uid);
                marked.insert(pod.id.name);
            }
            "undo" => {
                emptied.remove(&pod.uid);
                marked.remove(&pod.id.name);
            }
            _ => json_patch::merge(settings.entry(pod.uid).or_default(), &body.parse().unwrap()),
        }
        if self.drained().count() > 1 && !self.application().is_parallel {
            self.violate("two pods are drained at once".into());
        }
        if self.fault(5) { Err("the reply broke off".into()) } else { Ok((200, String::new())) }
    }

    /// Checks that the pods which a request would remove are drained. A request may arrive long after
    /// its sender has changed its mind, so it is judged when it is sent.
    pub fn check_removals(&mut self, call: &Call) {
        if self.application.is_none() || call.method == Method::GET || call.is_dry() {
            return;
        }
        let preconditions = &call.body.get("deleteOptions").unwrap_or(&call.body)["preconditions"];
        if call.plural == PODS && preconditions["resourceVersion"].is_null() {
            self.check_emptied(|pod| preconditions["uid"] == pod.uid && pod.replaces().is_none());
        }
        if call.plural == "statefulsets"
            && let Some(set) = self.workload(&Kind::StatefulSet, &call.name).cloned()
        {
            let is_deletion = call.method == Method::DELETE;
            let size = call.body["spec"]["replicas"].as_u64().or(is_deletion.then_some(0));
            for ordinal in size.unwrap_or(set.size)..set.size {
                self.check_emptied(|pod| pod.id.name == format!("{}-{ordinal}", call.name));
            }
        }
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
