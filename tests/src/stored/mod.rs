//! One of each of our kinds in the middle of its work, for another release to take over.

mod moves;

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use serde_json::{Value, json};

use crate::{
    Namespace, Sandbox, eventually_eq,
    manifests::{object, subsets, with, workload},
    servers::{Servers, reply},
};

pub use self::moves::{Moves, POLICIES};

const PORT: u16 = 8080;

pub struct Stored<'a> {
    /// A spread of shares, a Rebalancer and a grid that each drain a pod, and a ConfigSync of which
    /// one pod is two versions behind.
    pub namespaces: [Namespace<'a>; 4],
    hooks: [Servers; 3],
    are_drains_over: Arc<AtomicBool>,
}

impl<'a> Stored<'a> {
    pub fn make(sandbox: &'a Sandbox) -> Self {
        let stored = Self::serve([
            Namespace::spreading(sandbox, "Deployment", "2..25% -", 8, "2/6"),
            Namespace::spreading(sandbox, "Deployment", "0 -", 2, "0/2"),
            Namespace::new(sandbox),
            Namespace::new(sandbox),
        ]);
        let [spread, rebalancer, grid, config] = &stored.namespaces;
        spread.expect_counted("2/6");

        let step = json!({"method": "POST", "path": "/drain", "expect": [{"matches": "empty"}]});
        let drain = json!({"port": PORT, "steps": [step]});
        rebalancer.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("1 -")}}));
        let spec = json!({"workloadSpread": "web", "strategy": "Evict", "minReadySeconds": 0, "drain": drain});
        rebalancer.create(&object("Rebalancer", spec));

        let pod = workload("StatefulSet", 0)["spec"]["template"].take();
        let sized = |replicas| json!({"units": [{"name": "a", "replicas": replicas}]});
        let spec = json!({"template": {"template": pod}, "drain": drain});
        grid.create(&object("StatefulGrid", with(spec, sized(2))));
        grid.expect("StatefulGrid", "/status/units/0/phase", json!("Ready"));
        grid.patch("StatefulGrid", json!({"spec": sized(1)}));

        let step = json!({"method": "PATCH", "path": "/config", "body": "${changes}"});
        let (hook, pods) = (json!({"port": PORT, "steps": [step]}), json!({"app": "web"}));
        let spec = json!({"configMap": "web", "selector": {"matchLabels": pods}, "canary": {"holdSeconds": 0}, "hook": hook});
        let data = json!({"data": {"a": "1", "b": "1", "c": "1"}});
        config.create(&workload("StatefulSet", 2));
        config.create(&with(object("ConfigMap", Value::Null), data));
        config.create(&object("ConfigSync", spec));
        config.expect("ConfigSync", "/status/updated", json!(2));
        config.set_ready("web-1", false);
        for data in [json!({"a": "2"}), json!({"b": null})] {
            let mut changed = config.patch("ConfigMap", json!({"data": data}));
            let version = changed["metadata"]["resourceVersion"].take();
            config.expect("ConfigSync", "/status/configMapVersion", version);
            config.expect("ConfigSync", "/status/updated", json!(1));
        }
        stored.await_drain_calls();
        stored
    }

    /// Answers the hooks of what is stored in these namespaces. No drain ends before `finish`.
    pub fn serve(namespaces: [Namespace<'a>; 4]) -> Self {
        let are_drains_over = Arc::new(AtomicBool::new(false));
        let hooks = [1, 2, 3].map(|i| {
            let is_over = are_drains_over.clone();
            Servers::start(&namespaces[i], PORT, move |_| {
                reply(200, if is_over.load(Ordering::Relaxed) { "empty" } else { "busy" })
            })
        });
        Self { namespaces, hooks, are_drains_over }
    }

    /// The UIDs of all pods, and each drain's pod and start.
    pub fn identity(&self) -> (BTreeSet<String>, [Value; 2]) {
        let [_, rebalancer, grid, _] = &self.namespaces;
        let drains = [
            rebalancer.get("Rebalancer", "web")["status"]["drain"].take(),
            grid.get("StatefulGrid", "web")["status"]["units"][0]["drain"].take(),
        ];
        assert!(drains.iter().all(|drain| drain["phase"] == "Draining"), "{drains:?}");
        (
            self.namespaces.iter().flat_map(Namespace::uids).collect(),
            drains.map(|drain| json!([drain["uid"], drain["startedAt"]])),
        )
    }

    /// Waits until the running controller has called both drain hooks.
    pub fn await_drain_calls(&self) {
        self.hooks[..2].iter().for_each(|hook| drop(hook.await_calls("/drain", 1)));
    }

    /// Has the running release carry each piece of work to its end.
    pub fn finish(&self) {
        self.finish_by_sending(json!({"a": "2", "b": null}));
    }

    /// The same, where the ConfigSync's pod that is behind must be sent these changes.
    pub fn finish_by_sending(&self, changes: Value) {
        let ([spread, rebalancer, grid, config], [moved, shrunk, pushed]) =
            (&self.namespaces, &self.hooks);
        let pushes = pushed.calls("").len();
        self.are_drains_over.store(true, Ordering::Relaxed);
        config.set_ready("web-1", true);

        // The first goes by the stored deletion costs, and the second by the stored marks.
        for (size, shape) in [(4, "2/2"), (12, "3/9")] {
            spread.scale("Deployment", size);
            spread.expect_shape(shape);
            spread.expect_counted(shape);
        }

        rebalancer.expect("Rebalancer", "/status/moved", json!(1));
        rebalancer.expect_shape("1/1");
        grid.expect("StatefulGrid", "/status/units/0/phase", json!("Ready"));
        for hook in [moved, shrunk] {
            let drained: BTreeSet<_> = hook.calls("").into_iter().map(|call| call.pod).collect();
            eventually_eq("the pods that went", Vec::from_iter(drained), || hook.record().gone);
        }

        config.expect("ConfigSync", "/status/updated", json!(2));
        let sent = pushed.calls("").into_iter().skip(pushes).map(|call| (call.json(), call.pod));
        assert_eq!(Vec::from_iter(sent), [(changes, "web-1".into())]);
    }
}
