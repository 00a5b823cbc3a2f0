//! The subsets that one pod must not be sent to.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::{Fit, Needs, clause::Source, needs::scheduling_part};
use crate::{
    api::Subset,
    json::items,
    objects::{Claim, Node, Pod, RuntimeClass},
    spread::Layout,
};

/// The fields of a pod that decide where it can run, before the pod has a subset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnplacedPod {
    part: Value,
    classes: Vec<RuntimeClass>,
}

/// For each subset, why a pod cannot run there. The default value bars no subset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Barriers {
    reasons: Vec<Option<String>>,
    /// Whether a volume pins the pod: it bars some subset, or the pod needs a subset to reach it.
    is_pinned_by_volume: bool,
    /// Whether only a subset's tolerations let the pod reach its volumes.
    needs_subset: bool,
}

/// The barriers of a target's pods, as far as their volumes have been read.
#[derive(Debug)]
pub struct KnownBarriers<'a> {
    /// The barriers of a pod without claims.
    pub of_template: &'a Barriers,
    /// The barriers of each pod with claims, by the pod's UID.
    pub of_pods: HashMap<&'a str, &'a Barriers>,
}

impl<'a> KnownBarriers<'a> {
    pub fn of(&self, pod: &Pod) -> Option<&'a Barriers> {
        if pod.has_claim { self.of_pods.get(&*pod.uid).copied() } else { Some(self.of_template) }
    }
}

impl UnplacedPod {
    /// Takes a pod or a template. Pass `Null` if the template is not known.
    pub fn new(pod: &Value) -> Self {
        Self { part: scheduling_part(pod), classes: Vec::new() }
    }

    /// Supplies the RuntimeClasses. If the pod names a class that is not among them, that class is
    /// assumed to tolerate every taint and to select every node.
    pub fn with_runtime_classes(self, classes: Vec<RuntimeClass>) -> Self {
        Self { classes, ..self }
    }

    /// Adds to a template the tolerations of a real `pod`, except those of the pod's `subset`.
    /// Other webhooks may add tolerations that the template does not show.
    pub fn with_tolerations_of(mut self, pod: &Value, subset: Option<&Subset>) -> Self {
        let own: Vec<_> = subset
            .iter()
            .flat_map(|one| one.tolerations())
            .map(|one| serde_json::json!(one))
            .collect();
        if let Some(Value::Array(known)) = self.part.pointer_mut("/spec/tolerations") {
            known.extend(
                items(&pod["spec"]["tolerations"]).filter(|one| !own.contains(one)).cloned(),
            );
        }
        self
    }

    /// Replaces the template's claims with the claims of a real `pod`.
    pub fn with_claims_of(&self, pod: &Value) -> Self {
        let Self { mut part, classes } = self.clone();
        let mut pod = scheduling_part(pod);
        match (part.pointer_mut("/spec/volumes"), pod.pointer_mut("/spec/volumes")) {
            (Some(ours), Some(theirs)) => *ours = theirs.take(),
            // The template is not known, so the real pod's tolerations are the best guess at the
            // template's.
            _ => {
                let spec = &pod["spec"];
                part = serde_json::json!({"spec": {"volumes": spec["volumes"], "tolerations": spec["tolerations"]}})
            }
        }
        Self { part, classes }
    }

    pub fn needs(&self, subset: Option<&Subset>) -> Needs {
        Needs::with_classes(&self.part, subset, &self.classes)
    }

    /// The names of the RuntimeClasses that the pod can have, either unplaced or after any subset's
    /// patch.
    pub fn runtime_classes(&self, layout: &Layout) -> BTreeSet<String> {
        let patches = layout.subsets.iter().filter_map(|subset| subset.patch.as_ref());
        let names = patches.chain([&self.part]).map(|pod| &pod["spec"]["runtimeClassName"]);
        names.filter_map(Value::as_str).map(String::from).collect()
    }

    /// The names of the claims that the pod can have, either unplaced or after any subset's patch.
    pub fn claims(&self, layout: &Layout) -> BTreeSet<String> {
        let has_volumes = |pod: &Value| items(&pod["spec"]["volumes"]).next().is_some();
        let patched =
            layout.subsets.iter().filter(|subset| subset.patch.as_ref().is_some_and(has_volumes));
        let variants = patched.map(Some).chain(has_volumes(&self.part).then_some(None));
        variants.flat_map(|subset| self.needs(subset).claims).collect()
    }

