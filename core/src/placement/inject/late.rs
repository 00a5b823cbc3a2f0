//! The part of a patch that waits for a container which a later webhook injects.
//!
//! The API server calls us once more after such a webhook has changed the pod.

use serde_json::{Value, json};

use crate::{
    api::{Subset, marks},
    json::{self, CONTAINER_LISTS, container, containers_mut, entries, items, name, object_at},
    merge, quantity,
};

/// Removes from a patch the containers that the pod lacks and that the patch does not add. Returns
/// the remaining patch, and the names of the removed containers.
pub fn split(patch: &Value, pod: &Value) -> (Value, Vec<String>) {
    let (mut now, mut awaited) = (patch.clone(), Vec::new());
    for list in CONTAINER_LISTS {
        let Some(Value::Array(named)) = now.get_mut("spec").and_then(|spec| spec.get_mut(list))
        else {
            continue;
        };
        let replaces_all = named.iter().any(|item| item["$patch"] == "replace");
        let is_awaited = |item: &mut Value| {
            !replaces_all
                && item["name"].is_string()
                && item.get("image").is_none()
                && item.get("$patch").is_none()
                && !items(&pod["spec"][list]).any(|present| present["name"] == item["name"])
        };
        awaited.extend(named.extract_if(.., is_awaited).map(|item| name(&item).to_owned()));
        if named.is_empty() && !awaited.is_empty() {
            json::remove(&mut now["spec"], list);
        }
    }
    (now, awaited)
}

/// Records in an annotation which containers still await their part of the subset's patch.
pub fn note(pod: &mut Value, awaited: &[String]) {
    let annotations = object_at(pod, &["metadata", "annotations"]);
    match awaited {
        [] => annotations.remove(marks::AWAITED_CONTAINERS),
        _ => annotations.insert(marks::AWAITED_CONTAINERS.into(), json!(awaited.join(","))),
    };
}

/// Whether we have placed this very pod already, earlier in its admission.
///
/// Our marks alone do not prove that, because a template may have been copied from a placed pod.
/// However, `managedFields` lists only the fields that the pod's creator sent. A mark that is not
/// listed there was added by a webhook.
pub fn is_placed(pod: &Value) -> bool {
    let metadata = &pod["metadata"];
    [("annotations", marks::PLACEMENT), ("labels", marks::SUBSET)].into_iter().any(|(map, key)| {
        let was_sent = |manager: &Value| {
            let fields = &manager["fieldsV1"]["f:metadata"][format!("f:{map}")];
            fields.get(format!("f:{key}")).is_some()
        };
        metadata[map].get(key).is_some() && !items(&metadata["managedFields"]).any(was_sent)
    })
}

/// Patches the awaited containers that the pod now has, whether among its containers or its init
/// containers.
pub fn finish(pod: &mut Value, subset: &Subset) -> Result<(), merge::Error> {
    let noted = pod["metadata"]["annotations"][marks::AWAITED_CONTAINERS].as_str();
    let Some((noted, patch)) = noted.zip(subset.patch.as_ref()) else { return Ok(()) };
    let mut awaited: Vec<_> = noted.split(',').map(String::from).collect();
    for arrived in containers_mut(pod) {
        let Some(position) = awaited.iter().position(|other| other == name(arrived)) else {
            continue;
        };
        if let Some(part) = container(patch, &awaited.remove(position)) {
            drop_defaulted_requests(arrived, &part["resources"]["limits"]);
            // Patch the container in isolation. Merging into the real list could change the order
            // in which the containers start.
            let mut alone = json!({"spec": {"containers": [arrived]}});
            merge::apply(&mut alone, &json!({"spec": {"containers": [part]}}))?;
            *arrived = alone["spec"]["containers"][0].take();
        }
    }
    note(pod, &awaited);
    Ok(())
}

/// If a request equals its limit, it was probably defaulted from that limit. Such a request is
/// removed if it would exceed the new limit.
fn drop_defaulted_requests(container: &mut Value, new_limits: &Value) {
    for (resource, limit) in entries(new_limits) {
        let old = &container["resources"];
        let request = &old["requests"][resource];
        if *request == old["limits"][resource] && quantity::exceeds(request, limit) {
            object_at(container, &["resources", "requests"]).remove(resource);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_patched_when_it_arrives_and_no_other_twice() {
        let sized = |name| json!({"name": name, "resources": {"limits": {"cpu": "1"}}});
        let patch = json!({"spec": {"containers": [sized("main"), sized("proxy"), sized("typo")]}});
        let mut pod = json!({"spec": {"containers": [{"name": "main"}]}});
        let (now, awaited) = split(&patch, &pod);
        assert_eq!(now, json!({"spec": {"containers": [sized("main")]}}));
        note(&mut pod, &awaited);

        let large = json!({"requests": {"cpu": "2"}, "limits": {"cpu": "2"}});
        pod["spec"]["initContainers"] =
            json!([{"name": "init"}, {"name": "proxy", "resources": large}]);
        finish(&mut pod, &Subset { patch: Some(patch), ..Subset::default() }).unwrap();
        let proxy = json!({"name": "proxy", "resources": {"requests": {}, "limits": {"cpu": "1"}}});
        assert_eq!(pod["spec"]["initContainers"], json!([{"name": "init"}, proxy]));
        assert_eq!(pod["spec"]["containers"], json!([{"name": "main"}]));
        assert_eq!(pod["metadata"]["annotations"][marks::AWAITED_CONTAINERS], "typo");
    }

    #[test]
    fn marks_that_the_creator_sent_are_not_ours() {
        let mut pod = json!({"metadata": {"annotations": {marks::PLACEMENT: "why"}}});
        assert!(is_placed(&pod) && !is_placed(&json!({})));
        let sent =
            json!({"f:metadata": {"f:annotations": {format!("f:{}", marks::PLACEMENT): {}}}});
        pod["metadata"]["managedFields"] = json!([{"fieldsV1": sent}]);
        assert!(!is_placed(&pod));
    }
}
