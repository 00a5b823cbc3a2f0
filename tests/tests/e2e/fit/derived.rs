//! A placed pod is what it would be had its template held the subset's settings, although the API
//! server has derived fields from the template by the time that we see it.
//!
//! `FIT_SEED` and `DERIVED_CASES` draw others, and more.

use fastrand::Rng;
use serde_json::{Value, json};
use spread_core::merge;
use spread_tests::{
    Namespace, eventually,
    manifests::{named_spread, named_workload, with},
    variable,
};

use crate::SANDBOX;

const FAILURES: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// Two of each thing that admission derives fields from, named after the namespace.
fn furnish(ns: &Namespace<'_>, has_limit_range: bool) {
    for (i, name) in [1, 2].map(|i| (i, format!("{}-{i}", ns.name))) {
        let metadata = json!({"name": name});
        let scheduling = json!({"nodeSelector": {&name: "yes"}, "tolerations": [{"key": name, "operator": "Exists"}]});
        let class = json!({"metadata": metadata, "handler": "h", "overhead": {"podFixed": {"cpu": format!("{i}0m")}}, "scheduling": scheduling});
        ns.api.create("/apis/node.k8s.io/v1/runtimeclasses", &class).unwrap();
        let policy = if i == 1 { "Never" } else { "PreemptLowerPriority" };
        let class = json!({"metadata": metadata, "value": i, "preemptionPolicy": policy});
        ns.api.create("/apis/scheduling.k8s.io/v1/priorityclasses", &class).unwrap();
        ns.create(&json!({"kind": "ServiceAccount", "metadata": metadata, "imagePullSecrets": [metadata], "automountServiceAccountToken": i == 1}));
    }
    if has_limit_range {
        let limits = json!([{"type": "Container", "default": {"cpu": "700m", "memory": "2Gi"}, "defaultRequest": {"cpu": "50m"}}]);
        ns.create(&json!({"kind": "LimitRange", "metadata": {"name": "usual"}, "spec": {"limits": limits}}));
    }
    let last = format!("{}-2", ns.name);
    let using = json!({"runtimeClassName": last, "priorityClassName": last, "serviceAccountName": last, "containers": [{"name": "main", "image": "app"}]});
    eventually("admission to know of them", || {
        let spec = dry_run(ns, json!({"spec": using}))?;
        let is_limited = spec["containers"][0]["resources"]["limits"].is_object();
        (is_limited == has_limit_range).then_some(()).ok_or(spec.to_string())
    });
}

/// Some of the settings of a template, or of a patch.
fn settings(rng: &mut Rng, prefix: &str) -> Value {
    let mut spec = json!({"containers": [{"name": "main"}]});
    for field in ["runtimeClassName", "priorityClassName", "serviceAccountName"] {
        if rng.u8(..3) == 0 {
            spec[field] = json!(format!("{prefix}-{}", rng.u8(1..=2)));
        }
    }
    for field in ["automountServiceAccountToken", "hostNetwork"] {
        if rng.u8(..4) == 0 {
            spec[field] = json!(rng.bool());
        }
    }
    if rng.u8(..5) == 0 {
        spec["imagePullSecrets"] = json!([{"name": format!("own-{}", rng.u8(..2))}]);
    }
    for (kind, amounts) in [("requests", ["100m", "400m"]), ("limits", ["400m", "900m"])] {
        if rng.bool() {
            spec["containers"][0]["resources"][kind] = json!({"cpu": rng.choice(amounts)});
        }
    }
    spec
}

fn tolerations(rng: &mut Rng) -> Vec<Value> {
    let of = |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": rng.u8(1..60)});
    let all = FAILURES.map(of).into_iter().chain([json!({"key": "spot", "operator": "Exists"})]);
    all.collect::<Vec<_>>().into_iter().filter(|_| rng.u8(..3) == 0).collect()
}

/// The spec of the pod that the API server would store, but for what is random or in no set order.
fn dry_run(ns: &Namespace<'_>, pod: Value) -> Result<Value, String> {
    let pod = with(pod, json!({"metadata": {"name": "pod"}}));
    let stored = ns.api.create(&format!("{}?dryRun=All", ns.path("Pod", "")), &pod);
    let mut spec = stored.map_err(|refusal| refusal.message)?["spec"].take();
    // The first toleration of a taint counts, so those of one key keep their order.
    spec["tolerations"].as_array_mut().unwrap().sort_by_key(|one| one["key"].to_string());
    let token = spec["volumes"][0]["name"].as_str().unwrap_or("no token");
    Ok(serde_json::from_str(&spec.to_string().replace(token, "token")).unwrap())
}

#[test]
fn a_placed_pod_is_what_a_template_with_the_subsets_settings_gives() {
    let mut rng = Rng::with_seed(variable("FIT_SEED").unwrap_or(0));
    let cases = variable("DERIVED_CASES").unwrap_or(12);
    let mut admitted = 0;
    for has_limit_range in [false, true] {
        let ns = Namespace::new(&SANDBOX);
        furnish(&ns, has_limit_range);
        for name in (0..cases / 2).map(|i| format!("case-{i}")) {
            let mut spec =
                with(settings(&mut rng, &ns.name), json!({"tolerations": tolerations(&mut rng)}));
            spec["containers"][0]["image"] = json!("app:1");
            spec["containers"][0]["ports"] = json!([{"containerPort": 80}]);
            let (added, patch) =
                (tolerations(&mut rng), json!({"spec": settings(&mut rng, &ns.name)}));
            let subsets = json!([{"name": "a", "tolerations": added, "patch": patch}]);
            ns.create(&with(
                named_spread(&name, "ReplicaSet", "-"),
                json!({"spec": {"subsets": subsets}}),
            ));
            let set = with(
                named_workload(&name, "ReplicaSet", 0),
                json!({"spec": {"template": {"spec": spec}}}),
            );
            let set = ns.create(&set);

            let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": set["metadata"]["uid"], "controller": true});
            let template = &set["spec"]["template"];
            let placed = dry_run(
                &ns,
                with(template.clone(), json!({"metadata": {"ownerReferences": [owner]}})),
            );
            let mut holding = json!({"spec": spec});
            holding["spec"]["tolerations"].as_array_mut().unwrap().extend(added);
            merge::apply(&mut holding, &patch).unwrap();
            assert_eq!(placed, dry_run(&ns, holding), "{spec} in {subsets}");
            admitted += u64::from(placed.is_ok());
        }
        ns.kubectl(&["delete", "workloadspreads,replicasets", "--all", "--wait=false"]).unwrap();
    }
    println!("{admitted} of {cases} pods were admitted, and the others refused in the same words");
    assert!(admitted > cases / 2);
}
