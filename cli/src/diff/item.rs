//! One workload, before and after.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use spread_core::{
    api::Matched,
    condition::name_list,
    objects::{Node, Pod, Target, Workload},
    placement::{Revision, TargetView, cost, forecast::Forecast},
    spread::{Layout, Spread},
    validation::template_of,
};

use super::moves::{Adopted, Movers, Rebalance};
use crate::cluster::{self, Inventory};

#[derive(Clone, Copy, Debug, Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Create,
    Update,
    Delete,
    Unchanged,
    /// The policy would make this spread if it were enforced.
    Audit,
    Skip,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Item {
    namespace: String,
    target: String,
    pub action: Action,
    spread: Option<String>,
    pub policy: Option<String>,
    /// Why the workload gets no spread.
    pub reason: Option<&'static str>,
    pub message: Option<String>,
    /// The present shape, in the format of a spread's `status.shape`.
    now: Option<String>,
    after: Option<String>,
    /// The subsets that are closed by hand, and that the file has open.
    reopened: Vec<String>,
    out_of_place: Vec<Stray>,
    /// What the workload's Rebalancer would do. `None` if it would have none, or a paused one.
    rebalance: Option<Rebalance>,
}

#[derive(Clone, Serialize)]
struct Stray {
    pod: String,
    why: String,
}

/// A namespace as it is now.
pub struct LiveNamespace<'a> {
    pub namespace: &'a str,
    pub inventory: &'a Inventory,
    pub nodes: &'a [Node],
    pub before: &'a [Arc<Spread>],
    /// The Rebalancers that it will have.
    pub movers: Movers,
}

impl LiveNamespace<'_> {
    pub fn in_force(&self, target: &Target) -> Option<&Spread> {
        let all = self
            .before
            .iter()
            .filter(|one| one.in_force().is_some_and(|layout| layout.target == *target));
        all.min_by_key(|one| one.origin().is_some()).map(|one| &**one)
    }

    /// Compares one workload before and after the apply. `manifest` is the workload's future
    /// manifest, and `after` is its future spread.
    pub fn item(
        &self,
        action: Action,
        target: &Target,
        manifest: Option<&Value>,
        after: Option<&Spread>,
    ) -> Item {
        let before = self.in_force(target);
        let view = |spread: &Spread, layout| {
            let workload = Workload::deserialize(manifest?).ok()?;
            Some(self.inventory.view(&spread.id.name, layout, workload, |_| false))
        };
        let now = before.and_then(|spread| {
            let layout = spread.in_force()?;
            Some(cluster::survey(&view(spread, layout)?, spread, layout, self.nodes).shape(layout))
        });
        let mut rebalance = None;
        let forecast = after.and_then(|spread| {
            let layout = spread.in_force()?;
            let view = self.adopt(spread, layout, view(spread, layout)?, manifest?);
            let survey = cluster::survey(&view, spread, layout, self.nodes);
            let template = template_of(manifest?).unwrap_or(&Value::Null);
            let adopted =
                Adopted { spread, view: &view, survey: &survey, template, nodes: self.nodes };
            rebalance = self.movers.get(&spread.id.name).and_then(|mover| mover.rebalance(adopted));
            let strays = survey.revisions.iter().flat_map(|revision| strays(layout, revision));
            Some((survey.shape(layout), strays.collect()))
        });
        let (shape, out_of_place) = forecast.unzip();
        let named = |spread: Option<&Spread>, is_closed: bool| {
            let subsets =
                spread.and_then(Spread::in_force).into_iter().flat_map(|one| &one.subsets);
            BTreeSet::from_iter(
                subsets.filter(|one| one.is_closed() == is_closed).map(|one| one.name.clone()),
            )
        };
        Item {
            namespace: self.namespace.into(),
            target: target.to_string(),
            action,
            spread: after.or(before).map(|spread| spread.id.name.clone()),
            policy: before
                .filter(|_| after.is_none())
                .and_then(Spread::origin)
                .map(|origin| origin.grant.policy.clone()),
            reason: None,
            message: None,
            after: if action == Action::Skip { now.clone() } else { shape },
            now,
            reopened: Vec::from_iter(&named(before, true) & &named(after, false)),
            out_of_place: out_of_place.unwrap_or_default(),
            rebalance,
        }
    }

    /// The pods with the marks that the controller would give them.
    fn adopt(
        &self,
        spread: &Spread,
        layout: &Layout,
        mut view: TargetView,
        manifest: &Value,
    ) -> TargetView {
        view.pods.retain(|pod| pod.is_active());
        let nodes: HashMap<_, _> = self.nodes.iter().map(|node| (&*node.id.name, node)).collect();
        let forecast = Forecast {
            spread,
            layout,
            template: template_of(manifest).unwrap_or(&Value::Null),
            size: view.target.as_ref().map_or(0, |one| one.size),
        };
        let subsets =
            forecast.subsets(&Vec::from_iter(view.pods()), |name| nodes.get(name).copied());
        for (pod, subset) in
            view.pods.iter_mut().zip(subsets).filter_map(|(pod, subset)| Some((pod, subset?)))
        {
            let (name, subset) = (spread.id.name.clone(), layout.subsets[subset].name.clone());
            Arc::make_mut(pod).matched = Some(Matched { name, subset, uid: None });
        }
        view
    }
}

