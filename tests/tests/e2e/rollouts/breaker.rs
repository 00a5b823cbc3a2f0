//! Whatever keeps a pod out of its subset, the workload runs.

use serde_json::{Value, json};
use spread_core::api::{SubsetCondition, marks};
use spread_tests::{
    eventually, eventually_eq,
    manifests::{term, with},
};

use super::{Pools, SANDBOX};

impl Pools {
    /// Gives the namespace's workloads a policy with these subsets, and with a wait if one is given.
    fn cover(&self, limits: &str, wait: Option<u32>) {
        let mut template = self.spread("Deployment", limits, wait)["spec"].take();
        template.as_object_mut().unwrap().remove("targetRef");
        let namespaces = json!({"matchLabels": {"kubernetes.io/metadata.name": self.name}});
        let spec = json!({"namespaceSelector": namespaces, "workloads": {"kinds": ["Deployment", "StatefulSet"]}, "template": template});
        let metadata = json!({"name": self.name});
        let policy = json!({"apiVersion": "workloadspread.io/v1alpha1", "kind": "SpreadPolicy", "metadata": metadata, "spec": spec});
        self.api.create("/apis/workloadspread.io/v1alpha1/spreadpolicies", &policy).unwrap();
    }

    /// Adds a node of no pool that holds several pods, and returns its name.
    fn add_large_node(&self) -> String {
        let name = format!("large-{}", self.name);
        SANDBOX.add_node(
            &name,
            json!({"tenant": self.name}),
            json!([{"key": self.name, "effect": "NoSchedule"}]),
        );
        name
    }

    fn tolerant(&self, kind: &str, size: u64, spec: Value) -> Value {
        let spec = with(spec, json!({"tolerations": [{"key": self.name}]}));
        with(self.workload(kind, size), json!({"spec": {"template": {"spec": spec}}}))
    }

    fn restart(&self) {
        self.pods().iter().for_each(|pod| self.delete("Pod", &pod.id.name));
    }

    fn expect_ready_on(&self, node: &str, count: usize) {
        eventually_eq("the ready pods there", count, || {
            self.pods()
                .iter()
                .filter(|pod| pod.is_ready() && pod.node.as_deref() == Some(node))
                .count()
        });
    }

    fn expect_probe(&self, subset: usize, reason: &str) {
        eventually_eq("the probe", Some(reason.to_owned()), || {
            let entry = self.status().subset_statuses.swap_remove(subset);
            entry.condition(SubsetCondition::PROBE).map(|probe| probe.reason.clone())
        });
    }
}

#[test]
fn a_running_pod_that_no_node_of_a_policys_pools_holds_restarts_without_a_wait() {
    let sidecar = json!({"name": "proxy", "image": "proxy", "restartPolicy": "Always", "resources": {"requests": {"cpu": "500m"}}});
    for spec in
        [json!({"initContainers": [sidecar]}), json!({"resources": {"requests": {"cpu": "2"}}})]
    {
        let pools = Pools::new(&[1, 1]);
        let large = pools.add_large_node();
        pools.create(&pools.tolerant("Deployment", 2, spec));
        pools.expect_ready_on(&large, 2);
        pools.cover("30% -", None);
        pools.expect_event("SubsetUnschedulable", "none of them may hold the pod");
        let before = pools.uids();
        pools.restart();
        eventually_eq("the old pods are gone", true, || pools.uids().is_disjoint(&before));
        pools.expect_ready_on(&large, 2);
        assert_eq!(pools.events("PodsRescheduled"), 0);
    }
}

#[test]
fn a_policys_pod_runs_where_its_device_is() {
    let pools = Pools::new(&[1, 1]);
    let (large, name, api) = (pools.add_large_node(), &pools.name, "/apis/resource.k8s.io/v1");
    let create = |path: &str, spec: Value| {
        let object = json!({"metadata": {"name": name}, "spec": spec});
        pools.api.create(&format!("{api}/{path}"), &object).unwrap();
    };
    create("deviceclasses", json!({}));
    let pool = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
    create(
        "resourceslices",
        json!({"driver": "gpu.example.com", "nodeName": large, "pool": pool, "devices": [{"name": "gpu"}]}),
    );
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": name}});
    create(
        &format!("namespaces/{name}/resourceclaims"),
        json!({"devices": {"requests": [request]}}),
    );
    pools.cover("30% -", Some(1));
    let claims = json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": name}]});
    pools.create(&pools.tolerant("Deployment", 1, claims));
    pools.expect_event("SubsetUnschedulable", "cannot allocate all claims");
    pools.expect_ready_on(&large, 1);
}

