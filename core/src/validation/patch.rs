//! Whether a subset's patch leaves a pod that can be created.

use k8s_openapi::{
    api::core::v1::{Container, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube_core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{typed, unknown_fields};
use crate::{
    json::{CONTAINER_LISTS, container, containers, items, name},
    merge,
    objects::Labels,
    placement::{inject::late, ownership::REVISION_LABELS},
    quantity,
};

/// The largest patch, which is about ten times the size of a large sidecar. There is a limit
/// because the patch is merged into every pod.
const MAX_KIB: usize = 64;
/// The deepest nesting of a patch. The deepest real field of a pod is about 12 levels down.
const MAX_DEPTH: usize = 32;
/// The fields that are quantities, or maps of quantities.
const QUANTITIES: [&str; 5] = ["limits", "requests", "overhead", "sizeLimit", "divisor"];
/// The maps whose keys users choose, so that a key such as `limits` does not mean a quantity.
const TEXT_MAPS: [&str; 6] =
    ["labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes", "options"];
const HASH_LABELS: [&str; 2] = ["pod-template-hash", "rollouts-pod-template-hash"];

/// Tries the patch on the workload's template. If the template is not known, only the types of the
/// patch's fields are checked.
pub(crate) fn check_pod_patch(patch: &Value, workload: Option<&Value>) -> Result<(), String> {
    if patch.to_string().len() > MAX_KIB << 10 {
        return Err(format!(
            "is larger than {MAX_KIB} KiB; put what the subsets share in the template"
        ));
    }
    if depth(patch) > MAX_DEPTH {
        return Err(format!("is nested deeper than {MAX_DEPTH} levels, which no pod is"));
    }
    check_quantities(patch, "", false)?;
    if let Some(label) =
        HASH_LABELS.iter().find(|label| patch["metadata"]["labels"].get(**label).is_some())
    {
        return Err(format!(
            "sets the label {label}, by which the pod's owner finds it; remove that"
        ));
    }
    let Some((workload, template)) = workload.zip(workload.and_then(template_of)) else {
        return patched(blank(), patch).map(drop);
    };
    let PodTemplateSpec { metadata, spec } = patched(template.clone(), patch)?;
    let selector = LabelSelector::deserialize(&workload["spec"]["selector"])
        .ok()
        .and_then(|selector| Selector::try_from(selector).ok());
    let (before, after) = (
        Labels::deserialize(&template["metadata"]["labels"]).unwrap_or_default(),
        metadata.and_then(|metadata| metadata.labels).unwrap_or_default(),
    );
    if let Some(selector) =
        selector.filter(|selector| selector.matches(&before) && !selector.matches(&after))
    {
        return Err(format!(
            "takes the pod out of the target's selector {selector}, by which its owner finds it; use another label"
        ));
    }
    let spec = spec.unwrap_or_default();
    if spec.containers.is_empty() {
        return Err("leaves the pod without containers".into());
    }

    let lists = [
        ("containers", &spec.containers[..]),
        ("initContainers", spec.init_containers.as_deref().unwrap_or_default()),
    ];
    let mut volumes = names(&workload["spec"]["volumeClaimTemplates"], "/metadata/name");
    volumes.extend(spec.volumes.iter().flatten().map(|volume| volume.name.as_str()));
    for (list, containers) in lists {
        let known = names(&template["spec"][list], "/name");
        containers.iter().try_for_each(|container| check_container(container, &known, &volumes))?;
    }
    Ok(())
}

/// As [`check_pod_patch`], for a pod that may yet be given containers by another webhook.
pub(super) fn check_subset_patch(patch: &Value, workload: Option<&Value>) -> Result<(), String> {
    match workload.and_then(template_of).map(|template| late::split(patch, template)) {
        Some((now, awaited)) if !awaited.is_empty() => {
            check_pod_patch(patch, None).and_then(|()| check_pod_patch(&now, workload))
        }
        _ => check_pod_patch(patch, workload),
    }
}

/// Reports a patch that changes or drops a revision label. Owners add those labels to each pod, so
/// the template does not show them.
pub(super) fn lost_revision(patch: &Value) -> Option<String> {
    let labels = Value::from_iter(REVISION_LABELS.map(|key| (key, "revision")));
    let mut pod = json!({"metadata": {"labels": labels}});
    merge::apply(&mut pod, patch).ok()?;
    let lost = REVISION_LABELS.iter().find(|key| pod["metadata"]["labels"][**key] != "revision")?;
    Some(format!(
        "changes or drops the label {lost}, by which an owner knows its pods; set and remove other \
         labels one by one"
    ))
}

/// Warns of the parts of a patch that are allowed, but are probably mistakes.
pub fn warnings(patch: &Value, workload: Option<&Value>) -> Vec<String> {
    let mut fields = with_text_quantities(merge::without_nulls(patch));
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|name, _| name != "apiVersion" && name != "kind");
    }
    let fix = "check its spelling, unless it is newer than Kubernetes 1.34";
    let unknown = unknown_fields::<PodTemplateSpec>(&fields).into_iter();
    let unknown = unknown.map(|field| format!("unknown field {field:?}; {fix}"));
    let mut warnings: Vec<_> = unknown.collect();
    let Some(template) = workload.and_then(template_of) else { return warnings };
    let known = containers(template).map(name).collect::<Vec<_>>().join(", ");
    for list in CONTAINER_LISTS {
        let present = names(&template["spec"][list], "/name");
        let with_image = items(&patch["spec"][list]).filter(|new| new["image"].is_string());
        let added =
            with_image.map(name).filter(|new| !present.is_empty() && !present.contains(new));
        let has = present.join(", ");
        let warn = |new| format!("no container {new:?}; the target has: {has}. The patch adds it");
        warnings.extend(added.map(warn));
    }
    let (_, mut awaited) = late::split(patch, template);
    awaited.retain(|awaited| container(template, awaited).is_none());
    warnings.extend(awaited.iter().map(|awaited| {
        format!(
            "no container {awaited:?}; the target has: {known}. That part of the patch applies only \
             if another webhook injects it; to add it, give it an image"
        )
    }));
    warnings
}

