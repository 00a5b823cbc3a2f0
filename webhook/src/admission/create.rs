//! Pod CREATE: pick a subset, and inject what it entails.

use std::sync::Arc;

use json_patch::{AddOperation, Patch, PatchOperation, jsonptr::PointerBuf};
use kube::core::Selector;
use serde_json::{Value, json};
use spread_core::{
    api::marks,
    ledger::admit::{earlier_key, record_key},
    objects::{Owner, Pod, Replacement},
    outage::label,
    placement::{
        UnplacedPod, balance,
        inject::{self, late, second_call},
        ownership,
    },
    spread::{Layout, Spread, stable_hash},
};
use spread_shared::cluster;
use tokio::time::{Instant, timeout_at};

use super::{Admission, briefly, until};
use crate::{
    commit::{Decision, Error, NewPod, PodVolumes},
    review::{Admitted, Operation, Outcome, Refusal, Request},
    targets::exists,
    weight,
};

/// The spread in force that targets a pod's workload.
#[derive(Clone, Copy)]
struct Targeting<'a> {
    spread: &'a Spread,
    layout: &'a Layout,
    /// Whether we have placed this very pod already, earlier in its admission.
    is_second_call: bool,
}

impl Targeting<'_> {
    /// In a second call, takes the rules of the first off the pod's manifest.
    fn withdraw(self, pod: &Pod, manifest: &mut Value) {
        let subset = self.layout.subset_of(&self.spread.id.name, pod);
        if let Some(subset) = subset.filter(|_| self.is_second_call) {
            second_call::withdraw(manifest, &self.layout.subsets[subset]);
        }
    }
}

impl Admission {
    pub(super) async fn create(&self, request: &Request<'_>, deadline: Instant) -> Outcome {
        if request.operation != Operation::Create || !request.sub_resource.is_empty() {
            return Ok(Admitted::Unrelated(None));
        }
        request.expect_kind(&["Pod"])?;
        let pod: Pod = request.object()?;
        self.offline.iter().for_each(|offline| offline.expect_owner(&request.namespace, &pod));
        let is_replacement = pod.replaces().is_some();
        match self.admit_pod(request, pod, deadline).await? {
            // A surge's replacement may exist only once we have compared it with its ReplicaSet's template.
            Admitted::Unchecked(why) if is_replacement => Err(Refusal::unavailable(why)),
            Admitted::Unrelated(_) if is_replacement => Err(Refusal::forbidden(
                "no WorkloadSpread places the pod that this one replaces".into(),
            )),
            admitted => Ok(admitted),
        }
    }

    async fn admit_pod(&self, request: &Request<'_>, pod: Pod, deadline: Instant) -> Outcome {
        let spread = match &pod.owner {
            Some(owner) if pod.is_active() => self.spread_of(request, owner, &pod, deadline).await,
            _ => Ok(None),
        };
        let spread = match spread {
            Ok(spread) => spread,
            // A pod without our label is judged by the admission policies, which hold it only if its
            // owner is named like a target.
            Err(error) => {
                let why = format!("cannot tell whether a WorkloadSpread applies: {error}");
                return Ok(Admitted::Unchecked(why));
            }
        };
        let Some((spread, layout)) = spread.as_deref().and_then(|one| Some((one, one.in_force()?)))
        else {
            return self.untargeted(&request.namespace, &pod);
        };
        request.object.map_or(Ok(()), weight::check).map_err(|why| {
            let name = &spread.id.name;
            Refusal::malformed(format!(
                "this pod is too large for WorkloadSpread {name:?} to place: it has {why}; move its \
                 settings to a ConfigMap"
            ))
        })?;
        let mut manifest: Value = request.object()?;
        let targeting = Targeting { spread, layout, is_second_call: late::is_placed(&manifest) };
        let subset = layout.subset_of(&spread.id.name, &pod);
        if targeting.is_second_call && !second_call::must_move(&manifest, layout, subset) {
            self.reinvoke(targeting, &pod, manifest, deadline).await
        } else if layout.selects(&pod.labels) && pod.labels.satisfy(&self.selector_of(&pod)) {
            targeting.withdraw(&pod, &mut manifest);
            // A parsed manifest takes ten times the memory of its text, and hundreds of pods may be
            // waiting for their batch. So it is dropped here, and parsed again for the patch.
            let unplaced = UnplacedPod::new(&manifest);
            drop(manifest);
            self.place(request, targeting, pod, unplaced, deadline).await
        } else {
            Ok(self.unrelated(&request.namespace, &pod))
        }
    }

