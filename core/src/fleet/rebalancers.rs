//! The Rebalancers that a policy keeps beside its spreads.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Fleet, FleetPolicy, Outcome, Ruling, disown, grant_of, is_dependent, is_taken_over};
use crate::{
    api::GROUP,
    condition::is_unready,
    objects::{Kind, Target},
    rebalancer::RebalancerSpec,
    spread::{Switches, generated_name},
};

#[derive(Clone, Debug)]
pub enum RebalancerChange<'a> {
    Create {
        ruling: &'a Ruling<'a>,
        manifest: Value,
    },
    Update {
        ruling: &'a Ruling<'a>,
        manifest: Value,
    },
    /// Takes the policy's last marks off a Rebalancer that a team has made its own.
    Disown {
        manifest: Value,
    },
    Delete {
        name: &'a str,
        uid: &'a str,
    },
}

/// The rulings whose workload gets a Rebalancer. A policy moves only the pods of Deployments.
fn rebalanced<'a>(rulings: &'a [Ruling<'a>]) -> impl Iterator<Item = &'a Ruling<'a>> {
    rulings.iter().filter(|Ruling { policy, workload, outcome, .. }| {
        let is_covered = policy.is_enforced() && *outcome == Outcome::Covered;
        is_covered && policy.spec.rebalance.is_some() && workload.target.kind == Kind::Deployment
    })
}

/// `existing` are the manifests of all Rebalancers in the namespace. If a team has its own
/// Rebalancer for a generated spread, the policy keeps none for that spread.
pub fn rebalancer_changes<'a>(
    fleet: &Fleet,
    namespace: &str,
    rulings: &'a [Ruling<'a>],
    existing: &'a [Value],
) -> Vec<RebalancerChange<'a>> {
    let text =
        |one: &'a Value, pointer| one.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let (generated, own): (Vec<_>, Vec<_>) = existing.iter().partition(|one| {
        let name = text(one, "/metadata/name");
        grant_of(one).is_some() && !is_taken_over(one) && name == text(one, "/spec/workloadSpread")
    });
    let mut generated: BTreeMap<_, _> =
        generated.into_iter().map(|one| (text(one, "/metadata/name"), one)).collect();
    let is_frozen = |one: &Value| {
        !one["metadata"]["deletionTimestamp"].is_null()
            || grant_of(one).is_some_and(|grant| fleet.leaves_alone(&grant.policy))
    };

    let taken = own.iter().filter(|one| is_taken_over(one) && !is_frozen(one));
    let mut changes: Vec<_> =
        taken.map(|one| RebalancerChange::Disown { manifest: disown((*one).clone()) }).collect();
    let names = |one: &&'a Value| [text(one, "/metadata/name"), text(one, "/spec/workloadSpread")];
    let names_of_own = BTreeSet::from_iter(own.iter().flat_map(names));
    for ruling in rebalanced(rulings) {
        let (target, name) = (&ruling.workload.target, generated_name(&ruling.workload.target));
        if names_of_own.contains(&*name) {
            continue;
        }
        let old = generated.remove(name.as_str());
        let new = ruling.policy.rebalancer(namespace, target, old);
        let essence = |one: &Value| (RebalancerSpec::deserialize(&one["spec"]).ok(), grant_of(one));
        changes.extend(match old {
            Some(old) if is_frozen(old) || essence(old) == essence(&new) => None,
            Some(_) => Some(RebalancerChange::Update { ruling, manifest: new }),
            None => Some(RebalancerChange::Create { ruling, manifest: new }),
        });
    }
    let unwanted = generated.into_iter().filter(|(_, one)| is_dependent(one) && !is_frozen(one));
    changes.extend(
        unwanted
            .map(|(name, one)| RebalancerChange::Delete { name, uid: text(one, "/metadata/uid") }),
    );
    changes
}

/// By name, the `Ready` condition of each Rebalancer that this policy keeps and that is not ready.
pub(super) fn failures<'a>(
    policy: &FleetPolicy,
    existing: &'a [Value],
) -> BTreeMap<&'a str, Condition> {
    let failure = |one: &'a Value| {
        grant_of(one).filter(|grant| grant.uid == policy.uid)?;
        let conditions = Vec::<Condition>::deserialize(&one["status"]["conditions"]).ok()?;
        Some((one["metadata"]["name"].as_str()?, conditions.into_iter().find(is_unready)?))
    };
    existing.iter().filter_map(failure).collect()
}

impl FleetPolicy {
    /// As with a spread, a pause that was set by hand stays.
    fn rebalancer(&self, namespace: &str, target: &Target, existing: Option<&Value>) -> Value {
        let name = generated_name(target);
        let mut spec = self.spec.rebalance.clone().unwrap_or_default().spec_for(&name);
        let by_hand = existing.is_some_and(|one| {
            one["spec"]["paused"] == true
                && !grant_of(one).is_some_and(|grant| grant.switches.paused)
        });
        let switches = Switches { paused: spec.paused && !by_hand, ..Switches::default() };
        spec.paused |= by_hand;
        let metadata = json!({"namespace": namespace, "name": name});
        let new = || json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": "Rebalancer", "metadata": metadata});
        self.claim(existing.cloned().unwrap_or_else(new), json!(spec), switches)
    }
}
