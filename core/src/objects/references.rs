use std::collections::BTreeSet;

use serde_json::Value;

/// The objects, by kind and name, without which a pod with this spec cannot start.
pub fn references(pod_spec: &Value) -> BTreeSet<(&'static str, String)> {
    let own = [("ServiceAccount", "serviceAccountName"), ("PriorityClass", "priorityClassName")];
    let named = own
        .into_iter()
        .filter_map(|(kind, field)| Some((kind, pod_spec[field].as_str()?.to_owned())));
    let mut found = BTreeSet::from_iter(named.filter(|(_, name)| !name.is_empty()));
    let mut unvisited = vec![pod_spec];
    while let Some(value) = unvisited.pop() {
        unvisited.extend(value.as_array().into_iter().flatten());
        for (field, inner) in value.as_object().into_iter().flatten() {
            let kind = match field.as_str() {
                "secret" | "secretRef" | "secretKeyRef" => "Secret",
                "configMap" | "configMapRef" | "configMapKeyRef" => "ConfigMap",
                _ => {
                    unvisited.push(inner);
                    continue;
                }
            };
            let name = inner["name"].as_str().or(inner["secretName"].as_str());
            let name = if inner["optional"] == true { None } else { name };
            found.extend(name.map(|name| (kind, name.to_owned())));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_required_references_are_found() {
        let spec = json!({
            "serviceAccountName": "e", "priorityClassName": "",
            "volumes": [{"secret": {"secretName": "a"}}, {"projected": {"sources": [{"configMap": {"name": "b"}}]}}],
            "containers": [{"envFrom": [{"secretRef": {"name": "c", "optional": true}}], "env": [{"valueFrom": {"configMapKeyRef": {"name": "d"}}}]}],
        });
        assert_eq!(
            Vec::from_iter(references(&spec)),
            [
                ("ConfigMap", "b".into()),
                ("ConfigMap", "d".into()),
                ("Secret", "a".into()),
                ("ServiceAccount", "e".into())
            ]
        );
    }
}
