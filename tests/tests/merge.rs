//! Our strategic merge against `kubectl patch --local --type=strategic`.
//!
//! `MERGE_CASES=5000` runs more random patches.

#![allow(clippy::unwrap_used)]

use std::process::Command;

use fastrand::Rng;
use serde_json::{Map, Value, json};
use spread_tests::sandbox::{output, tools};

#[track_caller]
fn assert_same_as_kubectl(case: &str, pod: &Value, patch: &Value) -> bool {
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    serde_json::to_writer(&file, pod).unwrap();
    let mut kubectl = Command::new(tools().join("kubectl"));
    kubectl.args([
        "patch",
        "--local",
        "--type=strategic",
        "-o",
        "json",
        "-p",
        &patch.to_string(),
        "-f",
    ]);
    let theirs = output(kubectl.arg(file.path()).env("KUBECONFIG", "/dev/null"));
    let theirs = theirs.map(|text| serde_json::from_str::<Value>(&text).unwrap());

    let mut patched = pod.clone();
    let ours = spread_core::merge::apply(&mut patched, patch).map(|()| patched);
    let show = |result: Result<&Value, String>| result.map_or_else(|error| error, Value::to_string);
    assert!(
        ours.as_ref().ok() == theirs.as_ref().ok(),
        "{case}\npod:     {pod}\npatch:   {patch}\nkubectl: {}\nours:    {}",
        show(theirs.as_ref().map_err(String::clone)),
        show(ours.as_ref().map_err(ToString::to_string)),
    );
    ours.is_ok()
}

fn pod(metadata: Value, spec: Value) -> Value {
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    pod["metadata"]["name"] = json!("p");
    pod
}

#[test]
fn a_table_of_patches() {
    let names = |names: &str| names.chars().map(|name| json!({"name": name})).collect::<Value>();
    let main = json!({
        "name": "a", "args": ["x"], "env": names("ABC"), "ports": [{"containerPort": 80, "protocol": "TCP"}],
        "volumeMounts": [{"mountPath": "/m", "name": "v"}], "volumeDevices": [{"devicePath": "/d", "name": "v"}],
        "resources": {"limits": {"cpu": "1"}, "claims": names("c")},
    });
    let claim = |metadata: Value| json!({"name": "e", "ephemeral": {"volumeClaimTemplate": {"metadata": metadata}}});
    let pod = pod(
        json!({"labels": {"k": "v"}, "finalizers": ["f", "g"], "ownerReferences": [{"uid": "1", "name": "o"}]}),
        json!({
            "containers": [main, {"name": "b"}], "initContainers": names("i"), "ephemeralContainers": names("e"),
            "volumes": [{"name": "v", "emptyDir": {}}, claim(json!({"finalizers": ["f"]}))],
            "imagePullSecrets": names("s"), "schedulingGates": names("g"), "resourceClaims": names("r"),
            "hostAliases": [{"ip": "127.0.0.1", "hostnames": ["h"]}], "nodeSelector": {"k": "v"},
            "topologySpreadConstraints": [{"topologyKey": "z", "maxSkew": 1}], "tolerations": [{"key": "t"}],
        }),
    );
    let spec = |spec: Value| json!({"spec": spec});
    let container = |mut fields: Value| {
        fields["name"] = json!("a");
        spec(json!({"containers": [fields]}))
    };

    let valid = [
        json!({"metadata": {"labels": {"k": null, "new": "v"}, "annotations": {"a": "b", "c": null}}}),
        json!({"metadata": {"labels": {"$patch": "replace", "only": "v"}}}),
        json!({"metadata": {"finalizers": ["h", "f"], "ownerReferences": [{"uid": "2"}, {"uid": "1", "kind": "K"}]}}),
        json!({"metadata": {"$deleteFromPrimitiveList/finalizers": ["f"]}}),
        json!({"metadata": {"$setElementOrder/finalizers": ["g", "h", "f"], "finalizers": ["h"]}}),
        spec(
            json!({"nodeSelector": {"$patch": "delete"}, "affinity": {"nodeAffinity": {"$patch": "delete"}}}),
        ),
        spec(
            json!({"containers": names("c"), "initContainers": names("j"), "ephemeralContainers": names("f")}),
        ),
        spec(
            json!({"imagePullSecrets": names("t"), "schedulingGates": names("h"), "resourceClaims": names("q")}),
        ),
        spec(json!({"containers": names("ba")})),
        spec(json!({"containers": [{"name": "a", "$patch": "delete"}]})),
        spec(json!({"containers": [{"$patch": "replace"}, {"name": "z"}]})),
        spec(json!({"containers": null, "tolerations": [{"key": "u"}]})),
        spec(json!({"$setElementOrder/containers": names("bca"), "containers": names("c")})),
        spec(
            json!({"volumes": [{"name": "v", "$retainKeys": ["name", "secret"], "secret": {"secretName": "s"}}]}),
        ),
        spec(json!({"volumes": [claim(json!({"finalizers": ["g"]}))]})),
        spec(
            json!({"hostAliases": [{"ip": "127.0.0.1", "hostnames": ["i"]}, {"ip": "127.0.0.2"}]}),
        ),
        spec(
            json!({"topologySpreadConstraints": [{"topologyKey": "z", "maxSkew": 2}, {"topologyKey": "h"}]}),
        ),
        container(
            json!({"args": ["y"], "resources": {"limits": {"memory": "1Gi"}, "claims": names("d")}}),
        ),
        container(
            json!({"env": [{"name": "C", "value": "1"}, {"name": "D"}, {"name": "A", "$patch": "delete"}]}),
        ),
        container(
            json!({"ports": [{"containerPort": 80, "protocol": "UDP"}, {"containerPort": 81}]}),
        ),
        container(
            json!({"volumeMounts": [{"mountPath": "/n"}], "volumeDevices": [{"devicePath": "/e"}]}),
        ),
    ];
    let invalid = [
        spec(json!({"containers": [{"image": "nameless"}]})),
        spec(json!({"containers": [{"$patch": "merge"}]})),
        spec(json!({"containers": [{"$patch": "delete"}]})),
        spec(json!({"nodeSelector": {"$patch": "unknown"}})),
        spec(json!({"volumes": [{"name": "v", "$retainKeys": ["name"], "secret": {}}]})),
        spec(json!({"$setElementOrder/containers": names("ab"), "containers": names("ba")})),
        spec(json!({"$setElementOrder/containers": "a"})),
    ];
    for (patches, applies) in [(&valid[..], true), (&invalid[..], false)] {
        for patch in patches {
            assert_eq!(assert_same_as_kubectl("table", &pod, patch), applies, "{patch}");
        }
    }
}

