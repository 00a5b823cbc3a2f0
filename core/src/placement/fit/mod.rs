//! Whether a pod can run in a subset at all.
//!
//! Admission, validation, the conditions, Adaptive and the Rebalancer all share this rule. It
//! follows those of the scheduler's filters that do not depend on other pods: node selectors and
//! affinity, volumes, taints and `minDomains`. It does not know whether a node has free room.

mod barriers;
mod clause;
mod interest;
mod needs;
mod requests;
mod template;
mod topology;

use k8s_openapi::api::core::v1::Taint;

use self::clause::{Clause, Source};
pub use self::{
    barriers::{Barriers, KnownBarriers, UnplacedPod},
    interest::{NodeChange, NodeInterest},
    needs::Needs,
    requests::Requests,
    template::TemplateFit,
};
pub(crate) use self::{needs::is_hard, topology::honours_affinity};
use crate::{condition::name_list, objects::Node};

/// The key prefixes of the taints that Kubernetes, autoscalers and node agents put on a node
/// temporarily.
///
/// The keys under `node.kubernetes.io/` are listed one by one, because people also use that prefix
/// for permanent taints on pools.
const TRANSIENT_TAINTS: [&str; 20] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/unschedulable",
    "node.kubernetes.io/memory-pressure",
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/pid-pressure",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/out-of-service",
    "readiness.k8s.io/",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/",
    "NodeWithImpairedVolumes",
    "node.cloudprovider.kubernetes.io/",
    "node.cluster.x-k8s.io/",
    "ToBeDeletedByClusterAutoscaler",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "status-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
    "karpenter.sh/unregistered",
    "karpenter.sh/disrupt",
];
/// The key suffix of the temporary taints of Cilium and of CSI drivers.
const AGENT_NOT_READY: &str = "/agent-not-ready";
/// A node with any of these taints is not meant for workloads, so it is ignored when we explain why
/// a subset has no node.
const SYSTEM_TAINTS: [&str; 3] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
    "CriticalAddonsOnly",
];

#[derive(Clone, Debug, PartialEq)]
pub enum Fit {
    /// A node would take the pod, room permitting.
    Fits,
    /// No node would take the pod now, but an autoscaler or a repair could change that.
    NoNodeYet {
        why: String,
        /// Whether the subset has nodes, but they are not ready, are cordoned or are still
        /// starting.
        are_down: bool,
    },
    /// The subset and the pod contradict each other, whatever nodes there are. The text names both sides.
    Never(String),
}

impl Needs {
    pub fn fit<'a>(&self, nodes: impl Iterator<Item = &'a Node> + Clone) -> Fit {
        if let Some(why) = self.contradiction() {
            return Fit::Never(why);
        }
        let missing = |why| Fit::NoNodeYet { why, are_down: false };
        if nodes.clone().any(|node| self.admits(node)) {
            return self.missing_domains(nodes).map_or(Fit::Fits, missing);
        }
        let matching = nodes.clone().filter(|node| self.matches(node));
        let down = matching.clone().filter(|node| self.lasting_taint(node).is_none());
        let down = name_list(down.map(|node| node.id.name.as_str()));
        if !down.is_empty() {
            let why = format!("its nodes are not ready, cordoned or starting: {down}");
            return Fit::NoNodeYet { why, are_down: true };
        }
        let mut tainted = matching.filter(|node| node.is_for_workloads());
        match tainted.find_map(|node| Some((node, self.lasting_taint(node)?))) {
            Some((node, Taint { key, value, effect, .. })) => missing(format!(
                "each of its nodes has a taint that neither the template nor the subset tolerates, \
                 such as {key}{}:{effect} on {}; add it to the subset's tolerations",
                value.iter().map(|value| format!("={value}")).collect::<String>(),
                node.id.name
            )),
            None => missing(match self.culprits(nodes).unwrap_or_default()[..] {
                [] => "the cluster has none for workloads".into(),
                ref culprits => format!("none meets {}", clause::join(culprits)),
            }),
        }
    }

    /// Why no node could ever take the pod, whatever nodes there are.
    pub(crate) fn contradiction(&self) -> Option<String> {
        // A pod with a `nodeName` bypasses the scheduler, so it cannot wait for a node of its
        // subset. If the named node does not meet the subset's rules, the kubelet fails the pod,
        // and then each of its replacements.
        let named = self.clauses.iter().find(|one| one.source == Source::Template("nodeName"));
        let added =
            self.clauses.iter().find(|one| matches!(one.source, Source::Subset | Source::Patch(_)));
        if let Some((named, added)) = named.zip(added) {
            return Some(format!("{named} leaves no choice of node to {added}"));
        }
        let Some(culprits) =
            clause::smallest_failing(&self.clauses, |some| !clause::are_compatible(some))
        else {
            return self.impossible_domains();
        };
        Some(match &culprits[..] {
            [only] => format!("{only} contradicts itself"),
            _ => format!("{} exclude each other", clause::join(&culprits)),
        })
    }

    /// Whether the scheduler could put the pod on this node now, room permitting.
    pub fn admits(&self, node: &Node) -> bool {
        let is_obstacle = |taint| {
            !self.tolerates(taint) || (is_transient(taint) && self.has_unknown_tolerations())
        };
        self.matches(node) && !node.is_down() && !repelling(node).any(is_obstacle)
    }

    /// Whether [`Self::admits`] would be true if the node were ready, not cordoned, and done
    /// starting.
    pub(crate) fn admits_once_ready(&self, node: &Node) -> bool {
        self.matches(node) && self.lasting_taint(node).is_none()
    }

    /// Whether the node has the labels that the pod asks for.
    pub(crate) fn matches(&self, node: &Node) -> bool {
        self.clauses.iter().all(|clause| clause.is_met_by(node))
    }

    fn lasting_taint<'a>(&self, node: &'a Node) -> Option<&'a Taint> {
        node.lasting_taints().find(|taint| !self.tolerates(taint))
    }

    /// The smallest group of clauses that no node for workloads meets.
    fn culprits<'a>(&self, nodes: impl Iterator<Item = &'a Node> + Clone) -> Option<Vec<&Clause>> {
        let nodes = nodes.filter(|node| node.is_for_workloads());
        let is_unmet = |some: &[&Clause]| {
            !nodes.clone().any(|node| some.iter().all(|clause| clause.is_met_by(node)))
        };
        clause::smallest_failing(&self.clauses, is_unmet)
    }
}

impl Node {
    pub(crate) fn is_for_workloads(&self) -> bool {
        !self.taints.iter().any(|taint| SYSTEM_TAINTS.contains(&&*taint.key))
    }

    /// The taints that keep pods off the node, except for temporary taints.
    pub(crate) fn lasting_taints(&self) -> impl Iterator<Item = &Taint> {
        repelling(self).filter(|taint| !is_transient(taint))
    }
}

fn repelling(node: &Node) -> impl Iterator<Item = &Taint> {
    node.taints.iter().filter(|taint| taint.effect != "PreferNoSchedule")
}

fn is_transient(taint: &Taint) -> bool {
    TRANSIENT_TAINTS.iter().any(|start| taint.key.starts_with(start))
        || taint.key.ends_with(AGENT_NOT_READY)
}

#[cfg(test)]
mod tests;
