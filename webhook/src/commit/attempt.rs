//! One try at a batch: read what the rules need, decide, and write the status.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use spread_shared::{
    api::WorkloadSpreadStatus,
    cluster::{self, Cluster},
    objects::{Owner, Spread, Target, UNVERSIONED, Workload},
    rules::{
        Placement, Policy,
        admit::{self, Batch, Create, Look, Need},
        ordinal, surge,
    },
};

use super::{
    Answer, Change, Decision, Error, NewPod, Template, Ticket, Whereabouts, whereabouts,
    worker::Worker,
};

/// What the attempts at one batch have learnt.
#[derive(Default)]
pub struct Progress {
    /// Whether to read the spread afresh.
    pub reread: bool,
    /// Whether the controller has had its chance to make a look needless.
    pub may_look: bool,
    /// By UID.
    pub owners: HashMap<String, Workload>,
    /// By the owner's UID.
    templates: HashMap<String, Template>,
}

pub struct Attempt<'a, C> {
    pub worker: &'a Worker<C>,
    pub progress: &'a mut Progress,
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
    pods: Vec<(usize, &'a NewPod, &'a Whereabouts)>,
}

/// Why a group was not placed.
enum Unplaced {
    Waiting(Need),
    Refused(Error),
}

type Placed = Result<Vec<Placement>, Unplaced>;

