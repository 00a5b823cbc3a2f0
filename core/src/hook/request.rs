//! From a hook's steps to requests, and from replies to a verdict.

use http::{HeaderValue, Method, uri::PathAndQuery};
use regex_lite::{Regex, RegexBuilder};
use serde_json::{Value, json};

use super::{
    Expect, Hook, Step,
    template::{self, Landing, Variables, render},
};
use crate::objects::Endpoint;

const METHODS: [Method; 6] =
    [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
/// Matching takes time in proportion to a pattern's size, and holds up the controller meanwhile.
const MAX_PATTERN_BYTES: usize = 64 << 10;

/// The pod that a call is about, which need not be the one that is called.
#[derive(Clone, Copy)]
pub struct HookContext<'a> {
    pub hook: &'a Hook,
    pub pod: &'a Endpoint,
    pub unit: &'a str,
    /// The ready pods that are staying.
    pub peers: &'a [Endpoint],
    pub cluster_domain: &'a str,
}

impl HookContext<'_> {
    pub fn variable(&self, name: &str) -> Result<Value, String> {
        match name {
            "member" => self.member(self.pod),
            "peers" => self.peers.iter().map(|peer| self.member(peer)).collect(),
            _ => self
                .of_pod(self.pod, name)
                .map_err(|why| why.replace("or unit", "unit, member or peers")),
        }
    }

    pub fn member(&self, pod: &Endpoint) -> Result<Value, String> {
        let template = self.hook.member.as_deref().unwrap_or("${pod.name}");
        render(template, Landing::Text, &|name| self.of_pod(pod, name)).map(Value::String)
    }

    fn of_pod(&self, pod: &Endpoint, name: &str) -> Result<Value, String> {
        let value = match name {
            "pod.name" => Some(pod.id.name.clone()),
            "pod.ip" => pod.ip.map(|ip| ip.to_string()),
            "pod.fqdn" => pod.fqdn(self.cluster_domain),
            "unit" => Some(self.unit.into()),
            _ => {
                return Err(format!(
                    "${{{name}}} is no variable; use pod.name, pod.ip, pod.fqdn, or unit"
                ));
            }
        };
        value.map(|value| json!(value)).ok_or_else(|| format!("pod {} has no address", pod.id.name))
    }
}

/// Whether any step needs the peers, which can be many.
pub fn uses_peers(steps: &[Step]) -> bool {
    json!(steps).to_string().contains("${peers}")
}

/// Whether a value would land in YAML unescaped.
pub(super) fn is_raw_yaml(step: &Step) -> bool {
    let (Some(content_type), Some(body)) = (&step.content_type, &step.body) else { return false };
    content_type.to_ascii_lowercase().contains("yaml")
        && body.replace("$${", "").contains("${")
        && !template::is_whole(body)
}

/// A step with its variables filled in.
#[derive(Clone, Debug)]
pub struct Request {
    pub method: Method,
    pub path: PathAndQuery,
    /// With its content type.
    pub body: Option<(HeaderValue, String)>,
    alternatives: Vec<Alternative>,
}

#[derive(Clone, Debug, Default)]
struct Alternative {
    status: Option<i32>,
    matches: Option<Regex>,
    not_matches: Option<Regex>,
}

/// A field of a step, and what is wrong with it. It never quotes a variable's value.
pub type Flaw = (String, String);