#[test]
fn seeded_random_patches() {
    let cases = std::env::var("MERGE_CASES").map_or(80, |cases| cases.parse().unwrap());
    let applied = (0..cases).filter(|seed| {
        let mut live = Random { rng: Rng::with_seed(*seed), is_patch: false };
        let (pod, mut random) =
            (pod(live.metadata(), live.spec()), Random { is_patch: true, ..live });
        assert_same_as_kubectl(
            &format!("seed {seed}"),
            &pod,
            &json!({"metadata": random.metadata(), "spec": random.spec()}),
        )
    });
    assert!(
        applied.count() as u64 > cases / 2,
        "most patches should be valid, or little is compared"
    );
}

/// Makes pods and patches from few names, so that the two overlap.
struct Random {
    rng: Rng,
    is_patch: bool,
}

impl Random {
    fn one_in(&mut self, n: u32) -> bool {
        self.rng.u32(..n) == 0
    }

    fn directive(&mut self, one_in: u32) -> bool {
        self.is_patch && self.one_in(one_in)
    }

    fn names(&mut self) -> Vec<String> {
        let mut names = ["a", "b", "c", "d", "e"].map(String::from).to_vec();
        self.rng.shuffle(&mut names);
        names.truncate(self.rng.usize(1..=4));
        names
    }

    fn map(&mut self) -> Value {
        let mut map: Map<_, _> = self
            .names()
            .into_iter()
            .map(|name| (name, json!((!self.directive(4)).then(|| self.rng.u8(..3).to_string()))))
            .collect();
        if self.directive(8) {
            map.insert("$patch".into(), json!(self.rng.choice(["replace", "delete"])));
        }
        map.into()
    }

    /// Sets, deletes or leaves out a field.
    fn maybe(&mut self, object: &mut Value, field: &str, make: impl FnOnce(&mut Self) -> Value) {
        if self.directive(15) {
            object[field] = Value::Null;
        } else if !self.one_in(3) {
            object[field] = make(self);
        }
    }

    fn keyed_list(
        &mut self,
        object: &mut Value,
        field: &str,
        key: &str,
        item: fn(&mut Self) -> Value,
    ) {
        let mut names = self.names();
        let mut items: Vec<_> = names
            .iter()
            .map(|name| {
                let mut item =
                    if self.directive(5) { json!({"$patch": "delete"}) } else { item(self) };
                item[key] = json!(name);
                item
            })
            .collect();
        if self.directive(12) {
            items.insert(self.rng.usize(..=items.len()), json!({"$patch": "replace"}));
        }
        self.maybe(object, field, |_| items.into());
        if self.directive(4) && object.get(field).is_none_or(Value::is_array) {
            for name in
                self.names().into_iter().filter(|name| !names.contains(name)).collect::<Vec<_>>()
            {
                names.insert(self.rng.usize(..=names.len()), name);
            }
            if self.one_in(10) {
                names.reverse();
            }
            object[format!("$setElementOrder/{field}")] =
                names.iter().map(|name| json!({key: name})).collect();
        }
    }

    fn metadata(&mut self) -> Value {
        let mut metadata = json!({});
        self.maybe(&mut metadata, "labels", Self::map);
        // Never both: Kubernetes applies the two in no fixed order.
        if self.directive(3) {
            metadata["$deleteFromPrimitiveList/finalizers"] = json!(self.names());
        } else {
            self.maybe(&mut metadata, "finalizers", |random| json!(random.names()));
        }
        metadata
    }

    fn spec(&mut self) -> Value {
        let mut spec = json!({});
        self.maybe(&mut spec, "nodeSelector", Self::map);
        self.maybe(&mut spec, "tolerations", |random| {
            random.names().iter().map(|key| json!({"key": key})).collect()
        });
        self.keyed_list(&mut spec, "containers", "name", Self::container);
        self.keyed_list(&mut spec, "volumes", "name", Self::volume);
        spec
    }

    fn container(&mut self) -> Value {
        let mut container = json!({});
        self.maybe(&mut container, "args", |random| json!(random.names()));
        self.maybe(&mut container, "resources", |random| json!({"limits": random.map()}));
        self.keyed_list(
            &mut container,
            "env",
            "name",
            |random| json!({"value": random.rng.u8(..).to_string()}),
        );
        self.keyed_list(
            &mut container,
            "volumeMounts",
            "mountPath",
            |random| json!({"readOnly": random.rng.bool()}),
        );
        container
    }

    fn volume(&mut self) -> Value {
        let source = self.rng.choice(["emptyDir", "secret", "configMap"]).unwrap();
        let mut volume = json!({source: {}});
        if self.directive(2) {
            volume["$retainKeys"] = json!(["name", if self.one_in(20) { "other" } else { source }]);
        }
        volume
    }
}
