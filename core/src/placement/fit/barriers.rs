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

/// A pod that has no subset yet: as much of it as says where it can run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnplacedPod {
    part: Value,
    classes: Vec<RuntimeClass>,
}

/// By subset, why a pod cannot run there. The default bars none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Barriers {
    reasons: Vec<Option<String>>,
    /// Whether the pod's volumes bar any.
    is_tied: bool,
    /// Whether only a subset's tolerations let the pod reach its volumes.
    needs_subset: bool,
}

/// The barriers of a target's pods, as far as their volumes have been read.
#[derive(Debug)]
pub struct KnownBarriers<'a> {
    /// Those of a pod without claims.
    pub of_template: &'a Barriers,
    /// By UID, those of pods with claims.
    pub of_pods: HashMap<&'a str, &'a Barriers>,
}

impl<'a> KnownBarriers<'a> {
    pub fn of(&self, pod: &Pod) -> Option<&'a Barriers> {
        if pod.has_claim { self.of_pods.get(&*pod.uid).copied() } else { Some(self.of_template) }
    }
}

impl UnplacedPod {
    /// From a pod or a template, which is `Null` if it is not known.
    pub fn new(pod: &Value) -> Self {
        Self { part: scheduling_part(pod), classes: Vec::new() }
    }

    /// A class that is not among these is taken to tolerate every taint, and to select every node.
    pub fn with_runtime_classes(self, classes: Vec<RuntimeClass>) -> Self {
        Self { classes, ..self }
    }

    /// A template's pod with the tolerations that other webhooks have given a real `pod` of this subset.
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

    /// A template's pod that has the claims of this one.
    pub fn with_claims_of(&self, pod: &Value) -> Self {
        let Self { mut part, classes } = self.clone();
        let mut pod = scheduling_part(pod);
        match (part.pointer_mut("/spec/volumes"), pod.pointer_mut("/spec/volumes")) {
            (Some(ours), Some(theirs)) => *ours = theirs.take(),
            // Without a template, what the pod tolerates is the best guess at it.
            _ => {
                let spec = &pod["spec"];
                part = serde_json::json!({"spec": {"volumes": spec["volumes"], "tolerations": spec["tolerations"]}})
            }
        }
        Self { part, classes }
    }

    pub fn needs(&self, subset: Option<&Subset>) -> Needs {
        Needs::among(&self.part, subset, &self.classes)
    }

    /// The RuntimeClasses that it has in any subset, or in none.
    pub fn runtime_classes(&self, layout: &Layout) -> BTreeSet<String> {
        let patches = layout.subsets.iter().filter_map(|subset| subset.patch.as_ref());
        let names = patches.chain([&self.part]).map(|pod| &pod["spec"]["runtimeClassName"]);
        names.filter_map(Value::as_str).map(String::from).collect()
    }

    /// The claims that it has in any subset, or in none.
    pub fn claims(&self, layout: &Layout) -> BTreeSet<String> {
        let has_volumes = |pod: &Value| items(&pod["spec"]["volumes"]).next().is_some();
        let patched =
            layout.subsets.iter().filter(|subset| subset.patch.as_ref().is_some_and(has_volumes));
        let variants = patched.map(Some).chain(has_volumes(&self.part).then_some(None));
        variants.flat_map(|subset| self.needs(subset).claims).collect()
    }

    /// The subsets that its own rules contradict, and those that cannot reach its volumes.
    ///
    /// Only volumes make `nodes` matter: without them, a subset that lacks nodes is still tried,
    /// since that is how an autoscaler learns to add one.
    pub fn barriers<'a>(
        &self,
        layout: &Layout,
        claims: &[Claim],
        nodes: impl Iterator<Item = &'a Node> + Clone,
    ) -> Barriers {
        let mut reasons = Vec::with_capacity(layout.subsets.len());
        let mut tied = Vec::new();
        for (i, subset) in layout.subsets.iter().enumerate() {
            let needs = self.needs(Some(subset));
            let contradiction = needs.contradiction();
            let needs = needs.with_volumes(claims);
            if contradiction.is_none() && needs.tying_claim().is_some() {
                tied.push((i, needs.fit(nodes.clone()), needs));
            }
            reasons.push(contradiction.map(|why| format!("{} can never fit: {why}", subset.name)));
        }

        if tied.is_empty() {
            return Barriers { reasons, ..Barriers::default() };
        }
        let unplaced = self.needs(None).with_volumes(claims);
        let can_run_unplaced = unplaced.fit(nodes) == Fit::Fits;
        // A subset whose nodes are away is worth waiting for only if the pod can run nowhere now.
        let must_wait = !can_run_unplaced && tied.iter().all(|(_, fit, _)| *fit != Fit::Fits);
        let (mut is_tied, mut needs_subset) = (false, false);
        for (i, fit, needs) in tied {
            // An autoscaler adds no node for a pod that would not tolerate it.
            let has_the_key = !can_run_unplaced && needs.tolerates_more_than(&unplaced);
            let reaches = match fit {
                Fit::Fits => true,
                Fit::NoNodeYet { are_down, .. } => {
                    must_wait && (are_down || has_the_key || needs.names_the_volumes_place())
                }
                Fit::Never(_) => false,
            };
            needs_subset |= reaches && has_the_key;
            if !reaches && let Some(claim) = needs.tying_claim() {
                let name = &layout.subsets[i].name;
                reasons[i] = Some(format!("{name} cannot reach the volume of claim {claim}"));
                is_tied = true;
            }
        }
        Barriers { reasons, is_tied: is_tied || needs_subset, needs_subset }
    }
}

impl Needs {
    fn tying_claim(&self) -> Option<&str> {
        self.clauses.iter().find_map(|clause| match &clause.source {
            Source::Volume(claim) => Some(claim.as_str()),
            _ => None,
        })
    }

    /// Whether the subset speaks of the labels that the volumes do. If it does not contradict them
    /// either, the nodes that it gets will reach them.
    fn names_the_volumes_place(&self) -> bool {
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

    /// Whether the pod could not reach its volumes unplaced, and can in a subset.
    pub fn needs_subset(&self) -> bool {
        self.needs_subset
    }

    /// Whether the pod's volumes keep it out of any subset, or in one.
    pub fn is_tied(&self) -> bool {
        self.is_tied
    }
}
