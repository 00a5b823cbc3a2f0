//! Whether a spread is in force, which the controller asks before it observes the spread's pods.

use crate::{
    condition::Verdict,
    objects::Id,
    spread::{Layout, Spread},
    status::{BalanceReason, SpreadReason},
};

/// What the controller knows about a spread's target before it reads any pod.
pub struct Surroundings {
    /// What the allow-list says about the target's kind.
    pub allowed: Result<(), String>,
    /// Of the spreads that name this target, the one that admission uses.
    pub first_spread: Option<Id>,
    /// The API server's refusal, if the controller may not watch a kind that the target needs.
    pub unreadable: Option<String>,
    /// Whether the caches hold the spread's namespace, and every kind that the target needs.
    pub is_cached: bool,
}

#[derive(Debug)]
pub enum Standing<'a> {
    InForce(&'a Layout),
    /// The caches are being filled, and the spread is woken when they are full.
    AwaitingCaches,
    /// A SpreadPolicy made this spread, and is about to remove it because the target has another.
    Superseded,
    /// The spread places no pod, and its status is to say why.
    Idle(Idle),
}

/// Why a spread is not in force.
#[derive(Clone, Debug, PartialEq)]
pub enum Idle {
    InvalidSpec(String),
    KindNotAllowed(String),
    DuplicateTarget { rival: String },
    TargetUnreadable(String),
}

impl<'a> Standing<'a> {
    /// `surroundings` is called only if the spec is valid, since only then is the target known.
    pub fn of(spread: &'a Spread, surroundings: impl FnOnce(&Layout) -> Surroundings) -> Self {
        let layout = match &spread.layout {
            Ok(layout) => layout,
            Err(why) => return Self::Idle(Idle::InvalidSpec(why.clone())),
        };
        let Surroundings { allowed, first_spread, unreadable, is_cached } = surroundings(layout);
        if let Err(why) = allowed {
            return Self::Idle(Idle::KindNotAllowed(why));
        }
        if let Some(rival) = first_spread.filter(|first| *first != spread.id) {
            return match layout.origin {
                Some(_) => Self::Superseded,
                None => Self::Idle(Idle::DuplicateTarget { rival: rival.name }),
            };
        }
        match unreadable {
            Some(why) => Self::Idle(Idle::TargetUnreadable(why)),
            None if is_cached => Self::InForce(layout),
            None => Self::AwaitingCaches,
        }
    }

    /// Whether the spread stands back only because another spread has its target.
    pub fn has_rival(&self) -> bool {
        matches!(self, Self::Superseded | Self::Idle(Idle::DuplicateTarget { .. }))
    }
}

impl Idle {
    /// `Ready` and `Balanced`, which give the same reason and message.
    pub(super) fn verdicts(&self) -> (Verdict<SpreadReason>, Verdict<BalanceReason>) {
        let unplaced = |why: &str| format!("No pod is placed until this is fixed: {why}");
        let (ready, balanced, message) = match self {
            Self::InvalidSpec(why) => {
                (SpreadReason::InvalidSpec, BalanceReason::InvalidSpec, unplaced(why))
            }
            Self::KindNotAllowed(why) => {
                (SpreadReason::KindNotAllowed, BalanceReason::KindNotAllowed, unplaced(why))
            }
            Self::DuplicateTarget { rival } => {
                let why =
                    format!("WorkloadSpread {rival:?} has the same target; delete one of the two");
                (SpreadReason::DuplicateTarget, BalanceReason::DuplicateTarget, unplaced(&why))
            }
            Self::TargetUnreadable(why) => {
                let why = format!(
                    "Grant the right to read it, as the chart's customWorkloads does: {why}"
                );
                (SpreadReason::TargetUnreadable, BalanceReason::TargetUnreadable, why)
            }
        };
        (Verdict::no(ready, &message), Verdict::no(balanced, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::spread;

    fn outcome(spread: &Spread, change: impl FnOnce(&mut Surroundings)) -> String {
        let first_spread = Some(spread.id.clone());
        let mut known =
            Surroundings { allowed: Ok(()), first_spread, unreadable: None, is_cached: true };
        change(&mut known);
        match Standing::of(spread, |_| known) {
            Standing::InForce(_) => "InForce".into(),
            Standing::Idle(why) => why.verdicts().0.reason.to_string(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn a_spread_is_in_force_only_if_it_is_valid_allowed_first_and_cached() {
        let valid = spread("-");
        assert_eq!(outcome(&valid, |_| {}), "InForce");
        assert_eq!(
            outcome(&Spread { layout: Err("bad".into()), ..spread("-") }, |_| {}),
            "InvalidSpec"
        );
        assert_eq!(outcome(&valid, |known| known.allowed = Err("no".into())), "KindNotAllowed");
        assert_eq!(
            outcome(&valid, |known| known.first_spread = Some(Id::new("ns", "other"))),
            "DuplicateTarget"
        );
        assert_eq!(
            outcome(&valid, |known| known.unreadable = Some("403".into())),
            "TargetUnreadable"
        );
        assert_eq!(outcome(&valid, |known| known.is_cached = false), "AwaitingCaches");
    }

    #[test]
    fn only_an_invalid_spec_counts_as_observed_without_a_count_of_its_pods() {
        let spread = Spread { generation: 2, ..spread("-") };
        let observed = |why| {
            let (_, status, _) =
                crate::reconcile::idle(&Default::default(), &spread, &why, Default::default());
            status.observed_generation == Some(2)
        };
        let reasons =
            [Idle::InvalidSpec(String::new()), Idle::DuplicateTarget { rival: "a".into() }];
        assert_eq!(reasons.map(observed), [true, false]);
    }
}
