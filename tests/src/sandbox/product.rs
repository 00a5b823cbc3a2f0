//! Installing the chart with Helm, and running its Deployments.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Cluster, Pod, forwarder::Forwarder, free_port, output, pod::text};
use crate::{eventually, manifests, repository};

const RELEASE: &str = "workload-spread";
pub(super) const NAMESPACE: &str = "workload-spread";

pub struct Product {
    service: SocketAddr,
    /// `None` while a lone replica listens on the Service's address itself. That spares the
    /// benchmark a proxy which a real cluster does not have.
    forwarder: Mutex<Option<Forwarder>>,
    webhooks: Mutex<Vec<Arc<Pod>>>,
    controllers: Mutex<Vec<Arc<Pod>>>,
    /// It is started and stopped together with the controller, if the chart has one.
    operator: Mutex<Option<Arc<Pod>>>,
}

impl Product {
    /// The values with which the chart's Deployments can run as processes.
    pub fn values() -> Vec<String> {
        let (https, admin) = (free_port(), free_port());
        let mut values =
            vec![format!("webhook.port={https}"), format!("webhook.servicePort={https}")];
        for name in ["webhook", "controller"] {
            values.extend([
                format!("{name}.bindAddress=$(POD_IP)"),
                format!("{name}.adminPort={admin}"),
            ]);
        }
        // The tests start each standby themselves.
        values.push("controller.replicas=1".into());
        values
    }

    pub(super) fn install(cluster: &Cluster, flags: Vec<String>) -> Self {
        // No kubelet would run the install's check.
        let mut args = vec![format!("--set={}", Self::values().join(",")), "--no-hooks".into()];
        // A test cannot make a Deployment look old, and most want to see its first pods adopted.
        if cluster.release.lock().is_none() {
            args.push("--set=controller.firstPodsSeconds=0".into());
        }
        args.extend(flags);
        let chart =
            cluster.release.lock().as_ref().map(|of| of.join("chart").display().to_string());
        args.extend(["--create-namespace".into(), chart.unwrap_or_else(Self::chart)]);
        Self::helm(cluster, "install", &args.iter().map(String::as_str).collect::<Vec<_>>());
        Self::run(cluster)
    }

    /// Starts the processes of a chart that is installed.
    pub(super) fn run(cluster: &Cluster) -> Self {
        let service = cluster
            .api
            .get(&format!("/api/v1/namespaces/{NAMESPACE}/services/{RELEASE}-webhook"))
            .unwrap();
        let service = format!(
            "{}:{}",
            text(&service["spec"]["clusterIP"]),
            service["spec"]["ports"][0]["port"]
        );
        let product = Self {
            service: service.parse().unwrap(),
            forwarder: Mutex::default(),
            webhooks: Mutex::default(),
            controllers: Mutex::default(),
            operator: Mutex::default(),
        };
        for crd in cluster.api.list("/apis/apiextensions.k8s.io/v1/customresourcedefinitions") {
            let path = format!(
                "/apis/{}/{}/{}",
                text(&crd["spec"]["group"]),
                text(&crd["spec"]["versions"][0]["name"]),
                text(&crd["spec"]["names"]["plural"])
            );
            eventually(&path, || cluster.api.text(&path).map_err(|refusal| refusal.message));
        }
        product.start_webhooks(cluster);
        product.start_controller(cluster);
        Self::await_calls(cluster);
        product
    }

    pub fn chart() -> String {
        std::env::var("SANDBOX_CHART")
            .unwrap_or_else(|_| repository("charts/workload-spread").display().to_string())
    }

