use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use super::{Api, Group, Process, free_port, output, tools};
use crate::eventually;

/// Not the node lifecycle controller, which would evict from nodes that send no heartbeat.
const CONTROLLERS: &str = "deployment,replicaset,statefulset,job,cronjob,disruption,resourcequota,garbagecollector,namespace,serviceaccount,clusterrole-aggregation";

/// Only pods that are scheduled need their claims bound.
const VOLUMES: &str = ",persistentvolume-binder,pvc-protection";

/// They have the identities that they have in a cluster. An admin would be exempt from flow control.
const CLIENTS: [&str; 2] = ["kube-controller-manager", "kube-scheduler"];

const RATE: &str = "--kube-api-qps=2000 --kube-api-burst=2000";

pub struct ControlPlane {
    pub admin_kubeconfig: PathBuf,
    folder: PathBuf,
    pub port: u16,
    /// By program, each with its arguments.
    processes: Mutex<BTreeMap<String, (Process, String)>>,
}

impl ControlPlane {
    pub fn start(group: &Group, scheduler: bool) -> Self {
        let folder = group.folder();
        let token: String = std::iter::repeat_with(fastrand::alphanumeric).take(32).collect();
        write_credentials(folder, &token);
        let mut plane = Self {
            admin_kubeconfig: PathBuf::new(),
            folder: folder.into(),
            port: free_port(),
            processes: Mutex::default(),
        };
        plane.admin_kubeconfig = plane.kubeconfig("admin", &token, plane.port);
        for program in CLIENTS {
            plane.kubeconfig(program, &format!("{token}-{program}"), plane.port);
        }

        let (etcd, peer) = (
            format!("http://127.0.0.1:{}", free_port()),
            format!("http://127.0.0.1:{}", free_port()),
        );
        plane.run(group, "etcd", &format!(
            "--data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} \
             --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer} \
             --unsafe-no-fsync --election-timeout=500 --heartbeat-interval=50"
        ));
        plane.run(group, "kube-apiserver", &format!(
            "--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={} \
             --endpoint-reconciler-type=none --service-cluster-ip-range=127.96.0.0/16 \
             --tls-cert-file=server.crt --tls-private-key-file=server.key --token-auth-file=tokens.csv \
             --authorization-mode=RBAC --service-account-issuer=https://kubernetes.default.svc \
             --service-account-key-file=accounts.pub --service-account-signing-key-file=accounts.key \
             --disable-admission-plugins=TaintNodesByCondition",
            plane.port
        ));
        let api = Api::connect(&plane.admin_kubeconfig);
        plane.await_ready("the API server", || api.text("/readyz").map(drop));

        let client = format!("--leader-elect=false --secure-port=0 {RATE}");
        plane.run(
            group,
            "kube-controller-manager",
            &format!(
                "{client} --kubeconfig=kube-controller-manager.kubeconfig \
                 --use-service-account-credentials --controllers={CONTROLLERS}{}",
                if scheduler { VOLUMES } else { "" }
            ),
        );
        if scheduler {
            plane.run(
                group,
                "kube-scheduler",
                &format!("{client} --kubeconfig=kube-scheduler.kubeconfig"),
            );
        }
        plane.await_ready("the controller manager", || {
            api.text("/api/v1/namespaces/default/serviceaccounts/default").map(drop)
        });
        plane
    }

    pub fn kubeconfig(&self, user: &str, token: &str, port: u16) -> PathBuf {
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.folder.join("ca.crt")});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": user}}],
        });
        let path = self.folder.join(format!("{user}.kubeconfig"));
        let file = tempfile::NamedTempFile::new_in(&self.folder).unwrap();
        serde_json::to_writer(&file, &config).unwrap();
        file.persist(&path).unwrap();
        path
    }

    /// Kills the API server and starts it again.
    pub fn restart_api_server(&self, group: &Group, api: &Api) {
        let (process, args) = self.processes.lock().remove("kube-apiserver").unwrap();
        drop(process);
        self.run(group, "kube-apiserver", &args);
        self.await_ready("the API server", || api.text("/readyz").map(drop));
    }

    pub fn use_default_rate(&self, group: &Group) {
        let (process, args) = self.processes.lock().remove("kube-controller-manager").unwrap();
        drop(process);
        self.run(group, "kube-controller-manager", &args.replace(RATE, ""));
    }

    pub fn add_autoscaling(&self, group: &Group) {
        let (process, args) = self.processes.lock().remove("kube-controller-manager").unwrap();
        drop(process);
        let controllers =
            "--horizontal-pod-autoscaler-sync-period=1s --controllers=horizontalpodautoscaling,";
        self.run(group, "kube-controller-manager", &args.replace("--controllers=", controllers));
    }

    pub fn pid(&self, program: &str) -> u32 {
        self.processes.lock()[program].0.id()
    }

    pub fn back_up(&self) {
        let processes = self.processes.lock();
        processes["etcd"].0.signal("STOP");
        output(Command::new("cp").args(["-r", "etcd", "backup"]).current_dir(&self.folder))
            .unwrap();
        processes["etcd"].0.signal("CONT");
    }

    /// Starts the whole control plane again from the backup, as its operator would.
    pub fn restore(&self, group: &Group, api: &Api) {
        let stopped = std::mem::take(&mut *self.processes.lock());
        let programs: Vec<_> = stopped.into_iter().map(|(name, (_, args))| (name, args)).collect();
        fs::remove_dir_all(self.folder.join("etcd")).unwrap();
        fs::rename(self.folder.join("backup"), self.folder.join("etcd")).unwrap();
        for (program, args) in programs {
            self.run(group, &program, &args);
            if program == "kube-apiserver" {
                self.await_ready("the API server", || api.text("/readyz").map(drop));
            }
        }
    }

    fn run(&self, group: &Group, program: &str, args: &str) {
        let mut command = Command::new(tools().join(program));
        command.args(args.split_whitespace()).current_dir(&self.folder).env_clear();
        // Rarer garbage collection saves a quarter of the CPU. The benchmark, which is a release build,
        // measures a control plane as it comes.
        if cfg!(debug_assertions) {
            command.env("GOGC", "400").env("GOMEMLIMIT", "1GiB");
            // On one thread a small program spends nothing on waking the others.
            if program != "kube-apiserver" {
                command.env("GOMAXPROCS", "1");
            }
        }
        self.processes
            .lock()
            .insert(program.into(), (group.spawn(program, &mut command), args.into()));
    }

    fn await_ready(&self, what: &str, check: impl Fn() -> Result<(), super::Refusal>) {
        eventually(what, || {
            self.processes.lock().values().for_each(|(process, _)| process.assert_running());
            check().map_err(|refusal| refusal.message)
        });
    }
}

fn write_credentials(folder: &Path, admin_token: &str) {
    let key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "sandbox");
    let ca = CertifiedIssuer::self_signed(params, key()).unwrap();
    let (server, accounts) = (key(), key());
    let certificate = CertificateParams::new(["127.0.0.1".into(), super::stub::HOST.into()])
        .unwrap()
        .signed_by(&server, &ca)
        .unwrap();
    let clients =
        CLIENTS.map(|name| format!("{admin_token}-{name},system:{name},{name}\n")).concat();
    for (name, content) in [
        ("ca.crt", ca.pem()),
        ("server.crt", certificate.pem()),
        ("server.key", server.serialize_pem()),
        ("accounts.key", accounts.serialize_pem()),
        ("accounts.pub", accounts.public_key_pem()),
        ("tokens.csv", format!("{admin_token},admin,admin,system:masters\n{clients}")),
    ] {
        fs::write(folder.join(name), content).unwrap();
    }
}
