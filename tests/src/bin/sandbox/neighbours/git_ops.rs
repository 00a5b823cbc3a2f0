//! The real Argo CD, which syncs from a Git repository in a folder.

use std::{fs, path::PathBuf, process::Command};

use serde_json::{Value, json};
use spread_tests::{
    eventually, eventually_eq,
    manifests::with,
    repository,
    sandbox::{Api, Cluster, Process, free_port, output, tools},
};

const APPLICATIONS: &str = "/apis/argoproj.io/v1alpha1/namespaces/argocd/applications";

pub struct ArgoCd {
    api: Api,
    pub repository: PathBuf,
    processes: [Process; 3],
}

impl ArgoCd {
    /// `argocd` and `redis-server` must be on the path.
    pub fn start(cluster: &Cluster) -> Self {
        configure(cluster);
        let folder = cluster.processes.folder();
        let (redis, server) = (free_port().to_string(), free_port());
        let component = |name: &str, flags: String| {
            let mut command = Command::new("argocd");
            command.args(flags.split(' ')).arg(format!("--redis=127.0.0.1:{redis}"));
            command.arg(format!("--metrics-port={}", free_port()));
            command.env("ARGOCD_BINARY_NAME", name).env("KUBECONFIG", &cluster.kubeconfig);
            command.env("ARGOCD_FAKE_IN_CLUSTER", "true").env("ARGOCD_GPG_ENABLED", "false");
            command
                .env("ARGOCD_PLUGINSOCKFILEPATH", folder)
                .env("TMPDIR", folder)
                .env("HOME", folder);
            command
                .env("PATH", format!("{}:{}", tools().display(), std::env::var("PATH").unwrap()));
            cluster.processes.spawn(name, &mut command)
        };
        let mut cache = Command::new("redis-server");
        cache.args(["--bind", "127.0.0.1", "--port", &redis, "--save", ""]);
        let processes = [
            cluster.processes.spawn("redis", &mut cache),
            component(
                "argocd-repo-server",
                format!("--address=127.0.0.1 --port={server} --disable-tls"),
            ),
            component(
                "argocd-application-controller",
                format!(
                    "--namespace=argocd --repo-server=127.0.0.1:{server} --repo-server-plaintext --app-resync=5 --app-resync-jitter=0"
                ),
            ),
        ];
        let argo = Self { api: cluster.api.clone(), repository: folder.join("git"), processes };
        fs::create_dir(&argo.repository).unwrap();
        argo.git("init --initial-branch=main");
        argo
    }

    pub fn write(&self, path: &str, manifest: &Value) {
        let path = self.repository.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, serde_saphyr::to_string(manifest).unwrap()).unwrap();
    }

    /// Adds an application for the folder of this name, with self-heal and prune on.
    pub fn add(&self, name: &str, namespace: &str, changes: Value) {
        let url = format!("file://{}", self.repository.display());
        let spec = json!({
            "project": "default",
            "source": {"repoURL": url, "path": name, "targetRevision": "main"},
            "destination": {"server": "https://kubernetes.default.svc", "namespace": namespace},
            "syncPolicy": {"automated": {"selfHeal": true, "prune": true}, "syncOptions": ["ServerSideApply=true", "CreateNamespace=true"]},
        });
        let application = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Application", "metadata": {"name": name}, "spec": with(spec, changes)});
        self.api.create(APPLICATIONS, &application).unwrap();
    }

    pub fn commit(&self) {
        self.git("add --all");
        self.git("-c user.name=test -c user.email=test@example.invalid commit --allow-empty --message=change");
    }

    /// Has Argo CD compare anew, and waits until the application is synced to the last commit and has this health.
    #[track_caller]
    pub fn expect(&self, name: &str, health: &str) -> Value {
        let (path, head) = (format!("{APPLICATIONS}/{name}"), self.git("rev-parse HEAD"));
        let refresh =
            json!({"metadata": {"annotations": {"argocd.argoproj.io/refresh": "normal"}}});
        self.api.patch(&path, &refresh).unwrap();
        let mut application = Value::Null;
        let expected = json!([head.trim(), "Synced", health, "Succeeded", null]);
        eventually_eq(&format!("application {name}"), expected, || {
            self.processes.iter().for_each(Process::assert_running);
            application = self.api.get(&path).unwrap();
            let status = &application["status"];
            json!([
                status["sync"]["revision"],
                status["sync"]["status"],
                status["health"]["status"],
                status["operationState"]["phase"],
                application["metadata"]["annotations"]["argocd.argoproj.io/refresh"],
            ])
        });
        application["status"].take()
    }

    fn git(&self, args: &str) -> String {
        output(Command::new("git").args(args.split(' ')).current_dir(&self.repository)).unwrap()
    }
}

impl Drop for ArgoCd {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.api.list(APPLICATIONS).iter().for_each(|one| eprintln!("{}\n", one["status"]));
            self.processes.iter().for_each(|process| eprintln!("{}\n", process.tail()));
        }
    }
}

/// What Argo CD's own manifests would install, as far as its controller needs it, and our health check.
fn configure(cluster: &Cluster) {
    let api = &cluster.api;
    for kind in ["Application", "AppProject"] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions =
            json!([{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}]);
        let spec = json!({"group": "argoproj.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions});
        let crd = json!({"metadata": {"name": format!("{plural}.argoproj.io")}, "spec": spec});
        api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &crd).unwrap();
    }
    api.create("/api/v1/namespaces", &json!({"metadata": {"name": "argocd"}})).unwrap();
    let metadata = |name| json!({"name": name, "labels": {"app.kubernetes.io/part-of": "argocd"}});
    api.create("/api/v1/namespaces/argocd/configmaps", &json!({"metadata": metadata("argocd-cm")}))
        .unwrap();
    let secret = json!({"metadata": metadata("argocd-secret"), "stringData": {"server.secretkey": "unused"}});
    api.create("/api/v1/namespaces/argocd/secrets", &secret).unwrap();
    let file = repository("charts/workload-spread/files/argocd-health.yaml");
    cluster
        .shell(&format!(
            "kubectl --namespace argocd patch configmap argocd-cm --patch-file '{}'",
            file.display()
        ))
        .unwrap();
    let everything = json!({"sourceRepos": ["*"], "destinations": [{"server": "*", "namespace": "*"}], "clusterResourceWhitelist": [{"group": "*", "kind": "*"}]});
    let project = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "AppProject", "metadata": {"name": "default"}, "spec": everything});
    eventually("the project", || {
        api.create("/apis/argoproj.io/v1alpha1/namespaces/argocd/appprojects", &project)
            .map_err(|why| why.message)
    });
}
