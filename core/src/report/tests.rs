use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Hindrance::*, *};
use crate::{
    api::marks,
    fleet::{Candidate, Fleet, Site, StoredPolicy},
    objects::{Kind, Labels, Phase, Pod, Uninterruptible as Why},
    placement::TargetView,
    spread::Spread,
    testing::{node, pod, spread_of, subsets, term},
};

/// Subset `a` is the pool of node `a`. Subset `b` is that of node `b`, and is interruptible.
fn pools(limits: &str) -> Value {
    let mut pools = subsets(limits);
    for subset in pools.as_array_mut().unwrap() {
        subset["requiredNodeSelectorTerm"] = term("pool", subset["name"].as_str().unwrap());
        subset["interruptible"] = json!(subset["name"] == "b");
    }
    pools
}

fn entry(subsets: Value) -> Entry {
    Entry::of_spread(Arc::new(spread_of(subsets))).unwrap()
}

/// An unmarked pod for each letter, on the node of that name. A `-` has no node.
fn pods(nodes: &str) -> Vec<Pod> {
    let on = |(i, name): (usize, char)| Pod {
        matched: None,
        node: (name != '-').then(|| name.into()),
        cpu_millis: 100,
        memory_bytes: 10,
        ..pod(&format!("pod-{i}"), "")
    };
    nodes.chars().enumerate().map(on).collect()
}

fn priced(entry: &Entry, pods: Vec<Pod>, prices: &Prices) -> Figures {
    let nodes = ["a", "b", "x"].map(|name| node(name, json!({"pool": name}), &[]));
    let view = TargetView { pods: pods.into_iter().map(Arc::new).collect(), ..Default::default() };
    entry.figures(&view, prices, |name| nodes.iter().find(|node| node.id.name == name))
}

fn figures(entry: &Entry, pods: Vec<Pod>) -> Figures {
    priced(entry, pods, &Prices::default())
}

/// The pods of `a`, of `b`, elsewhere and pending, each now and in shape.
fn places(figures: &Figures) -> [(u64, u64); 4] {
    [figures.subsets["a"], figures.subsets["b"], figures.elsewhere, figures.pending]
        .map(|usage| (usage.now.pods, usage.in_shape.pods))
}

fn held_back(figures: &Figures) -> Vec<(Hindrance, u64)> {
    figures.held_back.iter().map(|(hindrance, amount)| (*hindrance, amount.pods)).collect()
}

#[test]
fn every_active_pod_counts_once_now_and_once_in_shape() {
    let mut pods = pods("aaaaabbbx-aa");
    (pods[10].terminating, pods[11].phase) = (true, Phase::Finished);
    let found = figures(&entry(pools("30% -")), pods);
    assert_eq!(found.total, Amount { pods: 10, cpu_millis: 1000, memory_bytes: 100 });
    assert_eq!(places(&found), [(5, 3), (3, 7), (1, 0), (1, 0)]);
    assert_eq!(found.cheap, found.subsets["b"]);
    assert_eq!(held_back(&found), [(Share, 3), (Pending, 1), (NotMoved, 3)]);
}

#[test]
fn the_node_decides_a_pods_subset_and_its_mark_only_breaks_a_tie() {
    let marked = |subset, node: &str| vec![Pod { node: Some(node.into()), ..pod("p", subset) }];
    let now = |subsets, pods| places(&figures(&entry(subsets), pods)).map(|(now, _)| now);
    assert_eq!(now(pools("1 -"), marked("a", "b")), [0, 1, 0, 0]);
    assert_eq!(now(pools("1 -"), marked("b", "gone")), [0, 1, 0, 0]);
    assert_eq!(now(subsets("1 -"), marked("b", "a")), [0, 1, 0, 0]);
    let mut one_term = pools("1 -");
    one_term[0]["requiredNodeSelectorTerm"].take();
    assert_eq!(now(one_term.clone(), marked("a", "b")), [0, 1, 0, 0]);
    assert_eq!(now(one_term, marked("b", "x")), [1, 0, 0, 0]);
}

#[test]
fn a_floor_holds_back_only_what_the_caps_alone_would_not() {
    let held = |limits, nodes| held_back(&figures(&entry(pools(limits)), pods(nodes)));
    assert_eq!(held("2..30% -", "aaabbbbbbb"), [(Share, 3)]);
    assert_eq!(held("2..30% -", "aab"), [(Floor, 1), (Share, 1)]);
    assert_eq!(held("2..0% -", "bbb"), [(Floor, 2)]);
    // Beyond every cap, a pod has no slot at all.
    assert_eq!(held("1 1", "abx"), [(Share, 2)]);
}

#[test]
fn a_closed_subset_and_pods_that_must_not_be_interrupted_are_reasons_of_their_own() {
    let mut closed = pools("1 -");
    closed[1]["closed"] = json!(true);
    assert_eq!(held_back(&figures(&entry(closed), pods("aaa"))), [(Share, 1), (Fallback, 2)]);

    let mut pods = pods("aab");
    pods.iter_mut().for_each(|pod| pod.uninterruptible = Some(Why::DoNotDisrupt));
    let found = figures(&entry(pools("1 -")), pods);
    assert_eq!(places(&found)[..2], [(2, 3), (1, 0)]);
    assert_eq!(held_back(&found), [(Uninterruptible, 3)]);
}

