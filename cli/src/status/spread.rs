//! The status of one WorkloadSpread.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Serialize;
use spread_core::{
    api::to_i32,
    condition::{BALANCED, READY},
    objects::{Node, Phase},
    placement::{Survey, TargetView},
    spread::{Layout, Spread},
};
use spread_shared::cluster::Client;

use super::{
    heading,
    revision::{Facts, Revision, Subset},
};
use crate::{
    cluster,
    output::{BAD, ODD},
};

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
    /// The shape without the pods that are pending.
    #[serde(skip)]
    running_shape: String,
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

impl SpreadReport {
    pub const HEADER: [&str; 7] =
        ["NAMESPACE", "WORKLOAD", "SPREAD", "SHAPE", "READY", "PROBLEM", "PENDING"];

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
                let facts = Facts { spread, layout, survey: &survey, nodes, now: client.now() };
                let revisions = survey.revisions.iter().map(|one| Revision::of(&facts, one));
                report.revisions = revisions.collect();
                report.shape = survey.shape(layout);
                report.running_shape =
                    without_pending(survey, &spread.id.name, layout).shape(layout);
            }
            Err(error) => report.error = Some(format!("{error:#}")),
        }
        report
    }

    /// The most serious way in which the spread is not as declared, as a reason.
    pub fn problem(&self) -> Option<&str> {
        let failed =
            |type_| self.conditions.iter().find(|one| one.type_ == type_ && one.status != "True");
        let is_closed = self.revisions.iter().flat_map(|one| &one.subsets).any(Subset::is_closed);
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
            self.running_shape.clone(),
            ready.into(),
            problem,
            self.pending(),
        ]
    }

    /// Where pods are pending, and what will become of them.
    fn pending(&self) -> String {
        let mut places = Vec::new();
        for revision in &self.revisions {
            for Subset { name, pending, outlook, .. } in &revision.subsets {
                let outlook = outlook.as_ref().map(|text| format!(", {text}")).unwrap_or_default();
                places.extend((*pending > 0).then(|| format!("{pending} in {name}{outlook}")));
            }
            let unplaced = revision.unplaced_pending;
            places.extend((unplaced > 0).then(|| format!("{unplaced} unplaced")));
        }
        places.join("; ")
    }
}

fn without_pending<'a>(mut survey: Survey<'a>, spread: &str, layout: &Layout) -> Survey<'a> {
    for revision in &mut survey.revisions {
        for pod in &revision.replaced {
            layout.subset_of(spread, pod).inspect(|&subset| revision.members[subset].push(pod));
        }
        revision.members.iter_mut().for_each(|pods| pods.retain(|pod| pod.phase != Phase::Pending));
    }
    survey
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
