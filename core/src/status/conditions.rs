//! What the [`fit`](crate::placement::fit) of each subset, and the pods that wait, mean for the conditions.

use jiff::SignedDuration;

use super::{BalanceReason, NodesReason, SpreadReason, health};
use crate::{
    clock::Alarm,
    condition::{Unreached, Verdict, name_list},
    objects::Pod,
    placement::{Barriers, Fit, Revision, Survey, openings},
    rescheduling::Waits,
    spread::Layout,
};

/// The `Ready` condition. It names the gravest problem that keeps new pods from running where they
/// should.
///
/// `spec` says whether the spec suits the target, `admission` why pods do not reach the webhook,
/// `refusal` why the API server refuses them, and `scheduling` whether they get nodes.
pub fn ready(
    spec: &Verdict<SpreadReason>,
    admission: Option<&Verdict<Unreached>>,
    refusal: Option<&Verdict<SpreadReason>>,
    scheduling: &Verdict<SpreadReason>,
) -> Verdict<SpreadReason> {
    let joined = |all: &[&Verdict<SpreadReason>]| {
        let messages = all.iter().map(|one| one.message.as_str()).filter(|text| !text.is_empty());
        messages.collect::<Vec<_>>().join(". ")
    };
    match (admission, refusal) {
        (_, Some(refusal)) if !spec.holds => Verdict::no(spec.reason, joined(&[spec, refusal])),
        _ if !spec.holds => spec.clone(),
        (Some(obstacle), _) => obstacle.clone().convert(),
        // The spec's warnings about patches are added, because they may explain the refusal.
        (None, Some(refusal)) => Verdict::no(refusal.reason, joined(&[refusal, spec])),
        (None, None) if !scheduling.holds => scheduling.clone(),
        (None, None) => Verdict::yes(spec.reason, joined(&[scheduling, spec])),
    }
}

/// `Ready` and `Balanced`, with a note if the spread is paused or a subset is closed by hand. Neither
/// makes `Ready` false, because someone asked for it. A pause does make `Balanced` false.
pub(crate) fn with_switches(
    layout: &Layout,
    ready: Verdict<SpreadReason>,
    balanced: Verdict<BalanceReason>,
) -> (Verdict<SpreadReason>, Verdict<BalanceReason>) {
    let closed = layout.subsets.iter().filter(|subset| subset.is_closed());
    let closed = name_list(closed.map(|subset| subset.name.as_str()));
    let noted = |reason, note: &str| match ready.message.as_str() {
        _ if !ready.holds => ready.clone(),
        "" => Verdict::yes(reason, note),
        message => Verdict::yes(reason, format!("{note}. {message}")),
    };
    if layout.is_paused {
        let note = "New pods start unplaced; kubectl spread resume ends that";
        (noted(SpreadReason::Paused, note), Verdict::no(BalanceReason::Paused, note))
    } else if !closed.is_empty() {
        (noted(ready.reason, &format!("Closed by hand: {closed}")), balanced)
    } else {
        (ready, balanced)
    }
}

/// Whether a node would take a pod of every subset, or else the gravest reason why not.
pub(crate) fn nodes_matched(layout: &Layout, fits: &[Fit]) -> Verdict<NodesReason> {
    let mut unfit: Vec<_> = (0..fits.len()).filter_map(|i| unfit(layout, i, &fits[i])).collect();
    unfit.sort_by_key(|why| why.reason != NodesReason::SubsetCannotFit);
    let messages: Vec<_> = unfit.iter().map(|why| why.message.as_str()).collect();
    match unfit.first() {
        Some(gravest) => Verdict::no(gravest.reason, messages.join(". ")),
        None => Verdict::yes(NodesReason::NodesFound, ""),
    }
}

