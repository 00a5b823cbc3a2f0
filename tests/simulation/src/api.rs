//! The API server's verbs, which work alike on every resource.

use std::{collections::BTreeMap, sync::Arc};

use http::{Method, StatusCode, request::Parts};
use kube::core::SelectorExt;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::objects::{Labels, parse_selector};

use crate::{
    etcd::{NODES, Object, PODS, SPREADS, name_of},
    manifests::with,
    world::{Guard, World},
};

/// A request to the API server.
#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub plural: String,
    /// Empty for a list, a watch or a create.
    pub name: String,
    pub subresource: String,
    pub params: BTreeMap<String, String>,
    pub is_apply: bool,
    pub body: Value,
}

pub type Failure = (StatusCode, String);
pub type Answer = Result<String, Failure>;

pub fn failure(code: u16, why: &str) -> Failure {
    (StatusCode::from_u16(code).unwrap(), why.into())
}

impl Call {
    pub fn new(request: &Parts, body: &[u8]) -> Self {
        let path = request.uri.path();
        let before_plural = if path.starts_with("/apis") { 4 } else { 3 };
        let mut parts: Vec<_> = path.split('/').skip(before_plural).collect();
        if parts.len() > 2 && parts[0] == "namespaces" {
            parts.drain(..2);
        }
        let part = |i: usize| parts.get(i).copied().unwrap_or_default().to_owned();
        let decode =
            |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into();
        let params = request
            .uri
            .query()
            .unwrap_or_default()
            .split('&')
            .filter_map(|pair| pair.split_once('='));
        let content_type = request.headers.get("content-type");
        Self {
            method: request.method.clone(),
            plural: part(0),
            name: part(1),
            subresource: part(2),
            params: params.map(|(key, value)| (key.into(), decode(value))).collect(),
            is_apply: content_type.is_some_and(|it| it == "application/apply-patch+yaml"),
            body: serde_json::from_slice(body).unwrap_or_default(),
        }
    }

    pub fn is_dry(&self) -> bool {
        self.params.contains_key("dryRun")
    }

    /// The test of its label and field selectors.
    pub fn selector(&self) -> impl Fn(&Value) -> bool + Send + use<> {
        let labels = self.params.get("labelSelector").map(|text| parse_selector(text).unwrap());
        let terms = self.params.get("fieldSelector").into_iter().flat_map(|text| text.split(','));
        let fields = Vec::from_iter(terms.map(|term| {
            let (field, value) = term.split_once('=').unwrap();
            let pointer = format!("/{}", field.trim_end_matches('!').replace('.', "/"));
            (pointer, value.to_owned(), !field.ends_with('!'))
        }));
        move |manifest| {
            let has = || Labels::deserialize(&manifest["metadata"]["labels"]).unwrap_or_default();
            labels.as_ref().is_none_or(|labels| labels.matches(&has()))
                && fields.iter().all(|(pointer, value, must_equal)| {
                    manifest.pointer(pointer).is_some_and(|it| it == value) == *must_equal
                })
        }
    }
}

impl World {
    /// `sender` names the process.
    pub fn answer(&mut self, sender: &str, call: Call) -> Answer {
        let name = if call.method == Method::POST && call.name.is_empty() {
            name_of(&call.body)
        } else {
            &call.name
        };
        let stored = self.stored.object(&call.plural, name).cloned();
        match (&call.method, stored) {
            (&Method::GET, _) if name.is_empty() => Ok(self.list(&call)),
            (&Method::GET, Some(stored)) => Ok(stored.text.clone()),
            (&Method::POST, Some(_)) if call.name.is_empty() => Err(failure(409, "it exists")),
            (_, None)
                if call.name.is_empty()
                    || (call.is_apply && call.body["metadata"]["uid"].is_null()) =>
            {
                self.log(format!("{sender} created {}/{name}", call.plural));
                let manifest = call.body.clone();
                Ok(self.update(&call, manifest))
            }
            (_, None) => Err(failure(404, "not found")),
            (_, Some(stored)) => self.change(sender, &call, &stored),
        }
    }

    /// Stores what a user has written, as `kubectl apply` would.
    pub fn apply(&mut self, plural: &str, manifest: Value) {
        let mut manifest = match self.stored.get(plural, name_of(&manifest)) {
            Some(old) => {
                let mut new = old.clone();
                for field in ["spec", "data"].into_iter().filter(|field| !manifest[field].is_null())
                {
                    new[field] = manifest[field].clone();
                }
                new
            }
            None => manifest,
        };
        self.default(plural, &mut manifest);
        self.put(plural, manifest);
    }

    /// Edits an object, if it exists. One that is deleted goes with its last finalizer.
    pub fn edit(&mut self, plural: &str, name: &str, change: impl FnOnce(&mut Value)) {
        if let Some(mut manifest) = self.stored.get(plural, name).cloned() {
            change(&mut manifest);
            self.log(format!(
                "edit of {plural}/{name}: {} {}",
                manifest["metadata"], manifest["spec"]
            ));
            self.default(plural, &mut manifest);
            self.put(plural, manifest);
        }
    }

