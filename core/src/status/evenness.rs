//! What `balanceAcross` adds to the `Balanced` condition.

use super::BalanceReason;
use crate::{
    condition::Verdict,
    placement::{Survey, balance::Domains},
};

/// The `Balanced` condition, given how even the pods are. Every other reason is graver, since mending
/// it moves pods or changes ranks. `summary` lists the pods of each domain.
pub fn amend(
    balanced: Verdict<BalanceReason>,
    domains: &Domains<'_>,
    survey: &Survey<'_>,
    summary: &str,
) -> Verdict<BalanceReason> {
    if !balanced.holds {
        return balanced;
    }
    match survey.revisions.iter().map(|revision| domains.excess(revision)).sum() {
        0u64 => balanced,
        pods => Verdict::no(
            BalanceReason::DomainsUneven,
            format!(
                "{pods} pod(s) belong in another {}: {summary}. A restart moves them, unless \
                 their volumes hold them, and so does a Rebalancer for a Deployment",
                domains.key
            ),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{placement::balance::testing::Cluster, status::health};

    #[test]
    fn pods_in_one_zone_of_several_are_not_balanced_unless_something_is_graver() {
        let reason = |cluster: &Cluster| {
            cluster
                .read(|domains, survey| amend(health::balanced(survey), domains, survey, "").reason)
        };
        assert_eq!(reason(&Cluster::new("ax ay", "ax")), BalanceReason::InShape);
        let mut cluster = Cluster::new("ax ay", "ax ax");
        assert_eq!(reason(&cluster), BalanceReason::DomainsUneven);
        cluster.spec["subsets"][0]["maxReplicas"] = 1.into();
        assert_eq!(reason(&cluster), BalanceReason::ShapeDrifted);
    }
}
