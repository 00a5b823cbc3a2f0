//! The status of one WorkloadSpread.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Serialize;
use spread_core::{
    api::to_i32,
    condition::name_list,
    objects::{Node, Phase, Pod, UNVERSIONED},
    placement::{Openings, openings, survey},
    spread::{Policy, Spread},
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
    conditions: Vec<Condition>,
    revisions: Vec<Revision>,
    /// Whether the stored status counts other pods than there are.
    #[serde(skip)]
    is_behind: bool,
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
    first_to_go: Vec<Leaver>,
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
    /// Whether the pods of another revision are in the way.
    blocked: bool,
    fallen_back: u64,
}

#[derive(Serialize)]
struct Leaver {
    pod: String,
    subset: Option<String>,
}

impl SpreadReport {
    /// One spread that cannot be read hides no other.
    pub async fn read(client: &Client, spread: &Spread, nodes: &[Node]) -> Self {
        let mut report = Self {
            kind: "WorkloadSpread",
            namespace: spread.id.namespace.clone(),
            name: spread.id.name.clone(),
            conditions: spread.status.conditions.clone(),
            ..Self::default()
        };
        let policy = match &spread.policy {
            Ok(policy) => policy,
            Err(wrong) => return Self { error: Some(wrong.clone()), ..report },
        };
        report.target = policy.target.to_string();
        match cluster::view(client, spread, policy).await {
            Ok(view) => {
                let survey = cluster::survey(&view, spread, policy, nodes);
                report.is_behind = spread.status.subset_statuses.iter().any(|entry| {
                    let pods = policy.position(&entry.name).map(|i| survey.members(i).count());
                    pods.is_some_and(|pods| to_i32(pods as u64) != entry.replicas)
                });
                let revisions =
                    survey.revisions.iter().map(|one| Revision::of(spread, policy, one));
                report.revisions = revisions.collect();
            }
            Err(error) => report.error = Some(format!("{error:#}")),
        }
        report
    }
}

impl Revision {
    fn of(spread: &Spread, policy: &Policy, revision: &survey::Revision<'_>) -> Self {
        let subset_of = |pod: &Pod| policy.subset_of(&spread.id.name, pod);
        let openings = Openings::of(policy, &spread.status, &revision.name);
        let fallen_back = conditions::fallen_back(policy, revision);
        let subset = |(i, pods): (usize, &Vec<&Pod>)| {
            let misplaced = revision.misplaced.iter().filter(|pod| subset_of(pod) == Some(i));
            let fallen_back = fallen_back.iter().filter(|(_, to, _)| *to == i);
            let reopens_at = |since| openings::reopens_at(policy, i, since);
            Subset {
                name: policy.subsets[i].name.clone(),
                pods: pods.len() as u64,
                wanted: revision.wanted[i],
                pending: pods.iter().filter(|pod| pod.phase == Phase::Pending).count(),
                misplaced: misplaced.count(),
                closed_until: openings.closed_since(i).map(reopens_at),
                blocked: openings.is_blocked(i),
                fallen_back: fallen_back.map(|(.., pods)| pods).sum(),
            }
        };
        let order = revision.scale_in_order(&policy.target.kind);
        let leaver = |pod: &Pod| Leaver {
            pod: pod.id.name.clone(),
            subset: subset_of(pod).map(|i| policy.subsets[i].name.clone()),
        };
        Self {
            name: revision.name.clone(),
            replicas: revision.size,
            subsets: revision.members.iter().enumerate().map(subset).collect(),
            unplaced: revision.unplaced.len() as u64,
            first_to_go: order.into_iter().take(FIRST_TO_GO).map(leaver).collect(),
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
            closed.map(|until| format!("closed until {until} UTC")),
        ];
        let remarks = name_list(remarks.iter().flatten().map(String::as_str));
        let remarks = (!remarks.is_empty()).then(|| format!("{ODD}{remarks}{ODD:#}"));
        let cells = [self.name.clone(), format!("{pods}/{wanted}"), bar(pods, wanted, largest)];
        cells.into_iter().chain(remarks).collect()
    }
}

impl fmt::Display for SpreadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        heading(f, &format!("{}/{}", self.namespace, self.name), &self.target, &self.conditions)?;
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
        let leaver = |Leaver { pod, subset }: &Leaver| {
            format!("{pod} ({})", subset.as_deref().unwrap_or("unplaced"))
        };
        if !self.first_to_go.is_empty() {
            let pods = self.first_to_go.iter().map(leaver).collect::<Vec<_>>().join(", ");
            writeln!(f, "    first to go: {pods}")?;
        }
        Ok(())
    }
}
