//! Running a pod of the chart as a process.
//!
//! It gets the command, arguments, environment, Secrets and service account that the chart
//! rendered, so a wrong flag or a missing permission in the chart fails a test.

use std::{
    fs,
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
    path::PathBuf,
    process::Command,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::{Cluster, Process, product::NAMESPACE};
use crate::eventually;

/// One of our pods, as a process with a loopback address of its own.
pub struct Pod {
    pub name: String,
    pub process: Process,
    ip: IpAddr,
    container: Value,
}

impl Pod {
    pub(super) fn start(cluster: &Cluster, name: String, spec: &Value, ip: IpAddr) -> Self {
        let container = spec["containers"][0].clone();
        let (program, release) = (text(&container["command"][0]), cluster.release.lock().clone());
        let mut command =
            Command::new(release.map_or_else(|| built(program), |of| of.join("bin").join(program)));
        command
            .env_clear()
            .env("KUBECONFIG", cluster.kubeconfig_of(NAMESPACE, text(&spec["serviceAccountName"])));

        let mut substitutions = Vec::new();
        for variable in items(&container["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some("metadata.namespace") => NAMESPACE.into(),
                Some("metadata.name") => name.clone(),
                Some("status.podIP") => ip.to_string(),
                _ => text(&variable["value"]).into(),
            };
            command.env(text(&variable["name"]), &value);
            substitutions.push((format!("$({})", text(&variable["name"])), value));
        }
        for mount in items(&container["volumeMounts"]) {
            let volume =
                items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap();
            let folder = mount_secret(cluster, text(&volume["secret"]["secretName"]));
            substitutions.push((text(&mount["mountPath"]).into(), folder.display().to_string()));
        }
        let substitute = |arg| {
            substitutions.iter().fold(text(arg).to_owned(), |arg, (from, to)| arg.replace(from, to))
        };
        command.args(items(&container["args"]).map(substitute));
        Self { process: cluster.processes.spawn(&name, &mut command), name, ip, container }
    }

    pub fn address(&self, port: &str) -> SocketAddr {
        let port =
            items(&self.container["ports"]).find(|candidate| candidate["name"] == port).unwrap();
        SocketAddr::new(self.ip, port["containerPort"].as_u64().unwrap() as u16)
    }

    /// The sum of a metric over the series that hold all of these texts.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        sum_metric(
            &self.get("admin", "/metrics").unwrap(),
            &format!("workloadspread_{name}"),
            labels,
        )
    }

    pub fn get(&self, port: &str, path: &str) -> Result<String, String> {
        let mut answer = String::new();
        TcpStream::connect(self.address(port))
            .and_then(|mut stream| {
                stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
                stream.read_to_string(&mut answer)
            })
            .map_err(|error| error.to_string())?;
        if answer.split(' ').nth(1) == Some("200") { Ok(answer) } else { Err(answer) }
    }

    pub fn leads(&self) -> bool {
        self.process.log().contains("caches are synced")
    }

    pub fn await_lead(&self) {
        eventually("it to lead", || self.leads().then_some(()).ok_or_else(|| self.process.tail()));
    }

    pub(super) fn await_ready(&self) {
        for probe in ["livenessProbe", "readinessProbe"] {
            let probe = &self.container[probe]["httpGet"];
            eventually(&format!("{} to be ready", self.name), || {
                self.process.assert_running();
                self.get(text(&probe["port"]), text(&probe["path"]))
                    .map_err(|why| format!("{why}\n{}", self.process.tail()))
            });
        }
    }
}

fn mount_secret(cluster: &Cluster, name: &str) -> PathBuf {
    let secret =
        cluster.api.get(&format!("/api/v1/namespaces/{NAMESPACE}/secrets/{name}")).unwrap();
    let folder = tempfile::tempdir_in(cluster.processes.folder()).unwrap().keep();
    for (file, content) in secret["data"].as_object().unwrap() {
        fs::write(folder.join(file), BASE64_STANDARD.decode(text(content)).unwrap()).unwrap();
    }
    folder
}

/// A binary of this workspace: from `SANDBOX_BINARIES`, or of the same profile as the running one.
pub fn built(name: &str) -> PathBuf {
    if let Some(folder) = std::env::var_os("SANDBOX_BINARIES") {
        return PathBuf::from(folder).join(name);
    }
    let running = std::env::current_exe().unwrap();
    let found = running
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; run `cargo build --workspace` first"))
}

/// The sum of a metric over the series that hold all of these texts.
pub fn sum_metric(metrics: &str, name: &str, labels: &[&str]) -> f64 {
    let series = metrics
        .lines()
        .filter(|line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' '])));
    let series = series.filter(|line| labels.iter().all(|label| line.contains(label)));
    series
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .fold(0.0, |sum, value| sum + value)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[track_caller]
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("expected a string, not {value}"))
}
