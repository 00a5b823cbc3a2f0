//! The limits of a policy's subsets, once a workload has set some of them.
//!
//! What the workload sets holds. The limits that it leaves to the policy change only as far as they
//! must to agree with that.

use crate::spread::{Cap, Limits};

/// The limits that a workload sets for one subset.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Override {
    pub floor: Option<u64>,
    pub cap: Option<Cap>,
}

/// Why a workload's overrides cannot work together with its policy.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Conflict {
    #[error("counts and percentages cannot be mixed; write the caps as the policy does")]
    MixedUnits,
    #[error("the percentages total {0}%; make that 100%")]
    Total(u64),
    #[error("the subsets would take only {0} pod(s) in all; leave one of them uncapped")]
    NoRoom(u64),
    #[error(
        "the minimum of {floor} is above the maximum of {cap}; lower the one or raise the other"
    )]
    FloorAboveCap { floor: u64, cap: u64 },
}

/// Both lists have an entry for each subset.
pub(super) fn apply(declared: &[Limits], overrides: &[Override]) -> Result<Vec<Limits>, Conflict> {
    let declared_caps = Vec::from_iter(declared.iter().map(|limits| limits.cap));
    let caps = caps(&declared_caps, &Vec::from_iter(overrides.iter().map(|own| own.cap)))?;
    let limits = |i: usize| {
        let floor = match (overrides[i].floor, overrides[i].cap) {
            (Some(floor), Some(Cap::Count(cap))) if floor > cap => {
                return Err(Conflict::FloorAboveCap { floor, cap });
            }
            (Some(floor), _) => floor,
            (None, Some(Cap::Count(cap))) => declared[i].floor.min(cap),
            // A floor wins over a percentage, but whoever writes "0%" means no pod at all.
            (None, Some(Cap::Percent(0))) => 0,
            (None, _) => declared[i].floor,
        };
        let cap = if let Cap::Count(cap) = caps[i] { Cap::Count(cap.max(floor)) } else { caps[i] };
        Ok(Limits { floor, cap })
    };
    (0..declared.len()).map(limits).collect()
}

fn caps(declared: &[Cap], own: &[Option<Cap>]) -> Result<Vec<Cap>, Conflict> {
    let mut caps = Vec::from_iter(own.iter().zip(declared).map(|(own, cap)| own.unwrap_or(*cap)));
    let Some(last_own) = own.iter().rposition(Option::is_some) else { return Ok(caps) };
    let others = Vec::from_iter((0..caps.len()).filter(|&i| own[i].is_none()));
    let has_counts = caps.iter().any(|cap| count(cap) > 0);
    let had_percentages = declared.iter().any(|cap| matches!(cap, Cap::Percent(_)));

    // A count in place of one of two percentages: the later subset takes the rest.
    if has_counts
        && declared.iter().map(percent).sum::<u64>() == 100
        && let [only] = sharers(&caps, &others)[..]
        && only > last_own
    {
        caps[only] = Cap::Unlimited;
    }
    let has_percentages = caps.iter().any(|cap| percent(cap) > 0);
    if has_counts && has_percentages {
        return Err(Conflict::MixedUnits);
    }
    let is_in_percent = has_percentages || (had_percentages && !has_counts);
    for cap in caps.iter_mut().filter(|cap| matches!(cap, Cap::Count(0) | Cap::Percent(0))) {
        *cap = if is_in_percent { Cap::Percent(0) } else { Cap::Count(0) };
    }
    if is_in_percent {
        share_the_rest(&mut caps, &others, last_own)?;
    } else if !caps.contains(&Cap::Unlimited)
        && (had_percentages || declared.contains(&Cap::Unlimited))
    {
        return Err(Conflict::NoRoom(caps.iter().map(count).sum()));
    }
    Ok(caps)
}

