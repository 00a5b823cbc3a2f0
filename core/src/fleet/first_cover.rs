//! The one check of the nodes, which a `Fixed` policy makes before it first covers a workload.
//!
//! Under `Fixed` a pod waits in its subset for ever. So a workload that can run today is skipped if
//! a subset has nodes and none of them has room for its pod. The result then lasts, whatever becomes
//! of the nodes. A covered workload stays covered because its spread exists, and a skipped workload
//! stays skipped because the policy's status has a [`Misfit`] for it.

use std::fmt;

use serde_json::{Value, json};

use super::{Candidate, FleetPolicy, SkipReason, eligibility::subsets_in_use};
use crate::{
    condition::Verdict,
    objects::Node,
    placement::{Needs, Requests, UnplacedPod},
    spread::{Layout, stable_hash},
};

/// The fields of a pod's spec that say which nodes it accepts.
const RULES: [&str; 6] = [
    "affinity",
    "nodeName",
    "nodeSelector",
    "runtimeClassName",
    "tolerations",
    "topologySpreadConstraints",
];

/// The finding that a workload's pod could run on no node of a subset. The policy's status stores
/// it as `KEY` or `KEY:cpu=2.5`.
#[derive(Clone, Debug, PartialEq)]
pub struct Misfit {
    subset: usize,
    /// A hash of the workload's name and scheduling rules, the policy's template, and the subset.
    key: String,
    /// What the pod asked too much of, if some node was right in all but its size.
    lack: Option<Lack>,
}

#[derive(Clone, Debug, PartialEq)]
struct Lack {
    resource: String,
    /// How much of the resource the pod asked for.
    amount: f64,
}

impl Misfit {
    /// The misfit that the policy's status has for this workload. It lapses if the pod now asks for
    /// less of the resource that was lacking. `layout` is the policy's template with the workload's
    /// overrides.
    pub(super) fn recall(
        policy: &FleetPolicy,
        layout: &Layout,
        workload: &Candidate,
    ) -> Option<Self> {
        if policy.skipped_for_nodes.is_empty() {
            return None;
        }
        subsets_in_use(layout).find_map(|subset| {
            let key = key(policy, workload, subset);
            let stored =
                policy.skipped_for_nodes.range(key.clone()..).next()?.strip_prefix(&key)?;
            let Some((resource, amount)) = stored.trim_start_matches(':').split_once('=') else {
                return Some(Self { subset, key, lack: None });
            };
            let requests = Requests::of(workload.template(), policy.template.subsets.get(subset));
            let amount =
                amount.parse().ok().filter(|amount| requests.amount(resource) >= *amount)?;
            Some(Self { subset, key, lack: Some(Lack { resource: resource.into(), amount }) })
        })
    }

    /// Checks the nodes. `present` is the generated spread that the workload has so far. A subset
    /// that is already `Fixed` there, with the same rules, is not judged again.
    pub(super) fn find(
        policy: &FleetPolicy,
        layout: &Layout,
        workload: &Candidate,
        pod: &UnplacedPod,
        present: Option<&Layout>,
        nodes: &[&Node],
    ) -> Option<Self> {
        let template = workload.template();
        let present = present.filter(|one| one.strategy.always_waits());
        let is_new = |i: &usize| {
            present.is_none_or(|old| subsets_in_use(old).all(|j| old.hash(j) != layout.hash(*i)))
        };
        let misfit = subsets_in_use(layout).filter(is_new).find_map(|i| {
            let subset = Some(&layout.subsets[i]);
            let (pool, needs) = (Needs::of(&Value::Null, subset), pod.needs(subset));
            // A subset without any node skips nothing, because an autoscaler may have emptied its
            // pool.
            nodes.iter().find(|node| node.is_for_workloads() && pool.matches(node))?;
            let (requests, mut lack) = (Requests::of(template, subset), None);
            for node in nodes.iter().filter(|node| needs.admits_once_ready(node)) {
                let resource = requests.lacking_on(node)?;
                lack.get_or_insert_with(|| Lack {
                    resource: resource.to_owned(),
                    amount: requests.amount(resource),
                });
            }
            Some(Self { subset: i, key: key(policy, workload, i), lack })
        })?;
        // If no node at all has room for the pod, it waits for an autoscaler with or without a
        // spread.
        let (needs, requests) = (Needs::of(template, None), Requests::of(template, None));
        let can_run = |node: &&Node| needs.matches(node) && requests.lacking_on(node).is_none();
        nodes.iter().any(can_run).then_some(misfit)
    }

    pub(super) fn verdict(&self, policy: &FleetPolicy) -> Verdict<SkipReason> {
        let name = &policy.template.subsets[self.subset].name;
        let (reason, what) = match &self.lack {
            Some(Lack { resource, .. }) => {
                (SkipReason::NodesTooSmall, format!("had the {resource} that its pods ask for"))
            }
            None => (
                SkipReason::NoMatchingNode,
                "met its pods' selectors, affinity and tolerations".into(),
            ),
        };
        let why = format!(
            "When the policy first selected it, no node of subset {name} {what}, and under Fixed \
             they would wait for ever"
        );
        Verdict::no(reason, why)
    }
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.key)?;
        self.lack.iter().try_for_each(|Lack { resource, amount }| write!(f, ":{resource}={amount}"))
    }
}

/// Statuses store this key, so it must stay the same in every release.
fn key(policy: &FleetPolicy, workload: &Candidate, subset: usize) -> String {
    let rules = RULES.map(|field| &workload.template()["spec"][field]);
    let (namespace, target) = (&workload.manifest["metadata"]["namespace"], &workload.target);
    let all = json!([namespace, target.to_string(), rules, policy.origin.spec_hash, subset]);
    format!("{:016x}", stable_hash(&all.to_string()))
}
