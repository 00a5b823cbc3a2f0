use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    objects::Claim,
    testing::{node, spread_of, term},
};

fn nodes() -> Vec<Node> {
    vec![
        node("a1", json!({"zone": "a", "pool": "base"}), &[]),
        node("b1", json!({"zone": "b", "pool": "spot"}), &["spot"]),
        node("c1", json!({"zone": "c"}), &["node.kubernetes.io/unreachable"]),
        node("d1", json!({"zone": "d"}), &["node-role.kubernetes.io/control-plane"]),
    ]
}

fn fit(spec: Value, mut subset: Value) -> String {
    subset["name"] = json!("s");
    let pod = json!({"metadata": {"labels": {"app": "web"}}, "spec": spec});
    match Needs::of(&pod, Some(&from_value(subset).unwrap())).fit(nodes().iter()) {
        Fit::Fits => "fits".into(),
        Fit::NoNodeYet { why, .. } => format!("not yet: {why}"),
        Fit::Never(why) => format!("never: {why}"),
    }
}

fn zone(value: &str) -> Value {
    json!({"requiredNodeSelectorTerm": term("zone", value)})
}

fn affinity(terms: Value) -> Value {
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    json!({"affinity": {"nodeAffinity": required}})
}

#[track_caller]
fn assert_begins(actual: String, expected: &str) {
    assert!(actual.starts_with(expected), "{actual}");
}

#[test]
fn a_contradiction_names_both_sides() {
    assert_eq!(
        fit(json!({"nodeSelector": {"os": "linux", "zone": "b"}}), zone("a")),
        "never: its required term (zone=a) and the template's nodeSelector (zone=b) exclude each other"
    );
    let mut patched = zone("a");
    patched["patch"] = json!({"spec": {"nodeSelector": {"zone": "c"}}});
    assert!(fit(json!({}), patched).contains("and its patch's nodeSelector (zone=c) exclude"));
    let either = affinity(json!([term("zone", "b"), term("zone", "c")]));
    assert!(fit(either, zone("a")).contains("the template's node affinity (zone=b or zone=c)"));
}

#[test]
fn a_template_that_names_its_node_fits_only_a_subset_that_asks_nothing_of_nodes() {
    assert_eq!(
        fit(json!({"nodeName": "a1"}), zone("b")),
        "never: the template's nodeName (metadata.name=a1) leaves no choice of node to its required term (zone=b)"
    );
    assert_eq!(fit(json!({"nodeName": "a1"}), json!({})), "fits");
}

#[test]
fn a_patch_can_lift_what_the_template_asks_for() {
    let mut subset = zone("a");
    for lifted in [json!(null), json!({"$patch": "delete"}), json!({"zone": "a"})] {
        subset["patch"] = json!({"spec": {"nodeSelector": lifted}});
        assert_eq!(fit(json!({"nodeSelector": {"zone": "b"}}), subset.clone()), "fits");
    }
    subset["patch"] = json!({"spec": affinity(json!([term("zone", "x")]))});
    assert_eq!(fit(json!({}), subset), "not yet: none meets its patch's node affinity (zone=x)");
    assert_eq!(fit(affinity(json!([{}])), zone("a")), "fits");
}

#[test]
fn every_pair_of_operators_is_judged() {
    for (first, second, is_possible) in [
        ("In a b", "In b c", true),
        ("In a", "NotIn a", false),
        ("In a", "DoesNotExist", false),
        ("Exists", "DoesNotExist", false),
        ("NotIn a", "DoesNotExist", true),
        ("NotIn a", "Exists", true),
        ("Gt 4", "Lt 6", true),
        ("Gt 4", "Lt 5", false),
        ("Gt 4", "In 3 x", false),
        ("Lt 4", "DoesNotExist", false),
    ] {
        let requirement = |text: &str| {
            let mut words = text.split(' ');
            json!({"key": "k", "operator": words.next(), "values": Vec::from_iter(words)})
        };
        let both = json!({"matchExpressions": [requirement(first), requirement(second)]});
        let judged = fit(json!({}), json!({"requiredNodeSelectorTerm": both}));
        assert_eq!(!judged.ends_with("contradicts itself"), is_possible, "{first}, {second}");
    }
}

