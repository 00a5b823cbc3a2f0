use super::*;
use crate::{
    objects::{Pod, Protection, Replacement},
    placement::Subject,
    rebalancer::{
        RebalancerReason::{self, *},
        Zones,
    },
    spread::Spread,
    testing::{at, closed, owner, pod, spread},
};

/// One ready pod per letter, in the subset of that name, with `change` applied to the first.
fn choose(
    spread: &Spread,
    subsets: &str,
    has_node: [bool; 3],
    change: impl Fn(Pod) -> Pod,
) -> (u64, String) {
    let mut pods: Vec<_> = subsets
        .chars()
        .map(|subset| Pod { ready_since: Some(at(0)), ..pod("p", &subset.to_string()) })
        .collect();
    pods[0] = change(pods[0].clone());
    let (layout, target, pods) =
        (spread.in_force().unwrap(), &owner(pods.len() as u64), &Vec::from_iter(&pods));
    let survey =
        &Subject { spread: "web", layout, target: Some(target), declared: None, owners: &[], pods }
            .survey(|_| None);
    let snapshot = SpreadSnapshot {
        spread,
        layout,
        target,
        survey,
        pods,
        has_node: &has_node,
        zones: &Zones::default(),
        domains: None,
    };
    (
        snapshot.remaining(),
        snapshot.choose(Terms::default(), 1).map_or_else(
            |why| why.reason.to_string(),
            |found| format!("{:?} to {}", found[0].from, found[0].to),
        ),
    )
}

#[test]
fn a_pod_moves_only_if_its_replacement_would_land_better() {
    for (spread, pods, has_node, remaining, expected) in [
        (spread("2 -"), "aab", [true; 3], 0, "InShape"),
        (spread("2 -"), "bbb", [true; 3], 2, "Some(1) to 0"),
        (spread("1 -"), "aaa", [true; 3], 2, "Some(0) to 1"),
        (spread("1 -"), "ax", [true; 3], 1, "None to 1"),
        (spread("1 1"), "aabx", [true; 3], 0, "InShape"),
        (spread("2 -"), "bbb", [false, true, true], 2, "NoUsableNode"),
        (closed("2 -", 0), "bbb", [true; 3], 2, "DestinationClosed"),
        (closed("1 1 -", 0), "ccc", [true; 3], 2, "Some(2) to 1"),
    ] {
        assert_eq!(
            choose(&spread, pods, has_node, |pod| pod),
            (remaining, expected.into()),
            "{pods}"
        );
    }
}

#[test]
fn no_pod_moves_while_another_is_out_or_if_it_has_a_volume() {
    let reason = |pods, change: fn(Pod) -> Pod| choose(&spread("1 -"), pods, [true; 3], change).1;
    assert_eq!(reason("bb", |pod| Pod { ready_since: None, ..pod }), "PodsUnavailable");
    assert_eq!(reason("bb", |pod| Pod { terminating: true, ..pod }), "WorkloadChanging");
    assert_eq!(reason("b", |pod| Pod { has_claim: true, ..pod }), "PodsLeftAlone");
    assert_eq!(reason("b", |pod| pod), "PodsLeftAlone");
    let leftover = |pod| {
        let mark = Replacement { deployment_uid: Some("web".into()), ..Replacement::default() };
        Pod { replacement: Some(Box::new(mark)), ..pod }
    };
    assert_eq!(reason("bb", leftover), "WorkloadChanging");
    assert_eq!(reason("bb", |pod| Pod { has_claim: true, ..pod }), "Some(1) to 0");
}

/// The moves of a workload whose pods are all in `b`, and of which the first few are changed.
fn wave(
    size: usize,
    changed: usize,
    change: fn(Pod) -> Pod,
    terms: Terms<'_>,
    has_node: bool,
) -> Result<usize, RebalancerReason> {
    let ready = |i| Pod { ready_since: Some(at(0)), uid: format!("{i}"), ..pod("p", "b") };
    let pods =
        Vec::from_iter((0..size).map(|i| if i < changed { change(ready(i)) } else { ready(i) }));
    let (spread, target) = (&spread("70% -"), &owner(size as u64));
    let layout = spread.in_force().unwrap();
    let (survey, has_node) =
        (&crate::testing::survey(layout, size as u64, &pods), &[has_node, true]);
    let snapshot = SpreadSnapshot {
        spread,
        layout,
        target,
        survey,
        pods: &Vec::from_iter(&pods),
        has_node,
        zones: &Zones::default(),
        domains: None,
    };
    let moves = snapshot.choose(terms, 50).map_err(|why| why.reason)?;
    assert!(moves.iter().all(|one| one.pod.is_ready() && one.pod.protection.until.is_none()));
    Ok(moves.len())
}

