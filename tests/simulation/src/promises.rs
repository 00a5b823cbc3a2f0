//! What `docs/guarantees.md` promises of every moment, checked as it happens.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use spread_controller::lease::Term;
use spread_core::{
    api::{SubsetStatus, WorkloadSpreadStatus},
    objects::{Kind, Pod, Workload},
    spread::{Cap, Layout, Spread},
    timers::LONGEST_CREATE,
};
use tokio::time::Instant;

use crate::{
    owners::app_name,
    requests::STRAY,
    world::{World, app_of},
};

/// A dead watch is noticed within this time.
const BLIND: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Promises {
    /// The first that was broken.
    pub violation: Option<String>,
    /// How many pods must stay ready.
    pub least_available: u64,
    /// While set, no create is refused or waits for longer.
    pub longest_wait: Option<Duration>,
    /// Of every controller that has been started.
    pub terms: Vec<Term>,
    /// By subset, when it closed to all revisions, until a pod gets a node in its pool.
    pub closed: BTreeMap<String, Timestamp>,
    /// The caps that the subset `n0` has had beside a Rebalancer, each with its time.
    pub home_caps: Vec<(Instant, u64)>,
    /// The apps whose owner has made pods while creates of a dead controller manager were on their way.
    /// The ledger assumes that this does not happen, so it promises them right counts, but no shape.
    pub overlapped: BTreeSet<String>,
    /// By the owner's UID and the number of the controller manager.
    syncs: BTreeMap<(String, u64), Sync>,
    /// By app, since when it has had its spread.
    spread_since: BTreeMap<String, Instant>,
}

/// What has been in force since an owner began to make its missing pods.
struct Sync {
    app: String,
    layouts: Vec<Arc<Layout>>,
    sizes: Vec<u64>,
}

impl Promises {
    pub fn spread_applied(&mut self, spread: &Spread, is_new: bool) {
        for sync in self.syncs.values_mut().filter(|sync| sync.app == spread.id.name) {
            sync.layouts.extend(spread.in_force().cloned());
        }
        if is_new {
            self.spread_since.insert(spread.id.name.clone(), Instant::now());
        }
    }

    pub fn owner_resized(&mut self, owner: &Workload) {
        for (_, sync) in self.syncs.iter_mut().filter(|((uid, _), _)| *uid == owner.uid) {
            sync.sizes.push(owner.size);
        }
    }

    pub fn note_closures(
        &mut self,
        before: &WorkloadSpreadStatus,
        after: &WorkloadSpreadStatus,
        now: Timestamp,
    ) {
        for entry in after.subset_statuses.iter().filter(|entry| entry.is_closed_to_all()) {
            if !before
                .subset_statuses
                .iter()
                .any(|old| old.name == entry.name && old.is_closed_to_all())
            {
                self.closed.insert(entry.name.clone(), now);
            }
        }
    }

    pub fn is_creating(&self, app: &str) -> bool {
        self.syncs.values().any(|sync| sync.app == app)
    }
}

impl World {
    pub fn begin_sync(&mut self, owner: &Workload, manager: u64) {
        let app = &app_name(owner);
        if self.promises.syncs.keys().any(|(uid, _)| *uid == owner.uid) {
            self.promises.overlapped.insert(app.clone());
        }
        let layouts = self.spread(app).and_then(Spread::in_force).cloned().into_iter().collect();
        let sync = Sync { app: app.into(), layouts, sizes: vec![owner.size] };
        self.promises.syncs.insert((owner.uid.clone(), manager), sync);
    }

    pub fn end_sync(&mut self, owner: &Workload, manager: u64) {
        self.promises.syncs.remove(&(owner.uid.clone(), manager));
    }

