//! Finding out whether a subset is to blame when the API server refuses an owner's pods.
//!
//! A refusal does not say which subset its pod was for, and many have nothing to do with us, such as
//! a quota that is used up. So the controller tries a pod for each place as a dry run.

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
/// It has an owner and no controller, so our webhook leaves it as it is.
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

/// The subsets to blame, given the API server's answer for each place. If it takes no pod at all, none is.
pub fn blame(answers: Vec<(Option<usize>, Result<(), String>)>) -> BTreeMap<usize, String> {
    let takes_any = answers.iter().any(|(_, answer)| answer.is_ok());
    let refused = answers.into_iter().filter_map(|(place, answer)| place.zip(answer.err()));
    refused.filter(|_| takes_any).collect()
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
