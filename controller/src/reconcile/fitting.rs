//! What the rule for fit needs to know of a target: its template, and the volumes of some pods.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use jiff::SignedDuration;
use serde_json::Value;
use spread_core::{
    objects::{Claim, Pod},
    placement::{
        fit::{Barriers, Fit, Needs, Newcomer},
        survey::strays,
    },
    spread::{Policy, Spread, stable_hash},
    validation::template_of,
};
use spread_shared::cluster::{Cluster, Error};
use tokio::time::Instant;

use super::{Next, pass::Pass, pods::CONCURRENT_WRITES};
use crate::{
    Actions,
    store::{Store, View},
};

/// The scheduler's words change when a claim is bound, so this is only in case they do not.
const UNBOUND_RECHECK: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);
/// Each takes three requests, and the recount waits for them.
const READS_PER_PASS: usize = 2 * CONCURRENT_WRITES;

/// A target's template, in each subset.
#[derive(Debug, PartialEq)]
pub struct Fitting {
    template: Newcomer,
    /// Of the whole template.
    pub template_hash: u64,
    pub min_ready: SignedDuration,
    /// With the volumes that all of its pods share.
    pub needs: Vec<Needs>,
    /// What each subset asks for by itself. Only Adaptive has a use for that.
    own_needs: Vec<Needs>,
    /// Those of a pod without volumes.
    pub barriers: Barriers,
    /// Whether it depends on a RuntimeClass, or on a claim that is yet to be bound.
    pub can_change: bool,
}

impl Fitting {
    pub async fn read(
        cluster: &impl Cluster,
        spread: &Spread,
        policy: &Policy,
        manifest: Option<&Value>,
    ) -> Result<Self, Error> {
        let whole = manifest.and_then(template_of).unwrap_or(&Value::Null);
        let template = Newcomer::new(whole);
        let (classes, claims) = (template.runtime_classes(policy), template.claims(policy));
        let template =
            template.with_runtime_classes(permitted(cluster.runtime_classes(&classes).await)?);
        let claims = permitted(cluster.claims(&spread.id.namespace, &claims).await)?;
        let min_ready = manifest.and_then(|target| target["spec"]["minReadySeconds"].as_i64());
        let closable = policy.subsets.iter().filter(|_| policy.adaptive.is_some());
        let needs = |subset| template.needs(Some(subset)).with_volumes(&claims);
        Ok(Self {
            template_hash: stable_hash(&whole.to_string()),
            min_ready: SignedDuration::from_secs(min_ready.unwrap_or(0)),
            own_needs: closable.map(|subset| Needs::of(&Value::Null, Some(subset))).collect(),
            needs: policy.subsets.iter().map(needs).collect(),
            barriers: template.barriers(policy, &[], [].iter()),
            can_change: !classes.is_empty() || claims.iter().any(|claim| !claim.is_bound),
            template,
        })
    }

    pub fn has_nodes(&self, store: &Store) -> Vec<bool> {
        self.own_needs
            .iter()
            .map(|needs| store.all_nodes().any(|node| needs.admits(node)))
            .collect()
    }

    pub fn fits(&self, store: &Store) -> Vec<Fit> {
        self.needs.iter().map(|needs| needs.fit(store.all_nodes())).collect()
    }
}

/// The volumes of the pods that find no node or are out of shape. No other's are read.
#[derive(Default)]
pub struct Volumes {
    /// What they were judged by, and under which generation of the spread.
    fitting: Option<(Arc<Fitting>, i64)>,
    /// By the pod's UID.
    known: HashMap<String, Known>,
}

struct Known {
    pod: Newcomer,
    claims: Vec<Claim>,
    /// The scheduler's words when they were read.
    unschedulable: Option<String>,
    read: Instant,
    barriers: Barriers,
    /// The store's count of changes to nodes when the barriers were found.
    as_of: Option<u64>,
}