/// Gives the `others` what the workload's percentages leave. An uncapped subset takes up the
/// difference. If there is none, or that is not enough, their percentages change in proportion.
fn share_the_rest(caps: &mut [Cap], others: &[usize], last_own: usize) -> Result<(), Conflict> {
    let of_others: u64 = others.iter().map(|&i| percent(&caps[i])).sum();
    let own = caps.iter().map(percent).sum::<u64>() - of_others;
    if own > 100 || (own < 100 && others.is_empty()) {
        return Err(Conflict::Total(own));
    }
    let rest = 100 - own;
    let uncapped = Vec::from_iter(others.iter().copied().filter(|&i| caps[i] == Cap::Unlimited));
    if uncapped.is_empty() || of_others > rest {
        let (sharers, weight) = (sharers(caps, others), |cap: &Cap| percent(cap).max(1));
        let total: u64 = sharers.iter().map(|&i| weight(&caps[i])).sum();
        let (mut weighed, mut given) = (0, 0);
        for i in sharers {
            weighed += weight(&caps[i]);
            let share = (weighed * rest).div_ceil(total) - given;
            (caps[i], given) = (Cap::Percent(share), given + share);
        }
    }
    // An uncapped subset would leave nothing for the subsets after it.
    let mut left = rest.saturating_sub(of_others);
    for i in uncapped.into_iter().filter(|&i| i < last_own) {
        caps[i] = Cap::Percent(std::mem::take(&mut left));
    }
    Ok(())
}

/// Those of the `others` that have a share above 0%, or all of them if none has.
fn sharers(caps: &[Cap], others: &[usize]) -> Vec<usize> {
    let sharers = Vec::from_iter(others.iter().copied().filter(|&i| percent(&caps[i]) > 0));
    if sharers.is_empty() { others.to_vec() } else { sharers }
}

fn percent(cap: &Cap) -> u64 {
    if let Cap::Percent(percent) = cap { *percent } else { 0 }
}

fn count(cap: &Cap) -> u64 {
    if let Cap::Count(count) = cap { *count } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::{Conflict::*, *};
    use crate::testing::layout;

    /// Overrides are written as limits are, with `_` for what is left to the policy.
    fn overridden(policy: &str, overrides: &str) -> Result<Vec<Limits>, Conflict> {
        let parse = |text: &str| {
            let (floor, cap) = text.split_once("..").unwrap_or(("_", text));
            let share = cap.strip_suffix('%').map(|share| Cap::Percent(share.parse().unwrap()));
            Override { floor: floor.parse().ok(), cap: share.or(cap.parse().ok().map(Cap::Count)) }
        };
        apply(layout(policy).sequence.limits(), &Vec::from_iter(overrides.split(' ').map(parse)))
    }

    #[test]
    fn the_policys_limits_give_way_as_far_as_they_must() {
        for (policy, overrides, expected) in [
            ("2..30% -", "50% _", "2..50% -"),
            ("2..30% -", "100% _", "2..100% -"),
            ("2..30% -", "5.._ _", "5..30% -"),
            // A floor and a cap that meet.
            ("2..30% -", "1 _", "1..1 -"),
            ("2..30% -", "0% _", "0% -"),
            ("2..30% -", "0 _", "0% -"),
            ("2..30% -", "1..0% _", "1..0% -"),
            ("3 -", "5.._ _", "5..5 -"),
            // One unit in place of the other.
            ("2..30% -", "4 _", "2..4 -"),
            ("30% 70%", "4 _", "4 -"),
            ("100% 0%", "4 _", "4 -"),
            ("3 0 -", "50% _ _", "50% 0% -"),
            ("3 2 -", "0% _ _", "0 2 -"),
            // Percentages that no longer total 100.
            ("30% 70%", "50% _", "50% 50%"),
            ("100% 0%", "40% _", "40% 60%"),
            ("20% 60% 20%", "60% _ _", "60% 30% 10%"),
            ("34% 33% 33%", "0% _ _", "0% 50% 50%"),
            ("30% 30% -", "50% _ _", "50% 30% -"),
            ("30% 30% -", "90% _ _", "90% 10% -"),
            ("2..30% -", "_ 0", "2..100% 0%"),
            ("- - -", "_ _ 20%", "80% 0% 20%"),
        ] {
            let expected = layout(expected).sequence.limits().to_vec();
            assert_eq!(overridden(policy, overrides), Ok(expected), "{overrides} over {policy}");
        }
    }

    #[test]
    fn what_no_spread_can_say_is_a_conflict() {
        for (policy, overrides, expected) in [
            ("30% 30% -", "4 _ _", MixedUnits),
            ("30% -", "_ 4", MixedUnits),
            ("3 2 -", "50% _ _", MixedUnits),
            ("30% 30% -", "60% 60% _", Total(120)),
            ("30% -", "30% 30%", Total(60)),
            ("3 -", "_ 2", NoRoom(5)),
            ("30% -", "3..2 _", FloorAboveCap { floor: 3, cap: 2 }),
        ] {
            assert_eq!(overridden(policy, overrides), Err(expected), "{overrides} over {policy}");
        }
    }
}