    /// Runs the pod of `helm test`, which waits this long, and returns its log.
    pub fn check(cluster: &Cluster, seconds: u32) -> Result<String, String> {
        let mut helm = cluster.tool("helm");
        let hooks = output(helm.args(["get", "hooks", RELEASE, "--namespace", NAMESPACE])).unwrap();
        let hooks: Vec<Value> = serde_saphyr::from_str_multiple(&hooks).unwrap();
        let mut spec = hooks.into_iter().find(|hook| hook["kind"] == "Pod").unwrap()["spec"].take();
        spec["containers"][0]["args"][0] = json!(format!("--check={seconds}"));
        let name = format!("check-{}", PODS.fetch_add(1, Ordering::Relaxed));
        let process = Pod::start(cluster, name, &spec, pod_ip()).process;
        if process.await_exit() { Ok(process.log()) } else { Err(process.log()) }
    }

    /// Runs a Helm command on the release.
    #[track_caller]
    pub fn helm(cluster: &Cluster, command: &str, args: &[&str]) {
        let mut helm = cluster.tool("helm");
        output(helm.args([command, RELEASE, "--namespace", NAMESPACE]).args(args))
            .unwrap_or_else(|error| panic!("helm {command} failed: {error}"));
    }

    /// Waits until the API server reaches the webhook. It takes a moment to notice a configuration.
    pub fn await_calls(cluster: &Cluster) {
        let invalid = manifests::named_spread("probe", "Deployment", "-1");
        eventually("the API server to call the webhook", || {
            match cluster.api.create(
                "/apis/apps.kruise.io/v1alpha1/namespaces/default/workloadspreads?dryRun=All",
                &invalid,
            ) {
                Err(refusal) if refusal.message.contains("denied the request") => Ok(()),
                other => Err(format!("{other:?}")),
            }
        });
    }

    /// Edits the container of one of our Deployments, for the processes that start afterwards.
    pub fn edit_container(cluster: &Cluster, component: &str, edit: impl FnOnce(&mut Value)) {
        let path = deployment(component);
        let mut template = cluster.api.get(&path).unwrap()["spec"]["template"].take();
        edit(&mut template["spec"]["containers"][0]);
        cluster.api.patch(&path, &json!({"spec": {"template": template}})).unwrap();
    }

    pub fn webhooks(&self) -> Vec<Arc<Pod>> {
        self.webhooks.lock().clone()
    }

    pub fn controllers(&self) -> Vec<Arc<Pod>> {
        self.controllers.lock().clone()
    }

    pub fn pods(&self) -> Vec<Arc<Pod>> {
        [self.webhooks(), self.controllers(), Vec::from_iter(self.operator.lock().clone())].concat()
    }

    pub fn operator(&self) -> Arc<Pod> {
        self.operator.lock().clone().unwrap()
    }

    /// Starts every replica anew, and returns once they are ready and behind the Service.
    pub fn start_webhooks(&self, cluster: &Cluster) {
        self.kill_webhooks();
        let mut forwarder = self.forwarder.lock();
        *self.webhooks.lock() = start(cluster, "webhook", |replicas| {
            if replicas == 1 {
                *forwarder = None;
                return self.service.ip();
            }
            forwarder.get_or_insert_with(|| Forwarder::start(self.service));
            pod_ip()
        });
        drop(forwarder);
        self.route();
    }

    /// Replaces the replicas as a rolling update does: new ones first, then SIGTERM to the old.
    pub fn roll_webhooks(&self, cluster: &Cluster) {
        self.roll_webhooks_and(cluster, || ());
    }

    /// The same, running `meanwhile` while old and new replicas are all behind the Service.
    pub fn roll_webhooks_and(&self, cluster: &Cluster, meanwhile: impl FnOnce()) {
        let (old, new) = (self.webhooks(), start(cluster, "webhook", |_| pod_ip()));
        self.webhooks.lock().extend(new.clone());
        self.route();
        meanwhile();
        *self.webhooks.lock() = new;
        old.iter().for_each(|pod| pod.process.signal("TERM"));
        // As in a cluster, the Service follows the signal.
        self.route();
        assert!(old.iter().all(|pod| pod.process.await_exit()));
    }

    pub fn scale_webhooks(&self, cluster: &Cluster, replicas: u32) {
        cluster
            .api
            .patch(&deployment("webhook"), &json!({"spec": {"replicas": replicas}}))
            .unwrap();
        self.start_webhooks(cluster);
    }

