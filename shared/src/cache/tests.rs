use spread_core::{
    api::Matched,
    objects::{Kind, Owner, Pod, Target},
};

use super::*;

fn pod(name: &str, owner: &str, version: u64) -> Pod {
    let owner = Owner { target: Target { kind: Kind::Job, name: owner.into() }, uid: owner.into() };
    Pod {
        id: Id::new("ns", name),
        owner: Some(Arc::new(owner)),
        version: Version(version),
        ..Pod::default()
    }
}

fn children(cache: &Cache<Pod>, owner: &str) -> Vec<(String, u64)> {
    cache.children(owner).map(|pod| (pod.id.name.clone(), pod.version.0)).collect()
}

#[test]
fn a_pod_follows_its_owner_and_leaves_without_one() {
    let mut cache = Cache::default();
    cache.apply(Event::Applied(pod("p", "x", 1)));
    assert_eq!(cache.apply(Event::Applied(pod("p", "x", 2))).len(), 0, "only the version changed");
    assert_eq!(cache.apply(Event::Applied(pod("p", "y", 3))).len(), 1);
    assert_eq!((children(&cache, "x"), children(&cache, "y")), (vec![], vec![("p".into(), 3)]));
    assert_eq!(cache.apply(Event::Applied(Pod { owner: None, ..pod("p", "", 4) })).len(), 1);
    assert_eq!(cache.all().count(), 0);
}

#[test]
fn our_own_write_is_neither_undone_nor_a_resurrection() {
    let mut cache = Cache::default();
    cache.apply(Event::Applied(pod("p", "x", 1)));
    cache.learn(pod("p", "x", 3), cache.epoch());
    cache.apply(Event::Applied(pod("p", "x", 2)));
    assert_eq!(children(&cache, "x"), [("p".into(), 3)]);
    cache.apply(Event::Deleted(pod("p", "x", 5)));
    cache.learn(pod("p", "x", 4), cache.epoch());
    assert_eq!(children(&cache, "x"), []);
}

#[test]
fn a_list_sweeps_what_it_lacks() {
    let mut cache = Cache::default();
    for event in
        [Event::Applied(pod("p", "x", 1)), Event::Applied(pod("q", "x", 2)), Event::ListStarted]
    {
        cache.apply(event);
    }
    cache.apply(Event::Applied(pod("p", "x", 1)));
    // The late answer to a write, which the pod's deletion and the list have overtaken.
    cache.learn(pod("q", "x", 3), cache.epoch());
    assert_eq!(cache.apply(Event::ListEnded).len(), 1);
    assert_eq!(children(&cache, "x"), [("p".into(), 1)]);
}

fn list(items: Vec<Pod>, version: u64) -> Page<Pod> {
    Page { items, version: Version(version), next: None }
}

fn watching() -> Cache<Pod> {
    let mut cache = Cache::of_used_namespaces();
    cache.apply(Event::ListStarted);
    cache.apply(Event::ListEnded);
    cache
}

fn kept(cache: &Cache<Pod>) -> Vec<String> {
    cache.all().map(|pod| format!("{}@{}", pod.id.name, pod.version)).collect()
}

#[test]
fn a_namespace_is_right_wherever_the_watch_is_when_its_list_arrives() {
    let history = [
        Event::Applied(pod("reused", "x", 1)),
        Event::Applied(pod("gone", "x", 2)),
        Event::Deleted(pod("reused", "x", 3)),
        Event::Deleted(pod("gone", "x", 4)),
        Event::Applied(pod("reused", "x", 5)),
        Event::Applied(pod("going", "x", 6)),
        Event::Deleted(pod("going", "x", 7)),
        Event::Applied(pod("new", "x", 8)),
    ];
    for told in 0..=history.len() {
        let mut cache = watching();
        cache.set_in_use("ns", true);
        assert!(cache.begin_list("ns") && !cache.has_all_in("ns"));
        history[..told].iter().for_each(|event| drop(cache.apply(event.clone())));
        cache.end_list("ns", list(vec![pod("reused", "x", 5), pod("going", "x", 6)], 6));
        for event in &history[told..] {
            cache.apply(event.clone());
            assert!(kept(&cache).contains(&"reused@5".into()), "{told} {event:?}");
        }
        assert_eq!(kept(&cache), ["new@8", "reused@5"]);
        assert!(cache.has_all_in("ns"));
    }
}

#[test]
fn no_list_of_a_namespace_overlaps_the_watchs() {
    let mut cache = watching();
    cache.apply(Event::ListStarted);
    cache.set_in_use("ns", true);
    assert!(!cache.begin_list("ns"));
    cache.apply(Event::ListEnded);
    assert!(!cache.has_all_in("ns") && cache.begin_list("ns"));

    cache.apply(Event::ListStarted);
    cache.end_list("ns", list(vec![pod("overtaken", "x", 1)], 1));
    cache.apply(Event::Applied(pod("listed", "x", 2)));
    assert!(!cache.has_all_in("ns"));
    cache.apply(Event::ListEnded);
    assert_eq!((cache.has_all_in("ns"), kept(&cache)), (true, vec!["listed@2".into()]));
}

#[test]
fn out_of_use_only_the_pods_are_kept_that_wait_under_a_spreads_rules() {
    let matched = Matched::parse(r#"{"name": "web", "subset": "a"}"#);
    let stuck = |name| Pod {
        matched: matched.clone(),
        unschedulable: Some("".into()),
        ..pod(name, "x", 1)
    };
    let mut cache = watching();
    cache.set_in_use("ns", true);
    cache.begin_list("ns");
    cache.end_list("ns", list(vec![pod("running", "x", 1), stuck("a")], 1));
    cache.set_in_use("ns", false);
    cache.apply(Event::Applied(stuck("b")));
    cache.apply(Event::Applied(pod("other", "x", 2)));
    assert_eq!(kept(&cache), ["a@1", "b@1"]);
    cache.apply(Event::Applied(pod("a", "x", 3)));
    assert_eq!(kept(&cache), ["b@1"]);
}

#[test]
fn an_answer_older_than_the_list_of_its_namespace_brings_no_pod_back() {
    let mut cache = watching();
    let asked = cache.epoch();
    cache.set_in_use("ns", true);
    cache.begin_list("ns");
    cache.end_list("ns", list(Vec::new(), 6));
    cache.learn(pod("gone", "x", 4), asked);
    assert_eq!(kept(&cache), [""; 0]);
}

#[test]
fn a_list_overrules_a_later_version_from_before_a_restore() {
    let mut cache = Cache::default();
    cache.apply(Event::Applied(pod("p", "x", 9)));
    for event in [Event::ListStarted, Event::Applied(pod("p", "x", 2)), Event::ListEnded] {
        cache.apply(event);
    }
    assert_eq!(kept(&cache), ["p@2"]);
}
