//! A hook is checked by preparing its requests for a made-up pod.

use std::net::Ipv4Addr;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::Value;

use super::{Hook, HookContext, Request, Step, request::is_raw_yaml};
use crate::{
    api::marks,
    objects::Endpoint,
    validation::{Findings, check_name},
};

const MAX_STEPS: usize = 16;

/// `more` has the variables that this kind adds.
pub fn check(
    hook: &Hook,
    undo: &[Step],
    field: &str,
    more: &dyn Fn(&str) -> Option<Result<Value, String>>,
    Findings { errors: wrong, warnings }: &mut Findings,
) {
    if hook.every_pod && hook.service.is_none() {
        wrong.add(format!("{field}.everyPod"), "needs service, whose pods it calls");
    }
    let is_port = match &hook.port {
        IntOrString::Int(number) => (1..=65_535).contains(number),
        IntOrString::String(name) => marks::is_domain(name) && name.parse::<u64>().is_err(),
    };
    if !is_port {
        let message = format!("{field}.port");
        wrong.add(
            message,
            "must be a number from 1 to 65535, without quotes, or a container port's name",
        );
    }
    let ca = hook.tls.as_ref().map(|tls| &tls.ca_config_map);
    for (part, name) in [
        ("service", hook.service.as_ref()),
        ("authSecret", hook.auth_secret.as_ref()),
        ("tls.caConfigMap", ca),
    ] {
        name.inspect(|name| check_name(&format!("{field}.{part}"), name, wrong));
    }
    let server_name = hook.tls.as_ref().and_then(|tls| tls.server_name.as_deref());
    if server_name.is_some_and(|name| !marks::is_domain(name)) {
        wrong.add(format!("{field}.tls.serverName"), "must be a DNS name in lower case");
    }
    if hook.steps.is_empty() || hook.steps.len().max(undo.len()) > MAX_STEPS {
        let message = format!("must have 1 to {MAX_STEPS} steps, and no more than that to undo");
        return wrong.add(field, message);
    }

    let pod = &Endpoint { ip: Some(Ipv4Addr::LOCALHOST.into()), ..Endpoint::default() };
    let context =
        HookContext { hook, pod, unit: "unit", peers: &[], cluster_domain: "cluster.local" };
    if let Err(why) = context.member(pod) {
        return wrong.add(format!("{field}.member"), why);
    }
    for (list, steps) in [("steps", &hook.steps[..]), ("undo", undo)] {
        for (i, step) in steps.iter().enumerate() {
            if is_raw_yaml(step) {
                warnings.add(
                    format!("{field}.{list}[{i}].body"),
                    "has a variable in YAML, where a value is not escaped and can add keys; send JSON, which YAML readers accept",
                );
            }
            if let Err((part, why)) =
                Request::new(step, &|name| more(name).unwrap_or_else(|| context.variable(name)))
            {
                wrong.add(format!("{field}.{list}[{i}].{part}"), why);
            }
        }
    }
}