impl Request {
    pub fn new(step: &Step, variables: Variables<'_>) -> Result<Self, Flaw> {
        let flaw = |field: &'static str| move |why: String| (field.to_owned(), why);
        let method =
            METHODS.into_iter().find(|method| method == step.method.as_deref().unwrap_or("GET"));
        let method = method.ok_or_else(|| {
            flaw("method")("must be GET, HEAD, POST, PUT, PATCH or DELETE".into())
        })?;
        let path = render(&step.path, Landing::Url, variables).map_err(flaw("path"))?;
        let path =
            if path.starts_with('/') && !path.contains('#') { path.parse().ok() } else { None };
        let path = path
            .ok_or_else(|| flaw("path")("must begin with / and have no host, space or #".into()))?;
        let content_type = step.content_type.as_deref().unwrap_or("application/json");
        let header = HeaderValue::try_from(content_type)
            .map_err(|_| flaw("contentType")("must be a media type on one line".into()))?;
        let body = step.body.as_ref().map(|body| {
            let landing = Landing::of_body(content_type, body);
            let body = render(body, landing, variables)?;
            if landing == Landing::Json
                && serde_json::from_str::<serde::de::IgnoredAny>(&body).is_err()
            {
                return Err("is not JSON; correct it, or set contentType".into());
            }
            Ok((header, body))
        });
        let alternative = |(i, expect)| {
            Alternative::new(expect, variables)
                .map_err(|(field, why)| (format!("expect[{i}].{field}"), why))
        };
        let mut alternatives: Vec<_> =
            step.expect.iter().enumerate().map(alternative).collect::<Result<_, _>>()?;
        if alternatives.is_empty() {
            alternatives.push(Alternative::default());
        }
        Ok(Self { method, path, body: body.transpose().map_err(flaw("body"))?, alternatives })
    }

    /// Whether any alternative expects this status, whatever the reply holds.
    pub fn expects(&self, status: u16) -> bool {
        self.alternatives.iter().any(|alternative| alternative.expects(status))
    }

    pub fn accepts(&self, status: u16, reply: &str) -> bool {
        self.alternatives.iter().any(|alternative| {
            alternative.expects(status)
                && alternative.matches.as_ref().is_none_or(|pattern| pattern.is_match(reply))
                && !alternative.not_matches.as_ref().is_some_and(|pattern| pattern.is_match(reply))
        })
    }
}

impl Alternative {
    fn new(expect: &Expect, variables: Variables<'_>) -> Result<Self, Flaw> {
        if expect.status.is_some_and(|status| !(200..600).contains(&status)) {
            return Err(("status".into(), "must be from 200 to 599".into()));
        }
        let pattern = |field: &str, template: &Option<String>| {
            let compiled = template.as_ref().map(|template| {
                let pattern = render(template, Landing::Pattern, variables)?;
                let compiled = RegexBuilder::new(&pattern).size_limit(MAX_PATTERN_BYTES).build();
                compiled.map_err(|error| format!("is no regular expression: {error}"))
            });
            compiled.transpose().map_err(|why| (field.into(), why))
        };
        Ok(Self {
            status: expect.status,
            matches: pattern("matches", &expect.matches)?,
            not_matches: pattern("notMatches", &expect.not_matches)?,
        })
    }

    fn expects(&self, status: u16) -> bool {
        self.status.map_or((200..300).contains(&status), |expected| expected == i32::from(status))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_alternative_lets_a_step_pass_and_the_default_is_2xx() {
        let request = |expect: Value| {
            Request::new(
                &serde_json::from_value(json!({"path": "/", "expect": expect})).unwrap(),
                &|_| Ok(json!("a.b")),
            )
            .unwrap()
        };
        let default = request(json!([]));
        assert_eq!([204, 302, 500].map(|status| default.accepts(status, "")), [true, false, false]);
        let either =
            request(json!([{"notMatches": "busy"}, {"status": 400, "matches": "^${member}$"}]));
        let replies = [(200, "idle"), (200, "busy"), (400, "a.b"), (400, "axb"), (500, "a.b")];
        assert_eq!(
            replies.map(|(status, reply)| either.accepts(status, reply)),
            [true, false, true, false, false]
        );
    }

    #[test]
    fn peers_are_named_as_members() {
        let hook = Hook { member: Some("mq@${pod.fqdn}".into()), ..Hook::default() };
        let manifest = |spec| json!({"metadata": {"namespace": "ns"}, "spec": spec, "status": {"podIP": "10.0.0.1"}});
        let [pod, peer] = [json!({}), json!({"hostname": "mq-0", "subdomain": "mq"})]
            .map(|spec| serde_json::from_value(manifest(spec)).unwrap());
        let about =
            HookContext { hook: &hook, pod: &pod, unit: "", peers: &[peer], cluster_domain: "k8s" };
        assert_eq!(
            ["member", "peers"].map(|name| about.variable(name).unwrap()),
            [json!("mq@10-0-0-1.ns.pod.k8s"), json!(["mq@mq-0.mq.ns.svc.k8s"])]
        );
    }
}
