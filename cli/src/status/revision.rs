//! The pods of one revision of a spread's target.

use std::{collections::HashMap, fmt};

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use spread_core::{
    objects::{Node, Phase, Pod, UNVERSIONED},
    placement::{Openings, Survey, openings, survey},
    rescheduling::Forecast,
    spread::{Cap, Layout, Limits, Spread},
    status::conditions,
};

use super::bar;
use crate::output::{self, ODD};

const FIRST_TO_GO: usize = 3;

/// What the revisions of a spread are judged by.
pub struct Facts<'a> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    pub survey: &'a Survey<'a>,
    /// Empty without the right to list nodes.
    pub nodes: &'a [Node],
    pub now: Timestamp,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    name: String,
    replicas: u64,
    pub subsets: Vec<Subset>,
    unplaced: u64,
    /// How many of the unplaced pods have not started.
    pub unplaced_pending: u64,
    /// Why the pods must not be interrupted, if that keeps them out of a subset.
    #[serde(skip_serializing_if = "Option::is_none")]
    uninterruptible: Option<String>,
    /// With `balanceAcross`, the pods in each domain.
    #[serde(skip_serializing_if = "String::is_empty")]
    domains: String,
    first_to_go: Vec<LeavingPod>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Subset {
    pub name: String,
    /// Those that are running and those that are pending.
    pods: u64,
    wanted: u64,
    running: u64,
    pub pending: u64,
    /// About when the pods that find no node go elsewhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    falls_back_at: Option<Timestamp>,
    /// What will become of the pods that find no node.
    #[serde(skip)]
    pub outlook: Option<String>,
    misplaced: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    closed_until: Option<Timestamp>,
    /// Whether it is closed by hand.
    closed: bool,
    /// Whether the pods of another revision are in the way.
    blocked: bool,
    fallen_back: u64,
    /// The limits that replace those of the spec, for pods that must not be interrupted.
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<String>,
}

#[derive(Serialize)]
struct LeavingPod {
    pod: String,
    subset: Option<String>,
}

impl Revision {
    pub fn of(facts: &Facts<'_>, revision: &survey::Revision<'_>) -> Self {
        let Facts { spread, survey, now, .. } = *facts;
        let layout = &*facts.layout.for_pods(revision.uninterruptible);
        let subset_of = |pod: &Pod| layout.subset_of(&spread.id.name, pod);
        let openings = Openings::of(layout, &spread.status, &revision.name);
        let fallen_back = conditions::fallen_back(layout, revision);
        let is_available = survey.revisions.iter().any(|one| one.pods().any(Pod::is_ready));
        let subset = |(i, pods): (usize, &Vec<&Pod>)| {
            let misplaced = revision.misplaced.iter().filter(|pod| subset_of(pod) == Some(i));
            let fallen_back = fallen_back.iter().filter(|(_, to, _)| *to == i);
            let replaced = revision.replaced.iter().filter(|pod| subset_of(pod) == Some(i));
            let closed = layout.subsets[i].is_closed();
            let probe_at = |since| openings::probe_at(layout, since);
            let forecast = Forecast::of(facts.layout, &spread.status, revision, i, is_available);
            let has_claim = pods.iter().any(|pod| pod.is_unschedulable() && pod.has_claim);
            Subset {
                name: layout.subsets[i].name.clone(),
                pods: pods.len() as u64,
                wanted: revision.wanted[i],
                running: pods
                    .iter()
                    .chain(replaced)
                    .filter(|pod| pod.phase != Phase::Pending)
                    .count() as u64,
                pending: pending(pods),
                falls_back_at: forecast.and_then(Forecast::time),
                outlook: forecast.map(|forecast| outlook(forecast, has_claim, now)),
                misplaced: misplaced.count(),
                closed_until: openings.closed_since(i).filter(|_| !closed).map(probe_at),
                closed,
                blocked: openings.is_blocked(i),
                fallen_back: fallen_back.map(|(.., pods)| pods).sum(),
                limits: layout.uninterruptible.map(|_| limits(layout.sequence.limits()[i])),
            }
        };
        let order = revision.scale_in_order(&layout.target.kind);
        let leaving = |pod: &Pod| LeavingPod {
            pod: pod.id.name.clone(),
            subset: subset_of(pod).map(|i| layout.subsets[i].name.clone()),
        };
        Self {
            name: revision.name.clone(),
            replicas: revision.size,
            subsets: revision.members.iter().enumerate().map(subset).collect(),
            unplaced: revision.unplaced.len() as u64,
            unplaced_pending: pending(&revision.unplaced),
            uninterruptible: layout.uninterruptible.map(|why| why.to_string()),
            domains: domains(facts, revision).unwrap_or_default(),
            first_to_go: order.into_iter().take(FIRST_TO_GO).map(leaving).collect(),
        }
    }
}

