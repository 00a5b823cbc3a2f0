//! What the rule for fit needs to know of the volumes of a target's pods.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use spread_core::{
    clock::Clock,
    objects::{Claim, Pod},
    placement::{Barriers, KnownBarriers, TargetView, TemplateFit, UnplacedPod, strays},
};
use spread_shared::cluster::{Error, Result};

use super::{pods::CONCURRENT_WRITES, scope::Scope};

/// How often an unbound claim is read again. Binding a claim usually changes the scheduler's message on
/// the pod, which leads to a read sooner.
const UNBOUND_RECHECK: Duration = Duration::from_secs(30);
/// How many pods' volumes one reconcile reads. Each pod takes three requests, and the recount waits for
/// them.
const READS_PER_RECONCILE: usize = 2 * CONCURRENT_WRITES;

/// The volumes of the pods that find no node or are out of shape. The volumes of other pods are not
/// read.
#[derive(Default)]
pub struct Volumes {
    /// The template and the spread's generation that `known` was worked out for.
    template: Option<(Arc<TemplateFit>, i64)>,
    /// By the pod's UID.
    known: HashMap<String, Known>,
}

struct Known {
    pod: UnplacedPod,
    claims: Vec<Claim>,
    /// The scheduler's message on the pod when the claims were read.
    unschedulable: Option<Box<str>>,
    read: Instant,
    barriers: Barriers,
    /// The store's count of changes to nodes when the barriers were found.
    as_of: Option<u64>,
}

impl Volumes {
    pub fn barriers<'a>(
        &'a self,
        template: &'a TemplateFit,
        view: &'a TargetView,
    ) -> KnownBarriers<'a> {
        let of_pod = |pod: &'a Pod| {
            let known = self.known.get(&pod.uid).filter(|known| known.is_current(pod))?;
            Some((pod.uid.as_str(), &known.barriers))
        };
        KnownBarriers {
            of_template: &template.barriers,
            of_pods: view.pods().filter_map(of_pod).collect(),
        }
    }

    pub async fn refresh(
        &mut self,
        scope: &Scope<'_>,
        view: &TargetView,
        template: &Arc<TemplateFit>,
        declared: Option<u64>,
    ) {
        let now = Some((template.clone(), scope.spread.generation));
        if self.template != now {
            *self = Self { template: now, known: HashMap::new() };
        }
        let claiming = view.pods().filter(|pod| pod.has_claim && pod.is_active());
        let claiming: HashSet<_> = claiming.map(|pod| &pod.uid).collect();
        self.known.retain(|uid, _| claiming.contains(uid));
        if claiming.is_empty() {
            return;
        }

        let survey = scope.context.store.read().survey(view, scope.spread, scope.layout, declared);
        // While a workload shrinks, most of its pods look out of shape.
        let revisions = if survey.is_scaling { &[] } else { &survey.revisions[..] };
        let strays = revisions.iter().flat_map(strays);
        let waiting = survey.pending().filter(|pod| pod.is_unschedulable());
        let mut due: Vec<_> = waiting.chain(strays).collect();
        due.retain(|pod| pod.has_claim && self.is_due(pod, scope.request));
        let has_more = due.len() > READS_PER_RECONCILE;
        due.truncate(READS_PER_RECONCILE);
        let read = join_all(due.iter().map(|pod| read(scope, template, pod))).await;
        if has_more && read.iter().any(Result::is_ok) {
            scope.requeue_now();
        }
        for (pod, known) in due.into_iter().zip(read) {
            match known {
                Ok(known) => drop(self.known.insert(pod.uid.clone(), known)),
                Err(_) => scope.requeue_with_backoff(),
            }
            self.is_due(pod, scope.request);
        }

        let store = scope.context.store.read();
        for known in self.known.values_mut().filter(|known| known.as_of != Some(store.node_changes))
        {
            known.barriers = known.pod.barriers(scope.layout, &known.claims, store.all_nodes());
            known.as_of = Some(store.node_changes);
        }
        if !self.known.is_empty() {
            scope.requeue_on_node_change();
        }
    }

    /// Whether the pod's volumes must be read now. If they must be read later, this asks for a
    /// reconcile then.
    fn is_due(&self, pod: &Pod, clock: &impl Clock) -> bool {
        let Some(known) = self.known.get(&pod.uid).filter(|known| known.is_current(pod)) else {
            return true;
        };
        known.claims.iter().any(|claim| !claim.is_bound)
            && clock.has_reached(known.read + UNBOUND_RECHECK)
    }
}

impl Known {
    fn is_current(&self, pod: &Pod) -> bool {
        self.unschedulable == pod.unschedulable
    }
}

async fn read(scope: &Scope<'_>, template: &TemplateFit, pod: &Pod) -> Result<Known> {
    let cluster = scope.context.cluster();
    let manifest = cluster.pod_manifest(pod).await?.ok_or(Error::NotFound)?;
    let unplaced = template.pod.with_claims_of(&manifest);
    let claims =
        permitted(cluster.claims(&pod.id.namespace, &unplaced.claims(scope.layout)).await)?;
    Ok(Known {
        pod: unplaced,
        claims,
        unschedulable: pod.unschedulable.clone(),
        read: scope.instant(),
        barriers: Barriers::default(),
        as_of: None,
    })
}

/// Treats objects that the controller may not read as absent. They then restrict no pod, and the
/// recount can go on.
pub fn permitted<T>(read: Result<Vec<T>>) -> Result<Vec<T>> {
    match read {
        Err(Error::Refused(why)) => {
            tracing::warn!(why, "cannot tell where a pod can run");
            Ok(Vec::new())
        }
        read => read,
    }
}