    async fn spread_of(
        &self,
        request: &Request<'_>,
        owner: &Owner,
        pod: &Pod,
        deadline: Instant,
    ) -> Result<Option<Arc<Spread>>, cluster::Error> {
        let namespace = &request.namespace;
        match (
            briefly(deadline, self.targets.spread_of(namespace, owner, pod.revision())).await?,
            &self.policies,
        ) {
            (None, Some(policies)) if !request.dry_run && owner.target.kind.makes_pods() => {
                let lineage = self.targets.lineage(owner);
                // Making the spread may take half of the time. The other half is for placing the pod.
                let halfway = Instant::now() + deadline.duration_since(Instant::now()) / 2;
                until(halfway, policies.spread_for(namespace, (owner, &lineage), &self.nodes)).await
            }
            (spread, _) => Ok(spread),
        }
    }

    async fn place(
        &self,
        request: &Request<'_>,
        targeting @ Targeting { spread, layout, is_second_call }: Targeting<'_>,
        pod: Pod,
        unplaced: UnplacedPod,
        deadline: Instant,
    ) -> Outcome {
        let name = &spread.id.name;
        let earlier = earlier_key(&pod).filter(|_| is_second_call);
        let new = NewPod {
            key: earlier.unwrap_or_else(|| record_key(&pod, (self.new_key)())),
            pod: pod.clone(),
            dry_run: request.dry_run,
        };
        let unavailable = |cause: &dyn std::fmt::Display| {
            let why = format!("WorkloadSpread {name:?} cannot place this pod yet: {cause}");
            Refusal::unavailable(why)
        };
        let volumes = self.volumes(&request.namespace, layout, unplaced, deadline).await;
        let volumes = volumes.map_err(|error| unavailable(&error))?;
        let decision = timeout_at(deadline, self.committer.place(&spread.id, new, volumes))
            .await
            .map_err(|_| unavailable(&"the API server is slow, or the last places are held for pods that were admitted and have not appeared"))?;
        match (&decision, &pod.owner) {
            (Err(Error::Moved), Some(owner)) => {
                self.targets.forget(owner);
                let why =
                    format!("{} has left the target of WorkloadSpread {name:?}", owner.target);
                return Ok(Admitted::Unchecked(why));
            }
            (Err(Error::OwnerResized), Some(owner)) => {
                let why = "was resized while pods were being made, and will ask again";
                return Err(unavailable(&format!("{} {why}", owner.target)));
            }
            _ => {}
        }
        let Some(Decision { layout, placement, selector, template }) =
            decision.map_err(|error| unavailable(&error))?
        else {
            return self.untargeted(&request.namespace, &pod);
        };

        // The pod does not match its owner's selector. The owner is about to disown it, and after
        // that nothing would count the pod.
        if !layout.target.kind.is_custom() && !pod.labels.satisfy(&selector) {
            return Ok(self.unrelated(&request.namespace, &pod));
        }

        let before: Value = request.object()?;
        if let Some(template) = template.as_ref().filter(|_| pod.replaces().is_some())
            && let Some(excess) = Replacement::excess(&before, template)
        {
            return Err(Refusal::forbidden(format!(
                "a replacement must be as its ReplicaSet's template, and this one has {excess}"
            )));
        }
        let mut after = before.clone();
        targeting.withdraw(&pod, &mut after);
        let subset = placement.subset.map(|subset| layout.subsets[subset].name.as_str());
        inject::apply(&mut after, template.as_deref(), name, &layout, &placement)
            .map_err(|error| error.to_string())
            .and_then(|()| self.keep_with_owner(&pod, &mut after, &selector, &layout))
            .map_err(|why| unusable_patch(spread, subset.unwrap_or_default(), &why))?;
        if let Some(across) = layout.balance.as_ref().filter(|_| subset.is_some()) {
            let group = stable_hash(&format!("{name}/{}", layout.revision_of(&pod)));
            let is_required = balance::is_required(spread, &layout, subset, &pod);
            balance::constrain(&mut after, across, &selector, group, is_required);
        }
        tracing::debug!(spread = %spread.id, subset, reason = placement.reason, "admitted");
        let patch = json_patch::diff(&before, &after);
        Ok(if subset.is_some() { Admitted::Placed(patch) } else { Admitted::Unplaced(patch) })
    }

    /// Takes back the changes to labels that the pod's owner finds it by. Under `Fixed` the patch
    /// comes before availability, so the pod is refused instead.
    fn keep_with_owner(
        &self,
        pod: &Pod,
        placed: &mut Value,
        selector: &Selector,
        layout: &Layout,
    ) -> Result<(), String> {
        let mut keys = ownership::keep(&pod.labels.to_map(), placed, selector);
        // For a target of a custom kind, `selector` is the target's, and the owner has its own.
        keys.extend(ownership::keep(&pod.labels.to_map(), placed, &self.selector_of(pod)));
        match keys.iter().find(|key| layout.is_fixed && *key != marks::SUBSET) {
            Some(key) => {
                Err(format!("it changes the label {key}, by which the pod's owner finds it"))
            }
            None => Ok(()),
        }
    }

    fn selector_of(&self, pod: &Pod) -> Arc<Selector> {
        pod.owner.as_ref().map(|owner| self.targets.selector(owner)).unwrap_or_default()
    }

