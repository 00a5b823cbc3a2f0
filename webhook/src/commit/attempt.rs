//! One try at a batch: read what the rules need, decide, and write the status.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use spread_core::{
    api::WorkloadSpreadStatus,
    ledger::admit::{Batch, Create, PodList},
    objects::{Kind, Owner, Pod, Target, UNVERSIONED, Version, Workload},
    placement::{Need, Openings, Placement, surge},
    spread::{Layout, Spread},
    timers::USUAL_CREATE,
};
use spread_shared::cluster::{self};
use tokio::time::Instant;

use super::{
    Answer, Decision, Error, NewPod, PodVolumes, Template, Ticket, volumes, worker::Worker,
};
use crate::targets::{exists, is_named_by};

/// What the attempts at one batch have learnt.
#[derive(Default)]
pub struct Progress {
    /// Whether to read the spread afresh.
    pub must_reread: bool,
    /// The version that the last attempt decided by.
    pub based_on: Option<Version>,
    /// Whether the controller has had its chance to make a list needless.
    pub may_list: bool,
    /// By UID.
    pub owners: HashMap<String, Workload>,
    /// By the owner's UID.
    templates: HashMap<String, Template>,
}

pub struct Attempt<'a> {
    pub worker: &'a mut Worker,
    pub progress: &'a mut Progress,
    /// Of the group that is being placed.
    pub is_only_pod: bool,
}

pub struct Outcomes {
    /// `None` for the pods of an owner that must wait. They hold up no others.
    pub tickets: Vec<Option<Answer>>,
    /// What they wait for.
    pub needs: Vec<Need>,
}

/// The new pods of one owner and revision, each with its place in the batch.
struct Group<'a> {
    owner: &'a Owner,
    revision: &'a str,
    /// A CloneSet's own revision, which the ledger does not go by.
    template: Option<&'a str>,
    /// The custom target that stands in for the owner, which may share the revision with others.
    stand_in: Option<&'a Target>,
    pods: Vec<(usize, &'a NewPod, &'a PodVolumes)>,
}

/// Why a group was not placed.
enum Unplaced {
    Waiting(Need),
    Refused(Error),
}

type Placed = Result<Vec<Placement>, Unplaced>;