#[test]
fn a_tolerated_taint_is_no_obstacle_whatever_its_key() {
    let key = "node.kubernetes.io/lifecycle";
    let needs = Needs::of(&json!({"spec": {"tolerations": [{"key": key}]}}), None);
    assert_eq!(needs.fit([node("n", json!({}), &[key])].iter()), Fit::Fits);
}

#[test]
fn no_taint_is_for_ever_since_the_next_node_may_lack_it() {
    assert_begins(fit(json!({}), zone("b")), "not yet: each of its nodes has a taint");
    assert!(fit(json!({}), zone("b")).contains("tolerates, such as spot:NoSchedule on b1"));
    assert_eq!(fit(json!({"tolerations": [{"key": "spot"}]}), zone("b")), "fits");
    assert_eq!(fit(json!({"runtimeClassName": "kata"}), zone("b")), "fits");
    assert_begins(fit(json!({}), zone("c")), "not yet: its nodes are not ready");
    assert_eq!(fit(json!({}), zone("d")), "not yet: none meets its required term (zone=d)");
    assert_eq!(
        fit(json!({"nodeSelector": {"pool": "spot"}}), zone("a")),
        "not yet: none meets its required term (zone=a) and the template's nodeSelector (pool=spot)"
    );
}

#[test]
fn min_domains_counts_the_zones_that_a_subset_leaves() {
    let spread = |more: Value| {
        let mut constraint = json!({"topologyKey": "zone", "maxSkew": 1, "minDomains": 2,
            "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "web"}}});
        crate::merge::apply(&mut constraint, &more).unwrap();
        json!({"topologySpreadConstraints": [constraint]})
    };
    let judged = fit(spread(json!({})), zone("a"));
    assert!(judged.contains("minDomains 2, and its required term (zone=a) allows 1"), "{judged}");
    let base = json!({"requiredNodeSelectorTerm": term("pool", "base")});
    assert_begins(fit(spread(json!({})), base), "not yet: the template's topology spread");
    for harmless in [json!({"nodeAffinityPolicy": "Ignore"}), json!({"labelSelector": null})] {
        assert_eq!(fit(spread(harmless), zone("a")), "fits");
    }
}

/// Which of the subsets a pod may go to whose disk is tied to this label.
fn allowed(subsets: &[(&str, &str)], key: &str, value: &str, nodes: &[Node]) -> Vec<bool> {
    let subset =
        |(key, value)| json!({"name": value, "requiredNodeSelectorTerm": term(key, value)});
    let spread = spread_of(subsets.iter().copied().map(subset).collect());
    let volume =
        json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term(key, value)]}}}});
    let pod = json!({"spec": {"volumes": [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]}});
    let claims = [Claim::new("data", &json!({}), &volume)];
    let barriers =
        UnplacedPod::new(&pod).barriers(spread.in_force().unwrap(), &claims, nodes.iter());
    (0..subsets.len()).map(|subset| barriers.allows(subset)).collect()
}

#[test]
fn a_volume_bars_the_subsets_that_cannot_reach_it() {
    let in_zone = |zone: &str, pool: &str, taints| {
        node(zone, json!({"zone": zone, "csi": zone, "pool": pool}), taints)
    };
    let zones = [("zone", "a"), ("zone", "b")];
    let pools = [("pool", "base"), ("pool", "spot")];
    let both = [in_zone("a", "base", &[]), in_zone("b", "spot", &[])];
    assert_eq!(allowed(&zones, "zone", "b", &both), [false, true]);
    assert_eq!(allowed(&zones, "csi", "b", &both), [false, true]);
    assert_eq!(allowed(&pools, "zone", "b", &both), [false, true]);

    let down = [in_zone("a", "base", &[]), in_zone("b", "spot", &["node.kubernetes.io/not-ready"])];
    assert_eq!(allowed(&pools, "zone", "b", &down), [false, true], "it must wait in any case");
    assert_eq!(allowed(&zones, "zone", "b", &both[..1]), [false, true], "for an autoscaler too");
    assert_eq!(allowed(&zones, "csi", "b", &both[..1]), [false, false], "nothing tells which");
    let [_, down] = down;
    let other_pool = [down, in_zone("b", "other", &[])];
    assert_eq!(allowed(&pools, "zone", "b", &other_pool), [false, false], "it can run unplaced");
}
