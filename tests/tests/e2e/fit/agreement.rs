//! The real scheduler agrees with the rule for fit, on seeded pods, subsets, taints and volumes.
//!
//! `FIT_SEED` and `FIT_CASES` draw others, and more.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::{Value, from_value, json};
use spread_core::{
    objects::Node,
    placement::{Fit, Needs, Placement, inject},
    spread::Spread,
};
use spread_shared::cluster::Client;
use spread_tests::{
    Namespace, RUNTIME, eventually,
    manifests::{ZONE, spread, with},
    sandbox::Cluster,
    variable,
};

use super::{add_disk, await_bound};

const LABELS: [(&str, [&str; 3]); 3] =
    [(ZONE, ["zone-a", "zone-b", "zone-c"]), ("tier", ["x", "y", "z"]), ("cores", ["2", "4", "8"])];
const TAINTS: [&str; 2] = ["spot", "gpu"];

struct Draw(Rng);

impl Draw {
    fn one_in(&mut self, odds: u8) -> bool {
        self.0.u8(..odds) == 0
    }

    fn label(&mut self) -> (&'static str, &'static str) {
        let (key, values) = self.0.choice(LABELS).unwrap();
        (key, self.0.choice(values).unwrap())
    }

    fn several(&mut self, most: usize, one: impl Fn(&mut Self) -> Value) -> Value {
        (0..self.0.usize(1..=most)).map(|_| one(self)).collect()
    }

    fn term(&mut self) -> Value {
        let requirement = |draw: &mut Self| {
            let (key, values) = draw.0.choice(LABELS).unwrap();
            let (operator, values) = match draw.0.u8(..10) {
                0 => ("Exists", json!([])),
                1 => ("DoesNotExist", json!([])),
                2 if key == "cores" => (draw.0.choice(["Gt", "Lt"]).unwrap(), json!(["4"])),
                other => {
                    let values = draw.several(2, |draw| json!(draw.0.choice(values)));
                    (if other < 5 { "NotIn" } else { "In" }, values)
                }
            };
            json!({"key": key, "operator": operator, "values": values})
        };
        json!({"matchExpressions": self.several(2, requirement)})
    }

    fn tolerations(&mut self) -> Value {
        self.several(2, |draw| {
            let (key, effect) =
                (draw.0.choice(TAINTS), draw.0.choice(["", "NoSchedule", "NoExecute"]));
            match draw.0.choice(["", "yes", "no"]).unwrap() {
                "" => json!({"key": key, "effect": effect, "operator": "Exists"}),
                value => json!({"key": key, "effect": effect, "value": value}),
            }
        })
    }

    /// Some of the fields that say where a pod runs.
    fn spec(&mut self, odds: u8) -> Value {
        let mut spec = json!({});
        if self.one_in(odds) {
            let (key, value) = self.label();
            spec["nodeSelector"] = json!({key: value});
        }
        if self.one_in(odds) {
            let required = json!({"nodeSelectorTerms": self.several(2, Self::term)});
            spec["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
        }
        if self.one_in(odds) {
            spec["tolerations"] = self.tolerations();
        }
        spec
    }

    fn pod(&mut self, app: &str) -> Value {
        let mut spec =
            with(self.spec(3), json!({"containers": [{"name": "main", "image": "app"}]}));
        if self.one_in(4) {
            spec["topologySpreadConstraints"] = json!([{
                "topologyKey": ZONE, "maxSkew": 1, "minDomains": self.0.u8(1..=3),
                "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": app}},
                "nodeAffinityPolicy": self.0.choice(["Honor", "Honor", "Ignore"]),
                "nodeTaintsPolicy": self.0.choice(["Honor", "Ignore"]),
            }]);
        }
        if self.one_in(4) {
            spec["volumes"] =
                json!([{"name": "data", "persistentVolumeClaim": {"claimName": app}}]);
        }
        json!({"kind": "Pod", "metadata": {"generateName": format!("{app}-"), "labels": {"app": app}}, "spec": spec})
    }

    fn subset(&mut self) -> Value {
        let mut subset = json!({"name": "a", "requiredNodeSelectorTerm": self.term()});
        if self.one_in(2) {
            subset["tolerations"] = self.tolerations();
        }
        if self.one_in(3) {
            subset["patch"] = json!({"spec": self.spec(2)});
        } else if self.one_in(8) {
            subset["patch"] = json!({"spec": {"nodeSelector": {"$patch": "delete"}}});
        }
        subset
    }

    fn add_node(&mut self, cluster: &Cluster, name: &str) {
        let labels = (0..4).map(|_| self.label()).collect();
        let taint = |draw: &mut Self| {
            let effect =
                draw.0.choice(["NoSchedule", "NoSchedule", "NoExecute", "PreferNoSchedule"]);
            json!([{"key": draw.0.choice(TAINTS), "value": "yes", "effect": effect}])
        };
        let taints = if self.one_in(4) { json!([]) } else { taint(self) };
        cluster.add_node(name, labels, taints);
    }
}