impl Attempt<'_> {
    pub async fn run(mut self, batch: &[Ticket]) -> Result<Outcomes, cluster::Error> {
        let (cached, id) = (self.worker.cached.clone(), &self.worker.id.clone());
        let known = cached.cache.get(id);
        let layout = known.as_ref().and_then(|spread| spread.in_force()).map(|layout| &**layout);
        let groups = groups(batch, layout);
        // First the owners, so that the spread is as fresh as can be when it is written.
        for group in &groups {
            if !self.progress.owners.contains_key(&group.owner.uid) {
                self.read_owner(group).await?;
            }
        }
        // No guarded write would tell us that such a pod was decided by an old spec.
        let reread = self.progress.must_reread
            || layout.is_some_and(|layout| layout.is_paused)
            || groups.iter().any(|group| group.owner.target.kind.is_ordinal());
        let spread = if reread { cached.reread(id).await? } else { cached.cache.get(id) };
        let mut outcomes =
            Outcomes { tickets: vec![Some(Ok(None)); batch.len()], needs: Vec::new() };
        let Some((spread, layout)) =
            spread.as_deref().and_then(|spread| Some((spread, spread.in_force()?)))
        else {
            return Ok(outcomes);
        };

        // A record that came after its owner had given up would pass for one of a later round.
        if batch.iter().any(|ticket| ticket.reply.is_closed()) {
            outcomes.tickets.fill(None);
            return Ok(outcomes);
        }

        self.progress.based_on = Some(spread.version);
        let amended = self.worker.amended(spread);
        let mut status = amended.clone();
        for group in &groups {
            let answers = match self.place(spread, layout, group, &mut status).await? {
                Ok(placements) => {
                    let owner = self.progress.owners.get(&group.owner.uid);
                    let selector =
                        Arc::new(owner.map(|one| one.selector.clone()).unwrap_or_default());
                    let template = self.progress.templates.get(&group.owner.uid).cloned().flatten();
                    let answer = |placement| {
                        let (layout, selector) = (layout.clone(), selector.clone());
                        Some(Ok(Some(Decision {
                            layout,
                            placement,
                            selector,
                            template: template.clone(),
                        })))
                    };
                    placements.into_iter().map(answer).collect()
                }
                Err(Unplaced::Refused(error)) => vec![Some(Err(error)); group.pods.len()],
                Err(Unplaced::Waiting(need)) => {
                    outcomes.needs.push(need);
                    vec![None; group.pods.len()]
                }
            };
            for ((i, ..), answer) in group.pods.iter().zip(answers) {
                outcomes.tickets[*i] = answer;
            }
        }
        if status != amended {
            cached.write(spread, &status).await?;
            self.worker.deletions.clear();
        } else if self.progress.may_list && !reread {
            // No write vouches for the spec that these pods were decided by.
            let latest = cached.reread(id).await?;
            if latest
                .is_none_or(|now| (&now.uid, now.generation) != (&spread.uid, spread.generation))
            {
                return Err(cluster::Error::Conflict);
            }
        }
        Ok(outcomes)
    }

    /// Places a group's pods, after a list if need be.
    async fn place(
        &mut self,
        spread: &Spread,
        layout: &Layout,
        group: &Group<'_>,
        status: &mut WorkloadSpreadStatus,
    ) -> Result<Placed, cluster::Error> {
        self.is_only_pod = Openings::of(layout, status, group.revision).allows_a_probe()
            && self.lacks_siblings(layout, group).await?;
        let placed = self.decide(spread, layout, group, None, status);
        let needs_list =
            matches!(placed, Err(Unplaced::Waiting(Need::Look))) && self.progress.may_list;
        let Some(owner) = self.progress.owners.get(&group.owner.uid).filter(|_| needs_list) else {
            return Ok(placed);
        };
        self.worker.metrics.pod_lists.inc();
        let (started, unseen_for) = (Instant::now(), self.worker.records.ages());
        let cluster = &self.worker.cached.cluster;
        let pods = match group.template {
            Some(_) => cluster.whole_pods(owner).await?,
            None => cluster.pods(owner).await?,
        };
        let listed: HashSet<_> = pods.iter().map(Pod::record_key).collect();
        let entries = status.versioned_subset_statuses.get(group.revision).into_iter().flatten();
        let records = entries.flat_map(|entry| entry.creating_pods.keys());
        let unseen: Vec<_> =
            records.filter(|key| !listed.contains(key.as_str())).cloned().collect();
        if !unseen.is_empty() || layout.target.kind.is_ordinal() {
            // After the spread and the pods: what the owner wants must cover every pod and record.
            self.read_owner(group).await?;
        }
        self.worker.listed_until = Instant::now() + started.elapsed() * 10;

        let list = PodList { pods: &pods, unseen_for: &unseen_for };
        let placed = self.decide(spread, layout, group, Some(list), status);
        let kept: HashSet<_> = status.record_keys().collect();
        let is_own = |key: &str| group.pods.iter().any(|(_, new, _)| key.ends_with(&new.key));
        let dead = unseen.into_iter().filter(|key| !kept.contains(key) && !is_own(key));
        self.worker.records.dead.extend(dead);
        Ok(placed.map_err(|unplaced| self.cut_short(unplaced, group, list)))
    }

    /// Whether the owner makes no other pod meanwhile, and the target has none in any revision.
    async fn lacks_siblings(
        &self,
        layout: &Layout,
        group: &Group<'_>,
    ) -> Result<bool, cluster::Error> {
        let owner = self.progress.owners.get(&group.owner.uid);
        if owner
            .is_none_or(|owner| (2..Workload::UNBOUNDED).contains(&owner.wants) && !owner.ordered)
        {
            return Ok(false);
        }
        let Worker { cached, id, .. } = &*self.worker;
        let Some(target) = cached.cluster.workload(&id.namespace, &layout.target).await? else {
            return Ok(true);
        };
        let pods = cached.cluster.pods(&target).await?;
        let is_sibling =
            |pod: &Pod| !target.selector.selects_all() || pod.subset_in(&id.name).is_some();
        Ok(!pods.iter().any(|pod| pod.is_active() && is_sibling(pod)))
    }

    /// A resized ReplicaSet settles only once its creates have ended. So its pods do not wait for
    /// long: they are refused, and it asks again at once.
    fn cut_short(&self, unplaced: Unplaced, group: &Group<'_>, list: PodList<'_>) -> Unplaced {
        let is_resized = group.owner.target.kind == Kind::ReplicaSet
            && group.stand_in.is_none()
            && self.progress.owners.get(&group.owner.uid).is_some_and(|owner| !owner.settled);
        let is_overdue = |key| list.unseen_for.get(key) >= Some(&USUAL_CREATE);
        match &unplaced {
            Unplaced::Waiting(Need::Time(keys)) if is_resized && keys.iter().any(is_overdue) => {
                Unplaced::Refused(cluster::Error::Conflict.into())
            }
            _ => unplaced,
        }
    }

    fn decide(
        &self,
        spread: &Spread,
        layout: &Layout,
        group: &Group<'_>,
        list: Option<PodList<'_>>,
        status: &mut WorkloadSpreadStatus,
    ) -> Placed {
        let (target, revision) = (&group.owner.target, group.revision);
        let owner = self.progress.owners.get(&group.owner.uid);
        let owner = owner.ok_or_else(|| Unplaced::Refused(Error::NoOwner(target.clone())))?;
        let has_left = owner.owner.as_ref().is_none_or(|parent| parent.target != layout.target);
        if *target != layout.target && !layout.target.kind.is_custom() && has_left {
            return Err(Unplaced::Refused(Error::Moved));
        }
        let pods = group.pods.iter().map(|(_, new, _)| new);
        let barriers = volumes::barriers(layout, group.pods.iter().map(|(.., known)| *known));
        let creates = pods.zip(&barriers).map(|(new, barriers)| Create {
            key: &new.key,
            dry_run: new.dry_run,
            ordinal: new.pod.ordinal(),
            replaces: new.pod.replaces(),
            barriers,
        });
        let batch = Batch {
            spread,
            layout,
            revision,
            kind: &target.kind,
            owner,
            indirect: group.stand_in.is_some(),
            creates: &Vec::from_iter(creates),
            template: group.template,
            has_just_listed: Instant::now() < self.worker.listed_until,
            is_only_pod: self.is_only_pod,
            now: self.worker.cached.cluster.now(),
        };
        let placed = batch.place(status, list);
        placed.map_err(Unplaced::Waiting)
    }

    async fn read_owner(
        &mut self,
        &Group { owner, stand_in, .. }: &Group<'_>,
    ) -> Result<(), cluster::Error> {
        let Worker { cached, id, .. } = &*self.worker;
        let target = stand_in.unwrap_or(&owner.target);
        let (found, template) =
            cached.cluster.workload_with_template(&id.namespace, target).await?.unzip();
        self.progress.templates.insert(owner.uid.clone(), template.flatten().map(Arc::new));
        let is_there = match stand_in {
            Some(_) => exists(&cached.cluster, &id.namespace, owner).await?,
            None => found.as_ref().is_some_and(|found| is_named_by(found, owner)),
        };
        let (owners, uid) = (&mut self.progress.owners, owner.uid.clone());
        match found.filter(|_| is_there) {
            Some(found) => owners.insert(uid.clone(), Workload { uid, ..found }),
            None => owners.remove(&uid),
        };
        Ok(())
    }
}

fn groups<'a>(batch: &'a [Ticket], layout: Option<&'a Layout>) -> Vec<Group<'a>> {
    let mut groups = BTreeMap::new();
    for (i, Ticket { new, volumes, .. }) in batch.iter().enumerate() {
        if let Some(owner) = &new.pod.owner {
            let revision = layout.map_or(new.pod.revision(), |layout| layout.revision_of(&new.pod));
            let template = surge::template_revision(&new.pod);
            let stand_in = layout.map(|layout| &layout.target).filter(|target| {
                target.kind.is_custom() && **target != owner.target && revision == UNVERSIONED
            });
            let group = groups.entry((&owner.uid, revision, template));
            let new_group = || Group { owner, revision, template, stand_in, pods: Vec::new() };
            group.or_insert_with(new_group).pods.push((i, new, volumes));
        }
    }
    groups.into_values().collect()
}