/// Why a subset has no node for a pod, if it has none.
pub(crate) fn unfit(layout: &Layout, subset: usize, fit: &Fit) -> Option<Verdict<NodesReason>> {
    let name = &layout.subsets[subset].name;
    Some(match fit {
        Fit::Fits => return None,
        Fit::NoNodeYet { why, are_down: false } => Verdict::no(
            NodesReason::NoMatchingNode,
            format!("No node matches subset {name}: {why}; check that, or add a node"),
        ),
        Fit::NoNodeYet { why, are_down: true } => Verdict::no(
            NodesReason::NoUsableNode,
            format!("Subset {name} has no usable node: {why}"),
        ),
        Fit::Never(why) => Verdict::no(
            NodesReason::SubsetCannotFit,
            format!("No pod can run in subset {name}: {why}"),
        ),
    })
}

/// Whether the target's pods get nodes. A wait of up to `node_wait` is no failure, because an
/// autoscaler may need that long.
pub fn scheduling(
    layout: &Layout,
    survey: &Survey<'_>,
    fits: &[Fit],
    waits: &Waits,
    node_wait: SignedDuration,
    alarm: &Alarm,
) -> Verdict<SpreadReason> {
    let waiting = |subset| survey.members(subset).filter(|pod| pod.is_unschedulable());
    let cannot_fit = (0..fits.len()).find(|&i| {
        let takes_pods = layout.sequence.cap(i, 1) != Some(0)
            && !layout.subsets[i].is_closed()
            && !layout.is_paused;
        matches!(fits[i], Fit::Never(_)) && takes_pods
    });
    if let Some(why) = cannot_fit.and_then(|i| unfit(layout, i, &fits[i])) {
        return why.convert();
    }

    let placed = (0..fits.len()).flat_map(|i| waiting(i).map(move |pod| (Some(i), pod)));
    let all = placed.chain(survey.unplaced().map(|pod| (None, pod)));
    let all =
        all.filter_map(|(subset, pod)| Some((waits.stalled_since(layout, pod)?, subset, pod)));
    let Some((since, subset, oldest)) = all.min_by_key(|(since, ..)| *since) else {
        return Verdict::yes(SpreadReason::Placing, "");
    };
    let place = subset.map_or("no subset".into(), |i| format!("subset {}", layout.subsets[i].name));
    if !alarm.has_passed(since, node_wait) {
        let wait = layout.strategy.wait;
        let message = match subset {
            _ if let Some(why) = layout.for_pods(oldest.uninterruptible).uninterruptible => {
                format!(
                    "Pod {} of {place} waits for a node that is not interruptible, since {why}; that is a failure after {node_wait:#}",
                    oldest.id.name
                )
            }
            Some(_) if layout.strategy.always_moves() => {
                format!("Pods of {place} wait for a node, and move on after at most {wait:#}")
            }
            _ => format!("Pods of {place} wait for a node; that is a failure after {node_wait:#}"),
        };
        return Verdict::yes(SpreadReason::Placing, message);
    }
    let why = subset.and_then(|i| unfit(layout, i, &fits[i])).map(Verdict::convert).unwrap_or_else(
        || {
            let words = oldest.unschedulable.as_deref().unwrap_or_default();
            let why = format!("It is in {place}, and the scheduler says: {words}");
            Verdict::no(SpreadReason::PodsUnschedulable, why)
        },
    );
    let message = format!(
        "Pod {}, with any that it replaced, has waited {node_wait:#} for a node. {}",
        oldest.id.name, why.message
    );
    Verdict::no(why.reason, message)
}

