//! What a condition says, for any kind.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::api::stored_time;

pub const READY: &str = "Ready";
pub const BALANCED: &str = "Balanced";
pub const NODES_MATCHED: &str = "NodesMatched";

/// As much as an event takes.
const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_NAMES: usize = 5;

/// What a condition says.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Verdict {
    pub fn yes(reason: &'static str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { holds: true, reason, message }
    }

    pub fn no(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: false, ..Self::yes(reason, message) }
    }

    /// The condition that follows on `previous`. Its time moves only when its status does.
    pub fn condition(
        &self,
        type_: &str,
        previous: &[Condition],
        generation: i64,
        now: Timestamp,
    ) -> Condition {
        let status = if self.holds { "True" } else { "False" };
        let unchanged = previous.iter().find(|old| old.type_ == type_ && old.status == status);
        Condition {
            type_: type_.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: self.message.clone(),
            observed_generation: Some(generation),
            last_transition_time: unchanged
                .map_or_else(|| stored_time(now), |old| old.last_transition_time.clone()),
        }
    }
}

/// Whether it is a `Ready` that does not hold.
pub fn is_unready(condition: &Condition) -> bool {
    condition.type_ == READY && condition.status != "True"
}

/// The first few names, and how many more there are.
pub fn name_list<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let shown = names.by_ref().take(MAX_NAMES).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn a_conditions_time_moves_only_with_its_status() {
        let first = [Verdict::no("A", "").condition(READY, &[], 1, at(10))];
        let time =
            |verdict: Verdict| verdict.condition(READY, &first, 2, at(20)).last_transition_time.0;
        assert_eq!([time(Verdict::no("B", "")), time(Verdict::yes("C", ""))], [at(10), at(20)]);
    }

    #[test]
    fn a_message_fits_an_event() {
        assert_eq!(
            name_list(["a", "b", "c", "d", "e", "f", "g"].into_iter()),
            "a, b, c, d, e and 2 more"
        );
        assert!(Verdict::no("A", "é".repeat(2000)).message.len() <= MAX_MESSAGE_BYTES);
    }
}
