//! Each way to install, as the docs give it.

use std::fs;

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{docs, eventually_eq, repository, sandbox::helm};

use super::cluster::{Cluster, LEASES, OURS, RELEASE, text};

pub fn files(cluster: &Cluster) {
    let checked = cluster.run("cd dist && sha256sum --check SHA256SUMS");
    assert_eq!(checked.matches(": OK").count(), 5, "{checked}");
    let read = |path| fs::read_to_string(repository(path)).unwrap();
    let krew: Value = serde_saphyr::from_str(&read("dist/spread.yaml")).unwrap();
    let platform = &krew["spec"]["platforms"][0];
    let [sum, uri, program] = ["sha256", "uri", "bin"].map(|field| text(&platform[field]));
    let archive = uri.rsplit('/').next().unwrap();
    assert!(read("dist/SHA256SUMS").contains(&format!("{sum}  {archive}")));
    assert_eq!(cluster.run(&format!("tar -tf dist/{archive}")), format!("LICENSE\n{program}\n"));

    cluster.run(&format!("skopeo copy --quiet oci-archive:{RELEASE}.oci.tar dir:image"));
    let image = cluster.run("skopeo inspect --config dir:image");
    let config = &serde_json::from_str::<Value>(&image).unwrap()["config"];
    let layer = cluster.run("skopeo inspect --format '{{index .Layers 0}}' dir:image");
    let listed = cluster.run(&format!("tar -tf image/{}", layer.trim_start_matches("sha256:")));
    assert_eq!(listed, "./\n./bin/\n./bin/spread-controller\n./bin/spread-webhook\n");
    let stage = format!(
        "FROM scratch\nCOPY --from=build /src/dist/spread-webhook /src/dist/spread-controller /bin/\n\
         ENV {}\nUSER {}\nCMD {}\n",
        text(&config["Env"][0]),
        text(&config["User"]),
        config["Cmd"].to_string().replace(',', ", "),
    );
    assert!(read("Dockerfile").ends_with(&stage), "{stage}");
}

pub fn readme(cluster: &Cluster) {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let namespace = json!({"metadata": {"name": OURS, "labels": labels}});
    cluster.api.create("/api/v1/namespaces", &namespace).unwrap();
    cluster.run(&docs::block("README.md", "helm install"));
    cluster.run(&docs::block("README.md", "tar -xzf"));
    let printed =
        cluster.run("kubectl apply -f examples/three-zones.yaml && kubectl spread status");
    assert!(printed.contains("default/api  Deployment api"), "{printed}");
    expect_example(cluster);
    cluster.helm_test();
    expect_apart(cluster);
}

/// Each node is a zone.
pub fn expect_apart(cluster: &Cluster) {
    for component in ["webhook", "controller"] {
        let nodes = cluster.nodes_of(component);
        assert!(nodes.len() == 2 && nodes[0] != nodes[1], "{component}: {nodes:?}");
    }
}

/// Admission has placed every pod of examples/three-zones.yaml. It is then removed.
fn expect_example(cluster: &Cluster) {
    let placed = || {
        let pods = cluster.api.list("/api/v1/namespaces/default/pods").into_iter();
        let is_placed = |pod: &Value| {
            pod["status"]["phase"] == "Running"
                && pod["spec"]["affinity"].is_object()
                && pod["metadata"]["labels"][marks::SUBSET].is_string()
        };
        let mut nodes =
            Vec::from_iter(pods.filter(is_placed).map(|pod| text(&pod["spec"]["nodeName"])));
        nodes.sort();
        nodes.join(" ")
    };
    eventually_eq("the placed pods", "node-a node-a node-b node-b node-c node-c", placed);
    cluster.run("kubectl wait --for=condition=Ready ws/api --timeout 2m");
    cluster.run("kubectl delete -f examples/three-zones.yaml && kubectl delete pods --all");
}

pub fn again(cluster: &Cluster) {
    let moving = super::moves::unfinished(cluster);
    for major in [3, 4] {
        uninstall(cluster);
        assert_eq!(moving.pods().len(), 1);
        cluster.run(&format!(
            "{} install {OURS} {RELEASE}.tgz -n {OURS} --set image.repository=$REGISTRY/{OURS}
            kubectl apply -f examples/three-zones.yaml",
            helm(major).display()
        ));
        expect_example(cluster);
    }
}

fn uninstall(cluster: &Cluster) {
    cluster.run(&format!("helm uninstall {OURS} -n {OURS}"));
    eventually_eq("the Leases", 0, || cluster.api.list(LEASES).len());
}

pub fn plain_manifest(cluster: &Cluster) {
    uninstall(cluster);
    let restricted = "pod-security.kubernetes.io/enforce=restricted";
    cluster.run(&format!("kubectl label namespace {OURS} {restricted} --overwrite"));
    cluster.run(&docs::block("docs/install.md", "kubectl apply --server-side"));
    cluster.run("kubectl apply -f examples/three-zones.yaml");
    expect_example(cluster);
    let refusal =
        cluster.try_run("kubectl delete --wait=false -f dist/workload-spread-*.yaml").unwrap_err();
    assert!(refusal.contains("keep-objects.workloadspread.io"), "{refusal}");
    assert!(!cluster.run("kubectl get workloadspreads --all-namespaces -o name").is_empty());
}
