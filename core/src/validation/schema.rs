//! What kubectl and the API server do with a manifest before any webhook sees it.

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::Value;

use super::{Findings, typed};
use crate::{
    api::marks::{is_domain, is_label_key, is_label_value},
    spread::Violations,
};

const METADATA: [&str; 15] = [
    "annotations",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "labels",
    "managedFields",
    "name",
    "namespace",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// Reports what kubectl or the API server would refuse in a manifest of this CRD's kind. It also
/// removes nulls and unknown fields, which leaves the manifest as the webhook would receive it. A
/// field of the wrong type is left to the webhook's own checks.
pub fn conform(manifest: &mut Value, crd: &CustomResourceDefinition) -> Findings {
    let mut walk = Walk { kind: &crd.spec.names.kind, found: Findings::default() };
    let served = crd.spec.versions.iter();
    let served = served.map(|version| (format!("{}/{}", crd.spec.group, version.name), version));
    let (names, versions): (Vec<_>, Vec<_>) = served.unzip();
    if !names.iter().any(|name| manifest["apiVersion"] == **name) {
        walk.found.errors.add("apiVersion", format!("must be {}", names.join(" or ")));
    }
    // All versions have one schema.
    let schema = versions.first().and_then(|one| one.schema.as_ref()?.open_api_v3_schema.as_ref());
    if let Some(schema) = schema {
        walk.visit(manifest, schema, "");
    }
    if let Some(Value::Object(metadata)) = manifest.get_mut("metadata") {
        metadata.retain(|name, value| {
            walk.keeps(&format!("metadata.{name}"), value, METADATA.contains(&name.as_str()))
        });
        for map in metadata.values_mut().filter_map(Value::as_object_mut) {
            map.retain(|_, value| !value.is_null());
        }
    }
    match manifest.get("metadata").map_or_else(|| Ok(ObjectMeta::default()), typed) {
        Ok(metadata) => check_metadata(&metadata, &mut walk.found.errors),
        Err(why) => walk.found.errors.add("metadata", why),
    }
    walk.found
}

struct Walk<'a> {
    kind: &'a str,
    found: Findings,
}

impl Walk<'_> {
    fn visit(&mut self, value: &mut Value, schema: &JSONSchemaProps, path: &str) {
        let below =
            |name: &str| if path.is_empty() { name.into() } else { format!("{path}.{name}") };
        // The API server ignores the values of a status that is applied.
        let is_stored = !path.starts_with("status");
        match (value, &schema.items) {
            _ if schema.x_kubernetes_preserve_unknown_fields == Some(true) => {}
            (Value::Object(fields), _) => {
                fields.retain(|name, value| {
                    let field = schema.properties.as_ref().and_then(|known| known.get(name));
                    let is_known = field.is_some()
                        || schema.properties.is_none()
                        || (path.is_empty()
                            && ["apiVersion", "kind", "metadata"].contains(&&**name));
                    if let Some(field) = field {
                        self.visit(value, field, &below(name));
                    }
                    self.keeps(&below(name), value, is_known)
                });
                if is_stored {
                    let required = schema.required.iter().flatten();
                    for name in required.filter(|name| !fields.contains_key(*name)) {
                        self.found.errors.add(below(name), "is required");
                    }
                }
            }
            (Value::Array(items), Some(JSONSchemaPropsOrArray::Schema(schema))) => {
                for (i, item) in items.iter_mut().enumerate() {
                    self.visit(item, schema, &format!("{path}[{i}]"));
                }
            }
            _ => {}
        }
    }

    fn keeps(&mut self, field: &str, value: &Value, is_known: bool) -> bool {
        if !is_known {
            // An unknown field whose value is null gets only a warning, because a client-side apply
            // drops it before the API server can refuse it.
            let Findings { errors, warnings } = &mut self.found;
            let why = format!("is no field of a {}; check its spelling and indentation", self.kind);
            let list = if value.is_null() { warnings } else { errors };
            list.add(field, why);
        }
        is_known && !value.is_null()
    }
}

