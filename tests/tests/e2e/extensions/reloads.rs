//! ConfigSync against real servers, with the examples as they are.

use std::fs;

use serde_json::json;
use spread_tests::{
    Namespace, eventually,
    manifests::{example, named_workload, with},
};

use super::{EXTENDED, http_get, installed};

const KIND: &str = "ConfigSync";

#[test]
fn caddy_serves_a_new_configuration_and_keeps_it_when_the_next_is_rejected() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&named_workload("web", "Deployment", 3));
    let ips: Vec<_> =
        ns.await_ready("web", 3).iter().map(|pod| pod.ip.unwrap().to_string()).collect();
    let start = |ip: &String| {
        let home = tempfile::tempdir_in(EXTENDED.processes.folder()).unwrap().keep();
        fs::write(
            home.join("start.json"),
            json!({"admin": {"listen": format!("{ip}:2019")}}).to_string(),
        )
        .unwrap();
        let mut caddy = installed("caddy");
        caddy
            .args(["run", "--config", "start.json"])
            .current_dir(&home)
            .env_clear()
            .env("HOME", &home)
            .env("POD_IP", ip);
        EXTENDED.processes.spawn(&format!("caddy-{ip}"), &mut caddy)
    };
    let processes: Vec<_> = ips.iter().map(start).collect();
    let served =
        || ips.iter().map(|ip| http_get(&format!("http://{ip}:8080")).unwrap()).collect::<Vec<_>>();
    let wait = |what: &str| {
        ns.kubectl(&["wait", "configsync/web", &format!("--for={what}"), "--timeout=120s"]).unwrap()
    };
    let [sync, config_map] = example("config-sync/caddy").try_into().unwrap();
    let sync = with(sync, json!({"spec": {"canary": {"pods": 0}}}));
    let change = |from: &str, to: &str| {
        let text = config_map["data"]["caddy.json"].as_str().unwrap().replace(from, to);
        let version = ns.patch("ConfigMap", json!({"data": {"caddy.json": text}}))["metadata"]["resourceVersion"].take();
        wait(&format!("jsonpath={{.status.configMapVersion}}={}", version.as_str().unwrap()));
    };
    ns.create(&config_map);
    ns.create(&sync);
    wait("condition=Ready");
    assert_eq!(served(), ["Hello"; 3]);

    // One server cannot answer, so the wait cannot end.
    processes[2].signal("STOP");
    change("Hello", "Goodbye");
    ns.expect(KIND, "/status/updated", json!(2));
    assert!(
        ns.kubectl(&["wait", "configsync/web", "--for=condition=Ready", "--timeout=0"]).is_err()
    );
    processes[2].signal("CONT");
    wait("condition=Ready");
    assert_eq!(served(), ["Goodbye"; 3]);

    change("static_response", "no_such_handler");
    ns.expect_condition(KIND, "Ready", "HookFailed", "step 0: the answer was HTTP 400");
    ns.expect_condition(KIND, "Ready", "HookFailed", "; 1 more pod(s) are not called");
    assert_eq!(ns.get(KIND, "web")["status"]["failures"][0]["httpStatus"], 400);
    assert_eq!(served(), ["Goodbye"; 3]);
    assert!(processes.iter().all(|caddy| caddy.is_running()));
    ns.delete(KIND, "web");
}

#[test]
fn prometheus_is_current_only_once_it_has_loaded_the_new_file() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&named_workload("prometheus", "Deployment", 1));
    let address = format!("{}:9090", ns.await_ready("prometheus", 1)[0].ip.unwrap());
    let [sync, config_map] = example("config-sync/prometheus").try_into().unwrap();
    let sync = with(sync, json!({"spec": {"canary": {"pods": 0}}}));
    let folder = tempfile::tempdir_in(EXTENDED.processes.folder()).unwrap().keep();
    let mount = |text: &str| fs::write(folder.join("prometheus.yml"), text).unwrap();
    let first = config_map["data"]["prometheus.yml"].as_str().unwrap();
    mount(first);
    let mut prometheus = installed("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.enable-lifecycle",
        &format!("--web.listen-address={address}"),
    ]);
    let _prometheus = EXTENDED.processes.spawn(&ns.name, prometheus.current_dir(&folder));
    eventually("Prometheus", || http_get(&format!("http://{address}/-/ready")));
    ns.create(&config_map);
    ns.create(&with(sync, json!({"metadata": {"name": "web"}})));
    ns.expect_condition(KIND, "Ready", "Synced", "");

    // A revision that is the start of the loaded one, and a number.
    for revision in ["r1.1", "r1", "7"] {
        let file = first.replace("r1", revision);
        let data = json!({"data": {"revision": revision, "prometheus.yml": file}});
        let mut changed = ns.api.patch(&ns.path("ConfigMap", "prometheus"), &data).unwrap();
        ns.expect(KIND, "/status/configMapVersion", changed["metadata"]["resourceVersion"].take());
        ns.expect_condition(KIND, "Ready", "HookFailed", "step 1: the reply does not match yet");
        mount(&file);
        ns.expect_condition(KIND, "Ready", "Synced", "");
        assert_eq!(ns.pods_of("prometheus")[0].labels.get("config.workloadspread.io/web"), None);
    }
}
