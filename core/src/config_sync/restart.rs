//! Restarting pods through their owner, by an annotation of its template.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{api::marks, objects::Endpoint};

/// Of one ConfigSync.
#[derive(Clone, Debug)]
pub struct Restart {
    annotation: String,
}

impl Restart {
    pub fn new(sync: &str) -> Self {
        Self { annotation: format!("{}{sync}", marks::RESTART_PREFIX) }
    }

    /// The last restart that the pod's template had been given when the pod was made.
    pub fn of<'a>(&self, pod: &'a Endpoint) -> Option<&'a str> {
        pod.annotations.get(&self.annotation).map(String::as_str)
    }

    /// The patch that makes an owner replace a pod. `None` if it has been told since it made that one.
    pub fn patch(&self, owner: &Value, pod: &Endpoint, now: Timestamp) -> Option<Value> {
        let told = owner["spec"]["template"]["metadata"]["annotations"][&self.annotation].as_str();
        let template =
            json!({"metadata": {"annotations": {&self.annotation: format!("{now:.3}")}}});
        let metadata = json!({"resourceVersion": owner["metadata"]["resourceVersion"]});
        (told == self.of(pod))
            .then(|| json!({"metadata": metadata, "spec": {"template": template}}))
    }
}