fn check_metadata(metadata: &ObjectMeta, wrong: &mut Violations) {
    match metadata.name.as_deref().unwrap_or_default() {
        "" => wrong.add("metadata.name", "is required"),
        name if !is_domain(name) => {
            let fix = "use lower-case letters, digits, '-' and '.'";
            wrong.add("metadata.name", format!("{name:?} cannot name an object; {fix}"));
        }
        _ => {}
    }
    if let Some(name) = metadata.namespace.as_deref().filter(|name| !name.is_empty())
        && !(is_domain(name) && is_label_value(name) && !name.contains('.'))
    {
        let fix = "use up to 63 lower-case letters, digits and '-'";
        wrong.add("metadata.namespace", format!("{name:?} cannot name a namespace; {fix}"));
    }
    let fix = "use up to 63 letters, digits, '-', '_' and '.'";
    let labels = || metadata.labels.iter().flatten();
    for (key, value) in labels().filter(|(_, value)| !is_label_value(value)) {
        wrong.add(
            format!("metadata.labels.{key}"),
            format!("{value:?} is not a label value; {fix}"),
        );
    }
    let annotations = metadata.annotations.iter().flatten();
    let keys = (labels().map(|(key, _)| ("labels", key.clone())))
        .chain(annotations.map(|(key, _)| ("annotations", key.to_lowercase())))
        .chain(metadata.finalizers.iter().flatten().map(|key| ("finalizers", key.clone())));
    for (field, key) in keys.filter(|(_, key)| !is_label_key(key)) {
        let why = format!("{key:?} is not a key; after an optional domain and '/', {fix}");
        wrong.add(format!("metadata.{field}"), why);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn conformed(change: Value) -> (Value, [String; 2]) {
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
        let mut manifest = json!({
            "apiVersion": "apps.kruise.io/v1beta1",
            "kind": "WorkloadSpread",
            "metadata": {"name": "web"},
            "spec": {"targetRef": target, "subsets": []},
        });
        for (key, value) in crate::json::entries(&change) {
            match &mut manifest[key] {
                Value::Object(fields) => fields.extend(value.as_object().unwrap().clone()),
                other => *other = value.clone(),
            }
        }
        let Findings { errors, warnings } = conform(&mut manifest, &crate::api::crd());
        (manifest, [errors.to_string(), warnings.to_string()])
    }

    #[test]
    fn what_the_api_server_refuses_is_named_at_every_level() {
        let subset = |subset| json!({"spec": {"subsets": [subset]}});
        for (change, expected) in [
            (json!({"scheduleStrategy": {}}), "scheduleStrategy: is no field of a WorkloadSpread"),
            (subset(json!({"name": "a", "toleration": []})), "spec.subsets[0].toleration: is no"),
            (
                subset(json!({"name": "a", "preferredNodeSelector": [{"weight": 1}]})),
                "spec.subsets[0].preferredNodeSelector[0].preference: is required",
            ),
            (json!({"status": {"ready": 1}}), "status.ready: is no field"),
            (json!({"metadata": {"label": {}}}), "metadata.label: is no field"),
            (json!({"metadata": {"name": "Web"}}), "metadata.name: \"Web\" cannot name an object"),
            (json!({"metadata": {"namespace": "a.b"}}), "metadata.namespace: \"a.b\" cannot"),
            (json!({"metadata": {"labels": {"a": 1}}}), "metadata: labels.a: invalid type"),
            (json!({"metadata": {"labels": {"a": "b c"}}}), "metadata.labels.a: \"b c\" is not"),
            (json!({"metadata": {"annotations": {"a b": ""}}}), "metadata.annotations: \"a b\""),
            (json!({"apiVersion": "apps.kruise.io/v1"}), "apiVersion: must be apps.kruise.io/v1al"),
        ] {
            let [errors, _] = conformed(change).1;
            assert!(errors.starts_with(expected), "{errors}");
        }
    }

    #[test]
    fn nulls_are_dropped_outside_a_patch_and_a_misspelt_one_is_a_warning() {
        let patch = json!({"any": null});
        let subset = json!({"name": "a", "tolerations": null, "toleration": null, "patch": patch});
        let change = json!({"spec": {"subsets": [subset]}, "status": {"subsetStatuses": [{}]}});
        let (manifest, [errors, warnings]) = conformed(change);
        assert_eq!(manifest["spec"]["subsets"], json!([{"name": "a", "patch": patch}]));
        assert!(errors.is_empty() && warnings.starts_with("spec.subsets[0].toleration: is no"));
    }
}
