//! Updating unit by unit, and what a grid adds to its objects' metadata.

use serde_json::{Value, json};
use spread_tests::{Namespace, eventually_eq, sandbox::UNREADY};

use super::{
    EXTENDED, assert_settled,
    grid::{KIND, expect_units, grid, units},
};
use crate::exclusive::exclusive;

fn label_pods(ns: &Namespace<'_>, labels: Value) {
    ns.patch(KIND, json!({"spec": {"template": {"template": {"metadata": {"labels": labels}}}}}));
}

#[test]
fn a_bad_template_stops_at_one_unit_also_across_a_restart_and_the_next_goes_through() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    ns.create(&grid(json!({"units": units(&["a", "b", "c"]), "maxUpdatingUnits": 1, "template": {"replicas": 1}})));
    expect_units(&ns, "a Ready 1/1; b Ready 1/1; c Ready 1/1; 3 3 3");
    let spared = || ["web-b-0", "web-c-0"].map(|pod| ns.get("Pod", pod)["metadata"]["uid"].take());
    let before = spared();

    label_pods(&ns, json!({UNREADY: "true"}));
    expect_units(&ns, "a Unready 0/1; b Updating 1/1; c Updating 1/1; 3 2 0");
    sandbox.product.kill_controller(&sandbox);
    sandbox.product.start_controller(&sandbox);
    // One that waits for its turn still scales, with the pods that it has.
    ns.patch(
        KIND,
        json!({"spec": {"units": [{"name": "a"}, {"name": "b", "replicas": 2}, {"name": "c"}]}}),
    );
    expect_units(&ns, "a Unready 0/1; b Updating 2/2; c Updating 1/1; 3 2 0");
    assert_settled(&ns, KIND);

    label_pods(&ns, json!({UNREADY: null}));
    expect_units(&ns, "a Ready 1/1; b Ready 2/2; c Ready 1/1; 3 3 3");
    assert_eq!(spared(), before);
    label_pods(&ns, json!({"v": "2"}));
    expect_units(&ns, "a Ready 1/1; b Ready 2/2; c Ready 1/1; 3 3 3");
    assert!(ns.pods().iter().all(|pod| pod.labels.contains_key("v")));
}

#[test]
fn labels_and_annotations_are_kept_on_each_kind_of_object_and_restart_nothing() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&grid(json!({"units": units(&["a"])})));
    expect_units(&ns, "a Ready 2/2; 1 1 1");
    let (running, added) = (
        ns.uids(),
        |text| json!({"labels": {"team": text}, "annotations": {"example.com/note": text}}),
    );
    let found = || {
        [("StatefulSet", "web-a"), ("Service", "web-a"), ("Service", "web-a-headless")].map(
            |(kind, name)| {
                let metadata = ns.get(kind, name)["metadata"].take();
                format!(
                    "{} {}",
                    metadata["labels"]["team"], metadata["annotations"]["example.com/note"]
                )
                .replace('"', "")
            },
        )
    };
    ns.patch(KIND, json!({"spec": {"statefulSetMetadata": added("x"), "serviceMetadata": added("y"), "headlessServiceMetadata": added("z")}}));
    eventually_eq("the metadata", ["x x", "y y", "z z"], found);
    ns.api
        .patch(&ns.path("Service", "web-a"), &json!({"metadata": {"annotations": null}}))
        .unwrap();
    eventually_eq("the metadata", ["x x", "y y", "z z"], found);
    ns.patch(KIND, json!({"spec": {"serviceMetadata": null}}));
    eventually_eq("the metadata", ["x x", "null null", "z z"], found);
    assert_eq!(ns.uids(), running);

    let ours =
        json!({"spec": {"statefulSetMetadata": {"labels": {"workloadspread.io/unit": "b"}}}});
    let refusal = ns.api.patch(&ns.path(KIND, "web"), &ours).unwrap_err().message;
    assert!(refusal.contains("is the grid's to set"), "{refusal}");
}