fn pending(pods: &[&Pod]) -> u64 {
    pods.iter().filter(|pod| pod.phase == Phase::Pending).count() as u64
}

/// The words that follow "3 pending, ".
fn outlook(forecast: Forecast, has_claim: bool, now: Timestamp) -> String {
    let at = match forecast {
        Forecast::FallBack(at) => at,
        Forecast::Wait => return "kept waiting by the spread's strategy".into(),
        Forecast::NowhereElse => return "with nowhere to fall back to".into(),
    };
    let when = match SignedDuration::from_secs(at.duration_since(now).as_secs()) {
        left if left.is_positive() => format!("in {left:#} (at {} UTC)", at.strftime("%H:%M:%S")),
        _ => "now".into(),
    };
    format!("due to fall back {when}{}", if has_claim { " if their volumes allow" } else { "" })
}

fn limits(Limits { floor, cap }: Limits) -> String {
    let cap = match cap {
        Cap::Count(0) | Cap::Percent(0) if floor == 0 => return "none".into(),
        Cap::Unlimited => "any number".into(),
        Cap::Count(count) => format!("up to {count}"),
        Cap::Percent(percent) => format!("up to {percent}%"),
    };
    if floor > 0 { format!("{cap} and at least {floor}") } else { cap }
}

/// The domains that the spread's status lists, each with this revision's pods. Only the controller
/// knows which of the empty domains a pod could use.
fn domains(facts: &Facts<'_>, revision: &survey::Revision<'_>) -> Option<String> {
    let key = &facts.layout.balance.as_ref()?.topology_key;
    let stored = facts.spread.status.domains.as_ref()?;
    if facts.nodes.is_empty() {
        return (facts.survey.revisions.len() == 1).then(|| stored.clone());
    }
    let of_nodes = facts.nodes.iter().filter_map(|one| Some((&one.id.name, one.labels.get(key)?)));
    let of_nodes: HashMap<_, _> = of_nodes.collect();
    let landed = Vec::from_iter(
        revision
            .pods()
            .chain(revision.replaced.iter().copied())
            .filter_map(|pod| of_nodes.get(pod.node.as_ref()?)),
    );
    let recount = |word: &str| match word.split_once('=') {
        Some((domain, _)) => {
            format!("{domain}={}", landed.iter().filter(|one| one.as_str() == domain).count())
        }
        None => word.into(),
    };
    Some(Vec::from_iter(stored.split(' ').map(recount)).join(" "))
}

impl Subset {
    pub fn is_closed(&self) -> bool {
        self.closed || self.closed_until.is_some()
    }

