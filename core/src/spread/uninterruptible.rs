//! The limits of the subsets for pods that must not be interrupted.

use super::{Cap, Limits};
use crate::api::Subset;

/// Takes the slots of the interruptible subsets away, and gives them to the others. `None` if no subset
/// is interruptible.
///
/// If one of the others has no cap, it gets those slots. Else percentages grow in proportion. Else
/// one subset loses its cap: the first that an interruptible subset names as its fallback, or the last
/// that takes any pod.
pub(super) fn limits(subsets: &[Subset], declared: &[Limits]) -> Option<Vec<Limits>> {
    let (interruptible, others): (Vec<_>, Vec<_>) =
        (0..subsets.len()).partition(|&i| subsets[i].is_interruptible());
    if interruptible.is_empty() {
        return None;
    }
    let has_percentages = declared.iter().any(|limits| matches!(limits.cap, Cap::Percent(_)));
    let nothing = if has_percentages { Cap::Percent(0) } else { Cap::Count(0) };
    let mut limits = declared.to_vec();
    for &i in &interruptible {
        limits[i] = Limits { floor: 0, cap: nothing };
    }
    if others.iter().any(|&i| limits[i].cap == Cap::Unlimited) || scale_to_100(&mut limits) {
        return Some(limits);
    }
    let mut named = interruptible.iter().flat_map(|&i| subsets[i].fallback.iter().flatten());
    let fallback = named.find_map(|name| others.iter().find(|&&i| subsets[i].name == *name));
    let last_in_use = others.iter().rfind(|&&i| limits[i].cap != nothing);
    if let Some(&heir) = fallback.or(last_in_use).or(others.last()) {
        limits[heir].cap = Cap::Unlimited;
    }
    Some(limits)
}

/// Scales the percentages so that they total 100. Returns false if they total 0.
fn scale_to_100(limits: &mut [Limits]) -> bool {
    let percent =
        |limits: &Limits| if let Cap::Percent(percent) = limits.cap { percent } else { 0 };
    let total: u64 = limits.iter().map(percent).sum();
    let (mut declared, mut given) = (0, 0);
    for limits in limits.iter_mut().filter(|limits| percent(limits) > 0) {
        declared += percent(limits);
        let share = (declared * 100).div_ceil(total) - given;
        (limits.cap, given) = (Cap::Percent(share), given + share);
    }
    total > 0
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::{objects::Uninterruptible, testing::spread_of};

    /// The shape of 12 pods that must not be interrupted. The subset `spot` is interruptible.
    fn shape(mut subsets: Value) -> Vec<u64> {
        for subset in subsets.as_array_mut().unwrap() {
            subset["interruptible"] = json!(subset["name"] == "spot");
        }
        let spread = spread_of(subsets);
        let layout = spread.in_force().unwrap();
        layout.for_pods(Some(Uninterruptible::Annotated)).sequence.shape(12)
    }

    fn capped(name: &str, cap: impl Into<Value>) -> Value {
        json!({"name": name, "maxReplicas": cap.into()})
    }

    #[test]
    fn the_other_subsets_take_the_slots_of_an_interruptible_one() {
        let (spot, open) = (json!({"name": "spot", "minReplicas": 1}), json!({"name": "b"}));
        assert_eq!(shape(json!([capped("a", 3), spot])), [12, 0]);
        assert_eq!(shape(json!([capped("a", "30%"), spot])), [12, 0]);
        assert_eq!(shape(json!([capped("a", "0%"), spot])), [12, 0]);
        assert_eq!(shape(json!([spot, capped("a", 3), open])), [0, 3, 9]);
        assert_eq!(shape(json!([capped("a", "25%"), capped("spot", "50%"), open])), [3, 0, 9]);
        assert_eq!(
            shape(json!([capped("a", 3), capped("b", 2), capped("c", 0), spot])),
            [3, 9, 0, 0]
        );
        assert_eq!(shape(json!([spot])), [0]);
    }

    #[test]
    fn percentages_keep_their_proportions() {
        let zones = ["a", "b", "c"].map(|name| capped(name, "10%"));
        let [a, b, c] = &zones;
        assert_eq!(shape(json!([a, b, c, {"name": "spot"}])), [4, 4, 4, 0]);
        assert_eq!(shape(json!([a, capped("spot", "60%"), capped("b", "30%")])), [3, 0, 9]);
    }

    #[test]
    fn a_named_fallback_takes_what_the_counts_leave() {
        let spot = json!({"name": "spot", "fallback": ["b"]});
        assert_eq!(shape(json!([capped("a", 3), spot, capped("b", 0)])), [3, 0, 9]);
    }
}