/// The `Balanced` condition. It refines [`health::balanced`] by which nodes are down, which subsets
/// take pods, and how many pods are `pinned` by their volumes.
pub fn balanced(
    layout: &Layout,
    survey: &Survey<'_>,
    is_down: impl Fn(&str) -> bool,
    takes_pods: impl Fn(usize) -> bool,
    pinned: u64,
) -> Verdict<BalanceReason> {
    let verdict = health::balanced(survey);
    let pods = survey.revisions.iter().flat_map(Revision::pods);
    let lost = pods.filter(|pod| pod.node.as_deref().is_some_and(&is_down));
    let lost = name_list(lost.map(|pod| pod.id.name.as_str()));
    let surplus: u64 = survey.revisions.iter().map(Revision::surplus).sum();
    let fallen: Vec<_> = survey.revisions.iter().flat_map(|one| fallen_back(layout, one)).collect();
    let by_volumes = format!("{pinned} pod(s) are held out of shape by their volumes");
    let lacking = || survey.revisions.iter().flat_map(Revision::lacking);
    match verdict.reason {
        _ if !lost.is_empty() => Verdict::no(
            BalanceReason::NodesNotReady,
            format!("On a node that is not ready: {lost}"),
        ),
        BalanceReason::ShapeDrifted if !fallen.is_empty() => {
            let name = |subset: usize| &layout.subsets[subset].name;
            let moves = fallen
                .iter()
                .map(|(from, to, pods)| format!("{pods} from {} to {}", name(*from), name(*to)));
            let moves: Vec<_> = moves.collect();
            let moves = name_list(moves.iter().map(String::as_str));
            Verdict::no(BalanceReason::PodsFellBack, format!("Pods have fallen back: {moves}"))
        }
        BalanceReason::ShapeDrifted if pinned >= surplus => {
            Verdict::no(verdict.reason, format!("{by_volumes}; a pod moves only with a new volume"))
        }
        BalanceReason::ShapeDrifted if lacking().next().is_some() && !lacking().any(takes_pods) => {
            let names = name_list(lacking().map(|i| layout.subsets[i].name.as_str()));
            let why = format!(
                "{surplus} pod(s) belong in {names}, which is closed or has no node for them"
            );
            Verdict::no(verdict.reason, why)
        }
        reason if pinned > 0 => Verdict::no(reason, format!("{}. {by_volumes}", verdict.message)),
        _ => verdict,
    }
}

/// The `Balanced` condition, given how many pods have a deletion cost that is out of date.
pub(crate) fn with_ranks(
    balanced: Verdict<BalanceReason>,
    outdated: usize,
) -> Verdict<BalanceReason> {
    if outdated == 0 || !(balanced.holds || balanced.reason == BalanceReason::ShapeDrifted) {
        return balanced;
    }
    let why = format!(
        "{outdated} pod(s) await a new deletion cost, and until then a scale-in may miss the shape. {}",
        balanced.message
    );
    Verdict::no(BalanceReason::RanksOutdated, why.trim_end_matches(['.', ' ']))
}

/// The pods that are in a named fallback of their subset, as `(from, to, how many)`. An adopted pod
/// is not among them, since no subset has failed it.
pub fn fallen_back(layout: &Layout, revision: &Revision<'_>) -> Vec<(usize, usize, u64)> {
    let held = revision.members.iter().zip(&revision.wanted).map(|(pods, wanted)| {
        let placed = pods.iter().filter(|pod| !pod.is_adopted).count();
        (pods.len() as u64).min(wanted + placed as u64)
    });
    let held: Vec<_> = held.collect();
    openings::fallen_back(
        &layout.for_pods(revision.uninterruptible),
        &held,
        &revision.wanted,
        |_| true,
    )
}

