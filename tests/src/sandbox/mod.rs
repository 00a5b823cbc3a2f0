//! The sandbox: etcd, the API server, the controller manager and the scheduler, all real, with
//! stand-ins for the kubelet and for kube-proxy.

mod api;
mod control_plane;
mod forwarder;
mod kubelet;
mod leftovers;
mod link;
mod pod;
mod process;
mod product;
mod stub;

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, LazyLock, OnceLock},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_core::rebalancer::DEFAULT_FIRST_PODS_SECONDS;
use spread_webhook::tls::{Identity, Pair};

use crate::{
    RUNTIME, eventually_eq,
    manifests::{named_workload, with},
    repository,
};

pub use api::{Api, Refusal};

pub use kubelet::{START_SECONDS, STOP_SECONDS, UNREADY, node};
pub use link::Link;
pub use pod::{Pod, built, sum_metric};
pub use process::{Group, Process, free_port};
pub use product::Product;
pub use stub::{HOST, Stub};

/// The folder with the control plane's programs, `kubectl` and `helm`.
pub fn tools() -> &'static Path {
    static TOOLS: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut fetch = Command::new(repository("tests/fetch-tools.sh"));
        let fetched = fetch.stderr(std::process::Stdio::inherit()).output().unwrap();
        assert!(fetched.status.success(), "cannot fetch the control plane's programs");
        String::from_utf8(fetched.stdout).unwrap().trim().into()
    });
    &TOOLS
}

/// Helm 3 or 4.
pub fn helm(major: u8) -> PathBuf {
    let mut fetch = Command::new(repository("tests/fetch-tools.sh"));
    output(fetch.args(["helm", &major.to_string()]))
        .unwrap_or_else(|why| panic!("{why}"))
        .trim()
        .into()
}

/// `haproxy`, `caddy`, `prometheus`, `promtool` or `lua5.1`.
pub fn installed(program: &str) -> Command {
    let found = output(Command::new(repository("tests/fetch-server.sh")).arg(program));
    Command::new(found.unwrap_or_else(|why| panic!("{why}")).trim())
}

/// Runs a command to its end. Either side holds what it printed.
pub fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[derive(Clone, Debug)]
pub struct Options {
    /// Values for `helm install --set`.
    pub values: Vec<String>,
    /// Without a scheduler pods stay pending, and cost the machine nothing after their creation.
    pub scheduler: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { values: Vec::new(), scheduler: true }
    }
}

impl Options {
    /// With our own three kinds enabled.
    pub fn extended() -> Self {
        Self::default().set("rebalancer.enabled=true,statefulGrid.enabled=true,configSync.enabled=true,hooks.allowLoopback=true")
    }

    /// A new Deployment's first pods are replaced, as under the chart's defaults.
    pub fn replacing_first_pods(self) -> Self {
        self.set(&format!("controller.firstPodsSeconds={DEFAULT_FIRST_PODS_SECONDS}"))
    }

    /// Pods stay held in an outage, however long a busy machine takes over the test.
    pub fn holding(self) -> Self {
        self.set("holdSeconds=3600")
    }

    pub fn set(mut self, value: &str) -> Self {
        self.values.push(value.into());
        self
    }
}

/// A control plane with three nodes, and nothing of ours. It ends when this is dropped.
pub struct Cluster {
    pub api: Api,
    pub kubeconfig: PathBuf,
    pub processes: Group,
    /// The program that [`Cluster::tool`] takes for `helm`.
    pub helm: PathBuf,
    /// A folder with `chart` and `bin`, to install and run in place of this checkout's.
    pub release: Mutex<Option<PathBuf>>,
    link: OnceLock<Link>,
    control_plane: control_plane::ControlPlane,
    _kubelet: kubelet::Kubelet,
}

impl Cluster {
    pub fn start(scheduler: bool) -> Self {
        let processes = Group::new();
        let control_plane = control_plane::ControlPlane::start(&processes, scheduler);
        let kubeconfig = control_plane.admin_kubeconfig.clone();
        let api = Api::connect(&kubeconfig);
        let kubelet = kubelet::Kubelet::start(&api, scheduler);
        let cluster = Self {
            api,
            kubeconfig,
            processes,
            helm: tools().join("helm"),
            release: Mutex::default(),
            link: OnceLock::new(),
            control_plane,
            _kubelet: kubelet,
        };
        cluster.add_usual_nodes();
        cluster
    }

    /// `node-a`, `node-b` and `node-c`, each in its zone.
    pub fn add_usual_nodes(&self) {
        for (zone, pool) in [("a", "on-demand"), ("b", "spot"), ("c", "spot")] {
            let labels =
                json!({"topology.kubernetes.io/zone": format!("zone-{zone}"), "pool": pool});
            self.add_node(&format!("node-{zone}"), labels, json!([]));
        }
    }

    pub fn add_node(&self, name: &str, labels: Value, taints: Value) {
        self.api.create("/api/v1/nodes", &kubelet::node(name, labels, taints)).unwrap();
    }