#[test]
fn a_policys_pod_runs_where_its_storage_class_has_a_volume() {
    let pools = Pools::new(&[1, 1]);
    let (large, name) = (pools.add_large_node(), &pools.name);
    let class = json!({"metadata": {"name": name}, "provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"});
    pools.api.create("/apis/storage.k8s.io/v1/storageclasses", &class).unwrap();
    let outside = json!({"matchExpressions": [{"key": "pool", "operator": "DoesNotExist"}]});
    let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteOnce"]);
    let volume = json!({"storageClassName": name, "capacity": size, "accessModes": modes, "local": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [outside]}}});
    pools
        .api
        .create("/api/v1/persistentvolumes", &json!({"metadata": {"name": name}, "spec": volume}))
        .unwrap();
    pools.cover("30% -", Some(1));
    let claim =
        json!({"storageClassName": name, "accessModes": modes, "resources": {"requests": size}});
    let claims = json!({"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}]});
    pools.create(&with(pools.tolerant("StatefulSet", 1, json!({})), json!({"spec": claims})));
    pools.expect_event("SubsetUnschedulable", "persistent volumes");
    pools.expect_ready_on(&large, 1);
}

#[test]
fn a_subset_whose_pods_the_api_server_refuses_closes_without_a_wait() {
    let privileged = json!({"hostPID": true});
    let over_budget =
        json!({"containers": [{"name": "main", "resources": {"requests": {"cpu": "900m"}}}]});
    for (kind, patch, words) in [
        ("Deployment", privileged.clone(), "PodSecurity"),
        ("StatefulSet", privileged, "PodSecurity"),
        ("Deployment", over_budget, "aggregate container requests"),
    ] {
        let pools = Pools::new(&[2, 2]);
        let labels =
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
        pools.api.patch(&format!("/api/v1/namespaces/{}", pools.name), &labels).unwrap();
        let mut spread = pools.spread(kind, "50% 50%", Some(3600));
        spread["spec"]["subsets"][0]["patch"] = json!({"spec": patch});
        pools.create(&spread);
        let budget = json!({"resources": {"requests": {"cpu": "600m"}}, "containers": super::containers("app:1", "500m")});
        pools.create(&pools.tolerant(kind, 2, budget));
        pools.expect_serving("0/2");
        pools.expect_event("SubsetUnschedulable", words);
    }
}

#[test]
fn a_refusal_that_no_subset_causes_closes_none_and_the_controller_can_make_no_pod() {
    let pools = Pools::new(&[1, 1]);
    pools.create(&pools.spread("Deployment", "50% 50%", Some(1)));
    pools.create(&pools.tolerant("Deployment", 2, json!({"serviceAccountName": "late"})));
    pools.expect_condition(
        "WorkloadSpread",
        "Ready",
        "PodsRefused",
        "serviceaccount \"late\" not found",
    );
    assert_eq!(pools.events("SubsetUnschedulable"), 0);

    let controller = "--as=system:serviceaccount:workload-spread:workload-spread-controller";
    let refusal = pools.kubectl(&["run", "real", "--image=app", controller]).unwrap_err();
    assert!(refusal.contains("may create pods only as dry runs"), "{refusal}");
}

#[test]
fn one_pod_probes_a_closed_subset_and_reopens_it_by_getting_a_node() {
    for kind in ["Deployment", "StatefulSet"] {
        let pools = Pools::new(&[0, 4]);
        let mut spread = pools.spread(kind, "3 -", Some(3));
        spread["spec"]["scheduleStrategy"]["adaptive"]["unschedulableSeconds"] = json!(1);
        pools.create(&spread);
        pools.create(&with(
            pools.workload(kind, 1),
            json!({"spec": {"podManagementPolicy": (kind == "StatefulSet").then_some("Parallel")}}),
        ));
        pools.expect_serving("0/1");
        pools.expect_probe(0, "ProbeAllowed");
        let only = pools.uids();
        pools.restart();
        let pod = eventually("its replacement", || {
            pools.pods().into_iter().find(|pod| !only.contains(&pod.uid)).ok_or(String::new())
        });
        assert_eq!(pod.subset_in("web"), Some("b"), "the only pod is no probe");

        pools.scale(kind, 4);
        eventually_eq("the ready pods", "0/4", || {
            assert!(pools.pods_in("a").len() <= 1, "more than a probe waits");
            pools.serving()
        });
        pools.expect_event("PodsRescheduled", "it found no node in its subset");
        pools.add_node('a');
        pools.expect_probe(0, "ProbeAllowed");
        pools.delete("Pod", &pools.pods().iter().min_by_key(|pod| &pod.id.name).unwrap().id.name);
        pools.expect_serving("1/3");
        pools.expect_event("RecoverSchedulable", "Subset a takes pods again");
    }
}

#[test]
fn a_pod_passes_over_an_empty_fallback_and_a_full_one() {
    let pools = Pools::new(&[0, 0, 1, 2]);
    let mut spread = pools.spread("Deployment", "- - - -", Some(1));
    spread["spec"]["subsets"][0]["fallback"] = json!(["b", "c", "d"]);
    pools.deploy(&spread, 3, json!({}));
    assert_eq!(pools.serving(), "0/0/1/2");
    pools.expect_closed(&[true, false, true, false]);
}

#[test]
fn the_pods_of_a_subset_that_is_closed_by_hand_keep_off_it_while_any_other_node_has_room() {
    let pools = Pools::new(&[1, 6, 3]);
    let mut spread = pools.spread("Deployment", "1 -", None);
    spread["spec"]["subsets"][1]["closed"] = json!(true);
    pools.deploy(&spread, 4, json!({}));
    assert_eq!(pools.serving(), "1/0/3");
    let is_kept_off = |pod: &&Value| pod["metadata"]["annotations"][marks::KEPT_OFF] == "web";
    assert_eq!(pools.list("Pod").iter().filter(is_kept_off).count(), 3);
    pools.scale("Deployment", 5);
    pools.expect_serving("1/1/3");
}

#[test]
fn a_pool_whose_tolerated_taint_looks_like_one_of_kubernetes_own_is_not_down() {
    let (pools, key) = (Pools::new(&[]), "node.kubernetes.io/lifecycle");
    let taint = json!([{"key": key, "value": "spot", "effect": "NoSchedule"}]);
    SANDBOX.add_node(&pools.name, json!({"tenant": pools.name}), taint);
    let subset = json!({"name": "spot", "requiredNodeSelectorTerm": term("tenant", &pools.name), "tolerations": [{"key": key, "value": "spot"}]});
    pools.deploy(
        &with(pools.spread("Deployment", "-", None), json!({"spec": {"subsets": [subset]}})),
        1,
        json!({}),
    );
    pools.expect_condition("WorkloadSpread", "NodesMatched", "NodesFound", "");
}
