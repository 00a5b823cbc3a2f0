//! The status of one WorkloadSpread.

use std::{collections::HashMap, fmt};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Serialize;
use spread_core::{
    api::to_i32,
    condition::{BALANCED, READY, name_list},
    objects::{Node, Phase, Pod, UNVERSIONED},
    placement::{Openings, TargetView, balance, openings, survey},
    spread::{Layout, Spread},
    status::conditions,
};
use spread_shared::cluster::Client;

use super::{bar, heading};
use crate::{
    cluster,
    output::{self, BAD, ODD},
};

const FIRST_TO_GO: usize = 3;

#[derive(Default, Serialize)]
pub struct SpreadReport {
    kind: &'static str,
    namespace: String,
    name: String,
    target: String,
    /// The SpreadPolicy that manages the spread.
    #[serde(skip_serializing_if = "Option::is_none")]
    policy: Option<String>,
    shape: String,
    conditions: Vec<Condition>,
    revisions: Vec<Revision>,
    /// Whether the stored status counts other pods than there are.
    #[serde(skip)]
    is_behind: bool,
    #[serde(skip)]
    generation: i64,
    /// Why there are no revisions.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Revision {
    name: String,
    replicas: u64,
    subsets: Vec<Subset>,
    unplaced: u64,
    /// With `balanceAcross`, the pods in each domain.
    #[serde(skip_serializing_if = "String::is_empty")]
    domains: String,
    first_to_go: Vec<LeavingPod>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Subset {
    name: String,
    pods: u64,
    wanted: u64,
    pending: usize,
    misplaced: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    closed_until: Option<jiff::Timestamp>,
    /// Whether it is closed by hand.
    closed: bool,
    /// Whether the pods of another revision are in the way.
    blocked: bool,
    fallen_back: u64,
}

#[derive(Serialize)]
struct LeavingPod {
    pod: String,
    subset: Option<String>,
}

impl SpreadReport {
    pub const HEADER: [&str; 6] = ["NAMESPACE", "WORKLOAD", "SPREAD", "SHAPE", "READY", "PROBLEM"];

    /// Builds the report. `view` has the spread's target and pods, if the caller has read them
    /// already.
    ///
    /// A failure is recorded in the report and not returned, so that one unreadable spread does not
    /// hide the others.
    pub async fn read(
        client: &Client,
        spread: &Spread,
        view: Option<TargetView>,
        nodes: &[Node],
    ) -> Self {
        let mut report = Self {
            kind: "WorkloadSpread",
            namespace: spread.id.namespace.clone(),
            name: spread.id.name.clone(),
            policy: spread.origin().map(|origin| origin.grant.policy.clone()),
            generation: spread.generation,
            conditions: spread.status.conditions.clone(),
            ..Self::default()
        };
        let layout = match &spread.layout {
            Ok(layout) => layout,
            Err(wrong) => return Self { error: Some(wrong.clone()), ..report },
        };
        report.target = layout.target.to_string();
        let view = match view {
            Some(view) => Ok(view),
            None => cluster::view(client, spread, layout).await,
        };
        match view {
            Ok(view) => {
                let survey = cluster::survey(&view, spread, layout, nodes);
                report.is_behind = spread.status.subset_statuses.iter().any(|entry| {
                    let pods = layout.position(&entry.name).map(|i| survey.members(i).count());
                    pods.is_some_and(|pods| to_i32(pods as u64) != entry.replicas)
                });
                let revisions =
                    survey.revisions.iter().map(|one| Revision::of(spread, layout, one, nodes));
                report.shape = survey.shape(layout);
                report.revisions = revisions.collect();
            }
            Err(error) => report.error = Some(format!("{error:#}")),
        }
        report
    }

    /// The most serious way in which the spread is not as declared, as a reason.
    pub fn problem(&self) -> Option<&str> {
        let failed =
            |type_| self.conditions.iter().find(|one| one.type_ == type_ && one.status != "True");
        let is_closed = self
            .revisions
            .iter()
            .flat_map(|one| &one.subsets)
            .any(|one| one.closed || one.closed_until.is_some());
        let is_outdated =
            self.conditions.iter().any(|one| one.observed_generation != Some(self.generation));
        match (failed(READY), failed(BALANCED)) {
            (Some(ready), _) => Some(&ready.reason),
            _ if self.error.is_some() => Some("Unreadable"),
            _ if self.is_behind || is_outdated => Some("StatusBehind"),
            (_, Some(balanced)) => Some(&balanced.reason),
            _ if self.conditions.is_empty() => Some("NoConditions"),
            _ => is_closed.then_some("SubsetClosed"),
        }
    }