    /// Makes no request for a pod without claims.
    async fn volumes(
        &self,
        namespace: &str,
        layout: &Layout,
        mut pod: UnplacedPod,
        deadline: Instant,
    ) -> Result<PodVolumes, cluster::Error> {
        let cluster = &self.cached.cluster;
        let claims = match until(deadline, cluster.claims(namespace, &pod.claims(layout))).await {
            // We lack the right to read the claims, so no retry will help. An unplaced pod at least runs.
            Err(cluster::Error::Refused(why)) => {
                tracing::warn!(namespace, why, "cannot read a pod's volumes; leaving it unplaced");
                let unreadable = Some(format!("its volumes cannot be read: {why}"));
                return Ok(PodVolumes { unreadable, ..PodVolumes::default() });
            }
            claims => claims?,
        };
        let patience = || deadline.duration_since(Instant::now()) / 2;
        let mut nodes = Vec::new();
        if claims.iter().any(|claim| !claim.affinity.is_empty()) {
            // Without the nodes, a subset is known to reach a volume only if both name the same labels.
            nodes = self.nodes.all(patience()).await;
        }
        if !pod.runtime_classes(layout).is_empty() {
            let classes = self.runtime_classes.all(patience()).await;
            pod = pod.with_runtime_classes(classes.into_iter().map(Arc::unwrap_or_clone).collect());
        }
        Ok(PodVolumes { pod, claims, nodes, unreadable: None })
    }

    /// Answers for a pod whose workload no spread targets.
    fn untargeted(&self, namespace: &str, pod: &Pod) -> Outcome {
        if label::awaits_spread(pod) && pod.is_active() {
            let (awaits, label) = (label::AWAITS_SPREAD, marks::AWAIT_SPREAD);
            return Err(Refusal::forbidden(format!(
                "{awaits}, and none in namespace {namespace} targets its \
                 workload; apply one, or remove the label {label} from the pod's template"
            )));
        }
        Ok(self.unrelated(namespace, pod))
    }

    /// Admits a pod that no spread places. The pod stays as it is, unless the admission policies would
    /// hold it or take long over it.
    fn unrelated(&self, namespace: &str, pod: &Pod) -> Admitted {
        let cache = &self.cached.cache;
        if pod.owned && !cache.is_current() {
            let why = "cannot tell whether a WorkloadSpread applies: the watch of them is broken";
            return Admitted::Unchecked(why.into());
        }
        let needs_label = label::is_needed(pod, &cache.all_in(namespace))
            || cache.former_targets(namespace).iter().any(|target| label::resembles(pod, target));
        let gets_label = needs_label
            && !pod.labels.contains_key(marks::CHECKED)
            && ownership::keeps_owner(
                &pod.labels.to_map(),
                marks::CHECKED,
                "true",
                &self.selector_of(pod),
            );
        Admitted::Unrelated(gets_label.then(|| add_checked_label(pod)))
    }

    /// Answers a second call, after another webhook has changed a pod that we placed. The pod keeps its
    /// subset and its record.
    async fn reinvoke(
        &self,
        Targeting { spread, layout, .. }: Targeting<'_>,
        pod: &Pod,
        before: Value,
        deadline: Instant,
    ) -> Outcome {
        let mut after = before.clone();
        if let Some(i) = layout.subset_of(&spread.id.name, pod) {
            let subset = &layout.subsets[i];
            second_call::amend(&mut after, layout, i);
            late::finish(&mut after, subset)
                .map_err(|error| unusable_patch(spread, &subset.name, &error.to_string()))?;
        }
        let Some(owner) = pod.owner.as_ref().filter(|_| after != before) else {
            return Ok(Admitted::Reinvoked(None));
        };
        match until(deadline, exists(&self.cached.cluster, &spread.id.namespace, owner)).await {
            Ok(true) => Ok(Admitted::Reinvoked(Some(json_patch::diff(&before, &after)))),
            Ok(false) => {
                Err(Refusal::unavailable(Error::NoOwner(owner.target.clone()).to_string()))
            }
            Err(error) => {
                Err(Refusal::unavailable(format!("cannot read {}: {error}", owner.target)))
            }
        }
    }
}

fn add_checked_label(pod: &Pod) -> Patch {
    let (path, value) = if pod.labels.to_map().is_empty() {
        (PointerBuf::from_tokens(["metadata", "labels"]), json!({marks::CHECKED: "true"}))
    } else {
        (PointerBuf::from_tokens(["metadata", "labels", marks::CHECKED]), json!("true"))
    };
    Patch(vec![PatchOperation::Add(AddOperation { path, value })])
}

fn unusable_patch(spread: &Spread, subset: &str, why: &str) -> Refusal {
    let name = &spread.id.name;
    let why = format!("fix the patch of subset {subset:?} in WorkloadSpread {name:?}: {why}");
    Refusal::malformed(why)
}
