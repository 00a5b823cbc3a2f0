//! The steps by which a unit gets claims of another size.
//!
//! The claims are grown first. Then what the next StatefulSet needs is stored in the status, as a
//! [`Replacement`]. Only in a later reconcile is the StatefulSet deleted, without its pods.

use serde_json::{Value, json};

use super::{Child, Replacement, UnitGoal, UnitPhase, UnitPlan, claims};

/// A unit's claims are to be grown, or are still growing.
pub struct Resize {
    /// The StatefulSet as the grid declares it.
    pub wanted: Value,
    /// Whether the live StatefulSet has claim templates of other sizes, and so must be replaced.
    pub replaces_set: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReplaceStep {
    /// A new StatefulSet would restart the pods, so this one stays.
    Keep,
    /// The replacement must be in the stored status first.
    Record,
    /// Delete the StatefulSet, and leave its pods.
    Orphan,
}

impl<'a> UnitPlan<'a> {
    /// What is to be done about the claims of the `set` that was just written, or why they cannot be
    /// as declared.
    pub fn next_resize(&mut self, set: &Child) -> Result<Option<Resize>, String> {
        let may_resize =
            self.goal == UnitGoal::Wanted && !self.is_left_alone && !self.keeps_template;
        let wanted = if may_resize { self.blueprint.stateful_set(self.desired).ok() } else { None };
        let are_resized = match &wanted {
            Some(wanted) => claims::are_resized(&wanted["spec"], &set.spec),
            None => Ok(false),
        };
        // A new StatefulSet has adopted the pods once it has observed its spec.
        let has_adopted = self.live.is_some() && set.set.is_observed && !set.is_deleting();
        if has_adopted && are_resized != Ok(true) {
            self.status.replacement = None;
        }
        let replaces_set = are_resized?;
        if self.goal == UnitGoal::Removed {
            self.status.growing_claims.clear();
        }
        if !replaces_set && self.status.growing_claims.is_empty() {
            return Ok(None);
        }
        Ok(wanted.map(|wanted| Resize { wanted, replaces_set }))
    }

    /// Shows the unit as `Updating` for as long as its claims or its StatefulSet are changing.
    pub fn report_resize(&mut self, replaces_set: bool) {
        let status = &mut self.status;
        if replaces_set || status.replacement.is_some() || !status.growing_claims.is_empty() {
            self.needs_recheck = true;
            if status.phase == UnitPhase::Ready {
                status.phase = UnitPhase::Updating;
            }
        }
    }

    /// What the successor of the `set` must keep, or `None` while the `set` cannot be replaced.
    pub fn replacement(&self, wanted: &Value, set: &Child) -> Option<Replacement> {
        if self.status.drain.is_some() { None } else { Replacement::of(&wanted["spec"], set) }
    }

    /// `next_template` is the pod template that the API server would give the successor of the `set`.
    pub fn replace_step(
        &mut self,
        replacement: Replacement,
        next_template: &Value,
        set: &Child,
    ) -> ReplaceStep {
        let status = &mut self.status;
        if *next_template != set.spec["template"] {
            let why = "others have added to its pod template, so a new StatefulSet with other claims would restart its pods; \
                       add the same to the grid's template";
            (status.replacement, status.message) = (None, Some(why.into()));
            ReplaceStep::Keep
        } else if status.replacement.as_ref() == Some(&replacement) {
            ReplaceStep::Orphan
        } else {
            status.replacement = Some(replacement);
            ReplaceStep::Record
        }
    }

    /// The live StatefulSet, and a manifest with just the annotations that a replacement has carried
    /// over to it. Another field manager must apply that manifest, or the grid's next apply would
    /// remove the annotations and so restart the pods.
    pub fn kept_annotations(&self) -> Option<(&'a Child, Value)> {
        let mut replacement = self.status.replacement.clone()?;
        let live = self.live.filter(|live| !live.is_deleting())?;
        let present = &live.spec["template"]["metadata"]["annotations"];
        replacement.annotations.retain(|key, value| present[key] == *value);
        if replacement.annotations.is_empty() {
            return None;
        }
        let metadata = json!({"name": live.name(), "uid": live.metadata.uid});
        let mut kept =
            json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata});
        replacement.annotate(&mut kept);
        Some((live, kept))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grid::testing::Fixture;

    #[test]
    fn a_stateful_set_goes_only_once_its_replacement_is_stored_and_restarts_no_pod() {
        let claims = |size| json!([{"metadata": {"name": "data"}, "spec": {"resources": {"requests": {"storage": size}}}}]);
        let template = json!({"volumeClaimTemplates": claims("2Gi")});
        let mut fixture = Fixture::new(json!({"units": [{"name": "a"}], "template": template}));
        fixture.add_unit("a", 1).spec["volumeClaimTemplates"] = claims("1Gi");
        fixture.observe(|grid| {
            let mut plan = UnitPlan::new(grid, grid.blueprint("a"), UnitGoal::Wanted);
            let set = plan.live.unwrap();
            let resize = plan.next_resize(set).unwrap().unwrap();
            assert!(resize.replaces_set);
            let replacement = plan.replacement(&resize.wanted, set).unwrap();
            let (same, other) = (&set.spec["template"], &json!({"spec": {}}));
            assert_eq!(
                [same, same, other].map(|next| plan.replace_step(replacement.clone(), next, set)),
                [ReplaceStep::Record, ReplaceStep::Orphan, ReplaceStep::Keep]
            );
            plan.keeps_template = true;
            assert!(plan.next_resize(set).unwrap().is_none(), "claims grow in the unit's turn");
        });
    }
}