impl Volumes {
    /// `None` while the pod's volumes are not known.
    pub fn barriers(&self, pod: &Pod) -> Option<&Barriers> {
        if !pod.has_claim {
            return self.fitting.as_ref().map(|(fitting, _)| &fitting.barriers);
        }
        let known = self.known.get(&pod.uid).filter(|known| known.is_current(pod))?;
        Some(&known.barriers)
    }

    pub async fn refresh<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        view: &View,
        (fitting, declared): (&Arc<Fitting>, Option<u64>),
        next: &mut Next,
    ) {
        let now = Some((fitting.clone(), pass.spread.generation));
        if self.fitting != now {
            *self = Self { fitting: now, known: HashMap::new() };
        }
        let claiming: HashSet<_> = view
            .pods
            .iter()
            .filter(|pod| pod.has_claim && pod.is_active())
            .map(|pod| &pod.uid)
            .collect();
        self.known.retain(|uid, _| claiming.contains(uid));
        if claiming.is_empty() {
            return;
        }

        let survey = view.survey(&pass.context.store.read(), pass.spread, pass.policy, declared);
        // While a workload shrinks, most of its pods look out of shape.
        let strays = survey.revisions.iter().filter(|_| !survey.is_scaling).flat_map(strays);
        let waiting = survey.pending().filter(|pod| pod.is_unschedulable());
        let mut due: Vec<_> =
            waiting.chain(strays).filter(|pod| pod.has_claim && self.is_due(pod, next)).collect();
        if due.len() > READS_PER_PASS {
            due.truncate(READS_PER_PASS);
            next.by(Instant::now());
        }
        let read = join_all(due.iter().map(|pod| read(pass, fitting, pod))).await;
        for (pod, known) in due.into_iter().zip(read) {
            match known {
                Ok(known) => drop(self.known.insert(pod.uid.clone(), known)),
                Err(_) => next.by(Instant::now() + RETRY),
            }
            self.is_due(pod, next);
        }

        let store = pass.context.store.read();
        for known in self.known.values_mut().filter(|known| known.as_of != Some(store.node_changes))
        {
            known.barriers = known.pod.barriers(pass.policy, &known.claims, store.all_nodes());
            known.as_of = Some(store.node_changes);
        }
        next.on_node_change |= !self.known.is_empty();
    }

    /// Asks for a pass when it will be, if it is not yet.
    fn is_due(&self, pod: &Pod, next: &mut Next) -> bool {
        let Some(known) = self.known.get(&pod.uid).filter(|known| known.is_current(pod)) else {
            return true;
        };
        if known.claims.iter().all(|claim| claim.is_bound) {
            return false;
        }
        let due = known.read + UNBOUND_RECHECK;
        if Instant::now() < due {
            next.by(due);
        }
        due <= Instant::now()
    }
}

impl Known {
    fn is_current(&self, pod: &Pod) -> bool {
        self.unschedulable == pod.unschedulable
    }
}

async fn read<C: Actions>(
    pass: &Pass<'_, C>,
    fitting: &Fitting,
    pod: &Pod,
) -> Result<Known, Error> {
    let cluster = &pass.context.ledger.cluster;
    let manifest = cluster.pod_manifest(pod).await?.ok_or(Error::NotFound)?;
    let newcomer = fitting.template.with_claims_of(&manifest);
    let claims = permitted(cluster.claims(&pod.id.namespace, &newcomer.claims(pass.policy)).await)?;
    Ok(Known {
        pod: newcomer,
        claims,
        unschedulable: pod.unschedulable.clone(),
        read: Instant::now(),
        barriers: Barriers::default(),
        as_of: None,
    })
}

/// What we may not read restricts nothing. The recount must go on.
fn permitted<T>(read: Result<Vec<T>, Error>) -> Result<Vec<T>, Error> {
    match read {
        Err(Error::Refused(why)) => {
            tracing::warn!(why, "cannot tell where a pod can run");
            Ok(Vec::new())
        }
        read => read,
    }
}