    /// Waits until the controller manager has seen every write to a pod so far. Beside another test's
    /// burst its watch is late, and a scale-in would go by old costs and old readiness.
    ///
    /// All of its controllers share one watch of pods, so it is enough that it has seen a new pod.
    pub(crate) fn await_pods_seen(&self) {
        let (sets, name) = (
            "/apis/apps/v1/namespaces/kube-public/replicasets",
            format!("marker-{}", fastrand::u64(..)),
        );
        let unscheduled = json!({"spec": {"template": {"spec": {"schedulerName": "none"}}}});
        self.api.create(sets, &with(named_workload(&name, "ReplicaSet", 1), unscheduled)).unwrap();
        eventually_eq("the marker's pods", json!(1), || {
            self.api.get(&format!("{sets}/{name}")).unwrap()["status"]["replicas"].take()
        });
    }

    /// Serves HTTPS on a loopback address, with the API server's own certificate.
    pub fn serve(&self, address: &str, router: axum::Router) -> tokio::task::JoinSet<()> {
        let read = |name| std::fs::read_to_string(self.processes.folder().join(name)).unwrap();
        let identity = Arc::new(Identity::default());
        identity.set(&Pair { cert: read("server.crt"), key: read("server.key") }).unwrap();
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind(address)).unwrap();
        let tls = identity.acceptor(None).unwrap();
        let mut server = tokio::task::JoinSet::new();
        let serve = spread_webhook::server::serve(listener, tls, router, std::future::pending());
        server.spawn_on(serve, RUNTIME.handle());
        server
    }

    pub fn restart_api_server(&self) {
        self.control_plane.restart_api_server(&self.processes, &self.api);
    }

    /// Restarts the controller manager with Kubernetes' own limit of 20 requests a second.
    pub fn use_default_rate(&self) {
        self.control_plane.use_default_rate(&self.processes);
    }

    /// Restarts the controller manager with its HorizontalPodAutoscaler, which acts every second.
    pub fn add_autoscaling(&self) {
        self.control_plane.add_autoscaling(&self.processes);
    }

    /// Of a program of the control plane.
    pub fn pid(&self, program: &str) -> u32 {
        self.control_plane.pid(program)
    }

    pub fn back_up_etcd(&self) {
        self.control_plane.back_up();
    }

    pub fn restore_etcd(&self) {
        self.control_plane.restore(&self.processes, &self.api);
    }

    /// Those of our processes that start after the first call reach the API server through it.
    pub fn link(&self) -> &Link {
        self.link.get_or_init(|| Link::to(self.control_plane.port))
    }

    /// `kubectl` or `helm`, set up for this cluster and leaving nothing in the user's home.
    pub fn tool(&self, name: &str) -> Command {
        self.command(&if name == "helm" { self.helm.clone() } else { tools().join(name) })
    }

    /// Runs lines of shell in the cluster's folder, with those two and our plugin on the path.
    pub fn shell(&self, script: &str) -> Result<String, String> {
        let (helm, rest) = (self.helm.parent().unwrap(), std::env::var("PATH").unwrap());
        let plugin = built("kubectl-spread");
        let [helm, tools, plugin] = [helm, tools(), plugin.parent().unwrap()].map(Path::display);
        let path = format!("{helm}:{tools}:{plugin}:{rest}");
        let mut shell = self.command(Path::new("sh"));
        output(shell.args(["-ec", script]).env("PATH", path).current_dir(self.processes.folder()))
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        let folder = self.processes.folder();
        command.env("KUBECONFIG", &self.kubeconfig).env("KUBECACHEDIR", folder.join("kube-cache"));
        // These programs end before their garbage matters, and have no use for a second thread.
        command.env("GOGC", "400").env("GOMAXPROCS", "1");
        command
    }

    /// A kubeconfig that acts as this service account.
    pub fn kubeconfig_of(&self, namespace: &str, account: &str) -> PathBuf {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let request = json!({"spec": {"expirationSeconds": 30 * 24 * 3600}});
        let granted = self.api.create(&path, &request).unwrap();
        let port = self.link.get().map_or(self.control_plane.port, |link| link.port);
        self.control_plane.kubeconfig(account, granted["status"]["token"].as_str().unwrap(), port)
    }
}

/// A [`Cluster`] with the chart installed and both of our processes running.
pub struct Sandbox {
    pub product: Product,
    /// Whether each test's namespace is cleared when the test has passed.
    pub(crate) is_shared: bool,
    cluster: Cluster,
}

impl Sandbox {
    pub fn start(options: Options) -> Self {
        let values = options.values.iter().map(|value| format!("--set={value}"));
        Self::on(Cluster::start(options.scheduler), values.collect())
    }

    /// One for many tests at once. What each leaves is removed with its [`crate::Namespace`].
    pub fn shared(options: Options) -> Self {
        Self { is_shared: true, ..Self::start(options) }
    }

    /// Installs the chart with these further flags.
    pub fn on(cluster: Cluster, flags: Vec<String>) -> Self {
        Self { product: Product::install(&cluster, flags), is_shared: false, cluster }
    }

    /// For a cluster in which another tool has installed the chart, with [`Product::values`].
    pub fn installed_on(cluster: Cluster) -> Self {
        Self { product: Product::run(&cluster), is_shared: false, cluster }
    }

    /// Uninstalls the chart, and ends its processes.
    pub fn uninstall(self) -> Cluster {
        Product::helm(&self, "uninstall", &[]);
        self.cluster
    }
}

impl std::ops::Deref for Sandbox {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