/// A workload's pod template, if it is in the usual place. A custom kind may keep its template
/// elsewhere, and a Rollout may refer to a Deployment's template.
pub fn template_of(workload: &Value) -> Option<&Value> {
    let spec = &workload["spec"];
    let spec = if workload["kind"] == "CronJob" { &spec["jobTemplate"]["spec"] } else { spec };
    let template = &spec["template"];
    items(&template["spec"]["containers"]).next().is_some().then_some(template)
}

/// The empty pod that a patch is tried on when the template is not known.
pub(super) fn blank() -> Value {
    json!({"metadata": {}, "spec": {"containers": []}})
}

fn depth(value: &Value) -> usize {
    let (items, fields) =
        (value.as_array().into_iter().flatten(), value.as_object().into_iter().flatten());
    items.chain(fields.map(|(_, field)| field)).map(|child| 1 + depth(child)).max().unwrap_or(0)
}

fn patched(mut template: Value, patch: &Value) -> Result<PodTemplateSpec, String> {
    merge::apply(&mut template, patch).map_err(|error| error.to_string())?;
    typed(&with_text_quantities(template))
}

/// Checks that every quantity parses. The pod type of k8s-openapi accepts any text as a quantity,
/// but the API server does not.
pub(crate) fn check_quantities(value: &Value, path: &str, is_quantity: bool) -> Result<(), String> {
    match value {
        Value::String(text) if is_quantity && quantity::parse(text.trim()).is_none() => {
            let path = path.trim_start_matches('.');
            Err(format!("{path}: {text:?} is no quantity; write it as 500m, 2, 1G or 1Gi"))
        }
        Value::Array(items) => (0..items.len())
            .try_for_each(|i| check_quantities(&items[i], &format!("{path}[{i}]"), false)),
        Value::Object(fields) => {
            let is_checked = |key: &str| !key.starts_with('$') && !TEXT_MAPS.contains(&key);
            fields.iter().filter(|(key, _)| is_checked(key)).try_for_each(|(key, field)| {
                let is_quantity = is_quantity || QUANTITIES.contains(&key.as_str());
                check_quantities(field, &format!("{path}.{key}"), is_quantity)
            })
        }
        _ => Ok(()),
    }
}

/// Turns numeric quantities into strings. Kubernetes reads `cpu: 1` as the quantity `"1"`, but the
/// pod type of k8s-openapi accepts only the string.
pub(crate) fn with_text_quantities(mut value: Value) -> Value {
    fn visit(value: &mut Value, quantity: bool) {
        match value {
            Value::Number(number) if quantity => *value = json!(number.to_string()),
            Value::Array(items) => items.iter_mut().for_each(|item| visit(item, false)),
            Value::Object(fields) => fields.iter_mut().for_each(|(key, field)| {
                visit(field, quantity || QUANTITIES.contains(&key.as_str()));
            }),
            _ => {}
        }
    }
    visit(&mut value, false);
    value
}

fn check_container(container: &Container, known: &[&str], volumes: &[&str]) -> Result<(), String> {
    let name = container.name.as_str();
    if container.image.as_deref().unwrap_or_default().is_empty() {
        let has = known.join(", ");
        return Err(if known.contains(&name) {
            format!("leaves container {name:?} without an image")
        } else {
            format!("no container {name:?}; the target has: {has}. To add one, give it an image")
        });
    }
    match container.volume_mounts.iter().flatten().find(|mount| !volumes.contains(&&*mount.name)) {
        Some(mount) => Err(format!(
            "container {name:?} mounts {:?}, which is no volume of the pod; add it to spec.volumes",
            mount.name
        )),
        None => Ok(()),
    }
}

fn names<'a>(list: &'a Value, pointer: &str) -> Vec<&'a str> {
    items(list).filter_map(|item| item.pointer(pointer)?.as_str()).collect()
}
