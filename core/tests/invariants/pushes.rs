//! A ConfigSync, and pods that a version can fail on or turn unready.

use std::collections::{BTreeMap, BTreeSet};

use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};
use spread_core::{
    config_sync::{Calls, Config, ConfigSyncStatus, Parameters},
    hook::Hook,
    objects::{Endpoint, Id, Pod},
};

use crate::{at, config};

/// How long a harmed pod takes to turn unready, which is how long its readiness probe takes to
/// fail.
const PROBE_SECONDS: i64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Good(u8),
    Fails(u8),
    Harms(u8),
}

#[derive(Clone, Debug)]
enum Step {
    Second,
    Edit(Change),
    /// The controller forgets which calls failed. Everything else is in the status and on the pods.
    RestartController,
    Evict(usize),
    /// A pod that was harmed is ready for a second.
    Flap(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let change = (0..3u8).prop_flat_map(|n| {
        prop_oneof![Just(Change::Good(n)), Just(Change::Fails(n)), Just(Change::Harms(n))]
    });
    prop_oneof![
        20 => Just(Step::Second),
        2 => change.prop_map(Step::Edit),
        1 => Just(Step::RestartController),
        1 => (0..30usize).prop_map(Step::Evict),
        2 => (0..2usize).prop_map(Step::Flap),
    ]
}

struct Server {
    pod: Endpoint,
    /// The change that the server runs with, and the second at which it took that change.
    runs: Option<(Change, i64)>,
}

struct World {
    now: i64,
    change: Change,
    servers: Vec<Server>,
    /// Whether the first pod fails every call.
    has_broken: bool,
    status: ConfigSyncStatus,
    calls: Calls,
    /// The pods that were well until they were sent the present change, and are still there.
    victims: BTreeSet<usize>,
}

fn server(name: usize, now: i64) -> Server {
    let pod = Pod {
        id: Id::new("ns", name.to_string()),
        uid: format!("{name}-{now}"),
        ready_since: Some(at(now)),
        ..Pod::default()
    };
    Server {
        pod: Endpoint {
            pod,
            has_started: true,
            probe_seconds: PROBE_SECONDS as u32,
            ..Endpoint::default()
        },
        runs: None,
    }
}

impl Server {
    fn mark(&mut self, key: &str, patch: &Value) {
        let part = |name: &str| {
            Parameters::from_iter(
                patch["metadata"][name][key].as_str().map(|text| (key.into(), text.into())),
            )
        };
        (self.pod.pod.labels, self.pod.annotations) = (part("labels").into(), part("annotations"));
    }

    fn probe(&mut self, now: i64) {
        let is_harmed =
            matches!(self.runs, Some((Change::Harms(_), since)) if now - since >= PROBE_SECONDS);
        if is_harmed && self.pod.is_ready() {
            (self.pod.pod.ready_since, self.pod.unready_since) = (None, Some(at(now)));
        } else if matches!(self.runs, Some((Change::Good(_), _))) {
            self.pod.pod.ready_since.get_or_insert(at(now));
        }
    }
}

impl World {
    fn take(&mut self, step: Step) {
        match step {
            Step::Second => drop(self.reconcile()),
            Step::Edit(change) if change != self.change => {
                (self.change, self.calls) = (change, Calls::default());
                self.victims.clear();
            }
            Step::Edit(_) => {}
            Step::RestartController => self.calls = Calls::default(),
            Step::Flap(i) => {
                let mut down = self.servers.iter_mut().filter(|server| !server.pod.is_ready());
                if let Some(server) = down.nth(i) {
                    server.pod.pod.ready_since = Some(at(self.now));
                    self.decide();
                }
            }
            Step::Evict(i) => {
                let i = i % self.servers.len();
                self.now += 1;
                self.servers[i] = server(i, self.now);
                self.victims.remove(&i);
            }
        }
    }

    /// Returns whether the ConfigSync is ready.
    fn reconcile(&mut self) -> bool {
        self.now += 1;
        self.servers.iter_mut().for_each(|server| server.probe(self.now));
        self.decide()
    }

    fn decide(&mut self) -> bool {
        let parameters =
            serde_json::from_value(json!({"key": format!("{:?}", self.change)})).unwrap();
        let config = Config::new("app", parameters, &[]).sent_by(&Hook::default());
        let pods: Vec<_> = self.servers.iter().map(|server| server.pod.clone()).collect();
        self.status.matched = pods.len() as i32;
        self.status.updated = pods.iter().filter(|pod| config.is_current(pod)).count() as i32;
        let wave = config.wave(&Vec::from_iter(&pods), &self.calls, &mut self.status, at(self.now));
        let is_ready = wave.ready(&self.status).holds;
        let is_in_effect = |server: &Server| {
            server.pod.is_ready() && server.runs.is_some_and(|(change, _)| change == self.change)
        };
        assert!(
            !is_ready
                || (self.servers.iter().all(is_in_effect)
                    && matches!(self.change, Change::Good(_)))
        );

        for pod in wave.pods {
            let i: usize = pod.id.name.parse().unwrap();
            let push = config.push(pod, &BTreeMap::new(), at(self.now), wave.is_change);
            let was_well =
                pod.is_ready() && !pod.annotations.values().any(|text| text.contains("tried"));
            self.victims.extend((was_well && !matches!(self.change, Change::Good(_))).then_some(i));
            if matches!(self.change, Change::Fails(_)) || (i == 0 && self.has_broken) {
                self.servers[i].mark(&config.mark, &push.before);
                self.calls.failed.insert(pod.uid.clone());
            } else {
                self.servers[i].mark(&config.mark, &push.after);
                self.servers[i].runs = Some((self.change, self.now));
                self.calls.failed.remove(&pod.uid);
            }
        }
        assert!(self.victims.len() <= 2, "{:?} has reached {:?}", self.change, self.victims);
        is_ready
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_bad_change_stops_early_and_a_good_one_reaches_every_pod(size in 1..30usize, has_broken: bool, steps in vec(step(), 0..120), last in 0..3u8) {
        let mut world = World {
            now: 0,
            change: Change::Good(0),
            servers: (0..size).map(|i| server(i, 0)).collect(),
            has_broken,
            status: ConfigSyncStatus::default(),
            calls: Calls::default(),
            victims: BTreeSet::new(),
        };
        steps.into_iter().chain([Step::Edit(Change::Good(last))]).for_each(|step| world.take(step));
        (0..60).for_each(|_| world.take(Step::Second));
        prop_assert_eq!(world.reconcile(), !has_broken);
        for server in &world.servers[usize::from(has_broken)..] {
            prop_assert!(server.pod.is_ready() && server.runs.is_some_and(|(change, _)| change == world.change));
        }
    }
}
