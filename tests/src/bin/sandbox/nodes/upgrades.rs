//! Changing a release while it serves.

use std::{fs, time::Duration};

use serde_json::json;
use spread_tests::{
    churn::under_churn_in,
    docs, eventually, eventually_eq,
    manifests::{object, spread, workload},
};

use super::{
    cluster::{Cluster, OURS, RELEASE, text},
    install::expect_apart,
};

pub fn under_churn(cluster: &Cluster) {
    let failed_calls = || {
        let metric = |name| format!("apiserver_admission_webhook_{name}_count");
        ["fail_open", "rejection"].map(|name| cluster.api.metric(&metric(name), &[".pod."]))
    };
    let before = failed_calls();
    cluster
        .run(&format!("skopeo copy oci-archive:{RELEASE}.oci.tar docker://$REGISTRY/{OURS}:next"));
    under_churn_in(cluster.namespace(), Duration::from_secs(1), |_, _| {
        cluster.run(&format!("kubectl -n {OURS} rollout restart deployment"));
        cluster.await_rollouts();
        cluster.upgrade("--set image.tag=next,configSync.enabled=true,rebalancer.enabled=true,statefulGrid.enabled=true,hooks.allowExec=true");
    });
    assert_eq!(failed_calls(), before);
    assert!(text(&cluster.leader()["spec"]["containers"][0]["image"]).ends_with(":next"));
    expect_apart(cluster);
    cluster.run(
        "kubectl delete deployments,jobs -A --field-selector metadata.namespace!=workload-spread",
    );
}

pub fn hook(cluster: &Cluster) {
    let ns = cluster.namespace();
    ns.create(&workload("Deployment", 2));
    ns.create(&json!({"kind": "ConfigMap", "metadata": {"name": "web"}, "data": {"text": "one"}}));
    let step = json!({"method": "POST", "path": "/cgi-bin/config", "body": "${config.text}"});
    let hook = json!({"port": 8080, "steps": [step]});
    let selector = json!({"matchLabels": {"app": "web"}});
    ns.create(&object(
        "ConfigSync",
        json!({"configMap": "web", "selector": selector, "canary": {"pods": 0}, "hook": hook}),
    ));
    let pods = ns.await_ready("web", 2);
    ns.patch("ConfigMap", json!({"data": {"text": "two"}}));
    for pod in pods {
        let get = format!("curl -sS -m 5 http://{}:8080/cgi-bin/config", pod.ip.unwrap());
        eventually_eq("the pod's configuration", Ok("two".into()), || cluster.try_run(&get));
    }
    ns.expect("ConfigSync", "/status/updated", json!(2));
    ns.delete("ConfigSync", "web");
    ns.delete("Deployment", "web");
}

/// The values that docs/install.md gives for EKS and OpenShift, in one upgrade with a new source of
/// the certificate.
pub fn platform(cluster: &Cluster) {
    let made = rcgen::generate_simple_self_signed([format!("{OURS}-webhook.{OURS}.svc")]).unwrap();
    for (file, content) in [
        ("tls.crt", made.cert.pem()),
        ("tls.key", made.signing_key.serialize_pem()),
        ("eks.yaml", docs::block("docs/install.md", "hostNetwork: true")),
        ("openshift.yaml", docs::block("docs/install.md", "runAsUser: null")),
    ] {
        fs::write(cluster.home.join(file), content).unwrap();
    }
    cluster.run(&format!(
        "kubectl label namespace {OURS} pod-security.kubernetes.io/enforce=privileged --overwrite
        kubectl -n {OURS} create secret tls mine --cert tls.crt --key tls.key"
    ));
    cluster.upgrade(
        "-f eks.yaml -f openshift.yaml --set tls.secretName=mine --set-file tls.caBundle=tls.crt",
    );
    cluster.helm_test();

    for pod in cluster.pods("webhook") {
        assert_eq!(pod["status"]["podIP"], pod["status"]["hostIP"]);
        assert!(pod["spec"]["securityContext"]["runAsUser"].is_null());
        let number = text(&pod["status"]["hostIP"]).pop().unwrap();
        let port = &pod["spec"]["containers"][0]["ports"][1]["containerPort"];
        let probe = format!("curl -sS -m 5 'http://[fd00:{number}::2]:{port}/readyz'");
        assert_eq!(eventually("an answer over IPv6", || cluster.try_run(&probe)), "ready\n");
    }
    let ns = cluster.namespace();
    ns.create(&spread("Deployment", "1 1 -"));
    ns.create(&workload("Deployment", 3));
    ns.expect_shape("1/1/1");
    ns.delete("Deployment", "web");
}