#[test]
fn each_revision_has_its_own_shape_and_its_own_requests() {
    let mut pods = pods("aaaa");
    for pod in &mut pods[2..] {
        pod.labels = Labels::from([("pod-template-hash".into(), "new".into())]).into();
        pod.cpu_millis = 500;
    }
    let spot = figures(&entry(pools("1 -")), pods).subsets["b"].in_shape;
    assert_eq!((spot.pods, spot.cpu_millis), (2, 600));
}

#[test]
fn prices_give_the_saving_and_say_what_is_cheap_where_nothing_is_interruptible() {
    let mut unmarked = pools("1 -");
    unmarked[1]["interruptible"].take();
    let entry = entry(unmarked);
    assert_eq!(held_back(&figures(&entry, pods("aaab"))), [(NoCheapSubset, 4)]);

    let prices = Prices::from_iter(["b=0.5".parse().unwrap()]);
    let found = priced(&entry, pods("aaab"), &prices);
    assert_eq!(held_back(&found), [(Share, 1), (NotMoved, 2)]);
    let saving = prices.saving(&found).unwrap();
    assert_eq!((saving.now.cpu, saving.in_shape.memory), (0.125, 0.375));
    assert_eq!(prices.saving(&Figures::default()), Some(Usage::default()));
    assert_eq!(Prices::default().saving(&found), None);
}

#[test]
fn a_wrong_price_is_refused_with_an_example() {
    for (text, why) in [
        ("spot", "name and its price"),
        ("=1", "name and its price"),
        ("spot=35%", "a number of 0 or more"),
        ("spot=-1", "a number of 0 or more"),
        ("spot=NaN", "a number of 0 or more"),
    ] {
        assert!(text.parse::<Price>().unwrap_err().contains(why), "{text}");
    }
}

fn policy(name: &str, limits: &str, mode: &str) -> StoredPolicy {
    let spec = json!({"mode": mode, "template": {"subsets": pools(limits)}});
    json!({"kind": "SpreadPolicy", "metadata": {"name": name, "uid": name}, "spec": spec}).into()
}

fn deployment(name: &str, labels: Value, node_selector: Value) -> Candidate {
    let pod = json!({"nodeSelector": node_selector, "containers": [{"name": "main"}]});
    let metadata = json!({"name": name, "labels": labels});
    let object = json!({"metadata": metadata, "spec": {"template": {"spec": pod}}});
    Candidate::new(&Kind::Deployment, object).unwrap()
}

#[test]
fn each_workload_has_one_entry_with_the_spread_that_it_will_have() {
    let workloads = [
        deployment("edited", json!({}), json!({})),
        deployment("new", json!({}), json!({})),
        deployment("opted-out", json!({marks::POLICY: "none"}), json!({})),
        deployment("pinned", json!({}), json!({"pool": "a"})),
        deployment("web", json!({}), json!({})),
    ];
    let before = Fleet::new(&[policy("main", "3 -", "Enforce")]);
    let generated = |workload: &Candidate| {
        let manifest = before.all().next().unwrap().manifest("ns", &workload.target, None);
        Arc::new(Spread::deserialize(manifest).unwrap())
    };
    let own = Arc::new(spread_of(pools("2 -")));
    let spreads = &[generated(&workloads[0]), generated(&workloads[2]), own];
    let fleet = Fleet::new(&[
        policy("audit", "0 -", "Audit"),
        policy("main", "1 -", "Enforce"),
        policy("weaker", "0 -", "Enforce"),
    ]);
    let site = Site {
        labels: &Labels::new(),
        unseen: None,
        spreads,
        nodes: &[],
        runtime_classes: &[],
        limit_ranges: &[],
        missing: &[],
    };
    let plan = site.plan(&fleet, &workloads);

    let entries = Entry::all("ns", &plan, spreads);
    let found = entries.values().map(|one| (one.policy(), held_back(&figures(one, pods("aab")))));
    assert_eq!(
        Vec::from_iter(found),
        [
            (Some("main"), vec![(Share, 1), (NotMoved, 1)]),
            (Some("main"), vec![(Share, 1), (NotMoved, 1)]),
            (Some("main"), vec![(OptedOut, 2)]),
            (Some("main"), vec![(Skipped, 2)]),
            (None, vec![(Share, 2)]),
        ]
    );
    let left_out = Entry::left_out("ns", &plan.rulings);
    let names = left_out.iter().map(|entry| &*entry.layout.target.name);
    assert_eq!(Vec::from_iter(names), ["opted-out", "pinned"]);
    assert_eq!(places(&figures(&left_out[1], pods("aa-"))), [(2, 2), (0, 0), (0, 0), (1, 1)]);
}