fn strays(layout: &Layout, revision: &Revision<'_>) -> Vec<Stray> {
    let stray = |pod: &Pod, why: &str| Stray { pod: pod.id.name.clone(), why: why.into() };
    let mut found: Vec<_> =
        revision.unplaced.iter().map(|pod| stray(pod, "in no subset")).collect();
    found.extend(
        revision
            .misplaced
            .iter()
            .map(|pod| stray(pod, "on a node that their subset does not allow")),
    );
    for ((members, wanted), subset) in
        revision.members.iter().zip(&revision.wanted).zip(&layout.subsets)
    {
        let mut members = members.clone();
        members.retain(|pod| !revision.misplaced.iter().any(|other| other.uid == pod.uid));
        members.sort_by_key(|pod| cost::expendability(pod));
        let surplus = &members[..members.len().saturating_sub(*wanted as usize)];
        found.extend(
            surplus.iter().map(|pod| stray(pod, &format!("beyond the share of {}", subset.name))),
        );
    }
    found
}

impl Action {
    pub fn summary(self) -> &'static str {
        match self {
            Self::Create => "to create",
            Self::Update => "to update",
            Self::Delete => "to delete",
            Self::Unchanged => "unchanged",
            Self::Audit => "audited",
            Self::Skip => "skipped",
        }
    }
}

impl Item {
    pub const HEADER: [&str; 6] =
        ["NAMESPACE", "WORKLOAD", "SPREAD", "NOW", "AFTER", "OUT OF PLACE"];

    /// Whether people are shown the item. Of a policy's many workloads, those that stay as they are
    /// are only counted.
    pub fn is_news(&self) -> bool {
        self.action != Action::Unchanged
            || self.policy.is_none()
            || self.rebalance.as_ref().is_some_and(|rebalance| !rebalance.moves.is_empty())
    }

    pub fn has_shape(&self) -> bool {
        self.now.is_some() || self.after.is_some()
    }

    pub fn row(&self) -> Vec<String> {
        let shape = |shape: &Option<String>| shape.clone().unwrap_or_else(|| "-".into());
        let (action, strays) = (self.action.summary().into(), self.out_of_place.len().to_string());
        vec![
            self.namespace.clone(),
            self.target.clone(),
            action,
            shape(&self.now),
            shape(&self.after),
            strays,
        ]
    }

    pub fn notes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let strays = self.out_of_place.chunk_by(|a, b| a.why == b.why).map(|alike| {
            format!("Pods {}: {}", alike[0].why, name_list(alike.iter().map(|stray| &*stray.pod)))
        });
        let reopened =
            self.reopened.iter().map(|name| format!("It reopens subset {name}, which is closed"));
        let moves = self.rebalance.iter().flat_map(Rebalance::notes);
        let mut notes = self.message.clone().into_iter().chain(reopened).chain(strays).chain(moves);
        notes.try_for_each(|note| writeln!(f, "{}, {}: {note}", self.namespace, self.target))
    }
}