#[test]
fn a_wave_passes_over_what_cannot_move_and_bears_a_tenth_that_is_unready() {
    let (evict, surge) = (Terms::default(), Terms { is_surge: true, ..Terms::default() });
    let unready: fn(Pod) -> Pod = |pod| Pod { ready_since: None, ..pod };
    let protected: fn(Pod) -> Pod =
        |pod| Pod { protection: Protection { until: Some(at(1)), ..pod.protection }, ..pod };
    assert_eq!(wave(100, 10, unready, evict, true), Ok(50));
    assert_eq!(wave(100, 11, unready, evict, true), Err(PodsUnavailable));
    assert_eq!(wave(10, 2, protected, evict, true), Ok(7));
    assert_eq!(wave(10, 5, protected, evict, true), Ok(5));
    assert_eq!(
        [evict, surge].map(|terms| wave(4, 1, unready, terms, true)),
        [Err(PodsUnavailable), Ok(3)]
    );
    assert_eq!(
        [evict, surge].map(|terms| wave(1, 0, unready, terms, true)),
        [Err(PodsLeftAlone), Ok(1)]
    );
    let asking = Terms { may_request_node: &[true, false], ..surge };
    assert_eq!(
        [surge, asking].map(|terms| wave(10, 0, unready, terms, false)),
        [Err(NoUsableNode), Ok(1)]
    );
}

#[test]
fn local_data_and_a_policys_only_pod_stay_unless_that_is_waived() {
    let local: fn(Pod) -> Pod =
        |pod| Pod { protection: Protection { has_local_data: true, ..pod.protection }, ..pod };
    let safe: fn(Pod) -> Pod =
        |pod| Pod { protection: Protection { is_safe_to_evict: true, ..pod.protection }, ..pod };
    let terms = |moves_local_data, keeps_only_pod| Terms {
        is_surge: true,
        mobility: Mobility { moves_local_data, keeps_only_pod, first_pods: None, now: at(0) },
        ..Terms::default()
    };
    assert_eq!(wave(10, 10, local, terms(false, false), true), Err(PodsLeftAlone));
    assert_eq!(wave(10, 10, local, terms(true, false), true), Ok(7));
    assert_eq!(wave(1, 0, safe, terms(true, true), true), Err(PodsLeftAlone));
    assert_eq!(wave(1, 1, safe, terms(false, true), true), Ok(1));
}

#[test]
fn a_policys_only_pod_returns_from_spot_if_it_is_evacuated_and_we_put_it_there() {
    let is_kept = |spec: serde_json::Value, interruptible: [bool; 2], is_adopted| {
        let (spread, pods) = (&spread("1 -"), [Pod { is_adopted, ..pod("p", "b") }]);
        let mut layout = crate::testing::layout("1 -");
        for (subset, is_interruptible) in layout.subsets.iter_mut().zip(interruptible) {
            subset.interruptible = Some(is_interruptible);
        }
        let snapshot = SpreadSnapshot {
            spread,
            layout: &layout,
            target: &owner(1),
            survey: &crate::testing::survey(&layout, 1, &pods),
            pods: &[&pods[0]],
            has_node: &[true, true],
            zones: &Zones::default(),
            domains: None,
        };
        let spec = serde_json::from_value(spec).unwrap();
        Mobility::new(&spec, Mandate::Policy, &snapshot, at(0)).keeps_only_pod
    };
    let evacuating = || serde_json::json!({"evacuate": {}});
    assert!(!is_kept(evacuating(), [false, true], false));
    assert!(is_kept(evacuating(), [false, true], true));
    assert!(is_kept(evacuating(), [true, true], false));
    assert!(is_kept(evacuating(), [false, false], false));
    assert!(is_kept(serde_json::json!({}), [false, true], false));
}