    /// With SIGKILL.
    pub fn kill_webhooks(&self) {
        self.webhooks.lock().drain(..).for_each(|pod| pod.process.kill());
        self.route();
    }

    /// Starts a controller in place of any that runs, and returns once it leads and is synced.
    pub fn start_controller(&self, cluster: &Cluster) {
        self.stop_controller();
        self.add_controller(cluster).await_lead();
        self.add_operator(cluster).inspect(|pod| pod.await_lead());
    }

    /// Returns once it is ready, be it as a standby.
    pub fn add_operator(&self, cluster: &Cluster) -> Option<Arc<Pod>> {
        cluster.api.get(&deployment("operator")).ok()?;
        Some(
            self.operator.lock().insert(start(cluster, "operator", |_| pod_ip()).remove(0)).clone(),
        )
    }

    /// Starts one more, which may never be ready.
    pub fn spawn_controller(&self, cluster: &Cluster) -> Pod {
        let spec = cluster.api.get(&deployment("controller")).unwrap()["spec"].take();
        Pod::start(cluster, "unready-controller".into(), &spec["template"]["spec"], pod_ip())
    }

    /// Starts one more, and returns once it is ready, be it as a standby.
    pub fn add_controller(&self, cluster: &Cluster) -> Arc<Pod> {
        let pod = start(cluster, "controller", |_| pod_ip()).remove(0);
        self.controllers.lock().push(pod.clone());
        pod
    }

    /// With SIGKILL. The Lease is then freed for it, which spares its successor the wait.
    pub fn kill_controller(&self, cluster: &Cluster) {
        self.take_controllers().for_each(|pod| pod.process.kill());
        let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases");
        for lease in cluster.api.list(&leases) {
            let path = format!("{leases}/{}", text(&lease["metadata"]["name"]));
            cluster.api.patch(&path, &json!({"spec": {"holderIdentity": null}})).unwrap();
        }
    }

    fn take_controllers(&self) -> impl Iterator<Item = Arc<Pod>> {
        self.operator.lock().take().into_iter().chain(std::mem::take(&mut *self.controllers.lock()))
    }

    /// With SIGTERM, so that the next need not wait for the Lease.
    pub fn stop_controller(&self) {
        for pod in self.take_controllers().filter(|pod| pod.process.is_running()) {
            pod.process.signal("TERM");
            pod.process.await_exit();
        }
    }

    /// The end of each process's log.
    pub fn logs(&self) -> String {
        self.pods()
            .iter()
            .map(|pod| format!("--- {}\n{}\n", pod.name, pod.process.tail()))
            .collect()
    }

    fn route(&self) {
        if let Some(forwarder) = &*self.forwarder.lock() {
            forwarder.route_to(self.webhooks().iter().map(|pod| pod.address("https")).collect());
        }
    }
}

fn deployment(component: &str) -> String {
    format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{RELEASE}-{component}")
}

static PODS: AtomicU32 = AtomicU32::new(0);

fn pod_ip() -> IpAddr {
    let number = PODS.fetch_add(1, Ordering::Relaxed);
    IpAddr::from([127, 97, (number / 250) as u8, (number % 250 + 1) as u8])
}

/// Starts a Deployment's replicas together. `ip` is told how many there are.
fn start(cluster: &Cluster, component: &str, mut ip: impl FnMut(u64) -> IpAddr) -> Vec<Arc<Pod>> {
    let spec = cluster.api.get(&deployment(component)).unwrap()["spec"].take();
    let replicas = spec["replicas"].as_u64().unwrap();
    let start = |_| {
        let name = format!("{component}-{}", PODS.fetch_add(1, Ordering::Relaxed));
        Arc::new(Pod::start(cluster, name, &spec["template"]["spec"], ip(replicas)))
    };
    let pods: Vec<_> = (0..replicas).map(start).collect();
    pods.iter().for_each(|pod| pod.await_ready());
    pods
}