    /// Finds the subsets that contradict the pod's own rules, and the subsets whose nodes cannot
    /// reach the pod's volumes.
    ///
    /// `nodes` matters only for a pod that a volume pins. Any other pod is still sent to a subset
    /// that has no nodes, because a pending pod is what makes an autoscaler add a node.
    pub fn barriers<'a>(
        &self,
        layout: &Layout,
        claims: &[Claim],
        nodes: impl Iterator<Item = &'a Node> + Clone,
    ) -> Barriers {
        let mut reasons = Vec::with_capacity(layout.subsets.len());
        let mut pinned = Vec::new();
        for (i, subset) in layout.subsets.iter().enumerate() {
            let needs = self.needs(Some(subset));
            let contradiction = needs.contradiction();
            let needs = needs.with_volumes(claims);
            if contradiction.is_none() && needs.pinning_claim().is_some() {
                pinned.push((i, needs.fit(nodes.clone()), needs));
            }
            reasons.push(contradiction.map(|why| format!("{} can never fit: {why}", subset.name)));
        }

        if pinned.is_empty() {
            return Barriers { reasons, ..Barriers::default() };
        }
        let unplaced = self.needs(None).with_volumes(claims);
        let can_run_unplaced = unplaced.fit(nodes) == Fit::Fits;
        // Waiting for a subset that has no usable node is worthwhile only if the pod cannot run
        // anywhere now.
        let must_wait = !can_run_unplaced && pinned.iter().all(|(_, fit, _)| *fit != Fit::Fits);
        let (mut is_pinned_by_volume, mut needs_subset) = (false, false);
        for (i, fit, needs) in pinned {
            // An autoscaler adds no node for a pod that would not tolerate it.
            let subset_adds_tolerations = !can_run_unplaced && needs.tolerates_more_than(&unplaced);
            let reaches = match fit {
                Fit::Fits => true,
                Fit::NoNodeYet { are_down, .. } => {
                    must_wait
                        && (are_down || subset_adds_tolerations || needs.selects_by_volume_labels())
                }
                Fit::Never(_) => false,
            };
            needs_subset |= reaches && subset_adds_tolerations;
            if !reaches && let Some(claim) = needs.pinning_claim() {
                let name = &layout.subsets[i].name;
                reasons[i] = Some(format!("{name} cannot reach the volume of claim {claim}"));
                is_pinned_by_volume = true;
            }
        }
        Barriers { reasons, is_pinned_by_volume: is_pinned_by_volume || needs_subset, needs_subset }
    }
}

impl Needs {
    fn pinning_claim(&self) -> Option<&str> {
        self.clauses.iter().find_map(|clause| match &clause.source {
            Source::Volume(claim) => Some(claim.as_str()),
            _ => None,
        })
    }

    /// Whether, for each volume, the subset selects nodes by a label that the volume also selects
    /// by. If so, and the subset does not contradict the volumes, any node that is added to the
    /// subset will reach them.
    fn selects_by_volume_labels(&self) -> bool {
        let own =
            self.clauses.iter().filter(|c| matches!(c.source, Source::Subset | Source::Patch(_)));
        let keys: BTreeSet<_> = own.flat_map(|clause| clause.keys()).collect();
        let mut volumes = self.clauses.iter().filter(|c| matches!(c.source, Source::Volume(_)));
        volumes.all(|volume| volume.keys().any(|key| keys.contains(key)))
    }
}

impl Barriers {
    /// Bars every subset, which leaves the pod where it would be without a spread.
    pub fn all(layout: &Layout, why: &str) -> Self {
        Self { reasons: vec![Some(why.into()); layout.subsets.len()], ..Self::default() }
    }

    pub fn reason(&self, subset: usize) -> Option<&str> {
        self.reasons.get(subset)?.as_deref()
    }

    pub fn allows(&self, subset: usize) -> bool {
        self.reason(subset).is_none()
    }

    /// Whether the pod can reach its volumes in some subset, but could not if it were unplaced.
    pub(crate) fn needs_subset(&self) -> bool {
        self.needs_subset
    }

    /// Whether a volume pins the pod: it keeps the pod out of some subset, or makes the pod need a
    /// subset.
    pub(crate) fn is_pinned_by_volume(&self) -> bool {
        self.is_pinned_by_volume
    }
}
