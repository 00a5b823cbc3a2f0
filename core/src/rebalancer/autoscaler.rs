//! Keeping a surge from raising the size that a HorizontalPodAutoscaler sets.
//!
//! An autoscaler multiplies the ratio of a metric to its target by all the pods that it selects. If the
//! metric does not fall with more pods, as memory does not, it takes extra pods for a need of more.

use serde_json::Value;

use super::{Ready, RebalancerReason::AwaitingAutoscaler, RebalancerStatus};
use crate::{api::to_i32, json::items, objects::Target, quantity};

/// From this ratio up to 1.1 an autoscaler changes nothing, however many pods there are.
const TOLERATED: f64 = 0.9;

impl RebalancerStatus {
    /// How many extra pods a surge of this workload may have, given its namespace's autoscalers.
    ///
    /// If the autoscaler might count even a single extra pod, one move is tried. If the workload's size
    /// then grows, no more moves follow.
    pub(crate) fn headroom(
        &mut self,
        autoscalers: &[Value],
        target: &Target,
        size: u64,
    ) -> Result<usize, Ready> {
        let may_raise = |one: &&Value| {
            let (spec, scaled) = (&one["spec"], &one["spec"]["scaleTargetRef"]);
            scaled["kind"] == target.kind.name()
                && scaled["name"] == target.name
                && spec["maxReplicas"].as_u64() > Some(size)
        };
        let ratio = autoscalers.iter().filter(may_raise).map(ratio).reduce(f64::max).unwrap_or(0.0);
        let room = ((size as f64 / ratio.min(TOLERATED)) as u64).saturating_sub(size);
        let before = self.autoscaled_size.take();
        if room > 0 {
            return Ok(room.try_into().unwrap_or(usize::MAX));
        }
        // If real load had raised the size, the ratio would now be near 1. So our extra pod raised it.
        if ratio < TOLERATED && before.is_some_and(|before| before < to_i32(size)) {
            self.autoscaled_size = before;
            let why = format!(
                "A surge's extra pod has made its HorizontalPodAutoscaler scale {target} up, and at {:.0}% of \
                 the target another would. Waiting for the load to change; the strategy Evict need not",
                ratio * 100.0
            );
            return Err(Ready::yes(AwaitingAutoscaler, why));
        }
        self.autoscaled_size = Some(to_i32(size));
        Ok(1)
    }
}

/// The highest ratio of a metric to its target, among the metrics whose ratio the autoscaler multiplies
/// by the number of pods.
fn ratio(autoscaler: &Value) -> f64 {
    let of = |(i, metric): (usize, &Value)| {
        let sources = ["resource", "containerResource", "pods", "object", "external"];
        let source = sources.into_iter().find(|source| metric[source].is_object())?;
        let (target, current) = (
            &metric[source]["target"],
            &autoscaler["status"]["currentMetrics"][i][source]["current"],
        );
        let field = match target["type"].as_str()? {
            "Utilization" => "averageUtilization",
            "AverageValue" if matches!(source, "object" | "external") => return None,
            "AverageValue" => "averageValue",
            _ => "value",
        };
        let known = quantity::of(&current[field]).zip(quantity::of(&target[field]));
        Some(known.map_or(TOLERATED, |(current, target)| current / target))
    };
    items(&autoscaler["spec"]["metrics"]).enumerate().filter_map(of).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{objects::Kind, rebalancer::RebalancerReason};

    fn headroom(
        status: &mut RebalancerStatus,
        percent: Option<u32>,
        size: u64,
    ) -> Result<usize, RebalancerReason> {
        let metric =
            json!({"resource": {"target": {"type": "Utilization", "averageUtilization": 100}}});
        let spec = json!({"scaleTargetRef": {"kind": "Deployment", "name": "web"}, "maxReplicas": 200, "metrics": [metric]});
        let current = json!({"resource": {"current": {"averageUtilization": percent}}});
        let autoscaler = json!({"spec": spec, "status": {"currentMetrics": [current]}});
        status
            .headroom(&[autoscaler], &Target { kind: Kind::Deployment, name: "web".into() }, size)
            .map_err(|why| why.reason)
    }

    #[test]
    fn a_wave_has_no_more_pods_than_the_autoscaler_overlooks() {
        for (percent, size, expected) in [
            (Some(50), 6, 6),
            (Some(87), 6, 1),
            (Some(87), 100, 14),
            (Some(100), 100, 11),
            (None, 100, 11),
        ] {
            assert_eq!(
                headroom(&mut RebalancerStatus::default(), percent, size),
                Ok(expected),
                "{percent:?} {size}"
            );
        }
        assert!(
            headroom(&mut RebalancerStatus::default(), Some(87), 200).unwrap() > 200,
            "it is at its maximum"
        );
    }

    #[test]
    fn moves_stop_once_one_has_raised_the_size() {
        let mut status = RebalancerStatus::default();
        let steps = [(89, 6), (89, 6), (89, 7), (89, 7), (95, 7), (60, 8)];
        let expected =
            [Ok(1), Ok(1), Err(AwaitingAutoscaler), Err(AwaitingAutoscaler), Ok(1), Ok(5)];
        assert_eq!(
            steps.map(|(percent, size)| headroom(&mut status, Some(percent), size)),
            expected
        );
    }
}