/// How many pods their volumes pin: a restart would bring them into shape, if their volumes could
/// follow.
pub(crate) fn pinned_by_volumes<'a>(
    revision: &Revision<'_>,
    barriers: impl Fn(&Pod) -> Option<&'a Barriers>,
) -> u64 {
    let is_misplaced = |pod: &Pod| revision.misplaced.iter().any(|other| other.uid == pod.uid);
    let placed = revision.members.iter().map(|pods| pods.iter().filter(|pod| !is_misplaced(pod)));
    let lacking: Vec<_> = (placed.clone().zip(&revision.wanted).enumerate())
        .filter(|(_, (pods, wanted))| (pods.clone().count() as u64) < **wanted)
        .map(|(subset, _)| subset)
        .collect();
    let is_pinned = |pod: &&&Pod| {
        let is_pinned_by_volume =
            |to: &Barriers| to.is_pinned_by_volume() && !lacking.iter().any(|&i| to.allows(i));
        !lacking.is_empty() && barriers(pod).is_some_and(is_pinned_by_volume)
    };
    // The pods that are free to go leave an overfull subset first.
    let surplus = placed
        .zip(&revision.wanted)
        .map(|(pods, wanted)| (pods.filter(is_pinned).count() as u64).saturating_sub(*wanted));
    let outside = revision.unplaced.iter().chain(&revision.misplaced).filter(is_pinned);
    surplus.sum::<u64>() + outside.count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        testing::{at, layout, pod, survey, tied_to, unschedulable, with_fallbacks},
        timers::NODE_WAIT,
    };

    #[test]
    fn outdated_ranks_end_a_balance_and_hide_nothing_graver() {
        let reason = |verdict, outdated| with_ranks(verdict, outdated).reason;
        assert_eq!(reason(Verdict::yes(BalanceReason::InShape, ""), 0), BalanceReason::InShape);
        assert_eq!(
            reason(Verdict::yes(BalanceReason::InShape, ""), 1),
            BalanceReason::RanksOutdated
        );
        assert_eq!(
            reason(Verdict::no(BalanceReason::ShapeDrifted, ""), 1),
            BalanceReason::RanksOutdated
        );
        assert_eq!(
            reason(Verdict::no(BalanceReason::NodesNotReady, ""), 1),
            BalanceReason::NodesNotReady
        );
    }

    fn ready(fit: Fit, pods: &[Pod], second: i64) -> (bool, SpreadReason, Option<jiff::Timestamp>) {
        let (layout, alarm) = (layout("1 -"), Alarm::at(at(second)));
        let (survey, fits) = (survey(&layout, 1, pods), [fit, Fit::Fits]);
        let verdict = scheduling(&layout, &survey, &fits, &Waits::default(), NODE_WAIT, &alarm);
        (verdict.holds, verdict.reason, alarm.next())
    }

    #[test]
    fn a_wait_for_a_node_is_a_failure_only_once_it_has_outlasted_an_autoscaler() {
        let (waiting, running) = ([unschedulable("p", "a")], [pod("p", "a")]);
        let not_yet = |are_down| Fit::NoNodeYet { why: String::new(), are_down };
        for (fit, reason) in [
            (not_yet(false), SpreadReason::NoMatchingNode),
            (not_yet(true), SpreadReason::NoUsableNode),
            (Fit::Fits, SpreadReason::PodsUnschedulable),
        ] {
            assert_eq!(
                ready(fit.clone(), &waiting, 599),
                (true, SpreadReason::Placing, Some(at(600)))
            );
            assert_eq!(ready(fit.clone(), &waiting, 600), (false, reason, None));
            assert_eq!(ready(fit, &running, 600), (true, SpreadReason::Placing, None));
        }
        assert_eq!(
            ready(Fit::Never(String::new()), &running, 0),
            (false, SpreadReason::SubsetCannotFit, None)
        );
    }

    #[test]
    fn a_pod_on_a_node_that_is_down_is_not_in_shape() {
        let (layout, pods) = (layout("1 -"), [pod("p", "a")]);
        let reason = |is_down| {
            balanced(&layout, &survey(&layout, 1, &pods), |_| is_down, |_| true, 0).reason
        };
        assert_eq!(
            [false, true].map(reason),
            [BalanceReason::InShape, BalanceReason::NodesNotReady]
        );
    }

    #[test]
    fn an_adopted_pod_has_not_fallen_back() {
        let layout = with_fallbacks("1 -", "- a");
        let fallen = |adopted: usize| {
            let pods = [0, 1, 2, 3].map(|i| Pod { is_adopted: i < adopted, ..pod("p", "a") });
            fallen_back(&layout, &survey(&layout, 4, &pods).revisions[0])
        };
        assert_eq!([1, 3, 4].map(fallen), [vec![(1, 0, 3)], vec![(1, 0, 1)], vec![]]);
    }

    #[test]
    fn volumes_pin_only_the_pods_that_no_other_can_go_in_place_of() {
        let layout = layout("1 -");
        let pods = ["tied", "tied", "free", "free"].map(|name| pod(name, "a"));
        let (tied, free) = (tied_to("1 -", "a"), Barriers::default());
        let barriers = |pod: &Pod| Some(if pod.id.name == "tied" { &tied } else { &free });
        assert_eq!(pinned_by_volumes(&survey(&layout, 4, &pods).revisions[0], barriers), 1);
    }
}
