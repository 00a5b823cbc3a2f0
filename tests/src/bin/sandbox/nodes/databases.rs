//! Hooks that run commands in real servers.

use std::{collections::BTreeSet, ops::Range, process::Command};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{object, workload},
    sandbox::output,
};

use super::cluster::{Cluster, OURS, text};

const SYNC: &str = "ConfigSync";
const GRID: &str = "StatefulGrid";
/// It would end a shell's command, or a statement.
const AWKWARD: &str = r#"it's "so"; DROP TABLE t; -- $(id) \ "#;

/// They mostly wait, so they run side by side.
pub fn all(cluster: &Cluster) {
    std::thread::scope(|scope| {
        for run in [redis, postgresql, etcd, limits] {
            scope.spawn(move || {
                let ns = cluster.namespace();
                run(cluster, &ns);
                cluster.run(&format!("kubectl delete namespace {} --wait=false", ns.name));
            });
        }
    });
}

/// A server's two pods, and the example that configures them.
struct Configured<'a> {
    ns: &'a Namespace<'a>,
    app: &'a str,
    file: String,
    /// Reads a parameter of a pod back.
    read: fn(&Namespace<'_>, &str, &str) -> String,
}

impl<'a> Configured<'a> {
    fn start(
        cluster: &Cluster,
        ns: &'a Namespace<'a>,
        app: &'a str,
        read: fn(&Namespace<'_>, &str, &str) -> String,
    ) -> Self {
        cluster.run(&format!("kubectl -n {} apply -f examples/config-sync/{app}.yaml", ns.name));
        ns.await_ready(app, 2);
        let file = text(&ns.get("ConfigMap", app)["data"][format!("{app}.conf")]);
        let configured = Self { ns, app, file, read };
        configured.expect("Synced", "");
        configured
    }

    /// Makes the file the example's with one text replaced.
    fn edit(&self, old: &str, new: &str) {
        let data = json!({"data": {format!("{}.conf", self.app): self.file.replace(old, new)}});
        let before = self.ns.get(SYNC, self.app)["status"].take();
        self.ns.api.patch(&self.ns.path("ConfigMap", self.app), &data).unwrap();
        eventually_eq("a new status", true, || self.ns.get(SYNC, self.app)["status"] != before);
    }

    #[track_caller]
    fn expect(&self, reason: &str, message: &str) {
        eventually(&format!("{} to be {reason}", self.app), || {
            let status = self.ns.get(SYNC, self.app)["status"].take();
            let ready = &status["conditions"][0];
            (ready["reason"] == reason && text(&ready["message"]).contains(message))
                .then_some(())
                .ok_or(status.to_string())
        });
    }

    fn values(&self, key: &str) -> Vec<String> {
        self.ns
            .pods_of(self.app)
            .iter()
            .map(|pod| (self.read)(self.ns, &pod.id.name, key))
            .collect()
    }

    fn runs(&self) -> Vec<(String, u32)> {
        self.ns.pods_of(self.app).into_iter().map(|pod| (pod.uid, pod.restarts)).collect()
    }

    /// The canary takes the first of two settings and rejects the second. The other pod hears of neither.
    fn expect_halt(&self, (key, tried, kept): (&str, &str, &str), rejected: &str) {
        self.expect("HookFailed", &format!("for {rejected}: the exit code was"));
        self.expect("HookFailed", "1 more pod(s) are not called");
        assert_eq!(BTreeSet::from_iter(self.values(key)), [tried, kept].map(String::from).into());
    }
}

fn redis(cluster: &Cluster, ns: &Namespace<'_>) {
    let redis = Configured::start(cluster, ns, "redis", |ns, pod, key| {
        let printed = exec(ns, pod, &["redis-cli", "config", "get", key]).unwrap();
        printed.lines().nth(1).unwrap_or_default().into()
    });
    let runs = redis.runs();
    redis.edit("100mb", &format!("200mb\nmasteruser {AWKWARD:?}"));
    redis.expect("Synced", "");
    assert_eq!(
        [redis.values("maxmemory"), redis.values("masteruser")],
        [["209715200"; 2], [AWKWARD; 2]]
    );

    // No pod restarts into a file that has a setting which was rejected.
    redis.edit("100mb", "300mb\ntimeout never\ndatabases 4");
    redis.expect_halt(("maxmemory", "314572800", "209715200"), "timeout");
    assert_eq!(redis.runs(), runs);
    redis.edit("100mb", "300mb\ndatabases 4");
    redis.expect("Synced", "");
    assert_eq!(redis.values("databases"), ["4"; 2]);
}

fn postgresql(cluster: &Cluster, ns: &Namespace<'_>) {
    add_volumes(ns, "postgresql", 0..2);
    cluster.run(&format!(
        "kubectl -n {} create secret generic postgresql --from-literal=password=unused",
        ns.name
    ));
    let postgresql = Configured::start(cluster, ns, "postgresql", |ns, pod, key| {
        let printed = exec(ns, pod, &["psql", "-XAt", "-c", &format!("SHOW {key}")]).unwrap();
        printed.trim_end_matches('\n').into()
    });
    let runs = postgresql.runs();
    let quoted = AWKWARD.replace('\\', r"\\").replace('\'', "''");
    postgresql.edit("'%m [%p] '", &format!("'{quoted}'\nstatement_timeout = 5min"));
    postgresql.expect("Synced", "");
    assert_eq!(
        [postgresql.values("log_line_prefix"), postgresql.values("statement_timeout")],
        [[AWKWARD; 2], ["5min"; 2]]
    );

    for rejected in ["plenty", "4MB\nwrok_mem = 1MB", "4MB\nssl = on"] {
        postgresql.edit("4MB", rejected);
        postgresql
            .expect("HookFailed", "step 1: the exit code was 1; 1 more pod(s) are not called");
    }
    assert_eq!(postgresql.runs(), runs);
    // It starts from the proven file, and misses the removal of statement_timeout.
    ns.delete("Pod", "postgresql-1");
    eventually_eq("a new pod", 1, || {
        postgresql.runs().iter().filter(|run| !runs.contains(run)).count()
    });
    postgresql.edit("4MB", "8MB");
    postgresql.expect("Synced", "");
    assert_eq!(
        [postgresql.values("work_mem"), postgresql.values("statement_timeout")],
        [["8MB"; 2], ["0"; 2]]
    );
    assert_eq!(Vec::from_iter(postgresql.runs().iter().map(|(_, restarts)| *restarts)), [0, 0]);
}

fn etcd(cluster: &Cluster, ns: &Namespace<'_>) {
    add_volumes(ns, "etcd-main", 2..7);
    cluster.run(&format!("kubectl -n {} apply -f examples/grid/etcd.yaml", ns.name));
    let etcdctl = |args: &str| {
        exec(ns, "etcd-main-0", &Vec::from_iter(["etcdctl"].into_iter().chain(args.split(' '))))
    };
    let members = || Vec::from_iter(etcdctl("member list").unwrap().lines().map(String::from));
    let lead = |ordinal: usize| {
        let id = |line: &String| {
            line.contains(&format!(", etcd-main-{ordinal},"))
                .then(|| line.split(',').next().unwrap().to_owned())
        };
        let all = members();
        let urls =
            Vec::from_iter(all.iter().map(|line| line.split(", ").nth(4).unwrap())).join(",");
        eventually("the leader to move", || {
            etcdctl(&format!("--endpoints={urls} move-leader {}", all.iter().find_map(id).unwrap()))
        });
    };
    let expect_size = |size: usize| {
        let unit = json!(["Ready", size]);
        eventually_eq("the unit", unit, || {
            let unit = &ns.get(GRID, "etcd")["status"]["units"][0];
            json!([unit["phase"], unit["readyReplicas"]])
        });
        assert_eq!(members().len(), size);
    };
    let shrink = |size: usize| {
        let units = json!({"spec": {"units": [{"name": "main", "replicas": size}]}});
        ns.api.patch(&ns.path(GRID, "etcd"), &units).unwrap();
        expect_size(size);
    };
    expect_size(5);
    lead(1);
    let address = text(&ns.get("Pod", "etcd-main-0")["status"]["podIP"]);
    let written = std::thread::scope(|scope| {
        let (shrunk, mut written) = (scope.spawn(|| shrink(3)), 0);
        while !shrunk.is_finished() {
            // Any eight digits are base64.
            let put = json!({"key": format!("{written:08}"), "value": "YQ=="}).to_string();
            output(Command::new("curl").args([
                "-fsS",
                "-m",
                "10",
                "-d",
                &put,
                &format!("http://{address}:2379/v3/kv/put"),
            ]))
            .unwrap();
            written += 1;
        }
        written
    });
    let keys = || {
        let counted = etcdctl("get --from-key  --limit=1 --write-out=json").unwrap();
        serde_json::from_str::<Value>(&counted).unwrap()["count"].take()
    };
    assert_eq!(keys(), written);
    println!("  etcd took {written} writes while it shrank, and has them all");

    lead(2);
    shrink(2);
    assert_eq!(keys(), written);
}

/// Who may write a command, and what becomes of one that misbehaves.
fn limits(cluster: &Cluster, ns: &Namespace<'_>) {
    let kubectl = format!("kubectl -n {}", ns.name);
    let refusal = cluster.try_run(&format!(
        "{kubectl} create role author --verb '*' --resource configmaps,deployments,configsyncs
        {kubectl} create rolebinding author --role author --user author
        {kubectl} apply --as author --dry-run=server -f examples/config-sync/redis.yaml"
    ));
    assert!(
        refusal.clone().unwrap_err().contains("author may not create pods/exec in namespace"),
        "{refusal:?}"
    );

    ns.create(&workload("Deployment", 1));
    ns.create(&json!({"kind": "ConfigMap", "metadata": {"name": "web"}, "data": {"text": "confidential"}}));
    let hook = |container: &str, command: Value| json!({"steps": [{"exec": {"container": container, "command": command, "stdin": "${config.text}", "timeoutSeconds": 5}}]});
    ns.create(&object(SYNC, json!({"configMap": "web", "selector": {"matchLabels": {"app": "web"}}, "canary": {"pods": 0}, "hook": hook("main", json!(["cat"]))})));
    ns.expect_condition(SYNC, "Ready", "Synced", "");
    for (container, command, why) in [
        ("other", json!(["cat"]), "has no container other"),
        ("main", json!(["confidential"]), "the command did not start"),
        ("main", json!(["cat", "/confidential", "-"]), "the exit code was 1"),
        ("main", json!(["head", "-c", "3000000", "/dev/zero"]), "the output is larger than 1 MiB"),
        ("main", json!(["sleep", "60"]), "the command did not end within 5 s"),
    ] {
        ns.patch(SYNC, json!({"spec": {"hook": hook(container, command)}}));
        ns.expect_condition(SYNC, "Ready", "HookFailed", why);
    }
    let logs = cluster
        .run(&format!("kubectl -n {OURS} logs -l app.kubernetes.io/component=operator --tail=-1"));
    assert!(!json!([logs, ns.list("Event")]).to_string().contains("confidential"));
}

fn exec(ns: &Namespace<'_>, pod: &str, command: &[&str]) -> Result<String, String> {
    output(Command::new("kubectl").args(["-n", &ns.name, "exec", pod, "--"]).args(command))
}

/// One for each claim of a StatefulSet, from the folders that each node has.
fn add_volumes(ns: &Namespace<'_>, set: &str, folders: Range<usize>) {
    for (ordinal, folder) in folders.enumerate() {
        let claim = json!({"namespace": ns.name, "name": format!("data-{set}-{ordinal}")});
        let path = json!({"path": format!("/var/lib/volumes/{folder}")});
        let spec = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "claimRef": claim, "hostPath": path});
        ns.api
            .create(
                "/api/v1/persistentvolumes",
                &json!({"metadata": {"name": format!("{set}-{ordinal}")}, "spec": spec}),
            )
            .unwrap();
    }
}