#[test]
fn what_fits_is_bound_and_what_can_never_fit_is_not() {
    let mut draw = Draw(Rng::with_seed(variable("FIT_SEED").unwrap_or(0)));
    let cluster = Cluster::start(true);
    (0..10).for_each(|i| draw.add_node(&cluster, &format!("drawn-{i}")));
    let nodes: Vec<Node> = from_value(cluster.api.list("/api/v1/nodes").into()).unwrap();
    let ns = Namespace::labelled(&cluster.api, json!({}));

    let cases = (0..variable("FIT_CASES").unwrap_or(120)).map(|i| {
        let app = format!("case-{i}");
        let pod = draw.pod(&app);
        if pod["spec"]["volumes"].is_array() {
            add_disk(&ns, &app, draw.term());
        }
        (app, pod, draw.subset())
    });
    let cases: Vec<_> = cases.collect();
    await_bound(&ns);

    let client = Client::from(cluster.api.0.clone());
    let judged = cases.iter().map(|(app, template, subset)| {
        let spread: Spread =
            from_value(with(spread("Job", "-"), json!({"spec": {"subsets": [subset]}}))).unwrap();
        let layout = spread.in_force().unwrap();
        let claims =
            RUNTIME.block_on(client.claims(&ns.name, &BTreeSet::from([app.clone()]))).unwrap();
        let fit =
            Needs::of(template, layout.subsets.first()).with_volumes(&claims).fit(nodes.iter());
        let mut pod = template.clone();
        let placement = Placement { subset: Some(0), ..Placement::default() };
        inject::apply(&mut pod, None, "web", layout, &placement).unwrap();
        // Below minDomains, each of up to two zones still takes one pod.
        let has_rule = template["spec"]["topologySpreadConstraints"].is_array();
        let count = if has_rule && fit != Fit::Fits { 3 } else { 1 };
        (0..count).for_each(|_| drop(ns.create(&pod)));
        fit
    });
    let judged: Vec<_> = judged.collect();

    let disagreements = || {
        let all = ns.list("Pod");
        let disagrees = |((app, ..), fit): &(&(String, Value, Value), &Fit)| {
            let mut pods = all.iter().filter(|pod| pod["metadata"]["labels"]["app"] == **app);
            match fit {
                Fit::Fits => !pods.all(|pod| pod["spec"]["nodeName"].is_string()),
                _ => !pods.any(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable"),
            }
        };
        let first = cases.iter().zip(&judged).find(disagrees);
        first
            .map_or(Ok(()), |((_, pod, subset), fit)| Err(format!("{fit:?} for {pod} in {subset}")))
    };
    eventually("the scheduler to agree", disagreements);

    let count = |text: &str| judged.iter().filter(|fit| format!("{fit:?}").contains(text)).count();
    let kinds =
        ["Fits", "NoNodeYet", "Never", "has a taint", "volume of claim", "minDomains", "patch"];
    println!("{:?}", kinds.map(|kind| (kind, count(kind))));
    assert!(kinds.into_iter().all(|kind| count(kind) > 0), "the draw lacks a kind of case");
}