    fn list(&self, call: &Call) -> String {
        let (selects, is_check) = (call.selector(), call.params["limit"] == "1");
        let selected = self.stored.all(&call.plural).filter(|object| selects(&object.manifest));
        let items = Vec::from_iter(selected.filter(|_| !is_check).map(|object| &*object.text));
        // A watch asks for the version alone to learn whether etcd was restored.
        let is_hidden = is_check && self.guard == Guard::TrustedWatches;
        let version = if is_hidden { u64::MAX } else { self.stored.version.0 };
        format!(r#"{{"metadata":{{"resourceVersion":"{version}"}},"items":[{}]}}"#, items.join(","))
    }

    fn change(&mut self, sender: &str, call: &Call, stored: &Arc<Object>) -> Answer {
        let Call { method, plural, name, body, .. } = call;
        self.check_preconditions(call, &stored.manifest)?;
        let mut manifest = stored.manifest.clone();
        match (method, &*call.subresource) {
            (&Method::DELETE, _) | (_, "eviction") if plural == PODS => {
                return self.remove_for(call);
            }
            (&Method::DELETE, _) => manifest["metadata"]["deletionTimestamp"] = json!(self.now()),
            (&Method::PUT, "status") if plural == SPREADS => {
                manifest["status"] = self.review_status(sender, name, &body["status"]);
                return Ok(self.put(plural, manifest).text.clone());
            }
            (&Method::PUT, "status") => manifest["status"] = body["status"].clone(),
            (&Method::PUT, _) => {
                manifest = with(body.clone(), json!({"status": manifest["status"]}))
            }
            _ if call.is_apply => {
                manifest["spec"] = body["spec"].clone();
                for field in ["labels", "annotations", "ownerReferences"] {
                    manifest["metadata"][field] = body["metadata"][field].clone();
                }
            }
            _ => {
                json_patch::merge(&mut manifest, body);
                // All that we need of a strategic merge: one owner reference takes the place of another.
                if let Some(owners) =
                    manifest["metadata"].get_mut("ownerReferences").and_then(Value::as_array_mut)
                {
                    owners.retain(|owner| owner.get("$patch").is_none());
                }
            }
        }
        if plural != "leases" && !call.is_dry() {
            self.log(format!("{sender}: {method} {plural}/{name} {body}"));
        }
        Ok(self.update(call, manifest))
    }

    fn check_preconditions(&self, call: &Call, stored: &Value) -> Result<(), Failure> {
        let options = call.body.get("deleteOptions").unwrap_or(&call.body);
        let expected = options.get("preconditions").unwrap_or(&call.body["metadata"]);
        let differs = |field: &&str| {
            expected[field].is_string() && expected[field] != stored["metadata"][field]
        };
        match ["uid", "resourceVersion"].into_iter().find(differs) {
            Some("resourceVersion") if self.guard == Guard::Broken && call.plural == SPREADS => {
                Ok(())
            }
            Some(field) => Err(failure(409, field)),
            None => Ok(()),
        }
    }

    /// The deletion or eviction of a pod by the controller.
    fn remove_for(&mut self, call: &Call) -> Answer {
        let pod = self.stored.pods[&call.name].clone();
        if call.subresource == "eviction" && self.application().is_budget_spent {
            return Err(failure(429, "the budget is spent"));
        }
        // Only a pod that is to be made again, or a replacement, is deleted as of a version.
        let is_as_of = call.body["preconditions"]["resourceVersion"].is_string();
        if is_as_of && pod.node.is_some() && pod.replaces().is_none() {
            self.violate(format!("the controller deleted {}, which had a node", pod.uid));
        }
        if !call.is_dry() {
            self.log(format!("the controller removed {} ({})", pod.id.name, pod.uid));
            self.remove_pod(&pod);
            if !is_as_of {
                self.check_availability();
            }
        }
        Ok("{}".into())
    }

    fn update(&mut self, call: &Call, mut manifest: Value) -> String {
        self.default(&call.plural, &mut manifest);
        match self.stored.object(&call.plural, name_of(&manifest)) {
            Some(stored) if stored.manifest == manifest => stored.text.clone(),
            _ if call.is_dry() => manifest.to_string(),
            _ => self.put(&call.plural, manifest).text.clone(),
        }
    }

    /// Sets the metadata that is the API server's own.
    fn default(&mut self, plural: &str, manifest: &mut Value) {
        let old = self.stored.object(plural, name_of(manifest)).cloned();
        let old = old.as_ref().map_or(&Value::Null, |old| &old.manifest);
        let is_changed = old.is_null() || old["spec"] != manifest["spec"];
        let metadata = &mut manifest["metadata"];
        metadata["generation"] =
            json!(old["metadata"]["generation"].as_u64().unwrap_or(0) + u64::from(is_changed));
        if old.is_null() {
            (metadata["uid"], metadata["creationTimestamp"]) =
                (json!(self.uid()), json!(self.now()));
        }
        if ![NODES, "namespaces", "spreadpolicies"].contains(&plural) {
            metadata["namespace"] = json!("ns");
        }
        metadata.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    }
}