    /// Of a pod that is about to be stored. It goes by the node, which a rename does not change.
    pub fn check_cap(&mut self, pod: &Pod) {
        let owner = &pod.owner.as_ref().unwrap().uid;
        let is_beside = |other: &&Pod| other.node == pod.node && other.is_owned_by(owner);
        let there = 1 + self.active().filter(is_beside).count() as u64;
        if self.promises.overlapped.contains(app_of(pod)) {
            return;
        }
        let sync = self.promises.syncs.iter().find(|((uid, _), _)| uid == owner);
        let (_, Sync { layouts, sizes, .. }) = sync.unwrap();
        let is_ordinal = pod.owner_kind() == Some(&Kind::StatefulSet);
        // A StatefulSet has no ledger to tell of the creates that an edit overtakes.
        if is_ordinal && layouts.len() > 1 {
            return;
        }
        // It also makes missing pods before it removes those beyond its size, which take no share.
        let siblings =
            self.active().chain([pod]).filter(|pod| is_ordinal && pod.is_owned_by(owner));
        let is_shrinking = siblings.filter_map(Pod::ordinal).max() >= sizes.iter().min().copied();
        let caps = layouts.iter().filter_map(|layout| {
            let subset = (0..layout.subsets.len())
                .find(|&subset| Some(node_of(layout, subset)) == pod.node)?;
            let is_share = matches!(layout.sequence.limits()[subset].cap, Cap::Percent(_));
            let cap = layout.sequence.cap(subset, *sizes.iter().max()?);
            Some(cap.filter(|_| !(is_share && is_shrinking)).unwrap_or(u64::MAX))
        });
        if let Some(cap) = caps.max().filter(|cap| there > *cap) {
            let (name, node) = (&pod.uid, &pod.node);
            self.violate(format!(
                "{name} makes {there} on {node:?}, which exceeds its cap of {cap}"
            ));
        }
    }

    /// The same beside surges. A replacement shares the slot of its old pod, if that is there too.
    pub fn check_home(&mut self, pod: &Pod) {
        let caps = &self.promises.home_caps;
        let recent = caps.iter().rposition(|(at, _)| at.elapsed() > LONGEST_CREATE).unwrap_or(0);
        let Some(cap) = caps[recent..].iter().map(|(_, cap)| *cap).max() else { return };
        let is_home = |one: &&Pod| {
            one.subset_in("web") == Some("n0")
                && one.revision() == pod.revision()
                && !one.labels.contains_key(STRAY)
        };
        let there = Vec::from_iter(self.active().chain([pod]).filter(is_home));
        let shares = |one: &Pod| {
            one.replacement
                .as_ref()
                .is_some_and(|mark| there.iter().any(|old| old.id.name == mark.pod))
        };
        let slots = there.iter().filter(|one| !shares(one)).count() as u64;
        if is_home(&pod) && !shares(pod) && slots > cap {
            self.violate(format!(
                "{} makes {slots} in n0, which exceeds its cap of {cap}",
                pod.uid
            ));
        }
    }

    /// Of a pod that the webhook, asked at that time, marked as one without a spread.
    pub fn check_unrelated(&mut self, pod: &Pod, asked: Instant) {
        let app = app_of(pod);
        let known_by = self.spread(app).map(|_| self.promises.spread_since[app].max(self.up_since));
        if known_by.is_some_and(|since| since + BLIND < asked) {
            self.violate(format!("{} passes unplaced although {app} has a spread", pod.uid));
        }
    }

    pub fn check_wait(&mut self, pod: &Pod, asked: Instant, is_admitted: bool) {
        let waited = asked.elapsed();
        if self.promises.longest_wait.is_some_and(|longest| waited > longest || !is_admitted) {
            self.violate(format!(
                "{} starves: admitted is {is_admitted} after {waited:?}",
                pod.uid
            ));
        }
    }

    pub fn check_availability(&mut self) {
        let least = self.promises.least_available as usize;
        let available =
            self.active().take_while(|_| least > 0).filter(|pod| pod.is_ready()).count();
        if available < least {
            self.violate(format!("only {available} pods are available"));
        }
    }

    /// Only a probe waits in a closed subset, unless a team's own spread leaves pods no other place.
    pub fn check_probes(&mut self) {
        let Some(spread) = self.stored.spreads.values().next().cloned() else { return };
        let is_closed = |entry: &SubsetStatus| entry.closed_since().is_some();
        if spread.origin().is_none() && spread.status.subset_statuses.first().is_some_and(is_closed)
        {
            return;
        }
        for (subset, since) in self.promises.closed.clone() {
            // A pod that was admitted before the closure may be stored just after it.
            let is_later = |pod: &&Pod| pod.created > since + Duration::from_secs(1);
            let waiting = self.active().filter(is_later).filter(|pod| pod.is_unschedulable());
            let waiting =
                waiting.filter(|pod| pod.subset_in(&spread.id.name) == Some(&subset)).count();
            if waiting > 1 {
                self.violate(format!("{waiting} pods wait in the closed subset {subset}"));
            }
        }
    }

    pub fn check_leaders(&mut self) {
        if self.promises.terms.iter().filter(|term| term.is_running()).count() > 1 {
            self.violate("two controllers lead".into());
        }
    }
}

/// Each subset has one node, whose name its required term holds.
pub fn node_of(layout: &Layout, subset: usize) -> String {
    let fields = layout.subsets[subset].required().unwrap().match_fields.as_ref().unwrap();
    fields[0].values.as_ref().unwrap()[0].clone()
}
