//! Finding out whether a subset is to blame when the API server refuses an owner's pods.
//!
//! A refusal does not say which subset the pod was for, and many refusals have nothing to do with
//! us, such as an exhausted quota. The controller therefore creates pods as a dry run, for each
//! subset and for no subset.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    json::{items, object_at},
    placement::Placement,
    spread::{Layout, Spread},
    validation::template_of,
};

/// A pod of the target, as admission would leave it in a subset or in none. `None` without a template.
///
/// The pod has an owner reference that is not a controller, so our webhook leaves the pod
/// unchanged.
pub fn pod(
    spread: &Spread,
    layout: &Layout,
    target: &Value,
    subset: Option<usize>,
) -> Option<Result<Value, String>> {
    let (template, name) = (template_of(target)?, &layout.target.name);
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"]});
    let owner = json!({"apiVersion": target["apiVersion"], "kind": target["kind"], "name": name, "uid": target["metadata"]["uid"]});
    let metadata = object_at(&mut pod, &["metadata"]);
    metadata.retain(|field, _| field == "labels" || field == "annotations");
    metadata.insert("generateName".into(), json!(format!("{name}-")));
    metadata.insert("ownerReferences".into(), json!([owner]));
    // A StatefulSet adds these volumes to each pod.
    let claims =
        items(&target["spec"]["volumeClaimTemplates"]).map(|claim| &claim["metadata"]["name"]);
    let claims =
        claims.map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    super::append(&mut pod, &["spec", "volumes"], &Vec::from_iter(claims));

    let placement = Placement { subset, ..Placement::default() };
    let placed = super::apply(&mut pod, Some(template), &spread.id.name, layout, &placement);
    Some(placed.map(|()| pod).map_err(|error| format!("its patch cannot be applied: {error}")))
}

/// The subsets to blame, each with the API server's refusal. `answers` has the result of the dry
/// run for each subset, where `None` is the unplaced pod. If every pod was refused, no subset is to
/// blame.
pub fn blame(answers: Vec<(Option<usize>, Result<(), String>)>) -> BTreeMap<usize, String> {
    if answers.iter().all(|(_, answer)| answer.is_err()) {
        return BTreeMap::new();
    }
    answers.into_iter().filter_map(|(place, answer)| place.zip(answer.err())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subset_is_blamed_only_if_the_api_server_takes_the_pod_elsewhere() {
        let no = || Err("no".to_owned());
        let blamed = |unplaced, other| {
            Vec::from_iter(
                blame(vec![(None, unplaced), (Some(0), no()), (Some(1), other)]).into_keys(),
            )
        };
        assert_eq!(blamed(Ok(()), no()), [0, 1]);
        assert_eq!(blamed(no(), Ok(())), [0]);
        assert!(blamed(no(), no()).is_empty());
    }
}