    pub fn row(&self) -> Vec<String> {
        let source = self
            .policy
            .as_ref()
            .map_or_else(|| self.name.clone(), |policy| format!("policy/{policy}"));
        let ready = self
            .conditions
            .iter()
            .find(|one| one.type_ == READY)
            .map_or("Unknown", |ready| &ready.status);
        let style = if ready == "True" { ODD } else { BAD };
        let problem =
            self.problem().map(|problem| format!("{style}{problem}{style:#}")).unwrap_or_default();
        vec![
            self.namespace.clone(),
            self.target.clone(),
            source,
            self.shape.clone(),
            ready.into(),
            problem,
        ]
    }
}

impl Revision {
    fn of(
        spread: &Spread,
        layout: &Layout,
        revision: &survey::Revision<'_>,
        nodes: &[Node],
    ) -> Self {
        let subset_of = |pod: &Pod| layout.subset_of(&spread.id.name, pod);
        let openings = Openings::of(layout, &spread.status, &revision.name);
        let fallen_back = conditions::fallen_back(layout, revision);
        let subset = |(i, pods): (usize, &Vec<&Pod>)| {
            let misplaced = revision.misplaced.iter().filter(|pod| subset_of(pod) == Some(i));
            let fallen_back = fallen_back.iter().filter(|(_, to, _)| *to == i);
            let closed = layout.subsets[i].is_closed();
            let probe_at = |since| openings::probe_at(layout, since);
            Subset {
                name: layout.subsets[i].name.clone(),
                pods: pods.len() as u64,
                wanted: revision.wanted[i],
                pending: pods.iter().filter(|pod| pod.phase == Phase::Pending).count(),
                misplaced: misplaced.count(),
                closed_until: openings.closed_since(i).filter(|_| !closed).map(probe_at),
                closed,
                blocked: openings.is_blocked(i),
                fallen_back: fallen_back.map(|(.., pods)| pods).sum(),
            }
        };
        let order = revision.scale_in_order(&layout.target.kind);
        let leaving = |pod: &Pod| LeavingPod {
            pod: pod.id.name.clone(),
            subset: subset_of(pod).map(|i| layout.subsets[i].name.clone()),
        };
        let domains = layout.balance.iter().flat_map(|across| {
            nodes.iter().filter_map(|node| {
                Some((&node.id.name, node.labels.get(&across.topology_key)?.as_str()))
            })
        });
        let domains: HashMap<_, _> = domains.collect();
        // Only the controller knows which of the empty domains could hold a pod.
        let listed = spread.status.domains.iter().flat_map(|domains| domains.split(' '));
        Self {
            domains: balance::summary(
                revision.pods().filter_map(|pod| domains.get(pod.node.as_ref()?).copied()),
                listed.filter_map(|entry| Some(entry.split_once('=')?.0)),
            ),
            name: revision.name.clone(),
            replicas: revision.size,
            subsets: revision.members.iter().enumerate().map(subset).collect(),
            unplaced: revision.unplaced.len() as u64,
            first_to_go: order.into_iter().take(FIRST_TO_GO).map(leaving).collect(),
        }
    }
}

impl Subset {
    fn row(&self, largest: u64) -> Vec<String> {
        let Self { pods, wanted, pending, misplaced, fallen_back, .. } = *self;
        let closed = self.closed_until.map(|until| until.strftime("%H:%M:%S"));
        let remarks = [
            (pending > 0).then(|| format!("{pending} pending")),
            (misplaced > 0).then(|| format!("{misplaced} on wrong nodes")),
            (fallen_back > 0).then(|| format!("{fallen_back} fell back here")),
            self.blocked.then(|| "older pods are in the way".into()),
            self.closed.then(|| "closed by hand".into()),
            closed.map(|until| {
                format!("closed until a pod gets a node here (one may try from {until} UTC)")
            }),
        ];
        let remarks = name_list(remarks.iter().flatten().map(String::as_str));
        let remarks = (!remarks.is_empty()).then(|| format!("{ODD}{remarks}{ODD:#}"));
        let cells = [self.name.clone(), format!("{pods}/{wanted}"), bar(pods, wanted, largest)];
        cells.into_iter().chain(remarks).collect()
    }
}

impl fmt::Display for SpreadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self.policy.as_ref().map(|policy| format!(", by SpreadPolicy {policy}"));
        let what = format!("{}{}", self.target, source.unwrap_or_default());
        heading(f, &format!("{}/{}", self.namespace, self.name), &what, &self.conditions)?;
        let is_said = |error: &str| self.conditions.iter().any(|one| one.message.contains(error));
        if let Some(error) = self.error.as_ref().filter(|error| !is_said(error)) {
            writeln!(f, "  {BAD}{error}{BAD:#}")?;
        }
        if self.is_behind {
            let why = "Its status is behind these pods. If that lasts, check the controller";
            writeln!(f, "  {ODD}{why}{ODD:#}")?;
        }
        self.revisions.iter().try_for_each(|revision| revision.fmt(f))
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
            let bar = bar(self.unplaced, 0, largest);
            rows.push(vec!["(unplaced)".into(), self.unplaced.to_string(), bar]);
        }
        output::table(f, "    ", &rows)?;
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