impl<C: Cluster> Attempt<'_, C> {
    pub async fn run(mut self, batch: &[Ticket]) -> Result<Outcomes, cluster::Error> {
        let Worker { ledger, id, .. } = self.worker;
        let cached = ledger.cache.get(id);
        let target =
            cached.as_ref().and_then(|spread| spread.in_force()).map(|policy| &policy.target);
        let groups = groups(batch, target);
        // First the owners, so that the spread is as fresh as can be when it is written.
        for group in &groups {
            if !self.progress.owners.contains_key(&group.owner.uid) {
                self.read_owner(group).await?;
            }
        }
        // No guarded write would tell us that a StatefulSet's pod was placed by an old spec.
        let reread =
            self.progress.reread || groups.iter().any(|group| group.owner.target.kind.is_ordinal());
        let spread = if reread { ledger.reread(id).await? } else { ledger.cache.get(id) };
        let mut outcomes =
            Outcomes { tickets: vec![Some(Ok(None)); batch.len()], needs: Vec::new() };
        let Some((spread, policy)) =
            spread.as_deref().and_then(|spread| Some((spread, spread.in_force()?)))
        else {
            return Ok(outcomes);
        };

        let mut status = spread.status.clone();
        for group in &groups {
            let answers = match self.place(spread, policy, group, &mut status).await? {
                Ok(placements) => {
                    let selector: Arc<str> = self
                        .progress
                        .owners
                        .get(&group.owner.uid)
                        .map_or("", |owner| &owner.selector)
                        .into();
                    let template = self.progress.templates.get(&group.owner.uid).cloned().flatten();
                    let answer = |placement| {
                        let decision = Decision {
                            policy: policy.clone(),
                            placement,
                            selector: selector.clone(),
                        };
                        Some(Ok(Some((decision, template.clone()))))
                    };
                    placements.into_iter().map(answer).collect()
                }
                Err(Unplaced::Refused(error)) => vec![Some(Err(error)); group.pods.len()],
                Err(Unplaced::Waiting(need)) => {
                    outcomes.needs.push(need);
                    vec![None; group.pods.len()]
                }
            };
            group
                .pods
                .iter()
                .zip(answers)
                .for_each(|((i, ..), answer)| outcomes.tickets[*i] = answer);
        }
        for ticket in batch {
            if let Change::Delete(pod) = &ticket.change {
                admit::record_deletion(&id.name, &mut status, pod, ledger.cluster.now());
            }
        }
        if status != spread.status {
            ledger.write(spread, &status).await?;
        }
        Ok(outcomes)
    }

    /// Places a group's pods, after a look if need be.
    async fn place(
        &mut self,
        spread: &Spread,
        policy: &Policy,
        group: &Group<'_>,
        status: &mut WorkloadSpreadStatus,
    ) -> Result<Placed, cluster::Error> {
        let Worker { ledger, metrics, unseen, .. } = self.worker;
        let placed = self.decide(spread, policy, group, None, status);
        let needs_look =
            matches!(placed, Err(Unplaced::Waiting(Need::Look))) && self.progress.may_look;
        let Some(owner) = self.progress.owners.get(&group.owner.uid).filter(|_| needs_look) else {
            return Ok(placed);
        };
        metrics.looks.inc();
        let unseen_for = unseen.iter().map(|(key, since)| (key.clone(), since.elapsed())).collect();
        // In this order, after the spread: what the owner wants must cover every pod and record.
        let pods = match group.template {
            Some(_) => ledger.cluster.whole_pods(owner).await?,
            None => ledger.cluster.pods(owner).await?,
        };
        self.read_owner(group).await?;
        Ok(self.decide(
            spread,
            policy,
            group,
            Some(Look { pods: &pods, unseen_for: &unseen_for }),
            status,
        ))
    }

    fn decide(
        &self,
        spread: &Spread,
        policy: &Policy,
        group: &Group<'_>,
        look: Option<Look<'_>>,
        status: &mut WorkloadSpreadStatus,
    ) -> Placed {
        let (target, revision) = (&group.owner.target, group.revision);
        let owner = self.progress.owners.get(&group.owner.uid);
        let owner = owner.ok_or_else(|| Unplaced::Refused(Error::NoOwner(target.clone())))?;
        if *target != policy.target
            && !policy.target.kind.is_custom()
            && owner.owner.as_ref().is_none_or(|parent| parent.target != policy.target)
        {
            return Err(Unplaced::Refused(Error::Moved));
        }
        let pods = group.pods.iter().map(|(_, new, _)| new);
        let barriers = whereabouts::barriers(policy, group.pods.iter().map(|(.., known)| *known));
        let barriers: Vec<_> = barriers.iter().map(|barriers| &**barriers).collect();
        let placed = if policy.target.kind.is_ordinal() {
            let siblings = look.map(|look| look.pods);
            if siblings.is_none() && !ordinal::is_settled(spread, owner) {
                return Err(Unplaced::Waiting(Need::Look));
            }
            let place = |(new, barriers): (&&NewPod, _)| {
                ordinal::place_within(spread, policy, owner, new.pod.ordinal(), siblings, barriers)
            };
            pods.zip(barriers).map(place).collect()
        } else {
            let creates: Vec<_> =
                pods.map(|new| Create { key: &new.key, dry_run: new.dry_run }).collect();
            let now = self.worker.ledger.cluster.now();
            let (kind, indirect) = (&target.kind, group.stand_in.is_some());
            Batch { spread, policy, revision, kind, owner, indirect, creates: &creates, now }
                .place_within(status, look, &barriers, group.template)
        };
        placed.map_err(Unplaced::Waiting)
    }

    async fn read_owner(
        &mut self,
        &Group { owner, stand_in, .. }: &Group<'_>,
    ) -> Result<(), cluster::Error> {
        let Worker { ledger, id, .. } = self.worker;
        let target = stand_in.unwrap_or(&owner.target);
        let (found, template) =
            ledger.cluster.workload_with_template(&id.namespace, target).await?.unzip();
        self.progress.templates.insert(owner.uid.clone(), template.flatten().map(Arc::new));
        // A manifest that was never in a cluster has no UID.
        match found.filter(|workload| {
            workload.uid.is_empty() || workload.uid == owner.uid || stand_in.is_some()
        }) {
            Some(found) => self
                .progress
                .owners
                .insert(owner.uid.clone(), Workload { uid: owner.uid.clone(), ..found }),
            None => self.progress.owners.remove(&owner.uid),
        };
        Ok(())
    }
}

fn groups<'a>(batch: &'a [Ticket], target: Option<&'a Target>) -> Vec<Group<'a>> {
    let mut groups = BTreeMap::new();
    for (i, ticket) in batch.iter().enumerate() {
        if let Change::Create(new, whereabouts) = &ticket.change
            && let Some(owner) = &new.pod.owner
        {
            let (revision, template) = (new.pod.revision(), surge::template_revision(&new.pod));
            let stand_in = target.filter(|target| {
                target.kind.is_custom() && **target != owner.target && revision == UNVERSIONED
            });
            let group = groups.entry((&owner.uid, revision, template));
            group
                .or_insert_with(|| Group { owner, revision, template, stand_in, pods: Vec::new() })
                .pods
                .push((i, new, whereabouts));
        }
    }
    groups.into_values().collect()
}