    fn row(&self, largest: u64) -> Vec<String> {
        let Self { running, wanted, pending, misplaced, fallen_back, .. } = *self;
        let closed = self.closed_until.map(|until| until.strftime("%H:%M:%S"));
        let remarks = [
            (pending > 0).then(|| format!("{pending} pending")),
            self.outlook.clone(),
            (misplaced > 0).then(|| format!("{misplaced} on wrong nodes")),
            (fallen_back > 0).then(|| format!("{fallen_back} fell back here")),
            self.blocked.then(|| "older pods are in the way".into()),
            self.closed.then(|| "closed by hand".into()),
            closed.map(|until| {
                format!("closed until a pod gets a node here (one may try from {until} UTC)")
            }),
        ];
        let remarks = Vec::from_iter(remarks.into_iter().flatten()).join(", ");
        let remarks = (!remarks.is_empty()).then(|| format!("{ODD}{remarks}{ODD:#}"));
        let count = format!("{running}/{wanted}");
        [self.name.clone(), count, bar(running, wanted, largest)]
            .into_iter()
            .chain(remarks)
            .collect()
    }
}

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            UNVERSIONED => writeln!(f, "  {} replicas", self.replicas)?,
            name => writeln!(f, "  {} replicas of revision {name}", self.replicas)?,
        }
        let sizes = self.subsets.iter().map(|subset| subset.pods.max(subset.wanted));
        let largest = sizes.fold(self.unplaced, u64::max);
        let mut rows: Vec<_> = self.subsets.iter().map(|subset| subset.row(largest)).collect();
        if self.unplaced > 0 {
            let (running, pending) = (self.unplaced - self.unplaced_pending, self.unplaced_pending);
            let mut row = vec!["(unplaced)".into(), running.to_string(), bar(running, 0, largest)];
            row.extend((pending > 0).then(|| format!("{ODD}{pending} pending{ODD:#}")));
            rows.push(row);
        }
        output::table(f, "    ", &rows)?;
        if let Some(why) = &self.uninterruptible {
            let takes = |one: &Subset| Some(format!("{} takes {}", one.name, one.limits.as_ref()?));
            let limits = Vec::from_iter(self.subsets.iter().filter_map(takes)).join(", ");
            writeln!(f, "    no pod may be interrupted, since {why}")?;
            writeln!(f, "    so {limits}")?;
        }
        if !self.domains.is_empty() {
            writeln!(f, "    across: {}", self.domains)?;
        }
        let leaving = |LeavingPod { pod, subset }: &LeavingPod| {
            format!("{pod} ({})", subset.as_deref().unwrap_or("unplaced"))
        };
        if !self.first_to_go.is_empty() {
            let pods = self.first_to_go.iter().map(leaving).collect::<Vec<_>>().join(", ");
            writeln!(f, "    first to go: {pods}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};
    use spread_core::{api::marks, placement::Subject};

    use super::*;

    /// Shows one pod in `on-demand` and one that finds no node in `subset`, 50 s after their creation.
    fn shown(subset: &str, grace_seconds: u32, nodes: Value) -> String {
        let subsets = json!([
            {"name": "on-demand", "maxReplicas": 1},
            {"name": "spot", "interruptible": true, "fallback": ["on-demand"]},
        ]);
        let target = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "web"});
        let spec = json!({"targetRef": target, "subsets": subsets, "balanceAcross": {"topologyKey": "zone"}});
        let status = json!({"domains": "a=0 b=1 c=0"});
        let spread = json!({"metadata": {"name": "web"}, "spec": spec, "status": status});
        let spread: Spread = serde_json::from_str(&spread.to_string()).unwrap();
        let pod = |subset: &str, node: &str, status: Value| -> Pod {
            let matched = json!({"name": "web", "subset": subset}).to_string();
            let spec = json!({"nodeName": node, "terminationGracePeriodSeconds": grace_seconds});
            let metadata = json!({"annotations": {marks::MATCHED: matched}});
            from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
        };
        let no_node = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let running = pod("on-demand", "n", json!({"phase": "Running"}));
        let pods = &[&running, &pod(subset, "", json!({"conditions": [no_node]}))];
        let layout = spread.in_force().unwrap();
        let subject =
            Subject { spread: "web", layout, target: None, declared: None, owners: &[], pods };
        let (survey, nodes) = (subject.survey(|_| None), from_value::<Vec<Node>>(nodes).unwrap());
        let now = Timestamp::from_second(50).unwrap();
        let facts = Facts { spread: &spread, layout, survey: &survey, nodes: &nodes, now };
        anstream::adapter::strip_str(&Revision::of(&facts, &survey.revisions[0]).to_string())
            .to_string()
    }

    #[test]
    fn a_pending_pod_is_not_shown_as_running_and_says_when_it_falls_back() {
        let expected = "  2 replicas
    on-demand  1/1  █
    spot       0/1  ░  1 pending, due to fall back in 2m 10s (at 00:03:00 UTC)
    across: a=0 b=1 c=0
";
        assert_eq!(shown("spot", 30, json!([])), expected);
    }

    #[test]
    fn pods_that_must_not_be_interrupted_are_shown_with_their_own_limits() {
        let nodes = json!([{"metadata": {"name": "n", "labels": {"zone": "c"}}}]);
        let expected = "  2 replicas
    on-demand  1/2  █░  1 pending, with nowhere to fall back to
    spot       0/0
    no pod may be interrupted, since its grace period is above 120 s
    so on-demand takes any number, spot takes none
    across: a=0 b=0 c=1
";
        assert_eq!(shown("on-demand", 600, nodes), expected);
    }
}
