use super::*;
use crate::testing::{adaptive, at, layout, with_fallbacks};

/// The subsets of the first pods, with these closed and these blocked.
fn fill(
    layout: &Layout,
    [closed, blocked]: [&str; 2],
    rerouting: Rerouting,
    pods: usize,
) -> String {
    let mut openings = Openings { rerouting, ..Openings::all(layout) };
    for (i, subset) in layout.subsets.iter().enumerate() {
        openings.closures[i] = closed.contains(&subset.name).then_some(at(0));
        openings.blocked[i] = blocked.contains(&subset.name).then_some(at(0));
    }
    let mut held = vec![0; layout.subsets.len()];
    let place = |_| match openings.choose(&held, &Barriers::default()) {
        Some(subset) => {
            held[subset] += 1;
            layout.subsets[subset].name.as_str()
        }
        None => "-",
    };
    (0..pods).map(place).collect()
}

#[test]
fn a_named_fallback_takes_a_closed_subsets_slots_and_no_others() {
    for (limits, fallbacks, closed, expected) in [
        ("34% 33% 33%", "b c a", "a", "bbcbbc"),
        ("34% 33% 33%", "b c a", "c", "abaaba"),
        ("34% 33% 33%", "bc ca ab", "ab", "cccccc"),
        ("1 2 -", "- a -", "b", "aaaccc"),
        ("2..30% -", "- a", "b", "aaaaaa"),
        ("50% 50%", "b a", "ab", "ababab"),
    ] {
        let layout = with_fallbacks(limits, fallbacks);
        assert_eq!(fill(&layout, [closed, ""], Rerouting::default(), 6), expected, "{limits}");
    }
}

#[test]
fn every_other_percentage_has_room_and_only_a_policys_pod_leaves_the_subsets() {
    for (limits, closed, own, in_policy) in [
        ("30% -", "b", "aaaa", "aaaa"),
        ("34% 33% 33%", "c", "abab", "abab"),
        ("0% -", "b", "bbbb", "----"),
        ("2 -", "b", "aabb", "aa--"),
        ("2 -", "ab", "aabb", "----"),
        ("1 2", "a", "bb--", "bb--"),
    ] {
        let mut layout = adaptive(limits, 30, None);
        assert_eq!(fill(&layout, [closed, ""], Rerouting::default(), 4), own, "{limits}");
        layout.strategy = layout.strategy.in_policy();
        assert_eq!(fill(&layout, [closed, ""], Rerouting::default(), 4), in_policy, "{limits}");
    }
}

#[test]
fn a_place_with_a_node_comes_before_one_that_waits_for_an_autoscaler() {
    let mut layout = with_fallbacks("- - -", "bc - -");
    let next = |layout: &Layout, lacks_nodes: [bool; 3], overflow_is_full| {
        let openings = Openings::all(layout).without(0, at(0));
        let openings = Openings { lacks_nodes: lacks_nodes.into(), overflow_is_full, ..openings };
        openings.choose(&[0; 3], &Barriers::default())
    };
    assert_eq!(next(&layout, [true, true, false], false), Some(2));
    assert_eq!(next(&layout, [true; 3], false), Some(1));
    layout.strategy = layout.strategy.in_policy();
    layout.subsets[2].tolerations = Some(vec![Default::default()]);
    assert_eq!([false, true].map(|full| next(&layout, [true; 3], full)), [None, Some(2)]);
}

#[test]
fn a_blocked_subset_is_filled_last_and_left_only_as_far_as_allowed() {
    for (layout, size, beyond, expected) in [
        (layout("2 -"), 3, 0, "baa"),
        (layout("50% 50%"), 4, 0, "bbaa"),
        (layout("4 -"), 4, 0, "aaaa"),
        (layout("4 -"), 4, 1, "baaa"),
        (layout("- -"), 4, 1, "aaaa"),
        (adaptive("- -", 30, None), 4, 2, "bbaa"),
        (layout("2 1"), 3, 1, "baa"),
    ] {
        assert_eq!(fill(&layout, ["", "a"], Rerouting { size, beyond }, size as usize), expected);
    }
}

/// The openings of a revision whose subset `a` has these conditions.
fn stored(
    layout: &Layout,
    target_replicas: Option<i32>,
    conditions: Vec<SubsetCondition>,
) -> Openings<'_> {
    let entries = vec![SubsetStatus { name: "a".into(), conditions, ..SubsetStatus::default() }];
    let versioned_subset_statuses = [("new".into(), entries)].into();
    let status =
        WorkloadSpreadStatus { versioned_subset_statuses, target_replicas, ..Default::default() };
    Openings::of(layout, &status, "new")
}

#[test]
fn no_message_changes_how_far_pods_are_rerouted() {
    let (layout, mut entry) = (layout("2 -"), SubsetStatus::default());
    let rerouting = Rerouting { size: 12, beyond: 3 };
    rerouting.write(&mut entry, Some(at(5)));
    // A webhook of version 0.1.0 reads the numbers from this message.
    assert_eq!(entry.conditions[0].message, "Pods take later slots of the first 12, and 3 beyond");
    entry.conditions.iter_mut().for_each(|condition| condition.message = "7 or 8".into());
    let openings = stored(&layout, None, entry.conditions.clone());
    assert_eq!((openings.blocked[0], openings.rerouting), (Some(at(5)), rerouting));

    rerouting.write(&mut entry, None);
    assert_eq!(entry.conditions, []);
}

#[test]
fn a_subset_that_the_first_release_blocked_stays_blocked() {
    let (layout, mut entry) = (layout("2 -"), SubsetStatus::default());
    Rerouting { size: 3, beyond: 1 }.write(&mut entry, Some(at(5)));
    entry.set(SubsetCondition::REROUTING, None);
    for (target_replicas, next) in [(Some(3), 1), (None, 0)] {
        let openings = stored(&layout, target_replicas, entry.conditions.clone());
        assert!(openings.is_blocked(0));
        assert_eq!(openings.choose(&[0, 0], &Barriers::default()), Some(next));
    }
}
